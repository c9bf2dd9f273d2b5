"""Remembers which call returned a plan, without keeping any tensor alive."""

import weakref
from typing import Any

from shapecheck.core.described import Call, Described, is_array, is_ndarray, is_tensor
from shapecheck.core.dtypes import holds_integers
from shapecheck.core.reading import why_unreadable
from shapecheck.core.unknown import Unknown

_origins: dict[int, tuple["weakref.ref[Any]", int | None, Call]] = {}


def describe(array: Any, with_values: bool) -> Described:
    """A description of a real array. Floating-point values are users' data and are never kept."""
    if is_ndarray(array):
        values = array.tolist() if with_values and holds_integers(array.dtype) else None
        return Described(array.shape, array.dtype, values, place="cpu", library="numpy")
    values = None
    if with_values and holds_integers(array.dtype):
        reason = why_unreadable(array)
        values = Unknown(reason, len(array) if array.ndim else None) if reason else array.tolist()
    strided = str(array.layout) == "torch.strided" and not array.is_contiguous()
    strides = tuple(map(int, array.stride())) if strided else None
    place = "cpu" if array.is_cpu else None
    return Described(tuple(map(int, array.shape)), array.dtype, values, strides, place)


def _copy(value: Any) -> Any:
    if is_array(value) and not isinstance(value, Described):
        return describe(value, with_values=value.ndim <= 1)
    return type(value)(map(_copy, value)) if type(value) in (list, tuple) else value


def _writes(array: Any) -> int | None:
    return None if array.is_inference() else int(array._version)


def remember(array: Any, call: Call) -> None:
    if is_tensor(array):
        key = id(array)
        snapshot = Call(call.op, {name: _copy(value) for name, value in call.arguments.items()}, call.capturing)
        _origins[key] = (weakref.ref(array, lambda _: _origins.pop(key, None)), _writes(array), snapshot)


def origin_of(array: Any) -> Call | None:
    """None for a copy of a plan, and for a plan that was overwritten."""
    if isinstance(array, Described):
        return array.origin
    reference, writes, call = _origins.get(id(array), (None, None, None))
    return call if reference and reference() is array and writes == _writes(array) else None
