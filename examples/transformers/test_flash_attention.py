"""transformers with `flash_attention_2` on a CPU, against its own sdpa.

    pip install transformers
    SHAPECHECK_IGNORE=unsupported-dtype pytest --stand-ins flash_attn examples/transformers

The real kernel refuses float32, which is used here to compare closely, so that one rule is waived.
"""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig

SIZES = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
TOKENS = torch.randint(3, 97, (2, 12), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = torch.tensor([[1] * 12, [0] * 5 + [1] * 7])


@pytest.fixture(scope="module", params=["llama", "windowed-mistral"])
def models(request):
    def build(attention):
        torch.manual_seed(0)
        config = LlamaConfig(**SIZES) if request.param == "llama" else MistralConfig(**SIZES, sliding_window=4)
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()

    return build("flash_attention_2"), build("sdpa")


def same(flash, sdpa):
    torch.testing.assert_close(flash, sdpa, atol=1e-5, rtol=0)


def test_dense(models):
    same(*(model(TOKENS).logits for model in models))


def test_left_padded(models):
    same(*(model(TOKENS, attention_mask=LEFT_PADDED).logits[LEFT_PADDED.bool()] for model in models))


def test_packed(models):
    flash, sdpa = models
    positions = torch.tensor([[*range(7), *range(5)]])
    apart = [sdpa(part).logits for part in TOKENS[:1].split([7, 5], dim=1)]
    same(flash(TOKENS[:1], position_ids=positions, use_cache=False).logits, torch.cat(apart, dim=1))


@pytest.mark.parametrize("mask", [torch.ones_like(TOKENS), LEFT_PADDED], ids=["dense", "left-padded"])
def test_generating(models, mask):
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    same(*(torch.stack(model.generate(TOKENS, attention_mask=mask, **options).logits) for model in models))


def test_gradients(models):
    same(*(torch.autograd.grad(m(TOKENS, labels=TOKENS).loss, m.get_input_embeddings().weight)[0] for m in models))
