"""`torch_npu.npu_weight_quant_batchmatmul`: a half-precision input by a quantised weight."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention.checks import CHIP
from shapecheck.packs.ascend.matmul import checks as shared
from shapecheck.packs.ascend.matmul import operands
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import checks, formats
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, contiguous, dtype, itemsize, not_covered, on_device, tensor

GROUP_SIZE = Rule(
    "antiquant-group-size",
    "antiquant_group_size is 0, or a multiple of 32 that is less than the number of inputs",
    hint="pass 0 when one group spans all inputs, as it may on one rank of many",
    source="source: Ascend/op-plugin 517f2e7, WeightQuantBatchMatmulV2KernelNpuOpApi.cpp",
    messages=("antiquant_group_size can be either 0 or a multiple of 32",),
)
_CHECKS = "source: ops-nn e5c3fa9, aclnn_weight_quant_batch_matmul_v2.cpp"
STRIDED = Rule(
    "weight-quant-strided",
    "the matrices are contiguous or plain transposes, and the other tensors contiguous",
    hint="call .contiguous() on the result of split, chunk or a slice of columns",
    source=_CHECKS,
    messages=("161002", "only support ... tensor is contiguous"),
)
SCALE_ORDER = Rule(
    "group-scales-not-as-weight",
    "scales and offsets by group are transposed if the weight is, and only then",
    "warning",
    hint="transpose them together with the weight, and make all or none of them contiguous",
    source=_CHECKS,
    messages=("161002", "must be consistent with weight (contiguous or transposed)"),
)
NZ_GROUPS = Rule(
    "int4-groups-not-for-nz",
    "except on Ascend 950, an int4 weight in the NZ format takes only whole groups of 64 or 128, "
    "and a multiple of 64 columns",
    "warning",
    hint="leave this weight in the ND format, or quantise it with a group size of 128",
    source=_CHECKS + "; vllm-ascend#5603",
    messages=("161002", "weight's format is [FRACTAL_NZ], antiquantGroupSize"),
)
PACKED_SCALE = Rule(
    "int64-antiquant-scale",
    "an int64 antiquant_scale is for at most 96 float16 rows by a transposed int8 weight, "
    "whose sizes are multiples of 64, with no groups and no quant_scale",
    hint="pass the scale in the dtype of x",
    source="doc: Ascend/op-plugin 517f2e7, torch_npu-npu_weight_quant_batchmatmul.md",
    messages=("161002", "when antiquantScale's dtype is DT_UINT64/DT_INT64"),
)
FLOAT_WEIGHT = Rule(
    "float-weight-scales",
    "a floating-point weight takes no offset; float8 is scaled by column and float4 by group, and MX groups are 32",
    hint="leave out antiquant_offset, and pass the checkpoint's group size",
    source=_CHECKS,
    messages=(
        "161002",
        "the value of antiquantOffsetOptional must be null",
        "only perchannel quantization is supported",
    ),
)
OFFSET_ALONE = Rule(
    "quant-offset-without-scale",
    "quant_offset goes with a quant_scale of the same shape",
    hint="these two quantise the result; the weight's own are antiquant_scale and antiquant_offset",
    source=GROUP_SIZE.source,
    messages=("quant_offset cannot exist in isolation from quant_scale",),
)


def check_strides(matrix: Array) -> None:
    if not contiguous(matrix):
        require(matrix.ndim == 2 and operands.is_transposed(matrix), STRIDED)


def check_packed_scale(x: Array, weight: Array, antiquant_group_size: int, quant_scale: Array | None) -> None:
    require(dtype(x) == "float16" and x.shape[0] <= 96 and contiguous(x), PACKED_SCALE)
    require(dtype(weight) == "int8" and operands.is_transposed(weight), PACKED_SCALE)
    require(weight.shape[0] % 64 == 0 and weight.shape[1] % 64 == 0, PACKED_SCALE)
    require(antiquant_group_size == 0 and quant_scale is None, PACKED_SCALE)


def check_output_scale(quant_scale: Array, quant_offset: Array | None, columns: int) -> None:
    require(chip() not in ("310P", "950"), CHIP)
    require(quant_scale.shape in ((columns,), (1, columns), (1,), (0,)), shared.SCALE_SHAPE)
    require(dtype(quant_scale) in ("float32", "int64", "uint64"), shared.QUANT_DTYPE)
    require(contiguous(quant_scale), STRIDED)
    if quant_offset is not None:
        require(quant_offset.shape == quant_scale.shape, OFFSET_ALONE)
        require(dtype(quant_offset) == "float32", shared.QUANT_DTYPE)


@contract_for("torch_npu.npu_weight_quant_batchmatmul", aliases=["torch.ops.npu.npu_weight_quant_batchmatmul"])
def npu_weight_quant_batchmatmul(
    x: Shaped[Array, "..."],
    weight: Shaped[Array, "..."],
    antiquant_scale: Shaped[Array, "..."],
    antiquant_offset: Array | None = None,
    quant_scale: Array | None = None,
    quant_offset: Array | None = None,
    bias: Array | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: Any = None,
) -> Array:
    require(on_device(x, weight, antiquant_scale, antiquant_offset), ON_NPU)
    require(on_device(quant_scale, quant_offset, bias), ON_NPU)
    if chip() == "310P" and (x.ndim > 2 or weight.ndim > 2):
        not_covered("batch axes, which only 310P takes")
    require(x.ndim == 2, common.RANK, stop=True)
    require(weight.ndim == 2, common.RANK, stop=True)
    require(inner_precise in (0, 1), checks.OPTION)
    require(dtype(x) in common.HALF, common.INPUT_DTYPE)
    weight_format = operands.weight_format(weight, weight_dtype, dtype(x))
    require(weight_format not in ("uint8", "float32", *common.HALF), operands.FORMATS, stop=True)
    checks.check_chip(weight_format)
    rows, inner_size = x.shape
    operands.check_weight(weight, weight_format, inner_size)
    columns = operands.columns_of(weight, weight_format, inner_size)
    require(rows > 0, checks.EMPTY)
    require(weight.numel() > 0, checks.EMPTY)
    check_strides(x)
    check_strides(weight)
    if chip() == "310P":
        require(dtype(x) == "float16" and weight_format == "int8", CHIP)
    if chip() != "950":
        require(inner_size <= 65535 and columns <= 65535, shared.TOO_LONG)
        require(rows <= 65535 or contiguous(x), shared.TOO_LONG)

    if antiquant_group_size == 0:
        require(antiquant_scale.shape in ((columns,), (1, columns), (1,), (1, 1)), shared.SCALE_SHAPE)
    else:
        require(32 <= antiquant_group_size < inner_size and antiquant_group_size % 32 == 0, GROUP_SIZE, stop=True)
        groups = formats.blocks(inner_size, antiquant_group_size)
        require(antiquant_scale.shape == (groups, columns), shared.SCALE_SHAPE, stop=True)
        if columns > 1:
            require(operands.is_transposed(antiquant_scale) == operands.is_transposed(weight), SCALE_ORDER)
        if weight_format == "int4" and chip() != "950":
            require(antiquant_group_size in (64, 128), NZ_GROUPS)
            require(inner_size % antiquant_group_size == 0 and columns % 64 == 0, NZ_GROUPS)
    if not operands.is_transposed(weight):
        require(contiguous(antiquant_scale), STRIDED)
    if weight_format not in ("int8", "int4"):
        require(antiquant_offset is None, FLOAT_WEIGHT)
        require((antiquant_group_size > 0) == (weight_format in formats.FOUR_BIT), FLOAT_WEIGHT)
    if dtype(antiquant_scale) in ("int64", "uint64"):
        check_packed_scale(x, weight, antiquant_group_size, quant_scale)
    elif itemsize(antiquant_scale) == 1 and weight_format in formats.FOUR_BIT:
        require(antiquant_group_size == 32, FLOAT_WEIGHT)
    else:
        require(antiquant_scale.dtype == x.dtype, shared.QUANT_DTYPE)
    if quant_scale is None:
        require(quant_offset is None, OFFSET_ALONE)
    else:
        check_output_scale(quant_scale, quant_offset, columns)
    if antiquant_offset is not None:
        require(antiquant_offset.shape == antiquant_scale.shape, shared.SCALE_SHAPE)
        offset_dtype = "int32" if itemsize(antiquant_scale) == 8 else dtype(x)
        require(dtype(antiquant_offset) == offset_dtype, shared.QUANT_DTYPE)
    if bias is not None:
        require(bias.shape in ((columns,), (1, columns), (0,)), shared.BIAS_SHAPE)
        require(contiguous(bias), STRIDED)
        if dtype(x) == "float16":
            require(dtype(bias) == "float16", shared.QUANT_DTYPE)
        elif dtype(bias) != "bfloat16":
            require(dtype(bias) == "float32", shared.QUANT_DTYPE)
        elif chip() != "950":
            require(dtype(bias) == "float32", checks.UNLISTED)
    return tensor((rows, columns), x.dtype if quant_scale is None else "int8")


@reference_for("torch_npu.npu_weight_quant_batchmatmul", ignored=["inner_precise"])
def compute(
    x: Array,
    weight: Array,
    antiquant_scale: Array,
    antiquant_offset: Array | None,
    bias: Array | None,
    antiquant_group_size: int,
    weight_dtype: Any,
) -> Array:
    inner_size = x.shape[-1]
    values = operands.weight_values(weight, operands.weight_format(weight, weight_dtype, dtype(x)), inner_size)
    if antiquant_offset is not None:
        values = values + operands.down_rows(antiquant_offset, inner_size, antiquant_group_size)
    product = x.float() @ (values * operands.down_rows(antiquant_scale, inner_size, antiquant_group_size))
    return (product if bias is None else product + bias).to(x.dtype)
