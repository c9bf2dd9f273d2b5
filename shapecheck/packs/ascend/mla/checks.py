"""Rules that the kernels around latent attention share."""

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, dtype, itemsize

_TILING = (
    "source: ops-transformer c29bc10, interleave_rope_tiling.cpp; "
    "f40dcc4 and 4b68592, kv_rms_norm_rope_cache_base_tiling.cpp and kv_rms_norm_rope_cache_ds_tiling.cpp"
)
_FUSED = (
    "doc: Ascend/op-plugin 517f2e7, torch_npu-npu_mla_prolog_v2.md and torch_npu-npu_mla_prolog_v3.md; "
    "vllm-ascend 182b75ea84, mla_preprocess_torch_adpt.h and mla_preprocess.h"
)

ANGLES = Rule(
    "mla-angles-mismatch",
    "cos and sin have one row for each token, which the heads share, as wide as what it rotates",
    hint="slice or pad cos and sin as the rows are, and split them into decodes and prefills at the same token",
    source=_TILING,
    messages=(
        "561002",
        "EZ9999",
        "cos or sin shape is invalid",
        "cos shape is invalid",
        "cos or sin ... must same as x",
        "cos or sin seqLength must be 1",
        "cos or sin numHead must be 1",
    ),
)
WIDTH = Rule(
    "mla-width",
    "except on Ascend 950, the kernel takes a latent of 512 and a rotated part of 64",
    hint="for other widths, use npu_rms_norm and npu_rotary_mul",
    source=_TILING,
    messages=(
        "561002",
        "hiddenDim must be 64",
        "The 0th axis of input gamma must be equal to",
        "The D-dimension of input cos must be equal to",
    ),
)
EMPTY = Rule(
    "mla-without-tokens",
    "the kernel's tiling refuses a batch without tokens",
    "warning",
    hint="skip the call when there are no tokens",
    source=_TILING,
    messages=("561002", "axis of input kv should be positive"),
)
MODE = Rule(
    "unknown-latent-cache-mode",
    "the kernel does not know this cache_mode, and refuses it or takes the cache to have no pages",
    hint='a paged cache is "PA" for npu_kv_rmsnorm_rope_cache and "PA_BSND" for the prologs; both take "PA_NZ"',
    source=_TILING,
)
CACHE = Rule(
    "latent-cache-shape",
    "the caches are (blocks, block_size, 1, width), one as wide as the latent and one as the rotated part",
    hint="check the order of the two caches: kernels differ in which comes first",
    source="doc: Ascend/op-plugin 517f2e7, torch_npu-npu_kv_rmsnorm_rope_cache.md and torch_npu-npu_mla_prolog_v3.md",
)
WEIGHTS = Rule(
    "mla-weights-mismatch",
    "the projections and norms must agree on the hidden size, the two ranks, and the heads and their widths",
    hint="check which weights are transposed, and shard the query's two up projections by the same heads",
    source=_FUSED,
)
SCALES = Rule(
    "mla-scales-mismatch",
    "a quantised projection needs its scales, with an entry for each output column or each token",
    hint="split and reorder the scales as the weight is",
    source=_FUSED,
)
UNDOCUMENTED_SIZE = Rule(
    "mla-size-not-documented",
    "the fused kernel is documented only for the sizes of a few models",
    "warning",
    hint="take the unfused path for this model",
    source=_FUSED,
)


def check_angles(x: Array, cos: Array, sin: Array) -> None:
    require(dtype(x) in common.HALF, common.INPUT_DTYPE)
    require(x.dtype == cos.dtype == sin.dtype, common.MIXED_DTYPES)
    require(x.numel() > 0, EMPTY)
    require(cos.shape == sin.shape, ANGLES)
    require(cos.shape[0] == x.shape[0], ANGLES)
    require(cos.shape[1] == 1 and cos.shape[2] in (1, x.shape[2]), ANGLES)
    if chip() != "950":
        require(cos.shape[3] == 64, WIDTH)


def check_cache(cache: Array, width: int, like: Array, scale: Array | None) -> None:
    require(cache.ndim == 4 and cache.shape[2:] == (1, width), CACHE, stop=True)
    if scale is None:
        require(cache.dtype == like.dtype, common.MIXED_DTYPES)
    else:
        require(itemsize(cache) == 1, common.INPUT_DTYPE)
