import pytest

from tests.packs.calls import call, found, returned, t

APPLY = "torch_npu.npu_apply_rotary_pos_emb"
ANY_LAYOUT = {"chip": "950"}


def table(*shape, **more):
    return {"cos": t(*shape, **more), "sin": t(*shape, **more)}


def step(batch=1, tokens=6, width=128, **more):
    tensors = {"query": t(batch, tokens, 8, width, **more), "key": t(batch, tokens, 2, width, **more)}
    return tensors | table(batch, tokens, 1, width, **more)


STEP = step()
PACKED = {"query": t(6, 8, 128), "key": t(6, 2, 128), "layout": "TND"} | table(6, 1, 128)
HEADS_FIRST = {"query": t(2, 8, 6, 128), "key": t(2, 2, 6, 128), "layout": "BNSD"} | table(2, 1, 6, 128)
TOKENS_FIRST = step(6, 2) | table(6, 1, 1, 128) | {"layout": "SBND"}

CALLS = [
    *[(base, {}, "") for base in (STEP, PACKED, step(6, 1), step(width=64), step(dtype="float32"))],
    *[(base, ANY_LAYOUT, "") for base in (HEADS_FIRST, TOKENS_FIRST, step(tokens=0), step(width=1024))],
    *[(base, {}, "rotary-not-portable?") for base in (HEADS_FIRST, TOKENS_FIRST, step(tokens=0), step(width=96))],
    (STEP | {"layout": "BSH"}, {}, ""),
    (STEP | {"layout": "bnsd"}, {}, "layout-read-as-default?"),
    (STEP | {"rotary_mode": "neox"}, {}, "unknown-rotary-mode"),
    (STEP | {"rotary_mode": "interleave"}, {}, ""),
    (STEP | {"rotary_mode": "interleave"}, {"chip": "A2"}, "rotary-mode-not-portable?"),
    (PACKED | {"layout": "BSND"}, {}, "rank-mismatch"),
    (STEP | table(6, 128), {}, "rank-mismatch"),
    (STEP | {"sin": t(1, 5, 1, 128)}, {}, "shape-mismatch"),
    (STEP | table(1, 6, 1, 128, device="cpu"), {}, "tensor-not-on-npu"),
    (step(dtype="int8"), {}, "unsupported-dtype"),
    (STEP, {"chip": "310P"}, "unsupported-dtype"),
    (step(dtype="float16"), {"chip": "310P"}, ""),
    (STEP | table(1, 6, 1, 128, dtype="float32"), {}, "mixed-dtypes"),
    (STEP | table(1, 8, 1, 128), {}, "rotary-positions-mismatch"),
    (STEP | table(1, 6, 8, 128), {}, "rotary-positions-mismatch"),
    (STEP | table(2, 6, 1, 128), {}, "rotary-positions-mismatch"),
    (STEP | {"key": t(1, 5, 2, 128)}, {}, "rotary-positions-mismatch"),
    (STEP | {"key": t(1, 7, 2, 128)}, {}, "rotary-positions-mismatch"),
    *[(step(2) | {"key": t(batch, 6, 2, 128)}, {}, "rotary-positions-mismatch") for batch in (1, 3)],
    (step(3) | table(2, 6, 1, 128), {}, "rotary-positions-mismatch"),
    (TOKENS_FIRST | {"key": t(6, 3, 2, 128)}, ANY_LAYOUT, "rotary-positions-mismatch"),
    (step(6, 2) | {"layout": "SBND"}, {}, "rotary-not-portable?"),
    *[(STEP | {name: t(1, 6, 0, 128)}, {}, "rotary-not-portable?") for name in ("query", "key")],
    (STEP | {"key": t(1, 6, 2, 256)}, {}, "head-width-mismatch"),
    (STEP | table(1, 1, 6, 1, 128), {}, "rank-mismatch"),
    (step(width=7), ANY_LAYOUT, "rotary-head-size"),
    (step(width=1025) | table(1, 6, 1, 1024), ANY_LAYOUT, "rotary-head-size"),
    (step(width=8) | {"rotary_mode": "quarter"}, ANY_LAYOUT, ""),
    (STEP | {"rotary_mode": "quarter"}, {"chip": "A3"}, "rotary-mode-not-portable?"),
    (STEP | table(1, 6, 1, 64), {"torch-npu": "2.10.0"}, "rotary-not-portable?"),
    (step(width=256) | table(1, 6, 1, 64), {"cann": "9.1.0"}, "rotary-not-portable? rotary-width-mismatch"),
    (PACKED | table(8, 1, 128), {}, "rotary-positions-mismatch"),
    (HEADS_FIRST | table(2, 6, 1, 128), ANY_LAYOUT, "rotary-positions-mismatch"),
    (step(2) | table(1, 6, 1, 128), {}, "rotary-not-portable?"),
    (STEP | {"key": t(1, 6, 2, 64)}, {}, "head-width-mismatch"),
    (step(width=1026), ANY_LAYOUT, "rotary-head-size"),
    (step(width=6) | {"rotary_mode": "quarter"}, ANY_LAYOUT, "rotary-head-size"),
    (STEP | table(1, 6, 1, 64), {}, "rotary-width-mismatch"),
    (STEP | table(1, 6, 1, 64), {"cann": "9.1.0"}, "rotary-not-portable?"),
    (STEP | table(1, 6, 1, 32), {"cann": "9.1.0"}, "rotary-width-mismatch"),
    (STEP | table(1, 6, 1, 32), ANY_LAYOUT, ""),
    (STEP | table(1, 6, 1, 256), ANY_LAYOUT, "rotary-width-mismatch"),
]


@pytest.mark.parametrize(("kwargs", "versions", "rules"), CALLS)
def test_rules(kwargs, versions, rules):
    assert found(call(APPLY, kwargs), versions=versions) == rules


def test_the_results_describe_query_and_key():
    assert returned(call(APPLY, PACKED)) == "bfloat16[6, 8, 128] bfloat16[6, 2, 128]"
    swapped = {"query": {"result_of": 0, "index": 1}, "key": {"result_of": 0, "index": 0}}
    assert found(call(APPLY, STEP), call(APPLY, STEP | swapped)) == ""
    assert found(call(APPLY, STEP), call(APPLY, step(tokens=5) | swapped)) == "rotary-positions-mismatch"


@pytest.mark.parametrize(
    ("op", "kwargs", "chip", "rules"),
    [
        (APPLY, step(width=66), "950", ""),
        (APPLY, step(width=66) | {"rotary_mode": "quarter"}, "950", "rotary-head-size"),
    ],
)
def test_where_one_kind_of_call_ends(op, kwargs, chip, rules):
    assert found(call(op, kwargs), versions={"chip": chip} if chip else {}) == rules
