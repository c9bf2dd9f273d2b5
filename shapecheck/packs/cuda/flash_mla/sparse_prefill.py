"""FlashMLA's `flash_mla_sparse_fwd`, also for few heads. An index that is negative or too high marks padding."""

from dataclasses import replace
from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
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
SMALL_HEADS = Rule(
    "flashmla-small-heads",
    "the kernel computes 8 or 32 of 64 heads, and reads a multiple of 64 indices, from 128",
    hint="pad q and the sinks to 64 heads, and the indices with -1",
    source="source: sgl-project/FlashMLA, the legacy sparse_prefill_fwd_small_heads",
    messages=("active_heads must be 8 or 32", "small-head sparse MLA prefill requires SM10x, Q64"),
)
GPU = replace(gpu.KERNEL, messages=("Sparse Attention Forward Kernel is only supported on SM90a and SM100f",))


def check_inputs(q: Array, kv: Array, indices: Array, attn_sink: Array | None, topk_length: Array | None) -> None:
    tokens, _, width = q.shape
    require(on_device(q, kv, indices), flash.ON_DEVICE)
    require(dtype(q) == "bfloat16" and dtype(kv) == "bfloat16", mla.INPUT_DTYPE)
    require(width in (512, 576), mla.WIDTH)
    require(kv.shape[2] == width, flash.HEAD_WIDTH)
    require(kv.shape[1] == 1, mla.KEY_HEADS)
    require(dtype(indices) == "int32", mla.INDICES)
    require(indices.shape[0] == tokens and indices.shape[1] == kv.shape[1], mla.INDICES)
    require(q.stride(2) == 1 and kv.stride(2) == 1 and indices.stride(2) == 1, flash.NOT_CONTIGUOUS)
    mla.check_sink(attn_sink, q)
    mla.check_topk_length(topk_length, q)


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
    tokens, heads, _ = q.shape
    gpu.check_kernel(gpu.HOPPER_OR_BLACKWELL, GPU)
    require(d_v == mla.VALUE_WIDTH, mla.WIDTH)
    check_inputs(q, kv, indices, attn_sink, topk_length)
    mla.check_output(out, q, (tokens, heads, mla.VALUE_WIDTH))

    topk = indices.shape[2]
    if not mla.is_later_fork():
        require(tokens > 0, mla.EMPTY)
        require(heads in (64, 128), mla.HEADS)
        require(topk > 0 and topk % 64 == 0, mla.TOPK, stop=True)
        if gpu.is_named_as(gpu.HOPPER):
            require(topk % 128 == 0, gpu.OPTION)
        elif heads != 64 or not gpu.is_named():
            require(topk % 128 == 0, HOPPER_TOPK)
    elif tokens == 0 or heads not in (64, 128) or topk == 0 or topk % 128 != 0:
        not_covered("whether this build of FlashMLA takes these sizes is not known")
    statistic = None if return_log2_lse is False else tensor((tokens, heads), "float32")
    return tensor((tokens, heads, mla.VALUE_WIDTH), q.dtype), statistic, statistic


@contract_for("flash_mla.flash_mla_sparse_fwd_small_heads", aliases=[f"{mla.SGLANG}.flash_mla_sparse_fwd_small_heads"])
def small_heads(
    q: Shaped[Array, "tokens heads width"],
    kv: Shaped[Array, "keys _ _"],
    indices: Shaped[Array, "_ _ _"],
    sm_scale: float,
    active_heads: int,
    attn_sink: Array | None = None,
    topk_length: Array | None = None,
) -> Any:
    gpu.check_kernel(gpu.BLACKWELL)
    check_inputs(q, kv, indices, attn_sink, topk_length)
    require(active_heads in (8, 32), SMALL_HEADS)
    require(q.shape[1] == 64, SMALL_HEADS)
    require(indices.shape[2] >= 128 and indices.shape[2] % 64 == 0, SMALL_HEADS)
    return tensor((q.shape[0], active_heads, mla.VALUE_WIDTH), q.dtype), None, None
