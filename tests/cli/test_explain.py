"""`shapecheck explain`. The logs are written here, around the phrases that the kernels print."""

import json
import subprocess
import sys

import pytest

from shapecheck.cases.replay import replay
from shapecheck.cli import catalogue, logs
from tests.helpers import CASES

PREFIX = "\x1b[1;36m(Worker_TP3 pid=563)\x1b[0;0m ERROR 04-07 07:24:31 [executor.py:830] "
PADDED_KEYS = [
    "RuntimeError: NPU function error: call aclnnFusedInferAttentionScoreV3 failed, error code is 561002",
    "E89999: When layout is TND, keyT(8) and \x1b[31mvalueT(8)\x1b[0m must be equal to the last element of lengths(5)",
]
LOGS = {
    "kv-length-mismatch": PADDED_KEYS,
    "plan-batch-mismatch": ["RuntimeError: scheduler_metadata must have shape (metadata_size)"],
    "memory-budget": ["RuntimeError: NPU out of memory. Tried to allocate 64.00 GiB"],
    "bucket-min-above-max": ["AssertionError: Min. batch size cannot be greater than max. batch size."],
    "quadratic-allocation": ["warning[quadratic-allocation]: two axes of this tensor grow"],
}


def log_of(lines):
    return "".join(f"{PREFIX}{line}\r\n" for line in ["loading weights", *lines, "shutting down"])


def found(project, what):
    return [
        each["rule"] for each in json.loads(project.shapecheck("explain", what, "--format", "json").stdout)["matches"]
    ]


@pytest.mark.parametrize("rule", LOGS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_leads_to_its_rule(project, rule, encoding):
    (project.path / "device.log").write_bytes(log_of(LOGS[rule]).encode(encoding))
    assert found(project, "device.log")[0] == rule


def test_a_log_may_come_through_a_pipe_with_stray_bytes(project):
    log = b"text \xff\xfe\x00" + log_of(PADDED_KEYS).encode()
    done = subprocess.run([sys.executable, "-m", "shapecheck", "explain", "-"], input=log, capture_output=True)
    assert (done.returncode, done.stdout[:25]) == (0, b"error[kv-length-mismatch]")


def test_a_message_is_found_in_any_part_of_a_long_log(project, monkeypatch):
    monkeypatch.setattr(logs, "_CHUNK", 50)
    assert found(project, project.write("device.log", log_of(["a step"] * 9 + PADDED_KEYS))) == ["kv-length-mismatch"]


@pytest.mark.parametrize("code", ["561002", "E89999", "e89999"])
def test_a_code_alone_gives_every_rule_that_can_cause_it(project, code):
    output = project.shapecheck("explain", code).stdout
    assert output.startswith("Only a code matches")
    assert "error[kv-length-mismatch]" in output


@pytest.mark.parametrize(
    "text", ["", "the engine died", "pid 15610023", "call aclnnUpsampleNearest2d failed, error code is 561002"]
)
def test_an_unknown_text_gets_no_guess(project, text):
    result = project.shapecheck("explain", text)
    assert (result.exit_code, result.stdout) == (1, "no match\n")


def test_a_slip_in_a_name_or_a_path_is_named(project):
    assert "did you mean 'kv-length-mismatch'?" in project.shapecheck("explain", "kv-lenght-mismatch").stdout
    missing = project.shapecheck("explain", "logs/device.log")
    assert (missing.exit_code, "logs/device.log: cannot be read" in missing.stderr) == (2, True)
    assert "shapecheck explain 561002" in project.shapecheck("rules", "561002").stderr


def test_the_printed_command_reproduces_the_rule(project):
    output = project.shapecheck("explain", "kv-length-mismatch").stdout
    assert "repaired: torch_npu.npu_fused_infer_attention_score(..., key=" in output
    for command in output.partition("on a CPU: ")[2].split("&&"):
        result = project.shapecheck(*command.split()[1:])
    assert "error[kv-length-mismatch]" in result.stdout
    assert "2 cases: 2 as expected" in result.stdout


def test_each_message_leads_to_its_rule():
    entries = catalogue.entries()
    phrases = {message: name for name, entry in entries.items() for message in entry.rule.messages if " " in message}
    log = log_of(message.replace("...", "7") for message in phrases)
    assert set(phrases.values()) - {match.name for match in logs.matches(log, entries)} == set()


def test_each_rule_with_a_case_has_an_example_that_fails_and_a_repair_that_passes(project):
    def broken(case):
        outcome = replay(project.write("case.json", json.dumps(case)))
        assert outcome.difference() is None
        return {finding.rule for finding in outcome.findings}

    examples = catalogue.examples()
    rules = {finding.rule for path in CASES.rglob("*.json") for finding in replay(path).findings}
    assert rules == examples.keys(), "run `make docs`"
    assert [rule for rule, ex in examples.items() if rule not in broken(ex["failing"]) - broken(ex["repaired"])] == []
