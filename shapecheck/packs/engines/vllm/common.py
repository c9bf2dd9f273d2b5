"""What sweeping vLLM takes, on any platform."""

import importlib.util
import json
import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

from shapecheck import ContractError
from shapecheck.packs.engines.vllm import decode_node, executor
from shapecheck.packs.engines.vllm.server import VllmServer
from shapecheck.sweep import Engine, Limits, Server

GRAPH_MODES = {
    "piecewise": "PIECEWISE",
    "decode-graph": "FULL_DECODE_ONLY",
    "full-graph": "FULL",
    "both-graphs": "FULL_AND_PIECEWISE",
}
_METHODS = ("ngram", "ngram-gpu", "eagle", "eagle3", "mtp", "draft-model", "dflash", "dspark", "medusa")
_MODELS = "|window|qwen|moe|mla|sparse|compressed|hybrid|hybrid-dense|sinks"
_FACTORS = f"""|async |chunked |prefix |preempt {_MODELS} |one-kv-head |odd-width |wide |head128
|six-heads |yarn |bf16|fp16 |block32|block256 |lora|lora128 |drafts1|drafts5 |eager-drafter |unpadded
|tight |long |odd-size |tp2|tp4 |pp2 |dp2 |ep |dcp |interleave |routes |decode-node"""
# Each feature, and others of which it needs one.
_NEEDS = {
    "mtp": "mla sparse compressed hybrid hybrid-dense",
    "dflash": "qwen",
    "dspark": "qwen",
    "six-heads": "mla",
    "tight": "chunked",
    "decode-node": "chunked",
    "dcp": "tp2 tp4",
    "interleave": "dcp",
    "compressed": "tp2 tp4",  # On one rank the scheduler's block size overwrites the model's.
    "ep": "tp2 tp4 dp2",
    **dict.fromkeys(["drafts1", "drafts5", "eager-drafter", "unpadded"], " ".join(_METHODS)),
}
_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_USE_AOT_COMPILE": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1",
    "VLLM_ENABLE_CUDAGRAPH_GC": "1",  # Or vLLM thaws the heap that all forks share.
    "NUMBA_DISABLE_JIT": "1",
}
_SHARED = """vllm.engine.arg_utils vllm.v1.engine.llm_engine vllm.v1.engine.core vllm.v1.executor.uniproc_executor
vllm.model_executor.models.llama transformers.models.llama.modeling_llama
transformers.models.mistral.modeling_mistral"""


def choices(text: str) -> list[Sequence[str]]:
    """Factors, with spaces between them and `|` between their features."""
    return [factor.split("|") for factor in text.split()]


def pretend_installed(name: str, version: str, entry_points: str, scratch: Path) -> None:
    """A checkout that is not built has no metadata."""
    (folder := scratch / "site" / f"{name}-{version}.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n", encoding="utf-8")
    (folder / "entry_points.txt").write_text(entry_points, encoding="utf-8")
    sys.path.insert(0, str(folder.parent))


def release_in(name: str, source: Path) -> str | None:
    """Of a package that is installed in this folder."""
    return next((found.version for found in metadata.distributions(name=name, path=[str(source)])), None)


def base_of(version: str) -> str:
    return re.sub(r"^v?(\d+(\.\d+){0,2}).*", r"\1", version.strip())


class Vllm(Engine):
    modules: Sequence[str] = ()
    server = VllmServer
    # A warm-up writes all its tokens to block 0, which nothing reads.
    waived_at_start = ("cache-write-slot-twice", "slot-written-twice")
    samplers: ClassVar[tuple[str, ...]] = ("ngram", "ngram-gpu", "dflash", "v2")
    runner_files: ClassVar[Mapping[str, str]]

    def runners(self, source: Path) -> Sequence[str]:
        """The features that choose a model runner. The first needs no name."""
        return [name for name, file in self.runner_files.items() if (source / file).exists()] or [""]

    def factors(self, source: Path) -> list[Sequence[str]]:
        return [("eager", *GRAPH_MODES), ("", *_METHODS), self.runners(source), *choices(_FACTORS)]

    def dense(self, source: Path) -> list[Sequence[str]]:
        """The family of plain models on one rank."""
        switches = choices("|async |chunked |prefix |preempt |window")
        return [("eager", *GRAPH_MODES), ("", "ngram", "eagle", "eagle3"), self.runners(source), *switches]

    def allows(self, features: Collection[str]) -> bool:
        """vLLM has its n-gram lookup only for the first runner, and without async scheduling."""
        given = set(features)
        if any(name in given and given.isdisjoint(needs.split()) for name, needs in _NEEDS.items()):
            return False
        # These drafters are for a Llama, whose stages do not pass on the hidden states that EAGLE3 reads.
        is_mixed = given & {"eagle", "eagle3"} and given & {*_MODELS.split("|"), "pp2"}
        return not is_mixed and not ("ngram" in given and given & {"async", "v2"})

    def prepare(self, source: Path, scratch: Path) -> None:
        if not importlib.util.find_spec("vllm"):
            raise ContractError("vLLM is not installed; run `pip install --no-deps vllm`")
        for name in [name for name in os.environ if name.startswith("VLLM_") and name != "VLLM_VERSION"]:
            del os.environ[name]
        homes = ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "TORCHINDUCTOR_CACHE_DIR")
        os.environ.update(_ENVIRONMENT | dict.fromkeys(homes, str(scratch)))

    def load(self) -> None:
        sys.modules["vllm.cumem_allocator"] = None  # type: ignore[assignment]  # It links to CUDA's driver.
        importlib.import_module("vllm.plugins").load_general_plugins()
        importlib.import_module("vllm.platforms").current_platform.pre_register_and_update()
        for name in (*_SHARED.split(), *self.modules):
            importlib.import_module(name)

    def options(self, features: Collection[str], limits: Limits, model: Path) -> dict[str, Any]:
        mode = next((mode for name, mode in GRAPH_MODES.items() if name in features), None)
        graphs = {"cudagraph_mode": mode, "cudagraph_capture_sizes": list(limits.captures)}
        return {
            "model": str(model),
            "dtype": limits.dtype,
            "seed": 0,
            "max_logprobs": 3,
            "skip_tokenizer_init": True,
            "use_tqdm_on_load": False,
            "enforce_eager": mode is None,
            "compilation_config": graphs if mode else {},
            "block_size": limits.block,
            "num_gpu_blocks_override": limits.blocks,
            "kv_cache_memory_bytes": 2**26,
            "max_num_seqs": limits.requests,
            "max_num_batched_tokens": limits.budget,
            "max_model_len": limits.length,
            "async_scheduling": "async" in features,
            "enable_chunked_prefill": "chunked" in features,
            "enable_prefix_caching": "prefix" in features,
            "tensor_parallel_size": limits.tensor,
            "pipeline_parallel_size": limits.pipeline,
            "data_parallel_size": limits.data,
            "decode_context_parallel_size": limits.context,
            "cp_kv_cache_interleave_size": limits.block if "interleave" in features else 1,
            "enable_expert_parallel": "ep" in features,
            "enable_return_routed_experts": "routes" in features,
            "disable_custom_all_reduce": True,
        }

    def start(self, features: Collection[str], limits: Limits, files: Mapping[str, Path]) -> Server:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int("v2" in features))
        options = self.options(features, limits, files["model"])
        if limits.ranks > 1:
            options["distributed_executor_backend"] = "external_launcher" if limits.data > 1 else executor.in_step()
        if limits.drafts:
            method = next(name for name in _METHODS if name in features).replace("-", "_")
            own: dict[str, Any] = {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if "ngram" in method else {}
            own |= {"model": str(files["drafter"])} if "drafter" in files else {}
            own |= {"enforce_eager": True} if "eager-drafter" in features else {}
            own |= {"disable_padded_drafter_batch": True} if "unpadded" in features else {}
            options["speculative_config"] = {"method": method, "num_speculative_tokens": limits.drafts, **own}
        options |= decode_node.options() if "decode-node" in features else {}
        options |= {"language_model_only": True} if "hybrid-dense" in features else {}
        if "adapter" in files:
            rank = json.loads((files["adapter"] / "adapter_config.json").read_bytes())["r"]
            options |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": 2}
        return self.server(options, files.get("adapter"))
