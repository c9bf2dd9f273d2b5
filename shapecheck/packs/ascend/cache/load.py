"""`torch_npu.atb.npu_paged_cache_load`, which `npu_gather_pa_kv_cache` replaces. Given key and value, it fills them."""

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.cache import arithmetic
from shapecheck.packs.ascend.cache import gather_checks as shared
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, dtype, itemsize, not_covered, tensor

DTYPES = ("int8", *common.HALF)

ALIGNMENT = Rule(
    "cache-token-unaligned",
    "the heads of one token must fill a multiple of 32 bytes",
    hint="pad the heads to a multiple of 16 elements, or of 32 in an int8 cache",
    source=shared.LOAD,
    messages=("ND format num_heads*head_size_... should be aligned to",),
)
UNPAIRED = Rule(
    "gather-buffer-missing",
    "key and value are given together or not at all",
    hint="leave both out to have them allocated",
    source="source: Ascend/op-plugin 517f2e7, PagedCacheLoadAtb.cpp",
)


def check_cache(cache: Array) -> None:
    require(dtype(cache) in DTYPES, common.INPUT_DTYPE)
    token_bytes = cache.shape[2] * cache.shape[3] * itemsize(cache)
    require(token_bytes % 32 == 0, ALIGNMENT)


@contract_for(
    "torch_npu.atb.npu_paged_cache_load",
    aliases=["torch.ops.atb.npu_paged_cache_load"],
    renamed={"block_tables": "block_table", "seq_lens": "context_lens", "seq_offset": "seq_starts"},
)
def npu_paged_cache_load(
    key_cache: Shaped[Array, "..."],
    value_cache: Shaped[Array, "..."],
    block_table: Int32[Array, "_ _"],
    context_lens: Int32[Array, "_"],
    *,
    seq_starts: Int32[Array, "_"] | None = None,
    cumsum: bool = False,
    key: Array | None = None,
    value: Array | None = None,
) -> tuple[Array, Array]:
    requests = block_table.shape[0]
    if key is not None or value is not None:
        require(key is not None and value is not None, UNPAIRED, stop=True)
    if key is not None and key.ndim == 2:
        not_covered("caches in the NZ format, whose buffers have two axes")
    entries = requests + 1 if cumsum else requests
    require(len(context_lens) == entries, common.LENGTH_COUNT, stop=True)
    if seq_starts is not None:
        require(len(seq_starts) == requests, common.LENGTH_COUNT, stop=True)
    shared.check_caches(key_cache, value_cache)
    check_cache(key_cache)
    check_cache(value_cache)
    if dtype(key_cache) != "int8":
        require(key_cache.dtype == value_cache.dtype, common.MIXED_DTYPES)
    token_counts = shared.key_lengths(context_lens, requests, cumsum)
    shared.check_table(block_table, token_counts, seq_starts, key_cache)
    if key is None or value is None:
        tokens = sum(token_counts)
    else:
        shared.check_buffer(key, key_cache)
        shared.check_buffer(value, value_cache)
        require(key.shape[0] == value.shape[0], common.KEY_VALUE)
        shared.check_rows(key, token_counts)
        tokens = key.shape[0]
    return (
        tensor((tokens, *key_cache.shape[2:]), key_cache.dtype),
        tensor((tokens, *value_cache.shape[2:]), value_cache.dtype),
    )


@reference_for("torch_npu.atb.npu_paged_cache_load", outputs=["key", "value"])
def compute(
    key_cache: Array,
    value_cache: Array,
    block_table: Array,
    context_lens: Array,
    seq_starts: Array | None,
    cumsum: bool,
    key: Array | None,
    value: Array | None,
) -> tuple[Array, Array]:
    places = (block_table, context_lens, seq_starts, cumsum)
    return arithmetic.load(key_cache, *places, key), arithmetic.load(value_cache, *places, value)
