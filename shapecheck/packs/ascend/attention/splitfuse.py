"""`torch_npu._npu_paged_attention_splitfuse`: paged attention with `seq_len` query rows for each request."""

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.attention import mask_values, masks, paged
from shapecheck.packs.ascend.attention.atb_arithmetic import attend_paged, own_mask
from shapecheck.packs.ascend.attention.flash import SMALL_MASK
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import Scoring
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, each_at_least, each_at_most, lengths, on_host

_TILING = "source: ascend-transformer-boost ddcc8b6, paged_attention_tiling.cpp and its dependency"

PADDED_ROWS = Rule(
    "chunk-rows-padded",
    "seq_len should cover every row of query; 310P has failed on padded rows",
    "warning",
    hint="slice query and out to the real tokens",
    source="inferred: vllm-ascend#6340",
)
MASK_ROWS = Rule(
    "chunk-mask-rows",
    "a mask that is not square is read with a row for each query token of the batch",
    "warning",
    hint="select the causal mask's rows at the positions of all query tokens",
    source=_TILING,
)
SHORT_CONTEXT = Rule(
    "context-shorter-than-chunk",
    "context_lens counts the new tokens as well as the cached ones",
    "warning",
    hint="pass the whole length of each request; seq_len is the number of query rows",
    source=_TILING,
)
EMPTY_REQUEST = Rule(
    "request-without-queries",
    "310P refuses a request with no query rows",
    hint="leave padding requests out of seq_len",
    source=_TILING,
)


def check_mask(mask: Array, query_lengths: list[int], key_lengths: list[int]) -> None:
    require(mask.ndim >= 2, common.RANK, stop=True)
    if mask.ndim == 2:
        require(each_at_most(query_lengths, mask.shape[0]) and each_at_most(key_lengths, mask.shape[1]), SMALL_MASK)
        query_tokens = sum(query_lengths)
        if mask.shape[0] != mask.shape[1]:
            require(mask.shape[0] >= query_tokens, MASK_ROWS)
        mask_values.check_additive(mask)
    else:
        skip("the shape of a mask with more than two axes")


def check_chunks(query: Array, context_lens: Array, mask: Array, seq_len: Array, out: Array) -> None:
    require(mask.dtype == query.dtype, atb.ADDITIVE_MASK)
    require(on_host(seq_len), atb.HOST_LENGTHS)
    require(len(context_lens) >= len(seq_len), common.LENGTH_COUNT)

    query_lengths = lengths(seq_len)
    key_lengths = lengths(context_lens)
    require(each_at_least(query_lengths, 0), common.NEGATIVE_LENGTH)
    query_tokens = sum(query_lengths)
    require(query.shape[0] >= query_tokens and out.shape[0] >= query_tokens, atb.ROWS_EXCEEDED)
    require(query.shape[0] <= query_tokens, PADDED_ROWS)
    require(each_at_most(query_lengths, key_lengths), SHORT_CONTEXT)


@contract_for(
    "torch_npu._npu_paged_attention_splitfuse",
    aliases=["torch.ops.atb._npu_paged_attention_splitfuse"],
    renamed={"scale": "scale_value", "block_tables": "block_table", "query_lens": "seq_len"},
)
def npu_paged_attention_splitfuse(
    query: Shaped[Array, "..."],
    key_cache: Shaped[Array, "..."],
    value_cache: Shaped[Array, "..."],
    block_table: Int32[Array, "_ _"],
    context_lens: Int32[Array, "_"],
    mask: Shaped[Array, "..."],
    seq_len: Int32[Array, "_"],
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Shaped[Array, "..."],
) -> None:
    kv_heads = num_kv_heads or num_heads
    paged.check_call(query, key_cache, value_cache, kv_heads, num_heads, block_table, context_lens, out)
    check_chunks(query, context_lens, mask, seq_len, out)
    if chip() == "310P":
        require(each_at_least(lengths(seq_len), 1), EMPTY_REQUEST)
    check_mask(mask, lengths(seq_len), lengths(context_lens))


@reference_for("torch_npu._npu_paged_attention_splitfuse", ignored=["num_heads"], host=["context_lens", "seq_len"])
def compute(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_table: Array,
    context_lens: Array,
    mask: Array,
    seq_len: Array,
    num_kv_heads: int,
    scale_value: float,
    out: Array,
) -> None:
    def scoring(at: int, rows: slice, keys: int) -> Scoring:
        own = own_mask(mask, at)
        return Scoring(scale_value, bias=masks.whole(own[rows] if mask.ndim == 2 else own, masks.additive))

    rows, kv_heads = paging.integers(seq_len), num_kv_heads or query.shape[1]
    if mask.ndim == 2 and len(mask) < sum(rows):
        raise not_modelled("a split-fuse mask with fewer rows than the batch has tokens")
    attend_paged(query, (key_cache, value_cache), kv_heads, block_table, rows, context_lens, out, scoring)
