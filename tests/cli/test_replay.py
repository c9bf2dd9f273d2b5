import json

import pytest

from tests.helpers import CASES

BUG = json.loads((CASES / "founding" / "ascend-5397-bug.json").read_text())
WARNED = json.loads((CASES / "ascend/attention/fused/ascend-7986-bug.json").read_text())


def test_the_founding_cases_are_as_they_expect(project):
    result = project.shapecheck("replay", CASES / "founding")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "13 cases: 13 as expected, 0 not, 0 unreadable")


def test_the_json_format(project):
    project.write("a.json", json.dumps(BUG))
    [case] = json.loads(project.shapecheck("replay", "a.json", "--format", "json").stdout)["cases"]
    assert case["findings"][0].pop("message").startswith("key has 8 tokens")
    finding = {"rule": "kv-length-mismatch", "level": "error", "parameters": ["key", "actual_seq_lengths_kv"]}
    assert case == {"path": "a.json", "outcome": "violation", "findings": [finding], "skipped": ["mask-not-causal"]}


@pytest.mark.parametrize(
    ("case", "code"),
    [
        (BUG | {"expect": "pass"}, 1),
        ({"format": 1, "calls": BUG["calls"]}, 1),
        (BUG | {"expect": "warning"}, 0),
        (BUG | {"blames": ["scale"]}, 1),
        (WARNED | {"expect": "pass"}, 0),
        (WARNED | {"expect": "violation"}, 1),
        (WARNED | {"settings": {"ignore": ["per-request-surplus"]}}, 1),
    ],
)
def test_the_exit_code_follows_what_a_case_expects(project, case, code):
    project.write("a.json", json.dumps(case))
    assert project.shapecheck("replay", ".").exit_code == code


def test_unreadable_input_is_named_and_the_rest_is_still_judged(project):
    project.write("cases/a.json", "{")
    project.write("cases/deep er/é.JSON", json.dumps(BUG))
    project.write("empty/notes.txt", "")
    result = project.shapecheck("replay", "cases", "empty", "absent.json", "--format", "json")
    assert result.exit_code == 2
    assert [case["outcome"] for case in json.loads(result.stdout)["cases"]] == ["error", "violation", "error", "error"]
    for text in ("cases/a.json: not valid JSON", "empty: the folder holds no case", "absent.json: cannot be read"):
        assert text in result.stderr


def test_text_from_a_case_stays_text(project):
    call = BUG["calls"][0] | {"kwargs": BUG["calls"][0]["kwargs"] | {"x\x1b[2J\n::error::\ud800": 1}}
    project.write("a.json", json.dumps(BUG | {"calls": [call]}))
    assert "x\\x1b[2J\\n::error::\\ud800" in project.shapecheck("replay", "a.json").stdout


def test_rules_lists_kernels_and_the_rules_of_one(project):
    assert "torch_npu.npu_incre_flash_attention" in project.shapecheck("rules").stdout
    for spelling in ("npu_fused_infer_attention_score", "torch.ops.npu.npu_fused_infer_attention_score.out"):
        listing = project.shapecheck("rules", spelling).stdout
        assert "error[kv-length-mismatch]: packed keys" in listing
        assert "warning[strided-key]" in listing
    result = project.shapecheck("rules", "warmup_rang")
    assert (result.exit_code, "did you mean 'warmup_range'" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "program",
    [
        "import shapecheck, shapecheck.testing.plugin, shapecheck.vocabulary",
        "from shapecheck.cli.main import main; main(['rules', 'flash_attn_varlen_func'], standalone_mode=False)",
        f"from shapecheck.cli.main import main; main(['replay', {str(CASES / 'ascend/attention/fused')!r}])",
    ],
)
def test_torch_is_not_imported(project, program):
    result = project.python(
        "-c", f"import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); {program}"
    )
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "False")


def test_a_name_that_the_system_refuses_is_an_unreadable_case(project):
    result = project.shapecheck("replay", "n" * 300)
    assert result.exit_code == 2 and "cannot be read" in result.stderr


PLACED = """
from typing import NamedTuple
from jaxtyping import Int
from torch import Tensor
from shapecheck import contract

class Meta(NamedTuple):
    slots: Int[Tensor, "T"]

@contract("x.is_npu", "x.device.index == 1", "x.get_device() == 1")
def run(x, meta: Meta): ...
"""


@pytest.mark.parametrize(("place", "unknown"), [({"device": "npu:1"}, []), ({}, ["x.device.index == 1"])])
def test_what_a_case_leaves_out_is_skipped(project, place, unknown):
    project.configure('contracts = ["placed"]')
    project.write("placed.py", PLACED)
    given = {"x": {"tensor": [1], "dtype": "int32", "values": [7], **place}, "meta": {"record": "placed.Meta"}}
    project.write("a.json", json.dumps({"format": 1, "calls": [{"op": "placed.run", "kwargs": given}]}))
    [case] = json.loads(project.shapecheck("replay", "a.json", "--format", "json").stdout)["cases"]
    assert (case["outcome"], case["skipped"]) == ("pass", ["type-mismatch", *unknown, "x.get_device() == 1"])
