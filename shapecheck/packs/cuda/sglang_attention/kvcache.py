"""SGLang's `flash_attn_with_kvcache`, for FlashAttention 3 and 4."""

from typing import Any

from shapecheck import contract_for, require
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import flash_layouts as layouts
from shapecheck.packs.cuda.flash_attn_3 import checks as fa3
from shapecheck.packs.cuda.flash_attn_3 import scheduler_metadata as plans
from shapecheck.packs.cuda.flash_attn_4 import checks as fa4
from shapecheck.packs.cuda.sglang_attention import checks as sglang
from shapecheck.packs.cuda.sglang_attention.scheduler_metadata import PLANNER
from shapecheck.vocabulary import Array, not_covered, planned


def check_unchanged_cache(
    k: Array, v: Array, cos: Array, sin: Array, positions: Array, rows: Array, padding: Array
) -> None:
    require(k is None and v is None, flash.UNSUPPORTED)
    require(cos is None and sin is None and positions is None, flash.UNSUPPORTED)
    require(rows is None and padding is None, flash.UNSUPPORTED)


@contract_for(
    "sgl_kernel.flash_attn.flash_attn_with_kvcache", aliases=sglang.version_3_names("flash_attn_with_kvcache")
)
def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    qv: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    page_table: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k_new: Array | None = None,
    max_seqlen_q: Any = None,
    rotary_seqlens: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    attention_chunk: Any = None,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Array | None = None,
    num_splits: int = 0,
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
    max_seqlen_k: Any = None,
    mask_mod: Any = None,
    rel_bias_presheared: bool = False,
) -> Any:
    require(ver in (3, 4), flash.UNSUPPORTED, stop=True)
    if ver == 4:
        check_unchanged_cache(k, v, rotary_cos, rotary_sin, rotary_seqlens, cache_batch_idx, cache_leftpad)
        used = None if isinstance(cache_seqlens, int) else cache_seqlens
        sglang.check_version_4(
            q, k_cache, v_cache, qv, cu_seqlens_q, None, None, used, max_seqlen_q, max_seqlen_k, page_table, sfq, sfv
        )
        fa4.check_inputs(q, k_cache, v_cache, qv, sinks, softcap, score_mod)
        sglang.check_version_4_scaling(q, k_cache, cu_seqlens_q, q_descale, k_descale, v_descale, sinks)
        result = sglang.version_4_result(q, v_cache, qv, out, return_softmax_lse)
        fa4.leave_if_given(score_mod, mask_mod, aux_tensors, rel_bias, sfk)
        if isinstance(cache_seqlens, int):
            not_covered("one length for all requests is not checked under FlashAttention 4")
        return result

    require(mask_mod is None, flash.UNSUPPORTED)
    if only_qv:
        not_covered("attention by qv alone has no contract")
    fa3.check_cache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        cache_seqlens,
        cache_batch_idx,
        cache_leftpad,
        page_table,
        cu_seqlens_q,
        cu_seqlens_k_new,
        max_seqlen_q,
    )
    fa3.check_inputs(q, k_cache, v_cache, qv, window_size, num_splits)
    fa3.check_scaling(q, k_cache, cu_seqlens_q, q_descale, k_descale, v_descale, sinks)
    layouts.check_output(out, q, v_cache, fa3.result_dtype(q))
    batch = q.shape[0] if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    if rotary_cos is not None:
        fa3.check_rotary(q, k, rotary_cos, rotary_sin, page_table, k_cache.shape[1])
        layouts.check_vector(rotary_seqlens, batch)
    if scheduler_metadata is not None:
        plans.check_buffer(scheduler_metadata, batch)
        plan = planned(scheduler_metadata, PLANNER)
        plans.check_plan(plan, q, k_cache, cache_seqlens, page_table, batch, num_splits)
        plans.check_mask(plan, causal, window_size)
        require(plan.num_heads == q.shape[-2] and plan.num_heads_k == k_cache.shape[2], plans.STALE)
    sglang.check_nothing_ignored(score_mod, rel_bias, sfq, sfk, sfv)
    fa3.leave_if_rows_are_chosen(page_table, cache_batch_idx)
    return fa3.with_splits(q, v_cache) if return_softmax_lse else fa3.result(q, v_cache)


@contract_for(
    f"{sglang.OPS}.flash_attention_v4.flash_attn_with_kvcache",
    aliases=[f"{sglang.OPS}.flash_attention_v4_sm120.flash_attn_with_kvcache"],
)
def version_4(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    qv: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    page_table: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k_new: Array | None = None,
    max_seqlen_q: Any = None,
    rotary_seqlens: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    attention_chunk: Any = None,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Array | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    sinks: Array | None = None,
    score_mod: Any = None,
    aux_tensors: Any = None,
    sfq: Array | None = None,
    sfk: Array | None = None,
    sfv: Array | None = None,
    rel_bias: Array | None = None,
    rel_bias_prep_cache: Any = None,
    return_softmax_lse: bool = False,
    mask_mod: Any = None,
    out: Array | None = None,
    rel_bias_presheared: bool = False,
    max_seqlen_k: Any = None,
) -> Any:
    check_unchanged_cache(k, v, rotary_cos, rotary_sin, rotary_seqlens, cache_batch_idx, cache_leftpad)
    used = None if isinstance(cache_seqlens, int) else cache_seqlens
    sglang.check_version_4(
        q, k_cache, v_cache, qv, cu_seqlens_q, None, None, used, max_seqlen_q, max_seqlen_k, page_table, sfq, sfv
    )
    fa4.check_inputs(q, k_cache, v_cache, qv, sinks, softcap, score_mod)
    sglang.check_version_4_scaling(q, k_cache, cu_seqlens_q, q_descale, k_descale, v_descale, sinks)
    result = sglang.version_4_result(q, v_cache, qv, out, return_softmax_lse)
    fa4.leave_if_given(score_mod, mask_mod, aux_tensors, rel_bias, sfk)
    if isinstance(cache_seqlens, int):
        not_covered("one length for all requests is not checked under FlashAttention 4")
    return result
