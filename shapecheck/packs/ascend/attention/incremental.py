"""`torch_npu.npu_incre_flash_attention`. Its `actual_seq_lengths` are the lengths of the keys."""

from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.attention import features, fused_arithmetic
from shapecheck.packs.ascend.attention.layouts import TOKEN_AXIS, to_batches
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, dtype, in_capture, tensor

LAYOUTS = ("BSH", "BSND", "BNSD")

FROZEN_LENGTHS = Rule(
    "lengths-frozen-in-graph",
    "a captured graph keeps this kernel's lengths for every replay, but they grow at each step",
    hint="capture npu_fused_infer_attention_score instead: it takes the lengths as actual_seq_lengths_kv "
    "and scale_value as scale, and returns a pair",
    source="inferred: the kernel has no .out overload to update; vllm-ascend#2901",
    messages=("npu_incre_flash_attention ... tiling update",),
)
CACHE_FORM = Rule(
    "cache-form",
    "a cache with four axes goes only with the BNSD layout",
    hint="view the cache as (blocks, block_size, heads * width)",
    source=sources.INCRE,
)
GROUP_SIZE = Rule(
    "head-group-too-large",
    "at most 64 query heads share a key head",
    hint="use npu_fused_infer_attention_score",
    source=sources.INCRE,
    messages=("561002", "GQA does not support groups larger than 64"),
)
DECODE_ONLY = Rule(
    "not-plain-decode",
    "the kernel is documented for one query row per request, and keys and values of one shape",
    "warning",
    hint="use npu_fused_infer_attention_score",
    source=sources.DOC,
)


@contract_for(
    "torch_npu.npu_incre_flash_attention",
    aliases=["torch.ops.npu.npu_incre_flash_attention"],
    renamed={
        "scale": "scale_value",
        "actual_seq_lengths_kv": "actual_seq_lengths",
        "attn_mask": "atten_mask",
    },
)
def npu_incre_flash_attention(
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    *,
    padding_mask: Array | None = None,
    atten_mask: Array | None = None,
    pse_shift: Array | None = None,
    actual_seq_lengths: Any = None,
    antiquant_scale: Array | None = None,
    antiquant_offset: Array | None = None,
    block_table: Int32[Array, "rows columns"] | None = None,
    dequant_scale1: Array | None = None,
    quant_scale1: Array | None = None,
    dequant_scale2: Array | None = None,
    quant_scale2: Array | None = None,
    quant_offset2: Array | None = None,
    kv_padding_size: Array | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Array:
    if in_capture():
        require(actual_seq_lengths is None, FROZEN_LENGTHS)
    require(chip() != "950", shared.CHIP)
    require(input_layout in LAYOUTS, shared.LAYOUT, stop=True)
    shared.check_ranks(query, key, value, input_layout, block_table)
    cache = shared.key_layout(key, input_layout, block_table)
    kv_heads = num_key_value_heads or num_heads
    scales = (antiquant_scale, antiquant_offset, dequant_scale1, quant_scale1, dequant_scale2, quant_scale2)
    if not shared.any_given(*scales, quant_offset2):
        shared.check_dtypes(query, key, value)
    shared.check_tensors(query, key, value, input_layout, cache, num_heads, kv_heads)
    require(num_heads // kv_heads <= 64, GROUP_SIZE)
    batch, token_axis = query.shape[0], TOKEN_AXIS[input_layout]
    require(query.shape[token_axis] == 1 and key.shape == value.shape, DECODE_ONLY)

    if block_table is None:
        shared.check_unpaged(query, key, input_layout, actual_seq_lengths)
    else:
        if key.ndim == 4:
            require(input_layout == "BNSD", CACHE_FORM)
        shared.check_paged(key, block_table, block_size, actual_seq_lengths, batch)
        require(block_size <= 512, common.BLOCK_SIZE)

    if atten_mask is not None:
        shared.check_mask_dtype(atten_mask)
        require(atten_mask.shape[0] == batch, shared.MASK_SHAPE)
        if block_table is None:
            shared.check_mask_covers_keys(atten_mask, key, cache, actual_seq_lengths, batch)
        else:
            require(atten_mask.shape[-1] >= block_table.shape[1] * block_size, shared.MASK_SHAPE)

    if pse_shift is not None:
        features.check_fused_bias(pse_shift, query, key, input_layout, num_heads, actual_seq_lengths, block_table, None)
    if kv_padding_size is not None:
        features.check_alone(input_layout, block_table, None)
        features.check_padding(kv_padding_size)
    if antiquant_scale is not None:
        features.check_joint_scale(antiquant_scale, antiquant_offset, 0, query, key, cache, kv_heads)
    features.check_result_scale(quant_scale2, quant_offset2, query, input_layout, num_heads)
    require(0 <= inner_precise <= 4, features.PRECISION)
    if shared.any_given(padding_mask, dequant_scale1, quant_scale1, dequant_scale2):
        skip("padding_mask, and the scales of the two products")

    if chip() == "310P":
        require(dtype(query) == "float16" and batch <= 256, shared.CHIP)
        if block_table is None:
            require(key.shape[token_axis] <= 65536, shared.CHIP)
    return tensor(query.shape, shared.result_dtype(query, None, quant_scale2))


@reference_for(
    "torch_npu.npu_incre_flash_attention", ignored=["inner_precise", "block_size"], host=["actual_seq_lengths"]
)
def compute(
    query: Array,
    key: Array,
    value: Array,
    atten_mask: Array | None,
    actual_seq_lengths: Any,
    block_table: Array | None,
    num_heads: int,
    num_key_value_heads: int,
    scale_value: float,
    input_layout: str,
) -> Array:
    if to_batches(query, input_layout, num_heads).shape[1] != 1:
        raise not_modelled("npu_incre_flash_attention with more than one query row")
    tensors = (query, key, value, atten_mask, None, actual_seq_lengths, block_table)
    return fused_arithmetic.Call(*tensors, num_heads, num_key_value_heads, scale_value, input_layout).results()[0]
