"""What a call of fused or incremental attention may add: a position bias, scales, a shared prefix and left padding."""

from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.attention import layouts
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, dtype, each_at_most, lengths

_MANUAL = sources.DOC + "/torch_npu-npu_fused_infer_attention_score.md"

BIAS = Rule(
    "position-bias-shape",
    "pse_shift is (batch or 1, heads, queries, keys), and may be longer on the last two axes",
    hint="expand the bias over the heads, and make it contiguous",
    source=_MANUAL + " and that of npu_prompt_flash_attention; vllm-ascend#15503",
    messages=(
        "561002",
        "pse shift shape must be",
        "The shape of pse_shift must be [1 or",
        "The shape dim of pse_shift must be 4",
    ),
)
SHORT_OF_TABLE = Rule(
    "shorter-than-block-table",
    "the manual wants pse_shift to cover every column of the block table, used or not",
    "warning",
    hint="pad its last axis to the table's columns times block_size",
    source=_MANUAL,
    messages=(
        "561002",
        "The shape of pse shift is ... less than sMax",
        "last axis of pse_shift must be greater than or equal to maxBlockNumPerBatch",
    ),
)
COMBINATION = Rule(
    "features-do-not-combine",
    "pse_shift, a shared prefix and left padding need a layout with a batch axis and no rope tensors, "
    "and the last two no block table",
    hint="use BSH, BSND or BNSD for such a call",
    source=_MANUAL + "; " + sources.CHECKERS,
    messages=(
        "561002",
        "When Layout is TND, not support PSE",
        "pseShift must be empty",
        "When page attention is enabled, ... must both be empty",
    ),
)
PRECISION = Rule(
    "unknown-inner-precise",
    "inner_precise is 0 to 3, or on some chips 4",
    hint="leave it at its default",
    source=sources.PROMPT,
    messages=("561002", "innerPrecise ... should be 0,1,2,3,4"),
)
SCALE_PAIR = Rule(
    "cache-scales-unpaired",
    "keys and values both have a scale or neither, both an offset or neither, and one mode from 0 to 5, "
    "except that mode 0 for keys may go with 1 for values",
    hint="pass the same set of arguments for both",
    source=_MANUAL,
)
SCALE_SHAPE = Rule(
    "attention-scale-shape",
    "a scale by channel has an entry for each channel of each head, or one for all, and its offset is alike; "
    "antiquant_scale stacks that of the keys on that of the values",
    hint="under tensor parallelism, pass the scales of this rank's heads",
    source=_MANUAL,
)
SCALE_DTYPE = Rule(
    "attention-scale-dtype",
    "the manual wants a cache's scales by channel in the query's dtype, and the result's in float32 or bfloat16",
    "warning",
    hint="cast the scales once, after loading",
    source=_MANUAL,
)
PREFIX = Rule(
    "shared-prefix-shape",
    "a shared prefix is a key and a value with a batch of one, at least as long as actual_shared_prefix_len",
    hint="pass both, in the layout and dtype of key and value",
    source=_MANUAL,
)
PADDING = Rule(
    "left-padding-size",
    "a padding size is an int64 tensor",
    hint="pass torch.tensor([size]) on the NPU",
    source=_MANUAL,
)


def check_bias(pse_shift: Array, query: Array, layout: str, heads: int) -> None:
    require(pse_shift.ndim == 4, BIAS, stop=True)
    require(dtype(pse_shift) == ("float16" if dtype(query) == "int8" else dtype(query)), common.MIXED_DTYPES)
    require(pse_shift.shape[0] == 1 or pse_shift.shape[0] == shared.batch_size(query, layout), BIAS)
    require(pse_shift.shape[1] == heads, BIAS)
    token_axis = layouts.TOKEN_AXIS[layout]
    if chip() != "950" or pse_shift.shape[2] != 1:
        require(pse_shift.shape[2] >= query.shape[token_axis], BIAS)


def check_bias_keys(
    pse_shift: Array, query: Array, key: Array, layout: str, key_lengths: Any, block_table: Array | None
) -> None:
    token_axis = layouts.TOKEN_AXIS[layout]
    if key_lengths is None or len(key_lengths) == 0 or (block_table is None and query.shape[token_axis] > 1):
        require(pse_shift.shape[3] >= key.shape[token_axis], BIAS)
    else:
        require(each_at_most(lengths(key_lengths)[: query.shape[0]], pse_shift.shape[3]), BIAS)
    if block_table is not None:
        require(pse_shift.shape[3] >= block_table.shape[1] * key.shape[-2], SHORT_OF_TABLE)


def check_fused_bias(
    pse_shift: Array,
    query: Array,
    key: Array,
    layout: str,
    heads: int,
    key_lengths: Any,
    block_table: Array | None,
    query_rope: Array | None,
) -> None:
    require(layout not in layouts.PACKED_LAYOUTS and query_rope is None, COMBINATION, stop=True)
    check_bias(pse_shift, query, layout, heads)
    check_bias_keys(pse_shift, query, key, layout, key_lengths, block_table)


def check_alone(layout: str, block_table: Array | None, query_rope: Array | None) -> None:
    require(layout not in layouts.PACKED_LAYOUTS, COMBINATION, stop=True)
    require(block_table is None and query_rope is None, COMBINATION, stop=True)


def check_prefix(key_prefix: Array, value_prefix: Array, length: Any, key: Array, layout: str) -> None:
    require(key_prefix is not None and value_prefix is not None, PREFIX, stop=True)
    require(key_prefix.ndim == key.ndim and key_prefix.shape[0] == 1, PREFIX, stop=True)
    require(key_prefix.shape[:-1] == value_prefix.shape[:-1] and key_prefix.shape[-1] == key.shape[-1], PREFIX)
    require(key_prefix.dtype == value_prefix.dtype == key.dtype, common.MIXED_DTYPES)
    if layout in ("BSND", "BNSD"):
        head_axis = layouts.HEAD_AXIS[layout]
        require(key_prefix.shape[head_axis] == key.shape[head_axis], PREFIX)
    if length is not None:
        token_axis = layouts.TOKEN_AXIS[layout]
        require(len(length) == 1 and each_at_most(lengths(length), key_prefix.shape[token_axis]), PREFIX)
    skip("whether the mask and pse_shift also cover the shared prefix")


def check_padding(size: Array | None) -> None:
    if size is not None:
        require(dtype(size) == "int64", PADDING)
        skip("whether the lengths fit beside the left padding")


def check_offset(offset: Array | None, scale: Array | None) -> None:
    if offset is not None:
        require(scale is not None and offset.shape == scale.shape, SCALE_SHAPE)


def check_channels(scale: Array, query: Array, cache: Array, cache_layout: str, kv_heads: int, parts: int) -> None:
    if cache_layout == "BSH":
        channels = cache.shape[2]
    elif cache_layout == "NZ":
        channels = cache.shape[1] * cache.shape[2] * cache.shape[4]
    else:
        channels = kv_heads * cache.shape[-1]
    require(scale.numel() in (parts, parts * channels), SCALE_SHAPE)
    require(scale.dtype == query.dtype, SCALE_DTYPE)


def check_joint_scale(
    scale: Array, offset: Array | None, mode: int, query: Array, key: Array, cache_layout: str, kv_heads: int
) -> None:
    require(scale.ndim > 0 and scale.shape[0] == 2, SCALE_SHAPE, stop=True)
    check_offset(offset, scale)
    if mode == 0 and dtype(key) == "int8":
        check_channels(scale, query, key, cache_layout, kv_heads, 2)
    else:
        skip("scales by token, and those of a cache that is not int8")


def check_cache_scales(
    query: Array,
    key: Array,
    value: Array,
    cache_layout: str,
    kv_heads: int,
    key_scale: Array | None,
    value_scale: Array | None,
    key_offset: Array | None,
    value_offset: Array | None,
    key_mode: int,
    value_mode: int,
) -> None:
    require((key_scale is None) == (value_scale is None), SCALE_PAIR, stop=True)
    require((key_offset is None) == (value_offset is None), SCALE_PAIR)
    check_offset(key_offset, key_scale)
    check_offset(value_offset, value_scale)
    require(key.dtype == value.dtype, common.MIXED_DTYPES)
    if dtype(query) not in common.HALF:
        skip("the scales of a quantised query and its cache")
    elif key_scale is None:
        require(key.dtype == query.dtype, common.MIXED_DTYPES)
    elif dtype(key) != "int8":
        skip("the scales of a cache that is not int8")
    elif key_mode == 0 and value_mode == 0:
        check_channels(key_scale, query, key, cache_layout, kv_heads, 1)
        check_channels(value_scale, query, value, cache_layout, kv_heads, 1)
    else:
        require(0 <= key_mode <= 5 and (key_mode == value_mode or (key_mode, value_mode) == (0, 1)), SCALE_PAIR)
        skip("scales by token or by head")


def check_result_scale(scale: Array | None, offset: Array | None, query: Array, layout: str, heads: int) -> None:
    check_offset(offset, scale)
    if scale is not None:
        require(dtype(scale) == "float32" or dtype(scale) == dtype(query) == "bfloat16", SCALE_DTYPE)
        channels = query.shape[-1] if layout == "BSH" else heads * query.shape[-1]
        require(scale.numel() in (1, channels), SCALE_SHAPE)
