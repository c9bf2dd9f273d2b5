"""Operations that rearrange or repeat tensors."""

import functools
import itertools
from typing import cast

from shapecheck.core.values.dtypes import ITEMSIZE
from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.models import creation, memory, rules
from shapecheck.static.models import geometry as g
from shapecheck.static.models.registry import operation
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import Int, Tag
from shapecheck.static.symbolic.values import Box, Opaque, Tensor, Value, mentioned, unknown_layout


def _reshaped(m: Interpreter, x: Tensor, sizes: tuple[Int, ...], is_view: bool) -> Tensor:
    for at, size in enumerate(sizes):
        # An unknown size, or one of an engine's, is taken not to be -1.
        is_given = isinstance(size, t.Term) and all(Tag.PARAMETER in s.tags for s in t.inputs(size.symbols))
        is_given = is_given and t.is_known(size)
        if is_given and m.decide(t.equal(size, -1)) is None:
            inferred, again = (*sizes[:at], -1, *sizes[at + 1 :]), functools.partial(_reshaped, m, x, is_view=is_view)
            return cast(
                Tensor, m.split(t.equal(size, -1), functools.partial(again, inferred), functools.partial(again, sizes))
            )
        if isinstance(size, int) or is_given:
            m.check(t.at_most(-1, size), rules.RESHAPE, "the shape {shape} has a negative size", shape=sizes)
    count, free = g.numel(m, x), [at for at, size in enumerate(sizes) if t.same(size, -1)]
    given = t.product(size for size in sizes if not t.same(size, -1))
    if free:
        if t.same(given, 0):  # Such a 0 stands for "not set", on a path that the configuration rules out.
            raise Unmodelled
        fits = len(free) == 1 and t.equal(t.remainder(count, given), 0)
        if isinstance(given, t.Term) and given.has_branch:
            fits = t.any_of(fits, t.equal(given, 0))
        shape = tuple(t.divide(count, given) if t.same(size, -1) and fits is not False else size for size in sizes)
    else:
        fits, shape = t.equal(count, given), sizes
    if isinstance(x.shape, tuple):
        text = "{input} has {elements} elements, which do not fill the shape {shape}"
        m.check(fits, rules.RESHAPE, text, input=x, shape=sizes, elements=count)
    else:
        m.check(fits, rules.RESHAPE, "{elements} elements do not fill the shape {shape}", shape=sizes, elements=count)
    if is_view and x.strides is not None:
        text = "{input} is not laid out in order, and cannot be viewed as {shape}"
        m.check(_is_viewable(g.dims(m, x), x.strides, shape), rules.VIEW, text, input=x, shape=shape)
    keeps_values = len(shape) <= 1 and isinstance(x.shape, tuple) and len(x.shape) <= 1
    contiguous = t.any_of(x.contiguous, unknown_layout())
    return x.view(shape=shape, contiguous=contiguous, values=m.values_of(x) if keeps_values else None, epoch=m.epoch(x))


def _is_viewable(old: tuple[Int, ...], strides: tuple[Int, ...], new: tuple[Int, ...]) -> t.Bool:
    """Where memory jumps between two axes, the new shape must also have a border."""
    borders = [t.product(new[:at]) for at in range(1, len(new))]
    conditions = []
    for i, j in itertools.combinations(range(len(old)), 2):
        neighbours = t.all_of(t.below(1, old[i]), t.below(1, old[j]), *[t.equal(size, 1) for size in old[i + 1 : j]])
        smooth = t.equal(strides[i], strides[j] * old[j])
        conditions.append(
            t.implies(neighbours, t.any_of(smooth, *[t.equal(b, t.product(old[: i + 1])) for b in borders]))
        )
    return t.any_of(t.all_of(*conditions), *[t.equal(size, 0) for size in old])


def _new_shape(m: Interpreter, x: Tensor, sizes: tuple[Value, ...], is_view: bool) -> Tensor:
    shape = creation.sizes_from(m, sizes)
    if isinstance(shape, tuple):
        return _reshaped(m, x, shape, is_view)
    g.unknown_rank(m, rules.RESHAPE)
    # One of its entries may be -1, unless it is a tensor's own shape.
    exact = shape.item.op == "at" and Tag.SIZE in shape.item.args[0].tags if isinstance(shape.item, t.Term) else False
    return g.restrided(
        x, shape if exact else sequences.unknown(f"{x.name}.shape", shape.length, sources=mentioned(shape)), None, True
    )


@operation("view")
def view(m: Interpreter, x: Tensor, *sizes: Value) -> Tensor:
    if len(sizes) == 1 and isinstance(sizes[0], str | Opaque):
        same_size = isinstance(x.dtype, str) and ITEMSIZE.get(sizes[0]) == ITEMSIZE[x.dtype]  # type: ignore[arg-type]
        if not same_size:
            raise Unmodelled
        return x.view(dtype=sizes[0], values=None)
    return _new_shape(m, x, sizes, is_view=True)


@operation("as_strided")
def as_strided(m: Interpreter, x: Tensor, size: Value, stride: Value, storage_offset: Value = None) -> Tensor:
    return g.restrided(x, creation.sizes_from(m, (size,)), None)


@operation("reshape", "torch numpy")
def reshape(m: Interpreter, x: Tensor, *sizes: Value, shape: Value = None) -> Tensor:
    return _new_shape(m, x, sizes or (shape,), is_view=False)


operation("view_as")(lambda m, x, other: _new_shape(m, x, (g.shape_of(m, m.tensor(other)),), True))
operation("reshape_as")(lambda m, x, other: _new_shape(m, x, (g.shape_of(m, m.tensor(other)),), False))
operation("flatten ravel", "numpy")(lambda m, x: _reshaped(m, x, (g.numel(m, x),), False))


@operation("flatten")
def flatten(m: Interpreter, x: Tensor, start_dim: Value = 0, end_dim: Value = -1) -> Tensor:
    shape = g.shape_of(m, x)
    if shape == () or (t.same(start_dim, 0) and t.same(end_dim, -1)):
        return _reshaped(m, x, (g.numel(m, x),), False)
    first, last = g.axis_of(m, x, start_dim), g.axis_of(m, x, end_dim)
    if not isinstance(count := last - first + 1, int):
        raise Unmodelled
    m.check(
        count > 0,
        rules.AXIS,
        "{input} cannot be flattened from {start_dim} back to {end_dim}",
        input=x,
        start_dim=first,
        end_dim=last,
    )
    merged = t.product(g.size(shape, first + offset) for offset in range(count))
    return g.restrided(x, g.spliced(shape, first, count, [merged]), None, True)


@operation("unflatten")
def unflatten(m: Interpreter, x: Tensor, dim: Value, sizes: Value) -> Tensor:
    shape, axis = g.shape_of(m, x), g.axis_of(m, x, dim)
    parts = _reshaped(m, x.view(shape=(g.size(shape, axis),)), tuple(map(m.integer, m.items(sizes))), False)
    return g.restrided(x, g.spliced(shape, axis, 1, g.dims(m, parts)), None, True)


@operation("permute")
def permute(m: Interpreter, x: Tensor, *order: Value, dims: Value = None) -> Tensor:
    given = m.items(dims or order[0]) if dims or (order and len(order) == 1 and not t.is_int(order[0])) else order
    text = "{dims} does not name each axis of {input} once"
    m.check(t.equal(x.rank, len(given)), rules.AXIS, text, input=x, dims=given)
    x = x if isinstance(x.shape, tuple) else x.view(shape=tuple(map(x.size, range(len(given)))))
    axes = [m.constant(g.axis_of(m, x, dim)) for dim in given]
    m.check(len(set(axes)) == len(axes), rules.AXIS, text, input=x, dims=given)
    strides = g.strides_of(m, x)
    return g.restrided(x, tuple(map(x.size, axes)), strides and [strides[axis] for axis in axes])


@operation("transpose swapaxes swapdims")
@operation("swapaxes", "numpy")
def transpose(m: Interpreter, x: Tensor, dim0: Value, dim1: Value) -> Tensor:
    a, b = g.axis_of(m, x, dim0), g.axis_of(m, x, dim1)

    def swapped(shape: g.Shape) -> g.Shape:
        return g.spliced(g.spliced(shape, a, 1, [g.size(shape, b)]), b, 1, [g.size(shape, a)])

    strides = g.strides_of(m, x)
    return g.restrided(x, swapped(g.shape_of(m, x)), strides and swapped(strides))


@operation("transpose", "numpy")
def numpy_transpose(m: Interpreter, x: Tensor, *order: Value) -> Tensor:
    return permute(m, x, *(order or reversed(range(len(g.dims(m, x))))))


@operation("t")
def transposed(m: Interpreter, x: Tensor) -> Tensor:
    m.check(t.at_most(x.rank, 2), rules.AXIS, "t() takes at most two axes, not {input}", input=x)
    return transpose(m, x, 0, -1)


@operation("unsqueeze")
@operation("expand_dims", "numpy")
def unsqueeze(m: Interpreter, x: Tensor, dim: Value) -> Tensor:
    axis, strides = g.axis_of(m, x, dim, extra=1), g.strides_of(m, x)
    values = m.values_of(x) if x.shape == () else None
    shape = g.spliced(g.shape_of(m, x), axis, 0, [1])
    return g.restrided(
        x, shape, None if strides is None else g.spliced(strides, axis, 0, [1]), True, values=values, epoch=m.epoch(x)
    )


@operation("squeeze", "torch numpy")
def squeeze(m: Interpreter, x: Tensor, dim: Value = None) -> Value:
    shape = g.shape_of(m, x)
    listed = range(len(g.dims(m, x))) if dim is None else m.items(dim) if isinstance(dim, tuple | Box) else [dim]
    axes = [g.axis_of(m, x, each) for each in listed]
    if len(axes) > 1:
        axes = [*sorted(set(map(m.constant, axes)), reverse=True)]

    def drop(current: Tensor, rest: list[Int]) -> Value:
        if not rest:
            return current
        strides = g.strides_of(m, current)
        thinner = g.restrided(
            current, g.spliced(current.shape, rest[0], 1, []), strides and g.spliced(strides, rest[0], 1, []), True
        )
        is_one = t.equal(g.size(shape, rest[0]), 1)
        # Whether an axis of unknown size goes is no branch of the code, and makes no path.
        if m.decide(is_one) is None and any(symbol.kind != "admitted" for symbol in t.inputs(t.symbols(is_one))):
            raise Unmodelled
        return m.split(is_one, lambda: drop(thinner, rest[1:]), lambda: drop(current, rest[1:]))

    return drop(x.view(shape=shape, strides=x.strides), axes)


@operation("expand")
@operation("broadcast_to", "torch numpy")
def expand(m: Interpreter, x: Tensor, *sizes: Value) -> Tensor:
    wanted = creation.sizes_from(m, sizes)
    shape, strides = g.shape_of(m, x), g.strides_of(m, x)
    if not isinstance(wanted, tuple):
        raise Unmodelled
    if not isinstance(shape, tuple):
        g.unknown_rank(m, rules.BROADCAST)
        return g.restrided(
            x, tuple(x.size(at - len(wanted)) if t.same(n, -1) else n for at, n in enumerate(wanted)), None
        )
    extra = len(wanted) - len(shape)
    result = tuple(shape[at - extra] if t.same(n, -1) and at >= extra >= 0 else n for at, n in enumerate(wanted))
    fits = not any(isinstance(n, int) and n < 0 for n in result) and g.fits_into(shape, result)
    m.check(fits, rules.BROADCAST, "{input} cannot be expanded to {size}", input=x, size=wanted)
    steps = [t.pick(t.equal(n, 1), 0, step) for n, step in zip(shape, strides or (), strict=False)]
    return g.restrided(x, result, None if strides is None else [0] * extra + steps)


operation("expand_as")(lambda m, x, other: expand(m, x, g.shape_of(m, m.tensor(other))))


@operation("repeat")
def repeat(m: Interpreter, x: Tensor, *sizes: Value) -> Tensor:
    times, shape = creation.sizes_from(m, sizes), g.dims(m, x)
    if not isinstance(times, tuple):
        raise Unmodelled
    m.check(
        len(times) >= len(shape),
        rules.AXIS,
        "{repeats} has fewer entries than {input} has axes",
        input=x,
        repeats=times,
    )
    padded = (1,) * (len(times) - len(shape)) + shape
    return memory.allocated(m, x.fresh(shape=tuple(a * b for a, b in zip(padded, times, strict=True)), contiguous=True))


@operation("repeat_interleave")
@operation("repeat", "numpy")
def repeat_interleave(
    m: Interpreter, x: Tensor, repeats: Value, dim: Value = None, *, output_size: Value = None
) -> Tensor:
    if dim is None:
        x, dim = _reshaped(m, x, (g.numel(m, x),), False), 0
    shape, axis = g.shape_of(m, x), g.axis_of(m, x, dim)
    size = g.size(shape, axis)
    if t.is_int(repeats) or (isinstance(repeats, Tensor) and repeats.shape == ()):
        count = size * m.integer(repeats)
    elif isinstance(repeats, Opaque) and not repeats.used_as_array:  # An integer, or one for each item.
        count = t.variable("the repeated size", low=0, sources=mentioned(size, repeats))
    else:
        each = m.sequence(repeats)
        fits = t.any_of(t.equal(each.length, size), t.equal(each.length, 1))
        m.check(
            fits,
            rules.BROADCAST,
            "{repeats} counts do not fit {size} items of {input}",
            input=x,
            repeats=each.length,
            size=size,
        )
        count = t.pick(t.equal(each.length, size), sequences.total(each), size * each.at(0))
    return x.fresh(shape=g.spliced(shape, axis, 1, [count]), contiguous=t.any_of(x.contiguous, unknown_layout()))
