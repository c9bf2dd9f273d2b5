import pytest

from tests.packs.calls import call, found, judge, returned, t
from tests.packs.test_ascend_attention import kv, mask

FUSION = "torch_npu.npu_fusion_attention"


def ends(*values):
    return {"actual_seq_qlen": list(values), "actual_seq_kvlen": list(values)}


BASE = {"query": t(12, 8, 64)} | kv(12, 2, 64) | {"head_num": 8, "input_layout": "TND"} | ends(5, 12)
CAUSAL = BASE | mask(2048, 2048) | {"sparse_mode": 3}
CROSS = BASE | kv(20, 2, 64) | {"actual_seq_qlen": [7, 12], "actual_seq_kvlen": [11, 20]}
TABLE = [
    (BASE, ""),
    (CAUSAL, ""),
    (BASE | {"input_layout": "tnd"} | ends(13), "lengths-exceed-rows"),
    (BASE | {"actual_seq_kvlen": None}, "lengths-missing"),
    (BASE | ends(), "lengths-missing"),
    (BASE | {"actual_seq_qlen": None}, "lengths-missing"),
    *[(BASE | {name: [5.0, 12.0]}, "lengths-not-integers") for name in ends()],
    (BASE | {"actual_seq_qlen": [12]}, "length-count-mismatch"),
    (BASE | ends(7, 5, 0), "lengths-not-cumulative"),
    (BASE | ends(5.0, 12.0), "lengths-not-integers"),
    (BASE | {"actual_seq_kvlen": [12]}, "length-count-mismatch"),
    (BASE | ends(-1, 12), "negative-length"),
    (BASE | ends(7, 5), "lengths-not-cumulative"),
    (BASE | ends(5, 0, 12, 0), "lengths-not-cumulative"),
    (BASE | ends(0, 5, 5, 9, 0, 0), ""),
    (BASE | ends(0, 0), ""),
    (BASE | ends(5, 13, 0), "lengths-exceed-rows"),
    (BASE | {"actual_seq_kvlen": [5, 13]}, "lengths-exceed-rows"),
    (BASE | ends(5, 11), "padding-unmarked?"),
    (BASE | {"query": t(12, 512)}, "rank-mismatch"),
    (BASE | {"head_num": 4}, "head-count-mismatch"),
    (BASE | kv(12, 3, 64), "heads-not-divisible"),
    (BASE | {"value": t(13, 2, 64)}, "key-value-mismatch"),
    (BASE | kv(12, 2, 32), "head-width-mismatch"),
    (BASE | {"value": t(12, 2, 32)}, ""),
    (BASE | {"value": t(12, 2, 128)}, "unsupported-head-size"),
    (BASE | kv(12, 2, 768) | {"query": t(12, 8, 768)}, ""),
    (BASE | kv(12, 2, 769) | {"query": t(12, 8, 769)}, "unsupported-head-size"),
    (BASE | kv(12, 2, 64, dtype="float32") | {"query": t(12, 8, 64, dtype="float32")}, ""),
    (BASE | kv(12, 2, 64, dtype="float64") | {"query": t(12, 8, 64, dtype="float64")}, "unsupported-dtype"),
    (BASE | kv(12, 2, 64, dtype="float16"), "mixed-dtypes"),
    (CAUSAL | mask(2048, 2048, dtype="int8"), "fusion-mask-dtype"),
    (CAUSAL | mask(1, 1, 2048, 2048, dtype="uint8"), ""),
    (CAUSAL | mask(1, 2048, 2048), "mask-not-2048"),
    (CAUSAL | mask(12, 12), "mask-not-2048"),
    (BASE | mask(7, 7), ""),
    (BASE | mask(12, 12) | ends(5, 12, 0), ""),
    (BASE | mask(2048, 2048), "packed-mask-shape?"),
    *[(CROSS | mask(1, 1, *shape), "") for shape in ((7, 11), (12, 20))],
    (CROSS | mask(11, 7) | {"sparse_mode": 1}, "packed-mask-shape?"),
    *[(BASE | mask(12, 12) | {"sparse_mode": mode}, "mask-not-2048") for mode in (2, 4)],
    *[(CAUSAL | {"sparse_mode": mode}, "") for mode in (6, 7)],
    (BASE | {"keep_prob": 1.01}, "keep-prob-out-of-range"),
    (CAUSAL | {"sparse_mode": 5}, "unknown-sparse-mode"),
    (CAUSAL | {"sparse_mode": 8}, ""),
    (BASE | {"keep_prob": 0.0}, "keep-prob-out-of-range"),
    (BASE | {"sparse_mode": 3}, "sparse-mode-ignored?"),
    (BASE | {"pre_tokens": 9}, "unknown-argument"),
]


@pytest.mark.parametrize(("kwargs", "rules"), TABLE)
def test_rules(kwargs, rules):
    assert found(call(FUSION, kwargs)) == rules


@pytest.mark.parametrize(("cann", "rules"), [("8.5.1", "padding-unmarked?"), ("9.0.RC1", "padding-unmarked-refused")])
def test_cann_9_wants_padding_marked(cann, rules):
    assert found(call(FUSION, BASE | ends(5, 11)), versions={"cann": cann}) == rules
    assert found(call(FUSION, BASE | ends(5, 11, 0)), versions={"cann": cann}) == ""
    assert found(call(FUSION, BASE), versions={"cann": cann}) == ""


@pytest.mark.parametrize(
    ("before", "after", "rules"), [(64, 0, ""), (64, -65, "empty-band?"), (-1, 4, "band-starts-ahead?")]
)
def test_the_band(before, after, rules):
    assert found(call(FUSION, CAUSAL | {"sparse_mode": 4, "pre_tockens": before, "next_tockens": after})) == rules


def test_a_causal_request_needs_a_key_for_each_query():
    uneven = {"actual_seq_qlen": [5, 12], "actual_seq_kvlen": [4, 12]}
    assert found(call(FUSION, CAUSAL | uneven)) == "query-longer-than-keys?"


def test_an_option_without_rules_is_counted_unless_at_its_default():
    assert not judge(call(FUSION, BASE)).skipped
    assert judge(call(FUSION, BASE | {"inner_precise": 2})).skipped == {"argument-not-checked": "inner_precise"}


def test_other_layouts_are_skipped_not_held():
    outcome = judge(call(FUSION, BASE | {"input_layout": "BSH"}))
    assert not outcome.findings
    assert list(outcome.skipped) == ["remaining-rules"]


def test_the_result_is_as_wide_as_the_values():
    again = call(FUSION, BASE | {"query": {"result_of": 0, "index": 0}})
    assert found(call(FUSION, BASE), again) == ""
    assert found(call(FUSION, BASE | {"value": t(12, 2, 32)}), again) == "head-width-mismatch"


def test_the_statistics_have_eight_columns():
    assert returned(call(FUSION, BASE | {"query": t(12, 4, 64), "head_num": 4})) == (
        "bfloat16[12, 4, 64] float32[12, 4, 8] float32[12, 4, 8] bfloat16[0]"
    )
