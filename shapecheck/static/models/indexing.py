"""Indexing, slicing and assignment into tensors."""

from shapecheck.static.interpreter.containers import position, span
from shapecheck.static.interpreter.interpreter import Doubt, Interpreter, Unmodelled
from shapecheck.static.interpreter.operations import is_array
from shapecheck.static.models import geometry as g
from shapecheck.static.models import rules
from shapecheck.static.models.registry import operation
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Tag
from shapecheck.static.symbolic.values import (
    Box,
    Opaque,
    Slice,
    Tensor,
    Value,
    holds_integers,
    mentioned,
    number,
    unknown_layout,
)


def index(m: Interpreter, x: Tensor, given: Value) -> Value:
    items = given if isinstance(given, tuple) else (given,)
    if x.library is None and x.shape == ():  # The sum of a data frame, say, is no scalar.
        raise Unmodelled
    if x.library is None and len(items) == 1 and not isinstance(given, Slice):  # It may be a list of anything.
        if not t.is_int(given):
            raise Unmodelled
        item: Opaque = x.notes.setdefault(("item", given, m.epoch(x)), Opaque(f"{x.name}[...]", mentioned(x)))
        item.number = m.values_of(x).at(position(m, given, x.size(0)))
        return item
    return m.each_of(list(items), lambda chosen: _index(m, x, [_plain(m, item) for item in chosen]))


def _plain(m: Interpreter, item: Value) -> Value:
    """An index as a slice, None, an ellipsis, an integer or a tensor."""
    if isinstance(item, Box):
        if not holds_integers(m.contents(item)):
            raise Unmodelled
        return Tensor((m.length(item),), "int64", "cpu", True, values=m.sequence(item))
    if is_array(item):
        tensor = m.tensor(item)
        return m.integer(tensor) if tensor.shape == () and g.category(tensor.dtype) == "int" else tensor
    if item is None or item is ... or isinstance(item, Slice) or t.is_int(item):
        return item
    raise Unmodelled


def _index(m: Interpreter, x: Tensor, items: list[Value]) -> Value:
    shape, strides = g.shape_of(m, x), g.strides_of(m, x)
    arrays = [item for item in items if isinstance(item, Tensor)]
    if (
        len(arrays) > 1
        or sum(item is ... for item in items) > 1
        or (arrays and x.library != "torch" and any(map(t.is_int, items)))
    ):
        raise Unmodelled
    widths = [0 if item is None or item is ... else _width(m, item) for item in items]
    m.check(
        t.at_most(sum(widths), g.rank(shape)),
        rules.AXIS,
        "{input} has too few axes for {count} indices",
        input=x,
        count=sum(widths),
    )
    values = m.values_of(x) if len(items) == 1 and (not isinstance(shape, tuple) or len(shape) == 1) else None
    axis: t.Int = 0
    kept = None
    for at, item in enumerate(items):
        if item is ...:
            axis = g.rank(shape) - sum(widths[at:])
            continue
        new: list[t.Int] = [1]
        steps: list[t.Int] = [1]
        if isinstance(item, Slice):
            _check_unit(m, x, g.size(shape, axis), item.start)
            start, count, step = span(m, g.size(shape, axis), item, is_rows=t.same(axis, 0))
            if step < 0 and x.library == "torch":
                raise Unmodelled
            new, steps = [count], [strides[axis] * step if strides else 1]  # type: ignore[index]
            kept = values.part(start, count, step) if values else None
        elif isinstance(item, Tensor):
            new = _gathered(m, x, item, [g.size(shape, axis + offset) for offset in range(widths[at])])
        elif t.is_int(item):
            size, new, steps = g.size(shape, axis), [], []
            if t.same(size, 0) and m.path:  # That code copes with an empty input does not say that it gets this far.
                raise Unmodelled
            in_range = t.all_of(t.below(item, size), t.at_most(-size, item))
            m.check(
                in_range,
                rules.INDEX,
                "index {index} is out of range for an axis of {size} in {input}",
                input=x,
                index=item,
                size=size,
            )
            kept = Seq(1, values.at(position(m, item, size))) if values else None
        shape = g.spliced(shape, axis, widths[at], new)
        strides = None if strides is None or arrays else g.spliced(strides, axis, widths[at], steps)  # type: ignore[assignment]
        axis += len(new)
    if arrays:
        m.doubt = Doubt.LOST  # An entry may be out of range.
        return x.fresh(shape=shape, contiguous=t.any_of(x.contiguous, unknown_layout()))
    if x.library == "numpy" and shape == () and kept is not None:
        return kept.item if g.category(x.dtype) == "int" else number(kept.item)
    in_order = len(items) == 1 and not (isinstance(items[0], Slice) and items[0].step is not None)
    library = x.library or (None if len(items) == 1 else "torch")
    return g.restrided(x, shape, strides, in_order, values=kept, epoch=m.epoch(x), library=library)


def _check_unit(m: Interpreter, x: Tensor, length: t.Int, start: Value) -> None:
    """An axis with an entry for each request, cut at a place that counts tokens."""
    if t.is_int(start) and any(Tag.OFFSETS in symbol.tags for symbol in t.symbols(start)):
        own = t.symbols(length)
        if own and all(Tag.REQUESTS in symbol.tags for symbol in own):
            text = "{input} has an entry for each request, but is cut at the token offset {start}"
            m.check(t.at_most(start, length), rules.UNIT, text, input=x, start=start)


def _width(m: Interpreter, item: Value) -> int:
    """The number of axes that an index uses up."""
    if not isinstance(item, Tensor) or (g.category(item.dtype) == "int" and item.dtype != "uint8"):
        return 1
    if g.category(item.dtype) != "bool":
        raise Unmodelled
    return len(g.dims(m, item))


def _gathered(m: Interpreter, x: Tensor, chooser: Tensor, sizes: list[t.Int]) -> list[t.Int]:
    if g.category(chooser.dtype) == "int":
        return list(g.dims(m, chooser))
    fits = t.all_of(*map(t.equal, g.dims(m, chooser), sizes))
    m.check(
        fits, rules.INDEX, "the mask {index} does not have the sizes of the axes of {input}", input=x, index=chooser
    )
    return [t.variable("the number of true entries", low=0, sources=mentioned(chooser))]


def assign(m: Interpreter, x: Tensor, given: Value, value: Value) -> None:
    """`x[given] = value`."""
    if x.library is None and not isinstance(given, tuple):
        m.overwrite(x)
        return
    try:
        target = index(m, x, given)
        if isinstance(target, Tensor):
            m.each(value, lambda option: _check_write(m, target, option, drops_ones=True))
        after = _written(m, x, given, value)
    except Unmodelled:
        g.unknown_rank(m, rules.ASSIGNMENT)
        after = None
    m.overwrite(x)
    if after is not None:
        x.notes[m.epoch(x)] = after


def _written(m: Interpreter, x: Tensor, given: Value, value: Value) -> Seq | None:
    """The contents of an integer vector afterwards."""
    if not t.same(x.rank, 1) or x.dtype not in ("int32", "int64") or not (isinstance(given, Slice) or t.is_int(given)):
        return None
    before, length = m.values_of(x), x.size(0)
    start, count, step = span(m, length, given) if isinstance(given, Slice) else (position(m, given, length), 1, 1)
    if t.is_int(value) or (isinstance(value, Tensor) and value.shape == ()):
        item = m.integer(value)
    elif isinstance(value, Tensor) and t.same(value.rank, 1):
        item = m.sequence(value).at(t.pick(t.equal(value.size(0), count), t.INDEX - start, 0))
    else:
        return None
    inside = t.all_of(t.at_most(start, t.INDEX), t.below(t.INDEX, start + count))
    return Seq(length, t.pick(inside, item, before.item)) if step == 1 else None


def _check_write(m: Interpreter, target: Tensor, value: Value, drops_ones: bool) -> None:
    if not is_array(value):
        if isinstance(value, Opaque):
            g.unknown_rank(m, rules.ASSIGNMENT)
        return
    source, wanted = g.shape_of(m, m.tensor(value)), g.shape_of(m, target)
    if not isinstance(source, tuple) or not isinstance(wanted, tuple):
        g.unknown_rank(m, rules.ASSIGNMENT)
        return
    surplus = max(len(source) - len(wanted), 0) * drops_ones
    fits = t.all_of(g.fits_into(source[surplus:], wanted), *[t.equal(size, 1) for size in source[:surplus]])
    m.check(fits, rules.ASSIGNMENT, "{src} cannot be written into {self}", self=target, src=m.tensor(value))


@operation("copy_")
def copy_(m: Interpreter, x: Tensor, src: Value, non_blocking: Value = False) -> Tensor:
    _check_write(m, x, src, drops_ones=False)
    m.overwrite(x)
    return x


@operation("narrow")
def narrow(m: Interpreter, x: Tensor, dim: Value, start: Value, length: Value) -> Tensor:
    shape, axis, count = g.shape_of(m, x), g.axis_of(m, x, dim), m.integer(length)
    first = position(m, m.integer(start), g.size(shape, axis))
    fits = t.all_of(t.at_most(0, first), t.at_most(0, count), t.at_most(first + count, g.size(shape, axis)))
    m.check(fits, rules.INDEX, "{length} items from {start} lie outside {input}", input=x, start=first, length=count)
    return g.restrided(x, g.spliced(shape, axis, 1, [count]), g.strides_of(m, x), t.same(axis, 0))


@operation("index_select")
def index_select(m: Interpreter, x: Tensor, dim: Value, index: Value) -> Tensor:
    chooser = m.tensor(index)
    count = 1 if chooser.shape == () else chooser.size(0)
    return x.fresh(shape=g.spliced(g.shape_of(m, x), g.axis_of(m, x, dim), 1, [count]), contiguous=True)


@operation("diff", "torch numpy")
def diff(m: Interpreter, x: Tensor) -> Tensor:
    if len(g.dims(m, x)) != 1 or g.category(x.dtype) != "int":
        raise Unmodelled
    values, length = m.values_of(x), t.larger(x.size(0) - 1, 0)
    return x.fresh(shape=(length,), contiguous=True, values=sequences.Seq(length, values.at(t.INDEX + 1) - values.item))
