"""`torch_npu.npu_kv_rmsnorm_rope_cache`. It normalises the latent, rotates the rest, and writes each to its cache."""

from jaxtyping import Int64, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.cache.reshape_and_cache import SLOT_COUNT, SLOT_RANGE, check_slots
from shapecheck.packs.ascend.mla import caching
from shapecheck.packs.ascend.mla import checks as shared
from shapecheck.packs.ascend.mla.interleave_rope import rotate_pairs
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant.checks import PARAMETER_DTYPE, PARAMETER_SHAPE
from shapecheck.packs.common import layers
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import unwritten
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, dtype, each_at_most, itemsize, lengths, not_covered, on_device, tensor

NAME = "torch_npu.npu_kv_rmsnorm_rope_cache"
BY_TOKEN = ("PA", "PA_BNSD", "PA_NZ")

ROW = Rule(
    "latent-row-shape",
    "kv is (batch, 1, tokens, width), and a row is the latent followed by the rotated part",
    hint="view kv with one head; gamma gives the latent's width, and cos that of the rest",
    source="doc: Ascend/op-plugin 517f2e7, torch_npu-npu_kv_rmsnorm_rope_cache.md",
    messages=("561002", "kv shape is invalid", "gamma shape is invalid", "The N axis of input kv should be 1"),
)
UNPAGED = Rule(
    "unpaged-latent-cache",
    'in "Norm" mode, the default, a cache is (batch, 1, places, width), and only Ascend 950 quantises it',
    hint='for a cache of (blocks, block_size, 1, width), pass cache_mode="PA"',
    source="source: ops-transformer f40dcc4, kv_rms_norm_rope_cache_base_tiling.cpp; " + ROW.source,
    messages=("561002", "CacheMode::Norm do not support quant", "In CacheMode::Norm, the product of the B and N"),
)
ONE_SCALE = Rule(
    "latent-cache-one-scale",
    "A2 and A3 want a scale for each channel of a quantised cache, not one for all",
    "warning",
    hint='repeat the scale to the width of the cache; on Ascend 950, set versions = {chip = "950"}',
    source="source: ops-transformer 4b68592, kv_rms_norm_rope_cache_ds_tiling.cpp; vllm-ascend's calls on 950",
    messages=("561002", "quant scale shape check failed"),
)
OFFSETS = Rule(
    "latent-cache-offsets",
    "the manual does not yet allow offsets, and without its scale an offset has no effect",
    "warning",
    hint="quantise the cache symmetrically",
    source=ROW.source,
)


def check_quantiser(scale: Array | None, offset: Array | None, width: int) -> None:
    if scale is not None:
        require(dtype(scale) == "float32", PARAMETER_DTYPE)
        if chip() in (None, "950") and scale.numel() == 1:
            require(scale.numel() == width or chip() == "950", ONE_SCALE)
        else:
            require(scale.shape in ((width,), (1, width)), PARAMETER_SHAPE)
    if offset is not None:
        require(offset is None or (scale is not None and chip() == "950"), OFFSETS)
        require(dtype(offset) == "float32", PARAMETER_DTYPE)
        require(offset.numel() in (1, width), PARAMETER_SHAPE)


def check_unpaged(cache: Array, width: int, kv: Array, scale: Array | None) -> None:
    require(cache.ndim == 4 and cache.shape[3] == width, UNPAGED, stop=True)
    require(cache.shape[1] == 1, UNPAGED, stop=True)
    require(cache.shape[0] >= kv.shape[0] and cache.shape[2] >= kv.shape[2], UNPAGED)
    if scale is None:
        require(cache.dtype == kv.dtype, common.MIXED_DTYPES)
    else:
        require(scale is None or chip() == "950", UNPAGED)


@contract_for(NAME, aliases=["torch.ops.npu.npu_kv_rmsnorm_rope_cache"])
def npu_kv_rmsnorm_rope_cache(
    kv: Shaped[Array, "_ _ _ _"],
    gamma: Shaped[Array, "_"],
    cos: Shaped[Array, "_ _ _ _"],
    sin: Shaped[Array, "_ _ _ _"],
    index: Int64[Array, "..."],
    k_cache: Shaped[Array, "..."],
    ckv_cache: Shaped[Array, "..."],
    *,
    k_rope_scale: Array | None = None,
    c_kv_scale: Array | None = None,
    k_rope_offset: Array | None = None,
    c_kv_offset: Array | None = None,
    v: Array | None = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Array, Array, Array, Array]:
    require(on_device(kv, gamma, cos, sin, index), ON_NPU)
    require(on_device(k_cache, ckv_cache, k_rope_scale, c_kv_scale), ON_NPU)
    require(cache_mode in (*BY_TOKEN, "Norm", "PA_BLK_BNSD", "PA_BLK_NZ"), shared.MODE, stop=True)
    if v is not None:
        require(kv.shape[1] in (1, 2, 4, 8), ROW)
        require(v.ndim == 4 and v.shape[:3] == kv.shape[:3], common.KEY_VALUE)
        not_covered("a separate value")
    shared.check_angles(kv, cos, sin)
    latent_width, rotated_width = gamma.shape[0], cos.shape[3]
    require(kv.shape[1] == 1 and kv.shape[3] == latent_width + rotated_width, ROW)
    require(gamma.dtype == kv.dtype, common.MIXED_DTYPES)
    if chip() != "950":
        require(latent_width == 512, shared.WIDTH)
    check_quantiser(k_rope_scale, k_rope_offset, rotated_width)
    check_quantiser(c_kv_scale, c_kv_offset, latent_width)
    if cache_mode == "Norm":
        check_unpaged(k_cache, rotated_width, kv, k_rope_scale)
        check_unpaged(ckv_cache, latent_width, kv, c_kv_scale)
        require(k_cache.shape[2] == ckv_cache.shape[2], common.KEY_VALUE)
        require(index.numel() == kv.shape[0] * kv.shape[2], SLOT_COUNT)
        last_place = k_cache.shape[2] - 1
        require(each_at_most(lengths(index.flatten()), last_place), SLOT_RANGE)
    else:
        shared.check_cache(k_cache, rotated_width, kv, k_rope_scale)
        shared.check_cache(ckv_cache, latent_width, kv, c_kv_scale)
        require(k_cache.shape[:2] == ckv_cache.shape[:2], common.KEY_VALUE)
        block_size = k_cache.shape[1]
        if cache_mode in BY_TOKEN:
            tokens = kv.shape[0] * kv.shape[2]
            require(index.numel() == tokens, SLOT_COUNT)
        else:
            blocks_written = kv.shape[0] * ((kv.shape[2] + block_size - 1) // block_size)
            require(index.numel() == blocks_written, SLOT_COUNT)
        check_slots(lengths(index if index.ndim == 1 else index.flatten()), k_cache.shape[0], block_size)
    if cache_mode in ("PA_NZ", "PA_BLK_NZ"):
        require(rotated_width * itemsize(k_cache) % 32 == 0 and latent_width * itemsize(ckv_cache) % 32 == 0, ROW)
    return (
        tensor(k_cache.shape, k_cache.dtype),
        tensor(ckv_cache.shape, ckv_cache.dtype),
        tensor((*kv.shape[:3], rotated_width), kv.dtype),
        tensor((*kv.shape[:3], latent_width), kv.dtype),
    )


@reference_for(NAME, outputs=["k_cache", "ckv_cache"])
def compute(
    kv: Array,
    gamma: Array,
    cos: Array,
    sin: Array,
    index: Array,
    k_cache: Array,
    ckv_cache: Array,
    epsilon: float,
    cache_mode: str,
    is_output_kv: bool,
) -> tuple[Array, Array, Array, Array]:
    if cache_mode not in BY_TOKEN:
        raise not_modelled(f"the cache mode {cache_mode}")
    latent, _ = layers.rms_norm(kv[..., : len(gamma)], gamma, epsilon)
    rotated = rotate_pairs(kv[..., len(gamma) :], cos, sin)
    caching.write(k_cache, index, rotated, cache_mode == "PA_NZ")
    caching.write(ckv_cache, index, latent, cache_mode == "PA_NZ")
    if not is_output_kv:
        rotated, latent = unwritten(kv, *rotated.shape), unwritten(kv, *latent.shape)
    return k_cache, ckv_cache, rotated, latent
