import pytest
import torch
from jaxtyping import Float, Int
from torch import Tensor

from shapecheck import contract
from tests.helpers import broken

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@contract("T == ends[-1]", "H % 2 == 0", ensures=["result.dtype == x.dtype"])
def scale(x: Float[Tensor, "T H"], weights: Float[Tensor, "H"], ends: Int[Tensor, "B"]) -> Float[Tensor, "T H"]:
    return (x * weights).softmax(-1)


def inputs(tokens, heads=4):
    return torch.rand(tokens, heads).cuda(), torch.rand(heads).cuda(), torch.tensor([2, tokens]).cuda()


@pytest.mark.parametrize("values", ["host", "all"])
def test_inductor_makes_one_graph_that_never_waits(project, counts, never_waiting, values):
    project.configure(f'values = "{values}"')
    compiled = torch.compile(scale, fullgraph=True, dynamic=True)
    compiled(*inputs(9))
    for tokens in range(10, 14):
        arguments = inputs(tokens)
        with never_waiting():
            result = compiled(*arguments)
        torch.testing.assert_close(result, scale.__wrapped__(*arguments))
    assert counts().held["H % 2 == 0"] == counts().skipped["T == ends[-1]", "torch.compile is tracing"] == 1
    with pytest.raises(Exception, match=r"H % 2 == 0|Observed exception"):
        compiled(*inputs(9, heads=5))


@pytest.mark.parametrize("values", ["host", "all"])
def test_reduce_overhead_records_a_graph(project, values):
    from torch._inductor.cudagraph_trees import get_manager

    project.configure(f'values = "{values}"')
    compiled = torch.compile(scale, mode="reduce-overhead")
    for _ in range(4):
        arguments = inputs(9)
        torch.testing.assert_close(compiled(*arguments), scale.__wrapped__(*arguments))
    assert len(list(get_manager(0).get_roots())) == 1
    assert broken(compiled, *inputs(9, heads=5)) == ["H % 2 == 0"]
