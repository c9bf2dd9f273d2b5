"""vllm-ascend's `npu_sparse_attention_score_prefill`, which takes the selection as `npu_k2q_csr` returns it.

The kernel's source is not in vllm-ascend. What it takes is inferred from its one caller, which orders blocks by level
and counts tokens across the batch, and from `npu_sparse_attention_score`.
"""

from jaxtyping import Float, Int32

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.block_sparse import attention, k2q_csr
from shapecheck.packs.ascend.compressed.checks import entries
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, blocks_needed, dtype, each_at_most, lengths, on_device, tensor

NAME = "torch.ops._C_ascend.npu_sparse_attention_score_prefill"

INVERSE = Rule(
    "inverted-selection-mismatch",
    "the inverted selection has a row for each block of this batch, and names its tokens and places below top_k",
    hint="call npu_k2q_csr for this batch, with order_method=1 and q_global_offset=1",
    source="inferred: from vllm-ascend 182b75ea84, vllm_ascend/models/minimax_m3/ops/msa_m3_npu.py",
)


@contract_for(NAME)
def npu_sparse_attention_score_prefill(
    query: Float[Array, "_ _ _"],
    key: Float[Array, "_ _ _ _"],
    value: Float[Array, "_ _ _ _"],
    block_table: Int32[Array, "_ _"],
    k2q_row_ptr: Int32[Array, "key_heads _"],
    k2q_q_indices: Int32[Array, "key_heads entries"],
    k2q_slot_indices: Int32[Array, "key_heads entries"],
    num_key_value_heads: int,
    scale_value: float,
    block_size: int,
    top_k: int,
    inner_precise: int,
    *,
    actual_seq_lengths: Int32[Array, "_"] | None = None,
    actual_seq_lengths_kv: Int32[Array, "_"] | None = None,
) -> Array:
    require(on_device(k2q_row_ptr, k2q_q_indices, k2q_slot_indices), ON_NPU)
    require(dtype(query) in (*common.HALF, attention.FP8), common.INPUT_DTYPE)
    require(k2q_row_ptr.shape[0] == num_key_value_heads, attention.SELECTION)
    attention.check_batch(
        query, key, value, block_table, actual_seq_lengths, actual_seq_lengths_kv, num_key_value_heads, block_size
    )
    require(k2q_row_ptr.shape[1] > blocks_needed(lengths(actual_seq_lengths_kv), block_size), INVERSE)
    entries_used = entries(k2q_row_ptr).max(1, initial=0).tolist()
    require(each_at_most(entries_used, k2q_q_indices.shape[1]), INVERSE)
    last_tokens = entries(k2q_q_indices).max(1, initial=-1).tolist()
    require(each_at_most(last_tokens, query.shape[0] - 1), INVERSE)
    last_places = entries(k2q_slot_indices).max(1, initial=-1).tolist()
    require(each_at_most(last_places, top_k - 1), INVERSE)
    skip("inner_precise")
    return tensor(query.shape, query.dtype)


@reference_for(NAME, ignored=["num_key_value_heads", "inner_precise"])
def compute(
    query: Array,
    key: Array,
    value: Array,
    block_table: Array,
    k2q_row_ptr: Array,
    k2q_q_indices: Array,
    k2q_slot_indices: Array,
    scale_value: float,
    block_size: int,
    top_k: int,
    actual_seq_lengths: Array,
    actual_seq_lengths_kv: Array,
) -> Array:
    import torch

    counts = [-(length // -block_size) for length in paging.integers(actual_seq_lengths_kv)]
    row_blocks = torch.tensor([block for _, block in k2q_csr.block_order(counts, k2q_csr.BY_LEVEL)], dtype=torch.long)
    blocks = row_blocks.new_full((len(k2q_row_ptr), len(query), top_k), -1)
    for own, bounds, tokens, places in zip(blocks, k2q_row_ptr, k2q_q_indices, k2q_slot_indices, strict=True):
        picked = row_blocks.repeat_interleave(bounds[: len(row_blocks) + 1].diff())
        own[tokens[: len(picked)], places[: len(picked)]] = picked
    return attention.attend(
        query, key, value, blocks, block_table, actual_seq_lengths, actual_seq_lengths_kv, scale_value
    )
