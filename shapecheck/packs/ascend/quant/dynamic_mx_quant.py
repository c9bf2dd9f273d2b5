"""`torch_npu.npu_dynamic_mx_quant`, which gives each group of 32 values a power of two as its scale."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import checks, formats
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, dtype, on_device, tensor


def check_options(target: str, scale_alg: int | None, round_mode: str) -> None:
    require(target in (*formats.FP8, formats.FP4, "float4_e1m2fn_x2"), checks.TARGET, stop=True)
    if target in formats.FP8:
        require(round_mode == "rint" and scale_alg in (None, 0, 1), checks.OPTION)
    else:
        require(round_mode in ("rint", "round", "floor"), checks.OPTION)
        require(scale_alg in (None, 0) or (scale_alg == 2 and target == formats.FP4), checks.OPTION)


@contract_for("torch_npu.npu_dynamic_mx_quant", aliases=["torch.ops.npu.npu_dynamic_mx_quant"])
def npu_dynamic_mx_quant(
    input: Shaped[Array, "..."],
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: Any = 296,
    block_size: int = 32,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[Array, Array]:
    require(on_device(input), ON_NPU)
    require(1 <= input.ndim <= 7, common.RANK, stop=True)
    require(dtype(input) in ("float32", *common.HALF), common.INPUT_DTYPE)
    require(-input.ndim <= axis < input.ndim, checks.OPTION, stop=True)
    require(0 < block_size <= 1024 and block_size % 32 == 0, checks.OPTION, stop=True)
    if dtype(input) == "float32":
        require(block_size == 32 and input.shape[axis] >= 32, checks.OPTION)
    target = formats.named(dst_type, formats.FP4)
    check_options(target, scale_alg, round_mode)
    along = axis + input.ndim if axis < 0 else axis
    pairs = formats.pairs_of_groups(input.shape[axis], block_size)
    scale = tensor((*input.shape[:along], pairs, *input.shape[along + 1 :], 2), "uint8")
    if dst_type_max != 0 or max_low_bound != 0:
        skip("dst_type_max and max_low_bound")
    return checks.quantised(input.shape, target), scale


@reference_for("torch_npu.npu_dynamic_mx_quant")
def compute(
    input: Array, axis: int, round_mode: str, dst_type: Any, block_size: int, scale_alg: int | None
) -> tuple[Array, Array]:
    if axis not in (-1, input.ndim - 1):
        raise not_modelled("MX quantisation along another axis than the last")
    return formats.per_group(input, formats.named(dst_type, formats.FP4), scale_alg, round_mode, block_size)
