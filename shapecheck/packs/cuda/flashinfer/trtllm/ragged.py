"""FlashInfer's `trtllm_ragged_attention_deepseek`."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import shared
from shapecheck.packs.cuda.flashinfer.trtllm import checks as trtllm
from shapecheck.vocabulary import (
    Array,
    contiguous,
    dtype,
    itemsize,
    lengths,
    not_covered,
    on_device,
    on_host,
    tensor,
    unknown,
)

WIDTHS = ((192, 128), (128, 128), (256, 256))

HOST_LENGTHS = Rule(
    "trtllm-host-lengths",
    "the lengths on the host come as a pair, one for each request, and add up to the rows of their tensors",
    hint="slice the padding off the tensors, or pass neither list",
    source=trtllm.PYTHON,
    messages=(
        "q_seq_lens_cpu and kv_seq_lens_cpu must be provided together",
        "seq_lens_cpu sums to ... but expected",
        "seq_lens_cpu must have shape",
    ),
)


def check_host_lengths(host_lengths: Array, array: Array, batch_size: int) -> None:
    require(host_lengths is not None and host_lengths.shape == (batch_size,), HOST_LENGTHS, stop=True)
    require(on_host(host_lengths), HOST_LENGTHS)
    require(sum(lengths(host_lengths)) == array.shape[0], HOST_LENGTHS)


@contract_for("flashinfer.prefill.trtllm_ragged_attention_deepseek")
def trtllm_ragged_attention_deepseek(
    query: Shaped[Array, "tokens heads width"],
    key: Shaped[Array, "_ _ _"],
    value: Shaped[Array, "_ _ _"],
    workspace_buffer: Array,
    seq_lens: Array,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Any,
    bmm2_scale: Any,
    o_sf_scale: float,
    batch_size: int,
    window_left: int,
    cum_seq_lens_q: Array,
    cum_seq_lens_kv: Array,
    enable_pdl: Any,
    is_causal: bool,
    return_lse: bool,
    attention_sinks: Array | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    sage_attn_sfs: Any = (None, None, None, None),
    num_elts_per_sage_attn_blk: Any = (0, 0, 0, 0),
    backend: str = "trtllm-gen",
    q_seq_lens_cpu: Array | None = None,
    kv_seq_lens_cpu: Array | None = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    skip_all_rows_active_check: bool = True,
) -> Any:
    require(key.shape[-1] == query.shape[-1], shared.HEAD_WIDTH)
    require((query.shape[-1], value.shape[-1]) in WIDTHS, shared.HEAD_SIZE)
    require(key.shape[:-1] == value.shape[:-1], common.KEY_VALUE)
    require(query.shape[1] % key.shape[1] == 0, shared.HEAD_GROUPS)
    require(on_device(query, key, value, out, lse), flash.ON_DEVICE)
    wrappers.check_last_axis(key)
    wrappers.check_last_axis(value)
    trtllm.check_scale(bmm1_scale)
    trtllm.check_scale(bmm2_scale)
    trtllm.check_sinks(attention_sinks, query.shape[1])
    trtllm.check_buffers(None, batch_size, query.shape[1])
    trtllm.check_packed(query, cum_seq_lens_q, batch_size, max_q_len)
    trtllm.check_packed(key, cum_seq_lens_kv, batch_size, max_kv_len)
    if q_seq_lens_cpu is not None or kv_seq_lens_cpu is not None:
        check_host_lengths(q_seq_lens_cpu, query, batch_size)
        check_host_lengths(kv_seq_lens_cpu, key, batch_size)
    if backend == "trtllm-gen":
        gpu.check_kernel(gpu.BLACKWELL)
    if backend != "cute-dsl":
        # The launcher passes on the strides of keys and values, but not those of the query.
        require(contiguous(query), shared.NOT_CONTIGUOUS)
        require(is_causal or window_left < 0, trtllm.WINDOW)
        # vLLM passes these on the host, so their place and dtype cannot matter.
        require(seq_lens.numel() >= batch_size, shared.LENGTH_COUNT)

    result_shape = (query.shape[0], query.shape[1], value.shape[2])
    result_dtype = "bfloat16" if itemsize(query) == 1 else dtype(query)
    if out is not None:
        result_dtype = dtype(out)
        require(out.shape == result_shape, shared.OUTPUT)
        require(dtype(out) in common.HALF, shared.OUTPUT)
        require(contiguous(out), shared.NOT_CONTIGUOUS)
    trtllm.check_lse(lse, (query.shape[0], query.shape[1]))
    if sum(num_elts_per_sage_attn_blk) > 0:
        not_covered("SageAttention has no contract")
    require(dtype(query) in trtllm.DTYPES, shared.INPUT_DTYPE)
    require(dtype(key) == dtype(query), shared.MIXED_DTYPES)
    require(dtype(value) in (dtype(key), flash.FP8), shared.MIXED_DTYPES)
    if dtype(value) != dtype(key):
        require(unknown("the kernels for FP8 values under wider keys differ by release"), shared.MIXED_DTYPES)
    result = tensor(result_shape, result_dtype)
    return (result, tensor(result_shape[:2], "float32")) if return_lse else result
