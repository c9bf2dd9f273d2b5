"""vllm-ascend's `npu_sparse_flash_mla` and its metadata: DeepSeek-V4.1's attention over a window and compressed keys.

Unlike in `npu_sparse_attn_sharedkv`, the compressed keys have lengths of their own, and `ori_sparse_indices` holds
positions within a request, of which each token uses its first `ori_topk_length`.
"""

from jaxtyping import Float, Float32, Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention.checks import CHIP, LAYOUT, any_given
from shapecheck.packs.ascend.attention.fused_checks import DEFAULT_SCALE
from shapecheck.packs.ascend.compressed import attention, checks
from shapecheck.packs.ascend.compressed.attention_metadata import TOP_K
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.sparse.attention import POWERS_OF_TWO
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import Bias, Request, Scoring, attend_all, merge
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import (
    Array,
    chip,
    dtype,
    each_at_least,
    each_between,
    lengths,
    non_decreasing,
    not_covered,
    on_device,
    plan,
    planned,
    same_values,
    tensor,
)

NAME = "torch.ops._C_ascend.npu_sparse_flash_mla"
PLANNER = NAME + "_metadata"
NO_MASK, CAUSAL, BAND = 0, 3, 4

_SOURCE = (
    "doc: vllm-ascend 22e7be378e, csrc/attention/sparse_flash_mla/README.md; "
    "the messages of the operator's checks, in the wheel of 0.35.0rc1"
)

HEADS = Rule(
    "sparse-mla-head-count",
    "there is one key head, and up to 128 query heads, a power of two on A2 and A3",
    hint="pad each rank's query heads to a power of two",
    source=_SOURCE,
    messages=("The head num of ori_kv should be 1", "The head num of cmp_kv should be 1"),
)
WINDOW = Rule(
    "sparse-mla-window",
    "ori_mask_mode is 0, 3 or 4 and a window's sides are at least -1; A2 and A3 take only mode 4 with 127 and 0, "
    "or mode 0 with ori_sparse_indices and no compressed keys",
    hint="pass ori_mask_mode=4, ori_win_left=127 and ori_win_right=0; the defaults suit only Ascend 950",
    source=_SOURCE,
    messages=(
        "Ori_mask_mode should be {0, 3, 4}",
        "should be -1(unlimited) or non-negative",
        "when ori_sparse_indices is empty, but got",
        "requires oriMaskMode 0",
        "the value of ori_win_left must be 127",
    ),
)
COMPRESSION = Rule(
    "sparse-mla-compression",
    "cmp_ratio is 1 to 128 with compressed keys; A2 and A3 take cmp_mask_mode 3, "
    "and a ratio of 1, 2 or 4 with 512 or 1,024 picked keys, or of 128 with none",
    hint="pass the layer's own ratio, or 0 without compressed keys, and pad the picked keys with -1",
    source=_SOURCE,
    messages=(
        "Cmp_ratio should be in range [1, 128]",
        "Cmp_ratio must be 0 or 1 when cmp_kv is absent",
        "the value of cmp_topk must be in [0, 512, 1024]",
        "the value of cmp_ratio must be",
    ),
)
RESIDUAL = Rule(
    "sparse-mla-residual",
    "causal attention to keys of a ratio above 1 needs cmp_residual_kv, each request's length modulo cmp_ratio",
    hint="pass lengths // cmp_ratio as seqused_cmp_kv, and lengths % cmp_ratio as cmp_residual_kv",
    source=_SOURCE,
    messages=(
        "Cmp_residual_kv is required when cmp_mask_mode",
        "cmp_residual_kv cannot be empty",
        "The elements in cmp_residual_kv should be in",
        "The shape size of cmp_residual_kv must be equal to",
    ),
)


def check_layouts(layout_q: str, layout_kv: str) -> None:
    require(chip() != "310P", CHIP)
    require(layout_q in ("BSND", "TND") and layout_kv in ("PA_BBND", layout_q), LAYOUT, stop=True)


def check_heads(heads: int, key_heads: int) -> None:
    require(1 <= heads <= 128 and key_heads == 1, HEADS)
    if chip() in ("A2", "A3"):
        require(heads in POWERS_OF_TWO, HEADS)


def check_window(ori_mask_mode: int, ori_win_left: int, ori_win_right: int, is_picked: bool, has_cmp_kv: bool) -> None:
    require(ori_mask_mode in (NO_MASK, CAUSAL, BAND) and ori_win_left >= -1 and ori_win_right >= -1, WINDOW)
    if chip() in ("A2", "A3") and is_picked:
        require(ori_mask_mode == NO_MASK and ori_win_left >= 0 and ori_win_right >= 0 and not has_cmp_kv, WINDOW)
    elif chip() in ("A2", "A3"):
        require(ori_mask_mode == BAND and ori_win_left == 127 and ori_win_right == 0, WINDOW)


def check_compression(has_cmp_kv: bool, cmp_ratio: int, cmp_mask_mode: int, cmp_topk: int) -> None:
    if not has_cmp_kv:
        require(cmp_ratio in (0, 1), COMPRESSION)
        return
    require(1 <= cmp_ratio <= 128 and cmp_mask_mode in (NO_MASK, CAUSAL) and cmp_topk >= 0, COMPRESSION, stop=True)
    if chip() in ("A2", "A3"):
        require(cmp_mask_mode == CAUSAL and cmp_topk in (0, *TOP_K), COMPRESSION)
        require(cmp_ratio in (1, 2, 4) if cmp_topk else cmp_ratio == 128, COMPRESSION)


def check_lengths(cu_seqlens_q: Array, key_lengths: Array) -> None:
    require(cu_seqlens_q is not None and key_lengths is not None, checks.MISSING, stop=True)
    require(on_device(cu_seqlens_q, key_lengths), ON_NPU)
    require(cu_seqlens_q.shape[0] == key_lengths.shape[0] + 1, common.LENGTH_COUNT, stop=True)
    require(each_at_least(key_lengths, 0), common.NEGATIVE_LENGTH)


def check_residual(cmp_residual_kv: Array | None, seqused_cmp_kv: Array, cmp_ratio: int, cmp_mask_mode: int) -> None:
    if cmp_residual_kv is None:
        require(cmp_ratio == 1 or cmp_mask_mode != CAUSAL, RESIDUAL, stop=True)
    else:
        require(on_device(cmp_residual_kv), ON_NPU)
        require(cmp_residual_kv.shape == seqused_cmp_kv.shape, RESIDUAL, stop=True)
        require(each_between(lengths(cmp_residual_kv), 0, cmp_ratio - 1), RESIDUAL)


@contract_for(PLANNER)
def npu_sparse_flash_mla_metadata(
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    *,
    cu_seqlens_q: Int32[Array, "_"] | None = None,
    cu_seqlens_ori_kv: Int32[Array, "_"] | None = None,
    cu_seqlens_cmp_kv: Int32[Array, "_"] | None = None,
    seqused_q: Int32[Array, "_"] | None = None,
    seqused_ori_kv: Int32[Array, "_"] | None = None,
    seqused_cmp_kv: Int32[Array, "_"] | None = None,
    cmp_residual_kv: Int32[Array, "_"] | None = None,
    ori_topk_length: Int32[Array, "..."] | None = None,
    cmp_topk_length: Int32[Array, "..."] | None = None,
    batch_size: int = 0,
    max_seqlen_q: int = 0,
    max_seqlen_ori_kv: int = 0,
    max_seqlen_cmp_kv: int = 0,
    ori_topk: int = 0,
    cmp_topk: int = 0,
    cmp_ratio: int = 0,
    ori_mask_mode: int = 0,
    cmp_mask_mode: int = 0,
    ori_win_left: int = -1,
    ori_win_right: int = -1,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    has_ori_kv: bool = True,
    has_cmp_kv: bool = True,
) -> Array:
    check_layouts(layout_q, layout_kv)
    check_heads(num_heads_q, num_heads_kv)
    require(head_dim == attention.WIDTH, common.HEAD_SIZE)
    check_compression(has_cmp_kv, cmp_ratio, cmp_mask_mode, cmp_topk)
    if has_ori_kv:
        check_window(ori_mask_mode, ori_win_left, ori_win_right, ori_topk > 0, has_cmp_kv)
    is_unusual = any_given(cu_seqlens_ori_kv, cu_seqlens_cmp_kv, seqused_q, cmp_topk_length) or not has_ori_kv
    if is_unusual or layout_q != "TND" or layout_kv != "PA_BBND" or (ori_topk > 0 and seqused_ori_kv is None):
        skip("the lengths, unless queries are packed and each paged cache has one length for each request")
    else:
        check_lengths(cu_seqlens_q, seqused_ori_kv)
        require(non_decreasing(lengths(cu_seqlens_q)), common.NOT_CUMULATIVE)
        require(ori_topk == 0 or ori_mask_mode != NO_MASK or ori_topk_length is not None, checks.MISSING)
        if has_cmp_kv:
            check_lengths(cu_seqlens_q, seqused_cmp_kv)
            check_residual(cmp_residual_kv, seqused_cmp_kv, cmp_ratio, cmp_mask_mode)
    if batch_size != 0 or max_seqlen_q != 0 or max_seqlen_ori_kv != 0 or max_seqlen_cmp_kv != 0:
        skip("batch_size and the longest lengths")
    return plan([checks.PLAN_SIZE], "int32")


def check_cache(q: Array, cache: Array, table: Array, key_lengths: Array) -> None:
    require(table is not None, checks.MISSING, stop=True)
    require(on_device(cache, table), ON_NPU)
    require(cache.ndim == 4, common.RANK, stop=True)
    require(cache.numel() > 0 and table.numel() > 0, checks.EMPTY, stop=True)
    require(cache.dtype == q.dtype, common.MIXED_DTYPES)
    require(cache.shape[3] == attention.WIDTH, common.HEAD_WIDTH)
    check_heads(q.shape[1], cache.shape[2])
    require(cache.shape[1] <= 1024, common.BLOCK_SIZE)
    if chip() in ("A2", "A3"):
        require(cache.shape[1] % 16 == 0, common.BLOCK_SIZE)
    checks.check_page(cache)
    require(table.shape[0] == key_lengths.shape[0], common.TABLE_ROWS, stop=True)
    common.check_blocks(table, lengths(key_lengths), cache.shape[1], cache.shape[0])


def uncompressed(counts: list[int], residuals: list[int] | None, ratio: int) -> list[int]:
    """The tokens that each request's compressed keys stand for, with those after the last whole group."""
    return [count * ratio + (0 if residuals is None else residuals[at]) for at, count in enumerate(counts)]


@contract_for(NAME)
def npu_sparse_flash_mla(
    q: Float[Array, "... heads _"],
    *,
    ori_kv: Shaped[Array, "..."] | None = None,
    cmp_kv: Shaped[Array, "..."] | None = None,
    ori_sparse_indices: Int32[Array, "..."] | None = None,
    cmp_sparse_indices: Int32[Array, "... _"] | None = None,
    ori_block_table: Int32[Array, "_ _"] | None = None,
    cmp_block_table: Int32[Array, "_ _"] | None = None,
    cu_seqlens_q: Int32[Array, "_"] | None = None,
    cu_seqlens_ori_kv: Int32[Array, "_"] | None = None,
    cu_seqlens_cmp_kv: Int32[Array, "_"] | None = None,
    seqused_q: Int32[Array, "_"] | None = None,
    seqused_ori_kv: Int32[Array, "_"] | None = None,
    seqused_cmp_kv: Int32[Array, "_"] | None = None,
    cmp_residual_kv: Int32[Array, "_"] | None = None,
    ori_topk_length: Int32[Array, "..."] | None = None,
    cmp_topk_length: Int32[Array, "..."] | None = None,
    sinks: Float32[Array, "heads"] | None = None,
    metadata: Int32[Array, "1024"] | None = None,
    softmax_scale: float = 1.0,
    cmp_ratio: int = 0,
    ori_mask_mode: int = 0,
    cmp_mask_mode: int = 0,
    ori_win_left: int = -1,
    ori_win_right: int = -1,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    topk_value_mode: int = 1,
    return_softmax_lse: bool = False,
) -> tuple[Array, Array]:
    check_layouts(layout_q, layout_kv)
    require(ori_kv is not None and metadata is not None, checks.MISSING, stop=True)
    require(cmp_kv is not None or cmp_sparse_indices is None, checks.MISSING, stop=True)
    require(on_device(q, sinks, metadata, ori_topk_length), ON_NPU)
    require(dtype(q) in common.HALF, common.INPUT_DTYPE)
    require(q.numel() > 0, checks.EMPTY)
    require(q.shape[-1] == attention.WIDTH, common.HEAD_SIZE)
    require(topk_value_mode == 1, checks.OPTION)
    require(softmax_scale != 1.0, DEFAULT_SCALE)
    cmp_topk = 0 if cmp_sparse_indices is None else cmp_sparse_indices.shape[-1]
    check_window(ori_mask_mode, ori_win_left, ori_win_right, ori_sparse_indices is not None, cmp_kv is not None)
    check_compression(cmp_kv is not None, cmp_ratio, cmp_mask_mode, cmp_topk)
    if layout_q != "TND" or layout_kv != "PA_BBND" or any_given(seqused_q, cmp_topk_length):
        not_covered("layouts other than TND with a paged cache, seqused_q and cmp_topk_length")
    if ori_sparse_indices is not None and seqused_ori_kv is None and chip() not in ("A2", "A3"):
        not_covered("picked keys of the window without lengths")
    if cu_seqlens_ori_kv is not None or cu_seqlens_cmp_kv is not None:
        skip("cu_seqlens_ori_kv and cu_seqlens_cmp_kv")

    require(q.ndim == 3, common.RANK, stop=True)
    check_lengths(cu_seqlens_q, seqused_ori_kv)
    checks.check_offsets(cu_seqlens_q, q.shape[0])
    check_cache(q, ori_kv, ori_block_table, seqused_ori_kv)
    if ori_sparse_indices is not None:
        attention.check_indices(ori_sparse_indices, q)
        require(ori_mask_mode != NO_MASK or ori_topk_length is not None, checks.MISSING)
        skip("the values of ori_sparse_indices")
    if ori_topk_length is not None and ori_topk_length.numel() > 0:
        require(ori_topk_length.shape == (q.shape[0], 1), checks.SHAPE)
    if cmp_kv is not None:
        check_lengths(cu_seqlens_q, seqused_cmp_kv)
        check_residual(cmp_residual_kv, seqused_cmp_kv, cmp_ratio, cmp_mask_mode)
        check_cache(q, cmp_kv, cmp_block_table, seqused_cmp_kv)
    if cmp_sparse_indices is not None:
        attention.check_indices(cmp_sparse_indices, q)
        if cmp_mask_mode == CAUSAL:
            residuals = None if cmp_residual_kv is None else lengths(cmp_residual_kv)
            tokens = uncompressed(lengths(seqused_cmp_kv), residuals, cmp_ratio)
            attention.check_picked(cmp_sparse_indices, cu_seqlens_q, tokens, cmp_ratio)
        else:
            skip("the values of cmp_sparse_indices without a mask")

    planned_call = planned(metadata, PLANNER)
    require(planned_call.layout_q == layout_q and planned_call.layout_kv == layout_kv, checks.PLAN, stop=True)
    require(same_values(planned_call.cu_seqlens_q, lengths(cu_seqlens_q)), checks.PLAN)
    require(planned_call.num_heads_q == q.shape[1], checks.PLAN)
    require(same_values(planned_call.seqused_ori_kv, lengths(seqused_ori_kv)), checks.PLAN_KEYS)
    require(planned_call.has_cmp_kv == (cmp_kv is not None), checks.PLAN_KEYS)
    if cmp_kv is not None:
        require(planned_call.cmp_ratio == cmp_ratio and planned_call.cmp_topk == cmp_topk, checks.PLAN_KEYS)
    return tensor(q.shape, q.dtype), tensor((1, q.shape[0], q.shape[1]) if return_softmax_lse else (0,), "float32")


@reference_for(PLANNER, sizes_only=True)
def make_plan(cu_seqlens_q: Array | None, seqused_ori_kv: Array | None) -> Array:
    return checks.empty_plan("npu", cu_seqlens_q, seqused_ori_kv)


def _newest(allowed: Array, last_keys: Array) -> Bias:
    """Each row sees only its newest `allowed` keys, if that is positive."""
    import torch

    first = torch.where(allowed > 0, last_keys + 1 - allowed, 0)[:, None]
    return lambda rows, keys: (torch.arange(keys.start, keys.stop) >= first[rows]).float().log()


@reference_for(NAME, ignored=["metadata", "cu_seqlens_ori_kv", "cu_seqlens_cmp_kv"])
def compute(
    q: Array,
    ori_kv: Array,
    cmp_kv: Array | None,
    ori_sparse_indices: Array | None,
    cmp_sparse_indices: Array | None,
    ori_block_table: Array,
    cmp_block_table: Array,
    cu_seqlens_q: Array,
    seqused_ori_kv: Array,
    seqused_cmp_kv: Array,
    cmp_residual_kv: Array | None,
    ori_topk_length: Array | None,
    sinks: Array | None,
    softmax_scale: float,
    cmp_ratio: int,
    ori_mask_mode: int,
    cmp_mask_mode: int,
    ori_win_left: int,
    ori_win_right: int,
    layout_q: str,
    layout_kv: str,
) -> tuple[Array, Array]:
    """As the kernels of A2 and A3 compute it. Ascend 950's further masks are not modelled."""
    import torch

    if layout_q != "TND" or layout_kv != "PA_BBND" or seqused_ori_kv is None:
        raise not_modelled(f"{NAME} but for packed queries, and paged caches with lengths")
    is_band = ori_mask_mode == BAND and min(ori_win_left, ori_win_right) >= 0
    if not (is_band if ori_sparse_indices is None else ori_mask_mode == NO_MASK and cmp_kv is None):
        raise not_modelled(f"this window of {NAME}")
    if cmp_kv is not None and cmp_mask_mode != CAUSAL:
        raise not_modelled(f"compressed keys without a mask in {NAME}")
    has_lengths = ori_topk_length is not None and ori_topk_length.numel() > 0

    def window(request: int, rows: slice, length: int) -> Request:
        count = rows.stop - rows.start
        first = max(length - count - ori_win_left, 0)
        keys, bias = paging.read(ori_kv, ori_block_table[request], length - first, 1, first), None
        # Only the kernel for picked compressed keys narrows its band.
        if has_lengths and ori_topk_length is not None and cmp_sparse_indices is not None:
            bias = _newest(ori_topk_length[rows, 0], torch.arange(count) + len(keys) - count + ori_win_right)
        return Request(rows, keys, keys, Scoring(softmax_scale, ori_win_left, ori_win_right, sinks=sinks, bias=bias))

    def picked(request: int, rows: slice, length: int) -> Request:
        assert ori_sparse_indices is not None and ori_topk_length is not None
        places = ori_sparse_indices[rows, 0].long()
        is_used = (torch.arange(places.shape[1]) < ori_topk_length[rows]) & (places >= 0) & (places < length)
        first = int(places[is_used].min()) if is_used.any() else length
        keys = paging.read(ori_kv, ori_block_table[request], length - first, 1, first)
        counts = attention.tally(places - first, is_used, len(keys))
        return Request(rows, keys, keys, Scoring(softmax_scale, sinks=sinks, bias=attention.counted(counts)))

    def compressed(request: int, rows: slice, length: int) -> Request:
        keys = paging.read(cmp_kv, cmp_block_table[request], length // cmp_ratio, 1)
        bias = attention.compressed_bias(rows, length, cmp_ratio, cmp_sparse_indices)
        return Request(rows, keys, keys, Scoring(softmax_scale, bias=bias))

    batch = range(len(seqused_ori_kv)), paging.between(paging.integers(cu_seqlens_q))
    recent = map(window if ori_sparse_indices is None else picked, *batch, paging.integers(seqused_ori_kv))
    out, lse = attend_all(q.float(), attention.WIDTH, recent)
    if cmp_kv is not None:
        residuals = None if cmp_residual_kv is None else paging.integers(cmp_residual_kv)
        tokens = uncompressed(paging.integers(seqused_cmp_kv), residuals, cmp_ratio)
        out, lse = merge(out, lse, *attend_all(q.float(), attention.WIDTH, map(compressed, *batch, tokens)))
    return out.to(q.dtype), lse.new_empty(0)
