"""DeepGEMM's `fp8_mqa_logits` and `fp8_paged_mqa_logits`, and the schedule of the second."""

from dataclasses import replace
from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.vocabulary import Array, contiguous, dtype, lengths, not_covered, tensor, unknown

_SOURCE = "source: deepseek-ai/DeepGEMM 54e2261, csrc/apis/attention.hpp"

QUERY = Rule(
    "mqa-logits-query",
    "the query is contiguous fp8, with heads that divide 128 and are 32, 64 or 128 wide",
    hint="pad the indexer's heads; Hopper takes 32 or 64 of them",
    source=_SOURCE,
    messages=(
        "head_dim == 32 or head_dim == 64 or head_dim == 128",
        "num_heads == 32 or num_heads == 64",
        "q_fp.is_contiguous()",
    ),
)
KEYS = Rule(
    "mqa-logits-keys",
    "keys are contiguous fp8 of the query's width, each with a float32 scale; a paged cache has both as bytes",
    hint="a paged cache is uint8 of shape (blocks, block size, 1, width + 4)",
    source=_SOURCE,
    messages=(
        "seq_len_kv == _seq_len_kv",
        "kv_sf.is_contiguous()",
        "num_heads_kv == 1 and head_dim_with_sf",
        "fused_kv_cache.stride(1) ==",
    ),
)
WEIGHTS = Rule(
    "mqa-logits-weights",
    "the weights are (query rows, heads), in float32 or, for bfloat16 logits, in bfloat16",
    hint="squeeze the weights, and pad or cut them together with q",
    source=_SOURCE,
    messages=("seq_len == _seq_len and num_heads == _num_heads", "_batch_size_next_n == batch_size * next_n"),
)
RANGES = Rule(
    "mqa-logits-ranges",
    "each query row has a range of keys, or in a paged cache a length",
    hint="pad or cut them together with q; paged lengths are (batch, tokens per request)",
    source=_SOURCE,
    messages=(
        "cu_seq_len_k_start.size(0) == seq_len",
        "cu_seq_len_k_end.size(0) == seq_len",
        "batch_size == __batch_size and next_n == _next_n",
    ),
)
BLOCK_SIZE = Rule(
    "mqa-logits-block-size",
    "the kernel takes blocks of 64 keys, and on Blackwell of 32",
    hint="set the block size to 64",
    source=_SOURCE,
    messages=("block_kv == 64",),
)
SCHEDULE = Rule(
    "mqa-logits-schedule",
    "a schedule is contiguous, with two columns",
    hint="pass the result of get_paged_mqa_logits_metadata",
    source=_SOURCE,
    messages=("_meta_info_size == 2",),
)
BY_GPU = replace(
    gpu.OPTION, messages=("num_heads == 32 or num_heads == 64", "arch_major == 10 and weights.scalar_type")
)


def check_query(q: Array, weights: Array, rows: int, logits_dtype: Any) -> None:
    require(dtype(q) == flash.FP8 and contiguous(q), QUERY)
    require(128 % q.shape[-2] == 0 and q.shape[-1] in (32, 64, 128), QUERY)
    require(weights.shape == (rows, q.shape[-2]) and weights.stride(1) == 1, WEIGHTS)
    require(dtype(weights) == "float32" or dtype(weights) == dtype(logits_dtype) == "bfloat16", WEIGHTS)
    gpu.check_kernel(">=9,<13,!=11.*")
    require(q.shape[-2] in (32, 64) or gpu.is_in(">=10" if q.shape[-2] == 16 else gpu.BLACKWELL), BY_GPU)
    require(dtype(weights) != "bfloat16" or gpu.is_in(gpu.BLACKWELL), BY_GPU)


def check_packed(
    q: Array, kv: Any, weights: Array, starts: Array, ends: Array, max_seqlen_k: int, logits_dtype: Any
) -> Array:
    require(q.ndim == 3, common.RANK, stop=True)
    check_query(q, weights, q.shape[0], logits_dtype)
    keys, scales = kv[0], kv[1]
    require(keys.ndim == 2 and keys.shape[1] == q.shape[2], KEYS, stop=True)
    require(dtype(keys) == flash.FP8 and contiguous(keys), KEYS)
    require(scales.shape == (keys.shape[0],) and dtype(scales) == "float32" and contiguous(scales), KEYS)
    require(len(starts) == len(ends) == q.shape[0], RANGES)
    require(contiguous(starts) and contiguous(ends), flash.NOT_CONTIGUOUS)
    return tensor((q.shape[0], max_seqlen_k or keys.shape[0]), logits_dtype)


def check_block_size(block_size: int) -> None:
    require(block_size > 0 and block_size % 32 == 0, BLOCK_SIZE, stop=True)
    require(block_size != 32 or gpu.is_named_as(">=10") or unknown("on Hopper it depends on the build"), BLOCK_SIZE)
    if block_size > 64:
        not_covered("whether this build of DeepGEMM takes blocks above 64 is not known")


def check_paged(
    q: Array, cache: Array, weights: Array, context_lens: Array, table: Array, schedule: Array, logits_dtype: Any
) -> None:
    require(q.ndim == 4, common.RANK, stop=True)
    batch, queries, _, width = q.shape
    check_query(q, weights, batch * queries, logits_dtype)
    require(dtype(cache) == "uint8" and cache.shape[2:] == (1, width + 4), KEYS)
    require(cache.stride(3) == 1 and cache.stride(1) == cache.shape[3] and cache.stride(0) % 4 == 0, KEYS)
    require(context_lens.shape in ((batch,), (batch, queries)), RANGES)
    require(contiguous(context_lens) and table.stride(1) == 1, flash.NOT_CONTIGUOUS)
    require(table.shape[0] == batch, common.TABLE_ROWS)
    require(schedule.shape[1] == 2 and contiguous(schedule), SCHEDULE)
    check_block_size(cache.shape[1])
    if context_lens.ndim == 1:
        common.check_blocks(table, lengths(context_lens), cache.shape[1], cache.shape[0])
    elif batch > 0:
        require(int(context_lens.max()) <= table.shape[1] * cache.shape[1], common.TABLE_WIDTH)


def leave_if_fp4(q: Any) -> None:
    if q[1] is not None:
        not_covered("fp4 logits have no contract")


@contract_for("deep_gemm.fp8_mqa_logits")
def fp8_mqa_logits(
    q: Array,
    kv: Any,
    weights: Shaped[Array, "_ _"],
    cu_seq_len_k_start: Int32[Array, "_"],
    cu_seq_len_k_end: Int32[Array, "_"],
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Array:
    return check_packed(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, "float32")


@contract_for("deep_gemm.fp8_fp4_mqa_logits")
def fp8_fp4_mqa_logits(
    q: Any,
    kv: Any,
    weights: Shaped[Array, "_ _"],
    cu_seq_len_k_start: Int32[Array, "_"],
    cu_seq_len_k_end: Int32[Array, "_"],
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: Any = "float32",
) -> Array:
    leave_if_fp4(q)
    return check_packed(q[0], kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, logits_dtype)


@contract_for("deep_gemm.fp8_paged_mqa_logits")
def fp8_paged_mqa_logits(
    q: Array,
    kv_cache: Shaped[Array, "_ _ _ _"],
    weights: Shaped[Array, "_ _"],
    context_lens: Int32[Array, "..."],
    block_table: Int32[Array, "_ _"],
    schedule_meta: Int32[Array, "_ _"],
    max_context_len: int,
    clean_logits: bool = False,
    indices: Int32[Array, "_"] | None = None,
) -> Array:
    check_paged(q, kv_cache, weights, context_lens, block_table, schedule_meta, "float32")
    require(indices is None or len(indices) == q.shape[0], RANGES)
    return tensor((weights.shape[0], max_context_len), "float32")


@contract_for("deep_gemm.fp8_fp4_paged_mqa_logits")
def fp8_fp4_paged_mqa_logits(
    q: Any,
    kv_cache: Shaped[Array, "_ _ _ _"],
    weights: Shaped[Array, "_ _"],
    context_lens: Int32[Array, "..."],
    block_table: Int32[Array, "_ _"],
    schedule_meta: Int32[Array, "_ _"],
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: Any = "float32",
    indices: Int32[Array, "_"] | None = None,
) -> Array:
    leave_if_fp4(q)
    check_paged(q[0], kv_cache, weights, context_lens, block_table, schedule_meta, logits_dtype)
    require(indices is None or len(indices) == q[0].shape[0], RANGES)
    return tensor((weights.shape[0], max_context_len), logits_dtype)


def check_scheduling(context_lens: Array, block_size: int, indices: Array | None) -> None:
    require(context_lens.ndim in (1, 2), common.RANK, stop=True)
    require(contiguous(context_lens), flash.NOT_CONTIGUOUS)
    require(indices is None or len(indices) == len(context_lens), RANGES)
    check_block_size(block_size)


@contract_for("deep_gemm.get_paged_mqa_logits_metadata")
def get_paged_mqa_logits_metadata(
    context_lens: Int32[Array, "..."],
    block_kv: int,
    num_sms: int,
    indices: Int32[Array, "_"] | None = None,
) -> Array:
    check_scheduling(context_lens, block_kv, indices)
    return tensor((num_sms + 1, 2), "int32")


@contract_for("vllm.utils.deep_gemm.get_paged_mqa_logits_metadata")
def through_vllm(
    context_lens: Int32[Array, "..."],
    block_size: int,
    num_sms: int,
    indices: Int32[Array, "_"] | None = None,
) -> Array:
    check_scheduling(context_lens, block_size, indices)
    return tensor((unknown("vLLM may give the kernel fewer slots than num_sms"), 2), "int32")
