import sys
import types

import pytest
import torch

from shapecheck import ContractViolation, guard
from tests.packs.calls import altered, call, found, ints, judge, returned, t
from tests.packs.test_ascend_attention import kv

RING = "torch_npu.atb.npu_ring_mla"
PAGED = "torch_npu._npu_paged_attention"
WRITE = "torch_npu._npu_reshape_and_cache"
FLASH = "torch_npu._npu_flash_attention"
ROTARY = "torch_npu._npu_rotary_embedding"


def host(values, **more):
    return ints(values, device="cpu", **more)


def caches(*shape, **more):
    return {"key_cache": t(*shape, **more), "value_cache": t(*shape, **more)}


def cast(kwargs, dtype):
    floating = [name for name, value in kwargs.items() if isinstance(value, dict) and "float" in value["dtype"]]
    return kwargs | {name: kwargs[name] | {"dtype": dtype} for name in floating}


FIRST = {"q_nope": t(12, 8, 128), "q_rope": t(12, 8, 64), "k_nope": t(12, 2, 128), "k_rope": t(12, 2, 64)}
FIRST |= {"value": t(12, 2, 128), "mask": t(512, 512), "seqlen": host([5, 7]), "head_num": 8, "kv_head_num": 2}
CAUSAL = FIRST | {"mask_type": "mask_type_triu"}
LSE = t(8, 12, dtype="float32")
LATER = FIRST | {"calc_type": "calc_type_default", "pre_out": t(12, 8, 128), "prev_lse": LSE}
RING_TABLE = [
    *[(base, "") for base in (FIRST, CAUSAL, LATER)],
    (FIRST | {"k_rope": t(12, 64)}, "rank-mismatch"),
    (FIRST | {"value": t(12, 2, 512)}, "unsupported-head-size"),
    (FIRST | {"q_rope": t(12, 8, 32)}, "rope-shape"),
    (FIRST | {"value": t(13, 2, 128)}, "key-value-mismatch"),
    *[(FIRST | {"k_nope": t(12, 2, width)}, "unsupported-head-size") for width in (64, 192)],
    (FIRST | {"q_nope": t(12, 8, 64)}, "unsupported-head-size"),
    (FIRST | {"value": t(12, 2, 64)}, "unsupported-head-size"),
    *[(FIRST | {"q_rope": t(*shape)}, "rope-shape") for shape in ((12, 8, 128), (12, 1, 64))],
    *[(FIRST | {"k_rope": t(12, 2, width)}, "rope-shape") for width in (32, 128)],
    *[(FIRST | {"head_num": heads}, "head-count-mismatch") for heads in (0, 4)],
    (FIRST | {"kv_head_num": -1}, "heads-not-divisible"),
    (FIRST | {"kv_head_num": 0}, "head-count-mismatch"),
    (FIRST | {"kv_head_num": 3}, "heads-not-divisible"),
    (FIRST | {"k_rope": t(12, 2, 64, dtype="float16")}, "mixed-dtypes"),
    (cast(FIRST, "float32"), "unsupported-dtype"),
    (FIRST | {"mask": t(512, 512, dtype="bool")}, "mask-not-query-dtype"),
    (FIRST | {"mask": None}, "type-mismatch"),
    (FIRST | {"seqlen": ints([5, 7])}, "lengths-on-device"),
    (FIRST | {"seqlen": host([5, 7], dtype="int64")}, "index-dtype"),
    (FIRST | {"seqlen": host([5, 7], dtype="uint32")}, ""),
    (FIRST | {"seqlen": host([[5, 7]])}, "lengths-shape"),
    (FIRST | {"seqlen": host([13, -1])}, "negative-length"),
    (FIRST | {"seqlen": host([[13, -1], [5, 7]])}, "negative-length"),
    (FIRST | {"seqlen": host([[5, 7], [5, -1]])}, "negative-length"),
    (FIRST | {"seqlen": host([[5, 8], [5, 7]])}, "lengths-exceed-rows"),
    (FIRST | {"seqlen": t(2, 2, 1, dtype="int32", device="cpu")}, "lengths-shape"),
    (CAUSAL | {"seqlen": host([[0, 0], [5, 7]])}, "ring-causal-lengths rows-never-written?"),
    (CAUSAL | {"seqlen": host([[1, 0], [1, 0]])}, "rows-never-written?"),
    (CAUSAL | {"mask": t(1, 1, 512, 512)}, "mask-not-512"),
    (CAUSAL | {"seqlen": host([[5, 3, 4], [5, 3, 4]]), "mask": t(3, 512, 512)}, ""),
    (FIRST | {"mask": t(2 * 512 * 512 + 1)}, "mask-larger-than-needed?"),
    (FIRST | {"seqlen": host([5, 12])}, "lengths-exceed-rows"),
    (FIRST | {"seqlen": host([[5, 7], [5, 8]])}, "lengths-exceed-rows"),
    (FIRST | {"seqlen": host([5, 6])}, "rows-never-written?"),
    (FIRST | {"seqlen": host([[5, 7], [2, 0]])}, ""),
    (CAUSAL | {"seqlen": host([[5, 7], [4, 7]])}, "ring-causal-lengths"),
    (CAUSAL | {"seqlen": host([[5, 7], [0, 0]])}, "ring-causal-lengths"),
    (CAUSAL | {"seqlen": host([[5, 7], [0, 7]])}, ""),
    (CAUSAL | {"mask": t(7, 7)}, "mask-not-512"),
    (FIRST | {"mask": t(1)}, ""),
    (CAUSAL | {"mask": t(2, 512, 512)}, ""),
    (FIRST | {"mask": t(1, 512, 512)}, "mask-batch-mismatch"),
    (FIRST | {"mask": t(1024, 1024)}, "mask-larger-than-needed?"),
    (LATER | {"pre_out": None}, "ring-previous-step"),
    (LATER | {"prev_lse": None}, "ring-previous-step"),
    (LATER | {"pre_out": t(13, 8, 128)}, "ring-previous-step"),
    (altered(LATER, "pre_out", dtype="float32"), "ring-previous-step"),
    (FIRST | {"mask_type": "no_mask", "calc_type": "calc_type_first_ring"}, ""),
    *[(FIRST | {option: "default"}, "unknown-ring-option") for option in ("mask_type", "calc_type")],
    (FIRST | {"output": t(12, 8, 128), "softmax_lse": t(8, 12)}, "output-mismatch"),
    (LATER | {"prev_lse": t(8, 12)}, "ring-previous-step"),
    (FIRST | {"kernel_type": "kernel_type_default"}, "unknown-ring-option"),
    (FIRST | {"input_layout": "TND"}, "unknown-ring-option"),
    (FIRST | {"output": t(12, 8, 128), "softmax_lse": LSE}, ""),
    (FIRST | {"output": t(16, 8, 128), "softmax_lse": LSE}, "output-mismatch"),
    (FIRST | {"output": t(12, 8, 128), "softmax_lse": t(12, 8, dtype="float32")}, "output-mismatch"),
]

DECODE = {"query": t(2, 8, 64)} | caches(8, 128, 2, 64) | {"num_kv_heads": 2, "num_heads": 8, "scale_value": 0.125}
DECODE |= {"block_table": ints([[1, 2], [3, -7]]), "context_lens": host([200, 9]), "out": t(2, 8, 64)}
NZ_DECODE = cast(DECODE | caches(8, 8, 128, 16), "float16") | {"context_lens": ints([200, 9])}


def wide(width, block_size):
    return DECODE | caches(8, block_size, 2, width) | {"query": t(2, 8, width), "out": t(2, 8, width)}


def wide_nz(width, block_size):
    return cast(wide(width, block_size) | caches(8, width // 8, block_size, 16), "float16")


PAGED_TABLE = [
    (DECODE, ""),
    (NZ_DECODE, ""),
    (DECODE | caches(8, 128, 128), "rank-mismatch"),
    (DECODE | {"num_kv_heads": 8, "num_heads": 2}, "heads-not-divisible"),
    (DECODE | {"num_heads": 4}, "head-count-mismatch"),
    (DECODE | caches(8, 128, 8, 64) | {"num_kv_heads": 0}, ""),
    (DECODE | caches(8, 2, 128, 64), "cache-shape"),
    *[(DECODE | caches(8, 128, *heads), "cache-shape") for heads in ((1, 64), (2, 32), (2, 16))],
    (DECODE | caches(8, 8, 2, 64) | {"context_lens": ints([16, 8])}, "lengths-on-device"),
    (wide(16, 2) | {"context_lens": host([4, 2])}, ""),
    (DECODE | caches(8, 128, 1, 64) | {"num_kv_heads": 1}, ""),
    (DECODE | {"block_table": ints([[1, 8], [3, 0]])}, "block-id-out-of-range"),
    (NZ_DECODE | {"value_cache": t(8, 4, 128, 16, dtype="float16")}, "key-value-mismatch"),
    (DECODE | {"value_cache": t(7, 128, 2, 64)}, "key-value-mismatch"),
    (DECODE | caches(8, 128, 2, 64, dtype="int8"), "mixed-dtypes"),
    (cast(NZ_DECODE, "bfloat16"), "unsupported-on-chip"),
    (DECODE | {"context_lens": host([200, 9], dtype="int64")}, "dtype-mismatch"),
    (DECODE | {"context_lens": ints([200, 9])}, "lengths-on-device"),
    (DECODE | {"block_table": ints([[1, 2]])}, "block-table-rows"),
    (DECODE | {"context_lens": host([200])}, ""),
    (DECODE | {"context_lens": host([200, -1])}, "negative-length"),
    (DECODE | {"context_lens": host([256, 128])}, ""),
    (DECODE | {"context_lens": host([257, 0])}, "block-table-too-narrow"),
    (NZ_DECODE | {"context_lens": ints([256, 129])}, "block-id-out-of-range"),
    (DECODE | {"value_cache": t(8, 128, 2, 32)}, "output-mismatch"),
    (DECODE | {"out": t(2, 8, 64, stride=[1024, 128, 1])}, "written-tensor-strided"),
    (wide(576, 128), ""),
    (wide(577, 128), "unsupported-head-size"),
    (wide(577, 128) | {"value_cache": t(8, 128, 2, 64), "out": t(2, 8, 64)}, "unsupported-head-size"),
    (DECODE | {"value_cache": t(8, 128, 2, 577), "out": t(2, 8, 577)}, "unsupported-head-size"),
    (wide_nz(256, 64) | {"context_lens": ints([128, 9])}, ""),
    (wide_nz(264, 32) | {"context_lens": ints([64, 9])}, "unsupported-head-size"),
    (wide(256, 256), ""),
    (wide(257, 129), "unsupported-block-size"),
    (cast(NZ_DECODE | caches(8, 8, 256, 16), "float16"), ""),
    (cast(NZ_DECODE | caches(8, 8, 272, 16), "float16"), "unsupported-block-size"),
    (DECODE | {"query": t(1, 8, 64), "out": t(1, 8, 64)}, "too-few-decode-rows?"),
    (DECODE | {"query": t(4, 8, 64)}, "too-few-decode-rows?"),
    (DECODE | {"out": t(4, 8, 64)}, "too-few-decode-rows?"),
]

STORE = kv(3, 2, 64) | caches(4, 128, 2, 64) | {"slot_indices": ints([0, 7, 511])}
NZ_STORE = STORE | caches(4, 8, 128, 16)
WRITE_TABLE = [
    (STORE, ""),
    (NZ_STORE, ""),
    (STORE | kv(3, 2, 16) | caches(4, 128, 2, 16), ""),
    (STORE | kv(3, 2, 16) | caches(4, 2, 128, 16), ""),
    (STORE | kv(3, 128), "rank-mismatch"),
    (STORE | {"value": t(4, 2, 64)}, "key-value-mismatch"),
    (STORE | kv(0, 2, 64) | {"slot_indices": ints([])}, "nothing-to-cache"),
    (STORE | caches(4, 2, 128, 64), "cache-shape"),
    (STORE | caches(4, 4, 128, 16), "cache-shape"),
    (STORE | caches(4, 16, 128, 16), "cache-shape"),
    (NZ_STORE | {"value_cache": t(4, 16, 128, 8)}, "cache-shape"),
    (STORE | {"key_cache": t(4, 128, 2, 48)}, "cache-shape"),
    (STORE | {"value_cache": t(3, 128, 2, 64)}, "key-value-mismatch"),
    (STORE | {"value_cache": t(4, 256, 2, 64)}, "key-value-mismatch"),
    (STORE | {"slot_indices": ints([0, 1])}, "one-slot-per-row"),
    (STORE | kv(1, 2, 64) | {"slot_indices": ints([0])}, ""),
    (STORE | {"value_cache": t(4, 8, 128, 16)}, "cache-shape"),
    (STORE | {"value_cache": t(4, 64, 2, 64)}, "key-value-mismatch"),
    (NZ_STORE | {"value_cache": t(5, 8, 128, 16)}, "key-value-mismatch"),
    (STORE | {"slot_indices": ints([0, 1, 2, -1])}, "one-slot-per-row"),
    (cast(STORE, "int8"), ""),
    (cast(STORE, "float32"), "unsupported-dtype"),
    (STORE | caches(4, 128, 2, 64, dtype="int8"), "mixed-dtypes"),
    (STORE | {"key": t(3, 2, 64, dtype="int8"), "key_cache": t(4, 128, 2, 64, dtype="int8")}, "mixed-dtypes"),
    (STORE | {"slot_indices": ints([0, 7, 512])}, "slot-beyond-cache"),
    (NZ_STORE | {"slot_indices": ints([0, 7, 512])}, "slot-beyond-cache"),
    (STORE | caches(4, 128, 2, 64, stride=[32768, 128, 64, 1]), "written-tensor-strided"),
    (STORE | kv(3, 2, 64, stride=[768, 64, 1]), ""),
    (STORE | {"slot_indices": ints([5, -1, -1])}, ""),
    (STORE | {"slot_indices": ints([5, 0, 0])}, "slot-written-twice?"),
]

PREFILL = {"query": t(12, 8, 64)} | kv(12, 2, 64) | {"mask": t(7, 7), "seq_len": host([5, 7]), "scale_value": 0.125}
PREFILL |= {"num_heads": 8, "num_kv_heads": 2, "out": t(12, 8, 64)}
FLAT = PREFILL | kv(12, 128) | {"query": t(12, 512), "out": t(12, 512)}
FLASH_TABLE = [
    (PREFILL, ""),
    (FLAT, ""),
    (PREFILL | kv(12, 128), "rank-mismatch"),
    (PREFILL | {"value": t(13, 2, 64)}, "key-value-mismatch"),
    (FLAT | {"key": t(12, 64)}, "head-width-mismatch"),
    (FLAT | {"key": t(12, 256)}, "head-width-mismatch"),
    (FLAT | {"query": t(12, 513)}, "head-count-mismatch"),
    (PREFILL | {"query": t(12, 4, 64), "out": t(12, 4, 64)}, "head-count-mismatch"),
    (FLAT | {"out": t(12, 256)}, "output-mismatch"),
    (PREFILL | kv(1, 12, 2, 64) | {"query": t(1, 12, 8, 64)}, "rank-mismatch"),
    (PREFILL | {"mask": t(7)}, "rank-mismatch"),
    (PREFILL | kv(12, 2, 64, dtype="float16"), "mixed-dtypes"),
    (PREFILL | {"mask": t(6, 7)}, "mask-shorter-than-request"),
    (PREFILL | {"mask": t(1, 1, 16, 4)}, ""),
    (FLAT | {"value": t(12, 64), "out": t(12, 256)}, ""),
    (PREFILL | {"value": t(12, 2, 32)}, "output-mismatch"),
    (PREFILL | {"out": t(12, 8, 64, dtype="float16")}, "output-mismatch"),
    (PREFILL | {"out": t(12, 8, 64, stride=[1024, 128, 1])}, "written-tensor-strided"),
    (PREFILL | {"mask": t(7, 7, dtype="float16")}, "mask-not-query-dtype"),
    (PREFILL | {"seq_len": ints([5, 7])}, "lengths-on-device"),
    (PREFILL | {"seq_len": host([5, 7], dtype="int64")}, "dtype-mismatch"),
    (PREFILL | {"seq_len": host([[5], [7], [0]])}, "lengths-shape"),
    (PREFILL | {"seq_len": host([6, 7])}, "lengths-exceed-rows"),
    (PREFILL | {"seq_len": host([4, 8])}, "mask-shorter-than-request"),
    (PREFILL | {"seq_len": host([[2, 3], [5, 7]]), "mask": t(3, 7)}, ""),
    (PREFILL | {"seq_len": host([[2, 3], [5, 7]]), "mask": t(7, 3)}, "mask-shorter-than-request"),
    (PREFILL | {"mask": t(2, 9, 9)}, ""),
    (PREFILL | {"mask": t(3, 7, 7)}, "mask-batch-mismatch"),
    (PREFILL | {"mask": t(1, 1, 16, 16)}, ""),
    (PREFILL | {"num_heads": 2, "num_kv_heads": 8}, "heads-not-divisible"),
    (PREFILL | {"num_kv_heads": 0}, "head-count-mismatch"),
]

ROTATE = {"positions": ints([0, 5, 99], dtype="int64"), "query": t(3, 512), "key": t(3, 128), "head_size": 64}
ROTATE |= {"cos_sin_cache": t(100, 64), "is_neox_style": True}
BATCHED = ROTATE | {"positions": ints([[0, 1], [2, 99]]), "query": t(2, 2, 8, 64), "key": t(4, 128)}
ROTARY_TABLE = [
    (ROTATE, ""),
    (BATCHED, ""),
    (ROTATE | {"key": t(3, 2, 64)}, "rotated-tensor-rank"),
    (ROTATE | {"key": t(4, 128)}, "position-count-mismatch"),
    (ROTATE | {"key": t(2, 128)}, "position-count-mismatch"),
    (ROTATE | {"query": t(3, 1, 6, 64), "key": t(1, 3, 3, 64)}, ""),
    (ROTATE | {"query": t(3, 1, 4, 64), "key": t(1, 3, 3, 64)}, "rotary-hidden-size"),
    (ROTATE | {"query": t(3, 4096), "key": t(3, 4096), "cos_sin_cache": t(100, 4096)}, ""),
    *[(ROTATE | {"cos_sin_cache": t(100, width)}, "unsupported-head-size") for width in (15, 4097)],
    (ROTATE | {"head_size": 32, "is_neox_style": False}, "interleaved-head-size"),
    (cast(ROTATE, "float16") | {"cos_sin_cache": t(100, 64)}, "mixed-dtypes"),
    (altered(ROTATE, "key", stride=[768, 1]), "written-tensor-strided"),
    (ROTATE | {"positions": ints([0, 1])}, "position-count-mismatch"),
    (ROTATE | {"cos_sin_cache": t(100, 16)}, ""),
    (ROTATE | {"cos_sin_cache": t(100, 8)}, "unsupported-head-size"),
    (ROTATE | {"cos_sin_cache": t(100, 96)}, "rotary-hidden-size"),
    (ROTATE | {"key": t(3, 192)}, "rotary-hidden-size"),
    (ROTATE | {"key": t(3, 0)}, "rotary-hidden-size"),
    (ROTATE | {"head_size": 128}, ""),
    (ROTATE | {"head_size": 128, "is_neox_style": False}, "interleaved-head-size"),
    (ROTATE | {"key": t(3, 128, dtype="float16")}, "mixed-dtypes"),
    (ROTATE | {"cos_sin_cache": t(100, 64, dtype="float32")}, "mixed-dtypes"),
    (cast(ROTATE, "float16") | {"cos_sin_cache": t(100, 64, dtype="float32")}, ""),
    (cast(ROTATE, "float32"), "unsupported-dtype"),
    (ROTATE | {"positions": t(3, dtype="float32")}, "index-dtype"),
    (ROTATE | {"positions": ints([0, 5, 100])}, "position-outside-table"),
    (BATCHED | {"positions": ints([[0, 1], [-1, 2]])}, "position-outside-table"),
    (ROTATE | {"query": t(3, 512, stride=[768, 1])}, "written-tensor-strided"),
]

NOT_NZ = [(8, 128, 8), (8, 128, 32), (4, 128, 16), (16, 128, 16)]
TABLES = {RING: RING_TABLE, PAGED: PAGED_TABLE, WRITE: WRITE_TABLE, FLASH: FLASH_TABLE, ROTARY: ROTARY_TABLE}


@pytest.mark.parametrize(("op", "kwargs", "rules"), [(op, *row) for op, table in TABLES.items() for row in table])
def test_rules(op, kwargs, rules):
    assert found(call(op, kwargs)) == rules
    assert found(call("torch.ops.atb." + op.rpartition(".")[2], kwargs)) == rules


@pytest.mark.parametrize(
    ("op", "kwargs", "chip", "rules"),
    [
        (RING, FIRST, "A3", ""),
        (RING, FIRST, "950", "unsupported-on-chip"),
        (RING, FIRST, "310P", "unsupported-on-chip"),
        *[(PAGED, cast(DECODE | caches(8, *shape), "float16"), "310P", "cache-shape") for shape in NOT_NZ],
        (FLASH, PREFILL | {"mask": t(4, 4)}, "310P", ""),
        (PAGED, NZ_DECODE, "310P", ""),
        (PAGED, NZ_DECODE, "A2", "cache-shape"),
        (PAGED, cast(DECODE, "float16"), "310P", "cache-shape"),
        (WRITE, NZ_STORE, "A2", ""),
        (WRITE, STORE, "310P", "cache-shape"),
        (ROTARY, ROTATE | {"cos_sin_cache": t(100, 8)}, "950", ""),
    ],
)
def test_chips(op, kwargs, chip, rules):
    assert found(call(op, kwargs), versions={"chip": chip}) == rules


def test_a_ring_step_takes_the_results_of_the_one_before():
    earlier = {"pre_out": {"result_of": 0, "index": 0}, "prev_lse": {"result_of": 0, "index": 1}}
    assert found(call(RING, CAUSAL), call(RING, LATER | earlier)) == ""


def test_the_workspace_query_has_the_rules_of_its_kernel():
    query = f"{PAGED}_get_workspace"
    assert found(call(query, DECODE), call(PAGED, DECODE | {"workspace": {"result_of": 0}})) == ""
    assert found(call(query, DECODE | {"num_heads": 4})) == "head-count-mismatch"
    assert found(call(query, DECODE | caches(8, 128, 8, 64) | {"num_kv_heads": 0})) == ""
    assert returned(call(query, DECODE)).startswith("uint8[")


@pytest.mark.parametrize(
    ("op", "kwargs", "name", "skipped"),
    [
        (RING, CAUSAL | {"seqlen": host([[5, 7], [5, 7]])}, "seqlen", "ring-causal-lengths"),
        (PAGED, DECODE, "context_lens", "block-table-too-narrow"),
        (WRITE, STORE, "slot_indices", "slot-beyond-cache"),
        (FLASH, PREFILL, "seq_len", "mask-shorter-than-request"),
        (ROTARY, BATCHED, "positions", "position-outside-table"),
    ],
)
def test_unknown_values_skip_only_the_rules_that_read_them(op, kwargs, name, skipped):
    unknown = {key: value for key, value in kwargs[name].items() if key != "values"}
    outcome = judge(call(op, kwargs | {name: unknown}))
    assert not outcome.findings
    assert skipped in outcome.skipped
    assert "remaining-rules" not in outcome.skipped


def test_a_guard_reads_real_tensors_given_by_position(monkeypatch):
    module = types.ModuleType("torch_npu")
    module._npu_flash_attention = lambda *args, **kwargs: None
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    rows, mask = torch.zeros(12, 2, 64).half(), torch.zeros(7, 7).half()
    with guard():
        module._npu_flash_attention(rows, rows, rows, mask, torch.tensor([[5, 7], [5, 7]]).int(), 0.1, 2, 2, rows)
        with pytest.raises(ContractViolation, match="mask-shorter-than-request"):
            module._npu_flash_attention(rows, rows, rows, mask, torch.tensor([4, 8]).int(), 0.1, 2, 2, rows)


@pytest.mark.parametrize(
    ("op", "kwargs", "chip", "rules"),
    [
        (PAGED, wide(640, 128), "950", ""),
        (PAGED, DECODE | caches(8, 4, 128, 16), None, "cache-shape"),
        (PAGED, wide(16, 2) | {"block_table": ints([[1], [3]]), "context_lens": ints([2, 1])}, None, ""),
        (PAGED, DECODE | {"num_heads": 0}, None, "head-count-mismatch"),
        (FLASH, PREFILL | {"num_heads": 0, "query": t(12, 0, 64), "out": t(12, 0, 64)}, None, "head-count-mismatch"),
        (FLASH, PREFILL | {"key": t(12, 4, 64), "value": t(12, 4, 64)}, None, "head-count-mismatch"),
        (
            WRITE,
            kv(3, 2, 16)
            | caches(4, 128, 2, 16)
            | {"slot_indices": ints([0, 1, 2]), "value": t(3, 4, 16), "value_cache": t(4, 128, 4, 16)},
            None,
            "key-value-mismatch",
        ),
        (
            WRITE,
            STORE | {"value": t(3, 2, 32, dtype="float16"), "value_cache": t(4, 128, 2, 64, dtype="float16")},
            None,
            "cache-shape",
        ),
        (RING, LATER | {"pre_out": None}, None, "ring-previous-step"),
        (RING, LATER | {"prev_lse": None}, None, "ring-previous-step"),
    ],
)
def test_where_one_kind_of_call_ends(op, kwargs, chip, rules):
    assert found(call(op, kwargs), versions={"chip": chip} if chip else {}) == rules
