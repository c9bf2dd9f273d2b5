"""Loops, `try`, `with` and unknown calls lose knowledge. They never make any up."""

import contextlib

import torch
from elsewhere import mystery
from jaxtyping import Float
from torch import Tensor

from shapecheck import contract

Rows = Float[Tensor, "T D"]


@contract("len(x) == n")
def exactly(x, n): ...


@contract
def loops(x: Rows, layers: list[int]) -> Rows:
    grown = x
    for _ in layers:
        grown = torch.cat([grown, x[:1]])
        x = x * 2
    exactly(grown, len(x) + len(layers))
    for count in (0, 1):
        exactly(x[count:], len(x))  # error: len(x) == n
    for row in range(len(x)):
        x[row] = x[row + 1]  # error: index-out-of-range
    for row in range(len(x)):
        if row == len(x) - 1:
            break
        x[row] = x[row + 1]
    while len(grown) > 1:
        grown = grown[1:]
    exactly(grown, 1)
    return x


@contract
def a_loop_that_filters(x: Rows, lens: list[int]):
    for length in lens:
        if length != len(x):
            return
    exactly(x, lens[0])


@contract
def handlers(x: Rows):
    y = x[1:]
    try:
        y = x
        mystery()
        exactly(y, len(x))
        exactly(y, len(x) + 1)  # error: len(x) == n
    except ValueError:
        exactly(y, len(x))
    finally:
        exactly(x[1:], len(x))  # error: len(x) == n


@contract
def managers(x: Rows):
    y = x[1:]
    with contextlib.suppress(ValueError):
        y = mystery(y)
    exactly(y, len(x))
    with torch.no_grad():
        z = x[1:]
    exactly(z, len(x))  # error: len(x) == n


@contract
def changed_out_of_sight(x: Rows, other):
    items = [1]
    mystery(items)
    exactly(items, 2)
    count = len(other)
    other.append(1)
    exactly(other, count + 1)
    alias = x
    alias.unsqueeze_(0)
    exactly(x, 1)
    sizes = torch.zeros(2, dtype=torch.int64)
    view = sizes[1:]
    view += 3
    exactly([1, 2, 3], sizes[1])

    def grow():
        nonlocal count
        count = 3

    count = 2
    grow()
    exactly([1, 2, 3], count)
    exactly([1, 2], count)  # error: len(x) == n


@contract
def guarded(x: Rows, y: Float[Tensor, "S D"]):
    if not mystery(x, y):
        return None
    return x + y


@contract
def asserted(x: Rows, y: Float[Tensor, "S D"], z: Float[Tensor, "R D"]):
    assert x.shape == y.shape
    if len(z) != len(x):
        raise ValueError
    return x + y + z


def recursive(n):
    return recursive(n - 1) if n else exactly([], 0)
