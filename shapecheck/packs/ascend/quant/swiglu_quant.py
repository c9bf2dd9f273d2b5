"""SwiGLU that quantises its result, in torch_npu and in vllm-ascend. All take a count of rows for each expert."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import group_lists
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import checks, formats
from shapecheck.packs.common import layers
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, dtype, not_covered, on_device, tensor

DEQUANT = "torch.ops._C_ascend.npu_dequant_swiglu_quant"
GROUP = "torch.ops._C_ascend.npu_swiglu_group_quant"
VENDORS = "torch_npu.npu_dequant_swiglu_quant"
MX_MODE = 2
FLOATS = ("float32", *common.HALF)
_MANUALS = "doc: op-plugin 517f2e7, torch_npu-npu_dequant_swiglu_quant.md; ops-nn e5c3fa9, aclnnDequantSwigluQuantV2.md"

ALIGNMENT = Rule(
    "swiglu-width-unaligned",
    "the gate and the up projection together are a multiple of 64 wide for int8, 128 for MX and 256 for float8 blocks",
    hint="split the intermediate size among fewer ranks, or pad it",
    source="source: vllm-ascend 182b75ea84, torch_binding.cpp and dequant_swiglu_quant_tiling.cpp; "
    "doc: Ascend/op-plugin 517f2e7, torch_npu-npu_grouped_matmul_swiglu_quant_v2.md",
    messages=("561002", "last dimension of x must be exactly divisible by 64"),
)
TOO_WIDE = Rule(
    "swiglu-row-too-wide",
    "on A2 and A3 a row of a grouped call must fit a core's buffer, which holds at most 10,560 columns",
    hint="split the experts by tensor parallelism, or call npu_swiglu and npu_dynamic_quant",
    source="source: ops-nn e5c3fa9, dequant_swiglu_quant_tiling.cpp, with the 192 KiB buffer of these chips",
    messages=("561002", "Count MaxDim failed"),
)
NOT_QUANTISED = Rule(
    "swiglu-input-not-quantised",
    "only an int32 input is dequantised, so no other takes activation_scale or bias",
    hint="ask the product for an int32 result, or let it apply the scales and the bias",
    source=_MANUALS,
)
CLAMP = Rule(
    "swiglu-clamp-not-positive",
    "clamp_limit is positive, even in the mode that does not clamp",
    hint="if the model has no limit, pass swiglu_mode=0 and leave clamp_limit out",
    source="source: Ascend/op-plugin 517f2e7, DequantSwigluQuantOpApi.cpp",
    messages=("clamp_limit should be positive finite",),
)
STATIC = Rule(
    "static-quant-without-scale",
    "quant_mode 0, the default, is static: it needs quant_scale, and works out no scale for each token",
    "warning",
    hint="pass quant_mode=1",
    source=_MANUALS,
)
UNDOCUMENTED = Rule(
    "swiglu-form-not-documented",
    "the manuals want activation_scale beside int32, no quant_offset in quant_mode 1, "
    "and with groups no bias and at most 7,232 columns; only Ascend 950 reads activate_dim",
    "warning",
    hint="some releases refuse this call or ignore the argument: call npu_swiglu and npu_dynamic_quant instead",
    source=_MANUALS,
    messages=("Quant_offset must be None in dynamic quant mode",),
)


def activated(x: Array, limit: float, alpha: float = 1.0, shift: float = 0.0) -> Array:
    """A limit of 0 means none."""
    gate, up = x.float().chunk(2, -1)
    if limit > 0:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (up + shift)


def expert_of_rows(counts: Array, rows: int) -> Array:
    """Rows past the last group get the number of experts."""
    import torch

    return (torch.arange(rows, device=counts.device)[:, None] >= counts.cumsum(0)).sum(1)


def check_input(x: Array, is_tiled_by_group: bool) -> int:
    require(x.ndim >= 2, common.RANK, stop=True)
    require(dtype(x) in ("int32", *common.HALF), common.INPUT_DTYPE)
    width: int = x.shape[-1]
    require(width > 0 and width % 2 == 0, layers.GATE_WIDTH, stop=True)
    if chip() != "950" and is_tiled_by_group:
        require(width % 64 == 0, ALIGNMENT)
        require(width <= 10560, TOO_WIDE)
    return width


def check_dequantisers(x: Array, weight_scale: Array, token_scale: Array | None, groups: int, rows: int) -> None:
    width = x.shape[-1]
    require(weight_scale is not None, checks.PARAMETER_SHAPE, stop=True)
    require(dtype(weight_scale) == "float32", checks.PARAMETER_DTYPE)
    require(weight_scale.shape[-1] == width and weight_scale.numel() == groups * width, checks.PARAMETER_SHAPE)
    if token_scale is not None:
        require(dtype(token_scale) == "float32", checks.PARAMETER_DTYPE)
        require(token_scale.numel() == rows, checks.PARAMETER_SHAPE)


def check_quantiser(part: Array, group_index: Array | None, width: int, is_static: bool) -> None:
    """`part` is the scale or the offset of the result."""
    if group_index is None:
        require(part.numel() in (1, width), checks.PARAMETER_SHAPE)
        require(dtype(part) == "float32" or chip() == "950", checks.PARAMETER_DTYPE)
        return
    require(dtype(part) in FLOATS, checks.PARAMETER_DTYPE)
    if is_static and part.ndim == 1:
        require(part.shape[0] == group_index.shape[0], checks.PARAMETER_SHAPE)
    else:
        require(part.shape[-1] == width and part.numel() == group_index.shape[0] * width, checks.PARAMETER_SHAPE)


def check_scales(
    x: Array,
    weight_scale: Array | None,
    activation_scale: Array | None,
    bias: Array | None,
    quant_scale: Array | None,
    quant_offset: Array | None,
    group_index: Array | None,
    quant_mode: int,
) -> None:
    require(on_device(x, weight_scale, activation_scale), ON_NPU)
    require(on_device(bias, quant_scale, quant_offset), ON_NPU)
    require(quant_mode in (0, 1), checks.OPTION, stop=True)
    width = x.shape[-1]
    experts = 1 if group_index is None else group_index.shape[0]
    rows = x.shape[0] if x.ndim == 2 else x.numel() // width
    if group_index is not None and group_index.ndim == 1:
        group_lists.check_groups(group_index, 1, experts, rows)
    elif group_index is not None:
        require(group_index.shape[1:] == (2,) and dtype(group_index) == "int64", group_lists.GROUP_LIST)
        skip("the values of a sparse list of groups")
    if dtype(x) == "int32":
        check_dequantisers(x, weight_scale, activation_scale, experts, rows)
    else:
        require(activation_scale is None, NOT_QUANTISED)
        require(bias is None, NOT_QUANTISED)
    if bias is not None:
        require(dtype(bias) in ("int32", *FLOATS), checks.PARAMETER_DTYPE)
        require(bias.shape[-1] == width and bias.numel() == experts * width, checks.PARAMETER_SHAPE)
    if quant_scale is not None:
        check_quantiser(quant_scale, group_index, width // 2, quant_mode == 0)
    if quant_mode == 1:
        require(quant_offset is None, UNDOCUMENTED)
    elif quant_offset is not None:
        check_quantiser(quant_offset, group_index, width // 2, True)
    if quant_mode == 0:
        require(quant_scale is not None, STATIC)


def dequantised(x: Array, weight_scale: Array | None, token_scale: Array | None, group_index: Array | None) -> Array:
    """Rows past the last group are NaN."""
    import torch

    rows = x.flatten(0, -2).float()
    if weight_scale is None or x.is_floating_point():
        weight_scale = rows.new_ones(1 if group_index is None else len(group_index), x.shape[-1])
    scales = weight_scale.reshape(-1, x.shape[-1])
    if group_index is not None:
        if group_index.ndim != 1:
            raise not_modelled("a sparse list of groups")
        with_padding = torch.nn.functional.pad(scales, (0, 0, 0, 1), value=float("nan"))
        scales = with_padding[expert_of_rows(group_index, rows.shape[0])]
    return (rows * scales * (1 if token_scale is None else token_scale.reshape(-1, 1))).view(x.shape)


@contract_for(VENDORS, aliases=["torch.ops.npu.npu_dequant_swiglu_quant"])
def vendors_dequant_swiglu_quant(
    x: Shaped[Array, "..."],
    *,
    weight_scale: Array | None = None,
    activation_scale: Array | None = None,
    bias: Array | None = None,
    quant_scale: Array | None = None,
    quant_offset: Array | None = None,
    group_index: Array | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: Any = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Array, Array]:
    require(swiglu_mode in (0, 1, 2), checks.OPTION)
    require(clamp_limit > 0, CLAMP)
    if activate_dim not in (None, -1, x.ndim - 1) and chip() in (None, "950"):
        not_covered("an activation along another axis than the last")
    width = check_input(x, group_index is not None)
    check_scales(x, weight_scale, activation_scale, bias, quant_scale, quant_offset, group_index, quant_mode)
    if dtype(x) == "int32":
        require(activation_scale is not None, UNDOCUMENTED)
    if group_index is not None and chip() != "950":
        require(width <= 7232, UNDOCUMENTED)
        require(bias is None, UNDOCUMENTED)
    target = formats.named(dst_type, "int8")
    if chip() in (None, "950"):
        require(round_mode in (None, 0, 1, 2, 3, 4), checks.OPTION)
    else:  # These chips ignore all three.
        require(target == "int8", checks.ONLY_950)
        require(activate_dim in (None, -1, x.ndim - 1), UNDOCUMENTED)
        target = "int8"
    require(target in ("int8", *checks.EIGHT_BIT_FLOATS, formats.FP4, "float4_e1m2fn_x2"), checks.TARGET, stop=True)
    return checks.quantised((*x.shape[:-1], width // 2), target), tensor(x.shape[:-1], "float32")


@reference_for(VENDORS)
def compute_vendors(
    x: Array,
    weight_scale: Array | None,
    activation_scale: Array | None,
    group_index: Array | None,
    activate_left: bool,
    quant_mode: int,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
) -> tuple[Array, Array]:
    if quant_mode != 1:
        raise not_modelled(f"static quantisation by {VENDORS}")
    values = dequantised(x, weight_scale, activation_scale, group_index)
    if swiglu_mode == 1:
        values = values.unflatten(-1, (-1, 2)).mT.flatten(-2)
    elif not activate_left:
        values = values.roll(x.shape[-1] // 2, -1)
    return formats.per_token(
        activated(values, clamp_limit, glu_alpha, glu_bias) if swiglu_mode else activated(values, 0)
    )


@contract_for(DEQUANT)
def npu_dequant_swiglu_quant(
    x: Shaped[Array, "..."],
    *,
    weight_scale: Array = None,
    activation_scale: Array | None = None,
    bias: Array | None = None,
    quant_scale: Array | None = None,
    quant_offset: Array | None = None,
    group_index: Array | None = None,
    activate_left: bool = True,
    quant_mode: int = 0,
    swiglu_mode: int = 0,
    clamp_limit: float = 0.0,
    glu_alpha: float = 1.0,
    glu_bias: float = 0.0,
) -> tuple[Array, Array]:
    require(swiglu_mode in (0, 1), checks.OPTION)
    require(clamp_limit >= 0, checks.OPTION)
    is_tiled_by_group = group_index is not None or (swiglu_mode == 1 and dtype(x) == "int32")
    width = check_input(x, is_tiled_by_group)
    check_scales(x, weight_scale, activation_scale, bias, quant_scale, quant_offset, group_index, quant_mode)
    return tensor((*x.shape[:-1], width // 2), "int8"), tensor(x.shape[:-1], "float32")


@reference_for(DEQUANT)
def compute_dequant(
    x: Array,
    weight_scale: Array | None,
    activation_scale: Array | None,
    group_index: Array | None,
    quant_mode: int,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
) -> tuple[Array, Array]:
    if quant_mode != 1:
        raise not_modelled(f"static quantisation by {DEQUANT}")
    values = dequantised(x, weight_scale, activation_scale, group_index)
    return formats.per_token(
        activated(values, clamp_limit, glu_alpha, glu_bias) if swiglu_mode else activated(values, 0)
    )


@contract_for(GROUP)
def npu_swiglu_group_quant(
    x: Shaped[Array, "..."],
    topk_weight: Array | None,
    group_index: Array | None,
    dst_type: Any = "float8_e4m3fn",
    quant_mode: int = 1,
    group_size: int = 128,
    round_scale: bool = False,
    ue8m0_scale: bool = False,
    output_origin: bool = False,
    group_list_type: int = 0,
    clamp_value: float = 0.0,
) -> tuple[Array, Array, Array]:
    require(on_device(x, topk_weight, group_index), ON_NPU)
    require(dtype(x) in common.HALF, common.INPUT_DTYPE)
    require(quant_mode in (1, 2, 3) and group_list_type == 0, checks.OPTION, stop=True)
    require(x.shape[-1] % (128 if quant_mode == MX_MODE else 256) == 0, ALIGNMENT, stop=True)
    target = formats.named(dst_type, "float8_e4m3fn")
    require(target in formats.FP8, checks.TARGET, stop=True)
    if topk_weight is not None:
        require(dtype(topk_weight) == "float32", checks.PARAMETER_DTYPE)
        require(topk_weight.numel() * x.shape[-1] == x.numel(), checks.PARAMETER_SHAPE)
    if group_index is not None:
        require(dtype(group_index) == "int64", group_lists.GROUP_LIST)
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    if quant_mode == MX_MODE:
        scale = tensor((*shape[:-1], shape[-1] // 64, 2), formats.E8M0)
    else:
        scale = tensor((*shape[:-1], shape[-1] // 128), formats.E8M0 if quant_mode == 3 and ue8m0_scale else "float32")
    if group_size != 128:
        skip("group_size")
    return checks.quantised(shape, target), scale, tensor(shape, x.dtype)


@reference_for(GROUP, ignored=["group_size"])
def compute_group(
    x: Array, topk_weight: Array | None, group_index: Array | None, dst_type: Any, quant_mode: int, clamp_value: float
) -> tuple[Array, Array, Array]:
    if quant_mode != MX_MODE:
        raise not_modelled(f"quant_mode {quant_mode} of {GROUP}")
    result = activated(x, clamp_value) * (1 if topk_weight is None else topk_weight.reshape(*x.shape[:-1], 1))
    if group_index is not None:
        is_padding = expert_of_rows(group_index.sum()[None], x.shape[:-1].numel()).view(*x.shape[:-1], 1) > 0
        result = result.masked_fill(is_padding, float("nan"))
    values, scale = formats.per_group(result.to(x.dtype), formats.named(dst_type, "float8_e4m3fn"))
    return *formats.in_own_dtypes(values, scale), x.new_full(result.shape, float("nan"))
