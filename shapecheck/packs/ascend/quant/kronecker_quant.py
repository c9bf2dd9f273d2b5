"""`torch_npu.npu_kronecker_quant`: each token is a matrix, multiplied from both sides and quantised to four bits."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import checks, formats
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, dtype, on_device, tensor

SIZES = Rule(
    "kronecker-sizes",
    "x is at most 262,144 matrices of at most 256 by 256, and each factor is square and fits its side",
    hint="factorise the width of this rank's input, and quantise a long batch in parts",
    source="doc: ops-nn e5c3fa9, aclnnFlatQuantV2.md",
)


@contract_for("torch_npu.npu_kronecker_quant", aliases=["torch.ops.npu.npu_kronecker_quant"])
def npu_kronecker_quant(
    x: Shaped[Array, "_ _ _"],
    kronecker_p1: Shaped[Array, "_ _"],
    kronecker_p2: Shaped[Array, "_ _"],
    clip_ratio: float | None = None,
    dst_dtype: Any = None,
    dst_type_max: float | None = None,
) -> tuple[Array, Array]:
    require(on_device(x, kronecker_p1, kronecker_p2), ON_NPU)
    require(dtype(x) in common.HALF, common.INPUT_DTYPE)
    require(x.dtype == kronecker_p1.dtype == kronecker_p2.dtype, common.MIXED_DTYPES)
    require(clip_ratio is None or 0 < clip_ratio <= 1, checks.OPTION)
    target = formats.named(dst_dtype, "int32")
    require(target in ("int32", formats.FP4), checks.TARGET, stop=True)
    tokens, height, width = x.shape
    require(x.numel() > 0, checks.EMPTY)
    require(tokens <= 262144 and height <= 256 and width <= 256, SIZES)
    require(kronecker_p1.shape == (height, height), SIZES)
    if target == "int32" or kronecker_p2.numel() > 0:
        require(kronecker_p2.shape == (width, width), SIZES)
    if target == "int32":
        return checks.quantised(x.shape, "int4"), tensor((tokens,), "float32")
    require(width % 2 == 0, checks.PACKING, stop=True)
    scale = tensor((tokens, formats.pairs_of_groups(height * width), 2), formats.E8M0)
    if dst_type_max is not None:
        skip("dst_type_max")
    return tensor(checks.quantised((tokens, height * width), target).shape, target), scale


@reference_for("torch_npu.npu_kronecker_quant")
def compute(
    x: Array, kronecker_p1: Array, kronecker_p2: Array, clip_ratio: float | None, dst_dtype: Any
) -> tuple[Array, Array]:
    turned = kronecker_p1.float() @ (x.float() @ kronecker_p2.float() if kronecker_p2.numel() else x.float())
    if formats.named(dst_dtype, "int32") == formats.FP4:
        return formats.in_own_dtypes(*formats.per_group(turned.flatten(1), formats.FP4))
    scale = turned.abs().amax((1, 2)) * (clip_ratio or 1) / 7
    return formats.encode(turned / scale[:, None, None], "int4"), scale
