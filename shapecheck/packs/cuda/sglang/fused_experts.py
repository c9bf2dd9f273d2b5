"""SGLang's `fused_experts`, which runs each token through its experts, and `fused_experts_impl` behind it."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Float, Integer, Shaped

from shapecheck import contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import expert_checks as experts
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.vocabulary import Array, contiguous, dtype, each_between, lengths, not_covered, tensor

_HOME, _OLD_HOME = "sglang.srt.layers.moe.moe_runner.triton_utils", "sglang.srt.layers.moe.fused_moe_triton"
_GATED, _UNGATED = ("silu", "silu_rounded", "situ", "gelu", "gelu_tanh"), ("silu", "gelu", "relu2")
_PADDING = 128  # What SGLANG_MOE_PADDING adds to each row of 8-bit weights.


def check_layer(hidden_states: Array, w1: Array, w2: Array, topk_weights: Array, topk_ids: Array) -> None:
    experts.check_routes(hidden_states, w1, w2, topk_weights, topk_ids)
    require(contiguous(w1), experts.NOT_CONTIGUOUS)
    require(contiguous(w2), experts.NOT_CONTIGUOUS)
    last_expert = w1.shape[0] - 1
    require(each_between(lengths(topk_ids.flatten()), -1, last_expert), experts.NO_WEIGHTS)


def check_widths(
    hidden_states: Array, w1: Array, w2: Array, is_gated: bool, form: str, block_shape: Sequence[int] | None
) -> None:
    is_padded = form in ("fp8", "int8") and block_shape is None and w1.shape[2] == hidden_states.shape[1] + _PADDING
    experts.check_widths(hidden_states, w1, w2, is_gated, form == "int4", _PADDING if is_padded else 0)


def check_activation(activation: str, is_gated: bool, gemm1_alpha: float | None, gemm1_limit: float | None) -> None:
    require(activation in (_GATED if is_gated else _UNGATED), experts.OPTIONS)
    if is_gated and activation in ("gelu", "gelu_tanh"):
        require(gemm1_alpha is None and gemm1_limit is None, experts.OPTIONS)
    if is_gated and activation == "silu":
        require(gemm1_alpha is None or gemm1_limit is not None, experts.OPTIONS)


def check_quantised_input(hidden_states: Array, a1_q: Array, a1_scale: Array | None, has_fp8_blocks: bool) -> None:
    require(has_fp8_blocks and a1_scale is not None and dtype(a1_q) == flash.FP8, experts.OPTIONS)
    require(a1_q.shape[0] >= hidden_states.shape[0] and a1_q.shape[1] == hidden_states.shape[1], experts.HIDDEN)
    require(contiguous(a1_q), experts.NOT_CONTIGUOUS)


def result_of(hidden_states: Array, w2: Array, topk_ids: Array, is_summed: bool) -> Array:
    if not is_summed:
        return tensor((*topk_ids.shape, w2.shape[1]), hidden_states.dtype)
    require(w2.shape[1] == hidden_states.shape[1], experts.HIDDEN)
    return tensor(hidden_states.shape, hidden_states.dtype)


@contract_for(f"{_HOME}.fused_moe.fused_experts_impl", aliases=[f"{_OLD_HOME}.fused_moe.fused_experts_impl"])
def fused_experts_impl(
    hidden_states: Shaped[Array, "_ _"],
    w1: Shaped[Array, "_ _ _"],
    w2: Shaped[Array, "_ _ _"],
    topk_weights: Float[Array, "_ _"],
    topk_ids: Integer[Array, "_ _"],
    b1: Array | None = None,
    b2: Array | None = None,
    inplace: bool = False,
    activation: str = "silu",
    is_gated: bool = True,
    apply_router_weight_on_input: bool = False,
    use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    per_channel_quant: bool = False,
    w1_scale: Array | None = None,
    w2_scale: Array | None = None,
    w1_zp: Array | None = None,
    w2_zp: Array | None = None,
    a1_scale: Array | None = None,
    a2_scale: Array | None = None,
    block_shape: Sequence[int] | None = None,
    no_combine: bool = False,
    routed_scaling_factor: float | None = None,
    gemm1_alpha: float | None = None,
    gemm1_limit: float | None = None,
    filter_expert: bool = True,
    swiglu_limit: float | None = None,
    gate_up_interleaved: bool = True,
    a1_q: Array | None = None,
    fuse_swiglu_interleaved: bool = False,
    defer_sum: bool = False,
    no_combine_keep_router_weight: bool = False,
    w2_block_shape: Sequence[int] | None = None,
) -> Array:
    form = experts.format_of(use_fp8_w8a8, use_int8_w8a8, use_int8_w8a16, use_int4_w4a16)
    check_layer(hidden_states, w1, w2, topk_weights, topk_ids)
    check_widths(hidden_states, w1, w2, is_gated, form, block_shape)
    result = result_of(hidden_states, w2, topk_ids, not no_combine and not defer_sum)
    experts.check_weight(hidden_states, w1, w1_scale, b1, form, block_shape)
    experts.check_weight(hidden_states, w2, w2_scale, b2, form, w2_block_shape or block_shape)
    require(not use_int8_w8a8 or per_channel_quant or block_shape is not None, experts.OPTIONS)
    check_activation(activation, is_gated, gemm1_alpha, gemm1_limit)
    require(not (no_combine and inplace), experts.OPTIONS)
    if swiglu_limit is not None and gemm1_limit is None and is_gated and activation == "silu":
        require(swiglu_limit == 10, experts.OPTIONS)
    if defer_sum:
        require(not (no_combine or inplace or apply_router_weight_on_input), experts.OPTIONS)
        require(form == "plain", experts.OPTIONS)
    if a1_q is not None:
        check_quantised_input(hidden_states, a1_q, a1_scale, use_fp8_w8a8 and block_shape is not None)
    if fuse_swiglu_interleaved:
        not_covered("the fused activation's own limits have no contract")
    if w1_zp is not None or w2_zp is not None or a1_scale is not None or a2_scale is not None:
        not_covered("zero points and the activations' scales have no contract")
    return result


@contract_for(
    f"{_HOME}.fused_moe.fused_experts",
    aliases=[f"{_HOME}.fused_experts", f"{_OLD_HOME}.fused_experts", f"{_OLD_HOME}.fused_moe.fused_experts"],
)
def fused_experts(
    hidden_states: Shaped[Array, "_ _"],
    w1: Shaped[Array, "_ _ _"],
    w2: Shaped[Array, "_ _ _"],
    topk_output: Any,
    moe_runner_config: Any,
    b1: Array | None = None,
    b2: Array | None = None,
    use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    per_channel_quant: bool = False,
    w1_scale: Array | None = None,
    w2_scale: Array | None = None,
    w1_zp: Array | None = None,
    w2_zp: Array | None = None,
    a1_scale: Array | None = None,
    a2_scale: Array | None = None,
    block_shape: Sequence[int] | None = None,
    a1_q: Array | None = None,
    fuse_swiglu_interleaved: bool = False,
    w2_block_shape: Sequence[int] | None = None,
) -> Array:
    form, config = experts.format_of(use_fp8_w8a8, use_int8_w8a8, use_int8_w8a16, use_int4_w4a16), moe_runner_config
    is_plain_tuple = isinstance(topk_output, (tuple, list))
    topk_weights = topk_output[0] if is_plain_tuple else topk_output.topk_weights
    topk_ids = topk_output[1] if is_plain_tuple else topk_output.topk_ids
    require(topk_weights.ndim == 2 and topk_ids.ndim == 2, common.RANK, stop=True)
    check_layer(hidden_states, w1, w2, topk_weights, topk_ids)
    experts.check_weight(hidden_states, w1, w1_scale, b1, form, block_shape)
    experts.check_weight(hidden_states, w2, w2_scale, b2, form, w2_block_shape or block_shape)
    require(not use_int8_w8a8 or per_channel_quant or block_shape is not None, experts.OPTIONS)
    check_widths(hidden_states, w1, w2, config.is_gated, form, block_shape)
    check_activation(config.activation, config.is_gated, config.gemm1_alpha, config.gemm1_clamp_limit)
    require(not (config.no_combine and config.inplace), experts.OPTIONS)
    result = result_of(hidden_states, w2, topk_ids, not config.no_combine)
    if a1_q is not None:
        check_quantised_input(hidden_states, a1_q, a1_scale, use_fp8_w8a8 and block_shape is not None)
    if fuse_swiglu_interleaved or config.swiglu_limit is not None:
        not_covered("the fused activation's own limits have no contract")
    if w1_zp is not None or w2_zp is not None or a1_scale is not None or a2_scale is not None:
        not_covered("zero points and the activations' scales have no contract")
    return result
