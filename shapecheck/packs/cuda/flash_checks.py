"""Rules that the FlashAttention kernels and their planner share."""

from dataclasses import replace
from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import gpu
from shapecheck.vocabulary import (
    Array,
    contiguous,
    differences,
    dtype,
    each_at_least,
    each_at_most,
    integer,
    lengths,
    non_decreasing,
    on_device,
)

API = "source: vllm-project/flash-attention 617264c1, csrc/flash_attn/flash_api.cpp and hopper/flash_api.cpp"
WRAPPER = "source: vllm-project/flash-attention 617264c1, vllm_flash_attn/flash_attn_interface.py"
KERNELS = "source: vllm-project/flash-attention 617264c1, the kernels; nothing checks it"
FP8 = "float8_e4m3fn"
GRID_LIMIT = 65535

ON_DEVICE = Rule(
    "tensor-on-host",
    "every tensor of this call must be on the GPU",
    hint="pass the device copy, not the one kept for the scheduler",
    source=API + "; vllm#44264",
    messages=(
        "cu_seqlens_q must be on CUDA",
        "cu_seqlens_k must be on CUDA",
        "seqused_k must be on CUDA",
        "seqlens_k must be on CUDA",
        "block_table must be on CUDA",
        "page_table must be on CUDA",
        "descale must be on CUDA",
        "inputs must be on CUDA device",
    ),
)
NOT_CONTIGUOUS = Rule(
    "not-contiguous",
    "the kernel steps through this tensor one element at a time",
    hint="call .contiguous() on it",
    source=API,
    messages=(
        "Input tensor must have contiguous last dimension",
        "Output tensor must have contiguous last dimension",
        "_table must have contiguous last dimension",
        "cache must have contiguous last dimension",
        "cu_seqlens_q must be contiguous",
        "seqlens_k must be contiguous",
        "seqused_k must be contiguous",
        "scheduler_metadata must be contiguous",
    ),
)
ROWS = Rule(
    "offsets-exceed-rows",
    "the kernel would read past the last row",
    hint="slice the tensor to no fewer rows than the offsets cover",
    source=KERNELS,
)
MAX_LENGTH = Rule(
    "max-length-too-small",
    "the kernel sizes its work by the maximum, so a longer request is computed wrongly",
    hint="take the maximum over this very batch",
    source=KERNELS,
)
DECODE_ROWS = Rule(
    "decode-rows-mismatch",
    "grouped-query decode in FlashAttention 2 ignores the offsets and takes row i for request i",
    hint="pad the requests together with the tokens",
    source=API,
)
ALIBI = Rule(
    "alibi-slopes",
    "ALiBi slopes are float32, of shape (heads,) or (batch, heads)",
    hint="pass the slopes of this rank's heads",
    source=API,
    messages=("ALiBi slopes must have dtype fp32",),
)
VALUE_WIDTH = Rule(
    "value-width",
    "only FlashAttention 3 takes values of another width: 97 to 128 with keys of 129 to 192, "
    "or up to 512 with keys up to 64",
    hint="pad the values to the width of the keys, and cut the result",
    source=API,
    messages=("If V headdim is different from Q/K dim",),
)
WINDOW = Rule(
    "window-form",
    "window_size is a pair, (left, right); only vLLM's kernel also takes None",
    hint="a causal window of w tokens is (w - 1, 0)",
    source=WRAPPER,
)
SPLITS = Rule(
    "too-many-splits",
    "FlashAttention 2 combines at most 128 splits, and FlashAttention 3 at most 256",
    hint="lower num_splits, or pass 0 to let the kernel choose",
    source=API,
    messages=("num_splits > 128 not supported", "num_splits > 256 not supported"),
)
FIRST_OFFSET = Rule(
    "offsets-not-from-zero",
    "rows before the first offset are never written",
    "warning",
    hint="offsets begin with a zero: lengths 5, 4 are [0, 5, 9]",
    source=KERNELS,
)
CAUSAL_ROWS = Rule(
    "causal-rows-without-keys",
    "the causal mask is aligned bottom right, so the first rows of this request attend to nothing",
    "warning",
    hint="count the new tokens in the key lengths",
    source=KERNELS,
)
UNSUPPORTED = Rule(
    "unsupported-in-fa-version",
    "this version of FlashAttention does not have the feature",
    hint="ALiBi needs version 2, plans and appending 3, masks and fp8 output 4; sinks, q_v and splits need 3 or 4",
    source=WRAPPER + "; vllm#15231",
    messages=(
        "FA2 does not support",
        "FA3 does not support",
        "FA4 does not support",
        "FA4 path does not support",
        "Alibi is not supported in FA",
        "is only supported by FA4",
        "mask_mod requires FlashAttention 4",
        "Unsupported FA version",
        "Unknown flash attention version",
        "v_descale are only supported for FP8 inputs",
    ),
)
DESCALE = Rule(
    "descale-shape",
    "with fp8 inputs each descale is float32 of shape (batch, key heads)",
    hint="use scale.expand(len(cu_seqlens_q) - 1, key_heads)",
    source=API,
    messages=("descale must have shape (batch_size, num_heads_k)", "descale shape ... != expected"),
)
SINKS = Rule(
    "sink-shape",
    "sinks are contiguous bfloat16, one for each head; vLLM's kernel takes 64 at most, with values as wide as keys",
    hint="pass the sinks of this rank's heads",
    source=API,
    messages=(
        "s_aux must have shape (num_heads)",
        "sinks must have shape (num_heads)",
        "s_aux must be contiguous",
        "learnable_sink must be",
    ),
)
LATENT_QUERY = Rule(
    "latent-query",
    "q_v is a 16-bit query as wide as the values, for keys up to 64 wide and values from 256",
    hint="pass the rope part as q and the latent part as q_v",
    source=API,
    messages=(
        "q_v is only supported for head_size",
        "q_v is only supported for hdim_v",
        "q_v is only supported for fp16 and bf16",
        "q_v must have the same dtype as query",
        "q_v must have shape",
        "not yet supported with qv",
    ),
)
GRID = Rule(
    "flash-grid-limit",
    "FlashAttention 2 launches a block for each request and head, on grid axes that end at 65535",
    hint="the heads are the last axis but one; cut a larger batch into several calls",
    source="source: Dao-AILab/flash-attention 0251105a, flash_fwd_launch_template.h; flash-attention#1812",
)

# Rules of all vendors, with what FlashAttention prints for them.
GPU = replace(
    gpu.KERNEL,
    messages=("FlashAttention only supports Ampere GPUs or newer", "FA... is only supported on devices with compute"),
)
INPUT_DTYPE = replace(
    common.INPUT_DTYPE,
    messages=(
        "FlashAttention only support fp16 and bf16 data type",
        "FlashAttention only supports fp16, bf16, and fp8_e4m3 data type",
        "HeaddimV > 256 requires fp16 and bf16",
        "inputs must be float16, bfloat16, fp8 e4m3fn, or fp8 e5m2",
    ),
)
MIXED_DTYPES = replace(
    common.MIXED_DTYPES,
    messages=(
        "query and key must have the same dtype",
        "query and value must have the same dtype",
        "q, k, v, and qv must have the same dtype",
        "rotary_cos must have the same dtype as query",
    ),
)
HEAD_GROUPS = replace(
    common.HEAD_GROUPS,
    messages=(
        "Number of heads in key/value must divide number of heads in query",
        "num_head must be divisible by num_head_kv",
    ),
)
HEAD_SIZE = replace(
    common.HEAD_SIZE,
    messages=(
        "FlashAttention forward only supports head dimension at most",
        "head_size should be a multiple of",
        "head_size_v should be a multiple of",
        "must have a head_size that is a multiple of 8",
        "head_dim and head_dim_v must be between 8 and",
    ),
)
HEAD_WIDTH = replace(common.HEAD_WIDTH, messages=("k must have shape (... num_heads_k, head_size)",))
KEY_VALUE = replace(common.KEY_VALUE, messages=("v must have shape (... num_heads_k, head_size",))
LENGTH_COUNT = replace(
    common.LENGTH_COUNT,
    messages=(
        "seqused_k must have shape (batch_size",
        "seqused_q must have shape (batch_size",
        "seqlens_k must have shape (batch_size)",
        "cu_seqlens_k must have shape (batch_size + 1",
    ),
)
TABLE_ROWS = replace(
    common.TABLE_ROWS, messages=("block_table must have shape (batch_size", "batch_size must be equal to batch_size_k")
)
BLOCK_SIZE = replace(common.BLOCK_SIZE, messages=("Paged KV cache block size must be divisible by 16",))
OUTPUT = replace(
    common.OUTPUT,
    messages=("out must have shape (... num_heads, head_size", "Output must have the same dtype as inputs"),
)


def check_heads(q: Array, k: Array, v: Array) -> None:
    head_axis = -2
    require(k.shape[-1] == q.shape[-1], HEAD_WIDTH)
    require(k.shape[:-1] == v.shape[:-1], KEY_VALUE)
    require(q.shape[head_axis] % k.shape[head_axis] == 0, HEAD_GROUPS)


def check_version_3_widths(q: Array, v: Array) -> None:
    width, value_width = q.shape[-1], v.shape[-1]
    multiple = 16 if dtype(q) == FP8 else 8
    require(width <= 256 and width % multiple == 0 and value_width % multiple == 0, HEAD_SIZE)
    if value_width != width:
        require((128 < width <= 192 and 96 < value_width <= 128) or (width <= 64 and value_width <= 512), VALUE_WIDTH)
        if value_width > 256:
            require(dtype(q) in common.HALF, INPUT_DTYPE)


def check_grid(q: Array, batch: int) -> None:
    head_axis = -2
    require(q.shape[head_axis] <= GRID_LIMIT, GRID)
    require(batch <= GRID_LIMIT, GRID)


def check_descale(descale: Array | None, batch: int, kv_heads: int) -> None:
    if descale is not None:
        require(dtype(descale) == "float32" and descale.shape == (batch, kv_heads), DESCALE)


def check_descales(q_descale: Array, k_descale: Array, v_descale: Array, batch: int, kv_heads: int) -> None:
    require(on_device(q_descale, k_descale, v_descale), ON_DEVICE)
    check_descale(q_descale, batch, kv_heads)
    check_descale(k_descale, batch, kv_heads)
    check_descale(v_descale, batch, kv_heads)


def check_offsets(offsets: Array) -> None:
    ends = lengths(offsets)
    require(ends[0] >= 0, common.NEGATIVE_LENGTH)
    require(non_decreasing(ends), common.NOT_CUMULATIVE)


def check_ends(array: Array, ends: list[int], longest: Any) -> None:
    check_offsets(ends)
    require(ends[-1] <= array.shape[0], ROWS)
    request_lengths = differences(ends)
    require(each_at_most(request_lengths, integer(longest)), MAX_LENGTH)


def check_packed(array: Array, offsets: Array, longest: Any) -> None:
    """Rows past the last offset are allowed: that is how vLLM pads for CUDA graphs."""
    require(contiguous(offsets), NOT_CONTIGUOUS)
    check_ends(array, lengths(offsets), longest)


def check_used_keys(used: Array, longest: Any) -> None:
    key_lengths = lengths(used)
    require(each_at_least(key_lengths, 0), common.NEGATIVE_LENGTH)
    require(each_at_most(key_lengths, integer(longest)), MAX_LENGTH)


def check_table(k: Array, block_table: Array, key_lengths: list[int], batch: int) -> None:
    require(block_table.shape[0] == batch, TABLE_ROWS)
    require(block_table.stride(-1) == 1, NOT_CONTIGUOUS)
    common.check_blocks(block_table, key_lengths, k.shape[1], k.shape[0])


def check_alibi(alibi_slopes: Array, batch: int, heads: int) -> None:
    require(dtype(alibi_slopes) == "float32", ALIBI)
    allowed_shapes = ((heads,), (batch, heads))
    require(alibi_slopes.shape in allowed_shapes, ALIBI)


def check_decode_rows(
    q: Array, k: Array, cu_seqlens_q: Array, max_seqlen_q: Any, window_size: Any, dropout_p: float
) -> None:
    """For FlashAttention 2 without ALiBi."""
    unwindowed = window_size is None or (window_size[0] < 0 and window_size[1] < 0)
    if q.shape[1] > k.shape[-2] and unwindowed and dropout_p == 0 and integer(max_seqlen_q) == 1:
        require(q.shape[0] == len(cu_seqlens_q) - 1, DECODE_ROWS)


def check_advice(cu_seqlens_q: Array, key_lengths: list[int], causal: bool) -> None:
    ends = lengths(cu_seqlens_q)
    require(ends[0] == 0, FIRST_OFFSET)
    if causal:
        query_lengths = differences(ends)
        if each_at_least(key_lengths, 1):
            require(each_at_most(query_lengths, key_lengths), CAUSAL_ROWS)
        else:
            require(
                all(keys == 0 or rows <= keys for rows, keys in zip(query_lengths, key_lengths, strict=False)),
                CAUSAL_ROWS,
            )


def window_of(
    window_size: Any, causal: bool, max_seqlen_q: int, max_seqlen_k: int, keeps_causal: bool
) -> tuple[int, int]:
    """The window as the kernel applies it: -1 for no bound, and (-1, 0) for causal."""
    left, right = (-1, -1) if window_size is None else window_size
    left = -1 if left >= max_seqlen_k - 1 else left
    right = -1 if right >= max_seqlen_q - 1 else right
    # Any negative bound is no bound, but only -1 lets a single row drop the causal mask.
    single_row = max_seqlen_q == 1 and left == -1 and right == -1 and not keeps_causal
    left, right = -1 if left < 0 else left, -1 if right < 0 else right
    return (left, 0 if causal and not single_row else right)
