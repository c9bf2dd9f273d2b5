"""`torch_npu.npu_grouped_matmul`, as a mixture of experts calls it: one input, grouped by rows, and one result."""

from collections.abc import Sequence
from typing import Any

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import group_lists
from shapecheck.packs.ascend.attention.checks import CHIP
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.matmul import checks as shared
from shapecheck.packs.ascend.matmul import groups, operands
from shapecheck.packs.ascend.matmul.groups import Tensors
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import formats
from shapecheck.packs.ascend.quant.checks import UNLISTED, check_chip
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import (
    Array,
    chip,
    contiguous,
    dtype,
    each_at_least,
    itemsize,
    non_decreasing,
    not_covered,
    on_device,
    tensor,
)

FLOATS = ("float32", *common.HALF)

MODE = Rule(
    "grouped-matmul-mode",
    "group_type must be given, as -1, 0 or 2; split_item is 0 to 3, and group_list_type 0 to 2",
    hint="for experts, pass group_type=0 and split_item=2",
    source="source: Ascend/op-plugin 517f2e7, GroupedMatmulKernelNpuOpApi.cpp",
    messages=(
        "Requires manual passing group_type",
        "The group type must be -1, 0 or 2",
        "Invalid value of split_item",
        "groupListType shoule be 0 or 1",
    ),
)
SCALES = Rule(
    "grouped-matmul-scales",
    "a quantised weight needs its scale, and no other weight takes one",
    hint="pass scale if both operands are quantised alike, and antiquant_scale if the weight is narrower than a "
    "floating-point input; an int32 result needs neither",
    source=group_lists.SOURCE,
    messages=(
        "161002",
        "EZ1001",
        "scale must not be nullptr in quant",
        "antiquantScale must not be nullptr in antiquant",
        "Detected ... inputs is not empty",
    ),
)
LONG_LIST = Rule(
    "too-many-weight-tensors",
    "except on Ascend 950, a list holds at most 128 weights",
    "warning",
    hint="stack the experts into one tensor",
    source=group_lists.SOURCE,
)
SPLIT = Rule(
    "split-item-mismatch",
    "one input that a tensor divides into groups of rows has one result, and inputs without groups have one each",
    hint="pass split_item=2 with group_type=0, and split_item=0 with group_type=-1",
    source=group_lists.SOURCE,
    messages=("161002", "splitItem should be 2/3", "When splitItem is 2/3, groupType can not be -1"),
)
TRANSPOSED = Rule(
    "grouped-matmul-transposed",
    "an input that is grouped by rows is no transposed view, and the weights of a list are all transposed or none",
    hint="call .contiguous() on x, and prepare all the weights in one way",
    source=group_lists.SOURCE,
    messages=("161002", "x can not be transposed", "transpose state must be the same for each tensor in weight"),
)
UNUSED = Rule(
    "grouped-matmul-argument",
    "only int8 by int4 takes an offset, int4 by int4 takes no bias, and the activation's tensors are reserved",
    hint="leave the argument out; a weight's zero points go in antiquant_offset",
    source=group_lists.SOURCE,
    messages=(
        "161002",
        "offset must be nullptr in quant",
        "A4W4: ... must be null",
        "activation...Optional must be nullptr",
    ),
)
ACTIVATION = Rule(
    "grouped-matmul-activation",
    "act_type is 0, or for int8 by int8 one of 1, 2, 4 and 5",
    hint="apply the activation to the result instead",
    source=group_lists.SOURCE,
    messages=("161002", "case dose not support activation", "Activation function only support"),
)
NO_OFFSET = Rule(
    "antiquant-offset-missing",
    "some releases for A2 and A3 refuse an integer weight that has no antiquant_offset",
    "warning",
    hint="pass zeros in the shape of antiquant_scale",
    source=group_lists.SOURCE,
    messages=("161002", "antiquantOffset must not be nullptr in antiquant"),
)


def first(tensors: Tensors) -> Array | None:
    return None if tensors is None or len(tensors) == 0 else tensors[0]


def check_formats(input_format: str, weight_format: str) -> None:
    if input_format not in FLOATS:
        operands.check_formats(input_format, weight_format)
    elif input_format == "float32" or weight_format in FLOATS:
        require(weight_format == input_format, common.MIXED_DTYPES, stop=True)
    else:
        require(weight_format != "uint8", operands.FORMATS, stop=True)
        check_chip(weight_format)


def check_int8_dtypes(scale: Array, result_dtype: str) -> None:
    require(dtype(scale) in ("float32", "bfloat16", "int64", "uint64"), shared.QUANT_DTYPE)
    require(result_dtype in ("int8", *common.HALF), shared.QUANT_DTYPE)
    if chip() != "950":
        listed = "int8" if itemsize(scale) == 8 else "float16" if dtype(scale) == "float32" else "bfloat16"
        require(result_dtype == listed, UNLISTED)


def check_other_forms(x: Sequence[Array], weight: Sequence[Array], group_type: int | None) -> None:
    """What holds however the groups are given."""
    if len(x) > 1:
        require(len(x) == len(weight), groups.PER_EXPERT, stop=True)
    require(x[0].ndim >= 2 and weight[0].ndim >= 2, common.RANK, stop=True)
    if group_type != 2 and dtype(x[0]) in FLOATS and dtype(weight[0]) in common.HALF:
        require(x[0].dtype == weight[0].dtype, common.MIXED_DTYPES)
        require(x[0].shape[-1] == weight[0].shape[-2], shared.INNER_SIZE)


def check_host_groups(group_list: Sequence[int], x: Sequence[Array], weight: Sequence[Array]) -> None:
    require(each_at_least(group_list, 0), common.NEGATIVE_LENGTH)
    require(non_decreasing(group_list), common.NOT_CUMULATIVE)
    if len(x) == 1 and len(weight) > 1:
        require(len(group_list) == len(weight), group_lists.GROUP_LIST, stop=True)
        require(group_list[-1] == x[0].shape[0], group_lists.GROUP_ROWS)


def check_extras(input_format: str, weight_format: str, bias: Tensors, offset: Tensors, act_type: int | None) -> None:
    if input_format == "int8" and weight_format == "int8":
        require(act_type in (None, 0, 1, 2, 4, 5), ACTIVATION)
    elif input_format not in formats.FP8:
        require(act_type in (None, 0), ACTIVATION)
    if input_format != "int8" or weight_format != "int4":
        require(first(offset) is None, UNUSED)
    if first(bias) is None or bias[0].shape == (0,):
        return
    require(input_format != "int4", UNUSED)
    if input_format == "int8" and weight_format == "int4":
        require(dtype(bias[0]) == "float32", shared.QUANT_DTYPE)
    elif input_format == "int8" and chip() != "950":
        require(dtype(bias[0]) in ("int32", "bfloat16"), UNLISTED)


@contract_for(
    "torch_npu.npu_grouped_matmul",
    aliases=["torch.ops.npu.npu_grouped_matmul"],
    renamed={"pertoken_scale": "per_token_scale"},
)
def npu_grouped_matmul(
    x: Sequence[Array],
    weight: Sequence[Array],
    *,
    bias: Tensors = None,
    scale: Tensors = None,
    offset: Tensors = None,
    antiquant_scale: Tensors = None,
    antiquant_offset: Tensors = None,
    per_token_scale: Tensors = None,
    group_list: Any = None,
    activation_input: Tensors = None,
    activation_quant_scale: Tensors = None,
    activation_quant_offset: Tensors = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: Any = None,
    x_dtype: Any = None,
    weight_dtype: Any = None,
    scale_dtype: Any = None,
    per_token_scale_dtype: Any = None,
) -> list[Array]:
    require(len(x) > 0 and len(weight) > 0, groups.PER_EXPERT, stop=True)
    require(split_item in (None, 0, 1, 2, 3), MODE, stop=True)
    require(first(activation_input) is None, UNUSED)
    require(first(activation_quant_scale) is None and first(activation_quant_offset) is None, UNUSED)
    if isinstance(group_list, (list, tuple)):
        check_other_forms(x, weight, group_type)
        if group_type != 2:
            check_host_groups(group_list, x, weight)
        not_covered("the scales and the results of a call with a group list on the host")
    require(group_type in (-1, 0, 2), MODE, stop=True)
    require(group_list_type in (None, 0, 1, 2), MODE, stop=True)
    if group_type == -1:
        require(split_item not in (2, 3), SPLIT, stop=True)
    elif group_type == 0 and len(x) == 1 and (len(weight) > 1 or weight[0].ndim == 3):
        require(split_item in (2, 3), SPLIT, stop=True)
    if group_type != 0 or split_item not in (2, 3) or len(x) > 1:
        check_other_forms(x, weight, group_type)
        not_covered("several inputs or results, and groups of columns")
    require(group_list is not None, group_lists.GROUP_LIST, stop=True)
    require(on_device(x[0], weight[0]), ON_NPU)
    require(x[0].ndim == 2, common.RANK, stop=True)
    require(weight[0].ndim == (3 if len(weight) == 1 else 2), common.RANK, stop=True)
    require(not operands.is_transposed(x[0]), TRANSPOSED)
    if len(weight) > 1:
        require(all(each.dtype == weight[0].dtype for each in weight), common.MIXED_DTYPES)
        require(operands.is_transposed(weight[0]) == operands.is_transposed(weight[-1]), TRANSPOSED)

    input_format = operands.format_of(x[0], x_dtype)
    weight_format = operands.weight_format(weight[0], weight_dtype, input_format)
    if dtype(weight[0]) == "float32" and first(antiquant_scale) is None:
        require(x[0].dtype == weight[0].dtype, common.MIXED_DTYPES, stop=True)
    check_formats(input_format, weight_format)
    rows, inner_size = x[0].shape[0], x[0].shape[1] * operands.per_element(x[0], input_format)
    operands.check_weight(weight[0], weight_format, inner_size)
    columns = operands.columns_of(weight[0], weight_format, inner_size)
    if group_list_type == 2:
        require(group_list.shape == (groups.count_experts(weight), 2), group_lists.GROUP_LIST)
        require(dtype(group_list) == "int64", group_lists.GROUP_LIST)
        skip("the values of a sparse list of groups")
    else:
        group_lists.check_groups(group_list, group_list_type or 0, groups.count_experts(weight), rows)
    check_extras(input_format, weight_format, bias, offset, act_type)
    if chip() == "310P":
        require(input_format == "float16" and weight_format == "float16", CHIP)
        require(len(weight) == 1 and columns % 16 == 0, CHIP)
    if tuning_config or (act_type and input_format in formats.FP8):
        skip("tuning_config, and an activation after a float8 product")
    if chip() != "950":
        require(len(weight) <= 128, LONG_LIST)
        require(inner_size <= 65535 and (columns <= 65535 or not contiguous(weight[0])), shared.TOO_LONG)

    result_dtype = formats.named(output_dtype, dtype(x[0]))
    is_weight_only = weight_format != input_format and input_format in common.HALF
    is_antiquantised = is_weight_only or (input_format in formats.FP8 and weight_format == formats.FP4)
    is_scaled = input_format not in FLOATS and not is_antiquantised
    require((first(antiquant_scale) is not None) == is_antiquantised, SCALES, stop=True)
    if result_dtype != "int32":
        require((first(scale) is not None) == is_scaled, SCALES, stop=True)
    if input_format in FLOATS:
        require(result_dtype == input_format, shared.QUANT_DTYPE)
        require(per_token_scale is None or len(per_token_scale) == 0, SCALES, stop=True)
    if first(bias) is not None and bias[0].shape != (0,):
        bias_shape = groups.shape_for_one(bias, weight)
        require(bias_shape == (columns,), shared.BIAS_SHAPE)
        if input_format in FLOATS and chip() != "950":
            require(dtype(bias[0]) == ("float16" if input_format == "float16" else "float32"), UNLISTED)

    scales = antiquant_scale if is_antiquantised else scale
    if first(scales) is not None and result_dtype != "int32":
        groups.check_scale(scales, weight, weight_format, inner_size, columns)
        is_mx = itemsize(scales[0]) == 1
        if is_mx and is_scaled:
            require(formats.named(scale_dtype, dtype(scales[0])) == formats.E8M0, shared.QUANT_DTYPE)
        if is_mx and not is_weight_only:
            require(first(per_token_scale) is not None, SCALES, stop=True)
            require(formats.named(per_token_scale_dtype, dtype(per_token_scale[0])) == formats.E8M0, shared.QUANT_DTYPE)
        if is_weight_only and not is_mx:
            require(scales[0].dtype == x[0].dtype, shared.QUANT_DTYPE)
        elif weight_format == "int8":
            check_int8_dtypes(scales[0], result_dtype)
        elif weight_format == "int4":
            require(itemsize(scales[0]) == 8 and result_dtype in common.HALF, shared.QUANT_DTYPE)
        else:
            require(result_dtype in FLOATS, shared.QUANT_DTYPE)
        if first(offset) is not None:
            require(offset[0].shape == scales[0].shape, shared.SCALE_SHAPE)
            require(dtype(offset[0]) == "float32", shared.QUANT_DTYPE)
            skip("the scales of int8 by int4 with an offset")
        elif first(per_token_scale) is not None:
            require(len(per_token_scale) == 1, groups.PER_EXPERT)
            groups.check_token_scale(per_token_scale[0], weight[0], scales[0], rows, inner_size)
    if is_weight_only and weight_format in ("int8", "int4") and chip() != "950":
        require(first(antiquant_offset) is not None, NO_OFFSET)
    if first(antiquant_offset) is not None:
        require(is_antiquantised and len(antiquant_offset) == len(weight), SCALES, stop=True)
        require(antiquant_offset[0].shape == antiquant_scale[0].shape, shared.SCALE_SHAPE)
        require(antiquant_offset[0].dtype == x[0].dtype, shared.QUANT_DTYPE)
    return [tensor((rows, columns), result_dtype)]


@reference_for("torch_npu.npu_grouped_matmul", ignored=["tuning_config", "scale_dtype", "per_token_scale_dtype"])
def compute(
    x: Sequence[Array],
    weight: Sequence[Array],
    bias: Tensors,
    scale: Tensors,
    antiquant_scale: Tensors,
    antiquant_offset: Tensors,
    per_token_scale: Tensors,
    group_list: Array,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    output_dtype: Any,
    x_dtype: Any,
    weight_dtype: Any,
) -> list[Array]:
    result_dtype = formats.named(output_dtype, dtype(x[0]))
    if group_type != 0 or split_item not in (2, 3) or len(x) > 1 or group_list_type == 2 or result_dtype == "int8":
        raise not_modelled("this form of torch_npu.npu_grouped_matmul")
    scales, token_scale = antiquant_scale if first(scale) is None else scale, first(per_token_scale)
    if result_dtype == "int32":
        scales, token_scale = None, None
    result = groups.products(
        x[0], weight, group_list, group_list_type, scales, token_scale, bias, antiquant_offset, x_dtype, weight_dtype
    )
    return [formats.cast(result.nan_to_num(-(2**31)) if result_dtype == "int32" else result, result_dtype)]
