"""What the grouped products share. Rows are sorted by expert, and a group list says where each expert's rows end.

Weights, and whatever goes with them, are a list of one tensor with an axis of experts, or of a tensor for each expert.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.ascend.group_lists import SOURCE
from shapecheck.packs.ascend.matmul import checks as shared
from shapecheck.packs.ascend.matmul import operands
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import formats
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import (
    Array,
    chip,
    differences,
    dtype,
    itemsize,
    on_device,
)

Tensors = Any  # A sequence of tensors, or None.

PER_EXPERT = Rule(
    "expert-tensors-mismatch",
    "scales, offsets and biases are listed as the weights are: one stacked tensor, or alike tensors for every expert",
    hint="when the weights are a list of experts, pass the whole list of their scales",
    source=SOURCE,
    messages=("161002", "EZ1001", "must be equal with weight size[", "should be euqal with groupList length"),
)


def count_experts(weight: Sequence[Array]) -> int:
    require(all(each.shape == weight[0].shape for each in weight), PER_EXPERT, stop=True)
    return weight[0].shape[0] if weight[0].ndim == 3 else len(weight)


def shape_for_one(tensors: Sequence[Array], weight: Sequence[Array]) -> tuple[int, ...]:
    """The shape of one expert's part of a scale, offset or bias."""
    require(len(tensors) == len(weight) and tensors[0] is not None, PER_EXPERT, stop=True)
    require(on_device(tensors[0]), ON_NPU)
    if weight[0].ndim == 3:
        require(tensors[0].ndim >= 2 and tensors[0].shape[0] == weight[0].shape[0], PER_EXPERT, stop=True)
        return tuple(tensors[0].shape[1:])
    require(all(each.shape == tensors[0].shape for each in tensors), PER_EXPERT, stop=True)
    return tuple(tensors[0].shape)


def check_scale(scale: Sequence[Array], weight: Sequence[Array], name: str, inner_size: int, columns: int) -> None:
    """Each expert's is per column, per group of inputs, per block, or in the MX layout."""
    scale_shape = shape_for_one(scale, weight)
    if itemsize(scale[0]) == 1 and len(scale_shape) == 2:
        require(scale_shape == (formats.blocks(inner_size, 32), columns), shared.SCALE_SHAPE)
    elif itemsize(scale[0]) == 1:
        require(scale_shape == (formats.pairs_of_groups(inner_size), columns, 2), operands.MX_SCALE)
    elif len(scale_shape) == 2 and name == "int4":
        require(scale_shape[1] == columns and inner_size % scale_shape[0] == 0, shared.SCALE_SHAPE)
    elif len(scale_shape) == 2 and name != "int8" and scale_shape != (1, columns):
        require(scale_shape == (formats.blocks(inner_size, 128), formats.blocks(columns, 128)), operands.BLOCK_SCALE)
    elif chip() == "950":
        require(scale_shape in ((columns,), (1,), (1, columns)), shared.SCALE_SHAPE)
    else:
        require(scale_shape == (columns,), shared.SCALE_SHAPE)


def check_token_scale(token_scale: Array, weight: Array, weight_scale: Array, rows: int, inner_size: int) -> None:
    require(on_device(token_scale), ON_NPU)
    if itemsize(weight_scale) == 1:
        require(token_scale.shape == (rows, formats.pairs_of_groups(inner_size), 2), operands.MX_SCALE)
        return
    require(dtype(token_scale) == "float32", shared.QUANT_DTYPE)
    if dtype(weight) in formats.FP8 and weight_scale.ndim == weight.ndim and weight_scale.shape[-1] != weight.shape[-1]:
        require(token_scale.shape == (rows, formats.blocks(inner_size, 128)), operands.BLOCK_SCALE)
    else:
        require(token_scale.shape == (rows,), shared.SCALE_SHAPE)


def part_for(expert: int, tensors: Tensors, weight: Sequence[Array]) -> Array | None:
    if tensors is None or len(tensors) == 0 or tensors[0].shape == (0,):
        return None
    return tensors[0][expert] if weight[0].ndim == 3 else tensors[expert]


def four_bit_product(rows: Array, values: Array, scale: Array, token_scale: Array | None, bias: Array | None) -> Array:
    """The kernel splits int8 into two signed halves, which takes 8 off each value. The bias must put that back."""
    if bias is None or token_scale is None:
        raise not_modelled("int8 by int4 without a bias and a scale for each token")
    return operands.product(rows - 8, values, scale, None, bias) * token_scale[:, None]


def products(
    x: Array,
    weight: Sequence[Array],
    group_list: Array,
    group_list_type: int | None,
    scale: Tensors,
    token_scale: Array | None,
    bias: Tensors,
    offset: Tensors = None,
    x_dtype: Any = None,
    weight_dtype: Any = None,
) -> Array:
    """Each expert's rows by its weight, as float32. Rows past the last group are NaN."""
    input_format = operands.format_of(x, x_dtype)
    weight_format = operands.weight_format(weight[0], weight_dtype, input_format)
    multiply = four_bit_product if (input_format, weight_format) == ("int8", "int4") else operands.product
    rows = formats.decode(x, input_format)
    inner_size = rows.shape[1]
    result = rows.new_full((len(rows), operands.columns_of(weight[0], weight_format, inner_size)), float("nan"))
    counts = group_list.tolist() if group_list_type else differences(group_list.tolist(), start=0)
    for expert, (count, end) in enumerate(zip(counts, itertools.accumulate(counts), strict=True)):
        if count == 0:
            continue
        own = slice(end - count, end)
        values = operands.weight_values(part_for(expert, weight, weight), weight_format, inner_size)
        if (shift := part_for(expert, offset, weight)) is not None:
            values = values + operands.down_rows(shift, inner_size)
        scales = part_for(expert, scale, weight), None if token_scale is None else token_scale[own]
        result[own] = multiply(rows[own], values, *scales, part_for(expert, bias, weight))
    return result
