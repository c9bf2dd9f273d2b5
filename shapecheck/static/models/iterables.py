"""Python's builtins on iterables."""

import functools

from shapecheck.static.interpreter import containers, operations
from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.models.registry import builtin, function
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Tag
from shapecheck.static.symbolic.values import ABSENT, Box, Choice, Opaque, Rows, Slice, Value, holds_integers, number


def _unordered(m: Interpreter, iterable: Value) -> Value:
    """The items, for a use to which their order does not matter."""
    held = m.contents(iterable) if isinstance(iterable, Box) else containers.iterated(m, iterable)
    if (isinstance(held, Opaque) and held.kind in ("other", "iterator")) or isinstance(held, dict):
        raise Unmodelled
    return held


def _short(m: Interpreter, held: Value) -> sequences.Guarded:
    if not holds_integers(held) or (items := m.guarded(m.sequence(held))) is None:
        raise Unmodelled
    return items


def _traced(amount: t.Int, items: Value) -> t.Int:
    """Marks a sum or a maximum of parts of records, as in `max(h for h, w in sizes)`."""
    if isinstance(items, Opaque) and items.from_records and isinstance(amount, t.Term) and amount.op == "var":
        t.symbol_of(amount).tags.add(Tag.OF_RECORDS)
    return amount


def extreme(largest: bool, m: Interpreter, *given: Value, default: Value = ABSENT) -> Value:
    held = _unordered(m, given[0]) if len(given) == 1 else given
    if isinstance(held, tuple) and held and all(isinstance(item, int | float) for item in held):
        return (max if largest else min)(held)  # type: ignore[type-var]
    if default is not ABSENT and not t.is_int(default):
        raise Unmodelled
    values = m.sequence(held)
    if items := m.guarded(values):
        best = items[0][1]
        for is_there, item in items[1:]:
            best = t.pick(is_there, (m.larger if largest else m.smaller)(best, item), best)
    else:
        best = _traced(sequences.extreme(values, largest), held)
    if default is ABSENT:
        m.assume(t.below(0, values.length))
    best = t.pick(t.below(0, values.length), best, default) if t.is_int(default) else best
    return best if holds_integers(held) else number(best, m.opaque().name)


builtin("max")(functools.partial(extreme, True))
builtin("min")(functools.partial(extreme, False))


@builtin("sum")
def total(m: Interpreter, iterable: Value, start: Value = 0) -> Value:
    values = m.sequence(held := _unordered(m, iterable))
    if (items := m.guarded(values)) is None:
        result = _traced(sequences.total(values), held)
    else:
        result = sum(t.pick(is_there, item, 0) for is_there, item in items)
    result += m.integer(start)
    return result if holds_integers(held) and t.is_int(start) else number(result, m.opaque().name)


def every(wanted: bool, m: Interpreter, iterable: Value) -> t.Bool:
    """Whether the truth of each item is the wanted one."""

    def of(held: Value) -> t.Bool:
        if not isinstance(held, Seq):
            return t.all_of(*[truth if wanted else t.negate(truth) for truth in map(m.truth, m.items(held))])
        tests = held.map(lambda item: t.negate(t.equal(item, 0)) if wanted else t.equal(item, 0))
        if (items := m.guarded(tests)) is None:
            return sequences.each(held.length, tests.item)  # type: ignore[arg-type]
        return t.all_of(*[t.implies(is_there, test) for is_there, test in items])  # type: ignore[arg-type]

    return m.each(_unordered(m, iterable), of)


builtin("all")(functools.partial(every, True))
builtin("any")(lambda m, iterable: t.negate(every(False, m, iterable)))


def count(m: Interpreter, held: Value, wanted: Value) -> Value:
    items = _short(m, held)
    return sum(t.pick(t.all_of(is_there, operations.equal(m, item, wanted)), 1, 0) for is_there, item in items)


@builtin("sorted")
def in_order(m: Interpreter, iterable: Value, *, reverse: Value = False) -> Value:
    if not isinstance(reverse, bool):
        raise Unmodelled
    held = _unordered(m, iterable)
    if isinstance(held, tuple) and (all(type(item) is int for item in held) or all(type(item) is str for item in held)):
        return m.box(tuple(sorted(held, reverse=reverse)))  # type: ignore[type-var]
    rising = sequences.in_order(_short(m, held))
    return m.box(containers.subscript(m, rising, Slice(None, None, -1)) if reverse else rising)


builtin("set", "frozenset")(lambda m, iterable=(): containers.set_of(m, _unordered(m, iterable)))


@builtin("range")
def to_range(m: Interpreter, first: Value, stop: Value = ABSENT, step: Value = 1) -> Value:
    start, end = (0, m.integer(first)) if stop is ABSENT else (m.integer(first), m.integer(stop))
    m.assume(t.negate(t.equal(stride := m.integer(step), 0)))
    values = Seq(m.larger(-t.divide(start - end, stride), 0), start + t.INDEX * stride)
    return m.box(values if values.items() is None else values.items(), "range")


def _iterator(m: Interpreter, items: Value, *over: Value) -> Box:
    return m.box(items, "iterator", over)


@builtin("zip")
def together(m: Interpreter, *iterables: Value, strict: Value = False) -> Value:
    found = [containers.rows(m, iterable) for iterable in iterables]
    lengths = [len(part) if isinstance(part, tuple) else part.length for part in found]
    if strict is True:
        m.assume(t.all_of(*[t.equal(length, lengths[0]) for length in lengths]))
    if all(isinstance(part, tuple) for part in found):
        return _iterator(m, tuple(zip(*found, strict=False)), *iterables)

    def row(at: t.Int) -> Value:
        return tuple(containers.subscript(m, part, at) if isinstance(part, tuple) else part.at(at) for part in found)

    return _iterator(m, Rows(functools.reduce(m.smaller, dict.fromkeys(lengths)), row), *iterables)


builtin("iter")(lambda m, iterable: _iterator(m, containers.iterated(m, iterable), iterable))
function("itertools.accumulate")(lambda m, values: _iterator(m, sequences.running_sum(m.sequence(values)), values))


@builtin("next")
def advance(m: Interpreter, iterator: Value, default: Value = ABSENT) -> Value:
    """A variable never holds an iterator that is known, so this is its first item."""
    held = m.contents(iterator)
    if isinstance(iterator, Box) and isinstance(held, tuple) and (held or default is not ABSENT):
        return held[0] if held else default
    raise Unmodelled


@builtin("enumerate")
def enumerated(m: Interpreter, iterable: Value, start: Value = 0) -> Value:
    found, first = containers.rows(m, iterable), m.integer(start)
    if isinstance(found, tuple):
        return _iterator(m, tuple((first + at, item) for at, item in enumerate(found)), iterable)
    return _iterator(m, Rows(found.length, lambda at: (first + at, found.at(at))), iterable)


@builtin("reversed")
def backwards(m: Interpreter, iterable: Value) -> Value:
    if holds_integers(held := m.contents(iterable)):
        return _iterator(m, containers.subscript(m, held, Slice(None, None, -1)), iterable)
    found = containers.rows(m, iterable)
    items = found[::-1] if isinstance(found, tuple) else Rows(found.length, lambda at: found.at(found.length - 1 - at))
    return _iterator(m, items, iterable)


@builtin("tuple")
def to_tuple(m: Interpreter, iterable: Value = ()) -> Value:
    held = containers.iterated(m, iterable)
    if isinstance(held, Choice):
        return m.each(held, functools.partial(to_tuple, m))
    if isinstance(held, tuple | Seq):
        return held
    if isinstance(held, dict | Rows) or operations.is_array(held):
        found = containers.rows(m, held)
        return found if isinstance(found, tuple) else m.opaque(held, found.length, kind="list")
    source, copy = m.tensor(held), m.opaque(held, kind="list", from_records=getattr(held, "from_records", False))
    values = m.values_of(source)
    copy.name, copy.never_none, copy.may_be = source.name, True, getattr(held, "may_be", ())
    copy.like = lambda: source.fresh(shape=(source.size(0),), values=values, library=None)
    return copy


builtin("list")(lambda m, iterable=(): m.box(to_tuple(m, iterable)))
