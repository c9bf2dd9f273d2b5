"""vLLM's gathers that turn a latent cache with scales in its entries into bfloat16 rows."""

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.vllm.mla import checks as mla
from shapecheck.packs.cuda.vllm.mla.gather import ROWS
from shapecheck.vocabulary import (
    Array,
    contiguous,
    dtype,
    each_at_most,
    lengths,
    non_decreasing,
    not_covered,
    on_device,
)

FORMAT = Rule(
    "latent-upconvert-format",
    "the cache has 656 bytes a token in fp8 and 352 in nvfp4, and dst is bfloat16 with rows of 576",
    hint="pass the cache as uint8, and choose the gather by kv_cache_dtype",
    source=mla.SOURCE,
    messages=(
        "src_cache must be uint8",
        "src_cache rows must contain at least 656 bytes",
        "src_cache.size(2) must be 352",
        "head_dim must be 576 for MLA",
        "dst must be bfloat16",
    ),
)


def check_gather(
    cache: Array, dst: Array, table: Array, workspace_starts: Array, batch_size: int, seq_starts: Array | None
) -> None:
    """A request's rows end where the next one's start, and the last one's with `dst`."""
    require(dtype(dst) == "bfloat16" and dst.shape[1] == 576, FORMAT)
    require(on_device(cache, dst, table, workspace_starts, seq_starts), flash.ON_DEVICE)
    require(cache.stride(2) == 1 and dst.stride(1) == 1 and table.stride(1) == 1, flash.NOT_CONTIGUOUS)
    require(contiguous(workspace_starts), flash.NOT_CONTIGUOUS)
    require(table.shape[0] >= batch_size, common.TABLE_ROWS)
    require(len(workspace_starts) >= batch_size, common.LENGTH_COUNT, stop=True)
    if seq_starts is not None:
        require(dtype(seq_starts) == "int32", common.INPUT_DTYPE)
        require(len(seq_starts) >= batch_size, common.LENGTH_COUNT)
    if batch_size > 0:
        starts = lengths(workspace_starts)[:batch_size]
        require(non_decreasing(starts), common.NOT_CUMULATIVE)
        require(each_at_most(starts, dst.shape[0]), ROWS)
    not_covered("the entries of the block table are not checked")


@contract_for(
    "vllm._custom_ops.cp_gather_and_upconvert_fp8_kv_cache",
    aliases=["torch.ops._C_cache_ops.cp_gather_and_upconvert_fp8_kv_cache"],
)
def from_fp8(
    src_cache: Shaped[Array, "_ _ _"],
    dst: Shaped[Array, "_ _"],
    block_table: Int32[Array, "_ _"],
    workspace_starts: Int32[Array, "_"],
    batch_size: int,
    seq_starts: Array | None = None,
    host_cache: Array | None = None,
    host_row_ids: Array | None = None,
    device_row_ids: Array | None = None,
) -> None:
    if isinstance(seq_starts, int):
        not_covered("earlier releases take seq_lens as the fourth argument")
    require(dtype(src_cache) in ("uint8", flash.FP8, "float8_e5m2") and src_cache.shape[2] >= 656, FORMAT)
    check_gather(src_cache, dst, block_table, workspace_starts, batch_size, seq_starts)


@contract_for(
    "vllm._custom_ops.cp_gather_and_upconvert_nvfp4_kv_cache",
    aliases=["torch.ops._C_cache_ops.cp_gather_and_upconvert_nvfp4_kv_cache"],
)
def from_nvfp4(
    src_cache: Shaped[Array, "_ _ _"],
    dst: Shaped[Array, "_ _"],
    block_table: Int32[Array, "_ _"],
    workspace_starts: Int32[Array, "_"],
    batch_size: int,
    seq_starts: Array | None = None,
) -> None:
    require(dtype(src_cache) == "uint8" and src_cache.shape[2] == 352, FORMAT)
    check_gather(src_cache, dst, block_table, workspace_starts, batch_size, seq_starts)
