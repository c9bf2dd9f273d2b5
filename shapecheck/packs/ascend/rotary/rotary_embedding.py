"""`torch_npu._npu_rotary_embedding`. The table's width, not `head_size`, is the width that it rotates."""

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.rotary import first_table
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.rotary import rotate_by_angle
from shapecheck.vocabulary import Array, chip, contiguous, dtype, each_at_least, each_at_most, lengths

RANK = Rule(
    "rotated-tensor-rank",
    "query and key are (tokens, heads * width) or (batch, tokens, heads, width)",
    hint="view (tokens, heads, width) as (tokens, heads * width)",
    source=sources.ATB,
    messages=("tensor[0-1] only support 2 or 4 dimNum",),
)
TOKEN_COUNT = Rule(
    "position-count-mismatch",
    "query, key and positions must hold the same tokens",
    hint="slice or pad all three together",
    source=sources.ATB + "; inferred for positions",
    messages=("ntokens of q/k should be same",),
)
HIDDEN_SIZE = Rule(
    "rotary-hidden-size",
    "a key row is whole heads as wide as the table, and a query row is a multiple of a key row",
    hint="for a partial rotation, pass only the rotated part of each head",
    source=sources.ATB,
    messages=(
        "hiddenSizeQ should be an integer multiple of hiddenSizeK",
        "hiddenSizeK should be an integer multiple of headDim",
    ),
)
INTERLEAVED_WIDTH = Rule(
    "interleaved-head-size",
    "in the interleaved style, head_size must be the width of the table",
    hint="pass rotary_dim as head_size",
    source=sources.WRAPPERS + "; vllm-ascend#6310",
)
POSITION_RANGE = Rule(
    "position-outside-table",
    "each position picks a row of cos_sin_cache",
    hint="build the table for the longest context, after rope scaling; give padding rows position 0",
    source=sources.WRAPPERS + "; vllm-ascend#1266",
)


def tokens_in(array: Array) -> int:
    tokens: int = array.shape[0] if array.ndim == 2 else array.shape[0] * array.shape[1]
    return tokens


def row_width(array: Array) -> int:
    width: int = array.shape[1] if array.ndim == 2 else array.shape[2] * array.shape[3]
    return width


@contract_for("torch_npu._npu_rotary_embedding", aliases=["torch.ops.atb._npu_rotary_embedding"])
def npu_rotary_embedding(
    positions: Shaped[Array, "..."],
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    head_size: int,
    cos_sin_cache: Shaped[Array, "rows width"],
    is_neox_style: bool,
) -> None:
    require(query.ndim in (2, 4) and key.ndim in (2, 4), RANK, stop=True)
    query_tokens = tokens_in(query)
    key_tokens = tokens_in(key)
    require(key_tokens == query_tokens, TOKEN_COUNT)
    require(positions.numel() == query_tokens, TOKEN_COUNT)

    if chip() != "950":
        require(16 <= cos_sin_cache.shape[1] <= 4096, common.HEAD_SIZE, stop=True)
    query_row_width = row_width(query)
    key_row_width = row_width(key)
    require(key_row_width > 0 and query_row_width % key_row_width == 0, HIDDEN_SIZE)
    require(key_row_width % cos_sin_cache.shape[1] == 0, HIDDEN_SIZE)
    if not is_neox_style:
        require(head_size == cos_sin_cache.shape[1], INTERLEAVED_WIDTH)

    require(dtype(query) in common.HALF, common.INPUT_DTYPE)
    require(key.dtype == query.dtype, common.MIXED_DTYPES)
    if dtype(query) != "float16" or dtype(cos_sin_cache) != "float32":
        require(cos_sin_cache.dtype == query.dtype, common.MIXED_DTYPES)
    require(contiguous(query) and contiguous(key), atb.WRITTEN_STRIDED)

    require(dtype(positions) in ("int32", "int64"), atb.INDEX_DTYPE, stop=True)
    flat_positions = lengths(positions) if positions.ndim == 1 else lengths(positions.flatten())
    last_row = cos_sin_cache.shape[0] - 1
    require(each_at_least(flat_positions, 0) and each_at_most(flat_positions, last_row), POSITION_RANGE, stop=True)
    first_table.check_table(cos_sin_cache, flat_positions)
    if chip() == "950":
        skip("the limits of Ascend 950 on head, block and rotary widths")


@reference_for("torch_npu._npu_rotary_embedding", ignored=["head_size"])
def compute(positions: Array, query: Array, key: Array, cos_sin_cache: Array, is_neox_style: bool) -> None:
    """The table's width, not the head size, cuts a row into the pieces that turn."""
    cos, sin = cos_sin_cache[positions.flatten().long(), None].chunk(2, -1)
    for part in (query, key) if positions.numel() else ():
        pieces = part.reshape(positions.numel(), -1, cos_sin_cache.shape[1])
        part.copy_(rotate_by_angle(pieces, cos, sin, not is_neox_style).view(part.shape))
