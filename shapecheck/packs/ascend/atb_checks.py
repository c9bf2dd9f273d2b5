"""Rules that the kernels of the Ascend Transformer Boost library (ATB) share."""

from shapecheck import Rule, require
from shapecheck.packs.ascend import sources
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, each_at_least, lengths

HOST_LENGTHS = Rule(
    "lengths-on-device",
    "the kernel plans its work from the lengths, which it reads on the host",
    hint="keep a CPU copy of the lengths and pass that",
    source=sources.WRAPPERS + " and ATB's param.cpp; vllm-ascend#2170",
    messages=("tensor.hostData is null", "qLensTensor inTensors(...) hostData is null"),
)
INDEX_DTYPE = Rule(
    "index-dtype",
    "the kernel does not take lengths or positions of this dtype",
    hint="build the tensor with dtype=torch.int32",
    source=sources.ATB,
)
LENGTHS_SHAPE = Rule(
    "lengths-shape",
    "lengths are one row for queries and keys alike, or a row of query lengths above a row of key lengths",
    hint="pass torch.stack([query_lengths, key_lengths])",
    source=sources.ATB,
    messages=("dimNum of seqlen should be 1 or 2", "2D seqlen should have the first dim as 2"),
)
ROWS_EXCEEDED = Rule(
    "lengths-exceed-rows",
    "the requests cover more rows than the packed tensor has",
    hint="slice the lengths with the tensor, and check whether the kernel takes them cumulative or per request",
    source=sources.FUSION + "; inferred for the ATB kernels, which would read past the end",
)
ADDITIVE_MASK = Rule(
    "mask-not-query-dtype",
    "this kernel's mask has the dtype of the query, even where it is not read",
    hint="build the mask in the model's dtype, not as bool or int8",
    source=sources.ATB + "; vllm-ascend#4410",
)
MASK_BATCH = Rule(
    "mask-batch-mismatch",
    "a mask with three axes has one slice for each request",
    hint="pass one mask with two axes for all requests",
    source=sources.ATB,
    messages=("batch of seqlen and mask should be the same",),
)
CACHE_SHAPE = Rule(
    "cache-shape",
    "a cache is (blocks, block_size, heads, width), or (blocks, heads * width / 16, block_size, 16) in the NZ format",
    hint="pass the cache unflattened, with the head counts of this rank; 310P takes only NZ, and int8 NZ ends in 32",
    source=sources.ATB,
    messages=("key and keycache headSize should be same", "NZ format tensor dim should be aligned to 16"),
)
WRITTEN_STRIDED = Rule(
    "written-tensor-strided",
    "a tensor that the kernel writes must be contiguous",
    hint="write into a contiguous tensor and copy back; .contiguous() alone would leave the original unchanged",
    source="source: Ascend/op-plugin 517f2e7, op_plugin/utils/custom_functions/atb/AtbCommon.cpp",
)


def check_lengths_shape(given: Array) -> None:
    require(given.ndim in (1, 2), LENGTHS_SHAPE, stop=True)
    if given.ndim == 2:
        require(given.shape[0] == 2, LENGTHS_SHAPE, stop=True)


def side_lengths(given: Array, side: int) -> list[int]:
    """The query lengths for side 0, the key lengths for side 1."""
    rows: Array = lengths(given)
    chosen: list[int] = rows[side] if given.ndim == 2 else rows
    return chosen


def check_packed_rows(query: Array, key: Array, query_lengths: list[int], key_lengths: list[int]) -> None:
    require(each_at_least(query_lengths, 0) and each_at_least(key_lengths, 0), common.NEGATIVE_LENGTH)
    query_tokens = sum(query_lengths)
    key_tokens = sum(key_lengths)
    require(query.shape[0] >= query_tokens, ROWS_EXCEEDED)
    require(key.shape[0] >= key_tokens, ROWS_EXCEEDED)


def check_mask_batch(mask: Array, given: Array) -> None:
    if mask.ndim == 3:
        request_axis = given.ndim - 1
        require(mask.shape[0] == given.shape[request_axis], MASK_BATCH)


def check_output(out: Array, result_shape: tuple[int, ...], like: Array) -> None:
    require(out.shape == result_shape, common.OUTPUT)
    require(out.dtype == like.dtype, common.OUTPUT)
