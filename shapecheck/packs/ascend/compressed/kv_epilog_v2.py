"""vllm-ascend's `kv_compress_epilog_v2`, which writes DeepSeek-V4.1's keys into Ascend 950's 8-bit and 4-bit caches.

A cached row holds the whole key in narrow floats, and then a bfloat16 scale for each group.
"""

from jaxtyping import BFloat16, Int, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.attention.checks import CHIP
from shapecheck.packs.ascend.cache.reshape_and_cache import SLOT_REPEATED
from shapecheck.packs.ascend.compressed import checks, kv_epilog
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import formats
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, contiguous, distinct, dtype, each_at_most, on_device

NAME = "torch.ops._C_ascend.kv_compress_epilog_v2"
FP8_MODE, FP4_MODE = "mxfp8_bf16", "mxfp4_bf16"

_SOURCE = (
    "source: vllm-ascend 3411ec47cc and 47a59b193c, the binding and tiling in csrc/attention/kv_compress_epilog_v2"
)

MODE = Rule(
    "packed-cache-mode",
    '"mxfp8_bf16" takes groups of 32 and a float8 cache, "mxfp4_bf16" groups of 16 or 32 and a uint8 cache; '
    "a key is whole groups, and x_scale is 1",
    hint="view the cache in the mode's dtype",
    source=_SOURCE,
    messages=(
        "quant_mode should be one of [mxfp8_bf16, mxfp4_bf16]",
        "invalid quant_mode and quant_group_size combination",
        "x last dimension must be divisible by quant_group_size",
        "x_scale is reserved and must be 1.0",
        "cache dtype does not match quant_mode",
    ),
)
STRIDED = Rule(
    "packed-cache-strides",
    "the keys, the slots and a flat cache are contiguous; a paged cache's blocks lie a multiple of 32 bytes apart",
    hint="call .contiguous() on the keys and the slots, and pad each page at its end",
    source=_SOURCE,
    messages=(
        "x and slot_mapping must be contiguous",
        "2D cache must remain contiguous",
        "4D cache last dimension must be contiguous",
        "block_stride must be >= block_size*cache_col",
    ),
)
DROPPED = Rule(
    "slot-dropped",
    "the kernel passes over a slot beyond the cache, so that key is lost",
    "warning",
    hint="compute slots with the cache's own block size, and give padding rows -1",
    source="doc: vllm-ascend 2f6d93301a, csrc/attention/kv_compress_epilog_v2/README.md",
)


@contract_for(NAME)
def kv_compress_epilog_v2(
    cache: Shaped[Array, "..."],
    x: BFloat16[Array, "rows width"],
    slot_mapping: Int[Array, "rows"],
    *,
    quant_group_size: int = 32,
    quant_mode: str = FP8_MODE,
    round_scale: bool = True,
    x_scale: float = 1.0,
) -> None:
    require(chip() in (None, "950"), CHIP)
    require(on_device(cache, x, slot_mapping), ON_NPU)
    require(cache.ndim in (2, 4), common.RANK, stop=True)
    require(x.numel() > 0 and cache.numel() > 0, checks.EMPTY)
    require(x.shape[1] <= 8192, common.HEAD_SIZE)
    require(dtype(slot_mapping) in ("int32", "int64"), atb.INDEX_DTYPE)
    require(contiguous(x) and contiguous(slot_mapping), STRIDED)
    mode = quant_mode.strip().lower()
    require(mode in (FP8_MODE, FP4_MODE), MODE, stop=True)
    require(quant_group_size == 32 or (mode == FP4_MODE and quant_group_size == 16), MODE, stop=True)
    require(x.shape[1] % quant_group_size == 0 and x_scale == 1, MODE)
    require(dtype(cache) in formats.FP8 if mode == FP8_MODE else dtype(cache) == "uint8", MODE)
    key_bytes = (x.shape[1] if mode == FP8_MODE else x.shape[1] // 2) + 2 * (x.shape[1] // quant_group_size)
    if cache.ndim == 2:
        require(contiguous(cache), STRIDED)
        require(cache.shape[1] >= formats.blocks(key_bytes, 32) * 32, kv_epilog.ROOM)
        slots = cache.shape[0]
    else:
        require(cache.shape[2] == 1, checks.HEADS)
        require(cache.shape[3] >= key_bytes, kv_epilog.ROOM)
        require(cache.stride(3) == 1 and cache.stride(0) % 32 == 0, STRIDED)
        slots = cache.shape[0] * cache.shape[1]
    require(each_at_most(slot_mapping, slots - 1), DROPPED)
    require(distinct(slot_mapping), SLOT_REPEATED)


@reference_for(NAME)
def compute(
    cache: Array, x: Array, slot_mapping: Array, quant_group_size: int, quant_mode: str, round_scale: bool
) -> None:
    import torch
    from torch.nn.functional import pad

    groups = x.float().unflatten(1, (-1, quant_group_size))
    peaks = groups.abs().amax(2, keepdim=True)
    if quant_mode.strip().lower() == FP8_MODE:
        scales = peaks.clamp(min=1e-4) / formats.LARGEST[dtype(cache)]
        scales = scales.log2().ceil().exp2() if round_scale else scales
        values = formats.encode((groups / scales).flatten(1), dtype(cache))
    elif quant_group_size == 16:
        scales = peaks.log2().floor().exp2() / 4
        values = formats.encode((groups / scales).flatten(1), formats.FP4)
    else:
        raise not_modelled(f"{FP4_MODE} in groups of 32")
    rows = torch.cat([values.view(torch.uint8), scales.flatten(1).bfloat16().view(torch.uint8)], 1)
    if cache.ndim == 2:
        rows = pad(rows, (0, -rows.shape[1] % 32))
    # Within a block the rows follow one another without a gap, however wide the last axis is.
    shape = (len(cache), cache.shape[1] if cache.ndim == 4 else 1, rows.shape[1])
    pages = cache.view(torch.uint8).as_strided(shape, (cache.stride(0), shape[2], 1))
    paging.write(pages, slot_mapping.where(slot_mapping < shape[0] * shape[1], -1), rows)
