"""vllm-ascend's `npu_quant_lightning_indexer_v2`, which picks each token's compressed keys, and its metadata.

`seqused_k` counts compressed keys, and `cmp_residual_k` the tokens after the last whole group.
"""

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention.checks import LAYOUT, UNDESCRIBED, any_given
from shapecheck.packs.ascend.compressed import checks, indexer
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import (
    Array,
    chip,
    dtype,
    each_at_least,
    each_between,
    lengths,
    not_covered,
    on_device,
    plan,
    planned,
    same_values,
    tensor,
)

NAME = "torch.ops._C_ascend.npu_quant_lightning_indexer_v2"
PLANNER = NAME + "_metadata"
FP8_MODE, INT8_MODE = 1, 2
SOURCE = "inferred: the messages of the operator's checks, in the wheel of vllm-ascend 0.35.0rc1"

HEADS = Rule(
    "indexer-head-count",
    "there is one key head, and 32 or 64 query heads, or on Ascend 950 at most 64",
    hint="give each rank all of the indexer's heads",
    source=SOURCE,
    messages=("N1 divided by N2 must equal 64 or 32", "num_heads_q should be ... or"),
)
RESIDUAL = Rule(
    "indexer-residual",
    "cmp_residual_k is given exactly when keys are compressed and the mask is causal, "
    "and holds each request's length modulo cmp_ratio",
    hint="pass lengths // cmp_ratio as seqused_k, and lengths % cmp_ratio as cmp_residual_k",
    source=SOURCE,
    messages=("cmp_residual_k must not be null", "cmp_residual_k must be null", "shape size of cmp_residual_k must"),
)


def check_options(
    layout_q: str, layout_k: str, topk: int, quant_mode: int, mask_mode: int, cmp_ratio: int, heads: int
) -> None:
    require(layout_q in ("BSND", "TND") and layout_k in ("PA_BBND", layout_q), LAYOUT, stop=True)
    require(topk > 0, checks.OPTION, stop=True)
    require(mask_mode in (0, indexer.CAUSAL), checks.OPTION)
    require(1 <= quant_mode <= 5, checks.OPTION, stop=True)
    require(cmp_ratio > 0, checks.OPTION, stop=True)
    if chip() == "950" or (chip() is None and quant_mode != INT8_MODE):
        require(0 < heads <= 64, HEADS)
    else:
        require(heads in (32, 64), HEADS)
        require(quant_mode == INT8_MODE, checks.OPTION, stop=True)
        require(cmp_ratio in (1, 2, 4, 8, 16, 32, 64, 128), checks.OPTION)
        require(layout_k == "PA_BBND", LAYOUT)
    if topk > 2048:
        skip("a topk above 2,048")


def check_batch(cu_seqlens_q: Array, seqused_k: Array, residual: Array | None, cmp_ratio: int) -> None:
    require(on_device(cu_seqlens_q, seqused_k, residual), ON_NPU)
    require(cu_seqlens_q is not None and seqused_k is not None, checks.MISSING, stop=True)
    require(cu_seqlens_q.shape[0] == seqused_k.shape[0] + 1, common.LENGTH_COUNT, stop=True)
    require(each_at_least(lengths(seqused_k), 0), common.NEGATIVE_LENGTH)
    if residual is not None:
        require(residual.shape == seqused_k.shape, RESIDUAL)
        require(each_between(lengths(residual), 0, cmp_ratio - 1), RESIDUAL)


def check_one_rank(cp_world: int, cp_rank: int, interleave: int, global_lengths: Array | None) -> None:
    require(cp_world == 1 and cp_rank == 0 and interleave == 1 and global_lengths is None, checks.OPTION)


@contract_for(PLANNER)
def npu_quant_lightning_indexer_v2_metadata(
    num_heads_q: int,
    num_heads_k: int,
    head_dim: int,
    topk: int,
    quant_mode: int,
    *,
    cu_seqlens_q: Int32[Array, "_"] | None = None,
    cu_seqlens_k: Int32[Array, "_"] | None = None,
    seqused_q: Int32[Array, "_"] | None = None,
    seqused_k: Int32[Array, "_"] | None = None,
    cmp_residual_k: Int32[Array, "_"] | None = None,
    causal_seqlens_kv_global: Int32[Array, "_"] | None = None,
    batch_size: int = 0,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    layout_q: str = "TND",
    layout_k: str = "PA_BBND",
    mask_mode: int = 3,
    cmp_ratio: int = 1,
    enable_dcp: int = 0,
    cp_world: int = 1,
    cp_rank: int = 0,
    cp_kv_cache_interleave_size: int = 1,
    device: str = "npu",
) -> Array:
    require(num_heads_k == 1, HEADS)
    require(head_dim == 128, common.HEAD_SIZE)
    require(batch_size >= 0 and max_seqlen_q >= -1 and max_seqlen_k >= -1, common.NEGATIVE_LENGTH)
    check_options(layout_q, layout_k, topk, quant_mode, mask_mode, cmp_ratio, num_heads_q)
    if not enable_dcp:
        check_one_rank(cp_world, cp_rank, cp_kv_cache_interleave_size, causal_seqlens_kv_global)
    if layout_q == "TND" and layout_k == "PA_BBND":
        check_batch(cu_seqlens_q, seqused_k, cmp_residual_k, cmp_ratio)
    if enable_dcp or any_given(seqused_q, cu_seqlens_k) or layout_q != "TND" or layout_k != "PA_BBND":
        skip("context parallelism, seqused_q, cu_seqlens_k, and layouts other than TND with a paged cache")
    return plan([checks.PLAN_SIZE], "int32")


def check_modes(
    query: Array,
    topk: int,
    quant_mode: int,
    cmp_residual_k: Array | None,
    max_seqlen_q: int,
    layout_q: str,
    layout_k: str,
    mask_mode: int,
    cmp_ratio: int,
    return_value: int,
    enable_dcp: bool,
) -> None:
    require(query.ndim >= 3, common.RANK, stop=True)
    check_options(layout_q, layout_k, topk, quant_mode, mask_mode, cmp_ratio, query.shape[-2])
    require(return_value in (0, 1, 2), checks.OPTION)
    require(max_seqlen_q >= -1, common.NEGATIVE_LENGTH)
    require((cmp_residual_k is not None) == (cmp_ratio != 1 and mask_mode != 0), RESIDUAL)
    if enable_dcp or quant_mode > INT8_MODE or layout_q != "TND" or layout_k != "PA_BBND":
        not_covered("context parallelism, quant_mode 3 to 5, and layouts other than TND with a paged cache")


def check_tensors(
    query: Array, key: Array, weights: Array, query_dequant_scale: Array, key_dequant_scale: Array, quant_mode: int
) -> None:
    require(on_device(query, key, weights, query_dequant_scale, key_dequant_scale), ON_NPU)
    require(query.ndim == 3 and key.ndim == 4, common.RANK, stop=True)
    require(query.shape[2] == 128 and key.shape[3] == 128, common.HEAD_SIZE)
    require(dtype(query) == (indexer.FP8 if quant_mode == FP8_MODE else "int8"), common.INPUT_DTYPE)
    require(dtype(weights) == ("float32" if quant_mode == FP8_MODE else "float16"), common.INPUT_DTYPE)
    require(key.dtype == query.dtype, common.MIXED_DTYPES)
    require(query_dequant_scale.dtype == key_dequant_scale.dtype == weights.dtype, common.MIXED_DTYPES)
    require(weights.shape == query.shape[:2], checks.SHAPE)
    require(query_dequant_scale.shape == query.shape[:2], checks.SHAPE)
    require(key_dequant_scale.shape == key.shape[:3], checks.SHAPE, stop=True)
    checks.check_page(key_dequant_scale)


def check_paging(
    query: Array,
    key: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array | None,
    seqused_k: Array,
    cmp_residual_k: Array | None,
    block_table: Array,
    metadata: Array,
    cmp_ratio: int,
) -> None:
    require(cu_seqlens_k is None, checks.OPTION)
    require(on_device(block_table, metadata), ON_NPU)
    require(block_table is not None and metadata is not None, checks.MISSING, stop=True)
    check_batch(cu_seqlens_q, seqused_k, cmp_residual_k, cmp_ratio)
    checks.check_paged(key, block_table, len(lengths(seqused_k)))
    checks.check_offsets(cu_seqlens_q, query.shape[0])
    common.check_blocks(block_table, lengths(seqused_k), key.shape[1], key.shape[0])


def check_plan(
    metadata: Array, planner: str, cu_seqlens_q: Array, seqused_k: Array, mask_mode: int, cmp_ratio: int
) -> None:
    planned_call = planned(metadata, planner)
    require(planned_call.layout_q == "TND" and planned_call.layout_k == "PA_BBND", checks.PLAN, stop=True)
    require(same_values(planned_call.cu_seqlens_q, lengths(cu_seqlens_q)), checks.PLAN)
    require(same_values(planned_call.seqused_k, lengths(seqused_k)), checks.PLAN_KEYS)
    require(planned_call.cmp_ratio == cmp_ratio and planned_call.mask_mode == mask_mode, checks.PLAN_KEYS)


@contract_for(NAME)
def npu_quant_lightning_indexer_v2(
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    weights: Shaped[Array, "..."],
    query_dequant_scale: Shaped[Array, "..."],
    key_dequant_scale: Shaped[Array, "..."],
    topk: int,
    quant_mode: int,
    *,
    cu_seqlens_q: Int32[Array, "_"] | None = None,
    cu_seqlens_k: Int32[Array, "_"] | None = None,
    seqused_q: Int32[Array, "_"] | None = None,
    seqused_k: Int32[Array, "_"] | None = None,
    cmp_residual_k: Int32[Array, "_"] | None = None,
    block_table: Int32[Array, "_ _"] | None = None,
    output_idx_offset: Int32[Array, "..."] | None = None,
    metadata: Int32[Array, "1024"] | None = None,
    max_seqlen_q: int = -1,
    layout_q: str = "TND",
    layout_k: str = "PA_BBND",
    mask_mode: int = 3,
    cmp_ratio: int = 4,
    return_value: int = 0,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    cp_kv_cache_interleave_size: int = 1,
    causal_seqlens_kv_global: Int32[Array, "_"] | None = None,
    initialize_outputs: bool = True,
) -> tuple[Array, Array]:
    check_modes(
        query,
        topk,
        quant_mode,
        cmp_residual_k,
        max_seqlen_q,
        layout_q,
        layout_k,
        mask_mode,
        cmp_ratio,
        return_value,
        enable_dcp,
    )
    check_one_rank(cp_world, cp_rank, cp_kv_cache_interleave_size, causal_seqlens_kv_global)
    check_tensors(query, key, weights, query_dequant_scale, key_dequant_scale, quant_mode)
    check_paging(query, key, cu_seqlens_q, cu_seqlens_k, seqused_k, cmp_residual_k, block_table, metadata, cmp_ratio)
    if seqused_q is not None or output_idx_offset is not None or return_value:
        skip("seqused_q, output_idx_offset and the returned scores")
    check_plan(metadata, PLANNER, cu_seqlens_q, seqused_k, mask_mode, cmp_ratio)
    return tensor((query.shape[0], 1, topk), "int32"), UNDESCRIBED


@reference_for(PLANNER, sizes_only=True)
def make_plan(cu_seqlens_q: Array | None, seqused_k: Array | None, device: str) -> Array:
    return checks.empty_plan(device, cu_seqlens_q, seqused_k)


@reference_for(NAME, ignored=["metadata", "max_seqlen_q", "initialize_outputs"])
def compute(
    query: Array,
    key: Array,
    weights: Array,
    query_dequant_scale: Array,
    key_dequant_scale: Array,
    topk: int,
    quant_mode: int,
    cu_seqlens_q: Array,
    seqused_k: Array,
    cmp_residual_k: Array | None,
    block_table: Array,
    mask_mode: int,
    cmp_ratio: int,
) -> tuple[Array, Array]:
    if quant_mode > INT8_MODE:
        raise not_modelled(f"quant_mode {quant_mode} of {NAME}")
    key_lengths = seqused_k * cmp_ratio + (0 if cmp_residual_k is None else cmp_residual_k)
    tensors = (query, key, weights, query_dequant_scale, key_dequant_scale, cu_seqlens_q, key_lengths, block_table)
    results: tuple[Array, Array] = indexer.compute(*tensors, "TND", "PA_BSND", topk, mask_mode, cmp_ratio)
    return results
