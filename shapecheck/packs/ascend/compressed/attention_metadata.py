"""The metadata operators of `npu_sparse_attn_sharedkv` and its 8-bit variant, and their agreement with its calls."""

from jaxtyping import Int32, Shaped

from shapecheck import contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.attention.checks import CHIP, LAYOUT
from shapecheck.packs.ascend.compressed import checks
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, non_decreasing, on_device, plan, planned, same_values

PLANNER = "torch.ops._C_ascend.npu_sparse_attn_sharedkv_metadata"
QUANT_PLANNER = "torch.ops._C_ascend.npu_kv_quant_sparse_attn_sharedkv_metadata"
RATIOS = (4, 128)
TOP_K = (512, 1024)
QUANT_HEADS = (64, 128)


def check_batch(cu_seqlens_q: Array, seqused_kv: Array, layout_q: str, layout_kv: str) -> None:
    require(layout_q in ("TND", "BSND") and layout_kv in ("PA_ND", "TND", "BSND"), LAYOUT)
    require(layout_q != "TND" or layout_kv != "BSND", LAYOUT)
    require(layout_q != "TND" or cu_seqlens_q is not None, checks.MISSING, stop=True)
    require(layout_kv != "PA_ND" or seqused_kv is not None, checks.MISSING, stop=True)
    require(on_device(cu_seqlens_q, seqused_kv), ON_NPU)
    if layout_q == "TND" and layout_kv == "PA_ND":
        require(len(cu_seqlens_q) == len(seqused_kv) + 1, common.LENGTH_COUNT, stop=True)
        require(non_decreasing(cu_seqlens_q), common.NOT_CUMULATIVE)


def check_options(has_cmp_kv: bool, cmp_ratio: int, cmp_topk: int, ori_mask_mode: int, ori_win_left: int) -> None:
    require(ori_mask_mode in (0, 3, 4) and ori_win_left >= 0, checks.OPTION)
    if has_cmp_kv:
        require(cmp_ratio in RATIOS, checks.OPTION)
        require(cmp_topk in (0, *TOP_K), checks.OPTION)


@contract_for(PLANNER)
def npu_sparse_attn_sharedkv_metadata(
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    cu_seqlens_q: Int32[Array, "_"] | None = None,
    cu_seqlens_ori_kv: Shaped[Array, "_"] | None = None,
    cu_seqlens_cmp_kv: Shaped[Array, "_"] | None = None,
    seqused_q: Shaped[Array, "_"] | None = None,
    seqused_kv: Int32[Array, "_"] | None = None,
    batch_size: int = 0,
    max_seqlen_q: int = 0,
    max_seqlen_kv: int = 0,
    ori_topk: int = 0,
    cmp_topk: int = 0,
    cmp_ratio: int = 4,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = 128,
    ori_win_right: int = 0,
    layout_q: str = "BSND",
    layout_kv: str = "PA_ND",
    has_ori_kv: bool = True,
    has_cmp_kv: bool = True,
    device: str = "npu",
) -> Array:
    require(num_heads_kv == 1, checks.HEADS)
    require(ori_win_right >= 0, checks.OPTION)
    check_options(has_cmp_kv, cmp_ratio, cmp_topk, ori_mask_mode, ori_win_left)
    check_batch(cu_seqlens_q, seqused_kv, layout_q, layout_kv)
    skip("batch_size, the longest lengths, and the options that only share out the work")
    return plan([checks.PLAN_SIZE], "int32")


@contract_for(QUANT_PLANNER)
def npu_kv_quant_sparse_attn_sharedkv_metadata(
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    kv_quant_mode: int,
    cu_seqlens_q: Int32[Array, "_"] | None = None,
    cu_seqlens_ori_kv: Shaped[Array, "_"] | None = None,
    cu_seqlens_cmp_kv: Shaped[Array, "_"] | None = None,
    seqused_q: Shaped[Array, "_"] | None = None,
    seqused_kv: Int32[Array, "_"] | None = None,
    batch_size: int = 0,
    max_seqlen_q: int = 0,
    max_seqlen_kv: int = 0,
    ori_topk: int = 0,
    cmp_topk: int = 0,
    tile_size: int = 0,
    rope_head_dim: int = 0,
    cmp_ratio: int = -1,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = 127,
    ori_win_right: int = 0,
    layout_q: str = "BSND",
    layout_kv: str = "PA_ND",
    has_ori_kv: bool = True,
    has_cmp_kv: bool = True,
    device: str = "npu",
) -> Array:
    require(chip() in (None, "950"), CHIP)
    require(num_heads_q in QUANT_HEADS and num_heads_kv == 1, checks.HEADS)
    check_options(has_cmp_kv, cmp_ratio, cmp_topk, ori_mask_mode, ori_win_left)
    check_batch(cu_seqlens_q, seqused_kv, layout_q, layout_kv)
    skip("batch_size, the longest lengths, and the options that only share out the work")
    return plan([checks.PLAN_SIZE], "int32")


def check_plan(
    metadata: Array,
    planner: str,
    q: Array,
    cu_seqlens_q: Array,
    seqused_kv: Array,
    cmp_kv: Array | None,
    cmp_sparse_indices: Array | None,
    cmp_ratio: int,
    window: tuple[int, int] | None,
) -> None:
    planned_call = planned(metadata, planner)
    require(planned_call.layout_q == "TND" and planned_call.layout_kv == "PA_ND", checks.PLAN, stop=True)
    require(same_values(planned_call.cu_seqlens_q, cu_seqlens_q), checks.PLAN)
    require(planned_call.num_heads_q == q.shape[1], checks.PLAN)
    require(same_values(planned_call.seqused_kv, seqused_kv), checks.PLAN_KEYS)
    require(planned_call.has_cmp_kv == (cmp_kv is not None), checks.PLAN_KEYS)
    if cmp_kv is not None:
        require(planned_call.cmp_ratio == cmp_ratio, checks.PLAN_KEYS)
        require(
            planned_call.cmp_topk == (0 if cmp_sparse_indices is None else cmp_sparse_indices.shape[2]),
            checks.PLAN_KEYS,
        )
    if window is not None:
        require((planned_call.ori_win_left, planned_call.ori_win_right) == window, checks.PLAN_KEYS)


@reference_for(PLANNER, sizes_only=True)
@reference_for(QUANT_PLANNER, sizes_only=True)
def compute(cu_seqlens_q: Array | None, seqused_kv: Array | None, device: str) -> Array:
    return checks.empty_plan(device, cu_seqlens_q, seqused_kv)
