"""vllm-ascend's `npu_sparse_attention_score`. For each key head, each token attends to the blocks that it picked."""

from typing import Any

from jaxtyping import Float32, Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention.checks import CACHE_BLOCKS, HEAD_COUNT, LAYOUT
from shapecheck.packs.ascend.compressed.checks import CSRC, entries
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import Request, Scoring, attend_all
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, dtype, each_at_least, each_at_most, lengths, on_device, tensor

NAME = "torch.ops._C_ascend.npu_sparse_attention_score"
FP8 = "float8_e4m3fn"
ANY_BLOCK = 2**31
MOST_BLOCKS = 16

_WRAPPER = CSRC + "attention/sparse_attention_score/sparse_attention_score_torch_adpt.h"
_KERNEL = CSRC + "attention/sparse_attention_score/op_kernel/arch22/sparse_attention_score_kernel_arch22.h"

MISSING = Rule(
    "block-sparse-input-missing",
    "the kernel needs rows, a cache and both lengths, and for 8-bit inputs three scales and inner_precise=4",
    hint="skip the call when the batch has no tokens, and pass lengths per request",
    source=_WRAPPER,
)
SELECTION = Rule(
    "block-selection-shape",
    "there is a selection for each key head and each row of query",
    hint="pass (key heads, tokens, top_k) indices and (key heads, tokens) counts, with the heads of this rank",
    source=_WRAPPER + "; inferred: the kernel reads a row of each for every token",
)
TOO_MANY = Rule(
    "too-many-blocks-selected",
    "the kernel has room for 16 blocks for each token, and does not check",
    hint="pick at most 16 blocks",
    source=_KERNEL,
)
AHEAD = Rule(
    "selected-block-ahead",
    "the kernel masks only a token's own block, so it would attend to all of a later one",
    hint="indices count a request's blocks from 0; replace those past the token's own with -1",
    source=_KERNEL,
)
ROWS = Rule(
    "block-sparse-rows",
    "the query lengths do not add up to the rows of query",
    "warning",
    hint="lengths are per request, not cumulative; the kernel gives surplus rows to the first request",
    source=_KERNEL,
)


def check_batch(
    query: Array,
    key: Array,
    value: Array,
    block_table: Array,
    actual_seq_lengths: Array,
    actual_seq_lengths_kv: Array,
    num_key_value_heads: int,
    block_size: int,
) -> None:
    require(actual_seq_lengths is not None and actual_seq_lengths_kv is not None, MISSING, stop=True)
    require(query.numel() > 0 and key.numel() > 0, MISSING, stop=True)
    require(on_device(query, key, value), ON_NPU)
    require(on_device(block_table, actual_seq_lengths, actual_seq_lengths_kv), ON_NPU)
    require(key.dtype == query.dtype and value.dtype == query.dtype, common.MIXED_DTYPES)
    require(key.shape == value.shape, common.KEY_VALUE)
    require(key.shape[2] == num_key_value_heads, HEAD_COUNT, stop=True)
    require(query.shape[1] % num_key_value_heads == 0, common.HEAD_GROUPS)
    require(key.shape[3] == query.shape[2], common.HEAD_WIDTH)
    require(query.shape[2] == 128, common.HEAD_SIZE)
    require(key.shape[1] == block_size, CACHE_BLOCKS, stop=True)
    require(block_size == 128, common.BLOCK_SIZE)
    require(len(actual_seq_lengths) == len(actual_seq_lengths_kv), common.LENGTH_COUNT, stop=True)
    require(block_table.shape[0] >= len(actual_seq_lengths), common.TABLE_ROWS, stop=True)
    require(each_at_least(actual_seq_lengths, 0), common.NEGATIVE_LENGTH)
    require(each_at_least(actual_seq_lengths_kv, 0), common.NEGATIVE_LENGTH)
    require(sum(lengths(actual_seq_lengths)) == query.shape[0], ROWS)
    common.check_blocks(block_table, lengths(actual_seq_lengths_kv), block_size, key.shape[0])


def selected(select_idx: Array, select_num_idx: Array | None, rows: int) -> Any:
    """The selection as a NumPy array, with -1 past each row's count."""
    import numpy as np

    blocks = entries(select_idx)[:, :rows]
    if select_num_idx is None:
        return blocks
    return np.where(np.arange(blocks.shape[2]) < entries(select_num_idx)[:, :rows, None], blocks, -1)


def own_blocks(query_lengths: Array, key_lengths: Array, block_size: int) -> list[int]:
    """The block of each row. A row of padding, which has no key, may pick any block."""
    return [
        position // block_size if position >= 0 else ANY_BLOCK
        for count, length in zip(lengths(query_lengths), lengths(key_lengths), strict=True)
        for position in range(length - count, length)
    ]


@contract_for(NAME)
def npu_sparse_attention_score(
    query: Shaped[Array, "_ _ _"],
    key: Shaped[Array, "_ _ _ _"],
    value: Shaped[Array, "_ _ _ _"],
    select_idx: Int32[Array, "key_heads selections _"],
    block_table: Int32[Array, "_ _"],
    *,
    select_num_idx: Int32[Array, "key_heads selections"] | None = None,
    q_dequant_scale: Float32[Array, "_ _ _ _"] | None = None,
    k_dequant_scale: Float32[Array, "_ _ _ _"] | None = None,
    v_dequant_scale: Float32[Array, "_ _ _ _"] | None = None,
    actual_seq_lengths: Int32[Array, "_"] | None = None,
    actual_seq_lengths_kv: Int32[Array, "_"] | None = None,
    q_input_layout: str = "TND",
    kv_input_layout: str = "BNSD",
    num_key_value_heads: int = 1,
    scale_value: float = 1.0,
    block_size: int = 128,
    top_k: int = 16,
    inner_precise: int = 0,
) -> Array:
    require(q_input_layout == "TND", LAYOUT)
    require(on_device(select_idx, select_num_idx), ON_NPU)
    require(dtype(query) in (*common.HALF, FP8), common.INPUT_DTYPE)
    if dtype(query) == FP8:
        require(q_dequant_scale is not None and k_dequant_scale is not None and v_dequant_scale is not None, MISSING)
        require(inner_precise == 4, MISSING)
    require(top_k > 0 and select_idx.shape[2] > 0, SELECTION, stop=True)
    require(select_idx.shape[0] == num_key_value_heads and select_idx.shape[1] >= query.shape[0], SELECTION, stop=True)
    check_batch(
        query, key, value, block_table, actual_seq_lengths, actual_seq_lengths_kv, num_key_value_heads, block_size
    )
    own_block = own_blocks(actual_seq_lengths, actual_seq_lengths_kv, block_size)
    blocks = selected(select_idx, select_num_idx, len(own_block))
    if select_idx.shape[2] > MOST_BLOCKS:
        selected_counts = (blocks >= 0).sum(2).max(0).tolist()
        require(each_at_most(selected_counts, MOST_BLOCKS), TOO_MANY)
    last_selected = blocks.max((0, 2)).tolist()
    require(each_at_most(last_selected, own_block), AHEAD)
    if ANY_BLOCK in own_block:
        all_selected = selected(select_idx, select_num_idx, query.shape[0]).max((0, 2)).tolist()
        require(each_at_most(all_selected, block_table.shape[1] - 1), AHEAD)
    if kv_input_layout != "BNSD":
        skip("kv_input_layout")
    return tensor(query.shape, "float16" if dtype(query) == FP8 else query.dtype)


def attend(
    query: Array, key: Array, value: Array, blocks: Array, table: Array, counts: Array, key_lengths: Array, scale: float
) -> Array:
    """`blocks` is (key heads, rows, top_k), with -1 for none. A row that picks none is left unwritten."""
    import torch

    _, block_size, key_heads, width = key.shape
    group = query.shape[1] // key_heads
    if query.element_size() == 1:
        raise not_modelled("block-sparse attention in 8 bits")

    def request(rows: slice, length: int, table_row: Array) -> Request:
        def bias(some: slice, seen: slice) -> Array:
            times = (blocks[:, rows][:, some, :, None] == torch.arange((seen.stop - 1) // block_size + 1)).sum(2)
            return (
                times.float().log()[..., torch.arange(seen.start, seen.stop) // block_size].repeat_interleave(group, 0)
            )

        length = max(length - max(rows.stop - len(query), 0), 0)  # The last tokens may have no rows.
        keys, values = (paging.read(cache, table_row, length, key_heads) for cache in (key, value))
        return Request(rows, keys, values, Scoring(scale or width**-0.5, right=0, bias=bias))

    requests = map(request, paging.spans(paging.integers(counts)), paging.integers(key_lengths), table)
    picks_none = (blocks < 0).all(2).T.repeat_interleave(group, 1)
    return attend_all(query, width, requests)[0].masked_fill(picks_none[..., None], torch.nan)


@reference_for(NAME, ignored=["kv_input_layout", "num_key_value_heads", "block_size", "top_k", "inner_precise"])
def compute(
    query: Array,
    key: Array,
    value: Array,
    select_idx: Array,
    block_table: Array,
    select_num_idx: Array | None,
    actual_seq_lengths: Array,
    actual_seq_lengths_kv: Array,
    scale_value: float,
) -> Array:
    import torch

    if select_num_idx is not None:
        select_idx = select_idx.where(torch.arange(select_idx.shape[2]) < select_num_idx[..., None], -1)
    blocks = select_idx[:, : len(query)]
    return attend(query, key, value, blocks, block_table, actual_seq_lengths, actual_seq_lengths_kv, scale_value)
