"""Shapes, strides and dtypes, for tensors of known and of unknown rank."""

import itertools
from collections.abc import Sequence
from typing import Any, overload

from shapecheck.core.base.rules import Rule
from shapecheck.core.values.dtypes import ITEMSIZE
from shapecheck.static.interpreter.interpreter import Doubt, Interpreter, Unmodelled
from shapecheck.static.interpreter.operations import equal
from shapecheck.static.models import rules
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import INDEX, Bool, Int, Tag
from shapecheck.static.symbolic.values import (
    FLOATS,
    Opaque,
    Tensor,
    Value,
    mentioned,
    one_of,
    unknown_dtype,
    unknown_layout,
    unknown_shape,
)

Sizes = tuple[Int, ...]
Shape = Sizes | Seq


def shape_of(m: Interpreter, x: Tensor) -> Shape:
    """A tuple if the rank is known, also through a test on the path."""
    if isinstance(x.shape, Seq) and 0 <= (ranks := m.bounds(x.rank))[0] == ranks[1] <= 8:
        return tuple(map(x.shape.at, range(int(ranks[0]))))
    return x.shape


def dims(m: Interpreter, x: Tensor) -> tuple[Int, ...]:
    if not isinstance(shape := shape_of(m, x), tuple):
        raise Unmodelled
    return shape


def rank(shape: Shape) -> Int:
    return len(shape) if isinstance(shape, tuple) else shape.length


def size(shape: Shape, axis: Int) -> Int:
    return shape[axis] if isinstance(shape, tuple) else shape.at(axis)  # type: ignore[index]


def spliced(shape: Shape, axis: Int, removed: int, new: Sequence[Int]) -> Shape:
    """A shape with some axes replaced by others."""
    if isinstance(shape, tuple):
        assert isinstance(axis, int)
        return (*shape[:axis], *new, *shape[axis + removed :])
    if removed == len(new) == 0:
        return shape
    item = t.pick(t.below(INDEX, axis), shape.item, shape.at(INDEX + removed - len(new)))
    for offset, value in enumerate(new):
        item = t.pick(t.equal(INDEX, axis + offset), value, item)
    return Seq(shape.length + len(new) - removed, item)


def between(shape: Shape, before: int, after: int) -> Shape:
    """A shape without so many of its first and last axes."""
    if isinstance(shape, tuple):
        return shape[before : len(shape) - after]
    return shape.part(before, shape.length - before - after)


def axis_of(m: Interpreter, x: Tensor, dim: Value, extra: int = 0) -> Int:
    """The position of an axis, which must exist. `extra` counts the axes about to be added."""
    count, given = rank(shape_of(m, x)) + extra, m.constant(dim)
    if t.same(count, 0):
        raise Unmodelled
    m.check(
        t.all_of(t.below(given, count), t.at_most(-count, given)),
        rules.AXIS,
        "{input} has no axis {dim}",
        input=x,
        dim=given,
    )
    return given if given >= 0 else count + given


def numel(m: Interpreter, x: Tensor) -> Int:
    shape = shape_of(m, x)
    if isinstance(shape, tuple):
        return t.product(shape)

    def make() -> Int:
        found = t.variable(f"{x.name}.numel()", low=0, sources=mentioned(shape))
        t.symbol_of(found).tags.add(Tag.NUMEL)
        return found

    return t.memo(("numel", shape), make)


def packed(shape: Sequence[Int]) -> tuple[Int, ...]:
    return tuple(t.product(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_of(m: Interpreter, x: Tensor) -> tuple[Int, ...] | None:
    shape = shape_of(m, x)
    return x.strides or (packed(shape) if isinstance(shape, tuple) and x.contiguous is True else None)


def restrided(
    x: Tensor, shape: Shape, strides: Shape | list[Int] | None, keeps_order: bool = False, **changes: Any
) -> Tensor:
    """A view. Without strides it is contiguous if it `keeps_order` and `x` is, and otherwise may be."""
    changes = {"values": None, **changes}
    if strides is None or isinstance(strides, Seq) or not isinstance(shape, tuple):
        return x.view(shape=shape, contiguous=t.any_of(keeps_order and x.contiguous, unknown_layout()), **changes)
    in_order = [t.any_of(t.equal(n, 1), t.equal(a, b)) for n, a, b in zip(shape, strides, packed(shape), strict=True)]
    contiguous = t.any_of(t.all_of(*in_order), any(t.same(n, 0) for n in shape))
    return x.view(shape=shape, contiguous=contiguous, strides=None if contiguous is True else tuple(strides), **changes)


@overload
def broadcast(m: Interpreter, left: Tensor, right: Tensor, a: Sizes, b: Sizes) -> Sizes: ...
@overload
def broadcast(m: Interpreter, left: Tensor, right: Tensor, a: Shape, b: Shape) -> Shape: ...
def broadcast(m: Interpreter, left: Tensor, right: Tensor, a: Shape, b: Shape) -> Shape:
    """The shape that two broadcast to. `a` and `b` may be only the leading axes of the tensors."""
    if a == b or b == ():
        return a
    if a == ():
        return b
    if isinstance(a, tuple) and not isinstance(b, tuple):
        return broadcast(m, right, left, b, a)
    if isinstance(a, Seq) and isinstance(b, tuple) and m.decide(t.at_most(len(b), a.length)):
        last = broadcast(m, left, right, tuple(a.at(a.length - len(b) + at) for at in range(len(b))), b)
        return spliced(a, a.length - len(b), len(b), last)
    if isinstance(a, Seq) and isinstance(b, Seq) and m.decide(t.all_of(t.below(0, a.length), t.below(0, b.length))):
        last = broadcast(m, left, right, (a.at(a.length - 1),), (b.at(b.length - 1),))
        rest = between(a, 0, 1)
        if not are_alike(rest, between(b, 0, 1)):
            unknown_rank(m, rules.BROADCAST)
            rest = unknown_shape(left.name, mentioned(a, b))
        return spliced(rest, rank(rest), 0, last)
    if not isinstance(a, tuple) or not isinstance(b, tuple):
        unknown_rank(m, rules.BROADCAST)
        return unknown_shape(left.name if isinstance(a, Seq) else right.name, mentioned(a, b))
    pairs = list(itertools.zip_longest(reversed(a), reversed(b), fillvalue=1))[::-1]
    fits = t.all_of(*[t.any_of(t.equal(x, y), t.equal(x, 1), t.equal(y, 1)) for x, y in pairs])
    m.check(fits, rules.BROADCAST, "{input} and {other} cannot be broadcast together", input=left, other=right)
    return tuple(x if t.same(y, 1) else y if t.same(x, 1) else m.pick(t.equal(x, 1), y, x) for x, y in pairs)


def are_alike(a: Value, b: Value) -> bool:
    """Whether two shapes of unknown rank are plainly the same."""
    return isinstance(a, Seq) and isinstance(b, Seq) and t.same(a.length, b.length) and _within(a) is _within(b)


def _within(shape: Seq) -> Int:
    """The item of a shape, without the sizes that were put at or after its end."""
    item = shape.item
    while isinstance(item, t.Term) and item.op == "ite":
        condition, yes, no = item.args
        if condition is t.equal(INDEX, shape.length) or condition is t.at_most(shape.length, INDEX):
            item = no
        elif condition is t.below(INDEX, shape.length):
            item = yes
        else:
            break
    return item


def fits_into(source: Sequence[Int], target: Sequence[Int]) -> Bool:
    """Whether a shape can be broadcast to another."""
    pairs = zip(reversed(source), reversed(target), strict=False)
    return len(source) <= len(target) and t.all_of(*[t.any_of(t.equal(a, b), t.equal(a, 1)) for a, b in pairs])


def unknown_rank(m: Interpreter, rule: Rule) -> None:
    m.doubt = max(m.doubt, Doubt.MAY_RAISE)
    if m.strict and m.in_contract is None:
        m.leave_undecided(m.sites(), rule.name, "the number of an operand's axes is unknown")


def options(dtype: Value) -> tuple[str, ...]:
    """The names that a dtype may have, if they are known."""
    return (dtype,) if isinstance(dtype, str) else dtype.options if isinstance(dtype, Opaque) else ()


def category(dtype: Value) -> str | None:
    """One of bool, int and float, if that much is known."""
    found = {"float" if "float" in name else "int" if "int" in name else name for name in options(dtype) or ["?"]}
    return found.pop() if len(found) == 1 and found <= {"bool", "int", "float"} else None


def promoted(m: Interpreter, a: Value, b: Value, library: str | None) -> Value:
    if a is b or (isinstance(a, str) and a == b):
        return a
    kinds = category(a), category(b)
    if "bool" in kinds:
        return b if kinds[0] == "bool" else a
    if library == "torch" and set(kinds) == {"int", "float"}:
        return a if kinds[0] == "float" else b
    if (
        isinstance(a, str)
        and isinstance(b, str)
        and kinds[0] == kinds[1]
        and a[0] == b[0]
        and ITEMSIZE[a] != ITEMSIZE[b]
    ):
        return max(a, b, key=ITEMSIZE.__getitem__)
    if kinds == ("float", "float") and isinstance(a, str) and isinstance(b, str) and {a, b} <= set(FLOATS):
        return "float64" if "float64" in (a, b) else "float32"
    result = one_of("the dtype of a result", FLOATS) if kinds == ("float", "float") else unknown_dtype()
    assert isinstance(result, Opaque) and isinstance(result.number, t.Term)
    t.symbol_of(result.number).facts.append(t.implies(equal(m, a, b), equal(m, result, a)))
    return result
