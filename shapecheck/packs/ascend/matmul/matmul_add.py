"""`torch_npu._npu_matmul_add_fp32`, which adds the product of x's transpose and a weight to an accumulator."""

from jaxtyping import Float, Float32

from shapecheck import contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.matmul.checks import INNER_SIZE
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array


@contract_for("torch_npu._npu_matmul_add_fp32", aliases=["torch.ops.atb._npu_matmul_add_fp32"])
def npu_matmul_add_fp32(x: Float[Array, "..."], weight: Float[Array, "..."], C: Float32[Array, "..."]) -> None:
    require(x.ndim in (2, 3) and x.ndim == weight.ndim, common.RANK, stop=True)
    require(x.shape[:-1] == weight.shape[:-1], INNER_SIZE)
    require(C.shape[-2:] == (x.shape[-1], weight.shape[-1]), common.OUTPUT)
    skip("the dtypes of x and weight")


@reference_for("torch_npu._npu_matmul_add_fp32")
def compute(x: Array, weight: Array, C: Array) -> None:
    C.add_(x.float().mT @ weight.float())
