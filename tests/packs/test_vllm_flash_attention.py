import gc
import weakref

import pytest
import torch

from examples.founding.cpu_engine import reconstruction
from shapecheck import guard
from tests.helpers import accepts
from tests.packs.calls import call, found, ints, judge, t

VARLEN, PLANNER = "vllm.vllm_flash_attn.flash_attn_varlen_func", "vllm.vllm_flash_attn.get_scheduler_metadata"
FP8 = "float8_e4m3fn"


def qkv(width=64, value_width=None, keys=(8, 16), **more):
    return {
        "q": t(6, 8, width, **more),
        "k": t(*keys, 2, width, **more),
        "v": t(*keys, 2, value_width or width, **more),
    }


SIZES = {"cu_seqlens_q": ints([0, 1, 6]), "max_seqlen_q": 5, "max_seqlen_k": 20, "causal": True}
FA2 = qkv() | SIZES | {"seqused_k": ints([20, 5]), "block_table": ints([[1, 2], [3, 99]])}
FA3 = FA2 | {"fa_version": 3}
PACKED = qkv(keys=(25,)) | SIZES | {"cu_seqlens_k": ints([0, 20, 25])}
DECODE = FA2 | {"cu_seqlens_q": ints([0, 1, 2]), "max_seqlen_q": 1}
SCALES = dict.fromkeys(["q_descale", "k_descale", "v_descale"], t(2, 2, dtype="float32"))


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        *[(base, "") for base in (FA2, FA3, PACKED)],
        (FA2 | {"q": t(1, 6, 8, 64)}, "shape-mismatch"),
        (FA2 | qkv(keys=(128,)), "rank-mismatch"),
        (FA2 | {"k": t(8, 16, 2, 32)}, "head-width-mismatch"),
        (FA2 | {"v": t(9, 16, 2, 64)}, "key-value-mismatch"),
        (FA2 | qkv(60), "unsupported-head-size"),
        (FA3 | qkv(72, dtype=FP8), "unsupported-head-size"),
        (FA3 | qkv(192, 128), ""),
        (FA3 | qkv(128, 64), "value-width"),
        (FA3 | qkv(64, 512, dtype=FP8), "unsupported-dtype"),
        (PACKED | {"cu_seqlens_k": None}, "key-lengths-choice"),
        (PACKED | {"seqused_k": ints([20, 5])}, "key-lengths-choice"),
        (FA2 | {"seqused_k": None, "cu_seqlens_k": ints([0, 20, 25])}, "key-lengths-choice"),
        (FA2 | {"block_table": ints([[1, 2], [3, 99]], device="cpu")}, "tensor-on-host"),
        (FA2 | {"block_table": ints([[1, 2], [3, 99]], stride=[1, 2])}, "not-contiguous"),
        (PACKED | {"cu_seqlens_k": ints([0, 20])}, "shape-mismatch"),
        (FA2 | {"block_table": ints([[1, 2], [3, 4], [0, 0]])}, "block-table-rows"),
        (FA3 | qkv(keys=(8, 10)), ""),
        (FA2 | {"out": t(6, 8, 64, dtype="float16")}, "output-mismatch"),
        (FA3 | qkv(dtype=FP8) | SCALES | {"k_descale": t(1, dtype="float32")}, "descale-shape"),
        (FA3 | {"k_descale": t(1)}, ""),
        (FA2 | {"seqused_k": ints([20, -1]), "causal": False}, "negative-length"),
        (PACKED | qkv(keys=(24,)), "offsets-exceed-rows"),
        (FA2 | {"max_seqlen_q": 4}, "max-length-too-small"),
        (FA2 | {"max_seqlen_q": ints([9]) | {"tensor": [], "values": 9}}, ""),
        (DECODE, "decode-rows-mismatch"),
        (DECODE | {"window_size": [7, 0]}, ""),
        (DECODE | {"fa_version": 3}, ""),
        (FA2 | {"s_aux": t(8)}, "unsupported-in-fa-version"),
        (FA2 | {"num_splits": 2}, "unsupported-in-fa-version"),
        (FA2 | SCALES | {"scheduler_metadata": t(3, dtype="int32")}, "unsupported-in-fa-version"),
        (FA2 | {"scheduler_metadata": t(99, dtype="int32")}, ""),
        (FA2 | {"alibi_slopes": t(2, 8, dtype="float32")}, ""),
        (FA2 | {"alibi_slopes": t(16, dtype="float32")}, "alibi-slopes"),
        (FA2 | {"alibi_slopes": t(8)}, "alibi-slopes"),
        (FA3 | {"s_aux": t(8, dtype="float32")}, "sink-shape"),
        (FA3 | {"q_v": t(6, 8, 64)}, "latent-query"),
        (FA3 | {"cp_rank": 1}, "context-parallel"),
        (FA3 | {"cp_world_size": 2}, "context-parallel"),
        (FA3 | {"cp_world_size": 2, "cp_tot_seqused_k": ints([40, 10])}, ""),
        (FA3 | {"cp_world_size": 2, "cp_tot_seqused_k": ints([40, 10]), "window_size": [3, 0]}, "context-parallel"),
        (FA2 | {"window_size": [3]}, "window-form"),
        (FA3 | {"num_splits": 257}, "too-many-splits"),
        (FA3 | qkv(keys=(2, 20)) | {"block_table": None}, ""),
        (FA3 | {"block_table": None}, "padded-keys-shape"),
        (FA2 | qkv(keys=(2, 20)) | {"block_table": None}, "unsupported-in-fa-version"),
        (FA2 | {"cu_seqlens_q": ints([1, 2, 6])}, "offsets-not-from-zero?"),
        (FA2 | {"seqused_k": ints([20, 4])}, "causal-rows-without-keys?"),
        (FA2 | {"seqused_k": ints([20, 0])}, ""),
    ],
)
def test_the_call(kwargs, rules):
    assert found(call(VARLEN, kwargs)) == rules


def test_older_builds_take_fewer_head_sizes():
    narrow = call(VARLEN, FA2 | qkv(72))
    assert [found(narrow, versions={"vllm": v}) for v in ("0.11.1", "0.12.0")] == ["unsupported-head-size", ""]


def test_flash_attention_4_is_said_to_be_unchecked():
    outcome = judge(call(VARLEN, FA2 | qkv(512) | {"fa_version": 4}))
    assert (outcome.findings, list(outcome.skipped.values())) == ([], ["FlashAttention 4 has no contract"])


@pytest.mark.parametrize(
    ("version", "batch", "changes", "sizes"),
    [
        ("0.8.5", 5, {}, [6]),
        ("0.10.0", 5, {"num_splits": 1}, [6]),
        ("0.8.5", 992, {}, [993]),
        ("0.8.5", 993, {}, [1]),
        ("0.10.1", 5, {"num_splits": 1}, [1]),
        ("0.16.0", 5, {"num_splits": 32}, [6]),
        ("0.17.0", 5, {"causal": False}, [9]),
        ("0.17.0", 5, {}, [17]),
        ("0.17.0", 5, {"causal": False, "window_size": [3, -1]}, [17]),
        ("0.17.0", 5, {"causal": False, "window_size": [19, -1]}, [9]),
        ("0.17.0", 5, {"max_seqlen_q": 1}, [9]),
        ("0.17.0", 5, {"max_seqlen_q": 1} | qkv(128), [17]),
        ("0.27.0", 5, {"num_splits": 32}, [25]),
        ("0.27.0", 5, {"max_seqlen_k": 257}, [17, 25]),
        ("0.27.0", 5, {"max_seqlen_k": 257, "num_splits": 1}, [17]),
        ("0.35.0rc1", 993, {"num_splits": 32}, [1993]),
        (None, 5, {"num_splits": 1}, [1, 6, 17]),
    ],
)
def test_the_size_of_a_plan_in_each_version(version, batch, changes, sizes):
    unread = {"cu_seqlens_q": t(batch + 1, dtype="int32"), "seqused_k": t(batch, dtype="int32")}
    kwargs = FA3 | unread | {"block_table": t(batch, 2, dtype="int32")} | changes
    versions = {"vllm": version} if version else {}

    def fits(size):
        return not found(call(VARLEN, kwargs | {"scheduler_metadata": t(size, dtype="int32")}), versions=versions)

    assert [size for size in (*range(1, 34), 993, 994, 1993, 2989) if fits(size)] == sizes


PLAN = SIZES | {"batch_size": 2, "cache_seqlens": ints([20, 5]), "page_size": 16}
PLAN |= {"num_heads_q": 8, "num_heads_kv": 2, "headdim": 64}


@pytest.mark.parametrize(
    ("changes", "rules"),
    [
        ({}, ""),
        ({"qkv_dtype": {"torch_dtype": "float16"}, "has_softcap": True, "headdim_v": 64}, ""),
        ({"causal": False, "window_size": [19, 0]}, ""),
        ({"cache_seqlens": ints([20, 5], dtype="int64")}, "dtype-mismatch"),
        ({"cache_seqlens": ints([20, 5], device="cpu")}, "tensor-on-host"),
        ({"num_heads_kv": 3}, "heads-not-divisible plan-heads-mismatch"),
        ({"qkv_dtype": {"torch_dtype": "float32"}}, "plan-options-mismatch unsupported-dtype"),
        ({"max_seqlen_k": 19}, "max-length-too-small plan-lengths-mismatch"),
        ({"max_seqlen_q": 6}, "plan-lengths-mismatch"),
        ({"headdim_v": 32}, "plan-heads-mismatch"),
        ({"window_size": [3, 0]}, "plan-mask-mismatch"),
        ({"page_size": None}, "plan-options-mismatch"),
        ({"qkv_dtype": {"torch_dtype": FP8}}, "plan-options-mismatch"),
        ({"sm_margin": 8}, "plan-options-mismatch"),
        ({"max_seqlen_k_new": 1}, "plan-options-mismatch"),
    ],
)
def test_a_plan_and_its_call_agree(changes, rules):
    assert found(call(PLANNER, PLAN | changes), call(VARLEN, FA3 | {"scheduler_metadata": {"result_of": 0}})) == rules


def test_guards_follow_a_plan_by_identity_and_keep_no_tensor_alive(counts):
    with reconstruction("vllm_17283") as bug, guard():
        given = bug.prefix_arguments(1, 8, 32)
        planned_lengths = weakref.ref(given["seqused_k"])
        given |= {"seqused_k": torch.tensor([20]).int(), "block_table": torch.tensor([[1, 3]]).int(), "fa_version": 3}
        gc.collect()
        assert planned_lengths() is None

        def attend(plan):
            return accepts(
                bug.flash_attn_varlen_func, bug.QUERY, bug.KEYS, bug.VALUES, **given | {"scheduler_metadata": plan}
            )

        plan = given["scheduler_metadata"]
        assert not attend(plan)
        assert attend(plan.clone())
        assert not attend(plan.repeat(20))
        assert attend(plan.copy_(plan.clone()))
    assert counts().skipped["plan-mask-mismatch", "the plan's origin is not known"] == 3
