"""FlashInfer's `trtllm_batch_context_with_kv_cache`."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import contract_for, require
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import shared
from shapecheck.packs.cuda.flashinfer.trtllm import checks as trtllm
from shapecheck.vocabulary import (
    Array,
    dtype,
    each_at_most,
    integer,
    not_covered,
    unknown,
)


@contract_for("flashinfer.prefill.trtllm_batch_context_with_kv_cache")
def trtllm_batch_context_with_kv_cache(
    query: Shaped[Array, "tokens heads width"],
    kv_cache: Any,
    workspace_buffer: Array,
    block_tables: Array,
    seq_lens: Array,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Any,
    bmm2_scale: Any,
    batch_size: int,
    cum_seq_lens_q: Array,
    cum_seq_lens_kv: Array,
    window_left: int = -1,
    out: Any = None,
    out_dtype: Any = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    sinks: Any = None,
    kv_cache_sf: Any = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    uses_shared_paged_kv_idx: bool = True,
    causal: bool = True,
    lse: Array | None = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: Array | None = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    backend: str = "trtllm-gen",
    window_right: int = -1,
    variable_window_token_starts: Array | None = None,
    variable_window_token_ends: Array | None = None,
) -> Any:
    if backend != "trtllm-gen":
        not_covered("this backend of FlashInfer has no contract")
    gpu.check_kernel(gpu.BLACKWELL)
    trtllm.check_cache(query, kv_cache, kv_cache_sf, kv_layout)
    keys = wrappers.part_of(kv_cache, 0)
    page_size = trtllm.page_size_of(keys, kv_layout)
    if dtype(keys) != dtype(query):
        require(unknown("the kernels for an FP8 cache under wider queries differ by release"), shared.MIXED_DTYPES)
    trtllm.check_page_size(page_size)
    trtllm.check_scale(bmm1_scale)
    trtllm.check_scale(bmm2_scale)
    trtllm.check_sinks(sinks, query.shape[1])
    trtllm.check_buffers(multi_ctas_kv_counter_buffer, batch_size, query.shape[1])
    if variable_window_token_starts is not None or variable_window_token_ends is not None:
        require(unknown("windows that differ by token have no contract"), trtllm.WINDOW)
    elif causal:
        require(window_right in (-1, 0), trtllm.WINDOW)
    else:
        require((window_left < 0) == (window_right < 0), trtllm.WINDOW)

    trtllm.check_packed(query, cum_seq_lens_q, batch_size, max_q_len)
    # The kernel takes key lengths from seq_lens, and vLLM's key offsets count pages.
    trtllm.check_indices(cum_seq_lens_kv)
    require(len(cum_seq_lens_kv) > batch_size, shared.LENGTH_COUNT)
    key_lengths = trtllm.check_lengths(seq_lens, batch_size)
    require(each_at_most(key_lengths, integer(max_kv_len)), flash.MAX_LENGTH)
    if uses_shared_paged_kv_idx:
        trtllm.check_table(block_tables, seq_lens, batch_size, keys, kv_layout, window_left)
    else:
        trtllm.check_two_tables(block_tables, batch_size)
    return trtllm.check_result(query, out, out_dtype, o_sf_scale, lse, return_lse)
