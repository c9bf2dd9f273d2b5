"""Rules that FlashMLA's kernels share."""

from dataclasses import replace

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.vocabulary import Array, contiguous, dtype, on_device, version_in

SOURCE = "source: deepseek-ai/FlashMLA 9241ae3, csrc/api and the kernels; 1408756, csrc/pybind.cpp"
FORKS = SOURCE + "; the wheels of vLLM 0.35.0 and sgl-flash-mla 1.0.0"
VALUE_WIDTH = 512
SGLANG = "sglang.kernels.ops.attention.flash_mla_interface"

WIDTH = Rule(
    "flashmla-width",
    "values are 512 wide, and queries 576 or, in sparse attention, 512",
    hint="join the latent and the rotary part of the query, and pass kv_lora_rank as the value width",
    source=SOURCE,
    messages=(
        "Only head_size_k == 576",
        "Only head_size_v == 576",
        "Only head_size_v == 512",
        "Invalid d_qk",
        "Invalid d_v",
    ),
)
HEADS = Rule(
    "flashmla-sparse-heads",
    "the sparse kernels are built for 64 and 128 query heads",
    hint="under tensor parallelism, pad the heads of q and cut the result",
    source=SOURCE,
    messages=("Unsupported h_q", "params.h_q % B_H == 0", "params.h_q == B_H", "params.h_q % BLOCK_M == 0"),
)
KEY_HEADS = Rule(
    "flashmla-key-heads",
    "sparse attention has one key head",
    hint="view the cache with a head axis of 1, just before its last",
    source=SOURCE,
    messages=("only MQA (i.e. h_kv == 1) is supported", "params.h_kv == 1", "the number of k heads must be 1"),
)
INDICES = Rule(
    "flashmla-indices",
    "indices are int32: (batch, queries, topk) to decode, and (tokens, 1, topk) to prefill",
    hint="pad or cut the indices together with q",
    source=SOURCE,
    messages=(
        "indices must have shape (b, s_q",
        "indices must have shape (s_q, h_kv, topk)",
        "indices must have shape (batch_size, seqlen_q_ori, topk)",
    ),
)
TOPK = Rule(
    "flashmla-topk",
    "the kernels read indices 64 at a time, and need some",
    hint="pad the last axis of the indices with -1, to a multiple of 128",
    source=SOURCE,
    messages=(
        "params.topk % TOPK_BLOCK_SIZE == 0",
        "params.topk % B_TOPK == 0",
        "params.topk % (2*B_TOPK) == 0",
        "mod B_TOPK",
    ),
)
TOPK_LENGTH = Rule(
    "flashmla-topk-length",
    "a count of indices is int32, with an entry for each row of q",
    hint="pad or cut it together with q",
    source=SOURCE,
    messages=("topk_length must have shape", "topk_length must have dtype", "topk_length must be contiguous"),
)
SINK = Rule(
    "flashmla-sink",
    "attn_sink is float32, with an entry for each head of q",
    hint="pad the sinks with -inf where the heads of q are padded",
    source=SOURCE,
    messages=("attn_sink must have shape (h_q)", "attn_sink must have dtype", "attn_sink must be contiguous"),
)
EMPTY = Rule(
    "flashmla-batch-empty",
    "FlashMLA does not take a call without queries",
    hint="skip the call on a rank that has nothing to attend",
    source=SOURCE,
    messages=("batch size must be positive", "Expected b > 0 to be true"),
)
INPUT_DTYPE = replace(
    common.INPUT_DTYPE,
    messages=(
        "q must have dtype ...BFloat16",
        "kv must have dtype ...BFloat16",
        "Sparse FP8 MLA only supports BFloat16",
    ),
)
OUTPUT = replace(common.OUTPUT, messages=("out must have shape (...s_q, h_q, d_v)",))


def names(function: str) -> list[str]:
    """The aliases of `flash_mla.FUNCTION`."""
    modules = [
        "flash_mla.flash_mla_interface",
        "vllm.third_party.flashmla.flash_mla_interface",
        "vllm.v1.attention.ops.flashmla",
    ]
    return [f"{module}.{function}" for module in modules]


def is_later_fork() -> bool:
    """These builds have kernels for further sizes, whose limits are not known."""
    return version_in("vllm", ">0.27.1") or version_in("sgl-flash-mla", ">=1")


def check_sink(attn_sink: Array | None, q: Array) -> None:
    if attn_sink is not None:
        require(dtype(attn_sink) == "float32" and attn_sink.shape == (q.shape[-2],) and contiguous(attn_sink), SINK)
        require(on_device(attn_sink), flash.ON_DEVICE)


def check_topk_length(counts: Array | None, q: Array) -> None:
    if counts is not None:
        require(dtype(counts) == "int32" and counts.shape == (q.shape[0],) and contiguous(counts), TOPK_LENGTH)
        require(on_device(counts), flash.ON_DEVICE)


def check_output(out: Array | None, q: Array, expected_shape: tuple[int, ...]) -> None:
    if out is not None:
        require(out.shape == expected_shape and out.dtype == q.dtype, OUTPUT)
        require(out.stride(-1) == 1, flash.NOT_CONTIGUOUS)
        require(on_device(out), flash.ON_DEVICE)
