"""Limits that depend on the GPU: applied if the settings name one, and skipped only where a call depends on them."""

import pytest

from tests.packs.calls import found, judge, t
from tests.packs.test_flash_builds import saved

KERNEL, OPTION, FP8 = "unsupported-gpu", "unsupported-on-gpu", "float8_e4m3fn"


def on(capability):
    return {"versions": {"compute-capability": capability}}


def attention(name, width, value_width, dtype="bfloat16"):
    q, k, v = (t(2, 16, 8, each, dtype=dtype) for each in (width, width, value_width))
    return saved(f"cuda/{name}/dense/plain", q=q, k=k, v=v)


def logits(heads):
    rows = saved("cuda/indexer/logits/packed")["kwargs"]["q"]["tensor"][0]
    return saved(
        "cuda/indexer/logits/packed", q=t(rows, heads, 128, dtype=FP8), weights=t(rows, heads, dtype="float32")
    )


def decode(**changes):
    return saved("cuda/flashinfer/trtllm/decode/pass", backend="auto", **changes)


@pytest.mark.parametrize(
    ("name", "built_for", "other"),
    [
        ("pytorch/varlen_attn/plain", "8.0", "7.5"),
        ("cuda/flash_attn_3/dense/plain", "8.6", "7.5"),
        ("cuda/flash_attn_4/dense/plain", "12.0", "7.5"),
        ("cuda/vllm/varlen/paged-mixed-fa2", "8.9", "7.0"),
        ("cuda/vllm/varlen/paged-window-fa3", "9.0", "10.0"),
        ("cuda/flash_mla/decode/dense", "9.0", "10.0"),
        ("cuda/flash_mla/decode/sparse", "10.3", "12.0"),
        ("cuda/flash_mla/sparse_prefill/plain", "9.0", "8.0"),
        ("cuda/flash_mla/sparse_prefill/small-heads", "10.0", "9.0"),
        ("cuda/flash_mla/sm120/pass", "12.1", "10.0"),
        ("cuda/cutlass_mla/decode/vllm", "10.0", "9.0"),
        ("cuda/flashinfer/trtllm/decode/pass", "10.3", "9.0"),
        ("cuda/flashinfer/trtllm/context/pass", "10.0", "12.0"),
        ("cuda/flashinfer/trtllm/xqa/pass", "12.0", "8.0"),
        ("cuda/indexer/logits/packed", "9.0", "8.0"),
    ],
)
def test_a_kernel_is_refused_only_on_a_named_gpu_that_lacks_it(name, built_for, other):
    call = saved(name)
    assert (found(call), found(call, **on(built_for)), found(call, **on(other))) == ("", "", KERNEL)
    assert not {KERNEL, OPTION} & judge(call).skipped.keys()


@pytest.mark.parametrize(
    ("call", "rule", "takes", "refuses"),
    [
        (saved("cuda/flash_attn_3/dense/fp8"), OPTION, "9.0", "8.9"),
        (attention("flash_attn_3", 192, 128), OPTION, "9.0", "8.0"),
        (attention("flash_attn_4", 128, 128, FP8), OPTION, "10.0", "9.0"),
        (attention("flash_attn_4", 160, 160), OPTION, "9.0", "10.3"),
        (attention("flash_attn_4", 64, 512), OPTION, "10.0", "9.0"),
        (saved("cuda/vllm/varlen/fa4-paged-512"), OPTION, "9.0", "10.0"),
        (logits(16), OPTION, "12.0", "9.0"),
        (logits(8), OPTION, "10.0", "12.0"),
        (decode(return_lse=True), "xqa-option", "10.0", "9.0"),
    ],
)
def test_a_call_that_depends_on_the_gpu_is_skipped_until_one_is_named(call, rule, takes, refuses):
    assert (found(call), found(call, **on(takes)), found(call, **on(refuses))) == ("", "", rule)
    assert rule in judge(call).skipped
    assert rule not in judge(call, **on(takes)).skipped


def test_the_default_decode_takes_large_pages_only_on_blackwell():
    call = decode(kv_cache=t(4, 2, 2, 256, 128))
    assert "xqa-option" in judge(call).skipped
    assert "xqa-option" not in judge(decode()).skipped
    assert (found(call, **on("10.0")), found(call, **on("9.0"))) == ("", "unsupported-block-size")


def test_a_named_gpu_settles_the_warnings_about_generations():
    prefill = saved("cuda/flash_mla/sparse_prefill/plain", indices=t(5, 1, 64, dtype="int32"))
    verdicts = found(prefill), found(prefill, **on("9.0")), found(prefill, **on("10.0"))
    assert verdicts == ("flashmla-topk-on-hopper?", OPTION, "")
    product = saved("cuda/vllm/scaled_mm/scaled-mm-not-packed")
    assert (found(product, **on("8.9")), found(product, **on("9.0"))) == ("", "scaled-mm-not-packed?")
