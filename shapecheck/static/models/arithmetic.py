"""Operations on each element, with broadcasting."""

from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.interpreter.operations import ORDERINGS, is_array, on_integers
from shapecheck.static.models import creation, memory, products, rules
from shapecheck.static.models import geometry as g
from shapecheck.static.models.registry import function, operation
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Symbol
from shapecheck.static.symbolic.values import (
    Box,
    Opaque,
    Ratio,
    Tensor,
    Value,
    default_float,
    is_float,
    mentioned,
    unknown_dtype,
    unknown_layout,
    unknown_shape,
)

_COMPARISONS = ("eq", "ne", *ORDERINGS)
_EXACT = ("add", "sub", "mul", "floordiv", "mod", "maximum", "minimum")


def _is_scalar(value: Value) -> bool:
    return isinstance(value, int | float | t.Term | Ratio)


def operate(m: Interpreter, name: str, a: Value, b: Value) -> Tensor:
    if name == "matmul":
        return products.matmul(m, m.tensor(a), b)
    x = m.tensor(a if is_array(a) else b)
    if x.library is None and name in ("add", "mul", "eq", "ne"):  # A slice of what may be a list.
        others = [side for side in (a, b) if side is not x]
        if name != "add" or not any(_is_scalar(side) or (is_array(side) and m.tensor(side).library) for side in others):
            raise Unmodelled
    library = x.library or "torch"
    a, b = (1.0 if is_float(side) else creation.maybe_mask(m, side) for side in (a, b))
    sides = [
        side
        if _is_scalar(side) or (isinstance(side, Opaque) and not is_array(side))
        else creation.as_array(m, side, library)
        for side in (a, b)
    ]
    arrays = [side for side in sides if isinstance(side, Tensor)]
    if any(isinstance(side, Opaque) for side in sides):  # A number, or a tensor of any shape.
        g.unknown_rank(m, rules.BROADCAST)
        shape = _at_least(m, x, mentioned(a, b))
    elif len(arrays) == 2:
        shape = g.broadcast(m, arrays[0], arrays[1], g.shape_of(m, arrays[0]), g.shape_of(m, arrays[1]))
    else:
        shape = g.shape_of(m, x)
    dtype = "bool" if name in _COMPARISONS else _result_dtype(m, name, sides, library)
    contiguous = t.any_of(t.all_of(*[array.contiguous for array in arrays]), unknown_layout())
    device = next((array.device for array in arrays if array.shape != ()), x.device)
    result = x.fresh(
        shape=shape, dtype=dtype, device=device, contiguous=contiguous, values=_values(m, name, sides, shape, dtype)
    )
    return memory.allocated(m, result) if len(arrays) == 2 else result


def _at_least(m: Interpreter, x: Tensor, sources: frozenset[Symbol]) -> g.Shape:
    """The shape of `x` broadcast with anything: its axes that are not 1 stay, counted from the end."""
    shape, result = g.shape_of(m, x), unknown_shape(x.name, sources)
    for at, size in enumerate(reversed(shape) if isinstance(shape, tuple) else ()):
        m.assume(
            t.all_of(
                t.below(at, result.length), t.any_of(t.equal(size, 1), t.equal(result.at(result.length - 1 - at), size))
            )
        )
    return result


def _result_dtype(m: Interpreter, name: str, sides: list[Value], library: str) -> Value:
    unknown = unknown_dtype()
    arrays = [side for side in sides if isinstance(side, Tensor)]
    if any(isinstance(side, Opaque) for side in sides):
        return unknown
    wide = [array for array in arrays if array.shape != ()] if library == "torch" else arrays
    if len(arrays) == 2 and len(wide) != 1:
        ranked = all(isinstance(array.shape, tuple) for array in arrays) or arrays[0].dtype is arrays[1].dtype
        dtype = g.promoted(m, arrays[0].dtype, arrays[1].dtype, library) if ranked else unknown
    else:  # A scalar changes the dtype only if it is of a higher kind.
        x = (wide or arrays)[0]
        other = sides[0] if sides[1] is x else sides[1]
        kind = (
            g.category(other.dtype)
            if isinstance(other, Tensor)
            else "int"
            if t.is_int(other)
            else "bool"
            if t.is_bool(other)
            else "float"
        )
        own = g.category(x.dtype)
        if own == "float" or kind == "bool" or (own == kind and own is not None):
            dtype = x.dtype
        elif own is not None and kind is not None:
            dtype = other.dtype if isinstance(other, Tensor) else "int64" if kind == "int" else _float(library)
        else:
            dtype = unknown
    if name == "truediv" and g.category(dtype) != "float":
        return _float(library) if g.category(dtype) else unknown
    return dtype


def _float(library: str | None) -> Value:
    return "float64" if library == "numpy" else default_float()


def _values(m: Interpreter, name: str, sides: list[Value], shape: g.Shape, dtype: Value) -> Seq | None:
    if name not in _EXACT or g.category(dtype) == "float" or (isinstance(shape, tuple) and len(shape) > 1):
        return None
    if not all(t.is_int(side) or isinstance(side, Tensor) for side in sides) or (
        isinstance(dtype, str) and dtype not in ("int32", "int64")
    ):
        return None
    length = 1 if shape == () else g.size(shape, 0)

    def item(side: Value) -> t.Int:
        if not isinstance(side, Tensor):
            return m.integer(side)
        values = m.values_of(side)
        return (
            values.item if t.same(values.length, length) else values.at(t.pick(t.equal(values.length, 1), 0, t.INDEX))
        )

    a, b = map(item, sides)
    if name in ("floordiv", "mod") and not (isinstance(b, int) and b):
        return None
    return Seq(
        length,
        t.larger(a, b) if name == "maximum" else t.smaller(a, b) if name == "minimum" else on_integers(name, a, b),
    )


def operate_in_place(m: Interpreter, name: str, target: Value, other: Value) -> Value:
    x = m.tensor(target)
    if x.library is None:
        return m.opaque(target, other)
    if is_array(other):
        source, wanted = g.shape_of(m, m.tensor(other)), g.shape_of(m, x)
        if isinstance(source, tuple) and isinstance(wanted, tuple):
            text = "{other} cannot be broadcast to {input}, which is changed in place"
            m.check(g.fits_into(source, wanted), rules.BROADCAST, text, input=x, other=m.tensor(other))
        else:
            g.unknown_rank(m, rules.BROADCAST)
    m.overwrite(x)
    return target


_BINARY = {
    "add": "add",
    "sub subtract": "sub",
    "mul multiply": "mul",
    "div divide true_divide": "truediv",
    "pow": "pow",
}
_BINARY |= {"floor_divide": "floordiv", "remainder": "mod", "maximum": "maximum", "minimum": "minimum"}
_BINARY |= {name: name for name in _COMPARISONS} | {"logical_and logical_or": "eq"}
for _names, _name in _BINARY.items():
    operation(_names, "torch numpy")(lambda m, x, other, _name=_name: operate(m, _name, x, other))
    operation(f"{_names.split()[0]}_")(lambda m, x, other, _name=_name: operate_in_place(m, _name, x, other))


def _same_shape(x: Tensor, dtype: Value) -> Tensor:
    return x.fresh(dtype=dtype, contiguous=t.any_of(x.contiguous, unknown_layout()))


@operation("exp expm1 log log1p log2 sqrt rsqrt sin cos tanh erf sigmoid reciprocal silu gelu", "torch")
def to_float(m: Interpreter, x: Tensor, approximate: Value = None, inplace: Value = False) -> Tensor:
    kind = g.category(x.dtype)
    return _same_shape(x, x.dtype if kind == "float" else default_float() if kind else unknown_dtype())


operation(
    "neg abs sign square relu relu6 leaky_relu elu selu mish softplus hardtanh hardswish logsigmoid floor ceil round "
    "nan_to_num tril triu flip roll dropout normalize"
)(lambda m, x, *_, **options: _same_shape(x, x.dtype))
operation("isnan isinf isfinite logical_not")(lambda m, x: _same_shape(x, "bool"))


@operation("clamp clip", "torch numpy")
def clamp(m: Interpreter, x: Tensor, min: Value = None, max: Value = None) -> Value:
    result = x
    for name, bound in (("maximum", min), ("minimum", max)):
        result = result if bound is None else operate(m, name, result, bound)
    return result


@operation("softmax log_softmax")
def softmax(m: Interpreter, x: Tensor, dim: Value = None, dtype: Value = None) -> Tensor:
    if dim is not None:
        g.axis_of(m, x, dim)
    return _same_shape(x, x.dtype if dtype is None else dtype)


@operation("masked_fill")
def masked_fill(m: Interpreter, x: Tensor, mask: Value, value: Value) -> Tensor:
    chooser = m.tensor(mask)
    return _same_shape(x, x.dtype).view(shape=g.broadcast(m, x, chooser, g.shape_of(m, x), g.shape_of(m, chooser)))


operation("masked_fill_")(lambda m, x, mask, value: operate_in_place(m, "mul", x, mask))


@function("torch.where", "numpy.where")
def where(m: Interpreter, condition: Value, input: Value, other: Value) -> Value:
    chooser = m.tensor(condition)
    if isinstance(input, Box) or not (is_array(input) or is_array(other)):
        if not _is_scalar(input) or not _is_scalar(other):
            raise Unmodelled
        return _same_shape(chooser, unknown_dtype())
    joined = operate(m, "pow", input, other)
    shape = g.broadcast(m, chooser, joined, g.shape_of(m, chooser), g.shape_of(m, joined))
    return joined.fresh(shape=shape, contiguous=unknown_layout())
