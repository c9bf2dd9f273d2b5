"""Rules that FlashInfer's plan-and-run wrappers share.

`constructed` holds the arguments of a wrapper's constructor, and `plan` those of its latest plan.
"""

from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flashinfer import shared
from shapecheck.vocabulary import (
    Array,
    contiguous,
    differences,
    dtype,
    each_at_least,
    each_between,
    itemsize,
    lengths,
    non_decreasing,
    not_covered,
    on_device,
    tensor,
    unknown,
    version_in,
)

SOURCE = "source: FlashInfer 0.6.18 and 0.7.8, flashinfer/{prefill,decode,cascade,utils}.py and scheduler.cuh"
LATEST = "source: flashinfer-ai/flashinfer 7ac8e6a8 (0.7.7), "
UNCHECKED = SOURCE + "; nothing checks it"
LAYOUTS = ("NHD", "HND")
BACKENDS = ("auto", "fa2", "fa3")
# Every plan replaces this attribute, also those of `fast_decode_plan` and its copies, which bypass `plan`.
PLAN_MARK = "_plan_info"
# `reset_workspace_buffer` replaces this one, after which the constructor's workspace is no longer in use.
WORKSPACE_MARK = "_float_workspace_buffer"
FP8 = ("float8_e4m3fn", "float8_e5m2")
_INT32 = "torch.cumsum and torch.arange give int64 unless told dtype=torch.int32"

WORKSPACE = Rule(
    "wrapper-workspace-misaligned",
    "the workspace must begin at a multiple of 16 bytes",
    hint="give the wrapper a tensor of its own, or cut it at a multiple of 16 bytes",
    source=SOURCE,
    messages=("float_workspace_buffer must be 16-byte aligned",),
)
LAYOUT = Rule(
    "wrapper-layout",
    'a page is (tokens, heads, width) under kv_layout "NHD", and (heads, tokens, width) under "HND"',
    hint="permute the cache, or construct the wrapper with the other kv_layout",
    source=SOURCE + "; nothing compares the cache with it",
    messages=("Invalid kv_layout",),
)
GRAPH_BUFFERS = Rule(
    "wrapper-graph-buffers",
    "with use_cuda_graph the wrapper needs every buffer, all sized for one number of requests; "
    "without it there is no max_total_num_rows",
    hint="each indptr buffer has one entry more than the buffer of last page lengths",
    source=SOURCE,
    messages=(
        "should be a torch.Tensor in cuda graph mode",
        "The length of ...kv_indptr_buf ... should be",
        "CUDA graph mode requires reserved qo_indptr",
    ),
)
GRAPH_PLAN = Rule(
    "wrapper-graph-plan",
    "with use_cuda_graph the buffers fix the batch size and bound the pages, "
    "and the first plan or max_total_num_rows bounds the queries",
    hint="keep a wrapper for each batch size, and plan the largest batch first or declare max_total_num_rows",
    source=SOURCE,
    messages=(
        "The batch size should be fixed in cudagraph mode",
        "The total number of rows in qo_indptr ... cannot exceed",
        "The length of paged_kv_indices exceeds the allocated buffer size",
        "The size of indices should be less than or equal to the allocated buffer",
        "buffer has insufficient or incompatible capacity",
    ),
)
INDEX_FORM = Rule(
    "wrapper-index-form",
    "index arrays are flat, and all are read in the dtype of the page offsets: int32, or for prefill also int64",
    hint=_INT32,
    source=SOURCE + "; csrc/batch_{prefill,decode}.cu",
    messages=(
        "metadata must be rank-1",
        "metadata must have dtype torch.int32",
        "indptr metadata must start at zero",
        "CUDA graph reserved ... buffer must have dtype torch.int32",
    ),
)
WIDE_INDEX = Rule(
    "wrapper-index-int64",
    "FlashInfer documents only int32 index arrays, and not every backend takes these int64 ones",
    "warning",
    hint=_INT32,
    source="doc: flashinfer-ai/flashinfer fb28d7242, docs/tutorials/kv_layout.rst",
)
PAGE_COUNT = Rule(
    "wrapper-pages-missing",
    "the page offsets reach past the end of the page indices",
    hint="the offsets count pages, not tokens",
    source=UNCHECKED,
    messages=("kv_indices metadata has ... entries but kv_indptr[-1] is",),
)
PAGE_ID = Rule(
    "wrapper-page-out-of-range",
    "the kernel would read outside the cache",
    hint="leave padding out of the page indices, and number pages in the planned page_size",
    source=UNCHECKED,
    messages=("KV cache does not cover the planned CSR page indices",),
)
LAST_PAGE = Rule(
    "wrapper-last-page-length",
    "the last page of a request holds from one token to page_size tokens",
    hint="a full page is page_size, not 0: use (length - 1) % page_size + 1",
    source=UNCHECKED,
)
CACHE_FORM = Rule(
    "wrapper-cache-form",
    "the cache is one tensor with keys and values along its second axis, or a pair of tensors",
    hint="pass (pages, 2, page size, heads, width), or (keys, values) of (pages, page size, heads, width) each",
    source=SOURCE,
    messages=(
        "Unrecognized paged_kv_cache type",
        "When kv_cache is a single tensor, the second dimension must be 1 or 2",
    ),
)
PLANNED_DTYPE = Rule(
    "wrapper-dtype-mismatch",
    "the kernel was chosen for the planned dtypes",
    hint="pass q_data_type and kv_data_type to plan; they default to float16",
    source=SOURCE,
    messages=(
        "does not match the ..._data_type ... specified in plan function",
        "does not match the planned ..._data_type",
    ),
)
PLANNED_ROWS = Rule(
    "wrapper-rows-mismatch",
    "q has exactly the rows that the plan covers; only older releases let padding rows through",
    hint="slice the padding off q, and plan again for each batch",
    source=SOURCE,
    messages=(
        "q.shape[0] ... does not match qo_indptr[-1]",
        "q.shape[0] ... does not match batch_size",
        "q_nope rows and heads must match the planned query shape",
    ),
)
PLANNED_SHAPE = Rule(
    "wrapper-shape-mismatch",
    "the plan was made for other heads, widths or pages",
    hint="plan with this layer's sizes, per rank; layers that differ need wrappers of their own",
    source=UNCHECKED + "; vllm#42650",
    messages=(
        "ckv_cache page size must match the planned page_size",
        "last dimensions do not match planned widths",
        "last dimension does not match planned split widths",
    ),
)
PLANNED_WINDOW = Rule(
    "wrapper-window-mismatch",
    "the window is part of the plan",
    hint="pass window_left to plan, and keep a wrapper for each window",
    source=SOURCE,
    messages=("assert window_left == self._window_left",),
)
EMPTY_BATCH = Rule(
    "wrapper-empty-batch",
    "the planner needs at least one request",
    hint="leave out attention on a step without requests",
    source=LATEST + "flashinfer/prefill.py and flashinfer/mla/_batch_mla/_backends/_fa_common.py",
    messages=("FA MLA native planning requires a nonempty batch",),
)
TILES = Rule(
    "wrapper-too-many-tiles",
    "a plan holds 16384 tiles of 128 query heads for MLA, and 131072 of 256 queries of one head for cutlass",
    hint="prefill in smaller chunks",
    source=LATEST + "include/flashinfer/attention/scheduler.cuh and flashinfer/prefill.py; little checks it",
    messages=("FA MLA needs ... work items",),
)
SINKS = Rule(
    "sinks-form",
    "attention sinks are one float32 for each query head",
    hint="keep the sinks in float32, and pass this rank's heads",
    source=LATEST + "csrc/trtllm_fmha_kernel_launcher.cu",
    messages=("attention_sinks must be a float tensor", "Invalid ... of sinks: expected"),
)


def size_in_bytes(buffer: Array) -> Any:
    return buffer.numel() * itemsize(buffer)


def check_wrapper(workspace: Array, kv_layout: str) -> None:
    require(kv_layout in LAYOUTS, LAYOUT, stop=True)
    if not version_in("flashinfer", "<0.6.15") and workspace.numel() > 0:
        workspace_byte_offset = workspace.storage_offset() * itemsize(workspace)
        require(workspace_byte_offset % 16 == 0, WORKSPACE, stop=True)


def check_buffers(indptr_buffer: Array, indices_buffer: Array, last_page_buffer: Array) -> None:
    require(
        indptr_buffer is not None and indices_buffer is not None and last_page_buffer is not None,
        GRAPH_BUFFERS,
        stop=True,
    )
    require(len(indptr_buffer) == len(last_page_buffer) + 1, GRAPH_BUFFERS, stop=True)


def check_query_buffer(qo_indptr_buffer: Array, kv_indptr_buffer: Array) -> None:
    require(qo_indptr_buffer is not None and len(qo_indptr_buffer) == len(kv_indptr_buffer), GRAPH_BUFFERS, stop=True)


def check_backend(constructed: Any) -> None:
    if constructed.backend not in BACKENDS or constructed.batch_invariant:
        not_covered("this backend of FlashInfer has no contract")


def check_flat(array: Array) -> None:
    require(array.ndim == 1, INDEX_FORM, stop=True)


def check_offsets(offsets: Array) -> None:
    ends = lengths(offsets)
    require(ends[0] >= 0, common.NEGATIVE_LENGTH)
    require(non_decreasing(ends), shared.NOT_CUMULATIVE)


def check_dense(index_array: Array, use_cuda_graph: bool) -> None:
    """Before 0.7.3 a strided array is read as if it were dense, unless a graph's buffer takes it from the device."""
    if version_in("flashinfer", "<0.7.3"):
        require(contiguous(index_array) or (use_cuda_graph and on_device(index_array)), shared.NOT_CONTIGUOUS)


def check_last_axis(array: Array) -> None:
    require(array.stride(-1) == 1 or array.shape[-1] <= 1, shared.NOT_CONTIGUOUS)


def check_widths(head_dim_qk: int, head_dim_vo: int) -> None:
    """For the prefill kernels. Releases up to 0.7.4 take other widths, and then fault or compute wrongly."""
    require(head_dim_qk > 0 and head_dim_qk % 64 == 0, shared.HEAD_SIZE)
    if head_dim_vo != head_dim_qk or head_dim_vo > 256:
        require(head_dim_vo > 0 and head_dim_vo % (256 if head_dim_vo > 256 else 64) == 0, shared.HEAD_SIZE)


def check_no_sinks(sinks: Array | None) -> None:
    if sinks is not None:
        require(unknown("what a wrapper does with sinks depends on the backend that it chose"), SINKS)


def check_page_dtypes(kv_indptr: Array, kv_indices: Array, last_page_len: Array) -> None:
    """The kernel is compiled for the dtype of the page offsets, and casts the other pointers to it."""
    require(dtype(kv_indices) == dtype(kv_indptr), INDEX_FORM)
    require(dtype(last_page_len) == dtype(kv_indptr), INDEX_FORM)


def used_pages(kv_indptr: Array, kv_indices: Array) -> list[int]:
    offsets = lengths(kv_indptr)
    return lengths(kv_indices)[offsets[0] : offsets[-1]]


def check_pages(kv_indptr: Array, kv_indices: Array, last_page_len: Array, page_size: int) -> None:
    """The offsets need not begin at 0, and a request without pages may have any last page length."""
    check_flat(kv_indptr)
    check_flat(kv_indices)
    check_flat(last_page_len)
    require(len(kv_indptr) == len(last_page_len) + 1, shared.LENGTH_COUNT, stop=True)
    check_offsets(kv_indptr)
    require(lengths(kv_indptr)[-1] <= len(kv_indices), PAGE_COUNT)
    pages_in_use = used_pages(kv_indptr, kv_indices)
    require(each_at_least(pages_in_use, 0), PAGE_ID)
    page_counts = differences(lengths(kv_indptr))
    require(each_between(lengths(last_page_len), 1, page_size, page_counts), LAST_PAGE)


def check_query_form(qo_indptr: Array, kv_indptr: Array) -> None:
    check_flat(qo_indptr)
    require(dtype(qo_indptr) == dtype(kv_indptr), INDEX_FORM)
    if qo_indptr.dtype == kv_indptr.dtype:
        require(dtype(kv_indptr) in ("int32", "int64"), INDEX_FORM)
        require(dtype(kv_indptr) != "int64", WIDE_INDEX)
    require(len(qo_indptr) == len(kv_indptr), shared.LENGTH_COUNT, stop=True)


def check_queries(qo_indptr: Array, kv_indptr: Array) -> None:
    check_query_form(qo_indptr, kv_indptr)
    check_offsets(qo_indptr)


def check_fit(
    kv_indptr: Array, kv_indices: Array, last_page_len: Array, indices_buffer: Array, last_page_buffer: Array
) -> None:
    """In a graph the kernel reads the buffers, and the copy into them converts the dtype."""
    check_page_dtypes(kv_indptr, indices_buffer, last_page_buffer)
    if dtype(kv_indptr) == "int32":
        # FlashAttention 3 plans with key lengths that take their dtype from the argument.
        require(dtype(last_page_len) != "int64", WIDE_INDEX)
    require(len(last_page_len) == len(last_page_buffer), GRAPH_PLAN)
    require(len(kv_indices) <= len(indices_buffer), GRAPH_PLAN)


def check_growth(qo_indptr: Array, first_qo_indptr: Array) -> None:
    require(lengths(qo_indptr)[-1] <= lengths(first_qo_indptr)[-1], GRAPH_PLAN)


def part_of(cache: Any, index: int) -> Any:
    """The tensor that holds the keys (0) or the values (1)."""
    return cache[index] if isinstance(cache, (tuple, list)) else cache


def check_tensors(q: Array, cache: Any) -> None:
    """What needs no plan. A cache may leave out the token axis if a page holds one token."""
    if isinstance(cache, (tuple, list)):
        require(len(cache) == 2, CACHE_FORM, stop=True)
        keys, values = cache[0], cache[1]
        require(keys.ndim in (3, 4) and values.ndim in (3, 4), CACHE_FORM, stop=True)
        require(keys.shape[:-1] == values.shape[:-1], common.KEY_VALUE)
        require(dtype(keys) == dtype(values), shared.MIXED_DTYPES)
        require(on_device(q, keys, values), flash.ON_DEVICE)
    else:
        require(cache.ndim in (4, 5) and cache.shape[1] == 2, CACHE_FORM, stop=True)
        require(on_device(q, cache), flash.ON_DEVICE)
    check_last_axis(q)
    check_last_axis(part_of(cache, 0))


def check_dtypes(q: Array, cache: Any, q_data_type: Any, kv_data_type: Any) -> None:
    key_cache = part_of(cache, 0)
    require(dtype(q) == dtype(q_data_type), PLANNED_DTYPE)
    require(dtype(key_cache) == dtype(kv_data_type), PLANNED_DTYPE)


def check_sizes(q: Array, cache: Any, constructed: Any, plan: Any, width: int, value_width: int) -> None:
    key_cache, value_cache = part_of(cache, 0), part_of(cache, 1)
    head_axis = 1
    require(q.shape[head_axis] == plan.num_qo_heads, PLANNED_SHAPE)
    require(q.shape[2] == width, PLANNED_SHAPE)
    require(key_cache.shape[-1] == width and value_cache.shape[-1] == value_width, PLANNED_SHAPE)
    page_shape = key_cache.shape[1:-1] if isinstance(cache, (tuple, list)) else key_cache.shape[2:-1]
    planned_tokens_by_heads = (plan.page_size, plan.num_kv_heads)
    planned_heads_by_tokens = (plan.num_kv_heads, plan.page_size)
    if len(page_shape) == 1:
        cache_heads = page_shape[0]
        require(plan.page_size == 1 and cache_heads == plan.num_kv_heads, PLANNED_SHAPE)
    elif page_shape not in (planned_tokens_by_heads, planned_heads_by_tokens):
        # Wrong in either layout, so the constructor need not have been seen.
        planned_page_shapes = (planned_tokens_by_heads, planned_heads_by_tokens)
        require(page_shape in planned_page_shapes, PLANNED_SHAPE)
    elif constructed.kv_layout == "HND":
        require(page_shape == planned_heads_by_tokens, LAYOUT)
    else:
        require(page_shape == planned_tokens_by_heads, LAYOUT)


def check_page_ids(cache: Any, kv_indptr: Array, kv_indices: Array) -> None:
    pages_in_use = used_pages(kv_indptr, kv_indices)
    key_cache = part_of(cache, 0)
    require(each_between(pages_in_use, 0, key_cache.shape[0] - 1), PAGE_ID)


def check_rows(q: Array, planned_rows: int) -> None:
    if version_in("flashinfer", "<0.6.7"):
        require(q.shape[0] >= planned_rows, PLANNED_ROWS)
    else:
        require(q.shape[0] == planned_rows, PLANNED_ROWS)


def check_outputs(
    q: Array, cache: Any, out: Array | None, lse: Array | None, window_left: Any, plan: Any, heads_first: bool = False
) -> None:
    result_shape = (q.shape[0], q.shape[1], part_of(cache, 1).shape[-1])
    tokens_by_heads = (q.shape[0], q.shape[1])
    if out is not None:
        require(out.shape == result_shape, shared.OUTPUT)
        result_dtype = dtype(q) if plan.o_data_type is None else dtype(plan.o_data_type)
        require(dtype(out) == result_dtype, shared.OUTPUT)
    if lse is not None and heads_first:
        heads_by_tokens = (q.shape[1], q.shape[0])
        require(lse.shape == heads_by_tokens and dtype(lse) == "float32", shared.OUTPUT)
        require(contiguous(lse), shared.NOT_CONTIGUOUS)
    elif lse is not None:
        require(lse.shape == tokens_by_heads and dtype(lse) == "float32", shared.OUTPUT)
    require(on_device(out, lse), flash.ON_DEVICE)
    if window_left is not None:
        require(window_left == plan.window_left, PLANNED_WINDOW)


def described(tokens: int, heads: int, width: int, result_dtype: str, return_lse: bool, heads_first: bool) -> Any:
    """The log-sum-exp is (tokens, heads), the transpose of FlashAttention's, unless it is asked for heads first."""
    result = tensor((tokens, heads, width), result_dtype)
    return (result, tensor((heads, tokens) if heads_first else (tokens, heads), "float32")) if return_lse else result


def result_of(q: Array, cache: Any, o_data_type: Any, return_lse: bool, heads_first: bool = False) -> Any:
    result_dtype = dtype(q) if o_data_type is None else dtype(o_data_type)
    return described(q.shape[0], q.shape[1], part_of(cache, 1).shape[-1], result_dtype, return_lse, heads_first)
