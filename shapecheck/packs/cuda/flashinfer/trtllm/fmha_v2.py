"""FlashInfer's `trtllm_fmha_v2_prefill`."""

from typing import Any

from shapecheck import contract_for, require
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import shared
from shapecheck.packs.cuda.flashinfer.trtllm import checks as trtllm
from shapecheck.vocabulary import (
    Array,
    dtype,
    each_at_most,
    integer,
    not_covered,
    on_device,
)

PAGED = ("Q_PAGED_KV_NHD", "Q_PAGED_KV_HND")
LAYOUTS = ("PACKED_QKV", "CONTIGUOUS_Q_KV", "SEPARATE_Q_K_V", *PAGED)


@contract_for("flashinfer.prefill.trtllm_fmha_v2_prefill", aliases=["flashinfer.trtllm_fmha_v2_prefill"])
def trtllm_fmha_v2_prefill(
    qkv: Any,
    input_layout: str,
    workspace_buffer: Array,
    seq_lens: Array,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float,
    bmm2_scale: float,
    batch_size: int,
    cum_seq_lens_q: Array,
    cum_seq_lens_kv: Array,
    block_tables: Any = None,
    out: Array | None = None,
    out_dtype: Any = None,
    sinks: Any = None,
    pos_encoding_mode: str | None = None,
    logits_soft_cap_scale: float | None = None,
    mask_mode: str = "causal",
    window_left: int = -1,
    chunked_attention_size: int = 0,
    save_softmax_stats: bool = False,
    skip_softmax_threshold_scale_factor: float = 0,
) -> Any:
    require(input_layout in LAYOUTS, wrappers.LAYOUT, stop=True)
    require(isinstance(qkv, tuple) == (input_layout != "PACKED_QKV"), wrappers.CACHE_FORM, stop=True)
    query = qkv[0] if isinstance(qkv, tuple) else qkv
    require(dtype(query) in trtllm.DTYPES, shared.INPUT_DTYPE)
    require(on_device(query, out), flash.ON_DEVICE)
    trtllm.check_packed(query, cum_seq_lens_q, batch_size, max_q_len)
    key_lengths = trtllm.check_lengths(seq_lens, batch_size)
    require(each_at_most(key_lengths, integer(max_kv_len)), flash.MAX_LENGTH)
    require(len(cum_seq_lens_kv) > batch_size, shared.LENGTH_COUNT)
    if input_layout == "PACKED_QKV":
        require(query.ndim == 4 and query.shape[1] == 3, shared.RANK)
    elif input_layout == "CONTIGUOUS_Q_KV":
        require(qkv[1].ndim == 4 and qkv[1].shape[1] == 2, wrappers.CACHE_FORM)
    elif input_layout in PAGED:
        require(block_tables is not None and block_tables.shape[0] == batch_size, shared.TABLE_ROWS, stop=True)
        if not isinstance(qkv[1], tuple):
            kv_layout = "HND" if input_layout == "Q_PAGED_KV_HND" else "NHD"
            trtllm.check_cache(query, qkv[1], None, kv_layout)
            trtllm.check_table(block_tables, seq_lens, batch_size, qkv[1], kv_layout, window_left)
    not_covered("the widths, masks and outputs of FMHA v2 have no contract")
