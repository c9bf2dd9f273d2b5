"""vllm-ascend's `bgmv_shrink` and `sgmv_shrink`. They overwrite only the rows of y that have an adapter."""

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import pointers
from shapecheck.packs.ascend.lora import arithmetic
from shapecheck.packs.ascend.lora import checks as shared
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, dtype

BY_TOKEN, BY_RUN = "torch.ops._C_ascend.bgmv_shrink", "torch.ops._C_ascend.sgmv_shrink"

NOT_NARROWER = Rule(
    "lora-rank-not-below-width",
    "the rank must be less than the width of x",
    hint="lower max_lora_rank, or the tensor parallelism that narrows this layer",
    source=shared.BINDING,
    messages=("hidden in should be greater than hidden out",),
)


def check_shrink(x: Array, weight: Array, indices: Array, y: Array) -> None:
    require(dtype(x) in common.HALF, common.INPUT_DTYPE)
    require(weight.dtype == x.dtype and dtype(y) == "float32", pointers.REINTERPRETED)
    require(y.shape[1] < x.shape[1], NOT_NARROWER)
    require(x.shape[1] % 16 == 0, shared.UNALIGNED)
    shared.check_operands(x, weight, indices, y, y.shape[1])


@contract_for(BY_TOKEN)
def bgmv_shrink(
    x: Shaped[Array, "_ _"],
    weight: Shaped[Array, "..."],
    indices: Shaped[Array, "_"],
    y: Shaped[Array, "_ _"],
    scale: float,
) -> None:
    shared.check_tokens(x, indices, y)
    check_shrink(x, weight, indices, y)


@contract_for(BY_RUN)
def sgmv_shrink(
    x: Shaped[Array, "_ _"],
    weight: Shaped[Array, "..."],
    lora_indices: Shaped[Array, "_"],
    seq_len: Shaped[Array, "_"],
    y: Shaped[Array, "_ _"],
    scale: float,
) -> None:
    shared.check_runs(x, lora_indices, seq_len, y)
    check_shrink(x, weight, lora_indices, y)


@reference_for(BY_TOKEN)
def compute(x: Array, weight: Array, indices: Array, y: Array, scale: float) -> None:
    y.copy_((arithmetic.products(x, weight, indices) * scale).where(indices[:, None] >= 0, y))


@reference_for(BY_RUN)
def compute_by_run(x: Array, weight: Array, lora_indices: Array, seq_len: Array, y: Array, scale: float) -> None:
    compute(x, weight, arithmetic.for_each_token(x, lora_indices, seq_len), y[: x.shape[0]], scale)
