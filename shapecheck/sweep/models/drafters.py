"""A tiny drafter for each method of speculation, and its drafts in plain float32.

Most are a layer of the target that is fed the token's embedding, so that they are often right and often wrong.
"""

import abc
import copy
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from shapecheck.sweep.models.targets import COMPRESS_RATIOS, EXPERTS, SIZES, Weights, rounded
from shapecheck.sweep.schedules import VOCABULARY


def _noise(*shape: int) -> Tensor:
    return rounded(0.16 * shape[-1] ** -0.5 * torch.randn(shape))


def _mixing(width: int) -> Tensor:
    """The channels that routers read keep their order."""
    return torch.cat([torch.eye(EXPERTS, width) / 16, _noise(width, width)[EXPERTS:]])


def _below(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}


def _under(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: each for name, each in weights.items()}


class Drafter(abc.ABC):
    """`saved` is the target's checkpoint. A drafter that is `within` it adds its `config` and `weights` to that."""

    within: ClassVar[bool] = False
    config: dict[str, Any]
    weights: Weights

    def __init__(self, target: Any, saved: Weights) -> None:
        self.target, self.width = target, target.config.hidden_size
        self._make(saved)

    @abc.abstractmethod
    def _make(self, saved: Weights) -> None: ...

    @abc.abstractmethod
    def logits(self, known: list[int], drafts: list[int]) -> Tensor:
        """A row for each draft, given those before it."""

    def _states(self, tokens: list[int]) -> list[Tensor]:
        """The input of each layer, then the last one's output, and that with its norm."""
        unnormed: list[Tensor] = []
        with self.target.model.norm.register_forward_pre_hook(lambda _, inputs: unnormed.extend(inputs)):
            *inputs, last = self.target(
                torch.tensor([tokens]), output_hidden_states=True, use_cache=False
            ).hidden_states
        return [each[0] for each in (*inputs, *unnormed, last)]

    def _norm(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, [self.width], eps=self.target.config.rms_norm_eps)

    def _through(self, layer: Any, x: Tensor, seen: int = 0) -> Tensor:
        """For a layer of transformers, or its attention. Each row sees those before it, and the first `seen`."""
        positions = torch.arange(len(x))[None]
        mask = torch.full((1, 1, len(x), len(x)), -torch.inf).triu(1)
        mask[..., :seen] = 0
        turns = self.target.model.rotary_emb(x, positions)
        output = layer(x[None], position_embeddings=turns, attention_mask=mask, position_ids=positions)
        return (output[0] if isinstance(output, tuple) else output)[0]  # type: ignore[no-any-return]


class _Chained(Drafter):
    """It pairs each token with the hidden state of the one before, and goes on from its own."""

    @abc.abstractmethod
    def _step(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """What the head reads, and the next hidden state."""

    def _first(self, states: list[Tensor]) -> Tensor:
        return states[-1]

    def logits(self, known: list[int], drafts: list[int]) -> Tensor:
        hidden, rows = self._first(self._states(known[:-1])), []
        for count in range(len(drafts)):
            read, carried = self._step(self.target.model.embed_tokens(torch.tensor(known[1:] + drafts[:count])), hidden)
            rows.append(self.target.lm_head(read[-1]))
            hidden = torch.cat([hidden, carried[-1:]])
        return torch.stack(rows)

    def _one_llama_layer(self) -> dict[str, Any]:
        sizes = {name: getattr(self.target.config, name) for name in SIZES} | {"num_hidden_layers": 1}
        config: dict[str, Any] = transformers.LlamaConfig(**sizes).to_dict()
        return config | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": VOCABULARY}


class Eagle(_Chained):
    def _make(self, saved: Weights) -> None:
        self._layer = copy.deepcopy(self.target.model.layers[0])
        self._layer.input_layernorm = torch.nn.Identity()
        self.config = self._one_llama_layer()
        self.weights = _under("layers.0.", self._layer.state_dict())
        self.weights["fc.weight"] = torch.cat([torch.eye(self.width), _noise(self.width, self.width)], 1)

    def _step(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        output = self._through(self._layer, F.linear(torch.cat([embedded, hidden], -1), self.weights["fc.weight"]))
        return output, output


class Eagle3(_Chained):
    # It reads the hidden states after this many layers. vLLM overwrites those after none, so no real drafter does.
    _TAPPED = (1, 2)

    def _make(self, saved: Weights) -> None:
        self._layer = layer = copy.deepcopy(self.target.model.layers[0])
        for linear in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
            linear.weight.data = torch.cat([linear.weight, _noise(*linear.weight.shape)], 1)
        tapped = {"eagle_aux_hidden_state_layer_ids": self._TAPPED}
        self.config = self._one_llama_layer() | tapped | {"eagle_config": tapped}
        self.weights = _under("layers.0.", {**layer.state_dict(), "hidden_norm.weight": torch.ones(self.width)}) | {
            "fc.weight": torch.cat([_noise(self.width, self.width), torch.eye(self.width) / 4], 1),
            "norm.weight": saved["model.norm.weight"],
            "lm_head.weight": saved["lm_head.weight"],
        }

    def _first(self, states: list[Tensor]) -> Tensor:
        return F.linear(torch.cat([states[at] for at in self._TAPPED], -1), self.weights["fc.weight"])

    def _step(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        layer = self._layer
        x = hidden + self._through(
            layer.self_attn, torch.cat([layer.input_layernorm(embedded), self._norm(hidden)], -1)
        )
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.target.model.norm(x), x


class Mtp(_Chained):
    """Multi-token prediction, in the layout of DeepSeek or of Qwen."""

    within = True

    def _make(self, saved: Weights) -> None:
        count, final = self.target.config.num_hidden_layers, saved["model.norm.weight"]
        layer = _below(f"model.layers.{count - 1}.", saved)
        self._joining = torch.cat([torch.eye(self.width), _mixing(self.width)], 1)
        self._is_deepseek = self.target.config.model_type.startswith("deepseek")
        self.config = {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
        if self._is_deepseek:
            own = {"eh_proj": self._joining, "enorm": torch.ones(self.width), "hnorm": torch.ones(self.width)}
            own |= {"shared_head.norm": final, "shared_head.head": saved["lm_head.weight"]}
            own |= {"embed_tokens": saved["model.embed_tokens.weight"]}
            self.weights = _under(f"model.layers.{count}.", layer | {f"{name}.weight": own[name] for name in own})
        else:  # Qwen's norms add one to their weights.
            own = {"fc": self._joining, "norm": final}
            own |= dict.fromkeys(["pre_fc_norm_embedding", "pre_fc_norm_hidden"], torch.zeros(self.width))
            self.weights = _under("mtp.", _under("layers.0.", layer) | {f"{name}.weight": own[name] for name in own})

    def _step(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        if self._is_deepseek:
            embedded[0] = 0
        x = F.linear(torch.cat([self._norm(embedded), self._norm(hidden)], -1), self._joining)
        with self.target.model.layers[-1].register_forward_pre_hook(lambda _, inputs: (x[None], *inputs[1:])):
            output = self.target.model(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
        return output, output


class StreamMtp(_Chained):
    """DeepSeek-V4's multi-token prediction, on all residual streams. Its layer is the first, with the second's MLP."""

    within = True

    def _make(self, saved: Weights) -> None:
        self._model = model = copy.deepcopy(self.target.model)
        model.layers[0].mlp, model.layers = model.layers[1].mlp, model.layers[:1]
        layer = {name: each for name, each in _below("layers.0.", saved).items() if not name.startswith("ffn.")}
        layer |= _under("ffn.", _below("layers.1.ffn.", saved)) | _under("hc_head_", _below("hc_head_", saved))
        own = {"e_proj": torch.eye(self.width), "h_proj": _mixing(self.width), "emb.tok_emb": saved["embed.weight"]}
        own |= dict.fromkeys(["enorm", "hnorm"], torch.ones(self.width))
        own |= {name: saved[f"{name}.weight"] for name in ("norm", "head")}
        self.config = {"num_nextn_predict_layers": 1, "compress_ratios": [*COMPRESS_RATIOS, 0]}
        self.weights = _under("mtp.0.", layer | {f"{name}.weight": own[name] for name in own})

    def _states(self, tokens: list[int]) -> list[Tensor]:
        return [self._run(self.target.model, input_ids=torch.tensor([tokens]))[1]]

    def _run(self, model: Any, **inputs: Tensor) -> tuple[Tensor, Tensor]:
        streams: list[Tensor] = []
        with model.hc_head.register_forward_pre_hook(lambda _, given: streams.extend(given)):
            return model(**inputs, use_cache=False).last_hidden_state[0], streams[0][0]

    def _step(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        embedded[0] = 0
        x = self._norm(embedded)[:, None] + F.linear(self._norm(hidden), self.weights["mtp.0.h_proj.weight"])
        with self._model.layers[0].register_forward_pre_hook(lambda _, inputs: (x[None], *inputs[1:])):
            return self._run(self._model, inputs_embeds=embedded[None])


class DraftModel(Drafter):
    """A whole model: the target without its later layers."""

    def _make(self, saved: Weights) -> None:
        self.config = self.target.config.to_dict() | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        self.weights = {name: each for name, each in saved.items() if ".layers." not in name or ".layers.0." in name}

    def logits(self, known: list[int], drafts: list[int]) -> Tensor:
        hidden = self._states(known + drafts[:-1])[1][-len(drafts) :]
        return self.target.lm_head(self.target.model.norm(hidden))  # type: ignore[no-any-return]


class DFlash(Drafter):
    """It drafts a block at once. The last token and the masks see each other, and the target's hidden states."""

    _MASK = VOCABULARY - 1

    def _make(self, saved: Weights) -> None:
        self.config = self.target.config.to_dict() | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        self.config["architectures"] = ["DFlashDraftModel"]
        self.config["dflash_config"] = {"mask_token_id": self._MASK, "target_layer_ids": [0]}
        self.weights = _under("layers.0.", _below("model.layers.0.", saved)) | {
            "fc.weight": torch.eye(self.width),
            "hidden_norm.weight": torch.ones(self.width),
            "norm.weight": saved["model.norm.weight"],
        }

    def logits(self, known: list[int], drafts: list[int]) -> Tensor:
        return self._of_block(known, len(drafts))[1:]

    def _of_block(self, known: list[int], masks: int) -> Tensor:
        model, layer = self.target.model, self.target.model.layers[0]
        block = model.embed_tokens(torch.tensor(known[-1:] + [self._MASK] * masks))
        rows = torch.cat([self._norm(self._states(known[:-1])[1]), layer.input_layernorm(block)])
        x = block + self._through(layer.self_attn, rows, seen=len(rows))[-len(block) :]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.target.lm_head(model.norm(x))  # type: ignore[no-any-return]


class DSpark(DFlash):
    """The last token's own row gives the first draft, and each row gets a bias from the draft before it."""

    _RANK = 16

    def _make(self, saved: Weights) -> None:
        super()._make(saved)
        self.config |= {
            "architectures": ["Qwen3DSparkModel"],
            "markov_rank": self._RANK,
            **self.config["dflash_config"],
        }
        self._from, self._to = rounded(torch.randn(VOCABULARY, self._RANK)), 4 * _noise(VOCABULARY, self._RANK)
        self.weights |= {"markov_head.markov_w1.weight": self._from, "markov_head.markov_w2.weight": self._to}

    def logits(self, known: list[int], drafts: list[int]) -> Tensor:
        return self._of_block(known, len(drafts) - 1) + self._from[known[-1:] + drafts[:-1]] @ self._to.T


class Medusa(Drafter):
    """A head for each draft, on the hidden state that gave the last token."""

    _HEADS = 3

    def _make(self, saved: Weights) -> None:
        sizes = {"hidden_size": self.width, "vocab_size": VOCABULARY, "num_heads": self._HEADS, "num_hidden_layers": 1}
        self.config, self.weights = {"model_type": "medusa", "architectures": ["MedusaModel"], **sizes}, {}
        for at in range(self._HEADS):
            self.weights[f"blocks.{at}.layers.0.weight"] = 8 * _noise(self.width, self.width)
            self.weights[f"lm_heads.{at}.weight"] = saved["lm_head.weight"]

    def logits(self, known: list[int], drafts: list[int]) -> Tensor:
        x = self._states(known[:-1])[-1][-1]
        blocks = [self.weights[f"blocks.{at}.layers.0.weight"] for at in range(len(drafts))]
        return self.target.lm_head(x + F.silu(torch.stack(blocks) @ x))  # type: ignore[no-any-return]


_METHODS: dict[str, type[Drafter]] = {
    "eagle": Eagle,
    "eagle3": Eagle3,
    "mtp": Mtp,
    "draft-model": DraftModel,
    "dflash": DFlash,
    "dspark": DSpark,
    "medusa": Medusa,
}


def drafter_for(method: str, target: Any, saved: Weights) -> Drafter:
    has_streams = method == "mtp" and hasattr(target.model, "hc_head")
    return (StreamMtp if has_streams else _METHODS[method])(target, saved)
