"""Quantised operands of a matrix product: their true sizes, their scales, and their values as float32."""

from collections.abc import Sequence
from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.ascend.matmul import checks as shared
from shapecheck.packs.ascend.quant import formats
from shapecheck.packs.ascend.quant.checks import check_chip
from shapecheck.vocabulary import Array, contiguous, dtype, itemsize

MANUAL = "doc: ops-nn e5c3fa9, aclnnQuantMatmulV5.md"

FORMATS = Rule(
    "matmul-operand-formats",
    "the kernel does not multiply these two formats",
    hint="a uint8 tensor that holds float4 or hifloat8 must be named so, in the operand's dtype argument",
    source=MANUAL + "; ops-transformer c29bc10, aclnn_grouped_matmul.cpp",
    messages=("161002", "EZ1001", "there is no matching xDtype and weightDtype pattern"),
)
PACKED_AXIS = Rule(
    "packed-axis",
    "a 4-bit weight is unpacked along the axis that is last in memory",
    hint="a weight that is packed along its inputs must stay a transposed view: do not make it contiguous",
    source="source: Ascend/op-plugin 517f2e7, QuantMatmulKernelNpuOpApi.cpp and GroupedMatmulKernelNpuOpApi.cpp",
)
MX_SCALE = Rule(
    "mx-scale-shape",
    "MX scales are (rows, ceil(K / 64), 2) for the input and (ceil(K / 64), columns, 2) for the weight",
    hint="round the number of groups of 32 up, not down, and then pad it to an even number",
    source=MANUAL,
)
GROUP_SIZES = Rule(
    "mx-group-sizes",
    "an MX scale covers 32 inputs of one row or column",
    hint="pass group_sizes=[1, 1, 32]; a size of 0 is worked out from the shapes",
    source=MANUAL,
)
BLOCK_SCALE = Rule(
    "block-scale-shape",
    "block scales are (rows, ceil(K / 128)) for the input and (ceil(K / 128), ceil(columns / 128)) for the weight",
    hint="transpose the scale with the weight, and shard both at multiples of 128",
    source=MANUAL,
)


def format_of(operand: Array, read_as: Any) -> str:
    name = formats.named(read_as, dtype(operand))
    return "int4" if name == "int32" else name


def weight_format(weight: Array, read_as: Any, input_format: str) -> str:
    """Beside a narrower input, a float32 weight holds eight float4 values in each element."""
    name = format_of(weight, read_as)
    return formats.FP4 if name == "float32" and input_format != "float32" else name


def check_formats(input_format: str, weight_format: str) -> None:
    if input_format in formats.FP8:
        require(weight_format in (*formats.FP8, formats.FP4), FORMATS, stop=True)
    elif input_format == "int8":
        require(weight_format in ("int8", "int4"), FORMATS, stop=True)
    else:
        require(input_format in ("hifloat8", *formats.FOUR_BIT), FORMATS, stop=True)
        require(weight_format == input_format, FORMATS, stop=True)
    check_chip(weight_format)


def check_group_sizes(group_sizes: Sequence[int] | None) -> None:
    if group_sizes:
        require(len(group_sizes) == 3, GROUP_SIZES, stop=True)
        require(group_sizes[0] in (0, 1) and group_sizes[1] in (0, 1) and group_sizes[2] in (0, 32), GROUP_SIZES)


def per_element(operand: Array, name: str) -> int:
    return 2 * itemsize(operand) if name in formats.FOUR_BIT else 1


def is_transposed(matrix: Array) -> bool:
    """Whether its last two axes are those of a contiguous tensor, swapped."""
    rows, columns = matrix.shape[-2], matrix.shape[-1]
    return bool(rows > 1 and columns > 1 and matrix.stride(-2) == 1 and matrix.stride(-1) == rows)


def check_weight(weight: Array, name: str, inner_size: int) -> None:
    """The weight is (..., inputs, outputs), with one of the two packed if it has four bits."""
    if name not in formats.FOUR_BIT:
        require(weight.shape[-2] == inner_size, shared.INNER_SIZE)
    elif weight.shape[-2] != inner_size:
        require(per_element(weight, name) * weight.shape[-2] == inner_size, shared.INNER_SIZE, stop=True)
        require(weight.shape[-2] == 1 or weight.shape[-1] == 1 or not contiguous(weight), PACKED_AXIS)


def columns_of(weight: Array, name: str, inner_size: int) -> int:
    stored: int = weight.shape[-1]
    return per_element(weight, name) * stored if name in formats.FOUR_BIT and weight.shape[-2] == inner_size else stored


def weight_values(weight: Array, name: str, inner_size: int) -> Array:
    return formats.decode(weight, name) if weight.shape[-2] == inner_size else formats.decode(weight.mT, name).mT


def mx_scaled(values: Array, scale: Array) -> Array:
    """Values (..., rows, K) under their scales (..., rows, pairs, 2)."""
    return values * formats.factors(scale).flatten(-2).repeat_interleave(32, -1)[..., : values.shape[-1]]


def mx_scaled_weight(values: Array, scale: Array) -> Array:
    return mx_scaled(values.mT, scale.transpose(-3, -2)).mT


def down_rows(parameter: Array, inner_size: int, group_size: int = 0) -> Array:
    """A weight's scale or offset, (columns,) or (groups, columns), with a row for each of the weight's."""
    values = formats.factors(parameter)
    if values.ndim < 2 or values.shape[-2] == 1:
        return values
    return values.repeat_interleave(group_size or inner_size // values.shape[-2], -2)[..., :inner_size, :]


def product(rows: Array, values: Array, scale: Array | None, token_scale: Array | None, bias: Array | None) -> Array:
    """An integer bias is added before the scales, and a floating-point one after them."""
    if scale is not None and scale.ndim >= 3:
        rows, values, scale, token_scale = mx_scaled(rows, token_scale), mx_scaled_weight(values, scale), None, None
    elif scale is not None and token_scale is not None and token_scale.ndim == 2:
        by_column = scale.repeat_interleave(128, 1)[:, : values.shape[1]]
        rows = rows * token_scale.repeat_interleave(128, 1)[:, : len(values)]
        values, scale, token_scale = values * down_rows(by_column, len(values), 128), None, None
    elif scale is not None and scale.ndim == 2:
        values, scale = values * down_rows(scale, len(values), 32 if scale.itemsize == 1 else 0), None
    result = rows @ values
    if bias is not None and not bias.is_floating_point():
        result, bias = result + bias, None
    if scale is not None:
        result = result * formats.factors(scale)
    if token_scale is not None:
        result = result * token_scale[:, None]
    return result if bias is None else result + bias
