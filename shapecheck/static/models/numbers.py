"""Python's numbers, `math`, and settings from the environment, which become numbers."""

import math

from shapecheck.static.interpreter import operations
from shapecheck.static.interpreter.interpreter import Interpreter
from shapecheck.static.interpreter.state import PathEnded
from shapecheck.static.models import rules
from shapecheck.static.models.registry import builtin, function
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import Tag
from shapecheck.static.symbolic.values import Opaque, Ratio, Value, merge


@function("os.environ.__getitem__")
def setting(m: Interpreter, name: Value) -> Opaque:
    """An environment variable that is set."""
    label = name if isinstance(name, str) else "a setting"
    return t.memo(("setting", name), lambda: Opaque(label, t.OUTSIDE, kind="setting", never_none=True))


@function("os.environ.get", "os.getenv")
def environment(m: Interpreter, key: Value, default: Value = None) -> Value:
    def make() -> t.Term:
        is_set = t.flag(f"{setting(m, key).name} is set", "admitted")
        t.symbol_of(is_set).tags.add(Tag.SETTING)
        t.symbol_of(is_set).preferred.append(t.negate(is_set))
        return is_set

    return merge(t.memo(("is set", key), make), setting(m, key), default, True)


@builtin("int")
@function("operator.index", "numpy.int32", "numpy.int64", "math.trunc")
def to_int(m: Interpreter, value: Value) -> Value:
    if isinstance(value, Opaque) and value.kind == "setting":
        if "@int" not in value.children:
            value.children["@int"] = amount = t.variable(value.name, "admitted")
            t.symbol_of(amount).tags.add(Tag.SETTING)
            t.symbol_of(amount).typical.append(t.at_most(1, amount))
        return value.children["@int"]
    if isinstance(value, str | float):
        try:
            return int(value)
        except (ValueError, OverflowError):
            raise PathEnded from None
    if (ratio := _ratio(value)) is not None:
        down = t.divide(ratio.top, ratio.bottom)
        is_positive = m.decide(t.at_most(0, ratio.top)) and m.decide(t.at_most(0, ratio.bottom))
        return m.pick(is_positive or t.at_most(0, down), down, -t.divide(-ratio.top, ratio.bottom))
    if isinstance(value, Opaque) and value.kind == "float":
        return m.opaque(value, never_none=True)
    return m.integer(value)


def _ratio(value: Value) -> Ratio | None:
    return value.ratio if isinstance(value, Opaque) else value if isinstance(value, Ratio) else None


def _register_rounding(name: str, sign: int) -> None:
    @function(f"math.{name}")
    def model(m: Interpreter, value: Value) -> Value:
        if isinstance(value, float) and math.isfinite(value):
            return math.floor(value * sign) * sign
        ratio = _ratio(value)
        return to_int(m, value) if ratio is None else t.divide(ratio.top * sign, ratio.bottom) * sign


@builtin("round")
def to_nearest(m: Interpreter, value: Value) -> Value:
    """A half goes to the even side."""
    if not isinstance(value, Ratio):
        return round(value) if isinstance(value, float) and math.isfinite(value) else to_int(m, value)
    up = t.divide(2 * value.top + value.bottom, 2 * value.bottom)
    return up - t.pick(t.equal(2 * value.top + value.bottom, 2 * value.bottom * up), t.remainder(up, 2), 0)


_register_rounding("floor", 1)
_register_rounding("ceil", -1)
builtin("bool")(lambda m, value: m.truth(value))
builtin("abs")(lambda m, value: m.larger(value, -value) if t.is_int(value) else m.opaque(value))
builtin("divmod")(lambda m, a, b: (operations.binary(m, "floordiv", a, b), operations.binary(m, "mod", a, b)))


function(*[f"math.{name}" for name in ("sqrt", "exp", "pow", "tanh")])(
    lambda m, *values: m.opaque(*values, kind="float")
)
function("math.prod")(lambda m, values: t.product(map(m.integer, m.items(values))))


@function("math.log", "math.log2", "math.log10")
def logarithm(m: Interpreter, value: Value, base: Value = None) -> Value:
    if t.is_int(value):
        m.check(t.below(0, value), rules.DOMAIN, "{x} has no logarithm", x=value)
    return m.opaque(value, kind="float")


@builtin("float")
def to_float(m: Interpreter, value: Value) -> Value:
    if isinstance(value, str | int | float):
        try:
            return float(value)
        except (ValueError, OverflowError):
            raise PathEnded from None
    result = m.opaque(value, kind="float", never_none=True)
    if isinstance(value, Opaque) and value.kind in (None, "float"):
        result.number = value.number
    return result
