"""`torch_npu.npu_convert_weight_to_int4pack`. An int32 weight holds int4 values, and a float32 one float4 values."""

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.quant import checks, formats
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, contiguous, dtype, on_device, tensor

UNPACKED = Rule(
    "weight-not-packable",
    "the weight to pack is a contiguous int32 tensor that is not empty, or on Ascend 950 a float32 one",
    hint="call weight.int().contiguous()",
    source="source: Ascend/op-plugin 517f2e7, ConvertWeightToINT4PackKernelNpuOpApi.cpp",
)


@contract_for("torch_npu.npu_convert_weight_to_int4pack", aliases=["torch.ops.npu.npu_convert_weight_to_int4pack"])
def npu_convert_weight_to_int4pack(weight: Shaped[Array, "..."], inner_k_tiles: int = 0) -> Array:
    require(on_device(weight), ON_NPU)
    require(weight.ndim in (2, 3), common.RANK, stop=True)
    require(dtype(weight) in ("int32", "float32") and weight.numel() > 0, UNPACKED, stop=True)
    if dtype(weight) == "int32":
        # A float32 weight comes from a cast to the NZ format, which hides whether it is contiguous.
        require(contiguous(weight), UNPACKED)
    if chip() in ("A2", "A3", "310P"):
        require(dtype(weight) == "int32", UNPACKED)
        require(weight.ndim == 2, common.RANK)
    require(weight.shape[-1] % 8 == 0, checks.PACKING, stop=True)
    if inner_k_tiles != 0:
        skip("inner_k_tiles")
    return tensor((*weight.shape[:-1], weight.shape[-1] // 8), weight.dtype)


@reference_for("torch_npu.npu_convert_weight_to_int4pack", ignored=["inner_k_tiles"])
def compute(weight: Array) -> Array:
    codes = formats.fp4_codes(weight) if weight.is_floating_point() else weight
    return formats.pack(codes, "int32").contiguous().view(weight.dtype)
