"""The choice of each token's experts: `torch_npu.npu_moe_gating_top_k`, and vllm-ascend's two builds of it.

The manual allows only `renorm=0`, but vllm-ascend passes 1 to torch_npu's kernel as it does to its own.
"""

import math
from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.moe import checks as shared
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import unwritten
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, dtype, each_between, lengths, on_device, tensor

VENDOR = "torch_npu.npu_moe_gating_top_k"
OWN = "torch.ops._C_ascend.moe_gating_top_k"
HASHED = "torch.ops._C_ascend.moe_gating_top_k_hash"
SOFTMAX, SIGMOID, SQRT_SOFTPLUS = 0, 1, 2

_HASH_KERNEL = "source: vllm-ascend 182b75ea84, torch_binding.cpp and moe_gating_top_k_hash_without_group.h"

EXPERTS = Rule(
    "gating-too-many-experts",
    "the kernel sorts at most 2,048 experts, and pads each group to a multiple of 32 when it chooses among groups",
    hint="route with torch.topk",
    source=shared.GATING,
    messages=(
        "561002",
        "expert count is: ..., but should not greater than",
        "group count * group expert count align is",
    ),
)
GROUPS = Rule(
    "gating-groups",
    "the experts divide into group_count groups, of which k_group are kept; "
    "a group scored by its best two needs two, and norm_type=2 takes a single group",
    hint="pass 1 for both if the model has no groups, and compare them with the logits' width, not the hidden size",
    source=shared.GATING,
    messages=(
        "561002",
        "k_group is: ..., but should",
        "is not divisible by k_group",
        "group expert count is: ... should be greater than 1",
    ),
)
TOP_K = Rule(
    "gating-top-k",
    "k is at least 1, and at most the number of experts in the groups that are kept",
    hint="check that k_group and group_count are not swapped",
    source=shared.GATING,
    messages=("561002", "k cannot be greater than expert num"),
)
BIAS = Rule(
    "gating-bias-shape",
    "the bias has one entry for each expert",
    hint="pass the bias of all experts, not this rank's",
    source=shared.GATING,
    messages=("561002", "The first dim of bias is: ..., but should be"),
)
TABLE = Rule(
    "gating-hash-table",
    "input_ids and tid2eid come together, and each token's id picks a row of k experts",
    hint="replace the ids of padding with 0, and build the table for the whole vocabulary",
    source=_HASH_KERNEL,
    messages=(
        "The tid2eid should not be empty when inputIds has value",
        "The inputIds should not be empty when tid2eid has value",
    ),
)
FACTORS = Rule(
    "gating-factor-not-positive",
    "routed_scaling_factor and eps are positive",
    hint="pass 1.0 if the model does not scale its experts",
    source=_HASH_KERNEL,
)


def check_choice(x: Array, k: int, bias: Array | None, k_group: int, group_count: int, group_select_mode: int) -> None:
    require(on_device(x, bias), ON_NPU)
    require(dtype(x) in shared.FLOATS, common.INPUT_DTYPE)
    require(group_select_mode in (0, 1), shared.OPTION)
    experts = x.shape[1]
    if bias is not None:
        require(bias.shape == (experts,), BIAS)
        require(bias.dtype == x.dtype, common.MIXED_DTYPES)
    require(experts <= 2048, EXPERTS)
    require(1 <= k_group <= group_count and experts % group_count == 0, GROUPS, stop=True)
    group_size = experts // group_count
    require(group_size > group_select_mode, GROUPS)
    require(1 <= k <= k_group * group_size, TOP_K, stop=True)
    if k_group < group_count < experts:
        padded_experts = (group_size + 31) // 32 * 32 * group_count
        require(padded_experts <= 2048, EXPERTS)


def check_table(x: Array, k: int, input_ids: Array, tid2eid: Array, lowest_id: int) -> None:
    require((input_ids is None) == (tid2eid is None), TABLE, stop=True)
    if input_ids is None:
        return
    require(on_device(input_ids, tid2eid), ON_NPU)
    require(dtype(input_ids) in ("int32", "int64") and dtype(tid2eid) in ("int32", "int64"), atb.INDEX_DTYPE, stop=True)
    require(input_ids.numel() == x.shape[0], shared.TOKENS)
    require(tid2eid.ndim == 1 or tid2eid.shape[-1] == k, TABLE, stop=True)
    last_row = tid2eid.numel() // k - 1
    require(each_between(lengths(input_ids.flatten()), lowest_id, last_row), TABLE)


def results(x: Array, k: int) -> tuple[Array, Array, Array]:
    return tensor((x.shape[0], k), x.dtype), tensor((x.shape[0], k), "int32"), tensor(x.shape, "float32")


@contract_for(VENDOR, aliases=["torch.ops.npu.npu_moe_gating_top_k"], renamed={"bias_opt": "bias"})
def npu_moe_gating_top_k(
    x: Shaped[Array, "_ _"],
    k: int,
    *,
    bias: Array | None = None,
    input_ids: Array | None = None,
    tid2eid: Array | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Array, Array, Array]:
    require(renorm in (0, 1) and norm_type in (SOFTMAX, SIGMOID, SQRT_SOFTPLUS), shared.OPTION)
    check_choice(x, k, bias, k_group, group_count, group_select_mode)
    check_table(x, k, input_ids, tid2eid, 0)
    return results(x, k)


@contract_for(OWN, renamed={"bias": "bias_opt"})
def moe_gating_top_k(
    x: Shaped[Array, "_ _"],
    k: int,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
    bias_opt: Array | None = None,
) -> tuple[Array, Array, Array]:
    require(renorm in (0, 1) and norm_type in (SOFTMAX, SIGMOID), shared.OPTION)
    check_choice(x, k, bias_opt, k_group, group_count, group_select_mode)
    return results(x, k)


@contract_for(HASHED)
def moe_gating_top_k_hash(
    x: Shaped[Array, "_ _"],
    k: int,
    bias: Array | None = None,
    input_ids: Array | None = None,
    tid2eid: Array | None = None,
    k_group: int = 1,
    group_count: int = 1,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    bias_vl: Array | None = None,
    image_sentinel_lo: int | None = None,
    image_sentinel_count: int | None = None,
    expert_replica_routing_table: Array | None = None,
) -> tuple[Array, Array, Array]:
    """The last four are of later releases, which also take `renorm=1`, and -1 as the id of padding."""
    is_later = image_sentinel_lo is not None or expert_replica_routing_table is not None
    require(renorm == 0 or (is_later and renorm == 1), shared.OPTION)
    require(norm_type in (SOFTMAX, SIGMOID, SQRT_SOFTPLUS), shared.OPTION)
    require(norm_type != SQRT_SOFTPLUS or group_count == 1, GROUPS)
    require(routed_scaling_factor > 0 and eps > 0, FACTORS)
    check_choice(x, k, bias, k_group, group_count, group_select_mode)
    if bias_vl is None:
        check_table(x, k, input_ids, tid2eid, -1 if is_later else 0)
    return results(x, k)


def _best(scores: Array, count: int) -> Array:
    """Of equal scores, the first wins."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


@reference_for(VENDOR)
@reference_for(HASHED, ignored=["image_sentinel_lo", "image_sentinel_count"])
def compute(
    x: Array,
    k: int,
    bias: Array | None,
    input_ids: Array | None,
    tid2eid: Array | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Array, Array, Array]:
    """The bias steers the choice, but not the weights. Only a softmax's weights can be left as they are."""
    import torch

    if norm_type == SQRT_SOFTPLUS:
        scores = torch.nn.functional.softplus(x.float()).sqrt()
    else:
        scores = x.float().sigmoid() if norm_type == SIGMOID else x.float().softmax(1)
    ranks = scores if bias is None else scores + bias
    if k_group < group_count:
        if tid2eid is not None:
            raise not_modelled("a hash table together with groups of experts")
        groups = ranks.unflatten(1, (group_count, -1))
        worth = groups.topk(1 + group_select_mode).values.sum(2)
        dropped = torch.ones_like(worth, dtype=torch.bool).scatter(1, _best(worth, k_group), False)
        ranks = groups.masked_fill(dropped[..., None], -math.inf).flatten(1)
    if input_ids is None or tid2eid is None:
        chosen = _best(ranks, k)
    else:
        chosen = tid2eid.reshape(-1, k)[input_ids.flatten().clamp(min=0)].long()
    weights = scores.gather(1, chosen)
    if renorm or norm_type != SOFTMAX:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    every_score = scores if out_flag else unwritten(scores, *scores.shape)
    return (weights * routed_scaling_factor).to(x.dtype), chosen.int().contiguous(), every_score


@reference_for(OWN)
def compute_own(bias_opt: Array | None, **rest: Any) -> tuple[Array, Array, Array]:
    return compute(bias=bias_opt, input_ids=None, tid2eid=None, **rest)
