"""The tensors of one batch, and the output that they must give."""

import dataclasses
import functools
import importlib
import itertools
import sys
import types
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shapecheck.core.base.functions import signature_of

if TYPE_CHECKING:
    from shapecheck.testing.batch import Batch

_TOLERANCE = {"bfloat16": 4e-2, "float16": 6e-3, "float32": 1e-4}
_METADATA_MODULES = ("vllm.v1.attention.backend", "vllm.v1.attention.backends.utils")


class Inputs:
    """What an attention layer is given, under vLLM's names.

    `query`, `key`, `value` and `output` are (rows, heads, width). `kv_cache` is (2, blocks, block size, heads, width),
    and holds the cached tokens but not the new ones. Unused table entries name block 0, which is all poison.
    """

    def __init__(self, batch: "Batch") -> None:
        self.batch = batch
        self._random = torch.Generator().manual_seed(batch.seed)
        self._dtype = getattr(torch, batch.dtype)
        self._keys, self._values = self._sequences(), self._sequences()
        new = [slice(cached, None) for cached in batch.cached_lens]
        key, value = (torch.cat(list(map(Tensor.__getitem__, whole, new))) for whole in (self._keys, self._values))
        # A token leans towards its own key, so that a length which is one short changes the output.
        own = key.repeat_interleave(batch.num_heads // batch.num_kv_heads, 1) * 3 * batch.scale
        self._query = self._noise(batch.num_tokens, batch.num_heads) + own
        self.query, self.key, self.value = map(self._padded, (self._query, key, value))
        self.output = torch.full_like(self.query, batch.poison)

        empty = (0,) * batch.padded_requests
        rows, count = batch.padded_tokens * batch.requests_take_padding, batch.padded_requests
        shares = tuple((rows + at) // count for at in range(count))
        offsets = list(itertools.accumulate(batch.query_lens + shares, initial=0))
        self.query_start_loc = torch.tensor(offsets, dtype=torch.int32)
        self.seq_lens = torch.tensor(batch.seq_lens + empty, dtype=torch.int32)
        self.block_table = self._table()
        blocks = sum(self._blocks_needed()) + 2
        size = (2, blocks, batch.block_size, batch.num_kv_heads, batch.head_size)
        self.kv_cache = torch.full(size, batch.poison, dtype=self._dtype)
        self.key_cache, self.value_cache = self.kv_cache
        places = [torch.arange(*ends) for ends in zip(batch.cached_lens, batch.seq_lens, strict=True)]
        slots = [self._slots(request, own) for request, own in enumerate(places)]
        self.positions = torch.cat([*places, torch.zeros(batch.padded_tokens, dtype=torch.int64)])
        self.slot_mapping = torch.cat([*slots, torch.full((batch.padded_tokens,), -1)])
        for request, cached in enumerate(batch.cached_lens):
            held = torch.arange(self._freed(cached) * batch.block_size, cached)
            entries = torch.stack([self._keys[request][held], self._values[request][held]])
            self.kv_cache.flatten(1, 2)[:, self._slots(request, held)] = entries

    def _noise(self, tokens: int, heads: int) -> Tensor:
        return torch.randn(tokens, heads, self.batch.head_size, generator=self._random).to(self._dtype)

    def _sequences(self) -> list[Tensor]:
        batch = self.batch
        prefix = self._noise(batch.shared_prefix, batch.num_kv_heads)
        return [torch.cat([prefix, self._noise(n - len(prefix), batch.num_kv_heads)]) for n in batch.seq_lens]

    def _padded(self, rows: Tensor) -> Tensor:
        return torch.cat([rows, rows.new_full((self.batch.padded_tokens, *rows.shape[1:]), self.batch.poison)])

    def _freed(self, cached: int) -> int:
        """How many of a request's blocks lie wholly behind the window, and have been given back."""
        return max(cached + 1 - self.batch.window, 0) // self.batch.block_size if self.batch.window else 0

    def _blocks_needed(self) -> list[int]:
        return [-(-length // self.batch.block_size) for length in self.batch.seq_lens]

    def _table(self) -> Tensor:
        batch = self.batch
        needed = self._blocks_needed()
        free = iter(torch.randperm(sum(needed), generator=self._random).add(1).tolist())
        shared = list(itertools.islice(free, batch.shared_prefix // batch.block_size))
        table = torch.zeros(len(self.seq_lens), max(needed) + 1, dtype=torch.int32)
        for row, count, cached in zip(table, needed, batch.cached_lens, strict=False):
            row[:count] = torch.tensor([*shared, *itertools.islice(free, count - len(shared))])
            row[: self._freed(cached)] = 0
        return table

    def _slots(self, request: int, places: Tensor) -> Tensor:
        size = self.batch.block_size
        return self.block_table[request, places // size].long() * size + places % size

    @functools.cached_property
    def packed_kv_cache(self) -> Tensor:
        """A copy of the cache as vLLM's FlashAttention backend now has it: (blocks, heads, block size, 2 * width)."""
        return torch.cat([self.key_cache, self.value_cache], -1).transpose(1, 2)

    @functools.cached_property
    def expected(self) -> Tensor:
        """Causal attention in float32, for the real tokens. It shares no code with the stand-ins."""
        batch, parts = self.batch, []
        for q, k, v in zip(self._query.split(list(batch.query_lens)), self._keys, self._values, strict=True):
            behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
            sees = (behind >= 0) & (behind < (batch.window or len(k)))
            q, k, v = (part.float().transpose(0, 1) for part in (q, k, v))
            parts.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True))
        return torch.cat(parts, 1).transpose(0, 1)

    def check(self, output: Tensor, tolerance: float | None = None) -> None:
        """Raise `AssertionError` unless the real tokens' rows are as expected. Padding rows may hold anything."""
        __tracebackhide__ = True
        batch, expected = self.batch, self.expected
        if len(output) < len(expected) or output.shape[1:].numel() != expected.shape[1:].numel():
            raise AssertionError(f"{batch}: the output has shape {list(output.shape)}, not {list(expected.shape)}")
        got = output[: len(expected)].detach().to("cpu", torch.float32).reshape(expected.shape)
        errors = (got - expected).abs().flatten(1).amax(1)
        wrong = (~(errors <= (_TOLERANCE[batch.dtype] if tolerance is None else tolerance))).nonzero()[:, 0].tolist()
        if wrong:
            request = int((self.query_start_loc[1:] <= wrong[0]).sum())
            token = wrong[0] - int(self.query_start_loc[request])
            error = float(errors[wrong[0]])
            how = f"is off by {error:.3g}" if error == error else "is NaN: it read padding, or was never written"
            raise AssertionError(
                f"{batch}: {len(wrong)} of {len(expected)} rows are wrong. Token {token} of request {request} "
                f"({batch.query_lens[request]} new, {batch.cached_lens[request]} cached) {how}"
            )

    def common_attn_metadata(self, kind: type | None = None, **extra: Any) -> Any:
        """vLLM's `CommonAttentionMetadata` if vLLM is loaded, or else an object with its fields.

        `kind` is an engine's own class. It is given those of the usual fields that it declares, and all of `extra`.
        """
        batch = self.batch
        cached = (self.seq_lens - self.query_start_loc.diff()).clamp(min=0)
        fields: dict[str, Any] = {
            **{name: self.query_start_loc.clone() for name in ("query_start_loc", "query_start_loc_cpu")},
            **{name: self.seq_lens.clone() for name in ("seq_lens", "seq_lens_cpu", "_seq_lens_cpu")},
            **{name: cached.clone() for name in ("num_computed_tokens_cpu", "_num_computed_tokens_cpu")},
            "seq_lens_cpu_upper_bound": self.seq_lens.clone(),
            "num_reqs": len(self.seq_lens),
            "num_actual_tokens": int(self.query_start_loc[-1]),
            "num_input_tokens": len(self.query),
            "max_query_len": int(self.query_start_loc.diff().max()),
            "max_seq_len": max(batch.seq_lens),
            "block_table_tensor": self.block_table,
            "slot_mapping": self.slot_mapping,
            "positions": self.positions,
            "causal": True,
        }
        kind = kind or _vllms_class()
        if kind is None:
            return types.SimpleNamespace(**fields | extra)
        declared = signature_of(kind).parameters
        return kind(**{name: value for name, value in fields.items() if name in declared} | extra)


def _vllms_class() -> type | None:
    for name in _METADATA_MODULES if getattr(sys.modules.get("vllm"), "__dict__", {}).get("__file__") else ():
        try:
            kind = importlib.import_module(name).CommonAttentionMetadata
        except (ImportError, AttributeError):
            continue
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return kind
    return None
