"""`causal_conv1d_fn` and `causal_conv1d_update` of the causal-conv1d package."""

from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import conv_checks as conv
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.vocabulary import Array, each_at_most, lengths, on_device, tensor

_INTERFACE = "causal_conv1d.causal_conv1d_interface"

ALIGNMENT = Rule(
    "conv1d-alignment",
    "where channels are adjacent in memory, their number and the other two strides are multiples of 8",
    hint="call .contiguous() on the slice of the projection, or pad the projection to a multiple of 8",
    source=conv.PACKAGE,
    messages=(
        "causal_conv1d with channel last layout requires strides",
        "causal_conv1d only supports channel dimension divisible by 8",
    ),
)
LAYOUT = Rule(
    "conv1d-needs-channel-last",
    "seq_idx and states need channels that are adjacent in memory, in x and in the states",
    hint="pass the transpose of a contiguous (batch, tokens, channels) tensor",
    source=conv.PACKAGE,
    messages=(
        "is only supported for channel last layout",
        "Only channel-last layout support returning final_states_out",
        "Expected initial_states.stride(1) == 1",
        "Expected final_states.stride(1) == 1",
    ),
)
SEQUENCES = Rule(
    "conv1d-seq-idx",
    "seq_idx is (batch, tokens), and excludes initial and final states",
    hint="give each token of x its sequence's number, or run the sequences apart to keep their states",
    source=conv.PACKAGE,
    messages=(
        "seq_idx must have shape (batch_size, seqlen)",
        "initial_states must be None if seq_idx is not None",
        "If seq_idx is not None, we don't return final_states_out",
    ),
)


def check_states(states: Array, x: Array, weight: Array) -> None:
    require(on_device(states), flash.ON_DEVICE)
    require(states.dtype == x.dtype, common.MIXED_DTYPES)
    require(states.shape == (x.shape[0], x.shape[1], weight.shape[1] - 1), conv.STATE, stop=True)
    require(states.stride(1) == 1, LAYOUT)


@contract_for("causal_conv1d.causal_conv1d_fn", aliases=[f"{_INTERFACE}.causal_conv1d_fn"])
def causal_conv1d_fn(
    x: Shaped[Array, "batch channels tokens"],
    weight: Array,
    bias: Array | None = None,
    seq_idx: Int32[Array, "..."] | None = None,
    initial_states: Array | None = None,
    return_final_states: bool = False,
    final_states_out: Array | None = None,
    activation: str | None = None,
) -> Any:
    batch, channels, tokens = x.shape
    conv.check_filter(x, channels, weight, bias)
    conv.check_compiled(weight, bias, activation)
    if x.stride(1) == 1 and x.stride(2) > 1:
        require(x.shape[1] % 8 == 0, ALIGNMENT)
        require(x.stride(0) % 8 == 0 and x.stride(2) % 8 == 0, ALIGNMENT)
    if seq_idx is not None or initial_states is not None or return_final_states:
        require(x.stride(1) == 1 and x.stride(2) > 1, LAYOUT)
    if seq_idx is not None:
        require(on_device(seq_idx), flash.ON_DEVICE)
        require(seq_idx.shape == (batch, tokens), SEQUENCES)
        require(initial_states is None and not return_final_states, SEQUENCES)
    if initial_states is not None:
        check_states(initial_states, x, weight)
    if not return_final_states:
        return tensor(x.shape, x.dtype)
    if final_states_out is not None:
        check_states(final_states_out, x, weight)
    return tensor(x.shape, x.dtype), tensor((batch, channels, weight.shape[1] - 1), x.dtype)


@contract_for("causal_conv1d.causal_conv1d_update", aliases=[f"{_INTERFACE}.causal_conv1d_update"])
def causal_conv1d_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = None,
    cache_seqlens: Int32[Array, "..."] | None = None,
    conv_state_indices: Int32[Array, "_"] | None = None,
) -> Array:
    """A negative index marks padding."""
    conv.check_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
    if conv_state_indices is not None:
        last_slot = conv_state.shape[0] - 1
        require(each_at_most(lengths(conv_state_indices), last_slot), conv.SLOT)
    return tensor(x.shape, x.dtype)
