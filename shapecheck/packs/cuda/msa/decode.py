"""MSA's `BatchDecodeWithPagedKVCacheWrapper` for fp8 queries over an NVFP4 cache.

A caller may rewrite the planned tensors between runs, so the rules on their values are skipped.
"""

from dataclasses import replace
from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.alignment import check_aligned
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.vocabulary import Array, contiguous, dtype, in_capture, on_device, planned, remembered, tensor, unknown

HOME = "inference.msa_v1.attention.decode.q8kv4"
WRAPPER = "BatchDecodeWithPagedKVCacheWrapper"
PLAN = f"{HOME}.{WRAPPER}.plan"
WIDTH, PAGE_SIZE, TOPK = 128, 128, 16

_SOURCE = "source: MiniMax-AI/MSA 2913dfd7, inference/msa_v1/attention/decode/q8kv4/interface.py"

HEADS = Rule(
    "msa-head-groups",
    "each key head serves 8 or 16 query heads",
    hint="pass both counts per rank; they default to 64 and 4",
    source=_SOURCE,
    messages=("Q8KV4 sparse decode requires 8 or 16 Q heads per KV head",),
)
PAGES = Rule(
    "msa-chosen-pages",
    "each query chooses 16 pages for each key head, from a table that has rows and columns",
    hint="topk_indices is (requests * q_len_per_req, key heads, 16); the indexer gives the heads first",
    source=_SOURCE,
    messages=(
        "topk_indices must have shape (",
        "page_table must have shape [batch, max_pages]",
        "page_table must contain at least one page slot",
    ),
)
OPTIONS = Rule(
    "msa-options",
    "the scale is positive, and keys are split 1, 2, 4 or 8 ways; "
    "an mxfp8 result, which alone has out_scale, takes no fixed split",
    hint="leave num_kv_splits to the planner",
    source=_SOURCE,
    messages=(
        "output_mode must be 'bf16' or 'mxfp8'",
        "num_kv_splits must be one of 1, 2, 4, or 8",
        "MXFP8 output does not support explicit legacy multi-split",
        "out_scale is only valid in MXFP8 output mode",
    ),
)
CAPTURE = Rule(
    "msa-plan-in-capture",
    "a plan allocates and copies from the host, which a graph cannot capture",
    hint="plan before the capture, and then update the planned tensors in place",
    source=_SOURCE,
    messages=("plan() must be called outside CUDA Graph capture",),
)
CACHE = Rule(
    "msa-cache",
    "keys and values are a tuple of uint8 (pages, key heads, 128, 64), with the same strides, in multiples of 32",
    hint="pack two 4-bit values in a byte, and put the heads before the tokens",
    source=_SOURCE,
    messages=(
        "paged_kv_cache must be a (K, V) tuple",
        "_cache must be torch.uint8",
        "_cache must have shape [physical_pages",
        "byte stride must be a multiple of 32",
        "K/V cache strides and K/V scale strides must match",
    ),
)
SCALES = Rule(
    "msa-cache-scales",
    "the scales are a tuple of fp8 (pages, key heads, 128, 8), with the same strides and packed within a page",
    hint="view them as float8_e4m3fn; pages may be any multiple of 16 bytes apart",
    source=_SOURCE,
    messages=(
        "kv_cache_sf must be a (K scale, V scale) tuple",
        "_scale must be torch.float8_e4m3fn",
        "must be packed below the page dimension",
        "page stride must cover one page and be 16-byte aligned",
    ),
)
SMALL_GROUPS = replace(gpu.OPTION, messages=("Q8KV4 decode attention with GQA=8 requires SM100 or SM103",))
QUERY_DTYPE = replace(common.INPUT_DTYPE, messages=("q must be torch.float8_e4m3fn with shape",))
LENGTH_COUNT = replace(common.LENGTH_COUNT, messages=("seq_lens must have shape [batch]",))
KEY_VALUE = replace(common.KEY_VALUE, messages=("K and V cache shapes must match",))


@contract_for(PLAN, aliases=[f"{HOME}.interface.{WRAPPER}.plan"])
def plan_batch(
    self: Any,
    topk_indices: Int32[Array, "_ _ _"],
    page_table: Int32[Array, "_ _"],
    seq_lens: Int32[Array, "_"],
    *,
    q_len_per_req: int,
    num_q_heads: int = 64,
    num_kv_heads: int = 4,
    num_kv_splits: int | None = None,
    usable_sm_count: int | None = None,
    sm_scale: float | None = None,
    output_mode: str = "bf16",
) -> Any:
    gpu.check_kernel(gpu.BLACKWELL)
    require(not in_capture(), CAPTURE)
    require(on_device(topk_indices, page_table, seq_lens), flash.ON_DEVICE)
    require(contiguous(topk_indices) and contiguous(page_table) and contiguous(seq_lens), flash.NOT_CONTIGUOUS)
    require(num_kv_heads > 0 and num_q_heads in (8 * num_kv_heads, 16 * num_kv_heads), HEADS)
    require(num_q_heads != 8 * num_kv_heads or gpu.is_in("<=10.3"), SMALL_GROUPS)
    require(page_table.numel() > 0, PAGES)
    require(len(seq_lens) == len(page_table), LENGTH_COUNT)
    require(q_len_per_req > 0 and topk_indices.shape == (len(page_table) * q_len_per_req, num_kv_heads, TOPK), PAGES)
    require(sm_scale is None or 0 < sm_scale < 2**128, OPTIONS)
    require(output_mode in ("bf16", "mxfp8"), OPTIONS)
    require(num_kv_splits in ((None, 1) if output_mode == "mxfp8" else (None, 1, 2, 4, 8)), OPTIONS)
    return remembered("_plan_state")


def check_cache(cache: Array) -> None:
    require(dtype(cache) == "uint8", CACHE)
    require(cache.ndim == 4 and cache.shape[2:] == (PAGE_SIZE, WIDTH // 2), CACHE, stop=True)
    strides = cache.stride()
    require(strides[3] == 1 and strides[2] > 0 and strides[2] % 32 == 0, CACHE)
    require(cache.shape[1] <= 1 or (strides[1] > 0 and strides[1] % 32 == 0), CACHE)
    require(cache.shape[0] <= 1 or (strides[0] > 0 and strides[0] % 32 == 0), CACHE)
    check_aligned(cache, 32)


def check_scales(scales: Array, cache: Array) -> None:
    require(dtype(scales) == flash.FP8, SCALES)
    require(scales.shape == (*cache.shape[:3], 8), SCALES, stop=True)
    strides, heads = scales.stride(), scales.shape[1]
    require(strides[2:] == (8, 1) and (heads == 1 or strides[1] == PAGE_SIZE * 8), SCALES)
    require(strides[0] >= heads * PAGE_SIZE * 8 and strides[0] % 16 == 0, SCALES)
    check_aligned(scales)


def check_buffer(buffer: Array | None, shape: tuple[int, ...], element_type: str) -> None:
    if buffer is not None:
        require(buffer.shape == shape and dtype(buffer) == element_type, common.OUTPUT)
        require(contiguous(buffer), flash.NOT_CONTIGUOUS)
        check_aligned(buffer)


@contract_for(f"{HOME}.{WRAPPER}.run", aliases=[f"{HOME}.interface.{WRAPPER}.run"])
def run(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
    paged_kv_cache: Any,
    *,
    kv_cache_sf: Any,
    out: Array | None = None,
    out_scale: Array | None = None,
) -> Any:
    require(isinstance(paged_kv_cache, tuple) and len(paged_kv_cache) == 2, CACHE, stop=True)
    require(isinstance(kv_cache_sf, tuple) and len(kv_cache_sf) == 2, SCALES, stop=True)
    keys, values, key_scales, value_scales = paged_kv_cache[0], paged_kv_cache[1], kv_cache_sf[0], kv_cache_sf[1]
    tokens, heads, width = q.shape
    require(on_device(q, keys, values, key_scales, value_scales, out, out_scale), flash.ON_DEVICE)
    require(dtype(q) == flash.FP8, QUERY_DTYPE)
    require(width == WIDTH, common.HEAD_SIZE)
    require(contiguous(q), flash.NOT_CONTIGUOUS)
    check_aligned(q)
    check_cache(keys)
    require(keys.shape == values.shape, KEY_VALUE, stop=True)
    require(dtype(values) == "uint8" and values.stride() == keys.stride(), CACHE)
    check_aligned(values, 32)
    check_scales(key_scales, keys)
    require(value_scales.shape == key_scales.shape and dtype(value_scales) == flash.FP8, SCALES)
    require(value_scales.stride() == key_scales.stride(), SCALES)
    check_aligned(value_scales)
    require(unknown("the planned tables may have been rewritten in place"), common.BLOCK_ID)

    plan = planned(self, PLAN)
    require(tokens == len(plan.topk_indices), wrappers.PLANNED_ROWS)
    require(heads == plan.num_q_heads, wrappers.PLANNED_SHAPE)
    require(keys.shape[1] == plan.num_kv_heads, wrappers.PLANNED_SHAPE)
    if plan.output_mode == "mxfp8":
        scale_bytes = (tokens + 127) // 128 * 128 * heads * 4
        check_buffer(out, (tokens, heads * WIDTH), flash.FP8)
        check_buffer(out_scale, (scale_bytes,), "uint8")
        return tensor((tokens, heads * WIDTH), flash.FP8), tensor((scale_bytes,), "uint8")
    require(out_scale is None, OPTIONS)
    check_buffer(out, (tokens, heads, WIDTH), "bfloat16")
    return tensor((tokens, heads, WIDTH), "bfloat16")
