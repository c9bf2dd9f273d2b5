"""`torch_npu.npu_moe_init_routing_v2`. It copies each token once for each of its experts, and sorts by expert."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.moe import checks as shared
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import formats
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import unwritten
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import Array, chip, dtype, not_covered, on_device, tensor

NAME = "torch_npu.npu_moe_init_routing_v2"
PLAIN, STATIC, DYNAMIC = -1, 0, 1
MICROSCALED = {2: "float8_e5m2", 3: "float8_e4m3fn"}
CUMULATIVE, COUNTS, PAIRS = 0, 1, 2

_DOC = "doc: Ascend/op-plugin 517f2e7, torch_npu-npu_moe_init_routing_v2.md"

RANGE = Rule(
    "routing-expert-range",
    "active_expert_range is a start and an end within expert_num, and within 10,240, or 5,120 with paired counts",
    hint="expert_num counts the experts of all ranks, redundant ones included",
    source=shared.ROUTING,
    messages=("561002", "expert_start should be less than expert_end", "expert_end should be less than or equal to"),
)
SCALE = Rule(
    "routing-scale",
    "scale is float32: one for each token if x is not quantised here, a row for all or for each active expert in "
    "dynamic quantisation, and a single number, with an offset, in static quantisation",
    hint="flatten a per-token scale, and pass quant_mode=-1 with it",
    source=_DOC,
)
DROPPED = Rule(
    "routing-drops-rows",
    "the copies past active_num are dropped, and early releases of CANN refuse the call",
    "warning",
    hint="pass tokens times top-k, counted after padding and gathering, or -1",
    source=shared.ROUTING,
)


def check_scale(x: Array, scale: Array, offset: Array, quant_mode: int, active_experts: int) -> None:
    if quant_mode == STATIC:
        require(scale is not None and offset is not None, SCALE, stop=True)
        require(scale.shape == (1,) and offset.shape == (1,), SCALE)
    if scale is None:
        return
    require(dtype(scale) == "float32", SCALE)
    if quant_mode == PLAIN:
        require(scale.shape == (x.shape[0],), SCALE)
    elif quant_mode == DYNAMIC:
        require(scale.ndim == 2 and scale.shape[0] in (1, active_experts) and scale.shape[1] == x.shape[1], SCALE)


@contract_for(NAME, aliases=["torch.ops.npu.npu_moe_init_routing_v2"])
def npu_moe_init_routing_v2(
    x: Shaped[Array, "_ _"],
    expert_idx: Int32[Array, "_ _"],
    *,
    scale: Array | None = None,
    offset: Array | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
    x_dtype: Any = None,
) -> tuple[Array, Array, Array, Array]:
    require(on_device(x, expert_idx, scale, offset), ON_NPU)
    require(expert_idx.shape[0] == x.shape[0], shared.TOKENS, stop=True)
    require(drop_pad_mode in (0, 1) and row_idx_type in (0, 1), shared.OPTION)
    require(expert_tokens_num_type in (CUMULATIVE, COUNTS, PAIRS) and active_num >= -1, shared.OPTION, stop=True)
    require(len(active_expert_range) in (0, 2), RANGE, stop=True)
    start = active_expert_range[0] if len(active_expert_range) else 0
    end = active_expert_range[1] if len(active_expert_range) else expert_num
    require(0 <= start < end <= expert_num, RANGE, stop=True)
    require(end <= (5120 if expert_tokens_num_type == PAIRS else 10240), RANGE)
    if chip() == "310P":
        not_covered("the results on 310P, which has an older kernel")
    shared.check_expert_ids(expert_idx, expert_num)
    if drop_pad_mode == 1:
        not_covered("a fixed capacity for each expert")
    if quant_mode > 3 or dtype(x) in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2", "uint8"):
        not_covered("the narrow floats of Ascend 950")
    require(dtype(x) in shared.FLOATS or (dtype(x) == "int8" and quant_mode == PLAIN), common.INPUT_DTYPE)
    check_scale(x, scale, offset, quant_mode, end - start)

    copies = expert_idx.numel()
    require(active_num <= 0 or active_num >= copies, DROPPED)
    rows = copies if active_num <= 0 else min(active_num, copies)
    groups = 2 * formats.pairs_of_groups(x.shape[1])
    if x_dtype is not None:
        skip("x_dtype")
    return (
        tensor((rows, x.shape[1]), x.dtype if quant_mode == PLAIN else MICROSCALED.get(quant_mode, "int8")),
        tensor((copies,), "int32"),
        tensor((expert_num, 2) if expert_tokens_num_type == PAIRS else (end - start,), "int64"),
        tensor((rows, groups), "float8_e8m0fnu") if quant_mode in MICROSCALED else tensor((rows,), "float32"),
    )


@reference_for(NAME, ignored=["expert_capacity", "expert_tokens_num_flag", "x_dtype"])
def compute(
    x: Array,
    expert_idx: Array,
    scale: Array | None,
    active_num: int,
    expert_num: int,
    expert_tokens_num_type: int,
    quant_mode: int,
    active_expert_range: Sequence[int],
) -> tuple[Array, Array, Array, Array]:
    """Copies for experts outside the range have no row, and their place is given as -1."""
    import torch

    if (
        quant_mode not in (PLAIN, DYNAMIC, *MICROSCALED)
        or expert_tokens_num_type == PAIRS
        or 0 < active_num < expert_idx.numel()
    ):
        raise not_modelled("routing with this quant_mode, expert_tokens_num_type or active_num")
    if chip() == "310P" or (scale is not None and scale.dtype != torch.float32):
        raise not_modelled("routing on 310P, or with a scale for each block")
    start, end = active_expert_range or (0, expert_num)
    experts = expert_idx.flatten().long() - start
    is_active = (experts >= 0) & (experts < end - start)
    experts, order = experts.masked_fill(~is_active, end - start).sort(stable=True)
    counts = experts.bincount(minlength=end - start)[: end - start]
    tokens = order[: int(counts.sum())] // expert_idx.shape[1]
    copies, scales = x[tokens], unwritten(x, len(order), dtype=torch.float32)
    if quant_mode == DYNAMIC:
        smoothing = 1 if scale is None else scale.expand(end - start, -1)[experts[: len(tokens)]]
        copies, scales[: len(tokens)] = formats.per_token(copies.float() * smoothing)
    elif scale is not None:
        scales[: len(tokens)] = scale[tokens]
    rows = torch.cat([copies, unwritten(copies, len(order) - len(tokens), x.shape[1])])
    if quant_mode in MICROSCALED:
        rows, scales = formats.in_own_dtypes(*formats.per_group(rows, MICROSCALED[quant_mode]))
        scales = scales.flatten(1)
    places = order.argsort().masked_fill(~is_active, -1).int()
    return rows, places, counts if expert_tokens_num_type == COUNTS else counts.cumsum(0), scales
