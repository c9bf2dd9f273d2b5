"""SGLang's `causal_conv1d_fn` and `causal_conv1d_update`, as they run on CUDA."""

from typing import Any

from jaxtyping import Int32, Integer

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import conv_checks as conv
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.vocabulary import Array, contiguous, dtype, lengths, not_covered, tensor, version_in

_HOME = "sglang.srt.layers.attention.mamba.causal_conv1d"

NO_STATES = Rule(
    "conv1d-states-missing",
    "a request that has an initial state reads it from conv_states",
    hint="pass conv_states, or has_initial_state=None",
    source=conv.SGLANG + "; nothing checks it",
)
INDEX_DTYPE = Rule(
    "conv1d-index-dtype",
    "query_start_loc is int32, and has_initial_state is bool",
    hint="take the running sum with dtype=torch.int32, and get the flags from a comparison",
    source=conv.SGLANG,
    messages=("has_initial_state must be a bool tensor",),
)
EMPTY = Rule(
    "conv1d-batch-empty",
    "the kernel needs at least one request",
    hint="skip the call when the batch is empty",
    source=conv.SGLANG,
    messages=("causal_conv1d_fwd: batch must be positive",),
)


@contract_for(f"{_HOME}.causal_conv1d_fn")
def causal_conv1d_fn(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    query_start_loc: Integer[Array, "_"] | None = None,
    cache_indices: Integer[Array, "_"] | None = None,
    has_initial_state: Array | None = None,
    conv_states: Array | None = None,
    activation: str | None = "silu",
    pad_slot_id: int = -1,
    seq_lens_cpu: Any = None,
    **for_triton: Any,
) -> Array:
    require(x.ndim == (3 if query_start_loc is None else 2), common.RANK, stop=True)
    batch = x.shape[0] if query_start_loc is None else len(query_start_loc) - 1
    conv.check_filter(x, x.shape[-2], weight, bias)
    if query_start_loc is not None:
        flash.check_offsets(query_start_loc)
        require(lengths(query_start_loc)[-1] <= x.shape[1], flash.ROWS)
    if conv_states is not None:
        conv.check_state(conv_states, weight)
        if cache_indices is None:
            require(conv_states.shape[0] >= batch, conv.STATE)
        else:
            conv.check_slots(cache_indices, conv_states, pad_slot_id)
    if seq_lens_cpu is not None and x.stride(-1) != 1:
        if conv_states is not None and version_in("sglang", "<=0.5.10"):  # sglang#23739
            require(conv_states.dtype == x.dtype, conv.STATE_DTYPE)
        not_covered("the Triton kernel's own limits have no contract")

    conv.check_compiled(weight, bias, activation)
    require(weight.dtype == x.dtype, common.MIXED_DTYPES)
    require(batch > 0, EMPTY)
    if query_start_loc is not None:
        conv.check_per_request(query_start_loc, batch + 1)
        require(dtype(query_start_loc) == "int32", INDEX_DTYPE)
        require(contiguous(query_start_loc), flash.NOT_CONTIGUOUS)
    if cache_indices is not None:
        conv.check_per_request(cache_indices, batch)
        require(dtype(cache_indices) != "int32" or contiguous(cache_indices), flash.NOT_CONTIGUOUS)
    if conv_states is not None:
        require(conv_states.dtype == x.dtype, conv.STATE_DTYPE)
        require(conv_states.shape[2] == 1 or conv_states.stride(2) == 1, flash.NOT_CONTIGUOUS)
    if has_initial_state is not None:
        conv.check_per_request(has_initial_state, batch)
        require(dtype(has_initial_state) == "bool", INDEX_DTYPE)
        require(contiguous(has_initial_state), flash.NOT_CONTIGUOUS)
        if conv_states is None:
            require(not any(lengths(has_initial_state)), NO_STATES)
    if for_triton:
        not_covered("the Triton kernel's options have no contract")
    return tensor(x.shape, x.dtype)


@contract_for(f"{_HOME}.causal_conv1d_update")
def causal_conv1d_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = None,
    cache_seqlens: Int32[Array, "..."] | None = None,
    conv_state_indices: Integer[Array, "_"] | None = None,
    pad_slot_id: int = -1,
) -> Array:
    conv.check_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
    require(weight.dtype == x.dtype, common.MIXED_DTYPES)
    if conv_state_indices is not None:
        conv.check_slots(conv_state_indices, conv_state, pad_slot_id)
    return tensor(x.shape, x.dtype)
