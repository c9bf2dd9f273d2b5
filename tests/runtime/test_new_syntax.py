"""Source that only newer Pythons accept."""

import importlib
import sys

import pytest
import torch

from shapecheck import guard
from tests.helpers import broken

UNQUOTED = """
import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from jaxtyping import Float
from torch import Tensor

from shapecheck import Rule, contract, contract_for, require

if TYPE_CHECKING:
    from decimal import Decimal

@contract
@dataclasses.dataclass
class Chain:
    x: Float[Tensor, "n"]
    rest: Chain | None = None

    @contract
    def longer(self, x: Float[Tensor, "n"]) -> Chain:
        return Chain(x, self)

class Priced(NamedTuple):
    x: Float[Tensor, "n"]
    price: Decimal

@contract
def take(priced: Priced): ...

def kernel(n: Decimal): ...

def doubled(n: Decimal) -> int:
    return 2 * n

@contract_for("unquoted.kernel")
def rules(n: Decimal):
    require(doubled(n) > 0, Rule("positive", ""))
"""

GENERIC = """
from shapecheck import Rule, contract_for, require

def kernel(n): ...

@contract_for("generic.kernel")
def rules[T](n: T):
    require(n > 0, Rule("positive", ""))
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
def test_forward_references_need_no_quotes(project):
    project.write("unquoted.py", UNQUOTED)
    module, flat, square = importlib.import_module("unquoted"), torch.zeros(2), torch.zeros(2, 2)
    chain = module.Chain(flat)
    assert chain.longer(flat).rest is chain
    assert broken(chain.longer, square) == broken(module.take, module.Priced(square, 1)) == ["shape-mismatch"]
    assert broken(module.Chain, flat, 1) == ["type-mismatch"]
    with guard():
        assert broken(module.kernel, 0) == ["positive"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")
def test_a_contract_may_have_type_parameters(project):
    project.write("generic.py", GENERIC)
    with guard():
        assert broken(importlib.import_module("generic").kernel, 0) == ["positive"]
