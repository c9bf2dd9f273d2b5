"""SGLang's `fast_topk_v2`, and its two forms that also turn the chosen keys into indices of a cache."""

from jaxtyping import Float32, Int32

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.vocabulary import Array, contiguous, each_at_most, on_device, tensor
from shapecheck.vocabulary import lengths as values_of

_SOURCE = "source: sgl-project/sglang 0c3a38c5, sgl-kernel/csrc/elementwise/topk.cu; sglang-kernel 0.4.10, top_k.py"

COUNT = Rule(
    "fast-topk-count",
    "the kernel is built to choose 2048 keys",
    hint="use torch.topk for another index_topk",
    source=_SOURCE,
    messages=("is only optimized for deepseek v3.2 model, where topk=2048",),
)
ROWS = Rule(
    "fast-topk-rows",
    "each row of score has a length, and a start or offset if there are any",
    hint="pad or cut them together with the rows of score",
    source=_SOURCE,
    messages=("lengths.size(0) == B", "row_starts.size(0) == B", "topk_indices_offset.size(0) == B"),
)
COLUMNS = Rule(
    "fast-topk-columns",
    "the kernel would read past the end of a row",
    hint="size the scores and the page table by the longest request",
    source=_SOURCE + "; nothing checks it",
)
TABLE = Rule(
    "fast-topk-table",
    "the page table has a row for each request of cu_seqlens_q, and no request is without a row of score",
    hint="cut the table and the offsets to the same requests",
    source=_SOURCE,
    messages=("src_page_table.size(0) == prefill_bs", "prefill_bs <= B"),
)


def check_scores(score: Array, lengths: Array, topk: int, row_starts: Array | None) -> Array:
    require(topk == 2048, COUNT)
    require(on_device(score, lengths, row_starts), flash.ON_DEVICE)
    require(score.stride(1) == 1 and contiguous(lengths), flash.NOT_CONTIGUOUS)
    require(len(lengths) == score.shape[0], ROWS)
    if row_starts is not None:
        require(len(row_starts) == score.shape[0], ROWS)
    # A row of at most topk keys is chosen whole, without a look at its scores.
    require(each_at_most(values_of(lengths), max(score.shape[1], topk)), COLUMNS)
    return tensor((score.shape[0], topk), "int32")


@contract_for("sgl_kernel.fast_topk_v2", aliases=["sgl_kernel.top_k.fast_topk_v2"])
def fast_topk_v2(
    score: Float32[Array, "_ _"],
    lengths: Int32[Array, "_"],
    topk: int,
    row_starts: Int32[Array, "_"] | None = None,
) -> Array:
    return check_scores(score, lengths, topk, row_starts)


@contract_for("sgl_kernel.fast_topk_transform_fused", aliases=["sgl_kernel.top_k.fast_topk_transform_fused"])
def fast_topk_transform_fused(
    score: Float32[Array, "_ _"],
    lengths: Int32[Array, "_"],
    page_table_size_1: Int32[Array, "_ _"],
    cu_seqlens_q: Int32[Array, "_"],
    topk: int,
    row_starts: Int32[Array, "_"] | None = None,
) -> Array:
    require(on_device(page_table_size_1, cu_seqlens_q), flash.ON_DEVICE)
    require(page_table_size_1.stride(1) == 1 and contiguous(cu_seqlens_q), flash.NOT_CONTIGUOUS)
    require(page_table_size_1.shape[0] == len(cu_seqlens_q) - 1 <= score.shape[0], TABLE)
    require(each_at_most(values_of(lengths), page_table_size_1.shape[1]), common.TABLE_WIDTH)
    return check_scores(score, lengths, topk, row_starts)


@contract_for(
    "sgl_kernel.fast_topk_transform_ragged_fused", aliases=["sgl_kernel.top_k.fast_topk_transform_ragged_fused"]
)
def fast_topk_transform_ragged_fused(
    score: Float32[Array, "_ _"],
    lengths: Int32[Array, "_"],
    topk_indices_offset: Int32[Array, "_"],
    topk: int,
    row_starts: Int32[Array, "_"] | None = None,
) -> Array:
    require(on_device(topk_indices_offset), flash.ON_DEVICE)
    require(len(topk_indices_offset) == score.shape[0], ROWS)
    return check_scores(score, lengths, topk, row_starts)
