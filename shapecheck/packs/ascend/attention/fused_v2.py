"""`torch_npu.npu_fused_infer_attention_score_v2`. `workspace` and `out` belong to its `.out` overload.

Its workspace query takes the same arguments, so it shares the contract.
"""

from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.attention import features, fused_arithmetic, layouts
from shapecheck.packs.ascend.attention.checks import WORKSPACE
from shapecheck.packs.ascend.attention.fused_checks import check_call
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, differences, dtype, lengths

TREE_MODE = 9
EIGHT_BIT_DTYPES = ("int8", "uint8", "float8_e4m3fn")
# `out_dtype` is a torch dtype or one of torch_npu's codes. Its hifloat8, 290, is stored as uint8.
DTYPE_CODES = {
    1: "int8",
    5: "float16",
    15: "bfloat16",
    23: "float8_e5m2",
    24: "float8_e4m3fn",
    290: "uint8",
    291: "float8_e5m2",
    292: "float8_e4m3fn",
}

SINK_SHAPE = Rule(
    "learnable-sink-shape",
    "there is one sink for each query head",
    hint="under tensor parallelism, pass the sinks of this rank's query heads",
    source=sources.PROMPT,
    messages=(
        "561002",
        "E89999",
        "must be same equal queryN",
        "learnable_sink dim(...) must be 1",
        "The shape of learnable_sink must be equal to axis N",
    ),
)
SINK_LIMITS = Rule(
    "learnable-sink-not-portable",
    "sinks are documented only in bfloat16, for unquantised packed calls with values at most 128 wide",
    "warning",
    hint="use the TND layout and a bfloat16 model",
    source=sources.DOC,
    messages=(
        "561002",
        "E89999",
        "learnable_sink only support valueD",
        "The dtype of learnable_sink must be BFLOAT16 when",
    ),
)
SINK_ON_950 = Rule(
    "learnable-sink-refused-on-950",
    "Ascend 950 takes sinks in the query's dtype, beside values 64 or 128 wide, "
    "without quantisation, pse_shift or inner_precise",
    hint="cast the sinks as the query is, and leave the other options out",
    source=sources.CHECKERS,
    messages=("561002", "when learnable sink is enabled"),
)
TREE_MASK = Rule(
    "tree-mask",
    "sparse_mode 9 is documented only with rope tensors and a square mask over each request's query rows",
    "warning",
    hint="pass (batch, rows, rows), or in a packed layout the squares flattened and joined",
    source=sources.DOC,
    messages=("561002", "sparse_mode(9) is not supported"),
)

NAME = "torch_npu.npu_fused_infer_attention_score_v2"
WORKSPACE_QUERY = "torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace"
_RENAMED = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "num_kv_heads": "num_key_value_heads",
    "scale": "softmax_scale",
    "scale_value": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
    "quant_scale2": "quant_scale_out",
    "quant_offset2": "quant_offset_out",
    "key_antiquant_scale": "dequant_scale_key",
    "key_antiquant_offset": "dequant_offset_key",
    "key_antiquant_mode": "key_quant_mode",
    "value_antiquant_scale": "dequant_scale_value",
    "value_antiquant_offset": "dequant_offset_value",
    "value_antiquant_mode": "value_quant_mode",
    "key_rope_antiquant_scale": "dequant_scale_key_rope",
    "attn_mask": "atten_mask",
}


def result_dtype(query: Array, query_rope: Array | None, output_scale: Array | None, out_dtype: Any) -> Any:
    if output_scale is None and dtype(query) not in EIGHT_BIT_DTYPES:
        return query.dtype
    if out_dtype is not None:
        return DTYPE_CODES.get(out_dtype, out_dtype)
    if output_scale is not None:
        return "int8"
    return "float16" if query_rope is None else query_rope.dtype


def check_tree_mask(mask: Array | None, query: Array, layout: str, query_lengths: Any) -> None:
    require(mask is not None, TREE_MASK)
    if mask is not None and layout in layouts.PACKED_LAYOUTS:
        sum_of_squares = sum(rows * rows for rows in differences(lengths(query_lengths), 0))
        require(mask.ndim == 1 and len(mask) == sum_of_squares, TREE_MASK)
    elif mask is not None:
        rows = query.shape[layouts.TOKEN_AXIS[layout]]
        expected = (shared.batch_size(query, layout), rows, rows)
        require(mask.shape == expected, TREE_MASK)


@contract_for(
    WORKSPACE_QUERY,
    aliases=["torch.ops.npu._npu_fused_infer_attention_score_v2_get_max_workspace"],
    renamed=_RENAMED,
    returns=WORKSPACE,
)
@contract_for(NAME, aliases=["torch.ops.npu.npu_fused_infer_attention_score_v2"], renamed=_RENAMED)
def npu_fused_infer_attention_score_v2(
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    *,
    query_rope: Array | None = None,
    key_rope: Array | None = None,
    pse_shift: Array | None = None,
    atten_mask: Array | None = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    block_table: Int32[Array, "rows columns"] | None = None,
    dequant_scale_query: Array | None = None,
    dequant_scale_key: Array | None = None,
    dequant_offset_key: Array | None = None,
    dequant_scale_value: Array | None = None,
    dequant_offset_value: Array | None = None,
    dequant_scale_key_rope: Array | None = None,
    quant_scale_out: Array | None = None,
    quant_offset_out: Array | None = None,
    quant_scale_p: Array | None = None,
    learnable_sink: Array | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: Any = None,
    key_dtype: Any = None,
    value_dtype: Any = None,
    query_rope_dtype: Any = None,
    key_rope_dtype: Any = None,
    key_shared_prefix_dtype: Any = None,
    value_shared_prefix_dtype: Any = None,
    dequant_scale_query_dtype: Any = None,
    dequant_scale_key_dtype: Any = None,
    dequant_scale_value_dtype: Any = None,
    dequant_scale_key_rope_dtype: Any = None,
    out_dtype: Any = None,
    workspace: Array | None = None,
    out: Any = None,
) -> tuple[Array, Array]:
    quantised = shared.any_given(
        dequant_scale_query,
        dequant_scale_key,
        dequant_offset_key,
        dequant_scale_value,
        dequant_offset_value,
        dequant_scale_key_rope,
        quant_scale_out,
        quant_offset_out,
        quant_scale_p,
    )
    kv_heads = num_key_value_heads or num_query_heads
    results = check_call(
        query,
        key,
        value,
        atten_mask,
        actual_seq_qlen,
        actual_seq_kvlen,
        block_table,
        query_rope,
        key_rope,
        num_query_heads,
        kv_heads,
        softmax_scale,
        pre_tokens,
        next_tokens,
        input_layout=input_layout,
        sparse_mode=sparse_mode,
        block_size=block_size,
        quantised=quantised,
        with_lse=return_softmax_lse,
        out_dtype=result_dtype(query, query_rope, quant_scale_out, out_dtype),
        out=out,
        extra_modes=(TREE_MODE,),
    )
    layout = layouts.INPUT_LAYOUT[input_layout]
    require(0 <= inner_precise <= 4, features.PRECISION)
    if pse_shift is not None:
        features.check_fused_bias(
            pse_shift, query, key, layout, num_query_heads, actual_seq_kvlen, block_table, query_rope
        )
    if workspace is not None:
        skip("the size of the workspace")
    if quantised:
        cache = shared.key_layout(key, layout, block_table)
        features.check_cache_scales(
            query,
            key,
            value,
            cache,
            kv_heads,
            dequant_scale_key,
            dequant_scale_value,
            dequant_offset_key,
            dequant_offset_value,
            key_quant_mode,
            value_quant_mode,
        )
        features.check_result_scale(quant_scale_out, quant_offset_out, query, layout, num_query_heads)
        if shared.any_given(dequant_scale_query, dequant_scale_key_rope, quant_scale_p):
            skip("the scales of the query, of key_rope and of the probabilities")
    if query_quant_mode != 0:
        skip("query_quant_mode")
    if shared.any_given(
        query_dtype,
        key_dtype,
        value_dtype,
        query_rope_dtype,
        key_rope_dtype,
        key_shared_prefix_dtype,
        value_shared_prefix_dtype,
        dequant_scale_query_dtype,
        dequant_scale_key_dtype,
        dequant_scale_value_dtype,
        dequant_scale_key_rope_dtype,
    ):
        skip("the dtypes that torch lacks")
    if learnable_sink is not None:
        require(learnable_sink.ndim == 1 and len(learnable_sink) == num_query_heads, SINK_SHAPE)
        value_width = layouts.head_width(value, shared.key_layout(key, layout, block_table), kv_heads)
        if chip() == "950":
            require(learnable_sink.dtype == query.dtype, SINK_ON_950)
            require(value_width in (64, 128), SINK_ON_950)
            require(dtype(key) in common.HALF and quant_scale_out is None, SINK_ON_950)
            require(pse_shift is None and inner_precise == 0, SINK_ON_950)
        else:
            require(layout in layouts.PACKED_LAYOUTS, SINK_LIMITS)
            require(value_width <= 128, SINK_LIMITS)
            require(dtype(learnable_sink) == "bfloat16", SINK_LIMITS)
            require(dtype(key) in common.HALF and quant_scale_out is None, SINK_LIMITS)
    if sparse_mode == TREE_MODE:
        require(query_rope is not None, TREE_MASK)
        check_tree_mask(atten_mask, query, layout, actual_seq_qlen)
    return results


@reference_for(
    NAME,
    ignored=["inner_precise", "block_size", "workspace", "query_quant_mode"],
    host=["actual_seq_qlen", "actual_seq_kvlen"],
    outputs=["out"],
    overload=["workspace", "out"],
    updatable=True,
)
def compute(
    query: Array,
    key: Array,
    value: Array,
    atten_mask: Array | None,
    actual_seq_qlen: Any,
    actual_seq_kvlen: Any,
    block_table: Array | None,
    query_rope: Array | None,
    key_rope: Array | None,
    learnable_sink: Array | None,
    num_query_heads: int,
    num_key_value_heads: int,
    softmax_scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    sparse_mode: int,
    return_softmax_lse: bool,
    dequant_scale_key: Array | None,
    dequant_offset_key: Array | None,
    key_quant_mode: int,
    dequant_scale_value: Array | None,
    dequant_offset_value: Array | None,
    value_quant_mode: int,
    out: Any = None,
) -> tuple[Array, Array]:
    tensors = (query, key, value, atten_mask, actual_seq_qlen, actual_seq_kvlen, block_table)
    heads, band = (num_query_heads, num_key_value_heads), (sparse_mode, pre_tokens, next_tokens)
    for_key = fused_arithmetic.Antiquant(dequant_scale_key, dequant_offset_key, key_quant_mode)
    for_value = fused_arithmetic.Antiquant(dequant_scale_value, dequant_offset_value, value_quant_mode)
    call = fused_arithmetic.Call(
        *tensors, *heads, softmax_scale, input_layout, query_rope, key_rope, *band, learnable_sink, for_key, for_value
    )
    return call.results(return_softmax_lse, out)


reference_for(WORKSPACE_QUERY, absent=["workspace", "out"], sizes_only=True)(fused_arithmetic.workspace)
