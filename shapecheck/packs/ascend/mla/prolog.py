"""`torch_npu.npu_mla_prolog_v2` and `npu_mla_prolog_v3`: all that comes before latent attention."""

from typing import Any

from jaxtyping import Int64, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import storage
from shapecheck.packs.ascend.attention.checks import any_given
from shapecheck.packs.ascend.cache.reshape_and_cache import SLOT_COUNT, check_slots
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.mla import caching
from shapecheck.packs.ascend.mla import checks as shared
from shapecheck.packs.ascend.mla.batch_matmul_transpose import by_head
from shapecheck.packs.ascend.mla.interleave_rope import rotate_pairs
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import formats
from shapecheck.packs.common import layers
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import unwritten
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, dtype, lengths, not_covered, on_device, tensor

V2, V3 = "torch_npu.npu_mla_prolog_v2", "torch_npu.npu_mla_prolog_v3"
BY_TOKEN = ("PA_BSND", "PA_NZ")
PLAIN, PER_TENSOR, PER_CHANNEL, PER_GROUP = 0, 1, 2, 3
# For each weight_quant_mode, the kv_cache_quant_modes that go with it.
CACHE_MODES = ((PLAIN, PER_GROUP), (PLAIN, PER_CHANNEL, PER_GROUP), (PLAIN, PER_TENSOR, PER_GROUP))
HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)

QUANT_MODES = Rule(
    "prolog-quant-modes",
    "the quantisation modes must fit each other and the dtypes of the weights",
    hint="weight_quant_mode is 0 for bfloat16, 1 for an int8 weight_uq_qr and 2 if token_x is int8 too; "
    "a cache quantised per tensor needs 2, and query_quant_mode=1",
    source="doc: Ascend/op-plugin 517f2e7, torch_npu-npu_mla_prolog_v3.md",
)
JOINT_CACHE = Rule(
    "prolog-joint-cache-unquantised",
    "a cache quantised in groups is documented only with quantised weights",
    "warning",
    hint="take the unfused path; vllm-ascend chooses it as it loads the weights",
    source=QUANT_MODES.source,
)


def check_weights(
    token_x: Array, dq: Array, uq_qr: Array, uk: Array, dkv_kr: Array, gamma_cq: Array, gamma_ckv: Array, sin: Array
) -> None:
    require(on_device(token_x, dq, uq_qr, uk), ON_NPU)
    require(on_device(dkv_kr, gamma_cq, gamma_ckv), ON_NPU)
    require(dtype(uk) == "bfloat16", common.INPUT_DTYPE)
    require(uk.dtype == gamma_cq.dtype == gamma_ckv.dtype == sin.dtype, common.MIXED_DTYPES)
    require(token_x.dtype == dq.dtype == dkv_kr.dtype, common.MIXED_DTYPES)
    storage.check_nz(dq)
    storage.check_nz(uq_qr)
    storage.check_nz(dkv_kr)
    heads, head_width, latent_width = uk.shape
    hidden_size, query_rank, rotated_width = token_x.shape[-1], gamma_cq.shape[0], sin.shape[-1]
    require(dq.shape == (hidden_size, query_rank), shared.WEIGHTS)
    require(uq_qr.shape == (query_rank, heads * (head_width + rotated_width)), shared.WEIGHTS)
    require(dkv_kr.shape == (hidden_size, latent_width + rotated_width), shared.WEIGHTS)
    require(gamma_ckv.shape[0] == latent_width, shared.WEIGHTS)
    require(hidden_size in HIDDEN_SIZES and query_rank in (1536, 2048), shared.UNDOCUMENTED_SIZE)
    require(heads in (1, 2, 4, 8, 16, 32, 64, 128) and head_width in (128, 192), shared.UNDOCUMENTED_SIZE)
    require(latent_width == 512 and rotated_width == 64, shared.UNDOCUMENTED_SIZE)


def tokens_in(token_x: Array) -> int:
    tokens: int = token_x.shape[0] if token_x.ndim == 2 else token_x.shape[0] * token_x.shape[1]
    return tokens


def check_tokens(token_x: Array, rope_sin: Array, rope_cos: Array, cache_mode: str) -> None:
    require(token_x.ndim in (2, 3), common.RANK, stop=True)
    require(on_device(rope_sin, rope_cos), ON_NPU)
    require(rope_sin.shape == rope_cos.shape and rope_sin.shape[:-1] == token_x.shape[:-1], shared.ANGLES, stop=True)
    require(rope_sin.dtype == rope_cos.dtype, common.MIXED_DTYPES)
    require(cache_mode in (*BY_TOKEN, "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND"), shared.MODE, stop=True)


def check_scale(operand: Array, scale: Array, rows: int, columns: int) -> None:
    require(dtype(operand) in ("bfloat16", "int8"), common.INPUT_DTYPE)
    if dtype(operand) == "int8":
        require(scale is not None, shared.SCALES, stop=True)
        require(on_device(scale), ON_NPU)
        require(scale.shape == (rows, columns) and dtype(scale) == "float32", shared.SCALES)


def check_index(token_x: Array, cache_index: Array, kv_cache: Array) -> None:
    """The manual has no slot for padding, but vllm-ascend passes -1."""
    require(cache_index is not None and cache_index.shape == token_x.shape[:-1], SLOT_COUNT, stop=True)
    require(on_device(cache_index, kv_cache), ON_NPU)
    require(16 <= kv_cache.shape[1] <= 1024 and kv_cache.shape[1] % 16 == 0, common.BLOCK_SIZE)
    slots = lengths(cache_index if cache_index.ndim == 1 else cache_index.flatten())
    check_slots(slots, kv_cache.shape[0], kv_cache.shape[1])


def queries(token_x: Array, weight_uk: Array, rope_sin: Array, is_quantised: bool) -> tuple[Array, Array]:
    leading = (*token_x.shape[:-1], weight_uk.shape[0])
    return (
        tensor((*leading, weight_uk.shape[2]), "int8" if is_quantised else "bfloat16"),
        tensor((*leading, rope_sin.shape[-1]), "bfloat16"),
    )


@contract_for(V2, aliases=["torch.ops.npu.npu_mla_prolog_v2"])
def npu_mla_prolog_v2(
    token_x: Shaped[Array, "..."],
    weight_dq: Shaped[Array, "_ _"],
    weight_uq_qr: Shaped[Array, "_ _"],
    weight_uk: Shaped[Array, "_ _ _"],
    weight_dkv_kr: Shaped[Array, "_ _"],
    rmsnorm_gamma_cq: Shaped[Array, "_"],
    rmsnorm_gamma_ckv: Shaped[Array, "_"],
    rope_sin: Shaped[Array, "..."],
    rope_cos: Shaped[Array, "..."],
    cache_index: Int64[Array, "..."],
    kv_cache: Shaped[Array, "..."],
    kr_cache: Shaped[Array, "..."],
    *,
    dequant_scale_x: Array | None = None,
    dequant_scale_w_dq: Array | None = None,
    dequant_scale_w_uq_qr: Array | None = None,
    dequant_scale_w_dkv_kr: Array | None = None,
    quant_scale_ckv: Array | None = None,
    quant_scale_ckr: Array | None = None,
    smooth_scales_cq: Array | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
) -> tuple[Array, Array, Array, Array, Array]:
    require(cache_mode in BY_TOKEN, shared.MODE, stop=True)
    check_tokens(token_x, rope_sin, rope_cos, cache_mode)
    check_weights(
        token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin
    )
    check_scale(token_x, dequant_scale_x, tokens_in(token_x), 1)
    check_scale(weight_dq, dequant_scale_w_dq, 1, weight_dq.shape[1])
    check_scale(weight_uq_qr, dequant_scale_w_uq_qr, 1, weight_uq_qr.shape[1])
    check_scale(weight_dkv_kr, dequant_scale_w_dkv_kr, 1, weight_dkv_kr.shape[1])
    shared.check_cache(kv_cache, weight_uk.shape[2], weight_uk, quant_scale_ckv)
    shared.check_cache(kr_cache, rope_sin.shape[-1], weight_uk, quant_scale_ckr)
    require(kv_cache.shape[:2] == kr_cache.shape[:2], common.KEY_VALUE)
    check_index(token_x, cache_index, kv_cache)
    is_quantised = dtype(token_x) == "int8" and quant_scale_ckv is not None
    query, rotated = queries(token_x, weight_uk, rope_sin, is_quantised)
    scales = tensor((tokens_in(token_x), weight_uk.shape[0], 1) if is_quantised else (1,), "float32")
    if smooth_scales_cq is not None:
        skip("smooth_scales_cq")
    return query, rotated, tensor(kv_cache.shape, kv_cache.dtype), tensor(kr_cache.shape, kr_cache.dtype), scales


@contract_for(V3, aliases=["torch.ops.npu.npu_mla_prolog_v3"])
def npu_mla_prolog_v3(
    token_x: Shaped[Array, "..."],
    weight_dq: Shaped[Array, "_ _"],
    weight_uq_qr: Shaped[Array, "_ _"],
    weight_uk: Shaped[Array, "_ _ _"],
    weight_dkv_kr: Shaped[Array, "_ _"],
    rmsnorm_gamma_cq: Shaped[Array, "_"],
    rmsnorm_gamma_ckv: Shaped[Array, "_"],
    rope_sin: Shaped[Array, "..."],
    rope_cos: Shaped[Array, "..."],
    kv_cache: Shaped[Array, "..."],
    kr_cache: Shaped[Array, "..."],
    *,
    cache_index: Int64[Array, "..."] | None = None,
    dequant_scale_x: Array | None = None,
    dequant_scale_w_dq: Array | None = None,
    dequant_scale_w_uq_qr: Array | None = None,
    dequant_scale_w_dkv_kr: Array | None = None,
    quant_scale_ckv: Array | None = None,
    quant_scale_ckr: Array | None = None,
    smooth_scales_cq: Array | None = None,
    actual_seq_len: Array | None = None,
    k_nope_clip_alpha: Array | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: int = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: int = 128,
    qc_qr_scale: float = 1.0,
    kc_scale: float = 1.0,
    token_x_dtype: int | None = None,
    weight_dq_dtype: int | None = None,
    weight_uq_qr_dtype: int | None = None,
    weight_dkv_kr_dtype: int | None = None,
    kv_cache_dtype: int | None = None,
) -> tuple[Array, Array, Array, Array, Array]:
    check_tokens(token_x, rope_sin, rope_cos, cache_mode)
    check_weights(
        token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin
    )
    if weight_quant_mode > 2 or cache_mode not in BY_TOKEN:
        not_covered("the narrow floats of Ascend 950, and a cache that is not written a token at a time")
    tokens, is_quantised = tokens_in(token_x), kv_cache_quant_mode == PER_TENSOR
    require((dtype(token_x) == "int8") == (weight_quant_mode == 2), QUANT_MODES)
    require((dtype(weight_uq_qr) == "int8") == (weight_quant_mode > 0), QUANT_MODES)
    require(kv_cache_quant_mode in CACHE_MODES[weight_quant_mode], QUANT_MODES)
    require(query_quant_mode == (1 if is_quantised else 0), QUANT_MODES)
    require((quant_scale_ckv is not None) == (kv_cache_quant_mode in (PER_TENSOR, PER_CHANNEL)), QUANT_MODES)
    check_scale(token_x, dequant_scale_x, tokens, 1)
    check_scale(weight_dq, dequant_scale_w_dq, 1, weight_dq.shape[1])
    check_scale(weight_uq_qr, dequant_scale_w_uq_qr, 1, weight_uq_qr.shape[1])
    check_scale(weight_dkv_kr, dequant_scale_w_dkv_kr, 1, weight_dkv_kr.shape[1])
    latent_width, rotated_width = weight_uk.shape[2], rope_sin.shape[-1]
    if kv_cache_quant_mode == PER_GROUP:
        require(weight_quant_mode > 0, JOINT_CACHE)
        require(ckvkr_repo_mode == 1 and quant_scale_repo_mode == 1, QUANT_MODES)
        require(tile_size > 0 and latent_width % tile_size == 0, QUANT_MODES, stop=True)
        row_bytes = latent_width + 2 * rotated_width + 4 * (latent_width // tile_size)
        require(kv_cache.ndim == 4 and kv_cache.shape[2:] == (1, row_bytes), shared.CACHE, stop=True)
        require(dtype(kv_cache) == "int8", common.INPUT_DTYPE)
    else:
        require(ckvkr_repo_mode == 0 and quant_scale_repo_mode == 0, QUANT_MODES)
        shared.check_cache(kv_cache, latent_width, weight_uk, quant_scale_ckv)
        shared.check_cache(kr_cache, rotated_width, weight_uk, quant_scale_ckr)
        require(kv_cache.shape[:2] == kr_cache.shape[:2], common.KEY_VALUE)
    check_index(token_x, cache_index, kv_cache)
    query, rotated = queries(token_x, weight_uk, rope_sin, is_quantised)
    if smooth_scales_cq is not None or actual_seq_len is not None or k_nope_clip_alpha is not None:
        skip("smooth_scales_cq, actual_seq_len and k_nope_clip_alpha")
    if any_given(token_x_dtype, weight_dq_dtype, weight_uq_qr_dtype, weight_dkv_kr_dtype, kv_cache_dtype):
        skip("the dtypes that torch lacks")
    return (
        query,
        rotated,
        tensor((tokens, weight_uk.shape[0], 1) if is_quantised else (0,), "float32"),
        tensor((*token_x.shape[:-1], weight_dq.shape[1]) if query_norm_flag else (0,), weight_uq_qr.dtype),
        tensor((tokens, 1) if query_norm_flag and weight_quant_mode > 0 else (0,), "float32"),
    )


def _product(x: Array, x_scale: Array | None, weight: Array, weight_scale: Array | None) -> Array:
    product = x.flatten(0, -2).float() @ weight.float()
    return product if weight.is_floating_point() else product * x_scale * weight_scale


def _packed(latent: Array, key: Array, tile_size: int) -> Array:
    """A row of the joint cache: the int8 latent, the bytes of the rotated key, and those of each group's scale."""
    import torch

    whole, scales = formats.per_token(latent.unflatten(1, (-1, tile_size)))
    return torch.cat([whole.flatten(1), key.bfloat16().view(torch.int8), scales.view(torch.int8)], 1)


@reference_for(V3, ignored=["weight_quant_mode", "query_quant_mode", "ckvkr_repo_mode", "quant_scale_repo_mode"])
def compute(
    token_x: Array,
    weight_dq: Array,
    weight_uq_qr: Array,
    weight_uk: Array,
    weight_dkv_kr: Array,
    rmsnorm_gamma_cq: Array,
    rmsnorm_gamma_ckv: Array,
    rope_sin: Array,
    rope_cos: Array,
    kv_cache: Array,
    kr_cache: Array,
    cache_index: Array,
    dequant_scale_x: Array | None,
    dequant_scale_w_dq: Array | None,
    dequant_scale_w_uq_qr: Array | None,
    dequant_scale_w_dkv_kr: Array | None,
    quant_scale_ckv: Array,
    quant_scale_ckr: Array | None,
    smooth_scales_cq: Array | None,
    rmsnorm_epsilon_cq: float,
    rmsnorm_epsilon_ckv: float,
    cache_mode: str,
    kv_cache_quant_mode: int,
    query_norm_flag: bool = False,
    k_nope_clip_alpha: Array | None = None,
    tile_size: int = 128,
) -> tuple[Array, Array, Array, Array, Array]:
    """With a quantised query, the rotated one is divided by the scales that attention applies to the whole score."""
    if cache_mode not in BY_TOKEN or dtype(weight_uq_qr) not in ("bfloat16", "int8") or quant_scale_ckr is not None:
        raise not_modelled(f"a prolog with {dtype(weight_uq_qr)} weights and this {cache_mode} cache")
    if k_nope_clip_alpha is not None and k_nope_clip_alpha != 1:
        raise not_modelled("clipping the latent")
    (heads, head_width, latent_width), leading = weight_uk.shape, token_x.shape[:-1]
    cos, sin = (each.flatten(0, -2)[:, None] for each in (rope_cos, rope_sin))
    nothing = query_scales = inner_scales = unwritten(cos, 0).float()

    narrow = _product(token_x, dequant_scale_x, weight_dkv_kr, dequant_scale_w_dkv_kr)
    latent, _ = layers.rms_norm(narrow[:, :latent_width], rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv)
    key = rotate_pairs(narrow[:, None, latent_width:], cos, sin)[:, 0]
    if kv_cache_quant_mode == PER_GROUP:
        latent = _packed(latent, key, tile_size)
    else:
        caching.write(kr_cache, cache_index, key, cache_mode == "PA_NZ")
    if kv_cache_quant_mode == PER_TENSOR:
        latent = formats.encode(latent * quant_scale_ckv.flatten()[0], "int8")
    caching.write(kv_cache, cache_index, latent, cache_mode == "PA_NZ")

    inner = _product(token_x, dequant_scale_x, weight_dq, dequant_scale_w_dq)
    inner, _ = layers.rms_norm(inner, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)
    if not weight_uq_qr.is_floating_point():
        inner, inner_scales = formats.per_token(inner if smooth_scales_cq is None else inner * smooth_scales_cq)
        inner_scales = inner_scales[:, None]
    inner = inner.to(weight_uq_qr.dtype)
    wide = _product(inner, inner_scales, weight_uq_qr, dequant_scale_w_uq_qr).unflatten(1, (heads, -1))
    query, rotated = (
        by_head(wide[..., :head_width], weight_uk).bfloat16(),
        rotate_pairs(wide[..., head_width:], cos, sin),
    )
    if kv_cache_quant_mode == PER_TENSOR:
        query, query_scales = formats.per_token(query)
        query_scales = query_scales[..., None]
        rotated = rotated * quant_scale_ckv.flatten()[0] / query_scales
    normed = (inner.unflatten(0, leading), inner_scales) if query_norm_flag else (inner.new_empty(0), nothing)
    return query.unflatten(0, leading), rotated.bfloat16().unflatten(0, leading), query_scales, *normed


@reference_for(V2)
def compute_v2(**given: Any) -> tuple[Array, Array, Array, Array, Array]:
    mode = PLAIN if given["quant_scale_ckv"] is None else PER_TENSOR
    query, rotated, scales, _, _ = compute(**given, kv_cache_quant_mode=mode)
    return query, rotated, given["kv_cache"], given["kr_cache"], scales if mode else unwritten(scales, 1)
