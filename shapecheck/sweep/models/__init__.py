"""The files of a configuration's model, drafter and adapter, and what they compute in plain float32."""

import copy
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from shapecheck.sweep.configurations import ADAPTER_RANKS, DRAFT_MODELS, dtype_of
from shapecheck.sweep.models import drafters, quantising, targets
from shapecheck.sweep.models.targets import Weights


class Model:
    """`files` has a folder for the `model`, and perhaps for a `drafter` and an `adapter`.

    `tolerance` is for a log-probability. docs/sweep.md gives the errors of right runs.
    """

    def __init__(self, features: Collection[str], folder: Path) -> None:
        torch.manual_seed(0)
        self.files, self._folder = dict[str, Path](), folder
        self.tolerance = 1.5 if "fp8" in features else 0.04 if dtype_of(features) == "float16" else 0.15
        self.target = targets.make(features)
        self.has_plain_caches = not {"fp8", "c8", "mla", "sparse", "compressed", "hybrid", "hybrid-dense"} & {*features}
        scheme = next((quantising.SCHEMES[name] for name in features if name in quantising.SCHEMES), None)
        for name, each in self.target.named_parameters():
            each *= scheme.gain if scheme and "down_proj" in name else 1
        config, weights = targets.checkpoint(self.target, features, folder / "plain")
        if scheme:
            quantising.round_weights(self.target, scheme)
            self.tolerance = scheme.tolerance
        self.method = next((name for name in features if name in DRAFT_MODELS), None)
        self.drafter = drafters.drafter_for(self.method, self.target, weights) if self.method else None
        if self.drafter and self.drafter.within:
            config, weights = config | self.drafter.config, weights | self.drafter.weights
        elif self.drafter:
            self.files["drafter"] = self._save("drafter", self.drafter.config, self.drafter.weights)
        config, weights = targets.with_vision(config, weights) if "hybrid-dense" in features else (config, weights)
        weights, description = quantising.quantised(weights, scheme) if scheme else (weights, {})
        is_within = "quant_method" in description
        self.files["model"] = self._save(
            "model", config | {"quantization_config": description} if is_within else config, weights
        )
        if description and not is_within:
            (folder / "model" / "quant_model_description.json").write_text(json.dumps(description), encoding="ascii")
        rank = next((ADAPTER_RANKS[name] for name in features if name in ADAPTER_RANKS), 0)
        self._adapted = self._adapt(rank) if rank else self.target

    def _save(self, name: str, config: dict[str, Any], weights: Weights, prefix: str = "") -> Path:
        (folder := self._folder / name).mkdir(exist_ok=True)
        (folder / f"{prefix}config.json").write_text(json.dumps(config, default=str), encoding="ascii")
        save_file({name: each.clone() for name, each in weights.items()}, folder / f"{prefix}model.safetensors")
        return folder

    def _adapt(self, rank: int) -> Any:
        """Writes a LoRA adapter, and gives the model with that merged in."""
        merged, weights = copy.deepcopy(self.target), Weights()
        for name, linear in merged.named_modules():
            if name.endswith("_proj"):
                down = targets.rounded(torch.randn(rank, linear.in_features) * linear.in_features**-0.5)
                up = targets.rounded(torch.randn(linear.out_features, rank) * 0.4 * rank**-0.5)
                weights |= {
                    f"base_model.model.{name}.lora_A.weight": down,
                    f"base_model.model.{name}.lora_B.weight": up,
                }
                linear.weight += up @ down
        config = {"r": rank, "lora_alpha": rank, "target_modules": sorted({name.split(".")[-3] for name in weights})}
        self.files["adapter"] = self._save("adapter", config, weights, prefix="adapter_")
        return merged

    def routes(self, tokens: list[int]) -> torch.Tensor:
        """The experts of each token in each layer that has some, in rising order. They follow from the token alone."""
        embedded, count = self.target.model.embed_tokens.weight[tokens], self.target.config.num_experts_per_tok
        scores = torch.stack([embedded @ router.weight.T for router in targets.routers_of(self.target)], 1)
        return scores.topk(count).indices.sort().values

    def run(self, tokens: list[int], is_adapted: bool = False, keeps_caches: bool = False) -> Any:
        """The logits, and if asked for all keys and values."""
        options = {"past_key_values": transformers.DynamicCache()} if keeps_caches else {"use_cache": False}
        return (self._adapted if is_adapted else self.target)(torch.tensor([tokens]), **options)
