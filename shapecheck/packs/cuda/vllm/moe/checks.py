"""Rules that vLLM's kernels for a mixture of experts share."""

from shapecheck import Rule, require
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.vocabulary import Array, contiguous, dtype, each_at_most, lengths, on_device

ROUTERS = (
    "source: vLLM aeda5f93, topk_softmax_kernels.cu, and fb570e6b, grouped_topk_kernels.cu; "
    "the messages in the wheels of 0.27.1 and 0.35.0"
)
ALIGN_SUM = "source: vLLM dcfc7f83, moe_align_sum_kernels.cu; the messages in the wheels of 0.27.1 and 0.35.0"

TOP_K = Rule(
    "router-top-k",
    "a token takes at least one expert, and no more than it can choose from",
    hint="pass the logits of all experts, not this rank's",
    source=ROUTERS,
    messages=("topk must be <= topk_group * (num_experts / n_group)", "topk must be positive"),
)
BIAS = Rule(
    "router-bias-shape",
    "the kernel reads a bias for each expert",
    hint="pass the bias of all experts, not this rank's",
    source=ROUTERS,
    messages=("bias size mismatch, expected",),
)
PADDING = Rule(
    "router-padding-mask",
    "is_padding has a bool for each row of the logits",
    hint="slice, pad or gather the mask together with the hidden states",
    source=ROUTERS,
    messages=(
        "is_padding size mismatch",
        "is_padding tensor must be 1D",
        "is_padding tensor must be bool",
        "is_padding must be bool",
        "is_padding must have one entry per token",
    ),
)
EXPERT_MAP = Rule(
    "expert-map-too-short",
    "the kernel looks each expert up in the map",
    hint="give the map an entry for the experts of all ranks, with -1 for those of the others",
    source=ALIGN_SUM,
)


def check_packed(array: Array) -> None:
    require(on_device(array), flash.ON_DEVICE)
    require(contiguous(array), flash.NOT_CONTIGUOUS)


def check_router(logits: Array, bias: Array | None, is_padding: Array | None) -> None:
    if bias is not None:
        check_packed(bias)
        require(bias.numel() == logits.shape[1], BIAS)
    if is_padding is not None:
        check_packed(is_padding)
        require(dtype(is_padding) == "bool" and is_padding.shape == (logits.shape[0],), PADDING)


def check_map(expert_map: Array, topk_ids: Array) -> None:
    check_packed(expert_map)
    last_expert = len(expert_map) - 1
    require(each_at_most(lengths(topk_ids.flatten()), last_expert), EXPERT_MAP)
