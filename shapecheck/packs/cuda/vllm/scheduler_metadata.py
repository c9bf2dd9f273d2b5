"""vLLM's `get_scheduler_metadata`, and the agreement between its plan and the call that uses it."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Int32

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.vocabulary import (
    Array,
    contiguous,
    differences,
    dtype,
    each_at_most,
    in_replay,
    integer,
    itemsize,
    lengths,
    on_device,
    plan,
    planned,
    same_values,
    unknown,
    version_in,
)

PLANNER = "vllm.vllm_flash_attn.get_scheduler_metadata"
DTYPES = (*common.HALF, flash.FP8)
# Above this many requests the kernel does not split keys per request.
SPLIT_BATCH_LIMIT = 992
# At most four key tiles of any size, which the kernel's heuristic never splits.
UNSPLIT_KEYS = 256
BY_GPU = "whether the kernel splits keys depends on the GPU"

_SOURCE = "source: vllm-project/flash-attention 617264c1, hopper/flash_api.cpp and flash_prepare_scheduler.cu"
WRONG_SIZE = ("scheduler_metadata must have shape (metadata_size)", "scheduler_metadata dimension 0 must have size")
_SAME = "give get_scheduler_metadata and flash_attn_varlen_func the same value"

BATCH = Rule(
    "plan-batch-mismatch",
    "a plan is made for exactly the requests that the kernel runs",
    hint="derive batch_size from the offsets that the call gets; a cascade prefix runs as one request",
    source=_SOURCE + "; vllm#17283, vllm#16998",
    messages=WRONG_SIZE,
)
SIZE = Rule(
    "plan-size-mismatch",
    "the size of a plan follows from this call's batch size and the vLLM version",
    hint="plan with this call's batch size, and pass buffer[:n] rather than a whole graph buffer",
    source=_SOURCE + "; vllm#17283",
    messages=WRONG_SIZE,
)
LENGTHS = Rule(
    "plan-lengths-mismatch",
    "the plan was made for other lengths",
    hint="plan again for each batch, and for each part of a cascade",
    source=_SOURCE,
)
HEADS = Rule(
    "plan-heads-mismatch",
    "the plan was made for other heads",
    hint="plan with this layer's head counts and widths, per rank",
    source=_SOURCE + "; vllm-omni#3110",
    messages=WRONG_SIZE,
)
MASK = Rule(
    "plan-mask-mismatch",
    "the plan was made for another causal flag or window",
    hint="layers with different windows need plans of their own",
    source=_SOURCE + "; vllm#17574",
    messages=WRONG_SIZE,
)
SPLITS = Rule(
    "plan-splits-mismatch",
    "the call allocates its buffers for its own num_splits, not the plan's",
    hint=_SAME,
    source=_SOURCE + "; vllm#25490",
    messages=WRONG_SIZE,
)
OPTIONS = Rule("plan-options-mismatch", "the plan was made for another call", hint=_SAME, source=_SOURCE)


def is_split_by_gpu(batch: int, num_splits: int, max_seqlen_k: int) -> bool:
    """Whether the size of a plan depends on the GPU's multiprocessors and the kernel's table of tiles."""
    is_left_open = batch <= SPLIT_BATCH_LIMIT and num_splits <= 0 and max_seqlen_k > UNSPLIT_KEYS
    return is_left_open and not version_in("vllm", "<=0.16.0")


def plan_sizes(batch: int, num_splits: int, max_seqlen_k: int, masked: bool) -> list[int]:
    """Each size that the plan can have, in every layout that the known vLLM version leaves possible."""
    can_split = batch <= SPLIT_BATCH_LIMIT
    sizes = []
    if not version_in("vllm", ">=0.10.1"):
        sizes.append(1 + (batch if can_split else 0))
    if not version_in("vllm", "<=0.10.0") and not version_in("vllm", ">=0.17.0"):
        sizes.append(1 + (batch if can_split and num_splits != 1 else 0))
    if not version_in("vllm", "<=0.16.0"):
        stride, vectors = (batch + 3) // 4 * 4, 2 if masked else 1
        must_split = can_split and num_splits > 1
        may_split = must_split or is_split_by_gpu(batch, num_splits, max_seqlen_k)
        sizes.append(1 + stride * (vectors + 1 if must_split else vectors))
        sizes.append(1 + stride * (vectors + 1 if may_split else vectors))
    return sorted(set(sizes))


def sides(window_size: Any) -> tuple[int, int]:
    return (-1, -1) if window_size is None else (window_size[0], window_size[1])


def planned_window(
    window_size: Any, causal: bool, max_seqlen_q: Any, max_seqlen_k: Any, page_size: Any, width: int
) -> Any:
    keeps_causal = page_size is not None and 64 < width <= 128
    return flash.window_of(window_size, causal, integer(max_seqlen_q), integer(max_seqlen_k), keeps_causal)


@contract_for(
    PLANNER,
    aliases=[
        "vllm.vllm_flash_attn.flash_attn_interface.get_scheduler_metadata",
        "vllm.v1.attention.backends.fa_utils.get_scheduler_metadata",
    ],
)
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
    cu_seqlens_q: Int32[Array, "offsets"] | None = None,
    cu_seqlens_k_new: Array | None = None,
    cache_leftpad: Array | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Any = (-1, -1),
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Array:
    require(batch_size == len(cache_seqlens), BATCH)
    require(on_device(cache_seqlens, cu_seqlens_q), flash.ON_DEVICE)
    require(num_heads_q % num_heads_kv == 0, flash.HEAD_GROUPS)
    require(dtype(qkv_dtype) in DTYPES, flash.INPUT_DTYPE)
    flash.check_used_keys(cache_seqlens, max_seqlen_k)
    if cu_seqlens_q is not None:
        require(len(cu_seqlens_q) == batch_size + 1, BATCH)
        require(contiguous(cu_seqlens_q), flash.NOT_CONTIGUOUS)
        flash.check_offsets(cu_seqlens_q)
        query_lengths = differences(lengths(cu_seqlens_q))
        require(each_at_most(query_lengths, integer(max_seqlen_q)), flash.MAX_LENGTH)
    window = planned_window(window_size, causal, max_seqlen_q, max_seqlen_k, page_size, headdim)
    return plan(plan_sizes(batch_size, num_splits, integer(max_seqlen_k), window != (-1, -1)), "int32")


def check_plan(
    metadata: Array,
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    key_lengths: list[int],
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    page_size: int | None,
    causal: bool,
    window_size: Any,
    num_splits: int,
) -> None:
    batch = len(cu_seqlens_q) - 1
    window = planned_window(window_size, causal, max_seqlen_q, max_seqlen_k, page_size, q.shape[2])
    require(contiguous(metadata), flash.NOT_CONTIGUOUS)
    # Blame does not follow a branch, and so leaves out the many arguments that decide the mask.
    if window == (-1, -1):
        allowed_sizes = plan_sizes(batch, num_splits, integer(max_seqlen_k), masked=False)
    else:
        allowed_sizes = plan_sizes(batch, num_splits, integer(max_seqlen_k), masked=True)
    require(len(metadata) in allowed_sizes, SIZE)

    plan = planned(metadata, PLANNER)
    if len(metadata) in allowed_sizes and is_split_by_gpu(batch, num_splits, integer(max_seqlen_k)):
        # The kernel chooses as the planner did, so the size is settled only by a plan that was seen.
        require(plan.num_splits == num_splits or unknown(BY_GPU), SIZE)
    require(plan.batch_size == batch, BATCH, stop=True)
    if plan.cu_seqlens_q is not None:
        require(same_values(lengths(plan.cu_seqlens_q), lengths(cu_seqlens_q)), LENGTHS)
    require(same_values(lengths(plan.cache_seqlens), key_lengths), LENGTHS)
    # A graph keeps the maxima of its capture, while each plan is made with those of its batch.
    if not in_replay():
        require(integer(plan.max_seqlen_q) == integer(max_seqlen_q), LENGTHS)
        require(integer(plan.max_seqlen_k) == integer(max_seqlen_k), LENGTHS)
    require(plan.num_heads_q == q.shape[1] and plan.num_heads_kv == k.shape[-2], HEADS)
    require(plan.headdim == q.shape[2] and (plan.headdim_v or plan.headdim) == v.shape[-1], HEADS)
    plan_window = planned_window(plan.window_size, plan.causal, max_seqlen_q, max_seqlen_k, page_size, q.shape[2])
    if plan_window != window:
        require(plan.causal == causal, MASK)
        require(sides(plan.window_size) == sides(window_size), MASK)
    require(plan.num_splits == num_splits, SPLITS)
    require(plan.page_size == page_size, OPTIONS)
    # float16 and bfloat16 plan alike.
    require(itemsize(plan.qkv_dtype) == itemsize(q), OPTIONS)
    # vLLM's wrapper gives the kernel the defaults of these.
    require(plan.pack_gqa is None and plan.sm_margin == 0 and plan.cache_leftpad is None, OPTIONS)
    require(plan.cu_seqlens_k_new is None and plan.max_seqlen_k_new == 0, OPTIONS)


@reference_for(PLANNER, sizes_only=True)
def compute(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    headdim: int,
    cache_seqlens: Array,
    page_size: int | None,
    causal: bool,
    window_size: Sequence[int],
    num_splits: int,
) -> Array:
    """Of the sizes that the vLLM version allows, the largest, so that a buffer which is too small shows."""
    import torch

    window = planned_window(window_size, causal, max_seqlen_q, max_seqlen_k, page_size, headdim)
    size = max(plan_sizes(batch_size, num_splits, int(max_seqlen_k), window != (-1, -1)))
    return cache_seqlens.new_zeros(size, dtype=torch.int32)
