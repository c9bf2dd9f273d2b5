"""The source check reads annotations as the runtime does, and says undecided where it cannot judge one."""

import runpy

import pytest

from shapecheck import ContractViolation

SOURCE = """
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, Optional

import torch
from jaxtyping import Float
from torch import Tensor

from shapecheck import contract

Row = Float[Tensor, "3"]

@dataclasses.dataclass
class Meta:
    n: int
    rows: Float[Tensor, "n"]
    options: Optional[Row] = None

@contract
def f({parameter}): ...

def main():
    good, bad = torch.zeros(3), torch.zeros(4)
    f({argument})
"""
FORMS = [
    ("x: list[Row]", "[good, {}]"),
    ("x: Sequence[Row]", "(good, {})"),
    ("x: tuple[Row, ...]", "(good, {})"),
    ("x: dict[str, Row]", "{{'a': {}}}"),
    ("x: Mapping[str, list[Row]]", "{{'a': [{}]}}"),
    ("x: 'list[Row] | None' = None", "[{}]"),
    ("*x: Row", "good, {}"),
    ("**x: Row", "a={}"),
    ("x: Meta", "Meta(3, {})"),
    ("x: Meta", "Meta(3, good, options={})"),
]


@pytest.mark.parametrize(("parameter", "argument"), FORMS)
def test_a_tensor_inside_a_container_is_judged_as_at_run_time(project, check, parameter, argument):
    file = project.write("m.py", SOURCE.format(parameter=parameter, argument=argument.format("good")))
    runpy.run_path(str(file))["main"]()
    summary = check("m.py")["summary"]
    assert (summary["violated"], summary["undecided"]) == (0, 0)

    project.write("m.py", SOURCE.format(parameter=parameter, argument=argument.format("bad")))
    with pytest.raises(ContractViolation, match="shape-mismatch"):
        runpy.run_path(str(file))["main"]()
    assert {finding["rule"] for finding in check("m.py")["findings"]} == {"shape-mismatch"}


@pytest.mark.parametrize(
    ("parameter", "argument", "rule"),
    [
        ("x: list[Row]", "unseen()", "shape-mismatch"),
        ("x: Row | Float[Tensor, '3 3']", "bad", "shape-mismatch"),
        ("x: Float[Tensor, unseen()]", "bad", "type-mismatch"),
        ("x: Float[Tensor, '3,']", "bad", "type-mismatch"),
        ("x: list[Row]", "(good,)", "type-mismatch"),
        ("x: Literal['a']", "'b'", "type-mismatch"),
        ("x: int", "unseen()", "type-mismatch"),
        ("x: Meta", "3", "shape-mismatch"),
    ],
)
def test_what_cannot_be_judged_is_undecided(project, check, parameter, argument, rule):
    project.write("m.py", SOURCE.format(parameter=parameter, argument=argument))
    report = check("--undecided", "m.py")
    assert (report["findings"], [each["rule"] for each in report["undecided"]]) == ([], [rule])


@pytest.mark.parametrize("line", ["g = contract('n > 0')(f)", "g = contract(f)", "def g(): contract('n > 0')(f)(0)"])
def test_a_contract_that_is_applied_by_a_call_is_undecided(project, check, line):
    project.write("m.py", f"from shapecheck import contract\ndef f(n): ...\n{line}\n")
    assert [each["line"] for each in check("m.py", "--undecided")["undecided"]] == [3]
