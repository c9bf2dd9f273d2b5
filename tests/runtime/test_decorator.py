import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import pickle
import warnings
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from jaxtyping import Float
from torch import Tensor, zeros

from shapecheck import ContractError, ContractViolation, ContractWarning, contract
from tests.helpers import accepts, broken, needs_torch, refused

Vector = Float[Tensor, "n"]


def plain(x: Vector, /, y: Vector, *rest, scale: float = 1.0, **options) -> Vector:
    """Adds."""
    return (x + y[: len(x)].sum()) * scale + len(rest) + len(options)


@contract("n > 0")
def importable(x: Vector) -> Vector:
    return x


def test_the_function_keeps_its_face():
    checked = contract(plain)
    assert inspect.signature(checked) == inspect.signature(plain)
    assert (checked.__name__, checked.__doc__, checked.__wrapped__) == ("plain", "Adds.", plain)
    assert checked(zeros(1), zeros(1), 7, scale=2, other=3).item() == 2
    with pytest.raises(TypeError, match=r"plain\(\) missing 1 required positional argument: 'y'"):
        checked(zeros(1))


def test_the_functions_own_exception_passes_through():
    @contract
    def fails(x: Vector) -> Vector:
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fails(zeros(1))


def test_methods_of_every_kind():
    class Layer(torch.nn.Module):
        size = 2

        @contract("n == self.size")
        def forward(self, x: Vector): ...

        @classmethod
        @contract("n == cls.size")
        def below(cls, x: Vector): ...

        @contract("n == cls.size")
        @classmethod
        def above(cls, x: Vector): ...

        @contract("n == 2")
        @staticmethod
        def static(x: Vector): ...

        @contract
        @property
        def wrong(self) -> Vector:
            return zeros(2, 2)

    for method in (Layer(), Layer.below, Layer.above, Layer().static):
        assert accepts(method, zeros(2))
        assert "helpers.py" in refused(method, zeros(3))[0].location
    assert broken(lambda: Layer().wrong) == ["shape-mismatch"]


def test_an_async_function_is_checked_on_its_awaited_result():
    @contract
    async def cut(x: Vector, keep: int) -> Vector:
        await asyncio.sleep(0)
        return x[:keep]

    assert inspect.iscoroutinefunction(cut)
    assert len(asyncio.run(cut(zeros(2), 2))) == 2
    assert broken(asyncio.run, cut(zeros(2), 1)) == ["shape-mismatch"]


def test_a_decorator_underneath_gets_the_arguments_as_they_were_passed():
    def spy(function):
        @functools.wraps(function)
        def inner(*args, **kwargs):
            return len(args), sorted(kwargs)

        return inner

    @contract("n > least")
    @spy
    def function(x: Vector, least=1, other=2): ...

    assert function(zeros(2), other=3) == (1, ["other"])
    assert broken(function, x=zeros(1)) == ["n > least"]


@contract("T <= self.limit", "B == len(lengths)")
@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    tokens: Float[Tensor, "T"]
    lengths: list[int]
    limit: int = 8
    table: Float[Tensor, "B"] = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "table", zeros(min(len(self.lengths), 2)))


def test_a_dataclass_is_checked_after_each_construction():
    batch = Batch(zeros(3), [3])
    assert list(inspect.signature(Batch).parameters) == ["tokens", "lengths", "limit"]
    assert pickle.loads(pickle.dumps(batch)).lengths == copy.deepcopy(batch).lengths == [3]
    assert broken(Batch, zeros(3, 1), [3]) == ["shape-mismatch"]
    assert broken(Batch, zeros(3), [1, 1, 1]) == ["B == len(lengths)"]
    assert broken(dataclasses.replace, batch, limit=2) == ["T <= self.limit"]


def test_a_class_must_be_a_dataclass_first():
    with pytest.raises(ContractError, match="above @dataclass"):

        @dataclasses.dataclass
        @contract
        class Wrong:
            x: int


def test_recursion_and_threads_keep_their_own_axes():
    @contract
    def shrink(x: Vector) -> Vector:
        return torch.cat([shrink(x[1:]), x[:1]]) if len(x) else x

    def work(size):
        return len(shrink(zeros(size))), accepts(shrink, zeros(size, 1))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(60))) == [(size, False) for size in range(60)]


def test_functions_and_violations_pickle():
    assert pickle.loads(pickle.dumps(importable)) is importable
    with pytest.raises(ContractViolation) as caught:
        importable(zeros(0))
    again = pickle.loads(pickle.dumps(caught.value))
    assert (again.findings, str(again)) == (caught.value.findings, str(caught.value))


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_cloudpickle_carries_the_contract_to_another_process(project, header):
    project.write(
        "send.py",
        f"""
        {header}
        import dataclasses, threading, typing, cloudpickle, numpy as np
        from jaxtyping import Float
        from shapecheck import contract
        UNPICKLABLE = threading.Lock()
        WIDTH = 2

        @contract("n <= LIMIT")
        def late(x: Float[np.ndarray, "n {{WIDTH}}"], mode: typing.Literal["a"] = "a"): return len(x)
        LIMIT = 3

        @contract("n > 1")
        @dataclasses.dataclass
        class Record:
            x: Float[np.ndarray, "n"]

        @contract
        def takes(record: Record, y: Float[np.ndarray, "n"]): return len(y)
        open("sent", "wb").write(cloudpickle.dumps((late, Record, takes)))
        """,
    )
    project.write(
        "receive.py",
        """
        import pickle, numpy as np
        from shapecheck import ContractViolation
        late, Record, takes = pickle.load(open("sent", "rb"))
        z = np.zeros
        for call in ("late(z((3, 2)))", "late(z((4, 2)))", "late(z((3, 3)))", "late(z((3, 2)), 'b')", "Record(z(1))",
                     "takes(Record(z(2)), z(2))", "takes(Record(z(2)), z(3))"):
            try: print(eval(call))
            except ContractViolation as error: print(error.findings[0].rule)
        """,
    )
    assert project.python("send.py").stderr == ""
    received = project.python("receive.py")
    expected = ["3", "n <= LIMIT", "shape-mismatch", "type-mismatch", "n > 1", "2", "shape-mismatch"]
    assert (received.stderr, received.stdout.splitlines()) == ("", expected)


def test_torch_infers_an_operator_schema_through_the_decorator():
    @contract("x.shape[0] > 0")
    def double(x: Tensor, times: int = 2) -> Tensor:
        return x * times

    assert torch.library.infer_schema(double, mutates_args=()) == "(Tensor x, SymInt times=2) -> Tensor"


@needs_torch("2.7")
def test_torch_makes_an_operator_of_a_function_with_shape_annotations():
    @torch.library.custom_op("shapecheck_test::add", mutates_args=())
    @contract
    def add(x: Vector, y: Vector | None, parts: list[Vector]) -> tuple[Vector, Vector]:
        return x + 1, x + 2

    assert add(zeros(1), None, [zeros(1)])[1].item() == 2
    assert broken(add, zeros(1), zeros(2), []) == ["shape-mismatch"]


def test_when_off_it_is_the_function_itself(monkeypatch, project):
    monkeypatch.setenv("SHAPECHECK", "off")
    assert contract(plain) is plain
    assert contract("n > 0", memory_budget="1GiB")(plain) is plain
    monkeypatch.delenv("SHAPECHECK")
    program = "from shapecheck import contract; f = lambda x: x; print(contract('x')(f) is f)"
    assert project.python("-O", "-c", program).stdout == "True\n"
    assert project.python("-O", "-c", program, SHAPECHECK="raise").stdout == "False\n"


def test_warn_mode_warns_once_for_each_rule_and_line_and_makes_the_call(monkeypatch, counts):
    monkeypatch.setenv("SHAPECHECK", "warn")
    checked = contract(plain)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [len(checked(zeros(1), zeros(size))) for size in range(2, 200)]
        checked(zeros(1), zeros(2))
    assert results == [1] * 198
    assert [(warning.category, warning.filename) for warning in caught] == [(ContractWarning, __file__)] * 2
    assert counts().violated == {"shape-mismatch": 199}


def test_ignored_rules_are_waived_and_the_others_still_apply(monkeypatch, counts):
    monkeypatch.setenv("SHAPECHECK_IGNORE", "dtype-mismatch, max(n, 1) > 5")

    @contract("max(n, 1) > 5", "n < 3")
    def function(x: Vector): ...

    function(zeros(2).int())
    assert ("dtype-mismatch", "waived") in counts().skipped
    assert ("max(n, 1) > 5", "waived") in counts().skipped
    assert "dtype-mismatch" not in counts().held
    assert broken(function, zeros(3).int()) == ["n < 3"]


def test_a_property_is_checked_at_the_accessor_underneath():
    class Layer:
        @contract
        @property
        def weight(self) -> Vector:
            return zeros(2, 2)

        @contract("n == 3")
        @weight.setter
        def weight(self, value: Vector):
            pass

    Layer().weight = zeros(3)
    assert broken(setattr, Layer(), "weight", zeros(4)) == ["n == 3"]
    assert broken(getattr, Layer(), "weight") == ["shape-mismatch"]


def test_an_operator_may_return_not_implemented():
    class Length:
        @contract
        def __lt__(self, other) -> bool:
            return other or NotImplemented

    assert Length().__lt__(None) is NotImplemented
    assert broken(Length().__lt__, "text") == ["type-mismatch"]


def test_a_generator_stays_a_generator():
    @torch.no_grad()
    @contract
    def steps(x: Vector) -> Iterator[bool]:
        yield torch.is_grad_enabled()

    assert list(steps(zeros(2))) == [False]
    assert broken(list, steps(zeros(2, 2))) == ["shape-mismatch"]


def test_an_async_generator_stays_one_and_is_sent_thrown_and_closed():
    seen = []

    @contract("n > 0")
    async def steps(n: int) -> AsyncGenerator[int, str]:
        try:
            seen.append((yield n))
            yield n + 1
        except KeyError:
            yield -1
        finally:
            seen.append("closed")

    async def drive(n):
        running = steps(n)
        got = [await anext(running), await running.asend("sent"), await running.athrow(KeyError())]
        await running.aclose()
        return got, list(seen), [step async for step in steps(5)]

    assert inspect.isasyncgenfunction(steps)
    assert asyncio.run(drive(1)) == ([1, 2, -1], ["sent", "closed"], [5, 6])
    assert broken(asyncio.run, drive(0)) == ["n > 0"]


def test_a_result_that_another_decorator_wraps_is_skipped(counts):
    @contract
    @contextlib.contextmanager
    def scope(n: int) -> Iterator[int]:
        yield n

    @contract
    @torch.no_grad()
    async def later(x: Vector) -> Vector:
        return x

    with scope(2) as n:
        assert asyncio.run(later(zeros(n))).shape == (2,)
    assert counts().skipped["type-mismatch", "another decorator wraps the result"] == 2
    assert broken(scope, "2") == ["type-mismatch"]


def test_a_cache_underneath_can_still_be_cleared():
    cached = contract(functools.cache(plain))
    cached.cache_clear()
    assert cached.cache_info().currsize == 0


def test_a_module_instance_is_refused():
    with pytest.raises(ContractError, match="forward method of Linear"):
        contract(torch.nn.Linear(2, 2))


def test_init_only_parameters_of_a_dataclass_are_checked():
    @contract("n <= limit")
    @dataclasses.dataclass
    class Batch:
        x: Vector
        weights: dataclasses.InitVar[Vector]
        limit: "dataclasses.InitVar[int]" = 2

    assert accepts(Batch, zeros(2), zeros(2))
    assert accepts(Batch, zeros(3), zeros(3), limit=3)
    assert broken(Batch, zeros(3), zeros(3)) == ["n <= limit"]
    assert refused(Batch, zeros(2), zeros(1))[0].parameters == ("x", "weights")


def test_a_dataclass_with_its_own_init_may_leave_a_field_unset(counts):
    @contract("n > 0")
    @dataclasses.dataclass
    class Batch:
        x: Vector
        y: Vector

        def __init__(self, x):
            self.x = x

    Batch(zeros(2))
    assert counts().skipped == {("type-mismatch", "a field is not set"): 1}


def test_replacing_a_field_blames_the_callers_line():
    @contract("n > 0")
    @dataclasses.dataclass
    class Count:
        n: int

    [finding] = refused(lambda: dataclasses.replace(Count(1), n=0))
    assert "test_decorator.py" in finding.location
