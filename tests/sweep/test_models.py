"""The tiny models, their checkpoints, and whether their tolerances leave a fault to be seen."""

import json

import pytest
import torch
from safetensors.torch import load_file

from shapecheck.sweep.models import Model, quantising, targets
from shapecheck.sweep.schedules import Request

TOKENS = Request(0, 12, 1).tokens()
ROUTED = ["moe", "mla", "sparse", "compressed", "hybrid", "sinks"]


def largest_error(model, **wrong):
    """Among the likeliest tokens, as a sweep sees them."""
    right, got = (
        model.target(**{"input_ids": torch.tensor([TOKENS]), **each}, use_cache=False) for each in ({}, wrong)
    )
    best, tokens = got.logits[0, -4:].log_softmax(-1).topk(3)
    return float((best - right.logits[0, -4:].log_softmax(-1).gather(1, tokens)).abs().max())


@pytest.mark.parametrize("feature", ["eager", "qwen", "hybrid-dense", *ROUTED, *quantising.SCHEMES])
def test_a_wrong_position_or_slot_is_beyond_the_tolerance(feature, tmp_path):
    model = Model([feature], tmp_path)
    late = torch.arange(12)[None] + (torch.arange(12) >= 8)
    assert largest_error(model, position_ids=late) > model.tolerance
    assert largest_error(model, input_ids=torch.tensor([[*TOKENS[:6], 63 - TOKENS[6], *TOKENS[7:]]])) > model.tolerance


@pytest.mark.parametrize("feature", ROUTED)
def test_experts_follow_from_the_token_alone(feature, tmp_path):
    model, chosen = Model([feature], tmp_path), []
    for name, module in model.target.named_modules():
        if name.endswith("mlp.experts"):
            module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].sort().values))
    model.run(tokens := list(range(64)))
    assert torch.stack(chosen, 1).equal(model.routes(tokens))
    assert chosen[0].unique().numel() == targets.EXPERTS


@pytest.mark.parametrize(("feature", "error"), [("w8a8-dynamic", 0.02), ("mxfp8", 0.05), ("mxfp4", 0.2)])
def test_the_plain_model_has_the_checkpoints_weights(feature, error, tmp_path):
    model = Model([feature, "odd-width"], tmp_path)
    saved, name = load_file(tmp_path / "model/model.safetensors"), "model.layers.0.mlp.down_proj.weight"
    codes, scale = saved[name], saved[f"{name}_scale"]
    if feature == "mxfp4":
        values = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
        codes = torch.tensor(
            [[values[half] for byte in row for half in divmod(byte, 16)[::-1]] for row in codes.tolist()]
        )
    if feature.startswith("mx"):
        assert scale.shape == (64, 9)
        scale = 2.0 ** (scale.float() - 127)[:, torch.arange(272) // 32]
    original = load_file(tmp_path / "plain/model.safetensors")[name]
    assert model.target.state_dict()[name].equal(codes.float() * scale)
    assert 0 < (codes.float() * scale - original).norm() / original.norm() < error
    assert json.loads((tmp_path / "model/quant_model_description.json").read_text())[name] != "FLOAT"


@pytest.mark.parametrize("features", ["eagle", "mtp mla", "mtp hybrid", "mtp compressed", "draft-model qwen"])
def test_a_drafter_is_often_right_and_often_wrong(features, tmp_path):
    model = Model(features.split(), tmp_path)
    texts = [Request(0, 6, 1, text).tokens() for text in range(24)]
    hits = sum(model.drafter.logits(text, [0])[0].argmax() == model.run(text).logits[0, -1].argmax() for text in texts)
    assert 3 <= hits <= 21
