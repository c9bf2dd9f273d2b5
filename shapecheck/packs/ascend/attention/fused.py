"""`torch_npu.npu_fused_infer_attention_score`. `workspace` and `out` belong to its `.out` overload.

Its workspace query takes the same arguments, so it shares the contract.
"""

from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention import features, fused_arithmetic, layouts
from shapecheck.packs.ascend.attention.checks import WORKSPACE, any_given, key_layout, result_dtype
from shapecheck.packs.ascend.attention.fused_checks import check_call
from shapecheck.packs.ascend.gaps import skip
from shapecheck.vocabulary import Array

NAME = "torch_npu.npu_fused_infer_attention_score"
WORKSPACE_QUERY = "torch_npu._npu_fused_infer_attention_score_get_max_workspace"
_RENAMED = {
    "scale_value": "scale",
    "softmax_scale": "scale",
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "head_num": "num_heads",
    "num_kv_heads": "num_key_value_heads",
    "return_softmax_lse": "softmax_lse_flag",
    "attn_mask": "atten_mask",
}


@contract_for(
    WORKSPACE_QUERY,
    aliases=["torch.ops.npu._npu_fused_infer_attention_score_get_max_workspace"],
    renamed=_RENAMED,
    returns=WORKSPACE,
)
@contract_for(NAME, aliases=["torch.ops.npu.npu_fused_infer_attention_score"], renamed=_RENAMED)
def npu_fused_infer_attention_score(
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    *,
    pse_shift: Array | None = None,
    atten_mask: Array | None = None,
    actual_seq_lengths: Any = None,
    actual_seq_lengths_kv: Any = None,
    dequant_scale1: Array | None = None,
    quant_scale1: Array | None = None,
    dequant_scale2: Array | None = None,
    quant_scale2: Array | None = None,
    quant_offset2: Array | None = None,
    antiquant_scale: Array | None = None,
    antiquant_offset: Array | None = None,
    key_antiquant_scale: Array | None = None,
    key_antiquant_offset: Array | None = None,
    value_antiquant_scale: Array | None = None,
    value_antiquant_offset: Array | None = None,
    block_table: Int32[Array, "rows columns"] | None = None,
    query_padding_size: Array | None = None,
    kv_padding_size: Array | None = None,
    key_shared_prefix: Array | None = None,
    value_shared_prefix: Array | None = None,
    actual_shared_prefix_len: Any = None,
    query_rope: Array | None = None,
    key_rope: Array | None = None,
    key_rope_antiquant_scale: Array | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
    workspace: Array | None = None,
    out: Any = None,
) -> tuple[Array, Array]:
    quantised = (  # Written out, as a call of `any_given` takes a microsecond.
        dequant_scale1 is not None
        or quant_scale1 is not None
        or dequant_scale2 is not None
        or quant_scale2 is not None
        or quant_offset2 is not None
        or antiquant_scale is not None
        or antiquant_offset is not None
        or key_antiquant_scale is not None
        or key_antiquant_offset is not None
        or value_antiquant_scale is not None
        or value_antiquant_offset is not None
        or key_rope_antiquant_scale is not None
    )
    kv_heads = num_key_value_heads or num_heads
    results = check_call(
        query,
        key,
        value,
        atten_mask,
        actual_seq_lengths,
        actual_seq_lengths_kv,
        block_table,
        query_rope,
        key_rope,
        num_heads,
        kv_heads,
        scale,
        pre_tokens,
        next_tokens,
        input_layout=input_layout,
        sparse_mode=sparse_mode,
        block_size=block_size,
        quantised=quantised,
        with_lse=softmax_lse_flag,
        out_dtype=result_dtype(query, query_rope, quant_scale2),
        out=out,
    )
    layout = layouts.INPUT_LAYOUT[input_layout]
    require(0 <= inner_precise <= 4, features.PRECISION)
    if pse_shift is not None:
        features.check_fused_bias(
            pse_shift, query, key, layout, num_heads, actual_seq_lengths_kv, block_table, query_rope
        )
    if workspace is not None:
        skip("the size of the workspace")
    if key_shared_prefix is not None or value_shared_prefix is not None:
        features.check_alone(layout, block_table, query_rope)
        features.check_prefix(key_shared_prefix, value_shared_prefix, actual_shared_prefix_len, key, layout)
    if query_padding_size is not None or kv_padding_size is not None:
        features.check_alone(layout, block_table, query_rope)
        features.check_padding(query_padding_size)
        features.check_padding(kv_padding_size)
    if quantised:
        cache = key_layout(key, layout, block_table)
        if antiquant_scale is not None and key_antiquant_scale is None:
            features.check_joint_scale(antiquant_scale, antiquant_offset, antiquant_mode, query, key, cache, kv_heads)
        else:
            features.check_cache_scales(
                query,
                key,
                value,
                cache,
                kv_heads,
                key_antiquant_scale,
                value_antiquant_scale,
                key_antiquant_offset,
                value_antiquant_offset,
                key_antiquant_mode,
                value_antiquant_mode,
            )
        features.check_result_scale(quant_scale2, quant_offset2, query, layout, num_heads)
        if any_given(dequant_scale1, quant_scale1, dequant_scale2, key_rope_antiquant_scale):
            skip("the scales of the two products, and that of key_rope")
    return results


@reference_for(
    NAME,
    ignored=["inner_precise", "block_size", "workspace", "antiquant_mode"],
    host=["actual_seq_lengths", "actual_seq_lengths_kv"],
    outputs=["out"],
    overload=["workspace", "out"],
    updatable=True,
)
def compute(
    query: Array,
    key: Array,
    value: Array,
    atten_mask: Array | None,
    actual_seq_lengths: Any,
    actual_seq_lengths_kv: Any,
    block_table: Array | None,
    query_rope: Array | None,
    key_rope: Array | None,
    num_heads: int,
    num_key_value_heads: int,
    scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    sparse_mode: int,
    softmax_lse_flag: bool,
    key_antiquant_scale: Array | None,
    key_antiquant_offset: Array | None,
    key_antiquant_mode: int,
    value_antiquant_scale: Array | None,
    value_antiquant_offset: Array | None,
    value_antiquant_mode: int,
    out: Any = None,
) -> tuple[Array, Array]:
    tensors = (query, key, value, atten_mask, actual_seq_lengths, actual_seq_lengths_kv, block_table)
    heads, band = (num_heads, num_key_value_heads), (sparse_mode, pre_tokens, next_tokens)
    for_key = fused_arithmetic.Antiquant(key_antiquant_scale, key_antiquant_offset, key_antiquant_mode)
    for_value = fused_arithmetic.Antiquant(value_antiquant_scale, value_antiquant_offset, value_antiquant_mode)
    call = fused_arithmetic.Call(
        *tensors, *heads, scale, input_layout, query_rope, key_rope, *band, None, for_key, for_value
    )
    return call.results(softmax_lse_flag, out)


reference_for(WORKSPACE_QUERY, absent=["workspace", "out"], sizes_only=True)(fused_arithmetic.workspace)
