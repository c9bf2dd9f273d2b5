import copy
import json
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shapecheck.cases.replay import replay
from tests.helpers import CASES

BUG = json.loads((CASES / "founding" / "ascend-5397-bug.json").read_text())
PLANNED = json.loads((CASES / "founding" / "vllm-17283-fixed.json").read_text())


def changed(case, path, value):
    case = part = copy.deepcopy(case)
    for step in path[:-1]:
        part = part[step]
    part[path[-1]] = value
    return case


def judged(folder, case):
    path = folder / "case.json"
    path.write_bytes(case if isinstance(case, bytes) else json.dumps(case).encode())
    return replay(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_case_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = json.dumps(BUG | {"title": "café"}, indent=2, ensure_ascii=False).replace('"bfloat16"', '"torch.bfloat16"')
    outcome = judged(tmp_path, text.replace("\n", "\r\n").encode(encoding))
    assert (outcome.case.title, [finding.rule for finding in outcome.findings]) == ("café", ["kv-length-mismatch"])


KEY = ("calls", 0, "kwargs", "key")


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (b"", "empty"),
        (b'{"format": 1,\n "calls": [}', "line 2, column 12"),
        (b'{"format": 1, "format": 1}', "'format' appears twice"),
        (b"[" * 100_000, "nested more than 32"),
        ([], "expected an object"),
        ({"calls": BUG["calls"]}, "'format' is missing"),
        (BUG | {"format": 2}, "reads format 1, not 2"),
        (BUG | {"calls": []}, "nothing would be checked"),
        (BUG | {"expects": "pass"}, "did you mean 'expect'"),
        (BUG | {"expect": "violated"}, "did you mean 'violation'"),
        (BUG | {"blames": "key"}, "blames: expected a list"),
        (BUG | {"settings": {"contracts": ["os"]}}, "'contracts' cannot be set here"),
        (BUG | {"settings": {"memory-budget": "much"}}, "not a size"),
        (changed(BUG, ("calls", 0, "op"), "torch_npu.npu_fused_infer_attention_scor"), "did you mean"),
        (changed(BUG, ("calls", 0, "capturing"), "yes"), "capturing: expected true or false"),
        (changed(BUG, ("calls", 0, "kwargs"), {}), "needs 'key'"),
        (changed(BUG, (*KEY, "dtype"), "bfloat"), "key.dtype: unknown dtype 'bfloat'; did you mean 'bfloat16'"),
        (changed(BUG, (*KEY, "tensor"), [8, -1]), "none negative"),
        (changed(BUG, (*KEY, "values"), [1]), "axis 0 needs 8 entries"),
        (changed(BUG, (*KEY, "stride"), [1]), "1 entries for 3 axes"),
        (changed(BUG, (*KEY, "device"), "host"), "unknown device"),
        (changed(BUG, (*KEY, "strides"), [1]), "did you mean 'stride'"),
        (changed(BUG, KEY, {"tensor": [1], "dtype": "int8", "values": [128]}), "128 is not a value of int8"),
        (changed(BUG, KEY, {"shape": [1]}), "needs one of the keys"),
        (changed(BUG, KEY, {"result_of": 0}), "not an earlier call"),
        (changed(PLANNED, ("calls", 1, "kwargs", "scheduler_metadata", "index"), 0), "has no item 0"),
    ],
)
def test_a_faulty_case_is_an_error_that_names_the_cause(tmp_path, case, cause):
    outcome = judged(tmp_path, case)
    assert outcome.outcome == "error"
    assert cause in outcome.error


def test_nothing_that_a_case_names_is_imported_or_run(project):
    project.write("planted.py", "open('imported', 'w')")
    outcome = judged(project.path, changed(BUG, ("calls", 0, "op"), "planted.function"))
    assert "no contract is known" in outcome.error
    for value in ({"enum": "planted.Kind", "name": "A"}, {"record": "planted.Kind"}, "__import__('planted')"):
        judged(project.path, changed(BUG, ("calls", 0, "kwargs", "input_layout"), value))
    assert "planted" not in sys.modules
    assert not (project.path / "imported").exists()


def test_a_cache_of_terabytes_is_only_described(tmp_path):
    case = changed(PLANNED, ("calls", 1, "kwargs", "k", "tensor", 0), 10**9)
    assert judged(tmp_path, changed(case, ("calls", 1, "kwargs", "v", "tensor", 0), 10**9)).outcome == "pass"


def test_missing_values_are_unknown_not_zero(tmp_path):
    outcome = judged(
        tmp_path, changed(BUG, ("calls", 0, "kwargs", "actual_seq_lengths_kv"), {"tensor": [1], "dtype": "int64"})
    )
    assert outcome.outcome == "pass"
    assert outcome.skipped["kv-length-mismatch"] == "the case holds no values for a tensor"


def test_a_case_may_waive_a_rule(tmp_path):
    outcome = judged(tmp_path, BUG | {"settings": {"ignore": ["kv-length-mismatch"]}})
    skipped = {"kv-length-mismatch": "waived", "mask-not-causal": "the case holds no values for a tensor"}
    assert (outcome.outcome, outcome.skipped) == ("pass", skipped)


def paths(value, path=()):
    steps = value if isinstance(value, dict) else range(min(len(value), 2)) if isinstance(value, list) else ()
    return [found for step in steps for found in [(*path, step), *paths(value[step], (*path, step))]]


TAGS = [
    "tensor",
    "dtype",
    "values",
    "result_of",
    "index",
    "torch_dtype",
    "tuple",
    "dict",
    "set",
    "record",
    "float",
    "enum",
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.floats() | st.sampled_from(["", "int32", "TND", "inf"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(TAGS), inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=400, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([(case, path) for case in (BUG, PLANNED) for path in paths(case)]), JSON)
def test_no_damage_ends_in_a_traceback(tmp_path, place, value):
    outcome = judged(tmp_path, changed(*place, value))
    assert outcome.outcome != "error" or outcome.error
    assert all(finding.message for finding in outcome.findings)
