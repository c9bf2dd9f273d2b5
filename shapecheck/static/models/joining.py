"""Operations that join, split or pad tensors."""

from collections.abc import Callable

from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.models import creation, memory, rules
from shapecheck.static.models import geometry as g
from shapecheck.static.models.registry import function, operation
from shapecheck.static.models.shaping import flatten, unsqueeze
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Int, Tag
from shapecheck.static.symbolic.values import Rows, Tensor, Value, unknown_layout


def _joined(m: Interpreter, parts: list[Tensor], dim: Value, library: str) -> Tensor:
    known = [part for part in parts if isinstance(g.shape_of(m, part), tuple) and g.shape_of(m, part) != (0,)]
    first = (known or parts)[0]
    axis, shape = g.axis_of(m, first, dim), g.shape_of(m, first)
    sizes, dtype = [], first.dtype
    for part in parts:
        other = g.shape_of(m, part)
        dtype = g.promoted(m, dtype, part.dtype, library)
        if other == (0,) and library == "torch":  # torch lets an empty vector stand anywhere.
            continue
        if isinstance(shape, tuple) and isinstance(other, tuple):
            same = [t.equal(a, b) for at, (a, b) in enumerate(zip(shape, other, strict=False)) if at != axis]
            text = "{tensors} differ on an axis other than {dim}"
            m.check(t.all_of(len(shape) == len(other), *same), rules.JOIN, text, tensors=(first, part), dim=dim)
        else:
            g.unknown_rank(m, rules.JOIN)
        sizes.append(g.size(other, axis if isinstance(shape, tuple) else g.axis_of(m, part, dim)))
    values = None
    if (
        t.same(axis, 0)
        and g.category(dtype) != "float"
        and all(t.same(p.rank, 1) or isinstance(p.shape, Seq) for p in parts)
    ):
        values = m.values_of(parts[0])
        for part in parts[1:]:
            values = values.join(m.values_of(part))
    contiguous = t.any_of(t.all_of(*[part.contiguous for part in parts]), unknown_layout())
    result = first.fresh(
        shape=g.spliced(shape, axis, 1, [sum(sizes)]),
        dtype=dtype,
        contiguous=contiguous,
        values=values,
        library=library,
    )
    return memory.allocated(m, result)


def _join(library: str, stacks: bool) -> Callable[..., Value]:
    def model(m: Interpreter, tensors: Value, dim: Value = 0) -> Value:
        def join(chosen: list[Value]) -> Tensor:
            parts = [creation.as_array(m, part, library) for part in chosen]
            if stacks:
                ranks = [t.equal(part.rank, parts[0].rank) for part in parts]
                m.check(t.all_of(*ranks), rules.JOIN, "{tensors} differ in rank", tensors=tuple(parts))
            return _joined(m, [unsqueeze(m, part, dim) for part in parts] if stacks else parts, dim, library)

        if not m.items(tensors):
            raise Unmodelled
        return m.each_of(list(m.items(tensors)), join)

    return model


function("torch.cat", "torch.concat", "torch.concatenate")(_join("torch", False))
function("torch.stack")(_join("torch", True))
function("numpy.concatenate")(_join("numpy", False))
function("numpy.stack")(_join("numpy", True))
function("numpy.append")(lambda m, arr, values: _joined(m, [_flat(m, arr), _flat(m, values)], 0, "numpy"))


def _flat(m: Interpreter, value: Value) -> Tensor:
    array = creation.as_array(m, value, "numpy")
    return flatten(m, array)


def _pieces(m: Interpreter, x: Tensor, axis: Int, sizes: list[Int]) -> tuple[Tensor, ...]:
    shape, strides = g.shape_of(m, x), g.strides_of(m, x)
    pieces = [g.restrided(x, g.spliced(shape, axis, 1, [size]), strides, t.same(axis, 0)) for size in sizes]
    leading = shape[:axis] if isinstance(shape, tuple) and isinstance(axis, int) else ()
    if len(sizes) > 1 and not all(t.same(size, 1) for size in leading) and not any(t.same(size, 0) for size in sizes):
        return tuple(map(_with_gaps, pieces))
    return tuple(pieces)


def _with_gaps(piece: Tensor) -> Tensor:
    """A piece of an inner axis is contiguous only if it has a single row. Sizes that are unknown will not all be 1."""
    if all(
        symbol.kind == "admitted" and Tag.MODEL not in symbol.tags for symbol in t.inputs(t.symbols(piece.contiguous))
    ):
        return piece
    return piece.view(contiguous=t.flag("the split tensor has a single row", "admitted"))


def _even_pieces(m: Interpreter, x: Tensor, axis: Int, each: Int) -> Value:
    """Pieces of one size, but for a shorter last one."""
    whole = g.size(g.shape_of(m, x), axis)
    exact = t.divide(whole, each)
    count = (
        exact if t.same(exact * each, whole) and not t.same(whole, 0) else t.larger(t.divide(whole + each - 1, each), 1)
    )
    if isinstance(count, int) and count <= 64:
        return _pieces(m, x, axis, [each] * (count - 1) + [whole - each * (count - 1)])
    return Rows(count, lambda at: _pieces(m, x, axis, [t.smaller(each, whole - each * at)])[0])


@operation("split split_with_sizes")
def split(
    m: Interpreter, x: Tensor, split_size: Value = None, dim: Value = 0, *, split_size_or_sections: Value = None
) -> Value:
    given, axis = split_size_or_sections if split_size is None else split_size, g.axis_of(m, x, dim)
    if t.is_int(given) and not t.same(given, 0):
        return _even_pieces(m, x, axis, given)
    sizes, whole = list(map(m.integer, m.items(given))), g.size(g.shape_of(m, x), axis)
    text = "{split_size} does not add up to axis {dim} of {input}"
    m.check(t.equal(sum(sizes), whole), rules.SPLIT, text, input=x, split_size=tuple(sizes), dim=dim)
    return _pieces(m, x, axis, sizes)


@operation("chunk")
def chunk(m: Interpreter, x: Tensor, chunks: Value, dim: Value = 0) -> Value:
    axis, count = g.axis_of(m, x, dim), m.integer(chunks)
    whole = g.size(g.shape_of(m, x), axis)
    if t.same(whole, 0) or t.same(count, 0):
        raise Unmodelled
    exact = t.divide(whole, count)
    return _even_pieces(m, x, axis, exact if t.same(exact * count, whole) else t.divide(whole + count - 1, count))


@operation("unbind")
def unbind(m: Interpreter, x: Tensor, dim: Value = 0) -> Value:
    shape, axis, strides = g.shape_of(m, x), g.axis_of(m, x, dim), g.strides_of(m, x)
    thinner = strides and g.spliced(strides, axis, 1, [])
    return Rows(g.size(shape, axis), lambda _: g.restrided(x, g.spliced(shape, axis, 1, []), thinner, t.same(axis, 0)))


@function("torch.nn.functional.pad")
def pad(m: Interpreter, input: Value, pad: Value, mode: Value = "constant", value: Value = None) -> Tensor:
    x, amounts = m.tensor(input), list(map(m.integer, m.items(pad)))
    fits = len(amounts) % 2 == 0 and t.at_most(len(amounts) // 2, x.rank)
    m.check(
        fits,
        rules.AXIS,
        "{pad} is not a pair of amounts for each of the last axes of {input}",
        input=x,
        pad=tuple(amounts),
    )
    return _padded(
        m, x, list(zip(amounts[::2], amounts[1::2], strict=True)), (value or 0) if mode == "constant" else None
    )


@function("numpy.pad")
def numpy_pad(
    m: Interpreter, array: Value, pad_width: Value, mode: Value = "constant", constant_values: Value = 0
) -> Tensor:
    x = creation.as_array(m, array, "numpy")
    amounts = (pad_width, pad_width) if t.is_int(pad_width) else m.items(pad_width)
    if len(amounts) != 2:
        raise Unmodelled
    pair = m.integer(amounts[0]), m.integer(amounts[1])
    return _padded(m, x, [pair] * len(g.dims(m, x)), constant_values if mode == "constant" else None)


def _padded(m: Interpreter, x: Tensor, pairs: list[tuple[Int, Int]], fill: Value) -> Tensor:
    shape, values = g.shape_of(m, x), None
    for at, (before, after) in enumerate(pairs):
        axis = g.rank(shape) - 1 - at
        size = g.size(shape, axis)
        left = t.at_most(0, size + t.smaller(before, 0) + t.smaller(after, 0))
        m.check(
            left, rules.SIZE, "padding by {pad} takes more than there is from {input}", input=x, pad=(before, after)
        )
        shape = g.spliced(shape, axis, 1, [size + before + after])
        if t.same(x.rank, 1) and t.is_int(fill) and g.category(x.dtype) == "int":
            inside = t.all_of(t.at_most(before, t.INDEX), t.below(t.INDEX, before + size))
            values = Seq(size + before + after, t.pick(inside, m.values_of(x).at(t.INDEX - before), fill))
    return x.fresh(shape=shape, contiguous=t.any_of(x.contiguous, unknown_layout()), values=values)
