"""Finds out what some code writes, and forgets it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shapecheck.static.interpreter import effects
from shapecheck.static.interpreter.interpreter import Interpreter
from shapecheck.static.interpreter.state import Frame, Key
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.values import (
    ABSENT,
    Box,
    Epoch,
    Opaque,
    Tensor,
    Value,
    mentioned,
    merge,
    unknown_layout,
)

# What a write leaves as it was: a tensor's form if True, or all but these keys of a dict.
Kept = bool | frozenset[object]


class Write(NamedTuple):
    kept: Kept
    values: tuple[Value, ...]


def together(earlier: Write | None, later: Write) -> Write:
    a, b = earlier.kept if earlier else True, later.kept
    kept = b if a is True else a if b is True else False if a is False or b is False else a | b
    return Write(
        kept, (*{id(value): value for value in (*(earlier.values if earlier else ()), *later.values)}.values(),)
    )


@contextlib.contextmanager
def noted(m: Interpreter) -> Iterator[dict[Key, Write]]:
    """What is written inside, on any path, but for the locals and containers that are made there."""
    written: dict[Key, Write] = {}
    before, frame, put = dict(m.memory), m.frames[-1], m.put

    def noting(key: Key, value: Value) -> None:
        old = before.get(key, ABSENT)
        old = m.shared.get(key, ABSENT) if old is ABSENT else old
        if value is not old and (old is not ABSENT or not isinstance(key[0], Frame | Box) or key[0] is frame):
            written[key] = together(written.get(key), Write(_kept(old, value), (value,)))
        put(key, value)

    with m.changed(put=noting):
        yield written


def on_trial(m: Interpreter, run: Callable[[], Value]) -> dict[Key, Write]:
    """What some code would write. The trial leaves no trace."""
    frame = m.frames[-1]
    lists = [frame.returns, *(exits for loop in frame.loops for exits in (loop.breaks, loop.continues))]
    counts = list(map(len, lists))
    with m.tentatively(), m.changed(silent=True, on_trial=True), noted(m) as written:
        run()
    for exits, count in zip(lists, counts, strict=True):
        del exits[count:]
    return written


def _kept(old: Value, new: Value) -> Kept:
    if isinstance(old, dict) and isinstance(new, dict):
        return frozenset(key for key in {**old, **new} if old.get(key, ABSENT) is not new.get(key, ABSENT))
    if not isinstance(old, Tensor) or not isinstance(new, Tensor):
        return False
    return old.shape == new.shape and (old.dtype, old.device, old.library) == (new.dtype, new.device, new.library)


def forget(m: Interpreter, written: dict[Key, Write]) -> None:
    for key, (kept, values) in written.items():
        old = m.get(key)
        sources, options = mentioned(old, *values) - t.OUTSIDE, (old, *values)
        if key[1] == "@epoch":
            m.put(key, Epoch())
        elif key[1] == "@now" and isinstance(key[0], Opaque):
            effects.resized(m, key[0])
        elif isinstance(kept, frozenset) and isinstance(old, dict):
            unknown = {name: Opaque(str(name), sources, may_be=options) for name in sorted(kept, key=repr)}
            maybe = {name: merge(t.flag(f"whether {name} is set"), v, ABSENT, False) for name, v in unknown.items()}
            m.put(key, old | maybe)
        elif kept is True and isinstance(old, Tensor):
            identity = old.identity.union(*[each.identity for each in values if isinstance(each, Tensor)])
            m.put(key, old.fresh(contiguous=unknown_layout(), identity=identity))
        else:
            kind = ("list" if key[0].kind == "list" else "other") if isinstance(key[0], Box) else None
            m.put(key, Opaque(key[1].lstrip("@") or "a list that a loop changes", sources, kind, may_be=options))
