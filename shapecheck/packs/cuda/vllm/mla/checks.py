"""Rules that the kernels for the latent cache share."""

from shapecheck import require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda.vllm import reshape_and_cache as write
from shapecheck.vocabulary import Array, dtype, itemsize, not_covered

SOURCE = "source: vLLM 1549683e, cache_kernels.cu; the messages in the wheel of 0.35.0"


def check_kind(cache: Array, rows: Array, kv_cache_dtype: str, scale: Array) -> None:
    """`rows` are what goes into the cache, or comes out of it."""
    if kv_cache_dtype == "fp8_ds_mla" or write.is_nvfp4(kv_cache_dtype):
        not_covered("a latent cache with scales in its entries has no contract")
    require(kv_cache_dtype in write.KINDS, write.KIND, stop=True)
    require(dtype(rows) in write.DTYPES, common.INPUT_DTYPE)
    if kv_cache_dtype in write.PLAIN_KINDS:
        require(dtype(cache) == dtype(rows), write.CACHE_DTYPE)
    else:
        require(itemsize(cache) == 1, write.CACHE_DTYPE)
        require(dtype(scale) == "float32" and scale.numel() == 1, write.SCALES)
