"""What the kernels share that send tokens to the ranks of their experts, and back."""

from shapecheck import Rule, require
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.moe import checks as moe
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import (
    Array,
    chip,
    distinct,
    dtype,
    each_at_least,
    each_between,
    lengths,
    not_covered,
    on_device,
)

DOC = "doc: Ascend/op-plugin 517f2e7, torch_npu-npu_moe_distribute_dispatch_v2.md and its combine_v2"
_TILING = "source: ops-transformer c29bc10, moe_distribute_dispatch_v2_tiling.cpp"

RANKS = Rule(
    "dispatch-ranks",
    "from 2 to 768 ranks, of which this is one, share at most 1,024 experts evenly",
    hint="count redundant experts too, and pass the size and rank of the expert-parallel group",
    source=_TILING,
    messages=("561002", "epWorldSize is invalid", "moeExpertNum should be divisible by (epWorldSize"),
)
BATCH = Rule(
    "dispatch-batch-size",
    "each rank sends from 1 to 512 tokens, each to at most 16 experts",
    hint="give an idle rank a dummy token, and use all-to-all or all-gather for a longer batch",
    source=_TILING,
    messages=("561002", "xDim0(BS) is invalid"),
)
GLOBAL_BATCH = Rule(
    "dispatch-global-batch",
    "global_bs is 0 if all ranks have as many tokens; otherwise it is the ranks times the most that any has",
    hint="size it for the longest batch that takes this path, padding included",
    source=_TILING,
    messages=("561002", "globalBS is invalid"),
)
HIDDEN_SIZE = Rule(
    "dispatch-hidden-size",
    "the hidden size is a multiple of 32 up to 10,240 on A2, and from 1,024 to 8,192 on A3",
    hint="use all-to-all or all-gather for this model",
    source=_TILING,
)
NEEDS_HIERARCHY = Rule(
    "dispatch-needs-hierarchy",
    "on A2, more than 256 tokens or a hidden size above 7,168 need the hierarchical algorithm",
    "warning",
    hint='pass comm_alg="hierarchy", unless HCCL_INTRA_PCIE_ENABLE=1 and HCCL_INTRA_ROCE_ENABLE=0 select it',
    source=DOC,
)
MASK = Rule(
    "dispatch-mask",
    "x_active_mask is boolean, with an entry for each token or for each of its experts; active tokens come first",
    hint="pad and split the mask as the hidden states are",
    source=DOC,
    messages=(
        "561002",
        "The input of xActiveMask dim",
        "xActiveMask dataType is invalid",
        "The Size of xActiveMask should be equal to bs",
    ),
)
MASK_WITH_UNEVEN = Rule(
    "dispatch-mask-with-uneven-batches",
    "ranks with different numbers of tokens cannot pass a mask",
    hint="pad all ranks to one batch and pass global_bs=0, or drop the mask",
    source=_TILING,
    messages=("561002", "Different bs on different rank cannot work when isActiveMask"),
)
REPEATED = Rule(
    "dispatch-expert-repeated",
    "the buffers are sized for tokens that name each expert at most once",
    "warning",
    hint="give padding tokens distinct experts, or mask them",
    source=DOC,
)


def check_mask(x_active_mask: Array, expert_ids: Array) -> None:
    require(on_device(x_active_mask), ON_NPU)
    require(dtype(x_active_mask) == "bool", MASK, stop=True)
    require(x_active_mask.shape in (expert_ids.shape[:1], expert_ids.shape), MASK, stop=True)


def check_sizes(
    x: Array, expert_ids: Array, ranks: int, rank: int, experts: int, global_bs: int, comm_alg: str
) -> None:
    require(on_device(x, expert_ids), ON_NPU)
    require(2 <= ranks <= 768 and 0 <= rank < ranks, RANKS, stop=True)
    require(1 <= experts <= 1024 and experts % ranks == 0, RANKS, stop=True)
    tokens, top_k = expert_ids.shape
    require(1 <= tokens <= 512 and 1 <= top_k <= 16 and top_k <= experts, BATCH)
    require(global_bs == 0 or (global_bs >= tokens * ranks and global_bs % ranks == 0), GLOBAL_BATCH, stop=True)
    hidden_size = x.shape[1]
    if chip() == "A3":
        require(1024 <= hidden_size <= 8192, HIDDEN_SIZE)
    elif chip() == "A2":
        require(hidden_size % 32 == 0 and hidden_size <= 10240, HIDDEN_SIZE)
        require(comm_alg == "hierarchy" or (tokens <= 256 and hidden_size <= 7168), NEEDS_HIERARCHY)


def check_routes(expert_ids: Array, x_active_mask: Array | None, ranks: int, experts: int, global_bs: int) -> None:
    """The ids of tokens that are masked may be anything."""
    active, last_expert = expert_ids.shape[0], experts - 1
    if x_active_mask is not None:
        check_mask(x_active_mask, expert_ids)
        if chip() != "A2":
            require(global_bs <= expert_ids.shape[0] * ranks, MASK_WITH_UNEVEN)
        if x_active_mask.ndim == 2:
            require(
                each_between(lengths(expert_ids.flatten()), 0, last_expert, lengths(x_active_mask.flatten())),
                moe.EXPERT_ID,
            )
            return
        active = sum(lengths(x_active_mask))
        require(each_at_least(lengths(x_active_mask)[:active], 1), MASK)
    active_ids = lengths(expert_ids.flatten())[: active * expert_ids.shape[1]]
    require(each_between(active_ids, 0, last_expert), moe.EXPERT_ID)
    chosen: Array = lengths(expert_ids)[:active]
    require(all(distinct(row) for row in chosen), REPEATED)


def check_plain(x: Array, other_experts: int, tp_world_size: int) -> None:
    if other_experts != 0 or tp_world_size > 1:
        not_covered("shared, zero, copy or constant experts, and tensor parallelism inside the kernel")
    if (chip() == "950" and dtype(x) not in common.HALF) or dtype(x) == "int32":
        not_covered("tokens that are already quantised")
    require(dtype(x) in common.HALF, common.INPUT_DTYPE)


def rows_received(expert_ids: Array, ranks: int, experts: int, global_bs: int) -> int:
    """The most copies that can come to one rank."""
    all_tokens = expert_ids.shape[0] * ranks if global_bs == 0 else global_bs
    rows: int = all_tokens * min(experts // ranks, expert_ids.shape[1])
    return rows


def check_sharding(tp_rank_id: int, expert_shard_type: int, shared_expert_num: int) -> None:
    if tp_rank_id != 0 or expert_shard_type != 0 or shared_expert_num not in (0, 1):
        skip("tp_rank_id, expert_shard_type and shared_expert_num")
