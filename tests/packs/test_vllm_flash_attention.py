import gc
import weakref

import pytest
import torch

from examples.founding.cpu_engine import reconstruction
from shapecheck import guard
from tests.helpers import accepts
from tests.packs.calls import altered, call, found, ints, judge, returned, t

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
SCALED = FA3 | qkv(dtype=FP8) | SCALES
LATENT = FA3 | qkv(64, 256) | {"q_v": t(6, 8, 256)}
PARALLEL = FA3 | {"cp_world_size": 2, "cp_tot_seqused_k": ints([40, 10])}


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
        (FA2 | {"fa_version": 1}, "unsupported-in-fa-version"),
        (FA2 | {"cu_seqlens_k": ints([0, 20, 25])}, "key-lengths-choice"),
        (altered(FA2, "k", device="cpu"), "tensor-on-host"),
        (FA2 | {"out": t(6, 8, 64, stride=[1024, 128, 2])}, "not-contiguous"),
        (FA2 | {"q_v": t(6, 8, 64)}, "unsupported-in-fa-version"),
        (FA2 | {"num_splits": 1}, ""),
        (FA3 | {"num_splits": 256}, ""),
        *[(FA2 | SCALES | {"scheduler_metadata": t(3, dtype="int32"), name: None}, "") for name in SCALES],
        *[(FA3 | qkv(*widths), "") for widths in ((256,), (136, 104), (64, 512))],
        *[(FA3 | qkv(*widths), "unsupported-head-size") for widths in ((264,), (60, 64), (64, 60))],
        *[(FA3 | qkv(*widths), "value-width") for widths in ((128, 104), (200, 128), (192, 96), (192, 136), (64, 520))],
        (FA3 | qkv(64, 256, dtype=FP8), ""),
        *[(altered(SCALED, name, dtype="bfloat16"), "descale-shape") for name in SCALES],
        (altered(SCALED, "v_descale", device="cpu"), "tensor-on-host"),
        (FA3 | {"s_aux": t(8, device="cpu")}, "tensor-on-host"),
        *[(FA3 | {"s_aux": sinks}, "sink-shape") for sinks in (t(16), t(8, stride=[2]))],
        (FA3 | {"q": t(6, 64, 64), "s_aux": t(64)}, ""),
        (FA3 | dict.fromkeys("kv", t(8, 16, 1, 64)) | {"q": t(6, 65, 64), "s_aux": t(65)}, "sink-shape"),
        (FA3 | qkv(192, 128) | {"s_aux": t(8)}, "sink-shape"),
        (LATENT, ""),
        (LATENT | {"q_v": t(6, 8, 512)}, "latent-query"),
        (altered(LATENT, "q_v", dtype="float16"), "latent-query"),
        (altered(LATENT, "q", "k", "v", "q_v", dtype=FP8), "latent-query"),
        (LATENT | qkv(256), "latent-query"),
        (FA3 | {"cp_world_size": 0}, "context-parallel"),
        (PACKED | {"fa_version": 3, "cp_world_size": 2, "cp_tot_seqused_k": ints([40])}, "context-parallel"),
        *[(PARALLEL | {"causal": False, "window_size": window}, "context-parallel") for window in ([0, 0], [-1, 1])],
        (FA3 | {"scheduler_metadata": t(3, dtype="int32", stride=[2])}, "not-contiguous"),
    ],
)
def test_the_call(kwargs, rules):
    assert found(call(VARLEN, kwargs)) == rules


@pytest.mark.parametrize(
    ("kwargs", "result"),
    [
        (SCALED, "bfloat16[6, 8, 64]"),
        (FA3 | qkv(192, 128, dtype="float16") | {"return_softmax_lse": True}, "float16[6, 8, 128] float32[8, 6]"),
    ],
)
def test_results(kwargs, result):
    assert returned(call(VARLEN, kwargs)) == result


@pytest.mark.parametrize(("width", "rules"), [(72, "unsupported-head-size"), (224, "unsupported-head-size"), (96, "")])
def test_older_builds_take_fewer_head_sizes(width, rules):
    attend = call(VARLEN, FA2 | qkv(width))
    assert [found(attend, versions={"vllm": v}) for v in ("0.11.1", "0.12.0")] == [rules, ""]


@pytest.mark.parametrize(
    ("changes", "rules"),
    [
        (qkv(512), ""),
        (qkv(320), "unsupported-head-size"),
        ({"k": t(8, 16, 2, 64, dtype=FP8), "v": t(8, 16, 2, 64, dtype=FP8)}, "mixed-dtypes"),
        ({"s_aux": t(8, dtype="float32")}, ""),
        ({"alibi_slopes": t(8, dtype="float32")}, "unsupported-in-fa-version"),
        ({"seqused_k": ints([33, 5]), "max_seqlen_k": 33}, "block-table-too-narrow"),
        (qkv(keys=(25,)) | {"block_table": None, "cu_seqlens_k": ints([0, 20, 25])}, ""),
    ],
)
def test_flash_attention_4(changes, rules):
    assert found(call(VARLEN, FA2 | {"fa_version": 4} | changes)) == rules


def test_a_mask_for_flash_attention_4_is_said_to_be_unchecked():
    outcome = judge(call(VARLEN, FA2 | {"fa_version": 4, "aux_tensors": [t(6)]}))
    assert (outcome.findings, list(outcome.skipped)) == ([], ["remaining-rules"])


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
        ("0.16.0", 993, {}, [1]),
        ("0.17.0", 993, {"max_seqlen_k": 257}, [1993]),
        ("0.17.0", 5, {"max_seqlen_k": 256}, [17]),
        ("0.17.0", 5, {"causal": False, "window_size": [0, -1]}, [17]),
        ("0.17.0", 5, {"causal": False, "window_size": [-1, 3]}, [17]),
        ("0.17.0", 5, {"causal": False, "window_size": [-1, 4]}, [9]),
        ("0.17.0", 5, {"causal": False, "window_size": [-2, -2]}, [9]),
        ("0.17.0", 5, {"max_seqlen_q": 1, "window_size": [-2, -1]}, [17]),
        ("0.17.0", 5, {"max_seqlen_q": 1, "window_size": [-1, -2]}, [17]),
        ("0.17.0", 5, {"max_seqlen_q": 1, "block_table": None} | qkv(128, keys=(5, 20)), [9]),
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
        ({"batch_size": 1, "cache_seqlens": ints([20]), "cu_seqlens_q": ints([0, 5])}, "plan-batch-mismatch"),
        ({"headdim": 32, "headdim_v": 64}, "plan-heads-mismatch"),
        ({"pack_gqa": True}, "plan-options-mismatch"),
        ({"cache_leftpad": ints([0, 1])}, "plan-options-mismatch"),
        ({"cu_seqlens_k_new": ints([0, 1, 2])}, "plan-options-mismatch"),
    ],
)
def test_a_plan_and_its_call_agree(changes, rules):
    assert found(call(PLANNER, PLAN | changes), call(VARLEN, FA3 | {"scheduler_metadata": {"result_of": 0}})) == rules


@pytest.mark.parametrize(
    ("changes", "rules"),
    [
        ({"cache_seqlens": ints([20, 5, 5])}, "plan-batch-mismatch"),
        ({"cu_seqlens_q": ints([0, 5])}, "plan-batch-mismatch"),
        ({"cu_seqlens_q": ints([0, 1, 6], stride=[2])}, "not-contiguous"),
        ({"cu_seqlens_q": ints([0, 5, 1])}, "lengths-not-cumulative"),
        ({"max_seqlen_q": 4}, "max-length-too-small"),
    ],
)
def test_the_planner(changes, rules):
    assert found(call(PLANNER, PLAN | changes)) == rules


EVEN = {"cu_seqlens_q": ints([0, 3, 6]), "max_seqlen_q": 3}


@pytest.mark.parametrize(
    ("plan", "kwargs"),
    [
        (EVEN | {"cu_seqlens_q": None}, FA3 | EVEN),
        ({"page_size": None}, PACKED | {"fa_version": 3}),
        ({"causal": False, "window_size": [-2, -2]}, FA3 | {"causal": False}),
    ],
)
def test_other_calls_that_agree_with_their_plan(plan, kwargs):
    assert found(call(PLANNER, PLAN | plan), call(VARLEN, kwargs | {"scheduler_metadata": {"result_of": 0}})) == ""


@pytest.mark.parametrize(
    ("changes", "is_skipped"), [({}, True), ({"num_splits": 1}, False), ({"max_seqlen_k": 256}, False)]
)
def test_the_size_of_an_unseen_plan_is_skipped_only_if_the_gpu_decides_it(changes, is_skipped):
    kwargs = FA3 | {"max_seqlen_k": 257, "scheduler_metadata": t(9, dtype="int32")} | changes
    outcome = judge(call(VARLEN, kwargs), versions={"vllm": "0.27.0"})
    assert (outcome.findings, "plan-size-mismatch" in outcome.skipped) == ([], is_skipped)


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
