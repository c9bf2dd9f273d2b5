"""Copies of arguments that keep no tensor alive."""

import enum
import numbers
from collections.abc import Callable
from typing import Any

from shapecheck.core.values.described import Described, Record, class_names, is_array, is_ndarray
from shapecheck.core.values.dtypes import holds_integers
from shapecheck.core.values.reading import why_unreadable
from shapecheck.core.values.unknown import Unknown

_PLAIN = (type(None), numbers.Number, str, bytes, range, type, enum.Enum, Described, Unknown)
_SCALARS = frozenset({int, float, bool, str, type(None)})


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


def snapshot(value: Any, keeps_values: Callable[[Any], bool]) -> Any:
    if type(value) in _SCALARS:
        return value
    if is_array(value) and not isinstance(value, Described):
        return describe(value, keeps_values(value))
    if type(value) is dict:
        return {key: snapshot(item, keeps_values) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(snapshot(item, keeps_values) for item in value)
    if isinstance(value, _PLAIN) or type(value).__module__ in ("torch", "numpy"):
        return value
    # Any other object may lead to a tensor, so only its own plain attributes and tensors are kept.
    fields = value._asdict() if hasattr(value, "_asdict") else getattr(value, "__dict__", {})
    kept = {name: item for name, item in fields.items() if isinstance(item, _PLAIN) or is_array(item)}
    return Record(class_names(value), snapshot(kept, keeps_values))
