"""`torch_npu._npu_reshape_and_cache`. It skips rows whose slot is negative."""

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend import sources, storage
from shapecheck.packs.ascend.cache import arithmetic
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, contiguous, dtype, each_at_most, lengths

DTYPES = ("float16", "bfloat16", "int8")
NZ_WIDTHS = (16, 32)

NO_ROWS = Rule(
    "nothing-to-cache",
    "the kernel refuses a key without rows",
    hint="skip the call when the batch has no new tokens",
    source=sources.ATB,
)
SLOT_COUNT = Rule(
    "one-slot-per-row",
    "each row of key needs exactly one slot",
    hint="slice key, value and the slots to the same tokens, or pad the slots with -1",
    source=sources.ATB,
    messages=("561002", "numTokens should be same", "Index's shape size must equal with"),
)
SLOT_RANGE = Rule(
    "slot-beyond-cache",
    "the kernel would write outside the cache",
    hint="compute slots with the cache's own block size, and give padding rows -1",
    source=sources.INFERRED,
)
SLOT_REPEATED = Rule(
    "slot-written-twice",
    "rows that share a slot overwrite each other",
    "warning",
    hint="give padding rows the slot -1",
    source="inferred: harmless only where padding points at a spare block",
)


def check_cache(rows: Array, cache: Array, is_nz: bool) -> None:
    if is_nz:
        require(cache.shape[3] in NZ_WIDTHS, atb.CACHE_SHAPE, stop=True)
        require(cache.shape[1] * cache.shape[3] == rows.shape[1] * rows.shape[2], atb.CACHE_SHAPE, stop=True)
        storage.check_nz(cache)
    else:
        require(cache.shape[2:] == rows.shape[1:], atb.CACHE_SHAPE, stop=True)
    require(dtype(rows) in DTYPES, common.INPUT_DTYPE)
    require(rows.dtype == cache.dtype, common.MIXED_DTYPES)
    require(contiguous(cache), atb.WRITTEN_STRIDED)


def check_slots(slots: list[int], blocks: int, block_size: int) -> None:
    last_slot = blocks * block_size - 1
    require(each_at_most(slots, last_slot), SLOT_RANGE)
    written_slots = [slot for slot in slots if slot >= 0]
    distinct_slots = len(set(written_slots))
    require(len(written_slots) == distinct_slots, SLOT_REPEATED)


@contract_for(
    "torch_npu._npu_reshape_and_cache",
    aliases=["torch.ops.atb._npu_reshape_and_cache"],
    renamed={"slot_mapping": "slot_indices"},
)
def npu_reshape_and_cache(
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    key_cache: Shaped[Array, "..."],
    value_cache: Shaped[Array, "..."],
    slot_indices: Int32[Array, "slots"],
) -> None:
    require(key.ndim == 3 and value.ndim == 3, common.RANK, stop=True)
    require(key_cache.ndim == 4 and value_cache.ndim == 4, common.RANK, stop=True)
    require(key.shape[:2] == value.shape[:2], common.KEY_VALUE, stop=True)
    require(key.shape[0] > 0, NO_ROWS)
    require(len(slot_indices) == key.shape[0], SLOT_COUNT)

    # The kernel goes by the storage format, which only a tensor on the device has, so the shape stands in.
    fits_plain = key_cache.shape[2:] == key.shape[1:] and value_cache.shape[2:] == value.shape[1:]
    is_nz = chip() == "310P" or (key_cache.shape[3] in NZ_WIDTHS and not fits_plain)
    check_cache(key, key_cache, is_nz)
    check_cache(value, value_cache, is_nz)
    if not is_nz:
        require(key.dtype == value.dtype, common.MIXED_DTYPES)
    slot_axis = 2 if is_nz else 1
    require(key_cache.shape[0] == value_cache.shape[0], common.KEY_VALUE)
    require(key_cache.shape[slot_axis] == value_cache.shape[slot_axis], common.KEY_VALUE)
    check_slots(lengths(slot_indices), key_cache.shape[0], key_cache.shape[slot_axis])
    if chip() == "950":
        skip("the limits of Ascend 950 on head, block and rotary widths")


@reference_for("torch_npu._npu_reshape_and_cache")
def compute(key: Array, value: Array, key_cache: Array, value_cache: Array, slot_indices: Array) -> None:
    is_fractal = key_cache.shape[2:] != key.shape[1:] or value_cache.shape[2:] != value.shape[1:]
    arithmetic.write(key_cache, slot_indices, key, is_fractal)
    arithmetic.write(value_cache, slot_indices, value, is_fractal)
