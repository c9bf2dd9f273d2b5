"""vllm-ascend's `transpose_kv_cache_by_block`.

A block pulled from several ranks holds one rank's heads after another's. This puts each token's heads together.
"""

import math
from collections.abc import Sequence

from jaxtyping import Int64

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, contiguous, distinct, dtype, each_between, lengths, on_device

NAME = "torch.ops._C_ascend.transpose_kv_cache_by_block"

_SOURCE = "source: vllm-ascend 182b75ea84, csrc/moe/transpose_kv_cache_by_block"

SIZES = Rule(
    "transposed-block-size",
    "the kernel finds blocks by the sizes that it is given, and shares the heads out evenly among the ranks",
    hint="pass the cache's own block size, heads and width, and a splitNum that divides the heads",
    source=_SOURCE,
)
NOTHING = Rule(
    "transposed-blocks-missing",
    "the kernel needs at least one block, and a key and a value cache for each of at least one layer",
    hint="skip the call when nothing was pulled",
    source=_SOURCE + ", which divides by their product",
)
REPEATED = Rule(
    "block-transposed-twice",
    "a block that is listed twice is rearranged twice",
    hint="list each block once",
    source="inferred: the kernel works in place",
)


def check_cache(cache: Array, block_ids: list[int], block_items: int) -> None:
    require(on_device(cache), ON_NPU)
    require(dtype(cache) in common.HALF, common.INPUT_DTYPE)
    require(contiguous(cache), atb.WRITTEN_STRIDED)
    # A block may span several of the smaller ones that attention views the cache in.
    cache_block_items = math.prod(cache.shape[1:])
    require(cache_block_items > 0 and block_items % cache_block_items == 0, SIZES, stop=True)
    require(each_between(block_ids, 0, cache.numel() // block_items - 1), common.BLOCK_ID)


def check_caches(caches: Sequence[Array], layers: int, block_ids: list[int], block_items: int) -> None:
    for layer in range(len(caches)):
        if layer < layers:
            check_cache(caches[layer], block_ids, block_items)


@contract_for(NAME)
def transpose_kv_cache_by_block(
    kCache: Sequence[Array],
    vCache: Sequence[Array],
    blockIDs: Int64[Array, "_"],
    blockSize: int,
    headNum: int,
    headDim: int,
    splitNum: int,
    layerNum: int,
) -> None:
    require(on_device(blockIDs), ON_NPU)
    require(len(blockIDs) > 0 and 0 < layerNum <= len(kCache) and layerNum <= len(vCache), NOTHING)
    require(blockSize > 0 and headNum > 0 and headDim > 0 and splitNum > 0, SIZES, stop=True)
    require(headNum % splitNum == 0, SIZES)
    require(headDim % 16 == 0, common.HEAD_SIZE)
    block_ids = lengths(blockIDs)
    if splitNum > 1:
        require(distinct(block_ids), REPEATED)
    check_caches(kCache, layerNum, block_ids, blockSize * headNum * headDim)
    check_caches(vCache, layerNum, block_ids, blockSize * headNum * headDim)


@reference_for(NAME)
def compute(
    kCache: Sequence[Array],
    vCache: Sequence[Array],
    blockIDs: Array,
    blockSize: int,
    headNum: int,
    headDim: int,
    splitNum: int,
    layerNum: int,
) -> None:
    items = blockSize * headNum * headDim
    for cache in [*kCache[:layerNum], *vCache[:layerNum]]:
        blocks = cache.view(-1).unfold(0, items, items)
        blocks[blockIDs] = blocks[blockIDs].unflatten(1, (splitNum, blockSize, -1)).transpose(1, 2).flatten(1)
