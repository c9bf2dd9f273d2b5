"""vLLM's `moe_align_block_size`, which sorts the routes by expert and fills each expert's last block."""

from jaxtyping import Int32, Integer

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda.vllm.moe import checks as moe
from shapecheck.packs.cuda.vllm.moe.arithmetic import local_experts
from shapecheck.vocabulary import Array, lengths

SIZES = Rule(
    "align-sizes",
    "blocks are not empty, and there are at most 992 experts",
    hint="check that num_experts and block_size are not swapped: vLLM's Python function has them the other way round",
    source=moe.ALIGN_SUM,
    messages=("padded_num_experts must be less than 1024",),
)
BUFFERS = Rule(
    "align-buffer-too-short",
    "sorted_token_ids holds every route and each expert's padding, and experts_ids an entry for each block of it",
    hint="allocate topk_ids.numel() + num_experts * (block_size - 1) entries, and round the blocks up",
    source=moe.ALIGN_SUM,
)


def padded_routes(ids: list[int], experts: int, expert_map: list[int] | None, block_size: int) -> int:
    own = [at if expert_map is None else expert_map[at] for at in ids if 0 <= at < experts]
    return sum([(own.count(at) + block_size - 1) // block_size * block_size for at in set(own) if at >= 0])


@contract_for("torch.ops._moe_C.moe_align_block_size")
def moe_align_block_size(
    topk_ids: Integer[Array, "tokens k"],
    num_experts: int,
    block_size: int,
    sorted_token_ids: Int32[Array, "places"],
    experts_ids: Int32[Array, "blocks"],
    num_tokens_post_pad: Int32[Array, "..."],
    maybe_expert_map: Int32[Array, "_"] | None = None,
    scatter_idx: Int32[Array, "..."] | None = None,
) -> None:
    """An id outside the experts marks a route to be left out."""
    require(1 <= num_experts <= 992 and block_size >= 1, SIZES, stop=True)
    moe.check_packed(topk_ids)
    moe.check_packed(sorted_token_ids)
    moe.check_packed(experts_ids)
    moe.check_packed(num_tokens_post_pad)
    require(num_tokens_post_pad.numel() == 1, common.OUTPUT)
    if scatter_idx is not None:
        moe.check_packed(scatter_idx)
        require(scatter_idx.numel() == topk_ids.numel(), common.OUTPUT)
    require(len(experts_ids) * block_size >= len(sorted_token_ids), BUFFERS)
    if maybe_expert_map is not None:
        moe.check_packed(maybe_expert_map)
        require(len(maybe_expert_map) >= num_experts, moe.EXPERT_MAP, stop=True)
    routes = topk_ids.numel()
    if len(sorted_token_ids) < min(routes * block_size, routes + num_experts * (block_size - 1)):
        expert_map = None if maybe_expert_map is None else lengths(maybe_expert_map)
        places = padded_routes(lengths(topk_ids.flatten()), num_experts, expert_map, block_size)
        require(places <= len(sorted_token_ids), BUFFERS)


@reference_for("torch.ops._moe_C.moe_align_block_size")
def compute(
    topk_ids: Array,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Array,
    experts_ids: Array,
    num_tokens_post_pad: Array,
    maybe_expert_map: Array | None,
    scatter_idx: Array | None,
) -> None:
    """A place without a route holds the number of routes, and a block without an expert -1."""
    import torch

    ids = topk_ids.flatten().long()
    ids = local_experts(ids.where(ids < num_experts, -1), maybe_expert_map)
    sorted_token_ids.fill_(len(ids))
    experts_ids[: -(-len(sorted_token_ids) // block_size)] = -1
    used = 0
    for expert in sorted({at for at in ids.tolist() if at >= 0}):
        routes = (ids == expert).nonzero()[:, 0]
        blocks = -(-len(routes) // block_size)
        sorted_token_ids[used * block_size :][: len(routes)] = routes
        experts_ids[used : used + blocks] = expert
        used += blocks
    num_tokens_post_pad.fill_(used * block_size)
    if scatter_idx is not None:
        scatter_idx.view(-1).copy_(torch.arange(len(ids), device=ids.device).where(ids >= 0, -1))
