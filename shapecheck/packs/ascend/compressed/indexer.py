"""vllm-ascend's `npu_vllm_quant_lightning_indexer`, which picks each token's compressed keys, and its metadata.

Key lengths count tokens before compression. Each row of the result is in order of score, and padded with -1.
"""

from collections.abc import Iterator

from jaxtyping import Float, Int32, Shaped

from shapecheck import contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention.checks import LAYOUT
from shapecheck.packs.ascend.compressed import checks
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.sparse import arithmetic
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import (
    Array,
    chip,
    dtype,
    each_at_least,
    lengths,
    not_covered,
    on_device,
    plan,
    planned,
    same_values,
    tensor,
)

NAME = "torch.ops._C_ascend.npu_vllm_quant_lightning_indexer"
PLANNER = NAME + "_metadata"
UNBOUNDED = 2**63 - 1
FP8 = "float8_e4m3fn"
CAUSAL = 3


def check_options(layout_query: str, layout_key: str, pre_tokens: int, next_tokens: int, cmp_ratio: int) -> None:
    require(layout_query in ("BSND", "TND") and layout_key in ("PA_BSND", layout_query), LAYOUT, stop=True)
    require(pre_tokens == UNBOUNDED and next_tokens == UNBOUNDED, checks.OPTION)
    ratios = (1, 4, 128) if chip() == "950" else (1, 2, 4, 8, 16, 32, 64, 128)
    require(cmp_ratio in ratios, checks.OPTION, stop=True)


@contract_for(PLANNER)
def npu_vllm_quant_lightning_indexer_metadata(
    num_heads_q: int,
    num_heads_k: int,
    head_dim: int,
    query_quant_mode: int,
    key_quant_mode: int,
    actual_seq_lengths_query: Int32[Array, "_"] | None = None,
    actual_seq_lengths_key: Int32[Array, "_"] | None = None,
    batch_size: int = 0,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    cmp_ratio: int = 1,
    device: str = "npu",
) -> Array:
    require(num_heads_q == 64 and num_heads_k == 1, checks.HEADS)
    require(on_device(actual_seq_lengths_query, actual_seq_lengths_key), ON_NPU)
    require(batch_size >= 0 and max_seqlen_q >= 0 and max_seqlen_k >= 0, common.NEGATIVE_LENGTH)
    check_options(layout_query, layout_key, pre_tokens, next_tokens, cmp_ratio)
    require(layout_query == "BSND" or actual_seq_lengths_query is not None, checks.MISSING)
    require(layout_key == "BSND" or actual_seq_lengths_key is not None, checks.MISSING)
    if actual_seq_lengths_query is not None and actual_seq_lengths_key is not None:
        require(-1 <= len(actual_seq_lengths_query) - len(actual_seq_lengths_key) <= 1, common.LENGTH_COUNT)
    skip("head_dim, the quantisation modes and sparse_count")
    return plan([checks.PLAN_SIZE], "int32")


@contract_for(NAME)
def npu_vllm_quant_lightning_indexer(
    query: Shaped[Array, "*rows heads width"],
    key: Shaped[Array, "*slots width"],
    weights: Float[Array, "*rows heads"],
    query_dequant_scale: Float[Array, "*rows heads"],
    key_dequant_scale: Float[Array, "*slots"],
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    actual_seq_lengths_query: Int32[Array, "_"] | None = None,
    actual_seq_lengths_key: Int32[Array, "_"] | None = None,
    block_table: Int32[Array, "_ _"] | None = None,
    metadata: Int32[Array, "1024"] | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    cmp_ratio: int = 1,
    return_value: bool = False,
) -> tuple[Array, Array]:
    require(on_device(query, key, weights, query_dequant_scale, key_dequant_scale), ON_NPU)
    require(on_device(actual_seq_lengths_query, actual_seq_lengths_key, block_table, metadata), ON_NPU)
    is_fp8 = chip() == "950" or (chip() is None and dtype(query) == FP8)
    require(dtype(query) == (FP8 if is_fp8 else "int8"), common.INPUT_DTYPE)
    require(dtype(weights) == ("float32" if is_fp8 else "float16"), common.INPUT_DTYPE)
    require(key.dtype == query.dtype, common.MIXED_DTYPES)
    require(query_dequant_scale.dtype == weights.dtype, common.MIXED_DTYPES)
    require(key_dequant_scale.dtype == weights.dtype, common.MIXED_DTYPES)
    require(query.numel() > 0, checks.EMPTY)
    require(query.shape[-2] == 64, checks.HEADS)
    require(query.shape[-1] == 128, common.HEAD_SIZE)
    require(0 < sparse_count <= 2048 and sparse_mode in (0, CAUSAL), checks.OPTION)
    require(query_quant_mode == 0 and key_quant_mode == 0 and not return_value, checks.OPTION)
    require(is_fp8 or layout_key == "PA_BSND", LAYOUT)
    require(metadata is not None, checks.MISSING, stop=True)
    check_options(layout_query, layout_key, pre_tokens, next_tokens, cmp_ratio)
    if layout_query != "TND" or layout_key != "PA_BSND":
        not_covered("layouts other than TND with a paged cache")
    require(query.ndim == 3 and key.ndim == 4, common.RANK, stop=True)
    require(actual_seq_lengths_query is not None and actual_seq_lengths_key is not None, checks.MISSING, stop=True)
    require(block_table is not None, checks.MISSING, stop=True)
    requests = len(lengths(actual_seq_lengths_key))
    require(len(lengths(actual_seq_lengths_query)) in (requests, requests + 1), common.LENGTH_COUNT, stop=True)
    checks.check_paged(key, block_table, requests)
    checks.check_page(key_dequant_scale)
    checks.check_offsets(actual_seq_lengths_query, query.shape[0])
    require(each_at_least(lengths(actual_seq_lengths_key), 0), common.NEGATIVE_LENGTH)
    common.check_blocks(block_table, checks.compressed(actual_seq_lengths_key, cmp_ratio), key.shape[1], key.shape[0])

    planned_call = planned(metadata, PLANNER)
    require(planned_call.layout_query == layout_query and planned_call.layout_key == layout_key, checks.PLAN, stop=True)
    require(same_values(planned_call.actual_seq_lengths_query, lengths(actual_seq_lengths_query)), checks.PLAN)
    require(same_values(planned_call.actual_seq_lengths_key, lengths(actual_seq_lengths_key)), checks.PLAN_KEYS)
    require(planned_call.cmp_ratio == cmp_ratio and planned_call.sparse_mode == sparse_mode, checks.PLAN_KEYS)
    return tensor((query.shape[0], 1, sparse_count), "int32"), tensor((0,), "float32")


@reference_for(PLANNER, sizes_only=True)
def make_plan(actual_seq_lengths_query: Array | None, actual_seq_lengths_key: Array | None, device: str) -> Array:
    return checks.empty_plan(device, actual_seq_lengths_query, actual_seq_lengths_key)


def scored(
    query: Array,
    key: Array,
    weights: Array,
    query_scale: Array,
    key_scale: Array,
    query_ends: Array,
    key_lengths: Array,
    block_table: Array,
    sparse_mode: int,
    ratio: int,
) -> Iterator[tuple[slice, Array, Array]]:
    """A few rows at a time, their scores with -inf for hidden keys, and a column of how many keys each sees."""
    import torch

    offsets = [0, *paging.integers(query_ends)][-len(block_table) - 1 :]
    factors = weights.float() * query_scale
    for rows, length, table_row in zip(paging.between(offsets), paging.integers(key_lengths), block_table, strict=True):
        count = length // ratio
        if not count:
            continue
        keys, scales = (arithmetic.cached(cache, table_row, count).float().T for cache in (key, key_scale))
        for some, seen in arithmetic.pieces(rows, length, query.shape[1], sparse_mode):
            scores = (factors[some, None] @ (query[some].float() @ keys).relu())[:, 0] * scales
            yield some, scores.nan_to_num().masked_fill(torch.arange(count) >= seen // ratio, -torch.inf), seen // ratio


def best(scores: Array, count: int) -> Array:
    """The places of each row's highest scores, and -1 for hidden ones."""
    import torch

    highest, places = (part[:, :count] for part in scores.sort(descending=True, stable=True))
    return places.masked_fill(highest == -torch.inf, -1).int()


@reference_for(NAME, ignored=["metadata"])
def compute(
    query: Array,
    key: Array,
    weights: Array,
    query_dequant_scale: Array,
    key_dequant_scale: Array,
    actual_seq_lengths_query: Array,
    actual_seq_lengths_key: Array,
    block_table: Array,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
    cmp_ratio: int,
) -> tuple[Array, Array]:
    import torch

    if layout_query != "TND" or layout_key != "PA_BSND":
        raise not_modelled(f"the indexer with the layouts {layout_query} and {layout_key}")
    picked = query.new_full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    tensors = (query, key, weights, query_dequant_scale, key_dequant_scale)
    batch = (actual_seq_lengths_query, actual_seq_lengths_key, block_table)
    for rows, scores, _ in scored(*tensors, *batch, sparse_mode, cmp_ratio):
        picked[rows, 0, : scores.shape[1]] = best(scores, sparse_count)
    return picked, weights.new_empty(0, dtype=torch.float32)
