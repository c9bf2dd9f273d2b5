"""vLLM's `rotary_embedding`, which turns query and key in place."""

import math
from dataclasses import replace

from jaxtyping import Float, Int64

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.rotary import rotate_by_angle
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.vllm.reshape_and_cache import DTYPES
from shapecheck.packs.cuda.vllm.rms_norm import EMPTY
from shapecheck.vocabulary import Array, contiguous, dtype, each_between, lengths, on_device, version_in

_SOURCE = "source: vLLM 1051220e, csrc/libtorch_stable/pos_encoding_kernels.cu"

TOKENS = Rule(
    "rotary-token-mismatch",
    "query and key start with the axes of positions",
    hint="slice or pad the positions as the tokens are",
    source=_SOURCE,
    messages=(
        "query, key and positions must have the same number of tokens",
        "query, key and positions must have the same batch_size and seq_len",
    ),
)
HEADS = Rule(
    "rotary-heads-mismatch",
    "each token is whole heads, and the turning part is pairs that fit in one",
    hint="pass the head size of this layer",
    source=_SOURCE,
    messages=(
        "hidden size must be a multiple of head_size",
        "Expected query_hidden_size % head_size == 0",
        "Expected key_hidden_size % head_size == 0",
    ),
)
POSITION = Rule(
    "rotary-position-outside",
    "each position picks a row of cos_sin_cache",
    hint="give padding a position inside the table, such as 0",
    source="inferred: no check was found, and the kernel would read outside the table",
)
STRIDES = Rule(
    "rotary-strides",
    "the kernel steps through all tokens evenly, and through key's heads as through query's",
    hint="pass contiguous copies, and read the results from them; before vLLM 0.8.5 heads must be adjacent",
    source=_SOURCE + "; vllm#17091",
)
RANK = replace(common.RANK, messages=("positions must have shape [num_tokens] or [batch_size, seq_len]",))


def check_rotated(x: Array, positions: Array, head_size: int, head_step: int) -> None:
    require(x.ndim > positions.ndim, RANK, stop=True)
    require(x.shape[: positions.ndim] == positions.shape, TOKENS, stop=True)
    require(x.stride(-1) == 1, flash.NOT_CONTIGUOUS)
    if x.ndim > positions.ndim + 1:
        require(x.shape[-1] == head_size, HEADS, stop=True)
        require(x.shape[-2] == 1 or x.stride(-2) == head_step, STRIDES)
    else:
        require(x.shape[-1] % head_size == 0, HEADS, stop=True)
        require(x.shape[-1] == head_size or head_step == head_size, STRIDES)
    if positions.ndim == 2:
        require(x.shape[0] == 1 or x.stride(0) == x.shape[1] * x.stride(1), STRIDES)


@contract_for("torch.ops._C.rotary_embedding", aliases=["vllm._custom_ops.rotary_embedding"])
def rotary_embedding(
    positions: Int64[Array, "..."],
    query: Float[Array, "..."],
    key: Float[Array, "..."] | None,
    head_size: int,
    cos_sin_cache: Float[Array, "rows width"],
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    require(on_device(positions, query, key, cos_sin_cache), flash.ON_DEVICE)
    require(positions.ndim in (1, 2), RANK, stop=True)
    require(dtype(query) in DTYPES and dtype(cos_sin_cache) in DTYPES, common.INPUT_DTYPE)
    if version_in("vllm", "<0.17"):
        require(cos_sin_cache.dtype == query.dtype, common.MIXED_DTYPES)
    require(contiguous(positions), flash.NOT_CONTIGUOUS)
    require(contiguous(cos_sin_cache), flash.NOT_CONTIGUOUS)
    require(positions.numel() > 0, EMPTY)
    has_head_axis = query.ndim == positions.ndim + 2 and not version_in("vllm", "<0.8.5")
    head_step = query.stride(-2) if has_head_axis else head_size
    check_rotated(query, positions, head_size, head_step)
    if key is not None:
        require(key.dtype == query.dtype, common.MIXED_DTYPES)
        check_rotated(key, positions, head_size, head_step)
        query_width, key_width = math.prod(query.shape[positions.ndim :]), math.prod(key.shape[positions.ndim :])
        require(query_width % key_width == 0, common.HEAD_GROUPS)
    require(rope_dim_offset >= 0 and rope_dim_offset + cos_sin_cache.shape[1] <= head_size, HEADS)
    require(cos_sin_cache.shape[1] % 2 == 0, HEADS)
    places = lengths(positions) if positions.ndim == 1 else lengths(positions.flatten())
    require(each_between(places, 0, cos_sin_cache.shape[0] - 1), POSITION)


@reference_for("torch.ops._C.rotary_embedding")
def compute(
    positions: Array,
    query: Array,
    key: Array | None,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool,
    rope_dim_offset: int,
    inverse: bool,
) -> None:
    cos, sin = cos_sin_cache[positions][..., None, :].chunk(2, -1)
    for x in (query,) if key is None else (query, key):
        part = x.view(*positions.shape, -1, head_size)[..., rope_dim_offset:]
        part.copy_(rotate_by_angle(part, cos, -sin if inverse else sin, not is_neox))
