"""Turns annotations in source into type hints, so that they are read as the runtime reads them."""

import ast
import builtins
import collections.abc
import inspect
import typing
from typing import Any

import jaxtyping

from shapecheck.core.base import expressions
from shapecheck.core.contracts.callees import LIBRARIES
from shapecheck.core.contracts.declaration import Declaration
from shapecheck.core.specs import specs
from shapecheck.core.specs.annotations import CONTAINERS, Reader
from shapecheck.core.specs.shapes import parse_shape
from shapecheck.static.interpreter import calls, objects
from shapecheck.static.interpreter.interpreter import Interpreter
from shapecheck.static.source.index import Source
from shapecheck.static.symbolic.definitions import Class, Function
from shapecheck.static.symbolic.values import ABSENT, Generic, Opaque, Value, is_constant

_MODULES = {module.__name__: module for module in (builtins, collections, collections.abc, jaxtyping, typing)}
_PLAIN = (int, float, bool, str, object, Any)
_ARRAYS = {"torch.Tensor": "torch", "torch.nn.Parameter": "torch", "numpy.ndarray": "numpy"}
_MAX_DEPTH = 8


class Stub:
    """The base of classes that stand for a type in the source, which is never imported."""

    value: Value = ABSENT


def value_of(kind: type | None) -> Value:
    """What the source calls a type; `ABSENT` if it cannot be read."""
    return kind.value if kind is not None and issubclass(kind, Stub) else ABSENT


def library_of(kind: type | None) -> str | None:
    """The library, if this is its array type."""
    name = getattr(value_of(kind), "dotted", None) or f"{kind.__module__}.{kind.__name__}" if kind else ""
    return _ARRAYS.get(name)


class _Reader(Reader):
    def _read(self, annotation: Any, label: str, owner: Any, arrays_only: bool) -> specs.Spec:
        """Where only arrays count, so does what cannot be read, and a name from a package that may define one."""
        spec = super()._read(annotation, label, owner, False)
        kinds = [part.kind for part in specs.walk(spec) if isinstance(part, specs.Instance)]
        names = [getattr(value_of(kind), "dotted", None) for kind in kinds if owner is self.function]
        is_open = Stub in kinds or not {name.partition(".")[0] for name in names if name} <= LIBRARIES
        return spec if is_open or not arrays_only or specs.has_arrays(spec) else specs.ANYTHING

    def finish(self) -> list[str]:
        """Formulas are left as they are written: the interpreter evaluates them."""
        return specs.axes_of(self.function.own)


def declaration_of(m: Interpreter, function: Function, arrays_only: bool = False) -> Declaration:
    def hint(node: ast.expr | None) -> Any:
        if node is None:
            return inspect.Parameter.empty
        return _hint(m, m.globals.evaluate(node, function.source, imported=function.imported), function.source, ())

    def read() -> Declaration:
        given, kind, parameters = function.node.args, inspect.Parameter, []
        listed = [(p, kind.KEYWORD_ONLY) for p in function.parameters]
        for p, how in [(given.vararg, kind.VAR_POSITIONAL), *listed, (given.kwarg, kind.VAR_KEYWORD)]:
            if p is not None:
                value = calls.default_of(m, function, p.arg)
                default = value if is_constant(value) and value is not ABSENT else kind.empty
                parameters.append(kind(p.arg, how, default=default, annotation=hint(p.annotation)))
        signature = inspect.Signature(parameters, return_annotation=hint(getattr(function.node, "returns", None)))
        return Declaration("", signature, _Reader("", {}, {}, (), True), arrays_only=arrays_only)

    return m.globals.once((function.node, "declaration", arrays_only), read)


def spec_of(m: Interpreter, function: Function, annotation: ast.expr) -> specs.Spec:
    hint = _hint(m, m.globals.evaluate(annotation, function.source), function.source, ())
    return _Reader("", {}, {}, (), True).read(hint, "a variable")


def _hint(m: Interpreter, value: Value, source: Source, around: tuple[Value, ...]) -> Any:
    """What cannot be read becomes a type that no value is known to have."""
    try:
        if value in around or len(around) > _MAX_DEPTH:
            return Stub
        if isinstance(value, str):
            return _hint(m, m.globals.evaluate(expressions.parse(value), source), source, (*around, value))
        if isinstance(value, Class):
            return _record(m, value, (*around, value))
        if not isinstance(value, Generic | Opaque):
            return value if value is None or value is ... else Stub
        home, _, name = (value.dotted or "").rpartition(".")
        real: Any = vars(_MODULES[home]).get(name) if home in _MODULES else None
        if isinstance(value, Opaque):
            return real if real in _PLAIN else type(name, (Stub,), {"value": value}) if name else Stub
        if home == "jaxtyping":
            array, shape = value.args
            parse_shape(shape if isinstance(shape, str) else "?")
            return real[_hint(m, array, source, around), shape]
        if name in ("Annotated", "Final"):
            return _hint(m, value.args[0], source, around)
        if name in ("Union", "Optional") or (typing.get_origin(real) or real) in CONTAINERS:
            parts = tuple(_hint(m, part, source, around) for part in value.args)
            return real[parts if len(parts) > 1 else parts[0]]
        return type(name, (Stub,), {"value": value})
    except (ValueError, TypeError, IndexError):
        return Stub


def _record(m: Interpreter, cls: Class, around: tuple[Value, ...]) -> type:
    fields = {}
    for name, (node, owner) in (objects.fields_of(m, cls) or {}).items():
        hint = _hint(m, m.globals.evaluate(node.annotation, owner.source), owner.source, around)
        fields[name] = typing.Optional[hint] if getattr(node.value, "value", ...) is None else hint  # noqa: UP045
    return type(cls.node.name, (Stub, tuple), {"value": cls, "_fields": (), "__annotations__": fields})
