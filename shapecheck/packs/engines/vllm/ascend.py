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
from shapecheck.packs.engines.vllm import ascend_features, balancing, exceptions
from shapecheck.packs.engines.vllm.common import Vllm, base_of, choices, pretend_installed, release_in
from shapecheck.sweep import Device, Limits

_GROUPS = ("vllm.platform_plugins", "vllm.general_plugins")
_VENDORS = "acl acl.rt"
_WITH_EXPERTS = ("moe", "mla", "sparse", "compressed", "hybrid", "sinks")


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
        __tracebackhide__ = True
        common = torch.promote_types(input.dtype, mat2.dtype)
        return bmm(input.to(common), mat2.to(common), **options).to(input.dtype)

    def counting(input: Any, *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        return histc(input.double(), *args, **options).to(input.dtype)

    patches.attribute(torch, "bmm", promoting)
    patches.attribute(torch, "histc", counting)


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
    modules = ("vllm_ascend.ops", "vllm_ascend.worker.worker", "vllm_ascend.patch.worker")
    server, samplers = balancing.BalancedServer, (*Vllm.samplers, "reduce-sample", "block-verify")
    runner_files: ClassVar = {
        "": "vllm_ascend/worker/model_runner_v1.py",
        "v2": "vllm_ascend/worker/v2/model_runner.py",
    }

    def versions(self, features: Collection[str]) -> dict[str, str]:
        return {"chip": "A3" if "a3" in features else "950" if "a5" in features else "A2"}

    def factors(self, source: Path) -> list[Sequence[str]]:
        return [*super().factors(source), *choices(ascend_features.FACTORS)]

    def families(self, source: Path) -> list[list[Sequence[str]]]:
        first, *others = self.runners(source)
        dense = [[first] if factor == [first, *others] else factor for factor in self.dense(source)]
        families = [[*choices(line), [first]] for line in ascend_features.FAMILIES.strip().splitlines()]
        second = ascend_features.SECOND_RUNNER.strip().splitlines()
        return [dense, *families, *([*choices(line), [name]] for name in others for line in second)]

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
        # Sparse attention takes a request's first token for a prefill, which a real decode node is spared.
        if "sparse" in features and "decode-node" in features:
            return False
        # An adapter wraps the router too, and with so few experts that is narrower than its kernels take.
        if any("lora" in name for name in features) and not {*features}.isdisjoint(_WITH_EXPERTS):
            return False
        is_balanced = not {"eplb", "expert-map", "shifted-map"}.isdisjoint(features)
        return super().allows(features) and not (is_balanced and "v2" in features)

    def can_fork(self, features: Collection[str]) -> bool:
        return "eplb" not in features

    def options(self, features: Collection[str], limits: Limits, model: Path) -> dict[str, Any]:
        own = {key: value for name in features for key, value in ascend_features.SWITCHES.get(name, {}).items()}
        if "older-cann" in features:
            vars(importlib.import_module("torch_npu"))["npu_chunk_gated_delta_rule"] = None  # The engine tries it.
        own |= balancing.options(features, limits, model)
        if hasattr(importlib.import_module("vllm_ascend.ascend_config").AscendConfig, "runtime_config_path"):
            own["runtime_config_path"] = str(model.parent / "runtime" / "runtime_config.json")
        options = super().options(features, limits, model) | {"additional_config": {"enable_cpu_binding": False, **own}}
        return options | ({"max_logprobs": 0} if "reduce-sample" in features else {})  # As its manual demands.


Ascend()
