"""vLLM's `flash_attn_varlen_func`, for FlashAttention 2, 3 and 4."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import Request, attend_all
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import flash_layouts as layouts
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.flash_arithmetic import Options, varlen_requests, version_2_lse
from shapecheck.packs.cuda.flash_attn_4 import checks as fa4
from shapecheck.packs.cuda.vllm.scheduler_metadata import DTYPES, check_plan
from shapecheck.vocabulary import (
    Array,
    contiguous,
    differences,
    dtype,
    integer,
    lengths,
    not_covered,
    on_device,
    tensor,
    version_in,
)

KEY_LENGTHS = Rule(
    "key-lengths-choice",
    "exactly one of cu_seqlens_k and seqused_k is given, and with a block table it is seqused_k",
    hint="pass seqused_k with a paged cache, cu_seqlens_k with packed keys",
    source=flash.WRAPPER,
    messages=(
        "cu_seqlens_k or seqused_k must be provided",
        "cu_seqlens_k and seqused_k cannot be provided at the same time",
        "seqused_k must be provided if block_table is provided",
    ),
)
CONTEXT_PARALLEL = Rule(
    "context-parallel",
    "context parallelism needs the total key lengths and no window; without it the rank is 0",
    hint="pass cp_tot_seqused_k as int32 of shape (batch,)",
    source=flash.API,
    messages=(
        "cp_world_size must be positive",
        "cp_rank must be zero",
        "cp_tot_seqused_k_ must be provided",
        "cp_tot_seqused_k must have shape",
        "not currently supported with context parallelism",
    ),
)
PADDED_KEYS = Rule(
    "padded-keys-shape",
    "with seqused_k and no block table, keys are (batch, max_seqlen_k, heads, width)",
    hint="pass block_table for a paged cache, or cu_seqlens_k for packed keys",
    source=flash.API,
    messages=("k must have shape (batch_size_k, seqlen_k",),
)
OUTPUT_SCALE = Rule(
    "fa4-output-scale",
    "output_scale is one float32, for a call without a block table or q_v",
    hint="quantise the result in a step of its own",
    source="source: vLLM 0.35.0, vllm_flash_attn/cute/interface.py",
    messages=("output_scale must be float32", "output_scale must be a scalar", "fused FP8 output + ... not supported"),
)


def check_version_2_widths(q: Array, v: Array) -> None:
    width, value_width = q.shape[2], v.shape[-1]
    require(width <= 256 and width % 8 == 0 and value_width % 8 == 0, flash.HEAD_SIZE)
    require(value_width == width, flash.VALUE_WIDTH)
    if version_in("vllm", "<=0.11.1"):
        require(width % 32 == 0 and width != 224, flash.HEAD_SIZE)


# Other platforms put functions of their own under this name, so only `check` and replay go by it.
@contract_for("vllm.v1.attention.backends.fa_utils.flash_attn_varlen_func", guarded=False)
@contract_for(
    "vllm.vllm_flash_attn.flash_attn_varlen_func",
    aliases=["vllm.vllm_flash_attn.flash_attn_interface.flash_attn_varlen_func"],
)
def flash_attn_varlen_func(
    q: Shaped[Array, "tokens heads width"],
    k: Shaped[Array, "..."],
    v: Shaped[Array, "..."],
    max_seqlen_q: Any,
    cu_seqlens_q: Int32[Array, "offsets"],
    max_seqlen_k: Any,
    cu_seqlens_k: Int32[Array, "offsets"] | None = None,
    seqused_k: Int32[Array, "requests"] | None = None,
    q_v: Shaped[Array, "tokens heads value_width"] | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Int32[Array, "rows columns"] | None = None,
    return_softmax_lse: bool = False,
    out: Array | None = None,
    scheduler_metadata: Int32[Array, "entries"] | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    num_splits: int = 0,
    fa_version: int = 2,
    s_aux: Array | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Int32[Array, "requests"] | None = None,
    output_scale: Array | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Any = None,
    gather_kv_indices: Array | None = None,
    gather_kv_valid_length: Array | None = None,
) -> Any:
    tokens, heads, width = q.shape
    batch = len(cu_seqlens_q) - 1
    # Every version asks this, so it is decided where the source does not show which one runs.
    require(out is None or out.shape[0] == tokens, flash.OUTPUT, stop=True)
    require(block_table is None or block_table.shape[0] == batch, flash.TABLE_ROWS, stop=True)
    require(fa_version in (2, 3, 4), flash.UNSUPPORTED, stop=True)
    if fa_version == 4:
        require(seqused_k is not None or (cu_seqlens_k is not None and block_table is None), KEY_LENGTHS, stop=True)
        require(window_size is None or len(window_size) == 2, flash.WINDOW, stop=True)
        require(alibi_slopes is None, flash.UNSUPPORTED)
        layouts.check_shapes(q, k, v, cu_seqlens_q, cu_seqlens_k, None, seqused_k, block_table)
        fa4.check_inputs(q, k, v, q_v, s_aux, softcap, None)
        if not (width == 512 and block_table is not None and fa4.dequantises(q, k)):
            require(q.dtype == k.dtype, flash.MIXED_DTYPES)
        if dtype(v) in fa4.FP8_DTYPES:
            flash.check_descales(q_descale, k_descale, v_descale, batch, k.shape[-2])
        written = fa4.result_dtype(q) if output_scale is None else flash.FP8
        if output_scale is not None:
            require(dtype(output_scale) == "float32" and output_scale.numel() == 1, OUTPUT_SCALE)
            require(block_table is None and q_v is None, OUTPUT_SCALE)
        layouts.check_output(out, q, v, written)
        fa4.check_gather(gather_kv_indices, q_v, block_table)
        fa4.check_lengths(q, k, cu_seqlens_q, cu_seqlens_k, None, seqused_k, max_seqlen_q, max_seqlen_k, block_table)
        fa4.leave_if_given(mask_mod, block_sparse_tensors, aux_tensors, dynamic_causal, gather_kv_valid_length)
        attended = tensor((tokens, heads, v.shape[-1]), written)
        return (attended, fa4.lse_of(q, q_v)) if return_softmax_lse else attended

    require(output_scale is None and mask_mod is None and aux_tensors is None, flash.UNSUPPORTED)
    require(gather_kv_indices is None and gather_kv_valid_length is None, flash.UNSUPPORTED)
    if block_table is not None or cu_seqlens_k is None:
        require(seqused_k is not None and cu_seqlens_k is None, KEY_LENGTHS, stop=True)
    else:
        require(seqused_k is None, KEY_LENGTHS, stop=True)
    if block_table is None and cu_seqlens_k is None:
        require(fa_version == 3, flash.UNSUPPORTED, stop=True)
    require(k.ndim == v.ndim == (4 if cu_seqlens_k is None else 3), common.RANK, stop=True)
    require(window_size is None or len(window_size) == 2, flash.WINDOW, stop=True)

    require(q.dtype == k.dtype == v.dtype, flash.MIXED_DTYPES)
    require(dtype(q) in (DTYPES if fa_version == 3 else common.HALF), flash.INPUT_DTYPE)
    flash.check_heads(q, k, v)
    if fa_version == 2:
        gpu.check_kernel(gpu.FROM_AMPERE, flash.GPU)
        check_version_2_widths(q, v)
    else:
        gpu.check_kernel(gpu.HOPPER, flash.GPU)
        flash.check_version_3_widths(q, v)
    require(on_device(q, k, v, out, alibi_slopes), flash.ON_DEVICE)
    require(on_device(cu_seqlens_q, cu_seqlens_k, seqused_k, block_table), flash.ON_DEVICE)

    flash.check_packed(q, cu_seqlens_q, max_seqlen_q)
    key_lengths = differences(lengths(cu_seqlens_k)) if seqused_k is None else lengths(seqused_k)
    if seqused_k is None:
        flash.check_packed(k, cu_seqlens_k, max_seqlen_k)
    else:
        require(len(seqused_k) == len(cu_seqlens_q) - 1, flash.LENGTH_COUNT)
        require(contiguous(seqused_k), flash.NOT_CONTIGUOUS)
        flash.check_used_keys(seqused_k, max_seqlen_k)
        if block_table is None:
            require(k.shape[:2] == (batch, integer(max_seqlen_k)), PADDED_KEYS)
        else:
            flash.check_table(k, block_table, key_lengths, batch)
    if cp_world_size > 1 and cp_tot_seqused_k is not None:
        flash.check_advice(cu_seqlens_q, lengths(cp_tot_seqused_k), causal)
    else:
        flash.check_advice(cu_seqlens_q, key_lengths, causal)

    result_shape = (tokens, heads, v.shape[-1])
    result_dtype = "bfloat16" if dtype(q) == flash.FP8 else dtype(q)
    if out is not None:
        require(out.shape == result_shape and dtype(out) == result_dtype, flash.OUTPUT)
        require(out.stride(-1) == 1, flash.NOT_CONTIGUOUS)

    if fa_version == 2:
        require(s_aux is None and q_v is None and num_splits <= 1, flash.UNSUPPORTED)
        if q_descale is not None and k_descale is not None and v_descale is not None:
            require(scheduler_metadata is None, flash.UNSUPPORTED)
        flash.check_grid(q, batch)
        if block_table is not None:
            require(k.shape[1] % 16 == 0, flash.BLOCK_SIZE)
        if alibi_slopes is not None:
            flash.check_alibi(alibi_slopes, batch, heads)
        else:
            flash.check_decode_rows(q, k, cu_seqlens_q, max_seqlen_q, window_size, dropout_p)
    else:
        require(alibi_slopes is None, flash.UNSUPPORTED)
        require(num_splits <= 256, flash.SPLITS)
        require(on_device(q_v, s_aux, scheduler_metadata, cp_tot_seqused_k), flash.ON_DEVICE)
        if dtype(q) == flash.FP8:
            flash.check_descales(q_descale, k_descale, v_descale, batch, k.shape[-2])
        if s_aux is not None:
            require(dtype(s_aux) == "bfloat16" and s_aux.shape == (heads,) and contiguous(s_aux), flash.SINKS)
            require(heads <= 64 and width == v.shape[-1], flash.SINKS)
        if q_v is not None:
            require(
                q_v.shape[2] == v.shape[-1] and q_v.dtype == q.dtype and dtype(q) in common.HALF, flash.LATENT_QUERY
            )
            require(width <= 64 and v.shape[-1] >= 256, flash.LATENT_QUERY)
        if cp_world_size <= 1:
            require(cp_world_size == 1 and cp_rank == 0, CONTEXT_PARALLEL)
        else:
            require(cp_tot_seqused_k is not None and len(cp_tot_seqused_k) == batch, CONTEXT_PARALLEL)
            window = flash.window_of(window_size, causal, integer(max_seqlen_q), integer(max_seqlen_k), True)
            require(window[0] < 0 and window[1] <= 0, CONTEXT_PARALLEL)
        if scheduler_metadata is not None:
            page_size = None if block_table is None else k.shape[1]
            check_plan(
                scheduler_metadata,
                q,
                k,
                v,
                cu_seqlens_q,
                key_lengths,
                max_seqlen_q,
                max_seqlen_k,
                page_size,
                causal,
                window_size,
                num_splits,
            )

    if block_sparse_tensors is not None or dynamic_causal is not None:
        not_covered("only FlashAttention 4 reads block_sparse_tensors and dynamic_causal")
    result = tensor(result_shape, result_dtype)
    return (result, tensor((heads, tokens), "float32")) if return_softmax_lse else result


_PLANNING = "max_seqlen_q max_seqlen_k scheduler_metadata num_splits"


def _descaled(entries: Array, descale: Array | None, request: int) -> Array:
    """A descale has an entry for each request and key head."""
    if descale is None:
        return entries.float()
    return entries.float() * descale[request].repeat_interleave(entries.shape[1] // descale.shape[1])[:, None]


def _interleaved(request: Request, ranks: int, rank: int, total: int) -> Request:
    """Ranks take turns at a request's `total` keys. The causal mask goes by their places among all."""
    import torch

    places = torch.arange(len(request.key)) * ranks + rank
    is_ahead = places > torch.arange(total - (request.rows.stop - request.rows.start), total)[:, None]
    bias = torch.where(is_ahead, -torch.inf, 0)
    scoring = dataclasses.replace(request.scoring, right=None, bias=lambda rows, keys: bias[rows, keys])
    return dataclasses.replace(request, scoring=scoring)


@reference_for(
    "vllm.vllm_flash_attn.flash_attn_varlen_func",
    ignored=["deterministic", "return_attn_probs", *_PLANNING.split()],
    outputs=["out"],
)
def compute(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array | None,
    seqused_k: Array | None,
    q_v: Array | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int] | None,
    softcap: float,
    alibi_slopes: Array | None,
    block_table: Array | None,
    return_softmax_lse: bool,
    out: Array | None,
    q_descale: Array | None,
    k_descale: Array | None,
    v_descale: Array | None,
    fa_version: int,
    s_aux: Array | None,
    cp_world_size: int,
    cp_rank: int,
    cp_tot_seqused_k: Array | None,
) -> Any:
    import torch

    options = Options(q, softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux)
    if seqused_k is None:
        keys = paging.between(paging.integers(cu_seqlens_k))
    else:
        keys = [slice(0, used) for used in paging.integers(seqused_k)]
    is_quantised = q.element_size() == 1
    query = q.float() if is_quantised else q if q_v is None else torch.cat([q, q_v], 2)

    def prepared(at: int, request: Request) -> Request:
        key, value = request.key, request.value
        if cp_world_size > 1 and causal and fa_version == 3 and cp_tot_seqused_k is not None:
            request = _interleaved(request, cp_world_size, cp_rank, int(cp_tot_seqused_k[at]))
        if is_quantised:  # The kernel ignores descales otherwise.
            query[request.rows] = _descaled(query[request.rows], q_descale, at)
            key, value = _descaled(key, k_descale, at), _descaled(value, v_descale, at)
        return dataclasses.replace(request, key=key if q_v is None else torch.cat([key, value], 2), value=value)

    requests = varlen_requests(k, v, cu_seqlens_q, keys, block_table, options)
    result, lse = attend_all(query, v.shape[-1], (prepared(*numbered) for numbered in enumerate(requests)))
    result = result.bfloat16() if is_quantised else result
    result = result if out is None else out.copy_(result)
    if fa_version == 4 and q_v is not None and return_softmax_lse:
        return result, lse
    return (result, version_2_lse(lse) if fa_version == 2 else lse.T.contiguous()) if return_softmax_lse else result
