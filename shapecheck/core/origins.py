"""Remembers which call returned a plan, and which calls set up an object, without keeping any tensor alive."""

import contextlib
import enum
import itertools
import numbers
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from shapecheck.core.described import Call, Described, Record, class_names, is_array, is_ndarray, is_tensor
from shapecheck.core.dtypes import holds_integers
from shapecheck.core.reading import has_no_data, why_unreadable
from shapecheck.core.unknown import Unknown

_PLAIN = (type(None), numbers.Number, str, bytes, range, type, enum.Enum, Described, Unknown)

_origins: dict[int, tuple["weakref.ref[Any]", int | None, Call]] = {}

_MAX_STAMPS = 1024
_stamps: dict[int, Call] = {}
_stamp_numbers = itertools.cycle(range(0x5C000000, 0x5C010000))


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


def _copy(value: Any, keeps_values: Callable[[Any], bool]) -> Any:
    if is_array(value) and not isinstance(value, Described):
        return describe(value, keeps_values(value))
    if type(value) is dict:
        return {key: _copy(item, keeps_values) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy(item, keeps_values) for item in value)
    if isinstance(value, _PLAIN) or type(value).__module__ in ("torch", "numpy"):
        return value
    # Any other object may lead to a tensor, so only its own plain attributes and tensors are kept.
    fields = value._asdict() if hasattr(value, "_asdict") else getattr(value, "__dict__", {})
    kept = {name: item for name, item in fields.items() if isinstance(item, _PLAIN) or is_array(item)}
    return Record(class_names(value), _copy(kept, keeps_values))


def _writes(array: Any) -> int | None:
    return None if array.is_inference() else int(array._version)


def remember(array: Any, call: Call) -> None:
    if is_tensor(array):
        key = id(array)
        snapshot = Call(call.op, _copy(dict(call.arguments), lambda given: given.ndim <= 1), call.capturing)
        _origins[key] = (weakref.ref(array, lambda _: _origins.pop(key, None)), _writes(array), snapshot)


def stamp(array: Any) -> None:
    """If a stand-in has just returned a plan, write into it a number by which any copy is known."""
    if is_tensor(array) and (call := origin_of(array)) and not has_no_data(array):
        array[0] = number = next(_stamp_numbers)
        _stamps[number] = call
        if len(_stamps) > _MAX_STAMPS:
            _stamps.pop(next(iter(_stamps)), None)


def origin_of(array: Any) -> Call | None:
    """None for a plan that was overwritten, and for a copy unless it is stamped."""
    if isinstance(array, Described):
        return array.origin
    reference, writes, call = _origins.get(id(array), (None, None, None))
    is_same = reference is not None and reference() is array and writes == _writes(array)
    stamped = _stamps.get(int(array[0])) if _stamps and _may_be_stamped(array) else None
    return stamped or (call if is_same else None)


def _may_be_stamped(array: Any) -> bool:
    is_flat = is_tensor(array) and array.is_cpu and array.ndim == 1 and not has_no_data(array)
    return is_flat and len(array) > 0 and holds_integers(array.dtype)


@dataclass(frozen=True)
class Remembered:
    """What the contract of a method returns to have its call kept. `marks` are attributes that each call replaces."""

    marks: tuple[str, ...]


@dataclass
class _Memory:
    """The calls of one method on one object. Either is None where it was not seen to succeed."""

    first: Call | None = None
    latest: Call | None = None
    marks: dict[str, Callable[[], Any]] = field(default_factory=dict)

    def is_current(self, owner: Any) -> bool:
        return self.latest is not None and all(_mark(owner, path) is held() for path, held in self.marks.items())


class Instance(Record):
    """An object in a replay, known only by the calls made on it."""

    __slots__ = ("__weakref__",)


_memories: dict[int, tuple["weakref.ref[Any]", dict[str, _Memory]]] = {}


def _mark(owner: Any, path: str) -> Any:
    """The attribute at a path such as `levels.0.state`; None if there is none."""
    found: Any = None if isinstance(owner, Instance) else owner
    try:
        for step in path.split("."):
            found = found[int(step)] if step.isdigit() else getattr(found, step)
    except (AttributeError, LookupError, TypeError):
        return None
    return found


def _hold(mark: Any) -> Callable[[], Any]:
    """A mark is kept, since its id alone may come back on a later object."""
    return weakref.ref(mark) if is_array(mark) else lambda: mark


def _memories_of(owner: Any) -> dict[str, _Memory]:
    reference, memories = _memories.get(id(owner), (None, {}))
    return memories if reference and reference() is owner else {}


def begin_call(call: Call, kept: Remembered | None, read: Collection[int] = ()) -> Callable[[], None] | None:
    """Forget the latest call of this method on its `self`, and return what remembers this one once it has succeeded.

    `read` has the ids of the tensors whose values rules read. Only those keep them: a workspace is a tensor of bytes.
    """
    owner = call.arguments["self"]
    memory = _memories_of(owner).get(call.op, _Memory())
    follows_another = memory.latest is not None
    memory.latest = None
    if kept is None:
        return None
    is_first = memory.first is None and not follows_another and all(_mark(owner, path) is None for path in kept.marks)
    given = {name: value for name, value in call.arguments.items() if name != "self"}
    # An unreadable tensor is described with the reason in place of its values.
    given = _copy(given, lambda array: id(array) in read or (is_tensor(array) and bool(why_unreadable(array))))

    def succeeded() -> None:
        memory.latest = Call(call.op, given, call.capturing)
        memory.first = memory.latest if is_first else memory.first
        memory.marks = {path: _hold(_mark(owner, path)) for path in kept.marks}
        key, memories = id(owner), _memories_of(owner) | {call.op: memory}
        with contextlib.suppress(TypeError):  # Not every object can be held weakly.
            _memories[key] = (weakref.ref(owner, lambda _: _memories.pop(key, None)), memories)

    return succeeded


def call_on(owner: Any, method: str, first: bool = False) -> Call | None:
    """The latest or first call of a method on this object. None if none was seen, or unseen code has redone it."""
    memory = _memories_of(owner).get(method)
    if memory is None or not memory.is_current(owner):
        return None
    return memory.first if first else memory.latest


def calls_on(owner: Any) -> list[Call]:
    """Every call that `call_on` can give, method by method."""
    calls = (call_on(owner, method, first) for method in _memories_of(owner) for first in (True, False))
    return list({id(call): call for call in calls if call is not None}.values())
