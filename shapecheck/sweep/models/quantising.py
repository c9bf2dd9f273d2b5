"""Quantised checkpoints, as msModelSlim or llm-compressor writes them. The plain model gets them dequantised."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shapecheck.sweep.models.targets import rounded

_GROUP = 32
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_INPUT_SCALE = 2**-4  # A static scale, for activations up to 8. Those of the down projection are larger.
Quantised = tuple[Tensor, dict[str, Tensor]]


def _per_channel(weight: Tensor, dtype: torch.dtype, top: int) -> Quantised:
    scale = rounded(weight.abs().amax(-1, keepdim=True).clamp(min=0.1) / top * 1.01)
    codes = (weight / scale if dtype.is_floating_point else (weight / scale).round()).to(dtype)
    return codes.float() * scale, {"weight": codes, "weight_scale": scale, "weight_offset": torch.zeros_like(scale)}


def _int8(weight: Tensor) -> Quantised:
    return _per_channel(weight, torch.int8, 127)


def _static(weight: Tensor) -> Quantised:
    plain, parts = _int8(weight)
    return plain, parts | {
        "input_scale": torch.tensor([_INPUT_SCALE]),
        "input_offset": torch.tensor([3], dtype=torch.int8),
        "quant_bias": -3 * parts["weight"].sum(-1, dtype=torch.int32),
        "deq_scale": parts["weight_scale"].flatten() * _INPUT_SCALE,
    }


def _microscaled(weight: Tensor, bits: int) -> Quantised:
    """Each group of a row shares a power of two. The last group may be short."""
    largest = F.pad(weight, (0, -weight.shape[-1] % _GROUP)).unflatten(-1, (-1, _GROUP)).abs().amax(-1)
    powers = (largest.clamp(min=1e-3) / (448 if bits == 8 else 6)).log2().ceil()
    scale = powers.exp2().repeat_interleave(_GROUP, -1)[:, : weight.shape[-1]]
    if bits == 8:
        values = codes = (weight / scale).to(torch.float8_e4m3fn)
    else:
        sizes = ((weight / scale).abs()[..., None] - _FP4).abs().argmin(-1)
        values, nibbles = _FP4[sizes] * weight.sign(), (sizes + 8 * (weight < 0)).byte()
        codes = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return values.float() * scale, {"weight": codes, "weight_scale": (powers + 127).byte()}


def _int4(weight: Tensor) -> Quantised:
    return _per_channel(weight, torch.int8, 7)


def _int4_unshifted(weight: Tensor) -> Quantised:
    plain, parts = _int4(weight)
    return plain, {name: parts[name] for name in ("weight", "weight_scale")}


def _int4_grouped(weight: Tensor) -> Quantised:
    """Eight codes share an int32, each with 8 added."""
    plain, parts = _int4(weight.reshape(-1, _GROUP))
    packed = ((parts["weight"].long().view(len(weight), -1, 8) + 8) << torch.arange(0, 32, 4)).sum(-1).int()
    scale = parts["weight_scale"].view(len(weight), -1)
    return plain.view_as(weight), {
        "weight_packed": packed,
        "weight_scale": scale,
        "weight_shape": torch.tensor(weight.shape),
    }


def _flattened(weight: Tensor) -> Quantised:
    """FlatQuant multiplies each row of 64 activations, as a square, by a matrix from each side. These reverse it."""
    plain, parts = _int4(weight)
    turns = {f"{side}_trans": torch.eye(8).flip(0) for side in ("left", "right")}
    return plain, parts | turns | {"weight": parts["weight"].flip(-1), "clip_ratio": torch.ones(1)}


def _cached(weight: Tensor) -> Quantised:
    """A scale for each channel of an 8-bit cache, beside the projection that fills it."""
    scale = (2 + torch.arange(len(weight)) % 2) / 32
    return weight, {"kv_cache_scale": scale, "kv_cache_offset": torch.zeros_like(scale)}


# Patterns for the names of layers, in transformers and in checkpoints.
_INTO_MLP = r"(mlp|experts?|\d)\.(gate|up|gate_up)_proj|\.w[13]"
_MLP = rf"{_INTO_MLP}|down_proj|\.w2"
_ATTENTION = r"attn\.([qkvo]_proj|q_a_proj|wq_a|kv_a_proj_with_mqa|kv_proj|wkv)|q_b_proj|wq_b"


class Scheme(NamedTuple):
    """`tolerance` is for a log-probability: the plain model does not round its activations.

    So that this hides no wrong key, the coarser schemes leave attention alone, and their MLPs have a small `gain`.
    llm-compressor's have a `group`, which is their entry in its configuration.
    """

    name: str
    quantise: Callable[[Tensor], Quantised]
    tolerance: float
    layers: str = _MLP
    gain: float = 1
    group: dict[str, Any] | None = None

    def takes(self, name: str) -> bool:
        return bool(re.search(rf"({self.layers})(\.weight)?$", name))


_W4A8 = {
    "format": "int-quantized",
    "weights": {"num_bits": 4, "strategy": "channel"},
    "input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True},
}
_W4A16 = {"format": "pack-quantized", "weights": {"num_bits": 4, "strategy": "group", "group_size": _GROUP}}
SCHEMES = {
    "w8a8": Scheme("W8A8", _static, 0.3, f"{_ATTENTION}|{_INTO_MLP}"),
    "w8a8-attention": Scheme("W8A8", _static, 0.3, _ATTENTION),
    "w8a8-mix": Scheme("W8A8_MIX", _static, 0.3, _ATTENTION),
    "w8a8-dynamic": Scheme("W8A8_DYNAMIC", _int8, 0.3, f"{_ATTENTION}|{_MLP}"),
    "w8a16": Scheme("W8A16", _int8, 0.3, f"{_ATTENTION}|{_MLP}"),
    "w4a4": Scheme("W4A4_DYNAMIC", _int4, 0.25, gain=1 / 8),
    "flatquant": Scheme("W4A4_FLATQUANT_DYNAMIC", _flattened, 0.25, gain=1 / 8),
    "w4a8": Scheme("W4A8", _int4_unshifted, 0.3, group=_W4A8),
    "w4a16": Scheme("W4A16", _int4_grouped, 0.3, group=_W4A16),
    "c8": Scheme("FLOAT", _cached, 0.4, "[kv]_proj"),
    "w8a8-fp8": Scheme("W8A8FP8_DYNAMIC", lambda weight: _per_channel(weight, torch.float8_e4m3fn, 448), 0.4),
    "mxfp8": Scheme("W8A8_MXFP8", lambda weight: _microscaled(weight, 8), 0.4),
    "mxfp4": Scheme("W4A4_MXFP4", lambda weight: _microscaled(weight, 4), 0.25, gain=1 / 8),
    "w4a16-mxfp": Scheme("W4A16_MXFP4", lambda weight: _microscaled(weight, 4), 0.3),
    "w4a8-mxfp": Scheme("W4A8_MXFP", lambda weight: _microscaled(weight, 4), 0.4),
}


def round_weights(model: Any, scheme: Scheme) -> None:
    """To what the checkpoint will hold. transformers stacks the rows of all experts."""
    for name, weights in model.named_parameters():
        if scheme.takes(name):
            weights.copy_(scheme.quantise(weights.flatten(0, -2))[0].view_as(weights))


def quantised(weights: dict[str, Tensor], scheme: Scheme) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The checkpoint, and its description."""
    checkpoint, kinds, plain = dict(weights), dict.fromkeys(weights, "FLOAT"), []
    for name, weight in weights.items():
        if scheme.takes(layer := name.removesuffix(".weight")):
            parts = scheme.quantise(weight)[1]
            if "weight_packed" in parts:
                del checkpoint[name]
            checkpoint |= {f"{layer}.{part}": value for part, value in parts.items()}
            kinds |= {f"{layer}.{part}": scheme.name for part in parts}
        else:
            plain.append(layer)
    if scheme.group:
        groups = {"group_0": {"targets": ["Linear"], **scheme.group}}
        whole = {"quant_method": "compressed-tensors", "format": scheme.group["format"], "config_groups": groups}
        return checkpoint, whole | {"ignore": plain}
    kinds |= {"kv_cache_type": "C8"} if scheme.quantise is _cached else {}
    return checkpoint, kinds | {"version": "1.0.0", "group_size": _GROUP, "model_quant_type": scheme.name}
