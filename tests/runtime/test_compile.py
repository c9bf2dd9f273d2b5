import dataclasses
from typing import Literal

import numpy as np
import pytest
import torch
from jaxtyping import Float, Int
from torch import Tensor, zeros
from torch.fx.experimental.proxy_tensor import make_fx

from shapecheck import ContractWarning, contract
from tests.helpers import broken, needs_torch, refused

LIMIT, FLOATS = 9, (torch.float32,)


@pytest.fixture
def compile_counting():
    """Compiles a function, and gives the list of the graphs that are made for it."""
    torch.compiler.reset()

    def compile_it(function, fullgraph=True):
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward

        return torch.compile(function, fullgraph=fullgraph, dynamic=True, backend=backend), graphs

    return compile_it


@contract("Tk == seq_lens[-1]", "H % Hk == 0", ensures=["result.dtype == q.dtype"])
def attend(
    q: Float[Tensor, "T H D"],
    k: Float[Tensor, "Tk Hk D"],
    v: Float[Tensor, "Tk Hk D"],
    seq_lens: list[int],
    scale: float = 1.0,
) -> Float[Tensor, "T H D"]:
    return q * scale + (k * v).sum()


def test_one_graph_serves_every_shape_and_list_length(compile_counting, counts):
    compiled, graphs = compile_counting(attend)
    for n in range(9, 21):
        q, k, v = torch.rand(n, 4, 8), torch.rand(n + 20, 2, 8), torch.rand(n + 20, 2, 8)
        lengths = [*range(n), n + 20]
        torch.testing.assert_close(compiled(q, k, v, lengths), attend.__wrapped__(q, k, v, lengths))
    assert len(graphs) == 1
    assert counts().skipped[("Tk == seq_lens[-1]", "torch.compile is tracing")] == 1
    assert counts().held["H % Hk == 0"] == 1


@dataclasses.dataclass
class Metadata:
    offsets: Int[Tensor, "B+1"]
    lengths: Int[Tensor, "B"]
    slots: Int[Tensor, "T"]
    listed: list[int]


def test_the_whole_grammar_compiles_to_one_graph(compile_counting):
    class Layer(torch.nn.Module):
        width = 4

        @contract("meta.offsets[-1] <= T", "len(meta.listed) > 0", "self.width > 1", memory_budget="1MiB")
        def forward(
            self,
            x: Float[Tensor, "*batch T {self.width}"],
            bias: Float[Tensor, "*#batch #T 1"] | Float[Tensor, ""] | None,
            parts: list[Float[Tensor, "T"]],
            meta: Metadata,
            T: int,
            mode: Literal["a", "b"] = "a",
        ) -> tuple[Float[Tensor, "*batch T _"], Float[Tensor, "... 2*T"]]:
            return x + bias, torch.cat(parts)

    compiled, graphs = compile_counting(Layer())
    for n in range(11, 23):
        meta = Metadata(zeros(n + 21).int(), zeros(n + 20).int(), zeros(n).int(), [1] * n)
        assert compiled(zeros(2, 3, n, 4), zeros(3, 1, 1), [zeros(n), zeros(n)], meta, n)[1].shape == (2 * n,)
    assert len(graphs) == 1


@needs_torch("2.7")
def test_simple_variadics_optionals_and_numpy_scalars_compile(compile_counting):
    @contract("lengths[0] > 0", "M == T")
    def function(
        x: Float[Tensor, "*b T"],
        y: Float[Tensor, "*b T+1"],
        lengths: Tensor,
        n: int,
        mask: Float[Tensor, "M"] | None = None,
    ):
        return x + 1

    compiled, graphs = compile_counting(function)
    for n in range(5, 9):
        compiled(zeros(2, n), zeros(2, n + 1), zeros(3), np.int64(3))
    assert len(graphs) == 1


def test_many_functions_do_not_share_a_recompile_limit(compile_counting):
    for count in range(12):
        scope = {"Vector": Float[Tensor, "n"]}
        exec(f"def add(x: Vector) -> Vector: return x + {count}", scope)
        compiled, graphs = compile_counting(contract(scope["add"]))
        assert (compiled(zeros(2))[0].item(), len(graphs)) == (count, 1)


def test_a_dataclass_can_be_made_inside_a_graph(compile_counting):
    @contract("n > 1")
    @dataclasses.dataclass
    class Pair:
        left: Float[Tensor, "n"]
        right: Float[Tensor, "n"]

        @contract("m < LIMIT", "other.dtype in FLOATS and other.dtype != torch.int8")
        def plus(self, other: Float[Tensor, "m"]):
            return self.right + other

    compiled, graphs = compile_counting(lambda x: Pair(x, x + 1).plus(x))
    assert [compiled(zeros(n)).sum().item() for n in (2, 3)] == [2, 3]
    assert len(graphs) == 1


def test_a_violation_after_a_good_call_is_worded_in_full(compile_counting):
    compiled, _ = compile_counting(attend, fullgraph=False)
    compiled(zeros(5, 4, 8), zeros(7, 2, 8), zeros(7, 2, 8), [7])
    [finding] = refused(compiled, zeros(5, 4, 8), zeros(7, 2, 8), zeros(6, 2, 8), [7])
    assert finding.message == "Tk is 6 in axis 0 of v, but 7 in axis 0 of k"
    assert broken(compiled, zeros(5, 4, 8), zeros(7, 3, 8), zeros(7, 3, 8), [7]) == ["H % Hk == 0"]


@pytest.mark.parametrize(
    ("k", "text"), [((7, 3, 8), r"error\[H % Hk == 0\]"), ((7, 2), r"error\[shape-mismatch\]: k is not Float")]
)
@needs_torch("2.12")
def test_under_fullgraph_torchs_error_names_the_rule(compile_counting, k, text):
    compiled, _ = compile_counting(attend)
    with pytest.raises(Exception, match=text):
        compiled(zeros(5, 4, 8), zeros(k), zeros(k), [7])


@needs_torch("2.7")
def test_warn_mode_keeps_the_graph(compile_counting, monkeypatch):
    monkeypatch.setenv("SHAPECHECK", "warn")
    compiled, graphs = compile_counting(attend)
    with pytest.warns(ContractWarning, match="H % Hk == 0"):
        compiled(zeros(5, 4, 8), zeros(7, 3, 8), zeros(7, 3, 8), [7])
    assert len(graphs) == 1


def test_other_tracers_are_let_through():
    @contract("offsets[-1] >= 0")
    def function(x: Float[Tensor, "n"], offsets: Float[Tensor, "m"]) -> Float[Tensor, "n"]:
        return x + offsets.sum()

    class Module(torch.nn.Module):
        def forward(self, x, offsets):
            return function(x, offsets)

    x, offsets = zeros(3), torch.ones(2)
    exported = torch.export.export(Module(), (x, offsets), dynamic_shapes=({0: torch.export.Dim("n")}, None))
    assert exported.module()(zeros(4), offsets).tolist() == [2] * 4
    assert torch.fx.symbolic_trace(Module())(x, offsets).tolist() == [2] * 3
    assert torch.vmap(function)(zeros(4, 3), torch.ones(4, 2)).shape == (4, 3)


def test_rules_about_a_module_compile_with_symbolic_sizes(compile_counting, counts):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.room = torch.ones(()), 50

        def is_open(self):
            return bool(self.gate > 0)

        @contract("self.is_open()", "T < limit", "not self.training or T <= self.room")
        def forward(self, x: Float[Tensor, "T"], limit):
            return x + 1

    compiled, graphs = compile_counting(Layer())
    assert [compiled(zeros(n), n + 9).sum().item() for n in (3, 4)] == [3, 4]
    assert len(graphs) == 1
    assert counts().held["T < limit"] == 1
    assert counts().skipped["self.is_open()", "torch.compile is tracing"] == 1


def test_a_parameter_may_be_called_result(compile_counting, counts):
    compiled, _ = compile_counting(contract("result > 0")(lambda x, result: x + result))
    assert compiled(zeros(2), 3).tolist() == [3, 3]
    assert counts().held["result > 0"] == 1


@pytest.mark.parametrize(
    ("underneath", "fullgraph"),
    [(torch.no_grad(), True), (torch.compiler.disable, False), (torch.compile(backend="eager"), False)],
)
def test_another_decorator_underneath(compile_counting, underneath, fullgraph):
    @contract("T < 5")
    @underneath
    def add(x: Float[Tensor, "T"]):
        return x + 1

    assert compile_counting(add, fullgraph)[0](zeros(2)).tolist() == [1, 1]
    assert broken(compile_counting(add, fullgraph=False)[0], zeros(7)) == ["T < 5"]


@needs_torch("2.7")
def test_a_wrong_result_after_a_graph_break_is_worded_in_full(compile_counting, counts):
    @contract
    def shorten(x: Float[Tensor, "T"]) -> Float[Tensor, "T"]:
        torch._dynamo.graph_break()
        return x[1:]

    [finding] = refused(compile_counting(shorten, fullgraph=False)[0], zeros(4))
    assert finding.message == "T is 3 in axis 0 of result, but 4 in axis 0 of x"
    assert counts().violated == {"shape-mismatch": 1}


@pytest.mark.filterwarnings("ignore")
def test_tracers_that_hide_values_raise_no_false_alarm(counts):
    @contract("x.min() >= 0")
    def scale(x: Float[Tensor, "n"], n: int):
        return x * n

    def total(x):
        return scale(x, x.shape[0]).sum()

    x = torch.ones(3)
    assert make_fx(total)(x)(x) == 9
    assert torch.vmap(torch.func.grad(total))(torch.ones(1, 3)).tolist() == [[3, 3, 3]]
    assert counts().held["x.min() >= 0"] == 0
    assert not hasattr(torch.jit, "trace") or torch.jit.trace(total, x)(x) == 9


def test_sizes_that_depend_on_data_are_skipped(counts):
    @contract
    def add(x: Float[Tensor, "n"], y: Float[Tensor, "n"]):
        return x + y

    graph = make_fx(lambda x: add(x[x > 0], x[x > 0]), tracing_mode="symbolic")(torch.ones(3))
    assert graph(torch.tensor([1.0, -1, 2])).tolist() == [2, 4]
    assert counts().held["shape-mismatch"] == 0


def test_sizes_that_depend_on_data_keep_the_graph(compile_counting, counts):
    @contract("n > 0")
    def add(x: Float[Tensor, "n"], y: Float[Tensor, "n"]):
        return x + y

    @contract(ensures=["k <= n"])
    def positive(x: Float[Tensor, "n"]) -> Float[Tensor, "k"]:
        return x[x > 0]

    compiled, graphs = compile_counting(lambda x: add(positive(x), positive(x)))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert (compiled(torch.tensor([1.0, -1, 2])).tolist(), len(graphs)) == ([2, 4], 1)
    assert {"n > 0", "k <= n"} <= {rule for rule, _ in counts().skipped} - counts().held.keys()


@needs_torch("2.7")
def test_a_configuration_with_a_dtype_is_no_tensor(compile_counting):
    @dataclasses.dataclass
    class Config:
        context: int = 4
        dtype: str = "bfloat16"

    @contract("T <= config.context")
    def step(x: Float[Tensor, "T"], config):
        return x + 1

    compiled, _ = compile_counting(step, fullgraph=False)
    assert broken(compiled, zeros(5), Config()) == ["T <= config.context"]


def test_generated_code_has_a_file_name_that_vllm_does_not_open(module):
    module("vllm.envs")
    checked = contract("n > 0")(lambda n: n)
    assert checked.__code__.co_filename == "<string>"
    assert "helpers.py" in refused(checked, 0)[0].location
