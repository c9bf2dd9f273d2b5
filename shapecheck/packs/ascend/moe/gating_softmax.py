"""`torch_npu.npu_moe_gating_top_k_softmax`: a softmax over each token's experts, and the best `k` of them."""

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.moe import checks as shared
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, dtype, on_device, tensor

NAME = "torch_npu.npu_moe_gating_top_k_softmax"
_BINDING = "source: Ascend/op-plugin 517f2e7, MoeGatingTopKSoftmaxKernelNpuOpApi.cpp"

TOP_K = Rule(
    "softmax-gating-top-k",
    "k is at most the number of experts, and at most 1,024",
    hint="pass the logits of all experts, with the experts on the last axis",
    source=_BINDING + " and the operator's manual",
    messages=("The k should be in [0,",),
)
FINISHED = Rule(
    "gating-finished-rows",
    "finished has one bool for each row of x",
    hint="pass a bool tensor of x's shape without its last axis, or None; k is the third argument",
    source=_BINDING,
    messages=("x dims shoud be largs finished dims", "Input rows shoud be same"),
)
NO_EXPERTS = Rule(
    "gating-chooses-nothing",
    "the manual wants k to be at least 1",
    "warning",
    hint="pass the model's number of experts for each token",
    source="doc: Ascend/op-plugin 517f2e7, torch_npu-npu_moe_gating_top_k_softmax.md",
)
ON_310P = Rule(
    "gating-limits-on-310p",
    "on 310P the kernel takes only float16, and has returned infinities for more than 1,024 tokens",
    "warning",
    hint="cast the logits to float16, and gate 1,024 tokens at a time",
    source="source: vllm-ascend 182b75ea84, _310p/fused_moe/grouped_topk_router.py; vllm-ascend#11391",
)


@contract_for(NAME, aliases=["torch.ops.npu.npu_moe_gating_top_k_softmax"])
def npu_moe_gating_top_k_softmax(
    x: Shaped[Array, "..."], finished: Array | None = None, k: int = 1
) -> tuple[Array, Array, Array]:
    require(not isinstance(finished, int), FINISHED, stop=True)
    require(on_device(x, finished), ON_NPU)
    require(x.ndim in (2, 3), common.RANK, stop=True)
    require(dtype(x) in shared.FLOATS, common.INPUT_DTYPE)
    require(0 <= k <= x.shape[-1], TOP_K, stop=True)
    require(k <= 1024, TOP_K)
    require(k > 0, NO_EXPERTS)
    if finished is not None:
        require(dtype(finished) == "bool", FINISHED)
        require(finished.shape == x.shape[:-1], FINISHED)
    if chip() == "310P":
        tokens = x.shape[0] if x.ndim == 2 else x.shape[0] * x.shape[1]
        require(dtype(x) == "float16", ON_310P)
        require(tokens <= 1024, ON_310P)
    shape = (*x.shape[:-1], k)
    return tensor(shape, x.dtype), tensor(shape, "int32"), tensor(shape, "int32")


@reference_for(NAME)
def compute(x: Array, k: int) -> tuple[Array, Array, Array]:
    import torch

    weights, experts = x.float().softmax(-1).topk(k)
    rows = torch.arange(experts.numel(), dtype=torch.int32, device=x.device).view(k, *x.shape[:-1]).movedim(0, -1)
    return weights.to(x.dtype), experts.int(), rows.contiguous()
