"""Executes statements."""

import ast
import functools
from collections.abc import Callable
from typing import Any

from shapecheck.static.interpreter import (
    calls,
    containers,
    declared_classes,
    effects,
    handlers,
    loops,
    objects,
    operations,
)
from shapecheck.static.interpreter.expressions import condition, evaluate, evaluate_optional, fork
from shapecheck.static.interpreter.interpreter import GRAPH, Doubt, Interpreter
from shapecheck.static.interpreter.state import PathEnded
from shapecheck.static.source.syntax import name_of, summary_of
from shapecheck.static.symbolic import rewriting
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class, Scope
from shapecheck.static.symbolic.terms import Bool
from shapecheck.static.symbolic.values import Box, Opaque, Value, options_of

_EXPECTING_ERRORS = frozenset({"raises", "assertRaises", "assertRaisesRegex"})


def execute(m: Interpreter, block: list[ast.stmt]) -> None:
    for node in block:
        m.at(node)
        if handler := _HANDLERS.get(type(node)):
            handler(m, node)


def assign(m: Interpreter, target: ast.expr, value: Value) -> None:
    value = value if isinstance(target, ast.Tuple | ast.List) else m.keep(value)
    if isinstance(target, ast.Name) and target.id in summary_of(m.scope.function.node).globals:
        m.put((m.scope.function.source, target.id), value)
    elif isinstance(target, ast.Name):
        frame: Scope | None = m.scope
        if target.id in summary_of(m.scope.function.node).outer:
            frame = m.scope.parent
            while frame is not None and (frame, target.id) not in m.memory:
                frame = frame.parent
        m.put((frame or m.scope, target.id), value)
    elif isinstance(target, ast.Attribute):
        m.each(evaluate(m, target.value), lambda owner: objects.set_attribute(m, owner, target.attr, value))
    elif isinstance(target, ast.Subscript):
        parts = [evaluate(m, target.value), evaluate(m, target.slice)]
        m.at(target)
        m.each_of(parts, lambda pair: containers.store(m, pair[0], pair[1], value))
    elif isinstance(target, ast.Tuple | ast.List):
        star = next((at for at, item in enumerate(target.elts) if isinstance(item, ast.Starred)), None)
        for item, part in zip(target.elts, containers.unpack(m, value, len(target.elts), star), strict=True):
            assign(m, item.value if isinstance(item, ast.Starred) else item, part)


def _assign(m: Interpreter, node: ast.Assign | ast.AnnAssign) -> None:
    if node.value is not None:
        value = evaluate(m, node.value)
        if isinstance(node, ast.AnnAssign) and (check := m.frames[-1].on_annotation):
            check(node, value)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            assign(m, target, value)


def _augment(m: Interpreter, node: ast.AugAssign) -> None:
    name, target = operations.OPERATORS[type(node.op)], _evaluated(m, node.target)
    old, other = evaluate(m, target), evaluate(m, node.value)
    m.at(node)

    def apply(pair: list[Value]) -> Value:
        if operations.is_array(pair[0]) and name != "matmul":
            return m.operate_in_place(name, *pair)
        if isinstance(pair[0], Box):
            m.call_method(pair[0], {"add": "extend", "or_": "update"}.get(name, f"__i{name}__"), pair[1:], {})
            return pair[0]
        if method := m.special(pair[0], f"__i{name.rstrip('_')}__"):
            return m.call(method, pair[1:], {})
        result = operations.binary(m, name, *pair)
        if isinstance(pair[0], Opaque) and ("array" in vars(pair[0]) or pair[0].may_be):
            effects.resized(m, pair[0])
            if isinstance(result, Opaque):
                result.may_be += pair[0].may_be
        return result

    assign(m, target, m.each_of([old, other], apply))


def _evaluated(m: Interpreter, target: ast.expr) -> ast.expr:
    """The same target, whose parts have been evaluated once and for all."""

    def held(name: str, part: ast.expr) -> ast.expr:
        m.put((m.scope, name), evaluate(m, part))
        return ast.copy_location(ast.Name(name, ast.Load()), part)

    if isinstance(target, ast.Subscript):
        return ast.copy_location(ast.Subscript(held("@owner", target.value), held("@index", target.slice)), target)
    if isinstance(target, ast.Attribute):
        return ast.copy_location(ast.Attribute(held("@owner", target.value), target.attr), target)
    return target


def _expression(m: Interpreter, node: ast.Expr) -> None:
    evaluate(m, node.value)


def _if(m: Interpreter, node: ast.If) -> None:
    fork(m, node.test, lambda: execute(m, node.body), lambda: execute(m, node.orelse))


def _return(m: Interpreter, node: ast.Return) -> None:
    calls.leave(m, node, evaluate_optional(m, node.value))


def _raise(m: Interpreter, node: ast.Raise) -> None:
    raise PathEnded


def _assert(m: Interpreter, node: ast.Assert) -> None:
    match node.test:
        case ast.Call(ast.Name("isinstance"), [ast.Name() as subject, kind]):
            stated = declared_classes.stated_by(m.globals, kind, m.scope.function.source)
            for option in options_of(evaluate(m, subject)) if stated else ():
                if isinstance(option, Opaque) and not (option.cls or option.instance_of):
                    declared_classes.give(option, stated)
    m.demand(rewriting.without_branches(condition(m, node.test)))


def _with(m: Interpreter, node: ast.With | ast.AsyncWith) -> None:
    captures, names, managers = False, set(), []
    for item in node.items:
        if isinstance(item.context_expr, ast.Call):
            names.add(name_of(item.context_expr.func))
            with m.tentatively(), m.changed(silent=True):
                captures |= (
                    getattr(evaluate(m, item.context_expr.func), "dotted", None) in m.globals.reach.capture_contexts
                )
        managers.append(manager := evaluate(m, item.context_expr))
        entered = m.call(method, [], {}) if (method := m.special(manager, "__enter__")) else m.opaque(manager)
        if item.optional_vars is not None:
            assign(m, item.optional_vars, entered)
    before = m.get(GRAPH)
    if captures:
        m.put(GRAPH, True)
    expects_error = bool(names & _EXPECTING_ERRORS)
    autocast = m.autocast or "autocast" in names
    with m.changed(in_graph=m.in_graph or captures, silent=m.silent or expects_error, autocast=autocast):
        steps = [(each, functools.partial(execute, m, [each])) for each in node.body]
        forgives = "suppress" in names and handlers.names_an_operation_s_error(i.context_expr for i in node.items)
        handlers.attempt(m, steps, [], [[]] * (expects_error or "suppress" in names), forgives)
    for method in filter(None, (m.special(manager, "__exit__") for manager in reversed(managers))):
        m.call(method, [None, None, None], {})
    if captures:
        m.put(GRAPH, before is True)


def _match(m: Interpreter, node: ast.Match) -> None:
    subject = evaluate(m, node.subject)

    def matches(pattern: ast.pattern) -> Bool:
        if isinstance(pattern, ast.MatchValue):
            return operations.equal(m, subject, evaluate(m, pattern.value))
        if isinstance(pattern, ast.MatchSingleton):
            return operations.equal(m, subject, pattern.value)
        if isinstance(pattern, ast.MatchOr):
            return t.any_of(*map(matches, pattern.patterns))
        whole = isinstance(pattern, ast.MatchAs) and pattern.pattern is None
        for part in ast.walk(pattern):
            if name := getattr(part, "name", None) or getattr(part, "rest", None):
                m.put((m.scope, name), subject if whole else m.opaque(subject))
        return whole or m.unknown_flag(subject)

    def run(cases: list[ast.match_case]) -> None:
        if cases:
            test = t.all_of(matches(cases[0].pattern), condition(m, cases[0].guard) if cases[0].guard else True)
            m.split(rewriting.without_branches(test), lambda: execute(m, cases[0].body), lambda: run(cases[1:]))

    run(node.cases)


def _define(m: Interpreter, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
    function = m.scope.function
    if function.qualname == "<module>":
        return  # The globals know these.
    qualname = f"{function.qualname}.{node.name}"
    value = (
        Class(node, function.source, qualname, m.scope)
        if isinstance(node, ast.ClassDef)
        else calls.define(m, node, qualname)
    )
    m.put((m.scope, node.name), value)


def _import(m: Interpreter, node: ast.Import | ast.ImportFrom) -> None:
    source, m.doubt = m.scope.function.source, max(m.doubt, Doubt.MAY_RAISE)
    for name, target in source.imports(node) if m.scope.function.qualname != "<module>" else ():
        m.put((m.scope, name), m.globals.imported(target.dotted, source.roots))


def _delete(m: Interpreter, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Subscript):
            m.each_of([evaluate(m, target.value), evaluate(m, target.slice)], lambda pair: containers.remove(m, *pair))
        elif isinstance(target, ast.Attribute):
            assign(m, target, m.opaque())


_HANDLERS: dict[type, Callable[[Interpreter, Any], None]] = {
    ast.Assign: _assign,
    ast.AnnAssign: _assign,
    ast.AugAssign: _augment,
    ast.Expr: _expression,
    ast.If: _if,
    ast.Return: _return,
    ast.Raise: _raise,
    ast.Assert: _assert,
    ast.With: _with,
    ast.AsyncWith: _with,
    ast.Try: handlers.execute_try,
    ast.TryStar: handlers.execute_try,
    ast.Match: _match,
    ast.For: loops.for_loop,
    ast.AsyncFor: loops.for_loop,
    ast.While: loops.while_loop,
    ast.Break: loops.jump,
    ast.Continue: loops.jump,
    ast.FunctionDef: _define,
    ast.AsyncFunctionDef: _define,
    ast.ClassDef: _define,
    ast.Import: _import,
    ast.ImportFrom: _import,
    ast.Delete: _delete,
}
