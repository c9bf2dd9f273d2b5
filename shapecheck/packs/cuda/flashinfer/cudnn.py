"""FlashInfer's `cudnn_batch_prefill_with_kv_cache`."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import shared
from shapecheck.vocabulary import (
    Array,
    contiguous,
    dtype,
    not_covered,
    on_device,
    version_in,
)

OFFSETS = Rule(
    "cudnn-offsets",
    "cuDNN needs query lengths or offsets in tokens, and for several requests the offsets of query and output",
    hint="pass batch_offsets_q and batch_offsets_o; they count elements unless batch_offsets_units says otherwise",
    source=wrappers.LATEST + "flashinfer/cudnn/prefill.py",
    messages=(
        "batch_offsets_q and batch_offsets_o are required when batch_size > 1",
        "actual_seq_lens_... may be omitted only with",
        "batch_offsets_units must be",
    ),
)


def check_offsets(offsets: Array | None, requests: int) -> None:
    if offsets is not None:
        require(offsets.numel() > requests, shared.LENGTH_COUNT)
        require(on_device(offsets), flash.ON_DEVICE)


@contract_for(
    "flashinfer.prefill.cudnn_batch_prefill_with_kv_cache",
    aliases=["flashinfer.cudnn.cudnn_batch_prefill_with_kv_cache"],
)
def cudnn_batch_prefill_with_kv_cache(
    q: Shaped[Array, "..."],
    k_cache: Shaped[Array, "..."],
    v_cache: Shaped[Array, "..."],
    scale: float,
    workspace_buffer: Array,
    *,
    max_token_per_sequence: int,
    max_sequence_kv: int,
    actual_seq_lens_q: Array | None = None,
    actual_seq_lens_kv: Array | None = None,
    block_tables: Array | None = None,
    causal: bool,
    return_lse: bool,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    batch_offsets_q: Any = None,
    batch_offsets_o: Array | None = None,
    batch_offsets_k: Array | None = None,
    batch_offsets_v: Array | None = None,
    batch_offsets_stats: Array | None = None,
    batch_offsets_units: str = "elements",
    out: Array | None = None,
    lse: Array | None = None,
    is_cuda_graph_compatible: bool = False,
    backend: str | None = None,
    o_data_type: Any = None,
    lse_base: str = "log2",
    window_left: int | None = None,
    sinks: Array | None = None,
) -> Any:
    require(k_cache.ndim in (3, 4) and v_cache.ndim == k_cache.ndim, shared.RANK, stop=True)
    if q.ndim != 3:
        not_covered("queries that are not packed have no contract")
    head_axis = 1
    require(k_cache.shape[-1] == q.shape[-1], shared.HEAD_WIDTH)
    require(k_cache.shape[:-1] == v_cache.shape[:-1], common.KEY_VALUE)
    require(q.shape[head_axis] % k_cache.shape[head_axis] == 0, shared.HEAD_GROUPS)
    require(dtype(k_cache) == dtype(v_cache), shared.MIXED_DTYPES)
    require(on_device(q, k_cache, v_cache, out, lse), flash.ON_DEVICE)
    require(batch_offsets_units in ("elements", "tokens"), OFFSETS, stop=True)
    in_tokens = batch_offsets_units == "tokens"
    require(actual_seq_lens_q is not None or (in_tokens and batch_offsets_q is not None), OFFSETS, stop=True)
    require(actual_seq_lens_kv is not None or (in_tokens and batch_offsets_k is not None), OFFSETS)
    requests = len(batch_offsets_q) - 1 if actual_seq_lens_q is None else len(actual_seq_lens_q)
    if actual_seq_lens_kv is not None:
        require(len(actual_seq_lens_kv) == requests, shared.LENGTH_COUNT)
    if requests > 1 and not in_tokens and backend != "cubin" and not version_in("flashinfer", "<0.6.16"):
        require(batch_offsets_q is not None and batch_offsets_o is not None, OFFSETS)
    check_offsets(batch_offsets_q, requests)
    check_offsets(batch_offsets_k, requests)
    check_offsets(batch_offsets_v, requests)
    check_offsets(batch_offsets_o, requests)
    if block_tables is not None:
        require(len(block_tables) >= requests, shared.TABLE_ROWS)
    if out is not None:
        require(out.numel() >= q.shape[0] * q.shape[1] * v_cache.shape[-1], shared.OUTPUT)
        require(contiguous(out), shared.NOT_CONTIGUOUS)
    if lse is not None:
        require(dtype(lse) == "float32", shared.OUTPUT)
        require(contiguous(lse), shared.NOT_CONTIGUOUS)
    not_covered("the values of cuDNN's lengths and offsets, and the widths that it takes, have no contract")
