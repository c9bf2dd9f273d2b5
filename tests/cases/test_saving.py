import errno
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from examples.founding.cpu_engine import reconstruction
from shapecheck import ContractViolation, ContractWarning, guard
from shapecheck.cases import saving
from shapecheck.cases.replay import replay
from shapecheck.core.values import plans
from shapecheck.testing import case_arguments
from tests.helpers import CASES, broken
from tests.test_founding import BUGS

MODEL = """
import dataclasses, enum
import numpy as np, torch
from jaxtyping import Float, Int
from shapecheck import contract

class State(enum.Enum):
    PREFILL = 0
    DECODE = 1

@contract("B <= 2")
@dataclasses.dataclass
class Metadata:
    slots: Int[torch.Tensor, "T"]
    lengths: Int[np.ndarray, "B"]
    state: State = State.PREFILL
    prompt: str = "a user's words"

class Layer:
    heads, weight = 2, torch.ones(2)

    @contract(
        "H == self.heads",
        "offsets[-1] == T",
        "meta.state is State.PREFILL and meta.lengths.sum() == T",
        "window[0] < limit and dtype == x.dtype",
        ensures=["result.shape == x.shape"],
    )
    def forward(self, x: Float[torch.Tensor, "T H"], offsets: Int[torch.Tensor, "_"], meta: Metadata,
                window: tuple[int, int] = (1, 0), limit: float = float("inf"), dtype=torch.float32, keep=9):
        return x[:keep]
"""


@pytest.fixture
def model(project):
    project.configure('cases = "saved"\ncontracts = ["model"]')
    project.write("model.py", MODEL)
    import model

    return model


def arguments(model, **changes):
    meta = model.Metadata(torch.arange(5), np.array([2, 3]))
    return {"x": torch.full((5, 2), 0.125), "offsets": torch.tensor([0, 2, 5]), "meta": meta} | changes


@pytest.mark.parametrize(
    "changes",
    [
        lambda model: {"x": torch.zeros(5, 3)},
        lambda model: {"x": torch.zeros(5, 2).int(), "dtype": torch.int32},
        lambda model: {"offsets": torch.tensor([0, 4])},
        lambda model: {"offsets": np.array([0, 5])},
        lambda model: {"meta": model.Metadata(torch.arange(4), np.array([5]))},
        lambda model: {"meta": model.Metadata(torch.arange(5), np.array([4]))},
        lambda model: {"meta": model.Metadata(torch.arange(5), np.array([5]), model.State.DECODE)},
        lambda model: {"meta": model.Layer()},
        lambda model: {"window": [1, 0]},
        lambda model: {"limit": -float("inf")},
        lambda model: {"dtype": torch.float16},
        lambda model: {"keep": 2},
    ],
)
def test_a_saved_call_replays_to_the_same_findings(project, model, changes):
    with pytest.raises(ContractViolation) as caught:
        model.Layer().forward(**arguments(model, **changes(model)))
    [path] = (project.path / "saved").iterdir()
    assert caught.value.__notes__ == [f"  saved: shapecheck replay saved/{path.name}"]
    outcome = replay(path)
    assert outcome.difference() is None
    assert [(f.rule, f.parameters) for f in outcome.findings] == [(f.rule, f.parameters) for f in caught.value.findings]


def test_a_case_keeps_only_what_rules_read(project, model):
    broken(model.Layer().forward, **arguments(model, offsets=torch.tensor([0, 4])))
    [path] = (project.path / "saved").iterdir()
    given = json.loads(path.read_text())["calls"][0]["kwargs"]
    assert given["x"] == {"tensor": [5, 2], "dtype": "float32"}
    assert given["offsets"] == {"tensor": [2], "dtype": "int64", "values": [0, 4]}
    assert given["self"] == {"record": "model.Layer", "fields": {"heads": 2}}
    assert given["meta"]["fields"]["slots"] == {"tensor": [5], "dtype": "int64"}
    assert "words" not in path.read_text()
    again = project.python("-m", "shapecheck", "replay", "saved", SHAPECHECK="off")
    assert (again.returncode, "offsets ends at 4, but T is 5" in again.stdout) == (0, True)


def test_a_construction_is_saved(project, model):
    broken(model.Metadata, torch.arange(5), np.array([1, 1, 3]))
    [path] = (project.path / "saved").iterdir()
    assert [finding.rule for finding in replay(path).findings] == ["B <= 2"]


@pytest.mark.parametrize("name", BUGS)
def test_each_founding_bug_saves_a_case_that_replays(project, name):
    project.configure('cases = "saved"')
    with reconstruction(name) as bug, guard():
        rules = broken(bug.faulty)
    [path] = (project.path / "saved").iterdir()
    outcome = replay(path)
    assert ([finding.rule for finding in outcome.findings], outcome.difference()) == (rules, None)
    assert '"device"' not in path.read_text()


def test_a_case_includes_the_call_behind_a_plan(project):
    project.configure('cases = "saved"\nversions = {vllm = "0.8.5"}')
    with reconstruction("vllm_17283") as bug, guard():
        given = bug.prefix_arguments(1, 8, 32) | {"seqused_k": torch.tensor([20], dtype=torch.int32), "fa_version": 3}
        table = torch.tensor([[1, 3]], dtype=torch.int32)
        rules = broken(bug.flash_attn_varlen_func, bug.QUERY, bug.KEYS, bug.VALUES, block_table=table, **given)
    [path] = (project.path / "saved").iterdir()
    case = json.loads(path.read_text())
    assert case["calls"][1]["kwargs"]["scheduler_metadata"] == {"result_of": 0}
    assert case["settings"]["versions"] == {"vllm": "0.8.5"}
    assert [finding.rule for finding in replay(path).findings] == rules == ["plan-lengths-mismatch"]


def test_repeats_are_saved_once_and_the_number_is_bounded(project, model, monkeypatch):
    monkeypatch.setenv("SHAPECHECK", "warn")
    with pytest.warns(ContractWarning):
        for heads in [3, 3, 4, 3]:
            model.Layer().forward(**arguments(model, x=torch.zeros(5, heads)))
        assert len(list((project.path / "saved").iterdir())) == 2
        for heads in range(5, 50):
            model.Layer().forward(**arguments(model, x=torch.zeros(5, heads)))
    assert len(list((project.path / "saved").iterdir())) == saving.MAX_PER_RULE


def test_a_folder_that_cannot_be_written_does_not_hide_the_violation(project, model):
    project.write("saved", "a file is in the way")
    with pytest.raises(ContractViolation, match=r"(?s)H == self.heads.*could not be saved"):
        model.Layer().forward(**arguments(model, x=torch.zeros(5, 3)))


def test_a_cases_arguments_as_real_tensors():
    given = case_arguments(CASES / "cuda/vllm/varlen/FA-12.json")
    assert (given["seqused_k"].tolist(), given["seqused_k"].stride()) == ([40, 18, 33], (2,))
    assert (given["q"].shape, given["q"].dtype, given["max_seqlen_q"]) == ((18, 8, 128), torch.bfloat16, 12)
    assert given["q"].std() > 0.5
    planned = case_arguments(CASES / "founding" / "vllm-17283-fixed.json", device="meta")
    assert (planned["scheduler_metadata"].shape, planned["k"].is_meta) == ((2,), True)


def test_a_case_that_cannot_show_its_violation_says_so_and_does_not_fail(project):
    project.configure('cases = "saved"\ncontracts = ["finite"]')
    project.write("finite.py", "from shapecheck import contract\n@contract('x.isfinite().all()')\ndef f(x): ...")
    import finite

    broken(finite.f, torch.tensor([0.125, float("nan")]))
    [path] = project.path.glob("saved/*.json")
    outcome = replay(path)
    assert outcome.difference() is None and list(outcome.skipped) == ["x.isfinite().all()"]
    assert "a replay cannot judge" in json.loads(path.read_text())["note"] and "0.125" not in path.read_text()


@pytest.mark.parametrize(("setting", "names_it"), [("", True), ('contracts = ["model"]', False)])
def test_the_command_names_the_module_unless_the_settings_do(project, model, setting, names_it):
    project.configure(f'cases = "saved"\n{setting}')
    with pytest.raises(ContractViolation) as caught:
        model.Metadata(torch.arange(5), np.array([1, 2, 2]))
    assert ("--contracts model" in caught.value.__notes__[0]) == names_it


def test_a_cases_arguments_can_call_the_method_that_saved_it(project, model):
    rules = broken(model.Layer().forward, **arguments(model, offsets=torch.tensor([0, 2, 4])))
    [path] = project.path.glob("saved/*.json")
    assert broken(model.Layer.forward, **case_arguments(path)) == rules


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_leaves_the_violation_and_no_draft(project, model, monkeypatch, code):
    def write_half(path, text, **options):
        path.write_bytes(text[:9].encode())
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(ContractViolation, match="offsets ends at 4") as caught:
        model.Layer().forward(**arguments(model, offsets=torch.tensor([0, 2, 4])))
    assert os.strerror(code) in caught.value.__notes__[0] and not os.listdir("saved")


UNSEEN = """
from shapecheck import Rule, contract, contract_for, require

@contract
def lists(lengths: list[int]): ...

def kernel(x, n): ...

@contract_for("unseen.kernel")
def rules(x, n):
    require(n > 0, Rule("odd", "", level="warning"))
    require(x.isfinite().all(), Rule("finite", ""))
"""


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [("lists", [range(3)], "its exact type"), ("kernel", [torch.tensor([float("nan")]), 0], "skipped finite")],
)
def test_no_saved_case_fails_for_ever(project, monkeypatch, name, given, cause):
    monkeypatch.setattr(plans, "_stamps", {1: None})  # As after a stand-in's plan, when NaN must not be looked up.
    project.configure('cases = "saved"\ncontracts = ["unseen"]')
    project.write("unseen.py", UNSEEN)
    import unseen

    with guard():
        broken(getattr(unseen, name), *given)
    [path] = project.path.glob("saved/*.json")
    assert replay(path).difference() is None and cause in json.loads(path.read_text())["note"]


SCRIPT = """
import contextlib, layers
from shapecheck import ContractViolation
for layer, n in [(layers.Prefill(), -n) for n in range(25)] + [(layers.Decode(), 0)]:
    with contextlib.suppress(ContractViolation):
        layer.forward(n)
layers.{}
"""
LAYERS = """
from shapecheck import contract
class Prefill:
    @contract("n > 0")
    def forward(self, n): ...
class Decode:
    @contract("n > 0")
    def forward(self, n): ...
def nested(n):
    contract("n > 0")(lambda n: n)(n)
"""


def test_like_named_methods_each_get_their_share_and_replay_by_the_printed_command(project):
    project.write("my code/layers.py", LAYERS)
    error = project.python(project.write("my code/use.py", SCRIPT.format("Decode().forward(-1)")), SHAPECHECK_CASES="c")
    assert len(list(project.path.glob("c/*.json"))) == 22
    command = error.stderr.partition("saved: ")[2].replace(
        "shapecheck", f"{shlex.quote(sys.executable)} -m shapecheck", 1
    )
    assert "1 as expected" in subprocess.run(command, shell=True, capture_output=True, text=True).stdout


def test_no_case_is_saved_that_a_replay_cannot_reach(project):
    project.write("layers.py", LAYERS)
    error = project.python("-c", "import layers; layers.nested(0)", SHAPECHECK_CASES="c")
    assert "no case was saved" in error.stderr
    assert not (project.path / "c").exists()
