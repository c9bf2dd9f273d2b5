"""The experts' first product, SwiGLU and quantisation in one kernel: torch_npu's, and three of vllm-ascend's."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import group_lists, storage
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.matmul import checks as shared
from shapecheck.packs.ascend.matmul import groups, operands
from shapecheck.packs.ascend.matmul.groups import Tensors
from shapecheck.packs.ascend.matmul.transpose_matmul import BIAS
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import checks, formats
from shapecheck.packs.ascend.quant.swiglu_quant import ALIGNMENT, MX_MODE, activated
from shapecheck.packs.common import layers
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, dtype, itemsize, not_covered, on_device, tensor

VENDORS = "torch_npu.npu_grouped_matmul_swiglu_quant_v2"
STACKED = "torch.ops._C_ascend.grouped_matmul_swiglu_quant_weight_nz"
LISTED = "torch.ops._C_ascend.grouped_matmul_swiglu_quant_weight_nz_tensor_list"
EITHER = "torch.ops._C_ascend.grouped_matmul_swiglu_quant_v2"
SOURCE = "source: vllm-ascend 182b75ea84, csrc/gmm, the checks in op_host/op_api"

TOO_WIDE = Rule(
    "expert-too-wide",
    "on A2 and A3 the fused kernel takes at most 10,240 columns, or 8,192 in its tensor_list form, "
    "and fewer than 65,536 inputs, or 20,000 for a 4-bit weight",
    hint="split the experts by tensor parallelism, or call the product and the activation apart",
    source=SOURCE,
    messages=("n should not be greater than 10240",),
)
ASSIST = Rule(
    "int4-bias-missing",
    "int8 by int4 needs a float32 bias for each expert: eight times the sum of each scaled column",
    hint="pass the checkpoint's scale_bias, as bias or as weight_assist_matrix",
    source=SOURCE,
)


def check_product(
    x: Array,
    weight: Sequence[Array],
    weight_scale: Sequence[Array],
    x_scale: Array,
    group_list: Array,
    group_list_type: int | None,
    assist: Tensors,
    x_dtype: Any = None,
    weight_dtype: Any = None,
) -> int:
    """Gives the width of the activation."""
    require(on_device(x, weight[0]), ON_NPU)
    require(group_list_type in (None, 0, 1), checks.OPTION, stop=True)
    input_format = operands.format_of(x, x_dtype)
    weight_format = operands.format_of(weight[0], weight_dtype)
    operands.check_formats(input_format, weight_format)
    rows, inner_size = x.shape[0], x.shape[1] * operands.per_element(x, input_format)
    operands.check_weight(weight[0], weight_format, inner_size)
    columns = operands.columns_of(weight[0], weight_format, inner_size)
    require(columns % 2 == 0, layers.GATE_WIDTH, stop=True)
    experts_used = min(groups.count_experts(weight), group_list.shape[0])  # These kernels take a shorter list.
    group_lists.check_groups(group_list, group_list_type or 0, experts_used, rows)
    groups.check_scale(weight_scale, weight, weight_format, inner_size, columns)
    groups.check_token_scale(x_scale, weight[0], weight_scale[0], rows, inner_size)
    if weight_format == "int8":
        require(dtype(weight_scale[0]) in ("float32", *common.HALF), shared.QUANT_DTYPE)
    if input_format == "int8" and weight_format == "int4":
        require(itemsize(weight_scale[0]) == 8, shared.QUANT_DTYPE)
        require(assist is not None, ASSIST, stop=True)
        assist_shape = groups.shape_for_one(assist, weight)
        require(assist_shape == (columns,) and dtype(assist[0]) == "float32", ASSIST)
    if weight_format in ("int8", "int4") and chip() != "950":
        require(columns <= 10240 and inner_size < (20000 if weight_format == "int4" else 65536), TOO_WIDE)
    return columns // 2


def check_listed_or_stacked(weight: Sequence[Array]) -> None:
    require(len(weight) > 0, groups.PER_EXPERT, stop=True)
    require(weight[0].ndim == (3 if len(weight) == 1 else 2), common.RANK, stop=True)


def check_storage(weight: Array) -> None:
    """The operators take the weight to be in the NZ order, and some relabel one that is not."""
    if dtype(weight) == "int8":
        storage.check_nz(weight)
    else:
        skip("whether a packed weight is in the NZ order")


def int8_result(
    x: Array,
    weight: Sequence[Array],
    weight_scale: Sequence[Array],
    x_scale: Array,
    group_list: Array,
    group_list_type: int,
    assist: Tensors,
    limit: float,
) -> tuple[Array, Array]:
    """Beside an int8 weight the kernels ignore the bias."""
    bias = assist if dtype(weight[0]) == "int32" else None
    product = groups.products(x, weight, group_list, group_list_type, weight_scale, x_scale, bias)
    return formats.per_token(activated(product, limit))


@contract_for(STACKED)
def grouped_matmul_swiglu_quant_weight_nz(
    x: Shaped[Array, "_ _"],
    weight: Shaped[Array, "_ _ _"],
    weight_scale: Shaped[Array, "..."],
    x_scale: Shaped[Array, "..."],
    group_list: Shaped[Array, "_"],
    *,
    bias: Array | None = None,
    offset: Array | None = None,
    swiglu_limit: float = 0.0,
) -> tuple[Array, Array, Array]:
    require(dtype(x) == "int8", operands.FORMATS, stop=True)
    width = check_product(x, [weight], [weight_scale], x_scale, group_list, 0, None if bias is None else [bias])
    check_storage(weight)
    if offset is not None:
        skip("offset")
    return tensor((x.shape[0], width), "int8"), tensor((x.shape[0],), "float32"), tensor((), "float32")


@reference_for(STACKED, ignored=["offset"])
def compute_stacked(
    x: Array,
    weight: Array,
    weight_scale: Array,
    x_scale: Array,
    group_list: Array,
    bias: Array | None,
    swiglu_limit: float,
) -> tuple[Array, Array, Array]:
    assist = None if bias is None else [bias]
    values, scale = int8_result(x, [weight], [weight_scale], x_scale, group_list, 0, assist, swiglu_limit)
    return values, scale, scale.new_full((), float("nan"))


@contract_for(LISTED)
def grouped_matmul_swiglu_quant_weight_nz_tensor_list(
    x: Shaped[Array, "_ _"],
    weight: Sequence[Array],
    weight_scale: Sequence[Array],
    x_scale: Shaped[Array, "..."],
    group_list: Shaped[Array, "_"],
    *,
    bias: Array | None = None,
    offset: Array | None = None,
    swiglu_limit: float = 0.0,
) -> tuple[Array, Array, Array]:
    require(len(weight) > 0 and weight[0].ndim == 2, common.RANK, stop=True)
    require(dtype(x) == "int8" and dtype(weight[0]) == "int8", operands.FORMATS, stop=True)
    width = check_product(x, weight, weight_scale, x_scale, group_list, 0, None)
    require(width <= 4096, TOO_WIDE)
    check_storage(weight[0])
    if bias is not None or offset is not None:
        skip("bias and offset")
    return tensor((x.shape[0], width), "int8"), tensor((x.shape[0],), "float32"), tensor((x.shape[0],), "float32")


@reference_for(LISTED, ignored=["bias", "offset"])
def compute_listed(
    x: Array,
    weight: Sequence[Array],
    weight_scale: Sequence[Array],
    x_scale: Array,
    group_list: Array,
    swiglu_limit: float,
) -> tuple[Array, Array, Array]:
    values, scale = int8_result(x, weight, weight_scale, x_scale, group_list, 0, None, swiglu_limit)
    return values, scale, scale * float("nan")


@contract_for(EITHER)
def grouped_matmul_swiglu_quant_v2(
    x: Shaped[Array, "_ _"],
    weight: Sequence[Array],
    weight_scale: Sequence[Array],
    x_scale: Shaped[Array, "..."],
    group_list: Shaped[Array, "_"],
    smooth_scale: Array | None = None,
    weight_assist_matrix: Tensors = None,
    bias: Array | None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: int | None = 0,
    quant_mode: int | None = 0,
    quant_dtype: int | None = 0,
    transpose_weight: bool = False,
    group_list_type: int = 0,
    tuning_config: Sequence[int] = (),
    swiglu_limit: float = 0.0,
) -> tuple[Array, Array]:
    check_listed_or_stacked(weight)
    width = check_product(x, weight, weight_scale, x_scale, group_list, group_list_type, weight_assist_matrix)
    check_dequant_mode(dequant_mode, weight[0], weight_scale[0])
    if smooth_scale is not None or bias is not None or dequant_dtype != 0 or quant_mode != 0 or quant_dtype != 0:
        skip("smooth_scale, bias, dequant_dtype, quant_mode and quant_dtype")
    if transpose_weight or tuning_config:
        skip("transpose_weight and tuning_config")
    check_storage(weight[0])
    return tensor((x.shape[0], width), "int8"), tensor((x.shape[0],), "float32")


def check_dequant_mode(dequant_mode: int | None, weight: Array, weight_scale: Array) -> None:
    """Mode 0 is for a scale per column, 1 for one per group of inputs, and 2 for MX. Each adds an axis."""
    require(weight_scale.ndim == weight.ndim - 1 + (dequant_mode or 0), checks.OPTION)


@reference_for(EITHER, ignored=["dequant_mode", "dequant_dtype", "transpose_weight", "tuning_config"])
def compute_either(
    x: Array,
    weight: Sequence[Array],
    weight_scale: Sequence[Array],
    x_scale: Array,
    group_list: Array,
    weight_assist_matrix: Tensors,
    group_list_type: int,
    swiglu_limit: float,
) -> tuple[Array, Array]:
    return int8_result(
        x, weight, weight_scale, x_scale, group_list, group_list_type, weight_assist_matrix, swiglu_limit
    )


def target_of(quant_dtype: Any) -> str:
    """The manual gives 0 for int8."""
    return "int8" if quant_dtype == 0 else formats.named(quant_dtype, "int8")


def check_dequant_dtype(dequant_dtype: str) -> None:
    if chip() == "950":
        require(dequant_dtype in ("float32", "int8", *common.HALF), checks.OPTION)
    elif dequant_dtype != "float32":
        skip("dequant_dtype")


@contract_for(VENDORS, aliases=["torch.ops.npu.npu_grouped_matmul_swiglu_quant_v2"])
def npu_grouped_matmul_swiglu_quant_v2(
    x: Shaped[Array, "_ _"],
    weight: Sequence[Array],
    weight_scale: Sequence[Array],
    x_scale: Shaped[Array, "..."],
    group_list: Shaped[Array, "_"],
    *,
    smooth_scale: Array | None = None,
    weight_assist_matrix: Tensors = None,
    bias: Array | None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: Any = 0,
    quant_mode: int | None = 0,
    quant_dtype: Any = 1,
    group_list_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    x_dtype: Any = None,
    weight_dtype: Any = None,
    weight_scale_dtype: Any = None,
    x_scale_dtype: Any = None,
) -> tuple[Array, Array]:
    require(len(weight) == 1 or weight_scale_dtype is not None, groups.PER_EXPERT, stop=True)
    require(bias is None, BIAS)
    if smooth_scale is not None:
        skip("smooth_scale")
    if tuning_config:
        skip("tuning_config")
    if dequant_dtype not in (None, 0):
        check_dequant_dtype(formats.named(dequant_dtype, "float32"))
    if len(weight) > 0 and weight[0].ndim == 5:
        not_covered("a weight that is viewed in the NZ layout")
    check_listed_or_stacked(weight)
    width = check_product(
        x, weight, weight_scale, x_scale, group_list, group_list_type, weight_assist_matrix, x_dtype, weight_dtype
    )
    check_dequant_mode(dequant_mode, weight[0], weight_scale[0])
    if chip() != "950" and dtype(x) == "int8":
        check_storage(weight[0])
    target, shape = target_of(quant_dtype), (x.shape[0], width)
    if itemsize(weight_scale[0]) > 1:
        require(quant_mode in (None, 0) and weight_scale_dtype is None, checks.OPTION, stop=True)
        require(target in ("int8", *checks.EIGHT_BIT_FLOATS), checks.TARGET, stop=True)
        return checks.quantised(shape, target), tensor(shape[:1], "float32")
    require(quant_mode == MX_MODE, checks.OPTION, stop=True)
    require(formats.named(weight_scale_dtype, "uint8") == formats.E8M0, shared.QUANT_DTYPE)
    require(formats.named(x_scale_dtype, dtype(x_scale)) == formats.E8M0, shared.QUANT_DTYPE)
    require(target in (*formats.FP8, formats.FP4, "float4_e1m2fn_x2"), checks.TARGET, stop=True)
    require(width % 64 == 0, ALIGNMENT)
    values = checks.quantised(shape, target)
    scale = tensor((x.shape[0], formats.pairs_of_groups(width), 2), formats.E8M0)
    return tensor(values.shape, formats.FP4) if target == formats.FP4 else values, scale


@reference_for(
    VENDORS, ignored=["dequant_mode", "dequant_dtype", "tuning_config", "weight_scale_dtype", "x_scale_dtype"]
)
def compute_vendors(
    x: Array,
    weight: Sequence[Array],
    weight_scale: Sequence[Array],
    x_scale: Array,
    group_list: Array,
    weight_assist_matrix: Tensors,
    quant_mode: int | None,
    quant_dtype: Any,
    group_list_type: int | None,
    x_dtype: Any,
    weight_dtype: Any,
) -> tuple[Array, Array]:
    product = groups.products(
        x, weight, group_list, group_list_type, weight_scale, x_scale, weight_assist_matrix, None, x_dtype, weight_dtype
    )
    if quant_mode != MX_MODE:
        return formats.per_token(activated(product, 0), target_of(quant_dtype))
    return formats.in_own_dtypes(*formats.per_group(activated(product, 0), target_of(quant_dtype)))
