import pytest
import torch
import torch.nn.functional as F
from model import Decoder

from shapecheck import ContractViolation


def counting(batch, length):
    return (torch.arange(batch)[:, None] + torch.arange(length)) % 16


def test_it_trains_as_one_graph_on_changing_shapes():
    torch.manual_seed(0)
    model = Decoder()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(30):
        tokens = counting(12, 6 + step % 5)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            loss = F.cross_entropy(compiled(tokens[:, :-1].clone()).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.1


def test_autocast():
    with torch.autocast("cpu"):
        assert Decoder()(counting(2, 5)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda: Decoder()(counting(1, 40)), "T is 40"),
        (lambda: Decoder()(counting(1, 4) + 16), "self.words is 16"),
        (lambda: Decoder()(counting(1, 4).float()), "float32"),
        (lambda: Decoder(kv_heads=3)(counting(1, 4)), "H % Hk == 0"),
        (lambda: Decoder(context=8192), "needs 64 MiB"),
    ],
)
def test_a_mistake_is_named(mistake, said):
    with pytest.raises(ContractViolation, match=said):
        mistake()
