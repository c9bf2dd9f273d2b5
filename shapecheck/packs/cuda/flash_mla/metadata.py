"""FlashMLA's `get_mla_metadata`, and the agreement between a schedule and the call that uses it.

A schedule is either two tensors, or an object that the first call fills and `num_splits=None`.
"""

from typing import Any

from jaxtyping import Int32

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flash_mla import checks as mla
from shapecheck.vocabulary import Array, contiguous, dtype, each_at_least, lengths, on_device, tensor, unknown

FORM = Rule(
    "flashmla-schedule-form",
    "a schedule is a FlashMLASchedMeta without num_splits, or an int32 tensor of 8 columns with them",
    hint="pass both results of get_mla_metadata as they are",
    source=mla.FORKS,
    messages=(
        "tile_scheduler_metadata must be of type FlashMLASchedMeta",
        "num_splits must be None",
        "tile_scheduler_metadata must have",
    ),
)
SPLITS = Rule(
    "flashmla-splits-count",
    "num_splits is int32, with one entry more than q has rows",
    hint="make the schedule from lengths that are padded exactly as q is",
    source=mla.SOURCE + "; sglang#34443",
    messages=("num_splits must have shape (b",),
)
REUSED = Rule(
    "flashmla-schedule-reused",
    "a FlashMLASchedMeta is bound to the sizes and options of its first call",
    hint="call get_mla_metadata again for each batch, and for each kind of layer",
    source="source: deepseek-ai/FlashMLA 9241ae3, flash_mla/flash_mla_interface.py",
    messages=("arguments are inconsistent with sched_meta", "arguments are inconsistent with FlashMLASchedMeta"),
)
ARGUMENTS = Rule(
    "flashmla-schedule-arguments",
    "a schedule for given lengths needs the query rows and the key heads, and with topk the query heads",
    hint="pass tokens per request * query heads // key heads as num_q_tokens_per_head_k",
    source=mla.FORKS,
    messages=("num_heads_q must be provided when topk is provided",),
)


def check_lengths(cache_seqlens: Array) -> None:
    require(contiguous(cache_seqlens), flash.NOT_CONTIGUOUS)
    require(on_device(cache_seqlens), flash.ON_DEVICE)
    require(each_at_least(lengths(cache_seqlens), 0), common.NEGATIVE_LENGTH)


def tensors_for(cache_seqlens: Array) -> Any:
    parts = unknown("the rows of a schedule depend on the GPU")
    return tensor((parts, 8), "int32"), tensor((len(cache_seqlens) + 1,), "int32")


@contract_for("flash_mla.get_mla_metadata", aliases=mla.names("get_mla_metadata"))
def get_mla_metadata(*args: Any, **kwargs: Any) -> Any:
    """Current releases ignore every argument. Earlier ones made tensors from them."""
    schedule = unknown("the form of a schedule depends on FlashMLA's release")
    return schedule, schedule


@contract_for(
    "sgl_kernel.flash_mla.get_mla_metadata",
    aliases=[f"{mla.SGLANG}.get_mla_metadata", "vllm.attention.ops.flashmla.get_mla_metadata"],
)
def from_lengths(
    cache_seqlens: Int32[Array, "requests"] | None = None,
    num_q_tokens_per_head_k: Any = None,
    num_heads_k: Any = None,
    num_heads_q: Any = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> Any:
    if cache_seqlens is None:
        return unknown("the first call fills the schedule"), None
    require(num_q_tokens_per_head_k is not None and num_heads_k is not None, ARGUMENTS, stop=True)
    require(num_q_tokens_per_head_k > 0 and num_heads_k > 0, ARGUMENTS, stop=True)
    check_lengths(cache_seqlens)
    if topk is not None:
        require(num_heads_q is not None, ARGUMENTS, stop=True)
        require(num_heads_q % num_heads_k == 0, flash.HEAD_GROUPS)
    return tensors_for(cache_seqlens)


@contract_for(
    "vllm.v1.attention.ops.flashmla.get_mla_metadata_dense_fp8",
    aliases=["torch.ops._flashmla_extension_C.get_mla_decoding_metadata_dense_fp8"],
)
def for_dense_fp8(cache_seqlens: Int32[Array, "requests"], num_q_tokens_per_head_k: int, num_heads_k: int) -> Any:
    require(num_q_tokens_per_head_k > 0 and num_heads_k > 0, ARGUMENTS)
    check_lengths(cache_seqlens)
    return tensors_for(cache_seqlens)


def check_schedule(
    schedule: Any, num_splits: Array | None, q: Array, k_cache: Array, causal: bool, indices: Array | None
) -> None:
    if num_splits is not None:
        require(hasattr(schedule, "shape"), FORM, stop=True)
        require(dtype(schedule) == "int32" and schedule.ndim == 2 and schedule.shape[1] == 8, FORM)
        require(dtype(num_splits) == "int32" and num_splits.shape == (q.shape[0] + 1,), SPLITS)
        require(contiguous(schedule) and contiguous(num_splits), flash.NOT_CONTIGUOUS)
        require(on_device(schedule, num_splits), flash.ON_DEVICE)
    else:
        require(hasattr(schedule, "config"), FORM, stop=True)
        if schedule.config is not None:
            require(schedule.config.b == q.shape[0] and schedule.config.s_q == q.shape[1], REUSED)
            require(schedule.config.h_q == q.shape[2], REUSED)
            require(
                schedule.config.page_block_size == k_cache.shape[1] and schedule.config.h_k == k_cache.shape[2], REUSED
            )
            require(schedule.config.causal == causal, REUSED)
            require(schedule.config.topk == (None if indices is None else indices.shape[-1]), REUSED)
