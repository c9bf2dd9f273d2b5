"""What `torch_npu` has beside its kernels, and what it adds to torch."""

import enum
import importlib
import types
from typing import Any

from shapecheck.extend import Package, Patches
from shapecheck.packs.ascend import storage
from shapecheck.packs.ascend.rotary import first_table
from shapecheck.packs.common import transformers
from shapecheck.packs.triton import ascend
from shapecheck.vocabulary import chip

# For each chip: its name, the number that the driver gives it, and vllm-ascend's name for its family.
_CHIPS = {
    "A2": ("Ascend910B3", 223, "A2"),
    "A3": ("Ascend910_9391", 250, "A3"),
    "310P": ("Ascend310P3", 202, "_310P"),
    "950": ("Ascend950", 260, "A5"),
}
_OWN_DTYPES = {"hifloat8": 290, "float8_e8m0fnu": 293, "float4_e2m1fn_x2": 296}
_CUBE_MATH = enum.IntEnum("_CUBE_MATH", "KEEP_DTYPE ALLOW_FP32_DOWN_PRECISION USE_FP16 USE_HF32 USE_FP32_ADD", start=0)
_BARE = "npu.memory _inductor contrib.transfer_to_npu multiprocessing.reductions profiler.dynamic_profile utils"
_HCCL = type("ProcessGroupHCCL", (), {"Options": type("Options", (), {})})
_CONFIG = types.SimpleNamespace(allow_internal_format=False)


def _chip() -> tuple[str, int, str]:
    return _CHIPS[chip() or "A2"]


def _npu() -> Any:
    return importlib.import_module("torch_npu.npu")


def _same_tensor(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """The storage format does not change what a tensor holds."""
    return tensor


def _empty_with_format(size: Any, *, acl_format: int = 2, **options: Any) -> Any:
    return importlib.import_module("torch").empty(size, **options)


def _formats() -> dict[str, Any]:
    """Every tensor stays in the plain format."""
    return {
        "Format": storage.FORMAT,
        "get_npu_format": storage.always_plain,
        "npu_format_cast": _same_tensor,
        "npu_format_cast_": _same_tensor,
        "empty_with_format": _empty_with_format,
    }


def _properties(device: Any = None) -> Any:
    return types.SimpleNamespace(name=_chip()[0], total_memory=_npu().mem_get_info()[1])


def _build_info() -> dict[str, Any]:
    """vllm-ascend generates this module when it is built for a chip."""
    name, _, family = _chip()
    return {"__device_type__": family, "__soc_version__": name.upper(), "__sleep_mode_enabled__": False}


def _build_for_chip(build_info: Any, patches: Patches) -> None:
    """A wheel is built for one chip, and refuses the others."""
    if chip():
        for name, value in _build_info().items():
            if name != "__sleep_mode_enabled__" and hasattr(build_info, name):
                patches.attribute(build_info, name, value)


def _add_cann(torch: Any, patches: Patches) -> None:
    if not hasattr(torch.version, "cann"):
        patches.attribute(torch.version, "cann", None)
    _add_widening_products(torch, patches)
    first_table.forget()  # Each use of the stand-ins is like a new process.
    patches.callback(first_table.forget)


def _add_widening_products(torch: Any, patches: Patches) -> None:
    """torch has no `out_dtype` for these on the CPU."""
    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)
    for name in ("mm.dtype", "bmm.dtype"):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU"):
            library.impl(name, lambda x, y, out_dtype: (x.float() @ y.float()).to(out_dtype), "CPU")


Package(
    "torch_npu",
    version="2.10.0",
    device="npu",
    modules={
        "torch_npu": lambda: _formats() | _OWN_DTYPES,
        "torch_npu._C": lambda: {"_NPUTaskGroupHandle": _npu().TaskGroup, "_weak_ref_tensor": _same_tensor},
        "torch_npu._C._distributed_c10d": lambda: {"ProcessGroupHCCL": _HCCL},
        "torch_npu.npu": lambda: {
            "get_device_name": lambda device=None: _chip()[0],
            "get_soc_version": lambda: _chip()[1],
            "get_device_properties": _properties,
            "config": _CONFIG,
            "matmul": types.SimpleNamespace(allow_hf32=False, cube_math_type=None),
            "CubeMathType": _CUBE_MATH,
        },
        "torch_npu.npu.streams": lambda: {name: getattr(_npu(), name) for name in ("Stream", "Event", "ExternalEvent")},
        "torch_npu.op_plugin.atb._atb_ops": lambda: {"_register_atb_extensions": lambda: None},
        **{f"torch_npu.{name}": dict for name in _BARE.split()},
    },
    fallbacks={"vllm_ascend._build_info": _build_info},
    placeholders=r".*\._*npu_\w*|torch_npu\.(profiler|npu\.memory|_C\.\w+|multiprocessing\.\w+)\..*",
    hooks={
        "torch": _add_cann,
        "triton": ascend.switch_on,
        "transformers.utils": transformers.look_again,
        "vllm_ascend._build_info": _build_for_chip,
    },
)
