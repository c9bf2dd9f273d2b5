import asyncio
import contextlib
import dataclasses

import pytest
import torch

from shapecheck import ContractError, ContractWarning, contract
from tests.helpers import accepts, broken, needs_torch, refused

HUGE = 10**6
COLUMN, ROW = torch.ones(1, 1).expand(HUGE, 1), torch.ones(1, 1).expand(1, HUGE)


@contract(memory_budget="1MiB")
def run(work):
    return work()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "work",
    [
        lambda: torch.zeros(HUGE, HUGE),
        lambda: torch.randn(HUGE, HUGE, generator=torch.Generator()),
        lambda: torch.arange(HUGE * HUGE),
        lambda: COLUMN * ROW,
        lambda: COLUMN < ROW,
        lambda: COLUMN @ ROW,
        lambda: torch.einsum("ab,bc->ac", COLUMN, ROW),
        lambda: COLUMN.expand(HUGE, HUGE).contiguous(),
        lambda: COLUMN.expand(HUGE, HUGE).to(torch.float16),
        lambda: COLUMN.new_empty(HUGE, HUGE),
        lambda: torch.empty(0).resize_(HUGE, HUGE),
        lambda: torch.mul(COLUMN, ROW, out=torch.empty(0)),
        lambda: torch.ones(1).repeat_interleave(torch.tensor([HUGE * HUGE])),
    ],
)
def test_terabytes_are_refused_before_they_are_allocated(work, mode):
    with mode():
        [finding] = refused(run, work)
    assert finding.rule == "memory-budget"
    assert "TiB" in finding.message or "GiB" in finding.message
    assert "test_budget.py" in finding.message


def test_sizes_that_cannot_be_foreseen_are_refused_afterwards():
    mask = torch.ones(300_000, dtype=torch.bool)
    assert broken(run, mask.nonzero) == ["memory-budget"]
    assert broken(run, lambda: torch.tensor([0] * 300_000)) == ["memory-budget"]


def test_the_budget_is_for_each_new_tensor():
    large = torch.zeros(1000, 1000)
    assert accepts(run, lambda: [torch.zeros(2**18) for _ in range(4)])
    assert not accepts(run, lambda: torch.zeros(2**18 + 1))
    assert accepts(run, lambda: large.view(-1)[1:].add_(1).contiguous().sum())
    assert accepts(run, lambda: torch.add(large, 1, out=large))
    assert accepts(run, lambda: torch.zeros(HUGE, HUGE, device="meta") + 1)


def test_results_gradients_and_random_numbers_are_unchanged():
    def work():
        torch.manual_seed(0)
        weight = torch.randn(3, 3, requires_grad=True)
        torch.nn.functional.dropout(weight @ torch.rand(3, 3)).softmax(-1)[:, 0].sum().backward()
        return weight.grad, torch.rand(2), torch.eye(2).to_sparse().to_dense()

    torch.testing.assert_close(run(work), work(), rtol=0, atol=0)


def test_catching_the_refusal_does_not_hide_it():
    def work():
        with contextlib.suppress(Exception):
            torch.zeros(HUGE, HUGE)

    assert broken(run, work) == ["memory-budget"]
    assert torch.zeros(2**20).numel() == 2**20


def test_the_smaller_of_nested_budgets_holds():
    generous = contract(memory_budget="1GiB")(lambda size: torch.zeros(size))
    assert accepts(run, lambda: generous(8))
    assert broken(run, lambda: generous(2**20)) == ["memory-budget"]


def test_a_paused_coroutine_or_generator_leaves_others_alone():
    @contract(memory_budget=1024)
    async def task(size):
        await asyncio.sleep(0)
        return torch.zeros(size)

    async def other():
        return torch.zeros(4096)

    async def both(size):
        return await asyncio.gather(task(size), other())

    assert list(map(len, asyncio.run(both(8)))) == [8, 4096]
    assert broken(asyncio.run, both(4096)) == ["memory-budget"]

    @contract(memory_budget=1024)
    def sizes():
        yield torch.zeros(8)
        yield torch.zeros(4096)

    steps = sizes()
    assert len(next(steps)) + len(torch.zeros(4096)) == 4104
    assert broken(next, steps) == ["memory-budget"]


def test_a_dataclass_is_built_under_its_budget():
    @contract(memory_budget="1KiB")
    @dataclasses.dataclass
    class Table:
        rows: int

        def __post_init__(self):
            self.table = torch.zeros(self.rows)

    assert accepts(Table, 256)
    assert broken(Table, 257) == ["memory-budget"]


def test_warn_mode_allocates(monkeypatch):
    monkeypatch.setenv("SHAPECHECK", "warn")
    with pytest.warns(ContractWarning, match="4 MiB"):
        assert len(run(lambda: torch.zeros(2**20))) == 2**20


@pytest.mark.parametrize("budget", ["lots", "-1GiB", 0, "1 G"])
def test_a_wrong_budget(budget):
    with pytest.raises(ContractError, match=r"memory_budget: .* not a size"):
        contract(memory_budget=budget)(lambda: None)


def test_memory_borrowed_from_numpy_is_no_allocation():
    array = torch.zeros(4096).numpy()
    under_budget = contract(memory_budget="1KiB")(lambda make: make(array))
    assert len(under_budget(torch.from_numpy)) == len(under_budget(torch.as_tensor)) == 4096
    assert broken(under_budget, torch.tensor) == ["memory-budget"]


@needs_torch("2.9")
def test_a_higher_order_operator_is_judged_by_its_result():
    @contract(memory_budget="1KiB")
    def choose(x):
        return torch.cond(torch.tensor(True), lambda x: x + 1, lambda x: x - 1, (x,))

    assert choose(torch.zeros(2)).tolist() == [1, 1]
    assert broken(choose, torch.zeros(4096)) == ["memory-budget"]
