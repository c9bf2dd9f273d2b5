import json
from pathlib import Path

import pytest

from tests.helpers import ROOT

FAULTY = "import torch\n\ndef f():\n    return torch.zeros(4).view(5, 1)\n"


def paths(report):
    return [finding["path"] for finding in report["findings"]]


def test_a_baseline_survives_moved_and_reformatted_lines(project, check):
    project.write("a.py", FAULTY)
    assert project.shapecheck("check", ".", "--baseline", "known.json", "--update-baseline").exit_code == 0
    project.write("a.py", "import os\n" + FAULTY.replace("view(5, 1)", "view(\n        5,  # why\n        1,\n    )"))
    report = check(".", "--baseline", "known.json")
    assert report["findings"] == [] and report["summary"]["in_baseline"] == 1


def test_a_second_finding_like_an_accepted_one_is_new(project, check):
    project.configure("baseline = 'known.json'")
    project.write("a.py", FAULTY)
    check(".", "--update-baseline")
    project.write("a.py", FAULTY.replace("f():\n", "f(x):\n    if x:\n        return torch.zeros(4).view(5, 1)\n"))
    assert paths(check(".")) == ["a.py"]


def test_an_update_keeps_the_entries_of_other_files(project, check):
    for name in ("a.py", "b.py", "c.py"):
        project.write(name, FAULTY)
    check(".", "--baseline", "known.json", "--update-baseline")
    project.write("a.py", "")
    Path("c.py").unlink()
    check("a.py", "--baseline", "known.json", "--update-baseline")
    assert [entry["path"] for entry in json.loads(Path("known.json").read_text())["findings"]] == ["b.py"]


@pytest.mark.parametrize("text", [None, "{", "[]", '{"baseline": 2, "findings": []}'])
def test_a_missing_or_damaged_baseline_is_named(project, text):
    project.write("a.py", "")
    if text:
        project.write("known.json", text)
    result = project.shapecheck("check", ".", "--baseline", "known.json")
    assert result.exit_code == 2 and "known.json" in result.stderr


def test_exclusions(project, check):
    for name in ("a.py", "build/b.py", "src/gen_c.py", "src/gen_keep.py", "src/old/d.py", "src/e_pb2.py"):
        project.write(name, FAULTY)
    project.write(".gitignore", b"\xef\xbb\xbfbuild/\r\ngen_*.py\r\n")
    project.write("src/.gitignore", "!gen_keep.py")
    project.configure("exclude = ['src/old']")
    assert paths(check(".", "--exclude", "*_pb2.py")) == ["a.py", "src/gen_keep.py"]
    assert paths(check("src")) == ["src/e_pb2.py", "src/gen_keep.py"]
    assert paths(check("build", "src/old", "src/gen_c.py")) == ["build/b.py", "src/gen_c.py", "src/old/d.py"]


@pytest.mark.parametrize("name", ["ascend_5397", "vllm_17283", "ascend_2901", "gaudi_432"])
def test_a_saved_counterexample_replays_as_the_same_finding(project, name):
    result = project.shapecheck(
        "check", "--format", "json", ROOT / "examples/founding" / f"{name}.py", "--save-cases", "out"
    )
    replayed = project.shapecheck("replay", "--format", "json", "out")
    assert replayed.exit_code == 0
    again = {finding["rule"] for case in json.loads(replayed.stdout)["cases"] for finding in case["findings"]}
    assert again == {finding["rule"] for finding in json.loads(result.stdout)["findings"]}


def test_a_counterexample_may_hold_a_numpy_array(project):
    source = "import numpy as np, torch, torch_npu\ndef f():\n    x = torch.zeros(5, 4, 64).half()\n"
    source += "    torch_npu.npu_fused_infer_attention_score(x, x, x, num_heads=4, input_layout='TND', scale=0.1,\n"
    source += "        actual_seq_lengths=[3], actual_seq_lengths_kv=np.array([5]))"
    result = project.shapecheck("check", project.write("m.py", source), "--save-cases", "out")
    assert result.exit_code == 1 and "query-length-mismatch" in result.stdout
    assert project.shapecheck("replay", "out").exit_code == 0


def test_a_new_caller_of_an_accepted_helper_is_new(project, check):
    source = "import torch\ndef cut(x):\n    return x.view(5)\ndef old():\n    cut(torch.zeros(4))\n"
    project.configure("baseline = 'known.json'")
    project.write("a.py", source)
    assert check(".", "--update-baseline")["findings"] == []
    project.write("a.py", source + "def new():\n    cut(torch.zeros(6))\n")
    [finding] = check(".")["findings"]
    assert [step["function"] for step in finding["trace"]] == ["new"]
    assert check(".", "--update-baseline")["summary"]["in_baseline"] == 1


def test_exclusions_can_be_forced_on_named_files(project, check):
    project.configure("exclude = ['old']")
    for name in ("old/a.py", "b.py"):
        project.write(name, FAULTY)
    assert paths(check("old/a.py", "b.py", "--force-exclude")) == ["b.py"]
    assert check("old/a.py", "--force-exclude")["summary"]["files"] == 0


def test_settings_that_do_not_apply_are_named(project):
    project.write("inner/pyproject.toml", "[tool.shapecheck]\ncontracts = ['rules']")
    project.write("inner/a.py", "")
    assert "inner/pyproject.toml: its settings do not apply" in project.shapecheck("check", "inner/a.py").stderr
