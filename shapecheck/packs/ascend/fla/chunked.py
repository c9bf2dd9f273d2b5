"""`chunk_gated_delta_rule_fwd`, for a prefill. `layout` is that of q, k and v; all else has tokens before heads.

Of its ten results, the eight that serve the backward pass are not modelled, and are None.
"""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Float

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention.checks import LENGTHS_FORM
from shapecheck.packs.ascend.fla.package import KERNELS, SOURCE
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.linear import arithmetic, checks, chunked, staged
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import (
    Array,
    chip,
    differences,
    dtype,
    is_lengths,
    lengths,
    non_decreasing,
    on_device,
    tensor,
    unknown,
)

NAME = f"{KERNELS}.chunk_gated_delta_rule_fwd"

_HOST = SOURCE + "aclnn_chunk_gated_delta_rule_fwd.cpp"

LAYOUT = Rule(
    "delta-rule-layout",
    "q, k and v are (batch, heads, tokens, width) in BNSD or NTD and (batch, tokens, heads, width) in BSND or TND; "
    "g and beta are always (batch, tokens, heads)",
    hint="name the layout of q, k and v, and do not transpose the gates with them",
    source=_HOST,
)
SIZE = Rule(
    "delta-rule-size",
    "keys are 128 wide and values 128 or 256, and a chunk has 64 or 128 tokens, or on Ascend 950 also 32",
    hint="use the staged kernels for other widths",
    source=_HOST + "; vllm-ascend 0.35.0rc1 passes 32",
)
STATE = Rule(
    "delta-rule-state-shape",
    "the state is (requests, heads, key width, value width), with the widths swapped under state_v_first",
    hint="gather one state for each request in cu_seqlens",
    source=_HOST,
)


def check_packing(q: Array, tokens: int, cu_seqlens: Array, chunk_indices: Array, chunk_size: int) -> None:
    require(chunk_indices is not None, staged.CHUNKS, stop=True)
    require(is_lengths(cu_seqlens) and is_lengths(chunk_indices), LENGTHS_FORM, stop=True)
    offsets = lengths(cu_seqlens)
    require(q.shape[0] == 1 and len(offsets) > 1, staged.PACKING, stop=True)
    require(offsets[0] == 0 and offsets[-1] == tokens, staged.PACKING)
    require(non_decreasing(offsets), common.NOT_CUMULATIVE, stop=True)
    staged.check_chunk_indices(cu_seqlens, chunk_indices, chunk_size)


@contract_for(NAME, aliases=[f"{KERNELS}.npu_chunk_gated_delta_rule_fwd"])
def chunk_gated_delta_rule_fwd(
    q: Float[Array, "batch second third key_width"],
    k: Float[Array, "batch second third key_width"],
    v: Float[Array, "batch _ _ value_width"],
    g: Float[Array, "batch tokens heads"],
    beta: Float[Array, "batch tokens heads"],
    *,
    initial_state: Float[Array, "_ _ _ _"] | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
    cu_seqlens: Sequence[int] | None = None,
    chunk_indices: Sequence[int] | None = None,
    scale: float | None = None,
    use_exp2: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    disable_recompute: bool = True,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    layout: str = "BNSD",
) -> tuple[Any, ...]:
    require(on_device(q, k, v), ON_NPU)
    require(on_device(g, beta, initial_state), ON_NPU)
    require(dtype(q) in common.HALF, common.INPUT_DTYPE)
    require(q.dtype == k.dtype == v.dtype, common.MIXED_DTYPES)
    require(layout in ("BNSD", "NTD", "BSND", "TND"), LAYOUT, stop=True)
    token_axis, head_axis = (1, 2) if layout in ("BSND", "TND") else (2, 1)
    batch, tokens, heads = g.shape
    require(q.shape[token_axis] == tokens and v.shape[token_axis] == tokens, LAYOUT, stop=True)
    require(v.shape[head_axis] == heads, LAYOUT, stop=True)
    require(v.numel() > 0, chunked.EMPTY)
    key_heads, key_width, value_width = k.shape[head_axis], k.shape[3], v.shape[3]
    require(key_heads > 0 and heads % key_heads == 0, checks.HEADS)
    require(key_width == 128 and value_width in (128, 256), SIZE)
    require(chunk_size in ((64, 128) if chip() in ("A2", "A3") else (32, 64, 128)), SIZE, stop=True)
    if cu_seqlens is None:
        require(chunk_indices is None, staged.CHUNKS)
    else:
        check_packing(q, tokens, cu_seqlens, chunk_indices, chunk_size)
    requests = batch if cu_seqlens is None else len(cu_seqlens) - 1
    state_shape = (requests, heads, *((value_width, key_width) if state_v_first else (key_width, value_width)))
    if initial_state is not None:
        require(initial_state.shape == state_shape, STATE)
    final_state = tensor(state_shape, "float32" if initial_state is None else initial_state.dtype)
    saved = [unknown("it serves the backward pass")] * 8
    if a_log is not None or dt_bias is not None:
        skip("a_log and dt_bias")
    return tensor((batch, tokens, heads, value_width), v.dtype), final_state if output_final_state else None, *saved


@reference_for(NAME, ignored=["chunk_size", "chunk_indices", "use_exp2", "disable_recompute"])
def compute(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    output_final_state: bool,
    cu_seqlens: Sequence[int] | None,
    scale: float | None,
    use_qk_l2norm_in_kernel: bool,
    use_beta_sigmoid_in_kernel: bool,
    state_v_first: bool,
    layout: str,
) -> tuple[Any, ...]:
    batch, tokens, heads = g.shape
    q, k, v = ((x if layout in ("BSND", "TND") else x.transpose(1, 2)).flatten(0, 1) for x in (q, k, v))
    if use_qk_l2norm_in_kernel:
        q, k = arithmetic.unit_length(q), arithmetic.unit_length(k)
    counts = [tokens] * batch if cu_seqlens is None else differences(paging.integers(cu_seqlens))
    if initial_state is None:
        state = g.new_zeros(len(counts), heads, v.shape[2], k.shape[2]).float()
    else:
        state = initial_state if state_v_first else initial_state.mT
    strength = (beta.float().sigmoid() if use_beta_sigmoid_in_kernel else beta).flatten(0, 1)
    scale = k.shape[2] ** -0.5 if scale is None else scale
    out, state = chunked.compute(q, k, v, strength, state, counts, scale, g.flatten(0, 1))
    final_state = (state if state_v_first else state.mT).contiguous() if output_final_state else None
    return out.view(batch, tokens, heads, -1), final_state, *[None] * 8
