"""Ascend's kernels that write and read the paged cache."""

import itertools

import torch
from torch import Tensor

from shapecheck.standins import paging
from shapecheck.standins.attention import unwritten
from shapecheck.standins.kernel import not_modelled, stands_in


def _write(cache: Tensor, slots: Tensor, rows: Tensor, is_fractal: bool) -> None:
    paging.write(paging.from_fractal(cache) if is_fractal else cache, slots, rows)


@stands_in("torch_npu._npu_reshape_and_cache")
def reshape_and_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor) -> None:
    is_fractal = key_cache.shape[2:] != key.shape[1:] or value_cache.shape[2:] != value.shape[1:]
    _write(key_cache, slot_indices, key, is_fractal)
    _write(value_cache, slot_indices, value, is_fractal)


@stands_in("torch_npu._npu_reshape_and_cache_siso")
def reshape_and_cache_one(key: Tensor, key_cache: Tensor, slot_indices: Tensor) -> None:
    paging.write(key_cache, slot_indices, key)


@stands_in("torch_npu.npu_scatter_pa_kv_cache")
def scatter(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, cache_mode: str | None
) -> None:
    is_fractal = cache_mode == "PA_NZ" and key_cache.shape[-1] * key_cache.element_size() == 32
    _write(key_cache, slot_mapping, key, is_fractal)
    if value_cache.ndim and value_cache.numel():
        _write(value_cache, slot_mapping, value, is_fractal)


def _load(
    cache: Tensor, table: Tensor, lengths: Tensor, starts: Tensor | None, cumulative: bool, out: Tensor | None
) -> Tensor:
    """The kernels start at the block that holds a request's start, not within it."""
    if out is not None and out.ndim == 2:
        raise not_modelled("reading a cache in the NZ format")
    counts = paging.integers(torch.diff(lengths) if cumulative else lengths)
    firsts = itertools.repeat(0) if starts is None else paging.integers(starts - starts % cache.shape[1])
    parts = [paging.read(cache, row, n, cache.shape[2], at) for row, n, at in zip(table, counts, firsts, strict=False)]
    rows = torch.cat([cache.new_empty(0, *cache.shape[2:]), *parts])
    if out is None:
        return rows
    out[: len(rows)], out[len(rows) :] = rows, unwritten(out)
    return out


@stands_in("torch_npu.atb.npu_paged_cache_load", outputs=["key", "value"])
def cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    seq_starts: Tensor | None,
    cumsum: bool,
    key: Tensor | None,
    value: Tensor | None,
) -> tuple[Tensor, Tensor]:
    places = (block_table, context_lens, seq_starts, cumsum)
    return _load(key_cache, *places, key), _load(value_cache, *places, value)


@stands_in("torch_npu.npu_gather_pa_kv_cache")
def gather(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    seq_offset: Tensor | None,
    is_seq_lens_cumsum: bool,
) -> None:
    _load(key_cache, block_tables, seq_lens, seq_offset, is_seq_lens_cumsum, key)
    _load(value_cache, block_tables, seq_lens, seq_offset, is_seq_lens_cumsum, value)
