"""`torch_npu.npu_scatter_pa_kv_cache`. Releases that lack `cache_mode` always use its default, the NZ form."""

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.cache import arithmetic
from shapecheck.packs.ascend.cache.reshape_and_cache import DTYPES, SLOT_COUNT, check_slots
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, dtype, itemsize, lengths, not_covered, on_device

_TILING = "source: ops-transformer c7edb7a, scatter_pa_kv_cache_tiling.cpp"

MODE = Rule(
    "unknown-cache-mode",
    'cache_mode is "PA_NZ", "Norm" or None',
    hint='pass "Norm" for a (blocks, block_size, heads, width) cache',
    source=_TILING,
)
CACHE_SHAPE = Rule(
    "cache-shape-for-mode",
    'in "Norm" mode a cache is (blocks, block_size, heads, width); in "PA_NZ" mode, the default, it is '
    "(blocks, heads * width / c, block_size, c) or (blocks, heads, width / c, block_size, c), "
    "where c items fill 32 bytes",
    hint="pass the cache_mode that fits the cache, or view the cache to fit the mode",
    source=_TILING,
)
PLAIN_CACHE = Rule(
    "plain-cache-in-nz-mode",
    'the cache is (blocks, block_size, heads, width), which A2 and A3 refuse in the default mode, "PA_NZ"',
    "warning",
    hint='pass cache_mode="Norm"',
    source=_TILING + "; vllm-ascend once made this call on Ascend 950",
)
DTYPE = Rule(
    "cache-dtype-not-portable",
    "A2 and A3 take only float16, bfloat16 and int8 caches",
    "warning",
    hint='on Ascend 950, set versions = {chip = "950"}',
    source=_TILING,
)
SURPLUS_SLOTS = Rule(
    "slots-without-rows",
    "the kernel is documented for exactly one slot per row of key",
    "warning",
    hint="slice slot_mapping as key is sliced",
    source="doc: Ascend/op-plugin 517f2e7, torch_npu-npu_scatter_pa_kv_cache.md",
)


def check_cache(rows: Array, cache: Array, is_nz: bool) -> None:
    require(rows.dtype == cache.dtype, common.MIXED_DTYPES, stop=True)
    if chip() != "950":
        require(dtype(rows) in DTYPES, DTYPE)
    if not is_nz:
        require(cache.shape[2:] == rows.shape[1:], CACHE_SHAPE, stop=True)
        return
    require(cache.ndim in (4, 5), CACHE_SHAPE, stop=True)
    items_in_32_bytes = 32 // itemsize(cache)
    require(cache.shape[-1] == items_in_32_bytes, CACHE_SHAPE, stop=True)
    head_width = rows.shape[2]
    require(head_width % items_in_32_bytes == 0, CACHE_SHAPE, stop=True)
    if cache.ndim == 4:
        require(cache.shape[1] * cache.shape[3] == rows.shape[1] * head_width, CACHE_SHAPE, stop=True)
    else:
        require(cache.shape[1] == rows.shape[1], CACHE_SHAPE, stop=True)
        require(cache.shape[2] * cache.shape[4] == head_width, CACHE_SHAPE, stop=True)


@contract_for(
    "torch_npu.npu_scatter_pa_kv_cache",
    aliases=["torch.ops.npu.npu_scatter_pa_kv_cache"],
    renamed={"slot_indices": "slot_mapping"},
)
def npu_scatter_pa_kv_cache(
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    key_cache: Shaped[Array, "..."],
    value_cache: Shaped[Array, "..."],
    slot_mapping: Shaped[Array, "..."],
    *,
    compress_lens: Array | None = None,
    compress_seq_offsets: Array | None = None,
    seq_lens: Array | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    require(chip() != "310P", shared.CHIP)
    require(cache_mode in ("PA_NZ", "Norm", "", None), MODE, stop=True)
    require(dtype(slot_mapping) in ("int32", "int64"), atb.INDEX_DTYPE, stop=True)
    if compress_lens is not None or seq_lens is not None:
        not_covered("compressed caches")
    if value_cache.ndim == 0 or value_cache.numel() == 0:
        not_covered("a key cache without a value cache")
    require(key.ndim == 3 and value.ndim == 3 and slot_mapping.ndim == 1, common.RANK, stop=True)
    require(on_device(key, value, key_cache, value_cache, slot_mapping), ON_NPU)
    require(key.shape[:2] == value.shape[:2], common.KEY_VALUE, stop=True)
    require(len(slot_mapping) >= key.shape[0], SLOT_COUNT)
    require(len(slot_mapping) <= key.shape[0], SURPLUS_SLOTS)

    is_nz = cache_mode == "PA_NZ"
    only_plain = key_cache.shape[2:] == key.shape[1:] and key_cache.shape[3] * itemsize(key_cache) != 32
    if is_nz and only_plain and chip() not in ("A2", "A3"):
        require(cache_mode != "PA_NZ", PLAIN_CACHE)
        is_nz = False
    check_cache(key, key_cache, is_nz)
    check_cache(value, value_cache, is_nz)
    slot_axis = -2 if is_nz else 1
    require(key_cache.shape[0] == value_cache.shape[0], common.KEY_VALUE)
    require(key_cache.shape[slot_axis] == value_cache.shape[slot_axis], common.KEY_VALUE)
    check_slots(lengths(slot_mapping)[: key.shape[0]], key_cache.shape[0], key_cache.shape[slot_axis])
    if compress_seq_offsets is not None:
        skip("compress_seq_offsets")


@reference_for("torch_npu.npu_scatter_pa_kv_cache")
def compute(
    key: Array, value: Array, key_cache: Array, value_cache: Array, slot_mapping: Array, cache_mode: str | None
) -> None:
    is_fractal = cache_mode == "PA_NZ" and key_cache.shape[-1] * key_cache.element_size() == 32
    arithmetic.write(key_cache, slot_mapping, key, is_fractal)
    if value_cache.ndim and value_cache.numel():
        arithmetic.write(value_cache, slot_mapping, value, is_fractal)
