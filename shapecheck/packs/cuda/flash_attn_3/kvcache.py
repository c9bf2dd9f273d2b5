"""FlashAttention 3's `flash_attn_with_kvcache`."""

from typing import Any

from shapecheck import contract_for, require
from shapecheck.packs.cuda import flash_layouts as layouts
from shapecheck.packs.cuda.flash_attn_3 import checks as fa3
from shapecheck.packs.cuda.flash_attn_3 import scheduler_metadata as plans
from shapecheck.vocabulary import Array, planned


@contract_for("flash_attn_interface.flash_attn_with_kvcache", aliases=fa3.names("flash_attn_with_kvcache"))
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
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Array | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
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
    fa3.check_scaling(q, k_cache, cu_seqlens_q, q_descale, k_descale, v_descale, None)
    batch = q.shape[0] if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    if rotary_cos is not None:
        fa3.check_rotary(q, k, rotary_cos, rotary_sin, page_table, k_cache.shape[1])
        layouts.check_vector(rotary_seqlens, batch)
    if scheduler_metadata is not None:
        plans.check_buffer(scheduler_metadata, batch)
        plan = planned(scheduler_metadata, plans.PLANNER)
        plans.check_plan(plan, q, k_cache, cache_seqlens, page_table, batch, num_splits)
        plans.check_mask(plan, causal, window_size)
        require(plan.num_heads_q == q.shape[-2] and plan.num_heads_kv == k_cache.shape[2], plans.STALE)
    fa3.leave_if_rows_are_chosen(page_table, cache_batch_idx)
    return fa3.with_splits(q, v_cache) if return_softmax_lse else fa3.result(q, v_cache)
