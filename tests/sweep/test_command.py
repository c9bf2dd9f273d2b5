"""`shapecheck sweep` from end to end, on a toy engine."""

import json
import re
import shlex
import signal

import psutil
import pytest

from tests.sweep.toy import Checkout

RAISES = "if len(tokens) == 11 and batch > 1: {}[11]"
MISCOMPUTES = "tokens = tokens[1:] if len(tokens) > 100 else tokens"
BREAKS_A_RULE = "torch_npu.npu_rms_norm(torch.ones(2, 8), torch.ones(4 if batch == 4 and len(tokens) == 3 else 8))"


@pytest.fixture
def toy(project):
    return Checkout(project)


def outcomes(report):
    return {each["name"]: (each["outcome"], each["reason"]) for each in report["scenarios"]}


def test_a_right_engine_passes_and_only_changed_code_is_swept_again(toy):
    code, report = toy.report("-k", "eager/ or chunks or window-edge")
    found = outcomes(report)
    assert (code, report["findings"]) == (0, [])
    assert found.pop("eager+chunked/chunks") == ("unsupported", "the schedule did not reach its aim: chunk")
    assert found.pop("eager+window/window-edge") == ("unsupported", "the engine refuses it: no windows")
    assert len(found) == 9 and set(found.values()) == {("pass", "")}
    assert toy.git("status --porcelain") == ""

    toy.file.write_text(toy.file.read_text().replace("list(tokens)", "[*tokens]").replace("return 1", "return 2"))
    listed = toy.run("-k", "eager/", "--since", "HEAD", "--list")[1].split()
    assert "eager/full-batch" in listed and "eager/one-token" not in listed
    code, out, _ = toy.run("-k", "eager/ and (full or one)", "--since", "HEAD")
    assert code == 0 and "1 scenario: 1 passed" in out
    assert f"toy/runner.py: no scenario reaches the changed lines {toy.line_of('return 2')}\n" in out


def test_each_cause_is_one_finding_that_can_be_repeated(toy, project):
    toy.edit(RAISES, MISCOMPUTES, BREAKS_A_RULE)
    code, report = toy.report("-k", "eager/")
    found = {finding["rule"]: finding for finding in report["findings"]}
    assert code == 1 and len(report["findings"]) == 3
    assert {rule: (each["path"], each["line"]) for rule, each in found.items()} == {
        "engine-exception": ("toy/runner.py", toy.line_of(RAISES)),
        "norm-weight-shape": ("toy/runner.py", toy.line_of(BREAKS_A_RULE)),
        "wrong-output": ("toy/runner.py", toy.line_of("def next_row")),
    }
    smallest = found["wrong-output"]["repeat"].rpartition("eager/")[2]
    assert re.fullmatch(r"at0-in\d+-out1", smallest)
    (case,) = project.path.glob(".shapecheck_cache/*/cases/*.json")
    assert "norm-weight-shape" in project.shapecheck("replay", case).output

    code, out, _ = toy.run(*shlex.split(found["engine-exception"]["repeat"])[2:])
    assert code == 1 and out.startswith("error[engine-exception]: KeyError: 11\n")


def test_a_baseline_survives_moved_lines_and_hides_nothing_else(toy):
    chosen = "-k", "eager/ and (joining or max-length)", "--baseline", "accepted.json"
    toy.edit(RAISES)
    assert toy.run(*chosen, "--update-baseline")[0] == 0
    toy.edit(RAISES, MISCOMPUTES, before="# Moved.\n\n")
    code, report = toy.report(*chosen)
    assert (code, [finding["rule"] for finding in report["findings"]]) == (1, ["wrong-output"])
    assert report["summary"]["in_baseline"] == 1


def test_a_sweep_that_judged_nothing_exits_with_2(toy):
    toy.edit("if batch == 1: torch_npu.npu_unheard_of()", "os.kill(os.getpid(), 9)")
    code, report = toy.report("--scenario", "eager/one-token", "--scenario", "eager/full-batch")
    (_, lacking), (_, killed) = outcomes(report).values()
    assert (code, report["findings"]) == (2, [])
    assert "npu_unheard_of" in lacking and "SIGKILL" in killed


def test_a_step_that_never_ends_is_a_hang(toy):
    toy.edit("time.sleep(600 * (batch == 4))", before="from shapecheck.sweep import worker\nworker.STEP_SECONDS = 3\n")
    code, report = toy.report("--scenario", "eager/" + "_".join(["at0-in1-out1"] * 4))
    assert (code, [(each["rule"], each["line"]) for each in report["findings"]]) == (
        1,
        [("hang", toy.line_of("time.sleep"))],
    )


def test_an_interrupted_sweep_keeps_its_results_and_leaves_no_process(toy):
    toy.edit("if batch == 4: time.sleep(600)")
    process = toy.start("--format", "json", "--scenario", "eager/one-token", "--scenario", "eager/full-batch")
    assert any("pass eager/one-token" in line for line in process.stderr)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    report = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 2 and outcomes(report) == {"eager/one-token": ("pass", "")}
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert children and [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent is not a folder"),
        (["."], "no checkout of an engine"),
        (["--engine", "vllm-cdua"], "vllm-cuda"),
        ([], "pip install --no-deps vllm"),
        (["--shard", "3/2"], "is not I/N"),
    ],
)
def test_what_is_wrong_with_the_command_is_named(project, arguments, message):
    result = project.shapecheck("sweep", *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_a_plugin_names_the_vllm_that_it_needs(project):
    project.write("vllm_ascend/__init__.py", "")
    project.write(".github/vllm-release-tag.commit", b"\xef\xbb\xbfv0.27.1\r\n")
    done = project.python("-m", "shapecheck", "sweep")
    assert done.returncode == 2 and "pip install --no-deps vllm==0.27.1" in done.stderr


def test_shards_part_the_scenarios(project):
    project.write("vllm_ascend/__init__.py", "")
    whole, *parts = (project.shapecheck("sweep", "--list", "--shard", s).stdout.split() for s in ("1/1", "1/2", "2/2"))
    assert all(parts) and sorted(parts[0] + parts[1]) == sorted(whole)
