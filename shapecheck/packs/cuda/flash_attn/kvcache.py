"""`flash_attn.flash_attn_with_kvcache`."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.rotary import rotate_by_angle
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flash_arithmetic import Options, attend_batched
from shapecheck.packs.cuda.flash_attn import checks as upstream
from shapecheck.vocabulary import (
    Array,
    blocks_in_range,
    contiguous,
    dtype,
    each_at_least,
    each_at_most,
    each_between,
    each_plus,
    lengths,
    on_device,
    tensor,
    version_in,
)

LENGTHS_FORM = Rule(
    "kvcache-lengths-form",
    "cache_seqlens is an int, or an int32 tensor with one length for each request",
    hint="up to flash-attn 2.8.3 an int works only if the cache has exactly one row for each request",
    source=upstream.API + ", and flash_attn/flash_attn_interface.py",
    messages=("seqlens_k must have dtype int32",),
)
APPEND = Rule(
    "kvcache-append",
    "new keys come with values and cache_seqlens, and both have the shape (batch, new tokens, key heads, width)",
    hint="pass k, v and cache_seqlens together; cache_seqlens says where the new tokens go",
    source=upstream.API,
    messages=(
        "is supplied, v... must also be passed in",
        "is supplied, seqlens_k must also be passed in",
        "k_new must have shape",
        "v_new must have shape",
    ),
)
OVERFLOW = Rule(
    "kvcache-overflow",
    "the cached and the new tokens of a request must fit in its row of the cache",
    hint="cache_seqlens counts the tokens before this call; allocate the cache with room for the new ones",
    source=upstream.KERNELS + "; flash-attention#638",
    messages=("it must have seqlen <= the seqlen of the KV cache",),
)
PAGED_OPTIONS = Rule(
    "kvcache-paged-options",
    "a paged cache takes neither cache_batch_idx nor cache_leftpad",
    hint="select and order the requests through the rows of block_table",
    source=upstream.API,
    messages=(
        "Paged KVcache does not support cache_batch_idx",
        "We don't support Paged KV and leftpad_k running at the same time",
    ),
)
CACHE_ROW = Rule(
    "kvcache-row-out-of-range",
    "each request needs a row of the cache: row i, or the one that cache_batch_idx names",
    hint="pass block_table if the first axis of the cache counts blocks",
    source=upstream.KERNELS,
)
ROTARY = Rule(
    "kvcache-rotary",
    "rotary tables apply to new keys, and are two like tensors of shape (positions, half the rotated width)",
    hint="cover every position of the cache, in the dtype of q, and rotate a multiple of 16 columns of each head",
    source=upstream.API,
    messages=(
        "If rotary cos/sin are provided",
        "If rotary cos is provided, rotary sin must also be provided",
        "rotary_dim must be <= headdim",
        "Only rotary dimensions divisible by 16",
        "cos/sin seqlen must be at least the seqlen of KV cache",
    ),
)
LEFT_PADDING = Rule(
    "kvcache-left-padding",
    "the padding is part of a request's length, so it cannot be longer",
    hint="count the left padding in cache_seqlens",
    source=upstream.KERNELS,
)


def check_append(q: Array, k_cache: Array, k: Array, v: Array, cache_seqlens: Any, capacity: int) -> None:
    require(v is not None and cache_seqlens is not None, APPEND, stop=True)
    expected_shape = (q.shape[0], k.shape[1], k_cache.shape[2], q.shape[3])
    require(k.shape == expected_shape and v.shape == expected_shape, APPEND)
    require(q.dtype == k.dtype == v.dtype, flash.MIXED_DTYPES)
    require(on_device(k, v), flash.ON_DEVICE)
    token_axis = 1
    require(q.shape[token_axis] <= capacity, OVERFLOW)


def check_rotary(q: Array, k: Array | None, rotary_cos: Array, rotary_sin: Array, capacity: int) -> None:
    require(k is not None and rotary_sin is not None, ROTARY, stop=True)
    require(rotary_cos.ndim == 2 and rotary_cos.shape == rotary_sin.shape, ROTARY, stop=True)
    require(q.dtype == rotary_cos.dtype == rotary_sin.dtype, flash.MIXED_DTYPES)
    require(contiguous(rotary_cos) and contiguous(rotary_sin), flash.NOT_CONTIGUOUS)
    require(on_device(rotary_cos, rotary_sin), flash.ON_DEVICE)
    rotated_width, padded_head_width = 2 * rotary_cos.shape[1], (q.shape[3] + 7) // 8 * 8
    require(rotated_width % 16 == 0 and rotated_width <= padded_head_width, ROTARY)
    require(rotary_cos.shape[0] >= capacity, ROTARY)


@contract_for("flash_attn.flash_attn_with_kvcache", aliases=["flash_attn.flash_attn_interface.flash_attn_with_kvcache"])
def flash_attn_with_kvcache(
    q: Shaped[Array, "batch queries heads width"],
    k_cache: Shaped[Array, "_ _ _ _"],
    v_cache: Shaped[Array, "_ _ _ _"],
    k: Shaped[Array, "_ _ _ _"] | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Int32[Array, "batch"] | None = None,
    cache_leftpad: Int32[Array, "batch"] | None = None,
    block_table: Int32[Array, "rows columns"] | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    batch, queries, heads, _ = q.shape
    upstream.check_inputs(q, k_cache, v_cache, batch, window_size, alibi_slopes)
    require(k_cache.stride(-1) == 1 and v_cache.stride(-1) == 1, flash.NOT_CONTIGUOUS)
    require(on_device(cache_batch_idx, cache_leftpad, block_table), flash.ON_DEVICE)
    require(num_splits <= 128, flash.SPLITS)
    if num_splits > 1:  # The splits take one axis, so requests and heads share the other.
        require(batch * k_cache.shape[2] <= flash.GRID_LIMIT, flash.GRID)
    capacity = k_cache.shape[1] if block_table is None else block_table.shape[1] * k_cache.shape[1]
    new_tokens = 0 if k is None else k.shape[1]
    if k is not None:
        check_append(q, k_cache, k, v, cache_seqlens, capacity)
    if rotary_cos is not None:
        check_rotary(q, k, rotary_cos, rotary_sin, capacity)

    if cache_seqlens is None:
        total_keys: Any = capacity
    elif isinstance(cache_seqlens, int):
        if version_in("flash-attn", "<=2.8.3"):
            require(k_cache.shape[0] == batch, LENGTHS_FORM)
        require(cache_seqlens >= 0, common.NEGATIVE_LENGTH)
        require(cache_seqlens + new_tokens <= capacity, OVERFLOW)
        total_keys = cache_seqlens + new_tokens
    else:
        require(dtype(cache_seqlens) == "int32" and cache_seqlens.ndim == 1, LENGTHS_FORM, stop=True)
        require(len(cache_seqlens) == batch, flash.LENGTH_COUNT)
        require(contiguous(cache_seqlens), flash.NOT_CONTIGUOUS)
        require(on_device(cache_seqlens), flash.ON_DEVICE)
        require(each_at_least(lengths(cache_seqlens), 0), common.NEGATIVE_LENGTH)
        room_before_new_tokens = capacity - new_tokens
        require(each_at_most(lengths(cache_seqlens), room_before_new_tokens), OVERFLOW)
        total_keys = each_plus(lengths(cache_seqlens), new_tokens)

    # The wrapper copies a strided block_table or cache_batch_idx.
    if block_table is not None:
        require(k_cache.shape[1] % 256 == 0, upstream.PAGE_SIZE)
        require(cache_batch_idx is None and cache_leftpad is None, PAGED_OPTIONS)
        require(block_table.shape[0] == batch, flash.TABLE_ROWS)
        require(blocks_in_range(block_table, total_keys, k_cache.shape[1], k_cache.shape[0]), common.BLOCK_ID)
    elif cache_batch_idx is None:
        require(k_cache.shape[0] >= batch, CACHE_ROW)
    else:
        require(each_between(lengths(cache_batch_idx), 0, k_cache.shape[0] - 1), CACHE_ROW)
    if cache_leftpad is not None:
        require(contiguous(cache_leftpad), flash.NOT_CONTIGUOUS)
        require(each_at_least(lengths(cache_leftpad), 0), common.NEGATIVE_LENGTH)
        require(each_at_most(lengths(cache_leftpad), total_keys), LEFT_PADDING)

    result = tensor(q.shape, q.dtype)
    return (result, tensor((batch, heads, queries), "float32")) if return_softmax_lse else result


@reference_for("flash_attn.flash_attn_with_kvcache", ignored=["num_splits"])
def compute(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None,
    v: Array,
    rotary_cos: Array | None,
    rotary_sin: Array,
    cache_seqlens: Array | int | None,
    cache_batch_idx: Array | None,
    cache_leftpad: Array | None,
    block_table: Array | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    rotary_interleaved: bool,
    alibi_slopes: Array | None,
    return_softmax_lse: bool,
) -> Any:
    import torch

    options, batch, page = (
        Options(q, softmax_scale, causal, window_size, softcap, alibi_slopes),
        len(q),
        k_cache.shape[1],
    )
    if block_table is None:  # Each row of the cache is then one page.
        block_table = (torch.arange(batch) if cache_batch_idx is None else cache_batch_idx)[:, None]
    held = torch.as_tensor(block_table.shape[1] * page if cache_seqlens is None else cache_seqlens).long().expand(batch)
    if k is not None:
        places = held[:, None] + torch.arange(k.shape[1])
        if rotary_cos is not None:
            in_order = options.left is not None or options.right is not None
            own = held[:, None] + torch.arange(q.shape[1]) * in_order
            q = rotate_by_angle(q, rotary_cos[own, None], rotary_sin[own, None], rotary_interleaved)
            k = rotate_by_angle(k, rotary_cos[places, None], rotary_sin[places, None], rotary_interleaved)
        slots = (block_table.long().gather(1, places // page) * page + places % page).flatten()
        paging.write(k_cache, slots, k.flatten(0, 1))
        paging.write(v_cache, slots, v.flatten(0, 1))
        held = held + k.shape[1]
    starts = [0] * batch if cache_leftpad is None else paging.integers(cache_leftpad)
    keys = [
        (
            paging.read(k_cache, row, end - at, k_cache.shape[2], at),
            paging.read(v_cache, row, end - at, k_cache.shape[2], at),
        )
        for row, at, end in zip(block_table, starts, paging.integers(held), strict=True)
    ]
    out, lse = attend_batched(q, keys, options)
    return (out, lse) if return_softmax_lse else out
