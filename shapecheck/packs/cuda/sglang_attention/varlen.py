"""SGLang's `flash_attn_varlen_func`, for FlashAttention 3 and 4."""

from typing import Any

from shapecheck import contract_for, require
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import flash_layouts as layouts
from shapecheck.packs.cuda.flash_attn_3 import checks as fa3
from shapecheck.packs.cuda.flash_attn_4 import checks as fa4
from shapecheck.packs.cuda.sglang_attention import checks as sglang
from shapecheck.vocabulary import Array, not_covered, unknown


@contract_for("sgl_kernel.flash_attn.flash_attn_varlen_func", aliases=sglang.version_3_names("flash_attn_varlen_func"))
def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array | None,
    cu_seqlens_k: Array | None,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    page_table: Array | None = None,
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
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Array | None = None,
    score_mod: Any = None,
    aux_tensors: Any = None,
    sfq: Array | None = None,
    sfk: Array | None = None,
    sfv: Array | None = None,
    rel_bias: Array | None = None,
    rel_bias_prep_cache: Any = None,
    ver: int = 3,
    out: Array | None = None,
    mask_mod: Any = None,
) -> Any:
    require(ver in (3, 4), flash.UNSUPPORTED, stop=True)
    if ver == 4:
        sglang.check_version_4(
            q,
            k,
            v,
            qv,
            cu_seqlens_q,
            cu_seqlens_k,
            seqused_q,
            seqused_k,
            max_seqlen_q,
            max_seqlen_k,
            page_table,
            sfq,
            sfv,
        )
        fa4.check_inputs(q, k, v, qv, sinks, softcap, score_mod)
        sglang.check_version_4_scaling(q, k, cu_seqlens_q, q_descale, k_descale, v_descale, sinks)
        result = sglang.version_4_result(q, v, qv, out, return_softmax_lse)
        fa4.leave_if_given(score_mod, mask_mod, aux_tensors, rel_bias, sfk)
        return result

    require(mask_mod is None, flash.UNSUPPORTED)
    require(page_table is None, sglang.IGNORED)
    if only_qv or page_table is not None:
        not_covered("only_qv and page_table have no rules under FlashAttention 3")
    layouts.check_shapes(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, None)
    fa3.check_inputs(q, k, v, qv, window_size, num_splits)
    fa3.check_scaling(q, k, cu_seqlens_q, q_descale, k_descale, v_descale, sinks)
    fa3.check_lengths(q, k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, causal)
    layouts.check_output(out, q, v, fa3.result_dtype(q))
    # Unlike FlashAttention 3's own wrapper, this one copies nothing.
    require(q.stride(-1) == 1 and k.stride(-1) == 1 and v.stride(-1) == 1, flash.NOT_CONTIGUOUS)
    layouts.check_contiguous(cu_seqlens_q)
    layouts.check_contiguous(cu_seqlens_k)
    layouts.check_contiguous(seqused_q)
    layouts.check_contiguous(seqused_k)
    sglang.check_nothing_ignored(score_mod, rel_bias, sfq, sfk, sfv)
    return fa3.with_splits(q, v) if return_softmax_lse else fa3.result(q, v)


@contract_for(
    f"{sglang.OPS}.flash_attention_v4.flash_attn_varlen_func",
    aliases=[f"{sglang.OPS}.flash_attention_v4_sm120.flash_attn_varlen_func"],
)
def version_4(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    qv: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    page_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: Any = None,
    window_size: Any = (-1, -1),
    learnable_sink: Array | None = None,
    sinks: Array | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    score_mod: Any = None,
    aux_tensors: Any = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    sfq: Array | None = None,
    sfk: Array | None = None,
    sfv: Array | None = None,
    rel_bias: Array | None = None,
    rel_bias_prep_cache: Any = None,
    return_softmax_lse: bool = False,
    mask_mod: Any = None,
    out: Array | None = None,
    rel_bias_presheared: bool = False,
) -> Any:
    sinks = sinks if learnable_sink is None else learnable_sink
    sglang.check_version_4(
        q, k, v, qv, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, page_table, sfq, sfv
    )
    fa4.check_inputs(q, k, v, qv, sinks, softcap, score_mod)
    sglang.check_version_4_scaling(q, k, cu_seqlens_q, q_descale, k_descale, v_descale, sinks)
    result = sglang.version_4_result(q, v, qv, out, return_softmax_lse)
    fa4.leave_if_given(score_mod, mask_mod, aux_tensors, rel_bias, sfk)
    return result


@contract_for(
    f"{sglang.OPS}.flash_attn.cute.interface.flash_attn_varlen_func",
    aliases=[f"{sglang.OPS}.flash_attn.cute.flash_attn_varlen_func"],
)
def vendored(
    q: Array,
    k: Array,
    v: Array,
    qv: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    min_seqlen_k: int | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    gather_kv_indices: Array | None = None,
    page_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (None, None),
    learnable_sink: Array | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    rel_bias: Array | None = None,
    sfq: Array | None = None,
    sfk: Array | None = None,
    sfv: Array | None = None,
    qk_sf_vec_size: Any = None,
    v_sf_vec_size: Any = None,
    rel_bias_prep_cache: Any = None,
    return_lse: bool = False,
    out: Array | None = None,
    rel_bias_presheared: bool = False,
) -> Any:
    fa4.check_gather(gather_kv_indices, qv, page_table)
    sglang.check_version_4(
        q, k, v, qv, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, page_table, sfq, sfv
    )
    fa4.check_inputs(q, k, v, qv, learnable_sink, softcap, score_mod)
    sglang.check_version_4_scaling(q, k, cu_seqlens_q, q_descale, k_descale, v_descale, learnable_sink)
    result, lse = sglang.version_4_result(q, v, qv, out, True)
    fa4.leave_if_given(score_mod, mask_mod, aux_tensors, block_sparse_tensors, rel_bias, sfk)
    return result, lse if return_lse else unknown("the log-sum-exp is kept only for gradients")
