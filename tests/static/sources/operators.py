"""An operator has its contract under every way of calling it."""

import torch

from shapecheck import Rule, contract_for, require

ROWS = Rule("rows", "")


@contract_for("torch.ops.mine.segments")
def segments(x, ends):
    require(x.shape[0] == ends[-1], ROWS)


@torch.library.custom_op("mine::segments", mutates_args=())
def run(x: torch.Tensor, ends: list[int]) -> torch.Tensor:
    return x.clone()


def as_object(ends):
    run(torch.ones(5), [2, 5])
    run(torch.ones(8), [2, 5])  # error: rows


def as_operator():
    torch.ops.mine.segments.default(torch.ones(8), [2, 5])  # error: rows
