"""`torch_npu._npu_flash_attention_qlens`: prefill of `seq_len` new tokens after a cached prefix. A2 and A3 only."""

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.attention import mask_values, masks
from shapecheck.packs.ascend.attention.atb_arithmetic import attend_paged, by_head
from shapecheck.packs.ascend.attention.splitfuse import SHORT_CONTEXT
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import Scoring
from shapecheck.vocabulary import Array, chip, contiguous, dtype, each_at_least, each_at_most, lengths, on_host

LENGTH_DTYPES = ("int32", "uint32")

_OPERATION = "source: ascend-transformer-boost ddcc8b6, self_attention_operation.cpp"

TILE_MASK = Rule(
    "mask-not-128",
    "the causal mask is one 128 by 128 tile, whatever the lengths",
    hint="build the mask for 128 tokens",
    source=_OPERATION,
)
BATCH = Rule(
    "prefix-batch-mismatch",
    "the block table, seq_len and context_lens must have exactly one entry for each request",
    hint="slice the block table to the live requests",
    source=_OPERATION + "; vllm-ascend#1446",
)
PREFIX = Rule(
    "prefix-not-aligned",
    "each cached prefix, context_lens less seq_len, must be a multiple of 128 tokens",
    hint="use a block size of 128; for chunks of any size, use _npu_paged_attention_splitfuse",
    source="source: ascend-transformer-boost ddcc8b6, flash_attention_tiling_dependency.cpp",
)


def width_of(array: Array, heads: int, flat_rank: int) -> int:
    """At `flat_rank`, the heads and their width share the last axis."""
    last_size: int = array.shape[-1]
    if array.ndim == flat_rank:
        require(last_size % heads == 0, shared.HEAD_COUNT, stop=True)
        return last_size // heads
    head_axis = array.ndim - 2
    require(array.shape[head_axis] == heads, shared.HEAD_COUNT)
    return last_size


def unaligned_prefix_tokens(query_lengths: list[int], key_lengths: list[int]) -> int:
    return max([(keys - queries) % 128 for queries, keys in zip(query_lengths, key_lengths, strict=False)], default=0)


@contract_for(
    "torch_npu._npu_flash_attention_qlens",
    aliases=["torch.ops.atb._npu_flash_attention_qlens"],
    renamed={"scale": "scale_value", "block_tables": "block_table", "query_lens": "seq_len"},
)
def npu_flash_attention_qlens(
    query: Shaped[Array, "..."],
    key_cache: Shaped[Array, "..."],
    value_cache: Shaped[Array, "..."],
    block_table: Int32[Array, "_ _"],
    mask: Shaped[Array, "..."],
    seq_len: Shaped[Array, "_"],
    context_lens: Shaped[Array, "_"],
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Shaped[Array, "..."],
) -> None:
    require(chip() not in ("310P", "950"), shared.CHIP)
    require(query.ndim in (2, 3) and key_cache.ndim in (3, 4), common.RANK, stop=True)
    require(value_cache.ndim == key_cache.ndim, common.RANK, stop=True)
    shared.check_dtypes(query, key_cache, value_cache)
    kv_heads = num_kv_heads or num_heads
    shared.check_head_counts(num_heads, kv_heads)
    query_width = width_of(query, num_heads, 2)
    key_width = width_of(key_cache, kv_heads, 3)
    block_size = key_cache.shape[1]
    require(key_width == query_width, common.HEAD_WIDTH)
    require(key_cache.shape[:-1] == value_cache.shape[:-1], common.KEY_VALUE)
    require(query_width <= 128 and query_width % 16 == 0, common.HEAD_SIZE)
    require(block_size * key_width <= 16384, common.BLOCK_SIZE)
    require(mask.dtype == query.dtype, atb.ADDITIVE_MASK)
    require(mask.shape == (128, 128), TILE_MASK)
    if mask.shape == (128, 128):
        mask_values.check_causal(mask)
        if dtype(mask) == "float16":
            mask_values.check_additive(mask)
    atb.check_output(out, query.shape, query)
    require(contiguous(out), atb.WRITTEN_STRIDED)

    require(dtype(seq_len) in LENGTH_DTYPES and dtype(context_lens) in LENGTH_DTYPES, atb.INDEX_DTYPE, stop=True)
    require(seq_len.dtype == context_lens.dtype, atb.INDEX_DTYPE)
    require(on_host(seq_len) and on_host(context_lens), atb.HOST_LENGTHS)
    require(block_table.shape[0] == len(context_lens) and len(context_lens) == len(seq_len), BATCH, stop=True)
    query_lengths = lengths(seq_len)
    key_lengths = lengths(context_lens)
    require(each_at_least(query_lengths, 0) and each_at_least(key_lengths, 0), common.NEGATIVE_LENGTH)
    query_tokens = sum(query_lengths)
    require(query.shape[0] >= query_tokens, atb.ROWS_EXCEEDED)
    require(each_at_most(query_lengths, key_lengths), SHORT_CONTEXT)
    common.check_blocks(block_table, key_lengths, block_size, key_cache.shape[0])
    require(unaligned_prefix_tokens(query_lengths, key_lengths) == 0, PREFIX)


@reference_for("torch_npu._npu_flash_attention_qlens", host=["context_lens", "seq_len"])
def compute(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_table: Array,
    mask: Array,
    seq_len: Array,
    context_lens: Array,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Array,
) -> None:
    tile = masks.Tile(mask, "torch_npu._npu_flash_attention_qlens")

    def scoring(at: int, rows: slice, keys: int) -> Scoring:
        return tile.causal(Scoring(scale_value), keys - (rows.stop - rows.start))

    query, rows = by_head(query, num_heads), paging.integers(seq_len)
    attend_paged(
        query, (key_cache, value_cache), num_kv_heads or num_heads, block_table, rows, context_lens, out, scoring
    )
