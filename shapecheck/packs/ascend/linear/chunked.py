"""`torch_npu.npu_chunk_gated_delta_rule`, for a prefill. It does not normalise query and key."""

from jaxtyping import BFloat16, Float, Float32, Int32

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.attention.checks import CHIP
from shapecheck.packs.ascend.linear import arithmetic, checks
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import unwritten
from shapecheck.vocabulary import Array, chip, dtype, lengths, on_device, tensor

_DOC = sources.DOC + "/torch_npu-npu_chunk_gated_delta_rule.md"

EMPTY = Rule(
    "delta-rule-empty",
    "the kernel needs at least one request and one token",
    hint="skip the call when the batch has no prefill",
    source=_DOC,
)
FLOAT32_STATE = Rule(
    "delta-rule-state-not-portable",
    "only Ascend 950 takes a float32 state here",
    "warning",
    hint='cast the state to bfloat16, or set versions = {chip = "950"}',
    source=_DOC,
)
PADDED = Rule(
    "delta-rule-rows-padded",
    "the kernel is documented for lengths that add up to the rows",
    "warning",
    hint="slice off the padding rows",
    source=_DOC,
)


@contract_for("torch_npu.npu_chunk_gated_delta_rule", aliases=["torch.ops.npu.npu_chunk_gated_delta_rule"])
def npu_chunk_gated_delta_rule(
    query: BFloat16[Array, "tokens key_heads key_width"],
    key: BFloat16[Array, "tokens key_heads key_width"],
    value: BFloat16[Array, "tokens heads value_width"],
    *,
    beta: BFloat16[Array, "tokens heads"] | None = None,
    initial_state: Float[Array, "requests heads value_width key_width"] | None = None,
    actual_seq_lengths: Int32[Array, "requests"] | None = None,
    scale: float | None = None,
    g: Float32[Array, "tokens heads"] | None = None,
) -> tuple[Array, Array]:
    require(chip() != "310P", CHIP)
    require(beta is not None and scale is not None, checks.NEEDED)
    require(initial_state is not None and actual_seq_lengths is not None, checks.NEEDED, stop=True)
    require(on_device(query, key, value, beta), ON_NPU)
    require(on_device(initial_state, actual_seq_lengths, g), ON_NPU)
    state: Array = initial_state
    require(dtype(state) in ("bfloat16", "float32"), common.INPUT_DTYPE)
    if chip() in ("A2", "A3"):
        require(dtype(state) != "float32", common.INPUT_DTYPE)
    elif chip() != "950":
        require(dtype(state) != "float32", FLOAT32_STATE)
    checks.check_heads(key, value, 64, 128)
    request_lengths = lengths(actual_seq_lengths)
    require(value.numel() > 0 and len(request_lengths) > 0, EMPTY)
    checks.check_rows(query, request_lengths)
    tokens = sum(request_lengths)
    require(query.shape[0] <= tokens, PADDED)
    return tensor(value.shape, value.dtype), tensor(state.shape, state.dtype)


@reference_for("torch_npu.npu_chunk_gated_delta_rule")
def compute(
    query: Array,
    key: Array,
    value: Array,
    beta: Array,
    initial_state: Array,
    actual_seq_lengths: Array,
    scale: float,
    g: Array | None,
) -> tuple[Array, Array]:
    parts = (query, key, value, beta, beta.new_zeros(beta.shape) if g is None else g)
    out, final_state = unwritten(value, *value.shape), initial_state.clone()
    for at, request in enumerate(paging.spans(paging.integers(actual_seq_lengths))):
        state = initial_state[at].float().mT
        for rows in arithmetic.chunks(request, 64):
            q, k, v, strength, gate = (arithmetic.for_each_head(x[rows].transpose(0, 1), len(state)) for x in parts)
            decay = gate.cumsum(1)
            w, u = arithmetic.untangle(k, v, strength, decay)
            written = u - w @ state
            out[rows] = arithmetic.recall(state, q, k, written, decay).transpose(0, 1) * scale
            state = arithmetic.advance(state, k, written, decay)
        final_state[at] = state.mT
    return out, final_state
