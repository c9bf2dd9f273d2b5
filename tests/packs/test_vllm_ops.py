import types

import pytest
import torch

from shapecheck import guard
from tests.helpers import broken
from tests.packs.calls import altered, call, found, ints, judge, t

WRITE, MERGE = "vllm._custom_ops.reshape_and_cache_flash", "vllm._custom_ops.merge_attn_states"


def both(names, value):
    return dict.fromkeys(names.split(), value)


def slots(*values, **more):
    return {"slot_mapping": ints(list(values), "int64", **more)}


def caches(*shape, **more):
    return both("key_cache value_cache", t(*(shape or (4, 16, 2, 64)), **more))


def scales(*shape, dtype="float32"):
    return both("k_scale v_scale", t(*shape, dtype=dtype))


PLAIN = both("key value", t(4, 2, 64)) | caches() | slots(63, 0, -1, -1) | {"kv_cache_dtype": "auto"} | scales()
FP8 = PLAIN | caches(dtype="uint8") | {"kv_cache_dtype": "fp8"}
NARROW = PLAIN | {"value": t(4, 2, 32), "value_cache": t(4, 16, 2, 32, stride=[2048, 128, 64, 1])}
ONE_SLOT = PLAIN | caches(64, 1, 2, 64)
ONE_HEAD = PLAIN | both("key value", t(4, 1, 64)) | caches(4, 16, 1, 64)


def value_cache(kwargs, stride, width=64):
    """With these strides for the value cache, and this width for it and the values."""
    value, cache = (t(*kwargs[name]["tensor"][:-1], width) for name in ("value", "value_cache"))
    return kwargs | {"value": value, "value_cache": cache | {"stride": stride}}


@pytest.mark.parametrize(
    ("kwargs", "version", "rules"),
    [
        *[(base, None, "") for base in (PLAIN, FP8, NARROW, PLAIN | slots(), PLAIN | slots(5))],
        (PLAIN | slots(0, 1, stride=[2]), None, "not-contiguous"),
        (PLAIN | {"slot_mapping": t(2, 2, dtype="int64")}, None, "shape-mismatch"),
        (PLAIN | caches(4, 2, 16, 64) | slots(0), None, "cache-write-shape"),
        (PLAIN | caches(4, 16, 128), None, "cache-write-shape"),
        (PLAIN | {"value_cache": t(5, 16, 2, 64)}, None, "key-value-mismatch"),
        (NARROW, "0.27.0", "cache-write-value-width"),
        (NARROW | {"value_cache": t(4, 16, 2, 32)}, "0.27.0", "cache-write-value-width"),
        (NARROW | {"value_cache": t(4, 16, 2, 32)}, None, "cache-write-strides"),
        (PLAIN | {"value": t(3, 2, 64)}, None, "cache-write-rows"),
        (PLAIN | slots(0, 64), None, "cache-write-slot-out-of-range"),
        (PLAIN | slots(7, 0, 7), None, "cache-write-slot-twice?"),
        (FP8 | {"value": t(4, 2, 64, dtype="float16")}, None, "mixed-dtypes"),
        (FP8 | both("key value", t(4, 2, 64, dtype="float64")), None, "unsupported-dtype"),
        (FP8 | both("key value", t(4, 2, 64, dtype="float32")), None, ""),
        (FP8 | caches(), None, "cache-write-dtype"),
        (PLAIN | {"key": t(4, 2, 64, stride=[256, 128, 1])}, None, "cache-write-strides"),
        (PLAIN | both("key value", t(4, 1, 64, stride=[256, 128, 1])) | caches(4, 16, 1, 64), None, ""),
        (PLAIN | {"value_cache": t(4, 16, 2, 64, stride=[2048, 64, 1024, 1])}, None, "cache-write-strides"),
        (PLAIN | {"value_cache": t(4, 16, 2, 64, stride=[4096, 128, 64, 1])}, None, "cache-write-strides"),
        (FP8 | scales(2), None, ""),
        (FP8 | scales(3), None, "cache-write-scales"),
        (FP8 | scales(2), "0.14.1", "cache-write-scales"),
        (FP8 | {"k_scale": t(2, dtype="float32")}, None, "cache-write-scales"),
        (FP8 | scales(dtype="bfloat16"), None, "cache-write-scales"),
        (PLAIN | scales(dtype="bfloat16"), None, ""),
        (FP8 | {"kv_cache_dtype": "int8"}, None, "cache-write-kind"),
        (PLAIN | {"kv_cache_dtype": "bfloat16"}, None, ""),
        (PLAIN | {"kv_cache_dtype": "bfloat16"}, "0.8.5", "cache-write-kind"),
        (altered(PLAIN, "key", stride=[256, 64, 2]), None, "cache-write-strides"),
        (PLAIN | caches(stride=[4096, 256, 128, 2]), None, "cache-write-strides"),
        (value_cache(PLAIN, [2048, 64, 64, 1]), None, "cache-write-strides"),
        (value_cache(PLAIN, [2048, 128, 32, 1]), None, "cache-write-strides"),
        (value_cache(ONE_SLOT, [128, 64, 64, 1]), None, ""),
        (value_cache(ONE_HEAD, [1024, 64, 1024, 1]), None, ""),
        (value_cache(ONE_SLOT, [128, 64, 64, 1], 32), None, "cache-write-strides"),
        (value_cache(ONE_HEAD, [1024, 64, 32, 1], 32), None, "cache-write-strides"),
        (value_cache(ONE_HEAD, [1024, 64, 64, 1], 32), None, ""),
        *[(altered(FP8, name, dtype="bfloat16"), None, "cache-write-scales") for name in ("k_scale", "v_scale")],
    ],
)
def test_cache_write(kwargs, version, rules):
    assert found(call(WRITE, kwargs), versions={"vllm": version} if version else {}) == rules


@pytest.mark.parametrize("kind", ["nvfp4", "nvfp4_4over6"])
def test_nvfp4_is_said_to_be_unchecked(kind):
    outcome = judge(call("torch.ops._C_cache_ops.reshape_and_cache_flash", PLAIN | {"kv_cache_dtype": kind}))
    assert (outcome.findings, list(outcome.skipped.values())) == ([], ["nvfp4 caches have no contract"])


def parts(width=64, **more):
    return both("output prefix_output suffix_output", t(6, 8, width, **more))


def lse(*shape, **more):
    return t(*shape, dtype="float32", **more)


JOIN = parts() | both("prefix_lse suffix_lse", lse(8, 6))
WIDE = JOIN | both("prefix_output suffix_output", t(6, 8, 64, stride=[768, 96, 1]))
SHORT = JOIN | {"prefix_output": t(4, 8, 64)}
CONTEXT = SHORT | {"prefill_tokens_with_context": 4}
ONE_ROW = both("output prefix_output suffix_output", t(1, 8, 64)) | both("prefix_lse suffix_lse", lse(8, 1))
ONE_ITEM = both("output prefix_output suffix_output", t(1, 1, 64)) | both("prefix_lse suffix_lse", lse(1, 1))
QUANTISED = JOIN | {"output": t(6, 8, 64, dtype="float8_e4m3fn")}


@pytest.mark.parametrize(
    ("kwargs", "version", "rules"),
    [
        (JOIN, None, ""),
        (SHORT, None, "merge-shape"),
        (JOIN | {"suffix_output": t(6, 8, 32)}, None, "merge-shape"),
        (SHORT | {"prefill_tokens_with_context": 4}, None, ""),
        (SHORT | {"prefill_tokens_with_context": 5}, None, "merge-context-tokens"),
        (JOIN | {"prefill_tokens_with_context": 6}, None, ""),
        (JOIN | {"prefill_tokens_with_context": 7}, None, "merge-context-tokens"),
        (JOIN | {"prefix_lse": lse(6, 8)}, None, "merge-lse-shape"),
        (JOIN | {"output_lse": lse(8, 7)}, None, "merge-lse-shape"),
        (SHORT | {"prefill_tokens_with_context": 4, "prefix_lse": lse(8, 4)}, "0.26.0", "merge-lse-shape"),
        (JOIN | {"output_lse": t(8, 6)}, None, "dtype-mismatch"),
        (JOIN | {"suffix_output": t(6, 8, 64, dtype="float16")}, None, "mixed-dtypes"),
        (JOIN | parts(dtype="float64"), None, "unsupported-dtype"),
        (QUANTISED, None, "merge-output-dtype"),
        (QUANTISED | {"output_scale": lse()}, None, ""),
        (JOIN | {"output_scale": lse()}, None, "merge-output-dtype"),
        (JOIN | parts(60), None, "merge-head-width"),
        (JOIN | parts(60, dtype="float32"), None, ""),
        (WIDE, None, ""),
        (WIDE, "0.12.0", ""),
        (WIDE, "0.11.1", "merge-strides"),
        (JOIN | {"output": t(6, 8, 64, stride=[1024, 64, 1])}, None, "merge-strides"),
        (JOIN | {"suffix_lse": lse(8, 6, stride=[1, 8])}, "0.26.0", "merge-lse-strided"),
        (JOIN | {"suffix_lse": lse(8, 6, stride=[1, 8])}, "0.27.0", ""),
        (JOIN | {"suffix_lse": lse(8, 6, stride=[1, 8])}, None, ""),
        (altered(JOIN, "output", stride=[1024, 128, 2]), None, "merge-strides"),
        (altered(JOIN, "prefix_output", stride=[1024, 64, 1]), None, "merge-strides"),
        (altered(JOIN, "suffix_output", stride=[1024, 64, 1]), None, "merge-strides"),
        (altered(ONE_ROW, "output", stride=[1024, 64, 1]), None, ""),
        (altered(ONE_ITEM, "suffix_output", stride=[96, 96, 1]), None, ""),
        (CONTEXT | {"prefix_output": t(4, 4, 64)}, None, "merge-shape"),
        (CONTEXT | {"prefix_lse": lse(8, 4)}, None, ""),
        *[(CONTEXT | {"prefix_lse": lse(*shape)}, None, "merge-lse-shape") for shape in ((8, 3), (4, 8))],
        (JOIN | {"prefill_tokens_with_context": 6, "prefix_lse": lse(8, 7)}, None, ""),
        (JOIN | {"prefill_tokens_with_context": 0}, None, ""),
        (JOIN | {"prefill_tokens_with_context": -1}, None, "merge-context-tokens"),
    ],
)
def test_merge(kwargs, version, rules):
    versions = {"vllm": version} if version else {}
    assert found(call(MERGE, kwargs), versions=versions) == rules
    assert found(call("torch.ops._C.merge_attn_states", {"output_lse": None} | kwargs), versions=versions) == rules


def test_the_operator_takes_output_lse_second(monkeypatch):
    operators = types.SimpleNamespace(merge_attn_states=lambda *args: None)
    monkeypatch.setitem(vars(torch.ops), "_C", operators)
    part, sums = torch.zeros(6, 8, 64), torch.zeros(8, 6)
    with guard():
        operators.merge_attn_states(part, None, part, sums, part, sums)
        assert "shape-mismatch" in broken(operators.merge_attn_states, part, part, sums, part, sums, None)
