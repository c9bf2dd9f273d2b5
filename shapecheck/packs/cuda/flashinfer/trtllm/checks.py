"""Rules that the TensorRT-LLM kernels share. Their launchers pass bare pointers on, and check little."""

from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import shared, workspace
from shapecheck.vocabulary import (
    Array,
    blocks_in_range,
    contiguous,
    differences,
    dtype,
    each_at_least,
    each_at_most,
    integer,
    lengths,
    non_decreasing,
    not_covered,
    on_device,
    tensor,
    unknown,
)

LAUNCHER = wrappers.LATEST + "csrc/trtllm_fmha_kernel_launcher.cu"
PYTHON = wrappers.LATEST + "flashinfer/{decode,prefill,utils}.py and flashinfer/mla/_core.py"
DTYPES = (*common.HALF, flash.FP8)
PAGE_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)

INDEX_DTYPE = Rule(
    "trtllm-index-dtype",
    "the kernel reads tables, lengths and offsets as 32-bit integers",
    hint="torch.cumsum and torch.arange give int64 unless told dtype=torch.int32",
    source=LAUNCHER + "; little checks it",
    messages=(
        "Invalid dtype of cum_seq_lens_q",
        "Invalid dtype of seq_lens",
        "q_cu_seq_lens must be int32 or uint32",
        "sparse_indices must have dtype torch.int32",
    ),
)
SCALE = Rule(
    "trtllm-scale-dtype",
    "a scale is a number or a float32 tensor",
    hint="keep scales in float32",
    source=PYTHON,
    messages=("_scale tensor must have dtype torch.float32", "assert bmm..._scale.dtype == torch.float32"),
)
COUNTERS = Rule(
    "trtllm-counters-too-small",
    "the counter buffer holds four bytes for each head of each request",
    hint="size it with get_trtllm_gen_multi_ctas_kv_counter_bytes, for the largest batch",
    source=PYTHON,
    messages=("multi_ctas_kv_counter_buffer is too small", "multi-CTA KV counter buffer is too small"),
)
STRIDES = Rule(
    "trtllm-cache-strides",
    "the kernel steps through the values with the strides of the keys",
    hint="lay both caches out alike",
    source=LAUNCHER + "; nothing checks it",
)
BLOCK_SCALES = Rule(
    "trtllm-block-scales",
    "a uint8 cache is read as NVFP4, which needs its scales",
    hint="pass kv_cache_sf, or view an FP8 cache as float8_e4m3fn",
    source=PYTHON,
    messages=("kv_cache_sf must be provided for NVFP4 KV cache", "SF cache is required when NVFP4 KV is used"),
)
QUERY_LENGTHS = Rule(
    "trtllm-query-lengths",
    "the rows of the query are q_len_per_req for each request, or are described by offsets and their maximum",
    hint="with cum_seq_lens_q pass max_q_len, and q_len_per_req=None where there is one; otherwise pad every request",
    source=PYTHON,
    messages=(
        "max_q_len is only supported when cum_seq_lens_q is provided",
        "max_q_len is required when cum_seq_lens_q is provided",
        "q_cu_seq_lens requires q_len_per_req",
    ),
)
SPARSE = Rule(
    "trtllm-sparse-indices",
    "sparse attention takes a row of as many indices as its top k for each query",
    hint="pad each row of indices to the top k, and keep a row for each token of each request",
    source=PYTHON,
    messages=(
        "Expected page_table.shape ==",
        "sparse_top_k requires",
        "sparse_top_k must be a multiple of 4",
        "sparse_indices last dimension must be a multiple of 4",
        "sparse_indices must include the fixed 128 SWA entries",
    ),
)
WINDOW = Rule(
    "trtllm-window",
    "a window without a causal mask needs both of its bounds, and a causal one has no right side",
    hint="use a causal mask with window_left, or pass window_right too where the kernel takes it",
    source=PYTHON,
    messages=(
        "causal attention requires window_right to be -1 or 0",
        "right-only non-causal windows are unsupported",
        "non-causal fixed-window attention requires window_right",
        "requires a right-window bound for non-causal sliding-window attention",
    ),
)


def check_indices(array: Array) -> None:
    require(dtype(array) in ("int32", "uint32"), INDEX_DTYPE)
    require(contiguous(array), shared.NOT_CONTIGUOUS)
    require(on_device(array), flash.ON_DEVICE)


def check_scale(scale: Any) -> None:
    if not isinstance(scale, (int, float)):
        require(dtype(scale) == "float32", SCALE)


def check_sinks(sinks: Array | None, heads: int) -> None:
    if sinks is not None:
        require(dtype(sinks) == "float32" and sinks.numel() >= heads, wrappers.SINKS)


def check_buffers(counter_buffer: Array | None, requests: int, heads: int) -> None:
    """There is also a counter for each multiprocessor."""
    require(unknown(workspace.BY_GPU), workspace.SIZE)
    if counter_buffer is not None:
        counters = wrappers.size_in_bytes(counter_buffer) // 4
        counters_needed = (requests * heads + 7) // 8 * 8
        require(contiguous(counter_buffer), shared.NOT_CONTIGUOUS)
        require(counters >= counters_needed, COUNTERS)
        if counters_needed <= counters < workspace.MOST_MULTIPROCESSORS:
            require(unknown("the number of counters depends on the GPU"), COUNTERS)


def check_packed(array: Array, offsets: Array, requests: int, longest: Any) -> None:
    """Entries past the last request are not read."""
    check_indices(offsets)
    require(offsets.ndim == 1, shared.RANK, stop=True)
    require(len(offsets) > requests, shared.LENGTH_COUNT, stop=True)
    ends = lengths(offsets)[: requests + 1]
    require(ends[0] >= 0, common.NEGATIVE_LENGTH)
    require(non_decreasing(ends), shared.NOT_CUMULATIVE)
    require(ends[-1] <= array.shape[0], flash.ROWS)
    request_lengths = differences(ends)
    require(each_at_most(request_lengths, integer(longest)), flash.MAX_LENGTH)


def check_length_form(seq_lens: Array, requests: int) -> None:
    check_indices(seq_lens)
    require(seq_lens.numel() >= requests, shared.LENGTH_COUNT, stop=True)
    if seq_lens.ndim != 1:
        not_covered("key lengths with several axes have no contract")


def check_lengths(seq_lens: Array, requests: int) -> list[int]:
    """Gives those of the requests."""
    check_length_form(seq_lens, requests)
    key_lengths = lengths(seq_lens)[:requests]
    require(each_at_least(key_lengths, 0), common.NEGATIVE_LENGTH)
    return key_lengths


def page_size_of(keys: Array, kv_layout: str) -> Any:
    return keys.shape[-2] if kv_layout == "HND" else keys.shape[-3]


def check_blocks(block_tables: Array, key_lengths: list[int], keys: Array, kv_layout: str, window_left: int) -> None:
    page_size = page_size_of(keys, kv_layout)
    require(each_at_most(key_lengths, block_tables.shape[1] * page_size), common.TABLE_WIDTH)
    if window_left < 0:
        require(blocks_in_range(block_tables, key_lengths, page_size, keys.shape[0]), common.BLOCK_ID)
    else:
        reason = "pages before a window may be out of range"
        require(
            blocks_in_range(block_tables, key_lengths, page_size, keys.shape[0]) or unknown(reason), common.BLOCK_ID
        )


def check_table(
    block_tables: Array, seq_lens: Array, requests: int, keys: Array, kv_layout: str, window_left: int
) -> None:
    """The kernel takes the table's width for its stride, so a slice of its columns is misread."""
    require(block_tables.ndim == 2, shared.RANK, stop=True)
    check_indices(block_tables)
    require(block_tables.shape[0] >= requests, shared.TABLE_ROWS)
    if seq_lens.shape[0] == requests:
        check_blocks(block_tables, lengths(seq_lens), keys, kv_layout, window_left)
    else:
        check_blocks(block_tables, lengths(seq_lens)[:requests], keys, kv_layout, window_left)


def check_two_tables(block_tables: Array, requests: int) -> None:
    """Keys and values each have their own pages."""
    require(block_tables.ndim == 3 and block_tables.shape[1] == 2, shared.RANK, stop=True)
    check_indices(block_tables)
    require(block_tables.shape[0] >= requests, shared.TABLE_ROWS)
    require(unknown("separate tables for keys and values are not read"), common.BLOCK_ID)


def check_cache(query: Array, kv_cache: Any, kv_cache_sf: Any, kv_layout: str) -> None:
    """A second axis of 1 makes the keys the values."""
    require(kv_layout in wrappers.LAYOUTS, wrappers.LAYOUT, stop=True)
    require(not isinstance(kv_cache, list), wrappers.CACHE_FORM, stop=True)
    if isinstance(kv_cache, tuple):
        require(len(kv_cache) == 2, wrappers.CACHE_FORM, stop=True)
        keys, values = kv_cache[0], kv_cache[1]
        require(keys.ndim == 4 and values.ndim == 4, wrappers.CACHE_FORM, stop=True)
        require(keys.shape == values.shape, common.KEY_VALUE)
        require(dtype(keys) == dtype(values), shared.MIXED_DTYPES)
        require(on_device(values), flash.ON_DEVICE)
        if keys.shape == values.shape and keys.stride() != values.stride():
            for axis in range(4):
                require(keys.shape[axis] == 1 or keys.stride(axis) == values.stride(axis), STRIDES)
    else:
        keys = kv_cache
        parts = (1, 2) if keys.ndim == 5 else (1,)
        require(keys.ndim in (4, 5) and keys.shape[1] in parts, wrappers.CACHE_FORM, stop=True)
    require(on_device(query, keys), flash.ON_DEVICE)
    wrappers.check_last_axis(query)
    wrappers.check_last_axis(keys)
    require(dtype(query) in DTYPES, shared.INPUT_DTYPE)
    require(dtype(keys) != "uint8" or kv_cache_sf is not None, BLOCK_SCALES)
    if dtype(keys) == "uint8":
        not_covered("NVFP4 caches have no contract")
    require(dtype(keys) in (dtype(query), flash.FP8), shared.MIXED_DTYPES)
    head_axis = -3 if kv_layout == "HND" else -2
    require(keys.shape[-1] == query.shape[-1], shared.HEAD_WIDTH)
    require(query.shape[1] % keys.shape[head_axis] == 0, shared.HEAD_GROUPS)


def check_page_size(page_size: int) -> None:
    require(page_size in PAGE_SIZES, shared.BLOCK_SIZE)


def check_lse(lse: Array | None, tokens_by_heads: tuple[int, int]) -> None:
    if lse is not None:
        require(lse.shape == tokens_by_heads and dtype(lse) == "float32", shared.OUTPUT)


def check_result(
    query: Array, out: Any, out_dtype: Any, o_sf_scale: float | None, lse: Array | None, return_lse: bool
) -> Any:
    """For the paged kernels."""
    tokens_by_heads = (query.shape[0], query.shape[1])
    check_lse(lse, tokens_by_heads)
    if o_sf_scale is not None or isinstance(out_dtype, str):
        not_covered("NVFP4 outputs have no contract")
    result_dtype = dtype(query)
    if out_dtype is not None:
        result_dtype = dtype(out_dtype)
    elif out is not None:
        result_dtype = dtype(out)
    require(result_dtype in (dtype(query), *common.HALF), shared.OUTPUT)
    if out is not None:
        require(out.shape == query.shape, shared.OUTPUT)
        require(dtype(out) == result_dtype, shared.OUTPUT)
        require(contiguous(out), shared.NOT_CONTIGUOUS)
    require(on_device(out, lse), flash.ON_DEVICE)
    result = tensor(query.shape, result_dtype)
    return (result, tensor(tokens_by_heads, "float32")) if return_lse else result
