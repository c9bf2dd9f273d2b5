"""`torch_npu.npu_apply_rotary_pos_emb`. It rotates query and key in place, and returns them."""

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.releases import may_be_cann_9_1
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.rotary import rotate
from shapecheck.vocabulary import Array, chip, dtype, on_device, tensor, version_in

DTYPES = ("float16", "bfloat16", "float32")
# Any other name is read as BSND, as was "BSH", the default of earlier releases.
LAYOUTS = ("BSND", "SBND", "BNSD", "TND")

_TILING = "source: ops-transformer c29bc10 and ef15181, apply_rotary_pos_emb_tiling.cpp"
_DOC = "doc: Ascend/op-plugin 517f2e7, torch_npu-apply_rotary_pos_emb.md"
_WRAPPER = "source: Ascend/op-plugin 517f2e7, ApplyRotaryPosEmbNpuOpApi.cpp"

MODE = Rule(
    "unknown-rotary-mode",
    'rotary_mode is "half", "interleave" or "quarter"',
    hint='the neox style is "half", and the GPT-J style "interleave"',
    source=_WRAPPER,
)
LAYOUT = Rule(
    "layout-read-as-default",
    "the kernel does not know this layout, and reads the tensors as BSND",
    "warning",
    hint="layouts are in capitals: BSND, SBND, BNSD or TND",
    source=_WRAPPER,
)
POSITIONS = Rule(
    "rotary-positions-mismatch",
    "query, key, cos and sin must hold the same positions, and cos and sin one head",
    hint="look cos and sin up for this step's positions, padding included, and view them as (batch, tokens, 1, width)",
    source=_TILING,
    messages=(
        "561002",
        "all input dim0 must equal",
        "all input dim1 must equal",
        "cos and sin shape not equal or rank not four",
    ),
)
WIDTH = Rule(
    "rotary-width-mismatch",
    "cos and sin must be as wide as the heads",
    hint="repeat a half-width table; if the model rotates part of each head, pass only that part. "
    "Ascend 950 and late releases of CANN take a narrower table: name yours in the versions setting",
    source=_TILING + "; vllm-ascend#2847",
    messages=("561002", "all input dim3 must equal"),
)
NOT_PORTABLE = Rule(
    "rotary-not-portable",
    "not every chip and release of CANN takes this call",
    "warning",
    hint="all take BSND tensors that are not empty, with heads, cos and sin 128 wide and of one batch size; "
    "later releases add TND and a width of 64",
    source=_TILING,
)
HALF_ONLY = Rule(
    "rotary-mode-not-portable",
    'only "half" is documented for A2 and A3',
    "warning",
    hint="use _npu_rotary_embedding with is_neox_style=False",
    source=_DOC,
)
HEAD_SIZE = Rule(
    "rotary-head-size",
    "heads are at most 1,024 wide, and the rotated part divides into halves, or quarters in that mode",
    hint="view query and key with an axis for the heads",
    source=_DOC,
)


def check_positions(query: Array, key: Array, cos: Array, layout: str) -> None:
    head_axis = 1 if layout in ("BNSD", "TND") else 2
    token_axis = 0 if layout in ("SBND", "TND") else 3 - head_axis
    require(key.shape[token_axis] == query.shape[token_axis], POSITIONS)
    require(cos.shape[token_axis] == query.shape[token_axis], POSITIONS)
    require(cos.shape[head_axis] == 1, POSITIONS)
    if layout != "TND":
        batch_axis = 1 if layout == "SBND" else 0
        require(key.shape[batch_axis] == query.shape[batch_axis], POSITIONS)
        if cos.shape[batch_axis] != 1:
            require(cos.shape[batch_axis] == query.shape[batch_axis], POSITIONS)
        elif chip() != "950":
            require(cos.shape[batch_axis] == query.shape[batch_axis], NOT_PORTABLE)


def check_widths(query: Array, key: Array, cos: Array, rotary_mode: str) -> None:
    head_width, table_width = query.shape[-1], cos.shape[-1]
    pieces = 4 if rotary_mode == "quarter" else 2
    require(key.shape[-1] == head_width, common.HEAD_WIDTH)
    require(head_width <= 1024 and table_width % pieces == 0, HEAD_SIZE)
    if chip() == "950":
        require(table_width <= head_width, WIDTH)
        return
    require(head_width in (64, 128), NOT_PORTABLE)
    # Which release first took a 64-wide table with 128-wide heads is not known; it came after November 2025.
    if table_width == 64 and head_width == 128 and (version_in("cann", ">=8.5") or may_be_cann_9_1()):
        require(table_width == head_width, NOT_PORTABLE)
    else:
        require(table_width == head_width, WIDTH)


@contract_for("torch_npu.npu_apply_rotary_pos_emb", aliases=["torch.ops.npu.npu_apply_rotary_pos_emb"])
def npu_apply_rotary_pos_emb(
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    cos: Shaped[Array, "*table"],
    sin: Shaped[Array, "*table"],
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Array, Array]:
    require(rotary_mode in ("half", "interleave", "quarter"), MODE, stop=True)
    require(layout in LAYOUTS or layout == "BSH", LAYOUT)
    require(query.ndim == (3 if layout == "TND" else 4), common.RANK, stop=True)
    require(key.ndim == query.ndim and cos.ndim == query.ndim, common.RANK, stop=True)
    require(on_device(query, key, cos, sin), ON_NPU)
    require(dtype(query) in DTYPES, common.INPUT_DTYPE)
    require(query.dtype == key.dtype == cos.dtype == sin.dtype, common.MIXED_DTYPES)
    check_positions(query, key, cos, layout)
    check_widths(query, key, cos, rotary_mode)
    if chip() == "310P":
        require(dtype(query) != "bfloat16", common.INPUT_DTYPE)
    if chip() != "950":
        require(layout not in ("SBND", "BNSD"), NOT_PORTABLE)
        require(query.numel() > 0 and key.numel() > 0, NOT_PORTABLE)
    if chip() in ("A2", "A3"):
        require(rotary_mode == "half", HALF_ONLY)
    return tensor(query.shape, query.dtype), tensor(key.shape, key.dtype)


@reference_for("torch_npu.npu_apply_rotary_pos_emb", ignored=["layout"], outputs=["query", "key"])
def compute(query: Array, key: Array, cos: Array, sin: Array, rotary_mode: str) -> tuple[Array, Array]:
    return query.copy_(rotate(query, cos, sin, rotary_mode)), key.copy_(rotate(key, cos, sin, rotary_mode))
