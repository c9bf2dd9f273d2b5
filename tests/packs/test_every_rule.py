"""What holds for every rule of every built-in pack."""

import dataclasses
import sys
from collections import Counter

import pytest

from shapecheck import Rule
from shapecheck.cases.replay import replay
from shapecheck.core.contracts import callees, declaring, loading, registry
from shapecheck.core.contracts.conventions import CONVENTIONS
from tests.helpers import CASES, ROOT


@pytest.fixture(scope="module")
def rules():
    """Those that a pack defines or a contract uses, without the ones that annotations give."""
    loading.load_packs()
    modules = [module for name, module in sys.modules.items() if name.startswith("shapecheck.packs.")]
    defined = [thing for module in modules for thing in vars(module).values() if isinstance(thing, Rule)]
    contracts = [contract for name in registry.names() for contract in registry.contracts_for(name)]
    used = [rule for contract in contracts if contract.pack for rule in callees.rules_of(contract.function)]
    assert used
    return list({id(rule): rule for rule in defined + used}.values())


@pytest.fixture(scope="module")
def findings():
    return [finding for path in CASES.rglob("*.json") for finding in replay(path).findings]


def test_a_case_file_breaks_every_error_rule(rules, findings):
    broken = {finding.rule for finding in findings if finding.level == "error"}
    promised = {
        rule.name for each in CONVENTIONS if each.postcondition for rule in callees.rules_of(each.postcondition)
    }
    marked = (ROOT / "tests/static/sources/conventions.py").read_text()
    broken |= {name for name in promised if f"# error: {name}" in marked}  # A postcondition has no call to replay.
    assert sorted({rule.name for rule in rules if rule.level == "error"} - broken) == []


def test_a_case_file_breaks_every_cuda_warning(rules, findings):
    modules = [module for name, module in sys.modules.items() if name.startswith("shapecheck.packs.cuda.")]
    defined = [thing for module in modules for thing in vars(module).values()]
    warnings = {rule.name for rule in rules if rule.level == "warning" and any(rule is thing for thing in defined)}
    assert warnings
    assert sorted(warnings - {finding.rule for finding in findings}) == []


def test_every_rule_has_a_hint_and_a_source(rules):
    assert [rule.name for rule in rules if not (rule.hint and rule.source)] == []


def test_no_two_rules_share_a_name(rules):
    """Each kernel may give a rule its own messages."""
    distinct = {dataclasses.replace(rule, messages=()) for rule in rules}
    assert [name for name, count in Counter(rule.name for rule in distinct).items() if count > 1] == []


def test_every_reference_fits_its_contract():
    assert declaring.references
    for reference in declaring.references:
        reference.verify()
