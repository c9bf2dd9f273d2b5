"""Reads what a function or a dataclass declares: `@contract`, or jaxtyping's annotations alone."""

import ast
import contextlib
from dataclasses import dataclass, field
from typing import Any

from shapecheck.core.base import expressions
from shapecheck.core.base.text import parse_bytes
from shapecheck.core.specs import specs
from shapecheck.core.specs.specs import ANYTHING, Spec
from shapecheck.static.contracts import annotations
from shapecheck.static.interpreter import objects
from shapecheck.static.interpreter.interpreter import Interpreter
from shapecheck.static.source.index import Source
from shapecheck.static.source.syntax import decorators_of, name_of
from shapecheck.static.symbolic.definitions import Class, Function

_TYPECHECKERS = frozenset({"beartype", "typechecked"})


@dataclass
class Declared:
    """`unread` says what part of a decorator could not be understood.

    jaxtyping checks arrays alone, and only where it `is_enforced`. `counts` are the integers that are named like an
    axis, which it does not bind. An annotation `admits_any_size` if the function must take each, as under `@contract`.
    That of a layer does not, since its weights fix some.
    """

    specs: dict[str, Spec]
    result: Spec
    shared: frozenset[str]
    counts: list[str] = field(default_factory=list)
    rules: dict[str, ast.expr] = field(default_factory=dict)
    ensures: dict[str, ast.expr] = field(default_factory=dict)
    budget: int | None = None
    unread: list[str] = field(default_factory=list)
    is_contract: bool = True
    is_enforced: bool = True
    admits_any_size: bool = True


def declared_by(m: Interpreter, subject: Function | Class) -> Declared | None:
    if isinstance(subject.node, ast.Lambda) or getattr(subject, "imported", None) is not None:
        return None
    if not subject.node.decorator_list and subject.node.name not in m.globals.reach.names(subject.source):
        return None
    return m.globals.once((subject.node, "contract"), lambda: _read(m, subject))


def constructor_of(m: Interpreter, cls: Class) -> Function:
    """A function that takes a dataclass's fields."""
    fields = [node for node, _ in (objects.fields_of(m, cls) or {}).values()]
    parameters = [ast.arg(name_of(node.target), node.annotation) for node in fields]
    defaults = [node.value if isinstance(node.value, ast.Constant) else None for node in fields]
    node = ast.Lambda(ast.arguments([], [], None, parameters, [*defaults], None, []), ast.Constant(None))
    return m.globals.once((cls.node, "constructor"), lambda: Function(node, cls.source, cls.qualname, cls.closure))


def with_arrays(spec: Spec) -> bool:
    return any(isinstance(part, specs.Array) for part in specs.walk(spec))


def _read(m: Interpreter, subject: Function | Class) -> Declared | None:
    function = subject if isinstance(subject, Function) else constructor_of(m, subject)
    decorators = [_resolved(each, subject.source) for each in getattr(subject.node, "decorator_list", ())]
    dotted = [getattr(m.globals.evaluate(call.func, subject.source), "dotted", None) for call in decorators]
    contracts = [call for call, name in zip(decorators, dotted, strict=True) if name == "shapecheck.contract"]
    is_off = any("no_type_check" in decorators_of(each.node) for each in (subject, function.owner or subject))
    if not contracts and (is_off or not m.globals.reach.has_annotations(subject.source, function.node)):
        return None
    read = annotations.declaration_of(m, function)
    declared = Declared({}, ANYTHING, frozenset()) if is_off else Declared(read.specs, read.result, read.shared)
    if not contracts:
        declared.specs = {name: spec for name, spec in read.specs.items() if with_arrays(spec)}
        declared.result = read.result if with_arrays(read.result) else ANYTHING
        declared.is_contract = declared.admits_any_size = False
        declared.is_enforced = _is_enforced(m, subject, decorators)
        return declared if declared.specs or declared.result is not ANYTHING else None
    declared.counts = [] if is_off else read.integer_axes
    for call in contracts:
        _add_rules(m, declared, call, subject.source)
    declared.admits_any_size = bool(declared.rules) or not (function.owner and objects.is_module(m, function.owner))
    return declared


def _resolved(decorator: ast.expr, source: Source) -> ast.Call:
    """As a call, also if a variable of the module holds it."""
    match decorator, source.bindings.get(name_of(decorator), ()):
        case ast.Name(), [ast.Assign(value=ast.Call() as call)]:
            return call
    return decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], [])


def _is_enforced(m: Interpreter, subject: Function | Class, decorators: list[ast.Call]) -> bool:
    """By `@jaxtyped` with a type checker, as its argument or below it, or by the import hook."""
    for call in (call for call in decorators if name_of(call.func) == "jaxtyped"):
        given: list[Any] = [keyword.value for keyword in call.keywords]
        if any(getattr(node, "value", ...) is not None for node in given) or _TYPECHECKERS & {*subject.decorators}:
            return True
    return any(f"{subject.source.name}.".startswith(f"{name}.") for name in m.globals.reach.hooked(subject.source))


def _add_rules(m: Interpreter, declared: Declared, call: ast.Call, source: Source) -> None:
    options = {keyword.arg: m.contents(m.globals.evaluate(keyword.value, source)) for keyword in call.keywords}
    given = m.globals.evaluate(ast.Tuple(call.args, ast.Load()), source)
    for texts, parsed in ((given, declared.rules), (options.get("ensures", ()), declared.ensures)):
        for text in texts if isinstance(texts, tuple) else [texts]:
            try:
                if not isinstance(text, str):
                    raise ValueError("a rule is not a constant string")
                parsed[text.strip()] = expressions.parse(text)
            except ValueError as error:
                declared.unread.append(str(error))
    with contextlib.suppress(ValueError):
        declared.budget = min(filter(None, [parse_bytes(options.get("memory_budget")), declared.budget]))
