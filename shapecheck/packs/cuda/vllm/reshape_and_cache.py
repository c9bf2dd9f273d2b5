"""vLLM's `reshape_and_cache_flash`, which writes new keys and values into a paged cache."""

from typing import Any

from jaxtyping import Int64, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flash_arithmetic import quantised
from shapecheck.vocabulary import (
    Array,
    contiguous,
    distinct,
    dtype,
    each_at_most,
    itemsize,
    lengths,
    not_covered,
    on_device,
    version_in,
)

DTYPES = ("float32", *common.HALF)
PLAIN_KINDS = ("auto", *common.HALF)
FIRST_KINDS = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")
KINDS = (*FIRST_KINDS, *common.HALF, "fp8_ds_mla")

_SOURCE = "source: vLLM 0.8.4 to 0.35.0, csrc/cache_kernels.cu"

KIND = Rule(
    "cache-write-kind",
    "the kernel does not know this kv_cache_dtype",
    hint='pass "auto" for a cache in the dtype of the model',
    source=_SOURCE,
    messages=("Unsupported data type of kv cache",),
)
SHAPE = Rule(
    "cache-write-shape",
    "each cache is (blocks, block size, heads, width), with the heads and width of what is written to it",
    hint="permute a heads-first cache back to this shape; only its strides may say that heads come first",
    source=_SOURCE,
)
VALUE_WIDTH = Rule(
    "cache-write-value-width",
    "this release of vLLM copies values with the width of the keys",
    hint="pad the values and their cache to the width of the keys",
    source=_SOURCE,
)
CACHE_DTYPE = Rule(
    "cache-write-dtype",
    "the kernel copies bits into an unquantised cache, and writes single bytes into an fp8 one",
    hint="allocate the cache in the dtype that kv_cache_dtype stands for",
    source=_SOURCE,
)
STRIDES = Rule(
    "cache-write-strides",
    "the kernel takes the heads of a token to be packed, and steps through both caches with the key cache's strides",
    hint="call .contiguous() on key and value, and take both caches as like views, also if their widths differ",
    source=_SOURCE,
    messages=("key_cache.stride(0) == value_cache.stride(0)",),
)
ROWS = Rule(
    "cache-write-rows",
    "the kernel reads a row of key and of value for each entry of slot_mapping",
    hint="cut slot_mapping to the real tokens; key and value may be longer than it",
    source=_SOURCE,
)
SLOT = Rule(
    "cache-write-slot-out-of-range",
    "the kernel would write outside the cache",
    hint="compute slots with this cache's block size, and give padding the slot -1",
    source=_SOURCE,
)
SCALES = Rule(
    "cache-write-scales",
    "k_scale and v_scale are float32 tensors of one shape, with one item or, in recent releases, one for each head",
    hint="pass the layer's scale tensors, for this rank's heads",
    source=_SOURCE,
    messages=(
        "k_scale and v_scale must be of shape [1] or [num_heads]",
        "k_scale and v_scale must have the same shape",
    ),
)
SLOT_TWICE = Rule(
    "cache-write-slot-twice",
    "two tokens race for one slot, and either may win",
    "warning",
    hint="give padding the slot -1",
    source=_SOURCE,
)


def is_nvfp4(kv_cache_dtype: str) -> bool:
    return isinstance(kv_cache_dtype, str) and kv_cache_dtype.startswith("nvfp4")


def check_pair(source: Array, cache: Array, slot_mapping: Array, kv_cache_dtype: str) -> None:
    require(cache.shape[2:] == source.shape[1:], SHAPE)
    require(len(slot_mapping) <= source.shape[0], ROWS)
    if kv_cache_dtype in PLAIN_KINDS:
        require(dtype(cache) == dtype(source), CACHE_DTYPE)
    else:
        require(itemsize(cache) == 1, CACHE_DTYPE)
    require(source.stride(2) == 1 and cache.stride(3) == 1, STRIDES)
    if source.shape[1] > 1:
        require(source.stride(1) == source.shape[2], STRIDES)


def check_cache_strides(key_cache: Array, value_cache: Array) -> None:
    """The kernel for unlike widths compares the strides even of an axis with one entry."""
    widths_differ = key_cache.shape[3] != value_cache.shape[3]
    require(key_cache.stride(0) == value_cache.stride(0), STRIDES)
    if key_cache.shape[1] > 1 or widths_differ:
        require(key_cache.stride(1) == value_cache.stride(1), STRIDES)
    if key_cache.shape[2] > 1 or widths_differ:
        require(key_cache.stride(2) == value_cache.stride(2), STRIDES)


@contract_for(
    "vllm._custom_ops.reshape_and_cache_flash",
    aliases=[
        "torch.ops._C_cache_ops.reshape_and_cache_flash",
        "vllm.v1.attention.backends.fa_utils.reshape_and_cache_flash",
    ],
)
def reshape_and_cache_flash(
    key: Shaped[Array, "_ _ _"],
    value: Shaped[Array, "_ _ _"],
    key_cache: Shaped[Array, "..."],
    value_cache: Shaped[Array, "..."],
    slot_mapping: Int64[Array, "tokens"],
    kv_cache_dtype: str,
    k_scale: Shaped[Array, "..."],
    v_scale: Shaped[Array, "..."],
) -> None:
    require(on_device(key, value, key_cache, value_cache, slot_mapping), flash.ON_DEVICE)
    if is_nvfp4(kv_cache_dtype):
        not_covered("nvfp4 caches have no contract")
    if version_in("vllm", "<0.11.0"):
        require(kv_cache_dtype in FIRST_KINDS, KIND, stop=True)
    else:
        require(kv_cache_dtype in KINDS, KIND, stop=True)
    require(key_cache.ndim == 4 and value_cache.ndim == 4, SHAPE, stop=True)

    require(key.dtype == value.dtype, common.MIXED_DTYPES)
    require(dtype(key) in DTYPES, common.INPUT_DTYPE)
    check_pair(key, key_cache, slot_mapping, kv_cache_dtype)
    check_pair(value, value_cache, slot_mapping, kv_cache_dtype)
    require(key_cache.shape[:3] == value_cache.shape[:3], common.KEY_VALUE)
    if version_in("vllm", "<=0.27.0"):
        require(value.shape[2] == key.shape[2], VALUE_WIDTH)
        are_alike = key_cache.shape == value_cache.shape
    else:
        are_alike = key_cache.shape[:3] == value_cache.shape[:3]
    if are_alike:
        check_cache_strides(key_cache, value_cache)

    require(contiguous(slot_mapping), flash.NOT_CONTIGUOUS)
    slots = lengths(slot_mapping)
    last_slot = key_cache.shape[0] * key_cache.shape[1] - 1
    require(each_at_most(slots, last_slot), SLOT)
    require(distinct(slots), SLOT_TWICE)

    scale_count, allowed_counts = k_scale.numel(), (1, key.shape[1])
    require(k_scale.shape == v_scale.shape, SCALES)
    if version_in("vllm", "<0.15.0"):
        require(scale_count == 1, SCALES)
    else:
        require(scale_count in allowed_counts, SCALES)
    # The scales are read only to quantise.
    if kv_cache_dtype not in PLAIN_KINDS:
        require(dtype(k_scale) == "float32" and dtype(v_scale) == "float32", SCALES)
        require(on_device(k_scale, v_scale), flash.ON_DEVICE)


_FP8 = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def fp8_of(cache: Array, kv_cache_dtype: str) -> Any:
    """The dtype that a cache's bytes stand for, or None if it is not quantised."""
    import torch

    if kv_cache_dtype not in _FP8 and cache.element_size() == 1:
        raise not_modelled(f"a cache of the kind {kv_cache_dtype}")
    return getattr(torch, _FP8[kv_cache_dtype]) if kv_cache_dtype in _FP8 else None


@reference_for("vllm._custom_ops.reshape_and_cache_flash")
def compute(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: str,
    k_scale: Array,
    v_scale: Array,
) -> None:
    if stored := fp8_of(key_cache, kv_cache_dtype):
        key, value = quantised(key, k_scale, stored), quantised(value, v_scale, stored)
    paging.write(key_cache, slot_mapping, key)
    paging.write(value_cache, slot_mapping, value)
