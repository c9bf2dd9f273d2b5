"""vllm-ascend's `npu_causal_conv1d_custom`. `run_mode` 0 is a prefill, and 1 a decode, which always resumes a state."""

from jaxtyping import Float, Integer, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.linear import checks
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import unwritten
from shapecheck.vocabulary import (
    Array,
    differences,
    distinct,
    dtype,
    each_at_least,
    each_at_most,
    each_between,
    lengths,
    non_decreasing,
    on_device,
    tensor,
)

NAME = "torch.ops._C_ascend.npu_causal_conv1d_custom"

MODE = Rule(
    "conv-mode",
    "both modes are 0 or 1; only a prefill takes initial_state_mode_opt, and only a decode num_accepted_tokens_opt",
    hint="pass run_mode=0 for a prefill and 1 for a decode, and None for the other's argument",
    source=checks.CONV,
    messages=("activationMode only supports 0/1", "runMode only supports 0/1", "is only supported in runMode="),
)
SIZE = Rule(
    "conv-size",
    "channels come in multiples of 16, and the filter has 2 to 4 taps, or exactly 4 with accepted tokens",
    hint="pass the weight as (taps, channels), with the channels of this rank",
    source=checks.CONV,
    messages=(
        "dim must satisfy dim ... for causal_conv1d",
        "Only support width in [2,4]",
        "numAcceptedTokens is only supported for width=4",
    ),
)
STATE_LENGTH = Rule(
    "conv-state-too-short",
    "a state holds one token fewer than the filter has taps, and one more for each draft token",
    hint="allocate the state as (slots, taps - 1 + draft tokens, channels)",
    source=checks.CONV,
    messages=("convStates.shape[1] must be >= width-1",),
)
BATCH = Rule(
    "conv-batch-unknown",
    "a packed prefill needs query_start_loc_opt, and any other call at least one token",
    hint="pass the offsets, and skip the call for an empty batch",
    source=checks.CONV,
)
OFFSETS_IGNORED = Rule(
    "conv-offsets-ignored",
    "a decode with as many requests as rows gives each request one row, whatever the offsets say",
    hint="do not pad the requests up to the number of rows when one has several tokens",
    source=checks.CONV,
)
SHARED_STATE = Rule(
    "state-shared",
    "requests that share a state overwrite each other's",
    "warning",
    hint="give padding requests no tokens, or the spare state 0",
    source="inferred: requests are spread over the cores in no order",
)


def check_requests(x: Array, offsets: Array | None, is_decode: bool) -> None:
    if x.ndim == 3 or offsets is None:
        require(x.ndim == 3 or is_decode, BATCH, stop=True)
        require(x.numel() > 0, BATCH)
        if offsets is not None:
            require(len(offsets) == x.shape[0] + 1, common.LENGTH_COUNT)
        return
    require(len(offsets) > 0, BATCH, stop=True)
    require(dtype(offsets) in ("int32", "int64"), atb.INDEX_DTYPE)
    if is_decode:
        require(x.numel() > 0, BATCH)
    starts, counts = lengths(offsets), differences(offsets)
    require(each_at_least(starts, 0), common.NEGATIVE_LENGTH)
    require(non_decreasing(starts), common.NOT_CUMULATIVE)
    require(each_at_most(starts, x.shape[0]), atb.ROWS_EXCEEDED)
    if is_decode and len(offsets) == x.shape[0] + 1:
        real_lengths = counts[: starts[-1]]
        require(each_between(real_lengths, 1, 1), OFFSETS_IGNORED)


def request_lengths(x: Array, offsets: Array | None) -> list[int]:
    if x.ndim == 3 or offsets is None:
        counts: list[int] = [x.shape[1] if x.ndim == 3 else 1] * x.shape[0]
        return counts
    return differences(offsets)


def check_slots(conv_state: Array, indices: Array | None, counts: list[int], pad_slot_id: int) -> None:
    if indices is None:
        require(conv_state.shape[0] >= len(counts), checks.STATE_INDEX)
        return
    require(indices.ndim in (1, 2), common.RANK, stop=True)
    require(dtype(indices) in ("int32", "int64"), atb.INDEX_DTYPE)
    require(len(indices) == len(counts), common.LENGTH_COUNT, stop=True)
    given: Array = lengths(indices)
    firsts = given if indices.ndim == 1 else [row[0] for row in given]
    slots = [0 if slot == pad_slot_id else slot for slot in firsts]
    require(each_between(slots, 0, conv_state.shape[0] - 1, where=counts), checks.STATE_INDEX)
    used_slots = [slot if slot and count else -1 for slot, count in zip(slots, counts, strict=False)]
    require(distinct(used_slots), SHARED_STATE)


def check_filter(x: Array, weight: Array, bias: Array | None, conv_state: Array) -> None:
    require(x.ndim in (2, 3), common.RANK, stop=True)
    require(on_device(x, weight, conv_state, bias), ON_NPU)
    require(dtype(x) in common.HALF, common.INPUT_DTYPE)
    require(x.dtype == weight.dtype == conv_state.dtype, common.MIXED_DTYPES)
    if bias is not None:
        require(bias.dtype == x.dtype, common.MIXED_DTYPES)
    taps, kept_tokens = weight.shape[0], conv_state.shape[1]
    require(x.shape[-1] % 16 == 0 and 2 <= taps <= 4, SIZE)
    require(kept_tokens >= taps - 1, STATE_LENGTH)


def check_resuming(resumes: Array, counts: list[int]) -> None:
    require(dtype(resumes) in ("bool", "int32", "int64"), atb.INDEX_DTYPE)
    require(len(resumes) == len(counts), common.LENGTH_COUNT)


def check_accepted(weight: Array, conv_state: Array, accepted: Array, counts: list[int]) -> None:
    taps, kept_tokens = weight.shape[0], conv_state.shape[1]
    require(taps == 4, SIZE)
    require(dtype(accepted) in ("int32", "int64"), atb.INDEX_DTYPE)
    require(len(accepted) == len(counts), common.LENGTH_COUNT, stop=True)
    most_tokens = kept_tokens - taps + 2
    require(each_at_most(counts, most_tokens), STATE_LENGTH)
    require(each_between(accepted, 1, most_tokens, where=counts), checks.ACCEPTED)


@contract_for(NAME)
def npu_causal_conv1d_custom(
    output: Float[Array, "..."],
    x: Float[Array, "... channels"],
    weight: Float[Array, "taps channels"],
    conv_state: Float[Array, "slots kept channels"],
    bias_opt: Float[Array, "channels"] | None,
    query_start_loc_opt: Integer[Array, "_"] | None,
    cache_indices_opt: Integer[Array, "..."] | None,
    initial_state_mode_opt: Shaped[Array, "_"] | None,
    num_accepted_tokens_opt: Integer[Array, "_"] | None,
    activation_mode: int,
    pad_slot_id: int,
    run_mode: int,
) -> Array:
    require(activation_mode in (0, 1) and run_mode in (0, 1), MODE, stop=True)
    check_filter(x, weight, bias_opt, conv_state)
    require(on_device(output, query_start_loc_opt, cache_indices_opt), ON_NPU)
    require(on_device(initial_state_mode_opt, num_accepted_tokens_opt), ON_NPU)
    atb.check_output(output, x.shape, x)
    check_requests(x, query_start_loc_opt, run_mode == 1)
    counts = request_lengths(x, query_start_loc_opt)
    if initial_state_mode_opt is not None:
        require(run_mode == 0, MODE)
        check_resuming(initial_state_mode_opt, counts)
    if num_accepted_tokens_opt is not None:
        require(run_mode == 1, MODE)
        check_accepted(weight, conv_state, num_accepted_tokens_opt, counts)
    check_slots(conv_state, cache_indices_opt, counts, pad_slot_id)
    return tensor(x.shape, x.dtype)


@reference_for(NAME, outputs=["output"])
def compute(
    output: Array,
    x: Array,
    weight: Array,
    conv_state: Array,
    bias_opt: Array | None,
    query_start_loc_opt: Array | None,
    cache_indices_opt: Array | None,
    initial_state_mode_opt: Array | None,
    num_accepted_tokens_opt: Array | None,
    activation_mode: int,
    pad_slot_id: int,
    run_mode: int,
) -> Array:
    import torch

    rows, history = x.flatten(0, -2), len(weight) - 1
    if x.ndim == 3 or query_start_loc_opt is None or (run_mode == 1 and len(query_start_loc_opt) == len(x) + 1):
        requests = paging.spans([len(rows) // len(x)] * len(x))
    else:
        requests = paging.between(paging.integers(query_start_loc_opt))
    result = unwritten(x, *rows.shape)
    for at, span in enumerate(requests):
        slot = at if cache_indices_opt is None else int(cache_indices_opt[at].flatten()[0])
        is_padding = cache_indices_opt is not None and slot == pad_slot_id
        if span.start == span.stop or is_padding or not 0 <= slot < len(conv_state):
            continue
        state = conv_state[slot]
        first = 0 if num_accepted_tokens_opt is None else int(num_accepted_tokens_opt[at]) - 1
        first = max(0, min(first, len(state) - history))
        resumes = run_mode == 1 or (initial_state_mode_opt is not None and bool(initial_state_mode_opt[at]))
        before = state[first : first + history]
        tokens = torch.cat([before if resumes else torch.zeros_like(before), rows[span]])
        mixed = (tokens.float().unfold(0, len(weight), 1) * weight.T).sum(2) + (0 if bias_opt is None else bias_opt)
        result[span] = torch.nn.functional.silu(mixed) if activation_mode else mixed
        # With drafts every token is kept, since the next step may resume after any of them.
        kept = tokens[-history:] if num_accepted_tokens_opt is None else tokens[1:]
        state[: len(kept)] = kept
    return output.copy_(result.view(x.shape))
