import asyncio
import functools
import inspect
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from jaxtyping import Float

from shapecheck import ContractError, ContractViolation, ContractWarning, Rule, capturing, contract_for, guard, require
from shapecheck.vocabulary import in_capture
from tests.helpers import accepts, broken, refused

ROWS = Rule("rows", "one row per token {kept}", hint="slice it")
HEADS = Rule("heads", "an even number of heads")
SMALL = Rule("small", "few rows are slow", level="warning")
FROZEN = Rule("frozen", "not in a graph")


@pytest.fixture
def vendor(module):
    offset = 0

    def kernel(key, lengths, heads=2, *, newer=None):
        return len(key) + offset

    @contract_for("vendor.kernel")
    def _(key, lengths, heads=2):
        require(key.shape[0] == lengths[-1], ROWS)
        require(heads % 2 == 0, HEADS)

    return module("vendor", kernel)


def test_calls_are_checked_inside_the_block_only(vendor):
    code, signature, finders = vendor.kernel.__code__, inspect.signature(vendor.kernel), list(sys.meta_path)
    with guard():
        assert vendor.kernel(torch.zeros(5), [5]) == 5
        assert inspect.signature(vendor.kernel) == signature
        [finding] = refused(vendor.kernel, torch.zeros(8), lengths=[2, 5])
    assert (finding.rule, finding.parameters, finding.hint) == ("rows", ("key", "lengths"), "slice it")
    assert finding.message == "key has 8 rows, but lengths ends at 5; one row per token {kept}"
    assert vendor.kernel(torch.zeros(8), [5]) == 8
    assert (vendor.kernel.__code__, vars(vendor.kernel), sys.meta_path) == (code, {}, finders)


def test_earlier_aliases_other_threads_and_nested_blocks(vendor):
    aliases = [vendor.kernel, functools.partial(vendor.kernel, heads=4)]
    with guard():
        with pytest.raises(KeyError), guard():
            raise KeyError
        for alias in aliases:
            assert not ThreadPoolExecutor().submit(accepts, alias, torch.zeros(8), [5]).result()
    assert accepts(aliases[0], torch.zeros(8), [5])


def test_a_module_imported_inside_the_block(project):
    project.write("later/__init__.py", "from .inner import kernel")
    project.write("later/inner.py", "def kernel(heads): return heads")
    with guard():

        @contract_for("later.kernel")
        def _(heads):
            require(heads % 2 == 0, HEADS)

        assert "later" not in sys.modules
        from later.inner import kernel

        assert (kernel(2), broken(kernel, 3)) == (2, ["heads"])
    assert kernel(3) == 3


def test_methods_generators_coroutines_and_builtins(module):
    class Layer:
        def method(self, heads):
            return heads

        @staticmethod
        def static(heads):
            return heads

    def generator(heads):
        yield heads

    async def coroutine(heads):
        return heads

    vendor = module("vendor", Layer, generator, coroutine, math.factorial)

    @contract_for("vendor.Layer.static")
    @contract_for("vendor.generator")
    @contract_for("vendor.coroutine")
    def _(heads):
        require(heads % 2 == 0, HEADS)

    @contract_for("vendor.Layer.method")
    def _(self, heads):
        require(heads % 2 == 0, HEADS)

    @contract_for("vendor.factorial")
    def _(n, /):
        require(n % 2 == 0, HEADS)

    calls = [Layer().method, Layer.static, lambda n: next(generator(n)), lambda n: asyncio.run(coroutine(n))]
    with guard():
        for call in [*calls, vendor.factorial]:
            assert (call(2), broken(call, 3)) == (2, ["heads"])
    assert inspect.isbuiltin(vendor.factorial)


def test_each_rule_stands_alone(vendor, counts):
    with guard():
        assert broken(vendor.kernel, torch.zeros(8), [5], 3) == ["rows", "heads"]
        assert "IndexError" in refused(vendor.kernel, torch.zeros(8), [])[0].message
        assert broken(vendor.kernel, torch.zeros(8), torch.tensor([5])) == ["rows"]
        assert broken(vendor.kernel, torch.zeros(8), torch.tensor([5], device="meta"), 3) == ["heads"]
    assert counts().skipped == {("rows", "a meta, fake or vmapped tensor has no values"): 1}


def shared_rows(tensor, total):
    require(tensor.shape[0] == total, ROWS)


def test_blame_and_skips_follow_locals_branches_and_helpers(module, counts):
    def kernel(key, value, offsets, paged, heads): ...

    @contract_for("vendor.kernel")
    def _(key, value, offsets, paged, heads):
        last = int(offsets[-1])
        if not paged:
            for tensor in [value]:
                shared_rows(tensor, total=last)
        if last > 100:
            require(heads > 2, SMALL)
        require(heads % 2 == 0, HEADS)

    vendor = module("vendor", kernel)
    with guard():
        [finding] = refused(vendor.kernel, torch.zeros(5), torch.zeros(8), torch.tensor([5]), False, 2)
        assert finding.parameters == ("value", "offsets")
        assert finding.condition.endswith("(when not paged)")
        assert broken(vendor.kernel, None, torch.zeros(8), torch.tensor([5], device="meta"), False, 3) == ["heads"]
    assert {rule for rule, _ in counts().skipped} == {"rows", "small"}


def test_annotations_levels_capture_and_stop(module):
    def kernel(x): ...

    @contract_for("vendor.kernel")
    def _(x: Float[torch.Tensor, "n 2"]):
        require(not in_capture(), FROZEN, stop=True)
        require(len(x) > 1, SMALL)

    vendor = module("vendor", kernel)
    with guard():
        assert broken(vendor.kernel, torch.zeros(3)) == ["shape-mismatch"]
        with pytest.warns(ContractWarning, match=r"warning\[small\]"):
            vendor.kernel(torch.zeros(1, 2))
        with capturing():
            assert broken(vendor.kernel, torch.zeros(1, 2)) == ["frozen"]


def test_a_newer_argument_is_counted_and_a_slip_gets_a_hint(vendor, counts):
    with guard():
        vendor.kernel(torch.zeros(5), [5], newer=1)
        [finding] = refused(vendor.kernel, torch.zeros(5), [5], head=2)
    assert (finding.rule, finding.hint) == ("unknown-argument", "did you mean heads?")
    assert counts().skipped == {("argument newer", "the contract does not know this argument"): 1}


def test_a_contract_that_raises_warns_once_and_lets_the_call_through(vendor):
    @contract_for("vendor.kernel")
    def _(key, lengths):
        return lengths[5]

    with guard(), pytest.warns(ContractWarning, match="let through unchecked.*IndexError") as caught:
        assert [vendor.kernel(torch.zeros(2), [5]) for _ in range(2)] == [2, 2]
    assert len(caught) == 1


def test_wrong_contracts_name_the_file_and_the_cause(vendor):
    def misspelt(key, lenghts): ...

    def unknown_name(key, lengths):
        require(nowhere > 0, ROWS)

    def no_rule(key, lengths):
        require(len(key) > 0, "rows")

    for function, cause in [(misspelt, "did you mean 'lengths'"), (unknown_name, "nowhere"), (no_rule, "is a Rule")]:
        contract_for("vendor.kernel")(function)
        with guard(), pytest.raises(ContractError, match=rf"test_guard.py:\d+: .*{cause}"):
            vendor.kernel(torch.zeros(2), [2])
    with pytest.raises(ContractError, match="dotted name"):
        contract_for(misspelt)
    with pytest.raises(ContractError, match="'error' or 'warning'"):
        Rule("name", "reason", level="fatal")


def test_a_contract_for_a_function_that_is_not_there_warns(vendor):
    contract_for("vendor.kernal")(lambda key: None)
    with pytest.warns(ContractWarning, match="no such function; did you mean 'kernel'"), guard():
        pass


def test_mocks_are_left_alone(vendor):
    with mock.patch.object(vendor, "kernel", return_value=1), guard():
        assert vendor.kernel(torch.zeros(8), [5]) == 1


def test_off_guards_nothing(vendor, monkeypatch):
    monkeypatch.setenv("SHAPECHECK", "off")
    with guard():
        assert accepts(vendor.kernel, torch.zeros(8), [5])


def test_a_contract_without_source_still_checks(vendor):
    scope = {"require": require, "ROWS": ROWS, "__name__": __name__}
    exec("def contract(key, lengths, heads=2):\n    require(len(key) == lengths[-1], ROWS)", scope)
    contract_for("vendor.kernel")(scope["contract"])
    with guard():
        assert refused(vendor.kernel, torch.zeros(8), [5])[0].parameters == ("key", "lengths")


def test_a_contract_called_directly_raises():
    with pytest.raises(ContractViolation, match="tensor has 8 rows, but total is 5"):
        shared_rows(torch.zeros(8), 5)


def test_the_projects_own_contracts_are_loaded(project):
    project.configure('contracts = ["my_contracts"]')
    project.write("mine.py", "def kernel(n): return n")
    project.write(
        "my_contracts.py",
        """
        from shapecheck import Rule, contract_for, require

        @contract_for("mine.kernel")
        def kernel(n):
            require(n > 0, Rule("positive", "n counts something"))
        """,
    )
    import mine

    with guard():
        assert broken(mine.kernel, 0) == ["positive"]


def test_a_list_that_an_unread_branch_might_have_changed_is_unknown(module, counts):
    def kernel(x): ...

    vendor = module("vendor", kernel)

    @contract_for("vendor.kernel")
    def contract(x):
        faults = []
        if x.sum() <= 0:
            faults.append("empty")
        require(not faults, ROWS)

    with guard():
        vendor.kernel(torch.zeros(2, device="meta"))
        assert (counts().held, [rule for rule, _ in counts().skipped]) == ({}, ["rows"])
        assert broken(vendor.kernel, torch.zeros(2)) == ["rows"]


def test_rules_in_a_nested_function_stand_alone(module, counts):
    def kernel(x): ...

    vendor = module("vendor", kernel)

    @contract_for("vendor.kernel")
    def contract(x):
        def check(part):
            require(part.sum() > 0, ROWS)
            require(len(part) % 2 == 0, HEADS)

        check(x)
        check(x[:2])

    with guard():
        [finding] = refused(vendor.kernel, torch.zeros(3, device="meta"))
    assert (finding.rule, finding.parameters) == ("heads", ("x",))
    assert {rule: count for (rule, _), count in counts().skipped.items()} == {"rows": 2, "heads": 1}


def test_the_annotation_of_extra_keywords_is_checked(module):
    def kernel(x, **extra): ...

    vendor = module("vendor", kernel)

    @contract_for("vendor.kernel")
    def contract(x: Float[torch.Tensor, "n"], **extra: Float[torch.Tensor, "n"]): ...

    with guard():
        assert accepts(vendor.kernel, torch.zeros(2), bias=torch.zeros(2))
        assert broken(vendor.kernel, torch.zeros(2), bias=torch.zeros(3)) == ["shape-mismatch"]


def test_a_contract_is_the_one_that_was_imported(project):
    source = (
        "from shapecheck import *\n@contract_for('edited.kernel')\ndef _(n):\n    require(n > {}, Rule('low', ''))\n"
    )
    source = "def kernel(n): return n\n" + source
    project.write("edited.py", source.format(0))
    import edited

    project.write("edited.py", source.format(1000))
    with guard():
        assert edited.kernel(5) == 5 and "n is -1, not above 0" in refused(edited.kernel, -1)[0].message


def test_a_kernel_object_is_checked_when_launched_on_a_grid(module):
    class Launcher:
        def __call__(self, *args): ...

        def __getitem__(self, grid):
            return lambda n: (grid, n)

    vendor = module("vendor")
    vendor.kernel = Launcher()

    @contract_for("vendor.kernel")
    def _(n):
        require(n % 2 == 0, HEADS)

    with guard():
        assert vendor.kernel[(1,)](8) == ((1,), 8) and broken(vendor.kernel[(1,)], 7) == ["heads"]


def test_a_launcher_that_changes_the_tensors_does_not_vouch_for_its_operator(module, counts):
    @torch.library.custom_op("launched::kernel", mutates_args=())
    def kernel(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def launch(x, doubles=False):
        return kernel(torch.cat([x, x]) if doubles else x)

    @contract_for("torch.ops.launched.kernel", aliases=["vendor.launch"])
    def _(x, doubles=False):
        require(len(x) < 4, ROWS)

    module("vendor", launch)
    with guard():
        launch(torch.ones(3))
        assert counts().held["rows"] == 1 and broken(launch, torch.ones(3), doubles=True) == ["rows"]


def test_a_contract_for_an_inherited_method_leaves_other_heirs_alone(module, counts):
    class Base:
        def run(self, n):
            return n

    small, large, free = (type(name, (Base,), {}) for name in ("Small", "Large", "Free"))
    module("family", small, large)

    @contract_for("family.Small.run")
    def below(self, n):
        require(n < 5, Rule("small", ""))

    @contract_for("family.Large.run")
    def above(self, n):
        require(n > 5, Rule("large", ""))

    with guard():
        assert (broken(small().run, 5), broken(large().run, 5), free().run(5)) == (["small"], ["large"], 5)
    assert counts().calls == {"family.Small.run": 1, "family.Large.run": 1}
