"""Rules that the indexers and sparse attention share. Their lengths are tensors on the device."""

from shapecheck import Rule, require
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, each_at_least, each_at_most, lengths, non_decreasing, not_covered, on_device

UNBOUNDED = 2**63 - 1

_CSRC = "source: vllm-ascend 182b75ea84, csrc/"

INDEXER = _CSRC + "attention/lightning_indexer and lightning_indexer_quant; " + sources.DOC
ATTENTION = _CSRC + "attention/sparse_flash_attention and kv_quant_sparse_flash_attention; " + sources.DOC

OPTION = Rule(
    "sparse-option",
    "the kernel is not built for this value",
    hint="pass sparse_mode 0 or 3 and no window; an indexer takes quant modes 0, and attention takes "
    "attention_mode=2, quant modes 2 and tiles of 128",
    source=ATTENTION,
    messages=(
        "561002",
        "sparseMode must == 0/3",
        "Tokens should be 9223372036854775807",
        "attentionMode only support 2",
    ),
)
EMPTY = Rule(
    "sparse-empty",
    "the kernel refuses an empty tensor",
    hint="skip the call for a batch without tokens",
    source=ATTENTION,
)
HEADS = Rule(
    "sparse-head-count",
    "keys have one head, and the kernel is built for only some counts of query heads",
    hint="a power of two up to 64 suits all; Ascend 950's indexers need at least 8",
    source=INDEXER,
    messages=("group num should be in 1 ~ 64, 128", "is numhead, only support 1"),
)
ARGUMENT = Rule(
    "sparse-paging-incomplete",
    "packed queries with a paged cache need both lengths and the block table",
    hint="pass cumulative query lengths, a key length for each request, and block_table",
    source=INDEXER,
)


def check_options(layout_query: str, layout_key: str, sparse_mode: int, pre_tokens: int, next_tokens: int) -> None:
    require(layout_query in ("BSND", "TND") and layout_key in ("PA_BSND", layout_query), shared.LAYOUT, stop=True)
    require(sparse_mode in (0, 3), OPTION)
    require(pre_tokens == UNBOUNDED and next_tokens == UNBOUNDED, OPTION)
    if layout_query != "TND" or layout_key != "PA_BSND":
        not_covered("layouts other than TND queries with a paged cache")


def check_batch(query: Array, key: Array, query_ends: Array, key_lengths: Array, block_table: Array) -> None:
    """A request may have fewer keys than queries, as padding does: the rows that see no key are cleared."""
    require(query.ndim == 3 and key.ndim == 4, common.RANK, stop=True)
    require(query_ends is not None and key_lengths is not None and block_table is not None, ARGUMENT, stop=True)
    require(on_device(query, key, query_ends, key_lengths, block_table), ON_NPU)
    require(query.numel() > 0 and key.numel() > 0 and len(query_ends) > 0, EMPTY, stop=True)
    require(key.shape[2] == 1, HEADS)
    blocks, block_size = key.shape[0], key.shape[1]
    require(block_size % 16 == 0 and block_size <= 1024, common.BLOCK_SIZE)
    require(len(key_lengths) == len(query_ends), common.LENGTH_COUNT)
    require(block_table.shape[0] == len(query_ends), common.TABLE_ROWS)
    ends, keys = lengths(query_ends), lengths(key_lengths)
    require(each_at_least(ends, 0) and each_at_least(keys, 0), common.NEGATIVE_LENGTH)
    require(non_decreasing(ends), common.NOT_CUMULATIVE)
    require(each_at_most(ends, query.shape[0]), atb.ROWS_EXCEEDED)
    common.check_blocks(block_table, keys, block_size, blocks)
