"""Rules that the causal-conv1d package and SGLang's copy of its kernels share."""

from dataclasses import replace

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.vocabulary import Array, contiguous, dtype, each_between, lengths, on_device

PACKAGE = "source: Dao-AILab/causal-conv1d 0d2252d, csrc/causal_conv1d.cpp"
SGLANG = "source: SGLang 1.0.1, kernels/jit/csrc/mamba/causal_conv1d.cuh"
_BOTH = f"{PACKAGE}; {SGLANG.removeprefix('source: ')}"
DTYPES = (*common.HALF, "float32")

CHANNELS = Rule(
    "conv1d-channels-mismatch",
    "weight is (channels, width) and bias (channels,), for the channels of x, which come before its tokens",
    hint="transpose x so that tokens are last, and squeeze the middle axis of a Conv1d's weight",
    source=_BOTH,
    messages=("weight must have shape (dim, width)", "bias must have shape (dim)"),
)
WIDTH = Rule(
    "conv1d-width",
    "the kernel is built for widths from 2 to 4",
    hint="use torch's conv1d, or a Triton kernel",
    source=_BOTH,
    messages=("causal_conv1d only supports width between 2 and 4",),
)
ACTIVATION = Rule(
    "conv1d-activation",
    "the activation is None, silu or swish",
    hint="pass None, and apply the activation afterwards",
    source=_BOTH,
    messages=("activation must be None, silu, or swish",),
)
STATE = Rule(
    "conv1d-state-shape",
    "a state is (requests or slots, channels, entries), and holds the last width - 1 inputs",
    hint="transpose the cache so that channels come second, and slice it as the batch unless indices pick its slots",
    source=_BOTH,
    messages=(
        "conv_state must have shape",
        "initial_states must have shape (batch_size, dim, width - 1)",
        "final_states must have shape (batch_size, dim, width - 1)",
        "Expected conv_state_len >= width - 1",
        "conv_state length ... is shorter than width - 1",
    ),
)
PER_REQUEST = Rule(
    "conv1d-request-count",
    "indices, lengths and flags have one entry for each request",
    hint="cut or pad them together with x or its offsets",
    source=_BOTH,
    messages=("conv_state_indices must have shape (batch_size)", "cache_seqlens must have shape (batch_size)"),
)
SLOT = Rule(
    "conv1d-slot-out-of-range",
    "the kernel would read and write a state outside the cache",
    hint="give padding requests the index -1, or pad_slot_id where there is one",
    source=_BOTH + "; nothing checks it",
)
STATE_DTYPE = replace(
    common.MIXED_DTYPES,
    messages=("Expected conv_state...scalar_type() == input_type", "Mismatched type for col0 between then block"),
)


def check_filter(x: Array, channels: int, weight: Array, bias: Array | None) -> None:
    require(on_device(x, weight, bias), flash.ON_DEVICE)
    require(dtype(x) in DTYPES and dtype(weight) in DTYPES, common.INPUT_DTYPE)
    require(weight.ndim == 2 and weight.shape[0] == channels, CHANNELS, stop=True)
    if bias is not None:
        require(bias.shape == (channels,), CHANNELS)


def check_compiled(weight: Array, bias: Array | None, activation: str | None) -> None:
    require(2 <= weight.shape[1] <= 4, WIDTH)
    require(activation in (None, "silu", "swish"), ACTIVATION)
    if bias is not None:
        require(bias.dtype == weight.dtype, common.MIXED_DTYPES)


def check_per_request(values: Array, batch: int) -> None:
    require(on_device(values), flash.ON_DEVICE)
    require(values.shape == (batch,), PER_REQUEST)


def check_state(state: Array, weight: Array) -> None:
    require(on_device(state), flash.ON_DEVICE)
    require(state.ndim == 3 and state.shape[1] == weight.shape[0], STATE, stop=True)
    require(state.shape[2] >= weight.shape[1] - 1, STATE)


def check_slots(indices: Array, state: Array, pad_slot_id: int) -> None:
    slots, last_slot = lengths(indices), state.shape[0] - 1
    if pad_slot_id == -1:
        require(each_between(slots, -1, last_slot), SLOT)
    else:
        require(all(0 <= slot <= last_slot or slot == pad_slot_id for slot in slots), SLOT)


def check_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None,
    activation: str | None,
    cache_seqlens: Array | None,
    conv_state_indices: Array | None,
) -> None:
    require(x.ndim in (2, 3), common.RANK, stop=True)
    check_filter(x, x.shape[1], weight, bias)
    check_compiled(weight, bias, activation)
    check_state(conv_state, weight)
    require(conv_state.dtype == x.dtype, STATE_DTYPE)
    if bias is not None:
        require(contiguous(bias), flash.NOT_CONTIGUOUS)
    if cache_seqlens is not None:
        check_per_request(cache_seqlens, x.shape[0])
        require(contiguous(cache_seqlens), flash.NOT_CONTIGUOUS)
    if conv_state_indices is None:
        require(conv_state.shape[0] == x.shape[0], STATE)
    else:
        check_per_request(conv_state_indices, x.shape[0])
        require(dtype(conv_state_indices) != "int32" or contiguous(conv_state_indices), flash.NOT_CONTIGUOUS)
