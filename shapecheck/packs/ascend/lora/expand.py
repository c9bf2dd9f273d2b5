"""vllm-ascend's `bgmv_expand` and `sgmv_expand`. They add to a slice of y's columns, and return y."""

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import pointers
from shapecheck.packs.ascend.lora import arithmetic
from shapecheck.packs.ascend.lora import checks as shared
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, dtype, tensor

BY_TOKEN, BY_RUN = "torch.ops._C_ascend.bgmv_expand", "torch.ops._C_ascend.sgmv_expand"

RANK = Rule(
    "lora-unsupported-rank",
    "the kernel sums only over a rank of 8, 16, 32 or 64, and does not check it",
    hint="round max_lora_rank up to one of these, or use torch's LoRA operators",
    source=shared.KERNELS,
)
SLICE = Rule(
    "lora-slice",
    "the slice lies within the columns of y, and is at least as wide as the rank",
    hint="under tensor parallelism, pass this rank's offset and size",
    source=shared.BINDING,
    messages=(
        "slice offset should be no smaller than 0",
        "slice_size + slice_offset should be smaller than",
        "hidden in should be smaller than hidden out",
    ),
)


def check_expand(x: Array, weight: Array, indices: Array, y: Array, slice_offset: int, slice_size: int) -> None:
    require(dtype(y) in common.HALF, common.INPUT_DTYPE)
    require(weight.dtype == y.dtype and dtype(x) == "float32", pointers.REINTERPRETED)
    require(x.shape[1] in (8, 16, 32, 64), RANK)
    require(slice_offset >= 0 and slice_offset + slice_size <= y.shape[1] and slice_size >= x.shape[1], SLICE)
    require(slice_size % 16 == 0, shared.UNALIGNED)
    shared.check_operands(x, weight, indices, y, slice_size)


@contract_for(BY_TOKEN)
def bgmv_expand(
    x: Shaped[Array, "_ _"],
    weight: Shaped[Array, "..."],
    indices: Shaped[Array, "_"],
    y: Shaped[Array, "_ _"],
    slice_offset: int,
    slice_size: int,
) -> Array:
    shared.check_tokens(x, indices, y)
    check_expand(x, weight, indices, y, slice_offset, slice_size)
    return tensor(y.shape, y.dtype)


@contract_for(BY_RUN)
def sgmv_expand(
    x: Shaped[Array, "_ _"],
    weight: Shaped[Array, "..."],
    lora_indices: Shaped[Array, "_"],
    seq_len: Shaped[Array, "_"],
    y: Shaped[Array, "_ _"],
    slice_offset: int,
    slice_size: int,
) -> Array:
    shared.check_runs(x, lora_indices, seq_len, y)
    check_expand(x, weight, lora_indices, y, slice_offset, slice_size)
    return tensor(y.shape, y.dtype)


@reference_for(BY_TOKEN, outputs=["y"])
def compute(x: Array, weight: Array, indices: Array, y: Array, slice_offset: int, slice_size: int) -> Array:
    added = arithmetic.products(x, weight, indices).where(indices[:, None] >= 0, 0)
    y[: x.shape[0], slice_offset : slice_offset + slice_size].add_(added)
    return y


@reference_for(BY_RUN, outputs=["y"])
def compute_by_run(
    x: Array, weight: Array, lora_indices: Array, seq_len: Array, y: Array, slice_offset: int, slice_size: int
) -> Array:
    return compute(x, weight, arithmetic.for_each_token(x, lora_indices, seq_len), y, slice_offset, slice_size)
