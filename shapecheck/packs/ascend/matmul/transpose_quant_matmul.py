"""`torch_npu.npu_transpose_quant_batchmatmul`: (rows, batch, inner) by (batch, inner, columns), in MXFP8."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.matmul import checks as shared
from shapecheck.packs.ascend.matmul import operands
from shapecheck.packs.ascend.matmul.transpose_matmul import BIAS, COLUMNS_FIRST, ROWS_FIRST, UNCHANGED
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import checks, formats
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, itemsize, not_covered, on_device, tensor
from shapecheck.vocabulary import dtype as dtype_of

FORM = Rule(
    "quant-batchmatmul-form",
    "rows come first in x1 and in the result, the batch is not split, and an MX product sums over a multiple of 64",
    hint="pass perm_x1=(1, 0, 2) and perm_y=(1, 0, 2); for other sizes call npu_quant_matmul for each batch",
    source="doc: ops-nn e5c3fa9, aclnnTransposeQuantBatchMatMul.md",
)


@contract_for("torch_npu.npu_transpose_quant_batchmatmul", aliases=["torch.ops.npu.npu_transpose_quant_batchmatmul"])
def npu_transpose_quant_batchmatmul(
    x1: Shaped[Array, "_ _ _"],
    x2: Shaped[Array, "_ _ _"],
    dtype: Any,
    *,
    bias: Array | None = None,
    x1_scale: Array = None,
    x2_scale: Array = None,
    group_sizes: Sequence[int] | None = None,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: int | None = 1,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
) -> Array:
    require(on_device(x1, x2, x1_scale, x2_scale), ON_NPU)
    require(bias is None, BIAS)
    require(perm_x1 is None or tuple(perm_x1) == ROWS_FIRST, FORM, stop=True)
    require(perm_y is None or tuple(perm_y) == ROWS_FIRST, FORM)
    require(batch_split_factor in (None, 1), FORM, stop=True)
    weight_order = UNCHANGED if perm_x2 is None else tuple(perm_x2)
    require(weight_order in (UNCHANGED, COLUMNS_FIRST), FORM, stop=True)
    rows, batch, inner_size = x1.shape
    _, row_axis, column_axis = weight_order
    columns = x2.shape[column_axis]
    require(x2.shape[0] == batch, shared.BATCH)
    require(x2.shape[row_axis] == inner_size, shared.INNER_SIZE)
    require(rows > 0, checks.EMPTY)
    require(x2_scale is not None, shared.SCALE_SHAPE, stop=True)
    if itemsize(x2_scale) > 1:
        not_covered("scales per row and per column")

    require(dtype_of(x1) == dtype_of(x2) == "float8_e4m3fn", operands.FORMATS)
    checks.check_chip("float8_e4m3fn")
    require(x1_scale is not None, operands.MX_SCALE, stop=True)
    require(dtype_of(x1_scale) == dtype_of(x2_scale) == formats.E8M0, shared.QUANT_DTYPE)
    result_dtype = formats.named(dtype, "bfloat16")
    require(result_dtype in common.HALF, shared.QUANT_DTYPE)
    operands.check_group_sizes(group_sizes)
    require(inner_size % 64 == 0, FORM, stop=True)
    pairs = inner_size // 64
    require(x1_scale.shape == (rows, batch, pairs, 2), operands.MX_SCALE)
    scale_shape = (batch, pairs, columns, 2) if weight_order == UNCHANGED else (batch, columns, pairs, 2)
    require(x2_scale.shape == scale_shape, operands.MX_SCALE)
    if x1_dtype is not None or x2_dtype is not None:
        skip("x1_dtype and x2_dtype")
    return tensor((rows, batch, columns), result_dtype)


@reference_for("torch_npu.npu_transpose_quant_batchmatmul", ignored=["group_sizes", "perm_x1", "perm_y"])
def compute(x1: Array, x2: Array, dtype: Any, x1_scale: Array, x2_scale: Array, perm_x2: Sequence[int] | None) -> Array:
    if x2_scale.itemsize > 1:
        raise not_modelled("a batched product with scales per row and per column")
    order = perm_x2 or UNCHANGED
    weight = operands.mx_scaled_weight(x2.float().permute(*order), x2_scale.permute(*order, 3))
    product = operands.mx_scaled(x1.float(), x1_scale).transpose(0, 1) @ weight
    return formats.cast(product.transpose(0, 1).contiguous(), formats.named(dtype, "bfloat16"))
