"""FlashInfer's `xqa_batch_decode_with_kv_cache`."""

from dataclasses import replace
from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import masks, shared, workspace
from shapecheck.packs.cuda.flashinfer.trtllm import checks as trtllm
from shapecheck.vocabulary import (
    Array,
    contiguous,
    dtype,
    on_device,
    tensor,
    unknown,
    version_in,
)

SOURCE = wrappers.LATEST + "flashinfer/{decode,xqa}.py and flashinfer/jit/xqa.py"
PAGE_SIZES = (16, 32, 64, 128)
SEMAPHORE_BYTES = 8 * 2**20

OPTION = Rule(
    "xqa-option",
    "XQA needs a mask for several tokens in a request, and then heads of at most 256; it is dense, with no log-sum-exp",
    hint="pass the packed draft mask, or use the trtllm-gen backend on a Blackwell GPU",
    source=SOURCE,
    messages=(
        "Mask is required for speculative decoding",
        "> 256 does not support speculative decoding",
        "xqa backend does not support",
        "sparse_top_k is only supported by the trtllm-gen backend",
    ),
)
GPU = replace(gpu.KERNEL, messages=("XQA is only supported on SM90, SM100",))


def check_limits(query: Array, page_size: int, workspace_buffer: Array, q_len_per_req: int, mask: Array | None) -> None:
    gpu.check_kernel(">=9,<13,!=11.*", GPU)
    widest = 256 if version_in("flashinfer", "<0.6.18") else 512
    require(dtype(query) in common.HALF, shared.INPUT_DTYPE)
    require(page_size in PAGE_SIZES, shared.BLOCK_SIZE)
    require(query.shape[-1] % 16 == 0 and 16 <= query.shape[-1] <= widest, shared.HEAD_SIZE)
    require(wrappers.size_in_bytes(workspace_buffer) > SEMAPHORE_BYTES, workspace.SIZE)
    if q_len_per_req > 1:
        require(mask is not None, OPTION)
        require(query.shape[-1] <= 256, OPTION)
        require(unknown("the form of XQA's draft mask has no contract"), masks.SIZE)


def check_output_dtype(query: Array, keys: Array, out: Array) -> None:
    require(dtype(out) == dtype(query) or (dtype(out) == flash.FP8 and dtype(keys) == flash.FP8), shared.OUTPUT)


@contract_for(
    "flashinfer.decode.xqa_batch_decode_with_kv_cache",
    aliases=["vllm.utils.flashinfer.flashinfer_xqa_batch_decode_with_kv_cache"],
)
def xqa_batch_decode_with_kv_cache(
    query: Shaped[Array, "tokens heads width"],
    kv_cache: Any,
    workspace_buffer: Array,
    block_tables: Array,
    seq_lens: Array,
    max_seq_len: int,
    bmm1_scale: Any = 1.0,
    bmm2_scale: Any = 1.0,
    window_left: int = -1,
    out: Array | None = None,
    sinks: Array | None = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int = 1,
    o_scale: float | None = 1.0,
    mask: Array | None = None,
    kv_cache_sf: Any = None,
    q_cu_seq_lens: Array | None = None,
) -> Any:
    trtllm.check_cache(query, kv_cache, kv_cache_sf, kv_layout)
    keys = wrappers.part_of(kv_cache, 0)
    page_size = trtllm.page_size_of(keys, kv_layout)
    check_limits(query, page_size, workspace_buffer, q_len_per_req, mask)
    if q_cu_seq_lens is None:
        require(q_len_per_req > 0 and query.shape[0] % q_len_per_req == 0, trtllm.QUERY_LENGTHS, stop=True)
        requests = query.shape[0] // q_len_per_req
    else:
        requests = len(seq_lens)
        require(q_len_per_req > 1, trtllm.QUERY_LENGTHS)
        require(len(q_cu_seq_lens) == len(seq_lens) + 1, shared.LENGTH_COUNT, stop=True)
        trtllm.check_packed(query, q_cu_seq_lens, requests, q_len_per_req)
    trtllm.check_lengths(seq_lens, requests)
    trtllm.check_table(block_tables, seq_lens, requests, keys, kv_layout, window_left)
    trtllm.check_sinks(sinks, query.shape[1])
    trtllm.check_buffers(None, requests, query.shape[1])
    if out is not None:
        require(out.numel() >= query.numel(), shared.OUTPUT)
        require(contiguous(out), shared.NOT_CONTIGUOUS)
        require(on_device(out), flash.ON_DEVICE)
        check_output_dtype(query, keys, out)
        return tensor(out.shape, dtype(out))
    if q_len_per_req > 1 and q_cu_seq_lens is None:
        return tensor((requests, q_len_per_req, query.shape[1], query.shape[2]), dtype(query))
    return tensor(query.shape, dtype(query))
