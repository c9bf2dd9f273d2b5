"""`torch_npu.npu_prompt_flash_attention`, as encoders call it. Without a mask, every query sees every key."""

from collections.abc import Sequence

from jaxtyping import Float, Shaped

from shapecheck import contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.attention import features, layouts, masks
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common.attention import Request, Scoring, attend_all
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, dtype, not_covered, on_device, tensor

PADDED_LAYOUTS = ("BSH", "BSND", "BNSD", "BNSD_BSND")


@contract_for("torch_npu.npu_prompt_flash_attention", aliases=["torch.ops.npu.npu_prompt_flash_attention"])
def npu_prompt_flash_attention(
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    *,
    padding_mask: Array | None = None,
    atten_mask: Array | None = None,
    pse_shift: Float[Array, "_ _ _ _"] | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    deq_scale1: Array | None = None,
    quant_scale1: Array | None = None,
    deq_scale2: Array | None = None,
    quant_scale2: Array | None = None,
    quant_offset2: Array | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    sparse_mode: int = 0,
) -> Array:
    require(input_layout in layouts.LAYOUTS, shared.LAYOUT, stop=True)
    require(on_device(query, key, value, atten_mask, pse_shift), ON_NPU)
    if input_layout not in PADDED_LAYOUTS or dtype(query) == "int8" or quant_scale2 is not None:
        not_covered("packed layouts and quantisation")
    layout, kv_heads = layouts.INPUT_LAYOUT[input_layout], num_key_value_heads or num_heads
    token_axis = layouts.TOKEN_AXIS[layout]
    shared.check_ranks(query, key, value, layout, None)
    shared.check_dtypes(query, key, value)
    shared.check_tensors(query, key, value, layout, layout, num_heads, kv_heads)
    shared.check_unpaged(query, key, layout, actual_seq_lengths_kv)
    if actual_seq_lengths is not None:
        shared.check_padded_lengths(query, layout, actual_seq_lengths, query.shape[0])
    if pse_shift is not None:
        features.check_bias(pse_shift, query, layout, num_heads)
        features.check_bias_keys(pse_shift, query, key, layout, None, None)
    if atten_mask is not None or sparse_mode != 0:
        not_covered("masks")
    sizes = (query.shape[0], query.shape[token_axis], num_heads, layouts.head_width(value, layout, kv_heads))
    if (
        padding_mask is not None
        or deq_scale1 is not None
        or quant_scale1 is not None
        or deq_scale2 is not None
        or quant_offset2 is not None
    ):
        skip("padding_mask, deq_scale1, quant_scale1, deq_scale2 and quant_offset2")
    return tensor(layouts.output_shape(layouts.OUTPUT_LAYOUT[input_layout], *sizes), query.dtype)


@reference_for("torch_npu.npu_prompt_flash_attention", ignored=["padding_mask", "pre_tokens", "next_tokens"])
def compute(
    query: Array,
    key: Array,
    value: Array,
    pse_shift: Array | None,
    num_heads: int,
    scale_value: float,
    input_layout: str,
    num_key_value_heads: int,
) -> Array:
    if input_layout not in PADDED_LAYOUTS:
        raise not_modelled(f"the layout {input_layout}")
    layout = layouts.INPUT_LAYOUT[input_layout]
    query = layouts.to_batches(query, layout, num_heads)
    key, value = (layouts.to_batches(part, layout, num_key_value_heads or num_heads) for part in (key, value))
    batch, tokens = query.shape[:2]

    def request(at: int) -> Request:
        bias = None if pse_shift is None else masks.whole(pse_shift[at % len(pse_shift)], lambda part: part.float())
        return Request(slice(at * tokens, (at + 1) * tokens), key[at], value[at], Scoring(scale_value, bias=bias))

    out, _ = attend_all(query.flatten(0, 1), value.shape[3], map(request, range(batch)))
    return layouts.from_batches(out.unflatten(0, (batch, tokens)), layouts.OUTPUT_LAYOUT[input_layout])
