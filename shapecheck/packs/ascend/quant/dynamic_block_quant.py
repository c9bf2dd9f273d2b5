"""`torch_npu.npu_dynamic_block_quant`, which gives each block of a matrix a float32 scale."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import checks, formats
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, dtype, on_device, tensor


@contract_for("torch_npu.npu_dynamic_block_quant", aliases=["torch.ops.npu.npu_dynamic_block_quant"])
def npu_dynamic_block_quant(
    x: Shaped[Array, "..."],
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: Any = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
) -> tuple[Array, Array]:
    require(on_device(x), ON_NPU)
    require(x.ndim in (2, 3), common.RANK, stop=True)
    require(dtype(x) in ("float32", *common.HALF), common.INPUT_DTYPE)
    require(x.numel() > 0, checks.EMPTY)
    target = formats.named(dst_type, "int8")
    require(target in ("int8", *checks.EIGHT_BIT_FLOATS), checks.TARGET, stop=True)
    require(round_mode == ("round" if target == "hifloat8" else "rint") and min_scale >= 0, checks.OPTION)
    require(row_block_size in (1, 64, 128, 256, 512), checks.OPTION, stop=True)
    require(col_block_size in (64, 128, 192, 256), checks.OPTION, stop=True)
    if chip() in ("A2", "A3"):
        require(row_block_size == 1 and col_block_size == 128, checks.OPTION)
    blocks = formats.blocks(x.shape[-2], row_block_size), formats.blocks(x.shape[-1], col_block_size)
    if dst_type_max != 0:
        skip("dst_type_max")
    return checks.quantised(x.shape, target), tensor((*x.shape[:-2], *blocks), "float32")


@reference_for("torch_npu.npu_dynamic_block_quant")
def compute(x: Array, dst_type: Any, col_block_size: int) -> tuple[Array, Array]:
    values, scale = formats.per_token(formats.in_groups(x, col_block_size), formats.named(dst_type, "int8"))
    return values.flatten(-2)[..., : x.shape[-1]].contiguous(), scale
