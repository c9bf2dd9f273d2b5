"""FlashInfer's `trtllm_batch_decode_with_kv_cache`."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer.trtllm import checks as trtllm
from shapecheck.packs.cuda.flashinfer.trtllm import xqa
from shapecheck.vocabulary import (
    Array,
    dtype,
    each_at_least,
    each_at_most,
    integer,
    lengths,
    not_covered,
    tensor,
    unknown,
)

BACKENDS = ("auto", "trtllm-gen", "xqa")
ONLY_BLACKWELL = "the default backend is XQA, which refuses this call, unless the GPU is a Blackwell"


def check_key_lengths(key_lengths: list[int], max_seq_len: Any, backend: str) -> None:
    require(each_at_least(key_lengths, 0), common.NEGATIVE_LENGTH)
    if backend != "xqa":
        require(each_at_most(key_lengths, integer(max_seq_len)), flash.MAX_LENGTH)


@contract_for("flashinfer.decode.trtllm_batch_decode_with_kv_cache")
def trtllm_batch_decode_with_kv_cache(
    query: Shaped[Array, "tokens heads width"],
    kv_cache: Any,
    workspace_buffer: Array,
    block_tables: Array,
    seq_lens: Array,
    max_seq_len: int,
    bmm1_scale: Any = 1.0,
    bmm2_scale: Any = 1.0,
    window_left: int = -1,
    out: Any = None,
    out_dtype: Any = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    sinks: Any = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    backend: str = "auto",
    q_len_per_req: Any = 1,
    o_scale: float | None = 1.0,
    mask: Array | None = None,
    max_q_len: int | None = None,
    cum_seq_lens_q: Any = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    kv_cache_sf: Any = None,
    uses_shared_paged_kv_idx: bool = True,
    lse: Array | None = None,
    return_lse: bool = False,
    bmm1_scale_log2: Array | None = None,
    multi_ctas_kv_counter_buffer: Array | None = None,
    enable_block_sparse_attention: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Array | None = None,
    bf16q_fp8kv_transform_mode: Any = None,
    request_order: Array | None = None,
    request_order_plan: Any = None,
    sparse_top_k: int = 0,
    length_aware_schedule: bool = False,
) -> Any:
    if backend not in BACKENDS or causal_seqlens_kv_global is not None or enable_block_sparse_attention:
        not_covered("other backends, context parallelism and block-sparse attention have no contract")
    trtllm.check_cache(query, kv_cache, kv_cache_sf, kv_layout)
    keys = wrappers.part_of(kv_cache, 0)
    page_size = trtllm.page_size_of(keys, kv_layout)
    trtllm.check_scale(bmm1_scale)
    trtllm.check_scale(bmm2_scale)
    trtllm.check_sinks(sinks, query.shape[1])
    if q_len_per_req is None:
        require(cum_seq_lens_q is not None and max_q_len is not None, trtllm.QUERY_LENGTHS, stop=True)
        requests = cum_seq_lens_q.shape[0] - 1
        trtllm.check_packed(query, cum_seq_lens_q, requests, max_q_len)
    else:
        require(q_len_per_req > 0 and query.shape[0] % q_len_per_req == 0, trtllm.QUERY_LENGTHS, stop=True)
        requests = query.shape[0] // q_len_per_req
        if cum_seq_lens_q is not None:
            require(len(cum_seq_lens_q) > requests, trtllm.QUERY_LENGTHS, stop=True)
            trtllm.check_packed(query, cum_seq_lens_q, requests, q_len_per_req)
    trtllm.check_buffers(multi_ctas_kv_counter_buffer, requests, query.shape[1])

    if backend == "auto" and gpu.is_named():
        backend = "trtllm-gen" if gpu.is_named_as(gpu.BLACKWELL) else "xqa"
    suits_xqa = max_q_len is None and cum_seq_lens_q is None and lse is None and not return_lse and not sparse_top_k
    if backend == "xqa":
        require(suits_xqa, xqa.OPTION, stop=True)
        xqa.check_limits(query, page_size, workspace_buffer, q_len_per_req, mask)
        if out is not None:
            xqa.check_output_dtype(query, keys, out)
    else:
        trtllm.check_page_size(page_size)
        if backend != "auto":
            gpu.check_kernel(gpu.BLACKWELL)
        elif not (suits_xqa and q_len_per_req == 1 and dtype(query) in common.HALF and page_size in xqa.PAGE_SIZES):
            require(unknown(ONLY_BLACKWELL), xqa.OPTION)

    trtllm.check_length_form(seq_lens, requests)
    check_key_lengths(lengths(seq_lens)[:requests], max_seq_len, backend)
    if sparse_top_k:
        require(sparse_top_k % 4 == 0, trtllm.SPARSE)
        require(block_tables.shape[1:] == (2, sparse_top_k) and len(block_tables) >= len(query), trtllm.SPARSE)
    if uses_shared_paged_kv_idx:
        trtllm.check_table(block_tables, seq_lens, requests, keys, kv_layout, window_left)
    else:
        trtllm.check_two_tables(block_tables, requests)
    if backend == "xqa" and out is not None and dtype(out) == flash.FP8:
        return tensor(query.shape, flash.FP8)
    return trtllm.check_result(query, out, out_dtype, o_sf_scale, lse, return_lse)
