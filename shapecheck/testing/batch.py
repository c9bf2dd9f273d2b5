"""A batch of requests, as an engine schedules it: sizes only. `inputs()` makes its tensors."""

import dataclasses
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shapecheck.testing.inputs import Inputs


@dataclasses.dataclass(frozen=True)
class Batch:
    """Request i brings `query_lens[i]` new tokens, after `cached_lens[i]` that are in the cache already.

    For a graph, `padded_tokens` rows are added to query, key and value, and `padded_requests` requests to the
    lengths. Those are empty, as in vLLM, unless `requests_take_padding` shares the rows out, as vllm-ascend does.
    All requests share the blocks of their first `shared_prefix` tokens. A token sees `window` keys, itself
    among them. `poison` fills whatever must not be read.

    >>> assert Batch(query_lens=(1, 5), cached_lens=(128, 0), padded_tokens=2).inputs().query.shape == (8, 4, 64)
    """

    query_lens: tuple[int, ...]
    cached_lens: tuple[int, ...] = ()
    name: str = ""
    padded_tokens: int = 0
    padded_requests: int = 0
    shared_prefix: int = 0
    window: int | None = None
    speculative: bool = False
    num_heads: int = 4
    num_kv_heads: int = 2
    head_size: int = 64
    block_size: int = 128
    dtype: str = "bfloat16"
    poison: float = math.nan
    seed: int = 0
    requests_take_padding: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "query_lens", tuple(self.query_lens))
        object.__setattr__(self, "cached_lens", tuple(self.cached_lens) or (0,) * len(self.query_lens))
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        sizes = (self.num_heads, self.num_kv_heads, self.head_size, self.block_size)
        _need(min(self.query_lens, default=0) > 0, "at least one request, each with at least one new token")
        _need(len(self.cached_lens) == len(self.query_lens), "as many cached_lens as query_lens")
        _need(min(*self.cached_lens, self.padded_tokens, self.padded_requests) >= 0, "lengths that are not negative")
        has_rows = 0 < self.padded_requests <= self.padded_tokens
        _need(has_rows or not self.requests_take_padding, "padded_requests, and at least as many padded_tokens")
        _need(min(sizes) > 0 and self.num_heads % self.num_kv_heads == 0, "positive sizes, and whole groups of heads")
        _need(self.window is None or self.window > 0, "a window of at least one key")
        _need(0 <= self.shared_prefix <= min(self.cached_lens), "a shared_prefix that every request has cached")
        _need(self.shared_prefix % self.block_size == 0, "a shared_prefix of whole blocks")
        _need(self.dtype in ("bfloat16", "float16", "float32"), "the dtype bfloat16, float16 or float32")

    @property
    def seq_lens(self) -> tuple[int, ...]:
        return tuple(cached + new for cached, new in zip(self.cached_lens, self.query_lens, strict=True))

    @property
    def num_tokens(self) -> int:
        """Without padding."""
        return sum(self.query_lens)

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def kind(self) -> str:
        """`prefill` (nothing is cached), `decode`, `speculative`, `mixed` (decode and prefill) or `chunked`."""
        decodes = [new == 1 and cached > 0 for cached, new in zip(self.cached_lens, self.query_lens, strict=True)]
        if not any(self.cached_lens):
            return "prefill"
        return (
            "speculative" if self.speculative else "decode" if all(decodes) else "mixed" if any(decodes) else "chunked"
        )

    def inputs(self) -> "Inputs":
        """Fresh tensors, with the same contents each time."""
        from shapecheck.testing.inputs import Inputs

        return Inputs(self)

    def __str__(self) -> str:
        return self.name or repr(self)


def _need(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"a Batch needs {what}")


# Decodes come first in each, as vLLM orders them.
BATCHES = (
    Batch((5,), name="prefill-one-request"),
    Batch((1,), name="prefill-one-token"),
    Batch((1, 7, 3), name="prefill-ragged"),
    Batch((5,), name="prefill-padded-tokens-mha", padded_tokens=3, num_kv_heads=4),
    Batch((2, 9, 4), name="prefill-padded-tokens-gqa", padded_tokens=17),
    Batch((127, 128, 129), name="prefill-block-edges"),
    Batch((6, 3), name="prefill-one-key-head", num_heads=8, num_kv_heads=1, head_size=128, dtype="float16"),
    Batch((9, 4), (128, 256), name="prefill-cached-blocks"),
    Batch((9, 4), (128, 0), name="prefill-one-cached-padded-tokens", padded_tokens=3),
    Batch((40, 17), (100, 3), name="chunked-across-a-block"),
    Batch((28, 129), (100, 127), name="chunked-to-block-edges", num_kv_heads=4),
    Batch((1,), (9,), name="decode-one-request"),
    Batch((1, 1, 1), (200, 4, 30), name="decode-longest-first"),
    Batch((1, 1, 1, 1), (126, 127, 128, 255), name="decode-block-edges", num_kv_heads=4),
    Batch((1, 1, 1), (17, 130, 5), name="decode-padded-tokens", padded_tokens=5),
    Batch((1, 1, 1), (17, 130, 5), name="decode-padded-requests", padded_tokens=5, padded_requests=5),
    Batch((1, 1, 12, 6), (140, 7, 128, 0), name="mixed"),
    Batch((1, 1, 11), (33, 128, 60), name="mixed-padded-tokens", padded_tokens=3, num_kv_heads=4),
    Batch((1, 5), (20, 0), name="mixed-padded-requests", padded_tokens=2, padded_requests=2),
    Batch((3, 3, 3), (126, 9, 140), name="speculative", speculative=True),
    Batch((4, 1, 2), (50, 127, 127), name="speculative-ragged", speculative=True),
    Batch((2, 2, 2), (11, 128, 70), name="speculative-padded", speculative=True, padded_tokens=2, padded_requests=1),
    Batch((1,) * 8, (256, 257, 300, 383, 260, 270, 384, 259), name="shared-prefix-decode", shared_prefix=256),
    Batch((1, 6, 20), (131, 128, 128), name="shared-prefix-mixed", shared_prefix=128),
    Batch((12, 3), name="window-prefill", window=4),
    Batch((1, 1, 1), (2, 4, 300), name="window-decode", window=4),
    Batch((1, 20), (260, 250), name="window-across-a-block", window=16, padded_tokens=3),
    Batch(
        (1, 1), (17, 130), name="decode-full-padding", padded_tokens=2, padded_requests=2, requests_take_padding=True
    ),
    Batch((1, 4), (20, 0), name="mixed-full-padding", padded_tokens=3, padded_requests=1, requests_take_padding=True),
)
