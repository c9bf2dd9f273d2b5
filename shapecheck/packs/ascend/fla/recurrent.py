"""`recurrent_gated_delta_rule`, the successor of vllm-ascend's own kernel. Its states may lie apart.

`ssm_state_indices` may also be a table, with a row for each request and a column for each of its tokens. That form and
the work done `in_kernel` are as vllm-ascend 0.35.0rc1 uses them: no source of a release that has them was found.
"""

from jaxtyping import BFloat16, Float, Float32, Int32

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.fla.package import KERNELS, SOURCE
from shapecheck.packs.ascend.linear import arithmetic, checks
from shapecheck.packs.ascend.linear import recurrent as shared
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, dtype, each_at_most, each_between, lengths, on_device, tensor

NAME = f"{KERNELS}.recurrent_gated_delta_rule"

GATE = Rule(
    "delta-rule-gate-missing",
    "the kernel needs g or gk, and to make the gate itself it needs g and A_log",
    hint="pass zeros for no decay; with use_gate_in_kernel, pass the raw projection as g",
    source=SOURCE + "17e24fdd, _aclnn_ctypes.py; vllm-ascend 0.35.0rc1, attention/gdn.py",
)
TABLE = Rule(
    "state-table-too-small",
    "a table of state indices has a row for each request, and a column for each of its tokens",
    hint="pass a column for each draft and one more, and rows for the padding requests too",
    source="inferred: vllm-ascend 0.35.0rc1, attention/gdn_attn_builder.py; the kernel would read another row",
)


def check_table(query: Array, state: Array, actual_seq_lengths: Array, table: Array, accepted: Array | None) -> None:
    given = lengths(actual_seq_lengths)
    checks.check_rows(query, given)
    request_lengths, columns = given[1:], table.shape[1]
    require(each_at_most(request_lengths, 16), shared.TOO_LONG)
    require(table.shape[0] >= len(request_lengths), TABLE, stop=True)
    require(each_at_most(request_lengths, columns), TABLE, stop=True)
    rows: Array = lengths(table)
    used_indices = [slot for row, count in zip(rows, request_lengths, strict=False) for slot in row[:count]]
    require(each_between(used_indices, 0, state.shape[0] - 1), checks.STATE_INDEX)
    if accepted is not None:
        require(len(accepted) == len(request_lengths), common.LENGTH_COUNT, stop=True)
        require(each_between(accepted, 1, columns, where=request_lengths), checks.ACCEPTED, stop=True)
        batch = zip(rows, lengths(accepted), request_lengths, strict=False)
        resumed_indices = [row[count - 1] if length else 0 for row, count, length in batch]
        require(each_between(resumed_indices, 0, state.shape[0] - 1), checks.STATE_INDEX)


@contract_for(NAME, aliases=[f"{KERNELS}.npu_recurrent_gated_delta_rule"])
def recurrent_gated_delta_rule(
    query: BFloat16[Array, "tokens key_heads key_width"],
    key: BFloat16[Array, "tokens key_heads key_width"],
    value: BFloat16[Array, "tokens heads value_width"],
    state: Float[Array, "slots heads value_width key_width"],
    *,
    beta: BFloat16[Array, "tokens heads"],
    scale: float = 1.0,
    actual_seq_lengths: Int32[Array, "_"],
    ssm_state_indices: Int32[Array, "..."],
    num_accepted_tokens: Int32[Array, "_"] | None = None,
    g: Float[Array, "tokens heads"] | None = None,
    gk: Float32[Array, "tokens heads key_width"] | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    A_log: Float32[Array, "heads"] | None = None,
    dt_bias: Float32[Array, "heads"] | None = None,
) -> Array:
    require(g is not None or gk is not None, GATE)
    if use_gate_in_kernel:
        require(g is not None and A_log is not None, GATE)
    elif g is not None:
        require(dtype(g) == "float32", common.INPUT_DTYPE)
    require(on_device(query, key, value, state, beta), ON_NPU)
    require(on_device(g, gk, A_log, dt_bias), ON_NPU)
    require(on_device(actual_seq_lengths, ssm_state_indices, num_accepted_tokens), ON_NPU)
    require(dtype(state) in ("bfloat16", "float32"), common.INPUT_DTYPE)
    checks.check_heads(key, value, 256, 512)
    require(len(actual_seq_lengths) > 1, common.LENGTH_COUNT, stop=True)
    require(ssm_state_indices.ndim in (1, 2), common.RANK, stop=True)
    if ssm_state_indices.ndim == 2:
        check_table(query, state, actual_seq_lengths, ssm_state_indices, num_accepted_tokens)
    else:
        require(len(ssm_state_indices) == query.shape[0], shared.INDEX_COUNT)
        shared.check_requests(query, state, actual_seq_lengths, ssm_state_indices, num_accepted_tokens)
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
    g: Array,
    gk: Array | None,
    use_qk_l2norm_in_kernel: bool,
    use_gate_in_kernel: bool,
    use_beta_sigmoid_in_kernel: bool,
    A_log: Array,
    dt_bias: Array | None,
) -> Array:
    import torch

    if use_qk_l2norm_in_kernel:
        query, key = arithmetic.unit_length(query), arithmetic.unit_length(key)
    if use_gate_in_kernel:
        g = -A_log.exp() * torch.nn.functional.softplus(g.float() + (0 if dt_bias is None else dt_bias))
    if use_beta_sigmoid_in_kernel:
        beta = beta.float().sigmoid()
    batch = actual_seq_lengths, ssm_state_indices, num_accepted_tokens
    return shared.compute(query, key, value, state, beta, scale, *batch, g, gk)
