"""Past a limit comes a quick refusal that names it. Each command runs under a cap on memory and processor time."""

import json
import resource
import subprocess
import sys

import pytest

from shapecheck import ContractError, contract
from tests.packs.calls import call, t


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    command = [sys.executable, "-m", "shapecheck", *arguments]
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, timeout=300)


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)


def test_case_files(project):
    sparse(project.path / "large.json", 2**33)
    project.write("crowded.json", "[" + "[]," * 200_000 + "[]]")
    project.write("deep.json", '{"format": 1, "calls": [{"op": "f", "kwargs": {"x": ' + "[" * 40 + "]" * 40 + "}}]}")
    project.write("digits.json", '{"format": ' + "9" * 10**6 + "}")
    project.write("axes.json", json.dumps({"format": 1, "calls": [call("f", {"x": t(*[1] * 65)})]}))
    done = capped("replay", "--format", "json", ".")
    causes = [case["error"] for case in json.loads(done.stdout)["cases"]]
    said = ["at most 64 integers", "limit of 200,000 lists", "more than 32 deep", "digits", "limit of 64 MiB"]
    assert done.returncode == 2
    assert [words for words, cause in zip(said, causes, strict=True) if words not in cause] == []


def test_one_length_for_a_vast_batch_is_not_spelt_out(project):
    cache, batch = t(4, 128, 64), 2**40
    kwargs = {"query": t(batch, 1, 64), "key": cache, "value": cache, "actual_seq_lengths": [129], "block_size": 128}
    calls = [call("torch_npu.npu_incre_flash_attention", kwargs | {"block_table": t(batch, 1, dtype="int32")})]
    project.write("vast.json", json.dumps({"format": 1, "calls": calls}))
    assert "error[block-table-too-narrow]" in capped("replay", "vast.json").stdout


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("pyproject.toml", None, "limit of 1 MiB"),
        ("pyproject.toml", "a." * 100_000 + "a = 1", "more than 100 parts"),
        ("pyproject.toml", "a = " + "[" * 100_000, "pyproject.toml: cannot be read"),
        ("accepted.json", None, "limit of 16 MiB"),
    ],
    ids=["large settings", "long key", "deep settings", "large baseline"],
)
def test_the_files_that_check_reads(project, name, text, said):
    project.write("model.py", "")
    project.write(".git/HEAD", "")
    project.write("accepted.json", '{"baseline": 1, "findings": []}')
    sparse(project.path / name, 2**33) if text is None else project.write(name, text)
    done = capped("check", ".", "--baseline", "accepted.json")
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("rule", ["-" * 100 + "n", "(" * 10_000 + "n" + ")" * 10_000, "n" + "+n" * 100_000], ids=len)
def test_a_rule_that_is_nested_too_deep(rule):
    with pytest.raises(ContractError, match="nested") as caught:
        contract(rule)(lambda n: n)
    assert len(str(caught.value)) < 400
