"""A small decoder with grouped heads, and contracts on its layers."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from shapecheck import contract


@contract(memory_budget="16MiB")
def causal_mask(length: int) -> Bool[Tensor, "{length} {length}"]:
    return torch.ones(length, length, dtype=torch.bool).tril()


@contract("H % Hk == 0", "T <= L")
def attend(
    q: Float[Tensor, "B H T D"], k: Float[Tensor, "B Hk T D"], v: Float[Tensor, "B Hk T D"], mask: Bool[Tensor, "L L"]
) -> Float[Tensor, "B T H*D"]:
    tokens = q.shape[2]
    return F.scaled_dot_product_attention(q, k, v, mask[:tokens, :tokens], enable_gqa=True).transpose(1, 2).flatten(2)


class Block(nn.Module):
    @contract("width % heads == 0")
    def __init__(self, width: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.width, self.heads = width, [heads, kv_heads, kv_heads]
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, sum(self.heads) * (width // heads))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    @contract("C == self.width")
    def forward(self, x: Float[Tensor, "B T C"], mask: Bool[Tensor, "L L"]) -> Float[Tensor, "B T C"]:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (sum(self.heads), -1)).transpose(1, 2).split(self.heads, 1)
        x = x + attend(q, k, v, mask)
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, words: int = 16, context: int = 32, width: int = 32, heads: int = 4, kv_heads: int = 2) -> None:
        super().__init__()
        self.words, self.context = words, context
        self.embed, self.place = nn.Embedding(words, width), nn.Embedding(context, width)
        self.block, self.head = Block(width, heads, kv_heads), nn.Linear(width, words)
        self.register_buffer("mask", causal_mask(context), persistent=False)

    @contract("T <= self.context", "tokens.max() < self.words")
    def forward(self, tokens: Int[Tensor, "B T"]) -> Float[Tensor, "B T {self.words}"]:
        x = self.embed(tokens) + self.place.weight[: tokens.shape[1]]
        return self.head(self.block(x, self.mask))
