import pytest

from tests.packs.calls import call, found, returned


@pytest.mark.parametrize(
    ("op", "fits", "too_large"),
    [
        ("zeros", {"size": [16, 16]}, {"size": [16, 17]}),
        ("empty", {"size": 1024, "dtype": {"torch_dtype": "bool"}}, {"size": 1024, "dtype": {"torch_dtype": "half"}}),
        ("full", {"size": [256], "fill_value": 1.0, "device": "npu"}, {"size": [256], "fill_value": 1}),
        ("eye", {"n": 16}, {"n": 16, "m": 17}),
        ("arange", {"end": 128}, {"start": 0, "end": 129, "step": 0.5}),
    ],
)
def test_the_budget_is_on_bytes(op, fits, too_large):
    budget = {"memory-budget": "1KiB"}
    assert found(call(f"torch.{op}", fits), **budget) == ""
    assert found(call(f"torch.{op}", too_large), **budget) == "memory-budget"
    assert found(call(f"torch.{op}", too_large)) == ""


def test_a_negative_size():
    assert found(call("torch.ones", {"size": [2, -1]})) == "negative-size"


@pytest.mark.parametrize(
    ("op", "kwargs", "result"),
    [
        ("ones", {"size": [2, 0]}, "float32[2, 0]"),
        ("full", {"size": [3], "fill_value": 1, "dtype": {"torch_dtype": "int8"}}, "int8[3]"),
        ("eye", {"n": 2, "dtype": {"torch_dtype": "bool"}}, "bool[2, 2]"),
        ("arange", {"end": 5}, "int64[5]"),
        ("arange", {"start": 3, "end": 10, "step": 2, "dtype": {"torch_dtype": "int32"}}, "int32[4]"),
    ],
)
def test_results(op, kwargs, result):
    assert returned(call(f"torch.{op}", kwargs)) == result


@pytest.mark.parametrize(
    ("op", "kwargs", "result"),
    [
        ("full", {"size": [2], "fill_value": True}, "bool[2]"),
        ("arange", {"start": 2, "end": 5}, "int64[3]"),
        ("arange", {"start": 2, "end": 5, "step": 0.5}, "float32[6]"),
    ],
)
def test_the_arguments_choose_the_dtype(op, kwargs, result):
    assert returned(call(f"torch.{op}", kwargs)) == result
