"""Tiny random models of each architecture, as transformers builds them."""

import copy
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from shapecheck.sweep.configurations import WINDOW
from shapecheck.sweep.schedules import VOCABULARY

Weights = dict[str, torch.Tensor]

EXPERTS = 8
COMPRESS_RATIOS = [0, 4, 128]
SIZES: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
# The kernels for latent attention take DeepSeek's widths alone.
_DEEPSEEK = {
    **_ROUTED,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": EXPERTS,
    "n_group": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 1.5,
}
# With these, a block of 128 keys is as large as a state, so an engine need not enlarge its blocks.
_LINEAR = {
    "num_hidden_layers": 3,  # As in real models, those with full attention are the fewer, and so share a block table.
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "rotary_pct": 0.25,  # transformers 5.27 drops the one above, which vllm-ascend reads. vLLM restores it from this.
}
_SECTIONS = {
    "rope_type": "default",
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024, "beta_fast": 32, "beta_slow": 1}
# In the form of DeepSeek-V4's own file, which transformers rewrites and engines read. The kernels fix most of these.
_COMPRESSED: dict[str, Any] = {
    **_ROUTED,
    "hidden_size": 4096,
    "num_hidden_layers": 3,
    "compress_ratios": COMPRESS_RATIOS,
    "num_hash_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "n_routed_experts": EXPERTS,
    "num_nextn_predict_layers": 0,
    "rope_parameters": _YARN,
}
_ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "window": ("Mistral", {"sliding_window": WINDOW}),
    "qwen": ("Qwen3", {}),
    "moe": ("Qwen3Moe", {**_ROUTED, "num_experts": EXPERTS}),
    "mla": ("DeepseekV3", _DEEPSEEK),
    "sparse": ("DeepseekV32", _DEEPSEEK | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}),
    "compressed": ("DeepseekV4", _COMPRESSED),
    "hybrid": ("Qwen3Next", {**_ROUTED, **_LINEAR, "num_experts": EXPERTS, "shared_expert_intermediate_size": 64}),
    "hybrid-dense": ("Qwen3_5", _LINEAR | {"rope_parameters": _SECTIONS}),
    "sinks": ("GptOss", {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "sliding_window": WINDOW}),
}
_CHANGES: dict[str, dict[str, Any]] = {
    "one-kv-head": {"num_key_value_heads": 1},
    "odd-width": {"intermediate_size": 272},  # Eight and a half groups of 32.
    "wide": {"hidden_size": 1024},  # The least that some kernels take.
    "head128": {"head_dim": 128},
    "six-heads": {"num_attention_heads": 6, "num_key_value_heads": 6, "hidden_size": 96},  # No power of two.
    "yarn": {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
}


def rounded(weights: torch.Tensor) -> torch.Tensor:
    """To numbers that float16 and bfloat16 both hold."""
    return weights.bfloat16().half().float()


def _chosen(features: Collection[str]) -> tuple[str, dict[str, Any]]:
    kind, sizes = next((_ARCHITECTURES[name] for name in features if name in _ARCHITECTURES), ("Llama", {}))
    for name in features:
        sizes = sizes | _CHANGES.get(name, {})
    return kind, SIZES | sizes


def make(features: Collection[str]) -> Any:
    kind, sizes = _chosen(features)
    architecture = getattr(transformers, f"{kind}ForCausalLM")
    config = architecture.config_class(**copy.deepcopy(sizes), architectures=[architecture.__name__])
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model: Any = architecture._from_config(config, **options).eval().requires_grad_(False)
    for name, weights in model.named_parameters():
        weights.copy_(rounded(_drawn(name, weights)))
    if routers_of(model):
        _route_by_token(model)
    return model


def checkpoint(model: Any, features: Collection[str], folder: Path) -> tuple[dict[str, Any], Weights]:
    """Its configuration and weights, as its makers publish them."""
    model.save_pretrained(folder)
    config, weights = model.config.to_dict() | _chosen(features)[1], load_file(folder / "model.safetensors")
    if model.config.model_type == "deepseek_v4":
        config = {name: value for name, value in config.items() if "layer_types" not in name}
        names = {"hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm.", "model.": "", "embed_tokens": "embed"}
        for old, new in names.items():
            weights = {name.replace(old, new): each for name, each in weights.items()}
    return config, weights


def with_vision(config: dict[str, Any], weights: Weights) -> tuple[dict[str, Any], Weights]:
    """Qwen3.5 is published only as the text part of a model that also sees."""
    whole = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": config}
    moved = {re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): weights[name] for name in weights}
    return whole | {"vision_config": {"depth": 1}, "tie_word_embeddings": False}, moved


def _drawn(name: str, weights: torch.Tensor) -> torch.Tensor:
    """The usual small weights give flat attention, under which a wrong key or position hardly shows."""
    noise = torch.randn_like(weights)
    if "norm" in name:
        return weights + 0.1 * noise
    if name.endswith("A_log"):  # A slow decay, so that a wrong state still shows some tokens later.
        return noise * 0.3 - 3
    if "embed" in name or name.endswith(("sinks", "position_bias")):
        return noise
    if name.endswith(("bias", "base", "scale")):
        return 0.1 * noise + name.endswith("scale")
    return noise * (0.4 if _is_output(name) else 1.5) * float(weights.shape[-1] ** -0.5)


def _is_output(name: str) -> bool:
    return any(f".{part}_proj" in name for part in ("down", "o", "o_b", "out"))


def routers_of(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if name.endswith(("mlp.gate", "mlp.router"))]


def _route_by_token(model: Any) -> None:
    """A near tie between experts would make a right engine differ widely from the plain model.

    So the routers read channels that only the embedding writes, with values far apart. Those of one half are all higher
    than the other's, which settles the choice between two groups too.
    """
    half = EXPERTS // 2
    for row in model.model.embed_tokens.weight:
        order = torch.cat([torch.randperm(half), half + torch.randperm(half)]) ^ half * torch.randint(2, ())
        row[order] = torch.linspace(1.75, -1.75, EXPERTS)
    for name, weights in model.named_parameters():
        if _is_output(name):
            is_transposed = model.config.model_type == "gpt_oss" and "experts" in name
            weights.narrow(-1 if is_transposed or name.endswith("bias") else -2, 0, EXPERTS).zero_()
        elif name.endswith("post_attention_layernorm.weight"):
            weights[:EXPERTS] = weights.mean().round()
    for at, router in enumerate(routers_of(model)):
        for weights in router.parameters():
            weights.zero_()
        if hasattr(router, "tid2eid"):  # A table in place of the choice.
            router.tid2eid.copy_(model.model.embed_tokens.weight[:, :EXPERTS].topk(2).indices ^ 3 * at % EXPERTS)
        router.weight[torch.arange(EXPERTS) ^ 3 * at % EXPERTS, torch.arange(EXPERTS)] = 1
