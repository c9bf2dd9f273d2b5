"""`torch_npu.npu_moe_distribute_combine` and its `_v2`. They send the experts' rows back, and sum each token's."""

import math

from jaxtyping import Float32, Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.collective import expert_checks as shared
from shapecheck.packs.ascend.collective import ranks, routes
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.moe import checks as moe
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, on_device, tensor

V1, V2 = "torch_npu.npu_moe_distribute_combine", "torch_npu.npu_moe_distribute_combine_v2"
_IGNORED = ["tp_send_counts", "expand_scales", "group_tp", "tp_rank_id", "shared_expert_num"]

NOT_AS_DISPATCHED = Rule(
    "combine-not-as-dispatched",
    "the rows, notes and counts must have the sizes that dispatching gave them",
    hint="keep the rows that no token filled, and pass the same global_bs and experts to both kernels",
    source=shared.DOC,
)


def check_returned(
    expand_x: Array, expert_ids: Array, counts: Array, expert_scales: Array, rows: int, experts: int
) -> None:
    require(on_device(counts, expert_scales), ON_NPU)
    require(expert_scales.shape == expert_ids.shape, moe.TOKENS)
    require(expand_x.shape[0] >= rows, NOT_AS_DISPATCHED)
    require(counts.shape[0] >= experts, NOT_AS_DISPATCHED)


@contract_for(
    V1, aliases=["torch.ops.npu.npu_moe_distribute_combine"], renamed={"assist_info_for_combine": "expand_idx"}
)
def npu_moe_distribute_combine(
    expand_x: Shaped[Array, "_ _"],
    expert_ids: Int32[Array, "_ _"],
    expand_idx: Int32[Array, "_"],
    ep_send_counts: Int32[Array, "_"],
    expert_scales: Float32[Array, "_ _"],
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Array | None = None,
    x_active_mask: Array | None = None,
    activation_scale: Array | None = None,
    weight_scale: Array | None = None,
    group_list: Array | None = None,
    expand_scales: Array | None = None,
    shared_expert_x: Array | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    out_dtype: int = 0,
    comm_quant_mode: int = 0,
    group_list_type: int = 0,
) -> Array:
    shared.check_plain(expand_x, shared_expert_rank_num, tp_world_size)
    shared.check_sizes(expand_x, expert_ids, ep_world_size, ep_rank_id, moe_expert_num, global_bs, "")
    rows = shared.rows_received(expert_ids, ep_world_size, moe_expert_num, global_bs)
    check_returned(expand_x, expert_ids, ep_send_counts, expert_scales, rows, moe_expert_num)
    require(expand_idx.shape[0] == expert_ids.numel(), NOT_AS_DISPATCHED)
    shared.check_sharding(tp_rank_id, expert_shard_type, shared_expert_num)
    shared.check_routes(expert_ids, x_active_mask, ep_world_size, moe_expert_num, global_bs)
    if (
        activation_scale is not None
        or weight_scale is not None
        or group_list is not None
        or shared_expert_x is not None
        or out_dtype != 0
        or comm_quant_mode != 0
    ):
        skip("activation_scale, weight_scale, group_list, shared_expert_x, out_dtype and comm_quant_mode")
    return tensor((expert_ids.shape[0], expand_x.shape[1]), expand_x.dtype)


@contract_for(
    V2, aliases=["torch.ops.npu.npu_moe_distribute_combine_v2"], renamed={"expand_idx": "assist_info_for_combine"}
)
def npu_moe_distribute_combine_v2(
    expand_x: Shaped[Array, "_ _"],
    expert_ids: Int32[Array, "_ _"],
    assist_info_for_combine: Int32[Array, "_"],
    ep_send_counts: Int32[Array, "_"],
    expert_scales: Float32[Array, "_ _"],
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Array | None = None,
    x_active_mask: Array | None = None,
    expand_scales: Array | None = None,
    shared_expert_x: Array | None = None,
    elastic_info: Array | None = None,
    ori_x: Array | None = None,
    const_expert_alpha_1: Array | None = None,
    const_expert_alpha_2: Array | None = None,
    const_expert_v: Array | None = None,
    performance_info: Array | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    comm_quant_mode: int = 0,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
) -> Array:
    other_experts = shared_expert_rank_num + zero_expert_num + copy_expert_num + const_expert_num
    shared.check_plain(expand_x, other_experts, tp_world_size)
    shared.check_sizes(expand_x, expert_ids, ep_world_size, ep_rank_id, moe_expert_num, global_bs, comm_alg)
    rows = shared.rows_received(expert_ids, ep_world_size, moe_expert_num, global_bs)
    check_returned(expand_x, expert_ids, ep_send_counts, expert_scales, rows, moe_expert_num)
    require(assist_info_for_combine.shape[0] >= rows * 128, NOT_AS_DISPATCHED)
    shared.check_sharding(tp_rank_id, expert_shard_type, shared_expert_num)
    shared.check_routes(expert_ids, x_active_mask, ep_world_size, moe_expert_num, global_bs)
    if (
        shared_expert_x is not None
        or elastic_info is not None
        or ori_x is not None
        or performance_info is not None
        or comm_quant_mode != 0
    ):
        skip("shared_expert_x, elastic_info, ori_x, performance_info and comm_quant_mode")
    return tensor((expert_ids.shape[0], expand_x.shape[1]), expand_x.dtype)


@reference_for(V1, ignored=[*_IGNORED, "expand_idx"])
@reference_for(V2, ignored=[*_IGNORED, "assist_info_for_combine", "comm_alg"])
def compute(
    expand_x: Array,
    expert_ids: Array,
    ep_send_counts: Array,
    expert_scales: Array,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    x_active_mask: Array | None,
    tp_world_size: int,
    global_bs: int,
) -> Array:
    """If the counts are not those of these ids and this mask, the rows would go to other tokens, and so are NaN."""
    if tp_world_size > 1:
        raise not_modelled("combining with tensor parallelism inside the kernel")
    group = ranks.group_named(group_ep, ep_world_size, ep_rank_id)
    capacity = global_bs // ep_world_size or len(expert_ids)
    found = routes.find(group, expert_ids, x_active_mask, moe_expert_num // ep_world_size, capacity)
    is_stale = (found.counts.flatten().cumsum(0) != ep_send_counts[:moe_expert_num]).any()
    return routes.send_back(found, expand_x.masked_fill(is_stale, math.nan), expert_scales).to(expand_x.dtype)
