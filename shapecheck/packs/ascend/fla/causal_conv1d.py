"""`causal_conv1d_fn` for a prefill, and `causal_conv1d_update` for a decode.

Both skip a request whose state is `null_block_id`, and leave its rows unwritten.
"""

from typing import Any

from jaxtyping import Float, Integer, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.fla.package import KERNELS, SOURCE
from shapecheck.packs.ascend.linear import causal_conv1d as shared
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, each_at_most, not_covered, on_device, tensor

PREFILL, DECODE = f"{KERNELS}.causal_conv1d_fn", f"{KERNELS}.causal_conv1d_update"

_TILING = SOURCE + "causal_conv1d_tiling_validation.h"

OPTION = Rule(
    "conv-option",
    'activation is None, "silu" or "swish", and the arguments for caching states by block are refused',
    hint="copy the states between blocks before the call",
    source=SOURCE + "the wrappers in fla_npu/ops/ascendc",
)
HEADS = Rule(
    "conv-heads",
    "head_num is 0, or splits the channels into heads whose width is a multiple of 16",
    hint="count the query, key and value heads of this rank; pass 0 if their widths differ",
    source=_TILING,
)
LONGEST = Rule(
    "conv-max-query-len",
    "max_query_len is -1, or at least the tokens of the longest request",
    hint="count the token that is always accepted beside the drafts",
    source=_TILING,
)


@contract_for(PREFILL, aliases=[f"{KERNELS}.npu_causal_conv1d_fn"])
def causal_conv1d_fn(
    x: Float[Array, "... channels"],
    weight: Float[Array, "taps channels"],
    bias: Float[Array, "channels"] | None,
    conv_states: Float[Array, "slots kept channels"] | None = None,
    query_start_loc: Integer[Array, "_"] | None = None,
    cache_indices: Integer[Array, "..."] | None = None,
    has_initial_state: Shaped[Array, "_"] | None = None,
    activation: str | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int = 0,
    block_idx_first_scheduled_token: Array | None = None,
    block_idx_last_scheduled_token: Array | None = None,
    initial_state_idx: Array | None = None,
    num_computed_tokens: Array | None = None,
    block_size_to_align: int | None = 0,
    metadata: Any = None,
    validate_data: bool = False,
    *,
    query_start_loc_cpu: Any = None,
    cache_indices_cpu: Any = None,
    has_initial_state_cpu: Any = None,
    head_num: int = 0,
) -> Array:
    require(activation in (None, "silu", "swish"), OPTION)
    require(block_idx_first_scheduled_token is None and block_idx_last_scheduled_token is None, OPTION)
    require(initial_state_idx is None and num_computed_tokens is None, OPTION)
    require(metadata is None and not block_size_to_align, OPTION)
    if conv_states is None:
        not_covered("a convolution without states")
    if query_start_loc_cpu is not None or cache_indices_cpu is not None or has_initial_state_cpu is not None:
        not_covered("offsets and indices on the host")
    shared.check_filter(x, weight, bias, conv_states)
    require(on_device(query_start_loc, cache_indices, has_initial_state), ON_NPU)
    shared.check_requests(x, query_start_loc, False)
    counts = shared.request_lengths(x, query_start_loc)
    if has_initial_state is not None:
        shared.check_resuming(has_initial_state, counts)
    shared.check_slots(conv_states, cache_indices, counts, pad_slot_id)
    if head_num == 0:
        return tensor(x.shape, x.dtype)
    channels = x.shape[-1]
    require(head_num > 0 and channels % (16 * head_num) == 0, HEADS, stop=True)
    return tensor((*x.shape[:-2], head_num, x.shape[-2], channels // head_num), x.dtype)


@contract_for(DECODE, aliases=[f"{KERNELS}.npu_causal_conv1d_update"])
def causal_conv1d_update(
    x: Float[Array, "... channels"],
    conv_state: Float[Array, "slots kept channels"],
    weight: Float[Array, "taps channels"],
    bias: Float[Array, "channels"] | None = None,
    activation: str | None = None,
    conv_state_indices: Integer[Array, "..."] | None = None,
    num_accepted_tokens: Integer[Array, "_"] | None = None,
    query_start_loc: Integer[Array, "_"] | None = None,
    max_query_len: int = -1,
    null_block_id: int = 0,
    block_idx_last_scheduled_token: Array | None = None,
    initial_state_idx: Array | None = None,
    validate_data: bool = False,
    out: Float[Array, "..."] | None = None,
    *,
    conv_state_indices_cpu: Any = None,
    num_accepted_tokens_cpu: Any = None,
    query_start_loc_cpu: Any = None,
) -> Array:
    """Without `out`, the result replaces x."""
    require(activation in (None, "silu", "swish"), OPTION)
    require(block_idx_last_scheduled_token is None and initial_state_idx is None, OPTION)
    if query_start_loc_cpu is not None or conv_state_indices_cpu is not None or num_accepted_tokens_cpu is not None:
        not_covered("offsets and indices on the host")
    shared.check_filter(x, weight, bias, conv_state)
    require(on_device(out, query_start_loc, conv_state_indices, num_accepted_tokens), ON_NPU)
    if out is not None:
        atb.check_output(out, x.shape, x)
    shared.check_requests(x, query_start_loc, True)
    counts = shared.request_lengths(x, query_start_loc)
    if max_query_len != -1 and x.ndim == 2:
        require(each_at_most(counts, max_query_len), LONGEST)
    if num_accepted_tokens is not None:
        shared.check_accepted(weight, conv_state, num_accepted_tokens, counts)
    shared.check_slots(conv_state, conv_state_indices, counts, -1)
    return tensor(x.shape, x.dtype)


def _without(indices: Array | None, null_block_id: int | None, padding: int) -> Array | None:
    return None if indices is None else indices.masked_fill(indices == (null_block_id or 0), padding)


@reference_for(PREFILL, ignored=["validate_data"])
def compute_prefill(
    x: Array,
    weight: Array,
    bias: Array | None,
    conv_states: Array | None,
    query_start_loc: Array | None,
    cache_indices: Array | None,
    has_initial_state: Array | None,
    activation: str | None,
    pad_slot_id: int,
    null_block_id: int,
    head_num: int,
) -> Array:
    if conv_states is None:
        raise not_modelled("a convolution without states")
    batch = query_start_loc, _without(cache_indices, null_block_id, pad_slot_id), has_initial_state, None
    out = shared.compute(x.new_empty(x.shape), x, weight, conv_states, bias, *batch, bool(activation), pad_slot_id, 0)
    return out.view(*x.shape[:-1], head_num, -1).transpose(-2, -3).contiguous() if head_num else out


@reference_for(DECODE, outputs=["out"], ignored=["max_query_len", "validate_data"])
def compute_decode(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None,
    activation: str | None,
    conv_state_indices: Array | None,
    num_accepted_tokens: Array | None,
    query_start_loc: Array | None,
    null_block_id: int,
    out: Array | None,
) -> Array:
    batch = query_start_loc, _without(conv_state_indices, null_block_id, -1), None, num_accepted_tokens
    return shared.compute(x if out is None else out, x, weight, conv_state, bias, *batch, bool(activation), -1, 1)
