from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import pytest
import torch
from jaxtyping import Float

from shapecheck import ContractError, ContractWarning, contract
from tests.helpers import accepts, broken, needs_torch

if TYPE_CHECKING:
    from decimal import Decimal

    from jaxtyping import Int
    from torch import Tensor


def test_an_array_type_imported_only_for_type_checking_is_an_error():
    @contract
    def tensor_missing(x: Float[Tensor, "n"] | None): ...

    @contract
    def dtype_missing(x: list[Int[torch.Tensor, "n"]]): ...

    for function in (tensor_missing, dtype_missing, tensor_missing):
        with pytest.raises(ContractError, match=r"test_postponed.py:\d+: .* of x .*TYPE_CHECKING"):
            function(None)


def test_a_malformed_shape_is_an_error_at_decoration():
    with pytest.raises(ContractError, match="spaces, not commas"):

        @contract
        def function(x: Float[torch.Tensor, "a, b"]): ...


def test_any_other_unresolved_annotation_warns_once_and_the_rest_is_checked():
    @contract
    def function(x: Float[torch.Tensor, "2"], price: Decimal): ...

    with pytest.warns(ContractWarning, match="price is not checked") as caught:
        function(torch.zeros(2), 1)
        function(torch.zeros(2), 1)
    assert len(caught) == 1
    assert broken(function, torch.zeros(3), 1) == ["shape-mismatch"]


@contract("n <= LIMIT")
def early(x: Float[torch.Tensor, "n"], later: Later) -> Float[torch.Tensor, "n"]:
    return x + 1


@dataclasses.dataclass
class Later:
    y: Float[torch.Tensor, "n"]


LIMIT = 3


def test_names_defined_further_down_resolve_at_the_first_call():
    assert accepts(early, torch.zeros(3), Later(torch.zeros(3)))
    assert broken(early, torch.zeros(2), Later(torch.zeros(3))) == ["shape-mismatch"]
    assert broken(early, torch.zeros(4), Later(torch.zeros(4))) == ["n <= LIMIT"]


@needs_torch("2.7")
def test_torch_infers_a_schema():
    @contract
    def function(x: Float[torch.Tensor, "n"]) -> Float[torch.Tensor, "n"]: ...

    assert torch.library.infer_schema(function, mutates_args=()) == "(Tensor x) -> Tensor"


def test_local_names_resolve_and_the_first_call_may_be_compiled():
    row = Float[torch.Tensor, "n"]

    class Local:
        @contract
        def add(self, x: row, other: Local | None = None) -> row:
            return x + 1

    compiled = torch.compile(Local().add, fullgraph=True, dynamic=True, backend="eager")
    assert compiled(torch.zeros(3)).tolist() == [1, 1, 1]
    assert compiled(torch.zeros(2)).tolist() == [1, 1]
    assert broken(Local().add, torch.zeros(3), "other") == ["type-mismatch"]
