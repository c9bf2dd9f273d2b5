"""Guards on torch's attention functions leave ordinary programs as they are."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as bound_early

from shapecheck import ContractViolation, guard, stand_ins
from shapecheck.core.base import counts
from shapecheck.testing import Batch
from tests.helpers import ROOT

SDPA = "torch.nn.functional.scaled_dot_product_attention"

pytestmark = pytest.mark.filterwarnings("ignore", "error::shapecheck.ContractWarning")


class Attend(torch.nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True) + 1


def inputs(tokens=5):
    return torch.randn(3, 2, 4, tokens, 8).unbind()


def gradients():
    q, k, v = (x.requires_grad_() for x in inputs())
    return torch.autograd.grad(Attend()(q, k, v).sum(), (q, k, v))


def inference():
    with torch.inference_mode():
        return Attend()(*inputs())


def autocast():
    q, k, v = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        return F.scaled_dot_product_attention(q, k.bfloat16(), v, torch.zeros(5, 5).half())


def nested(layout, mode=contextlib.nullcontext):
    with mode():
        x = torch.nested.nested_tensor([torch.randn(3, 2, 8), torch.randn(5, 2, 8)], layout=layout)
        x = x.transpose(1, 2) if layout is torch.jagged else x
        return F.scaled_dot_product_attention(x, x, x).unbind()


def multihead(training):
    x = torch.randn(2, 5, 16)
    layer = torch.nn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True).train(training)
    with torch.set_grad_enabled(training):
        return layer(x, x, x, need_weights=False, key_padding_mask=torch.zeros(2, 5, dtype=torch.bool))[0]


def generation():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
    prompts, mask = torch.randint(3, 32, (2, 4)), torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])
    return model.generate(prompts, attention_mask=mask, max_new_tokens=3), model.generate(prompts[:1], max_new_tokens=3)


def default_device():
    with torch.device("cpu"):
        return Attend()(*inputs())


def exported():
    tokens = {2: torch.export.Dim("tokens", min=2, max=64)}
    program = torch.export.export(Attend(), tuple(x.clone() for x in inputs()), dynamic_shapes=[tokens] * 3)
    return program.graph_module.code, program.run_decompositions().graph_module.code, program.module()(*inputs(7))


def compiled(function, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    fast = torch.compile(function, backend=counter, fullgraph=True)
    results = [fast(*inputs(tokens)) for tokens in (5, 5, 6, 7, 9)]
    return results, counter.frame_count, counter.op_count


def flex(q, k, v):
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(q, k, v, lambda score, *_: score * 2)


def flex_with_mask():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()
    mask = create_block_mask(lambda b, h, row, column: row >= column, None, None, 5, 5, device="cpu")
    fast = torch.compile(flex_attention, backend="eager", fullgraph=True)
    return flex_attention(*inputs(), block_mask=mask), fast(*inputs(), block_mask=mask)


PROGRAMS = {
    "autograd": gradients,
    "inference": inference,
    "autocast": autocast,
    "vmap": lambda: torch.vmap(Attend())(*inputs()),
    "func.grad": lambda: torch.func.grad(lambda *qkv: Attend()(*qkv).sum())(*inputs()),
    "jagged": lambda: nested(torch.jagged),
    "strided": lambda: nested(torch.strided),
    "strided inference": lambda: nested(torch.strided, torch.inference_mode),
    "meta": lambda: repr(Attend()(*(x.to("meta") for x in inputs()))),
    "empty": lambda: Attend()(*inputs(0)),
    "bias": lambda: F.scaled_dot_product_attention(inputs(2)[0], *inputs()[:2], causal_lower_right(2, 5)),
    "default device": default_device,
    "multihead": lambda: (multihead(True), multihead(False)),
    "transformers": generation,
    "pickle": lambda: repr(pickle.dumps(F.scaled_dot_product_attention)),
    "fx": lambda: torch.fx.symbolic_trace(Attend()).code,
    "script": lambda: torch.jit.script(Attend())(*inputs()),
    "trace": lambda: torch.jit.trace(Attend(), inputs()).code.partition("\n")[2],
    "export": exported,
    "compile": lambda: compiled(Attend(), "eager"),
    "aot": lambda: compiled(Attend(), "aot_eager"),
    "flex": lambda: compiled(flex, "eager"),
    "flex with a mask": flex_with_mask,
}


def assert_same(left, right):
    if isinstance(left, tuple | list):
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    elif isinstance(left, torch.Tensor):
        torch.testing.assert_close(left, right, rtol=0, atol=0)
    else:
        assert left == right


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_the_same_under_guards(name):
    torch.manual_seed(0)
    try:
        plain = PROGRAMS[name]()
    except Exception:
        if torch.__version__ >= "2.13":
            raise
        pytest.skip("this release of torch cannot run it")
    torch.manual_seed(0)
    with guard():
        assert_same(PROGRAMS[name](), plain)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_bad_call_is_refused_at_its_line(mode):
    q, k, v = inputs()
    before = counts.snapshot().calls[SDPA]
    with guard(), mode(), pytest.raises(ContractViolation, match=r"(?s)key-value-mismatch.*test_composites.py"):
        bound_early(q, k, v[:, :, :4])
    assert counts.snapshot().calls[SDPA] == before + 1
    with mode():
        bound_early(q, k, v)
    assert counts.snapshot().calls[SDPA] == before + 1


def test_other_threads_are_guarded():
    before = counts.snapshot().calls[SDPA]
    with guard():
        thread = threading.Thread(target=Attend(), args=inputs())
        thread.start()
        thread.join()
    assert counts.snapshot().calls[SDPA] == before + 1


def test_entering_a_guard_compiles_nothing_again():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    fast = torch.compile(Attend(), backend=counter, fullgraph=True)
    for context in (contextlib.nullcontext, guard, contextlib.nullcontext):
        with context():
            fast(*inputs())
    assert counter.frame_count == 1


def test_a_bad_call_is_refused_while_it_is_compiled():
    torch.compiler.reset()
    q, k, v = inputs()
    with guard(), pytest.raises(Exception, match="key-value-mismatch"):
        torch.compile(Attend(), backend="aot_eager")(q, k, v[:, :, :4])


def test_flex_attention_is_guarded():
    q, k, v = inputs()
    with guard(), pytest.raises(ContractViolation, match="heads-need-gqa"):
        flex(q, k[:, :2], v[:, :2])


def test_a_nested_tensor_counts_as_skipped():
    key = f"the rules of {SDPA}", "a nested tensor has no one shape"
    before = counts.snapshot().skipped[key]
    with guard():
        nested(torch.strided)
    assert counts.snapshot().skipped[key] == before + 1


def test_shapechecks_own_arithmetic_is_not_counted():
    before = counts.snapshot().calls[SDPA]
    with guard(), stand_ins("flash_attn"):
        from flash_attn import flash_attn_func

        flash_attn_func(*torch.ones(3, 1, 5, 2, 64).half())
        assert len(Batch([2], [3]).inputs().expected) == 2
    assert counts.snapshot().calls[SDPA] == before


def test_under_the_run_command(tmp_path):
    (tmp_path / "program.py").write_text(
        "import torch\n"
        "x = torch.randn(5, 2, 16)\n"
        "torch.nn.MultiheadAttention(16, 2)(x, x, x, need_weights=False)[0].sum().backward()\n"
    )
    command = [sys.executable, "-m", "shapecheck", "run", "--", sys.executable, str(tmp_path / "program.py")]
    done = subprocess.run(
        command, capture_output=True, text=True, check=False, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert done.returncode == 0, done.stderr
    assert f"1  {SDPA}" in done.stdout + done.stderr
    assert "Warning" not in done.stderr
