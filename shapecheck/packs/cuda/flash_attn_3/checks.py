"""Rules that every entry point of FlashAttention 3 shares, SGLang's too."""

from dataclasses import replace
from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import flash_layouts as layouts
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.flash_attn import kvcache
from shapecheck.packs.cuda.vllm.scheduler_metadata import DTYPES
from shapecheck.vocabulary import (
    Array,
    blocks_in_range,
    contiguous,
    dtype,
    each_at_least,
    each_at_most,
    each_between,
    each_plus,
    integer,
    lengths,
    not_covered,
    on_device,
    tensor,
    unknown,
)

API = "source: Dao-AILab/flash-attention 0251105a and sgl-project/sgl-flash-attn 10d7867, hopper/flash_api.cpp"

MAXIMUM = Rule(
    "max-length-missing",
    "offsets come with the length of the longest request",
    hint="pass max_seqlen_q with cu_seqlens_q, and max_seqlen_k with cu_seqlens_k",
    source=API + "; pytorch#173681",
    messages=(
        "max_seqlen_q must be provided if cu_seqlens_q is provided",
        "max_seqlen_k must be provided if cu_seqlens_k is provided",
        "max_seqlen_q and max_seqlen_k are required for FA3",
    ),
)
NEEDS_HOPPER = replace(
    gpu.OPTION,
    messages=("Only Hopper supports different V headdim", "q_v is only supported for Hopper GPUs"),
)


def names(function: str) -> list[str]:
    """The aliases of `flash_attn_interface.FUNCTION`."""
    return [f"flash_attn_3.{function}", f"flash_attn_3.flash_attn_interface.{function}"]


def check_inputs(q: Array, k: Array, v: Array, qv: Array | None, window_size: Any, num_splits: int) -> None:
    require(window_size is not None and len(window_size) == 2, flash.WINDOW)
    require(q.dtype == k.dtype == v.dtype, flash.MIXED_DTYPES)
    require(dtype(q) in DTYPES, flash.INPUT_DTYPE)
    flash.check_version_3_widths(q, v)
    require(num_splits <= 256, flash.SPLITS)
    gpu.check_kernel(gpu.FROM_AMPERE, flash.GPU)
    require(dtype(q) != flash.FP8 or gpu.is_in(">=9"), NEEDS_HOPPER)
    require(q.shape[-1] == v.shape[-1] or gpu.is_in(gpu.HOPPER), NEEDS_HOPPER)
    if qv is not None:
        expected_shape = layouts.result_shape(q, v)
        require(qv.shape == expected_shape, flash.LATENT_QUERY)
        require(qv.dtype == q.dtype and dtype(q) in common.HALF, flash.LATENT_QUERY)
        require(q.shape[-1] <= 64 and v.shape[-1] >= 256, flash.LATENT_QUERY)
        require(qv.stride(-1) == 1, flash.NOT_CONTIGUOUS)
        require(on_device(qv), flash.ON_DEVICE)


def check_value_strides(v: Array) -> None:
    """The wrapper copies other strided values, but hands on those that are contiguous along the tokens."""
    require(v.stride(-1) == 1 or v.stride(-3) != 1, flash.NOT_CONTIGUOUS)


def check_scaling(
    q: Array, k: Array, cu_seqlens_q: Array | None, q_descale: Array, k_descale: Array, v_descale: Array, sinks: Array
) -> None:
    """The kernel ignores descales unless the inputs are fp8."""
    if dtype(q) == flash.FP8:
        batch = q.shape[0] if cu_seqlens_q is None else len(cu_seqlens_q) - 1
        flash.check_descales(q_descale, k_descale, v_descale, batch, k.shape[-2])
    if sinks is not None:
        require(dtype(sinks) == "bfloat16" and sinks.shape == (q.shape[-2],) and contiguous(sinks), flash.SINKS)
        require(on_device(sinks), flash.ON_DEVICE)


def check_longest(offsets: Array | None, used: Array | None, longest: Any) -> None:
    if offsets is not None:
        require(longest is not None, MAXIMUM)
        if longest is not None:
            request_lengths = layouts.request_lengths(offsets, used)
            require(each_at_most(request_lengths, integer(longest)), flash.MAX_LENGTH)


def check_lengths(
    q: Array,
    k: Array,
    cu_seqlens_q: Array | None,
    cu_seqlens_k: Array | None,
    seqused_q: Array | None,
    seqused_k: Array | None,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    causal: bool,
) -> None:
    """For `flash_attn_varlen_func`."""
    layouts.check_rows(q, cu_seqlens_q, seqused_q)
    layouts.check_rows(k, cu_seqlens_k, seqused_k)
    check_longest(cu_seqlens_q, seqused_q, max_seqlen_q)
    check_longest(cu_seqlens_k, seqused_k, max_seqlen_k)
    if cu_seqlens_q is not None and cu_seqlens_k is not None and seqused_q is None:
        flash.check_advice(cu_seqlens_q, layouts.request_lengths(cu_seqlens_k, seqused_k), causal)


def check_new_keys(q: Array, k_cache: Array, v_cache: Array, k: Array, v: Array, offsets: Array, batch: int) -> None:
    require(k.ndim == (4 if offsets is None else 3), kvcache.APPEND, stop=True)
    require(k.shape[:-1] == v.shape[:-1], kvcache.APPEND)
    require(k.shape[-2:] == k_cache.shape[2:], kvcache.APPEND)
    require(v.shape[-1] == v_cache.shape[3], kvcache.APPEND)
    require(q.dtype == k.dtype == v.dtype, flash.MIXED_DTYPES)
    require(on_device(k, v), flash.ON_DEVICE)
    if offsets is None:
        require(k.shape[0] == batch, kvcache.APPEND)
    else:
        layouts.check_vector(offsets, batch + 1)
        layouts.check_rows(k, offsets, None)


def check_rotary(q: Array, k: Array | None, cos: Array, sin: Array, page_table: Array | None, page_size: int) -> None:
    require(k is not None and sin is not None, kvcache.ROTARY, stop=True)
    require(cos.ndim == 2 and cos.shape == sin.shape, kvcache.ROTARY, stop=True)
    require(q.dtype == cos.dtype == sin.dtype, flash.MIXED_DTYPES)
    require(on_device(cos, sin), flash.ON_DEVICE)
    if cos.stride(1) == 1 and sin.stride(1) == 1:  # Otherwise the wrapper copies.
        require(contiguous(cos) and contiguous(sin), flash.NOT_CONTIGUOUS)
    rotated_width = 2 * cos.shape[1]
    require(rotated_width % 16 == 0 and rotated_width <= q.shape[-1], kvcache.ROTARY)
    if page_table is not None:
        require(cos.shape[0] >= page_table.shape[1] * page_size, kvcache.ROTARY)


def sums(left: list[int], right: list[int]) -> list[int]:
    return [first + second for first, second in zip(left, right, strict=False)]


def check_cache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None,
    v: Array | None,
    cache_seqlens: Any,
    cache_batch_idx: Array | None,
    cache_leftpad: Array | None,
    page_table: Array | None,
    cu_seqlens_q: Array | None,
    cu_seqlens_k_new: Array | None,
    max_seqlen_q: Any,
) -> None:
    """The shapes and lengths of `flash_attn_with_kvcache`. Without `k`, the kernel ignores `cu_seqlens_k_new`."""
    used = None if isinstance(cache_seqlens, int) else cache_seqlens
    layouts.check_shapes(q, k_cache, v_cache, cu_seqlens_q, None, None, used, page_table, cache_batch_idx is not None)
    require(k_cache.stride(-1) == 1 and v_cache.stride(-1) == 1, flash.NOT_CONTIGUOUS)
    layouts.check_rows(q, cu_seqlens_q, None)
    check_longest(cu_seqlens_q, None, max_seqlen_q)
    batch = q.shape[0] if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    layouts.check_vector(cache_leftpad, batch)
    if k is not None:
        require(v is not None and cache_seqlens is not None, kvcache.APPEND, stop=True)
        check_new_keys(q, k_cache, v_cache, k, v, cu_seqlens_k_new, batch)
    if cache_batch_idx is not None:
        require(dtype(cache_batch_idx) == "int32" and cache_batch_idx.ndim == 1, layouts.INTEGERS, stop=True)
        require(on_device(cache_batch_idx), flash.ON_DEVICE)
        require(len(cache_batch_idx) >= batch, flash.LENGTH_COUNT)
        rows = k_cache.shape[0] if page_table is None else page_table.shape[0]
        require(each_between(lengths(cache_batch_idx)[:batch], 0, rows - 1), kvcache.CACHE_ROW)

    capacity = k_cache.shape[1] if page_table is None else page_table.shape[1] * k_cache.shape[1]
    if used is not None:
        require(each_at_least(lengths(used), 0), common.NEGATIVE_LENGTH)
        if k is None:
            total_keys: Any = lengths(used)
        elif cu_seqlens_k_new is None:
            total_keys = each_plus(lengths(used), k.shape[1])
        else:
            total_keys = sums(lengths(used), layouts.request_lengths(cu_seqlens_k_new, None))
        if page_table is None:
            require(each_at_most(total_keys, capacity), kvcache.OVERFLOW)
        else:
            require(each_at_most(total_keys, capacity), common.TABLE_WIDTH)
    elif cache_seqlens is None:
        total_keys = capacity
    else:
        require(cache_seqlens >= 0, common.NEGATIVE_LENGTH)
        require(q.shape[0] == batch, kvcache.LENGTHS_FORM)
        if k is not None and cu_seqlens_k_new is not None:
            not_covered("packed new keys beside one length for all requests have no rules")
        total_keys = cache_seqlens if k is None else cache_seqlens + k.shape[1]
        require(total_keys <= capacity, kvcache.OVERFLOW)
    if cache_leftpad is not None:
        require(each_at_least(lengths(cache_leftpad), 0), common.NEGATIVE_LENGTH)
        require(each_at_most(lengths(cache_leftpad), total_keys), kvcache.LEFT_PADDING)
    if page_table is not None and cache_batch_idx is None:
        require(blocks_in_range(page_table, total_keys, k_cache.shape[1], k_cache.shape[0]), common.BLOCK_ID)


def leave_if_rows_are_chosen(page_table: Array | None, cache_batch_idx: Array | None) -> None:
    if page_table is not None and cache_batch_idx is not None:
        not_covered("the pages in rows that cache_batch_idx chooses are not checked")


def result_dtype(q: Array) -> str:
    return "bfloat16" if dtype(q) == flash.FP8 else dtype(q)


def result(q: Array, v: Array) -> Array:
    return tensor(layouts.result_shape(q, v), result_dtype(q))


def with_lse(q: Array, v: Array) -> Any:
    return result(q, v), tensor(layouts.lse_shape(q), "float32")


def with_splits(q: Array, v: Array) -> Any:
    """The last two are the results and log-sum-exps of each split."""
    partial = unknown("the kernel chooses its splits")
    return result(q, v), tensor(layouts.lse_shape(q), "float32"), partial, partial
