"""torch's `scaled_dot_product_attention`. The rules were checked against the real function on a CPU."""

from dataclasses import replace
from typing import Any

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, dtype, tensor

_SOURCE = "source: pytorch 001077cb, aten/src/ATen/native/transformers/attention.cpp"
FLOATS = ("float16", "bfloat16", "float32", "float64")

BROADCAST = Rule(
    "broadcast-mismatch",
    "the axes before the last two broadcast among query, key and value, and the mask broadcasts to the scores",
    hint="look for a missing slice, unsqueeze or transpose; fewer key heads than query heads need enable_gqa=True",
    source=_SOURCE,
    messages=("The expanded size of the tensor ... must match the existing size ... Target sizes",),
)
MASK_DTYPE = Rule(
    "sdpa-mask-dtype",
    "a mask is bool, float32, or of the query's dtype",
    hint="convert a mask of ones and zeros with .bool(), and cast an additive one to the query's dtype",
    source=_SOURCE,
    messages=("Expected attn_mask dtype to be bool or float", "invalid dtype for bias - should match query's dtype"),
)
MASK_AND_CAUSAL = Rule(
    "sdpa-mask-and-causal",
    "some backends apply both a mask and is_causal, but the plain one refuses them together",
    "warning",
    hint="fold the causal pattern into the mask, and pass is_causal=False",
    source=_SOURCE,
    messages=("Explicit attn_mask should not be set when is_causal=True",),
)
CAUSAL_CORNER = Rule(
    "sdpa-causal-top-left",
    "is_causal is aligned top left, so a single query sees only the first key",
    "warning",
    hint="pass is_causal=False when decoding one token",
    source="doc: torch 2.13, scaled_dot_product_attention",
)
DROPOUT = Rule(
    "sdpa-dropout-range",
    "dropout_p is a probability",
    hint="pass a number from 0 to 1, and 0 for inference",
    source=_SOURCE,
    messages=("dropout probability has to be between 0 and 1",),
)
MIXED_DTYPES = replace(common.MIXED_DTYPES, messages=("Expected query, key, and value to have the same dtype",))
RANK = replace(common.RANK, messages=("Expected query, key, and value to all be ... at least 2 dimensional",))
HEAD_GROUPS = replace(common.HEAD_GROUPS, messages=("Number of heads in key and value must divide the number of",))


def broadcast(batch: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
    if batch == other:
        return batch
    shared = min(len(batch), len(other))
    sizes = list(batch[: len(batch) - shared] + other[: len(other) - shared])
    for axis in range(-shared, 0):
        require(batch[axis] == other[axis] or 1 in (batch[axis], other[axis]), BROADCAST, stop=True)
        sizes.append(other[axis] if batch[axis] == 1 else batch[axis])
    return tuple(sizes)


def check_mask(attn_mask: Array, query: Array, key: Array, batch: tuple[Any, ...]) -> None:
    require(attn_mask.ndim <= len(batch) + 2, BROADCAST, stop=True)
    if attn_mask.ndim >= 1:
        require(attn_mask.shape[-1] in (1, key.shape[-2]), BROADCAST)
    if attn_mask.ndim >= 2:
        require(attn_mask.shape[-2] in (1, query.shape[-2]), BROADCAST)
    for axis in range(-attn_mask.ndim, -2):
        require(attn_mask.shape[axis] in (1, batch[axis + 2]), BROADCAST)


@contract_for("torch.nn.functional.scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    require(query.ndim >= 2 and key.ndim >= 2 and value.ndim >= 2, RANK, stop=True)
    require(query.dtype == key.dtype and query.dtype == value.dtype, MIXED_DTYPES)
    if attn_mask is not None:
        require(dtype(attn_mask) in ("bool", "float32") or attn_mask.dtype == query.dtype, MASK_DTYPE)
    require(dtype(query) in FLOATS, common.INPUT_DTYPE)
    require(0 <= dropout_p <= 1, DROPOUT)
    head_axis, token_axis = -3, -2
    require(query.shape[-1] == key.shape[-1], common.HEAD_WIDTH)
    require(key.shape[token_axis] == value.shape[token_axis], common.KEY_VALUE)
    query_batch, key_batch, value_batch = tuple(query.shape[:-2]), tuple(key.shape[:-2]), tuple(value.shape[:-2])
    if enable_gqa:
        require(query.ndim >= 3 and key.ndim >= 3 and value.ndim >= 3, RANK, stop=True)
        if query.shape[head_axis] > 0:
            require(query.shape[head_axis] % key.shape[head_axis] == 0, HEAD_GROUPS, stop=True)
            require(query.shape[head_axis] % value.shape[head_axis] == 0, HEAD_GROUPS)
        key_batch, value_batch = (*key_batch[:-1], 1), (*value_batch[:-1], 1)

    batch = broadcast(query_batch, key_batch)
    if attn_mask is not None:
        check_mask(attn_mask, query, key, batch)
        require(not is_causal, MASK_AND_CAUSAL)
    elif is_causal and query.shape[token_axis] == 1:
        require(key.shape[token_axis] <= 1, CAUSAL_CORNER)
    return tensor((*broadcast(batch, value_batch), query.shape[token_axis], value.shape[-1]), query.dtype)
