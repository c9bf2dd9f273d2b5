"""FlashInfer's `BatchMLAPagedAttentionWrapper`."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import shared, workspace
from shapecheck.vocabulary import (
    Array,
    contiguous,
    differences,
    dtype,
    each_at_least,
    each_at_most,
    lengths,
    not_covered,
    on_device,
    planned,
    remembered,
    same_values,
    tensor,
    unknown,
    version_in,
)

INIT = "flashinfer.BatchMLAPagedAttentionWrapper.__init__"
PLAN = "flashinfer.BatchMLAPagedAttentionWrapper.plan"
SOURCE = wrappers.LATEST + "flashinfer/mla/_batch_mla/; and mla/_core.py of 9dc1b249 (0.6.16)"
MOST_TILES = 16384

ARGUMENTS = Rule(
    "mla-wrapper-arguments",
    "the batch, the queries and the cache are each given whole, and in one form",
    hint="pass metadata or all four index arrays; query or q_nope and q_pe; kv_cache or ckv_cache and kpe_cache",
    source=SOURCE,
    messages=(
        "Both metadata object and flat metadata arguments were provided",
        "CSR metadata form is partial",
        "q_nope and q_pe must both be provided",
        "ckv_cache and kpe_cache must both be provided",
        "pass either query= or q_nope/q_pe",
        "pass either kv_cache= or ckv_cache/kpe_cache",
    ),
)
KEY_LENGTHS = Rule(
    "mla-wrapper-key-lengths",
    "each request has the pages that its keys fill; only releases before 0.7.0 let more through",
    hint="kv_len_arr counts tokens, and kv_indptr counts pages",
    source=SOURCE,
    messages=("page counts in kv_indptr must equal ceil(kv_len_arr / page_size)",),
)
FP8_CACHE = Rule(
    "mla-wrapper-fp8",
    "an FP8 cache needs bfloat16 queries, widths of 512 and 64 or 0, both scales, and in older releases fa3; "
    "no other cache takes scales",
    hint="pass ckv_scale and kpe_scale to run exactly when kv_data_type is float8_e4m3fn",
    source=SOURCE,
    messages=(
        "FP8 kv_data_type for MLA ... only support",
        "required when kv_data_type is FP8",
        "are only valid when kv_data_type is FP8",
    ),
)
LSE_MODE = Rule(
    "mla-wrapper-lse-mode",
    "a plan from metadata fixes whether the log-sum-exp is returned, and its base",
    hint='plan with lse_mode="base2", or "basee" for return_lse_base_on_e',
    source=SOURCE,
    messages=("MLA planned run argument LSE mode mismatch",),
)


@contract_for(INIT, aliases=["flashinfer.mla.BatchMLAPagedAttentionWrapper.__init__"])
def construct(
    self: Any,
    float_workspace_buffer: Shaped[Array, "..."],
    use_cuda_graph: bool = False,
    qo_indptr: Array | None = None,
    kv_indptr: Array | None = None,
    kv_indices: Array | None = None,
    kv_len_arr: Array | None = None,
    backend: str = "auto",
) -> Any:
    return remembered()


def check_backend(constructed: Any) -> None:
    if constructed.backend not in wrappers.BACKENDS:
        not_covered("this backend of FlashInfer has no contract")


def check_index(index_array: Array, qo_indptr: Array, use_cuda_graph: bool) -> None:
    """Before 0.7.0 the kernel was compiled for the dtype of the query offsets, and took any array as flat."""
    if version_in("flashinfer", "<0.7.0"):
        require(dtype(index_array) == dtype(qo_indptr), wrappers.INDEX_FORM)
        wrappers.check_dense(index_array, use_cuda_graph)
    else:
        require(dtype(index_array) == "int32", wrappers.INDEX_FORM)
        require(contiguous(index_array), shared.NOT_CONTIGUOUS)
    wrappers.check_flat(index_array)


def check_batch(
    qo_indptr: Array, kv_indptr: Array, kv_indices: Array, kv_len_arr: Array, page_size: int, use_cuda_graph: bool
) -> None:
    """The lengths count the requests, and the offsets may go on beyond them."""
    if kv_len_arr.ndim > 1 and version_in("flashinfer", "<0.7.0"):
        not_covered("key lengths with several axes have no contract")
    check_index(qo_indptr, qo_indptr, use_cuda_graph)
    check_index(kv_indptr, qo_indptr, use_cuda_graph)
    check_index(kv_indices, qo_indptr, use_cuda_graph)
    check_index(kv_len_arr, qo_indptr, use_cuda_graph)
    if version_in("flashinfer", "<0.7.0"):
        require(dtype(qo_indptr) in ("int32", "int64"), wrappers.INDEX_FORM)
        require(dtype(qo_indptr) != "int64", wrappers.WIDE_INDEX)
    requests = len(kv_len_arr)
    require(requests > 0, wrappers.EMPTY_BATCH, stop=True)
    require(len(qo_indptr) > len(kv_len_arr), shared.LENGTH_COUNT, stop=True)
    require(len(kv_indptr) > len(kv_len_arr), shared.LENGTH_COUNT, stop=True)
    require(each_at_least(lengths(kv_len_arr), 0), common.NEGATIVE_LENGTH)
    page_offsets = lengths(kv_indptr)[: requests + 1]
    require(page_offsets[-1] <= len(kv_indices), wrappers.PAGE_COUNT)
    page_counts = differences(page_offsets)
    pages_filled = [(keys + page_size - 1) // page_size for keys in lengths(kv_len_arr)]
    if version_in("flashinfer", "<0.7.0"):
        wrappers.check_offsets(lengths(qo_indptr)[: requests + 1])
        require(each_at_most(pages_filled, page_counts), KEY_LENGTHS)
    else:
        wrappers.check_offsets(qo_indptr)
        wrappers.check_offsets(kv_indptr)
        require(lengths(qo_indptr)[0] == 0, wrappers.INDEX_FORM)
        require(lengths(kv_indptr)[0] == 0, wrappers.INDEX_FORM)
        if len(qo_indptr) == requests + 1 and len(kv_indptr) == requests + 1:
            require(same_values(pages_filled, page_counts), KEY_LENGTHS)
        else:
            require(each_at_most(pages_filled, page_counts), KEY_LENGTHS)
    if use_cuda_graph and version_in("flashinfer", "<0.7.3"):
        require(unknown("a graph's page indices may be written after the plan"), wrappers.PAGE_ID)
    else:
        pages_in_use = lengths(kv_indices)[page_offsets[0] : page_offsets[-1]]
        require(each_at_least(pages_in_use, 0), wrappers.PAGE_ID)


def check_buffer(buffer: Array, index_array: Array, may_be_longer: bool = False) -> None:
    require(buffer is not None, wrappers.GRAPH_BUFFERS, stop=True)
    require(contiguous(buffer), shared.NOT_CONTIGUOUS)
    if may_be_longer:
        require(len(index_array) <= len(buffer), wrappers.GRAPH_PLAN)
    else:
        require(len(index_array) == len(buffer), wrappers.GRAPH_PLAN)
    if not version_in("flashinfer", "<0.7.0"):
        require(dtype(buffer) == "int32", wrappers.INDEX_FORM)


def check_plan(
    constructed: Any,
    qo_indptr: Array,
    kv_indptr: Array,
    kv_indices: Array,
    kv_len_arr: Array,
    num_heads: int,
    page_size: int,
) -> None:
    require(qo_indptr is not None and kv_indptr is not None, ARGUMENTS, stop=True)
    require(kv_indices is not None and kv_len_arr is not None, ARGUMENTS, stop=True)
    check_batch(qo_indptr, kv_indptr, kv_indices, kv_len_arr, page_size, constructed.use_cuda_graph)
    if constructed.use_cuda_graph:
        check_buffer(constructed.qo_indptr, qo_indptr)
        check_buffer(constructed.kv_indptr, kv_indptr)
        check_buffer(constructed.kv_len_arr, kv_len_arr)
        check_buffer(constructed.kv_indices, kv_indices, True)
    query_lengths = differences(lengths(qo_indptr)[: len(kv_len_arr) + 1])
    tiles = sum([(rows * num_heads + 127) // 128 for rows in query_lengths])
    if constructed.backend == "auto" and page_size > 1 and not version_in("flashinfer", "<0.7.0"):
        require(tiles <= MOST_TILES or unknown("on some GPUs another backend takes so large a batch"), wrappers.TILES)
    else:
        require(tiles <= MOST_TILES, wrappers.TILES)


def check_model(backend: str, head_dim_ckv: int, head_dim_kpe: int, q_data_type: Any, kv_data_type: Any) -> None:
    require(dtype(q_data_type) in common.HALF, shared.INPUT_DTYPE)
    if dtype(kv_data_type) == flash.FP8:
        require(dtype(q_data_type) == "bfloat16", FP8_CACHE)
        require(head_dim_ckv == 512 and head_dim_kpe in (0, 64), FP8_CACHE)
        if version_in("flashinfer", "<0.6.18"):
            require(backend != "fa2", FP8_CACHE)
    else:
        require(dtype(kv_data_type) == dtype(q_data_type), shared.MIXED_DTYPES)
    if head_dim_ckv > 512 or head_dim_kpe > 64:
        require(unknown("whether such wide heads fit in shared memory depends on the GPU"), shared.HEAD_SIZE)
    if not version_in("flashinfer", "<0.7.1"):
        require(head_dim_ckv > 0 and head_dim_ckv % 128 == 0, shared.HEAD_SIZE)
        require(head_dim_kpe >= 0 and head_dim_kpe % 64 == 0, shared.HEAD_SIZE)
        if backend == "fa3":
            require(head_dim_ckv in (128, 256, 512), shared.HEAD_SIZE)


@contract_for(PLAN, aliases=["flashinfer.mla.BatchMLAPagedAttentionWrapper.plan"])
def plan_batch(
    self: Any,
    qo_indptr: Any = None,
    kv_indptr: Any = None,
    kv_indices: Any = None,
    kv_len_arr: Any = None,
    num_heads: Any = None,
    head_dim_ckv: Any = None,
    head_dim_kpe: Any = None,
    page_size: Any = None,
    causal: bool | None = None,
    sm_scale: float | None = None,
    q_data_type: Any = None,
    kv_data_type: Any = None,
    use_profiler: bool = False,
    *,
    metadata: Any = None,
    cum_seq_lens_q: Array | None = None,
    block_tables: Array | None = None,
    seq_lens: Array | None = None,
    max_q_len: int | None = None,
    query_layout: str | None = None,
    kv_cache_layout: str | None = None,
    lse_mode: str = "none",
    output_dtype: Any = None,
    output_scale: str = "none",
    scale_mode: str = "default",
    skip_softmax: bool = False,
    enable_pdl: bool | None = None,
    use_sinks: bool = False,
) -> Any:
    if block_tables is not None or (metadata is not None and metadata.block_tables is not None):
        not_covered("a plan from a block table has no contract")
    if output_scale != "none" or scale_mode.startswith("bmm") or skip_softmax or use_sinks:
        not_covered("options that fa2 and fa3 lack have no contract")
    require(page_size > 0, shared.BLOCK_SIZE, stop=True)
    constructed = planned(self, INIT)
    check_backend(constructed)
    if dtype(q_data_type) == flash.FP8 and constructed.backend == "auto" and not version_in("flashinfer", "<0.7.0"):
        not_covered("the backends that take FP8 queries have no contract")
    check_model(constructed.backend, head_dim_ckv, head_dim_kpe, q_data_type, kv_data_type)
    if output_dtype is not None:
        require(dtype(output_dtype) == dtype(q_data_type), shared.OUTPUT)

    if metadata is None:
        check_plan(constructed, qo_indptr, kv_indptr, kv_indices, kv_len_arr, num_heads, page_size)
    else:
        require(qo_indptr is None and kv_indptr is None and kv_indices is None and kv_len_arr is None, ARGUMENTS)
        check_plan(
            constructed,
            metadata.qo_indptr,
            metadata.kv_indptr,
            metadata.kv_indices,
            metadata.kv_len_arr,
            num_heads,
            page_size,
        )
        require(len(metadata.qo_indptr) == len(metadata.kv_len_arr) + 1, shared.LENGTH_COUNT)
        require(len(metadata.kv_indptr) == len(metadata.kv_len_arr) + 1, shared.LENGTH_COUNT)
    most_bytes = 2 * workspace.MOST_MULTIPROCESSORS * 64 * (2 * head_dim_ckv + 4)
    workspace.check_between(
        constructed.float_workspace_buffer, most_bytes // workspace.MOST_MULTIPROCESSORS, most_bytes
    )
    return remembered(wrappers.PLAN_MARK)


def check_part(part: Array, width: int, planned_type: Any) -> None:
    require(part.shape[-1] == width, wrappers.PLANNED_SHAPE)
    require(dtype(part) == dtype(planned_type), wrappers.PLANNED_DTYPE)


def check_pair(latent: Array, rotary: Array) -> None:
    if (latent.ndim == 4 or rotary.ndim == 4) and version_in("flashinfer", "<0.7.0"):
        not_covered("tensors with four axes have no contract")
    require(latent.ndim == 3 and rotary.ndim == 3, shared.RANK, stop=True)
    require(latent.shape[:-1] == rotary.shape[:-1], common.KEY_VALUE)
    require(on_device(latent, rotary), flash.ON_DEVICE)
    wrappers.check_last_axis(latent)
    wrappers.check_last_axis(rotary)


def check_form(whole: Any, latent: Array, rotary: Array) -> None:
    """Queries or a cache: two arguments, a pair, or one tensor with both parts side by side."""
    if whole is None:
        require(latent is not None and rotary is not None, ARGUMENTS, stop=True)
        check_pair(latent, rotary)
        return
    require(latent is None and rotary is None, ARGUMENTS, stop=True)
    if isinstance(whole, tuple):
        require(len(whole) == 2, ARGUMENTS, stop=True)
        if isinstance(whole[0], tuple) or isinstance(whole[1], tuple):
            not_covered("a tensor that is given both packed and split has no contract")
        check_pair(whole[0], whole[1])
    else:
        require(whole.ndim == 3, shared.RANK, stop=True)
        require(on_device(whole), flash.ON_DEVICE)
        wrappers.check_last_axis(whole)


def check_parts(whole: Any, latent: Array, rotary: Array, plan: Any, planned_type: Any, layout: str | None) -> None:
    if whole is None:
        check_part(latent, plan.head_dim_ckv, planned_type)
        check_part(rotary, plan.head_dim_kpe, planned_type)
    elif isinstance(whole, tuple):
        check_part(whole[0], plan.head_dim_ckv, planned_type)
        check_part(whole[1], plan.head_dim_kpe, planned_type)
    else:
        check_part(whole, plan.head_dim_ckv + plan.head_dim_kpe, planned_type)
        return
    if layout == "packed" or (layout is None and plan.metadata is not None):
        require(unknown("a packed plan takes only parts that lie side by side in memory"), ARGUMENTS)


def check_planned_batch(queries: Array, cache: Array, batch: Any, use_cuda_graph: bool) -> None:
    """`batch` has the plan's four index arrays."""
    requests = len(batch.kv_len_arr)
    planned_rows = lengths(batch.qo_indptr)[requests]
    if version_in("flashinfer", "<0.7.3"):
        require(queries.shape[0] >= planned_rows, wrappers.PLANNED_ROWS)
    else:
        require(queries.shape[0] == planned_rows, wrappers.PLANNED_ROWS)
    if not (use_cuda_graph and version_in("flashinfer", "<0.7.3")):
        page_offsets = lengths(batch.kv_indptr)
        pages_in_use = lengths(batch.kv_indices)[page_offsets[0] : page_offsets[requests]]
        require(each_at_most(pages_in_use, cache.shape[0] - 1), wrappers.PAGE_ID)


@contract_for(
    "flashinfer.BatchMLAPagedAttentionWrapper.run", aliases=["flashinfer.mla.BatchMLAPagedAttentionWrapper.run"]
)
def run(
    self: Any,
    q_nope: Array | None = None,
    q_pe: Array | None = None,
    ckv_cache: Array | None = None,
    kpe_cache: Array | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    profiler_buffer: Array | None = None,
    kv_len: Array | None = None,
    page_table: Array | None = None,
    return_lse_base_on_e: bool = False,
    o_scale: float | None = None,
    *,
    query: Any = None,
    kv_cache: Any = None,
    ckv_scale: float | None = None,
    ckv_scale_arr: Array | None = None,
    kpe_scale: float | None = None,
    sinks: Array | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    bmm1_scale: Any = None,
    bmm2_scale: Any = None,
) -> Any:
    check_form(query, q_nope, q_pe)
    check_form(kv_cache, ckv_cache, kpe_cache)
    queries: Array = q_nope if query is None else wrappers.part_of(query, 0)
    cache: Array = ckv_cache if kv_cache is None else wrappers.part_of(kv_cache, 0)
    constructed = planned(self, INIT)
    check_backend(constructed)

    plan = planned(self, PLAN)
    check_parts(query, q_nope, q_pe, plan, plan.q_data_type, plan.query_layout)
    check_parts(kv_cache, ckv_cache, kpe_cache, plan, plan.kv_data_type, plan.kv_cache_layout)
    head_axis, token_axis = 1, 1
    require(queries.shape[head_axis] == plan.num_heads, wrappers.PLANNED_SHAPE)
    require(cache.shape[token_axis] == plan.page_size, wrappers.PLANNED_SHAPE)
    if plan.metadata is None:
        check_planned_batch(queries, cache, plan, constructed.use_cuda_graph)
    else:
        check_planned_batch(queries, cache, plan.metadata, constructed.use_cuda_graph)
    if plan.metadata is not None or plan.lse_mode != "none":
        lse_mode = "basee" if return_lse_base_on_e else "base2" if return_lse or lse is not None else "none"
        require(lse_mode == plan.lse_mode, LSE_MODE)
    if dtype(plan.kv_data_type) != flash.FP8:
        require(ckv_scale is None and ckv_scale_arr is None and kpe_scale is None, FP8_CACHE)
    elif not version_in("flashinfer", "<0.6.16"):
        require((ckv_scale is None) != (ckv_scale_arr is None) and kpe_scale is not None, FP8_CACHE)

    result_shape = (queries.shape[0], queries.shape[1], plan.head_dim_ckv)
    if out is not None:
        require(out.shape == result_shape, shared.OUTPUT)
        require(dtype(out) == dtype(queries), shared.OUTPUT)
        wrappers.check_last_axis(out)
    if lse is not None:
        require(lse.shape == result_shape[:2] and dtype(lse) == "float32", shared.OUTPUT)
        require(contiguous(lse), shared.NOT_CONTIGUOUS)
    require(on_device(out, lse), flash.ON_DEVICE)
    if kv_len is not None or page_table is not None or o_scale is not None or ckv_scale_arr is not None:
        not_covered("lengths, tables and arrays of scales that are given to run have no contract")
    if sinks is not None or skip_softmax_threshold_scale_factor is not None or bmm1_scale is not None:
        not_covered("options that fa2 and fa3 lack have no contract")
    result = tensor(result_shape, dtype(queries))
    return (result, tensor(result_shape[:2], "float32")) if return_lse else result
