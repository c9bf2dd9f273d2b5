"""`torch_npu.npu_scatter_pa_cache`, which writes one cache."""

from jaxtyping import Integer, Shaped

from shapecheck import contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend.cache.reshape_and_cache import SLOT_COUNT, check_slots
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import paging
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, dtype, lengths, not_covered, on_device, tensor


@contract_for("torch_npu.npu_scatter_pa_cache", aliases=["torch.ops.npu.npu_scatter_pa_cache"])
def npu_scatter_pa_cache(
    key: Shaped[Array, "..."],
    slot_mapping: Integer[Array, "..."],
    *,
    compress_lens: Array | None = None,
    compress_seq_offsets: Array | None = None,
    seq_lens: Array | None = None,
    key_cache: Shaped[Array, "..."],
) -> Array:
    require(on_device(key, slot_mapping, key_cache), ON_NPU)
    require(key.dtype == key_cache.dtype, common.MIXED_DTYPES)
    require(dtype(slot_mapping) in ("int32", "int64"), atb.INDEX_DTYPE)
    if compress_lens is not None or seq_lens is not None:
        not_covered("compressed caches")
    require(key.ndim == 3 and slot_mapping.ndim == 1 and key_cache.ndim == 4, common.RANK, stop=True)
    require(key_cache.shape[2:] == key.shape[1:], atb.CACHE_SHAPE)
    require(len(slot_mapping) == key.shape[0], SLOT_COUNT)
    check_slots(lengths(slot_mapping), key_cache.shape[0], key_cache.shape[1])
    if compress_seq_offsets is not None:
        skip("compress_seq_offsets")
    return tensor(key_cache.shape, key_cache.dtype)


@reference_for("torch_npu.npu_scatter_pa_cache", outputs=["key_cache"])
def compute(key: Array, slot_mapping: Array, key_cache: Array) -> Array:
    paging.write(key_cache, slot_mapping, key)
    return key_cache
