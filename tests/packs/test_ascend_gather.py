import pytest

from tests.packs.calls import altered, call, found, ints, judge, returned, t

GATHER, LOAD = "torch_npu.npu_gather_pa_kv_cache", "torch_npu.atb.npu_paged_cache_load"
CACHES = {"key_cache": t(8, 128, 1, 512), "value_cache": t(8, 128, 1, 64)}
TABLE = ints([[1, 2], [3, -1]])


def buffers(tokens):
    return {"key": t(tokens, 1, 512), "value": t(tokens, 1, 64)}


GATHERED = CACHES | {"block_tables": TABLE, "seq_lens": ints([200, 9])} | buffers(209)
ALLOCATED = CACHES | {"block_table": TABLE, "context_lens": ints([200, 9])}
LOADED = ALLOCATED | buffers(209)
UNREAD = {"block_tables": t(2, 2, dtype="int32"), "seq_lens": t(2, dtype="int32"), "seq_offset": t(2, dtype="int32")}
CHUNK = GATHERED | {"seq_lens": ints([128, 0]), "seq_offset": ints([128, 512])}
ONE_ROW = GATHERED | {"block_tables": ints([[1, 2]]), "seq_lens": ints([200]), "seq_offset": ints([0, -1])}
INT8_KEYS = {"key_cache": t(8, 128, 1, 512, dtype="int8"), "key": t(209, 1, 512, dtype="int8")}


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        *[(GATHERED | change, "") for change in ({}, UNREAD, CHUNK, INT8_KEYS, buffers(256))],
        (GATHERED | {"seq_lens": ints([0, 200, 209]), "is_seq_lens_cumsum": True}, ""),
        (GATHERED | {"seq_lens": ints([200, 209]), "is_seq_lens_cumsum": True}, "length-count-mismatch"),
        (GATHERED | {"seq_lens": ints([0, 200, 9]), "is_seq_lens_cumsum": True}, "lengths-not-cumulative"),
        (GATHERED | {"seq_lens": ints([200])}, "length-count-mismatch"),
        (GATHERED | {"seq_lens": ints([200, 9, 999])}, "gather-lengths-without-rows?"),
        (GATHERED | {"seq_lens": ints([200, -1])}, "negative-length"),
        (GATHERED | {"seq_lens": ints([200, 9], "int64")}, "gather-index-not-portable?"),
        (GATHERED | {"seq_lens": ints([200, 9], "int16")}, "index-dtype"),
        (GATHERED | {"seq_lens": ints([200, 9], device="cpu")}, "tensor-not-on-npu"),
        (GATHERED | {"seq_lens": ints([257, 0])} | buffers(257), "block-table-too-narrow"),
        (GATHERED | {"seq_lens": ints([0, 129])}, "block-id-out-of-range"),
        (GATHERED | {"block_tables": t(2, 0, dtype="int32"), "seq_lens": ints([0, 0])}, "gather-without-requests?"),
        (GATHERED | buffers(208), "gather-buffer-too-short"),
        (GATHERED | {"key": t(208, 1, 512)}, "gather-buffer-too-short"),
        (GATHERED | {"value": t(208, 1, 64)}, "gather-buffer-too-short"),
        (ONE_ROW, ""),
        (ONE_ROW | {"block_tables": ints([[1]]), "seq_lens": ints([128])}, ""),
        (GATHERED | {"block_tables": ints([[1, 8], [3, 0]])}, "block-id-out-of-range"),
        (GATHERED | {"seq_lens": ints([0, 200, 209, 0]), "is_seq_lens_cumsum": True}, "gather-lengths-without-rows?"),
        *[(altered(CHUNK, name, dtype="int16"), "index-dtype") for name in ("block_tables", "seq_offset")],
        (GATHERED | {"key_cache": t(8, 0, 1, 512), "value_cache": t(8, 0, 1, 64)}, "unsupported-block-size"),
        (CHUNK | {"seq_offset": ints([-1, 0])}, "gather-offset-inside-block? negative-length"),
        (GATHERED | {"value": t(209, 1, 512)}, "gather-buffer-shape"),
        (GATHERED | {"key_cache": INT8_KEYS["key_cache"]}, "gather-buffer-shape"),
        (GATHERED | {"value_cache": t(8, 64, 1, 64)}, "key-value-mismatch"),
        (GATHERED | {"key_cache": t(8, 128, 512)}, "rank-mismatch"),
        (GATHERED | {"key": t(209, 512), "value": t(209, 64)}, ""),
        (CHUNK | {"seq_lens": ints([129, 0])}, "block-table-too-narrow"),
        (CHUNK | {"seq_offset": ints([130, 0])}, "gather-offset-inside-block?"),
        (CHUNK | {"seq_offset": ints([-128, 0])}, "negative-length"),
        (CHUNK | {"seq_offset": ints([0])}, "length-count-mismatch"),
    ],
)
def test_gather(kwargs, rules):
    assert found(call(GATHER, kwargs)) == rules


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        *[(base, "") for base in (ALLOCATED, LOADED, LOADED | INT8_KEYS, LOADED | {"seq_starts": ints([0, 128])})],
        (ALLOCATED | {"context_lens": t(2, dtype="int32")}, ""),
        (LOADED | {"context_lens": ints([0, 200, 209]), "cumsum": True}, ""),
        (LOADED | {"context_lens": ints([200, 9, 0])}, "length-count-mismatch"),
        (LOADED | {"seq_starts": ints([0, 0, 0])}, "length-count-mismatch"),
        (LOADED | {"value": None}, "gather-buffer-missing"),
        (LOADED | {"key": None}, "gather-buffer-missing"),
        *[(LOADED | {name: ints([0])}, "length-count-mismatch") for name in ("context_lens", "seq_starts")],
        (LOADED | {"block_table": ints([[1, 2, 0], [8, 0, 0]])}, "block-id-out-of-range"),
        (LOADED | {"key": t(256, 1, 512)}, "key-value-mismatch"),
        (LOADED | {"key": t(209, 1, 64)}, "gather-buffer-shape"),
        (ALLOCATED | {"value_cache": t(9, 128, 1, 64)}, "key-value-mismatch"),
        (ALLOCATED | {"key_cache": t(8, 128, 1, 8)}, "cache-token-unaligned"),
        (LOADED | {"value": t(256, 1, 64)}, "key-value-mismatch"),
        (LOADED | buffers(208), "gather-buffer-too-short"),
        (LOADED | {"context_lens": t(2, dtype="int32"), "value": t(209, 2, 32)}, "gather-buffer-shape"),
        (ALLOCATED | {"value_cache": t(8, 128, 1, 16)}, ""),
        (ALLOCATED | {"value_cache": t(8, 128, 1, 8)}, "cache-token-unaligned"),
        (ALLOCATED | {"value_cache": t(8, 128, 1, 64, dtype="float32")}, "mixed-dtypes unsupported-dtype"),
    ],
)
def test_load(kwargs, rules):
    assert found(call(LOAD, kwargs)) == rules


def test_lengths_that_cannot_be_read_are_skipped():
    assert "gather-buffer-too-short" in judge(call(GATHER, GATHERED | UNREAD)).skipped


def test_allocated_buffers_have_a_row_for_each_token():
    again = LOADED | {"key": {"result_of": 0, "index": 0}, "value": {"result_of": 0, "index": 1}}
    assert found(call(LOAD, ALLOCATED), call(LOAD, again)) == ""
    assert found(call(LOAD, ALLOCATED), call(LOAD, again | {"context_lens": ints([200, 10])})) != ""


def test_given_buffers_are_returned_whole():
    assert returned(call(LOAD, LOADED | buffers(256))) == "bfloat16[256, 1, 512] bfloat16[256, 1, 64]"


@pytest.mark.parametrize(
    ("op", "kwargs", "chip", "rules"),
    [
        (GATHER, altered(GATHERED, "seq_lens", "block_tables", dtype="int64"), "950", ""),
        (LOAD, LOADED | {"key": t(209, 512), "value": t(209, 64)}, None, ""),
    ],
)
def test_where_one_kind_of_call_ends(op, kwargs, chip, rules):
    assert found(call(op, kwargs), versions={"chip": chip} if chip else {}) == rules
