import pytest
import torch

from shapecheck import contract
from tests.helpers import broken


@contract(memory_budget="1MiB")
def within_budget(build):
    return build()


BUILDERS = {
    "factory": lambda rows: torch.ones(rows, rows, device="cuda").triu(1),
    "broadcast": lambda rows: (at := torch.arange(rows, device="cuda"))[:, None] < at,
    "transfer": lambda rows: torch.ones(1).expand(rows, rows).to("cuda", non_blocking=True),
    "random": lambda rows: torch.randn(rows, rows, device="cuda"),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_it_refuses_before_allocating(build, never_waiting):
    assert within_budget(lambda: build(64)).is_cuda
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with never_waiting():
        assert broken(within_budget, lambda: build(2**14)) == ["memory-budget"]
    assert torch.cuda.max_memory_allocated() - before < 2**20


def test_it_sees_the_default_device():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.device("cuda"):
        assert within_budget(lambda: torch.ones(8)).is_cuda
        assert broken(within_budget, lambda: torch.ones(2**28)) == ["memory-budget"]
    assert torch.cuda.max_memory_allocated() - before < 2**20


def test_it_holds_during_capture():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = within_budget(lambda: x * 2)
        assert broken(within_budget, lambda: x.repeat(2**20)) == ["memory-budget"]
    x.fill_(3)
    graph.replay()
    assert result.tolist() == [6] * 4
