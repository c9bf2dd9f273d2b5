"""Rules that DeepSeek-V4's operators share."""

from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, each_at_least, each_at_most, lengths, non_decreasing

CSRC = "source: vllm-ascend 182b75ea84, csrc/"
PLAN_SIZE = 1024

_HOST = CSRC + "torch_binding.cpp, and each operator's tiling under csrc/attention"
_PLANS = CSRC + "attention/sparse_attn_sharedkv_metadata and vllm_quant_lightning_indexer_metadata"

OPTION = Rule(
    "compressed-option-unsupported",
    "the kernel is not built for this value",
    hint="DeepSeek-V4's kernels take little beside the published model's sizes and modes",
    source=_HOST,
    messages=(
        "hc_mult only supports",
        "MXFP8 quant_group_size must be 64 or 128",
        "cmp_ratio should be 128 or 4",
        "cmp_mask_mode should be 3",
        "Topk_value_mode should be 1",
    ),
)
SHAPE = Rule(
    "compressed-shape-mismatch",
    "these sizes must agree",
    hint="slice every per-token tensor to the same rows, and pass each layer's own weights and caches",
    source=_HOST,
    messages=(
        "The hc_fn.shape[1] should be hc * d",
        "pre_mix.shape[...] should equal x.shape",
        "ori_sparse_indices T size should equal query T size",
        "ori_topk_length shape must be",
    ),
)
EMPTY = Rule(
    "compressed-input-empty",
    "the kernel refuses a tensor without elements",
    hint="skip the call when the batch has no tokens",
    source=_HOST,
    messages=(
        "ori_kv cannot be empty tensor",
        "cmp_kv cannot be empty tensor",
        "input x first dimension must be positive",
    ),
)
MISSING = Rule(
    "compressed-argument-missing",
    "the schema lets this argument be None, but the kernel needs it",
    hint="pass the lengths, the sinks, the metadata operator's result, and a block table with each cache",
    source=_HOST,
    messages=(
        "input cu_seqlens_q must be provided",
        "input sequsedKv must be provided",
        "Seqused_ori_kv must be provided when layout_kv is PA_BBND",
        "When cmp_sparse_indices is not nullptr, cmp_kv cannot be nullptr",
    ),
)
HEADS = Rule(
    "compressed-head-count",
    "there is one key head, and the kernel is built for only some counts of query heads",
    hint="each rank needs 64 heads for the indexer; for attention a multiple of 4, or 64 or 128 with an 8-bit cache",
    source=_HOST,
    messages=("q_head_num should be multiple of 4",),
)
STRIDED = Rule(
    "compressed-cache-strided",
    "the kernel takes a stride between blocks, and none within a block",
    hint="pad each page at its end, and do not slice the last axes of a cache",
    source=_HOST,
    messages=("must be contiguous on all axes except axis 0", "only support non-continuous keying on the 0-axis"),
)
PLAN = Rule(
    "compressed-plan-mismatch",
    "the metadata shares out the rows of another batch among the cores",
    hint="call the metadata operator for each batch, with the offsets and heads that the kernel gets",
    source=_PLANS,
)
PLAN_KEYS = Rule(
    "compressed-plan-keys",
    "the metadata was made for other keys than the kernel reads",
    "warning",
    hint="call the metadata operator for each batch and each compression ratio, with the kernel's lengths and window",
    source=_PLANS + "; inferred: at best the cores are loaded unevenly",
)


def check_offsets(offsets: Array, rows: int) -> None:
    ends = lengths(offsets)
    require(each_at_least(ends, 0), common.NEGATIVE_LENGTH)
    require(non_decreasing(ends), common.NOT_CUMULATIVE)
    require(each_at_most(ends, rows), atb.ROWS_EXCEEDED)


def check_page(cache: Array) -> None:
    """A cache is (blocks, block size, ...), with at most one head."""
    if cache.shape[-1] > 1:
        require(cache.stride(-1) == 1, STRIDED)
    if cache.shape[1] > 1:
        require(cache.stride(1) == cache.shape[-1], STRIDED)


def check_paged(cache: Array, table: Array, requests: int) -> None:
    require(cache.numel() > 0 and table.numel() > 0, EMPTY, stop=True)
    require(cache.shape[2] == 1, HEADS, stop=True)
    require(cache.shape[1] % 16 == 0 and cache.shape[1] <= 1024, common.BLOCK_SIZE)
    require(table.shape[0] == requests, common.TABLE_ROWS, stop=True)
    check_page(cache)


def compressed(key_lengths: Array, ratio: int) -> list[int]:
    """Only whole groups of tokens have a compressed key."""
    return [length // ratio for length in lengths(key_lengths)]


def entries(indices: Array) -> Any:
    """The values of an integer tensor of any rank, as a NumPy array."""
    import numpy as np

    return np.array(list(lengths(indices)), dtype=np.int64).reshape(tuple(indices.shape))


def empty_plan(device: str, *offsets: Array | None) -> Array:
    """A plan goes where the first of the offsets is."""
    import torch

    like = next((given for given in offsets if given is not None), None)
    if like is None:
        return torch.zeros(PLAN_SIZE, dtype=torch.int32, device=device)
    return like.new_zeros(PLAN_SIZE, dtype=torch.int32)
