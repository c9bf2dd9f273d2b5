"""FlashAttention 4's `flash_attn_func`."""

from typing import Any

from shapecheck import contract_for, require
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import flash_layouts as layouts
from shapecheck.packs.cuda.flash_attn_4 import checks as fa4
from shapecheck.vocabulary import Array, tensor, unknown


@contract_for("flash_attn.cute.flash_attn_func", aliases=["flash_attn.cute.interface.flash_attn_func"])
def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    qv: Array | None = None,
    gather_kv_indices: Array | None = None,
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
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
) -> Any:
    fa4.leave_without_keys(q, k)
    layouts.check_shapes(q, k, v, None, None, None, None, None)
    require(window_size is not None and len(window_size) == 2, flash.WINDOW)
    require(q.dtype == k.dtype, flash.MIXED_DTYPES)
    fa4.check_inputs(q, k, v, qv, learnable_sink, softcap, score_mod)
    fa4.check_gather(gather_kv_indices, qv, None)
    fa4.leave_if_given(score_mod, mask_mod, aux_tensors, block_sparse_tensors)
    lse = fa4.lse_of(q, qv) if return_lse else unknown("the log-sum-exp is kept only for gradients")
    return tensor(layouts.result_shape(q, v), fa4.result_dtype(q)), lse
