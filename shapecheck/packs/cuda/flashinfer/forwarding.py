"""The other methods by which FlashInfer's wrappers are run. Each calls `run`, which is what guards check."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import decode, prefill, ragged
from shapecheck.vocabulary import Array, not_covered, planned

WINDOW = Rule(
    "wrapper-window-not-planned",
    "the kernel is compiled with a window only if the plan has one, so this window may be ignored",
    "warning",
    hint="pass window_left to plan as well",
    source=wrappers.LATEST + "flashinfer/prefill.py and flashinfer/decode.py",
)


def method(module: str, name: str) -> Callable[[Any], Any]:
    return contract_for(f"flashinfer.{name}", aliases=[f"flashinfer.{module}.{name}"], guarded=False)


def check_window(wrapper: Any, planner: str, window_left: int | None) -> None:
    """A prefill's custom mask may carry the window in the plan's place."""
    if window_left is not None and window_left >= 0:
        plan = planned(wrapper, planner)
        if planner == decode.PLAN or (plan.custom_mask is None and plan.packed_custom_mask is None):
            require(window_left < 0 or plan.window_left >= 0, WINDOW)


@method("prefill", "BatchPrefillWithPagedKVCacheWrapper.forward")
def forward_paged(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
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
) -> Any:
    check_window(self, prefill.PLAN, window_left)
    return prefill.check_run(self, q, paged_kv_cache)


@method("prefill", "BatchPrefillWithPagedKVCacheWrapper.forward_return_lse")
def forward_paged_with_lse(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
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
) -> Any:
    check_window(self, prefill.PLAN, window_left)
    return prefill.check_run(self, q, paged_kv_cache, return_lse=True)


@method("prefill", "BatchPrefillWithPagedKVCacheWrapper.run_return_lse")
def run_paged_with_lse(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
    paged_kv_cache: Any,
    *args: Any,
    out: Array | None = None,
    lse: Array | None = None,
    lse_layout: str = "NH",
    window_left: int | None = None,
    kv_cache_sf: Any = None,
    **options: Any,
) -> Any:
    if kv_cache_sf is not None:
        not_covered("caches with scales of their own have no contract")
    return prefill.check_run(self, q, paged_kv_cache, out, lse, True, lse_layout, window_left)


@method("prefill", "BatchPrefillWithRaggedKVCacheWrapper.forward")
def forward_ragged(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
    k: Shaped[Array, "_ _ _"],
    v: Shaped[Array, "_ _ _"],
    causal: bool = False,
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
) -> Any:
    check_window(self, ragged.PLAN, window_left)
    return ragged.check_run(self, q, k, v)


@method("prefill", "BatchPrefillWithRaggedKVCacheWrapper.forward_return_lse")
def forward_ragged_with_lse(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
    k: Shaped[Array, "_ _ _"],
    v: Shaped[Array, "_ _ _"],
    causal: bool = False,
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
) -> Any:
    check_window(self, ragged.PLAN, window_left)
    return ragged.check_run(self, q, k, v, return_lse=True)


@method("prefill", "BatchPrefillWithRaggedKVCacheWrapper.run_return_lse")
def run_ragged_with_lse(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
    k: Shaped[Array, "_ _ _"],
    v: Shaped[Array, "_ _ _"],
    *args: Any,
    out: Array | None = None,
    lse: Array | None = None,
    lse_layout: str = "NH",
    kv_cache_sf: Any = None,
    **options: Any,
) -> Any:
    if kv_cache_sf is not None:
        not_covered("caches with scales of their own have no contract")
    return ragged.check_run(self, q, k, v, out, lse, True, lse_layout)


@method("decode", "BatchDecodeWithPagedKVCacheWrapper.forward")
def forward_decode(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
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
) -> Any:
    check_window(self, decode.PLAN, window_left)
    return decode.check_run(self, q, paged_kv_cache)


@method("decode", "BatchDecodeWithPagedKVCacheWrapper.forward_return_lse")
def forward_decode_with_lse(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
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
) -> Any:
    check_window(self, decode.PLAN, window_left)
    return decode.check_run(self, q, paged_kv_cache, return_lse=True)


@method("decode", "BatchDecodeWithPagedKVCacheWrapper.run_return_lse")
def run_decode_with_lse(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
    paged_kv_cache: Any,
    *args: Any,
    out: Array | None = None,
    lse: Array | None = None,
    window_left: int | None = None,
    kv_cache_sf: Any = None,
    **options: Any,
) -> Any:
    if kv_cache_sf is not None:
        not_covered("caches with scales of their own have no contract")
    return decode.check_run(self, q, paged_kv_cache, out, lse, True, window_left)
