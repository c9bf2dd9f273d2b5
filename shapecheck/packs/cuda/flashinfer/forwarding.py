"""The methods that only call a wrapper's `run`. Guards see that call, so they leave these alone."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import contract_for
from shapecheck.packs.cuda.flashinfer import decode, prefill, ragged
from shapecheck.vocabulary import Array

Queries = Shaped[Array, "tokens heads width"]


def unguarded(module: str, method: str) -> Any:
    return contract_for(f"flashinfer.{method}", aliases=[f"flashinfer.{module}.{method}"], guarded=False)


@unguarded("prefill", "BatchPrefillWithPagedKVCacheWrapper.forward")
def forward_paged(self: Any, q: Queries, paged_kv_cache: Any, *args: Any, **options: Any) -> Any:
    return prefill.run(self, q, paged_kv_cache)


@unguarded("prefill", "BatchPrefillWithPagedKVCacheWrapper.forward_return_lse")
@unguarded("prefill", "BatchPrefillWithPagedKVCacheWrapper.run_return_lse")
def forward_paged_with_lse(
    self: Any,
    q: Queries,
    paged_kv_cache: Any,
    *args: Any,
    out: Array | None = None,
    lse: Array | None = None,
    lse_layout: str = "NH",
    kv_cache_sf: Any = None,
    **options: Any,
) -> Any:
    return prefill.run(
        self, q, paged_kv_cache, out=out, lse=lse, return_lse=True, lse_layout=lse_layout, kv_cache_sf=kv_cache_sf
    )


@unguarded("prefill", "BatchPrefillWithRaggedKVCacheWrapper.forward")
def forward_ragged(
    self: Any, q: Queries, k: Shaped[Array, "_ _ _"], v: Shaped[Array, "_ _ _"], *args: Any, **options: Any
) -> Any:
    return ragged.run(self, q, k, v)


@unguarded("prefill", "BatchPrefillWithRaggedKVCacheWrapper.forward_return_lse")
@unguarded("prefill", "BatchPrefillWithRaggedKVCacheWrapper.run_return_lse")
def forward_ragged_with_lse(
    self: Any,
    q: Queries,
    k: Shaped[Array, "_ _ _"],
    v: Shaped[Array, "_ _ _"],
    *args: Any,
    out: Array | None = None,
    lse: Array | None = None,
    lse_layout: str = "NH",
    kv_cache_sf: Any = None,
    **options: Any,
) -> Any:
    return ragged.run(self, q, k, v, out=out, lse=lse, return_lse=True, lse_layout=lse_layout, kv_cache_sf=kv_cache_sf)


@unguarded("decode", "BatchDecodeWithPagedKVCacheWrapper.forward")
def forward_decode(self: Any, q: Queries, paged_kv_cache: Any, *args: Any, **options: Any) -> Any:
    return decode.run(self, q, paged_kv_cache)


@unguarded("decode", "BatchDecodeWithPagedKVCacheWrapper.forward_return_lse")
@unguarded("decode", "BatchDecodeWithPagedKVCacheWrapper.run_return_lse")
def forward_decode_with_lse(
    self: Any,
    q: Queries,
    paged_kv_cache: Any,
    *args: Any,
    out: Array | None = None,
    lse: Array | None = None,
    kv_cache_sf: Any = None,
    **options: Any,
) -> Any:
    return decode.run(self, q, paged_kv_cache, out=out, lse=lse, return_lse=True, kv_cache_sf=kv_cache_sf)
