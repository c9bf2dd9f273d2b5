"""Model code with jaxtyping's annotations alone. A certain crash is an error, and an unenforced mismatch a warning."""

from typing import no_type_check

import torch
from beartype import beartype
from einops import rearrange
from einops.layers.torch import Rearrange
from jaxtyping import Float, jaxtyped
from torch import Tensor, nn


class Mixer(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.blocks = nn.ModuleList([nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(2)])
        self.register_buffer("offsets", torch.zeros(width))

    def forward(self, x: Float[Tensor, "B T D"]) -> Float[Tensor, "B T D"]:
        for block in self.blocks:
            x = block(x) + self.offsets
        return self.down(self.up(x))

    def twice_up(self, x: Float[Tensor, "B T D"]):
        return self.up(self.up(x))  # error: contraction-mismatch

    def by_head(self, x: Float[Tensor, "B T D"]):
        return rearrange(x, "b (h d) -> b h d", h=self.heads)  # error: pattern-mismatch


class Head(nn.Module):
    def __init__(self, width: int, hidden: int):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.flatten = nn.Sequential(Rearrange("b t d -> b (t d)"), nn.Linear(6, 2))

    def forward(self, x: Float[Tensor, "B T D"]):
        return self.down(self.up(x))  # warning: contraction-mismatch

    def flat(self, x: Float[Tensor, "B 2 4"]):
        return self.flatten(x)  # error: contraction-mismatch


def pooled(x: Float[Tensor, "B T D"]) -> Float[Tensor, "B D"]:
    return x.mean(2)  # warning: shape-mismatch


@jaxtyped(typechecker=beartype)
def enforced(x: Float[Tensor, "B T D"]) -> Float[Tensor, "B D"]:
    return x.mean(2)  # error: shape-mismatch


@no_type_check
def waived(x: Float[Tensor, "B T D"]) -> Float[Tensor, "B D"]:
    return x.mean(2)
