"""The window that the older `forward` methods of FlashInfer's wrappers take."""

from typing import Any

from shapecheck import Rule, contract_for, require
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import decode, prefill, ragged
from shapecheck.vocabulary import Array, planned

IGNORED = Rule(
    "wrapper-window-not-planned",
    "the kernel is compiled with a window only if the plan has one, so this window may be ignored",
    "warning",
    hint="pass window_left to plan as well",
    source=wrappers.LATEST + "flashinfer/prefill.py and flashinfer/decode.py",
)


def in_both(module: str, method: str) -> Any:
    return contract_for(f"flashinfer.{method}", aliases=[f"flashinfer.{module}.{method}"])


def check_window(window_left: int, plan: Any) -> None:
    """A custom mask may carry the window in the plan's place."""
    if plan.custom_mask is None and plan.packed_custom_mask is None:
        require(window_left < 0 or plan.window_left >= 0, IGNORED)


@in_both("prefill", "BatchPrefillWithPagedKVCacheWrapper.forward")
@in_both("prefill", "BatchPrefillWithPagedKVCacheWrapper.forward_return_lse")
def forward_paged(
    self: Any,
    q: Array,
    paged_kv_cache: Any,
    causal: bool = False,
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    k_scale: Any = None,
    v_scale: Any = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
) -> None:
    if window_left is not None and window_left >= 0:
        plan = planned(self, prefill.PLAN)
        check_window(window_left, plan)


@in_both("prefill", "BatchPrefillWithRaggedKVCacheWrapper.forward")
@in_both("prefill", "BatchPrefillWithRaggedKVCacheWrapper.forward_return_lse")
def forward_ragged(
    self: Any,
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
) -> None:
    if window_left is not None and window_left >= 0:
        plan = planned(self, ragged.PLAN)
        check_window(window_left, plan)


@in_both("decode", "BatchDecodeWithPagedKVCacheWrapper.forward")
@in_both("decode", "BatchDecodeWithPagedKVCacheWrapper.forward_return_lse")
def forward_decode(
    self: Any,
    q: Array,
    paged_kv_cache: Any,
    pos_encoding_mode: str = "NONE",
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
) -> None:
    if window_left is not None and window_left >= 0:
        plan = planned(self, decode.PLAN)
        require(plan.window_left >= 0, IGNORED)
