"""vllm-ascend's two stages of the chunked delta rule: the state at each chunk, and then the output.

`g` is already summed within each chunk. `chunk_indices` is flat: a request and a chunk of it, for each chunk.
"""

from collections.abc import Sequence

from jaxtyping import Float

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.attention.checks import LENGTHS_FORM
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.linear import arithmetic, checks
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import (
    Array,
    blocks_needed,
    differences,
    dtype,
    each_at_least,
    is_lengths,
    lengths,
    non_decreasing,
    on_device,
    same_values,
    tensor,
)

STATES = "torch.ops._C_ascend.chunk_gated_delta_rule_fwd_h"
OUTPUT = "torch.ops._C_ascend.chunk_fwd_o"

_STATES = checks.CSRC + "moe/chunk_gated_delta_rule_fwd_h"

RESERVED = Rule(
    "delta-rule-option-reserved",
    "gk, save_new_value, use_exp2 and transpose_state_layout must keep their defaults",
    hint="transpose the state to (requests, heads, key width, value width) yourself",
    source=_STATES,
)
PACKING = Rule(
    "delta-rule-packing",
    "packed requests are a batch of one, and the kernel for states finds each head by offsets from 0 to the last row",
    hint="slice off the padding rows, and start the offsets at 0",
    source=_STATES,
)
EMPTY_REQUEST = Rule(
    "delta-rule-empty-request",
    "the kernel drops a request without tokens, so that later ones get the wrong state",
    hint="take it out of the offsets and the initial state",
    source=_STATES,
)
CHUNKS = Rule(
    "chunk-indices-mismatch",
    "chunk_indices and the states must list the chunks that cu_seqlens gives",
    hint="build both from the same offsets and chunk size; drop empty requests from both or from neither",
    source=checks.CSRC + "moe/chunk_fwd_o and chunk_gated_delta_rule_fwd_h",
)


def check_inputs(k: Array, v: Array, g: Array) -> None:
    require(g is not None, checks.NEEDED, stop=True)
    require(dtype(k) in common.HALF, common.INPUT_DTYPE)
    require(v.dtype == k.dtype, common.MIXED_DTYPES)
    require(dtype(g) == "float32" or g.dtype == k.dtype, common.MIXED_DTYPES)
    require(k.shape[1] > 0 and v.shape[1] % k.shape[1] == 0, checks.HEADS)


def count_chunks(k: Array, cu_seqlens: Array, chunk_indices: Array, size: int) -> int:
    if cu_seqlens is None:
        chunks: int = (k.shape[2] + size - 1) // size
        if chunk_indices is not None:
            require(len(chunk_indices) == 2 * chunks, CHUNKS)
        return chunks
    require(chunk_indices is not None, CHUNKS, stop=True)
    require(is_lengths(cu_seqlens) and is_lengths(chunk_indices), LENGTHS_FORM, stop=True)
    offsets = lengths(cu_seqlens)
    require(k.shape[0] == 1 and len(offsets) > 1, PACKING, stop=True)
    require(each_at_least(offsets, 0), common.NEGATIVE_LENGTH)
    require(non_decreasing(offsets), common.NOT_CUMULATIVE, stop=True)
    require(k.shape[2] >= offsets[-1], atb.ROWS_EXCEEDED)
    chunks = blocks_needed(differences(offsets), size)
    require(len(chunk_indices) == 2 * chunks, CHUNKS)
    return len(chunk_indices) // 2


def check_chunk_indices(cu_seqlens: Array, chunk_indices: Array, size: int) -> None:
    counts = [(length + size - 1) // size for length in differences(cu_seqlens)]
    expected_indices = [n for at, count in enumerate(counts) for chunk in range(count) for n in (at, chunk)]
    require(same_values(lengths(chunk_indices), expected_indices), CHUNKS)


@contract_for(STATES, aliases=[STATES + "_vllm"])
def chunk_gated_delta_rule_fwd_h(
    k: Float[Array, "batch key_heads tokens key_width"],
    w: Float[Array, "batch heads tokens key_width"],
    u: Float[Array, "batch heads tokens value_width"],
    g: Float[Array, "batch heads tokens"] | None = None,
    *,
    gk: Array | None = None,
    initial_state: Float[Array, "requests heads key_width value_width"] | None = None,
    output_final_state: bool | None = False,
    chunk_size: int | None = None,
    save_new_value: bool | None = True,
    cu_seqlens: Sequence[int] | None = None,
    chunk_indices: Sequence[int] | None = None,
    use_exp2: bool | None = False,
    transpose_state_layout: bool | None = False,
) -> tuple[Array, Array, Array | None]:
    require(gk is None and save_new_value in (True, None), RESERVED)
    require(not use_exp2 and not transpose_state_layout, RESERVED)
    require(on_device(k, w, u, g, initial_state), ON_NPU)
    check_inputs(k, u, g)
    require(w.dtype == k.dtype, common.MIXED_DTYPES)
    chunks = count_chunks(k, cu_seqlens, chunk_indices, chunk_size or 64)
    requests = k.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
    if cu_seqlens is not None:
        offsets = lengths(cu_seqlens)
        require(offsets[0] == 0 and k.shape[2] <= offsets[-1], PACKING)
        if initial_state is not None or output_final_state:
            request_lengths = differences(offsets)
            require(each_at_least(request_lengths, 1), EMPTY_REQUEST)
    if initial_state is not None:
        require(initial_state.shape[0] >= requests, common.LENGTH_COUNT)
        require(dtype(initial_state) == "float32" or initial_state.dtype == k.dtype, common.MIXED_DTYPES)
    heads, state = u.shape[1], (k.shape[3], u.shape[3])
    final_state = tensor((requests, heads, *state), k.dtype if initial_state is None else initial_state.dtype)
    states = tensor((k.shape[0], heads, chunks, *state), k.dtype)
    return states, tensor(u.shape, u.dtype), final_state if output_final_state else None


@contract_for(OUTPUT, aliases=[OUTPUT + "_vllm"])
def chunk_fwd_o(
    q: Float[Array, "batch key_heads tokens key_width"],
    k: Float[Array, "batch key_heads tokens key_width"],
    v: Float[Array, "batch heads tokens value_width"],
    h: Float[Array, "batch heads ... value_width"],
    scale: float,
    *,
    g: Float[Array, "batch heads tokens"] | None = None,
    g_gamma: Array | None = None,
    cu_seqlens: Sequence[int] | None = None,
    chunk_indices: Sequence[int] | None = None,
    chunk_size: int | None = None,
    transpose_state_layout: bool | None = False,
) -> Array:
    require(on_device(q, k, v, h, g), ON_NPU)
    check_inputs(k, v, g)
    require(q.dtype == k.dtype == h.dtype, common.MIXED_DTYPES)
    size = chunk_size or 64
    chunks = count_chunks(k, cu_seqlens, chunk_indices, size)
    if h.ndim == 4:  # The states of all chunks, one above another.
        require(h.shape[2] == chunks * k.shape[3], CHUNKS)
    else:
        require(h.shape[2:-1] == (chunks, k.shape[3]), CHUNKS)
    if cu_seqlens is not None:
        check_chunk_indices(cu_seqlens, chunk_indices, size)
    if g_gamma is not None or transpose_state_layout:
        skip("g_gamma and transpose_state_layout")
    return tensor(v.shape, v.dtype)


def _chunks(k: Array, cu_seqlens: Sequence[int] | None, size: int | None) -> list[list[slice]]:
    """The chunks of each request in one entry of the batch."""
    offsets = (0, k.shape[2]) if cu_seqlens is None else paging.integers(cu_seqlens)
    return [arithmetic.chunks(request, size or 64) for request in paging.between(offsets)]


@reference_for(STATES, ignored=["chunk_indices", "save_new_value", "use_exp2", "transpose_state_layout"])
def compute_states(
    k: Array,
    w: Array,
    u: Array,
    g: Array,
    initial_state: Array | None,
    output_final_state: bool | None,
    chunk_size: int | None,
    cu_seqlens: Sequence[int] | None,
) -> tuple[Array, Array, Array | None]:
    import torch

    requests, heads, shape = _chunks(k, cu_seqlens, chunk_size), u.shape[1], (k.shape[3], u.shape[3])
    h, written = k.new_zeros(len(k), heads, sum(map(len, requests)), *shape), u.new_zeros(u.shape)
    finals: list[Array] = []
    for batch in range(len(k)):
        keys, places = arithmetic.for_each_head(k[batch], heads), iter(h[batch].unbind(1))
        for request in requests:
            state = keys.new_zeros(heads, *shape) if initial_state is None else initial_state[len(finals)].float()
            for rows in request:
                next(places).copy_(state)
                written[batch, :, rows] = new = u[batch, :, rows] - w[batch, :, rows].float() @ state
                state = arithmetic.advance(state, keys[:, rows], new, g[batch, :, rows].float())
            finals.append(state.to(k.dtype if initial_state is None else initial_state.dtype))
    return h, written, torch.stack(finals) if output_final_state else None


@reference_for(OUTPUT, ignored=["chunk_indices", "g_gamma", "transpose_state_layout"])
def compute_output(
    q: Array,
    k: Array,
    v: Array,
    h: Array,
    scale: float,
    g: Array,
    cu_seqlens: Sequence[int] | None,
    chunk_size: int | None,
) -> Array:
    out, chunks = v.new_zeros(v.shape), [rows for request in _chunks(k, cu_seqlens, chunk_size) for rows in request]
    h = h.reshape(*v.shape[:2], len(chunks), k.shape[3], v.shape[3])
    for batch in range(len(k)):
        for at, rows in enumerate(chunks):
            parts = (arithmetic.for_each_head(x[batch, :, rows], v.shape[1]) for x in (q, k, v, g))
            out[batch, :, rows] = arithmetic.recall(h[batch, :, at].float(), *parts) * scale
    return out
