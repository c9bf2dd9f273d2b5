"""The arithmetic that every build of FlashAttention shares."""

from collections.abc import Iterator, Sequence
from typing import Any

from shapecheck.packs.common import paging
from shapecheck.packs.common.attention import Request, Scoring, attend_all
from shapecheck.vocabulary import Array


class Options:
    """The scoring that all of FlashAttention's functions take. `slopes` are per head, or per request and head."""

    def __init__(
        self,
        q: Array,
        scale: float | None,
        causal: bool,
        window: Sequence[int] | None,
        softcap: float | None,
        slopes: Array | None,
        sinks: Array | None = None,
    ) -> None:
        self.scale = q.shape[-1] ** -0.5 if scale is None else scale
        sides = (-1, -1) if window is None else window
        self.left, right = (None if side < 0 else int(side) for side in sides)
        self.right = 0 if causal else right
        self.softcap, self.slopes, self.sinks = max(softcap or 0.0, 0.0), slopes, sinks

    def of(self, request: int) -> Scoring:
        slopes = self.slopes[request] if self.slopes is not None and self.slopes.ndim == 2 else self.slopes
        return Scoring(self.scale, self.left, self.right, softcap=self.softcap, slopes=slopes, sinks=self.sinks)


def varlen_requests(
    k: Array, v: Array, cu_seqlens_q: Array, keys: list[slice], table: Array | None, options: Options
) -> Iterator[Request]:
    """Keys are paged, packed, or in a batch with a row for each request."""

    def entries(source: Array, at: int) -> Array:
        if table is not None:
            return paging.read(source, table[at], keys[at].stop - keys[at].start, source.shape[2])
        return source[keys[at]] if source.ndim == 3 else source[at, keys[at]]

    for at, rows in enumerate(paging.between(paging.integers(cu_seqlens_q))):
        yield Request(rows, entries(k, at), entries(v, at), options.of(at))


def version_2_lse(lse: Array) -> Array:
    """By head and then token. Version 2 marks a row without keys by +inf."""
    import torch

    return lse.masked_fill(lse == -torch.inf, torch.inf).mT.contiguous()


def attend_batched(q: Array, keys: list[tuple[Array, Array]], options: Options) -> tuple[Array, Array]:
    rows = paging.spans([q.shape[1]] * len(q))
    requests = (Request(rows[at], k, v, options.of(at)) for at, (k, v) in enumerate(keys))
    out, lse = attend_all(q.flatten(0, 1), q.shape[3], requests)
    return out.view(q.shape), version_2_lse(lse.view(q.shape[:3]))


def quantised(rows: Array, scale: Array, dtype: Any) -> Array:
    import torch

    largest = torch.finfo(dtype).max
    return (rows.float() / scale.reshape(-1, 1)).clamp(-largest, largest).to(dtype)
