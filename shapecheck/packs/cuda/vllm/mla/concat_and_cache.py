"""vLLM's `concat_and_cache_mla`, which writes each token's latent and its rotary key side by side."""

from jaxtyping import Int64, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flash_arithmetic import quantised
from shapecheck.packs.cuda.vllm import reshape_and_cache as write
from shapecheck.packs.cuda.vllm.mla import checks as mla
from shapecheck.vocabulary import Array, contiguous, distinct, each_at_most, itemsize, lengths, on_device, version_in

WIDTH = Rule(
    "latent-entry-width",
    "an entry of the cache is as wide as the latent and the rotary key together",
    hint="allocate the cache as (blocks, block size, kv_lora_rank + qk_rope_head_dim)",
    source=mla.SOURCE,
    messages=("kv_cache.size(2) == kv_lora_rank + pe_dim",),
)
SCALED = Rule(
    "latent-scaled-entry",
    "a 16-bit latent of 512 and a rotary key of 64 fill 656 bytes under fp8_ds_mla, and 352 under nvfp4_ds_mla",
    hint="allocate the cache in bytes, with the shape that the backend gives for this kv_cache_dtype",
    source=mla.SOURCE,
    messages=(
        "kv_lora_rank must be 512 for",
        "pe_dim must be 64",
        "must be 656 bytes for fp8_ds_mla",
        "fp8_ds_mla requires 656-byte rows",
        "must be 2 for fp8_ds_mla",
    ),
)


def check_scaled_entries(kv_c: Array, k_pe: Array, kv_cache: Array, kv_cache_dtype: str) -> None:
    require(kv_c.shape[1] == 512 and itemsize(kv_c) == 2, SCALED)
    entry_bytes = kv_cache.shape[2] * itemsize(kv_cache)
    if kv_cache_dtype == "nvfp4_ds_mla":
        require(k_pe.shape[1] == 64 and entry_bytes == 352, SCALED)
    elif k_pe.shape[1] == 0 and not version_in("vllm", "<=0.27.1"):
        require(entry_bytes in (528, 656), SCALED)
    else:
        require(k_pe.shape[1] == 64 and entry_bytes == 656, SCALED)


@contract_for("torch.ops._C_cache_ops.concat_and_cache_mla", aliases=["vllm._custom_ops.concat_and_cache_mla"])
def concat_and_cache_mla(
    kv_c: Shaped[Array, "_ _"],
    k_pe: Shaped[Array, "_ _"],
    kv_cache: Shaped[Array, "_ _ _"],
    slot_mapping: Int64[Array, "tokens"],
    kv_cache_dtype: str,
    scale: Shaped[Array, "..."],
    skip_scale: bool = False,
) -> None:
    if kv_cache_dtype in ("fp8_ds_mla", "nvfp4_ds_mla"):
        check_scaled_entries(kv_c, k_pe, kv_cache, kv_cache_dtype)
    else:
        mla.check_kind(kv_cache, kv_c, kv_cache_dtype, scale)
        require(kv_cache.shape[2] == kv_c.shape[1] + k_pe.shape[1], WIDTH)
    require(on_device(kv_c, k_pe, kv_cache, slot_mapping), flash.ON_DEVICE)
    require(kv_c.dtype == k_pe.dtype, common.MIXED_DTYPES)
    require(kv_c.stride(1) == 1 and kv_cache.stride(2) == 1 and contiguous(slot_mapping), flash.NOT_CONTIGUOUS)
    if k_pe.shape[1] > 1:
        require(k_pe.stride(1) == 1, flash.NOT_CONTIGUOUS)
    require(len(slot_mapping) <= kv_c.shape[0] and len(slot_mapping) <= k_pe.shape[0], write.ROWS)
    slots = lengths(slot_mapping)
    last_slot = kv_cache.shape[0] * kv_cache.shape[1] - 1
    require(each_at_most(slots, last_slot), write.SLOT)
    require(distinct(slots), write.SLOT_TWICE)


@reference_for("torch.ops._C_cache_ops.concat_and_cache_mla")
def compute(kv_c: Array, k_pe: Array, kv_cache: Array, slot_mapping: Array, kv_cache_dtype: str, scale: Array) -> None:
    import torch

    rows = torch.cat([kv_c[: len(slot_mapping)], k_pe[: len(slot_mapping)]], 1)
    stored = write.fp8_of(kv_cache, kv_cache_dtype)
    paging.write(kv_cache, slot_mapping, rows if stored is None else quantised(rows, scale, stored))
