"""Rules that the functions of the `flash_attn` package share."""

from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.vocabulary import Array, dtype, integer, on_device, tensor

API = "source: Dao-AILab/flash-attention 0251105a, csrc/flash_attn/flash_api.cpp"
KERNELS = "source: Dao-AILab/flash-attention 0251105a, the kernels; nothing checks it"

EMPTY_BATCH = Rule(
    "flash-batch-empty",
    "flash_attn refuses a batch without requests",
    hint="skip the call when there is nothing to attend",
    source=API,
    messages=("batch size must be positive",),
)
PAGE_SIZE = Rule(
    "flash-page-size",
    "flash_attn takes a paged cache only in blocks of a multiple of 256 tokens",
    hint="vLLM's fork takes multiples of 16; the ROCm build takes multiples of 128, so waive this rule there",
    source=API,
    messages=("Paged KV cache block size must be divisible by 256",),
)
SOFTCAP_DROPOUT = Rule(
    "softcap-with-dropout",
    "the kernel has no variant with both soft capping and dropout",
    hint="set dropout_p to 0 for a model with capped logits",
    source=API,
    messages=("Softcapping does not support dropout",),
)


def check_inputs(q: Array, k: Array, v: Array, batch: int, window_size: Any, alibi_slopes: Array | None) -> None:
    """Any strides and any width up to 256 will do: the wrapper copies and pads."""
    gpu.check_kernel(gpu.FROM_AMPERE, flash.GPU)
    require(window_size is not None and len(window_size) == 2, flash.WINDOW, stop=True)
    require(batch > 0, EMPTY_BATCH, stop=True)
    require(q.dtype == k.dtype == v.dtype, flash.MIXED_DTYPES)
    require(dtype(q) in common.HALF, flash.INPUT_DTYPE)
    require(on_device(q, k, v, alibi_slopes), flash.ON_DEVICE)
    flash.check_heads(q, k, v)
    require(v.shape[-1] == k.shape[-1], flash.VALUE_WIDTH)
    require(q.shape[-1] <= 256, flash.HEAD_SIZE)
    flash.check_grid(q, batch)
    if alibi_slopes is not None:
        flash.check_alibi(alibi_slopes, batch, q.shape[-2])


def check_dropout(dropout_p: float, softcap: float) -> None:
    require(softcap <= 0 or dropout_p == 0, SOFTCAP_DROPOUT)


def probabilities(q: Array, batch: int, queries: Any, keys: Any, dropout_p: float) -> Any:
    """The third result under `return_attn_probs`, which is empty without dropout."""
    if dropout_p <= 0:
        return tensor((0,), q.dtype)
    rows, columns = (integer(queries) + 127) // 128 * 128, (integer(keys) + 127) // 128 * 128
    return tensor((batch, q.shape[-2], rows, columns), q.dtype)
