import contextlib
import functools
import itertools
import types
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode

from shapecheck import ContractViolation, Rule, contract_for, guard, require
from shapecheck.runtime.compiling import OTHER_SIZES
from tests.helpers import accepts, broken, needs_torch, refused

ROWS = Rule("rows", "one row per token")
_numbers = itertools.count()


def rows(key, lengths, out=None):
    require(key.shape[0] == lengths[-1], ROWS)


def scaled(key, lengths):
    return key * 2


@pytest.fixture
def library():
    """An empty namespace, whose operator `attend` has a contract."""
    made = torch.library.Library(f"vendor{next(_numbers)}", "DEF")
    contract_for(f"torch.ops.{made.ns}.attend")(rows)
    yield made
    torch._dynamo.reset()
    made._destroy()


def define(library, name="attend", key="CPU"):
    library.define(f"{name}(Tensor key, SymInt[] lengths) -> Tensor")
    library.define(f"{name}.out(Tensor key, SymInt[] lengths, *, Tensor(a!) out) -> Tensor(a!)")
    library.impl(name, scaled, key)
    if key == "CPU":
        library.impl(name, scaled, "Meta")
    library.impl(f"{name}.out", lambda key, lengths, out: out.copy_(key * 2), "CPU")
    return getattr(getattr(torch.ops, library.ns), name)


def test_aliases_and_overloads_are_checked_inside_the_block_only(library, counts):
    attend, out = define(library), torch.zeros(5)
    calls = [attend, attend.default, lambda *a: attend.out(*a, out=out), lambda *a: attend(*a, out=out)]
    table, before = {attend: 1, attend.default: 2}, type(attend).__call__
    with guard():
        for call in calls:
            assert call(torch.ones(5), [5]).tolist() == [2] * 5
            [finding] = refused(call, torch.ones(5), [4])
            assert finding.parameters == ("key", "lengths")
        assert "test_operators.py:" in finding.location
        assert (table[attend], table[attend.default]) == (1, 2)
    assert counts().calls == {f"torch.ops.{library.ns}.attend": 8}
    assert accepts(attend, torch.ones(5), [4]) and type(attend).__call__ is before


def test_an_operator_that_is_defined_inside_the_block(library):
    with guard():
        assert broken(define(library), torch.ones(5), lengths=[4]) == ["rows"]


def test_an_operator_under_a_modules_name_stays_an_operator(library, module):
    vendor = module("vendor")
    vendor.kernel = operator = define(library, "other")
    contract_for("vendor.kernel")(rows)
    with guard():
        assert vendor.kernel is operator
        assert refused(operator.default, torch.ones(5), [4])[0].op == "vendor.kernel"


@needs_torch("2.7")
def test_a_custom_op(module):
    @torch.library.custom_op("vendor_custom::kernel", mutates_args=())
    def kernel(key: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        return key * 2

    module("vendor").kernel = kernel
    contract_for("vendor.kernel")(rows)
    with guard():
        for call in (kernel, torch.ops.vendor_custom.kernel):
            assert broken(call, torch.ones(5), [4]) == ["rows"]


@pytest.fixture
def torch_npu(module):
    """Like the real one, it has a lazy function for each ATB kernel, and the first call of any rebinds them all."""
    library, torch_npu, atb = torch.library.Library("atb", "FRAGMENT"), module("torch_npu"), module("torch_npu.atb")
    schemas = {
        (torch_npu, "_npu_reshape_and_cache_siso"): "(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()",
        (torch_npu, "_npu_first"): "() -> ()",
        (atb, "npu_own"): "(Tensor key, int[] lengths) -> ()",
    }

    @functools.cache
    def load():
        for (home, name), schema in schemas.items():
            library.define(name + schema)
            library.impl(name, lambda *_: None, "CompositeExplicitAutograd")
            setattr(home, name, getattr(torch.ops.atb, name))

    def lazy(name):
        def kernel(*args, **kwargs):
            load()
            return getattr(torch.ops.atb, name)(*args, **kwargs)

        return kernel

    for home, name in schemas:
        setattr(home, name, lazy(name))
    torch_npu.atb = atb
    contract_for("torch_npu.atb.npu_own")(rows)
    yield torch_npu
    library._destroy()


def store(kernel, slot):
    kernel(torch.zeros(1, 1, 64).half(), torch.zeros(2, 128, 1, 64).half(), torch.tensor([slot]).int())


@pytest.mark.parametrize("first", ["itself", "another", "before the block"])
def test_names_that_the_first_call_rebinds_to_operators(torch_npu, counts, first):
    alias = torch_npu._npu_reshape_and_cache_siso
    if first == "before the block":
        torch_npu._npu_first()
    with guard():
        if first == "another":
            torch_npu._npu_first()
        for slot in (0, 999):
            assert (
                accepts(store, alias, slot) == accepts(store, torch_npu._npu_reshape_and_cache_siso, slot) == (not slot)
            )
        assert broken(torch_npu.atb.npu_own, torch.ones(5), [4]) == ["rows"]
    assert counts().calls == {"torch_npu._npu_reshape_and_cache_siso": 4, "torch_npu.atb.npu_own": 1}
    assert torch_npu._npu_reshape_and_cache_siso is torch.ops.atb._npu_reshape_and_cache_siso
    assert accepts(store, alias, 999)


def test_a_line_warns_once_although_its_kernel_is_rebound(torch_npu, counts, monkeypatch):
    monkeypatch.setenv("SHAPECHECK", "warn")
    with guard(), warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            store(torch_npu._npu_reshape_and_cache_siso, 999)
    assert (len(caught), counts().violated.total()) == (1, 3)


def test_each_call_counts_once_under_a_torch_mode(library, counts):
    attend, other = define(library), define(library, "other")
    with guard(), torch.device("cpu"):
        attend(torch.ones(5), [5])
        other(torch.ops.aten.ones([5]), [4])
    assert (counts().calls.total(), counts().uncovered) == (1, {f"torch.ops.{library.ns}.other": 1})


def test_kernels_inside_an_engines_own_operator(library, counts):
    attend, other, compiles = define(library), define(library, "other"), CompileCounter()
    double = torch.compile(lambda key: key * 2, backend=compiles)
    library.define("layer(Tensor key) -> Tensor")
    library.impl("layer", lambda key: double(other(attend(key, [5]), [5])), "CPU")
    with guard():
        getattr(torch.ops, library.ns).layer(torch.ones(5))
    assert {name.rpartition(".")[2] for name in counts().uncovered} == {"layer", "other"}
    assert (counts().held, compiles.frame_count) == ({"rows": 1}, 1)


def test_gradients_and_torchscript_are_unchanged(library):
    attend, key = define(library, key="CompositeImplicitAutograd"), torch.ones(2, requires_grad=True)
    with guard(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        attend(key, [2]).sum().backward()
        script = torch.jit.CompilationUnit(f"def f(x): return torch.ops.{library.ns}.attend(x, [2])\n")
        assert script.f(key).tolist() == key.grad.tolist() == [2, 2]


def test_fake_tensors_are_counted_as_skipped(library, counts):
    attend = define(library)
    with guard(), FakeTensorMode():
        attend(torch.ones(5), [4])
    assert {reason for _, reason in counts().skipped} == {"the operator is being traced"}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_each_call_of_an_operator_in_a_compiled_graph_is_checked(library, counts, backend):
    attend = define(library)
    compiled = torch.compile(lambda key, n: attend(key, [n]), fullgraph=True, dynamic=True, backend=backend)
    compiled(torch.ones(3), 3)
    with guard():
        assert compiled(torch.ones(5), 5).tolist() == [2] * 5
        assert broken(compiled, torch.ones(8), 5) == ["rows"]
        torch._dynamo.reset()
        assert broken(compiled, torch.ones(8), 5) == ["rows"]
    assert (counts().held, counts().violated) == ({"rows": 1}, {"rows": 2})


def test_an_operator_that_compilation_may_dissolve_is_counted_as_skipped(library, counts):
    attend = define(library, key="CompositeImplicitAutograd")
    with guard():
        torch.compile(lambda key: attend(key, [2]), fullgraph=True, backend="aot_eager")(torch.ones(2))
    assert counts().skipped and not counts().held


def test_an_operator_in_code_that_dynamo_leaves_alone(library, counts):
    attend, compiles = define(library), CompileCounter()
    eager = torch.compiler.disable(lambda key: attend(key, [5]), recursive=False)
    with guard():
        assert broken(torch.compile(lambda key: eager(key), backend=compiles), torch.ones(8)) == ["rows"]
    assert (compiles.frame_count, counts().violated) == (0, {"rows": 1})


@pytest.fixture
def vendor(module):
    def kernel(key, lengths, out=None):
        return key * 2

    contract_for("vendor.kernel")(rows)
    yield module("vendor", kernel)
    torch._dynamo.reset()


@needs_torch("2.7")
def test_a_python_function_is_checked_as_it_is_traced(vendor, counts):
    workspace = types.SimpleNamespace()

    def model(key):
        return vendor.kernel(key + 1, lengths=[5], out=workspace)

    compiles = CompileCounter()
    with guard():
        compiled = torch.compile(model, backend=compiles, dynamic=False)
        assert compiled(torch.zeros(5)).tolist() == [2] * 5
        assert (compiles.frame_count, counts().held, counts().skipped) == (1, {"rows": 1}, {})
        [finding] = refused(compiled, torch.zeros(8))
    assert finding.location.endswith(f"test_operators.py:{model.__code__.co_firstlineno + 1}")
    assert counts().violated == {"rows": 1}


@needs_torch("2.12")
def test_with_fullgraph_dynamos_error_quotes_the_finding(vendor, counts):
    with guard(), pytest.raises((torch._dynamo.exc.Unsupported, ContractViolation), match="key has 8 rows"):
        torch.compile(lambda key: vendor.kernel(key, [5]), fullgraph=True, backend="eager")(torch.zeros(8))
    assert counts().violated == {"rows": 1}


def test_a_waiver_holds_while_tracing(vendor, counts):
    def model(key):
        return vendor.kernel(key, [5])  # shapecheck: ignore[rows]

    with guard():
        torch.compile(model, fullgraph=True, backend="eager")(torch.zeros(8))
    assert counts().skipped == {("rows", "waived"): 1}


def test_tracing_pins_no_size_and_reads_no_value(vendor, counts):
    compiles = CompileCounter()
    with guard():
        compiled = torch.compile(lambda key, n: vendor.kernel(key, n), fullgraph=True, dynamic=True, backend=compiles)
        for size in (5, 6, 7):
            compiled(torch.zeros(size), torch.tensor([size]))
    assert compiles.frame_count == 1
    assert {reason for _, reason in counts().skipped} == {OTHER_SIZES, "a meta, fake or vmapped tensor has no values"}


def test_a_function_that_breaks_the_graph_is_checked_in_full_at_each_call(module):
    def kernel(key, lengths):
        torch._dynamo.graph_break()
        return key * 2

    contract_for("vendor.kernel")(rows)
    vendor = module("vendor", kernel)
    with guard():
        compiled = torch.compile(lambda key, n: vendor.kernel(key + 1, n), dynamic=True, backend="eager")
        assert compiled(torch.zeros(5), torch.tensor([5])).tolist() == [2] * 5
        assert broken(compiled, torch.zeros(8), torch.tensor([5])) == ["rows"]
    torch._dynamo.reset()


@pytest.mark.parametrize("kind", ["function", "callable", "operator"])
def test_contracts_under_two_names_of_one_kernel_add_up(library, module, counts, kind):
    def short(key, lengths):
        require(len(lengths) < 2, Rule("short", "one request"))

    kernels = {"function": lambda key, lengths: key, "callable": functools.partial(scaled)}
    engine, vendor = module("engine"), module("vendor")
    engine.kernel = vendor.kernel = kernels.get(kind) or define(library, "other")
    contract_for("vendor.kernel")(rows)
    contract_for("engine.kernel")(short)
    with guard():
        [first], [second] = (refused(vendor.kernel, torch.ones(5), lengths) for lengths in ([4], [2, 5]))
    assert [(f.op, f.rule) for f in (first, second)] == [("vendor.kernel", "rows"), ("engine.kernel", "short")]
    assert counts().calls.total() == 2


def test_a_call_builds_no_wrapper_against_dynamo(vendor, monkeypatch):
    with guard():
        vendor.kernel(torch.zeros(5), [5])
        monkeypatch.delattr(torch.compiler, "disable")
        assert broken(vendor.kernel, torch.zeros(8), [5]) == ["rows"]


def test_a_function_that_was_compiled_before_the_block_and_again_after_it(vendor, counts):
    compiled = torch.compile(lambda key: vendor.kernel(key, [5]), fullgraph=True, backend="eager")
    for block in (contextlib.nullcontext, guard, contextlib.nullcontext):
        torch._dynamo.reset()
        with block():
            assert compiled(torch.ones(5)).tolist() == [2] * 5
    assert counts().held == {"rows": 1}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["fx", "export", *["jit"] * hasattr(torch.jit, "trace")])
def test_other_tracers_record_the_same_graph(vendor, counts, tracer):
    class Model(torch.nn.Module):
        def forward(self, key):
            return vendor.kernel(key, lengths=[5])

    example, free = (torch.ones(5),), ({0: torch.export.Dim("rows")},)
    trace = {
        "fx": torch.fx.symbolic_trace,
        "export": lambda model: torch.export.export(model, example, dynamic_shapes=free, strict=False).module(),
        "jit": lambda model: torch.jit.trace(model, example, check_trace=False),
    }[tracer]
    with guard():
        assert trace(Model())(torch.ones(3)).tolist() == [2] * 3
    assert {reason for _, reason in counts().skipped} == {"the function is being traced"}


def test_fake_tensors_of_known_size_are_checked_in_a_python_function(vendor):
    with guard(), FakeTensorMode():
        assert broken(vendor.kernel, torch.ones(8), [5]) == ["rows"]


def test_an_overload_that_takes_a_script_object(library):
    library.define("bound(Tensor key, int[] lengths, __torch__.torch.classes.c10d.ProcessGroup group) -> Tensor")
    contract_for(f"torch.ops.{library.ns}.bound")(rows)
    with guard():
        assert broken(getattr(torch.ops, library.ns).bound.default, torch.ones(5), [4], None) == ["rows"]


@needs_torch("2.6")
def test_a_triton_op_that_compilation_dissolves_is_counted_as_skipped(counts):
    @torch.library.triton_op("vendor_triton::kernel", mutates_args=())
    def kernel(key: torch.Tensor, count: int) -> torch.Tensor:
        return key * 2

    @contract_for("torch.ops.vendor_triton.kernel")
    def counted(key, count):
        require(len(key) == count, ROWS)

    with guard():
        torch.compile(lambda key: kernel(key, 5), backend="aot_eager", fullgraph=True)(torch.ones(5))
    assert (
        not counts().calls
        and counts().skipped["the rules of torch.ops.vendor_triton.kernel", "torch.compile is tracing"]
    )
