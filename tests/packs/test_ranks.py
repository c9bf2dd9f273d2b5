"""A tensor with an axis too few or too many is named as such, whichever argument it is."""

import pytest

from tests.packs import test_ascend_apply_rotary as rotary
from tests.packs import test_ascend_atb as atb
from tests.packs import test_ascend_attention as attention
from tests.packs import test_ascend_chunked as chunked
from tests.packs import test_ascend_fusion as fusion
from tests.packs import test_ascend_gather as gather
from tests.packs import test_ascend_scatter as scatter
from tests.packs import test_flash_attn as upstream
from tests.packs import test_vllm_flash_attention as vllm
from tests.packs import test_vllm_ops as ops
from tests.packs.calls import call, found, t

RANK = "rank-mismatch"
CALLS = [
    (attention.FUSED, attention.PACKED, "query key value", RANK),
    (attention.FUSED, attention.NZ, "query value", RANK),
    (attention.INCRE, attention.DECODE, "query", RANK),
    (fusion.FUSION, fusion.BASE, "query key value", RANK),
    (atb.RING, atb.FIRST, "q_nope q_rope k_nope k_rope value", RANK),
    (atb.PAGED, atb.DECODE, "query key_cache value_cache out", RANK),
    (atb.WRITE, atb.STORE, "key value key_cache value_cache", RANK),
    (atb.FLASH, atb.PREFILL, "key value", RANK),
    (atb.ROTARY, atb.BATCHED, "query", "rotated-tensor-rank"),
    (chunked.QLENS, chunked.PREFIX, "value_cache", RANK),
    (gather.GATHER, gather.GATHERED, "key_cache value_cache", RANK),
    (gather.GATHER, gather.GATHERED, "value", "gather-buffer-shape"),
    (scatter.SINGLE, scatter.LATENT, "key key_cache", RANK),
    (scatter.SCATTER, scatter.PLAIN, "key value slot_mapping", RANK),
    (rotary.APPLY, rotary.STEP, "query key", RANK),
    (upstream.VARLEN, upstream.PACKED, "k v", RANK),
    (upstream.VARLEN, upstream.PAGED, "k v", RANK),
    (upstream.KVCACHE, upstream.READ, "cache_seqlens", "kvcache-lengths-form"),
    (vllm.VARLEN, vllm.FA2, "k v", RANK),
    (ops.WRITE, ops.PLAIN, "key_cache value_cache", "cache-write-shape"),
]


@pytest.mark.parametrize(
    ("op", "kwargs", "name", "rule"),
    [(op, kwargs, name, rule) for op, kwargs, names, rule in CALLS for name in names.split()],
)
def test_one_tensor_of_another_rank(op, kwargs, name, rule):
    shape, dtype = kwargs[name]["tensor"], kwargs[name]["dtype"]
    for other in (shape[1:], [1, *shape]):
        assert found(call(op, kwargs | {name: t(*other, dtype=dtype)})) == rule, other


@pytest.mark.parametrize(
    ("op", "kwargs", "names"),
    [
        (attention.FUSED, attention.PACKED, "query key value"),
        (attention.FUSED, attention.PACKED, "key value"),
        (atb.FLASH, atb.FLAT, "key value"),
        (rotary.APPLY, rotary.STEP, "query key cos sin"),
        (vllm.VARLEN, vllm.FA2, "k v"),
    ],
)
def test_tensors_that_agree_on_too_many_axes(op, kwargs, names):
    larger = {name: t(1, *kwargs[name]["tensor"]) for name in names.split()}
    assert found(call(op, kwargs | larger)) == RANK
