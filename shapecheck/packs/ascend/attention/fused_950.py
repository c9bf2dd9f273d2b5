"""What fused attention refuses on Ascend 950, beyond what it refuses everywhere."""

from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.ascend import sources
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, contiguous, each_at_most, lengths

STRIDED = Rule(
    "strided-key-refused",
    "Ascend 950 refuses strided keys and values, but for gaps between a cache's blocks or leading heads",
    hint="call .contiguous() on the result of split, expand or a slice of the last axis",
    source=sources.CHECKERS + "; the device error in vllm-ascend#11790",
    messages=(
        "561002",
        "only supports non-contiguous tensors in dimension",
        "In non-PA scenarios, ... must be contiguous",
    ),
)
MASK = Rule(
    "mask-refused-on-950",
    "in sparse_mode 0 and 1 Ascend 950 wants a mask of (batch or 1, queries, keys) or (batch or 1, 1, queries, keys), "
    "which covers the whole of each block in use",
    hint="add a batch axis, and round the keys up to a multiple of block_size",
    source=sources.CHECKERS,
    messages=(
        "561002",
        "Please use 3D ... 4D mask",
        "last dimension of input atten_mask must be >= maxBlockNumPerBatch",
    ),
)
VALUE_WIDTH = Rule(
    "value-width-refused-on-950",
    "but for 192 with 128, Ascend 950 takes values of another width than the query only up to 128, "
    "without a block table, and in sparse_mode 0, 2 or 3",
    hint="pad the narrower heads with zeros",
    source=sources.CHECKERS,
    messages=(
        "561002",
        "must be <= 128 when D of query and key is not equal to D of value",
        "the headDim of query, key and value must be the same",
        "headdim is not equal to value headdim, only sparse mode 0/2/3",
    ),
)


def check_strides(cache: Array, is_paged: bool) -> None:
    if not is_paged:
        require(contiguous(cache), STRIDED)
        return
    require(cache.stride(-1) == 1 and (cache.shape[-2] == 1 or cache.stride(-2) == cache.shape[-1]), STRIDED)
    if cache.ndim == 5:
        require(cache.shape[2] == 1 or cache.stride(2) == cache.shape[3] * cache.shape[4], STRIDED)


def check_mask(mask: Array, sparse_mode: int, batch: int, key_lengths: Any, block_size: int, is_paged: bool) -> None:
    if sparse_mode in (0, 1):
        require(mask.ndim == 3 or (mask.ndim == 4 and mask.shape[1] == 1), MASK, stop=True)
        require(mask.shape[0] in (1, batch), MASK)
        if is_paged:
            keys_in_whole_blocks = mask.shape[-1] // block_size * block_size
            require(each_at_most(lengths(key_lengths), keys_in_whole_blocks), MASK)


def check_widths(query_width: int, value_width: int, sparse_mode: int, block_table: Array | None) -> None:
    if query_width != value_width and (query_width, value_width) != (192, 128):
        require(query_width <= 128, VALUE_WIDTH)
        require(value_width <= 128, VALUE_WIDTH)
        require(block_table is None, VALUE_WIDTH)
        require(sparse_mode in (0, 2, 3), VALUE_WIDTH)


def check_block_size(block_size: int, width: int, is_decode: bool) -> None:
    """For an unquantised call without rope tensors."""
    if width not in (64, 128):
        require(block_size <= 512 if is_decode else block_size % 128 == 0, common.BLOCK_SIZE)
