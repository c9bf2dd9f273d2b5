import sys

from shapecheck import Rule
from shapecheck.cases.files import find_cases
from shapecheck.cases.replay import replay
from tests.helpers import CASES


def test_every_cuda_rule_has_a_name_of_its_own_and_a_case_that_breaks_it():
    modules = [module for name, module in sys.modules.items() if name.startswith("shapecheck.packs.cuda.")]
    rules = {id(rule): rule for module in modules for rule in vars(module).values() if isinstance(rule, Rule)}.values()
    names = {rule.name for rule in rules}
    assert len(names) == len(rules) > 0
    assert all(rule.hint and rule.source for rule in rules)
    assert names - {finding.rule for path in find_cases(CASES) for finding in replay(path).findings} == set()
