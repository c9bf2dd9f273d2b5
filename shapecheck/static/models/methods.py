"""The methods of Python's strings, lists and dicts."""

from typing import cast

from shapecheck.static.interpreter import containers, operations
from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.interpreter.state import PathEnded
from shapecheck.static.models import iterables
from shapecheck.static.symbolic import bits
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.values import ABSENT, Box, Slice, Value, holds_integers, is_constant

_TEXT_METHODS = (
    "upper lower strip startswith endswith replace removeprefix removesuffix partition rpartition split rsplit"
)


def method(m: Interpreter, receiver: Value, name: str, args: list[Value], kwargs: dict[str, Value]) -> Value:
    if isinstance(receiver, str) and name in _TEXT_METHODS.split() and not kwargs:
        if not all(isinstance(part, str | int) for arg in args for part in (arg if isinstance(arg, tuple) else [arg])):
            raise Unmodelled
        try:
            result = getattr(receiver, name)(*args)
        except (TypeError, ValueError, OverflowError):
            raise PathEnded from None
        return m.box(tuple(result)) if isinstance(result, list) else result
    if t.is_int(receiver) and name == "item":
        return receiver
    if t.is_int(receiver) and name == "bit_length" and t.is_known(receiver):
        return receiver.bit_length() if isinstance(receiver, int) else bits.length(receiver)
    if isinstance(receiver, tuple) and name == "numel":
        return t.product(map(m.integer, receiver))
    if not isinstance(receiver, Box):
        raise Unmodelled

    def apply(values: list[Value]) -> Value:
        held, *given = values
        try:
            return (
                _on_dict(m, receiver, held, name, given, kwargs)
                if isinstance(held, dict)
                else _on_list(m, receiver, held, name, given, kwargs)
            )
        except Unmodelled:
            if name not in ("get", "items", "keys", "values", "index", "count", "copy"):
                m.escape((receiver, *given))
            return m.opaque(held, *given, may_be=(held,) * (not holds_integers(held)))

    return m.each_of([m.contents(receiver), *args], apply)


def _on_list(m: Interpreter, box: Box, held: Value, name: str, args: list[Value], kwargs: dict[str, Value]) -> Value:
    def splice(start: t.Int, count: t.Int, new: Value) -> None:
        m.put((box, ""), containers.spliced(m, held, start, count, new))

    if box.kind == "list" and name == "copy" and not args:
        return m.box(held)
    if box.kind != "list" or not isinstance(held, tuple | Seq):
        raise Unmodelled
    length = m.length(held)
    match name, args:
        case "append", [item]:
            splice(length, 0, (m.keep(item),))
        case "extend", [more]:
            splice(length, 0, containers.iterated(m, more))
        case "insert", [index, item]:
            splice(containers.span(m, length, Slice(index, None, None))[0], 0, (item,))
        case "pop", [] | [_]:
            item = containers.subscript(m, held, index := args[0] if args else -1)
            splice(containers.place_of(m, index, length), 1, ())
            return item
        case "clear", []:
            m.put((box, ""), ())
        case "reverse", []:
            m.put((box, ""), containers.subscript(m, held, Slice(None, None, -1)))
        case "sort", [] if kwargs.keys() <= {"reverse"}:
            m.put((box, ""), m.contents(iterables.in_order(m, held, **kwargs)))
        case "__imul__", [times]:
            m.put((box, ""), m.contents(operations.binary(m, "mul", box, m.integer(times))))
        case "count", [item]:
            return iterables.count(m, held, item)
        case _:
            raise Unmodelled
    return None


def _on_dict(
    m: Interpreter, box: Box, held: dict[Value, Value], name: str, args: list[Value], kwargs: dict[str, Value]
) -> Value:
    if name == "copy" and not args:
        return m.box(held, "dict")
    if name in ("items", "keys", "values") and all(m.present(item) is True for item in held.values()):
        return tuple(getattr(held, name)())
    if name == "update" and "**" not in kwargs and all(isinstance(m.contents(more), dict) for more in args):
        for more in (*map(m.contents, args), kwargs):
            held = operations.updated(m, held, cast(dict[Value, Value], more))
        m.put((box, ""), held)
        return None
    if name in ("get", "pop", "setdefault") and args and is_constant(args[0]):
        default = args[1] if len(args) > 1 else None
        if name == "pop" and len(args) == 1:
            containers.subscript(m, held, args[0])
        value = m.pure(held.get(args[0], ABSENT), lambda item: default if item is ABSENT else item)
        if name != "get":
            m.put(
                (box, ""),
                {key: item for key, item in held.items() if key != args[0]}
                if name == "pop"
                else held | {args[0]: value},
            )
        return value
    raise Unmodelled
