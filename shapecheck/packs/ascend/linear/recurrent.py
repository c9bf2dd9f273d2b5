"""vllm-ascend's `npu_recurrent_gated_delta_rule`, for decoding.

`actual_seq_lengths` is the first row, and then each request's length. `ssm_state_indices` has an entry for each row,
which says where the state after that token is kept.
"""

import itertools

from jaxtyping import BFloat16, Float, Float32, Int32

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.linear import checks
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import unwritten
from shapecheck.vocabulary import Array, contiguous, dtype, each_at_most, each_between, lengths, on_device, tensor

NAME = "torch.ops._C_ascend.npu_recurrent_gated_delta_rule"

TOO_LONG = Rule(
    "recurrent-request-too-long",
    "the kernel stops, without an error, at a request of more than 16 tokens",
    hint="pass the first row and then lengths, not offsets; send a prefill to the chunked kernel",
    source=checks.RECURRENT,
)
INDEX_COUNT = Rule(
    "state-index-per-token",
    "the kernel reads a state index for each token, not for each request",
    hint="with drafts, pass the indices of every position, flattened",
    source=checks.RECURRENT,
)


def check_accepted(num_accepted_tokens: Array, request_lengths: list[int]) -> None:
    require(len(num_accepted_tokens) >= len(request_lengths), common.LENGTH_COUNT, stop=True)
    accepted = lengths(num_accepted_tokens)[: len(request_lengths)]
    require(each_between(accepted, 1, 16, where=request_lengths), checks.ACCEPTED)
    accepted_tokens = [count if length else 0 for count, length in zip(accepted, request_lengths, strict=False)]
    require(each_at_most(accepted_tokens, request_lengths), checks.ACCEPTED)


def check_requests(
    query: Array, state: Array, actual_seq_lengths: Array, ssm_state_indices: Array, num_accepted_tokens: Array | None
) -> None:
    given, indices = lengths(actual_seq_lengths), lengths(ssm_state_indices)
    require(len(given) > 0, common.LENGTH_COUNT, stop=True)
    checks.check_rows(query, given)
    request_lengths, tokens = given[1:], sum(given)
    require(each_at_most(request_lengths, 16), TOO_LONG)
    require(len(indices) >= tokens, INDEX_COUNT)
    used_indices = indices[given[0] : tokens]
    require(each_between(used_indices, 0, state.shape[0] - 1), checks.STATE_INDEX)
    if num_accepted_tokens is not None:
        check_accepted(num_accepted_tokens, request_lengths)


@contract_for(NAME)
def npu_recurrent_gated_delta_rule(
    query: BFloat16[Array, "tokens key_heads key_width"],
    key: BFloat16[Array, "tokens key_heads key_width"],
    value: BFloat16[Array, "tokens heads value_width"],
    state: Float[Array, "slots heads value_width key_width"],
    *,
    beta: BFloat16[Array, "tokens heads"] | None = None,
    scale: float | None = None,
    actual_seq_lengths: Int32[Array, "_"] | None = None,
    ssm_state_indices: Int32[Array, "_"] | None = None,
    num_accepted_tokens: Int32[Array, "_"] | None = None,
    g: Float32[Array, "tokens heads"] | None = None,
    gk: Float32[Array, "tokens heads key_width"] | None = None,
) -> Array:
    require(beta is not None and scale is not None, checks.NEEDED)
    require(actual_seq_lengths is not None and ssm_state_indices is not None, checks.NEEDED, stop=True)
    require(on_device(query, key, value, state), ON_NPU)
    require(on_device(beta, g, gk), ON_NPU)
    require(on_device(actual_seq_lengths, ssm_state_indices, num_accepted_tokens), ON_NPU)
    require(dtype(state) in ("bfloat16", "float32"), common.INPUT_DTYPE)
    require(contiguous(state), atb.WRITTEN_STRIDED)
    checks.check_heads(key, value, 256, 512)
    check_requests(query, state, actual_seq_lengths, ssm_state_indices, num_accepted_tokens)
    return tensor(value.shape, value.dtype)


@reference_for(NAME)
def compute(
    query: Array,
    key: Array,
    value: Array,
    state: Array,
    beta: Array,
    scale: float,
    actual_seq_lengths: Array,
    ssm_state_indices: Array,
    num_accepted_tokens: Array | None,
    g: Array | None,
    gk: Array | None,
) -> Array:
    q, k = (part.float().repeat_interleave(value.shape[1] // key.shape[1], 1) for part in (query, key))
    decay = ((k.new_zeros(k.shape) if gk is None else gk) + (0 if g is None else g[..., None])).exp()
    indices, out = ssm_state_indices.tolist(), unwritten(value, *value.shape)
    for at, span in enumerate(paging.between(itertools.accumulate(paging.integers(actual_seq_lengths)))):
        if span.start == span.stop:
            continue
        accepted = 1 if num_accepted_tokens is None else int(num_accepted_tokens[at])
        slots = indices[at] if ssm_state_indices.ndim == 2 else indices[span.start :]
        memory = state[slots[accepted - 1]].float()
        for row, slot in zip(range(span.start, span.stop), slots, strict=False):
            memory = memory * decay[row, :, None]
            surprise = (value[row, ..., None] - memory @ k[row, ..., None]) * beta[row, :, None, None]
            state[slot] = memory = memory + surprise * k[row, :, None]
            out[row] = (memory @ q[row, ..., None])[..., 0] * scale
    return out
