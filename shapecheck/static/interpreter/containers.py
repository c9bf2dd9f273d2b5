"""Indexing, slicing and iterating tuples, lists, dicts and unknown sequences."""

import contextlib
import functools

from shapecheck.static.interpreter import effects
from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.interpreter.operations import is_array
from shapecheck.static.interpreter.records import Cut
from shapecheck.static.interpreter.state import PathEnded
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Int, Term
from shapecheck.static.symbolic.values import (
    ABSENT,
    Box,
    Choice,
    Generic,
    Opaque,
    Rows,
    Slice,
    Tensor,
    Value,
    holds_integers,
    is_constant,
)

_GENERIC = ("jaxtyping.", "typing.", "collections.", "builtins.")


def is_key(value: Value) -> bool:
    return is_constant(value) or (isinstance(value, tuple) and all(map(is_key, value)))


def position(m: Interpreter, index: Int, length: Int) -> Int:
    return m.pick(t.below(index, 0), index + length, index)


def place_of(m: Interpreter, index: Value, length: Int) -> Int:
    """The position of an item, which must exist."""
    at = m.integer(index)
    m.assume(t.all_of(t.at_most(-length, at), t.below(at, length)))
    return position(m, at, length)


def span(m: Interpreter, length: Int, cut: Slice, is_rows: bool = False) -> tuple[Int, Int, int]:
    """The start, the number of items and the step of a slice, which clamps as Python's does."""
    if not (step := 1 if cut.step is None else m.constant(cut.step)):
        raise PathEnded
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def bound(default: Int, given: Value) -> Int:
        if given is None:
            return default
        index = m.integer(given)
        clamped = m.pick(t.below(index, 0), m.larger(index + length, low), m.smaller(index, high))
        return m.pick(m.is_none(given), default, clamped)

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = m.each(cut.start, functools.partial(bound, first)), m.each(cut.stop, functools.partial(bound, last))
    end = m.integer(cut.stop) if is_rows and cut.start is None and isinstance(cut.stop, Term | Opaque) else None
    if type(end) is Term and end is not length and not m.silent and not m.in_graph:
        m.records.cuts.append(Cut(length, end, m.path, t.leaves(length, end)))
    count = stop - start if step > 0 else start - stop
    count = count if cut.start is None or cut.stop is None else m.larger(count, 0)
    return start, t.divide(count + abs(step) - 1, abs(step)), step


def subscript(m: Interpreter, value: Value, index: Value) -> Value:
    def apply(pair: list[Value]) -> Value:
        try:
            return _subscript(m, *pair)
        except Unmodelled:
            return m.opaque(*pair, may_be=(m.contents(pair[0]),) * isinstance(pair[0], Box | tuple))

    return m.each_of([value, index], apply)


def _subscript(m: Interpreter, value: Value, index: Value) -> Value:
    if value is None:
        raise PathEnded
    if isinstance(value, Class):
        return value
    if isinstance(value, Box):
        held = m.contents(value)
        if isinstance(held, Opaque) and value.kind != "list":
            return held.child(index if is_key(index) else id(index), f"{held.name}[...]")
        part = subscript(m, held, index)
        return m.box(part, value.kind) if isinstance(index, Slice) else part
    if method := m.special(value, "__getitem__"):
        return m.call(method, [index], {})
    if isinstance(value, Rows) and not isinstance(index, Slice):
        return value.at(place_of(m, index, value.length))
    if isinstance(value, dict):
        return _look_up(m, value, index)
    if isinstance(value, Opaque) and value.dotted == "os.environ":
        return m.call_model("os.environ.__getitem__", [index], {})
    if isinstance(value, Opaque) and (value.dotted or "").startswith(_GENERIC):
        return Generic(str(value.dotted), index if isinstance(index, tuple) else (index,))
    if isinstance(value, Opaque) and value.item is not None:
        return value.item
    if isinstance(value, Opaque) and value.fields:
        return subscript(m, tuple(m.get((value, name)) for name in value.fields), index)
    if isinstance(value, tuple | str):
        return _of_known(m, value, index)
    if isinstance(value, Opaque) and not is_array(value):
        return _of_unknown(m, value, index)
    if isinstance(value, Seq):
        if not isinstance(index, Slice):
            return value.at(place_of(m, index, value.length))
        return value.part(*span(m, value.length, index))
    return m.index(m.tensor(value), index)


def _look_up(m: Interpreter, table: dict[Value, Value], key: Value) -> Value:
    if not is_key(key):
        raise Unmodelled

    def present(item: Value) -> Value:
        if item is ABSENT:
            raise PathEnded
        return item

    return m.each(table.get(key, ABSENT), present)


def _of_known(m: Interpreter, value: tuple[Value, ...] | str, index: Value) -> Value:
    if isinstance(index, Slice):
        if all(part is None or type(part) is int for part in vars(index).values()) and index.step != 0:
            return value[slice(*vars(index).values())]
        if not holds_integers(value):
            raise Unmodelled
        return _subscript(m, m.sequence(value), index)
    at = m.integer(index)
    if isinstance(at, int):
        if not -len(value) <= at < len(value):
            raise PathEnded
        return value[at]
    if isinstance(value, str) or not value or not all(map(t.is_int, value)):
        raise Unmodelled
    return m.sequence(value).at(place_of(m, at, len(value)))


def _of_unknown(m: Interpreter, value: Opaque, index: Value) -> Value:
    if value.kind == "list" and isinstance(index, Slice):
        part = m.sequence(value).part(*span(m, m.length(value), index))
        result = Opaque(f"{value.name}[...]", m.sources_of(value, part), "list", never_none=True)
        result.like = lambda: value.array.fresh(shape=(part.length,), values=part)
        return result
    if isinstance(index, Slice) or (isinstance(index, tuple) and any(isinstance(i, Slice) or i is ... for i in index)):
        return m.index(m.tensor(value), index)
    key = index if is_key(index) or isinstance(index, Term | Opaque) else object()
    name = f"{value.name}[{str(index) if is_constant(index) else '...'}]"
    if value.cls is not None or not (t.is_int(index) or isinstance(index, Opaque)):
        return value.child((key,), name)
    key = (key, m.epoch(value.array))
    if key not in value.children:
        value.children[key] = item = Opaque(name, value.sources, may_be=value.may_be)
        item.number = m.sequence(value).at(position(m, m.integer(index), m.length(value)))
        if t.same(index, -1):
            m.assume(t.below(0, m.length(value)))
    return value.children[key]


def store(m: Interpreter, target: Value, index: Value, item: Value) -> None:
    """`target[index] = item`."""
    if isinstance(target, Box):
        m.put((target, ""), m.each(m.contents(target), lambda held: _with_item(m, held, index, item)))
    elif isinstance(target, Tensor) or is_array(target):
        m.write(m.tensor(target), index, item)
    elif method := m.special(target, "__setitem__"):
        m.call(method, [index, item], {})
    elif isinstance(target, Opaque):
        m.escape((item, *target.may_be))
        if isinstance(index, str) or (isinstance(index, Slice) and target.kind == "list"):
            effects.resized(m, target)
        elif target.cls is None and target.kind in (None, "list"):
            m.overwrite(target.array)
    elif target is None:
        raise PathEnded


def _with_item(m: Interpreter, held: Value, index: Value, item: Value) -> Value:
    if isinstance(held, dict) and is_key(index):
        return held | {index: item}
    if isinstance(held, tuple) and type(index) is int:
        if not -len(held) <= index < len(held):
            raise PathEnded
        return tuple(item if at == index % len(held) else old for at, old in enumerate(held))
    with contextlib.suppress(Unmodelled):
        if holds_integers(held) and t.is_int(index) and t.is_int(item):
            items = m.sequence(held)
            return Seq(items.length, t.pick(t.equal(t.INDEX, place_of(m, index, items.length)), item, items.item))
        if isinstance(index, Slice) and index.step is None:
            return spliced(m, held, *span(m, m.length(held), index)[:2], iterated(m, item))
    m.escape(item)
    return m.opaque(held, item, kind="other" if isinstance(held, dict) else "list", may_be=(held,))


def spliced(m: Interpreter, held: Value, start: Int, count: Int, new: Value) -> Value:
    """The contents of a list, with some items replaced by others."""
    if isinstance(held, tuple) and isinstance(new, tuple) and isinstance(start, int) and isinstance(count, int):
        return (*held[:start], *new, *held[start + count :])
    if not holds_integers(held) or not holds_integers(new):
        raise Unmodelled
    items = m.sequence(held)
    return items.part(0, start).join(m.sequence(new)).join(items.part(start + count, items.length - start - count))


def remove(m: Interpreter, target: Value, index: Value) -> None:
    """`del target[index]`."""

    def without(held: Value) -> Value:
        if isinstance(held, dict) and is_key(index):
            _look_up(m, held, index)
            return {key: item for key, item in held.items() if key != index}
        with contextlib.suppress(Unmodelled):
            if isinstance(held, tuple | Seq) and not (isinstance(index, Slice) and index.step is not None):
                length = m.length(held)
                part = span(m, length, index)[:2] if isinstance(index, Slice) else (place_of(m, index, length), 1)
                return spliced(m, held, *part, ())
        return m.opaque(held, kind="other" if isinstance(held, dict) else "list", may_be=(held,))

    if isinstance(target, Box):
        m.put((target, ""), m.each(m.contents(target), without))
    elif isinstance(target, Opaque) and target.cls is None:
        effects.resized(m, target)
    else:
        m.escape(target)


def set_of(m: Interpreter, held: Value) -> Box:
    """Of a set whose size cannot be stated, it is still known what is in it."""
    if isinstance(held, tuple) and all(map(is_key, held)):
        return m.box(tuple(dict.fromkeys(held)), "set")
    if holds_integers(held) and (items := m.guarded(m.sequence(held))) is not None:
        return m.box(sequences.present(sequences.distinct(items)), "set")
    return m.box(m.opaque(held, kind="other", members=held if isinstance(held, tuple | Seq) else None), "set")


def iterated(m: Interpreter, value: Value) -> Value:
    """What a loop goes through. A set has no known order."""

    def held_by(option: Value) -> Value:
        if method := m.special(option, "__iter__"):
            return iterated(m, m.call(method, [], {}))
        held = m.contents(option)
        is_single = isinstance(held, tuple) and len(held) <= 1
        if isinstance(option, Box) and option.kind == "set" and m.in_contract is None and not is_single:
            return m.opaque(held, kind="list")
        return held

    return m.each(value, held_by)


def rows(m: Interpreter, value: Value) -> tuple[Value, ...] | Rows:
    """The items of an iterable: a tuple if their number is known."""
    held = m.settle(iterated(m, value))
    held = m.sequence(held) if isinstance(held, Choice) and holds_integers(held) else held
    if isinstance(held, tuple | Rows):
        return held
    if isinstance(held, str) and len(held) <= 64:
        return tuple(held)
    if isinstance(held, dict) and all(m.present(item) is True for item in held.values()):
        return tuple(held)
    if isinstance(held, Opaque) and held.fields:
        return tuple(m.get((held, name)) for name in held.fields)
    if isinstance(held, Seq) or is_array(held) or (isinstance(held, Opaque) and held.kind == "list"):
        length = m.length(held)
        if isinstance(length, int) and length <= 16:
            return tuple(subscript(m, held, at) for at in range(length))
        return Rows(length, lambda at: subscript(m, held, at))
    if held is None:
        raise PathEnded
    whole = m.opaque(held)
    count = t.variable(f"len({getattr(held, 'name', whole.name)})", low=0, sources=whole.sources)
    return Rows(
        count, lambda _: m.opaque(held, may_be=(held,) * isinstance(held, Choice | dict) or getattr(held, "may_be", ()))
    )


def unpack(m: Interpreter, value: Value, count: int, star: int | None) -> tuple[Value, ...]:
    """The values for `a, *b, c = value`, where `star` is the position of the starred name."""

    def apply(held: Value) -> tuple[Value, ...]:
        if isinstance(held, Opaque) and not held.fields and not is_array(held):
            return tuple(
                m.opaque(held) if at == star else subscript(m, held, at if star is None or at < star else at - count)
                for at in range(count)
            )
        found = rows(m, held)
        length = len(found) if isinstance(found, tuple) else found.length
        fits = t.equal(length, count) if star is None else t.at_most(count - 1, length)
        m.assume(fits)
        m.learn(fits)
        item = found.__getitem__ if isinstance(found, tuple) else found.at
        if star is None:
            return tuple(map(item, range(count)))
        rest = found[star : len(found) - count + star + 1] if isinstance(found, tuple) else None
        if isinstance(held, Seq):
            rest = held.part(star, length - count + 1)  # type: ignore[assignment]
        middle = m.opaque(held, kind="list") if rest is None else m.box(rest)
        return (*map(item, range(star)), middle, *(item(length - count + at) for at in range(star + 1, count)))  # type: ignore[index]

    return m.items(m.each(iterated(m, value), apply))
