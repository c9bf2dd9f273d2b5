"""Sparse attention over MLA's latent cache. `sparse_indices` names each token's keys within its request.

A quantised cache packs each token into 656 bytes: the latent, the rotated part in the query's dtype, and a float32
scale for each 128 items of the latent.
"""

import math
from collections.abc import Callable

from jaxtyping import Float, Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.sparse import arithmetic, checks
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import unwritten
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, dtype, each_at_most, lengths, not_covered, on_device, tensor

PLAIN = "torch.ops._C_ascend.npu_sparse_flash_attention"
QUANTISED = "torch_npu.npu_kv_quant_sparse_flash_attention"
OWN_QUANTISED = "torch.ops._C_ascend.npu_kv_quant_sparse_flash_attention"

LATENT, ROPE, TILE, PACKED = 512, 64, 128, 656
POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128)

INDICES = Rule(
    "sparse-indices-shape",
    "sparse_indices is (rows of the query, 1, picked keys)",
    hint="slice, pad or gather the indices together with the query",
    source=checks.ATTENTION,
)
WIDTH = Rule(
    "sparse-latent-width",
    "the latent is 512 wide and the rotated part 64; a quantised cache packs them into 656 bytes",
    hint="the model needs kv_lora_rank=512 and qk_rope_head_dim=64",
    source=checks.ATTENTION,
    messages=("qk_head_dim only support 512", "rope_head_dim should be 64"),
)
ROTATED = Rule(
    "sparse-rope-mismatch",
    "query_rope and key_rope come together, and have the tokens and heads of query and key",
    hint="slice or gather both parts alike",
    source=checks.ATTENTION,
    messages=(
        "Rope exists, they should be both null or exist",
        "The dimensions of query and query_rope should be equal",
    ),
)
GROUP = Rule(
    "sparse-block-size",
    "sparse_block_size is a power of two that divides the block size: up to 128, 16 if quantised, 1 on Ascend 950",
    hint="pass 1 for indices of tokens",
    source=checks.ATTENTION,
    messages=("561002", "sparseBlockSize should be be in range"),
)
BEYOND = Rule(
    "sparse-index-beyond-keys",
    "an index names a key of its own request, and the kernel passes over any that is higher",
    "warning",
    hint="pass the indexer's rows for this batch: positions within a request, not slots of the cache",
    source=checks.ATTENTION,
)
DROPPED = Rule(
    "sparse-index-after-padding",
    "the kernel stops at a row's first negative index, and so loses the keys that are named after it",
    "warning",
    hint="move the -1 entries to the end of each row",
    source=checks.ATTENTION,
)


def taken_indices(indices: Array, ends: list[int], key_lengths: list[int], sparse_mode: int, group: int) -> list[Array]:
    """For each request, the indices that the kernel looks at, with -1 for the rest. Padding requests have none."""
    import numpy as np

    entries = np.asarray(indices if isinstance(indices, np.ndarray) else indices.cpu())[:, 0]
    taken = []
    for start, end, keys in zip([0, *ends], ends, key_lengths, strict=False):
        rows = entries[start : end if end - start <= keys else start, : max(keys, 0)]
        visible = keys - np.arange(len(rows))[::-1, None] * (sparse_mode == 3)
        taken.append(np.where(np.arange(rows.shape[1]) * group < visible, rows, -1))
    return taken


def check_picked(sparse_indices: Array, query_ends: Array, key_lengths: Array, sparse_mode: int, group: int) -> None:
    taken = taken_indices(sparse_indices, lengths(query_ends), lengths(key_lengths), sparse_mode, group)
    highest_picked = [int(rows.max(initial=-1)) for rows in taken]
    last_key = [max(keys - 1, -1) // group for keys in lengths(key_lengths)]
    require(each_at_most(highest_picked, last_key), BEYOND)
    gaps_before_keys = sum([int(((rows[:, :-1] < 0) & (rows[:, 1:] >= 0)).sum()) for rows in taken])
    require(gaps_before_keys == 0, DROPPED)


def check_indices(query: Array, key: Array, sparse_indices: Array, sparse_block_size: int, largest: int) -> None:
    require(on_device(sparse_indices), ON_NPU)
    require(sparse_indices.ndim == 3, common.RANK, stop=True)
    require(sparse_indices.shape[0] == query.shape[0], INDICES)
    require(sparse_indices.shape[1] == 1 and sparse_indices.shape[2] > 0, INDICES, stop=True)
    require(sparse_block_size in POWERS_OF_TWO and sparse_block_size <= largest, GROUP, stop=True)
    require(key.shape[1] % sparse_block_size == 0, GROUP)
    if chip() == "950":
        require(sparse_block_size == 1, GROUP)


def check_rope(query: Array, key: Array, query_rope: Array, key_rope: Array) -> None:
    require(query_rope is not None and key_rope is not None, ROTATED, stop=True)
    require(on_device(query_rope, key_rope), ON_NPU)
    require(query_rope.shape[:-1] == query.shape[:-1] and key_rope.shape[:-1] == key.shape[:-1], ROTATED, stop=True)
    require(query_rope.shape[2] == ROPE and key_rope.shape[3] == ROPE, WIDTH)
    require(query.dtype == query_rope.dtype == key_rope.dtype, common.MIXED_DTYPES)


def check_quantised(query: Array, key: Array, value: Array, rope_head_dim: int) -> None:
    require(on_device(value), ON_NPU)
    require(dtype(query) in common.HALF, common.INPUT_DTYPE)
    require(dtype(key) in ("int8", "float8_e4m3fn"), common.INPUT_DTYPE)
    require(key.dtype == value.dtype, common.MIXED_DTYPES)
    require(key.shape[:-1] == value.shape[:-1], common.KEY_VALUE)
    require(query.shape[2] == LATENT + ROPE and key.shape[3] == PACKED and rope_head_dim == ROPE, WIDTH)
    if chip() in ("A2", "A3"):
        require(dtype(key) != "float8_e4m3fn", common.INPUT_DTYPE)
        require(query.shape[1] in POWERS_OF_TWO, checks.HEADS)
    else:
        require(query.shape[1] in POWERS_OF_TWO or query.shape[1] == 48, checks.HEADS)


def results(query: Array, return_softmax_lse: bool) -> tuple[Array, Array, Array]:
    """The output, each head's highest score, and the sum of its weights relative to that score."""
    shape = (1, query.shape[0], query.shape[1]) if return_softmax_lse else (0,)
    out = tensor((query.shape[0], query.shape[1], LATENT), query.dtype)
    return out, tensor(shape, "float32"), tensor(shape, "float32")


@contract_for(PLAIN)
def npu_sparse_flash_attention(
    query: Float[Array, "..."],
    key: Float[Array, "..."],
    value: Float[Array, "..."],
    sparse_indices: Int32[Array, "..."],
    scale_value: float,
    *,
    block_table: Int32[Array, "_ _"] | None = None,
    actual_seq_lengths_query: Int32[Array, "_"] | None = None,
    actual_seq_lengths_kv: Int32[Array, "_"] | None = None,
    query_rope: Float[Array, "..."] | None = None,
    key_rope: Float[Array, "..."] | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = checks.UNBOUNDED,
    next_tokens: int = checks.UNBOUNDED,
    attention_mode: int = 2,
    return_softmax_lse: bool = False,
) -> tuple[Array, Array, Array]:
    require(attention_mode == 2, checks.OPTION)
    require(dtype(query) in common.HALF, common.INPUT_DTYPE)
    require(query.dtype == key.dtype == value.dtype, common.MIXED_DTYPES)
    require(on_device(value), ON_NPU)
    require(key.shape == value.shape, common.KEY_VALUE)
    checks.check_options(layout_query, layout_kv, sparse_mode, pre_tokens, next_tokens)
    checks.check_batch(query, key, actual_seq_lengths_query, actual_seq_lengths_kv, block_table)
    check_indices(query, key, sparse_indices, sparse_block_size, 128)
    check_picked(sparse_indices, actual_seq_lengths_query, actual_seq_lengths_kv, sparse_mode, sparse_block_size)
    require(query.shape[2] == LATENT and key.shape[3] == LATENT, WIDTH)
    if chip() == "950":
        require(query.shape[1] <= 128, checks.HEADS)
    else:
        require(query.shape[1] <= 64 or query.shape[1] == 128, checks.HEADS)
    if query_rope is not None or key_rope is not None:  # Later releases take models that rotate nothing.
        check_rope(query, key, query_rope, key_rope)
    return results(query, return_softmax_lse)


@contract_for(OWN_QUANTISED)
def own_kv_quant_sparse_flash_attention(
    query: Float[Array, "..."],
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    sparse_indices: Int32[Array, "..."],
    scale_value: float,
    *,
    key_quant_mode: int = 1,
    value_quant_mode: int = 1,
    key_dequant_scale: Array | None = None,
    value_dequant_scale: Array | None = None,
    block_table: Int32[Array, "_ _"] | None = None,
    actual_seq_lengths_query: Int32[Array, "_"] | None = None,
    actual_seq_lengths_kv: Int32[Array, "_"] | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = checks.UNBOUNDED,
    next_tokens: int = checks.UNBOUNDED,
    attention_mode: int = 2,
    quant_scale_repo_mode: int = 1,
    tile_size: int = TILE,
    rope_head_dim: int = ROPE,
    return_softmax_lse: bool = False,
) -> tuple[Array, Array, Array]:
    require(key_quant_mode == 2 and value_quant_mode == 2 and attention_mode == 2, checks.OPTION)
    require(quant_scale_repo_mode == 1 and tile_size == TILE, checks.OPTION)
    checks.check_options(layout_query, layout_kv, sparse_mode, pre_tokens, next_tokens)
    checks.check_batch(query, key, actual_seq_lengths_query, actual_seq_lengths_kv, block_table)
    check_indices(query, key, sparse_indices, sparse_block_size, 16)
    check_picked(sparse_indices, actual_seq_lengths_query, actual_seq_lengths_kv, sparse_mode, sparse_block_size)
    check_quantised(query, key, value, rope_head_dim)
    if key_dequant_scale is not None or value_dequant_scale is not None:
        skip("key_dequant_scale and value_dequant_scale")
    return results(query, return_softmax_lse)


@contract_for(QUANTISED, aliases=["torch.ops.npu.npu_kv_quant_sparse_flash_attention"])
def npu_kv_quant_sparse_flash_attention(
    query: Float[Array, "..."],
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    sparse_indices: Int32[Array, "..."],
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    *,
    key_dequant_scale: Array | None = None,
    value_dequant_scale: Array | None = None,
    block_table: Int32[Array, "_ _"] | None = None,
    actual_seq_lengths_query: Int32[Array, "_"] | None = None,
    actual_seq_lengths_kv: Int32[Array, "_"] | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = checks.UNBOUNDED,
    next_tokens: int = checks.UNBOUNDED,
    attention_mode: int = 0,
    quant_scale_repo_mode: int = 1,
    tile_size: int = TILE,
    rope_head_dim: int = ROPE,
    key_dtype: int | None = None,
    value_dtype: int | None = None,
    sinks: Array | None = None,
    return_softmax_lse: bool = False,
) -> Array:
    checks.check_options(layout_query, layout_kv, sparse_mode, pre_tokens, next_tokens)
    checks.check_batch(query, key, actual_seq_lengths_query, actual_seq_lengths_kv, block_table)
    check_indices(query, key, sparse_indices, sparse_block_size, 16)
    check_picked(sparse_indices, actual_seq_lengths_query, actual_seq_lengths_kv, sparse_mode, sparse_block_size)
    if key_dtype is not None or value_dtype is not None or key_quant_mode == 3 or return_softmax_lse:
        not_covered("dtypes that torch lacks, and what later releases add")
    require(key_quant_mode == 2 and value_quant_mode == 2 and attention_mode == 2, checks.OPTION)
    require(quant_scale_repo_mode == 1 and tile_size == TILE, checks.OPTION)
    if chip() in ("A2", "A3"):
        require(sinks is None, checks.OPTION)
    check_quantised(query, key, value, rope_head_dim)
    if key_dequant_scale is not None or value_dequant_scale is not None:
        skip("key_dequant_scale and value_dequant_scale")
    return results(query, False)[0]


def attend(
    query: Array,
    read: Callable[[int, int], tuple[Array, Array]],
    requests: list[tuple[slice, int]],
    sparse_indices: Array,
    scale: float,
    sparse_mode: int,
    with_sums: bool,
) -> tuple[Array, Array, Array]:
    """`read` gives a request's keys and values in float32, from its number and its key count.

    The kernel looks at no more indices than the token may see keys, stops at a negative one, and skips those too high.
    """
    import torch

    tokens, heads, _ = query.shape
    out = unwritten(query, tokens, heads, LATENT)
    highest, total = (unwritten(query, 1, tokens, heads, dtype=torch.float32) for _ in range(2))
    for at, (rows, count) in enumerate(requests):
        out[rows], highest[0, rows], total[0, rows] = 0, 0, 0
        if not count:
            continue
        keys, values = read(at, count)
        for some, visible in arithmetic.pieces(rows, count, heads, sparse_mode):
            picked = sparse_indices[some, 0, :count].long()
            used = (picked.cummin(1)[0] >= 0) & (picked < visible) & (torch.arange(picked.shape[1]) < visible)
            times = keys.new_zeros(len(picked), count).scatter_add_(1, picked * used, used.float())
            if not used.any():
                continue
            seen = times.any(0)  # The rest may hold NaN, which a weight of zero would not keep out.
            times = times[:, None, seen]
            scores = (query[some].float() @ keys[seen].T * scale).masked_fill_(times == 0, -math.inf)
            top = scores.amax(2).masked_fill_(~used.any(1, keepdim=True), 0)
            weights = scores.sub_(top[..., None]).exp_().mul_(times)
            highest[0, some], total[0, some] = top, weights.sum(2)
            out[some] = weights @ values[seen] / total[0, some, :, None].clamp(min=1)
    return (out, highest, total) if with_sums else (out, total.new_empty(0), total.new_empty(0))


@reference_for(PLAIN)
def compute(
    query: Array,
    key: Array,
    value: Array,
    sparse_indices: Array,
    scale_value: float,
    block_table: Array,
    actual_seq_lengths_query: Array,
    actual_seq_lengths_kv: Array,
    query_rope: Array | None,
    key_rope: Array | None,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    return_softmax_lse: bool,
) -> tuple[Array, Array, Array]:
    import torch

    def read(at: int, count: int) -> tuple[Array, Array]:
        parts = [arithmetic.cached(cache, block_table[at], count) for cache in (key, key_rope) if cache is not None]
        return torch.cat(parts, 1).float(), arithmetic.cached(value, block_table[at], count).float()

    requests = arithmetic.requests((layout_query, layout_kv), actual_seq_lengths_query, actual_seq_lengths_kv)
    whole = query if query_rope is None else torch.cat([query, query_rope], 2)
    return attend(whole, read, requests, sparse_indices, scale_value, sparse_mode, return_softmax_lse)


# Values are the latent of the keys, and the modes have one value that the rules allow.
@reference_for(OWN_QUANTISED, ignored=["value", "value_quant_mode", "attention_mode"])
def compute_quantised(
    query: Array,
    key: Array,
    sparse_indices: Array,
    scale_value: float,
    key_quant_mode: int,
    block_table: Array,
    actual_seq_lengths_query: Array,
    actual_seq_lengths_kv: Array,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    return_softmax_lse: bool,
) -> tuple[Array, Array, Array]:
    import torch

    def read(at: int, count: int) -> tuple[Array, Array]:
        packed = arithmetic.cached(key, block_table[at], count)
        latent, rotated, scales = packed.tensor_split([LATENT, LATENT + 2 * ROPE], 1)
        latent = (latent.float() * scales.view(torch.float32).repeat_interleave(TILE, 1)).to(query.dtype)
        return torch.cat([latent, rotated.view(query.dtype)], 1).float(), latent.float()

    if key_quant_mode != 2:
        raise not_modelled(f"key_quant_mode={key_quant_mode}")
    requests = arithmetic.requests((layout_query, layout_kv), actual_seq_lengths_query, actual_seq_lengths_kv)
    return attend(query, read, requests, sparse_indices, scale_value, sparse_mode, return_softmax_lse)


@reference_for(QUANTISED, ignored=["value", "value_quant_mode", "attention_mode"])
def compute_output(
    query: Array,
    key: Array,
    sparse_indices: Array,
    scale_value: float,
    key_quant_mode: int,
    block_table: Array,
    actual_seq_lengths_query: Array,
    actual_seq_lengths_kv: Array,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
) -> Array:
    batch = (block_table, actual_seq_lengths_query, actual_seq_lengths_kv, layout_query, layout_kv)
    return compute_quantised(query, key, sparse_indices, scale_value, key_quant_mode, *batch, sparse_mode, False)[0]
