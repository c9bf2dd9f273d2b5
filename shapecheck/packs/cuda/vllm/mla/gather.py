"""vLLM's `gather_and_maybe_dequant_cache` and `cp_gather_cache`, which copy requests out of a cache into rows."""

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.vllm import reshape_and_cache as write
from shapecheck.packs.cuda.vllm.mla import checks as mla
from shapecheck.vocabulary import (
    Array,
    contiguous,
    differences,
    each_at_least,
    lengths,
    on_device,
    same_values,
    version_in,
)

WIDTH = Rule(
    "latent-gather-width",
    "the kernel is built for entries of 320 and 576, and in later releases of 512",
    hint="use cp_gather_cache, which takes any width",
    source=mla.SOURCE,
    messages=("gather_and_maybe_dequant_cache only support",),
)
ROWS = Rule(
    "latent-gather-rows",
    "the kernel would write past the last row of dst",
    hint="cut the context into chunks that fit the workspace",
    source=mla.SOURCE,
)
OWNERS = Rule(
    "latent-gather-owners",
    "num_tokens covers the offsets, and token_to_seq names the request of each of their tokens",
    hint="build all three for the same chunk, and count requests from its first row of the block table",
    source=mla.SOURCE,
)


def end_positions(starts: list[int], token_counts: list[int]) -> list[int]:
    """A request with nothing left to copy may start beyond its row of the table."""
    return [start + count if count else 0 for start, count in zip(starts, token_counts, strict=False)]


def owners(token_counts: list[int]) -> list[int]:
    return [request for request, count in enumerate(token_counts) for _ in range(count)]


def check_requests(cache: Array, dst: Array, table: Array, offsets: Array, starts: Array | None) -> None:
    require(on_device(cache, dst, table, offsets, starts), flash.ON_DEVICE)
    require(cache.ndim >= 3 and dst.ndim >= 2, common.RANK, stop=True)
    require(dst.shape[-1] == cache.shape[-1], common.OUTPUT)
    require(cache.stride(-1) == 1 and dst.stride(-1) == 1 and table.stride(1) == 1, flash.NOT_CONTIGUOUS)
    require(contiguous(offsets), flash.NOT_CONTIGUOUS)
    requests = len(offsets) - 1
    require(table.shape[0] >= requests, common.TABLE_ROWS, stop=True)
    flash.check_offsets(offsets)
    require(lengths(offsets)[-1] <= dst.shape[0], ROWS)
    ends = differences(lengths(offsets))
    if starts is not None:
        require(contiguous(starts), flash.NOT_CONTIGUOUS)
        require(len(starts) >= requests, common.LENGTH_COUNT, stop=True)
        require(each_at_least(lengths(starts), 0), common.NEGATIVE_LENGTH)
        ends = end_positions(lengths(starts), ends)
    common.check_blocks(table, ends, cache.shape[1], cache.shape[0])


@contract_for(
    "torch.ops._C_cache_ops.gather_and_maybe_dequant_cache", aliases=["vllm._custom_ops.gather_and_maybe_dequant_cache"]
)
def gather_and_maybe_dequant_cache(
    src_cache: Shaped[Array, "..."],
    dst: Shaped[Array, "..."],
    block_table: Int32[Array, "_ _"],
    cu_seq_lens: Int32[Array, "offsets"],
    token_to_seq: Int32[Array, "_"],
    num_tokens: int,
    kv_cache_dtype: str,
    scale: Shaped[Array, "..."],
    seq_starts: Int32[Array, "_"] | None = None,
) -> None:
    mla.check_kind(src_cache, dst, kv_cache_dtype, scale)
    check_requests(src_cache, dst, block_table, cu_seq_lens, seq_starts)
    require(dst.shape[-1] in ((320, 576) if version_in("vllm", "<=0.27.1") else (320, 512, 576)), WIDTH)
    require(on_device(token_to_seq), flash.ON_DEVICE)
    require(contiguous(token_to_seq), flash.NOT_CONTIGUOUS)
    offsets = lengths(cu_seq_lens)
    require(offsets[-1] <= num_tokens <= len(token_to_seq), OWNERS, stop=True)
    require(same_values(lengths(token_to_seq)[offsets[0] : offsets[-1]], owners(differences(offsets))), OWNERS)


@contract_for("torch.ops._C_cache_ops.cp_gather_cache", aliases=["vllm._custom_ops.cp_gather_cache"])
def cp_gather_cache(
    src_cache: Shaped[Array, "..."],
    dst: Shaped[Array, "..."],
    block_table: Int32[Array, "_ _"],
    cu_seq_lens: Int32[Array, "offsets"],
    batch_size: int,
    seq_starts: Int32[Array, "_"] | None = None,
) -> None:
    require(src_cache.dtype == dst.dtype, common.MIXED_DTYPES)
    require(batch_size == len(cu_seq_lens) - 1, common.LENGTH_COUNT, stop=True)
    check_requests(src_cache, dst, block_table, cu_seq_lens, seq_starts)


def _gathered(cache: Array, table: Array, offsets: Array, starts: Array | None) -> list[tuple[slice, Array]]:
    spans = paging.between(paging.integers(offsets))
    firsts = [0] * len(spans) if starts is None else paging.integers(starts)
    return [
        (rows, paging.read(cache, table[at], rows.stop - rows.start, 1, firsts[at]))
        for at, rows in enumerate(spans)
        if rows.stop > rows.start
    ]


@reference_for("torch.ops._C_cache_ops.gather_and_maybe_dequant_cache", ignored=["token_to_seq", "num_tokens"])
def compute(
    src_cache: Array,
    dst: Array,
    block_table: Array,
    cu_seq_lens: Array,
    kv_cache_dtype: str,
    scale: Array,
    seq_starts: Array | None,
) -> None:
    stored = write.fp8_of(src_cache, kv_cache_dtype)
    for rows, entries in _gathered(src_cache, block_table, cu_seq_lens, seq_starts):
        dst[rows] = (entries if stored is None else entries.view(stored).float() * scale).view(dst[rows].shape)


@reference_for("torch.ops._C_cache_ops.cp_gather_cache", ignored=["batch_size"])
def compute_copy(
    src_cache: Array, dst: Array, block_table: Array, cu_seq_lens: Array, seq_starts: Array | None
) -> None:
    for rows, entries in _gathered(src_cache, block_table, cu_seq_lens, seq_starts):
        dst[rows] = entries.view(dst[rows].shape)
