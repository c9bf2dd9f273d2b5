"""torch's `varlen_attn`, which runs FlashAttention 2 unless another implementation has been activated."""

from dataclasses import replace
from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.pytorch.flex_attention import check_heads
from shapecheck.vocabulary import (
    Array,
    contiguous,
    differences,
    dtype,
    lengths,
    not_covered,
    on_device,
    tensor,
    version_in,
)

_SOURCE = "source: torch 2.13, torch/nn/attention/varlen.py"

KEY_LENGTHS = Rule(
    "varlen-key-lengths-missing",
    "packed keys need cu_seq_k, and paged keys need seqused_k",
    hint="for self-attention pass cu_seq_q twice; with a block table, pass each request's key length",
    source=_SOURCE,
)
SPARE_ROWS = Rule(
    "varlen-rows-past-offsets",
    "nothing writes the results or the gradients of rows past the last offset, so they may hold NaN",
    "warning",
    hint="slice off the padding, or make it a request of its own",
    source="inferred: pytorch#186786",
)
OTHER_BACKEND = Rule(
    "varlen-needs-newer-flash",
    "the built-in FlashAttention 2 needs values as wide as keys, and pages of a multiple of 256",
    "warning",
    hint="change the sizes, or call torch.nn.attention.activate_flash_attention_impl",
    source="inferred: torch builds FlashAttention's csrc/flash_attn/flash_api.cpp",
)
WINDOW = replace(flash.WINDOW, messages=("window_size must have length 2",))


@contract_for("torch.nn.attention.varlen.varlen_attn")
def varlen_attn(
    query: Shaped[Array, "tokens heads width"],
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    cu_seq_q: Int32[Array, "offsets"],
    cu_seq_k: Int32[Array, "offsets"] | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: Any = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Int32[Array, "_"] | None = None,
    block_table: Int32[Array, "rows columns"] | None = None,
    num_splits: int | None = None,
    is_causal: bool = False,
) -> Any:
    """`is_causal` is torch 2.10's."""
    batch = len(cu_seq_q) - 1
    if block_table is None:
        require(key.ndim == 3 and value.ndim == 3, common.RANK, stop=True)
        require(cu_seq_k is not None, KEY_LENGTHS, stop=True)
    else:
        require(key.ndim == 4 and value.ndim == 4, common.RANK, stop=True)
        require(seqused_k is not None, KEY_LENGTHS, stop=True)
        require(key.shape[1] % 256 == 0, OTHER_BACKEND)
    require(on_device(query, key, value), flash.ON_DEVICE)
    require(on_device(cu_seq_q, cu_seq_k, seqused_k, block_table), flash.ON_DEVICE)
    require(dtype(query) in (*common.HALF, flash.FP8), common.INPUT_DTYPE)
    require(query.dtype == key.dtype and query.dtype == value.dtype, common.MIXED_DTYPES)
    require(query.stride(-1) == 1 and key.stride(-1) == 1 and value.stride(-1) == 1, flash.NOT_CONTIGUOUS)
    require(query.shape[-1] == key.shape[-1], common.HEAD_WIDTH)
    require(query.shape[-1] <= 256 and query.shape[-1] % 8 == 0, common.HEAD_SIZE)
    require(key.shape[:-1] == value.shape[:-1], common.KEY_VALUE)
    require(key.shape[-1] == value.shape[-1], OTHER_BACKEND)
    check_heads(query.shape[1], key.shape[-2], enable_gqa or version_in("torch", "<2.12"))
    require(len(window_size) == 2, WINDOW, stop=True)
    require(batch >= 1, common.LENGTH_COUNT, stop=True)

    flash.check_packed(query, cu_seq_q, max_q)
    require(lengths(cu_seq_q)[-1] >= query.shape[0], SPARE_ROWS)
    if seqused_k is not None:
        require(len(seqused_k) == batch, common.LENGTH_COUNT, stop=True)
        require(contiguous(seqused_k), flash.NOT_CONTIGUOUS)
        flash.check_used_keys(seqused_k, max_k)
        key_lengths = lengths(seqused_k)
        if block_table is not None:
            flash.check_table(key, block_table, key_lengths, batch)
        else:
            flash.check_offsets(cu_seq_k)
            starts = lengths(cu_seq_k)
            require(all(at + used <= len(key) for at, used in zip(starts, key_lengths, strict=False)), flash.ROWS)
    else:
        flash.check_packed(key, cu_seq_k, max_k)
        require(lengths(cu_seq_k)[-1] >= key.shape[0], SPARE_ROWS)
        key_lengths = differences(lengths(cu_seq_k))
    flash.check_advice(cu_seq_q, key_lengths, is_causal or window_size[1] == 0)
    if num_splits is not None:
        require(num_splits <= 256, flash.SPLITS)
    if dtype(query) == flash.FP8:
        not_covered("whether 8-bit floats are taken depends on the active implementation")
    result = tensor((*query.shape[:2], value.shape[-1]), query.dtype)
    if return_aux is not None and return_aux.lse:
        return result, tensor((query.shape[1], query.shape[0]), "float32")
    return result
