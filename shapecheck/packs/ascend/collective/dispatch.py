"""`torch_npu.npu_moe_distribute_dispatch` and its `_v2`. They send each token to the ranks that hold its experts."""

import functools
from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.collective import expert_checks as shared
from shapecheck.packs.ascend.collective import ranks, routes
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.moe import checks as moe
from shapecheck.packs.ascend.quant import formats
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import unwritten
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, dtype, not_covered, tensor

V1, V2 = "torch_npu.npu_moe_distribute_dispatch", "torch_npu.npu_moe_distribute_dispatch_v2"
PLAIN, DYNAMIC = 0, 2
_IGNORED = ["group_tp", "tp_rank_id", "shared_expert_num"]

Results = tuple[Array, Array, Array, Array, Array, Array, Array]


def check_tokens(x: Array, expert_ids: Array, expert_scales: Array | None, quant_mode: int, counts_type: int) -> None:
    require(x.shape[0] == expert_ids.shape[0], moe.TOKENS, stop=True)
    if expert_scales is not None:
        require(expert_scales.shape == expert_ids.shape, moe.TOKENS)
        require(dtype(expert_scales) == "float32", common.INPUT_DTYPE)
    require(counts_type in (0, 1), moe.OPTION)
    if chip() in ("A2", "A3"):
        require(quant_mode in (PLAIN, DYNAMIC), moe.OPTION)


def count_entries(expert_ids: Array, expert_scales: Array | None, ranks: int, experts: int, global_bs: int) -> int:
    """With weights, there is also room for the hierarchical algorithm's notes on each server of eight."""
    if expert_scales is None or chip() == "950":
        return experts
    all_tokens = expert_ids.shape[0] * ranks if global_bs == 0 else global_bs
    entries: int = experts + 2 * all_tokens * expert_ids.shape[1] * (ranks // 8)
    return entries


def results(x: Array, rows: int, notes: int, experts: int, counts: int, tp_world_size: int, quant_mode: int) -> Results:
    if quant_mode not in (PLAIN, DYNAMIC):
        not_covered("the results in the narrow floats of Ascend 950")
    return (
        tensor((rows, x.shape[1]), x.dtype if quant_mode == PLAIN else "int8"),
        tensor((rows,), "float32"),
        tensor((notes,), "int32"),
        tensor((experts,), "int64"),
        tensor((counts,), "int32"),
        tensor((tp_world_size,), "int32"),
        tensor((rows,), "float32"),
    )


@contract_for(V1, aliases=["torch.ops.npu.npu_moe_distribute_dispatch"])
def npu_moe_distribute_dispatch(
    x: Shaped[Array, "_ _"],
    expert_ids: Int32[Array, "_ _"],
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Array | None = None,
    x_active_mask: Array | None = None,
    expert_scales: Array | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
) -> Results:
    check_tokens(x, expert_ids, expert_scales, quant_mode, expert_token_nums_type)
    shared.check_plain(x, shared_expert_rank_num, tp_world_size)
    shared.check_sizes(x, expert_ids, ep_world_size, ep_rank_id, moe_expert_num, global_bs, "")
    shared.check_sharding(tp_rank_id, expert_shard_type, shared_expert_num)
    shared.check_routes(expert_ids, x_active_mask, ep_world_size, moe_expert_num, global_bs)
    rows = shared.rows_received(expert_ids, ep_world_size, moe_expert_num, global_bs)
    counts = count_entries(expert_ids, expert_scales, ep_world_size, moe_expert_num, global_bs)
    if scales is not None:
        skip("scales")
    skip("whether HCCL_BUFFSIZE suffices")
    return results(x, rows, expert_ids.numel(), moe_expert_num // ep_world_size, counts, tp_world_size, quant_mode)


@contract_for(V2, aliases=["torch.ops.npu.npu_moe_distribute_dispatch_v2"])
def npu_moe_distribute_dispatch_v2(
    x: Shaped[Array, "_ _"],
    expert_ids: Int32[Array, "_ _"],
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Array | None = None,
    x_active_mask: Array | None = None,
    expert_scales: Array | None = None,
    elastic_info: Array | None = None,
    performance_info: Array | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
    y_dtype: Any = None,
    x_dtype: Any = None,
    scales_dtype: Any = None,
) -> Results:
    check_tokens(x, expert_ids, expert_scales, quant_mode, expert_token_nums_type)
    shared.check_plain(x, shared_expert_rank_num + zero_expert_num + copy_expert_num + const_expert_num, tp_world_size)
    shared.check_sizes(x, expert_ids, ep_world_size, ep_rank_id, moe_expert_num, global_bs, comm_alg)
    shared.check_sharding(tp_rank_id, expert_shard_type, shared_expert_num)
    shared.check_routes(expert_ids, x_active_mask, ep_world_size, moe_expert_num, global_bs)
    if y_dtype is not None:
        not_covered("the results in the narrow floats of Ascend 950")
    rows = shared.rows_received(expert_ids, ep_world_size, moe_expert_num, global_bs)
    counts = count_entries(expert_ids, expert_scales, ep_world_size, moe_expert_num, global_bs)
    if (
        scales is not None
        or elastic_info is not None
        or performance_info is not None
        or x_dtype is not None
        or scales_dtype is not None
    ):
        skip("scales, elastic_info, performance_info, x_dtype and scales_dtype")
    skip("whether HCCL_BUFFSIZE suffices")
    return results(x, rows, rows * 128, moe_expert_num // ep_world_size, counts, tp_world_size, quant_mode)


def compute(
    is_v2: bool,
    x: Array,
    expert_ids: Array,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    x_active_mask: Array | None,
    expert_scales: Array | None,
    tp_world_size: int,
    quant_mode: int,
    global_bs: int,
    expert_token_nums_type: int,
) -> Results:
    """The notes for the way back are zeros: the stand-in that combines works the routes out again."""
    import torch

    if quant_mode not in (PLAIN, DYNAMIC) or tp_world_size > 1 or dtype(x) not in common.HALF:
        raise not_modelled("dispatching with this quant_mode, tp_world_size or dtype")
    group = ranks.group_named(group_ep, ep_world_size, ep_rank_id)
    found = routes.find(
        group, expert_ids, x_active_mask, moe_expert_num // ep_world_size, global_bs // ep_world_size or len(x)
    )
    copies, rows = routes.bring(found, x), shared.rows_received(expert_ids, ep_world_size, moe_expert_num, global_bs)
    if len(copies) > rows:
        raise RuntimeError(f"tokens that repeat an expert send {len(copies)} rows to a rank with room for {rows}")
    scales = unwritten(x, rows, dtype=torch.float32)
    if quant_mode == DYNAMIC:
        copies, scales[: len(copies)] = formats.per_token(copies)
    ends = expert_ids.new_zeros(count_entries(expert_ids, expert_scales, ep_world_size, moe_expert_num, global_bs))
    ends[:moe_expert_num], counts = found.counts.flatten().cumsum(0), found.counts.sum(1)
    return (
        torch.cat([copies, unwritten(copies, rows - len(copies), x.shape[1])]),
        scales,
        expert_ids.new_zeros(rows * 128 if is_v2 else expert_ids.numel()),
        counts if expert_token_nums_type else counts.cumsum(0),
        ends,
        expert_ids.new_zeros(tp_world_size),
        unwritten(scales, rows),
    )


reference_for(V1, ignored=_IGNORED)(functools.partial(compute, False))
reference_for(V2, ignored=[*_IGNORED, "comm_alg"])(functools.partial(compute, True))
