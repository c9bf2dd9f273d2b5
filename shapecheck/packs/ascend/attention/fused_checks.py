"""The rules of fused attention, which its two signatures share."""

from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.attention import fused_950, layouts
from shapecheck.packs.ascend.attention.mask_values import CORNERS, PATTERN, wrong_entries
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import (
    Array,
    blocks_needed,
    chip,
    contiguous,
    differences,
    dtype,
    each_at_most,
    is_lengths,
    lengths,
    non_decreasing,
    tensor,
)

ROPE_WIDTH = 64
LATENT_WIDTH = 512
LATENT_HEAD_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
TILE_MASKS = ((2048, 2048), (1, 2048, 2048), (1, 1, 2048, 2048))

QUERY_LENGTH = Rule(
    "query-length-mismatch",
    "a packed query has exactly the rows that its lengths cover",
    hint="if query is padded for graph capture, slice it, or add a padding request to the lengths",
    source=sources.PROMPT + "; vllm-ascend#6285",
    messages=(
        "561002",
        "E89999",
        "queryT(...) must be equal to the last element",
        "should be equal to the last element of the query's actual sequence lengths",
        "The last element of actual_seq_lengths(...) must be equal to the T of query",
    ),
)
KV_LENGTH = Rule(
    "kv-length-mismatch",
    "packed keys and values have exactly the rows that their lengths cover",
    hint="if key is padded for graph capture, slice it and value to the real token count",
    source=sources.PROMPT + "; the device error in vllm-ascend#5397",
    messages=("561002", "E89999", "keyT(...) and valueT(...) must be equal to the last element"),
)
SPARSE_MODE = Rule(
    "unknown-sparse-mode",
    "the kernel does not have this sparse_mode",
    hint="0 and 1 use the mask as given, 2 and 3 are causal from top left and bottom right, 4 is a band",
    source=sources.DOC,
    messages=("561002", "SparseMode only supports 0/1/2/3/4", "Only support sparse 0/3/4/9 when ifa mla"),
)
MASK_MISSING = Rule(
    "mask-missing",
    "every sparse_mode but 0 needs a mask",
    hint="pass triu(ones(2048, 2048), 1) as int8 or bool",
    source=sources.FUSED,
    messages=(
        "561002",
        "E89999",
        "attenMask should not be null when sparse_mode is",
        "(not 0), atten_mask cannot be empty",
    ),
)
MASK_BATCH = Rule(
    "mask-batch",
    "a mask with a batch axis has one entry for all requests, or one for each",
    hint="build the mask for the batch that the kernel runs, prefills and padding included",
    source=sources.INFERRED,
    messages=("561002", "E89999", "attenMask batch(...) must be 1 or"),
)
TILE_MASK = Rule(
    "mask-not-2048",
    "the causal and band modes take a 2048 by 2048 mask, whatever the lengths",
    hint="pass triu(ones(2048, 2048), 1) as bool",
    source=sources.PROMPT,
    messages=(
        "561002",
        "E89999",
        "attenMask shape must be (2048, 2048)",
        "atten_mask tensor shape must be [2048, 2048]",
        "atten_mask must be [2048, 2048]",
        "MASK_TYPE_NORM_COMPRESS ND mask must be",
        "please set the atten_mask_shape to [2048,2048]",
    ),
)
ROPE_PAIR = Rule(
    "rope-unpaired",
    "query_rope and key_rope go together",
    hint="pass both or neither",
    source=sources.PROMPT,
    messages=("561002", "E89999", "Rope exists, they should be both null or exist"),
)
ROPE_SHAPE = Rule(
    "rope-shape",
    "a rope tensor has the shape of its query or key, with heads 64 wide",
    hint="apply the same slice and view to both parts",
    source=sources.PROMPT,
    messages=(
        "561002",
        "E89999",
        "queryRope [...] and query [...] must have same",
        "KeyRopeShape [...] must be",
        "headDimRope(...) only support 64",
        "the d axis of rope must be 64",
    ),
)
LATENT_HEADS = Rule(
    "mla-head-count",
    "512-wide MLA takes one key head and up to 128 query heads, a power of two except on Ascend 950",
    hint="pad the query heads to a power of two",
    source=sources.FUSED,
    messages=(
        "561002",
        "E89999",
        "MLA only support {1, 2, 4, 8, 16, 32, 64, 128}",
        "heads num(...) only support 1 in MLA",
        "The value of axis G must be in the range",
    ),
)
LATENT_ROWS = Rule(
    "mla-query-too-long",
    "some versions take at most 16 query rows per request in 512-wide MLA",
    "warning",
    hint="spread padding tokens over several padding requests",
    source=sources.FUSED + "; vllm-ascend#2509",
    messages=(
        "561002",
        "E89999",
        "should not be bigger than 16 in MLA",
        "computed by the query's actual sequence lengths should be in range [0, 16]",
    ),
)
PACKED_WIDTH = Rule(
    "packed-head-size",
    "some versions take packed heads only of one width up to 256, or 192 with 128",
    "warning",
    hint="use npu_fusion_attention for wider heads",
    source=sources.PROMPT,
    messages=("561002", "E89999", "must be same equal 192/128/64", "or keyD(...) must be 192, valueD"),
)
PACKED_MODE = Rule(
    "packed-sparse-mode",
    "some versions take packed layouts only in mode 0 without a mask, or in mode 3 or 4",
    "warning",
    hint="use sparse_mode=3 for causal attention",
    source=sources.PROMPT,
    messages=(
        "561002",
        "E89999",
        "When Layout is TND...sparseMode only support 0",
        "sparseMode = 0...not support attentionMask",
        "TND/TND_NTD only support noMask when sparse = 0",
    ),
)
SURPLUS_ROWS = Rule(
    "per-request-surplus",
    "some versions and chips want exactly one table row and one key length per request",
    "warning",
    hint="cut or pad the block table and the key lengths together with the query lengths",
    source=sources.PROMPT + "; vllm-ascend#7986",
    messages=(
        "561002",
        "E89999",
        "block table shape should be",
        "dims of actualSeqLenKV(...) should be equal to batch",
        "must match the B-axis of block table",
    ),
)
QUERY_BEYOND_KEYS = Rule(
    "query-longer-than-keys",
    "some routes refuse a causal request with more query rows than keys",
    "warning",
    hint="count the new tokens in the key lengths",
    source=sources.PROMPT + " and flash_attention_score_tiling_general.cpp",
    messages=("561002", "is larger than s2[...], exist invalid row"),
)
EMPTY_BAND = Rule(
    "empty-band",
    "the band from pre_tokens back to next_tokens ahead holds no key",
    "warning",
    hint="for a sliding window pass pre_tokens=window and next_tokens=0",
    source=sources.PROMPT,
    messages=(
        "561002",
        "E89999",
        "The sum of preTokens[...] and nextTokens[...] must be greater than or equal to 0",
        "pre_tokens[...], next_tokens[...], invalid config",
        "nexttoken line should be higher than pretoken line",
    ),
)
CACHE_SIZE = Rule(
    "cache-smaller-than-batch",
    "some routes want a block for every table entry in use, even if requests share blocks",
    "warning",
    hint="pass the whole cache, not a slice of it",
    source=sources.PROMPT,
    messages=("561002", "E89999", "should not less than valid block num"),
)
BLOCK_ROUTE = Rule(
    "block-size-not-portable",
    "only a block size of 128 suits every route of the kernel",
    "warning",
    hint="use block_size=128",
    source=sources.PROMPT,
    messages=(
        "561002",
        "E89999",
        "block size(...) should be a multiple of ... when PA enable",
        "blockSize(...), MLA only support",
        "only support 128 and 512 in GQA",
    ),
)
LIMITS = Rule(
    "documented-limit",
    "some versions refuse a call of this size",
    "warning",
    hint="split the batch, or pad the head width to a multiple of 16",
    source=sources.DOC,
    messages=(
        "561002",
        "E89999",
        "heads num(...) should not be more than 256",
        "T cannot be greater than 1048576",
        "numHeads / numKeyValueHeads = ... cannot be larger than 64",
    ),
)
DEFAULT_SCALE = Rule(
    "scale-not-set",
    "the default scale is 1, not one over the root of the head width",
    "warning",
    hint="pass the scale, usually head_size ** -0.5",
    source=sources.DOC,
)
STRIDED = Rule(
    "strided-key",
    "newer CANN releases and Ascend 950 refuse strided keys and values",
    "warning",
    hint="call .contiguous() on the result of split, expand or a slice of the last axis",
    source="device error: vllm-ascend#11790",
    messages=("561002", "non-contiguous cache is supported only by PageAttention"),
)
SURPLUS_ROWS_ON_950 = Rule(
    "surplus-table-rows-refused",
    "Ascend 950 wants exactly one row of the block table per request",
    hint="cut the block table together with the query lengths",
    source="device error: vllm-ascend#7986",
    messages=("561002", "block_table shape must be [batch_size"),
)


def check_packed_query(query: Array, layout: str, query_lengths: Any, key_lengths: Any) -> None:
    require(query_lengths is not None and key_lengths is not None, shared.LENGTHS_MISSING, stop=True)
    require(is_lengths(query_lengths), shared.LENGTHS_FORM, stop=True)
    require(len(query_lengths) > 0, shared.LENGTHS_MISSING, stop=True)
    ends = lengths(query_lengths)
    token_axis = layouts.TOKEN_AXIS[layout]
    require(ends[0] >= 0, common.NEGATIVE_LENGTH)
    require(non_decreasing(ends), shared.NOT_CUMULATIVE)
    require(query.shape[token_axis] == ends[-1], QUERY_LENGTH)
    require(len(query_lengths) <= 4096, LIMITS)


def check_packed_keys(key: Array, layout: str, query_lengths: Any, key_lengths: Any, sparse_mode: int) -> None:
    require(is_lengths(key_lengths), shared.LENGTHS_FORM, stop=True)
    require(len(key_lengths) == len(query_lengths), shared.LENGTH_COUNT, stop=True)
    ends = lengths(key_lengths)
    token_axis = layouts.TOKEN_AXIS[layout]
    require(ends[0] >= 0, common.NEGATIVE_LENGTH)
    require(non_decreasing(ends), shared.NOT_CUMULATIVE)
    # Grouped-query models pass this by accident on some releases, so it ignores the head counts.
    require(key.shape[token_axis] == ends[-1], KV_LENGTH)
    if sparse_mode == 3:
        query_rows, key_rows = differences(lengths(query_lengths), 0), differences(ends, 0)
        require(each_at_most(query_rows, key_rows), QUERY_BEYOND_KEYS)


def check_paged_advice(
    key: Array, block_table: Array, block_size: int, key_lengths: Any, batch: int, mla: bool, on_950: bool
) -> None:
    if on_950:
        require(block_table.shape[0] <= batch, SURPLUS_ROWS_ON_950)
    else:
        require(block_table.shape[0] <= batch, SURPLUS_ROWS)
    require(block_size == 128 or (mla and block_size == 16), BLOCK_ROUTE)
    if key.shape[0] < batch * block_table.shape[1]:
        key_lengths = shared.per_request(key_lengths, batch)
        # Each request wastes less than a block, so an ample cache needs no exact count.
        if key.shape[0] < sum(key_lengths) // block_size + batch:
            require(key.shape[0] >= blocks_needed(key_lengths, block_size), CACHE_SIZE)


def check_mode(mask: Array | None, sparse_mode: int, packed: bool, extra_modes: tuple[int, ...]) -> None:
    if sparse_mode not in extra_modes:
        require(sparse_mode in (0, 1, 2, 3, 4), SPARSE_MODE)
    if sparse_mode in (1, 2, 3, 4):
        require(mask is not None, MASK_MISSING)
    if sparse_mode in (2, 3, 4) and mask is not None:
        require(mask.shape in TILE_MASKS, TILE_MASK)
        if mask.shape in TILE_MASKS:
            require(wrong_entries(mask[CORNERS]) == 0, PATTERN)
    if packed and sparse_mode == 0:
        require(mask is None, PACKED_MODE)
    elif packed:
        require(sparse_mode not in (1, 2), PACKED_MODE)


def check_rope(part: Array, whole: Array, layout: str, heads: int, quantised: bool) -> None:
    expected = layouts.with_width(whole, layout, heads, ROPE_WIDTH)
    require(part.shape == expected, ROPE_SHAPE)
    if not quantised:
        require(part.dtype == whole.dtype, common.MIXED_DTYPES)


def check_call(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    query_lengths: Any,
    key_lengths: Any,
    block_table: Array | None,
    query_rope: Array | None,
    key_rope: Array | None,
    heads: int,
    kv_heads: int,
    scale: float,
    pre_tokens: int,
    next_tokens: int,
    *,  # With more keywords than these, CPython builds a dict for each call.
    input_layout: str,
    sparse_mode: int,
    block_size: int,
    quantised: bool,
    with_lse: bool,
    out_dtype: Any,
    out: Any,
    extra_modes: tuple[int, ...] = (),
) -> tuple[Array, Array]:
    require(input_layout in layouts.LAYOUTS, shared.LAYOUT, stop=True)
    layout = layouts.INPUT_LAYOUT[input_layout]
    packed = layout in layouts.PACKED_LAYOUTS
    shared.check_ranks(query, key, value, layout, block_table)
    cache = shared.key_layout(key, layout, block_table)
    if not quantised:
        shared.check_dtypes(query, key, value)
    shared.check_tensors(query, key, value, layout, cache, heads, kv_heads)
    token_axis = layouts.TOKEN_AXIS[layout]
    tokens = query.shape[token_axis]
    query_width = query.shape[-1] // heads if layout == "BSH" else query.shape[-1]
    if shared.is_four_bit(value):
        value_width = query.shape[-1] // heads if layout == "BSH" else query.shape[-1]
    elif cache == "NZ":
        value_width = value.shape[2] * value.shape[4]
    else:
        value_width = value.shape[-1] // kv_heads if cache == "BSH" else value.shape[-1]
    on_950 = chip() == "950"
    mla = query_rope is not None and query_width == LATENT_WIDTH

    if packed:
        check_packed_query(query, layout, query_lengths, key_lengths)
    batch = len(query_lengths) if packed else shared.batch_size(query, layout)
    if not packed and tokens > 1 and query_lengths is not None:
        shared.check_padded_lengths(query, layout, query_lengths, batch)
    if block_table is not None:
        shared.check_paged(key, block_table, block_size, key_lengths, batch)
        check_paged_advice(key, block_table, block_size, key_lengths, batch, mla, on_950)
        if packed and on_950:
            require(len(key_lengths) == batch, shared.LENGTH_COUNT)
        elif packed and (len(key_lengths) == 1 or len(key_lengths) >= batch):
            require(len(key_lengths) == batch, SURPLUS_ROWS)
    elif packed:
        check_packed_keys(key, layout, query_lengths, key_lengths, sparse_mode)
    else:
        shared.check_unpaged(query, key, layout, key_lengths)

    if packed or tokens > 1 or query_rope is not None or on_950:
        check_mode(mask, sparse_mode, packed, extra_modes)
    if sparse_mode == 4:
        require(pre_tokens + next_tokens >= 0, EMPTY_BAND)
    if mask is not None:
        shared.check_mask_dtype(mask)
        if not packed and sparse_mode in (0, 1):
            require(2 <= mask.ndim <= 4, shared.MASK_SHAPE, stop=True)
            shared.check_mask_covers_keys(mask, key, cache, key_lengths, batch)
            if mask.ndim > 2:
                require(mask.shape[0] == 1 or mask.shape[0] >= batch, MASK_BATCH)
            if tokens > 1:
                require(mask.shape[-2] >= tokens, shared.MASK_SHAPE)

    if query_rope is None:
        require(key_rope is None, ROPE_PAIR, stop=True)
        require(heads // kv_heads <= 64, LIMITS)
        if packed:
            require(query_width == value_width <= 256 or (query_width, value_width) == (192, 128), PACKED_WIDTH)
    else:
        require(key_rope is not None, ROPE_PAIR, stop=True)
        check_rope(query_rope, query, layout, heads, quantised)
        check_rope(key_rope, key, cache, kv_heads, quantised)
        require(query_width in (128, 512), common.HEAD_SIZE)
        if on_950:
            fused_950.check_strides(key_rope, block_table is not None)
        else:
            require(contiguous(key_rope), STRIDED)
    if mla:
        if on_950 and dtype(query) != "int8":
            require(kv_heads == 1 and heads <= 128, LATENT_HEADS)
            require(sparse_mode not in (1, 2), SPARSE_MODE)
        else:
            require(kv_heads == 1 and heads in LATENT_HEAD_COUNTS, LATENT_HEADS)
        if packed:
            query_rows = differences(lengths(query_lengths), 0)
            require(each_at_most(query_rows, 16), LATENT_ROWS)

    require(heads <= 256 and tokens <= 2**20 and (tokens == 1 or query_width % 16 == 0), LIMITS)
    require(scale != 1.0, DEFAULT_SCALE)
    if on_950:
        fused_950.check_strides(key, block_table is not None)
        fused_950.check_strides(value, block_table is not None)
        fused_950.check_widths(query_width, value_width, sparse_mode, block_table)
        if mask is not None:
            fused_950.check_mask(mask, sparse_mode, batch, key_lengths, block_size, block_table is not None)
        if block_table is not None and query_rope is None and not quantised:
            is_decode = max(differences(lengths(query_lengths), 0)) <= 1 if packed else tokens == 1
            fused_950.check_block_size(block_size, query_width, is_decode)
    elif block_table is None:
        require(contiguous(key) and contiguous(value), STRIDED)
    else:  # A cache's blocks may lie apart, as in vllm-ascend#17370.
        require(key.stride(-1) == 1 and value.stride(-1) == 1, STRIDED)
        require(key.shape[-2] == 1 or key.stride(-2) == key.shape[-1], STRIDED)
        require(value.shape[-2] == 1 or value.stride(-2) == value.shape[-1], STRIDED)

    output_layout = layouts.OUTPUT_LAYOUT[input_layout]
    result_shape = layouts.output_shape(output_layout, batch, tokens, heads, value_width)
    lse_shape = (tokens, heads, 1) if packed else (shared.batch_size(query, layout), heads, tokens, 1)
    if out is not None:
        require(len(out) == 2, common.OUTPUT, stop=True)
        leading_axes = layouts.output_shape(output_layout, query.shape[0], tokens, heads, 0)[:-1]
        require(out[0].shape[:-1] == leading_axes, common.OUTPUT)
        result_width = heads * value_width if output_layout == "BSH" else value_width
        require(out[0].shape[-1] == result_width, common.OUTPUT)
        if with_lse:
            require(out[1].shape == lse_shape, common.OUTPUT)
    return tensor(result_shape, out_dtype), tensor(lse_shape if with_lse else (0,), "float32")
