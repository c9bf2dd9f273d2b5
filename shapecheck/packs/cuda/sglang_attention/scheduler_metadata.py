"""SGLang's `get_scheduler_metadata`, which names its parameters unlike FlashAttention 3's."""

from typing import Any

from jaxtyping import Int32

from shapecheck import contract_for
from shapecheck.extend import reference_for
from shapecheck.packs.cuda import flash_layouts as layouts
from shapecheck.packs.cuda.flash_attn_3 import scheduler_metadata as plans
from shapecheck.vocabulary import Array, plan

PLANNER = "sgl_kernel.flash_attn.get_scheduler_metadata"


@contract_for(PLANNER, aliases=["sgl_fa3.get_scheduler_metadata"])
def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    num_heads: int,
    num_heads_k: int,
    headdim: int,
    cache_seqlens: Int32[Array, "requests"],
    qkv_dtype: Any = "bfloat16",
    headdim_v: int | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    cu_seqlens_k_new: Array | None = None,
    seqused_q: Array | None = None,
    leftpad_k: Array | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Array:
    plans.check_planning(batch_size, num_heads, num_heads_k, cache_seqlens, qkv_dtype, cu_seqlens_q, max_seqlen_q)
    layouts.check_vector(cu_seqlens_k, batch_size + 1)
    layouts.check_vector(cu_seqlens_k_new, batch_size + 1)
    layouts.check_vector(seqused_q, batch_size)
    layouts.check_vector(leftpad_k, batch_size)
    return plan(plans.plan_sizes(batch_size), "int32")


reference_for(PLANNER, sizes_only=True)(plans.compute)
