"""Rules that the kernels of a mixture of experts share."""

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, each_at_most, lengths

FLOATS = (*common.HALF, "float32")

ROUTING = "source: ops-transformer c29bc10, moe_init_routing_v3_tiling.cpp"
PERMUTE = "source: ops-transformer c29bc10, moe_token_permute_tiling.cpp"
GATING = "source: vllm-ascend 182b75ea84, moe_gating_top_k_tiling.cpp and moe_gating_top_k_hash_tiling.cpp"

OPTION = Rule(
    "unknown-moe-option",
    "the kernel has no such mode",
    hint="modes are small integers, whose meanings differ between kernels: see this one's manual",
    source=f"{GATING}; Ascend/op-plugin 517f2e7, the manual of each operator",
    messages=("renorm is: ... but currently only support", "norm type is: ... but currently only support"),
)
TOKENS = Rule(
    "moe-token-mismatch",
    "hidden states, expert ids, weights and masks must hold the same tokens",
    hint="pad, slice or gather all of them together",
    source=f"{PERMUTE} and moe_init_routing_v3_tiling.cpp",
)
EXPERT_ID = Rule(
    "expert-id-out-of-range",
    "a token is routed to an expert that does not exist",
    hint="count the experts of all ranks, redundant ones included",
    source="doc: Ascend/op-plugin 517f2e7, torch_npu-npu_moe_init_routing_v2.md and "
    "torch_npu-npu_moe_distribute_dispatch_v2.md",
)


def check_expert_ids(ids: Array, experts: int) -> None:
    """Negative ids mark padding."""
    last_expert = experts - 1
    require(each_at_most(lengths(ids.flatten()), last_expert), EXPERT_ID)
