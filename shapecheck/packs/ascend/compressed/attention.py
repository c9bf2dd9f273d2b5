"""vllm-ascend's `npu_sparse_attn_sharedkv`, and its variant for Ascend 950's 8-bit cache.

One softmax covers a sink, a window of `ori_kv`, and the compressed keys of `cmp_kv`: all whose tokens lie at or before
the query, or those of them in `cmp_sparse_indices`. Each key is its own value. `ori_sparse_indices` replaces the window
with slots of the cache, up to the first that is negative.
"""

from collections.abc import Callable

from jaxtyping import Float, Float32, Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention.checks import CHIP
from shapecheck.packs.ascend.compressed import attention_metadata as plans
from shapecheck.packs.ascend.compressed import checks, kv_epilog
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import Request, Scoring, attend_all, merge
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import (
    Array,
    chip,
    dtype,
    each_at_least,
    each_at_most,
    lengths,
    not_covered,
    on_device,
    tensor,
)

NAME = "torch.ops._C_ascend.npu_sparse_attn_sharedkv"
QUANT = "torch.ops._C_ascend.npu_kv_quant_sparse_attn_sharedkv"
WIDTH, QUANT_WIDTH = 512, 640

_UNREAD = ["metadata", "cu_seqlens_ori_kv", "cu_seqlens_cmp_kv", "seqused_q"]
_KERNEL = checks.CSRC + "attention/sparse_attn_sharedkv/op_kernel"

WINDOW_SLOT = Rule(
    "window-slot-beyond-cache",
    "the kernel would read outside the cache",
    hint="ori_sparse_indices holds slots, block * block_size + offset, and then -1",
    source=_KERNEL + "; inferred: nothing bounds them",
)
PICKED = Rule(
    "compressed-index-unusable",
    "the kernel takes a row's first indices, as many as the token can see compressed keys, and one names none of those",
    "warning",
    hint="pass the indexer's rows for this batch, with the padding last",
    source=_KERNEL,
)
SCALE = Rule(
    "compressed-scale-not-set",
    "the default scale is 0, which weighs all keys alike",
    "warning",
    hint="pass softmax_scale=head_dim ** -0.5",
    source=checks.CSRC + "torch_binding.cpp",
)


def check_options(
    q: Array, softmax_scale: float, ori_mask_mode: int, cmp_mask_mode: int, ori_win_left: int, ori_win_right: int
) -> None:
    require(q.numel() > 0, checks.EMPTY)
    require(q.shape[-1] == WIDTH, common.HEAD_SIZE)
    require(softmax_scale != 0, SCALE)
    require(ori_mask_mode == 4 and cmp_mask_mode == 3, checks.OPTION)
    require(ori_win_left >= 0 and ori_win_right >= 0, checks.OPTION)


def check_cache(cache: Array, table: Array, key_lengths: list[int], requests: int, width: int) -> None:
    require(cache is not None and table is not None, checks.MISSING, stop=True)
    require(cache.ndim == 4, common.RANK, stop=True)
    require(cache.shape[3] == width, common.HEAD_WIDTH)
    require(on_device(cache, table), ON_NPU)
    checks.check_paged(cache, table, requests)
    common.check_blocks(table, key_lengths, cache.shape[1], cache.shape[0])


def check_indices(indices: Array, q: Array) -> None:
    require(indices.ndim == 3, common.RANK, stop=True)
    require(indices.shape[0] == q.shape[0] and indices.shape[1] == 1, checks.SHAPE, stop=True)
    require(indices.shape[2] > 0, checks.EMPTY, stop=True)
    require(on_device(indices), ON_NPU)


def visible(rows: slice, length: int, ratio: int) -> list[int]:
    """How many compressed keys each of a request's rows may see."""
    return [max(seen, 0) // ratio for seen in range(length - (rows.stop - rows.start) + 1, length + 1)]


def check_picked(cmp_sparse_indices: Array, cu_seqlens_q: Array, seqused_kv: Array, cmp_ratio: int) -> None:
    requests = zip(paging.between(lengths(cu_seqlens_q)), lengths(seqused_kv), strict=True)
    seen = [count for rows, length in requests for count in visible(rows, length, cmp_ratio)]
    taken = [row[:count] for row, count in zip(checks.entries(cmp_sparse_indices)[:, 0], seen, strict=False)]
    lowest_picked = [int(row.min(initial=0)) for row in taken]
    require(each_at_least(lowest_picked, 0), PICKED)
    highest_picked = [int(row.max(initial=-1)) for row in taken]
    last_visible = [count - 1 for count in seen]
    require(each_at_most(highest_picked, last_visible), PICKED)


def check_keys(
    q: Array,
    ori_kv: Array,
    cmp_kv: Array | None,
    cmp_sparse_indices: Array | None,
    ori_block_table: Array,
    cmp_block_table: Array | None,
    cu_seqlens_q: Array,
    seqused_kv: Array,
    cmp_ratio: int,
    width: int,
) -> None:
    require(q.ndim == 3, common.RANK, stop=True)
    checks.check_offsets(cu_seqlens_q, q.shape[0])
    require(each_at_least(seqused_kv, 0), common.NEGATIVE_LENGTH)
    check_cache(ori_kv, ori_block_table, lengths(seqused_kv), len(seqused_kv), width)
    if cmp_kv is None:
        require(cmp_sparse_indices is None, checks.MISSING)
        return
    require(cmp_kv.dtype == ori_kv.dtype, common.MIXED_DTYPES)
    require(cmp_ratio in plans.RATIOS, checks.OPTION, stop=True)
    check_cache(cmp_kv, cmp_block_table, checks.compressed(seqused_kv, cmp_ratio), len(seqused_kv), width)
    if cmp_sparse_indices is not None:
        check_indices(cmp_sparse_indices, q)
        check_picked(cmp_sparse_indices, cu_seqlens_q, seqused_kv, cmp_ratio)


def check_window_slots(ori_sparse_indices: Array, q: Array, ori_kv: Array) -> None:
    check_indices(ori_sparse_indices, q)
    highest_slots = checks.entries(ori_sparse_indices)[:, 0].max(1).tolist()
    require(each_at_most(highest_slots, ori_kv.shape[0] * ori_kv.shape[1] - 1), WINDOW_SLOT)


def results(q: Array, return_softmax_lse: bool) -> tuple[Array, Array]:
    return tensor(q.shape, q.dtype), tensor((*q.shape[:-1], 1) if return_softmax_lse else (0,), "float32")


@contract_for(NAME)
def npu_sparse_attn_sharedkv(
    q: Float[Array, "... heads _"],
    *,
    ori_kv: Shaped[Array, "..."] | None = None,
    cmp_kv: Shaped[Array, "..."] | None = None,
    ori_sparse_indices: Int32[Array, "..."] | None = None,
    cmp_sparse_indices: Int32[Array, "..."] | None = None,
    ori_block_table: Int32[Array, "_ _"] | None = None,
    cmp_block_table: Int32[Array, "_ _"] | None = None,
    cu_seqlens_q: Int32[Array, "_"] | None = None,
    cu_seqlens_ori_kv: Array | None = None,
    cu_seqlens_cmp_kv: Array | None = None,
    seqused_q: Array | None = None,
    seqused_kv: Int32[Array, "_"] | None = None,
    sinks: Float32[Array, "heads"] | None = None,
    metadata: Int32[Array, "1024"] | None = None,
    softmax_scale: float = 0,
    cmp_ratio: int = 0,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = 128,
    ori_win_right: int = 0,
    layout_q: str = "BSND",
    layout_kv: str = "PA_ND",
    return_softmax_lse: bool = False,
) -> tuple[Array, Array]:
    require(ori_kv is not None and sinks is not None and metadata is not None, checks.MISSING, stop=True)
    require(on_device(q, sinks, metadata), ON_NPU)
    require(dtype(q) in common.HALF, common.INPUT_DTYPE)
    require(dtype(ori_kv) == dtype(q), common.MIXED_DTYPES)
    require(q.shape[-2] % 4 == 0, checks.HEADS)
    check_options(q, softmax_scale, ori_mask_mode, cmp_mask_mode, ori_win_left, ori_win_right)
    plans.check_batch(cu_seqlens_q, seqused_kv, layout_q, layout_kv)
    if layout_q != "TND" or layout_kv != "PA_ND":
        not_covered("layouts other than TND with a paged cache")
    check_keys(
        q,
        ori_kv,
        cmp_kv,
        cmp_sparse_indices,
        ori_block_table,
        cmp_block_table,
        cu_seqlens_q,
        seqused_kv,
        cmp_ratio,
        WIDTH,
    )
    if ori_sparse_indices is not None:
        require(ori_sparse_indices.shape[-1] % 128 == 0 and ori_sparse_indices.shape[-1] <= 2048, checks.OPTION)
        check_window_slots(ori_sparse_indices, q, ori_kv)
    window = (ori_win_left, ori_win_right) if ori_sparse_indices is None else None
    plans.check_plan(
        metadata, plans.PLANNER, q, cu_seqlens_q, seqused_kv, cmp_kv, cmp_sparse_indices, cmp_ratio, window
    )
    if cu_seqlens_ori_kv is not None or cu_seqlens_cmp_kv is not None or seqused_q is not None:
        skip("cu_seqlens_ori_kv, cu_seqlens_cmp_kv and seqused_q")
    return results(q, return_softmax_lse)


@contract_for(QUANT)
def npu_kv_quant_sparse_attn_sharedkv(
    q: Float[Array, "... heads _"],
    kv_quant_mode: int,
    ori_kv: Shaped[Array, "..."] | None = None,
    cmp_kv: Shaped[Array, "..."] | None = None,
    ori_sparse_indices: Int32[Array, "..."] | None = None,
    cmp_sparse_indices: Int32[Array, "..."] | None = None,
    ori_block_table: Int32[Array, "_ _"] | None = None,
    cmp_block_table: Int32[Array, "_ _"] | None = None,
    cu_seqlens_q: Int32[Array, "_"] | None = None,
    cu_seqlens_ori_kv: Array | None = None,
    cu_seqlens_cmp_kv: Array | None = None,
    seqused_q: Array | None = None,
    seqused_kv: Int32[Array, "_"] | None = None,
    sinks: Float32[Array, "heads"] | None = None,
    metadata: Int32[Array, "1024"] | None = None,
    tile_size: int = 0,
    rope_head_dim: int = 0,
    softmax_scale: float = 0.0,
    cmp_ratio: int = 0,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = 127,
    ori_win_right: int = 0,
    layout_q: str = "BSND",
    layout_kv: str = "PA_ND",
    return_softmax_lse: bool = False,
) -> tuple[Array, Array]:
    require(chip() in (None, "950"), CHIP)
    require(ori_kv is not None and sinks is not None and metadata is not None, checks.MISSING, stop=True)
    require(on_device(q, sinks, metadata), ON_NPU)
    require(dtype(q) == "bfloat16" and dtype(ori_kv) == "float8_e4m3fn", common.INPUT_DTYPE)
    require(q.shape[-2] in plans.QUANT_HEADS, checks.HEADS)
    require(kv_quant_mode == 1 and tile_size == 64 and rope_head_dim == 64, checks.OPTION)
    require(cmp_ratio in (1, *plans.RATIOS) and layout_kv == "PA_ND", checks.OPTION)
    require(cu_seqlens_ori_kv is None and cu_seqlens_cmp_kv is None, checks.OPTION)
    check_options(q, softmax_scale, ori_mask_mode, cmp_mask_mode, ori_win_left, ori_win_right)
    if cmp_sparse_indices is not None:
        require(cmp_sparse_indices.shape[-1] in plans.TOP_K, checks.OPTION)
    plans.check_batch(cu_seqlens_q, seqused_kv, layout_q, layout_kv)
    if layout_q != "TND" or layout_kv != "PA_ND":
        not_covered("layouts other than TND with a paged cache")
    check_keys(
        q,
        ori_kv,
        cmp_kv,
        cmp_sparse_indices,
        ori_block_table,
        cmp_block_table,
        cu_seqlens_q,
        seqused_kv,
        cmp_ratio,
        QUANT_WIDTH,
    )
    if ori_sparse_indices is not None:
        check_window_slots(ori_sparse_indices, q, ori_kv)
    window = (ori_win_left, ori_win_right) if ori_sparse_indices is None else None
    plans.check_plan(
        metadata, plans.QUANT_PLANNER, q, cu_seqlens_q, seqused_kv, cmp_kv, cmp_sparse_indices, cmp_ratio, window
    )
    if seqused_q is not None:
        skip("seqused_q")
    return results(q, return_softmax_lse)


def _decoded(rows: Array) -> Array:
    return kv_epilog.decode(rows, WIDTH) if rows.element_size() == 1 else rows


def counted(counts: Array) -> Callable[[slice, slice], Array]:
    """The bias by which each row sees each key as often as `counts` says."""
    return lambda rows, keys: counts[rows, keys].float().log()


def tally(places: Array, is_used: Array, keys: int) -> Array:
    counts = places.new_zeros(len(places), keys + 1)
    return counts.scatter_add_(1, places.where(is_used, keys).long(), is_used.to(places.dtype))[:, :keys]


def compressed_bias(rows: slice, length: int, ratio: int, picked: Array | None) -> Callable[[slice, slice], Array]:
    """Which of a request's compressed keys each of its rows sees."""
    import torch

    seen, keys = torch.tensor(visible(rows, length, ratio), dtype=torch.long)[:, None], length // ratio
    if picked is None:
        return counted(torch.arange(keys) < seen)
    places = picked[rows, 0]
    return counted(tally(places, (torch.arange(places.shape[1]) < seen) & (places >= 0) & (places < seen), keys))


@reference_for(NAME, ignored=_UNREAD)
@reference_for(QUANT, ignored=[*_UNREAD, "kv_quant_mode", "tile_size", "rope_head_dim"])
def compute(
    q: Array,
    ori_kv: Array,
    cmp_kv: Array | None,
    ori_sparse_indices: Array | None,
    cmp_sparse_indices: Array | None,
    ori_block_table: Array,
    cmp_block_table: Array,
    cu_seqlens_q: Array,
    seqused_kv: Array,
    sinks: Array,
    softmax_scale: float,
    cmp_ratio: int,
    ori_win_left: int,
    ori_win_right: int,
    layout_q: str,
    layout_kv: str,
) -> tuple[Array, Array]:
    import torch

    if layout_q != "TND" or layout_kv != "PA_ND":
        raise not_modelled(f"compressed attention with the layouts {layout_q} and {layout_kv}")

    def window(request: int, rows: slice, length: int) -> Request:
        # The kernel for picked compressed keys has no use for ori_sparse_indices.
        if ori_sparse_indices is None or cmp_sparse_indices is not None:
            first = max(length - (rows.stop - rows.start) - ori_win_left, 0)
            keys = _decoded(paging.read(ori_kv, ori_block_table[request], length - first, 1, first))
            return Request(rows, keys, keys, Scoring(softmax_scale, ori_win_left, ori_win_right, sinks=sinks))
        slots = ori_sparse_indices[rows, 0, :length].long()
        used, places = slots.clamp(min=0).unique(return_inverse=True)
        keys = _decoded(ori_kv.view(torch.uint8)[used // ori_kv.shape[1], used % ori_kv.shape[1]].view(ori_kv.dtype))
        counts = tally(places, (slots < 0).cumsum(1) == 0, len(used))
        return Request(rows, keys, keys, Scoring(softmax_scale, sinks=sinks, bias=counted(counts)))

    def compressed(request: int, rows: slice, length: int) -> Request:
        keys = _decoded(paging.read(cmp_kv, cmp_block_table[request], length // cmp_ratio, 1))
        bias = compressed_bias(rows, length, cmp_ratio, cmp_sparse_indices)
        return Request(rows, keys, keys, Scoring(softmax_scale, bias=bias))

    batch = range(len(seqused_kv)), paging.between(paging.integers(cu_seqlens_q)), paging.integers(seqused_kv)
    out, lse = attend_all(q.float(), WIDTH, map(window, *batch))
    if cmp_kv is not None:
        out, lse = merge(out, lse, *attend_all(q.float(), WIDTH, map(compressed, *batch)))
    return out.to(q.dtype), lse.new_empty(0)
