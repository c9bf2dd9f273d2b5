import pytest
import torch

from shapecheck import guard
from tests.helpers import broken
from tests.packs.calls import altered, call, found, ints, returned, t

VARLEN, DENSE = "flash_attn.flash_attn_varlen_func", "flash_attn.flash_attn_func"
KVCACHE = "flash_attn.flash_attn_with_kvcache"


def qkv(queries=(6,), keys=(25,), width=64, **more):
    return {"q": t(*queries, 8, width, **more), "k": t(*keys, 2, width, **more), "v": t(*keys, 2, width, **more)}


PACKED = qkv() | {"cu_seqlens_q": ints([0, 1, 6]), "cu_seqlens_k": ints([0, 20, 25])}
PACKED |= {"max_seqlen_q": 5, "max_seqlen_k": 20, "causal": True}
PAGED = PACKED | qkv(keys=(4, 256)) | {"block_table": ints([[3, 99], [0, -1]])}
DECODE = PACKED | {"cu_seqlens_q": ints([0, 1, 2]), "max_seqlen_q": 1}


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        (PACKED, ""),
        (PAGED, ""),
        (PACKED | {"k": t(25, 2, 64, stride=[1, 1600, 25]), "max_seqlen_q": t(dtype="int32", values=5)}, ""),
        (PACKED | {"max_seqlen_k": t(dtype="int64")}, ""),
        (PACKED | qkv((8,), (32,)), ""),
        (PACKED | qkv(dtype="float32"), "unsupported-dtype"),
        (PACKED | {"v": t(25, 2, 64, dtype="float16")}, "mixed-dtypes"),
        (PACKED | qkv(keys=(4, 256)), "rank-mismatch"),
        (PAGED | qkv(), "rank-mismatch"),
        (PACKED | {"q": t(6, 8, 32)}, "head-width-mismatch"),
        (PACKED | {"v": t(26, 2, 64)}, "key-value-mismatch"),
        (PACKED | {"q": t(6, 7, 64)}, "heads-not-divisible"),
        (PACKED | {"v": t(25, 2, 32)}, "value-width"),
        (PACKED | qkv(width=256), ""),
        (PACKED | qkv(width=257), "unsupported-head-size"),
        (PACKED | {"cu_seqlens_k": ints([0, 20, 25], device="cpu")}, "tensor-on-host"),
        (PAGED | {"cu_seqlens_k": ints([0, 20, 25], stride=[2])}, "not-contiguous"),
        (PACKED | {"cu_seqlens_q": ints([0]), "cu_seqlens_k": ints([0])}, "flash-batch-empty"),
        (PACKED | {"cu_seqlens_k": ints([0, 20, 5]), "causal": False}, "lengths-not-cumulative"),
        (PACKED | qkv(keys=(24,)), "offsets-exceed-rows"),
        (PAGED | {"max_seqlen_k": 19}, "max-length-too-small"),
        (PAGED | qkv(keys=(4, 128)), "flash-page-size"),
        (PAGED | {"block_table": ints([[3, 0]])}, "block-table-rows"),
        (PAGED | {"cu_seqlens_k": ints([0, 256, 261]), "max_seqlen_k": 600}, ""),
        (PAGED | {"cu_seqlens_k": ints([0, 257, 262]), "max_seqlen_k": 600}, "block-id-out-of-range"),
        (DECODE, "decode-rows-mismatch"),
        (DECODE | {"dropout_p": 0.1}, ""),
        (DECODE | {"alibi_slopes": t(8, dtype="float32")}, ""),
        (PACKED | {"alibi_slopes": t(3, 8, dtype="float32")}, "alibi-slopes"),
        (PACKED | {"softcap": 30.0}, ""),
        (PACKED | {"softcap": 30.0, "dropout_p": 0.1}, "softcap-with-dropout"),
        (PACKED | {"window_size": None}, "window-form"),
        (PACKED | {"cu_seqlens_k": ints([0, 20, 24])}, "causal-rows-without-keys?"),
        (PACKED | {"window_size": [3, 0, 0]}, "window-form"),
        (altered(PACKED, "cu_seqlens_q", stride=[2]), "not-contiguous"),
        (PACKED | {"max_seqlen_q": 4}, "max-length-too-small"),
        (PACKED | {"cu_seqlens_k": ints([-1, 19, 25])}, "negative-length"),
        (PAGED | {"cu_seqlens_k": ints([0, 20, 5]), "causal": False}, "lengths-not-cumulative"),
        *[(DECODE | {"window_size": window}, "") for window in ([0, -1], [-1, 0])],
        (DECODE | {"q": t(6, 2, 64)}, ""),
    ],
)
def test_varlen(kwargs, rules):
    assert found(call(VARLEN, kwargs)) == rules


BATCHED = qkv((2, 9), (2, 5)) | {"causal": True}


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        (BATCHED, ""),
        (qkv((2, 9), (2, 5), 59), ""),
        (qkv((2, 9), (2, 5), 264), "unsupported-head-size"),
        (qkv((2, 9), (2, 5), dtype="float32"), "unsupported-dtype"),
        (qkv((2, 9), (3, 5)), "shape-mismatch"),
        (qkv((0, 9), (0, 5)), "flash-batch-empty"),
        (BATCHED | {"q": t(2, 9, 8, 64, device="cpu")}, "tensor-on-host"),
        (BATCHED | {"v": t(2, 6, 2, 64)}, "key-value-mismatch"),
        (BATCHED | {"q": t(2, 9, 7, 64)}, "heads-not-divisible"),
        (BATCHED | {"alibi_slopes": t(2, 8, dtype="float32")}, ""),
        (BATCHED | {"alibi_slopes": t(9, dtype="float32")}, "alibi-slopes"),
        (BATCHED | {"softcap": 30.0, "dropout_p": 0.1}, "softcap-with-dropout"),
    ],
)
def test_dense(kwargs, rules):
    assert found(call(DENSE, kwargs)) == rules


def caches(*shape, **more):
    return dict.fromkeys(["k_cache", "v_cache"], t(*shape, 2, 64, **more))


def rotary(*shape, **more):
    return dict.fromkeys(["rotary_cos", "rotary_sin"], t(*shape, **more))


READ = {"q": t(2, 3, 8, 64), "cache_seqlens": ints([0, 29])} | caches(2, 32)
APPEND = READ | qkv((2, 3), (2, 3))
BLOCKS = APPEND | caches(4, 256) | {"block_table": ints([[3, 99], [0, -1]])}
ROTATED = APPEND | rotary(32, 32)
PADDED = APPEND | {"cache_leftpad": ints([0, 1])}


def rotated(width, columns):
    new = qkv((2, 3), (2, 3), width)
    return APPEND | new | dict.fromkeys(["k_cache", "v_cache"], t(2, 32, 2, width)) | rotary(32, columns // 2)


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        *[(base, "") for base in (READ, APPEND, BLOCKS, READ | {"cache_seqlens": None})],
        (READ | caches(2, 32, dtype="float16"), "mixed-dtypes"),
        (READ | caches(2, 32, stride=[8192, 256, 128, 2]), "not-contiguous"),
        (READ | {"v_cache": t(2, 33, 2, 64)}, "key-value-mismatch"),
        (READ | {"cache_seqlens": ints([0, 29], dtype="int64")}, "kvcache-lengths-form"),
        (READ | {"cache_seqlens": [0, 29]}, "kvcache-lengths-form"),
        (READ | {"cache_seqlens": ints([29])}, "length-count-mismatch"),
        (READ | {"cache_seqlens": ints([0, 29], device="cpu")}, "tensor-on-host"),
        (READ | {"cache_seqlens": ints([-1, 29])}, "negative-length"),
        (READ | {"cache_seqlens": 32}, ""),
        (APPEND | {"cache_seqlens": 30}, "kvcache-overflow"),
        (APPEND | {"cache_seqlens": ints([0, 30])}, "kvcache-overflow"),
        (APPEND | {"q": t(2, 33, 8, 64)}, "kvcache-overflow"),
        (APPEND | {"v": None}, "kvcache-append"),
        (APPEND | {"v": t(2, 3, 8, 64)}, "kvcache-append"),
        (BLOCKS | {"cache_seqlens": ints([253, 0])}, ""),
        (BLOCKS | {"cache_seqlens": ints([254, 0])}, "block-id-out-of-range"),
        (BLOCKS | {"cache_seqlens": 253}, ""),
        (BLOCKS | {"cache_seqlens": 254}, "block-id-out-of-range"),
        (BLOCKS | {"cache_seqlens": ints([254, 0]), "block_table": ints([[3], [0]])}, "kvcache-overflow"),
        (BLOCKS | {"block_table": ints([[3, 99], [0, -1]], stride=[1, 2])}, ""),
        (BLOCKS | {"block_table": ints([[3, 0]])}, "block-table-rows"),
        (BLOCKS | caches(4, 16) | {"cache_seqlens": 0}, "flash-page-size"),
        (BLOCKS | {"cache_batch_idx": ints([0, 1])}, "kvcache-paged-options"),
        (READ | caches(3, 32), ""),
        (READ | caches(1, 32), "kvcache-row-out-of-range"),
        (READ | caches(1, 32) | {"cache_batch_idx": ints([0, 0])}, ""),
        (READ | {"cache_batch_idx": ints([-1, 0])}, "kvcache-row-out-of-range"),
        (APPEND | rotary(32, 32), ""),
        *[(APPEND | rotary(*shape), "kvcache-rotary") for shape in ((31, 32), (32, 40), (32, 12), (32,))],
        (APPEND | rotary(32, 32, dtype="float32"), "mixed-dtypes"),
        (APPEND | {"rotary_cos": t(32, 32)}, "kvcache-rotary"),
        (READ | rotary(32, 32), "kvcache-rotary"),
        (APPEND | {"cache_leftpad": ints([3, 32])}, ""),
        (APPEND | {"cache_leftpad": ints([4, 0])}, "kvcache-left-padding"),
        (READ | {"num_splits": 128}, ""),
        (READ | {"num_splits": 129}, "too-many-splits"),
        *[(altered(READ, name, stride=[8192, 256, 128, 2]), "not-contiguous") for name in ("k_cache", "v_cache")],
        (altered(READ, "cache_seqlens", stride=[2]), "not-contiguous"),
        (READ | {"cache_seqlens": -1}, "negative-length"),
        (APPEND | {"q": t(2, 32, 8, 64)}, ""),
        (APPEND | {"k": t(2, 3, 8, 64)}, "kvcache-append"),
        (altered(APPEND, "v", dtype="float16"), "mixed-dtypes"),
        (altered(APPEND, "k", device="cpu"), "tensor-on-host"),
        (altered(BLOCKS, "block_table", device="cpu"), "tensor-on-host"),
        (BLOCKS | {"cache_leftpad": ints([0, 1])}, "kvcache-paged-options"),
        (ROTATED | {"rotary_sin": t(33, 32)}, "kvcache-rotary"),
        *[(altered(ROTATED, name, stride=[64, 1]), "not-contiguous") for name in ("rotary_cos", "rotary_sin")],
        (altered(ROTATED, "rotary_sin", device="cpu"), "tensor-on-host"),
        (rotated(57, 64), ""),
        *[(rotated(*widths), "kvcache-rotary") for widths in ((56, 64), (120, 128))],
        (altered(PADDED, "cache_leftpad", stride=[2]), "not-contiguous"),
        (PADDED | {"cache_leftpad": ints([-1, 0])}, "negative-length"),
    ],
)
def test_kvcache(kwargs, rules):
    assert found(call(KVCACHE, kwargs)) == rules


PROBS = {"return_attn_probs": True}
DROPPED = PROBS | {"dropout_p": 0.1}


@pytest.mark.parametrize(
    ("op", "kwargs", "result"),
    [
        (VARLEN, PACKED, "bfloat16[6, 8, 64]"),
        (VARLEN, PACKED | PROBS, "bfloat16[6, 8, 64] float32[8, 6] bfloat16[0]"),
        (DENSE, BATCHED, "bfloat16[2, 9, 8, 64]"),
        (
            DENSE,
            qkv((2, 128), (2, 129)) | DROPPED,
            "bfloat16[2, 128, 8, 64] float32[2, 8, 128] bfloat16[2, 8, 128, 256]",
        ),
        (
            DENSE,
            qkv((2, 129), (2, 128)) | DROPPED,
            "bfloat16[2, 129, 8, 64] float32[2, 8, 129] bfloat16[2, 8, 256, 128]",
        ),
        (KVCACHE, READ, "bfloat16[2, 3, 8, 64]"),
        (KVCACHE, READ | {"return_softmax_lse": True}, "bfloat16[2, 3, 8, 64] float32[2, 8, 3]"),
    ],
)
def test_results(op, kwargs, result):
    assert returned(call(op, kwargs)) == result


def test_an_int_length_was_once_repeated_for_each_row_of_the_cache():
    spare_row = call(KVCACHE, READ | caches(3, 32) | {"cache_seqlens": 5})
    assert [found(spare_row, versions={"flash-attn": v}) for v in ("2.8.3", "2.8.4")] == ["kvcache-lengths-form", ""]
    assert found(spare_row) == ""


@pytest.mark.parametrize(("index", "rules"), [(1, ""), (2, "dtype-mismatch shape-mismatch")])
def test_the_results_can_be_merged(index, rules):
    part, lse = {"result_of": 0, "index": 0}, {"result_of": 0, "index": index}
    merge = {"output": t(6, 8, 64), "prefix_output": part, "suffix_output": part, "prefix_lse": lse, "suffix_lse": lse}
    attend = call(VARLEN, PACKED | {"return_attn_probs": True, "dropout_p": 0.1})
    assert found(attend, call("vllm._custom_ops.merge_attn_states", merge)) == rules


def test_a_call_as_transformers_makes_it(module):
    def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
        return q

    module("flash_attn", flash_attn_varlen_func)
    q, k, offsets = torch.zeros(6, 8, 64), torch.zeros(2, 6, 64).transpose(0, 1), torch.tensor([0, 1, 6]).int()
    rest = (offsets, offsets, offsets.diff().max(), offsets.diff().max())
    with guard():
        assert broken(flash_attn_varlen_func, q, k, k, *rest) == ["unsupported-dtype"]
        flash_attn_varlen_func(q, k, k, *rest)  # shapecheck: ignore[unsupported-dtype]
