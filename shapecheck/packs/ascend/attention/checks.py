"""Rules that Ascend's attention kernels share."""

import dataclasses
from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.attention.layouts import CACHE_LAYOUT, HEAD_AXIS, RANKS, TOKEN_AXIS
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, dtype, each_at_least, each_at_most, is_lengths, lengths, tensor, unknown

MASK_DTYPES = ("bool", "int8", "uint8")
FOUR_BIT_DTYPES = ("int32", "uint8", "int4", "uint4", "quint4x2", "float4_e2m1fn_x2")
UNDESCRIBED = unknown("only the kernel knows this part of its result")
WORKSPACE = tensor((UNDESCRIBED,), "uint8")

LAYOUT = Rule(
    "unknown-layout",
    "the kernel does not know this layout",
    hint="layouts are in capitals, with the output's after an underscore: TND, BNSD_NBSD",
    source=sources.META,
    messages=("561002", "E89999", "Only support input_layout(BSH, BNSD, BSND, TND)"),
)
HEAD_COUNT = Rule(
    "head-count-mismatch",
    "the head counts must be those of the tensors",
    hint="pass the counts per rank; the fused and incremental kernels take a vLLM cache as "
    "(blocks, block_size, heads * width)",
    source=sources.PROMPT,
    messages=(
        "561002",
        "E89999",
        "in query shape must be equal to numHeads(...) in attr",
        "When page attention is enabled, the axis N of ... must be equal to N2",
    ),
)
BATCH = Rule(
    "batch-size-mismatch",
    "without a block table, query and key have one batch size",
    hint="if key is a paged cache, pass block_table and block_size",
    source=sources.PROMPT,
    messages=("561002", "E89999", "query batch must be equal to key/value batch"),
)
LENGTHS_FORM = Rule(
    "lengths-not-integers",
    "lengths are a list, tuple, 1-D tensor or 1-D array of integers",
    hint="pass tensor.tolist(), and a list even for one request",
    source=sources.SCHEMA,
)
LENGTHS_MISSING = Rule(
    "lengths-missing",
    "a packed layout needs both length lists, and a block table needs the key lengths",
    hint="key lengths go in actual_seq_lengths_kv for the fused kernel, actual_seq_kvlen for its v2 and for "
    "npu_fusion_attention, and actual_seq_lengths for the incremental kernel",
    source=sources.PROMPT,
    messages=(
        "561002",
        "E89999",
        "actual sequence lengths should not be null",
        "actual sequence lengths can not be null pointer",
        "actual sequence lengths is null, it must exist in pageAttention",
        "actual_seq_lengths_kv cannot be empty",
    ),
)
LENGTH_BOUND = Rule(
    "length-exceeds-axis",
    "no request is longer than the sequence axis",
    hint="outside TND and NTD, lengths are per request, not cumulative",
    source=sources.PROMPT,
    messages=("561002", "E89999", "actual sequence lengths[...](...) must be in range[0,"),
)
TABLE_EMPTY = Rule(
    "block-table-empty",
    "a block table has at least one entry",
    hint="pass block_table=None when there is no cache",
    source=sources.PROMPT,
    messages=(
        "561002",
        "E89999",
        "maxBlockNumPerBatch[...] invalid, can not be 0",
        "all axes of blockTable must be positive",
    ),
)
CACHE_BLOCKS = Rule(
    "block-size-mismatch",
    "block_size must be that of the cache, whose last axis but one it is",
    hint="view a vLLM cache as (blocks, block_size, heads * width), and pass its block size",
    source=sources.PROMPT,
    messages=(
        "561002",
        "E89999",
        "the dim of key [...] is invalid, which should be",
        "blockSize of ... must be equal to block_size",
    ),
)
MASK_DTYPE = Rule(
    "mask-dtype",
    "a mask is bool, int8 or uint8, with 1 for 'do not attend'",
    hint="convert an additive mask with (mask != 0)",
    source=sources.INCRE,
    messages=("561002", "E89999", "maskType should not be float[", "not support atten_mask type"),
)
MASK_FLOAT = Rule(
    "mask-is-floating",
    "only some routes take a 16-bit floating mask",
    "warning",
    hint="use a bool or int8 mask",
    source=sources.PROMPT,
    messages=("561002", "E89999", "maskType should be bool, int8 or uint8"),
)
MASK_SHAPE = Rule(
    "mask-shape",
    "a full mask must cover every query row and every key",
    hint="build the mask for the longest request, or use sparse_mode=3 with the 2048 by 2048 mask",
    source=sources.PROMPT,
    messages=(
        "561002",
        "E89999",
        "attenMask KV_S(...) must be larger than sK",
        "of atten_mask must be greater than or equal to sMax",
        "of atten_mask must be equal to batchSize",
        "attenMask dim(...) must be 2 or 3 or 4",
    ),
)
CHIP = Rule(
    "unsupported-on-chip",
    "this chip does not take the call",
    hint="if the versions setting names the right chip, use another kernel; "
    "where 310P has this one, it may take the call in float16, or with fewer requests or keys",
    source=sources.INCRE + "; ATB's host checks",
    messages=(
        "MASK_TYPE_NORM_COMPRESS only supported on Atlas 300I Duo",
        "PREFIX_ENCODER only support 800I A2/A3",
        "candidate_mode only supported on ascend910b",
    ),
)

LENGTH_COUNT = dataclasses.replace(
    common.LENGTH_COUNT,
    messages=(
        "561002",
        "E89999",
        "actual sequence lengths must equal to 1 or greater than or equal to batch size",
        "actual sequence lengths size[...] should be greater than q batch",
        "actual sequence lengths shape size is ... should be bigger or equal to batch size",
        "the length of actualSequenceLengthQ(...) and actualSequenceLengthKV(...) must be equal",
        "The element nums of actual_seq_lengths_kv",
    ),
)
TABLE_ROWS = dataclasses.replace(
    common.TABLE_ROWS,
    messages=(
        "561002",
        "E89999",
        "block table shape should be",
        "must match the B-axis of block table",
        "block_table shape must be [batch_size",
    ),
)
NOT_CUMULATIVE = dataclasses.replace(
    common.NOT_CUMULATIVE, messages=("561002", "E89999", "actual sequence lengths must be not decreasing")
)
HEAD_GROUPS = dataclasses.replace(
    common.HEAD_GROUPS,
    messages=(
        "561002",
        "E89999",
        "must be divisible by numKeyValueHeads",
        "must be an integer multiple of the key/value's heads num",
    ),
)
BLOCK_SIZE = dataclasses.replace(common.BLOCK_SIZE, messages=("561002", "E89999", "input attr blocksize... aligned"))


def is_four_bit(array: Array) -> bool:
    """Such a tensor holds several elements to an item, so its last axis is not the head width."""
    return dtype(array) in FOUR_BIT_DTYPES


def key_layout(key: Array, layout: str, block_table: Array | None) -> str:
    return layout if block_table is None else CACHE_LAYOUT[key.ndim]


def check_ranks(query: Array, key: Array, value: Array, layout: str, block_table: Array | None) -> None:
    require(query.ndim == RANKS[layout], common.RANK, stop=True)
    if block_table is None:
        require(key.ndim == query.ndim, common.RANK, stop=True)
    else:
        require(key.ndim in (3, 4, 5), common.RANK, stop=True)
    require(value.ndim == key.ndim, common.RANK, stop=True)


def check_dtypes(query: Array, key: Array, value: Array) -> None:
    require(dtype(query) in common.HALF, common.INPUT_DTYPE)
    require(query.dtype == key.dtype == value.dtype, common.MIXED_DTYPES)


def check_head_counts(heads: int, kv_heads: int) -> None:
    require(heads > 0, HEAD_COUNT, stop=True)
    require(kv_heads > 0 and heads % kv_heads == 0, HEAD_GROUPS, stop=True)


def check_heads(array: Array, layout: str, heads: int) -> None:
    if layout == "BSH":
        require(array.shape[2] % heads == 0, HEAD_COUNT, stop=True)
    else:
        head_axis = HEAD_AXIS[layout]
        require(array.shape[head_axis] == heads, HEAD_COUNT)


def check_tensors(query: Array, key: Array, value: Array, layout: str, cache: str, heads: int, kv_heads: int) -> None:
    """`cache` is the layout of key and value."""
    require(heads > 0, HEAD_COUNT, stop=True)
    require(kv_heads > 0 and heads % kv_heads == 0, HEAD_GROUPS)
    check_heads(query, layout, heads)
    check_heads(key, cache, kv_heads)
    if cache == "NZ":
        require(key.shape[:2] == value.shape[:2] and key.shape[3:] == value.shape[3:], common.KEY_VALUE)
    else:
        require(key.shape[:-1] == value.shape[:-1], common.KEY_VALUE)
    query_width = query.shape[-1] // heads if layout == "BSH" else query.shape[-1]
    if not is_four_bit(key):
        if cache == "NZ":
            key_width = key.shape[2] * key.shape[4]
        else:
            key_width = key.shape[-1] // kv_heads if cache == "BSH" else key.shape[-1]
        require(key_width == query_width, common.HEAD_WIDTH)
    require(query_width <= 512, common.HEAD_SIZE)


def batch_size(query: Array, layout: str) -> int:
    """In a layout with a sequence axis."""
    return 1 if layout == "NSD" else query.shape[0]


def per_request(given: Any, batch: int) -> list[int]:
    """A list of one length stands for every request, and entries past the batch are ignored."""
    if len(given) == 1:
        return lengths(given) * min(batch, 2**20)  # No kernel takes more, but a case file may describe any number.
    return lengths(given)[:batch]


def check_length_count(given: Any, batch: int, for_any_batch: tuple[int, ...] = (1,)) -> None:
    require(is_lengths(given), LENGTHS_FORM, stop=True)
    if len(given) not in for_any_batch:
        require(len(given) >= batch, LENGTH_COUNT)


def check_padded_lengths(array: Array, layout: str, given: Any, batch: int) -> None:
    """Lengths along a sequence axis, which may be longer than all of them. An empty list is like none."""
    check_length_count(given, batch, (0, 1))
    token_axis = TOKEN_AXIS[layout]
    require(each_at_least(lengths(given)[:batch], 0), common.NEGATIVE_LENGTH)
    require(each_at_most(lengths(given)[:batch], array.shape[token_axis]), LENGTH_BOUND)


def check_unpaged(query: Array, key: Array, layout: str, key_lengths: Any) -> None:
    if layout != "NSD":
        require(key.shape[0] == query.shape[0], BATCH)
    if key_lengths is not None:
        check_padded_lengths(key, layout, key_lengths, batch_size(query, layout))


def check_paged(key: Array, block_table: Array, block_size: int, key_lengths: Any, batch: int) -> None:
    require(key_lengths is not None, LENGTHS_MISSING, stop=True)
    check_length_count(key_lengths, batch)
    require(block_table.numel() > 0, TABLE_EMPTY)
    require(block_table.shape[0] >= batch, TABLE_ROWS)
    require(block_size > 0 and key.shape[-2] == block_size, CACHE_BLOCKS, stop=True)
    require(block_size % (32 if dtype(key) == "int8" else 16) == 0 and block_size <= 1024, BLOCK_SIZE)
    key_lengths = per_request(key_lengths, batch)
    require(each_at_least(key_lengths, 0), common.NEGATIVE_LENGTH)
    common.check_blocks(block_table, key_lengths, block_size, key.shape[0])


def check_mask_dtype(mask: Array) -> None:
    if dtype(mask) in common.HALF and chip() != "950":
        require(dtype(mask) not in common.HALF, MASK_FLOAT)
    else:
        require(dtype(mask) in MASK_DTYPES, MASK_DTYPE)


def check_mask_covers_keys(mask: Array, key: Array, layout: str, key_lengths: Any, batch: int) -> None:
    if key_lengths is None or len(key_lengths) == 0:
        token_axis = TOKEN_AXIS[layout]
        require(mask.shape[-1] >= key.shape[token_axis], MASK_SHAPE)
    else:
        require(each_at_most(lengths(key_lengths)[:batch], mask.shape[-1]), MASK_SHAPE)


def result_dtype(query: Array, query_rope: Array | None, output_scale: Array | None) -> Any:
    if output_scale is not None:
        return "int8"
    if dtype(query) == "int8":
        return "float16" if query_rope is None else query_rope.dtype
    return query.dtype


def any_given(*arguments: Any) -> bool:
    return any([argument is not None for argument in arguments])  # noqa: C419 (a generator is slower when none is)
