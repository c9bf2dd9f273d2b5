"""The rules of DeepSeek-V4.1's operators and of 310P's compressed chunked prefill, as changes to passing cases."""

import json

import pytest

from tests.helpers import CASES
from tests.packs.calls import found, ints, returned, t

A3, ASCEND_950 = {"chip": "A3"}, {"chip": "950"}


def changed(case, **changes):
    """The calls of a case file, with other arguments for the last."""
    *earlier, last = json.loads((CASES / "ascend" / f"{case}.json").read_text())["calls"]
    return [*earlier, last | {"kwargs": last["kwargs"] | changes}]


PLAN = t(1024, dtype="int32")
ATTENTION, INDEXER = "compressed/flash_mla/picked-keys", "compressed/indexer_v3/source"
EPILOG, CHUNKS = "compressed/kv_epilog_v2/four-bit", "attention/splitfuse_v2/chunk-and-decode"
STREAMS = "compressed/hyper_connections/earlier-shares"


@pytest.mark.parametrize(
    ("case", "changes", "versions", "rules"),
    [
        (ATTENTION, {}, A3, ""),
        (ATTENTION, {"ori_win_left": 63}, {}, ""),
        (ATTENTION, {"ori_win_left": 63}, ASCEND_950, ""),
        (ATTENTION, {"ori_win_left": 63}, A3, "sparse-mla-window"),
        (ATTENTION, {"q": t(3, 12, 512), "sinks": None, "metadata": PLAN}, ASCEND_950, ""),
        (ATTENTION, {"q": t(3, 12, 512), "sinks": None, "metadata": PLAN}, A3, "sparse-mla-head-count"),
        (ATTENTION, {"cmp_kv": t(8, 8, 1, 512)}, ASCEND_950, ""),
        (ATTENTION, {"cmp_kv": t(8, 8, 1, 512)}, A3, "unsupported-block-size"),
        (ATTENTION, {"cmp_residual_kv": ints([2, 0])}, {}, "sparse-mla-residual"),
        (ATTENTION, {"cu_seqlens_q": ints([0, 1, 3])}, {}, "compressed-plan-mismatch"),
        (ATTENTION, {"ori_block_table": ints([[1], [8]])}, {}, "block-id-out-of-range"),
        (ATTENTION, {"ori_topk_length": t(2, 1, dtype="int32")}, {}, "compressed-shape-mismatch"),
        (ATTENTION, {"cmp_sparse_indices": t(4, 1, 512, dtype="int32")}, {}, "compressed-shape-mismatch"),
        (INDEXER, {}, ASCEND_950, "unsupported-on-chip"),
        (INDEXER, {"candidate_mode": 3, "candidate_topk_blocks": 0, "candidate_block_size": 0}, {}, ""),
        (INDEXER, {"candidate_mode": 2}, {}, "candidate-rows"),
        (INDEXER, {"candidate_block_size": 16}, {}, "candidate-option"),
        (INDEXER, {"cmp_residual_k": None}, {}, "indexer-residual"),
        (EPILOG, {"quant_mode": " MXFP4_BF16"}, {}, ""),
        (EPILOG, {"cache": t(4, 16, 1, 288, dtype="uint8")}, {}, "quantised-slot-too-narrow"),
        (EPILOG, {"cache": t(4, 16, 1, 288, dtype="uint8"), "quant_group_size": 32}, {}, ""),
        (EPILOG, {"x_scale": 0.5}, {}, "packed-cache-mode"),
        (EPILOG, {}, A3, "unsupported-on-chip"),
        (STREAMS, {"pre_mix": t(4, 4, dtype="float32")}, {}, "compressed-shape-mismatch"),
        (CHUNKS, {"mask_type": None}, {"chip": "310P"}, ""),
        (CHUNKS, {}, A3, "unsupported-on-chip"),
        (CHUNKS, {"mask": t(1, 128, 2048, 16, dtype="float16")}, {}, ""),
        (CHUNKS, {"mask": t(13, 201, dtype="float16")}, {}, "mask-not-2048"),
        (CHUNKS, {"mask": t(2048, 2048, dtype="int8")}, {}, "mask-not-query-dtype"),
        (CHUNKS, {"seq_len": ints([13, 0], device="cpu")}, {}, "request-without-queries"),
        (CHUNKS, {"key_cache": t(8, 128, 2, 128, dtype="float16")}, {}, "cache-shape"),
    ],
)
def test_rules(case, changes, versions, rules):
    assert found(*changed(case, **changes), versions=versions) == rules


def test_results():
    assert returned(*changed(ATTENTION, return_softmax_lse=True)) == "bfloat16[3, 8, 512] float32[1, 3, 8]"
    assert returned(*changed(INDEXER)) == "int32[3, 1, 512] int32[3, 1, 64] int32[3, 1]"
