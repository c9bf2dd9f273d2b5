"""FlashInfer's `trtllm_batch_decode_sparse_mla_dsv4`, which attends to a window and to compressed keys."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import shared
from shapecheck.packs.cuda.flashinfer.trtllm import checks as trtllm
from shapecheck.vocabulary import (
    Array,
    dtype,
    not_covered,
    on_device,
    tensor,
    unknown,
)

WIDTH = 512
WINDOW_ENTRIES = 128

HEADS = Rule(
    "trtllm-sparse-heads",
    "DeepSeek V4's sparse attention takes 8, 16, 32, 64 or 128 query heads",
    hint="pad this rank's heads to the next of these",
    source=trtllm.PYTHON,
    messages=("Expected 8, 16, 32, 64, or 128 query heads",),
)


def check_cache(query: Array, cache: Array) -> None:
    require(cache.ndim in (3, 4), shared.RANK, stop=True)
    require(dtype(cache) == dtype(query), shared.MIXED_DTYPES)
    require(cache.shape[-1] == query.shape[-1], shared.HEAD_WIDTH)
    require(on_device(cache), flash.ON_DEVICE)
    wrappers.check_last_axis(cache)


@contract_for(
    "flashinfer.mla.trtllm_batch_decode_sparse_mla_dsv4",
    aliases=[
        "flashinfer.decode.trtllm_batch_decode_sparse_mla_dsv4",
        "vllm.utils.flashinfer.flashinfer_trtllm_batch_decode_sparse_mla_dsv4",
    ],
)
def trtllm_batch_decode_sparse_mla_dsv4(
    query: Shaped[Array, "..."],
    swa_kv_cache: Array,
    workspace_buffer: Array,
    sparse_indices: Any = None,
    compressed_kv_cache: Array | None = None,
    sparse_topk_lens: Any = None,
    seq_lens: Any = None,
    out: Array | None = None,
    bmm1_scale: Any = 1.0,
    bmm2_scale: Any = 1.0,
    sinks: Array | None = None,
    kv_layout: str = "HND",
    cum_seq_lens_q: Array | None = None,
    max_q_len: int | None = None,
    enable_pdl: Any = None,
    swa_topk_lens: Array | None = None,
    extra_sparse_indices: Array | None = None,
    extra_sparse_topk_lens: Array | None = None,
    backend: str = "auto",
    hca_swa_indices: Array | None = None,
    hca_compressed_block_tables: Array | None = None,
    hca_seq_lens: Array | None = None,
    hca_is_causal: bool = True,
    hca_use_persistent: bool = False,
    hca_sparse_indices_format: Any = None,
    remapped_sparse_indices_buffer: Array | None = None,
    sparse_indices_are_storage_offsets: bool | None = None,
    dsv4_inv_rope_cos_sin_cache: Array | None = None,
    dsv4_output_scale: Array | None = None,
    sparse_topk_lens_offset: int = 0,
    multi_ctas_kv_counter_buffer: Array | None = None,
    *,
    kv_cache_format: str = "fp8",
) -> Any:
    if backend not in ("auto", "trtllm-gen") or swa_topk_lens is not None or dtype(swa_kv_cache) == "uint8":
        not_covered("other backends and packed caches have no contract")
    require(query.ndim == (4 if cum_seq_lens_q is None else 3), shared.RANK, stop=True)
    require(dtype(query) in ("bfloat16", flash.FP8), shared.INPUT_DTYPE)
    require(query.shape[-1] == WIDTH, shared.HEAD_SIZE)
    head_axis = -2
    require(query.shape[head_axis] in (8, 16, 32, 64, 128), HEADS)
    require(on_device(query), flash.ON_DEVICE)
    require(sparse_indices is not None and sparse_topk_lens is not None, trtllm.SPARSE, stop=True)
    require(compressed_kv_cache is not None and seq_lens is not None, trtllm.SPARSE, stop=True)
    check_cache(query, swa_kv_cache)
    check_cache(query, compressed_kv_cache)
    trtllm.check_scale(bmm1_scale)
    trtllm.check_scale(bmm2_scale)
    trtllm.check_sinks(sinks, query.shape[head_axis])

    if cum_seq_lens_q is None:
        requests, tokens = query.shape[0], query.shape[0] * query.shape[1]
        require(max_q_len is None or max_q_len == query.shape[1], trtllm.QUERY_LENGTHS)
    else:
        requests, tokens = cum_seq_lens_q.shape[0] - 1, query.shape[0]
        require(max_q_len is not None, trtllm.QUERY_LENGTHS, stop=True)
        trtllm.check_packed(query, cum_seq_lens_q, requests, max_q_len)
    trtllm.check_buffers(multi_ctas_kv_counter_buffer, requests, query.shape[head_axis])
    require(sparse_indices.ndim == 2, shared.RANK, stop=True)
    trtllm.check_indices(sparse_indices)
    require(sparse_indices.shape[1] >= WINDOW_ENTRIES and sparse_indices.shape[1] % 4 == 0, trtllm.SPARSE)
    require(sparse_indices.shape[0] <= tokens, trtllm.SPARSE)
    if sparse_indices.shape[0] < tokens:
        not_covered("queries without a row of indices have no contract")
    require(sparse_topk_lens.numel() == tokens, shared.LENGTH_COUNT)
    require(seq_lens.shape == (requests,), shared.LENGTH_COUNT)
    require(dtype(sparse_topk_lens) == "int32", trtllm.INDEX_DTYPE)
    require(dtype(seq_lens) == "int32", trtllm.INDEX_DTYPE)
    require(unknown("the values of sparse indices are not read"), common.BLOCK_ID)
    if dsv4_inv_rope_cos_sin_cache is not None or dsv4_output_scale is not None:
        not_covered("a rotated and quantised output has no contract")
    if out is not None:
        require(out.shape == query.shape, shared.OUTPUT)
        require(dtype(out) == "bfloat16", shared.OUTPUT)
    return tensor(query.shape, "bfloat16")
