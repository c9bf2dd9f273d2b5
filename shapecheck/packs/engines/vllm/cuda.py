"""vLLM's CUDA path with FlashAttention, on a pretend H100."""

import os
import sys
import types
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar

from shapecheck.extend import Package, Patches
from shapecheck.packs.engines.vllm import exceptions
from shapecheck.packs.engines.vllm.common import Vllm, choices, pretend_installed, release_in
from shapecheck.sweep import Device, Limits

_NAME, _CAPABILITY, _MEMORY = "NVIDIA H100", (9, 0), 80 * 2**30
# vLLM's fusion passes name these as they are imported.
_NAMED_ONLY = (
    "silu_and_mul_per_block_quant rms_norm_dynamic_per_token_quant rms_norm_per_block_quant fused_qk_norm_rope "
    "dynamic_scaled_fp8_quant dynamic_per_token_scaled_fp8_quant per_token_group_fp8_quant "
    "fused_add_rms_norm_static_fp8_quant rms_norm_static_fp8_quant silu_and_mul_quant"
)

# vLLM would reach NCCL and other GPUs' memory by itself. Without these, it falls back on torch.distributed.
_ENVIRONMENT = {
    "VLLM_PLUGINS": "",
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    **{f"VLLM_USE_DIRECT_DCP_{exchange}": "0" for exchange in ("A2A", "Q_GATHER", "KV_GATHER")},
}
# For the first model runner and for the last. Only a query above 512 tokens takes latent attention's prefill kernels.
_FAMILIES = (
    "eager+chunked+tp2+block32|piecewise+chunked+moe|eager+long+mla+fp16+prefix",
    "decode-graph+chunked+async+pp2|decode-graph+chunked+moe+tp2+ep|decode-graph+chunked+mla+mtp",
)


def _gpu() -> dict[str, Any]:
    properties = types.SimpleNamespace(name=_NAME, total_memory=_MEMORY, major=9, minor=0, multi_processor_count=132)
    vars(properties).update(is_integrated=False, gcnArchName="")
    return {
        "get_device_name": lambda device=None: _NAME,
        "get_device_capability": lambda device=None: _CAPABILITY,
        "get_device_properties": lambda device=None: properties,
    }


def _nvml() -> dict[str, Any]:
    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetCount": 8,
        "nvmlDeviceGetHandleByIndex": 0,
        "nvmlDeviceGetCudaComputeCapability": _CAPABILITY,
        "nvmlDeviceGetName": _NAME,
        "nvmlDeviceGetMemoryInfo": types.SimpleNamespace(total=_MEMORY),
    }
    members: dict[str, Any] = {name: lambda *args, answer=answer: answer for name, answer in answers.items()}
    return members | {"NVML_GPU_FABRIC_UUID_LEN": 16, "NVMLError": type("NVMLError", (Exception,), {})}


def _add_helpers(torch: Any, patches: Patches) -> None:
    """The compiled functions that are no kernels."""
    patches.attribute(torch.ops._C, "weak_ref_tensor", lambda tensor: tensor.detach())
    patches.attribute(torch.ops._C, "get_cuda_view_from_cpu_tensor", Device.view)
    for kind in ("fp8", "block_fp8", "fp4"):
        patches.attribute(torch.ops._C, f"cutlass_scaled_mm_supports_{kind}", lambda capability: False)
    patches.attribute(torch.cuda.memory, "get_allocator_backend", lambda: "pretend")
    # vLLM registers shapes for this operator, so torch must know it. `define` would take the stand-in for its own.
    library = torch.library.Library("_moe_C", "FRAGMENT")
    patches.callback(library._destroy)
    library.m.define("grouped_topk(Tensor scores) -> (Tensor, Tensor)", "", ())


Package("pretend_cuda", hooks={"torch": Device("cuda", _gpu)})
Package(
    "vllm._C_stable_libtorch",
    modules={"vllm._moe_C_stable_libtorch": dict, "vllm.third_party.pynvml": _nvml},
    operators=["_C", "_C_cache_ops", "_moe_C"],
    placeholders=rf"torch\.ops\._C\.({_NAMED_ONLY.replace(' ', '|')})",
    hooks={"torch": _add_helpers, **exceptions.VLLM},
)


class Cuda(Vllm):
    name, packages, block_size = "vllm-cuda", ("vllm",), 16
    stand_ins = ("pretend_cuda", "triton", "torchvision", "vllm.vllm_flash_attn", "vllm._C_stable_libtorch")
    modules = ("vllm.v1.worker.gpu_worker", "vllm.v1.attention.backends.flash_attn")
    runner_files: ClassVar = {"": "vllm/v1/worker/gpu_model_runner.py", "v2": "vllm/v1/worker/gpu/model_runner.py"}

    def factors(self, source: Path) -> list[Sequence[str]]:
        backend = source / "vllm/v1/attention/backends/flash_attn.py"
        has_cascade = backend.exists() and b"def cascade_attention" in backend.read_bytes()
        return [*super().factors(source), ("", "fp8", "cascade") if has_cascade else ("", "fp8")]

    def families(self, source: Path) -> list[list[Sequence[str]]]:
        runners = self.runners(source)
        own = [[*choices(line), [runner]] for line, runner in zip(_FAMILIES, (runners[0], runners[-1]), strict=True)]
        return [[*self.dense(source), self.factors(source)[-1]], *own]

    def allows(self, features: Collection[str]) -> bool:
        """An 8-bit cache is too coarse to judge drafts. vLLM cascades only in few configurations.

        Experts under data parallelism need NCCL itself.
        """
        if "dp2" in features and not {"moe", "mla"}.isdisjoint(features):
            return False
        drafts = not {"ngram", "eagle", "eagle3"}.isdisjoint(features)
        hinders = (
            drafts or "prefix" not in features or not {"v2", "window", "preempt", "full-graph"}.isdisjoint(features)
        )
        return (
            super().allows(features) and not ("fp8" in features and drafts) and not ("cascade" in features and hinders)
        )

    def prepare(self, source: Path, scratch: Path) -> None:
        super().prepare(source, scratch)
        os.environ.update(_ENVIRONMENT)
        if release_in("vllm", source) is None:
            pretend_installed("vllm", "0.dev0", "", scratch)

    def options(self, features: Collection[str], limits: Limits, model: Path) -> dict[str, Any]:
        options: dict[str, Any] = super().options(features, limits, model)
        options["attention_backend"] = "FLASH_ATTN_MLA" if "mla" in features else "FLASH_ATTN"
        is_traced = "piecewise" in features or "both-graphs" in features
        unfused = {"fuse_norm_quant": False, "fuse_act_quant": False}
        options["compilation_config"] |= (
            {"mode": 3, "backend": "eager", "pass_config": unfused} if is_traced else {"mode": 0}
        )
        if hasattr(sys.modules["vllm.config"].KernelConfig, "enable_jit_warmup"):  # It compiles kernels for the GPU.
            options["kernel_config"] = {"enable_jit_warmup": False}
        if "dcp" in features:  # The default's reduce-scatter needs NCCL in 0.27.1, and is left out in silence.
            options["dcp_comm_backend"] = "a2a"
        if "fp8" in features:
            options["kv_cache_dtype"] = "fp8"
        return options | ({"disable_cascade_attn": False} if "cascade" in features else {})


Cuda()
