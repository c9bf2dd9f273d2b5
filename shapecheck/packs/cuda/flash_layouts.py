"""How FlashAttention 3 and 4 take requests: queries batched or packed, and keys batched, packed or paged."""

from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.vocabulary import (
    Array,
    blocks_in_range,
    contiguous,
    differences,
    dtype,
    each_at_least,
    each_at_most,
    lengths,
    on_device,
)

SOURCE = "source: Dao-AILab/flash-attention 0251105a, hopper/flash_api.cpp and flash_attn/cute/interface.py"

INTEGERS = Rule(
    "flash-index-form",
    "offsets, lengths and row numbers are flat int32 tensors, and a page table is int32 with two axes",
    hint="torch.cumsum and torch.arange give int64 unless they are passed dtype=torch.int32",
    source=SOURCE,
    messages=(
        "cu_seqlens_q must have dtype",
        "cu_seqlens_k must have dtype",
        "seqused_q must have dtype int32",
        "seqused_k must have dtype int32",
        "page_table must have dtype torch.int32",
        "page_table must be int32",
        "seqused_q, seqused_k must be int32",
    ),
)
KEY_FORM = Rule(
    "flash-keys-form",
    "keys are either packed, with cu_seqlens_k, or paged",
    hint="with a page table, pass the length of each request instead of offsets",
    source=SOURCE,
    messages=("If cu_seqlens_k is passed in, then page table is not", "page_table is not supported with cu_seqlens_k"),
)
KEY_BATCH = Rule(
    "flash-key-batch",
    "keys that are neither packed nor paged have a row for each request",
    hint="pass the page table if the first axis counts pages, or cache_batch_idx to choose rows",
    source=SOURCE,
    messages=("batch_size must be equal to batch_size_k",),
)


def check_vector(vector: Array | None, entries: int) -> None:
    if vector is not None:
        require(dtype(vector) == "int32" and vector.ndim == 1, INTEGERS, stop=True)
        require(len(vector) == entries, flash.LENGTH_COUNT, stop=True)
        require(on_device(vector), flash.ON_DEVICE)


def check_contiguous(vector: Array | None) -> None:
    if vector is not None:
        require(contiguous(vector), flash.NOT_CONTIGUOUS)


def check_shapes(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array | None,
    cu_seqlens_k: Array | None,
    seqused_q: Array | None,
    seqused_k: Array | None,
    page_table: Array | None,
    chooses_rows: bool = False,
) -> None:
    if cu_seqlens_q is None:
        require(q.ndim == 4, common.RANK, stop=True)
    else:
        require(dtype(cu_seqlens_q) == "int32" and cu_seqlens_q.ndim == 1, INTEGERS, stop=True)
        require(q.ndim == 3, common.RANK, stop=True)
    require(cu_seqlens_k is None or page_table is None, KEY_FORM, stop=True)
    if cu_seqlens_k is None:
        require(k.ndim == 4 and v.ndim == 4, common.RANK, stop=True)
    else:
        require(k.ndim == 3 and v.ndim == 3, common.RANK, stop=True)
    require(on_device(q, k, v, cu_seqlens_q, page_table), flash.ON_DEVICE)
    flash.check_heads(q, k, v)

    batch = q.shape[0] if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    if page_table is not None:
        require(dtype(page_table) == "int32" and page_table.ndim == 2, INTEGERS, stop=True)
    if cu_seqlens_k is None and not chooses_rows:
        if page_table is None:
            require(k.shape[0] == batch, KEY_BATCH)
        else:
            require(page_table.shape[0] == batch, flash.TABLE_ROWS)
    check_vector(cu_seqlens_k, batch + 1)
    check_vector(seqused_q, batch)
    check_vector(seqused_k, batch)


def check_rows(array: Array, offsets: Array | None, used: Array | None) -> None:
    """For queries, and keys that are not paged. Beside `used`, the offsets only say where each request starts."""
    if used is not None:
        require(each_at_least(lengths(used), 0), common.NEGATIVE_LENGTH)
    if offsets is None:
        if used is not None:
            token_axis = 1
            require(each_at_most(lengths(used), array.shape[token_axis]), flash.ROWS)
    elif used is None:
        flash.check_offsets(offsets)
        require(lengths(offsets)[-1] <= array.shape[0], flash.ROWS)
    else:
        require(each_at_least(lengths(offsets), 0), common.NEGATIVE_LENGTH)
        rows = array.shape[0]
        require(
            all(
                count == 0 or start + count <= rows
                for start, count in zip(lengths(offsets), lengths(used), strict=False)
            ),
            flash.ROWS,
        )


def check_keys(k: Array, cu_seqlens_k: Array | None, seqused_k: Array | None, page_table: Array | None) -> None:
    if page_table is None:
        check_rows(k, cu_seqlens_k, seqused_k)
    elif seqused_k is None:
        require(blocks_in_range(page_table, page_table.shape[1] * k.shape[1], k.shape[1], k.shape[0]), common.BLOCK_ID)
    else:
        require(each_at_least(lengths(seqused_k), 0), common.NEGATIVE_LENGTH)
        common.check_blocks(page_table, lengths(seqused_k), k.shape[1], k.shape[0])


def request_lengths(offsets: Array, used: Array | None) -> list[int]:
    return differences(lengths(offsets)) if used is None else lengths(used)


def result_shape(q: Array, v: Array) -> tuple[int, ...]:
    if q.ndim == 3:
        return (q.shape[0], q.shape[1], v.shape[-1])
    return (q.shape[0], q.shape[1], q.shape[2], v.shape[-1])


def lse_shape(q: Array) -> tuple[int, ...]:
    return (q.shape[1], q.shape[0]) if q.ndim == 3 else (q.shape[0], q.shape[2], q.shape[1])


def check_output(out: Array | None, q: Array, v: Array, result_dtype: Any) -> None:
    if out is not None:
        expected_shape = result_shape(q, v)
        require(out.shape == expected_shape, flash.OUTPUT)
        require(dtype(out) == result_dtype, flash.OUTPUT)
        require(out.stride(-1) == 1, flash.NOT_CONTIGUOUS)
        require(on_device(out), flash.ON_DEVICE)
