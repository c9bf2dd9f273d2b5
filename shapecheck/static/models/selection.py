"""Operations that pick, sort or move entries and axes."""

import functools

from shapecheck.static.interpreter import objects
from shapecheck.static.interpreter.interpreter import Doubt, Interpreter, Unmodelled
from shapecheck.static.models import arithmetic, rules, shaping
from shapecheck.static.models import geometry as g
from shapecheck.static.models.registry import operation
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.values import Opaque, Tensor, Value, unknown_layout


def with_indices(m: Interpreter, name: str, values: Tensor) -> Opaque:
    pair = Opaque(f"the result of {name}", never_none=True, fields=("values", "indices"))
    objects.set_attribute(m, pair, "values", values)
    objects.set_attribute(m, pair, "indices", values.fresh(dtype="int64"))
    return pair


@operation("topk")
def topk(m: Interpreter, x: Tensor, k: Value, dim: Value = -1, largest: Value = True, sorted: Value = True) -> Value:
    shape, axis, count = g.shape_of(m, x), g.axis_of(m, x, dim), m.integer(k)
    text = "axis {dim} of {input} has fewer than {k} entries"
    m.check(t.at_most(count, g.size(shape, axis)), rules.INDEX, text, input=x, k=count, dim=dim)
    return with_indices(m, "topk", x.fresh(shape=g.spliced(shape, axis, 1, [count]), contiguous=unknown_layout()))


@operation("argsort")
def argsort(m: Interpreter, x: Tensor, dim: Value = -1, descending: Value = False, *, stable: Value = False) -> Tensor:
    g.axis_of(m, x, dim)
    return x.fresh(dtype="int64", contiguous=unknown_layout())


@operation("sort")
def sort(m: Interpreter, x: Tensor, dim: Value = -1, descending: Value = False, *, stable: Value = False) -> Value:
    if x.library != "torch":  # A list and a NumPy array are sorted in place.
        raise Unmodelled
    return with_indices(m, "sort", argsort(m, x, dim).fresh(dtype=x.dtype))


@operation("gather")
def gather(m: Interpreter, x: Tensor, dim: Value, index: Value) -> Tensor:
    chooser, axis, m.doubt = m.tensor(index), g.axis_of(m, x, dim), Doubt.LOST
    if isinstance(shape := g.shape_of(m, x), tuple) and isinstance(wanted := g.shape_of(m, chooser), tuple) and wanted:
        inside = [t.at_most(a, b) for at, (a, b) in enumerate(zip(wanted, shape, strict=False)) if at != axis]
        fits = t.any_of(t.all_of(len(shape) == len(wanted), *inside), *[t.equal(size, 0) for size in wanted])
        m.check(
            fits, rules.INDEX, "{index} does not lie within {input} beside axis {dim}", input=x, index=chooser, dim=dim
        )
    return x.fresh(shape=chooser.shape, contiguous=unknown_layout())


@operation("select")
def select(m: Interpreter, x: Tensor, dim: Value, index: Value) -> Value:
    shape, axis, at = g.shape_of(m, x), g.axis_of(m, x, dim), m.integer(index)
    inside = t.all_of(t.below(at, g.size(shape, axis)), t.at_most(-g.size(shape, axis), at))
    m.check(inside, rules.INDEX, "index {index} is out of range for axis {dim} of {input}", input=x, index=at, dim=dim)
    return g.restrided(x, g.spliced(shape, axis, 1, []), None)


@operation("movedim moveaxis")
def movedim(m: Interpreter, x: Tensor, source: Value, destination: Value) -> Tensor:
    order = list(range(len(g.dims(m, x))))
    first, last = (m.constant(g.axis_of(m, x, dim)) for dim in (source, destination))
    order.insert(last, order.pop(first))
    return shaping.permute(m, x, tuple(order))


def _added(product: str, m: Interpreter, x: Tensor, first: Value, second: Value, **factors: Value) -> Value:
    return arithmetic.operate_in_place(m, "add", m.call_method(m.tensor(first), product, [second], {}), x)


operation("addmm")(functools.partial(_added, "mm"))
operation("baddbmm")(functools.partial(_added, "bmm"))
