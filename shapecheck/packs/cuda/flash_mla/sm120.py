"""SGLang's `flash_mla_with_kvcache_sm120`, as its default backend runs it: on FlashInfer's sparse MLA."""

from dataclasses import replace
from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.alignment import check_aligned
from shapecheck.packs.cuda.flash_mla import checks as mla
from shapecheck.packs.cuda.flash_mla import decode
from shapecheck.vocabulary import Array, contiguous, dtype, itemsize, not_covered, on_device, tensor

ENTRY_BYTES = 584
MOST_DECODED = 64

_SOURCE = "source: SGLang 1.0.1, flash_mla_sm120.py; FlashInfer 0.7.7, csrc/sparse_mla_sm120"

QUERY = Rule(
    "flashmla-sm120-query",
    "each row of q is one query of at most 128 heads; above 64 rows it has 8, 16, 32, 64 or 128",
    hint="give each token a row, as in (tokens, 1, heads, 512), and pad the heads",
    source=_SOURCE,
    messages=("unsupported tokens/heads", "unsupported sparse-MLA prefill heads"),
)
CACHE = Rule(
    "flashmla-sm120-cache",
    "a cache holds 584 packed bytes a token, in pages that are a multiple of 16 bytes apart; "
    "the main one's pages are cut into 64 tokens each",
    hint="view it as (pages, page size, 1, 584), with a page size such as 256",
    source=_SOURCE,
    messages=(
        "assert src_pbs % _PBS_DST == 0",
        "kv_cache row width is smaller than bytes_per_token",
        "kv_cache footer-scale rows must stay tightly packed",
        "kv_cache block stride must be 16B-aligned",
        "kv_cache block stride is smaller than page capacity",
    ),
)
INDICES = Rule(
    "flashmla-sm120-indices",
    "each query has a row of int32 indices; above 64 queries they are contiguous, and the main ones a multiple of 64",
    hint="pad each row with -1, and pad or cut the rows together with q",
    source=_SOURCE,
    messages=("indices shape/stride mismatch", "invalid sparse-MLA prefill variant/topk/indices"),
)
MODE = replace(
    decode.MODE,
    messages=(
        "extra_kv_cache and extra_indices must be provided together",
        "extra_topk_length requires extra_kv_cache",
    ),
)
WIDTH = replace(mla.WIDTH, messages=("SM120 sparse-MLA requires d_v ==", "unsupported d_qk="))


def check_cache(cache: Array, is_cut: bool) -> None:
    """Pages that are cut are copied, 8 bytes at a time and by the stride of a page alone."""
    require(cache.shape[2] == 1, mla.KEY_HEADS)
    require(itemsize(cache) == 1 and cache.shape[1] > 0, CACHE, stop=True)
    multiple = 8 if is_cut else 16
    require(cache.stride(0) % multiple == 0 and cache.stride(0) >= cache.shape[1] * ENTRY_BYTES, CACHE)
    check_aligned(cache, multiple)
    if not is_cut:
        require(cache.shape[3] == ENTRY_BYTES and cache.stride(3) == 1, CACHE)
        require(cache.shape[1] == 1 or cache.stride(1) == ENTRY_BYTES, CACHE)


def check_indices(q: Array, cache: Array, indices: Array, counts: Array | None) -> None:
    require(indices.shape[:-1] in ((q.shape[0],), (q.shape[0], 1)) and indices.shape[-1] > 0, INDICES, stop=True)
    require(dtype(indices) == "int32", INDICES)
    require(indices.stride(-1) == 1 and (q.shape[0] == 1 or indices.stride(0) >= indices.shape[-1]), INDICES)
    require(q.shape[0] <= MOST_DECODED or contiguous(indices), INDICES)
    mla.check_topk_length(counts, q)
    decode.check_highest(cache, indices, counts)


@contract_for("sglang.kernels.ops.attention.flash_mla_sm120.flash_mla_with_kvcache_sm120")
def flash_mla_with_kvcache_sm120(
    *,
    q: Shaped[Array, "..."],
    k_cache: Shaped[Array, "..."],
    indices: Array,
    head_dim_v: int,
    softmax_scale: float | None = None,
    topk_length: Array | None = None,
    attn_sink: Array | None = None,
    extra_k_cache: Array | None = None,
    extra_indices_in_kvcache: Array | None = None,
    extra_topk_length: Array | None = None,
    **ignored: Any,
) -> Any:
    gpu.check_kernel(gpu.SM120)
    tokens = q.shape[0]
    require(q.ndim == 4 or (q.ndim == 3 and tokens > MOST_DECODED), common.RANK, stop=True)
    if q.ndim == 4:
        require(q.shape[1] == 1, QUERY, stop=True)
    heads, width = q.shape[-2], q.shape[-1]
    require(width in (512, 576), WIDTH, stop=True)
    require(head_dim_v == mla.VALUE_WIDTH, WIDTH)
    require((extra_k_cache is None) == (extra_indices_in_kvcache is None), MODE, stop=True)
    require(extra_k_cache is not None or extra_topk_length is None, MODE)
    if width != 512 or k_cache.ndim != 4 or (extra_k_cache is not None and extra_k_cache.ndim != 4):
        not_covered("only queries of 512 over caches with four axes have a contract")
    require(k_cache.shape[1] % 64 == 0, CACHE)
    if tokens > 0:
        require(on_device(q, k_cache, indices, extra_k_cache, extra_indices_in_kvcache), flash.ON_DEVICE)
        require(dtype(q) == "bfloat16", common.INPUT_DTYPE)
        require(contiguous(q), flash.NOT_CONTIGUOUS)
        check_aligned(q)
        require(0 < heads <= 128 if tokens <= MOST_DECODED else heads in (8, 16, 32, 64, 128), QUERY)
        check_cache(k_cache, k_cache.shape[1] != 64)
        check_indices(q, k_cache, indices, topk_length)
        require(tokens <= MOST_DECODED or indices.shape[-1] % 64 == 0, INDICES)
        mla.check_sink(attn_sink, q)
        if extra_k_cache is not None:
            check_cache(extra_k_cache, False)
            check_indices(q, extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    return tensor((tokens, 1, heads, mla.VALUE_WIDTH), "bfloat16"), None
