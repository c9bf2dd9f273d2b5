"""vllm-ascend's `dispatch_ffn_combine`: a whole layer of experts, with both exchanges between ranks.

Weights come as one tensor for all of a rank's experts, or as one for each. The kernel for 16-bit weights is given
neither the mask nor the limit.
"""

import math
from collections.abc import Sequence

from jaxtyping import Float32, Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.collective import expert_checks as shared
from shapecheck.packs.ascend.collective import ranks, routes
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.moe import checks as moe
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import formats
from shapecheck.packs.common import layers
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, dtype, not_covered, on_device, tensor

NAME = "torch.ops._C_ascend.dispatch_ffn_combine"

_SOURCE = "source: vllm-ascend 182b75ea84, dispatch_ffn_combine_tiling.cpp, its _def.cpp and its _torch_adpt.h"

WEIGHTS = Rule(
    "ffn-weights-mismatch",
    "for each of the same experts, weight1 is (hidden, 2 * inner) and weight2 (inner, hidden); "
    "a list of one tensor has the experts on its first axis",
    hint="transpose the weights after loading them",
    source=_SOURCE,
)
SCALES = Rule(
    "ffn-scales-mismatch",
    "int8 weights need an int64 scale for each column, listed as the weights are",
    hint="put the bits of each float32 scale into an int64",
    source=_SOURCE,
)
LIMIT_IGNORED = Rule(
    "ffn-limit-ignored",
    "the kernel for 16-bit weights does not clip its activation",
    "warning",
    hint="use the unfused path for a model with a swiglu_limit",
    source=_SOURCE,
)


def check_list(weights: Sequence[Array], scales: Sequence[Array], experts: int, inputs: int, outputs: int) -> None:
    shape = (experts, inputs, outputs) if len(weights) == 1 else (inputs, outputs)
    for weight in weights:
        require(on_device(weight), ON_NPU)
        require(weight.shape == shape, WEIGHTS)
    if dtype(weights[0]) == "int8":
        require(len(scales) == len(weights), SCALES, stop=True)
        for scale in scales:
            require(on_device(scale), ON_NPU)
            require(dtype(scale) == "int64" and scale.numel() * len(scales) == experts * outputs, SCALES)


@contract_for(NAME)
def dispatch_ffn_combine(
    x: Shaped[Array, "_ _"],
    weight1: Sequence[Array],
    weight2: Sequence[Array],
    expert_idx: Int32[Array, "_ _"],
    scale1: Sequence[Array],
    scale2: Sequence[Array],
    bias1: Sequence[Array],
    bias2: Sequence[Array],
    probs: Float32[Array, "_ _"],
    group: str,
    max_output_size: int,
    out: Shaped[Array, "..."],
    expert_token_nums: Int32[Array, "..."],
    x_active_mask: Array | None = None,
    swiglu_limit: float = 1000000.0,
    world_size: int | None = None,
) -> tuple[Array, Array]:
    """`world_size` is of later releases."""
    require(on_device(x, expert_idx, probs, out, expert_token_nums), ON_NPU)
    require(dtype(x) in common.HALF, common.INPUT_DTYPE)
    require(expert_idx.shape[0] == x.shape[0] and probs.shape == expert_idx.shape, moe.TOKENS)
    require(out.shape == x.shape and out.dtype == x.dtype, common.OUTPUT)
    require(len(weight1) == len(weight2) > 0, WEIGHTS, stop=True)
    first = weight1[0]
    require(first.ndim == (3 if len(weight1) == 1 else 2), WEIGHTS, stop=True)
    experts = first.shape[0] if len(weight1) == 1 else len(weight1)
    require(expert_token_nums.numel() == experts, common.OUTPUT)
    if dtype(first) == "int32":
        not_covered("4-bit weights")
    require(weight2[0].dtype == first.dtype and (dtype(first) == "int8" or first.dtype == x.dtype), common.MIXED_DTYPES)
    require(first.shape[-1] % 2 == 0, layers.GATE_WIDTH, stop=True)
    check_list(weight1, scale1, experts, x.shape[1], first.shape[-1])
    check_list(weight2, scale2, experts, first.shape[-1] // 2, x.shape[1])
    if dtype(first) != "int8":
        require(swiglu_limit <= 0 or swiglu_limit >= 1000000, LIMIT_IGNORED)
    elif x_active_mask is not None:
        require(x_active_mask.ndim == 1, shared.MASK, stop=True)
        shared.check_mask(x_active_mask, expert_idx)
    if world_size is not None:
        moe.check_expert_ids(expert_idx, experts * world_size)
    skip("the biases, and whether max_output_size and HCCL_BUFFSIZE suffice")
    return tensor(out.shape, out.dtype), tensor(expert_token_nums.shape, "int32")


def _experts(rows: Array, counts: list[int], weights: Sequence[Array], scales: Sequence[Array]) -> Array:
    import torch

    matrices = weights[0] if len(weights) == 1 else torch.stack(list(weights))
    if not matrices.is_floating_point():
        whole, row_scales = formats.per_token(rows)
        rows = whole * row_scales[:, None]
        matrices = matrices * formats.factors(torch.stack(list(scales))).view(len(counts), 1, -1)
    return torch.cat([part.float() @ matrix.float() for part, matrix in zip(rows.split(counts), matrices, strict=True)])


@reference_for(NAME, ignored=["bias1", "bias2"], outputs=["out", "expert_token_nums"])
def compute(
    x: Array,
    weight1: Sequence[Array],
    weight2: Sequence[Array],
    expert_idx: Array,
    scale1: Sequence[Array],
    scale2: Sequence[Array],
    probs: Array,
    group: str,
    max_output_size: int,
    out: Array,
    expert_token_nums: Array,
    x_active_mask: Array | None,
    swiglu_limit: float,
    world_size: int | None,
) -> tuple[Array, Array]:
    """A rank drops the rows past `max_output_size`, so their tokens are NaN."""
    if dtype(weight1[0]) == "int32":
        raise not_modelled("a layer of experts with 4-bit weights")
    peers, is_int8 = ranks.group_named(group, world_size), dtype(weight1[0]) == "int8"
    experts, mask = expert_token_nums.numel(), x_active_mask if is_int8 else None
    if ((expert_idx if mask is None else expert_idx[mask]) >= experts * peers.size()).any():
        raise RuntimeError(f"a token is routed past the {experts * peers.size()} experts of the group {group!r}")
    capacity = int(ranks.gathered(peers, expert_idx.new_tensor([len(x)]), 1).max())
    found = routes.find(peers, expert_idx, mask, experts, capacity)
    counts = found.counts.sum(1)
    wide = _experts(routes.bring(found, x), counts.tolist(), weight1, scale1)
    if is_int8 and swiglu_limit > 0:
        wide.clamp_(max=swiglu_limit)[:, wide.shape[1] // 2 :].clamp_(min=-swiglu_limit)
    rows = _experts(layers.swiglu(wide), counts.tolist(), weight2, scale2)
    rows[max_output_size:] = math.nan
    return out.copy_(routes.send_back(found, rows, probs)), expert_token_nums.copy_(counts.view_as(expert_token_nums))
