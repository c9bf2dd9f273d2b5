"""A caller with a bug: it passes the padding on."""

import torch
from jaxtyping import Float
from kernels import segment_sum

from shapecheck import contract


@contract("T == first + second", "first > 0", "second > 0")
def pool(hidden: Float[torch.Tensor, "T 4"], first: int, second: int) -> torch.Tensor:
    padded = torch.cat([hidden, hidden.new_zeros(3, 4)])
    return segment_sum(padded, [first, first + second])


if __name__ == "__main__":
    pool(torch.ones(5, 4), 2, 3)
