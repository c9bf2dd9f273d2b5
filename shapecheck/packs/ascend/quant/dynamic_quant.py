"""`torch_npu.npu_dynamic_quant`, which gives each token a scale."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import checks, formats
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, dtype, not_covered, on_device, tensor


@contract_for("torch_npu.npu_dynamic_quant", aliases=["torch.ops.npu.npu_dynamic_quant"])
def npu_dynamic_quant(
    input: Shaped[Array, "..."],
    *,
    smooth_scales: Array | None = None,
    group_index: Array | None = None,
    dst_type: Any = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Array, Array]:
    require(on_device(input, smooth_scales, group_index), ON_NPU)
    require(input.ndim >= 2, common.RANK, stop=True)
    require(dtype(input) in common.HALF, common.INPUT_DTYPE)
    target = formats.named(dst_type, "int8")
    require(target in ("int8", "int4", *checks.EIGHT_BIT_FLOATS), checks.TARGET, stop=True)
    if quant_mode != "pertoken":
        not_covered("scales per channel or per tensor")
    if group_index is not None:
        require(smooth_scales is not None, checks.PARAMETER_SHAPE)
    if smooth_scales is not None:
        require(smooth_scales.dtype == input.dtype, checks.PARAMETER_DTYPE)
        if group_index is None:
            require(smooth_scales.shape == (input.shape[-1],), checks.PARAMETER_SHAPE)
        else:
            require(smooth_scales.shape == (group_index.shape[0], input.shape[-1]), checks.PARAMETER_SHAPE)
    if dst_type_max != 0:
        skip("dst_type_max")
    return checks.quantised(input.shape, target), tensor(input.shape[:-1], "float32")


@reference_for("torch_npu.npu_dynamic_quant")
def compute(input: Array, smooth_scales: Array | None, dst_type: Any) -> tuple[Array, Array]:
    smoothed = input if smooth_scales is None else input.float() * smooth_scales
    return formats.per_token(smoothed, formats.named(dst_type, "int8"))
