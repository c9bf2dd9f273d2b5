"""FlashAttention 3's `flash_attn_varlen_func`."""

from typing import Any

from shapecheck import contract_for
from shapecheck.packs.cuda import flash_layouts as layouts
from shapecheck.packs.cuda.flash_attn_3 import checks as fa3
from shapecheck.vocabulary import Array


@contract_for("flash_attn_interface.flash_attn_varlen_func", aliases=fa3.names("flash_attn_varlen_func"))
def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array | None,
    cu_seqlens_k: Array | None,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    layouts.check_shapes(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, None)
    fa3.check_inputs(q, k, v, qv, window_size, num_splits)
    fa3.check_scaling(q, k, cu_seqlens_q, q_descale, k_descale, v_descale, None)
    fa3.check_value_strides(v)
    fa3.check_lengths(q, k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, causal)
    return fa3.with_lse(q, v) if return_attn_probs else fa3.result(q, v)
