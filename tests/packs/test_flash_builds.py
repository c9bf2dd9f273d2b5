"""FlashAttention 3 and 4, FlashMLA and SGLang's entry points: what case files do not show."""

import json

import pytest
import torch

from shapecheck import stand_ins
from tests.helpers import CASES
from tests.packs.calls import call, found, judge, returned, t


def saved(name, **changes):
    last = json.loads((CASES / f"{name}.json").read_text())["calls"][-1]
    return call(last["op"], last["kwargs"] | changes)


@pytest.mark.parametrize(
    ("name", "changes", "results"),
    [
        ("flash_attn_3/dense/fp8", {"return_attn_probs": True}, "bfloat16[2, 16, 8, 128] float32[2, 8, 16]"),
        ("flash_attn_3/kvcache/paged", {"return_softmax_lse": True}, "bfloat16[2, 8, 128] float32[8, 2]"),
        (
            "flash_attn_4/varlen/gathered",
            {"gather_kv_indices": None, "return_lse": True},
            "bfloat16[9, 8, 512] float32[9, 8]",
        ),
        ("sglang_attention/varlen/float32-output", {}, "float32[9, 8, 64]"),
        ("flash_mla/decode/dense-fp8", {}, "bfloat16[2, 1, 16, 512] float32[2, 16, 1]"),
        ("flash_mla/sparse_prefill/plain", {}, "bfloat16[5, 64, 512] float32[5, 64] float32[5, 64]"),
        ("flash_mla/sparse_prefill/small-heads", {}, "bfloat16[3, 8, 512]"),
        ("flash_mla/sm120/pass", {}, "bfloat16[2, 1, 16, 512]"),
    ],
)
def test_results(name, changes, results):
    assert returned(saved(f"cuda/{name}", **changes)) == results


@pytest.mark.parametrize(
    ("versions", "rules", "is_skipped"),
    [
        ({}, "flashmla-sparse-heads-in-later-builds?", False),
        ({"sgl-kernel": "0.3.21"}, "", False),
        ({"sglang-kernel": "0.4.10"}, "flashmla-sparse-heads", False),
        ({"sgl-flash-mla": "1.0.5"}, "", True),
    ],
)
def test_the_heads_of_sparse_decoding_depend_on_the_build(versions, rules, is_skipped):
    attend = saved("cuda/flash_mla/decode/sparse-with-tensors", q=t(1, 1, 16, 576))
    assert found(attend, versions=versions) == rules
    assert ("remaining-rules" in judge(attend, versions=versions).skipped) == is_skipped


@pytest.mark.parametrize(("requests", "rules"), [(1, ""), (4, "flashmla-splits-count")])
def test_a_schedule_is_followed_from_its_planner(requests, rules):
    sizes = {"cache_seqlens": t(requests, dtype="int32"), "num_q_tokens_per_head_k": 64, "num_heads_k": 1}
    schedule = {"tile_scheduler_metadata": {"result_of": 0, "index": 0}, "num_splits": {"result_of": 0, "index": 1}}
    attend = saved("cuda/flash_mla/decode/sparse-with-tensors", **schedule)
    assert found(call("sgl_kernel.flash_mla.get_mla_metadata", sizes), attend) == rules


@pytest.mark.parametrize("name", ["cuda/vllm/varlen/SM-10", "cuda/vllm/varlen/SM-16", "founding/vllm-17283-size-bug"])
def test_a_wrong_plan_blames_few_parameters(name):
    case = json.loads((CASES / f"{name}.json").read_text())
    [finding] = judge(*case["calls"], **case.get("settings", {})).findings
    assert "scheduler_metadata" in finding.parameters and len(finding.parameters) <= 5


def test_a_window_may_be_a_tensor():
    q = torch.randn(1, 8, 2, 64, dtype=torch.bfloat16)
    with stand_ins("flash_attn"):
        from flash_attn import flash_attn_func

        expected = flash_attn_func(q, q, q, window_size=(3, 0))
        assert flash_attn_func(q, q, q, window_size=torch.tensor([3, 0])).equal(expected)
