"""vllm-ascend's `inplace_partial_rotary_mul`, which rotates a slice of each head. `r1` is cos, and `r2` sin."""

from collections.abc import Sequence

from jaxtyping import Float

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.compressed import checks
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.packs.common.rotary import rotate
from shapecheck.vocabulary import Array, chip, dtype, itemsize, on_device

NAME = "torch.ops._C_ascend.inplace_partial_rotary_mul"
MODES = ("half", "interleave", "quarter", "interleave-half")

_TILING = checks.CSRC + "attention/inplace_partial_rotary_mul/op_host"

MODE = Rule(
    "partial-rotary-mode",
    'A2 and A3 take only "interleave", and a mode that no chip knows leaves x as it is, in silence',
    hint='pass rotary_mode="interleave"',
    source=_TILING + " and torch_binding.cpp",
    messages=("mode only support interleave",),
)
SLICE = Rule(
    "partial-rotary-slice",
    "the slice lies inside a head, holds whole pairs, and is as wide as cos and sin",
    hint="pass [start, end], and repeat each angle for both elements of its pair",
    source=_TILING,
)
ROWS = Rule(
    "partial-rotary-rows",
    "cos and sin have a row for each token of x",
    hint="slice or pad them as x is, and view them as (tokens, 1, 1, width)",
    source=_TILING,
    messages=("The shape of the input x, cos and sin is not supported",),
)
FLOAT_ANGLES = Rule(
    "partial-rotary-float-angles",
    "with float32 angles and a 16-bit x, A2 and A3 rotate 16, 32, 48 or 64 elements, by one angle for each token",
    hint="view x as (tokens, 1, heads, width), or cast cos and sin to the dtype of x",
    source=_TILING,
    messages=("float32 cos/sin only supports the special interleave tiling path",),
)


@contract_for(NAME)
def inplace_partial_rotary_mul(
    x: Float[Array, "_ _ _ _"],
    r1: Float[Array, "_ _ _ _"],
    r2: Float[Array, "_ _ _ _"],
    rotary_mode: str,
    partial_slice: Sequence[int],
    negate_sin: bool = False,
) -> None:
    require(on_device(x, r1, r2), ON_NPU)
    require(dtype(x) in (*common.HALF, "float32"), common.INPUT_DTYPE)
    require(r1.dtype == r2.dtype and dtype(r1) in (dtype(x), "float32"), common.MIXED_DTYPES)
    require(rotary_mode in MODES, MODE)
    require(r1.shape == r2.shape, ROWS)
    require(len(partial_slice) == 2, SLICE, stop=True)
    start, end = partial_slice
    require(0 <= start < end <= x.shape[3], SLICE)
    require(r1.shape[3] == end - start and r1.shape[3] % 2 == 0, SLICE)
    require(r1.shape[1] in (1, x.shape[1]), ROWS)
    if chip() == "950":
        require(x.numel() > 0, checks.EMPTY)
        require(r1.shape[0] in (1, x.shape[0]) and r1.shape[2] in (1, x.shape[2]), ROWS)
        require(x.shape[3] <= 1024, common.HEAD_SIZE)
        return
    require(rotary_mode == "interleave", MODE)
    require(r1.shape[0] == x.shape[0] and r1.shape[2] == 1, ROWS)
    if itemsize(r1) > itemsize(x):
        require(r1.shape[3] in (16, 32, 48, 64), FLOAT_ANGLES)
        require(r1.shape[1] == 1 and (x.shape[1] == 1 or x.shape[2] == 1), FLOAT_ANGLES)


@reference_for(NAME)
def compute(x: Array, r1: Array, r2: Array, rotary_mode: str, partial_slice: Sequence[int], negate_sin: bool) -> None:
    if rotary_mode == "interleave-half":
        raise not_modelled("the rotary mode interleave-half")
    turning = x[..., partial_slice[0] : partial_slice[1]]
    turning.copy_(rotate(turning, r1, -r2 if negate_sin else r2, rotary_mode))
