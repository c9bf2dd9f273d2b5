"""The limits of the quantisers and of the grouped products, from both sides."""

import pytest

from tests.packs.calls import altered, call, found, ints, judge, returned, t

OWN = "torch.ops._C_ascend."
BF16, FP8 = {"torch_dtype": "bfloat16"}, {"torch_dtype": "float8_e4m3fn"}


def of(dtype):
    return lambda *shape, **more: t(*shape, dtype=dtype, **more)


int8, int32, int64, uint8, floats, fp8 = map(of, ["int8", "int32", "int64", "uint8", "float32", "float8_e4m3fn"])


def groups(*values):
    return {"group_list": ints(list(values), "int64")}


PLAIN = {"x": [t(8, 160)], "weight": [t(3, 160, 64)], "split_item": 2, "group_type": 0} | groups(2, 2, 6)
TOKENS = PLAIN | {"per_token_scale": [floats(8)], "output_dtype": BF16}
INT8 = TOKENS | {"x": [int8(8, 160)], "weight": [int8(3, 160, 64)], "scale": [t(3, 64)]}
INT4 = PLAIN | {"weight": [int32(3, 160, 8)], "antiquant_scale": [t(3, 5, 64)], "antiquant_offset": [t(3, 5, 64)]}
FLOAT8 = TOKENS | {"x": [fp8(8, 160)], "weight": [fp8(3, 160, 64)], "scale": [floats(3, 64)]}
BLOCKS = FLOAT8 | {"scale": [floats(3, 2, 1)], "per_token_scale": [floats(8, 2)]}
MX = FLOAT8 | {"scale": [uint8(3, 3, 64, 2)], "per_token_scale": [uint8(8, 3, 2)]}
MX |= {"scale_dtype": 293, "per_token_scale_dtype": 293}
MX4 = MX | {"x": [uint8(8, 80)], "weight": [uint8(3, 80, 64, stride=[5120, 1, 80])]}


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        *[(base, "") for base in (PLAIN, INT8, INT4, FLOAT8, BLOCKS, MX)],
        (PLAIN | groups(2, 2, 8), ""),
        (PLAIN | groups(2, 2, 9), "groups-beyond-rows"),
        (PLAIN | groups(4, 0, 4) | {"group_list_type": 1}, ""),
        (PLAIN | groups(4, -1, 4) | {"group_list_type": 1}, "negative-length"),
        (PLAIN | groups(0, 0, 0) | {"x": [t(0, 160)]}, ""),
        (PLAIN | groups(2, 6), "group-list-form"),
        (altered(PLAIN, "group_list", dtype="int32"), "group-list-form"),
        (altered(PLAIN, "group_list", device="cpu"), "tensor-not-on-npu"),
        (PLAIN | {"x": [t(1, 8, 160)]}, "rank-mismatch"),
        (PLAIN | {"weight": [floats(3, 160, 64)]}, "mixed-dtypes"),
        (PLAIN | {"weight": [t(3, 160, 64, dtype="float16")]}, "mixed-dtypes"),
        (PLAIN | {"weight": [t(160, 64), t(160, 64), t(160, 32)]}, "expert-tensors-mismatch"),
        (PLAIN | {"weight": [t(160, 64)] * 129} | groups(*[0] * 129), "too-many-weight-tensors?"),
        (PLAIN | {"weight": [t(3, 160, 65536)]}, "matmul-axis-too-long"),
        (PLAIN | {"bias": [floats(3, 64)]}, ""),
        (PLAIN | {"bias": [floats(0)]}, ""),
        (PLAIN | {"bias": [floats(3, 32)]}, "matmul-bias-shape"),
        (PLAIN | {"bias": [floats(6, 64)]}, "expert-tensors-mismatch"),
        (PLAIN | {"bias": [t(3, 64)]}, "quant-dtype-not-listed?"),
        (INT8 | {"scale": [t(3, 32)]}, "matmul-scale-shape"),
        (INT8 | {"scale": [t(3, 64, dtype="float16")]}, "matmul-quant-dtype"),
        (INT8 | {"scale": None, "per_token_scale": None, "output_dtype": 3}, ""),
        (INT8 | {"per_token_scale": [floats(6)]}, "matmul-scale-shape"),
        (INT8 | {"per_token_scale": [t(8)]}, "matmul-quant-dtype"),
        (INT4 | {"antiquant_offset": [t(3, 64)]}, "matmul-scale-shape"),
        (INT4 | {"antiquant_scale": [t(3, 3, 64)], "antiquant_offset": [t(3, 3, 64)]}, "matmul-scale-shape"),
        (BLOCKS | {"per_token_scale": [floats(8, 1)]}, "block-scale-shape"),
        (BLOCKS | {"scale": [floats(3, 1, 2)]}, "block-scale-shape"),
        (MX | {"scale": [uint8(3, 2, 64, 2)]}, "mx-scale-shape"),
        (MX | {"scale_dtype": None}, "matmul-quant-dtype"),
        (MX | {"per_token_scale": [None]}, "grouped-matmul-scales"),
        (MX4, "matmul-operand-formats"),
        (MX4 | {"x_dtype": 296, "weight_dtype": 296}, ""),
    ],
)
def test_grouped(kwargs, rules):
    assert found(call("torch_npu.npu_grouped_matmul", kwargs)) == rules


@pytest.mark.parametrize("change", [{"group_type": 2}, {"group_list": [2, 2, 8]}])
def test_other_groupings_are_skipped_not_refused(change):
    outcome = judge(call("torch_npu.npu_grouped_matmul", PLAIN | change))
    assert not outcome.findings
    assert outcome.skipped


def fused(columns, experts=None):
    given = {"x": int8(8, 64), "x_scale": floats(8)} | groups(2, 2, 6)
    if experts:
        return given | {"weight": [int8(64, columns)] * experts, "weight_scale": [floats(columns)] * experts}
    return given | {"weight": int8(3, 64, columns), "weight_scale": floats(3, columns)}


@pytest.mark.parametrize(
    ("suffix", "kwargs", "rules"),
    [
        ("weight_nz", fused(10240), ""),
        ("weight_nz", fused(10272), "expert-too-wide"),
        ("weight_nz", fused(127), "gate-width-odd"),
        ("weight_nz", fused(128) | groups(2, 0, 4), "lengths-not-cumulative"),
        ("weight_nz", fused(128) | groups(2, 6), ""),
        ("weight_nz", fused(128) | groups(0, 2, 2, 6), "group-list-form"),
        ("weight_nz", fused(128) | {"x_scale": floats(8, 1)}, "matmul-scale-shape"),
        ("weight_nz_tensor_list", fused(8192, experts=3), ""),
        ("weight_nz_tensor_list", fused(8224, experts=3), "expert-too-wide"),
        ("v2", fused(128, experts=3), ""),
        ("v2", fused(128, experts=3) | {"dequant_mode": 1}, "quant-option"),
    ],
)
def test_fused(suffix, kwargs, rules):
    assert found(call(f"{OWN}grouped_matmul_swiglu_quant_{suffix}", kwargs)) == rules


@pytest.mark.parametrize(
    ("name", "kwargs", "described"),
    [
        ("dynamic_quant", {"input": t(0, 2, 64)}, "int8[0, 2, 64] float32[0, 2]"),
        ("dynamic_quant", {"input": t(4, 64), "dst_type": 290}, "uint8[4, 64] float32[4]"),
        ("dynamic_mx_quant", {"input": t(4, 4304), "dst_type": FP8}, "float8_e4m3fn[4, 4304] uint8[4, 68, 2]"),
        ("dynamic_mx_quant", {"input": t(96, 8), "axis": 0}, "uint8[96, 4] uint8[2, 8, 2]"),
        ("dynamic_block_quant", {"x": t(130, 130), "row_block_size": 128}, "int8[130, 130] float32[2, 2]"),
        ("convert_weight_to_int4pack", {"weight": floats(3, 4, 64)}, "float32[3, 4, 8]"),
    ],
)
def test_results(name, kwargs, described):
    assert returned(call(f"torch_npu.npu_{name}", kwargs)) == described
