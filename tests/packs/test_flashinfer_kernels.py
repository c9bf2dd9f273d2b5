"""Edits of FlashInfer's passing cases: what differs by release or backend, what is skipped, and the results."""

import json

import pytest

from tests.helpers import CASES
from tests.packs.calls import call, found, ints, judge, returned, t

FP8, SIZE = "float8_e4m3fn", "workspace-too-small"


def edited(case, *changes):
    """The case's calls, with one set of changes for each of the first ones."""
    calls = json.loads((CASES / f"cuda/flashinfer/{case}.json").read_text())["calls"]
    changes += ({},) * (len(calls) - len(changes))
    return [call(each["op"], each["kwargs"] | change) for each, change in zip(calls, changes, strict=True)]


def release(version):
    return {"versions": {"flashinfer": version}}


def workspace(size):
    return {"float_workspace_buffer": t(size, dtype="uint8")}


MORE_QUERIES = {"q_nope": t(4, 16, 512), "q_pe": t(4, 16, 64)}
CUTLASS = {"backend": "cutlass"}


@pytest.mark.parametrize(
    ("calls", "old", "old_rules", "new", "new_rules"),
    [
        (edited("ragged/flashinfer-5260-bug"), "0.7.2", "not-contiguous", "0.7.3", ""),
        (edited("decode/vllm-40023-bug"), "0.7.0", SIZE, "0.7.1", ""),
        (edited("mla/pass", {}, {}, MORE_QUERIES), "0.7.2", "", "0.7.3", "wrapper-rows-mismatch"),
        (edited("mla/pass", {}, {"kv_len_arr": ints([3, 5])}), "0.6.18", "", "0.7.0", "mla-wrapper-key-lengths"),
        (edited("mla/pass-plan", {}, {"head_dim_kpe": 32}), "0.7.0", "", "0.7.1", "unsupported-head-size"),
        (edited("mla/pass-graph", {"backend": "fa2"}), "0.6.16", "mla-wrapper-fp8", "0.7.7", ""),
        (
            edited("ragged/pass-plan", CUTLASS, {"qo_indptr": ints([0, 1, 6], device="cpu")}),
            *("0.6.16", "tensor-on-host", "0.7.7", ""),
        ),
    ],
)
def test_releases_differ(calls, old, old_rules, new, new_rules):
    assert (found(*calls, **release(old)), found(*calls, **release(new))) == (old_rules, new_rules)


@pytest.mark.parametrize(
    ("size", "rules", "is_skipped"), [(538441727, SIZE, False), (538441728, "", True), (2**32, "", False)]
)
def test_a_workspace_is_too_small_for_all_some_or_no_gpus(size, rules, is_skipped):
    calls = edited("decode/vllm-40023-bug", workspace(size))
    assert found(*calls, **release("0.6.7")) == rules
    assert (SIZE in judge(*calls, **release("0.6.7")).skipped) == is_skipped


LONG = {"qo_indptr": ints([0, 4096]), "kv_indptr": ints([0, 32768]), "fixed_split_size": 2048}
MANY = dict.fromkeys(["qo_indptr", "kv_indptr"], ints([0, 2**18 + 1])) | {"num_qo_heads": 128}
TOKEN_PAIRS = {"query": t(4, 8, 128), "out": None, "q_len_per_req": 2}


@pytest.mark.parametrize(
    ("calls", "rules"),
    [
        (edited("ragged/pass-plan", {"backend": "fa2"}, LONG), SIZE),
        (edited("ragged/pass-plan", {"backend": "fa2"}, LONG | {"disable_split_kv": True}), ""),
        (edited("ragged/pass-plan", {"backend": "fa2"}, LONG | {"fixed_split_size": -1}), ""),
        (edited("ragged/pass-plan", {}, LONG), ""),
        (edited("ragged/pass-plan", CUTLASS, MANY), "wrapper-too-many-tiles"),
        (edited("ragged/pass-plan", CUTLASS, {"window_left": 7}), "wrapper-mask-backend"),
        (edited("ragged/pass-plan", CUTLASS, {"head_dim_qk": 256}), "unsupported-head-size"),
        (edited("ragged/pass-plan", {}, {"qo_indptr_cpu": ints([0, 2, 6], device="cpu")}), "wrapper-rows-mismatch"),
        (edited("ragged/pass-plan", {}, {"custom_mask": t(43, dtype="bool")}), "wrapper-mask-size"),
        (edited("ragged/pass", {}, {}, {"k": t(16, 2, 192), "v": t(16, 2, 128)}), ""),
        (edited("prefill/pass-mask", {}, {"custom_mask": t(4096, dtype="bool")}), ""),
        (edited("mla/pass", {}, {"kv_indptr": ints([0, 2, 3, 3]), "kv_indices": ints([3, 0, 1, -1])}), ""),
        (edited("trtllm/decode/pass", {"seq_lens": ints([20, 5, 999])}), ""),
        (edited("trtllm/decode/pass", {"seq_lens": ints([20, 0]), "block_tables": ints([[3, 0], [-1, -1]])}), ""),
        (edited("trtllm/decode/pass", TOKEN_PAIRS), ""),
        (edited("trtllm/ragged/pass", {"seq_lens": ints([4, 8], "int64", device="cpu")}), ""),
        (edited("trtllm/decode/pass", TOKEN_PAIRS | {"backend": "xqa"}), "xqa-option"),
        (edited("trtllm/decode/pass", {"kv_layout": "NHD"}), "block-table-too-narrow heads-not-divisible"),
        (edited("trtllm/decode/pass-offsets", {"q_len_per_req": 1}), "trtllm-query-lengths"),
        (edited("trtllm/mla/pass", {"backend": "trtllm-gen", "block_tables": ints([[3, 0, 0], [1, 0, 0]])}), ""),
    ],
)
def test_rules(calls, rules):
    assert found(*calls) == rules


@pytest.mark.parametrize(
    ("calls", "rule"),
    [
        (edited("decode/pass", {}, {"q_len_per_req": 2, "head_dim": 128})[:2], "wrapper-needs-tensor-cores"),
        (edited("prefill/pass", {}, {"prefix_len_ptr": ints([1, 1])}), "wrapper-mask-size"),
        (edited("prefill/pass", {}, {}, {"sinks": t(8)}), "sinks-form"),
        (edited("ragged/pass", {"backend": "cudnn"}), "remaining-rules"),
        (edited("mla/pass", CUTLASS), "remaining-rules"),
        (edited("trtllm/decode/pass", {"o_sf_scale": 1.0}), "remaining-rules"),
        (edited("trtllm/context/pass", {"block_tables": ints([[-1, 0], [1, 0]])}), "block-id-out-of-range"),
        (edited("trtllm/mla/pass", {"kv_cache": t(4, 1, 64, 656, dtype="uint8")}), "remaining-rules"),
    ],
)
def test_what_is_not_checked_is_counted(calls, rule):
    outcome = judge(*calls)
    assert outcome.findings == []
    assert rule in outcome.skipped


@pytest.mark.parametrize(
    ("calls", "result"),
    [
        (edited("ragged/pass"), "bfloat16[6, 8, 128] float32[6, 8]"),
        (edited("ragged/pass-graph"), "bfloat16[6, 8, 128] float32[6, 8]"),
        (edited("prefill/pass-forward"), "float16[6, 8, 64]"),
        (edited("mla/pass-metadata"), "bfloat16[3, 16, 512] float32[3, 16]"),
        (edited("merge/pass-states"), "bfloat16[5, 8, 128] float32[5, 8]"),
        (edited("trtllm/decode/pass-offsets"), "bfloat16[4, 8, 128] float32[4, 8]"),
        (edited("trtllm/ragged/pass"), "bfloat16[6, 8, 128] float32[6, 8]"),
        (
            edited("trtllm/mla/pass", {"query": t(2, 1, 16, 576, dtype=FP8), "kv_cache": t(4, 64, 576, dtype=FP8)}),
            "bfloat16[2, 1, 16, 512]",
        ),
    ],
)
def test_results(calls, result):
    assert returned(*calls) == result
