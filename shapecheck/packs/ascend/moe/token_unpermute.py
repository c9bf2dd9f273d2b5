"""`torch_npu.npu_moe_token_unpermute`. It sums each token's copies, each times its weight."""

import math
from collections.abc import Sequence

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.moe import checks as shared
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, dtype, each_at_least, lengths, on_device, tensor

NAME = "torch_npu.npu_moe_token_unpermute"

NEGATIVE_ROW = Rule(
    "unpermute-negative-row",
    "the kernel would read before the start of permuted_tokens",
    hint="give the copies that have no row a weight of 0 in probs",
    source="source: ops-transformer c29bc10, moe_token_unpermute.h",
)


@contract_for(NAME, aliases=["torch.ops.npu.npu_moe_token_unpermute"])
def npu_moe_token_unpermute(
    permuted_tokens: Shaped[Array, "_ _"],
    sorted_indices: Int32[Array, "_"],
    probs: Shaped[Array, "_ _"] | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Array:
    require(on_device(permuted_tokens, sorted_indices, probs), ON_NPU)
    require(dtype(permuted_tokens) in shared.FLOATS, common.INPUT_DTYPE)
    if padded_mode or restore_shape is not None:
        skip("padded_mode and restore_shape")
    if probs is None:
        if chip() != "950":
            require(each_at_least(lengths(sorted_indices), 0), NEGATIVE_ROW)
        return tensor((sorted_indices.shape[0], permuted_tokens.shape[1]), permuted_tokens.dtype)
    require(dtype(probs) in shared.FLOATS, common.INPUT_DTYPE)
    require(probs.numel() == sorted_indices.shape[0], shared.TOKENS, stop=True)
    return tensor((probs.shape[0], permuted_tokens.shape[1]), permuted_tokens.dtype)


@reference_for(NAME, ignored=["restore_shape"])
def compute(permuted_tokens: Array, sorted_indices: Array, probs: Array | None) -> Array:
    """A copy is not read if its weight is 0 or its row is past the end. One before the start reads as NaN."""
    import torch

    count, width = permuted_tokens.shape
    edges = permuted_tokens.new_tensor([[0], [math.nan]]).expand(2, width)
    copies = torch.cat([permuted_tokens, edges])[sorted_indices.clamp(-1, count)]
    if probs is None:
        return copies
    weights = probs.float()[..., None]
    return (copies.view(*probs.shape, width) * weights).masked_fill(weights == 0, 0).sum(1).to(copies.dtype)
