"""Python's builtins on objects."""

from collections.abc import Callable
from typing import Any

from shapecheck.core.base.errors import ContractError
from shapecheck.core.base.rules import Rule
from shapecheck.core.values.dtypes import ITEMSIZE
from shapecheck.static.interpreter import objects
from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.interpreter.state import PathEnded
from shapecheck.static.models.registry import builtin, function
from shapecheck.static.symbolic import rewriting
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.values import (
    ABSENT,
    Box,
    Generic,
    Opaque,
    Partial,
    Ratio,
    Slice,
    Tensor,
    Value,
)

_TYPES: dict[str, Callable[[Value], bool]] = {
    "int": t.is_int,
    "bool": t.is_bool,
    "float": lambda v: isinstance(v, float | Ratio),
    "str": lambda v: isinstance(v, str),
}


builtin("len")(lambda m, value: m.length(value))
# A dtype is held as its name, which is not its text.
builtin("str")(lambda m, value: value if isinstance(value, str) and value not in ITEMSIZE else m.opaque(value))
builtin("slice")(lambda m, a, *rest: Slice(*([a, *rest, None][:3] if rest else [None, a, None])))
function("typing.cast")(lambda m, kind, value: value)
function("functools.partial")(lambda m, callee, *args, **kwargs: Partial(callee, args, kwargs))


@builtin("dict")
def to_dict(m: Interpreter, table: Value = ABSENT, /, **more: Value) -> Value:
    held = {} if table is ABSENT else m.contents(table)
    if not isinstance(held, dict):
        raise Unmodelled
    return m.box(held | more, "dict")


@function("types.SimpleNamespace")
def namespace(m: Interpreter, /, **fields: Value) -> Value:
    result = Opaque("a namespace", kind="other", never_none=True)
    for name, value in fields.items():
        objects.set_attribute(m, result, name, value)
    return result


@builtin("getattr")
def get_attribute(m: Interpreter, value: Value, name: Value, default: Value = ABSENT) -> Value:
    if not isinstance(name, str):
        raise Unmodelled
    if default is not ABSENT and (value is None or not isinstance(value, Opaque | Tensor)):
        return default if value is None else m.opaque(value)
    return objects.attribute(m, value, name)


@builtin("setattr")
def set_attribute(m: Interpreter, target: Value, name: Value, value: Value) -> None:
    if isinstance(name, str):
        objects.set_attribute(m, target, name, value)
    else:
        m.escape((target, value))


@builtin("isinstance")
def is_instance(m: Interpreter, value: Value, kinds: Value) -> Value:
    def test(kind: Value) -> t.Bool:
        dotted = getattr(kind, "dotted", None) or ""
        name = dotted.removeprefix("builtins.")
        library = {"torch.Tensor": "torch", "numpy.ndarray": "numpy"}.get(dotted)
        if m.is_excluded(kind):
            return False
        if isinstance(value, Opaque) and value.instance_of == dotted:
            return t.negate(m.is_none(value))
        if isinstance(kind, tuple | Generic):
            return t.any_of(*map(test, kind if isinstance(kind, tuple) else kind.args))
        if (
            isinstance(value, Opaque)
            and value.cls is not None
            and value.never_none
            and kind in m.globals.ancestry(value.cls)[0]
        ):
            return True
        is_plain = name in _TYPES or name in ("list", "tuple", "dict") or library or isinstance(kind, Class)
        if is_plain and isinstance(value, Tensor) and value.library is not None:
            return value.library == library
        if is_plain and (value is None or isinstance(value, int | float | str | t.Term | tuple | Seq | Box)):
            own = value.kind if isinstance(value, Box) else "tuple" if isinstance(value, tuple | Seq) else None
            return name == own or (name in _TYPES and _TYPES[name](value)) or (name == "int" and t.is_bool(value))
        found: t.Bool = t.memo(("isinstance", id(value), id(kind)), lambda: (flag(), value, kind))[0]
        return t.all_of(found, t.negate(m.is_none(value)))

    def flag() -> t.Term:
        return t.flag(f"the type of {getattr(value, 'name', 'a value')}", sources=m.sources_of(value))

    return test(kinds)


@function("dataclasses.replace", "copy.copy")
def replaced(m: Interpreter, value: Value, /, **changes: Value) -> Value:
    if not isinstance(value, Opaque) or not (value.cls or value.is_input or changes):
        raise Unmodelled
    copy = Opaque(value.name, value.sources, value.kind, value.cls, True, fields=value.fields, item=value.item)
    copy.children, copy.instance_of = value.children, value.instance_of
    for name, held in ({name: m.get((value, name)) for name in value.written} | changes).items():
        objects.set_attribute(m, copy, name, held)
    return copy


@function("torch._check", "torch._assert")
def asserted(m: Interpreter, cond: Value, message: Value = None) -> None:
    m.demand(rewriting.without_branches(m.truth(cond)))


@function("sys.exit", "builtins.exit", "os._exit", "os.abort", "pytest.skip", "pytest.fail")
def leave(m: Interpreter, *reason: Value, **options: Value) -> None:
    raise PathEnded


function("shapecheck.Rule")(lambda m, *args, **kwargs: _rule(args, kwargs))


def _rule(args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    try:
        texts: Any = [value if isinstance(value, str) else "" for value in args]
        return Rule(*texts, **{name: value for name, value in kwargs.items() if isinstance(value, str)})  # type: ignore[arg-type]
    except (ContractError, TypeError):
        raise Unmodelled from None


@function("torch.compile")
def compiled(m: Interpreter, model: Value, **options: Value) -> Value:
    return model
