"""Fused inference attention in its two signatures, and the decode kernel that it replaced."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from shapecheck.packs.ascend.attention import masks
from shapecheck.packs.ascend.attention.layouts import (
    INPUT_LAYOUT,
    OUTPUT_LAYOUT,
    PACKED_LAYOUTS,
    cache_by_block,
    from_batches,
    to_batches,
)
from shapecheck.packs.common import paging
from shapecheck.packs.common.attention import Request, Scoring, attend_all
from shapecheck.packs.common.modelling import not_modelled, warn
from shapecheck.vocabulary import Array, dtype

FUSED = "torch_npu.npu_fused_infer_attention_score"
_NO_BOUND = 2**31 - 1


@dataclasses.dataclass
class Antiquant:
    """How an int8 key or value is read. In mode 0 there is one scale for each channel, for each head or for all."""

    scale: Array | None = None
    offset: Array | None = None
    mode: int = 0

    def applied(self, entries: Array) -> Array:
        """`entries` are (tokens, heads, width)."""
        if self.scale is None:
            return entries
        heads, width = entries.shape[1:]
        if self.mode != 0 or dtype(entries) != "int8" or self.scale.numel() not in (1, heads, heads * width):
            raise not_modelled("a quantised cache, other than int8 with scales by channel,")
        rows = min(heads, self.scale.numel())
        shifted = entries.float() + (0 if self.offset is None else self.offset.reshape(rows, -1))
        return shifted * self.scale.reshape(rows, -1)


@dataclasses.dataclass
class Call:
    query: Array
    key: Array
    value: Array
    mask: Array | None
    query_lengths: Any
    key_lengths: Any
    table: Array | None
    heads: int
    kv_heads: int
    scale: float
    input_layout: str
    query_rope: Array | None = None
    key_rope: Array | None = None
    mode: int = 0
    before: int = _NO_BOUND
    after: int = _NO_BOUND
    sinks: Array | None = None
    key_antiquant: Antiquant = dataclasses.field(default_factory=Antiquant)
    value_antiquant: Antiquant = dataclasses.field(default_factory=Antiquant)

    def __post_init__(self) -> None:
        self.layout = INPUT_LAYOUT[self.input_layout]
        self.is_packed = self.layout in PACKED_LAYOUTS
        self.kv_heads = self.kv_heads or self.heads
        is_scaled = self.key_antiquant.scale is not None and self.value_antiquant.scale is not None
        unscaled = (self.query,) if is_scaled else (self.query, self.key, self.value)
        if not all(part.is_floating_point() and part.element_size() > 1 for part in unscaled):
            raise not_modelled("quantised attention")

    def results(self, with_lse: bool = False, out: Any = None) -> tuple[Array, Array]:
        parts = [part for part in (self.query, self.query_rope) if part is not None]
        query = _joined([to_batches(part, self.layout, self.heads) for part in parts])
        batch, tokens = query.shape[:2]
        width = self._entries(self.value, 0, slice(0, 0)).shape[2]
        result, lse = attend_all(query.flatten(0, 1), width, self._requests(batch, tokens))
        result = from_batches(result.unflatten(0, (batch, tokens)), OUTPUT_LAYOUT[self.input_layout])
        lse = lse.masked_fill(lse == -math.inf, math.inf)[..., None]
        lse = lse if self.is_packed else from_batches(lse.unflatten(0, (batch, tokens)), "BNSD")
        if out is None:
            return result, lse if with_lse else lse.new_empty(0)
        return out[0].copy_(result), out[1].copy_(lse) if with_lse else out[1]

    def _entries(self, source: Array, request: int, keys: slice) -> Array:
        if self.table is not None:
            return paging.read(cache_by_block(source), self.table[request], keys.stop, self.kv_heads)
        return to_batches(source, self.layout, self.kv_heads)[0 if self.is_packed else request, keys]

    def _spans(self, batch: int, tokens: int) -> Iterator[tuple[slice, slice]]:
        """Each request's rows of the flattened query, and its keys."""
        if self.is_packed:
            rows = paging.between([0, *paging.integers(self.query_lengths)])
        else:
            counts = _per_request(self.query_lengths if tokens > 1 else None, batch, tokens)
            rows = [slice(at * tokens, at * tokens + count) for at, count in enumerate(counts)]
        if self.is_packed and self.table is None:
            return zip(rows, paging.between([0, *paging.integers(self.key_lengths)]), strict=True)
        room = 0 if self.table is not None else to_batches(self.key, self.layout, self.kv_heads).shape[1]
        return zip(rows, (slice(0, count) for count in _per_request(self.key_lengths, len(rows), room)), strict=True)

    def _requests(self, batch: int, tokens: int) -> Iterator[Request]:
        is_decode = not self.is_packed and tokens == 1 and self.query_rope is None
        mode = None if is_decode else masks.SparseMode(FUSED, self.mode, self.mask, self.before, self.after)
        for at, (rows, keys) in enumerate(self._spans(batch, tokens)):
            key = self.key_antiquant.applied(self._entries(self.key, at, keys))
            if self.key_rope is not None:
                key = _joined([key, self._entries(self.key_rope, at, keys)])
            scoring = Scoring(self.scale, sinks=self.sinks)
            if mode is None:
                scoring = self._decoding(scoring, at, len(key))
            else:
                scoring = mode.applied(scoring, rows.stop - rows.start, len(key), _own_mask(at))
            yield Request(rows, key, self.value_antiquant.applied(self._entries(self.value, at, keys)), scoring)

    def _decoding(self, scoring: Scoring, request: int, keys: int) -> Scoring:
        """With one query row `sparse_mode` has no effect, and the band has one only for a paged BSH call."""
        if self.before < keys - 1:
            if self.input_layout == "BSH" and self.table is not None and self.key.ndim == 3 and self.before > 0:
                scoring = dataclasses.replace(scoring, left=self.before)
            else:
                warn(f"{FUSED} ignores pre_tokens for one query row, unless it is BSH with a paged 3-D cache")
        if self.mask is None or self.mode in (2, 3, 4):
            return scoring
        own = _own_mask(request)(self.mask[:, None] if self.mask.ndim == 2 else self.mask)
        return dataclasses.replace(scoring, bias=masks.whole(own))


def _own_mask(request: int) -> Any:
    return lambda mask: mask if mask.ndim == 2 else mask[request if len(mask) > 1 else 0]


def _joined(parts: list[Array]) -> Array:
    import torch

    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def _per_request(lengths: Any, batch: int, default: int) -> list[int]:
    given = [] if lengths is None else paging.integers(lengths)
    return given[:batch] if len(given) > 1 else list(itertools.repeat(given[0] if given else default, batch))


def workspace(query: Array) -> Array:
    import torch

    return query.new_zeros(1024, dtype=torch.uint8)
