"""What SGLang's entry points to FlashAttention share."""

from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import flash_layouts as layouts
from shapecheck.packs.cuda.flash_attn_4 import checks as fa4
from shapecheck.vocabulary import Array, dtype, not_covered, tensor

OPS = "sglang.kernels.ops.attention"

IGNORED = Rule(
    "fa3-argument-ignored",
    "SGLang's wrapper accepts this argument, but does not pass it to FlashAttention 3",
    "warning",
    hint="pass ver=4; for a page table under version 3, call flash_attn_with_kvcache",
    source="source: sglang-kernel 0.4.10, sgl_kernel/flash_attn.py; SGLang 1.0.1, flash_attention.py",
)


def version_3_names(function: str) -> list[str]:
    """The aliases of `sgl_kernel.flash_attn.FUNCTION`. Those without `ver` are version 3."""
    modules = ["sgl_fa3", f"{OPS}.flash_attention", f"{OPS}.flash_attention_v3", "sglang.jit_kernel.flash_attention"]
    return [f"{module}.{function}" for module in modules]


def check_nothing_ignored(score_mod: Any, rel_bias: Array, sfq: Array, sfk: Array, sfv: Array) -> None:
    require(score_mod is None and rel_bias is None, IGNORED)
    require(sfq is None and sfk is None and sfv is None, IGNORED)


def check_version_4(
    q: Array,
    k: Array,
    v: Array,
    qv: Array | None,
    cu_seqlens_q: Array | None,
    cu_seqlens_k: Array | None,
    seqused_q: Array | None,
    seqused_k: Array | None,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    page_table: Array | None,
    sfq: Array | None,
    sfv: Array | None,
) -> None:
    fa4.leave_without_keys(q, k)
    layouts.check_shapes(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, page_table)
    fa4.check_lengths(
        q,
        k,
        cu_seqlens_q,
        cu_seqlens_k,
        seqused_q,
        seqused_k,
        max_seqlen_q,
        max_seqlen_k,
        page_table,
        copies_strided=True,
    )
    if sfq is not None or sfv is not None:
        not_covered("the dtypes and scales of block-scaled inputs are not checked")
    if qv is not None or not fa4.dequantises(q, k):
        require(q.dtype == k.dtype, flash.MIXED_DTYPES)


def check_version_4_scaling(
    q: Array, k: Array, cu_seqlens_q: Array | None, q_descale: Array, k_descale: Array, v_descale: Array, sinks: Array
) -> None:
    if dtype(k) in fa4.FP8_DTYPES:
        batch = q.shape[0] if cu_seqlens_q is None else len(cu_seqlens_q) - 1
        flash.check_descales(q_descale, k_descale, v_descale, batch, k.shape[-2])
    else:
        require(q_descale is None and k_descale is None and v_descale is None, flash.UNSUPPORTED)
    if sinks is not None:
        require(dtype(sinks) == "bfloat16", flash.SINKS)


def version_4_result(q: Array, v: Array, qv: Array | None, out: Array | None, return_softmax_lse: bool) -> Any:
    """The kernel writes float32 if it is given such a buffer."""
    written = "float32" if out is not None and dtype(out) == "float32" else fa4.result_dtype(q)
    layouts.check_output(out, q, v, written)
    result = tensor(layouts.result_shape(q, v), written)
    return (result, fa4.lse_of(q, qv)) if return_softmax_lse else result
