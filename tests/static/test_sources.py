"""Each file in `sources` marks its findings: `# error: rule` or `# warning: rule`. Any other finding fails."""

import re
from pathlib import Path

import pytest

from tests.helpers import ROOT

SOURCES = sorted(path for path in (Path(__file__).parent / "sources").iterdir() if path.name[0] not in "._")


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_the_findings_are_the_marked_ones(check, path):
    marked = {
        (file.name, number, level, rule.strip())
        for file in ([path] if path.is_file() else path.rglob("*.py"))
        for number, line in enumerate(file.read_text().splitlines(), 1)
        for level, rule in re.findall(r"# (error|warning): ([^#]+)", line)
    }
    findings = check(path)["findings"]
    assert {(Path(f["path"]).name, f["line"], f["level"], f["rule"]) for f in findings} == marked
    assert all(finding["counterexample"] for finding in findings)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("ascend_5397", "kv-length-mismatch"),
        ("vllm_17283", "plan-batch-mismatch"),
        ("ascend_2901", "lengths-frozen-in-graph"),
        ("ascend_1551_mask", "quadratic-allocation"),
        ("ascend_1551_rotary", "memory-budget"),
        ("gaudi_432", "bucket-min-above-max"),
    ],
)
def test_each_reconstruction_is_found_and_its_repair_is_not(check, name, rule):
    findings = check(ROOT / "examples" / "founding" / f"{name}.py")["findings"]
    assert rule in [finding["rule"] for finding in findings]
    for finding in findings:
        assert any(step["function"].lower().startswith("faulty") for step in (finding, *finding["trace"]))
