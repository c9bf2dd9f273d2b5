"""A tensor's attributes, casts and moves."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

from shapecheck.core.values import dtypes
from shapecheck.static.interpreter import effects
from shapecheck.static.interpreter.calls import RESHAPING
from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.interpreter.objects import PROPERTIES
from shapecheck.static.interpreter.operations import equal
from shapecheck.static.models import geometry as g
from shapecheck.static.models.registry import METHODS, apply, operation
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Bool, Int
from shapecheck.static.symbolic.values import (
    Method,
    Opaque,
    Tensor,
    Value,
    mentioned,
    number,
    unknown_dtype,
    unknown_layout,
)

CASTS = {"float": "float32", "half": "float16", "bfloat16": "bfloat16", "double": "float64", "int": "int32"}
CASTS |= {"long": "int64", "short": "int16", "bool": "bool", "byte": "uint8", "char": "int8"}


def model_of(x: Tensor, name: str) -> Callable[..., Value] | None:
    if x.library is not None:
        return METHODS.get((x.library, name))
    as_torch, as_numpy = METHODS.get(("torch", name)), METHODS.get(("numpy", name))
    return None if as_torch and as_numpy and as_torch is not as_numpy else as_torch or as_numpy


def attribute(m: Interpreter, x: Tensor, name: str) -> Value:
    if name == "shape":
        return g.shape_of(m, x)
    if name in ("ndim", "dtype", "device", "data"):
        return {"ndim": g.rank(g.shape_of(m, x)), "dtype": x.dtype, "device": x.device, "data": x}[name]
    if name == "size" and x.library == "numpy":
        return g.numel(m, x)
    if (
        name in ("size", "max", "min", "sum") and x.library is None and not m.calling
    ):  # Any object may have such a field.
        return _unknown_attribute(m, x, name)
    if name == "itemsize":
        return item_size(m, x.dtype)
    if name == "is_cpu":
        return is_on_host(m, x)
    if name in ("T", "mT") and isinstance(shape := g.shape_of(m, x), tuple) and len(shape) >= 2:
        order = [*range(len(shape) - 2), -1, -2] if name == "mT" else list(reversed(range(len(shape))))
        return METHODS["torch", "permute"](m, x, tuple(order))
    if name in PROPERTIES or name in ("requires_grad", "grad", "values", "indices", "nbytes", "real", "is_meta"):
        return _unknown_attribute(m, x, name)
    return Method(x, name)


def _unknown_attribute(m: Interpreter, x: Tensor, name: str) -> Value:
    return cast(Value, x.notes.setdefault(("attribute", name), m.opaque(x)))


def item_size(m: Interpreter, dtype: Value) -> Value:
    def size(option: Value) -> Value:
        if isinstance(option, str) and option in dtypes.ITEMSIZE:
            return dtypes.ITEMSIZE[option]
        result: Int = t.memo(
            ("itemsize", option),
            lambda: t.variable(f"the size of {getattr(option, 'name', 'a dtype')}", low=1, sources=mentioned(option)),
        )
        for name in g.options(option) or ("float16", "bfloat16", "float32", "int8", "float8_e4m3fn"):
            result = t.pick(equal(m, option, name), dtypes.ITEMSIZE[name], result)
        return result

    return m.pure(dtype, size)


def is_on_host(m: Interpreter, x: Tensor) -> Bool:
    return m.pure(x.device, lambda device: device == "cpu" if isinstance(device, str) else equal(m, device, "cpu"))


def unmodelled(m: Interpreter, x: Tensor, name: str, args: list[Value], kwargs: dict[str, Value]) -> Value:
    """A method without a model. One that works in place keeps the shape, but for a few."""
    if name in RESHAPING and x.library == "torch" and (plain := METHODS.get(("torch", name.removesuffix("_")))):
        with contextlib.suppress(Unmodelled):
            now = apply(m, plain, [x, *args], kwargs)
            return m.each(
                now, lambda option: effects.reshaped(m, x, m.tensor(option).view(strides=m.tensor(option).strides))
            )
    if name in RESHAPING or (x.library is None and name in ("append", "extend", "insert", "pop", "remove", "clear")):
        return effects.reshaped(m, x)
    if name.endswith("_") and not name.startswith("_"):
        m.overwrite(x)
        return x
    raise Unmodelled


@operation("size")
def size(m: Interpreter, x: Tensor, dim: Value = None) -> Value:
    shape = g.shape_of(m, x)
    return shape if dim is None else g.size(shape, g.axis_of(m, x, dim))


@operation("dim ndimension")
def dim(m: Interpreter, x: Tensor) -> Value:
    return g.rank(g.shape_of(m, x))


operation("numel nelement")(g.numel)
operation("element_size")(lambda m, x: item_size(m, x.dtype))
operation("is_contiguous")(lambda m, x: x.is_contiguous)
operation("detach pin_memory requires_grad_")(lambda m, x, *_: x)


@operation("stride")
def stride(m: Interpreter, x: Tensor, dim: Value = None) -> Value:
    shape, strides = g.shape_of(m, x), g.strides_of(m, x)
    if strides is not None and x.as_laid_out is True:
        return strides if dim is None else strides[g.axis_of(m, x, dim)]  # type: ignore[index]
    unknown: Seq = x.notes.setdefault(
        "strides", sequences.unknown(f"{x.name}.stride()", g.rank(shape), sources=mentioned(x))
    )
    if strides is not None:
        known = tuple(t.pick(x.as_laid_out, step, unknown.at(at)) for at, step in enumerate(strides))
        return known if dim is None else known[g.axis_of(m, x, dim)]  # type: ignore[index]
    if dim is None:
        return unknown
    return t.pick(t.all_of(x.is_contiguous, m.constant(dim) == -1), 1, unknown.at(g.axis_of(m, x, dim)))


@operation("item", "torch numpy")
def item(m: Interpreter, x: Tensor) -> Value:
    value = m.values_of(x).at(0)
    return value if g.category(x.dtype) == "int" else number(value) if g.category(x.dtype) is None else m.opaque(x)


@operation("tolist", "torch numpy")
def tolist(m: Interpreter, x: Tensor) -> Value:
    shape = g.shape_of(m, x)
    if shape == ():
        return item(m, x)
    if g.category(x.dtype) == "int" and t.same(g.rank(shape), 1):
        return m.box(m.values_of(x))
    # It may hold floats or lists, so each item is opaque.
    listed = Opaque(x.name, mentioned(x), "list")
    flat = g.category(x.dtype) != "float" and (not isinstance(shape, tuple) or len(shape) == 1)
    listed.never_none, values = True, m.values_of(x) if flat else None
    listed.like = lambda: x.fresh(shape=(x.size(0),), values=values, library=None)
    return m.box(listed)


def copied(m: Interpreter, x: Tensor, **changes: Any) -> Tensor:
    """A tensor with the same contents that shares nothing with `x`."""
    return x.fresh(values=_contents(m, x), **changes)


def _contents(m: Interpreter, x: Tensor) -> Seq | None:
    small = not isinstance(x.shape, tuple) or len(x.shape) <= 1
    return m.values_of(x) if small and g.category(x.dtype) != "float" else None


@operation("clone")
@operation("copy", "numpy")
def clone(m: Interpreter, x: Tensor, memory_format: Value = None) -> Tensor:
    return copied(m, x, contiguous=t.any_of(memory_format is None and x.contiguous, unknown_layout()))


@operation("contiguous")
@operation("ascontiguousarray", "numpy")
def contiguous(m: Interpreter, x: Tensor) -> Tensor:
    if x.is_contiguous is True:
        return x
    return x.view(contiguous=True, as_laid_out=True, values=_contents(m, x), epoch=m.epoch(x), identity=x.identity)


def converted(m: Interpreter, x: Tensor, dtype: Value = None, device: Value = None) -> Tensor:
    """It may be `x` itself, so it keeps the storage. Only a cast to a wide integer type keeps the values."""
    keeps = dtype is None or dtype is x.dtype or (isinstance(dtype, str) and dtype in ("int32", "int64"))
    return x.view(
        dtype=x.dtype if dtype is None else dtype_from(m, dtype),
        device=x.device if device is None else device_from(device),
        contiguous=t.any_of(x.contiguous, unknown_layout()),
        values=_contents(m, x) if keeps else None,
        epoch=m.epoch(x),
        identity=x.identity,
    )


def dtype_from(m: Interpreter, given: Value) -> Value:
    name = {"builtins.int": "int64", "builtins.float": "float64", "builtins.bool": "bool"}.get(
        getattr(given, "dotted", ""), given
    )
    if isinstance(name, str):
        name = dtypes.ALIASES.get(name, name)
        return name if name in dtypes.ITEMSIZE else unknown_dtype()
    return given if isinstance(given, Opaque) else unknown_dtype()


def device_from(given: Value) -> Value:
    if isinstance(given, str):
        return "cpu" if given.startswith("cpu") else given
    return given if isinstance(given, Opaque) else Opaque("a device", kind="device")


@operation("to")
def to(
    m: Interpreter, x: Tensor, *targets: Value, dtype: Value = None, device: Value = None, **options: Value
) -> Tensor:
    if "memory_format" in options or "other" in options:
        raise Unmodelled
    for target in targets:
        kind = getattr(target, "kind", None)
        if isinstance(target, Tensor) or kind == "torch":
            dtype, device = m.tensor(target).dtype, m.tensor(target).device
        elif kind == "dtype" or (isinstance(target, str) and target in dtypes.ITEMSIZE):
            dtype = target
        elif kind == "device" or isinstance(target, str) or t.is_int(target):
            device = target
        elif isinstance(target, Opaque):  # A dtype, a device or a tensor.
            dtype, device = dtype or unknown_dtype(), device or Opaque("a device", kind="device")
    return converted(m, x, dtype, device)


for _name, _dtype in CASTS.items():
    operation(_name)(lambda m, x, _dtype=_dtype: converted(m, x, _dtype))
for _name in ("cpu", "cuda", "npu"):
    operation(_name)(lambda m, x, *_, _device=_name, **options: converted(m, x, None, _device))
operation("type_as")(lambda m, x, other: converted(m, x, m.tensor(other).dtype, m.tensor(other).device))
operation("astype", "numpy")(lambda m, x, dtype, **options: converted(m, x, dtype))
operation("numpy")(lambda m, x: converted(m, x, None, "cpu").view(library="numpy"))
