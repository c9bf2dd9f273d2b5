"""Arithmetic on bfloat16 and float8. NumPy lacks them, so the interpreter would compute on their bits."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from shapecheck.triton.internals import Changes, Handle, builder, numpy_dtype

_NARROW = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}


def is_narrow(handle: Any) -> bool:
    return handle.data.dtype.kind == "u" and handle.dtype.scalar.name in _NARROW


@functools.cache
def _values_of(name: str) -> NDArray[np.float32]:
    """For each pattern of bits."""
    size = _NARROW[name].itemsize
    return torch.from_numpy(np.arange(256**size).astype(f"i{size}")).view(_NARROW[name]).float().numpy()


def widened(handle: Any) -> Any:
    return Handle(_values_of(handle.dtype.scalar.name)[handle.data], tl.float32) if is_narrow(handle) else handle


def converted(values: NDArray[Any], dtype: Any) -> Any:
    """To the nearest value. As on a device, float8 saturates."""
    if (narrow := _NARROW.get(dtype.name)) is None:
        return Handle(values.astype(numpy_dtype(dtype)), dtype)
    numbers = torch.from_numpy(np.array(values, np.float32))
    if narrow.itemsize == 1:
        numbers = numbers.clamp(-torch.finfo(narrow).max, torch.finfo(narrow).max)
    bits = numbers.to(narrow).view(torch.int16 if narrow.itemsize == 2 else torch.int8)
    return Handle(bits.numpy().view(numpy_dtype(dtype)), dtype)


def _cast(original: Callable[..., Any], source: Any, dtype: Any, rounding: Any = None) -> Any:
    if getattr(rounding, "name", None) == "RTZ":
        return original(source, dtype, rounding)
    return converted(widened(source).data, dtype.scalar)


def _in_float32(original: Callable[..., Any], *args: Any) -> Any:
    narrow = next((arg for arg in args if type(arg) is Handle and is_narrow(arg)), None)
    if narrow is None:
        return original(*args)
    result = original(*(widened(arg) if type(arg) is Handle else arg for arg in args))
    return result if result.data.dtype == bool else converted(result.data, narrow.dtype.scalar)


def _binary(original: Callable[..., Any], lhs: Any, rhs: Any, operation: Any) -> Any:
    """The interpreter gives a comparison the type of its operands, so that a scalar one would be spread as a number."""
    if lhs.data.dtype.kind in "if" and lhs.data.dtype == rhs.data.dtype:
        values = operation(lhs.data, rhs.data)
        return Handle(values, tl.int1 if values.dtype.kind == "b" else lhs.dtype.scalar)
    is_wide = lhs.data.dtype.kind != "u"
    result = original(lhs, rhs, operation) if is_wide else _in_float32(original, lhs, rhs, operation)
    if result.data.dtype.kind == "b":
        result.dtype = tl.int1
    return result


def _dot(original: Callable[..., Any], a: Any, b: Any, accumulator: Any, *rest: Any) -> Any:
    result = original(widened(a), widened(b), widened(accumulator), *rest)
    return converted(result.data, accumulator.dtype.scalar) if is_narrow(accumulator) else result


def mend(changes: Changes) -> None:
    for name in "unary_op create_clampf create_fma create_erf create_rsqrt".split():
        changes.wrap(builder, name, _in_float32)
    for name, wrapper in {
        "binary_op": _binary,
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "create_dot": _dot,
    }.items():
        changes.wrap(builder, name, wrapper)
    changes[builder, "get_bf16"] = lambda value: converted(np.array([value]), tl.bfloat16)
