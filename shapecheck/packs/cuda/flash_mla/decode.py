"""FlashMLA's `flash_mla_with_kvcache`, dense and sparse. SGLang's has its descales before `is_fp8_kvcache`."""

from dataclasses import replace
from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.flash_mla import checks as mla
from shapecheck.packs.cuda.flash_mla.metadata import check_lengths, check_schedule
from shapecheck.vocabulary import Array, dtype, lengths, not_covered, on_device, tensor, unknown, version_in

BYTE_DTYPES = (flash.FP8, "int8", "uint8")

PAGE_SIZE = Rule(
    "flashmla-page-size",
    "dense decoding takes blocks of 64 tokens",
    hint="set the block size to 64, or view larger blocks as several of 64",
    source=mla.SOURCE,
    messages=("Currently page_block_size must be 64",),
)
MODE = Rule(
    "flashmla-mode",
    "dense decoding needs a block table and lengths; sparse decoding needs is_fp8_kvcache and is never causal",
    hint="sinks, counts of indices and an extra cache come only with indices, and the last with indices of its own",
    source=mla.SOURCE,
    messages=(
        "causal must be False when indices_in_kvcache",
        "causal must be ... sparse attention is enabled",
        "is_fp8_kvcache must be True",
        "when dense attention is used",
        "extra_indices_in_kvcache must ... provided when extra_k",
        "extra_topk_length must not be provided",
    ),
)
ENTRY = Rule(
    "flashmla-cache-entry",
    "a sparse cache holds packed bytes: 656 or 352 a token for queries of 576, and 584 or 528 for those of 512",
    hint="quantise the cache with its scales, as fp8_ds_mla does; a 16-bit cache takes flash_mla_sparse_fwd",
    source=mla.FORKS,
    messages=(
        "must have dtype fp8_e4m3fn...int8 or uint8",
        "must have shape (...page_block_size...bytes_per_token",
        "Unsupported bytes_per_token",
        "The whole block must be contiguous when is_fp8_cache is True",
        "The fp4 KV cache is only supported as extra_kv",
    ),
)
DESCALE = Rule(
    "flashmla-descale",
    "dense decoding in fp8 needs descale_q and descale_k, each float32 of shape (1,)",
    hint="reshape each of the layer's scales to (1,)",
    source="source: vllm-project/FlashMLA 46d64a8, csrc/extension/sm90/dense_fp8/pybind.cpp",
    messages=(
        "descale is required when input dtype is fp8",
        "descale_q and descale_k should be both None",
        "descale_q_ must have shape",
        "descale_k_ must have shape",
    ),
)
OLDER_HEADS = Rule(
    "flashmla-sparse-heads-in-later-builds",
    "builds from 2026 on decode sparse attention only for 64 and 128 query heads",
    "warning",
    hint=mla.HEADS.hint,
    source=mla.SOURCE,
    messages=("Unsupported h_q",),
)
INDEX = Rule(
    "flashmla-index-out-of-range",
    "sparse decoding passes over -1 alone, and would read outside the cache",
    hint="an index is block * block size + offset; mark padding with -1",
    source="doc: sgl-flash-mla 1.0.0, flash_mla_interface.py; the kernels do not check it",
)
GPU = replace(
    gpu.KERNEL, messages=("Dense decode MLA is only supported on SM90a", "Dense FP8 MLA is only supported on")
)


def check_inputs(q: Array, k_cache: Array, head_dim_v: int) -> None:
    require(on_device(q, k_cache), flash.ON_DEVICE)
    require(q.shape[0] > 0 and q.shape[1] > 0, mla.EMPTY)
    require(q.shape[3] in (512, 576), mla.WIDTH)
    require(head_dim_v == mla.VALUE_WIDTH, mla.WIDTH)
    require(q.stride(3) == 1 and k_cache.stride(3) == 1, flash.NOT_CONTIGUOUS)


def check_requests(q: Array, block_table: Array, cache_seqlens: Array) -> None:
    require(block_table is not None and cache_seqlens is not None, MODE, stop=True)
    require(len(cache_seqlens) == q.shape[0], flash.LENGTH_COUNT)
    require(block_table.shape[0] == q.shape[0], flash.TABLE_ROWS)


def check_no_sparse_options(sink: Array, cache: Array, indices: Array, counts: Array, extra_counts: Array) -> None:
    require(sink is None and counts is None, MODE)
    require(cache is None and indices is None and extra_counts is None, MODE)


def check_dense(
    q: Array, k_cache: Array, block_table: Array, cache_seqlens: Array, descale_q: Array, descale_k: Array
) -> None:
    gpu.check_kernel(gpu.HOPPER, GPU)
    require(dtype(q) in (*common.HALF, flash.FP8), mla.INPUT_DTYPE)
    require(q.dtype == k_cache.dtype, flash.MIXED_DTYPES)
    if q.shape[3] == 512 and not mla.is_later_fork():  # The binding lets it through, but the kernel does not.
        require(q.shape[3] == 576, mla.WIDTH)
    require(k_cache.shape[3] == q.shape[3], flash.HEAD_WIDTH)
    require(k_cache.shape[1] == 64, PAGE_SIZE)
    require(q.shape[2] % k_cache.shape[2] == 0, flash.HEAD_GROUPS)
    if dtype(q) == flash.FP8:
        require(descale_q is not None and descale_k is not None, DESCALE, stop=True)
        require(dtype(descale_q) == "float32" and descale_q.shape == (1,), DESCALE)
        require(dtype(descale_k) == "float32" and descale_k.shape == (1,), DESCALE)
        require(on_device(descale_q, descale_k), flash.ON_DEVICE)
    check_requests(q, block_table, cache_seqlens)
    check_lengths(cache_seqlens)
    require(block_table.stride(1) == 1, flash.NOT_CONTIGUOUS)
    require(on_device(block_table), flash.ON_DEVICE)
    common.check_blocks(block_table, lengths(cache_seqlens), k_cache.shape[1], k_cache.shape[0])


def check_highest(cache: Array, indices: Array, counts: Array | None) -> None:
    cached_tokens = cache.shape[0] * cache.shape[1]
    if counts is None:
        require(int(indices.max()) < cached_tokens, INDEX)
    else:
        require(int(indices.max()) < cached_tokens or unknown("indices past their count may be out of range"), INDEX)


def check_chosen(q: Array, cache: Array, indices: Array, counts: Array | None, entry_sizes: tuple[int, ...]) -> None:
    require(cache.shape[2] == 1, mla.KEY_HEADS)
    require(dtype(cache) in BYTE_DTYPES, ENTRY)
    require(cache.shape[3] in entry_sizes, ENTRY)
    require(cache.stride(1) == cache.shape[2] * cache.shape[3], ENTRY)
    require(dtype(indices) == "int32" and indices.ndim == 3, mla.INDICES, stop=True)
    require(indices.shape[:2] == q.shape[:2], mla.INDICES)
    require(indices.stride(2) == 1, flash.NOT_CONTIGUOUS)
    require(on_device(cache, indices), flash.ON_DEVICE)
    mla.check_topk_length(counts, q)
    if not mla.is_later_fork():
        require(indices.shape[2] % 64 == 0, mla.TOPK)
    if indices.numel() > 0:
        check_highest(cache, indices, counts)


def check_sparse(
    q: Array, k_cache: Array, causal: bool, is_fp8_kvcache: bool, indices: Array, topk_length: Array, attn_sink: Array
) -> None:
    gpu.check_kernel(gpu.HOPPER_OR_BLACKWELL)
    require(not causal, MODE)
    if not version_in("sgl-flash-mla", ">=1"):  # There it follows from the indices unless it is given.
        require(is_fp8_kvcache, MODE)
    require(dtype(q) == "bfloat16", mla.INPUT_DTYPE)
    check_chosen(q, k_cache, indices, topk_length, (656, 352) if q.shape[3] == 576 else (584, 528))
    require(indices.shape[2] > 0, mla.TOPK)
    mla.check_sink(attn_sink, q)


def check_extra(q: Array, cache: Array | None, indices: Array, counts: Array | None) -> None:
    if cache is None:
        require(indices is None and counts is None, MODE)
    else:
        require(indices is not None, MODE, stop=True)
        require(cache.ndim == 4, common.RANK, stop=True)
        check_chosen(q, cache, indices, counts, (656, 352) if q.shape[3] == 576 else (584, 528, 288))


def check_sparse_sizes(q: Array, indices: Array, num_splits: Array | None) -> None:
    """A schedule of tensors may be for an earlier build, which takes any heads."""
    if mla.is_later_fork():
        if q.shape[2] not in (64, 128) or indices.shape[2] % 64 != 0:
            not_covered("whether this build of FlashMLA takes these sizes is not known")
    elif num_splits is None or version_in("sglang-kernel", ">=0.4.10"):
        require(q.shape[2] in (64, 128), mla.HEADS)
    elif not version_in("sgl-kernel", "<=0.3.21"):
        require(q.shape[2] in (64, 128), OLDER_HEADS)


def results(q: Array) -> Any:
    batch, queries, heads, _ = q.shape
    result_dtype = "bfloat16" if dtype(q) == flash.FP8 else dtype(q)
    return tensor((batch, queries, heads, mla.VALUE_WIDTH), result_dtype), tensor((batch, heads, queries), "float32")


@contract_for("flash_mla.flash_mla_with_kvcache", aliases=mla.names("flash_mla_with_kvcache"))
def flash_mla_with_kvcache(
    q: Shaped[Array, "batch queries heads width"],
    k_cache: Shaped[Array, "_ _ _ _"],
    block_table: Int32[Array, "_ _"] | None,
    cache_seqlens: Int32[Array, "_"] | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Array | None = None,
    attn_sink: Array | None = None,
    extra_k_cache: Array | None = None,
    extra_indices_in_kvcache: Array | None = None,
    topk_length: Array | None = None,
    extra_topk_length: Array | None = None,
    out: Array | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: Array | None = None,
    descale_k: Array | None = None,
) -> Any:
    check_inputs(q, k_cache, head_dim_v)
    check_schedule(tile_scheduler_metadata, num_splits, q, k_cache, causal, indices)
    if indices is None:
        check_no_sparse_options(attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length)
        check_dense(q, k_cache, block_table, cache_seqlens, descale_q, descale_k)
        if out is not None:
            rows = q.shape[1] * q.shape[2] // k_cache.shape[2]
            mla.check_output(out, q, (q.shape[0], k_cache.shape[2], rows, mla.VALUE_WIDTH))
    else:
        check_sparse(q, k_cache, causal, is_fp8_kvcache, indices, topk_length, attn_sink)
        check_extra(q, extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
        if num_splits is not None:
            check_requests(q, block_table, cache_seqlens)
        mla.check_output(out, q, (q.shape[0], q.shape[1], q.shape[2], mla.VALUE_WIDTH))
        check_sparse_sizes(q, indices, num_splits)
    return results(q)


@contract_for(
    "sgl_kernel.flash_mla.flash_mla_with_kvcache",
    aliases=[f"{mla.SGLANG}.flash_mla_with_kvcache", "vllm.attention.ops.flashmla.flash_mla_with_kvcache"],
)
def with_descales(
    q: Shaped[Array, "batch queries heads width"],
    k_cache: Shaped[Array, "_ _ _ _"],
    block_table: Int32[Array, "_ _"] | None,
    cache_seqlens: Int32[Array, "_"] | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Array | None = None,
    descale_k: Array | None = None,
    is_fp8_kvcache: bool = False,
    indices: Array | None = None,
    attn_sink: Array | None = None,
    extra_k_cache: Array | None = None,
    extra_indices_in_kvcache: Array | None = None,
    topk_length: Array | None = None,
    extra_topk_length: Array | None = None,
    kv_format: str | None = None,
    use_legacy: bool = True,
    heads_per_group: int = 0,
) -> Any:
    check_inputs(q, k_cache, head_dim_v)
    check_schedule(tile_scheduler_metadata, num_splits, q, k_cache, causal, indices)
    if indices is None:
        check_no_sparse_options(attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length)
        check_dense(q, k_cache, block_table, cache_seqlens, descale_q, descale_k)
    else:
        check_sparse(q, k_cache, causal, is_fp8_kvcache, indices, topk_length, attn_sink)
        check_extra(q, extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
        if num_splits is not None:
            check_requests(q, block_table, cache_seqlens)
        check_sparse_sizes(q, indices, num_splits)
    return results(q)


@contract_for("vllm.v1.attention.ops.flashmla.flash_mla_with_kvcache_fp8")
def dense_fp8(
    q: Shaped[Array, "batch queries heads width"],
    k_cache: Shaped[Array, "_ _ _ _"],
    block_table: Int32[Array, "_ _"] | None,
    cache_seqlens: Int32[Array, "_"] | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Array,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Array | None = None,
    descale_k: Array | None = None,
) -> Any:
    require(dtype(q) == flash.FP8, mla.INPUT_DTYPE)
    check_inputs(q, k_cache, head_dim_v)
    check_schedule(tile_scheduler_metadata, num_splits, q, k_cache, causal, None)
    check_dense(q, k_cache, block_table, cache_seqlens, descale_q, descale_k)
    return results(q)
