"""`torch_npu.npu_mm_reduce_scatter_base`. The ranks' products are summed, and each keeps its share of the rows."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.collective import ranks
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.matmul import checks as matmul
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import formats
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, dtype, on_device, tensor

NAME = "torch_npu.npu_mm_reduce_scatter_base"

_WRAPPER = "source: Ascend/op-plugin 517f2e7, MatmulReduceScatterBaseKernelNpuOpApi.cpp"
_DOC = "doc: Ascend/op-plugin 517f2e7, torch_npu-npu_mm_reduce_scatter_base.md"

RANKS = Rule(
    "reduce-scatter-ranks",
    "the kernel runs on 2, 4, 8, 16 or 32 ranks, and on A2 on at most 8",
    hint="multiply and reduce-scatter in two steps",
    source=f"{_WRAPPER} and its manual",
)
ROWS = Rule(
    "reduce-scatter-rows",
    "the rows are shared out evenly among the ranks",
    hint="pad the tokens to a multiple of world_size",
    source=_WRAPPER,
)
OPTION = Rule(
    "reduce-scatter-option",
    'the kernel only sums, with comm_turn=0; int8 operands need x2_scale and comm_mode="aiv"',
    hint="multiply and reduce-scatter in two steps",
    source=_DOC,
)
INNER_SIZE = Rule(
    "reduce-scatter-inner-size",
    "the kernel is documented for sums over 256 to 65,534 elements",
    "warning",
    hint="multiply and reduce-scatter in two steps",
    source=_DOC,
)


def result_dtype(x: Array, x2_scale: Array | None, output_dtype: Any) -> str:
    if x2_scale is None:
        return dtype(x)
    if dtype(x2_scale) == "int64":
        return "float16"
    return "bfloat16" if output_dtype is None else dtype(output_dtype)


@contract_for(NAME, aliases=["torch.ops.npu.npu_mm_reduce_scatter_base"])
def npu_mm_reduce_scatter_base(
    self: Shaped[Array, "_ _"],
    x2: Shaped[Array, "_ _"],
    hcom: str,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Array | None = None,
    x1_scale: Array | None = None,
    x2_scale: Array | None = None,
    comm_turn: int = 0,
    output_dtype: Any = None,
    comm_mode: str | None = None,
) -> Array:
    require(on_device(self, x2, bias, x1_scale, x2_scale), ON_NPU)
    require(world_size in ((2, 4, 8) if chip() == "A2" else (2, 4, 8, 16, 32)), RANKS, stop=True)
    require(self.shape[0] % world_size == 0, ROWS)
    require(self.shape[1] == x2.shape[0], matmul.INNER_SIZE)
    require(256 <= self.shape[1] < 65535, INNER_SIZE)
    require(dtype(self) in (*common.HALF, "int8"), common.INPUT_DTYPE)
    require(self.dtype == x2.dtype, common.MIXED_DTYPES)
    require(reduce_op == "sum" and comm_turn == 0, OPTION)
    if dtype(self) == "int8":
        require(x2_scale is not None and comm_mode == "aiv", OPTION)
    if x1_scale is not None:
        require(x1_scale.numel() == self.shape[0], matmul.SCALE_SHAPE)
        require(dtype(x1_scale) == "float32", matmul.QUANT_DTYPE)
    if x2_scale is not None:
        require(x2_scale.numel() == x2.shape[1], matmul.SCALE_SHAPE)
        require(dtype(x2_scale) in ("float32", "int64"), matmul.QUANT_DTYPE)
    if bias is not None:
        skip("bias")
    return tensor((self.shape[0] // world_size, x2.shape[1]), result_dtype(self, x2_scale, output_dtype))


@reference_for(NAME, ignored=["comm_mode"])
def compute(
    self: Array,
    x2: Array,
    hcom: str,
    world_size: int,
    x1_scale: Array | None,
    x2_scale: Array | None,
    output_dtype: Any,
) -> Array:
    import torch

    product = self.float() @ x2.float()
    if x1_scale is not None:
        product = product * x1_scale.reshape(-1, 1)
    if x2_scale is not None:
        product = product * formats.factors(x2_scale).flatten()
    if torch.compiler.is_compiling():  # A rank that is being compiled must not wait for the others.
        share = product.new_empty(product.shape[0] // world_size, product.shape[1])
    else:
        share = ranks.own_share(ranks.group_named(hcom, world_size), product)
    return formats.cast(share, result_dtype(self, x2_scale, output_dtype))
