"""Rules that vLLM's and SGLang's Triton kernels for a mixture of experts share."""

from collections.abc import Sequence
from dataclasses import replace

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.vocabulary import Array, contiguous, dtype, on_device

SOURCE = "source: fused_moe.py of vLLM 0.35.0 and of SGLang 1.0.1, and their Triton kernels"
_FP8 = ("float8_e4m3fn", "float8_e4m3fnuz")

HIDDEN = Rule(
    "experts-hidden-size",
    "w1 takes, and w2 gives, rows as wide as hidden_states; only use_int4_w4a16 packs two weights in a byte",
    hint="pass w1 as (experts, 2 * inner, hidden) and w2 as (experts, hidden, inner); 4-bit floats need another runner",
    source=SOURCE,
    messages=("Hidden size mismatch",),
)
WEIGHTS = Rule(
    "experts-weights-mismatch",
    "w1 and w2 have the same experts, and w2 takes what the activation makes of w1's result: half of it, if gated",
    hint="shard and pad both weights alike, and check whether the activation is gated",
    source=SOURCE,
)
ROUTES = Rule(
    "experts-routes-shape",
    "topk_ids and topk_weights have one shape, with a row for each token",
    hint="slice, pad or gather the routes together with the hidden states",
    source=SOURCE,
    messages=("topk shape mismatch",),
)
WEIGHT_DTYPE = Rule(
    "experts-weight-dtype",
    "the weights have the dtype that the quantisation flags name, or else that of hidden_states",
    hint="set the flag of the checkpoint's format, or cast the weights",
    source=SOURCE,
)
SCALES = Rule(
    "experts-scales",
    "quantised weights, and no others, have scales: for each expert, each of its rows, or each block",
    hint="pass both scales, sharded and padded as the weights are, with the checkpoint's block_shape",
    source=SOURCE,
    messages=(
        "assert triton.cdiv(B.shape[...== B_scale.shape",
        "block_shape is None or triton.cdiv(B.size",
        "scale groups for K=",
    ),
)
BIAS = Rule(
    "experts-bias-shape",
    "a bias has an entry for each row of each expert's weight",
    hint="shard the bias as its weight",
    source=SOURCE,
)
NO_WEIGHTS = Rule(
    "experts-id-without-weights",
    "the kernel would read an expert past the end of w1",
    hint="under expert parallelism, map global ids to this rank's, with -1 for the others",
    source=SOURCE,
)
OPTIONS = Rule(
    "experts-options",
    "the kernel does not have this activation, or does not take these options together",
    hint="drop one of the options, or use another runner",
    source=SOURCE,
    messages=(
        "no combine + inplace makes no sense",
        "activation: activation=..., with is_gated=",
        "int8 quantization only supports channel-wise quantization",
        "is not supported for gelu",
        "fuse_swiglu_interleaved set on an incompatible fused_moe call",
        "a1_q requires block-wise fp8",
        "in functional fused_experts call is deprecated",
    ),
)
NOT_CONTIGUOUS = replace(
    flash.NOT_CONTIGUOUS,
    messages=(
        "Hidden_states must be contiguous",
        "Expert weights...must be contiguous",
        "topk_weights must be contiguous",
    ),
)


def check_routes(hidden_states: Array, w1: Array, w2: Array, topk_weights: Array, topk_ids: Array) -> None:
    require(on_device(hidden_states, w1, w2, topk_weights, topk_ids), flash.ON_DEVICE)
    require(dtype(hidden_states) in (*common.HALF, "float32"), common.INPUT_DTYPE)
    require(contiguous(hidden_states), NOT_CONTIGUOUS)
    require(contiguous(topk_weights), NOT_CONTIGUOUS)
    require(contiguous(topk_ids), NOT_CONTIGUOUS)
    require(topk_weights.shape == topk_ids.shape, ROUTES)
    require(topk_ids.shape[0] == hidden_states.shape[0], ROUTES)
    require(w1.shape[0] == w2.shape[0], WEIGHTS)


def check_widths(hidden_states: Array, w1: Array, w2: Array, is_gated: bool, packed: bool, padding: int) -> None:
    """`padding` is what each row of both weights has beyond its entries."""
    per_item = 2 if packed else 1
    if packed or padding:
        require(w1.shape[2] == hidden_states.shape[1] // per_item + padding, HIDDEN)
    else:
        require(w1.shape[2] == hidden_states.shape[1], HIDDEN)
    inner = (w2.shape[2] - padding) * per_item
    require(w1.shape[1] == (2 * inner if is_gated else inner), WEIGHTS)


def format_of(fp8_w8a8: bool, int8_w8a8: bool, int8_w8a16: bool, int4_w4a16: bool) -> str:
    return "fp8" if fp8_w8a8 else "int8" if int8_w8a8 else "int4" if int4_w4a16 else "w8a16" if int8_w8a16 else "plain"


def check_weight(
    hidden_states: Array,
    weight: Array,
    scale: Array | None,
    bias: Array | None,
    form: str,
    block_shape: Sequence[int] | None,
) -> None:
    if bias is not None:
        require(bias.shape == weight.shape[:2], BIAS)
    if form == "plain":
        require(weight.dtype == hidden_states.dtype, WEIGHT_DTYPE)
        require(scale is None, SCALES)
        return
    require(dtype(weight) in (_FP8 if form == "fp8" else ("int8", "uint8")), WEIGHT_DTYPE)
    require(scale is not None, SCALES, stop=True)
    if scale is None:
        return
    experts, rows, columns = weight.shape
    if block_shape is None:
        require(scale.numel() in (experts, experts * rows), SCALES)
    elif form in ("fp8", "int8"):
        require(len(block_shape) == 2 and block_shape[0] > 0 and block_shape[1] > 0, SCALES, stop=True)
        blocks = (experts, -(-rows // block_shape[0]), -(-columns // block_shape[1]))
        require(scale.shape == blocks, SCALES)
    else:
        require(len(block_shape) == 2 and block_shape[0] == 0, SCALES, stop=True)
        if block_shape[1] > 0:
            groups = (experts, rows, -(-columns * (2 if form == "int4" else 1) // block_shape[1]))
            require(scale.shape == groups, SCALES)
            require(bias is None, OPTIONS)
