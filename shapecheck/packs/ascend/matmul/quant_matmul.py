"""`torch_npu.npu_quant_matmul`, for integer operands, float8 ones and the MX formats."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.matmul import checks as shared
from shapecheck.packs.ascend.matmul import operands
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import formats
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, contiguous, dtype, itemsize, not_covered, on_device, tensor

FLOAT_SCALES = ("float32", "bfloat16")
SCALE_DTYPES = (*FLOAT_SCALES, "int64", "uint64")
BIAS_DTYPES = ("int32", "float32", *common.HALF)
RESULT_DTYPES = ("int8", "int32", *common.HALF)

RANK = Rule(
    "matmul-rank",
    "each operand has two to six axes",
    hint="give a single token a row axis, with unsqueeze(0)",
    source=shared.QUANTISED,
    messages=("dim num should be 2 ~ 6",),
)
NOT_QUANTISED = Rule(
    "operand-not-quantised",
    "the kernel multiplies quantised operands",
    hint="quantise first, as with npu_dynamic_quant; for a half-precision input use npu_weight_quant_batchmatmul",
    source=shared.QUANTISED,
)
COMBINATION = Rule(
    "quant-dtypes-not-portable",
    "A2 and A3 do not take this combination of scale, offset, bias and output_dtype",
    "warning",
    hint="a bfloat16 result takes a float32 or bfloat16 scale, and a float16 result a float32 or int64 one; "
    "pertoken_scale needs one of those results, and offset an int8 result, which is the default",
    source=shared.QUANTISED,
)
EMPTY = Rule(
    "matmul-empty",
    "only Ascend 950 takes an empty operand",
    "warning",
    hint="skip the call when there are no tokens",
    source=shared.QUANTISED,
    messages=("QuantMatmul not support to process empty tensor",),
)
MIXED_MX = Rule(
    "fp8-by-fp4-form",
    "float8 by float4 sums over a multiple of 8, and takes a bias of shape (1, columns) in the result's dtype",
    hint="pass bias[None], or add the bias to the result",
    source="source: ops-nn e5c3fa9, aclnn_quant_matmul_v4.cpp and aclnn_quant_matmul_v5.cpp",
)
SCALE_ORDER = Rule(
    "mx-scale-transposed",
    "a weight and its MX scale must both be transposed views, or neither",
    hint="call contiguous() on both or on neither",
    source="source: Ascend/op-plugin 517f2e7, QuantMatmulKernelNpuOpApi.cpp",
)


def check_float_dtypes(scale: Array, pertoken_scale: Array | None, bias: Array | None, result_dtype: str) -> None:
    require(dtype(scale) in ("float32", "int64", "uint64"), shared.QUANT_DTYPE)
    require(result_dtype in ("float32", *common.HALF), shared.QUANT_DTYPE)
    if pertoken_scale is not None:
        require(dtype(pertoken_scale) == "float32" and dtype(scale) == "float32", shared.QUANT_DTYPE)
    if bias is not None:
        require(dtype(bias) == "float32", shared.QUANT_DTYPE)


def is_transposed(matrix: Array) -> Any:
    return matrix.stride(1) == matrix.stride(0) * matrix.shape[0]


def check_mx_scales(x2: Array, scale: Array, pertoken_scale: Array, rows: int, inner_size: int, columns: int) -> None:
    pairs = formats.pairs_of_groups(inner_size)
    require(pertoken_scale.shape == (rows, pairs, 2), operands.MX_SCALE)
    require(scale.shape == (pairs, columns, 2), operands.MX_SCALE, stop=True)
    if pairs > 1 and columns > 1 and dtype(x2) != "float32":
        require(is_transposed(x2) == is_transposed(scale), SCALE_ORDER)


def check_dtypes(scale: Array, offset: Array, pertoken_scale: Array, bias: Array, result_dtype: str) -> None:
    require(dtype(scale) in SCALE_DTYPES, shared.QUANT_DTYPE)
    require(result_dtype in RESULT_DTYPES, shared.QUANT_DTYPE)
    if pertoken_scale is not None:
        require(dtype(pertoken_scale) == "float32", shared.QUANT_DTYPE)
    if bias is not None:
        require(dtype(bias) in BIAS_DTYPES, shared.QUANT_DTYPE)
    if chip() == "950":
        return
    if result_dtype in ("bfloat16", "int32"):
        require(dtype(scale) not in ("int64", "uint64"), COMBINATION)
    else:
        require(dtype(scale) != "bfloat16", COMBINATION)
    if pertoken_scale is not None:
        require(result_dtype in common.HALF, COMBINATION)
    if offset is not None:
        require(result_dtype == "int8", COMBINATION)
    if bias is not None and dtype(bias) in common.HALF:
        require(dtype(bias) == result_dtype, COMBINATION)
    if bias is not None and dtype(bias) in ("float16", "float32") and result_dtype != "bfloat16":
        require(pertoken_scale is not None, COMBINATION)


def check_limits(x1: Array, x2: Array, scale: Array, pertoken_scale: Array | None) -> None:
    """The limit is on the axis that is last in memory. For a transposed x2, that is the one it shares with x1."""
    require(x1.numel() > 0 and x2.numel() > 0, EMPTY)
    dynamic = pertoken_scale is not None and dtype(scale) in FLOAT_SCALES and chip() != "310P"
    if contiguous(x1):
        shared.check_row_length(x1.shape[-1], lifted_in_9_1=dynamic)
    if contiguous(x2):
        shared.check_row_length(x2.shape[-1], lifted_in_9_1=dynamic)


def batch_axes(x1: Array, x2: Array) -> tuple[int, ...]:
    if x2.ndim == 2 or x1.shape[:-2] == x2.shape[:-2]:
        return tuple(x1.shape[:-2])
    if x1.ndim == 2:
        return tuple(x2.shape[:-2])
    if x1.ndim > 3 or x2.ndim > 3:
        not_covered("broadcasting over several batch axes")
    require(x1.shape[0] == 1 or x2.shape[0] == 1, shared.BATCH, stop=True)
    return (max(x1.shape[0], x2.shape[0]),)


@contract_for(
    "torch_npu.npu_quant_matmul",
    aliases=["torch.ops.npu.npu_quant_matmul"],
    renamed={"per_token_scale": "pertoken_scale", "out_dtype": "output_dtype"},
)
def npu_quant_matmul(
    x1: Shaped[Array, "..."],
    x2: Shaped[Array, "..."],
    scale: Shaped[Array, "..."],
    *,
    offset: Array | None = None,
    pertoken_scale: Array = None,
    bias: Array | None = None,
    output_dtype: Any = None,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
    pertoken_scale_dtype: Any = None,
    scale_dtype: Any = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: Array | None = None,
) -> Array:
    require(2 <= x1.ndim <= 6 and 2 <= x2.ndim <= 6, RANK, stop=True)
    require(dtype(x1) not in common.HALF and dtype(x2) not in common.HALF, NOT_QUANTISED, stop=True)
    require(on_device(x1, x2, scale), ON_NPU)
    require(on_device(offset, pertoken_scale, bias), ON_NPU)
    input_format = operands.format_of(x1, x1_dtype)
    weight_format = operands.weight_format(x2, x2_dtype, input_format)
    operands.check_formats(input_format, weight_format)
    is_mx = itemsize(scale) == 1
    if y_scale is not None or (input_format == "int8" and weight_format == "int4"):
        not_covered("a scale for the result, and int8 by int4")
    is_per_block = not is_mx and input_format in formats.FP8 and tuple(group_sizes or ()) == (1, 128, 128)
    if not is_mx and not is_per_block and (scale.ndim != 1 or group_sizes):
        not_covered("scales per group, and per block of integers")
    if (is_mx or is_per_block) and (x1.ndim > 2 or x2.ndim > 2):
        not_covered("scales per group or per block, with batch axes")

    result_dtype = formats.named(output_dtype, "int8")
    rows, inner_size = x1.shape[-2], x1.shape[-1] * operands.per_element(x1, input_format)
    operands.check_weight(x2, weight_format, inner_size)
    columns = operands.columns_of(x2, weight_format, inner_size)
    if is_mx:
        require(input_format in (*formats.FP8, formats.FP4, "float4_e1m2fn_x2"), shared.QUANT_DTYPE)
        require(pertoken_scale is not None, operands.MX_SCALE, stop=True)
        require(formats.named(scale_dtype, dtype(scale)) == formats.E8M0, shared.QUANT_DTYPE)
        require(formats.named(pertoken_scale_dtype, dtype(pertoken_scale)) == formats.E8M0, shared.QUANT_DTYPE)
        require(result_dtype in ("float32", *common.HALF), shared.QUANT_DTYPE)
        operands.check_group_sizes(group_sizes)
        check_mx_scales(x2, scale, pertoken_scale, rows, inner_size, columns)
        if input_format in formats.FP8 and weight_format == formats.FP4:
            require(inner_size % 8 == 0, MIXED_MX)
            require(bias is None or (bias.ndim == 2 and dtype(bias) == result_dtype), MIXED_MX)
        elif bias is not None:
            require(dtype(bias) == "float32", shared.QUANT_DTYPE)
    elif is_per_block:
        require(pertoken_scale is not None, operands.BLOCK_SCALE, stop=True)
        require(bias is None, shared.QUANT_DTYPE)
        check_float_dtypes(scale, pertoken_scale, None, result_dtype)
        require(pertoken_scale.shape == (rows, formats.blocks(inner_size, 128)), operands.BLOCK_SCALE)
        require(scale.shape == (formats.blocks(inner_size, 128), formats.blocks(columns, 128)), operands.BLOCK_SCALE)
    else:
        require(weight_format != formats.FP4, shared.QUANT_DTYPE, stop=True)
        if input_format in ("int8", "int4"):
            check_dtypes(scale, offset, pertoken_scale, bias, result_dtype)
        else:
            check_float_dtypes(scale, pertoken_scale, bias, result_dtype)
        if input_format == "int8" and chip() != "950":
            check_limits(x1, x2, scale, pertoken_scale)
        require(scale.shape[0] == columns or scale.shape[0] == 1, shared.SCALE_SHAPE)
        if pertoken_scale is not None and input_format in ("int8", "int4"):
            require(pertoken_scale.shape == (rows,), shared.SCALE_SHAPE)
        elif pertoken_scale is not None:
            require(pertoken_scale.shape == (rows,) or pertoken_scale.shape == (1,), shared.SCALE_SHAPE)
    if offset is not None:
        require(offset.shape == (columns,) or offset.shape == (1,), shared.SCALE_SHAPE)
    batch = batch_axes(x1, x2)
    if bias is not None and bias.ndim == 3 and len(batch) == 1:
        require(bias.shape == (batch[0], 1, columns), shared.BIAS_SHAPE)
    elif bias is not None and bias.ndim == 2 and len(batch) == 0 and (is_mx or chip() == "950"):
        require(bias.shape == (1, columns), shared.BIAS_SHAPE)
    elif bias is not None:
        require(bias.shape == (columns,), shared.BIAS_SHAPE)
    return tensor((*batch, rows, columns), result_dtype)


@reference_for("torch_npu.npu_quant_matmul", ignored=["pertoken_scale_dtype", "scale_dtype"])
def compute(
    x1: Array,
    x2: Array,
    scale: Array,
    pertoken_scale: Array | None,
    bias: Array | None,
    output_dtype: Any,
    x1_dtype: Any,
    x2_dtype: Any,
    group_sizes: Sequence[int] | None,
) -> Array:
    input_format, result_dtype = operands.format_of(x1, x1_dtype), formats.named(output_dtype, "int8")
    weight_format = operands.weight_format(x2, x2_dtype, input_format)
    has_other_groups = scale.ndim > 1 and scale.itemsize > 1 and tuple(group_sizes or ()) != (1, 128, 128)
    if has_other_groups or result_dtype == "int8" or (input_format, weight_format) == ("int8", "int4"):
        raise not_modelled("this form of torch_npu.npu_quant_matmul")
    rows = formats.decode(x1, input_format)
    values = operands.weight_values(x2, weight_format, rows.shape[-1])
    if result_dtype == "int32":
        scale, pertoken_scale = None, None
    return formats.cast(operands.product(rows, values, scale, pertoken_scale, bias), result_dtype)
