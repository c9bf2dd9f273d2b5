"""vLLM's `rms_norm`, and `fused_add_rms_norm`, which first adds to the residual. Both write in place."""

from dataclasses import replace

from jaxtyping import Float

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import layers
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.vllm.reshape_and_cache import DTYPES
from shapecheck.vocabulary import Array, contiguous, dtype, on_device, version_in

_SOURCE = "source: vLLM 0f25e050, csrc/libtorch_stable/layernorm_kernels.cu"

ROWS = Rule(
    "norm-rows-uneven",
    "the kernel steps from each row to the next by the stride of the last axis but one",
    hint="pass a contiguous copy, and read the result from it",
    source=_SOURCE,
)
EMPTY = Rule(
    "launch-without-tokens",
    "the kernel is launched with a block for each token, and CUDA refuses a launch with none",
    "warning",
    hint="skip the call when the batch is empty",
    source=_SOURCE + " and pos_encoding_kernels.cu",
)
RANK = replace(common.RANK, messages=("Expects rank 2, 3 or 4 tensors but got unsupported rank",))
WEIGHT = replace(layers.NORM_WEIGHT, messages=("rms_norm weight must be 1D or 2D",))


def check_input(input: Array, weight: Array | None) -> None:
    require(on_device(input, weight), flash.ON_DEVICE)
    require(dtype(input) in DTYPES, common.INPUT_DTYPE)
    require(input.numel() > 0, EMPTY)
    if weight is not None:
        require(weight.dtype == input.dtype, common.MIXED_DTYPES)
        require(contiguous(weight), flash.NOT_CONTIGUOUS)


def check_norm(out: Array, input: Array, weight: Array | None) -> None:
    """A weight with two axes has a row for each entry of the input's first."""
    check_input(input, weight)
    require(on_device(out), flash.ON_DEVICE)
    require(out.numel() == input.numel() and out.dtype == input.dtype, common.OUTPUT)
    require(contiguous(out), flash.NOT_CONTIGUOUS)
    if version_in("vllm", "<0.9"):  # vllm#17735
        require(contiguous(input), flash.NOT_CONTIGUOUS)
    if not version_in("vllm", "<0.12"):
        require(2 <= input.ndim <= 4, RANK, stop=True)
    if weight is not None:
        require(weight.ndim in (1, 2) and weight.shape[-1] == input.shape[-1], WEIGHT, stop=True)
        require(weight.ndim == 1 or weight.shape[0] == input.shape[0], WEIGHT)


@contract_for("torch.ops._C.rms_norm")
def rms_norm(
    result: Float[Array, "..."], input: Float[Array, "..."], weight: Float[Array, "..."] | None, epsilon: float
) -> None:
    check_norm(result, input, weight)


@contract_for("vllm._custom_ops.rms_norm")
def wrapper(
    out: Float[Array, "..."], input: Float[Array, "..."], weight: Float[Array, "..."] | None, epsilon: float
) -> None:
    check_norm(out, input, weight)


@reference_for("torch.ops._C.rms_norm")
def compute(result: Array, input: Array, weight: Array | None, epsilon: float) -> None:
    normed = layers.rms_norm(input.float(), None, epsilon)[0]
    if weight is not None:
        normed = normed * (weight if weight.ndim == 1 else weight.view(len(weight), *[1] * (input.ndim - 2), -1))
    result.copy_(normed.reshape(result.shape))


@reference_for("vllm._custom_ops.rms_norm")
def compute_wrapper(out: Array, input: Array, weight: Array | None, epsilon: float) -> None:
    compute(out, input, weight, epsilon)


def check_rows(x: Array) -> None:
    require(x.stride(-1) == 1, flash.NOT_CONTIGUOUS)
    rows = 1
    for axis in range(x.ndim - 2, 0, -1):
        rows = rows * x.shape[axis]
        require(x.shape[axis - 1] == 1 or x.stride(axis - 1) == rows * x.stride(-2), ROWS)


@contract_for("torch.ops._C.fused_add_rms_norm", aliases=["vllm._custom_ops.fused_add_rms_norm"])
def fused_add_rms_norm(
    input: Float[Array, "..."], residual: Float[Array, "..."], weight: Float[Array, "..."] | None, epsilon: float
) -> None:
    check_input(input, weight)
    require(on_device(residual), flash.ON_DEVICE)
    require(residual.dtype == input.dtype, common.MIXED_DTYPES)
    require(residual.numel() == input.numel(), layers.RESIDUAL)
    if weight is not None:
        require(weight.numel() == input.shape[-1], WEIGHT)
    if version_in("vllm", "<0.10"):
        require(contiguous(input), flash.NOT_CONTIGUOUS)
    else:
        require(input.ndim >= 2, RANK, stop=True)
        check_rows(input)
    if version_in("vllm", "<0.26"):  # vllm#49750
        require(contiguous(residual), flash.NOT_CONTIGUOUS)
    else:
        require(residual.ndim >= 2, RANK, stop=True)
        require(residual.shape[-1] == input.shape[-1], layers.RESIDUAL)
        check_rows(residual)


@reference_for("torch.ops._C.fused_add_rms_norm")
def compute_fused(input: Array, residual: Array, weight: Array | None, epsilon: float) -> None:
    compute(input, residual.add_(input.reshape(residual.shape)), None if weight is None else weight.flatten(), epsilon)
