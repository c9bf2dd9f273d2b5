"""vllm-ascend's `mla_preprocess`: all that comes before latent attention, with int8 weights.

The first weight gives the latent, the rotated key and the narrow query, in that order. Both weights are in blocks of 32
inputs, with the rotated pairs already apart. The kernel checks almost nothing, and its norms use an epsilon of 1e-6.
"""

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import pointers
from shapecheck.packs.ascend.cache.reshape_and_cache import SLOT_COUNT, check_slots
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.mla import caching
from shapecheck.packs.ascend.mla import checks as shared
from shapecheck.packs.ascend.mla.batch_matmul_transpose import by_head
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import formats
from shapecheck.packs.common import layers
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.packs.common.rotary import rotate
from shapecheck.vocabulary import Array, contiguous, dtype, each_at_least, lengths, not_covered, on_device, tensor

NAME = "torch.ops._C_ascend.mla_preprocess"
STATIC, DYNAMIC = "per_tensor_quant_asymm", "per_token_quant_symm"
EPSILON = 1e-6

NO_KERNEL = Rule(
    "mla-preprocess-not-built",
    "no kernel is built for these modes and this dtype: the call fails, or returns without writing anything",
    hint='float16 takes only "per_tensor_quant_asymm", without an NZ cache or inner_out: use bfloat16',
    source="source: vllm-ascend 182b75ea84, mla_preprocess_kernel.cpp",
)
NEGATIVE_SLOT = Rule(
    "mla-preprocess-negative-slot",
    "the kernel skips only the slot -1, and would write outside the cache for a lower one",
    hint="give padding rows exactly -1",
    source="source: vllm-ascend 182b75ea84, mla_preprocess_mix_bf16.hpp",
)


def check_built(x: Array, cache_mode: str, quant_mode: str, has_inner_out: bool | None) -> None:
    require(dtype(x) in common.HALF, common.INPUT_DTYPE, stop=True)
    if dtype(x) == "float16":
        require(quant_mode == STATIC and cache_mode in ("kvcache", "krope_ctkv") and not has_inner_out, NO_KERNEL)
    elif quant_mode == "no_quant":
        require(cache_mode == "krope_ctkv" and not has_inner_out, NO_KERNEL)
    elif cache_mode == "int8_nzcache":
        require(quant_mode == DYNAMIC, NO_KERNEL)
    else:
        require(quant_mode in (STATIC, DYNAMIC) and cache_mode in ("kvcache", "krope_ctkv", "nzcache"), NO_KERNEL)


def check_layer(
    x: Array, inputs: int, outputs: int, scale: Array, offset: Array, weight: Array, bias: Array, descale: Array
) -> None:
    require(scale is not None and offset is not None, shared.SCALES, stop=True)
    require(bias is not None and descale is not None, shared.SCALES, stop=True)
    require(on_device(scale, offset, weight, bias, descale), ON_NPU)
    require(contiguous(weight) and contiguous(bias) and contiguous(descale), pointers.STRIDED)
    require(inputs % 32 == 0 and weight.numel() == inputs * outputs, shared.WEIGHTS)
    require(bias.numel() == outputs and descale.numel() == outputs, shared.SCALES)
    require(dtype(weight) == "int8" and dtype(offset) == "int8" and dtype(bias) == "int32", pointers.REINTERPRETED)
    require(scale.dtype == x.dtype, pointers.REINTERPRETED)
    require(dtype(descale) in (("int64", "uint64") if dtype(x) == "float16" else ("float32",)), pointers.REINTERPRETED)


def check_rows(x: Array, rows: Array) -> None:
    require(on_device(rows), ON_NPU)
    require(contiguous(rows), pointers.STRIDED)
    require(rows.dtype == x.dtype, pointers.REINTERPRETED)


def check_table(x: Array, angles: Array, width: int) -> None:
    check_rows(x, angles)
    require(angles.shape[0] >= x.shape[0] and angles.numel() == angles.shape[0] * width, shared.ANGLES)


def check_output(x: Array, out: Array, width: int) -> None:
    check_rows(x, out)
    require(out.shape[0] >= x.shape[0] and out.numel() == out.shape[0] * width, common.OUTPUT)


@contract_for(NAME)
def mla_preprocess(
    hiddenState: Shaped[Array, "_ _"],
    wdqkv: Shaped[Array, "..."],
    descale0: Array,
    gamma1: Shaped[Array, "_"],
    beta1: Array,
    wuq: Shaped[Array, "..."],
    descale1: Array,
    gamma2: Shaped[Array, "_"],
    cos: Array,
    sin: Array,
    wuk: Shaped[Array, "_ _ _"],
    kv_cache: Shaped[Array, "..."],
    kv_cache_rope: Shaped[Array, "..."],
    slotmapping: Shaped[Array, "_"],
    quant_scale0: Array,
    quant_offset0: Array,
    bias0: Array,
    quant_scale1: Array,
    quant_offset1: Array,
    bias1: Array,
    ctkv_scale: Array,
    q_nope_scale: Array,
    cache_mode: str | None,
    quant_mode: str | None,
    enable_inner_out: bool | None,
    q_out0: Shaped[Array, "..."],
    kv_cache_out0: Shaped[Array, "..."],
    q_out1: Shaped[Array, "..."],
    kv_cache_out1: Shaped[Array, "..."],
    inner_out: Shaped[Array, "..."],
) -> tuple[Array, Array, Array, Array, Array]:
    require(on_device(hiddenState, gamma1, beta1, gamma2), ON_NPU)
    require(on_device(wuk, kv_cache_out0, kv_cache_out1, slotmapping), ON_NPU)
    require(1 <= hiddenState.shape[0] <= 1024, pointers.TOKEN_LIMIT)
    require(contiguous(hiddenState) and contiguous(wuk) and contiguous(slotmapping), pointers.STRIDED)
    require(hiddenState.dtype == gamma1.dtype == gamma2.dtype == wuk.dtype, pointers.REINTERPRETED)
    require((cos is None) == (sin is None), shared.ANGLES, stop=True)
    check_built(hiddenState, cache_mode or "krope_ctkv", quant_mode or DYNAMIC, enable_inner_out)
    if quant_mode != STATIC or cache_mode not in (None, "krope_ctkv", "nzcache"):
        not_covered("dynamic or no quantisation, and a joint or int8 cache")
    if cache_mode == "nzcache" and kv_cache.ndim == 4 and kv_cache.shape[2] != 1:
        not_covered("a cache whose shape spells out the NZ order")

    heads, head_width, latent_width = wuk.shape
    query_rank, rotated_width = gamma1.shape[0], kv_cache_rope.shape[-1]
    require(latent_width == 512 and rotated_width == 64, shared.UNDOCUMENTED_SIZE)
    require(gamma2.shape[0] == latent_width and beta1 is not None, shared.WEIGHTS, stop=True)
    require(beta1.shape == gamma1.shape, shared.WEIGHTS)
    require(beta1.dtype == hiddenState.dtype, pointers.REINTERPRETED)
    narrow, wide = latent_width + rotated_width + query_rank, heads * (head_width + rotated_width)
    check_layer(hiddenState, hiddenState.shape[1], narrow, quant_scale0, quant_offset0, wdqkv, bias0, descale0)
    check_layer(hiddenState, query_rank, wide, quant_scale1, quant_offset1, wuq, bias1, descale1)
    skip("whether the bytes of wdqkv and wuq are in the NZ order")
    if cos is not None:
        check_table(hiddenState, cos, rotated_width)
        check_table(hiddenState, sin, rotated_width)
    check_output(hiddenState, q_out0, heads * latent_width)
    check_output(hiddenState, q_out1, heads * rotated_width)
    if enable_inner_out:
        check_output(hiddenState, inner_out, query_rank)

    shared.check_cache(kv_cache, latent_width, hiddenState, None)
    shared.check_cache(kv_cache_rope, rotated_width, hiddenState, None)
    require(kv_cache.shape[:2] == kv_cache_rope.shape[:2], common.KEY_VALUE)
    require(kv_cache_out0.shape == kv_cache.shape and kv_cache_out1.shape == kv_cache_rope.shape, common.OUTPUT)
    require(slotmapping.shape[0] >= hiddenState.shape[0], SLOT_COUNT)
    require(dtype(slotmapping) == "int32", pointers.REINTERPRETED, stop=True)
    slots = lengths(slotmapping)[: hiddenState.shape[0]]
    require(each_at_least(slots, -1), NEGATIVE_SLOT)
    check_slots(slots, kv_cache.shape[0], kv_cache.shape[1])
    return (
        tensor(q_out0.shape, q_out0.dtype),
        tensor(kv_cache_out0.shape, kv_cache_out0.dtype),
        tensor(q_out1.shape, q_out1.dtype),
        tensor(kv_cache_out1.shape, kv_cache_out1.dtype),
        tensor(inner_out.shape, inner_out.dtype),
    )


def _layer(x: Array, scale: Array, offset: Array, weight: Array, bias: Array, descale: Array) -> Array:
    whole = formats.encode(x.float() / scale.flatten()[0] + offset.flatten()[0], "int8")
    matrix = weight.reshape(x.shape[1] // 32, -1, 32).mT.flatten(0, 1)
    return (whole.float() @ matrix.float() + bias.flatten()) * formats.factors(descale).flatten()


@reference_for(
    NAME,
    ignored=["kv_cache", "kv_cache_rope", "ctkv_scale", "q_nope_scale"],
    outputs=["q_out0", "kv_cache_out0", "q_out1", "kv_cache_out1", "inner_out"],
)
def compute(
    hiddenState: Array,
    wdqkv: Array,
    descale0: Array,
    gamma1: Array,
    beta1: Array,
    wuq: Array,
    descale1: Array,
    gamma2: Array,
    cos: Array,
    sin: Array,
    wuk: Array,
    slotmapping: Array,
    quant_scale0: Array,
    quant_offset0: Array,
    bias0: Array,
    quant_scale1: Array,
    quant_offset1: Array,
    bias1: Array,
    cache_mode: str | None,
    quant_mode: str | None,
    enable_inner_out: bool | None,
    q_out0: Array,
    kv_cache_out0: Array,
    q_out1: Array,
    kv_cache_out1: Array,
    inner_out: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    if quant_mode != STATIC or cache_mode not in (None, "krope_ctkv", "nzcache") or kv_cache_out0.shape[2] != 1:
        raise not_modelled(f"mla_preprocess with {quant_mode} and a {cache_mode} cache of this shape")
    tokens, (heads, head_width, latent_width), rotated_width = len(hiddenState), wuk.shape, kv_cache_out1.shape[3]
    narrow = _layer(hiddenState, quant_scale0, quant_offset0, wdqkv, bias0, descale0)
    latent, key, inner = narrow.split([latent_width, rotated_width, len(gamma1)], 1)
    inner = layers.rms_norm(inner, gamma1, EPSILON)[0] + beta1
    query = _layer(inner, quant_scale1, quant_offset1, wuq, bias1, descale1).view(tokens, heads, -1)
    turning = query[..., head_width:]
    if cos is not None:
        cos, sin = (each[:tokens].view(tokens, 1, -1) for each in (cos, sin))
        turning, key = rotate(turning, cos, sin, "half"), rotate(key[:, None], cos, sin, "half")
    q_out0[:tokens].view(tokens, heads, -1).copy_(by_head(query[..., :head_width], wuk))
    q_out1[:tokens].view(tokens, heads, -1).copy_(turning)
    if enable_inner_out:
        inner_out[:tokens].view(tokens, -1).copy_(inner)
    caching.write(kv_cache_out0, slotmapping, layers.rms_norm(latent, gamma2, EPSILON)[0], cache_mode == "nzcache")
    caching.write(kv_cache_out1, slotmapping, key, cache_mode == "nzcache")
    return q_out0, kv_cache_out0, q_out1, kv_cache_out1, inner_out
