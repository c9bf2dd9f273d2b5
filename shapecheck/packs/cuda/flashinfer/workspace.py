"""The workspace in which a plan that splits keys keeps its partial results.

The need grows with the GPU's multiprocessors. A workspace below what every GPU needs breaks the rule, one that
suits the largest GPU holds it, and for any between the rule is skipped.

`heads` is the number of query heads, that of key heads, and the width of a value.
"""

from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.vocabulary import Array, differences, dtype, lengths, unknown, version_in

MOST_MULTIPROCESSORS = 256
LARGEST_TILE = 128
BY_GPU = "the workspace that this call needs depends on the GPU"

SIZE = Rule(
    "workspace-too-small",
    "the workspace must hold the partial results of every tile of queries that is split along the keys",
    hint="enlarge the workspace; for a wrapper, a smaller graph batch or disable_split_kv also helps",
    source=wrappers.LATEST + "include/flashinfer/attention/scheduler.cuh, and the same in 0.6.7; vllm#40023",
    messages=(
        "Buffer overflow when allocating memory for",
        "Failed to allocate memory for batch_prefill_tmp_",
        "Out of workspace memory in Aligned",
        "float workspace bytes for partial outputs and LSE",
    ),
)


def is_fa2(backend: str, is_masked: bool, q_data_type: Any, kv_data_type: Any) -> bool:
    """Whether a prefill wrapper takes FlashAttention 2 on every GPU. The other backends need no such workspace."""
    has_fp8_cache = kv_data_type is not None and dtype(kv_data_type) in wrappers.FP8
    return backend == "fa2" or is_masked or (has_fp8_cache and dtype(q_data_type) not in wrappers.FP8)


def tile_for(packed_rows: int, width: int) -> int:
    """The fewest rows that any GPU puts in a tile. A packed row is one head of a group in one query."""
    if packed_rows <= 16 or width >= 512:
        return 16
    return LARGEST_TILE if packed_rows > 64 and width < 256 else 64


def bytes_for(heads: tuple[int, int, int], packed_rows: int) -> int:
    """Before 0.7.1 each packed row had room for all query heads, not for one of each group."""
    num_qo_heads, num_kv_heads, width = heads
    return (num_qo_heads if version_in("flashinfer", "<0.7.1") else num_kv_heads) * packed_rows * (width + 1) * 4


def check_between(float_workspace_buffer: Array, least_bytes: int, most_bytes: int) -> None:
    workspace_bytes = wrappers.size_in_bytes(float_workspace_buffer)
    require(workspace_bytes >= least_bytes, SIZE)
    if least_bytes <= workspace_bytes < most_bytes:
        require(unknown(BY_GPU), SIZE)


def check_chosen(constructed: Any, heads: tuple[int, int, int], rows: int, requests: int, is_certain: bool) -> None:
    """The planner splits to fill the GPU. In a graph it always does, and allows for the worst spread of the rows."""
    group = heads[0] // heads[1]
    least_rows, most_rows = 0, (2 * MOST_MULTIPROCESSORS // heads[1] + 1) * LARGEST_TILE
    if constructed.use_cuda_graph:
        tile = tile_for((rows - requests + 1) * group, heads[2])
        if is_certain:
            least_rows = ((rows * group + tile - 1) // tile + requests - 1) * tile
        most_rows = max(most_rows, rows * group + requests * max(tile, 64))
    check_between(constructed.float_workspace_buffer, bytes_for(heads, least_rows), bytes_for(heads, most_rows))


def check_fixed(
    constructed: Any,
    heads: tuple[int, int, int],
    query_lengths: list[int],
    kv_indptr: Array,
    fixed_split_size: int,
    is_certain: bool,
) -> None:
    """With `fixed_split_size`, each tile of a request is kept once for each chunk of its keys."""
    group = heads[0] // heads[1]
    chunks = [max((pages + fixed_split_size - 1) // fixed_split_size, 1) for pages in differences(lengths(kv_indptr))]
    if sum(chunks) > len(chunks):
        tile = tile_for(sum(query_lengths) * group // len(chunks), heads[2])
        by_request = zip(query_lengths, chunks, strict=False)
        least_bytes = bytes_for(heads, sum([(rows * group + tile - 1) // tile * tile * n for rows, n in by_request]))
        most_bytes = least_bytes * max(64 // tile, 1)
        if is_certain:
            check_between(constructed.float_workspace_buffer, least_bytes, most_bytes)
        else:
            require(unknown(BY_GPU), SIZE)


def check_plain_decode(constructed: Any, heads: tuple[int, int, int], requests: int) -> None:
    """A multiprocessor runs at most 32 blocks, and each block computes one group of heads."""
    blocks = max(32 * MOST_MULTIPROCESSORS, requests * heads[1])
    check_between(constructed.float_workspace_buffer, 0, blocks * heads[0] // heads[1] * (heads[2] + 1) * 4)
