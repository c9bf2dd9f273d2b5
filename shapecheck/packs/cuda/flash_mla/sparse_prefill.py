"""FlashMLA's `flash_mla_sparse_fwd`. An index that is negative or too high marks padding."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flash_mla import checks as mla
from shapecheck.vocabulary import Array, dtype, not_covered, on_device, tensor

HOPPER_TOPK = Rule(
    "flashmla-topk-on-hopper",
    "on Hopper, and for 128 heads on Blackwell, the kernel reads indices 128 at a time",
    "warning",
    hint="pad the last axis of the indices with -1",
    source=mla.SOURCE,
    messages=("params.topk % (2*B_TOPK) == 0", "params.topk % Kernel::B_TOPK == 0"),
)


@contract_for(
    "flash_mla.flash_mla_sparse_fwd",
    aliases=[
        *mla.names("flash_mla_sparse_fwd"),
        "vllm.attention.ops.flashmla.flash_mla_sparse_prefill",
        "sgl_kernel.flash_mla.flash_mla_sparse_fwd",
        f"{mla.SGLANG}.flash_mla_sparse_fwd",
    ],
)
def flash_mla_sparse_fwd(
    q: Shaped[Array, "tokens heads width"],
    kv: Shaped[Array, "keys _ _"],
    indices: Shaped[Array, "_ _ _"],
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Array | None = None,
    topk_length: Array | None = None,
    out: Array | None = None,
    use_legacy: bool = True,
    return_log2_lse: bool | None = None,
) -> Any:
    tokens, heads, width = q.shape
    require(on_device(q, kv, indices), flash.ON_DEVICE)
    require(dtype(q) == "bfloat16" and dtype(kv) == "bfloat16", mla.INPUT_DTYPE)
    require(width in (512, 576), mla.WIDTH)
    require(d_v == mla.VALUE_WIDTH, mla.WIDTH)
    require(kv.shape[2] == width, flash.HEAD_WIDTH)
    require(kv.shape[1] == 1, mla.KEY_HEADS)
    require(dtype(indices) == "int32", mla.INDICES)
    require(indices.shape[0] == tokens and indices.shape[1] == kv.shape[1], mla.INDICES)
    require(q.stride(2) == 1 and kv.stride(2) == 1 and indices.stride(2) == 1, flash.NOT_CONTIGUOUS)
    mla.check_sink(attn_sink, q)
    mla.check_topk_length(topk_length, q)
    mla.check_output(out, q, (tokens, heads, mla.VALUE_WIDTH))

    topk = indices.shape[2]
    if not mla.is_later_fork():
        require(tokens > 0, mla.EMPTY)
        require(heads in (64, 128), mla.HEADS)
        require(topk > 0 and topk % 64 == 0, mla.TOPK, stop=True)
        require(topk % 128 == 0, HOPPER_TOPK)
    elif tokens == 0 or heads not in (64, 128) or topk == 0 or topk % 128 != 0:
        not_covered("whether this build of FlashMLA takes these sizes is not known")
    statistic = None if return_log2_lse is False else tensor((tokens, heads), "float32")
    return tensor((tokens, heads, mla.VALUE_WIDTH), q.dtype), statistic, statistic
