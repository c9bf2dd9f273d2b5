"""vLLM's `fused_experts`, which runs each token through its experts, and `fused_experts_impl` behind it."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Float, Int32, Integer, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.cuda import expert_checks as experts
from shapecheck.packs.cuda.vllm.moe import checks as moe
from shapecheck.vocabulary import Array, each_at_most, lengths, not_covered, tensor, version_in

_HOME = "vllm.model_executor.layers.fused_moe"
_FLAGS = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16")
_UNGATED = ("silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul", "relu2_no_mul")

DROPPED = Rule(
    "experts-route-dropped",
    "all but the smallest batches silently drop a route whose id is not below global_num_experts",
    "warning",
    hint="count every expert in global_num_experts, fused shared ones too, and mark padding with -1",
    source=experts.SOURCE + "; vllm#51632",
)
COUNT = Rule(
    "experts-count-mismatch",
    "without an expert_map, global_num_experts is the number of experts in w1",
    "warning",
    hint="count fused shared experts too; under expert parallelism pass the map",
    source=DROPPED.source,
)


def check_layer(
    hidden_states: Array,
    w1: Array,
    w2: Array,
    topk_weights: Array,
    topk_ids: Array,
    global_num_experts: int,
    expert_map: Array | None,
) -> None:
    experts.check_routes(hidden_states, w1, w2, topk_weights, topk_ids)
    require(w1.stride(-1) == 1 and w2.stride(-1) == 1, experts.NOT_CONTIGUOUS)
    require(w2.shape[1] == hidden_states.shape[1], experts.HIDDEN)
    count = w1.shape[0] if global_num_experts == -1 else global_num_experts
    last_local, last_expert = w1.shape[0] - 1, count - 1
    ids = lengths(topk_ids.flatten())
    require(each_at_most(ids, last_expert), DROPPED)
    if expert_map is not None:
        require(len(expert_map) >= count, moe.EXPERT_MAP)
        require(each_at_most(lengths(expert_map), last_local), experts.NO_WEIGHTS)
    else:
        require(count == w1.shape[0], COUNT)
        if count > w1.shape[0]:
            require(each_at_most(ids, last_local), experts.NO_WEIGHTS)


def check_older(hidden_states: Array, w1: Array, w2: Array, is_gated: bool, older: dict[str, Any]) -> None:
    """Before `quant_config`, its fields were arguments."""
    if not older.get("use_mxfp4_w4a4") and not older.get("allow_deep_gemm"):
        form = experts.format_of(*[older.get(flag, False) for flag in _FLAGS])
        blocks = older.get("block_shape")
        experts.check_widths(hidden_states, w1, w2, is_gated, form == "int4", 0)
        experts.check_weight(hidden_states, w1, older.get("w1_scale"), older.get("w1_bias"), form, blocks)
        experts.check_weight(hidden_states, w2, older.get("w2_scale"), older.get("w2_bias"), form, blocks)
    not_covered("the other arguments of older releases have no contract")


@contract_for(f"{_HOME}.fused_experts", aliases=[f"{_HOME}.fused_moe.fused_experts"])
def fused_experts(
    hidden_states: Shaped[Array, "_ _"],
    w1: Shaped[Array, "_ _ _"],
    w2: Shaped[Array, "_ _ _"],
    topk_weights: Float[Array, "_ _"],
    topk_ids: Integer[Array, "_ _"],
    activation: Any = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Int32[Array, "_"] | None = None,
    quant_config: Any = None,
    inplace: bool = False,
    **older: Any,
) -> Array:
    check_layer(hidden_states, w1, w2, topk_weights, topk_ids, global_num_experts, expert_map)
    is_gated = (activation if isinstance(activation, str) else activation.value) not in _UNGATED
    if older and quant_config is None:
        check_older(hidden_states, w1, w2, is_gated and older.get("is_act_and_mul", True), older)
    if quant_config is None:
        experts.check_widths(hidden_states, w1, w2, is_gated, False, 0)
        experts.check_weight(hidden_states, w1, None, None, "plain", None)
        experts.check_weight(hidden_states, w2, None, None, "plain", None)
        return tensor(hidden_states.shape, hidden_states.dtype)
    config = quant_config
    if config.ocp_mx_scheme is not None:
        require(version_in("vllm", "<0.27.1") or config.ocp_mx_scheme is None, experts.OPTIONS)
        not_covered("MX formats have no contract")
    experts.check_widths(hidden_states, w1, w2, is_gated, config.use_int4_w4a16, 0)
    form = experts.format_of(config.use_fp8_w8a8, config.use_int8_w8a8, config.use_int8_w8a16, config.use_int4_w4a16)
    experts.check_weight(hidden_states, w1, config.w1_scale, config.w1_bias, form, config.block_shape)
    experts.check_weight(hidden_states, w2, config.w2_scale, config.w2_bias, form, config.block_shape)
    if older:
        not_covered("the other arguments of older releases have no contract")
    if config.w1_zp is not None or config.a1_scale is not None or config.a2_scale is not None:
        not_covered("zero points and the activations' scales have no contract")
    return tensor(hidden_states.shape, hidden_states.dtype)


@contract_for(f"{_HOME}.fused_moe.fused_experts_impl")
def fused_experts_impl(
    hidden_states: Shaped[Array, "_ _"],
    w1: Shaped[Array, "_ _ _"],
    w2: Shaped[Array, "_ _ _"],
    topk_weights: Float[Array, "_ _"],
    topk_ids: Integer[Array, "_ _"],
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    ocp_mx_scheme: str | None = None,
    per_channel_quant: bool = False,
    global_num_experts: int = -1,
    expert_map: Int32[Array, "_"] | None = None,
    w1_scale: Array | None = None,
    w2_scale: Array | None = None,
    w1_zp: Array | None = None,
    w2_zp: Array | None = None,
    a1_scale: Array | None = None,
    a2_scale: Array | None = None,
    block_shape: Sequence[int] | None = None,
    w1_bias: Array | None = None,
    w2_bias: Array | None = None,
    per_out_ch_quant: bool | None = None,
    inplace: bool = False,
) -> Array:
    check_layer(hidden_states, w1, w2, topk_weights, topk_ids, global_num_experts, expert_map)
    if ocp_mx_scheme is not None:
        require(version_in("vllm", "<0.27.1") or ocp_mx_scheme is None, experts.OPTIONS)
        not_covered("MX formats have no contract")
    experts.check_widths(hidden_states, w1, w2, activation not in _UNGATED, use_int4_w4a16, 0)
    form = experts.format_of(use_fp8_w8a8, use_int8_w8a8, use_int8_w8a16, use_int4_w4a16)
    experts.check_weight(hidden_states, w1, w1_scale, w1_bias, form, block_shape)
    experts.check_weight(hidden_states, w2, w2_scale, w2_bias, form, block_shape)
    if w1_zp is not None or w2_zp is not None or a1_scale is not None or a2_scale is not None:
        not_covered("zero points and the activations' scales have no contract")
    return tensor(hidden_states.shape, hidden_states.dtype)
