"""Ordinary attention code, each piece right and then with one slip."""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from shapecheck import contract


@contract("H % K == 0")
def repeat_kv(x: Float[Tensor, "B K S D"], H: int) -> Float[Tensor, "B H S D"]:
    b, k, s, d = x.shape
    if k == H:
        return x
    return x[:, :, None].expand(b, k, H // k, s, d).reshape(b, H, s, d)


@contract("E % heads == 0", "heads > 0")
def split_heads(x: Float[Tensor, "B T E"], heads: int) -> Float[Tensor, "B T E"]:
    b, t, e = x.size()
    y = x.view(b, t, heads, e // heads).transpose(1, 2)
    scores = (y @ y.transpose(-2, -1)) / math.sqrt(e // heads)
    mask = torch.ones(t, t, dtype=torch.bool).tril()
    out = scores.masked_fill(~mask, float("-inf")).softmax(dim=-1) @ y
    return out.transpose(1, 2).contiguous().view(b, t, e)


@contract("heads > 0")
def split_heads_unevenly(x: Float[Tensor, "B T E"], heads: int):
    return x.view(*x.shape[:2], heads, x.shape[-1] // heads)  # error: reshape-mismatch


@contract("T <= P")
def pad_to(x: Float[Tensor, "T D"], P: int) -> Float[Tensor, "P D"]:
    return F.pad(x, (0, 0, 0, P - x.shape[0]))


@contract("T <= P")
def pad_the_wrong_axis(x: Float[Tensor, "T D"], P: int) -> Float[Tensor, "P D"]:
    return F.pad(x, (0, P - x.shape[0]))  # error: shape-mismatch


@contract("T <= N")
def stage(buffer: Int[Tensor, "N"], values: Int[Tensor, "T"]) -> Int[Tensor, "T"]:
    buffer[: len(values)].copy_(values)
    buffer[len(values) :].fill_(-1)
    return buffer[: len(values)]


@contract("T <= N")
def stage_whole(buffer: Int[Tensor, "N"], values: Int[Tensor, "T"]):
    buffer.copy_(values)  # error: assignment-mismatch


@contract
def stage_without_room(buffer: Int[Tensor, "N"], values: Int[Tensor, "T"]):
    buffer[: len(values)] = values  # error: assignment-mismatch


@contract
def scales(q: Float[Tensor, "T D"], k: Float[Tensor, "S D"], scale: float) -> Float[Tensor, "S T"]:
    return (q * scale * q.shape[1] ** -0.5) @ k.T / math.sqrt(2 * scale)  # error: shape-mismatch


@contract("0 <= n <= T")
def cut_and_join(x: Float[Tensor, "T D"], n: int) -> Float[Tensor, "T D"]:
    decode, prefill = x.split([n, len(x) - n])
    return torch.cat([prefill, decode])


@contract("sum(lens) == T", "all(n > 0 for n in lens)")
def per_request(q: Float[Tensor, "T H D"], lens: list[int]) -> Float[Tensor, "T H D"]:
    out, start = torch.empty_like(q), 0
    for n in lens:
        part = q[start : start + n].transpose(0, 1)
        out[start : start + n] = F.scaled_dot_product_attention(part, part, part, is_causal=True).transpose(0, 1)
        start += n
    return out


@contract("T == ends[-1]")
def kernel(q: Float[Tensor, "T H D"], ends: list[int]) -> Float[Tensor, "T H D"]: ...


@contract("sum(lens) == T", "len(lens) > 0")
def accumulates(q: Float[Tensor, "T H D"], lens: list[int]):
    kernel(q, list(itertools.accumulate(lens)))
    kernel(q, np.cumsum(lens).tolist())
    kernel(q, torch.tensor(lens).cumsum(0).tolist())
    kernel(q, lens)  # error: T == ends[-1]


@contract
def fused_projection(x: Float[Tensor, "T E"], w: Float[Tensor, "3*D E"], gate: Float[Tensor, "D"]) -> Float[Tensor, "T D"]:
    q, k, v = F.linear(x, w).chunk(3, dim=-1)
    return (q + k + v) * gate


@contract
def merge_states(a: Float[Tensor, "T H D"], b: Float[Tensor, "T H D"], lse: Float[Tensor, "H T"]) -> Float[Tensor, "T H D"]:
    weight = lse.sigmoid().t().unsqueeze(-1)
    return a * weight + b * (1 - weight)


@contract
def merge_states_untransposed(a: Float[Tensor, "T H D"], lse: Float[Tensor, "H T"]):
    return a * lse.sigmoid().unsqueeze(-1)  # error: broadcast-mismatch


@contract
def gather_pages(cache: Float[Tensor, "N S H D"], table: Int[Tensor, "B M"]) -> Float[Tensor, "B M*S H D"]:
    return cache[table].flatten(1, 2)


@contract
def length_mask(lens: Int[Tensor, "B"], scores: Float[Tensor, "B H Q K"]) -> Bool[Tensor, "B 1 1 K"]:
    mask = torch.arange(scores.size(-1)).unsqueeze(0) >= lens.unsqueeze(1)
    scores.masked_fill_(mask[:, None, None, :], -math.inf)
    return mask[:, None, None]


@contract("block > 0")
def pad_to_blocks(x: Float[Tensor, "T D"], block: int) -> Float[Tensor, "_ block D"]:
    extra = -x.shape[0] % block
    if extra:
        x = torch.cat([x, x.new_zeros(extra, x.shape[1])])
    return x.view(-1, block, x.shape[1])


@contract
def checks_for_itself(x: Float[Tensor, "T D"], y: Float[Tensor, "S D"]) -> Float[Tensor, "T D"]:
    if x.shape != y.shape:
        raise ValueError("shapes differ")
    return x + y


@contract
def asserts_for_itself(x: Float[Tensor, "T D"], y: Float[Tensor, "S D"]) -> Float[Tensor, "T D"]:
    assert len(x) == len(y)
    return x + y


@contract
def interleaves(x: Float[Tensor, "T 2*D"], cos: Float[Tensor, "T D"]) -> Float[Tensor, "T 2*D"]:
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos, odd * cos), dim=-1).flatten(-2)


@contract
def squeezes_too_much(x: Float[Tensor, "B 1 D"]) -> Float[Tensor, "B D"]:
    return x.squeeze()  # error: shape-mismatch


class Layer(torch.nn.Module):
    @contract("E == self.heads * self.width")
    def forward(self, x: Float[Tensor, "T E"]) -> Float[Tensor, "T E"]:
        heads = x.view(-1, self.heads, self.width)
        return self.output(heads.reshape(len(x), -1))
