"""The methods through which SGLang's FlashAttention backend calls whichever build of the kernels it has loaded."""

from typing import Any

from shapecheck import contract_for
from shapecheck.packs.cuda.sglang_attention import kvcache, varlen

BACKEND = "sglang.srt.layers.attention.flashattention_backend.FlashAttentionBackend"


@contract_for(f"{BACKEND}.flash_attn_varlen_func", guarded=False)
def packed(self: Any, *args: Any, **kwargs: Any) -> Any:
    return varlen.flash_attn_varlen_func(*args, **kwargs)


@contract_for(f"{BACKEND}.flash_attn_with_kvcache", guarded=False)
def paged(self: Any, *args: Any, k_descale: Any = None, v_descale: Any = None, **kwargs: Any) -> Any:
    """It fits the scales to the batch by itself."""
    return kvcache.flash_attn_with_kvcache(*args, **kwargs)
