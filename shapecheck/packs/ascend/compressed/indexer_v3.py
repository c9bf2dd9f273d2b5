"""vllm-ascend's `npu_quant_lightning_indexer_v3`, DeepSeek-V4.1's indexer in two levels, and a consumer's metadata.

A source layer also returns each token's best blocks of keys, the candidates. Later layers pick only among those.
"""

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention.checks import CHIP, UNDESCRIBED, any_given
from shapecheck.packs.ascend.compressed import checks, indexer, indexer_v2
from shapecheck.packs.ascend.compressed.attention import tally
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, contiguous, on_device, plan, tensor

NAME = "torch.ops._C_ascend.npu_quant_lightning_indexer_v3"
PLANNER = "torch.ops._C_ascend.npu_quant_sparse_lightning_indexer_metadata"
SOURCE, CONSUMER, OFF = 1, 2, 3

OPTION = Rule(
    "candidate-option",
    "candidate_mode is 1, 2 or 3; candidates are blocks of 8 keys, and their number a multiple of 64 up to 2,048",
    hint="pass 1 in the layer that makes the candidates, 2 in those that use them, and 3 in the rest",
    source=indexer_v2.SOURCE,
    messages=(
        "Invalid candidate_mode",
        "Candidate_mode only supports 1(source)",
        "Candidate_topk_blocks must be a multiple of 64",
        "Candidate_block_size only supports 8",
    ),
)
CANDIDATES = Rule(
    "candidate-rows",
    "a consumer takes candidate_topk_blocks candidates for each row of the query, and their lengths as (rows, 1)",
    hint="slice the source layer's candidates and their lengths together with the query",
    source=indexer_v2.SOURCE,
    messages=(
        "Consumer requires candidate blocks",
        "candidate_topk_index shape size must be",
        "candidate_block_length numel (...) must equal query row count",
        "QSLI candidate_block_length must have shape",
        "QSLI candidate lengths must be contiguous",
    ),
)


@contract_for(PLANNER)
def npu_quant_sparse_lightning_indexer_metadata(
    num_heads_q: int,
    num_heads_k: int,
    head_dim: int,
    topk: int,
    quant_mode: int,
    *,
    candidate_block_length: Int32[Array, "..."],
    cu_seqlens_q: Int32[Array, "_"] | None = None,
    cu_seqlens_k: Int32[Array, "_"] | None = None,
    seqused_q: Int32[Array, "_"] | None = None,
    seqused_k: Int32[Array, "_"] | None = None,
    cmp_residual_k: Int32[Array, "_"] | None = None,
    batch_size: int = 0,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    layout_q: str = "TND",
    layout_k: str = "PA_BBND",
    mask_mode: int = 3,
    cmp_ratio: int = 1,
) -> Array:
    require(num_heads_k == 1, indexer_v2.HEADS)
    require(head_dim == 128, common.HEAD_SIZE)
    require(batch_size >= 0 and max_seqlen_q >= -1 and max_seqlen_k >= -1, common.NEGATIVE_LENGTH)
    indexer_v2.check_options(layout_q, layout_k, topk, quant_mode, mask_mode, cmp_ratio, num_heads_q)
    require(on_device(candidate_block_length), ON_NPU)
    require(candidate_block_length.ndim == 2 and candidate_block_length.shape[1] == 1, CANDIDATES)
    require(contiguous(candidate_block_length), CANDIDATES)
    if layout_q == "TND" and layout_k == "PA_BBND":
        indexer_v2.check_batch(cu_seqlens_q, seqused_k, cmp_residual_k, cmp_ratio)
    if any_given(seqused_q, cu_seqlens_k) or layout_q != "TND" or layout_k != "PA_BBND":
        skip("seqused_q, cu_seqlens_k, and layouts other than TND with a paged cache")
    return plan([checks.PLAN_SIZE], "int32")


@contract_for(NAME)
def npu_quant_lightning_indexer_v3(
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    weights: Shaped[Array, "..."],
    query_dequant_scale: Shaped[Array, "..."],
    key_dequant_scale: Shaped[Array, "..."],
    topk: int,
    quant_mode: int,
    *,
    candidate_topk_index: Int32[Array, "..."] | None = None,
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
    cmp_ratio: int = 1,
    candidate_mode: int = OFF,
    candidate_topk_blocks: int = 2048,
    candidate_block_size: int = 8,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    cp_kv_cache_interleave_size: int = 1,
    causal_seqlens_kv_global: Int32[Array, "_"] | None = None,
    candidate_block_length: Int32[Array, "..."] | None = None,
    return_value: int = 0,
) -> tuple[Array, Array, Array, Array]:
    require(candidate_mode in (SOURCE, CONSUMER, OFF), OPTION, stop=True)
    if candidate_mode != OFF:
        require(chip() in (None, "A2", "A3"), CHIP)
        require(0 < candidate_topk_blocks <= 2048 and candidate_topk_blocks % 64 == 0, OPTION, stop=True)
        require(candidate_block_size == 8 and not enable_dcp, OPTION)
    indexer_v2.check_modes(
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
    indexer_v2.check_one_rank(cp_world, cp_rank, cp_kv_cache_interleave_size, causal_seqlens_kv_global)
    indexer_v2.check_tensors(query, key, weights, query_dequant_scale, key_dequant_scale, quant_mode)
    indexer_v2.check_paging(
        query, key, cu_seqlens_q, cu_seqlens_k, seqused_k, cmp_residual_k, block_table, metadata, cmp_ratio
    )
    if seqused_q is not None or output_idx_offset is not None or return_value:
        skip("seqused_q, output_idx_offset and the returned scores")
    rows = query.shape[0]
    if candidate_mode == CONSUMER:
        require(on_device(candidate_topk_index, candidate_block_length), ON_NPU)
        require(
            candidate_topk_index is not None and candidate_topk_index.numel() == rows * candidate_topk_blocks,
            CANDIDATES,
        )
        if candidate_block_length is not None:
            require(candidate_block_length.numel() == rows, CANDIDATES)
        skip("the values of the candidates and of their lengths")
    planner = PLANNER if candidate_mode == CONSUMER and candidate_block_length is not None else indexer_v2.PLANNER
    indexer_v2.check_plan(metadata, planner, cu_seqlens_q, seqused_k, mask_mode, cmp_ratio)
    picked = tensor((rows, 1, topk), "int32")
    if candidate_mode != SOURCE:
        return picked, UNDESCRIBED, UNDESCRIBED, UNDESCRIBED
    return picked, UNDESCRIBED, tensor((rows, 1, candidate_topk_blocks), "int32"), tensor((rows, 1), "int32")


@reference_for(PLANNER, sizes_only=True)
def make_plan(candidate_block_length: Array) -> Array:
    return checks.empty_plan("npu", candidate_block_length)


@reference_for(NAME, ignored=["metadata", "max_seqlen_q"])
def compute(
    query: Array,
    key: Array,
    weights: Array,
    query_dequant_scale: Array,
    key_dequant_scale: Array,
    topk: int,
    quant_mode: int,
    candidate_topk_index: Array,
    cu_seqlens_q: Array,
    seqused_k: Array,
    cmp_residual_k: Array | None,
    block_table: Array,
    mask_mode: int,
    cmp_ratio: int,
    candidate_mode: int,
    candidate_topk_blocks: int,
    candidate_block_size: int,
    candidate_block_length: Array,
) -> tuple[Array, Array, Array, Array]:
    """A block scores as its best key does, and the block of a token's newest key is always a candidate."""
    import torch
    from torch.nn.functional import pad

    if quant_mode > indexer_v2.INT8_MODE or (candidate_mode == CONSUMER and candidate_block_length is None):
        raise not_modelled(f"quant_mode above 2, and candidates without lengths, in {NAME}")
    tokens, size = len(query), candidate_block_size
    picked = query.new_full((tokens, 1, topk), -1, dtype=torch.int32)
    candidates = picked.new_full((tokens, 1, candidate_topk_blocks) if candidate_mode == SOURCE else (0,), -1)
    key_lengths = seqused_k * cmp_ratio + (0 if cmp_residual_k is None else cmp_residual_k)
    tensors = (query, key, weights, query_dequant_scale, key_dequant_scale, cu_seqlens_q, key_lengths, block_table)
    for rows, scores, seen in indexer.scored(*tensors, mask_mode, cmp_ratio):
        count = scores.shape[1]
        blocks = -(-count // size) if candidate_mode != OFF else 0
        if candidate_mode == SOURCE:
            best = pad(scores, (0, -count % size), value=-torch.inf).unflatten(1, (blocks, size)).amax(2)
            best = best.masked_fill(torch.arange(blocks) == (seen - 1) // size, torch.inf)
            candidates[rows, 0, :blocks] = indexer.best(best, candidate_topk_blocks)
        elif candidate_mode == CONSUMER:
            named = candidate_topk_index.reshape(tokens, -1)[rows].long()
            is_used = torch.arange(named.shape[1]) < candidate_block_length.reshape(tokens, 1)[rows]
            is_kept = tally(named, is_used & (named >= 0) & (named < blocks), blocks) > 0
            scores = scores.masked_fill(~is_kept.repeat_interleave(size, 1)[:, :count], -torch.inf)
        picked[rows, 0, :count] = indexer.best(scores, topk)
    counts = (candidates >= 0).sum(-1, dtype=torch.int32) if candidate_mode == SOURCE else picked.new_empty(0)
    return picked, weights.new_empty(0, dtype=torch.bfloat16), candidates, counts
