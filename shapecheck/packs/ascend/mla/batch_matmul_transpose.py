"""vllm-ascend's `batch_matmul_transpose`. It multiplies each head of (tokens, heads, width) by that head's matrix."""

from jaxtyping import Shaped

from shapecheck import contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import pointers
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.matmul import checks as matmul
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, contiguous, dtype, not_covered, on_device

NAME = "torch.ops._C_ascend.batch_matmul_transpose"


@contract_for(NAME)
def batch_matmul_transpose(
    tensor_a: Shaped[Array, "_ _ _"],
    tensor_b: Shaped[Array, "..."],
    tensor_c: Shaped[Array, "..."],
    format_mode: str | None = None,
    quant_mode: str | None = None,
) -> None:
    require(on_device(tensor_a, tensor_b, tensor_c), ON_NPU)
    require(dtype(tensor_a) in common.HALF, common.INPUT_DTYPE)
    require(tensor_a.dtype == tensor_b.dtype == tensor_c.dtype, common.MIXED_DTYPES)
    require(contiguous(tensor_a) and contiguous(tensor_b) and contiguous(tensor_c), pointers.STRIDED)
    require(1 <= tensor_a.shape[0] <= 1024, pointers.TOKEN_LIMIT)
    if format_mode not in (None, "ND"):
        not_covered("a weight in the NZ format")
    require(tensor_b.ndim == 3, common.RANK, stop=True)
    require(tensor_b.shape[0] == tensor_a.shape[1], matmul.BATCH)
    require(tensor_b.shape[1] == tensor_a.shape[2], matmul.INNER_SIZE)
    require(tensor_c.shape == (tensor_a.shape[0], tensor_a.shape[1], tensor_b.shape[2]), common.OUTPUT)
    if quant_mode is not None:
        skip("quant_mode")


def by_head(x: Array, matrices: Array) -> Array:
    return (x.float().transpose(0, 1) @ matrices.float()).transpose(0, 1).contiguous()


@reference_for(NAME)
def compute(tensor_a: Array, tensor_b: Array, tensor_c: Array) -> None:
    tensor_c.copy_(by_head(tensor_a, tensor_b))
