"""vllm-ascend's `kv_compress_epilog`, which writes keys into Ascend 950's 8-bit cache.

A cached row holds the key's last 64 elements in bfloat16, the others in 8 bits, a power of two for each group of those,
and zeros up to a multiple of 128 bytes.
"""

from jaxtyping import BFloat16, Int, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.attention.checks import CHIP
from shapecheck.packs.ascend.cache.reshape_and_cache import SLOT_RANGE, check_slots
from shapecheck.packs.ascend.compressed import checks
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, dtype, each_at_least, lengths, not_covered, on_device

NAME = "torch.ops._C_ascend.kv_compress_epilog"
ROTARY = 64
POWERS_OF_TWO = 2
BY_ROW = 1

ROOM = Rule(
    "quantised-slot-too-narrow",
    "each slot holds a quantised key and its scales",
    hint="a 512-wide key takes 640 bytes, and a 128-wide key of the indexer 132",
    source=checks.CSRC + "attention/kv_compress_epilog and indexer_compress_epilog_v2",
    messages=("cache row width must be at least", "must be >= layout=1 row width"),
)


def row_bytes(width: int, group: int, scale_bytes: int) -> int:
    groups = (width - ROTARY + group - 1) // group
    return (width + ROTARY + groups * scale_bytes + 127) // 128 * 128


@contract_for(NAME)
def kv_compress_epilog(
    kv_compress_cache: Shaped[Array, "_ ... _"],
    x: BFloat16[Array, "rows width"],
    slot_mapping: Int[Array, "rows"],
    quant_group_size: int,
    quant_mode: int,
    round_scale_flag: bool,
    layout: int,
) -> None:
    require(chip() in (None, "950"), CHIP)
    require(on_device(kv_compress_cache, x, slot_mapping), ON_NPU)
    require(x.numel() > 0, checks.EMPTY)
    require(dtype(kv_compress_cache) in ("float8_e4m3fn", "float8_e5m2"), common.INPUT_DTYPE)
    require(dtype(slot_mapping) in ("int32", "int64"), atb.INDEX_DTYPE)
    require(kv_compress_cache.ndim != 4 or kv_compress_cache.shape[2] == 1, checks.HEADS)
    require(x.shape[1] > ROTARY, common.HEAD_SIZE)
    require(quant_mode != POWERS_OF_TWO or quant_group_size in (64, 128), checks.OPTION, stop=True)
    if layout != BY_ROW:
        not_covered("a cache that keeps each block's scales together")
    if quant_mode == POWERS_OF_TWO:
        bytes_needed = row_bytes(x.shape[1], quant_group_size, 1)
    else:
        bytes_needed = row_bytes(x.shape[1], 128, 4)
    require(kv_compress_cache.shape[-1] >= bytes_needed, ROOM)
    require(kv_compress_cache.stride(-1) == 1, checks.STRIDED)
    # A slot indexes the first axis, and only -1 marks padding.
    require(each_at_least(slot_mapping, -1), SLOT_RANGE)
    check_slots(lengths(slot_mapping), kv_compress_cache.shape[0], 1)


def decode(rows: Array, width: int, group: int = 64) -> Array:
    """Cached rows as bfloat16 keys."""
    import torch

    plain = width - ROTARY
    rotary, values, powers = (part.contiguous() for part in rows.tensor_split([2 * ROTARY, 2 * ROTARY + plain], -1))
    scales = (powers.view(torch.uint8).float() - 127).exp2().repeat_interleave(group, -1)[..., :plain]
    return torch.cat([(values.float() * scales).bfloat16(), rotary.view(torch.uint8).view(torch.bfloat16)], -1)


@reference_for(NAME)
def compute(
    kv_compress_cache: Array,
    x: Array,
    slot_mapping: Array,
    quant_group_size: int,
    quant_mode: int,
    round_scale_flag: bool,
    layout: int,
) -> None:
    import torch
    from torch.nn.functional import pad

    if quant_mode != POWERS_OF_TWO or not round_scale_flag or layout != BY_ROW:
        raise not_modelled("kv_compress_epilog with scales that are not powers of two, or are kept by block")
    plain, highest = x.shape[1] - ROTARY, torch.finfo(kv_compress_cache.dtype).max
    groups = pad(x[:, :plain].float(), (0, -plain % quant_group_size)).unflatten(1, (-1, quant_group_size))
    powers = (groups.abs().amax(2).clamp(min=1e-4) / highest).frexp().exponent
    values = (groups / powers.float().exp2()[..., None]).flatten(1)[:, :plain].to(kv_compress_cache.dtype)
    parts = x[:, plain:].contiguous().view(torch.uint8), values.view(torch.uint8), (powers + 127).to(torch.uint8)
    rows = pad(torch.cat(parts, 1), (0, -sum(part.shape[1] for part in parts) % 128))
    slots = kv_compress_cache.as_strided(
        (len(kv_compress_cache), 1, rows.shape[1]), (kv_compress_cache.stride(0), 1, 1)
    )
    paging.write(slots, slot_mapping, rows)
