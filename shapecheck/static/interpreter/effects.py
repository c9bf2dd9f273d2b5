"""What becomes of values that unseen code, or an operation in place, may have changed."""

from shapecheck.static.interpreter.interpreter import Interpreter
from shapecheck.static.source.syntax import summary_of
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Function
from shapecheck.static.symbolic.values import ABSENT, Box, Choice, Method, Opaque, Partial, Tensor, Value, mentioned


def escape(m: Interpreter, value: Value, depth: int = 3) -> None:
    """Code that cannot be seen gets hold of a value, and may change it."""
    if isinstance(value, Choice | tuple):
        parts = {id(part): part for part in (value if isinstance(value, tuple) else (value.yes, value.no))}
        m.spend(len(parts) / 8)
        for part in parts.values():
            escape(m, part, depth)
    elif isinstance(value, Tensor):
        if value.is_placeholder:
            reshaped(m, value)
        elif value.values is not None or value.notes:
            m.overwrite(value)
    elif isinstance(value, Box) and depth:
        held = m.contents(value)
        escape(m, tuple(held.values()) if isinstance(held, dict) else held, depth - 1)
        if value.kind != "range":
            kind = "list" if value.kind == "list" else "other"
            m.put((value, ""), Opaque(f"a {value.kind} after {m.name_for(())}", mentioned(held), kind))
    elif isinstance(value, Partial | Method):
        escape(m, value.receiver if isinstance(value, Method) else (value.callee, *value.args), depth)
    elif isinstance(value, Function) and depth:
        _let_go(m, value, depth)
    elif isinstance(value, Opaque) and depth and not value.is_input:
        escape(m, value.may_be, depth - 1)
        for name in list(value.written):
            if (held := m.get((value, name))) is not ABSENT:
                escape(m, held, depth - 1)
                m.put((value, name), Opaque(f"{value.name}.{name}", mentioned(held) | value.sources))
        if "array" in vars(value):
            m.overwrite(value.array)


def _let_go(m: Interpreter, function: Function, depth: int) -> None:
    """A function that is handed on may be called at any time, and change what it closes over."""
    if not m.silent and function.imported is None:
        m.records.let_go[function.node] = function
    found, scope = summary_of(function.node), function.closure
    while scope is not None:
        for name in sorted(found.names):
            if (held := m.get((scope, name))) is not ABSENT and name in found.outer:
                m.put((scope, name), Opaque(name, may_be=(held,)))
            elif isinstance(held, Box) and found.may_change(name):
                escape(m, held, depth - 1)
        scope = scope.parent
    for name in found.globals:
        m.put((function.source, name), Opaque(name, t.OUTSIDE))


def reshaped(m: Interpreter, x: Tensor | Opaque, now: Tensor | None = None) -> Value:
    """A tensor has got another shape in place, which is that of `now` if it is known. Gives the changed tensor."""
    changed = now or Opaque(f"{x.name} after {m.name_for(())}", mentioned(x), may_be=(x,))
    identity = _identity_of(x)

    def after(held: Value) -> Value:
        if held is x:
            return changed
        if isinstance(held, Tensor | Opaque) and not identity.isdisjoint(_identity_of(held)):
            return Opaque(f"{held.name} after {m.name_for(())}", mentioned(held), may_be=(held,))
        if isinstance(held, Choice):
            yes, no = after(held.yes), after(held.no)
            return held if (yes, no) == (held.yes, held.no) else Choice(held.condition, yes, no, held.is_branch)
        parts = list(held.values() if isinstance(held, dict) else held if isinstance(held, tuple) else ())
        items = list(map(after, parts))
        if all(new is old for new, old in zip(items, parts, strict=True)):
            return held
        return dict(zip(held, items, strict=True)) if isinstance(held, dict) else tuple(items)

    if now is not None:
        now.identity = identity
    for key, held in list(m.memory.items()):
        if (new := after(held)) is not held:
            m.put(key, new)
    return changed


def resized(m: Interpreter, value: Opaque) -> None:
    """An unknown list or dict has grown or shrunk."""
    escape(m, tuple(option for option in value.may_be if not isinstance(option, Tensor)))
    after = Opaque(value.name, value.sources, value.kind, value.cls, value.never_none, may_be=value.may_be)
    after.number = value.number
    m.put((value, "@now"), after)


def _identity_of(value: Value) -> frozenset[object]:
    """The tensors that a value may be."""
    if isinstance(value, Tensor):
        return value.identity
    options = [*value.may_be, vars(value).get("array")] if isinstance(value, Opaque) else []
    options = [value.yes, value.no] if isinstance(value, Choice) else options
    return frozenset().union(*map(_identity_of, options))
