"""vLLM's `grouped_topk`, which chooses each token's experts from its best groups."""

import math

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda.vllm.moe import checks as moe
from shapecheck.packs.cuda.vllm.moe.arithmetic import best
from shapecheck.packs.cuda.vllm.reshape_and_cache import DTYPES
from shapecheck.vocabulary import Array, dtype, tensor

AS_GIVEN, SIGMOID = 0, 1

GROUPS = Rule(
    "router-groups",
    "the experts divide into n_group groups, of which topk_group are kept",
    hint="pass 1 for both if the model has no groups, and check that they are not swapped",
    source=moe.ROUTERS,
    messages=(
        "num_experts should be divisible by n_group",
        "topk_group must be <= n_group",
        "topk_group must be positive",
        "n_group must be positive",
    ),
)
LIMIT = Rule(
    "router-too-wide",
    "the kernel takes at most 32 groups, and chooses at most 32 experts",
    hint="route with torch.topk",
    source=moe.ROUTERS,
    messages=("n_group should be smaller than or equal to 32", "topk should be smaller than or equal to 32"),
)
SCORING = Rule(
    "router-scoring",
    "scoring_func is 0 for scores that are taken as they are, or 1 for a sigmoid",
    hint="take a softmax beforehand, and pass 0",
    source=moe.ROUTERS,
    messages=("scoring_func must be SCORING_NONE",),
)


@contract_for("torch.ops._moe_C.grouped_topk")
def grouped_topk(
    scores: Shaped[Array, "tokens experts"],
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Shaped[Array, "..."],
    scoring_func: int,
    is_padding: Array | None = None,
) -> tuple[Array, Array]:
    tokens, experts = scores.shape
    require(dtype(scores) in DTYPES and dtype(bias) in DTYPES, common.INPUT_DTYPE)
    require(scoring_func in (AS_GIVEN, SIGMOID), SCORING)
    moe.check_packed(scores)
    moe.check_router(scores, bias, is_padding)
    require(n_group <= 32 and topk <= 32, LIMIT)
    require(1 <= topk_group <= n_group and experts % n_group == 0, GROUPS, stop=True)
    candidates = topk_group * (experts // n_group)
    require(1 <= topk <= candidates, moe.TOP_K, stop=True)
    return tensor((tokens, topk), "float32"), tensor((tokens, topk), "int32")


@reference_for("torch.ops._moe_C.grouped_topk")
def compute(
    scores: Array,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Array,
    scoring_func: int,
    is_padding: Array | None,
) -> tuple[Array, Array]:
    """A group is worth its best two. The bias steers the choice, but not the weights."""
    scores = scores.float().sigmoid() if scoring_func == SIGMOID else scores.float()
    groups = (scores + bias.flatten()).unflatten(1, (n_group, -1))
    worth = groups.topk(min(2, groups.shape[2])).values.sum(2)
    dropped = worth.new_ones(worth.shape).scatter(1, best(worth, topk_group), 0).bool()
    chosen = best(groups.masked_fill(dropped[..., None], -math.inf).flatten(1), topk)
    weights = scores.gather(1, chosen)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if is_padding is not None:
        weights, chosen = weights.masked_fill(is_padding[:, None], 0), chosen.masked_fill(is_padding[:, None], -1)
    return weights * routed_scaling_factor, chosen.int().contiguous()
