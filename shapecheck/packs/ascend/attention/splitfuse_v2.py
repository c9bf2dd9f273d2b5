"""`torch_npu._npu_paged_attention_splitfuse_v2`: 310P's chunked prefill, with one causal tile for any lengths."""

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.attention import mask_values, masks, paged, splitfuse
from shapecheck.packs.ascend.attention.atb_arithmetic import attend_paged
from shapecheck.packs.ascend.attention.fused_checks import TILE_MASK, TILE_MASKS
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import Scoring
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, each_at_least, lengths

NAME = "torch_npu._npu_paged_attention_splitfuse_v2"
COMPRESSED = 5
NZ_TILE = (1, 128, 2048, 16)

MASK_TYPE = Rule(
    "splitfuse-mask-type",
    "the kernel takes only mask_type 5, the compressed causal mask",
    hint="leave mask_type out; 3 means that mask only to _npu_flash_attention_v3",
    source="source: Ascend/op-plugin 517f2e7, PagedAttentionSplitfuseV2.cpp",
    messages=("mask_type only supports MASK_TYPE_NORM_COMPRESS(5)",),
)


@contract_for(
    NAME,
    aliases=["torch.ops.atb._npu_paged_attention_splitfuse_v2"],
    renamed={"scale": "scale_value", "block_tables": "block_table", "query_lens": "seq_len"},
)
def npu_paged_attention_splitfuse_v2(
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
    *,
    mask_type: int | None = COMPRESSED,
    out: Shaped[Array, "..."],
) -> None:
    require(chip() in (None, "310P"), shared.CHIP, stop=True)
    require(mask_type in (None, COMPRESSED), MASK_TYPE)
    require(key_cache.ndim == 4, common.RANK, stop=True)
    require(key_cache.shape[3] == 16, atb.CACHE_SHAPE, stop=True)
    kv_heads = num_kv_heads or num_heads
    paged.check_call(query, key_cache, value_cache, kv_heads, num_heads, block_table, context_lens, out)
    splitfuse.check_chunks(query, context_lens, mask, seq_len, out)
    require(each_at_least(lengths(seq_len), 1), splitfuse.EMPTY_REQUEST)
    if mask.shape == NZ_TILE:
        skip("a mask in the NZ format")
    else:
        require(mask.shape in TILE_MASKS, TILE_MASK, stop=True)
        mask_values.check_causal(mask)
        mask_values.check_additive(mask)


@reference_for(NAME, ignored=["num_heads", "mask_type"], host=["seq_len"])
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
    if mask.shape == NZ_TILE:
        raise not_modelled("a mask in the NZ format of the 310P")
    tile = masks.Tile(mask, NAME)

    def scoring(at: int, rows: slice, keys: int) -> Scoring:
        return tile.causal(Scoring(scale_value), keys - (rows.stop - rows.start))

    rows, kv_heads = paging.integers(seq_len), num_kv_heads or query.shape[1]
    attend_paged(query, (key_cache, value_cache), kv_heads, block_table, rows, context_lens, out, scoring)
