import dataclasses
import itertools
from typing import Literal

import numpy as np
import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st
from jaxtyping import Bool, Float, Int, Int32
from torch import Tensor

from shapecheck import ContractError, contract
from shapecheck.testing import arguments_for

QUICK = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@contract("Tk == seq_lens[-1]", "H % Hk == 0", "q.dtype == k.dtype")
def attend(q: Float[Tensor, "T H D"], k: Float[Tensor, "Tk Hk D"], seq_lens: list[int], scale: float = 1.0):
    return True


@contract(
    "offsets[0] == 0 and offsets[-1] == T",
    "(offsets.diff() >= 0).all()",
    "D % 64 == 0",
    "sum(lens) == T",
    "len(lens) == B",
)
def packed(x: Float[Tensor, "T D"], offsets: Int32[Tensor, "B+1"], lens: tuple[int, ...], B: int):
    return True


@contract(
    "0 <= low < high <= 3",
    "mode != 'a'",
    "0 < share < 0.3",
    "table.max() < N",
    "all(a < b for a, b in itertools.pairwise(ends))",
)
def mixed(
    low: int, high: int, mode: Literal["a", "b"], share: float, table: Int[np.ndarray, "_ 2"], ends: list[int],
    cache: Float[Tensor, "N *rest"], mask: Bool[Tensor, "#N {high}*2"] | None = None,
):  # fmt: skip
    return bool(itertools)


@contract("rows.shape[0] == count")
@dataclasses.dataclass
class Metadata:
    rows: Int32[Tensor, "T"]
    count: int


class Layer:
    width = 24

    @contract("D == self.width")
    def forward(self, x: Float[Tensor, "T D"], metadata: Metadata):
        return True


@pytest.mark.parametrize("function", [attend, packed, mixed, Metadata, Layer().forward])
@QUICK
@given(data=st.data())
def test_all_that_is_drawn_is_admitted(function, data):
    assert function(**data.draw(arguments_for(function)))


def test_it_reaches_grouped_heads_and_shrinks():
    found = find(
        arguments_for(attend),
        lambda a: a["q"].shape[1] > a["k"].shape[1] > 1,
        settings=settings(QUICK, max_examples=200),
    )
    assert found["q"].shape[::2] == (1, 1) and found["q"].dtype == torch.float32


@QUICK
@given(arguments_for(attend, k=torch.zeros(40, 3, 7), scale=st.just(0.5)))
def test_given_arguments_bind_their_axes(arguments):
    assert (arguments["q"].shape[2], arguments["seq_lens"][-1], arguments["scale"]) == (7, 40, 0.5)


def test_a_function_without_a_contract():
    with pytest.raises(ContractError, match="not under @contract"):
        arguments_for(len)
