"""vLLM's `merge_attn_states`, which joins attention over two parts of the keys."""

from jaxtyping import Float32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import merge
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flash_arithmetic import quantised
from shapecheck.vocabulary import Array, contiguous, dtype, itemsize, not_covered, on_device, version_in

DTYPES = ("float32", *common.HALF)
FP8_DTYPES = (flash.FP8, "float8_e4m3fnuz")

_SOURCE = "source: vLLM 0.8.5 to 0.35.0, csrc/attention/merge_attn_states.cu"

SHAPE = Rule(
    "merge-shape",
    "the kernel takes every size from output, and reads both parts with those sizes",
    hint="slice output and both parts to the same tokens, heads and width",
    source=_SOURCE,
)
LSE_SHAPE = Rule(
    "merge-lse-shape",
    "each log-sum-exp is (heads, tokens)",
    hint="FlashInfer returns (tokens, heads): transpose it and make it contiguous",
    source=_SOURCE,
)
LSE_STRIDES = Rule(
    "merge-lse-strided",
    "up to vLLM 0.26.0 the kernel ignores the strides of a log-sum-exp",
    hint="call .contiguous() after transposing or slicing it",
    source=_SOURCE + "; vllm#22003",
)
STRIDES = Rule(
    "merge-strides",
    "the kernel steps by one head stride for both parts and one for output, up to vLLM 0.11.1 by the width",
    hint="call .contiguous() on a part that was cut out of a wider result",
    source=_SOURCE + "; vllm#18807",
    messages=("prefix_output and suffix_output to have matching head strides",),
)
OUTPUT_DTYPE = Rule(
    "merge-output-dtype",
    "output has the dtype of the parts, or is fp8 and comes with output_scale",
    hint="allocate output like suffix_output",
    source=_SOURCE,
    messages=("must match prefix_output dtype", "output_scale is required when output is"),
)
WIDTH = Rule(
    "merge-head-width",
    "the kernel moves 16 bytes at a time",
    hint="pad the heads, or use vLLM's Triton kernel",
    source=_SOURCE,
    messages=("headsize must be multiple of pack_size",),
)
CONTEXT = Rule(
    "merge-context-tokens",
    "the tokens with context are the first rows of output, and each needs a row of the prefix",
    hint="count tokens, not keys, and only those of this call",
    source=_SOURCE,
    messages=("prefix_num_tokens must be <= num_tokens",),
)


def check_strides(part: Array) -> None:
    require(part.stride(2) == 1, STRIDES)
    if version_in("vllm", "<=0.11.1"):
        require(contiguous(part), STRIDES)
    elif part.shape[0] > 1:
        packed_token_stride = part.shape[1] * part.stride(1)
        require(part.stride(0) == packed_token_stride, STRIDES)


def check_lse(lse: Array, output: Array) -> None:
    heads_by_tokens = (output.shape[1], output.shape[0])
    require(lse.shape == heads_by_tokens, LSE_SHAPE)
    if version_in("vllm", "<=0.26.0"):
        require(contiguous(lse), LSE_STRIDES)


def check_merge(
    output: Array,
    prefix_output: Array,
    prefix_lse: Array,
    suffix_output: Array,
    suffix_lse: Array,
    output_lse: Array | None,
    context_tokens: int | None,
    output_scale: Array | None,
) -> None:
    tokens, heads, width = output.shape
    require(on_device(output, prefix_output, suffix_output, output_scale), flash.ON_DEVICE)
    require(on_device(prefix_lse, suffix_lse, output_lse), flash.ON_DEVICE)
    require(suffix_output.shape == output.shape, SHAPE)
    if context_tokens is None:
        require(prefix_output.shape == output.shape, SHAPE)
    else:
        require(prefix_output.shape[1:] == output.shape[1:], SHAPE)
        require(0 <= context_tokens <= tokens and context_tokens <= prefix_output.shape[0], CONTEXT)
    if context_tokens is None or context_tokens > tokens or version_in("vllm", "<=0.26.0"):
        check_lse(prefix_lse, output)
    else:
        require(prefix_lse.shape[0] == heads and prefix_lse.shape[1] >= context_tokens, LSE_SHAPE)
    check_lse(suffix_lse, output)
    if output_lse is not None:
        check_lse(output_lse, output)

    require(prefix_output.dtype == suffix_output.dtype, common.MIXED_DTYPES)
    require(dtype(prefix_output) in DTYPES, common.INPUT_DTYPE)
    if output_scale is None:
        require(dtype(output) == dtype(prefix_output), OUTPUT_DTYPE)
    else:
        require(dtype(output) in FP8_DTYPES, OUTPUT_DTYPE)
    items_per_load = 16 // itemsize(prefix_output)
    require(width % items_per_load == 0, WIDTH)

    check_strides(output)
    check_strides(prefix_output)
    check_strides(suffix_output)
    if tokens * heads > 1 and prefix_output.shape[1:] == suffix_output.shape[1:]:
        require(prefix_output.stride(1) == suffix_output.stride(1), STRIDES)


@contract_for("vllm._custom_ops.merge_attn_states")
def merge_attn_states(
    output: Shaped[Array, "tokens heads width"],
    prefix_output: Shaped[Array, "_ _ _"],
    prefix_lse: Float32[Array, "_ _"],
    suffix_output: Shaped[Array, "_ _ _"],
    suffix_lse: Float32[Array, "_ _"],
    output_lse: Float32[Array, "_ _"] | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Array | None = None,
) -> None:
    context_tokens = prefill_tokens_with_context
    check_merge(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse, context_tokens, output_scale)


@contract_for("vllm.v1.attention.ops.merge_attn_states.merge_attn_states", guarded=False)
def merge_by_platform(
    output: Shaped[Array, "tokens heads width"],
    prefix_output: Shaped[Array, "_ _ _"],
    prefix_lse: Float32[Array, "_ _"],
    suffix_output: Shaped[Array, "_ _ _"],
    suffix_lse: Float32[Array, "_ _"],
    output_lse: Float32[Array, "_ _"] | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Array | None = None,
) -> None:
    """A guard sees the kernel that this function chooses."""
    if prefix_output.shape[2] * itemsize(prefix_output) % 16 != 0:
        not_covered("vLLM merges heads of this width in Triton")
    context_tokens = prefill_tokens_with_context
    check_merge(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse, context_tokens, output_scale)


@contract_for("torch.ops._C.merge_attn_states")
def merge_attn_states_operator(
    output: Shaped[Array, "tokens heads width"],
    output_lse: Float32[Array, "_ _"] | None,
    prefix_output: Shaped[Array, "_ _ _"],
    prefix_lse: Float32[Array, "_ _"],
    suffix_output: Shaped[Array, "_ _ _"],
    suffix_lse: Float32[Array, "_ _"],
    prefill_tokens_with_context: int | None = None,
    output_scale: Array | None = None,
) -> None:
    context_tokens = prefill_tokens_with_context
    check_merge(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse, context_tokens, output_scale)


@reference_for("vllm._custom_ops.merge_attn_states")
@reference_for("torch.ops._C.merge_attn_states")
def compute(
    output: Array,
    prefix_output: Array,
    prefix_lse: Array,
    suffix_output: Array,
    suffix_lse: Array,
    output_lse: Array | None,
    prefill_tokens_with_context: int | None,
    output_scale: Array | None,
) -> None:
    import torch

    both = slice(prefill_tokens_with_context)
    prefix, suffix = (part.masked_fill(part.isposinf(), -torch.inf).T for part in (prefix_lse, suffix_lse))
    out, lse = suffix_output.to(torch.float32, copy=True), suffix_lse.T.clone()
    out[both], lse[both] = merge(prefix_output[both], prefix[both], suffix_output[both], suffix[both])
    output.copy_(out if output_scale is None else quantised(out, output_scale, output.dtype))
    if output_lse is not None:
        output_lse.copy_(lse.T)
