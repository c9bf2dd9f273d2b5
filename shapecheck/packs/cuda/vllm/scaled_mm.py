"""vLLM's `cutlass_scaled_mm`, a product of 8-bit matrices. The Python function sends odd sizes to Triton."""

from typing import Any

from jaxtyping import Float, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.vocabulary import Array, contiguous, dtype, not_covered, on_device, tensor, version_in

OPERATOR, WRAPPER = "torch.ops._C.cutlass_scaled_mm", "vllm._custom_ops.cutlass_scaled_mm"
BLOCK = 128

_ENTRY = "source: vLLM 0f471a30, csrc/libtorch_stable/quantization/w8a8/cutlass/scaled_mm_entry.cu"
_HELPER = "source: vLLM 0f17ee06, csrc/libtorch_stable/quantization/w8a8/cutlass/c3x/scaled_mm_helper.hpp"
_PYTHON = "source: vLLM 0.35.0, vllm/_custom_ops.py and triton_scaled_mm.py"

INNER = Rule(
    "scaled-mm-inner-mismatch",
    "b has a row for each column of a",
    hint="pass the weight transposed, as weight.t(), and shard both alike",
    source=_ENTRY,
    messages=("Expected c.size(0) == a.size(0) && a.size(1) == b.size(0)",),
)
OPERANDS = Rule(
    "scaled-mm-dtype",
    "a and b are float8_e4m3fn or int8, and the result is float16 or bfloat16; scales for blocks need float8_e4m3fn",
    hint="quantise both operands to one format, and ask for the model's 16-bit dtype",
    source=_HELPER,
    messages=("assert out_dtype is torch.bfloat16 or out_dtype is torch.float16",),
)
LAYOUT = Rule(
    "scaled-mm-layout",
    "a and the result are stored by rows, and b by columns",
    hint="pass weight.t() of a contiguous weight, without .contiguous() after it",
    source=_ENTRY,
    messages=("Expected b.stride(0) == 1", "Expected a.stride(1) == 1 && c.stride(1) == 1"),
)
ALIGNMENT = Rule(
    "scaled-mm-alignment",
    "both sides of b, its columns' stride and the result's rows' stride are multiples of 16",
    hint="pad the weight, or use a tensor-parallel size that leaves multiples of 16",
    source=_ENTRY,
    messages=("Expected c.stride(0) % 16 == 0 && b.stride(1) % 16 == 0", "b.shape[0] % 16 == 0 and b.shape[1] % 16"),
)
PACKED = Rule(
    "scaled-mm-not-packed",
    "on Hopper and later the kernel takes strides from the shapes: it misreads a slice, or in vLLM 0.35 refuses it",
    "warning",
    hint="pass a packed copy",
    source="source: the messages in the wheel of vLLM 0.35.0; vllm#55534",
    messages=("CUTLASS 3.x scaled_mm requires packed operands",),
)
SCALES = Rule(
    "scaled-mm-scales",
    "scales are float32: one, or one for each row of a and column of b, or one for each 1x128 of a and 128x128 of b",
    hint="slice and shard the scales as their operands; transpose a weight's block scales with it",
    source=_HELPER,
    messages=(
        "a_scale_group_shape must be [1, 128]",
        "b_scale_group_shape must be [128, 128]",
        "scale must be 2d tensor",
        "Expected a_scales.numel() == 1 || a_scales.numel() == a.size(0)",
        "Expected b_scales.numel() == 1 || b_scales.numel() == b.size(1)",
        "assert scale_b.shape[1] == 1",
    ),
)
SCALE_LAYOUT = Rule(
    "scaled-mm-scale-layout",
    "the kernel ignores the strides of a's block scales, and reads them by columns",
    "warning",
    hint="quantise with column_major_scales=True",
    source="inferred: vLLM 0.35.0's callers all ask for that layout",
)
BIAS = Rule(
    "scaled-mm-bias",
    "a bias is flat, with the result's dtype and an entry for each column of b; scales for blocks allow none",
    hint="cast and shard the bias as the result, or add it afterwards",
    source=_ENTRY,
    messages=("Bias not yet supported blockwise scaled_mm", "currently bias dtype must match output dtype"),
)
VIEW = Rule(
    "scaled-mm-rows-uneven",
    "the leading axes of a are viewed as one",
    hint="call .contiguous() on a",
    source=_PYTHON,
)


def blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def check_product(a: Array, b: Array, bias: Array | None, out_dtype: str) -> None:
    require(on_device(a, b, bias), flash.ON_DEVICE)
    require(a.shape[-1] == b.shape[0], INNER, stop=True)
    require(a.dtype == b.dtype, common.MIXED_DTYPES)
    if bias is not None:
        require(bias.numel() == b.shape[1] and dtype(bias) == out_dtype, BIAS)


def check_cutlass(a: Array, rows: int, b: Array, scale_a: Array, scale_b: Array, bias: Array | None) -> None:
    require(dtype(a) in (flash.FP8, "int8"), OPERANDS)
    require(a.stride(-1) == 1, LAYOUT)
    require(b.stride(0) == 1, LAYOUT, stop=True)
    require(b.shape[0] % 16 == 0 and b.shape[1] % 16 == 0 and b.stride(1) % 16 == 0, ALIGNMENT)
    if not gpu.is_named_as("<9"):
        require(contiguous(a), PACKED)
        require(b.stride(1) == b.shape[0], PACKED)
    require(on_device(scale_a, scale_b), flash.ON_DEVICE)
    require(dtype(scale_a) == "float32" and dtype(scale_b) == "float32", SCALES)
    if bias is not None:
        require(bias.ndim == 1, BIAS)
        require(contiguous(bias), flash.NOT_CONTIGUOUS)
    if scale_a.numel() in (1, rows) and scale_b.numel() in (1, b.shape[1]):
        require(contiguous(scale_a), flash.NOT_CONTIGUOUS)
        require(contiguous(scale_b), flash.NOT_CONTIGUOUS)
        return
    blocks_of_a, blocks_of_b = (rows, blocks(b.shape[0])), (blocks(b.shape[0]), blocks(b.shape[1]))
    require(scale_a.numel() in (1, rows) or scale_a.shape == blocks_of_a, SCALES, stop=True)
    require(scale_b.numel() in (1, b.shape[1]) or scale_b.shape == blocks_of_b, SCALES, stop=True)
    require(scale_a.shape == blocks_of_a and scale_b.shape == blocks_of_b, SCALES, stop=True)
    require(dtype(a) == flash.FP8, OPERANDS)
    require(bias is None, BIAS)
    require(rows == 1 or scale_a.stride(0) == 1, SCALE_LAYOUT)


def check_triton(a: Array, rows: int, b: Array, scale_a: Array, scale_b: Array) -> None:
    require(not version_in("vllm", "<0.9") or b.shape[0] % 16 + b.shape[1] % 16 == 0, ALIGNMENT)
    require(a.stride(-1) == 1 or (a.ndim == 2 and a.stride(0) == 1), LAYOUT)
    require(b.stride(0) == 1 or b.stride(1) == 1, LAYOUT)
    require(scale_a.dtype == scale_b.dtype, SCALES)
    require(scale_a.numel() in (1, rows) and (scale_a.ndim < 2 or scale_a.shape[1] == 1), SCALES)
    require(scale_b.numel() in (1, b.shape[1]) and (scale_b.ndim < 2 or scale_b.shape[1] == 1), SCALES)


@contract_for(OPERATOR)
def operator(
    out: Shaped[Array, "_ _"],
    a: Shaped[Array, "_ _"],
    b: Shaped[Array, "_ _"],
    a_scales: Float[Array, "..."],
    b_scales: Float[Array, "..."],
    bias: Array | None = None,
) -> None:
    require(dtype(out) in common.HALF, OPERANDS)
    check_product(a, b, bias, dtype(out))
    require(on_device(out), flash.ON_DEVICE)
    require(out.shape == (a.shape[0], b.shape[1]), common.OUTPUT)
    require(out.stride(1) == 1, LAYOUT)
    require(out.stride(0) % 16 == 0, ALIGNMENT)
    if not gpu.is_named_as("<9"):
        require(contiguous(out), PACKED)
    check_cutlass(a, a.shape[0], b, a_scales, b_scales, bias)


@contract_for(WRAPPER)
def cutlass_scaled_mm(
    a: Shaped[Array, "... _"],
    b: Shaped[Array, "_ _"],
    scale_a: Float[Array, "..."],
    scale_b: Float[Array, "..."],
    out_dtype: Any,
    bias: Array | None = None,
) -> Array:
    require(dtype(out_dtype) in common.HALF, OPERANDS)
    check_product(a, b, bias, dtype(out_dtype))
    rows = a.numel() // a.shape[-1]
    if a.ndim == 3:
        require(a.shape[0] == 1 or a.shape[1] == 1 or a.stride(0) == a.shape[1] * a.stride(1), VIEW, stop=True)
    if dtype(a) == "float8_e4m3fnuz":
        not_covered("ROCm's product has no contract")
    if b.shape[0] % 16 == 0 and b.shape[1] % 16 == 0:
        check_cutlass(a, rows, b, scale_a, scale_b, bias)
    else:
        check_triton(a, rows, b, scale_a, scale_b)
    if a.ndim > 3 and not contiguous(a):
        not_covered("the strides of more than three axes have no contract")
    return tensor((*a.shape[:-1], b.shape[1]), out_dtype)


@reference_for(OPERATOR)
def compute(out: Array, a: Array, b: Array, a_scales: Array, b_scales: Array, bias: Array | None) -> None:
    if a_scales.numel() in (1, len(a)) and b_scales.numel() in (1, b.shape[1]):
        left, right = a_scales.reshape(-1, 1), b_scales.reshape(1, -1)
    else:
        left = a_scales.repeat_interleave(BLOCK, 1)[:, : len(b)]
        right = b_scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(b), : b.shape[1]]
    out.copy_((a.float() * left) @ (b.float() * right) + (0 if bias is None else bias))


@reference_for(WRAPPER)
def compute_wrapper(a: Array, b: Array, scale_a: Array, scale_b: Array, out_dtype: Any, bias: Array | None) -> Array:
    out = a.new_empty((*a.shape[:-1], b.shape[1]), dtype=out_dtype)
    compute(out.view(-1, b.shape[1]), a.reshape(-1, len(b)), b, scale_a, scale_b, bias)
    return out
