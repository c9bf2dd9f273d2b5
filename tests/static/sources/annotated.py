"""Bodies checked against their own contracts."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from shapecheck import contract

Heads = Float[Tensor, "T H D"]


@contract("Tk == lens[-1]", "H % Hk == 0", ensures=["result.dtype == q.dtype"])
def attend(q: Heads, k: Float[Tensor, "Tk Hk D"], lens: list[int]) -> Heads:
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    scores = torch.einsum("qhd,khd->hqk", q, k).softmax(-1)
    return (scores @ k.transpose(0, 1)).transpose(0, 1).to(q.dtype)


@contract("0 <= lens[-1] <= T")
def forgets_to_cut(q: Heads, lens: list[int]) -> Heads:
    attend(q, q[: lens[-1]], lens)
    return attend(q, q, lens)  # error: Tk == lens[-1]


@contract("Tk == lens[-1]")
def forgets_a_rule(q: Heads, k: Float[Tensor, "Tk Hk D"], lens: list[int]):
    attend(q, k, lens)  # error: H % Hk == 0


@contract
def swaps(q: Heads, k: Float[Tensor, "T H E"]):
    attend(q, k, [len(k)])  # error: shape-mismatch
    attend(q.long(), q, [len(k)])  # error: dtype-mismatch


@contract
def wrong_result(q: Heads, flat: bool) -> Heads:
    if flat:
        return q.flatten(1)  # error: shape-mismatch
    return q.clone()


@contract(ensures=["len(result) == T"])
def wrong_promise(q: Heads):
    return torch.cat([q, q[:1]])  # error: len(result) == T


@contract
def operations(q: Heads, k: Float[Tensor, "S H D"], mask: Bool[Tensor, "T S"], choice: int):
    tokens, heads, width = q.shape
    if choice == 0:
        return q + k  # error: broadcast-mismatch
    if choice == 1:
        return q.view(tokens, width)  # error: reshape-mismatch
    if choice == 2:
        return q.transpose(0, 1).view(-1, width)  # error: view-of-strided
    if choice == 3:
        return torch.cat([q, k], dim=1)  # error: concatenation-mismatch
    if choice == 4:
        return q[:, 0] @ k[:, 0]  # error: contraction-mismatch
    if choice == 5:
        q[:] = k  # error: assignment-mismatch
    if choice == 6:
        return q.split([heads, 1], dim=1)  # error: split-mismatch
    if choice == 7:
        return q.sum(3)  # error: axis-out-of-range
    if choice == 8:
        return q[tokens]  # error: index-out-of-range
    q, k = q.transpose(0, 1), k.permute(1, 0, 2)
    if choice == 9:
        return F.scaled_dot_product_attention(q, k, k, mask.T)  # error: broadcast-mismatch
    return F.scaled_dot_product_attention(q, k, k, mask).transpose(0, 1).reshape(tokens, heads * width)


@contract("D % 2 == 0")
def rotate(x: Float[Tensor, "*batch D"], cos: Float[Tensor, "D"]) -> Float[Tensor, "*batch D"]:
    left, right = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-right, left), dim=-1)


@contract("offsets[0] == 0", "offsets[-1] == T")
def packed(x: Float[Tensor, "T _"], offsets: Int[Tensor, "B+1"], lens: Int[Tensor, "B"]): ...


@contract("lens.sum() == T")
def builds_offsets(x: Float[Tensor, "T D"], lens: Int[Tensor, "B"]):
    packed(x, F.pad(lens.cumsum(0), (1, 0)), lens)
    packed(x, F.pad(lens, (1, 0)), lens)  # error: offsets[-1] == T
    packed(x, F.pad(lens.cumsum(0), (1, 0)), lens[1:])  # error: shape-mismatch


@contract("lens.sum() == T")
def builds_offsets_in_numpy(x: Float[Tensor, "T D"], lens: Int[np.ndarray, "B"]):
    offsets = np.zeros(len(lens) + 1, dtype=np.int32)
    offsets[1:] = np.cumsum(lens)
    packed(x, torch.from_numpy(offsets), torch.from_numpy(np.diff(offsets)))
    packed(x, torch.from_numpy(np.concatenate([[1], np.cumsum(lens)])), torch.tensor(lens))  # error: offsets[0] == 0


@contract
@dataclass
class Batch:
    slots: Int[Tensor, "T"]
    positions: Int[Tensor, "T"]


@contract
def records(q: Heads, batch: Batch, extra: Int[Tensor, "N"] | None = None) -> Int[Tensor, "T"]:
    Batch(batch.slots[1:], batch.positions)  # error: shape-mismatch
    if extra is not None:
        return extra  # error: shape-mismatch
    return batch.slots + batch.positions


@contract("n <= 4")
def small(n: int): ...


@contract("is_small(n)")
def a_rule_that_is_not_understood(n: int):
    small(n)
