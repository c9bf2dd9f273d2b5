import pytest

from tests.packs.calls import altered, call, found, returned, t
from tests.packs.test_ascend_attention import DENSE, FUSED, MLA, PACKED, PAGED, kv, packed

V2 = "torch_npu.npu_fused_infer_attention_score_v2"
NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
}


def v2(kwargs):
    return {NAMES.get(name, name): value for name, value in kwargs.items()}


SINK = {"learnable_sink": t(8)}
TREE = v2(MLA) | {"sparse_mode": 9, "atten_mask": t(5 * 5 + 7 * 7, dtype="bool")}
DENSE_TREE = TREE | {"query": t(2, 4, 8, 512), "query_rope": t(2, 4, 8, 64), "input_layout": "BSND"}
DENSE_TREE |= {"actual_seq_qlen": None}
TABLE = [
    *[(v2(base), "") for base in (PACKED, PAGED, DENSE, MLA)],
    (v2(PACKED) | kv(16, 2, 64), "kv-length-mismatch"),
    (v2(PACKED) | {"sparse_mode": 8}, "unknown-sparse-mode"),
    (v2(PACKED) | {"scale": 0.125}, "unknown-argument"),
    (v2(PAGED) | kv(8, 128, 128, dtype="int8"), "mixed-dtypes"),
    (v2(PAGED) | kv(8, 128, 128, dtype="int8") | {"dequant_scale_key": t(1), "dequant_scale_value": t(1)}, ""),
    (v2(PACKED) | {"out": [t(12, 8, 64), t(1)], "workspace": t(9, dtype="uint8")}, ""),
    (v2(PACKED) | {"out": [t(12, 8, 64), t(1)], "return_softmax_lse": True}, "output-mismatch"),
    (v2(PACKED) | SINK, ""),
    (v2(PACKED) | {"learnable_sink": t(2)}, "learnable-sink-shape"),
    (v2(PACKED) | {"learnable_sink": t(8, 1)}, "learnable-sink-shape"),
    (v2(PACKED) | {"learnable_sink": t(9)}, "learnable-sink-shape"),
    (v2(packed(1, width=129)) | SINK, "learnable-sink-not-portable?"),
    (v2(PACKED) | SINK | {"quant_scale_out": t(1)}, "learnable-sink-not-portable?"),
    (kv(2, 32, 63) | {"query": t(2, 1, 63), "softmax_scale": 0.125}, ""),
    (v2(PACKED) | {"learnable_sink": t(8, dtype="float32")}, "learnable-sink-not-portable?"),
    (v2(DENSE) | SINK, "learnable-sink-not-portable?"),
    (v2(PACKED) | SINK | kv(12, 2, 128) | {"query": t(12, 8, 128)}, ""),
    (v2(PACKED) | SINK | kv(12, 2, 256) | {"query": t(12, 8, 256)}, "learnable-sink-not-portable?"),
    (TREE, ""),
    (TREE | {"atten_mask": t(144, dtype="bool")}, "tree-mask?"),
    (TREE | {"atten_mask": None}, "tree-mask?"),
    *[(TREE | {"atten_mask": t(*shape, dtype="bool")}, "tree-mask?") for shape in ((73,), (74, 1))],
    (v2(PACKED) | {"sparse_mode": 9, "atten_mask": t(74, dtype="bool")}, "tree-mask?"),
    (DENSE_TREE | {"atten_mask": t(2, 4, 4, dtype="bool")}, ""),
    (DENSE_TREE | {"atten_mask": t(4, 4, dtype="bool")}, "tree-mask?"),
]


@pytest.mark.parametrize(("kwargs", "rules"), TABLE)
def test_rules(kwargs, rules):
    assert found(call(V2, kwargs)) == rules


@pytest.mark.parametrize(
    ("more", "rules"),
    [
        ({"out_dtype": 1}, ""),
        ({"quant_scale_out": t(1)}, "mixed-dtypes unsupported-dtype"),
        ({"quant_scale_out": t(1), "out_dtype": 15}, ""),
        ({"quant_scale_out": t(1), "out_dtype": {"torch_dtype": "bfloat16"}}, ""),
        ({"query": t(12, 8, 64, dtype="int8"), "dequant_scale_query": t(1)}, "mixed-dtypes"),
    ],
)
def test_out_dtype_counts_only_in_a_quantised_call(more, rules):
    result_as_query = v2(PACKED) | {"query": {"result_of": 0, "index": 0}}
    assert found(call(V2, v2(PACKED) | more), call(V2, result_as_query)) == rules


@pytest.mark.parametrize(
    ("op", "kwargs"),
    [
        ("torch.ops.npu.npu_fused_infer_attention_score_v2.out", v2(PACKED)),
        ("torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace", v2(PACKED)),
        ("torch_npu._npu_fused_infer_attention_score_get_max_workspace", PACKED),
    ],
)
def test_overloads_and_workspace_queries(op, kwargs):
    assert found(call(op, kwargs)) == ""
    assert found(call(op, kwargs | kv(16, 2, 64))) == "kv-length-mismatch"


@pytest.mark.parametrize(
    ("kwargs", "elsewhere", "on_950"),
    [
        (PAGED, "", ""),
        *[(altered(PACKED, name, stride=[256, 128, 1]), "strided-key?", "strided-key-refused") for name in kv()],
        (PACKED | kv(12, 2, 64, stride=[256, 128, 1]), "strided-key?", "strided-key-refused"),
        (MLA | {"key_rope": t(8, 1, 128, 64, stride=[16384, 1, 128, 1])}, "strided-key?", "strided-key-refused"),
        (PAGED | {"block_table": t(3, 2, dtype="int32")}, "per-request-surplus?", "surplus-table-rows-refused"),
        (PAGED | {"actual_seq_lengths_kv": [9, 9, 9]}, "per-request-surplus?", "length-count-mismatch"),
    ],
)
def test_950_refuses_what_others_may_take(kwargs, elsewhere, on_950):
    for made in (call(FUSED, kwargs), call(V2, v2(kwargs))):
        assert found(made) == found(made, versions={"chip": "A3"}) == elsewhere
        assert found(made, versions={"chip": "950"}) == on_950


@pytest.mark.parametrize(
    ("query", "code", "result"),
    [
        ("int8", 1, "int8"),
        ("int8", 5, "float16"),
        ("int8", 23, "float8_e5m2"),
        ("int8", 24, "float8_e4m3fn"),
        ("uint8", 290, "uint8"),
        ("uint8", 291, "float8_e5m2"),
        ("uint8", 292, "float8_e4m3fn"),
        ("float8_e4m3fn", None, "float16"),
    ],
)
def test_out_dtype_may_be_a_number_of_torch_npu(query, code, result):
    kwargs = altered(v2(PACKED), "query", dtype=query) | {"dequant_scale_query": t(1), "out_dtype": code}
    assert returned(call(V2, kwargs)) == f"{result}[12, 8, 64] float32[0]"


@pytest.mark.parametrize(
    ("op", "kwargs", "chip", "rules"),
    [
        (V2, TREE | {"atten_mask": None}, None, "tree-mask?"),
        (V2, DENSE_TREE | {"atten_mask": None}, None, "tree-mask?"),
    ],
)
def test_where_one_kind_of_call_ends(op, kwargs, chip, rules):
    assert found(call(op, kwargs), versions={"chip": chip} if chip else {}) == rules
