"""Rules that other kernels have too, with what FlashInfer prints for them."""

from dataclasses import replace

from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash

RANK = replace(
    common.RANK,
    messages=(
        "Expected query.ndim == 3 or 4",
        "Expected kv_cache.ndim == 3 or 4",
        "block_tables must be ...D for ... paged KV layout",
        "tensors must have rank 3",
    ),
)
INPUT_DTYPE = replace(
    common.INPUT_DTYPE,
    messages=(
        "MLA kv_data_type ... is not supported",
        "MLA q_data_type ... is not supported",
        "for XQA, only float16 and bfloat16 input are supported",
        "DeepSeek V4 sparse MLA only supports BF16 or FP8 E4M3 query",
        "MergeState... kernel launch failed: unsupported data type",
    ),
)
MIXED_DTYPES = replace(
    common.MIXED_DTYPES,
    messages=(
        "non-FP8 KV dtype must match query dtype",
        "K and V cache must have the same dtype",
        "kv_cache dtype must match query dtype",
    ),
)
HEAD_GROUPS = replace(
    common.HEAD_GROUPS,
    messages=(
        "num_qo_heads ... should be divisible by num_kv_heads",
        "num_qo_heads must be a multiple of num_kv_heads",
    ),
)
HEAD_WIDTH = replace(
    common.HEAD_WIDTH,
    messages=("head_dim_k and head_dim_q must be the same", "Expected head dim ... for query and kv_cache"),
)
HEAD_SIZE = replace(
    common.HEAD_SIZE,
    messages=(
        "head_dim_qk and head_dim_vo must be positive multiples of 64",
        "head_dim_vo above 256 must be a multiple of 256",
        "requires head_dim_ckv to be a multiple of 128",
        "fa3 MLA requires head_dim_ckv in",
        "Unsupported MLA dimensions",
        "Unsupported head dimensions: query=",
        "Unsupported head_dim:",
        "Invalid head_dim: ... must be divisible by 16",
    ),
)
LENGTH_COUNT = replace(
    common.LENGTH_COUNT,
    messages=(
        "The kv_indptr length should be equal to mask_indptr length",
        "The length of qo_indptr and ...kv_indptr should be the same",
        "CSR metadata batch dimensions must agree",
        "FA MLA requires ... offsets for every",
        "Batch size mismatch: cum_seq_lens_q describes",
        "q_cu_seq_lens must have batch_size + 1",
    ),
)
NOT_CUMULATIVE = replace(
    common.NOT_CUMULATIVE,
    messages=("_indptr[... should be non-negative", "indptr metadata must be nondecreasing"),
)
TABLE_ROWS = replace(
    common.TABLE_ROWS,
    messages=("Expected batch size ... for query and block_table", "block_tables batch dimension"),
)
BLOCK_SIZE = replace(
    common.BLOCK_SIZE,
    messages=(
        "trtllm-gen requires block_size in (32, 64)",
        "The numTokensPerPage must be 0 or power of 2",
        "Invalid page_size: ... only 16, 32, 64, 128 are supported",
    ),
)
OUTPUT = replace(
    common.OUTPUT,
    messages=(
        "Invalid shape of out: expected",
        "Invalid dtype of out: expected",
        "Invalid shape of lse: expected",
        "Invalid dtype of lse: expected",
        "Unsupported out_dtype:",
        "FP8 output is not supported for trtllm_ragged_attention_deepseek",
    ),
)
NOT_CONTIGUOUS = replace(
    flash.NOT_CONTIGUOUS,
    messages=(
        "metadata must be contiguous",
        "CUDA graph reserved ... buffer must be contiguous",
        "multi_ctas_kv_counter_buffer must be contiguous",
    ),
)
