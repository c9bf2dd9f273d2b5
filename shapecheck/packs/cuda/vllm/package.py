"""What `vllm.vllm_flash_attn` has beside its kernels, and how an installed vLLM is led to use them."""

import sys
from collections.abc import Callable
from typing import Any

from shapecheck.extend import Package, Patches

NAME = "vllm.vllm_flash_attn"
_WRITE, _MERGE = "vllm._custom_ops.reshape_and_cache_flash", "vllm._custom_ops.merge_attn_states"
_COMPILER = "compile_flash_attn_varlen_func_from_specs"


def is_fa_version_supported(fa_version: int, device: Any = None) -> bool:
    return fa_version in (2, 3)


def fa_version_unsupported_reason(fa_version: int, device: Any = None) -> str | None:
    return None if is_fa_version_supported(fa_version) else f"FlashAttention {fa_version} has no stand-in"


def _members() -> dict[str, Any]:
    probes = {function.__name__: function for function in (is_fa_version_supported, fa_version_unsupported_reason)}
    return {**probes, "FA2_AVAILABLE": True, "FA3_AVAILABLE": True, "DEFAULT_FA_VERSION": 2}


def _give(*kernels: str) -> Callable[[Any, Patches], None]:
    """For a module of an installed vLLM that binds these kernels by platform, and has none for a CPU."""

    def hook(module: Any, patches: Patches) -> None:
        for name in kernels:
            patches.attribute(module, name.rpartition(".")[2], patches.kernel(name))

    return hook


def _choose_flash_attention(module: Any, patches: Patches) -> None:
    """vLLM picks a version by the GPU. Without one it gets 3, which brings the rules on plans but lacks ALiBi."""
    if sys.modules["torch"].cuda.is_available():
        return
    _give(f"{NAME}.flash_attn_varlen_func", f"{NAME}.get_scheduler_metadata", _WRITE)(module, patches)
    if not hasattr(module, _COMPILER):  # Only FlashAttention 4 has it; vLLM's other platforms also give None.
        patches.attribute(module, _COMPILER, None)
    patches.attribute(module, "is_flash_attn_varlen_func_available", lambda: True)
    patches.attribute(
        module, "get_flash_attn_version", lambda requires_alibi=False, *_, **__: 2 if requires_alibi else 3
    )


Package(
    NAME,
    modules={NAME: _members, f"{NAME}.flash_attn_interface": _members},
    fallbacks={"vllm._custom_ops": dict},
    operators=["_C"],
    placeholders=rf"{NAME}.*\.({_COMPILER}|flash_attn_with_kvcache|sparse_attn_varlen_func)",
    hooks={
        "vllm._custom_ops": _give(_WRITE, _MERGE),
        "vllm.attention.utils.fa_utils": _choose_flash_attention,
        "vllm.v1.attention.backends.fa_utils": _choose_flash_attention,
        "vllm.v1.attention.backends.flash_attn": _choose_flash_attention,
        "vllm.attention.ops.merge_attn_states": _give(_MERGE),
        "vllm.v1.attention.ops.merge_attn_states": _give(_MERGE),
    },
)
