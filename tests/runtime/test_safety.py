"""What a guard must never do to the program that it watches."""

import copy
import dataclasses
import functools
import gc
import math
import pickle
import sys
import tracemalloc
import warnings
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shapecheck import ContractWarning, Rule, capturing, contract_for, guard, require
from shapecheck.core.contracts import registry
from shapecheck.core.values import plans
from shapecheck.core.values.described import Call
from shapecheck.runtime import patching
from tests.helpers import broken

ROWS = Rule("rows", "one row per token")


@pytest.fixture
def vendor(module):
    def kernel(key, lengths):
        return key

    @contract_for("vendor.kernel")
    def _(key, lengths):
        require(key.shape[0] == lengths[-1], ROWS)

    return module("vendor", kernel)


class OnDevice(torch.Tensor):
    is_cpu = False


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **(kwargs or {}))


def test_a_device_value_is_read_only_on_request_and_never_during_capture(vendor, counts, monkeypatch):
    key, lengths = torch.zeros(8), torch.tensor([5]).as_subclass(OnDevice)
    with guard():
        with Operations() as operations:
            assert vendor.kernel(key, lengths) is key
            monkeypatch.setenv("SHAPECHECK_VALUES", "all")
            with capturing():
                assert vendor.kernel(key, lengths) is key
        assert (operations.count, counts().skipped.total(), counts().held) == (0, 2, {})
        assert broken(vendor.kernel, key, lengths) == ["rows"]


def fail(*_):
    raise RuntimeError("a slip")


@pytest.mark.parametrize("part", ["runtime.kernels.Judgement", "runtime.kernels.enforce"])
def test_a_fault_of_shapechecks_own_warns_once_and_lets_the_call_through(vendor, monkeypatch, part):
    key = torch.zeros(8)
    monkeypatch.setattr(f"shapecheck.{part}", fail)
    with guard(), pytest.warns(ContractWarning, match="let through.*a slip") as caught:
        assert all(vendor.kernel(key, [5]) is key for _ in range(3))
    assert len(caught) == 1


def test_a_wrong_name_in_a_pack_lets_the_call_through(module):
    def slip(n):
        require(n > absent, ROWS)

    def kernel(n):
        return n

    contract_for("vendor.kernel")(slip)
    registry.contracts_for("vendor.kernel")[0].pack = "acme"
    module("vendor", kernel)
    with guard(), pytest.warns(ContractWarning, match="let through.*absent.*acme"):
        assert kernel(3) == 3


def test_a_fault_in_the_wording_does_not_hide_the_violation(vendor, monkeypatch):
    monkeypatch.setattr("shapecheck.core.messages.blame.explain", fail)
    with guard():
        assert broken(vendor.kernel, torch.zeros(8), [5]) == ["rows"]


def test_a_function_that_cannot_be_guarded_warns_and_still_runs(vendor, monkeypatch):
    monkeypatch.setattr(patching, "patch", fail)
    with pytest.warns(ContractWarning) as warned, guard():
        assert len(vendor.kernel(torch.zeros(8), [5])) == 8
    assert any("vendor.kernel could not be guarded" in str(each.message) for each in warned)


def test_a_generator_outlives_the_block(module):
    def kernel(n):
        yield n

    contract_for("vendor.kernel")(lambda n: None)
    module("vendor", kernel)
    with guard():
        later = kernel(3)
    assert list(later) == [3]


@pytest.mark.parametrize("settings", ['mode = "warn"', 'mode = "warn"\ncases = "saved"'])
def test_repeats_give_one_warning_and_take_no_memory(vendor, project, settings):
    project.configure(settings)
    key = torch.zeros(1)

    def held_after(sizes):
        for size in sizes:
            vendor.kernel(key, [size])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with guard(), warnings.catch_warnings(record=True, action="always") as caught:
        held_after(range(2, 50))
        tracemalloc.start()
        try:
            early, late = held_after(range(50, 100)), held_after(range(100, 1100))
        finally:
            tracemalloc.stop()
    assert len(caught) == 1 and late - early < 2000


def test_a_checked_call_holds_no_argument(vendor, monkeypatch):
    monkeypatch.setenv("SHAPECHECK", "warn")
    gc.disable()
    try:
        with guard(), pytest.warns(ContractWarning):
            for size in (5, 8, 8):
                key = torch.zeros(size)
                before = sys.getrefcount(key)
                vendor.kernel(key, [5])
                assert sys.getrefcount(key) == before
    finally:
        gc.enable()


def test_a_plan_holds_no_tensor_inside_an_argument():
    @dataclasses.dataclass
    class Metadata:
        lengths: torch.Tensor
        inner: object

    lengths, plan = torch.tensor([3]), torch.zeros(2)
    alive = weakref.ref(lengths)
    plans.remember(plan, Call("vendor.plan", {"meta": Metadata(lengths, Metadata(lengths, None))}))
    del lengths
    assert alive() is None and plans.origin_of(plan).arguments["meta"].lengths.values == [3]


def positive(x, self=None):
    require(x > 0, Rule("positive", "above zero"))


def test_methods_that_are_not_python_functions_bind_as_before(module):
    class Base:
        method = functools.cache(lambda self, x: (self, x))
        shared = classmethod(functools.cache(lambda self, x: (self, x)))
        static = staticmethod(functools.cache(lambda x: x))
        unbound = type("Callable", (), {"__call__": lambda self, x: x})()

    class Planner(Base): ...

    module("vendor", Planner)
    names, before, planner = ("method", "shared", "static", "unbound"), dict(vars(Base)), Planner()
    for name in names:
        contract_for(f"vendor.Planner.{name}")(positive)
    with guard():
        assert [getattr(planner, name)(1) for name in names] == [(planner, 1), (Planner, 1), 1, 1]
        assert [broken(getattr(planner, name), 0) for name in names] == [["positive"]] * 4
        assert Planner.method(planner, 1) == (planner, 1)
    assert (Base.method, Base.static, planner.shared(0)) == (before["method"], before["static"].__func__, (Planner, 0))


@pytest.mark.parametrize("kernel", [math.cbrt, functools.partial(math.cbrt)])
def test_a_callable_that_is_not_a_python_function_still_pickles_and_copies(module, kernel):
    vendor = module("vendor")
    vendor.kernel = kernel
    contract_for("vendor.kernel")(positive)
    with guard():
        assert vendor.kernel is not kernel and vendor.kernel.__doc__ == kernel.__doc__
        assert pickle.loads(pickle.dumps(vendor.kernel))(8) == copy.deepcopy(vendor.kernel)(8) == 2
