"""torch's allocators, held to the `memory-budget` setting in replay and in the static check."""

import math
from collections.abc import Sequence
from typing import Any

from shapecheck import Rule, contract_for, require
from shapecheck.vocabulary import MEMORY_BUDGET, itemsize, memory_budget, tensor

NEGATIVE_SIZE = Rule(
    "negative-size",
    "no axis has a negative size",
    hint="if the size is an amount of padding, clamp it at 0",
    source="source: torch raises",
    messages=("Trying to create tensor with negative dimension", "Dimension size must be non-negative"),
)


def allocate(size: Sequence[int] | int, dtype: Any) -> Any:
    shape = [size] if isinstance(size, int) else size
    require(all(extent >= 0 for extent in shape), NEGATIVE_SIZE, stop=True)
    budget = memory_budget()
    if budget is not None:
        bytes_needed = math.prod(shape) * itemsize(dtype)
        require(bytes_needed <= budget, MEMORY_BUDGET)
    return tensor(shape, dtype)


@contract_for("torch.zeros", guarded=False)
@contract_for("torch.ones", guarded=False)
@contract_for("torch.empty", guarded=False)
@contract_for("torch.rand", guarded=False)
@contract_for("torch.randn", guarded=False)
def filled(size: Sequence[int] | int, *, dtype: Any = None, **placement: Any) -> Any:
    return allocate(size, dtype or "float32")


@contract_for("torch.full", guarded=False)
def full(size: Sequence[int], fill_value: float, *, dtype: Any = None, **placement: Any) -> Any:
    natural = "bool" if isinstance(fill_value, bool) else "int64" if isinstance(fill_value, int) else "float32"
    return allocate(size, dtype or natural)


@contract_for("torch.eye", guarded=False)
def eye(n: int, m: int | None = None, *, dtype: Any = None, **placement: Any) -> Any:
    return allocate([n, n if m is None else m], dtype or "float32")


@contract_for("torch.arange", guarded=False)
def arange(start: float = 0, end: float | None = None, step: float = 1, *, dtype: Any = None, **placement: Any) -> Any:
    span = start if end is None else end - start
    natural = "int64" if isinstance(span + step, int) else "float32"
    return allocate([math.ceil(span / step)], dtype or natural)
