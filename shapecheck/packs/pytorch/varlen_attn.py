"""torch's `varlen_attn` and `varlen_attn_out`, which run FlashAttention 2 unless another one has been activated."""

from dataclasses import replace
from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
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
DTYPES = (*common.HALF, flash.FP8)

KEY_LENGTHS = Rule(
    "varlen-key-lengths-missing",
    "packed keys need cu_seq_k, and paged keys need seqused_k",
    hint="for self-attention pass cu_seq_q twice; with a block table, pass each request's key length",
    source=_SOURCE,
    messages=("cumulative_sequence_length_q and cumulative_sequence_length_k must be both set",),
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
    messages=("Paged KV cache block size must be divisible by 256",),
)
WINDOW = replace(flash.WINDOW, messages=("window_size must have length 2",))


def check_rows(array: Array, ends: list[int], last: int, longest: int) -> None:
    flash.check_ends(array, ends, longest)
    require(last >= array.shape[0], SPARE_ROWS)


def check_attention(
    query: Array,
    key: Array,
    value: Array,
    cu_seq_q: Array,
    cu_seq_k: Array,
    max_q: int,
    max_k: int,
    window_size: Any,
    enable_gqa: bool,
    seqused_k: Array | None,
    block_table: Array | None,
    num_splits: int | None,
    is_causal: bool = False,
) -> None:
    gpu.check_kernel(gpu.FROM_AMPERE, flash.GPU)
    batch = cu_seq_q.shape[0] - 1
    if block_table is None:
        require(key.ndim == 3 and value.ndim == 3, common.RANK, stop=True)
        require(cu_seq_k is not None, KEY_LENGTHS, stop=True)
    else:
        require(key.ndim == 4 and value.ndim == 4, common.RANK, stop=True)
        require(seqused_k is not None, KEY_LENGTHS, stop=True)
        require(key.shape[1] % 256 == 0, OTHER_BACKEND)
    require(on_device(query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table), flash.ON_DEVICE)
    require(dtype(query) in DTYPES, common.INPUT_DTYPE)
    require(query.dtype == key.dtype and query.dtype == value.dtype, common.MIXED_DTYPES)
    require(query.stride(-1) == 1 and key.stride(-1) == 1 and value.stride(-1) == 1, flash.NOT_CONTIGUOUS)
    require(query.shape[-1] == key.shape[-1], common.HEAD_WIDTH)
    width = query.shape[-1]
    require(width <= 256 and width % 8 == 0, common.HEAD_SIZE)
    require(key.shape[:-1] == value.shape[:-1], common.KEY_VALUE)
    require(key.shape[-1] == value.shape[-1], OTHER_BACKEND)
    check_heads(query.shape[1], key.shape[-2], enable_gqa or version_in("torch", "<2.12"))
    require(len(window_size) == 2, WINDOW, stop=True)
    require(batch >= 1, common.LENGTH_COUNT, stop=True)

    # An argument that needs unreadable values skips all of a helper's rules in one step, which is quicker.
    require(contiguous(cu_seq_q), flash.NOT_CONTIGUOUS)
    query_ends = lengths(cu_seq_q)
    check_rows(query, query_ends, query_ends[-1], max_q)
    if seqused_k is None:
        require(contiguous(cu_seq_k), flash.NOT_CONTIGUOUS)
        key_ends = lengths(cu_seq_k)
        check_rows(key, key_ends, key_ends[-1], max_k)
        key_lengths = differences(key_ends)
    else:
        require(seqused_k.shape[0] == batch, common.LENGTH_COUNT, stop=True)
        require(contiguous(seqused_k), flash.NOT_CONTIGUOUS)
        key_lengths = lengths(seqused_k)
        flash.check_used_keys(list(key_lengths), max_k)
        if block_table is not None:
            require(block_table.shape[0] == batch, flash.TABLE_ROWS)
            require(block_table.stride(-1) == 1, flash.NOT_CONTIGUOUS)
            common.check_blocks(block_table, list(key_lengths), key.shape[1], key.shape[0])
        else:
            starts = lengths(cu_seq_k)
            flash.check_offsets(starts)
            require(all(at + used <= len(key) for at, used in zip(starts, key_lengths, strict=False)), flash.ROWS)
    flash.check_advice(query_ends, key_lengths, is_causal or window_size[1] == 0)
    if num_splits is not None:
        require(num_splits <= 256, flash.SPLITS)


def results(query: Array, value: Array, return_aux: Any) -> Any:
    if dtype(query) == flash.FP8:
        not_covered("whether 8-bit floats are taken depends on the active implementation")
    tokens, heads, _ = query.shape
    result = tensor((tokens, heads, value.shape[-1]), query.dtype)
    if return_aux is not None and return_aux.lse:
        return result, tensor((heads, tokens), "float32")
    return result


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
    check_attention(
        query,
        key,
        value,
        cu_seq_q,
        cu_seq_k,
        max_q,
        max_k,
        window_size,
        enable_gqa,
        seqused_k,
        block_table,
        num_splits,
        is_causal,
    )
    return results(query, value, return_aux)


@contract_for("torch.nn.attention.varlen.varlen_attn_out")
def varlen_attn_out(
    out: Shaped[Array, "..."],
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
) -> Any:
    check_attention(
        query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, window_size, enable_gqa, seqused_k, block_table, num_splits
    )
    result_shape = (query.shape[0], query.shape[1], value.shape[-1])
    require(out.shape == result_shape, flash.OUTPUT)
    require(out.dtype == query.dtype or dtype(query) == flash.FP8, flash.OUTPUT)
    require(out.stride(-1) == 1, flash.NOT_CONTIGUOUS)
    require(on_device(out), flash.ON_DEVICE)
    return results(query, value, return_aux)
