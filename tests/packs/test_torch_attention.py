"""The contracts of torch's attention functions against the real ones, on generated calls."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.packs.calls import call, found, returned, t

SDPA = "torch.nn.functional.scaled_dot_product_attention"
FLEX = "torch.nn.attention.flex_attention.flex_attention"
VARLEN = "torch.nn.attention.varlen.varlen_attn"


def described(value, **place):
    if isinstance(value, torch.Tensor):
        return t(*value.shape, dtype=str(value.dtype).removeprefix("torch."), **place)
    if hasattr(value, "kv_indices"):
        return {"record": "flex.BlockMask", "fields": {"shape": list(value.shape), "BLOCK_SIZE": [128, 128]}}
    return value


def compare(op, function, calls):
    """The errors that the contract found, each of which the real function confirmed by raising."""
    confirmed, passed = set(), 0
    for kwargs in calls:
        case = call(op, {name: described(value, device="cpu") for name, value in kwargs.items()})
        verdict = found(case).split()
        try:
            result = function(**kwargs)
        except Exception as error:
            errors = [rule for rule in verdict if not rule.endswith("?")]
            assert errors or verdict == ["sdpa-mask-and-causal?"], (case, error)
            confirmed.update(verdict if len(verdict) == 1 else ())
        else:
            passed += 1
            assert all(rule.endswith("?") for rule in verdict), case
            if not verdict and "block_mask" not in kwargs:
                assert returned(case) == f"{described(result)['dtype']}{list(result.shape)}", case
    assert passed >= 20
    return confirmed


def disturbed(rng, shape, chance):
    shape = [rng.choice([1, 2, 3, 4]) if rng.random() < chance else size for size in shape]
    return shape[rng.randint(1, 3) :] if rng.random() < chance else shape


def sdpa_calls(rng):
    for _ in range(1200):
        dtypes = [rng.choice([torch.float32] * 5 + [torch.bfloat16] * 5 + [torch.float64, torch.int64])] * 3
        if rng.random() < 0.05:
            dtypes[rng.randrange(3)] = torch.float16
        grouped = rng.random() < 0.4
        shapes = [2, 4, 3, 8], [2, 4 - 2 * grouped, 5, 8], [2, 4 - 2 * grouped, 5, 6]
        kwargs = {
            name: torch.ones(disturbed(rng, shape, 0.07), dtype=dtype)
            for name, shape, dtype in zip(("query", "key", "value"), shapes, dtypes, strict=True)
        }
        if rng.random() < 0.5:
            dtype = rng.choice([torch.bool, torch.bool, torch.float32, dtypes[0], torch.int32])
            kwargs["attn_mask"] = torch.ones(disturbed(rng, [2, 4, 3, 5], 0.2), dtype=dtype)
        dropout = rng.choice([0.0] * 10 + [0.5, 1.5])
        yield kwargs | {"enable_gqa": grouped, "is_causal": rng.random() < 0.2, "dropout_p": dropout}


def test_sdpa_refuses_what_the_plain_backend_does():
    with sdpa_kernel(SDPBackend.MATH):
        confirmed = compare(SDPA, F.scaled_dot_product_attention, sdpa_calls(random.Random(0)))
    assert confirmed == {
        *("rank-mismatch", "mixed-dtypes", "unsupported-dtype", "head-width-mismatch", "key-value-mismatch"),
        *("heads-not-divisible", "broadcast-mismatch", "sdpa-mask-dtype", "sdpa-dropout-range"),
        "sdpa-mask-and-causal?",
    }


def test_one_causal_query_sees_only_the_first_key():
    query, key, value = torch.ones(1, 1, 1, 8), *torch.randn(2, 1, 1, 5, 8)
    torch.testing.assert_close(F.scaled_dot_product_attention(query, key, value, is_causal=True), value[:, :, :1])


def flex_calls(rng, flex):
    for _ in range(160):
        grouped = rng.random() < 0.4
        shapes = [2, 4, 3, 8], [2, 4 - 2 * grouped, 5, 8], [2, 4 - 2 * grouped, 5, 6]
        shapes[1][0] = shapes[2][0] = rng.choice([2, 2, 2, 2, 1, 3])
        kwargs = {
            name: torch.ones(disturbed(rng, shape, 0.06))
            for name, shape in zip(("query", "key", "value"), shapes, strict=True)
        }
        if rng.random() < 0.4:
            sizes = [rng.choice([size] * 5 + [size + 1]) for size in (3, 5)]
            kwargs["block_mask"] = flex.create_block_mask(flex.noop_mask, rng.choice([1, 2]), 1, *sizes, device="cpu")
        yield kwargs | {"enable_gqa": grouped}


def test_flex_attention_refuses_the_same(monkeypatch):
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    if not hasattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"):
        pytest.skip("each call would be compiled")
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    with warnings.catch_warnings(action="ignore"):
        confirmed = compare(FLEX, flex.flex_attention, flex_calls(random.Random(0), flex))
    assert confirmed == {
        *("rank-mismatch", "head-width-mismatch", "key-value-mismatch", "heads-not-divisible", "heads-need-gqa"),
        *("flex-batch-mismatch", "flex-mask-lengths"),
    }


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases take fewer arguments")
def test_the_python_half_of_varlen_attn_refuses_the_same():
    from torch.nn.attention.varlen import varlen_attn

    rng, confirmed = random.Random(0), set()
    offsets = torch.tensor([0, 2, 5], dtype=torch.int32)
    for _ in range(100):
        query, key = (torch.ones(5, rng.choice([1, 2, 3, 4]), 8).half() for _ in range(2))
        kwargs = {"query": query, "key": key, "value": key, "cu_seq_q": offsets, "cu_seq_k": offsets}
        kwargs |= {"max_q": 3, "max_k": 3, "enable_gqa": rng.random() < 0.5}
        kwargs["window_size"] = rng.choice([[-1, -1], [-1, 0], [3, 0], [3]])
        verdict = found(call(VARLEN, {name: described(value) for name, value in kwargs.items()}))
        with pytest.raises(ValueError if verdict else NotImplementedError):  # A CPU has no kernel behind it.
            varlen_attn(**kwargs)
        confirmed.update(verdict.split())
    assert confirmed == {"heads-need-gqa", "heads-not-divisible", "window-form"}
