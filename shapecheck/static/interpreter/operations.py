"""Arithmetic and comparisons."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled, identity
from shapecheck.static.interpreter.state import PathEnded
from shapecheck.static.symbolic import bits, sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class, Function, Module
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Bool, Int, Term
from shapecheck.static.symbolic.values import (
    ABSENT,
    Box,
    Generic,
    Named,
    Opaque,
    Ratio,
    Tensor,
    Value,
    holds_integers,
    is_constant,
    is_float,
    number,
)

_NAMES = "Add add Sub sub Mult mul Div truediv FloorDiv floordiv Mod mod Pow pow LShift lshift RShift rshift"
_NAMES += " BitAnd and_ BitOr or_ BitXor xor MatMult matmul Eq eq NotEq ne Lt lt LtE le Gt gt GtE ge"
OPERATORS = {getattr(ast, node): name for node, name in zip(_NAMES.split()[::2], _NAMES.split()[1::2], strict=True)}
ORDERINGS: dict[str, Callable[[Int, Int], Bool]] = {
    "lt": t.below,
    "le": t.at_most,
    "gt": lambda a, b: t.below(b, a),
    "ge": lambda a, b: t.at_most(b, a),
}
_LONGEST = 256


def is_array(value: Value) -> bool:
    if isinstance(value, Tensor):
        return True
    return isinstance(value, Opaque) and value.kind in ("torch", "numpy")


def on_integers(name: str, a: Int, b: Int) -> Int:
    if name in ("add", "sub", "mul"):
        return a + b if name == "add" else a - b if name == "sub" else a * b
    if name in ("floordiv", "mod"):
        if t.same(b, 0):
            raise PathEnded
        return t.divide(a, b) if name == "floordiv" else t.remainder(a, b)
    if isinstance(b, int) and 0 <= b <= (4 if name == "pow" else 62) and name in ("pow", "lshift", "rshift"):
        return t.product([a] * b) if name == "pow" else a * 2**b if name == "lshift" else t.divide(a, 2**b)
    if (name == "lshift" or (name == "pow" and t.same(a, 2))) and (power := bits.power_of_two(b)) is not None:
        return a * power if name == "lshift" else power
    raise Unmodelled


def binary(m: Interpreter, name: str, a: Value, b: Value) -> Value:
    def apply(pair: list[Value]) -> Value:
        try:
            return _binary(m, name, *pair)
        except Unmodelled:
            return m.opaque(*pair, kind="float" if _gives_float(*pair) else None)

    return m.each_of([a, b], apply)


def _gives_float(*sides: Value) -> bool:
    return any(map(is_float, sides)) and all(is_float(side) or t.is_int(side) for side in sides)


def _binary(m: Interpreter, name: str, a: Value, b: Value) -> Value:
    if is_array(a) or is_array(b):
        return m.operate(name, a, b)
    if method := m.special(a, f"__{name.rstrip('_')}__"):
        return m.call(method, [b], {})
    if any(isinstance(side, Opaque) and side.never_none and side.cls for side in (a, b)):
        raise Unmodelled
    if name == "or_" and any(side is None or isinstance(side, Generic | Class) for side in (a, b)):
        return Generic("typing.Union", (a, b))
    if a is None or b is None:
        raise Unmodelled if isinstance(a, str) else PathEnded
    if isinstance(a, int | float | str) and isinstance(b, int | float | str):
        return _fold(name, a, b)
    if isinstance(a, tuple | Seq | Box) or isinstance(b, tuple | Seq | Box):
        return _on_sequences(m, name, a, b)
    if t.is_bool(a) and t.is_bool(b) and name in ("and_", "or_"):
        return t.all_of(a, b) if name == "and_" else t.any_of(a, b)
    if isinstance(a, Ratio) and t.is_int(b) and name in ("add", "sub", "mul", "truediv"):
        if name in ("add", "sub"):
            return Ratio(on_integers(name, a.top, b * a.bottom), a.bottom)
        return Ratio(a.top * b, a.bottom) if name == "mul" else binary(m, "truediv", a.top, a.bottom * b)
    if isinstance(a, str) or isinstance(b, str) or _gives_float(a, b):
        raise Unmodelled
    if name == "truediv":
        ratio = Ratio(m.integer(a), m.integer(b))
        if not isinstance(b, Opaque):
            m.assume(t.negate(t.equal(ratio.bottom, 0)))
        return m.opaque(a, b, ratio=ratio) if isinstance(a, Opaque) or isinstance(b, Opaque) else ratio
    result = on_integers(name, m.integer(a), m.integer(b))
    if not isinstance(a, Opaque) and not isinstance(b, Opaque):
        if name in ("floordiv", "mod"):
            m.assume(t.negate(t.equal(m.integer(b), 0)))
        return result
    return number(result, is_int=all(t.is_int(side) or getattr(side, "is_int", False) for side in (a, b)))


def _fold(name: str, a: Any, b: Any) -> Value:
    numbers = not isinstance(a, str) and not isinstance(b, str)
    grows = name in ("pow", "lshift") and numbers and (abs(b) > 256 or abs(a) > 2**64)
    if grows or (not numbers and name != "add"):
        raise Unmodelled
    try:
        result: int | float | str | complex = getattr(operator, name)(a, b)
    except ZeroDivisionError:
        raise PathEnded from None
    except (TypeError, ValueError, OverflowError):
        raise Unmodelled from None
    if isinstance(result, complex) or (
        len(result) > 4096 if isinstance(result, str) else abs(result) > 2**512 and type(result) is int
    ):
        raise Unmodelled
    return result


def _on_sequences(m: Interpreter, name: str, a: Value, b: Value) -> Value:
    if name == "mul" and not isinstance(a, tuple | Seq | Box):
        a, b = b, a
    kinds = {value.kind for value in (a, b) if isinstance(value, Box)}

    def combine(pair: list[Value]) -> Value:
        left, right = pair
        if name == "or_" and isinstance(left, dict) and isinstance(right, dict):
            return updated(m, left, right)
        if kinds - {"list"}:
            raise Unmodelled
        if name == "add" and isinstance(left, tuple) and isinstance(right, tuple) and len(left + right) <= _LONGEST:
            return left + right
        # An unknown operand may be an array, which would broadcast.
        if name == "add" and all(holds_integers(side) or getattr(side, "kind", None) == "list" for side in pair):
            return m.sequence(left).join(m.sequence(right))
        if name != "mul":
            raise Unmodelled
        times = m.integer(right)
        if isinstance(left, tuple) and isinstance(times, int) and len(left) * times <= _LONGEST:
            return left * times
        if not (holds_integers(left) or (isinstance(left, tuple) and all(isinstance(item, Opaque) for item in left))):
            raise Unmodelled
        items, times = m.sequence(left), m.larger(times, 0)
        repeats_one = m.decide(t.equal(items.length, 1))
        return Seq(times * items.length, items.at(0 if repeats_one else t.remainder(t.INDEX, items.length)))

    result = m.each_of([m.contents(a), m.contents(b)], combine)
    return m.box(result, kinds.pop()) if kinds else result


def updated(m: Interpreter, table: dict[Value, Value], more: dict[Value, Value]) -> dict[Value, Value]:
    result = dict(table)
    for key, value in more.items():
        result[key] = m.pure(value, lambda option, key=key: table.get(key, ABSENT) if option is ABSENT else option)  # type: ignore[misc]
    return result


def compare(m: Interpreter, op: ast.cmpop, a: Value, b: Value) -> Value:
    if isinstance(op, ast.Is | ast.IsNot):
        result = (
            m.is_none(a if b is None else b)
            if a is None or b is None
            else m.pure(a, lambda x: m.pure(b, lambda y: _identical(m, x, y)))
        )
    elif isinstance(op, ast.In | ast.NotIn):
        result = contains(m, b, a)
    else:
        return m.each_of([a, b], lambda pair: _compare(m, OPERATORS[type(op)], *pair))
    return t.negate(result) if isinstance(op, ast.IsNot | ast.NotIn) else result


def _compare(m: Interpreter, name: str, a: Value, b: Value) -> Value:
    try:
        if any(is_array(side) and m.tensor(side).shape != () for side in (a, b)):
            return m.operate(name, a, b) if a is not None and b is not None else name == "ne"
        if method := m.special(a, f"__{name}__"):
            return m.call(method, [b], {})
        if name in ("eq", "ne"):
            return equal(m, a, b) if name == "eq" else t.negate(equal(m, a, b))
        if any(isinstance(side, Opaque) and side.kind == "float" for side in (a, b)):
            return t.memo((name, a, b), lambda: m.unknown_flag(a, b))
        if isinstance(a, int | float) and isinstance(b, int | float):
            return bool(getattr(operator, name)(a, b))
        return ORDERINGS[name](_whole(m, a), _whole(m, b))
    except Unmodelled:
        return m.unknown_flag(a, b)


def _whole(m: Interpreter, value: Value) -> Int:
    return m.integer(int(value) if isinstance(value, float) and value.is_integer() else value)


def _identical(m: Interpreter, a: Value, b: Value) -> Bool:
    if a is b or (isinstance(a, Box) and isinstance(b, Box)):
        return a is b
    if isinstance(a, Box | Tensor | tuple | Seq) or isinstance(b, Box | Tensor | tuple | Seq):
        return not is_constant(a) and not is_constant(b) and m.unknown_flag(a, b)
    if not isinstance(a, Opaque) and not isinstance(b, Opaque) and t.is_bool(a) != t.is_bool(b):
        return False
    return equal(m, a, b) if not (t.is_int(a) and t.is_int(b)) else t.all_of(t.equal(a, b), m.unknown_flag())


def equal(m: Interpreter, a: Value, b: Value) -> Bool:
    def test(x: Value, y: Value) -> Bool:
        try:
            return _equal(m, x, y)
        except Unmodelled:
            return m.unknown_flag(x, y)

    def of_one_kind(x: Value, y: Value) -> Bool:
        kinds = [v.kind if isinstance(v, Box) else "tuple" if isinstance(v, tuple | Seq) else None for v in (x, y)]
        if x is y or (None not in kinds and kinds[0] != kinds[1]):
            return x is y
        left, right = m.contents(x), m.contents(y)
        if "set" in kinds and isinstance(left, tuple) and isinstance(right, tuple):
            return set(left) == set(right)
        if {"set", "iterator"}.intersection(kinds) or m.special(x, "__eq__") or m.special(y, "__eq__"):
            return m.unknown_flag(x, y)
        return m.pure(left, lambda first: m.pure(right, lambda second: test(first, second)))

    return m.pure(a, lambda x: m.pure(b, lambda y: of_one_kind(x, y)))


def _equal(m: Interpreter, a: Value, b: Value) -> Bool:
    if a is b:
        return True
    if m.excluded and (m.is_excluded(a) or m.is_excluded(b)):
        return False
    if a is None or b is None:
        return m.is_none(b if a is None else a)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and t.all_of(*[equal(m, x, y) for x, y in zip(a, b, strict=True)])
    if isinstance(a, tuple | Seq) or isinstance(b, tuple | Seq):
        if is_constant(a) or is_constant(b) or isinstance(a, Term) or isinstance(b, Term):
            return False
        left, right = m.sequence(a), m.sequence(b)
        if isinstance(left.length, int) or isinstance(right.length, int) or (items := m.guarded(left)) is None:
            return sequences.equal(left, right)
        alike = [t.implies(is_there, t.equal(item, right.at(at))) for at, (is_there, item) in enumerate(items)]
        return t.all_of(t.equal(left.length, right.length), *alike)
    if isinstance(a, Named) != isinstance(b, Named) and not isinstance(a, Opaque) and not isinstance(b, Opaque):
        raise Unmodelled  # A member of an enumeration may equal its value.
    if is_constant(a) and is_constant(b):
        return bool(a == b)
    for side, other in ((a, b), (b, a)):
        if isinstance(side, Opaque) and side.call is not None and is_constant(other) and not isinstance(other, int):
            return t.equal(identity(side), _code(m, other))
        if isinstance(side, Opaque) and isinstance(other, str) and side.options and other not in side.options:
            return False
    same = t.equal(_code(m, a), _code(m, b))
    for side in (a, b) if m.states else ():
        m.note_state(side, same)
    return same


def _code(m: Interpreter, value: Value) -> Int:
    if isinstance(value, str | bytes | Named | Class | Function | Module):
        return t.code_of(value)
    if isinstance(value, float) and not value.is_integer():
        return t.code_of(value)
    return _whole(m, value)


def contains(m: Interpreter, container: Value, item: Value) -> Bool:
    def test(held: Value) -> Bool:
        if method := m.special(held, "__contains__"):
            return m.truth(m.call(method, [item], {}))
        if isinstance(held, Box) or (isinstance(held, Opaque) and held.members is not None):
            return m.pure(m.contents(held) if isinstance(held, Box) else held.members, test)
        if isinstance(held, tuple):
            return t.any_of(*[equal(m, item, option) for option in held])
        if isinstance(held, dict):
            return t.any_of(*[t.all_of(equal(m, item, key), m.present(value)) for key, value in held.items()])
        if isinstance(held, str) and isinstance(item, str):
            return item in held
        if (
            isinstance(held, Seq)
            and (t.is_int(item) or isinstance(item, Opaque))
            and (items := m.guarded(held)) is not None
        ):
            return t.any_of(*[t.all_of(is_there, equal(m, item, each)) for is_there, each in items])
        if isinstance(held, Seq) and t.is_int(item):
            return t.negate(sequences.each(held.length, t.negate(t.equal(held.item, item))))
        if isinstance(held, Opaque) and (is_constant(item) or isinstance(item, Opaque | Term)):
            return m.truth(held.children.setdefault(("in", item), m.unknown_flag(held, item)))
        return m.unknown_flag(held, item)

    return m.pure(container, test)
