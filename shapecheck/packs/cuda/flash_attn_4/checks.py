"""Rules that every entry point of FlashAttention 4 shares."""

from dataclasses import replace
from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import flash_layouts as layouts
from shapecheck.packs.cuda import gpu
from shapecheck.vocabulary import Array, dtype, each_at_most, integer, itemsize, not_covered, on_device, tensor, unknown

FP8_DTYPES = (flash.FP8, "float8_e5m2")
DTYPES = (*common.HALF, *FP8_DTYPES)
SINK_DTYPES = (*common.HALF, "float32")
WIDE_HEADS = ((192, 128), (256, 256), (512, 512))

SOURCE = "source: Dao-AILab/flash-attention 0251105a, flash_attn/cute/interface.py; vLLM 0.35.0; SGLang 1.0.1"

SCORING = Rule(
    "fa4-softcap-with-score-mod",
    "soft capping is itself a score_mod, and the kernel takes only one",
    hint="apply the cap inside score_mod",
    source=SOURCE,
    messages=("softcap and score_mod cannot be used together",),
)
GATHER = Rule(
    "fa4-gather-indices",
    "gather_kv_indices has a multiple of 128 keys for each token, and needs qv and keys that are not paged",
    hint="pad each token's indices with -1",
    source=SOURCE,
    messages=("gather_kv_indices is only supported with qv", "paged KV + topk sparsity not yet supported together"),
)
MAXIMUM = Rule(
    "fa4-max-length-too-small",
    "FlashAttention 4 chooses its tiles and splits by the maximum, and some of its kernels their grid",
    "warning",
    hint="take the maximum over this very batch, or pass None",
    source=SOURCE,
)
BY_GPU = replace(
    gpu.OPTION,
    messages=(
        "(head_dim, head_dim_v)=... is not supported on SM",
        "FP8 is only supported on SM100",
        "fp8_kv_dequant is an SM90-only forward",
        "only support Blackwell arch with qv",
    ),
)


def dequantises(q: Array, k: Array) -> bool:
    """The engines' copies take a 16-bit query over an fp8 cache, on Hopper."""
    return dtype(q) in common.HALF and dtype(k) in FP8_DTYPES


def leave_without_keys(q: Array | None, k: Array | None) -> None:
    if q is None or k is None:
        not_covered("attention by qv alone has no contract")


def leave_if_given(*modifiers: Any) -> None:
    for modifier in modifiers:
        if modifier is not None:
            not_covered("the masks, biases and schedules that FlashAttention 4 is given have no rules")


def check_gpu(q: Array, v: Array, qv: Array | None) -> None:
    """A GPU that is not named is taken to be a Hopper or a Blackwell."""
    if gpu.is_named() and not gpu.is_named_as(">=9,<12"):
        gpu.check_kernel(gpu.FROM_AMPERE)
        require(unknown("FlashAttention 4's limits on Ampere and SM120 have no rules"), BY_GPU)
    else:
        require(dtype(q) not in FP8_DTYPES or gpu.is_in(gpu.BLACKWELL), BY_GPU)
        require(dtype(q) in FP8_DTYPES or dtype(v) not in FP8_DTYPES or gpu.is_in(gpu.HOPPER), BY_GPU)
        require(qv is None or gpu.is_in(">=10"), BY_GPU)
        widths = (q.shape[-1], v.shape[-1])
        if q.shape[-1] > 128 or v.shape[-1] > 128:
            require(widths in WIDE_HEADS or gpu.is_in(">=10" if widths == (64, 512) else gpu.HOPPER), BY_GPU)


def check_inputs(
    q: Array, k: Array, v: Array, qv: Array | None, sinks: Array | None, softcap: Any, score_mod: Any
) -> None:
    require(k.dtype == v.dtype, flash.MIXED_DTYPES)
    require(dtype(v) in DTYPES, flash.INPUT_DTYPE, stop=True)
    width, value_width, multiple = q.shape[-1], v.shape[-1], 16 // itemsize(v)
    require(width % multiple == 0 and value_width % multiple == 0, flash.HEAD_SIZE)
    if value_width == 512:
        require(width in (64, 512), flash.HEAD_SIZE)
    else:
        require(8 <= width <= 256 and 8 <= value_width <= 256, flash.HEAD_SIZE)
    check_gpu(q, v, qv)
    require(on_device(qv, sinks), flash.ON_DEVICE)
    if sinks is not None:
        require(sinks.shape == (q.shape[-2],) and dtype(sinks) in SINK_DTYPES, flash.SINKS)
    require(score_mod is None or not softcap, SCORING)
    if qv is not None:
        expected_shape = layouts.result_shape(q, v)
        require(qv.shape == expected_shape and qv.dtype == q.dtype, flash.LATENT_QUERY)
        require(value_width == 512, flash.LATENT_QUERY)
        require(not softcap, flash.LATENT_QUERY)


def check_gather(indices: Array | None, qv: Array, page_table: Array | None) -> None:
    if indices is not None:
        require(qv is not None and page_table is None, GATHER, stop=True)
        require(indices.shape[:-1] == qv.shape[:-2] and indices.shape[-1] % 128 == 0, GATHER)
        not_covered("the lengths and indices of a call with gather_kv_indices are not checked")


def check_longest(offsets: Array | None, used: Array | None, longest: Any) -> None:
    if longest is not None and (offsets is not None or used is not None):
        request_lengths = layouts.request_lengths(offsets, used)
        require(each_at_most(request_lengths, integer(longest)), MAXIMUM)


def check_lengths(
    q: Array,
    k: Array,
    cu_seqlens_q: Array | None,
    cu_seqlens_k: Array | None,
    seqused_q: Array | None,
    seqused_k: Array | None,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    page_table: Array | None,
    copies_strided: bool = False,
) -> None:
    if not copies_strided:
        layouts.check_contiguous(cu_seqlens_q)
        layouts.check_contiguous(cu_seqlens_k)
        layouts.check_contiguous(seqused_q)
        layouts.check_contiguous(seqused_k)
    layouts.check_rows(q, cu_seqlens_q, seqused_q)
    layouts.check_keys(k, cu_seqlens_k, seqused_k, page_table)
    check_longest(cu_seqlens_q, seqused_q, max_seqlen_q)
    check_longest(cu_seqlens_k, seqused_k, max_seqlen_k)


def result_dtype(q: Array) -> str:
    return "bfloat16" if dtype(q) in FP8_DTYPES else dtype(q)


def lse_of(q: Array, qv: Array | None) -> Array:
    """With `qv` the heads come last."""
    return tensor(layouts.lse_shape(q) if qv is None else q.shape[:-1], "float32")
