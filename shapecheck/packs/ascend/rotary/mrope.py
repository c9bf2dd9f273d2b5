"""`torch_npu.npu_mrope`. With sections, each takes its angles from its own row of `positions`."""

from collections.abc import Sequence

from jaxtyping import Float, Integer

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.rotary.rotary_embedding import POSITION_RANGE, TOKEN_COUNT
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.rotary import rotate_by_angle
from shapecheck.vocabulary import Array, dtype, each_between, itemsize, lengths, on_device, tensor

_DOC = sources.DOC + "/torch_npu-npu_mrope.md"

PAIRED = ("interleaved", "interleave")  # The manual has the first spelling, and vllm-ascend 0.35 the second.
MODE = Rule(
    "unknown-mrope-mode",
    'rotary_mode is "half" or "interleaved", and cache_mode "default" or, with three sections, "interleave"',
    hint='the GPT-J style is "interleaved"',
    source=_DOC,
)
SECTIONS = Rule(
    "mrope-sections",
    "three or four sections add up to half the table's width, and positions has a row for each",
    hint="for flat positions pass mrope_section=[0, 0, 0]",
    source=_DOC,
)
WIDTH = Rule(
    "mrope-width",
    "rows are whole heads, the table is no wider than a head, and both fill multiples of 64 bytes",
    hint="view query and key as (tokens, heads * head_size)",
    source=_DOC,
)


@contract_for("torch_npu.npu_mrope", aliases=["torch.ops.npu.npu_mrope"])
def npu_mrope(
    positions: Integer[Array, "..."],
    query: Float[Array, "_ _"],
    key: Float[Array, "_ _"],
    cos_sin_cache: Float[Array, "_ _"],
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> tuple[Array, Array]:
    require(on_device(positions, query, key, cos_sin_cache), ON_NPU)
    require(query.dtype == key.dtype == cos_sin_cache.dtype, common.MIXED_DTYPES)
    require(dtype(positions) in ("int32", "int64"), atb.INDEX_DTYPE)
    require(rotary_mode in ("half", *PAIRED, None), MODE)
    require(cache_mode in ("default", "interleave", None), MODE)
    table_width, multiple = cos_sin_cache.shape[1], 64 // itemsize(query)
    require(0 < table_width <= head_size, WIDTH, stop=True)
    require(head_size % multiple == 0 and table_width % multiple == 0, WIDTH)
    require(query.shape[1] % head_size == 0 and key.shape[1] % head_size == 0, WIDTH)
    if mrope_section is None or sum(mrope_section) == 0:
        require(positions.ndim == 1, SECTIONS, stop=True)
        require(cache_mode != "interleave", MODE)
    else:
        require(positions.ndim == 2 and len(mrope_section) in (3, 4), SECTIONS, stop=True)
        require(positions.shape[0] == len(mrope_section) and 2 * sum(mrope_section) == table_width, SECTIONS)
        require(cache_mode != "interleave" or len(mrope_section) == 3, MODE)
    require(positions.shape[-1] == query.shape[0] and key.shape[0] == query.shape[0], TOKEN_COUNT)
    flat_positions = lengths(positions) if positions.ndim == 1 else lengths(positions.flatten())
    require(each_between(flat_positions, 0, cos_sin_cache.shape[0] - 1), POSITION_RANGE)
    return tensor(query.shape, query.dtype), tensor(key.shape, key.dtype)


@reference_for("torch_npu.npu_mrope")
def compute(
    positions: Array,
    query: Array,
    key: Array,
    cos_sin_cache: Array,
    head_size: int,
    mrope_section: Sequence[int] | None,
    rotary_mode: str | None,
    cache_mode: str | None,
) -> tuple[Array, Array]:
    import torch

    angles = cos_sin_cache[positions.long()]
    if mrope_section and sum(mrope_section):
        owners = [row for row, size in enumerate(mrope_section) for _ in range(size)]
        if cache_mode == "interleave":
            owners = [at % 3 if at < 3 * mrope_section[at % 3] else 0 for at in range(len(owners))]
        angles = torch.stack([angles[row, :, at] for at, row in enumerate(owners * 2)], 1)
    cos, sin = angles[:, None].chunk(2, -1)

    def turned(x: Array) -> Array:
        heads = x.unflatten(1, (x.shape[1] // head_size, head_size))
        return rotate_by_angle(heads, cos, sin, rotary_mode in PAIRED).flatten(1)

    return turned(query), turned(key)
