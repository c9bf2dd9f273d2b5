import pytest
import torch

from examples.founding import __main__ as demo
from examples.founding.cpu_engine import reconstruction
from shapecheck import guard
from tests.helpers import refused

BUGS = {
    "ascend_5397": ("kv-length-mismatch", "key has 8 tokens, but actual_seq_lengths_kv ends at 5"),
    "vllm_17283": ("plan-batch-mismatch", "batch_size is 8, but cache_seqlens has 1 entry"),
    "ascend_2901": ("lengths-frozen-in-graph", "actual_seq_lengths is [17, 9]"),
    "ascend_1551_mask": ("memory-budget", "needs 2 GiB for bfloat16[8192, 131072], but the budget is 1 GiB"),
    "ascend_1551_rotary": ("memory-budget", "needs 640 MiB for float32[5242880, 32], but the budget is 256 MiB"),
    "gaudi_432": ("bucket-min-above-max", "minimum is 1024, but maximum is 500"),
}


@pytest.mark.parametrize("name", BUGS)
def test_the_faulty_code_is_refused_by_the_named_rule(name):
    rule, numbers = BUGS[name]
    with reconstruction(name) as bug, guard():
        findings = refused(bug.faulty)
    assert {finding.rule for finding in findings} == {rule}
    assert numbers in findings[0].message
    assert f"{name}.py:" in findings[0].location
    assert findings[0].hint


@pytest.mark.parametrize("name", BUGS)
def test_the_repaired_code_computes_the_right_result(name, counts):
    with reconstruction(name) as bug, guard():
        torch.testing.assert_close(bug.repaired(), bug.expected())
    assert counts().held
    assert not counts().violated


def test_the_message_finishes_the_diagnosis():
    with reconstruction("ascend_5397") as bug, guard():
        [finding] = refused(bug.faulty)
    _, place, rule, values, hint = str(finding).splitlines()
    assert place.endswith("ascend_5397.py:26, calling torch_npu.npu_fused_infer_attention_score")
    assert rule.startswith("  rule: key.shape[0] == actual_seq_lengths_kv[-1]   (when block_table is None")
    assert values == "  key = bfloat16[8, 4, 64]   actual_seq_lengths_kv = [2, 5]"
    assert hint.startswith("  help: if key is padded for graph capture")


def test_the_demo_shows_a_bug_in_source_and_then_at_run_time(capsys):
    assert {name: rule for name, (rule, _) in BUGS.items()} == demo.RULES
    demo.show("gaudi_432")
    in_source, at_run_time = capsys.readouterr().out.split("At run time:")
    assert "error[bucket-min-above-max]" in in_source
    assert "for example: " in in_source
    assert "error[bucket-min-above-max]: minimum is 1024" in at_run_time


def test_the_demo_fails_if_a_bug_is_not_found_in_source(monkeypatch):
    monkeypatch.setenv("SHAPECHECK_IGNORE", "bucket-min-above-max")
    with pytest.raises(SystemExit, match="gaudi_432: the bug was not found in source"):
        demo.in_source("gaudi_432")
