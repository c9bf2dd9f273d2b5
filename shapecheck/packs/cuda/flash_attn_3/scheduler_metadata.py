"""FlashAttention 3's `get_scheduler_metadata`, and the agreement between its plan and the call that uses it."""

from typing import Any

from jaxtyping import Int32

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import flash_layouts as layouts
from shapecheck.packs.cuda.flash_attn_3 import checks as fa3
from shapecheck.packs.cuda.vllm import scheduler_metadata as fork
from shapecheck.vocabulary import (
    Array,
    contiguous,
    dtype,
    each_at_least,
    lengths,
    on_device,
    plan,
    same_values,
    unknown,
)

PLANNER = "flash_attn_interface.get_scheduler_metadata"

SIZE = Rule(
    "fa3-plan-size",
    "a plan has three or four entries for each request, counted in fours, and in older builds one",
    hint="plan with this call's batch size, and pass buffer[:n] rather than a whole graph buffer",
    source=fa3.API,
    messages=fork.WRONG_SIZE,
)
STALE = Rule(
    "fa3-plan-differs",
    "the plan was made for other heads, lengths, pages or another mask, so its tiles and splits may not fit",
    "warning",
    hint="plan again for each batch, and for each kind of layer",
    source=fa3.API + "; SGLang uses one plan for all layers without a window",
)


def plan_sizes(batch: int) -> list[int]:
    """The last entry is a semaphore, which GPUs before Hopper may go without."""
    stride = (batch + 3) // 4 * 4
    older = batch if batch <= fork.SPLIT_BATCH_LIMIT else 0
    return [older, older + 1, 3 * stride, 3 * stride + 1, 4 * stride, 4 * stride + 1]


def check_planning(
    batch_size: int, heads: int, kv_heads: int, cache_seqlens: Array, qkv_dtype: Any, offsets: Array, longest: Any
) -> None:
    require(batch_size == len(cache_seqlens), fork.BATCH)
    require(on_device(cache_seqlens, offsets), flash.ON_DEVICE)
    require(heads % kv_heads == 0, flash.HEAD_GROUPS)
    require(dtype(qkv_dtype) in fork.DTYPES, flash.INPUT_DTYPE)
    require(each_at_least(lengths(cache_seqlens), 0), common.NEGATIVE_LENGTH)
    if offsets is not None:
        require(dtype(offsets) == "int32" and offsets.ndim == 1, layouts.INTEGERS, stop=True)
        require(len(offsets) == batch_size + 1, fork.BATCH)
        require(contiguous(offsets), flash.NOT_CONTIGUOUS)
        flash.check_offsets(offsets)
        fa3.check_longest(offsets, None, longest)


@contract_for(PLANNER, aliases=fa3.names("get_scheduler_metadata"))
def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Int32[Array, "requests"],
    qkv_dtype: Any = "bfloat16",
    headdim_v: int | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k_new: Array | None = None,
    cache_leftpad: Array | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Array:
    check_planning(batch_size, num_heads_q, num_heads_kv, cache_seqlens, qkv_dtype, cu_seqlens_q, max_seqlen_q)
    layouts.check_vector(cu_seqlens_k_new, batch_size + 1)
    layouts.check_vector(cache_leftpad, batch_size)
    return plan(plan_sizes(batch_size), "int32")


@reference_for(PLANNER, sizes_only=True)
def compute(batch_size: int, cache_seqlens: Array) -> Array:
    """The largest plan, so that a buffer which is too small shows."""
    return cache_seqlens.new_zeros(max(plan_sizes(batch_size)))


def check_buffer(metadata: Array, batch: int) -> None:
    require(dtype(metadata) == "int32" and metadata.ndim == 1, layouts.INTEGERS, stop=True)
    require(contiguous(metadata), flash.NOT_CONTIGUOUS)
    require(on_device(metadata), flash.ON_DEVICE)
    allowed_sizes = plan_sizes(batch)
    require(len(metadata) in allowed_sizes, SIZE)


def check_plan(
    plan: Any, q: Array, k_cache: Array, cache_seqlens: Any, page_table: Array, batch: int, num_splits: int
) -> None:
    require(plan.batch_size == batch, fork.BATCH, stop=True)
    require(plan.num_splits == num_splits, fork.SPLITS)
    # Which of the allowed sizes is right depends on the GPU, unless the planner chose it for this very call.
    require(plan.num_splits == num_splits or unknown(fork.BY_GPU), SIZE)
    require(plan.headdim == q.shape[-1], STALE)
    require(plan.page_size == (None if page_table is None else k_cache.shape[1]), STALE)
    if cache_seqlens is not None and not isinstance(cache_seqlens, int):
        require(same_values(lengths(plan.cache_seqlens), lengths(cache_seqlens)), STALE)


def check_mask(plan: Any, causal: bool, window_size: Any) -> None:
    require(plan.causal == causal, STALE)
    require(fork.sides(plan.window_size) == fork.sides(window_size), STALE)
