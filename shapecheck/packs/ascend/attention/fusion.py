"""`torch_npu.npu_fusion_attention` in the TND layout. The spelling `tockens` is the kernel's."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.atb_checks import ROWS_EXCEEDED
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.attention import mask_values
from shapecheck.packs.ascend.attention.fused_checks import EMPTY_BAND, QUERY_BEYOND_KEYS, SPARSE_MODE, TILE_MASK
from shapecheck.packs.ascend.attention.layouts import from_batches, to_batches
from shapecheck.packs.ascend.attention.masks import SparseMode
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import Request, Scoring, attend_all
from shapecheck.packs.common.modelling import not_modelled
from shapecheck.vocabulary import (
    Array,
    differences,
    dtype,
    each_at_most,
    is_lengths,
    lengths,
    non_decreasing,
    not_covered,
    tensor,
    version_in,
)

DTYPES = ("float16", "bfloat16", "float32")
TILE = (2048, 2048)
UNBOUNDED = 2147483647

MASK_DTYPE = Rule(
    "fusion-mask-dtype",
    "this kernel takes a bool or uint8 mask, and not the int8 one of the inference kernels",
    hint="pass mask.bool()",
    source=sources.FUSION,
    messages=("561002", "invalid attenMask dtype[...], only support bool or uint8"),
)
KEEP_PROB = Rule(
    "keep-prob-out-of-range",
    "keep_prob is the share of attention weights that dropout keeps, above 0 and at most 1",
    hint="pass 1 - dropout_p",
    source=sources.FUSION_WRAPPER,
    messages=("561002", "keepProb value must be in range of (0, 1]"),
)
FULL_MASK = Rule(
    "packed-mask-shape",
    "a full mask is (longest query, longest key), or (all queries, all keys)",
    "warning",
    hint="use sparse_mode=3 with the 2048 by 2048 mask, or no mask for full attention",
    source=sources.FUSION,
    messages=("561002", "get unsupported atten_mask shape", "atten mask dim should be 2 or 4"),
)
MODE_IGNORED = Rule(
    "sparse-mode-ignored",
    "without a mask sparse_mode is ignored, and attention is not causal",
    "warning",
    hint="pass triu(ones(2048, 2048), 1) as bool",
    source=sources.DOC,
)
UNMARKED_PADDING = Rule(
    "padding-unmarked",
    "from CANN 9.0, rows beyond the lengths are refused unless the lengths end in 0",
    "warning",
    hint="append 0 to both lists, or slice off the padding",
    source="device error: vllm-ascend#10956",
)
REFUSED_PADDING = Rule(
    "padding-unmarked-refused",
    "this CANN release refuses rows beyond the lengths unless the lengths end in 0",
    hint=UNMARKED_PADDING.hint,
    source=UNMARKED_PADDING.source,
)
NEGATIVE_BAND = Rule(
    "band-starts-ahead",
    "some versions refuse a negative pre_tockens in sparse_mode 4",
    "warning",
    hint="pre_tockens counts the keys before a query, so pass the window as a positive number",
    source=sources.FUSION,
    messages=("561002", "pre_tokens[...] config error, has invalid data block"),
)

NAME = "torch_npu.npu_fusion_attention"
_RENAMED = {
    "pre_tokens": "pre_tockens",
    "next_tokens": "next_tockens",
    "num_heads": "head_num",
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "softmax_scale": "scale",
    "attn_mask": "atten_mask",
}


def check_tensors(query: Array, key: Array, value: Array, head_num: int) -> None:
    require(query.ndim == 3 and key.ndim == 3 and value.ndim == 3, common.RANK, stop=True)
    require(dtype(query) in DTYPES, common.INPUT_DTYPE)
    require(query.dtype == key.dtype == value.dtype, common.MIXED_DTYPES)
    shared.check_heads(query, "TND", head_num)
    shared.check_head_counts(head_num, key.shape[1])
    require(key.shape[:2] == value.shape[:2], common.KEY_VALUE)
    require(key.shape[2] == query.shape[2], common.HEAD_WIDTH)
    require(query.shape[2] <= 768 and value.shape[2] <= key.shape[2], common.HEAD_SIZE)


def check_ends(array: Array, ends: list[int]) -> None:
    """Zeros at the end of the cumulative lengths mark the remaining rows as padding."""
    require(ends[0] >= 0, common.NEGATIVE_LENGTH)
    if ends[-1] == 0:
        requests = max([0] + [at + 1 for at, end in enumerate(ends) if end != 0])
        require(non_decreasing(ends[:requests]), common.NOT_CUMULATIVE)
        require(array.shape[0] >= max(ends), ROWS_EXCEEDED)
    else:
        require(non_decreasing(ends), common.NOT_CUMULATIVE, stop=True)
        require(array.shape[0] >= ends[-1], ROWS_EXCEEDED)
        if version_in("cann", ">=9.0"):
            require(array.shape[0] <= ends[-1], REFUSED_PADDING)
        else:
            require(array.shape[0] <= ends[-1], UNMARKED_PADDING)


def check_full_mask(mask: Array, query_ends: list[int], key_ends: list[int]) -> None:
    longest_request = (max(differences(query_ends, 0)), max(differences(key_ends, 0)))
    all_requests = (max(query_ends), max(key_ends))
    require(mask.shape[-2:] == longest_request or mask.shape[-2:] == all_requests, FULL_MASK)


def check_band(sparse_mode: int, pre_tockens: int, next_tockens: int, query_ends: Any, key_ends: Any) -> None:
    if sparse_mode == 4:
        require(pre_tockens >= 0, NEGATIVE_BAND)
        require(pre_tockens + next_tockens >= 0, EMPTY_BAND)
    if sparse_mode == 3 and lengths(query_ends)[-1] > 0 and lengths(key_ends)[-1] > 0:
        query_rows, key_rows = differences(lengths(query_ends), 0), differences(lengths(key_ends), 0)
        require(each_at_most(query_rows, key_rows), QUERY_BEYOND_KEYS)


@contract_for(NAME, aliases=["torch.ops.npu.npu_fusion_attention"], renamed=_RENAMED)
def npu_fusion_attention(
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    head_num: int,
    input_layout: str,
    pse: Array | None = None,
    padding_mask: Array | None = None,
    atten_mask: Array | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNBOUNDED,
    next_tockens: int = UNBOUNDED,
    inner_precise: int = 0,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Array | None = None,
    dropout_mask: Array | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Any, ...]:
    if input_layout not in ("TND", "tnd"):
        not_covered("npu_fusion_attention is checked only in the TND layout")
    check_tensors(query, key, value, head_num)
    require(sparse_mode in (0, 1, 2, 3, 4, 6, 7, 8), SPARSE_MODE)
    require(0 < keep_prob <= 1, KEEP_PROB)

    require(actual_seq_qlen is not None and actual_seq_kvlen is not None, shared.LENGTHS_MISSING, stop=True)
    require(is_lengths(actual_seq_qlen) and is_lengths(actual_seq_kvlen), shared.LENGTHS_FORM, stop=True)
    require(len(actual_seq_qlen) == len(actual_seq_kvlen), common.LENGTH_COUNT, stop=True)
    require(len(actual_seq_qlen) > 0, shared.LENGTHS_MISSING, stop=True)
    check_ends(query, lengths(actual_seq_qlen))
    check_ends(key, lengths(actual_seq_kvlen))

    if atten_mask is None:
        require(sparse_mode == 0, MODE_IGNORED)
    else:
        require(dtype(atten_mask) in ("bool", "uint8"), MASK_DTYPE)
        if sparse_mode in (2, 3, 4):
            require(atten_mask.ndim in (2, 4) and atten_mask.shape[-2:] == TILE, TILE_MASK)
            if atten_mask.shape[-2:] == TILE:
                mask_values.check_causal(atten_mask)
            check_band(sparse_mode, pre_tockens, next_tockens, actual_seq_qlen, actual_seq_kvlen)
        elif sparse_mode in (0, 1):
            check_full_mask(atten_mask, lengths(actual_seq_qlen), lengths(actual_seq_kvlen))
        if sparse_mode == 0 and (pre_tockens != UNBOUNDED or next_tockens != UNBOUNDED):
            skip("whether a full mask agrees with pre_tockens and next_tockens")
    if inner_precise != 0:
        skip("inner_precise")

    statistics_shape = (query.shape[0], query.shape[1], 8)
    if (
        pse is not None
        or padding_mask is not None
        or prefix is not None
        or sink is not None
        or dropout_mask is not None
        or softmax_layout != ""
    ):
        skip("pse, padding_mask, prefix, sink, dropout_mask and softmax_layout")
    if keep_prob < 1 or sparse_mode > 4:
        skip("dropout, and the masks of sparse_mode 6 to 8")
    return (
        tensor((query.shape[0], query.shape[1], value.shape[2]), query.dtype),
        tensor(statistics_shape, "float32"),
        tensor(statistics_shape, "float32"),
        tensor((0,), query.dtype),
        shared.UNDESCRIBED,
        shared.UNDESCRIBED,
        shared.UNDESCRIBED,
    )


def _packed_spans(lengths: Any) -> list[slice]:
    """A zero after the last request marks padding, and spans nothing."""
    return paging.between(itertools.accumulate([0, *paging.integers(lengths)], max))


@reference_for(NAME, ignored=["inner_precise", "gen_mask_parallel", "sync", "seed", "offset"])
def compute(
    query: Array,
    key: Array,
    value: Array,
    head_num: int,
    input_layout: str,
    atten_mask: Array | None,
    scale: float,
    pre_tockens: int,
    next_tockens: int,
    actual_seq_qlen: Any,
    actual_seq_kvlen: Any,
    sparse_mode: int,
    softmax_layout: str,
    sink: Array | None,
) -> tuple[Any, ...]:
    """The row maxima and sums are given as the log-sum-exp and 1, from which any merge gets the same result."""
    import torch

    layout = input_layout.upper()
    if layout not in ("TND", "BSH", "SBH", "BSND", "BNSD"):
        raise not_modelled(f"the layout {input_layout} of {NAME}")
    q = to_batches(query, layout, head_num)
    kv_heads = key.shape[-1] // q.shape[3] if "H" in layout else 0
    k, v = to_batches(key, layout, kv_heads), to_batches(value, layout, kv_heads)
    batch, tokens = q.shape[:2]
    if layout == "TND":
        spans = list(zip(_packed_spans(actual_seq_qlen), _packed_spans(actual_seq_kvlen), strict=True))
    else:
        spans = list(zip(paging.spans([tokens] * batch), paging.spans([k.shape[1]] * batch), strict=True))
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    mode = SparseMode(NAME, sparse_mode, atten_mask, pre_tockens, next_tockens)

    def own_mask(at: int, mask: Array) -> Array:
        mask = mask if mask.ndim == 2 else mask[at if len(mask) > 1 else 0]
        covers_all = layout == "TND" and mask.shape[-2:] == (spans[-1][0].stop, spans[-1][1].stop)
        return mask[..., spans[at][0], spans[at][1]] if covers_all else mask

    def requests() -> Iterator[Request]:
        for at, (rows, keys) in enumerate(spans):
            sizes = rows.stop - rows.start, keys.stop - keys.start
            scoring = mode.applied(Scoring(scale, sinks=sink), *sizes, functools.partial(own_mask, at))
            yield Request(rows, k[keys], v[keys], scoring)

    out, lse = attend_all(q.flatten(0, 1), v.shape[2], requests())
    maxima = lse[..., None].expand(-1, -1, 8).unflatten(0, (batch, tokens))
    if layout == "TND":  # By default a request's are stored by head, though the shape says by token.
        maxima = maxima[0].contiguous()
        for rows, _ in () if softmax_layout == "TND" else spans:
            maxima[rows] = maxima[rows].transpose(0, 1).reshape(maxima[rows].shape).clone()
    else:
        maxima = from_batches(maxima, "BNSD")
    out = from_batches(out.unflatten(0, (batch, tokens)), layout)
    return out, maxima, torch.ones_like(maxima), query.new_empty(0), 0, 0, 0
