"""Reductions and running sums."""

from collections.abc import Callable

from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.interpreter.operations import is_array
from shapecheck.static.models import arithmetic, selection, tensors
from shapecheck.static.models import geometry as g
from shapecheck.static.models.registry import operation
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Int
from shapecheck.static.symbolic.values import Box, Tensor, Value, number, unknown_dtype, unknown_layout


def _reduced(
    m: Interpreter, x: Tensor, dim: Value, keepdim: Value, dtype: Value, total: Callable[[Seq], Int] | None = None
) -> Value:
    """`total` gives the value for a vector of integers."""
    shape, keeps = g.shape_of(m, x), m.decide(m.truth(keepdim))
    listed = () if dim is None else m.items(dim) if isinstance(dim, tuple | Box) else (dim,)
    if keeps is None or (dim is not None and not listed):
        raise Unmodelled
    axes = [g.axis_of(m, x, each) for each in listed]
    if len(axes) > 1 and (not all(isinstance(axis, int) for axis in axes) or len(set(axes)) < len(axes)):
        raise Unmodelled
    for axis in sorted(axes, reverse=True):  # type: ignore[type-var]
        shape = g.spliced(shape, axis, 1, [1] * keeps)
    if dim is None:
        shape = (1,) * len(g.dims(m, x)) if keeps else ()
    value = None
    if (
        total
        and shape == ()
        and g.category(x.dtype) in ("int", None)
        and not (isinstance(x.shape, tuple) and len(x.shape) != 1)
    ):
        value = total(m.values_of(x))
    if x.library == "numpy" and shape == ():
        return m.opaque(x) if value is None else value if g.category(x.dtype) == "int" else number(value)
    contiguous = t.any_of(x.contiguous, unknown_layout())
    return x.fresh(shape=shape, dtype=dtype, contiguous=contiguous, values=None if value is None else Seq(1, value))


def _widened(m: Interpreter, x: Tensor, dtype: Value) -> Value:
    if dtype is not None:
        return tensors.dtype_from(m, dtype)
    if g.category(x.dtype) == "float":
        return x.dtype
    unsigned = x.library != "torch" and any(name.startswith("u") for name in g.options(x.dtype))
    return "int64" if g.category(x.dtype) and not unsigned else unknown_dtype()


@operation("sum", "torch numpy")
def total(m: Interpreter, x: Tensor, dim: Value = None, keepdim: Value = False, *, dtype: Value = None) -> Value:
    return _reduced(m, x, dim, keepdim, _widened(m, x, dtype), sequences.total)


@operation("prod", "torch numpy")
def product(m: Interpreter, x: Tensor, dim: Value = None, keepdim: Value = False, *, dtype: Value = None) -> Value:
    return _reduced(m, x, dim, keepdim, _widened(m, x, dtype))


@operation("mean logsumexp")
def mean(m: Interpreter, x: Tensor, dim: Value = None, keepdim: Value = False, *, dtype: Value = None) -> Value:
    natural = x.dtype if g.category(x.dtype) == "float" else unknown_dtype()
    return _reduced(m, x, dim, keepdim, natural if dtype is None else dtype)


@operation("std var")
def spread(m: Interpreter, x: Tensor, dim: Value = None, *, keepdim: Value = False, **options: Value) -> Value:
    if isinstance(dim, bool):
        raise Unmodelled
    return _reduced(m, x, dim, keepdim, x.dtype)


operation("norm")(lambda m, x, p="fro", dim=None, keepdim=False: _reduced(m, x, dim, keepdim, x.dtype))
operation("argmax argmin")(lambda m, x, dim=None, keepdim=False: _reduced(m, x, dim, keepdim, "int64"))


@operation("any all", "torch numpy")
def logical(m: Interpreter, x: Tensor, dim: Value = None, keepdim: Value = False) -> Value:
    return _reduced(m, x, dim, keepdim, "uint8" if x.dtype == "uint8" and x.library == "torch" else "bool")


def _register_extreme(name: str, largest: bool) -> None:
    @operation(f"a{name}", "torch numpy")
    def plain(m: Interpreter, x: Tensor, dim: Value = None, keepdim: Value = False) -> Value:
        return _reduced(m, x, dim, keepdim, x.dtype, lambda values: sequences.extreme(values, largest))

    @operation(name, "torch numpy")
    def with_indices(m: Interpreter, x: Tensor, dim: Value = None, keepdim: Value = False) -> Value:
        if dim is None or x.library == "numpy":
            return plain(m, x, dim, keepdim)
        if x.library is None:
            raise Unmodelled
        if is_array(dim):
            return arithmetic.operate(m, f"{name}imum", x, dim)
        return selection.with_indices(m, name, m.tensor(plain(m, x, dim, keepdim)))


_register_extreme("max", True)
_register_extreme("min", False)


@operation("cumsum", "torch numpy")
def cumsum(m: Interpreter, x: Tensor, dim: Value = None, dtype: Value = None) -> Tensor:
    shape = g.shape_of(m, x)
    is_vector = t.same(g.rank(shape), 1)
    if dim is None:
        shape = shape if is_vector else (g.numel(m, x),)
    elif t.same(g.axis_of(m, x, dim), 0) and isinstance(shape, Seq):
        is_vector = True
    values = sequences.running_sum(m.values_of(x)) if is_vector and g.category(x.dtype) in ("int", None) else None
    return x.fresh(
        shape=shape, dtype=_widened(m, x, dtype), contiguous=t.any_of(x.contiguous, unknown_layout()), values=values
    )
