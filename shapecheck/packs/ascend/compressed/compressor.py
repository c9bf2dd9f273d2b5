"""vllm-ascend's `compressor`, which pools each group of `cmp_ratio` tokens into one key.

`state_cache` keeps each token's projection and then its gate, for groups that a later step completes. With `coff=2`
both are two heads wide: the first half is pooled into the next group's key, and the second into that of its own.
"""

from jaxtyping import Float, Float32, Int32

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention.checks import CHIP
from shapecheck.packs.ascend.compressed import checks
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import layers, paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import unwritten
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.packs.common.rotary import rotate
from shapecheck.vocabulary import (
    Array,
    chip,
    differences,
    dtype,
    each_at_least,
    lengths,
    not_covered,
    on_device,
    tensor,
)

NAME = "torch.ops._C_ascend.compressor"
RATIOS = (2, 4, 8, 16, 32, 64, 128)
PAGED, RING = 1, 2

_SOURCE = checks.CSRC + "attention/compressor/"

HIDDEN_SIZE = Rule(
    "compressor-hidden-size",
    "the hidden size is a multiple of 512, from 1024 to 10240",
    hint="pad x and both weights with zeros",
    source=_SOURCE + "op_host",
    messages=("hiddenSize should be whthin [1k, 10k] and be 512-aligned",),
)
ANGLES = Rule(
    "compressor-angle-rows",
    "the angles have exactly min(tokens, tokens // ratio + requests) rows",
    hint="count the rows of x, and every request of cu_seqlens, padding included",
    source=_SOURCE + "op_host",
)
LOST_STATE = Rule(
    "compressor-state-lost",
    "a group needs earlier tokens whose state is in block 0, which the kernel never writes",
    "warning",
    hint="keep the blocks of the last coff * cmp_ratio tokens; only a dummy batch can do without them",
    source=_SOURCE + "op_kernel/arch32/compressor_block_vec_perf.h",
)


def earliest(start: int, ratio: int, coff: int) -> int:
    """The first token that is pooled into the group of token `start`."""
    return max((start // ratio - coff + 1) * ratio, 0)


def check_earlier(table: Array, request: int, start: int, ratio: int, coff: int, block_size: int) -> None:
    first = earliest(start, ratio, coff)
    if first < start:
        blocks_read = lengths(table[request, first // block_size : (start - 1) // block_size + 1])
        require(each_at_least(blocks_read, 1), LOST_STATE)


def check_state(state_cache: Array, table: Array, cu_seqlens: Array, start_pos: Array, ratio: int, coff: int) -> None:
    blocks, block_size, _ = state_cache.shape
    steps = list(zip(lengths(start_pos), differences(cu_seqlens), strict=True))
    start_positions = [start if count else 0 for start, count in steps]
    require(each_at_least(start_positions, 0), common.NEGATIVE_LENGTH, stop=True)
    common.check_blocks(table, [start + count if count else 0 for start, count in steps], block_size, blocks)
    for request, start in enumerate(lengths(start_pos)):
        if start % ratio + steps[request][1] >= ratio:
            check_earlier(table, request, start, ratio, coff, block_size)


def check_packed(
    x: Array,
    state_cache: Array,
    rope_sin: Array,
    state_block_table: Array,
    cu_seqlens: Array,
    start_pos: Array | None,
    cmp_ratio: int,
    coff: int,
) -> None:
    require(cu_seqlens is not None, checks.MISSING, stop=True)
    require(state_block_table.ndim == 2, common.RANK, stop=True)
    requests = len(cu_seqlens) - 1
    require(state_block_table.shape[0] == requests, common.TABLE_ROWS, stop=True)
    require(rope_sin.shape[0] == min(x.shape[0], x.shape[0] // cmp_ratio + requests), ANGLES)
    require(x.shape[0] == 0 or (state_cache.numel() > 0 and state_block_table.numel() > 0), checks.EMPTY, stop=True)
    checks.check_offsets(cu_seqlens, x.shape[0])
    if start_pos is None:
        common.check_blocks(state_block_table, differences(cu_seqlens), state_cache.shape[1], state_cache.shape[0])
    else:
        require(len(start_pos) == requests, common.LENGTH_COUNT, stop=True)
        check_state(state_cache, state_block_table, cu_seqlens, start_pos, cmp_ratio, coff)


@contract_for(NAME)
def compressor(
    x: Float[Array, "... hidden"],
    wkv: Float[Array, "projected hidden"],
    wgate: Float[Array, "projected hidden"],
    state_cache: Float32[Array, "_ _ _"],
    ape: Float32[Array, "_ projected"],
    norm_weight: Float[Array, "head"],
    rope_sin: Float[Array, "*groups angles"],
    rope_cos: Float[Array, "*groups angles"],
    state_block_table: Int32[Array, "..."] | None,
    cu_seqlens: Int32[Array, "_"] | None,
    seqused: Int32[Array, "requests"] | None,
    start_pos: Int32[Array, "requests"] | None,
    rope_head_dim: int,
    cmp_ratio: int,
    coff: int,
    norm_eps: float,
    rotary_mode: int,
    cache_mode: int,
) -> Array:
    require(x.ndim in (2, 3) and rope_sin.ndim == x.ndim, common.RANK, stop=True)
    require(on_device(x, wkv, wgate, state_cache), ON_NPU)
    require(on_device(ape, norm_weight, rope_sin, rope_cos), ON_NPU)
    require(on_device(state_block_table, cu_seqlens, seqused, start_pos), ON_NPU)
    require(dtype(x) in common.HALF, common.INPUT_DTYPE)
    require(wkv.dtype == x.dtype and wgate.dtype == x.dtype and rope_sin.dtype == rope_cos.dtype, common.MIXED_DTYPES)
    if chip() == "950":
        require(dtype(norm_weight) == "float32" and dtype(rope_sin) == "float32", common.INPUT_DTYPE)
    else:
        require(dtype(rope_sin) in (dtype(x), "float32"), common.MIXED_DTYPES)
        require(dtype(norm_weight) in (dtype(x), "float32"), common.MIXED_DTYPES)
    if chip() in ("A2", "A3"):
        require(norm_weight.dtype == x.dtype, common.MIXED_DTYPES)
        require(cache_mode != RING, CHIP)
    require(cmp_ratio in RATIOS and coff in (1, 2), checks.OPTION, stop=True)
    require(rope_head_dim == 64 and rotary_mode in (1, 2) and cache_mode in (PAGED, RING), checks.OPTION)
    require(len(norm_weight) in (128, 512), common.HEAD_SIZE)
    require(1024 <= x.shape[-1] <= 10240 and x.shape[-1] % 512 == 0, HIDDEN_SIZE)
    require(wkv.shape[0] == coff * len(norm_weight), checks.SHAPE)
    require(state_cache.shape[2] == 2 * wkv.shape[0], checks.SHAPE)
    require(ape.shape[0] == cmp_ratio, checks.SHAPE)
    require(rope_sin.shape[-1] == rope_head_dim, checks.SHAPE)
    checks.check_page(state_cache)
    require(state_block_table is not None, checks.MISSING, stop=True)
    if x.ndim == 3 or cache_mode == RING or seqused is not None:
        not_covered("a batch axis, a ring of states, and seqused")
    check_packed(x, state_cache, rope_sin, state_block_table, cu_seqlens, start_pos, cmp_ratio, coff)
    return tensor((rope_sin.shape[0], len(norm_weight)), x.dtype)


def pool(states: Array, ratio: int, coff: int, is_first: bool) -> Array:
    """A key for each whole group. With an overlap, the first only serves the next, unless it opens the request."""
    import torch

    whole = states[: len(states) // ratio * ratio]
    values, gates = whole.unflatten(0, (len(whole) // ratio, ratio)).chunk(2, -1)
    if coff == 2:
        values, gates = (
            torch.cat([torch.cat([torch.full_like(early[:1], nothing), early[:-1]]), late], 1)[0 if is_first else 1 :]
            for (early, late), nothing in ((values.chunk(2, -1), 0), (gates.chunk(2, -1), -torch.inf))
        )
    return (gates.softmax(1) * values).sum(1)


@reference_for(NAME, ignored=["rope_head_dim"])
def compute(
    x: Array,
    wkv: Array,
    wgate: Array,
    state_cache: Array,
    ape: Array,
    norm_weight: Array,
    rope_sin: Array,
    rope_cos: Array,
    state_block_table: Array,
    cu_seqlens: Array,
    seqused: Array | None,
    start_pos: Array | None,
    cmp_ratio: int,
    coff: int,
    norm_eps: float,
    rotary_mode: int,
    cache_mode: int,
) -> Array:
    import torch

    if x.ndim == 3 or cache_mode == RING or seqused is not None:
        raise not_modelled("a compressor with a batch axis, a ring of states or seqused")
    projected = torch.cat([x.float() @ weight.float().T for weight in (wkv, wgate)], 1)
    starts = [0] * len(state_block_table) if start_pos is None else paging.integers(start_pos)
    block_size, pooled = state_cache.shape[1], [ape.new_empty(0, len(norm_weight))]
    for rows, start, table_row in zip(
        paging.between(paging.integers(cu_seqlens)), starts, state_block_table.long(), strict=True
    ):
        states = projected[rows]
        places = torch.arange(start, start + len(states))
        states[:, len(wkv) :] += ape[places % cmp_ratio]
        if start % cmp_ratio + len(states) >= cmp_ratio:
            first = earliest(start, cmp_ratio, coff)
            earlier = paging.read(state_cache, table_row, start - first, 1, first)[:, 0]
            pooled.append(pool(torch.cat([earlier, states]), cmp_ratio, coff, start < cmp_ratio))
        blocks = table_row[places // block_size]
        paging.write(state_cache, torch.where(blocks == 0, -1, blocks * block_size + places % block_size), states)
    keys = layers.rms_norm(torch.cat(pooled), norm_weight, norm_eps)[0]
    turning = keys[:, -rope_sin.shape[1] :]
    style = "half" if rotary_mode == 1 else "interleave"
    turning.copy_(rotate(turning, rope_cos[: len(keys)], rope_sin[: len(keys)], style))
    return torch.cat([keys.to(x.dtype), unwritten(x, len(rope_sin) - len(keys), len(norm_weight))])
