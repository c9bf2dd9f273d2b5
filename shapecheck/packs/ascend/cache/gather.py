"""`torch_npu.npu_gather_pa_kv_cache`. It copies a request for each row of the block table into key and value."""

from jaxtyping import Integer, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.cache import arithmetic
from shapecheck.packs.ascend.cache import gather_checks as shared
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, dtype, not_covered, on_device

NO_REQUESTS = Rule(
    "gather-without-requests",
    "A2 and A3 refuse an empty block table",
    "warning",
    hint="skip the call when there is nothing to copy",
    source="source: ops-transformer 5a46c08, gather_pa_kv_cache_tiling.cpp",
)
WIDE_INDEX = Rule(
    "gather-index-not-portable",
    "on A2 and A3 the kernel reads the block table, the lengths and the offsets as int32",
    "warning",
    hint="cast with .int(); torch.tensor and torch.arange make int64",
    source=shared.KERNEL,
)
SURPLUS = Rule(
    "gather-lengths-without-rows",
    "the block table decides how many requests are copied; further lengths are ignored",
    "warning",
    hint="cut the lengths together with the block table; set is_seq_lens_cumsum if they are cumulative",
    source=shared.KERNEL,
)


def check_index_dtype(indices: Array) -> None:
    require(dtype(indices) in ("int32", "int64"), atb.INDEX_DTYPE)
    if chip() != "950":
        require(dtype(indices) != "int64", WIDE_INDEX)


@contract_for(
    "torch_npu.npu_gather_pa_kv_cache",
    aliases=["torch.ops.npu.npu_gather_pa_kv_cache"],
    renamed={
        "block_table": "block_tables",
        "context_lens": "seq_lens",
        "seq_starts": "seq_offset",
        "cumsum": "is_seq_lens_cumsum",
    },
)
def npu_gather_pa_kv_cache(
    key_cache: Shaped[Array, "..."],
    value_cache: Shaped[Array, "..."],
    block_tables: Integer[Array, "_ _"],
    seq_lens: Integer[Array, "_"],
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    *,
    seq_offset: Integer[Array, "_"] | None = None,
    is_seq_lens_cumsum: bool = False,
) -> None:
    requests = block_tables.shape[0]
    entries = requests + 1 if is_seq_lens_cumsum else requests
    require(on_device(key_cache, value_cache, block_tables, seq_lens), ON_NPU)
    require(on_device(key, value, seq_offset), ON_NPU)
    check_index_dtype(block_tables)
    check_index_dtype(seq_lens)
    require(block_tables.numel() > 0, NO_REQUESTS)
    require(len(seq_lens) >= entries, common.LENGTH_COUNT, stop=True)
    require(len(seq_lens) <= entries, SURPLUS)
    if seq_offset is not None:
        check_index_dtype(seq_offset)
        require(len(seq_offset) >= requests, common.LENGTH_COUNT, stop=True)
    if key.ndim == 2:
        not_covered("caches in the NZ format, whose buffers have two axes")
    shared.check_caches(key_cache, value_cache)
    shared.check_buffer(key, key_cache)
    shared.check_buffer(value, value_cache)
    token_counts = shared.key_lengths(seq_lens, requests, is_seq_lens_cumsum)
    shared.check_rows(key, token_counts)
    shared.check_rows(value, token_counts)
    shared.check_table(block_tables, token_counts, seq_offset, key_cache)


@reference_for("torch_npu.npu_gather_pa_kv_cache")
def compute(
    key_cache: Array,
    value_cache: Array,
    block_tables: Array,
    seq_lens: Array,
    key: Array,
    value: Array,
    seq_offset: Array | None,
    is_seq_lens_cumsum: bool,
) -> None:
    arithmetic.load(key_cache, block_tables, seq_lens, seq_offset, is_seq_lens_cumsum, key)
    arithmetic.load(value_cache, block_tables, seq_lens, seq_offset, is_seq_lens_cumsum, value)
