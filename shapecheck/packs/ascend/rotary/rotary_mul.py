"""`torch_npu.npu_rotary_mul`. `r1` is the cosine and `r2` the sine; both are cast to the input's dtype."""

from jaxtyping import Float

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.rotary.apply_rotary import MODE
from shapecheck.packs.common import rotary
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, on_device, tensor

_DOC = sources.DOC + "/torch_npu-npu_rotary_mul.md"

BROADCAST = Rule(
    "rotary-table-broadcast",
    "cos and sin are as wide as the input, and each of their other axes is the input's or 1",
    hint="look them up for this step's positions, padding included; repeat a half-width table",
    source=_DOC,
)
WIDTH = Rule(
    "rotary-mul-width",
    "the rotated width is even, and on A2 and A3 below 896",
    hint="view the input with an axis for the heads",
    source=_DOC,
)


@contract_for("torch_npu.npu_rotary_mul", aliases=["torch.ops.npu.npu_rotary_mul"])
def npu_rotary_mul(
    self: Float[Array, "..."],
    r1: Float[Array, "*table"],
    r2: Float[Array, "*table"],
    rotary_mode: str = "half",
    rotate: Array | None = None,
) -> Array:
    require(self.ndim in (3, 4) and r1.ndim == self.ndim, common.RANK, stop=True)
    require(on_device(self, r1, r2, rotate), ON_NPU)
    require(r1.shape[-1] == self.shape[-1], BROADCAST)
    require(r1.shape[0] == self.shape[0] or r1.shape[0] == 1, BROADCAST)
    require(r1.shape[1] == self.shape[1] or r1.shape[1] == 1, BROADCAST)
    if self.ndim == 4:
        require(r1.shape[2] == self.shape[2] or r1.shape[2] == 1, BROADCAST)
    require(self.shape[-1] % 2 == 0, WIDTH)
    if chip() != "950":
        require(rotary_mode in ("half", "interleave"), MODE)
        require(self.shape[-1] < 896, WIDTH)
    if rotate is not None:
        skip("rotate")
    return tensor(self.shape, self.dtype)


@reference_for("torch_npu.npu_rotary_mul")
def compute(self: Array, r1: Array, r2: Array, rotary_mode: str) -> Array:
    if rotary_mode not in ("half", "interleave", "quarter"):
        raise not_modelled(f"the rotary mode {rotary_mode!r}")
    return rotary.rotate(self, r1.to(self.dtype), r2.to(self.dtype), rotary_mode)
