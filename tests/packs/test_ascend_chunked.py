import pytest

from tests.packs.calls import altered, call, found, ints, t

SPLITFUSE, QLENS = "torch_npu._npu_paged_attention_splitfuse", "torch_npu._npu_flash_attention_qlens"


def host(values, dtype="int32"):
    return ints(values, dtype, device="cpu")


def rows(*shape, **more):
    return {"query": t(*shape, **more), "out": t(*shape, **more)}


def caches(*shape, **more):
    return {"key_cache": t(*shape, **more), "value_cache": t(*shape, **more)}


BASE = rows(13, 8, 128) | caches(8, 128, 2, 128) | {"block_table": ints([[1, 2], [3, -1]])}
BASE |= {"num_kv_heads": 2, "num_heads": 8, "scale_value": 0.088}
CHUNKS = BASE | {"mask": t(13, 201), "seq_len": host([1, 12]), "context_lens": host([201, 12])}
ON_310P = CHUNKS | rows(13, 8, 128, dtype="float16") | caches(8, 16, 128, 16, dtype="float16")
ON_310P |= {"mask": t(1, 16, 16, 16, dtype="float16"), "context_lens": t(2, dtype="int32")}
PREFIX = BASE | {"mask": t(128, 128), "seq_len": host([1, 12]), "context_lens": host([129, 12])}


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        *[(base, "") for base in (CHUNKS, ON_310P)],
        (CHUNKS | {"block_table": t(256, 2, dtype="int32")}, ""),
        (CHUNKS | {"block_table": ints([[1, 2]])}, "block-table-rows"),
        (CHUNKS | {"num_kv_heads": 8, "num_heads": 2}, "heads-not-divisible"),
        (CHUNKS | {"context_lens": host([201])}, "length-count-mismatch"),
        (CHUNKS | {"seq_len": ints([1, 12])}, "lengths-on-device"),
        (CHUNKS | {"context_lens": ints([201, 12])}, "lengths-on-device"),
        (ON_310P | {"seq_len": ints([1, 12])}, "lengths-on-device"),
        (CHUNKS | rows(16, 8, 128), "chunk-rows-padded?"),
        (ON_310P | rows(16, 8, 128, dtype="float16"), "chunk-rows-padded?"),
        (CHUNKS | rows(12, 8, 128), "lengths-exceed-rows"),
        *[(CHUNKS | {name: t(12, 8, 128)}, "lengths-exceed-rows too-few-decode-rows?") for name in ("query", "out")],
        (CHUNKS | caches(8, 128, 8, 128) | {"num_kv_heads": 0}, ""),
        (CHUNKS | {"seq_len": host([14, -1]), "mask": t(201, 201)}, "negative-length"),
        (CHUNKS | {"mask": t(11, 201)}, "chunk-mask-rows? mask-shorter-than-request"),
        (CHUNKS | {"seq_len": host([13, 0])}, ""),
        (CHUNKS | {"context_lens": host([200, 0])}, "context-shorter-than-chunk?"),
        (CHUNKS | {"mask": t(13, 201, dtype="int8")}, "mask-not-query-dtype"),
        (CHUNKS | {"mask": t(13, 200)}, "mask-shorter-than-request"),
        (CHUNKS | {"mask": t(12, 201)}, "chunk-mask-rows?"),
        (CHUNKS | {"mask": t(12, 12), "context_lens": host([12, 12])}, ""),
        (CHUNKS | {"mask": t(201)}, "rank-mismatch"),
    ],
)
def test_splitfuse(kwargs, rules):
    assert found(call(SPLITFUSE, kwargs)) == rules


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        *[(PREFIX | change, "") for change in ({}, rows(16, 8, 128), rows(13, 1024), caches(8, 128, 256))],
        (PREFIX | {"seq_len": host([1, 12], "uint32"), "context_lens": host([129, 12], "uint32")}, ""),
        (PREFIX | {"seq_len": host([1, 12], "int64")}, "index-dtype"),
        (altered(PREFIX, "seq_len", "context_lens", dtype="int64"), "index-dtype"),
        (altered(PREFIX, "seq_len", dtype="uint32"), "index-dtype"),
        (altered(PREFIX, "seq_len", device="npu:0"), "lengths-on-device"),
        (PREFIX | caches(1, 8, 128, 2, 128), "rank-mismatch"),
        (PREFIX | caches(8, 128, 2, 128, dtype="float16"), "mixed-dtypes"),
        (PREFIX | caches(8, 128, 8, 128) | {"num_kv_heads": 0}, ""),
        (PREFIX | caches(8, 128, 3, 128) | {"num_kv_heads": 3}, "heads-not-divisible"),
        (PREFIX | {"num_kv_heads": 1}, "head-count-mismatch"),
        (PREFIX | rows(13, 8, 64), "head-width-mismatch"),
        (PREFIX | caches(8, 128, 2, 80) | rows(13, 8, 80), ""),
        (PREFIX | caches(8, 129, 2, 128), "unsupported-block-size"),
        (altered(PREFIX, "out", stride=[2048, 128, 1]), "written-tensor-strided"),
        *[(PREFIX | {"seq_len": host(given)}, "prefix-batch-mismatch") for given in ([1], [1, 12, 0])],
        (PREFIX | {"block_table": ints([[1, 2]])}, "prefix-batch-mismatch"),
        (PREFIX | {"seq_len": host([1, 0]), "context_lens": host([129, 0])}, ""),
        (PREFIX | {"seq_len": host([1, -1]), "context_lens": host([129, 127])}, "negative-length"),
        (PREFIX | {"context_lens": host([129, -1])}, "context-shorter-than-chunk? negative-length prefix-not-aligned"),
        (PREFIX | {"block_table": ints([[1, 8], [3, 0]])}, "block-id-out-of-range"),
        (PREFIX | rows(1, 13, 8, 128), "rank-mismatch"),
        (PREFIX | {"num_kv_heads": 4}, "head-count-mismatch"),
        (PREFIX | rows(13, 1023), "head-count-mismatch"),
        (PREFIX | caches(8, 128, 2, 64), "head-width-mismatch"),
        (PREFIX | caches(8, 128, 2, 72) | rows(13, 8, 72), "unsupported-head-size"),
        (PREFIX | caches(8, 128, 2, 256) | rows(13, 8, 256), "unsupported-block-size unsupported-head-size"),
        (PREFIX | caches(8, 256, 2, 128), "unsupported-block-size"),
        (PREFIX | {"value_cache": t(4, 128, 2, 128)}, "key-value-mismatch"),
        (PREFIX | {"mask": t(2048, 2048)}, "mask-not-128"),
        (PREFIX | {"mask": t(128, 128, dtype="bool")}, "mask-not-query-dtype"),
        (PREFIX | {"out": t(13, 1024)}, "output-mismatch"),
        (PREFIX | {"context_lens": ints([129, 12])}, "lengths-on-device"),
        (PREFIX | {"block_table": t(3, 2, dtype="int32")}, "prefix-batch-mismatch"),
        (PREFIX | {"context_lens": host([129, 12, 0])}, "prefix-batch-mismatch"),
        (PREFIX | rows(12, 8, 128), "lengths-exceed-rows"),
        (PREFIX | {"context_lens": host([257, 12])}, "block-table-too-narrow"),
        (PREFIX | {"context_lens": host([129, 140])}, "block-id-out-of-range"),
        (PREFIX | {"context_lens": host([65, 76])}, "prefix-not-aligned"),
    ],
)
def test_qlens(kwargs, rules):
    assert found(call(QLENS, kwargs)) == rules


def test_310p():
    chip = {"chip": "310P"}
    assert found(call(SPLITFUSE, ON_310P), versions=chip) == ""
    assert found(call(SPLITFUSE, ON_310P | {"seq_len": host([13, 0])}), versions=chip) == "request-without-queries"
    assert found(call(QLENS, PREFIX), versions=chip) == "unsupported-on-chip"


def test_950_has_no_prefix_kernel():
    assert found(call(QLENS, PREFIX), versions={"chip": "950"}) == "unsupported-on-chip"


@pytest.mark.parametrize(
    ("op", "kwargs", "chip", "rules"),
    [
        (QLENS, altered(PREFIX, "seq_len", dtype="int64"), None, "index-dtype"),
        (QLENS, altered(PREFIX, "context_lens", dtype="int64"), None, "index-dtype"),
    ],
)
def test_where_one_kind_of_call_ends(op, kwargs, chip, rules):
    assert found(call(op, kwargs), versions={"chip": chip} if chip else {}) == rules
