"""Checking changes nothing: not an argument, a signature, or another thread's counts."""

import dataclasses
import inspect
import itertools
import threading
import types
import typing

import pytest
import torch
from jaxtyping import Float

from shapecheck import ContractViolation, Rule, contract, contract_for, guard, require
from shapecheck.core.base import counts as counting

POSITIVE = Rule("positive", "each number is positive")


@pytest.mark.parametrize(
    ("rule", "wrap", "unwrap"),
    [
        ("sum(x) > 0", lambda it: it, lambda x: x),
        ("3 in x", lambda it: it, lambda x: x),
        ("all(n > 0 for n in x.lengths)", lambda it: types.SimpleNamespace(lengths=it), lambda x: x.lengths),
        ("all(min(each) > 0 for each in x)", lambda it: [it], lambda x: x[0]),
    ],
)
def test_a_rule_leaves_an_iterator_to_the_function_and_counts_as_skipped(counts, rule, wrap, unwrap):
    assert contract(rule)(lambda x: list(unwrap(x)))(wrap(iter([1, 2, 3]))) == [1, 2, 3]
    assert [name for name, _ in counts().skipped] == [rule]


def test_ensures_leaves_a_result_to_the_caller():
    assert list(contract(ensures=["sum(result) > 0"])(lambda: iter([1, 2]))()) == [1, 2]


def test_an_iterator_that_a_rule_makes_is_read(module):
    with pytest.raises(ContractViolation):
        contract("all(a < b for a, b in itertools.pairwise(x))")(lambda x: x)([2, 1])
    vendor = module("vendor", total)

    @contract_for("vendor.total")
    def rules(numbers):
        positive = (n > 0 for n in itertools.chain(numbers))
        require(all(positive), POSITIVE)

    with guard():
        assert vendor.total(iter([-1, 3])) == 2
        with pytest.raises(ContractViolation):
            vendor.total([-1, 3])


def total(numbers, start: int = 0, *, scale=1):
    return sum(numbers, start) * scale


def test_argument_specs_are_the_same(module):
    def later(metadata: "Later", scale: float = 1.0, *rest, mode=None): ...

    @dataclasses.dataclass
    class Batch:
        rows: int
        more: list = dataclasses.field(default_factory=list)

    before = list(map(inspect.getfullargspec, (later, Batch, total)))
    module("vendor", total)
    contract_for("vendor.total")(total_rules)
    with guard():
        assert list(map(inspect.getfullargspec, (contract(later), contract(Batch), total))) == before
    assert vars(total) == {}


def total_rules(numbers): ...


@pytest.mark.parametrize("swaps", [False, True])
def test_an_operator_that_calls_itself_is_checked_again(swaps):
    @torch.library.custom_op(f"unchanged::again{swaps:d}", mutates_args=())
    def again(x: torch.Tensor, y: torch.Tensor, times: int) -> torch.Tensor:
        if len(x) > len(y) or times < 0:
            return x.clone()
        return again(y, x, times) if swaps else again(x, y, times - 2)

    @contract_for(f"torch.ops.unchanged.again{swaps:d}")
    def rules(x, y, times):
        require(times >= 0 and len(x) <= len(y), POSITIVE)

    with guard(), pytest.raises(ContractViolation):
        again(torch.zeros(1), torch.zeros(2), 1)


@pytest.mark.parametrize("is_outer", [False, True])
def test_no_type_check_waives_annotations_but_not_rules(is_outer):
    def f(x: Float[torch.Tensor, "3"], n: int) -> Float[torch.Tensor, "3"]:
        return x

    f = typing.no_type_check(contract("n > 0")(f)) if is_outer else contract("n > 0")(typing.no_type_check(f))
    assert len(f(torch.zeros(2), 1)) == 2
    with pytest.raises(ContractViolation) as caught:
        f(torch.zeros(2), 0)
    assert [finding.rule for finding in caught.value.findings] == ["n > 0"]


def test_only_this_threads_counts_are_discarded(counts):
    f = contract("n > 0")(lambda n: n)
    f(1)
    with counting.discarded():
        f(1)
        (other := threading.Thread(target=f, args=[1])).start()
        other.join()
    assert counts().held == {"n > 0": 2}
