import pytest

from tests.packs.calls import call, found, ints, judge, t

FUSED, INCRE = "torch_npu.npu_fused_infer_attention_score", "torch_npu.npu_incre_flash_attention"
TILE = t(2048, 2048, dtype="int8")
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
        (PAGED | kv(8, 128, 129), "head-count-mismatch"),
        (PAGED | kv(8, 128, 2, 64), "block-size-mismatch head-count-mismatch"),
        (PAGED | kv(8, 128, 16, dtype="int32") | {"antiquant_scale": t(2)}, ""),
        (DENSE | kv(2, 2, 32, 528) | {"query": t(2, 8, 4, 528)}, "unsupported-head-size"),
        (PACKED | {"actual_seq_lengths": None}, "lengths-missing"),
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
        (PAGED | kv(8, 256, 128) | {"block_size": 256}, "block-size-not-portable?"),
        (PAGED | kv(8, 2048, 128) | {"block_size": 2048}, "block-size-not-portable? unsupported-block-size"),
        (
            PAGED | kv(8, 112, 128, dtype="int8") | {"block_size": 112, "antiquant_scale": t(2)},
            "block-size-not-portable? unsupported-block-size",
        ),
        (PAGED | kv(2, 128, 128) | {"block_table": ints([[0, 1], [0, 1]])}, "cache-smaller-than-batch?"),
        (PACKED | {"sparse_mode": 5}, "unknown-sparse-mode"),
        (PACKED | {"atten_mask": None}, "mask-missing"),
        (PACKED | {"atten_mask": t(2048, 2048, dtype="float32")}, "mask-dtype"),
        (PACKED | {"atten_mask": t(1, 1, 2048, 2048)}, "mask-is-floating?"),
        (DENSE | {"atten_mask": t(3, 32, dtype="bool")}, "mask-shape"),
        (DENSE | {"atten_mask": t(32, dtype="bool")}, "mask-shape"),
        (DENSE | {"atten_mask": t(4, 20, dtype="bool"), "actual_seq_lengths_kv": [20, 3]}, ""),
        (DENSE | {"atten_mask": t(4, 20, dtype="bool"), "actual_seq_lengths_kv": [21, 3]}, "mask-shape"),
        (MLA | {"query_rope": None}, "rope-unpaired"),
        (MLA | {"query_rope": t(16, 8, 64)}, "rope-shape"),
        (MLA | {"key_rope": t(8, 1, 128, 32)}, "rope-shape"),
        (MLA | kv(8, 1, 128, 256) | {"query": t(12, 8, 256)}, "unsupported-head-size"),
        (PACKED | kv(12, 2, 512) | {"query": t(12, 8, 512)}, "packed-head-size?"),
        (PACKED | {"sparse_mode": 0}, "packed-sparse-mode?"),
        (PACKED | {"sparse_mode": 2}, "packed-sparse-mode?"),
        (PACKED | {"actual_seq_lengths_kv": [4, 12]}, "query-longer-than-keys?"),
        (PACKED | {"sparse_mode": 4, "pre_tokens": -2, "next_tokens": 1}, "empty-band?"),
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


DECODE = HEADS | kv(2, 32, 128) | {"query": t(2, 1, 512), "scale_value": 0.125}
PAGED_DECODE = DECODE | CACHE | {"actual_seq_lengths": [200, 9]}


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        (DECODE, ""),
        (PAGED_DECODE, ""),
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


def test_a_block_table_without_values_is_skipped_not_held():
    assert list(judge(call(FUSED, PAGED | {"block_table": t(2, 2, dtype="int32")})).skipped) == [
        "block-id-out-of-range"
    ]
