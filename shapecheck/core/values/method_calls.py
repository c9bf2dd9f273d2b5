"""Remembers which calls set up an object."""

import contextlib
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from shapecheck.core.values.described import Call, Record, is_array, is_tensor
from shapecheck.core.values.reading import why_unreadable
from shapecheck.core.values.snapshots import snapshot
from shapecheck.core.values.unknown import Unreadable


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
    except (AttributeError, LookupError, TypeError, Unreadable):
        return None
    return found


def _hold(mark: Any) -> Callable[[], Any]:
    """A mark is kept, since its id alone may come back on a later object."""
    return weakref.ref(mark) if is_array(mark) else lambda: mark


def _memories_of(owner: Any) -> dict[str, _Memory]:
    reference, memories = _memories.get(id(owner), (None, {}))
    return memories if reference and reference() is owner else {}


def begin_call(call: Call, kept: Remembered | None, read: Collection[int] = ()) -> Callable[[Any], None] | None:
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
    given = snapshot(given, lambda array: id(array) in read or (is_tensor(array) and bool(why_unreadable(array))))

    def succeeded(result: Any) -> None:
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
