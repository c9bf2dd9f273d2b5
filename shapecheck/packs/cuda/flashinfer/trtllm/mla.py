"""FlashInfer's `trtllm_batch_decode_with_kv_cache_mla`."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import shared
from shapecheck.packs.cuda.flashinfer.trtllm import checks as trtllm
from shapecheck.vocabulary import (
    Array,
    contiguous,
    dtype,
    each_at_most,
    integer,
    not_covered,
    on_device,
    tensor,
    unknown,
    version_in,
)

BACKENDS = ("auto", "trtllm-gen", "cute-dsl", "xqa")
RANKS_AND_WIDTHS = ((512, 64), (256, 64), (512, 0))
BY_BACKEND = "only some of the backends that may be chosen take this call"

COLUMNS = Rule(
    "trtllm-table-alignment",
    "a row of the block table holds a multiple of 128 tokens",
    hint="pad the table's columns to a multiple of 128 / block size",
    source=trtllm.PYTHON,
    messages=("Expected block_num % (128 / block_size) == 0",),
)
LIMITS = Rule(
    "trtllm-mla-limits",
    "trtllm-gen's MLA takes no head count from 65 to 127, no log-sum-exp with query offsets, "
    "and heads without a rotary part only with top-k lengths",
    hint='pad the heads to 128, or use backend="cute-dsl"',
    source=trtllm.PYTHON,
    messages=(
        "does not support 64 < num_heads_q < 128",
        "does not support return_lse/lse with cum_seq_lens_q",
        "Native qk_rope_head_dim=0 TRTLLM-GEN MLA requires",
    ),
)


def check_backend_limits(backend: str, page_size: int, heads: int, has_ragged_lse: bool) -> None:
    """Where trtllm-gen refuses a call, the default backend tries another."""
    if backend == "auto" and gpu.is_named() and not gpu.is_named_as(gpu.BLACKWELL):
        require(unknown(BY_BACKEND), LIMITS)
    elif backend == "trtllm-gen":
        gpu.check_kernel(gpu.BLACKWELL)
        require(page_size in (32, 64), shared.BLOCK_SIZE)
        require(heads <= 64 or heads >= 128, LIMITS)
        require(not has_ragged_lse, LIMITS)
    elif backend != "auto" or page_size not in (32, 64) or 64 < heads < 128 or has_ragged_lse:
        require(unknown(BY_BACKEND), LIMITS)


@contract_for(
    "flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla",
    aliases=[
        "flashinfer.decode.trtllm_batch_decode_with_kv_cache_mla",
        "vllm.utils.flashinfer.flashinfer_trtllm_batch_decode_with_kv_cache_mla",
    ],
)
def trtllm_batch_decode_with_kv_cache_mla(
    query: Shaped[Array, "..."],
    kv_cache: Shaped[Array, "..."],
    workspace_buffer: Array,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Array,
    seq_lens: Array | None,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: Array | None = None,
    bmm1_scale: Any = 1.0,
    bmm2_scale: Any = 1.0,
    sinks: Any = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    enable_pdl: Any = None,
    backend: str = "auto",
    is_var_seq: bool = True,
    uses_shared_paged_kv_idx: bool = True,
    lse: Array | None = None,
    return_lse: bool = False,
    cute_dsl_impl: str = "auto",
    kv_scale_format: str = "auto",
    cum_seq_lens_q: Array | None = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: Array | None = None,
    sparse_mla_top_k_lens: Array | None = None,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Array | None = None,
    use_fp16_softmax: bool | None = None,
    return_lse_base: Any = None,
    batch_invariant: bool = False,
) -> Any:
    trtllm.check_scale(bmm1_scale)
    trtllm.check_scale(bmm2_scale)
    require(query.ndim == (4 if cum_seq_lens_q is None else 3), shared.RANK, stop=True)
    if backend not in BACKENDS or batch_invariant or dtype(kv_cache) == "uint8":
        not_covered("other backends, batch invariance and packed caches have no contract")
    require(kv_cache.ndim in (3, 4), shared.RANK, stop=True)
    require((kv_lora_rank, qk_rope_head_dim) in RANKS_AND_WIDTHS, shared.HEAD_SIZE)
    require(query.shape[-1] == kv_lora_rank + qk_rope_head_dim, shared.HEAD_WIDTH)
    require(kv_cache.shape[-1] == kv_lora_rank + qk_rope_head_dim, shared.HEAD_WIDTH)
    require(kv_cache.ndim == 3 or kv_cache.shape[1] == 1, wrappers.LAYOUT, stop=True)
    require(dtype(query) in trtllm.DTYPES, shared.INPUT_DTYPE)
    require(dtype(kv_cache) in (dtype(query), flash.FP8), shared.MIXED_DTYPES)
    if dtype(kv_cache) != dtype(query):
        require(unknown(BY_BACKEND), shared.MIXED_DTYPES)
    require(on_device(query, kv_cache, out, lse), flash.ON_DEVICE)
    wrappers.check_last_axis(query)
    wrappers.check_last_axis(kv_cache)
    heads, page_size = query.shape[-2], kv_cache.shape[-2]
    check_backend_limits(backend, page_size, heads, cum_seq_lens_q is not None and (return_lse or lse is not None))
    if qk_rope_head_dim == 0 and backend == "trtllm-gen":
        require(sparse_mla_top_k > 0 and sparse_mla_top_k_lens is not None, LIMITS)
    elif qk_rope_head_dim == 0:
        require(sparse_mla_top_k > 0, LIMITS)
    if sinks is not None:
        require(unknown(BY_BACKEND), wrappers.SINKS)

    if cum_seq_lens_q is None:
        requests, tokens = query.shape[0], query.shape[0] * query.shape[1]
        require(max_q_len is None, trtllm.QUERY_LENGTHS)
    else:
        requests, tokens = cum_seq_lens_q.shape[0] - 1, query.shape[0]
        trtllm.check_packed(query, cum_seq_lens_q, requests, tokens if max_q_len is None else max_q_len)
        require(seq_lens is None or len(seq_lens) == requests, shared.LENGTH_COUNT)
    trtllm.check_buffers(multi_ctas_kv_counter_buffer, requests, heads)

    if sparse_mla_top_k > 0:
        indices_shape = (*query.shape[:-2], sparse_mla_top_k)
        require(block_tables.shape == indices_shape, trtllm.SPARSE)
        trtllm.check_indices(block_tables)
        require(unknown("the values of sparse indices are not read"), common.BLOCK_ID)
        if seq_lens is not None:
            trtllm.check_indices(seq_lens)
            require(seq_lens.numel() >= requests, shared.LENGTH_COUNT)
        if sparse_mla_top_k_lens is not None:
            require(sparse_mla_top_k_lens.shape == (tokens,), shared.LENGTH_COUNT)
            require(dtype(sparse_mla_top_k_lens) == "int32", trtllm.INDEX_DTYPE)
    else:
        require(seq_lens is not None, shared.LENGTH_COUNT, stop=True)
        key_lengths = trtllm.check_lengths(seq_lens, requests)
        if backend != "xqa":
            require(each_at_most(key_lengths, integer(max_seq_len)), flash.MAX_LENGTH)
        if uses_shared_paged_kv_idx:
            trtllm.check_table(block_tables, seq_lens, requests, kv_cache, "HND", -1)
        else:
            trtllm.check_two_tables(block_tables, requests)
        require(block_tables.shape[0] <= requests, shared.TABLE_ROWS)
        is_exempt = backend == "trtllm-gen" or (backend == "auto" and cum_seq_lens_q is not None)
        if not is_exempt or version_in("flashinfer", "<=0.6.7"):
            require(block_tables.shape[-1] * page_size % 128 == 0, COLUMNS)

    result_shape = (*query.shape[:-1], kv_lora_rank)
    if out is not None:
        require(out.shape == result_shape, shared.OUTPUT)
        require(dtype(out) == "bfloat16", shared.OUTPUT)
        require(contiguous(out), shared.NOT_CONTIGUOUS)
    if lse is not None:
        lse_shapes = ((tokens, heads), query.shape[:-1])
        require(lse.shape in lse_shapes and dtype(lse) == "float32", shared.OUTPUT)
    if enable_dcp:
        not_covered("context parallelism has no contract")
    result = tensor(result_shape, "bfloat16")
    return (result, tensor((tokens, heads) if lse is None else lse.shape, "float32")) if return_lse else result
