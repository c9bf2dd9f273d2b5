"""vllm-ascend, on a pretend Atlas A2, A3 or A5."""

import ast
import importlib.util
import os
from collections.abc import Collection, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

from shapecheck import ContractError
from shapecheck.extend import Package, Patches
from shapecheck.packs.engines.vllm import balancing, exceptions
from shapecheck.packs.engines.vllm.common import Vllm, base_of, choices, pretend_installed, release_in
from shapecheck.sweep import Device, Limits

_GROUPS = ("vllm.platform_plugins", "vllm.general_plugins")
_VENDORS = "acl acl.rt"

_FACTORS = """|w8a8|w8a8-dynamic|w8a16|w4a4|flatquant|w4a8|w4a16|w8a8-fp8|mxfp8|mxfp4|w4a8-mxfp|c8
|eplb|expert-map|shifted-map |redundant"""
# A family to a line. Most have chunked prefill, as a server does unless told otherwise.
_FAMILIES = """
eager|decode-graph chunked tp2|pp2|tp2+dcp+one-kv-head |eagle3 |async
eager+chunked+tp2+pp2|decode-graph+chunked+tp4+reduce-sample
eager|decode-graph chunked+moe |tp2+ep|dp2+ep |routes
eager+tp2+ep+eplb|piecewise+tp2|eager+dp2+ep+routes+split-head|eager+tp2+ep+shifted-map chunked+moe
eager+tp2+eplb+redundant|decode-graph+dp2|eager+tp2+dp2+routes chunked+moe+wide+ep+a3
eager|decode-graph chunked+mla |mtp |tp2+dcp |async+prefix
eager+mtp+tp2+dcp|piecewise+mtp+preempt|eager+mtp+pp2|eager+mtp+pp2+async+drafts1|eager+fp16+six-heads+yarn chunked+mla
eager+mtp+expert-map+redundant|decode-graph+shared-dp|eager+fused-mc2+w8a8-dynamic chunked+mla+wide+tp2+ep+a3
eager|decode-graph+odd-size chunked+sparse |mtp
decode-graph+odd-size+mtp+dsa-cp|eager+dcp+interleave+prefix|eager+dcp chunked+sparse+tp2
eager+long sparse+int8-index|moe
eager+int8-latent|eager+w8a8-dynamic+int8-index chunked+sparse
eager+one-stream|decode-graph+async|eager+dsa-cp chunked+compressed+tp2
eager|decode-graph chunked+hybrid |mtp
eager+hybrid+prefix+tp2+dcp+one-kv-head|eager+hybrid+tp2+dcp+one-kv-head|piecewise+hybrid-dense+prefix+mtp chunked
eager|decode-graph chunked+sinks
eager|decode-graph chunked+qwen+head128+c8
eager|decode-graph chunked+qwen dflash|draft-model |tight
eager+medusa|eager+async+ngram-gpu|decode-graph+eagle3+eager-drafter|decode-graph+paged+qwen+head128+bf16 chunked
eager+chunked+eagle+unpadded|eager+chunked+ngram+block-verify|eager+block256
eager+lora|piecewise+lora+tp2|eager+lora128
eager+w8a8+tp2|piecewise+w8a8-dynamic|eager+w8a16|eager+w4a4 odd-width
eager+flatquant|eager+moe+w4a8+nz|eager+moe+w4a16|eager+moe+w8a8-dynamic+tp2+ep+eplb
eager+moe+w8a8-dynamic|decode-graph+mla+w8a8-dynamic+shared-overlap+six-heads
eager+a5+odd-width mxfp8|mxfp4|w8a8-fp8
eager+a5 mla+mxfp8+shared-overlap|moe+mxfp4|mla+w4a8-mxfp
decode-graph+eagle3+eager-drafter|eager+mla+mtp|eager+sparse+int8-index|eager+hybrid chunked+a5
"""
_SECOND_RUNNER = ("eager|decode-graph chunked+async |eagle3|moe+tp2+ep", "eager+chunked mla|hybrid|dflash+qwen")
# The features that are entries of `additional_config`.
_SWITCHES: dict[str, dict[str, Any]] = {
    "shared-dp": {"enable_shared_expert_dp": True},
    "shared-overlap": {"multistream_overlap_shared_expert": True},
    "fused-mc2": {"enable_fused_mc2": 1},
    "dsa-cp": {"enable_dsa_cp": True},
    "reduce-sample": {"enable_reduce_sample": True},
    "block-verify": {"rejection_sampler_config": {"enable_block_verify": True}},
    "nz": {"weight_nz_mode": 2},
    "one-stream": {"multistream_dsv4_dsa_overlap": False},
    "int8-index": {"enable_sparse_li_c8": True},
    "int8-latent": {"enable_sparse_sfa_c8": True},
    "split-head": {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}},
    "paged": {"pa_shape_list": [1, 2, 4]},
}


def _add_helpers(torch: Any, patches: Patches) -> None:
    """The compiled functions that are no kernels."""
    library = torch.library.Library("_C_ascend", "FRAGMENT")
    patches.callback(library._destroy)
    for schema in ("device_print(str msg) -> ()", "device_print_tensor(Tensor tensor) -> ()"):
        library.impl(library.define(schema), lambda value: None, "CPU")
    _widen_dtypes(torch, patches)
    patches.attribute(torch.distributed, "is_hccl_available", lambda: True)


def _widen_dtypes(torch: Any, patches: Patches) -> None:
    """The NPU's operators take some dtypes that the CPU's refuse."""
    bmm, histc = torch.bmm, torch.histc

    def promoting(input: Any, mat2: Any, **options: Any) -> Any:
        common = torch.promote_types(input.dtype, mat2.dtype)
        return bmm(input.to(common), mat2.to(common), **options).to(input.dtype)

    patches.attribute(torch, "bmm", promoting)
    patches.attribute(torch, "histc", lambda x, *args, **options: histc(x.double(), *args, **options).to(x.dtype))


Package("pretend_npu", hooks={"torch": Device("npu")})
Package(
    "vllm_ascend.vllm_ascend_C",
    modules={"vllm_ascend.meta_registration": dict, **dict.fromkeys(_VENDORS.split(), dict)},
    operators=["_C_ascend"],
    placeholders=r"acl\..*",
    hooks={"torch": _add_helpers, **exceptions.VLLM, **exceptions.ASCEND},
)


def _entry_points(source: Path) -> str:
    """As a checkout's setup.py declares them."""
    declared: dict[str, list[str]] = {_GROUPS[0]: ["ascend = vllm_ascend:register"]}
    for node in ast.walk(ast.parse(file.read_bytes())) if (file := source / "setup.py").is_file() else ():
        if isinstance(node, ast.keyword) and node.arg == "entry_points":
            declared = ast.literal_eval(node.value)
    return "".join(f"[{group}]\n" + "".join(f"{line}\n" for line in declared.get(group, ())) for group in _GROUPS)


def _vllm_for(source: Path) -> str | None:
    """A checkout names the release of vLLM that it is for, and a release has the same number."""
    tag = source / ".github" / "vllm-release-tag.commit"
    version = tag.read_text(encoding="utf-8-sig") if tag.is_file() else release_in("vllm_ascend", source)
    return version and base_of(version)


class Ascend(Vllm):
    name, packages, block_size = "vllm-ascend", ("vllm_ascend", "vllm"), 128
    stand_ins = ("torch_npu", "pretend_npu", "triton", "torchvision", "fla_npu", "vllm_ascend.vllm_ascend_C")
    modules = ("vllm_ascend.ops", "vllm_ascend.worker.worker")
    server, samplers = balancing.BalancedServer, (*Vllm.samplers, "reduce-sample", "block-verify")
    runner_files: ClassVar = {
        "": "vllm_ascend/worker/model_runner_v1.py",
        "v2": "vllm_ascend/worker/v2/model_runner.py",
    }

    def versions(self, features: Collection[str]) -> dict[str, str]:
        return {"chip": "A3" if "a3" in features else "950" if "a5" in features else "A2"}

    def factors(self, source: Path) -> list[Sequence[str]]:
        return [*super().factors(source), *choices(_FACTORS), ("", *_SWITCHES), ("", "a3", "a5")]

    def families(self, source: Path) -> list[list[Sequence[str]]]:
        first, *others = self.runners(source)
        dense = [[first] if factor == [first, *others] else factor for factor in self.dense(source)]
        families = [[*choices(line), [first]] for line in _FAMILIES.strip().splitlines()]
        return [dense, *families, *([*choices(line), [name]] for name in others for line in _SECOND_RUNNER)]

    def prepare(self, source: Path, scratch: Path) -> None:
        wanted = _vllm_for(source)
        mend = f"run `pip install --no-deps vllm{f'=={wanted}' * bool(wanted)}`"
        if not importlib.util.find_spec("vllm"):
            raise ContractError(f"vllm-ascend needs vLLM, which is not installed; {mend}")
        found = next((each.version for each in metadata.distributions(name="vllm")), "dev")
        if wanted and "dev" not in found and base_of(found) != wanted and "VLLM_VERSION" not in os.environ:
            raise ContractError(f"this vllm-ascend is for vLLM {wanted}, but {found} is installed; {mend}")
        super().prepare(source, scratch)
        if release_in("vllm_ascend", source) is None:
            pretend_installed("vllm_ascend", "0.dev0", _entry_points(source), scratch)

    def allows(self, features: Collection[str]) -> bool:
        """The second runner has other settings for balancing experts. Chunks and prefixes force blocks of 128."""
        if "block256" in features and not {"chunked", "prefix"}.isdisjoint(features):
            return False
        is_balanced = not {"eplb", "expert-map", "shifted-map"}.isdisjoint(features)
        return super().allows(features) and not (is_balanced and "v2" in features)

    def can_fork(self, features: Collection[str]) -> bool:
        return "eplb" not in features

    def options(self, features: Collection[str], limits: Limits, model: Path) -> dict[str, Any]:
        own = {key: value for name in features for key, value in _SWITCHES.get(name, {}).items()}
        own |= balancing.options(features, limits, model)
        if hasattr(importlib.import_module("vllm_ascend.ascend_config").AscendConfig, "runtime_config_path"):
            own["runtime_config_path"] = str(model.parent / "runtime" / "runtime_config.json")
        options = super().options(features, limits, model) | {"additional_config": {"enable_cpu_binding": False, **own}}
        return options | ({"max_logprobs": 0} if "reduce-sample" in features else {})  # As its manual demands.


Ascend()
