"""FlashInfer's `merge_state`, `merge_state_in_place` and `merge_states`."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import shared
from shapecheck.vocabulary import Array, contiguous, dtype, itemsize, on_device, tensor

WIDTHS = (64, 128, 256, 512)

HEADS = Rule(
    "merge-too-many-heads",
    "one block of at most 1024 threads merges all heads of a token: 128 heads of width 64, 64 of 128, or 32 wider ones",
    hint="view the heads as further tokens, or use merge_states",
    source=wrappers.LATEST + "include/flashinfer/attention/cascade.cuh",
    messages=("MergeState... kernel launch failed: invalid configuration argument",),
)
LOST_UPDATE = Rule(
    "merge-lse-not-updated",
    "a log-sum-exp that is not float32 is copied, so the merged one is lost",
    "warning",
    hint="keep the log-sum-exp in float32",
    source=wrappers.LATEST + "flashinfer/cascade.py",
)


def check_state(v: Array, s: Array) -> None:
    require(dtype(v) in common.HALF, shared.INPUT_DTYPE)
    require(v.shape[-1] in WIDTHS, shared.HEAD_SIZE)
    require(contiguous(v), shared.NOT_CONTIGUOUS)
    require(contiguous(s), shared.NOT_CONTIGUOUS)
    require(on_device(v, s), flash.ON_DEVICE)


def check_other(v: Array, v_other: Array, s_other: Array) -> None:
    require(dtype(v_other) == dtype(v), shared.MIXED_DTYPES)
    require(contiguous(v_other), shared.NOT_CONTIGUOUS)
    require(contiguous(s_other), shared.NOT_CONTIGUOUS)
    require(on_device(v_other, s_other), flash.ON_DEVICE)
    threads = v.shape[1] * min(v.shape[2] * itemsize(v) // 16, 32)
    require(threads <= 1024, HEADS)


@contract_for("flashinfer.merge_state", aliases=["flashinfer.cascade.merge_state"])
def merge_state(
    v_a: Shaped[Array, "tokens heads width"],
    s_a: Shaped[Array, "tokens heads"],
    v_b: Shaped[Array, "tokens heads width"],
    s_b: Shaped[Array, "tokens heads"],
) -> Any:
    check_state(v_a, s_a)
    check_other(v_a, v_b, s_b)
    return tensor(v_a.shape, dtype(v_a)), tensor(s_a.shape, "float32")


@contract_for("flashinfer.merge_state_in_place", aliases=["flashinfer.cascade.merge_state_in_place"])
def merge_state_in_place(
    v: Shaped[Array, "tokens heads width"],
    s: Shaped[Array, "tokens heads"],
    v_other: Shaped[Array, "tokens heads width"],
    s_other: Shaped[Array, "tokens heads"],
    mask: Shaped[Array, " tokens"] | None = None,
) -> None:
    check_state(v, s)
    check_other(v, v_other, s_other)
    require(dtype(s) == "float32", LOST_UPDATE)
    if mask is not None:
        require(itemsize(mask) == 1, shared.INPUT_DTYPE)
        require(contiguous(mask), shared.NOT_CONTIGUOUS)
        require(on_device(mask), flash.ON_DEVICE)


@contract_for("flashinfer.merge_states", aliases=["flashinfer.cascade.merge_states"])
def merge_states(v: Shaped[Array, "tokens states heads width"], s: Shaped[Array, "tokens states heads"]) -> Any:
    check_state(v, s)
    return tensor((v.shape[0], v.shape[2], v.shape[3]), dtype(v)), tensor((v.shape[0], v.shape[2]), "float32")
