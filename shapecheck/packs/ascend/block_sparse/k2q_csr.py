"""vllm-ascend's `npu_k2q_csr`, which turns the blocks that each token picked into the tokens that picked each block.

For each head, `row_ptr` bounds each block's entries. An entry names a token, and the place of the block in that token's
selection. Entries past the last are -1.
"""

from jaxtyping import Int32

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.compressed.checks import CSRC, check_offsets, entries
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, differences, each_at_most, lengths, non_decreasing, on_device, tensor

NAME = "torch.ops._C_ascend.npu_k2q_csr"
BY_REQUEST, BY_LEVEL = 0, 1

_SOURCE = CSRC + "attention/k2q_csr"

ORDER = Rule(
    "unknown-block-order",
    "order_method is 0, request by request, or 1, every request's first block and then every second",
    hint="npu_sparse_attention_score_prefill takes order 1",
    source=_SOURCE + "/k2q_csr_torch_adpt.h",
    messages=("order_method must be 0 or 1",),
)
TOTALS = Rule(
    "block-totals-too-small",
    "total_rows covers the blocks of all requests, and max_kv those of the longest",
    hint="derive both from cu_block_lens, or pass -1",
    source=_SOURCE + "; inferred: the scratch space is sized by them",
)
BEYOND = Rule(
    "selected-block-beyond-request",
    "a token picked a block that its request does not have",
    "warning",
    hint="round each request's key length up to whole blocks, and pad a selection with -1",
    source=_SOURCE + "/k2q_csr_common; inferred: such a block has no row",
)


def block_order(block_counts: list[int], order_method: int) -> list[tuple[int, int]]:
    """The request, and its block, of each row."""
    pairs = [(request, block) for request, count in enumerate(block_counts) for block in range(count)]
    return sorted(pairs, key=lambda pair: pair[1]) if order_method == BY_LEVEL else pairs


def by_token(values: list[int], cu_seqlens: Array) -> list[int]:
    return [value for value, count in zip(values, differences(cu_seqlens), strict=True) for _ in range(count)]


@contract_for(NAME)
def npu_k2q_csr(
    q2k: Int32[Array, "heads tokens top_k"],
    cu_seqlens: Int32[Array, "_"],
    cu_block_lens: Int32[Array, "_"],
    order_method: int = 0,
    total_rows: int = -1,
    max_kv: int = -1,
    use_simt: int = 0,
    q_global_offset: int = 0,
) -> tuple[Array, Array, Array]:
    require(on_device(q2k, cu_seqlens, cu_block_lens), ON_NPU)
    require(order_method in (BY_REQUEST, BY_LEVEL), ORDER)
    require(len(cu_seqlens) == len(cu_block_lens) and len(cu_seqlens) > 0, common.LENGTH_COUNT, stop=True)
    check_offsets(cu_seqlens, q2k.shape[1])
    require(non_decreasing(cu_block_lens), common.NOT_CUMULATIVE)
    if total_rows >= 0 and max_kv >= 0:
        require(lengths(cu_block_lens)[-1] <= total_rows, TOTALS)
        require(each_at_most(differences(cu_block_lens), max_kv), TOTALS)
    blocks_reached = (entries(q2k).max((0, 2), initial=-1) + 1).tolist()
    request_blocks = by_token(differences(cu_block_lens), cu_seqlens)
    require(each_at_most(blocks_reached, request_blocks), BEYOND)
    rows = total_rows if total_rows >= 0 and max_kv >= 0 else lengths(cu_block_lens)[-1]
    flat = tensor((q2k.shape[0], q2k.shape[1] * q2k.shape[2]), "int32")
    if q_global_offset != 0 or use_simt != 0:
        skip("q_global_offset and use_simt")
    return tensor((q2k.shape[0], rows + 1), "int32"), flat, flat


@reference_for(NAME, ignored=["use_simt"])
def compute(
    q2k: Array,
    cu_seqlens: Array,
    cu_block_lens: Array,
    order_method: int,
    total_rows: int,
    max_kv: int,
    q_global_offset: int,
) -> tuple[Array, Array, Array]:
    import torch

    order = block_order(cu_block_lens.diff().tolist(), order_method)
    total = total_rows if total_rows >= 0 and max_kv >= 0 else len(order)
    tokens, rows = torch.arange(q2k.shape[1]), torch.full_like(q2k, total)
    requests = paging.between(paging.integers(cu_seqlens))
    for row, (request, block) in enumerate(order):
        rows[:, requests[request]].masked_fill_(q2k[:, requests[request]] == block, row)
    for own in () if q_global_offset else requests:
        tokens[own] -= own.start
    rows, places = rows.flatten(1).sort(stable=True)
    row_ptr = torch.searchsorted(rows, torch.arange(total + 1).repeat(len(rows), 1))
    token, slot = (
        part.where(rows < total, -1).int() for part in (tokens[places // q2k.shape[2]], places % q2k.shape[2])
    )
    return row_ptr.int(), token, slot
