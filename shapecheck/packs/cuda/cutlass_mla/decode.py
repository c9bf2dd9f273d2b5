"""vLLM's `sm100_cutlass_mla_decode` and SGLang's `cutlass_mla_decode`, which wrap one kernel."""

from typing import Any

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda import gpu
from shapecheck.vocabulary import (
    Array,
    contiguous,
    dtype,
    each_at_least,
    itemsize,
    lengths,
    not_covered,
    on_device,
    tensor,
)

HEADS, LATENT, ROTARY, TILE = 128, 512, 64, 128

_SOURCE = "source: vLLM 2490e049, sm100_cutlass_mla_kernel.cu; vLLM 0.35.0, cutlass_mla.py; sgl-kernel 0.3.21"

SHAPE = Rule(
    "cutlass-mla-shape",
    "the kernel is built for at most 128 heads, a latent of 512 and a rotary key of 64",
    hint="split the query into its two parts, and keep both in each entry of the cache",
    source=_SOURCE,
    messages=("H must be <= 128", "H must be 128", "D_q must be equal to D_ckv"),
)
PAGES = Rule(
    "cutlass-mla-pages",
    "the kernel reads 128 keys at a time, so pages divide 128 and each row of the table fills whole tiles",
    hint="pad the table's columns to a multiple of 128 // page size",
    source=_SOURCE,
    messages=(
        "block_num % (128 / PAGE_SIZE) == 0",
        "block num must be greater than 0",
        "PAGE_SIZE must be a power of 2",
    ),
)
WORKSPACE = Rule(
    "cutlass-mla-workspace",
    "each split of each request keeps a float32 result and log-sum-exp for 128 heads",
    hint="size the workspace with the kernel's query, for this batch and num_kv_splits",
    source="source: CUTLASS's sm100_fmha_mla_tma_warpspecialized.hpp; nothing checks it",
)


def check_decode(q_nope: Array, q_pe: Array, cache: Array, seq_lens: Array, page_table: Array) -> None:
    gpu.check_kernel(">=10")
    require(on_device(q_nope, q_pe, cache, seq_lens, page_table), flash.ON_DEVICE)
    require(q_nope.dtype == q_pe.dtype == cache.dtype, flash.MIXED_DTYPES)
    require(q_nope.shape[1] <= HEADS and q_nope.shape[2] == LATENT, SHAPE)
    require(q_pe.shape[:2] == q_nope.shape[:2] and q_pe.shape[2] == ROTARY, SHAPE)
    require(cache.shape[2] == LATENT + ROTARY, SHAPE)
    require(q_nope.stride(2) == 1 and q_pe.stride(2) == 1 and cache.stride(2) == 1, flash.NOT_CONTIGUOUS)
    require(contiguous(seq_lens) and contiguous(page_table), flash.NOT_CONTIGUOUS)
    require(page_table.shape[0] == q_nope.shape[0], flash.TABLE_ROWS)
    require(len(seq_lens) >= q_nope.shape[0], flash.LENGTH_COUNT)
    require(TILE % cache.shape[1] == 0, PAGES)
    keys_in_a_row = page_table.shape[1] * cache.shape[1]
    require(keys_in_a_row > 0 and keys_in_a_row % TILE == 0, PAGES)
    require(each_at_least(lengths(seq_lens), 0), common.NEGATIVE_LENGTH)
    common.check_blocks(page_table, lengths(seq_lens), cache.shape[1], cache.shape[0])


def check_workspace(workspace: Array, batch: int, num_kv_splits: int) -> None:
    if num_kv_splits < 1:
        not_covered("the kernel chooses its splits by the GPU, so the workspace's size is not checked")
    if num_kv_splits > 1:
        bytes_needed = 4 * (LATENT + 1) * HEADS * num_kv_splits * batch
        require(workspace.numel() * itemsize(workspace) >= bytes_needed, WORKSPACE)


@contract_for("vllm._custom_ops.sm100_cutlass_mla_decode", aliases=["torch.ops._C.sm100_cutlass_mla_decode"])
def sm100_cutlass_mla_decode(
    out: Shaped[Array, "_ _ _"],
    lse: Array,
    q_nope: Shaped[Array, "_ _ _"],
    q_pe: Shaped[Array, "_ _ _"],
    kv_c_and_k_pe_cache: Shaped[Array, "_ _ _"],
    seq_lens: Int32[Array, "_"],
    page_table: Int32[Array, "_ _"],
    workspace: Array,
    scale: float,
    num_kv_splits: int,
) -> Any:
    batch = q_nope.shape[0]
    require(dtype(q_nope) in (*common.HALF, flash.FP8), common.INPUT_DTYPE)
    check_decode(q_nope, q_pe, kv_c_and_k_pe_cache, seq_lens, page_table)
    # The kernel writes all 128 heads, however few the query has.
    require(out.shape == (batch, HEADS, LATENT) and contiguous(out), common.OUTPUT)
    require(dtype(out) == ("bfloat16" if dtype(q_nope) == flash.FP8 else dtype(q_nope)), common.OUTPUT)
    if lse.numel() > 0:
        require(lse.shape == (batch, HEADS) and dtype(lse) == "float32", common.OUTPUT)
    check_workspace(workspace, batch, num_kv_splits)
    return tensor(out.shape, out.dtype)


@contract_for("sgl_kernel.cutlass_mla_decode", aliases=["sgl_kernel.attention.cutlass_mla_decode"])
def cutlass_mla_decode(
    q_nope: Shaped[Array, "_ _ _"],
    q_pe: Shaped[Array, "_ _ _"],
    kv_c_and_k_pe_cache: Shaped[Array, "_ _ _"],
    seq_lens: Int32[Array, "_"],
    page_table: Int32[Array, "_ _"],
    workspace: Array,
    sm_scale: float,
    num_kv_splits: int = 1,
) -> Any:
    require(dtype(q_nope) in common.HALF, common.INPUT_DTYPE)
    check_decode(q_nope, q_pe, kv_c_and_k_pe_cache, seq_lens, page_table)
    require(contiguous(kv_c_and_k_pe_cache), flash.NOT_CONTIGUOUS)
    check_workspace(workspace, q_nope.shape[0], num_kv_splits)
    return tensor(q_nope.shape, q_nope.dtype)
