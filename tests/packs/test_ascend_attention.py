import pytest

from tests.packs.calls import altered, call, found, ints, judge, returned, t

FUSED, INCRE = "torch_npu.npu_fused_infer_attention_score", "torch_npu.npu_incre_flash_attention"
TILE = t(2048, 2048, dtype="int8")
FOUR_BIT_PAIRS = ("uint8", "int4", "uint4", "quint4x2", "float4_e2m1fn_x2")
HEADS = {"num_heads": 8, "num_key_value_heads": 2}


def kv(*shape, **more):
    return {"key": t(*shape, **more), "value": t(*shape, **more)}


PACKED = HEADS | kv(12, 2, 64) | {"query": t(12, 8, 64), "input_layout": "TND", "scale": 0.125}
PACKED |= {"actual_seq_lengths": [5, 12], "actual_seq_lengths_kv": [5, 12], "sparse_mode": 3, "atten_mask": TILE}
CACHE = kv(8, 128, 128) | {"block_table": ints([[1, 2], [3, -7]]), "block_size": 128}
PAGED = PACKED | CACHE | {"actual_seq_lengths_kv": [200, 9]}
DENSE = HEADS | kv(2, 2, 32, 64) | {"query": t(2, 8, 4, 64), "input_layout": "BNSD", "scale": 0.125}
MLA = PAGED | kv(8, 1, 128, 512) | {"query": t(12, 8, 512), "num_key_value_heads": 1}
MLA |= {"query_rope": t(12, 8, 64), "key_rope": t(8, 1, 128, 64)}
NZ = PAGED | kv(8, 2, 4, 128, 16)
UNBATCHED = DENSE | kv(2, 32, 64) | {"query": t(8, 4, 64), "input_layout": "NSD"}
FLAT = DENSE | kv(2, 32, 128) | {"query": t(2, 4, 512), "input_layout": "BSH"}
FLAT_ROPE = FLAT | kv(2, 32, 256) | {"query": t(2, 1, 1024), "query_rope": t(2, 1, 512), "key_rope": t(2, 32, 128)}


def mask(*shape, dtype="bool"):
    return {"atten_mask": t(*shape, dtype=dtype)}


def dense(rows=4, heads=8, kv_heads=2, width=64):
    tensors = {"query": t(2, heads, rows, width)} | kv(2, kv_heads, 32, width)
    return DENSE | tensors | {"num_heads": heads, "num_key_value_heads": kv_heads}


def packed(*ends, width=64, value_width=None):
    tensors = {"query": t(ends[-1], 8, width), "key": t(ends[-1], 2, width)}
    tensors |= {"value": t(ends[-1], 2, value_width or width)}
    return PACKED | tensors | {"actual_seq_lengths": list(ends), "actual_seq_lengths_kv": list(ends)}


def latent(rows=12, heads=8, kv_heads=1, block_size=128):
    cache = kv(8, kv_heads, block_size, 512) | {"key_rope": t(8, kv_heads, block_size, 64), "block_size": block_size}
    query = {"query": t(rows + 1, heads, 512), "query_rope": t(rows + 1, heads, 64), "num_heads": heads}
    lengths = {"actual_seq_lengths": [rows, rows + 1], "actual_seq_lengths_kv": [20, 1]}
    return MLA | cache | query | lengths | {"num_key_value_heads": kv_heads}


def shared_blocks(blocks):
    """The requests need 3 and 2 blocks."""
    table = {"block_table": ints([[0, 1, 2], [0, 1, 2]]), "actual_seq_lengths_kv": [257, 256]}
    return PAGED | kv(blocks, 128, 128) | table


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        *[(base, "") for base in (PACKED, PAGED, DENSE, MLA)],
        (PACKED | {"query": t(12, 512)}, "rank-mismatch"),
        (PACKED | kv(12, 128), "rank-mismatch"),
        (PAGED | {"value": t(8, 2, 128, 64)}, "rank-mismatch"),
        (PAGED | kv(8, 128), "rank-mismatch"),
        (PACKED | {"query": None}, "type-mismatch"),
        (PACKED | kv(12, 2, 64, dtype="float32") | {"query": t(12, 8, 64, dtype="float32")}, "unsupported-dtype"),
        (PACKED | {"num_heads": 0}, "head-count-mismatch"),
        (PACKED | {"num_key_value_heads": 4}, "head-count-mismatch"),
        (PACKED | {"num_key_value_heads": 0}, "head-count-mismatch"),
        (dense(heads=1, kv_heads=1), ""),
        (dense(heads=0), "head-count-mismatch"),
        (PAGED | {"num_key_value_heads": -2}, "head-width-mismatch heads-not-divisible packed-head-size?"),
        (PACKED | {"key": t(12, 2, 32)}, "head-width-mismatch"),
        (NZ, ""),
        (NZ | {"value": t(9, 2, 4, 128, 16)}, "key-value-mismatch"),
        (NZ | {"value": t(8, 2, 4, 64, 16)}, "key-value-mismatch"),
        (PAGED | kv(8, 128, 129), "head-count-mismatch"),
        (PAGED | kv(8, 128, 2, 64), "block-size-mismatch head-count-mismatch"),
        (PAGED | kv(8, 128, 16, dtype="int32") | {"antiquant_scale": t(2)}, ""),
        *[(PAGED | kv(8, 128, 64, dtype=pairs) | {"antiquant_scale": t(2)}, "") for pairs in FOUR_BIT_PAIRS],
        (dense(rows=1, width=512), ""),
        (dense(rows=1, width=513), "unsupported-head-size"),
        (DENSE | kv(2, 2, 32, 528) | {"query": t(2, 8, 4, 528)}, "unsupported-head-size"),
        (PACKED | {"actual_seq_lengths": None}, "lengths-missing"),
        (PACKED | {"actual_seq_lengths_kv": None}, "lengths-missing"),
        (DENSE | CACHE, "lengths-missing"),
        (DENSE | {"actual_seq_lengths_kv": [1.0, 2.0]}, "lengths-not-integers"),
        (
            DENSE | kv(3, 2, 32, 64) | {"query": t(3, 8, 4, 64), "actual_seq_lengths_kv": [9, 9]},
            "length-count-mismatch",
        ),
        (DENSE | {"actual_seq_lengths_kv": [-1, 9]}, "negative-length"),
        (DENSE | kv(1, 2, 32, 64), "batch-size-mismatch"),
        (dense(rows=2) | {"actual_seq_lengths": [3]}, "length-exceeds-axis"),
        (UNBATCHED | {"actual_seq_lengths_kv": [32, 33]}, ""),
        (UNBATCHED | {"actual_seq_lengths_kv": [33]}, "length-exceeds-axis"),
        (packed(0, 12), ""),
        (PACKED | {"actual_seq_lengths_kv": [-1, 12], "sparse_mode": 4}, "negative-length"),
        (PACKED | {"actual_seq_lengths_kv": [5, 12, 12]}, "length-count-mismatch"),
        (PACKED | {"query": t(11, 8, 64)}, "query-length-mismatch"),
        (PACKED | kv(11, 2, 64), "kv-length-mismatch"),
        (PACKED | {"actual_seq_lengths": []}, "lengths-missing"),
        (PACKED | {"actual_seq_lengths": 12}, "lengths-not-integers"),
        (PACKED | {"actual_seq_lengths_kv": [5.0, 12.0]}, "lengths-not-integers"),
        (PACKED | {"actual_seq_lengths_kv": ints([[5, 12]])}, "lengths-not-integers"),
        (PACKED | {"actual_seq_lengths": [-1, 12], "sparse_mode": 4}, "negative-length"),
        (PACKED | {"actual_seq_lengths_kv": [13, 12], "sparse_mode": 4}, "lengths-not-cumulative"),
        (PACKED | {"actual_seq_lengths": [5, 5, 12], "actual_seq_lengths_kv": [5, 5, 12]}, ""),
        (PACKED | {"value": t(16, 2, 64)}, "key-value-mismatch"),
        (PACKED | kv(2, 12, 64) | {"query": t(8, 12, 64), "input_layout": "NTD_TND"}, ""),
        (PACKED | kv(2, 16, 64) | {"query": t(8, 12, 64), "input_layout": "NTD"}, "kv-length-mismatch"),
        (DENSE | kv(2, 32, 64) | {"query": t(8, 4, 64), "input_layout": "NSD", "actual_seq_lengths_kv": [32]}, ""),
        (DENSE | {"actual_seq_lengths": [4, 5]}, "length-exceeds-axis"),
        (DENSE | {"actual_seq_lengths_kv": [33]}, "length-exceeds-axis"),
        (DENSE | {"actual_seq_lengths_kv": [32, 0, 999]}, ""),
        (DENSE | {"actual_seq_lengths": [9, 9], "query": t(2, 8, 1, 64), "sparse_mode": 7}, ""),
        (PAGED | {"actual_seq_lengths_kv": [200, -1]}, "negative-length"),
        (PAGED | {"actual_seq_lengths_kv": [257, 9]}, "block-table-too-narrow"),
        (PAGED | {"actual_seq_lengths_kv": [256, 128]}, ""),
        (PAGED | {"actual_seq_lengths_kv": [256, 129]}, "block-id-out-of-range"),
        (PAGED | {"actual_seq_lengths_kv": [129]}, "block-id-out-of-range per-request-surplus?"),
        (PAGED | {"actual_seq_lengths_kv": [9, 9, 999]}, "per-request-surplus?"),
        (PAGED | {"block_table": ints([1, 2])}, "shape-mismatch"),
        (PAGED | {"block_table": t(2, 0, dtype="int32"), "actual_seq_lengths_kv": [0, 0]}, "block-table-empty"),
        (PAGED | {"block_size": 0}, "block-size-mismatch"),
        (PAGED | kv(8, 256, 128), "block-size-mismatch"),
        (PAGED | kv(8, 0, 128) | {"block_size": 0}, "block-size-mismatch"),
        (packed(12) | CACHE | {"block_table": ints([[1]])}, ""),
        (DENSE | CACHE | {"actual_seq_lengths_kv": [9]}, ""),
        (PAGED | kv(8, 1024, 128) | {"block_size": 1024}, "block-size-not-portable?"),
        (PAGED | kv(8, 1040, 128) | {"block_size": 1040}, "block-size-not-portable? unsupported-block-size"),
        (PAGED | kv(8, 16, 128) | {"block_size": 16, "actual_seq_lengths_kv": [20, 9]}, "block-size-not-portable?"),
        (latent(block_size=16), ""),
        (latent(block_size=32), "block-size-not-portable?"),
        (shared_blocks(5), ""),
        (shared_blocks(4), "cache-smaller-than-batch?"),
        (PAGED | kv(8, 256, 128) | {"block_size": 256}, "block-size-not-portable?"),
        (PAGED | kv(8, 2048, 128) | {"block_size": 2048}, "block-size-not-portable? unsupported-block-size"),
        (
            PAGED | kv(8, 112, 128, dtype="int8") | {"block_size": 112, "antiquant_scale": t(2)},
            "block-size-not-portable? unsupported-block-size",
        ),
        (PAGED | kv(2, 128, 128) | {"block_table": ints([[0, 1], [0, 1]])}, "cache-smaller-than-batch?"),
        (PACKED | {"sparse_mode": 5}, "unknown-sparse-mode"),
        (PACKED | {"atten_mask": None}, "mask-missing"),
        *[(DENSE | {"sparse_mode": mode}, "mask-missing") for mode in (1, 2, 4)],
        *[(DENSE | mask(4, 32) | {"sparse_mode": mode}, "mask-not-2048") for mode in (2, 4)],
        *[(base | {"sparse_mode": 5}, "unknown-sparse-mode") for base in (dense(rows=2), packed(1), FLAT_ROPE)],
        (PACKED | mask(1, 2048, 2048, dtype="uint8"), ""),
        (DENSE | mask(2, 1, 4, 32) | {"sparse_mode": 1}, ""),
        (DENSE | mask(2, 1, 4, 31) | {"sparse_mode": 1}, "mask-shape"),
        (DENSE | mask(1, 2, 1, 4, 32), "mask-shape"),
        (dense(rows=1) | mask(32), "mask-shape"),
        (dense(rows=2) | mask(1, 32), "mask-shape"),
        (DENSE | mask(4, 20) | {"actual_seq_lengths_kv": [20]}, ""),
        (PACKED | mask(4, 4) | {"sparse_mode": 1}, "packed-sparse-mode?"),
        (PACKED | {"atten_mask": t(2048, 2048, dtype="float32")}, "mask-dtype"),
        (PACKED | {"atten_mask": t(1, 1, 2048, 2048)}, "mask-is-floating?"),
        (DENSE | {"atten_mask": t(3, 32, dtype="bool")}, "mask-shape"),
        (DENSE | {"atten_mask": t(32, dtype="bool")}, "mask-shape"),
        (DENSE | {"atten_mask": t(4, 20, dtype="bool"), "actual_seq_lengths_kv": [20, 3]}, ""),
        (DENSE | {"atten_mask": t(4, 20, dtype="bool"), "actual_seq_lengths_kv": [21, 3]}, "mask-shape"),
        (MLA | {"query_rope": None}, "rope-unpaired"),
        (MLA | {"key_rope": None}, "rope-unpaired"),
        (FLAT_ROPE, ""),
        *[(latent(heads=heads), "") for heads in (1, 2, 4, 16, 32, 64, 128)],
        (latent(heads=3), "mla-head-count"),
        (latent(kv_heads=2), "mla-head-count"),
        (latent(rows=16), ""),
        (latent(rows=17), "mla-query-too-long?"),
        (packed(12, width=256), ""),
        (packed(12, width=192, value_width=128), ""),
        *[(packed(12, width=width, value_width=128), "packed-head-size?") for width in (64, 256)],
        (packed(1, width=257), "packed-head-size?"),
        (MLA | {"query_rope": t(16, 8, 64)}, "rope-shape"),
        (MLA | {"key_rope": t(8, 1, 128, 32)}, "rope-shape"),
        (MLA | kv(8, 1, 128, 256) | {"query": t(12, 8, 256)}, "unsupported-head-size"),
        (PACKED | kv(12, 2, 512) | {"query": t(12, 8, 512)}, "packed-head-size?"),
        (PACKED | {"sparse_mode": 0}, "packed-sparse-mode?"),
        (PACKED | {"sparse_mode": 2}, "packed-sparse-mode?"),
        (PACKED | {"actual_seq_lengths_kv": [4, 12]}, "query-longer-than-keys?"),
        (PACKED | {"sparse_mode": 4, "pre_tokens": -2, "next_tokens": 1}, "empty-band?"),
        (PACKED | {"sparse_mode": 4, "pre_tokens": -2, "next_tokens": 2}, ""),
        *[(base, "") for base in (dense(heads=128), dense(heads=256, kv_heads=4), dense(rows=2**20))],
        *[(base, "documented-limit?") for base in (dense(heads=257, kv_heads=257), dense(rows=2**20 + 1))],
        (packed(*range(4096)), ""),
        (packed(*range(4097)), "documented-limit?"),
        (dense(rows=1, width=72), ""),
        (dense(rows=2, width=72), "documented-limit?"),
        *[(PACKED | {"out": [t(12, 8, 64)] * count}, "output-mismatch") for count in (1, 3)],
        (PACKED | {"query": t(12, 130, 64), "num_heads": 130}, "documented-limit?"),
        (PACKED | kv(12, 2, 72) | {"query": t(12, 8, 72)}, "documented-limit?"),
        (PACKED | {"scale": 1.0}, "scale-not-set?"),
        (PACKED | {"out": [t(12, 8, 64), t(1)], "softmax_lse_flag": True}, "output-mismatch"),
        (PACKED | {"scale_value": 0.125}, "unknown-argument"),
        (PACKED | {"block_tables": None}, "unknown-argument?"),
        (PACKED | {"from_a_newer_release": 1}, ""),
    ],
)
def test_fused(kwargs, rules):
    assert found(call(FUSED, kwargs)) == rules


@pytest.mark.parametrize(
    ("layout", "shape"), [("BNSD", (2, 8, 4, 32)), ("BNSD_BSND", (2, 4, 8, 32)), ("BNSD_NBSD", (8, 2, 4, 32))]
)
def test_the_result_has_the_output_layout_and_the_width_of_the_values(layout, shape):
    kwargs = DENSE | {"value": t(2, 2, 32, 32), "input_layout": layout, "softmax_lse_flag": True}
    assert found(call(FUSED, kwargs | {"out": [t(*shape), t(2, 8, 4, 1)]})) == ""
    again = kwargs | {"out": [{"result_of": 0, "index": 0}, {"result_of": 0, "index": 1}]}
    assert found(call(FUSED, kwargs), call(FUSED, again)) == ""


@pytest.mark.parametrize(
    ("kwargs", "result"),
    [
        (PACKED, "bfloat16[12, 8, 64] float32[0]"),
        (PACKED | {"input_layout": "TND_NTD", "softmax_lse_flag": True}, "bfloat16[8, 12, 64] float32[12, 8, 1]"),
        (UNBATCHED | {"softmax_lse_flag": True}, "bfloat16[8, 4, 64] float32[1, 8, 4, 1]"),
        (FLAT, "bfloat16[2, 4, 512] float32[0]"),
        (PACKED | {"quant_scale2": t(1)}, "int8[12, 8, 64] float32[0]"),
        (altered(PACKED, "query", dtype="int8") | {"dequant_scale1": t(1)}, "float16[12, 8, 64] float32[0]"),
        (altered(MLA, "query", dtype="int8") | {"dequant_scale1": t(1)}, "bfloat16[12, 8, 512] float32[0]"),
    ],
)
def test_results(kwargs, result):
    assert returned(call(FUSED, kwargs)) == result


DECODE = HEADS | kv(2, 32, 128) | {"query": t(2, 1, 512), "scale_value": 0.125}
PAGED_DECODE = DECODE | CACHE | {"actual_seq_lengths": [200, 9]}


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        (DECODE, ""),
        (PAGED_DECODE, ""),
        (DECODE | kv(2, 32, 2, 64) | {"query": t(2, 1, 8, 64), "input_layout": "BSND"}, ""),
        (DECODE | kv(2, 2, 32, 64) | {"query": t(2, 8, 1, 64), "input_layout": "BNSD"}, ""),
        (DECODE | kv(2, 32, 128, dtype="int8"), "mixed-dtypes"),
        (DECODE | kv(2, 32, 128, dtype="int8") | {"antiquant_scale": t(2)}, ""),
        (DECODE | kv(2, 32, 64), "head-width-mismatch"),
        (DECODE | {"query": t(2, 1, 128 * 64), "num_heads": 128}, ""),
        (DECODE | {"value": t(2, 32, 64)}, "not-plain-decode?"),
        (PAGED_DECODE | kv(8, 512, 128) | {"block_size": 512}, ""),
        (PAGED_DECODE | kv(8, 528, 128) | {"block_size": 528}, "unsupported-block-size"),
        (DECODE | mask(2, 32, dtype="float32"), "mask-dtype"),
        (DECODE | mask(3, 32), "mask-shape"),
        (PAGED_DECODE | mask(2, 383) | {"block_table": t(2, 3, dtype="int32")}, "mask-shape"),
        (DECODE | {"input_layout": "TND"}, "unknown-layout"),
        (DECODE | kv(3, 32, 128), "batch-size-mismatch"),
        (DECODE | {"actual_seq_lengths": [33, 1]}, "length-exceeds-axis"),
        (PAGED_DECODE | kv(8, 1024, 128) | {"block_size": 1024}, "unsupported-block-size"),
        (PAGED_DECODE | kv(8, 2, 128, 64), "cache-form"),
        (DECODE | {"atten_mask": t(1, 1, 1, 32, dtype="bool")}, "mask-shape"),
        (DECODE | {"atten_mask": t(2, 1, 1, 31, dtype="bool")}, "mask-shape"),
        (PAGED_DECODE | {"atten_mask": t(2, 1, 200, dtype="bool")}, "mask-shape"),
        (PAGED_DECODE | {"atten_mask": t(2, 1, 256, dtype="bool")}, ""),
        (DECODE | {"query": t(2, 1, 130 * 64), "num_heads": 130}, "head-group-too-large"),
        (DECODE | {"query": t(2, 2, 512)}, "not-plain-decode?"),
        (DECODE | {"actual_seq_lengths_kv": [3, 3]}, "unknown-argument"),
    ],
)
def test_incremental(kwargs, rules):
    assert found(call(INCRE, kwargs)) == rules


def test_only_lengths_are_frozen_by_capture():
    assert found(call(INCRE, DECODE, capturing=True)) == ""
    assert found(call(INCRE, PAGED_DECODE, capturing=True)) == "lengths-frozen-in-graph"


@pytest.mark.parametrize(
    ("chip", "rules"), [("A3", ""), ("950", "unsupported-on-chip"), ("310P", "unsupported-on-chip")]
)
def test_chips(chip, rules):
    assert found(call(INCRE, DECODE), versions={"chip": chip}) == rules


@pytest.mark.parametrize(
    ("batch", "keys", "rules"), [(256, 65536, ""), (257, 32, "unsupported-on-chip"), (2, 65537, "unsupported-on-chip")]
)
def test_310p_bounds_the_requests_and_the_keys(batch, keys, rules):
    tensors = kv(batch, keys, 128, dtype="float16") | {"query": t(batch, 1, 512, dtype="float16")}
    assert found(call(INCRE, DECODE | tensors), versions={"chip": "310P"}) == rules


def test_the_incremental_result_is_shaped_like_the_query():
    assert returned(call(INCRE, DECODE)) == "bfloat16[2, 1, 512]"


@pytest.mark.parametrize(("op", "scale"), [(FUSED, "scale"), (INCRE, "scale_value")])
def test_the_default_is_one_head(op, scale):
    assert found(call(op, kv(2, 32, 63) | {"query": t(2, 1, 63), scale: 0.125})) == ""


def test_a_block_table_without_values_is_skipped_not_held():
    assert list(judge(call(FUSED, PAGED | {"block_table": t(2, 2, dtype="int32")})).skipped) == [
        "block-id-out-of-range",
        "mask-not-causal",
    ]


@pytest.mark.parametrize(
    ("op", "kwargs", "chip", "rules"),
    [
        (FUSED, NZ | {"value": t(8, 2, 2, 128, 16)}, None, "packed-head-size?"),
        (FUSED, DENSE | mask(4, 31) | {"actual_seq_lengths_kv": []}, None, "mask-shape"),
        (FUSED, PAGED | {"actual_seq_lengths_kv": [200, 9, 0]}, None, "per-request-surplus?"),
        (FUSED, DENSE | {"actual_seq_lengths": [], "actual_seq_lengths_kv": []}, None, ""),
        (INCRE, DECODE | {"actual_seq_lengths": []}, None, ""),
        (INCRE, PAGED_DECODE | {"actual_seq_lengths": []}, None, "length-count-mismatch"),
        (
            FUSED,
            packed(2, 5, 12) | CACHE | {"block_table": ints([[1], [2], [3]]), "actual_seq_lengths_kv": [9, 9]},
            None,
            "length-count-mismatch",
        ),
        (FUSED, PACKED | {"pre_tokens": -3, "next_tokens": 2}, None, ""),
        (FUSED, dense(rows=1) | mask(0, 32), None, ""),
        (
            INCRE,
            PAGED_DECODE
            | kv(70000, 16, 128, dtype="float16")
            | {"query": t(2, 1, 512, dtype="float16"), "block_size": 16, "actual_seq_lengths": [20, 9]},
            "310P",
            "",
        ),
    ],
)
def test_where_one_kind_of_call_ends(op, kwargs, chip, rules):
    assert found(call(op, kwargs), versions={"chip": chip} if chip else {}) == rules
