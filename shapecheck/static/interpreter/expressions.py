"""Evaluates expressions."""

import ast
from collections.abc import Callable
from typing import Any

from shapecheck.static.interpreter import calls, comprehensions, containers, objects, operations
from shapecheck.static.interpreter.containers import is_key
from shapecheck.static.interpreter.interpreter import Doubt, Interpreter, Unmodelled
from shapecheck.static.interpreter.records import Branch
from shapecheck.static.source.syntax import descendants, summary_of
from shapecheck.static.symbolic import rewriting, sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Function, Scope
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Bool, Term
from shapecheck.static.symbolic.values import (
    ABSENT,
    Answer,
    Opaque,
    Rows,
    Slice,
    Super,
    Tensor,
    Value,
    options_of,
)


def evaluate(m: Interpreter, node: ast.expr) -> Value:
    m.steps += 1
    handler = _HANDLERS.get(type(node))
    value = handler(m, node) if handler else m.opaque()
    if m.catching:
        m.doubt = max(m.doubt, *map(_doubt_about, options_of(m.contents(value))))
    return value


def _doubt_about(value: Value) -> Doubt:
    """Only for plain Python do the models state every way in which an operation fails."""
    if isinstance(value, Opaque) and (value.dotted or value.cls):
        return Doubt.NONE if (value.dotted or "").startswith("builtins.") else Doubt.MAY_RAISE
    if isinstance(value, Opaque):
        return Doubt.MAY_RAISE if value.sources >= t.OUTSIDE else Doubt.LOST
    parts = (
        (value.length, value.item) if isinstance(value, Seq) else value.shape if isinstance(value, Tensor) else value
    )
    if any(map(t.is_lost, t.inputs(t.symbols(*parts if isinstance(parts, tuple) else [parts])))):
        return Doubt.LOST
    return Doubt.MAY_RAISE if isinstance(value, Tensor) or not t.is_known(value) else Doubt.NONE


def evaluate_optional(m: Interpreter, node: ast.expr | None) -> Value:
    return None if node is None else evaluate(m, node)


def condition(m: Interpreter, node: ast.expr) -> Bool:
    """The truth of a test. `a and b` is a condition here, not a choice between values."""
    if isinstance(node, ast.BoolOp):
        return _junction(m, isinstance(node.op, ast.And), node.values)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return t.negate(condition(m, node.operand))
    return m.truth(evaluate(m, node))


def _junction(m: Interpreter, is_and: bool, parts: list[ast.expr]) -> Bool:
    first = condition(m, parts[0])
    if len(parts) == 1:
        return first
    go_on = first if is_and else t.negate(first)
    rest: list[Bool] = []
    m.split(rewriting.without_branches(go_on), lambda: rest.append(_junction(m, is_and, parts[1:])), lambda: None)
    if not rest:
        return not is_and
    return rest[0] if m.decide(go_on) else t.all_of(first, rest[0]) if is_and else t.any_of(first, rest[0])


def fork(m: Interpreter, test: ast.expr, yes: Callable[[], Value], no: Callable[[], Value]) -> Value:
    truth = condition(m, test)
    if m.in_contract is None:
        truth = rewriting.without_branches(truth)
        if type(truth) is Term and not m.silent:
            m.records.branches.append(Branch(truth, test, m.site(m.frames[-1], test), m.path))
    return m.split(truth, yes, no)


def _name(m: Interpreter, node: ast.Name) -> Value:
    frame: Scope | None = m.scope
    while frame is not None:
        if (value := m.get((frame, node.id))) is not ABSENT:
            return m.current(value)
        frame = frame.parent
    function = m.scope.function
    if (value := m.get((function.source, node.id))) is not ABSENT:
        return m.each(value, lambda held: m.globals.lookup(function, node.id) if held is ABSENT else m.current(held))
    found = summary_of(function.node)
    if function.qualname != "<module>" and node.id in found.assigned and node.id not in found.globals:
        return Opaque(node.id)
    return m.current(m.globals.lookup(function, node.id))


def _listed(m: Interpreter, nodes: list[ast.expr], are_arguments: bool = False) -> Value:
    """A tuple, or a `Seq` or something opaque if a starred part has no known length."""
    parts = [(isinstance(n, ast.Starred), evaluate(m, n.value if isinstance(n, ast.Starred) else n)) for n in nodes]
    if not any(starred for starred, _ in parts):
        return tuple(value if are_arguments else m.keep(value) for _, value in parts)

    def combine(values: list[Value]) -> Value:
        found = [containers.rows(m, v) if starred else (v,) for (starred, _), v in zip(parts, values, strict=True)]
        if all(isinstance(part, tuple) for part in found):
            return tuple(item for part in found if isinstance(part, tuple) for item in part)
        try:
            joined = sequences.of(())
            for part, value in zip(found, values, strict=True):
                if isinstance(part, Rows) and not isinstance(m.contents(value), Seq):
                    raise Unmodelled
                joined = joined.join(m.sequence(part if isinstance(part, tuple) else value))
        except Unmodelled:
            return m.opaque(*values, kind="list")
        return joined

    return m.each_of([value for _, value in parts], combine)


def _dict(m: Interpreter, node: ast.Dict) -> Value:
    table: Value = {}
    for key_node, value_node in zip(node.keys, node.values, strict=True):
        key, value = evaluate_optional(m, key_node), evaluate(m, value_node)
        more = m.contents(value) if key_node is None else {key: value} if is_key(key) else None
        table = operations.updated(m, table, more) if isinstance(table, dict) and isinstance(more, dict) else None
    return m.box(m.opaque(kind="other") if table is None else table, "dict")


def _boolean(m: Interpreter, node: ast.BoolOp, first: int = 0) -> Value:
    if all(isinstance(part, ast.Compare) for part in node.values):
        return condition(m, node)
    value = evaluate(m, node.values[first])
    if first == len(node.values) - 1:
        return value
    truth, is_and = m.truth(value), isinstance(node.op, ast.And)
    go_on = rewriting.without_branches(truth if is_and else t.negate(truth))
    return m.split(
        go_on, lambda: _boolean(m, node, first + 1), lambda: not is_and if t.is_bool(value) else m.settle(value)
    )


def _compare(m: Interpreter, node: ast.Compare) -> Value:
    def chain(left: Value, at: int) -> Value:
        right = evaluate(m, node.comparators[at])
        result = operations.compare(m, node.ops[at], left, right)
        if at == len(node.ops) - 1:
            return result
        first, rest = m.truth(result), list[Value]()
        m.split(rewriting.without_branches(first), lambda: rest.append(chain(right, at + 1)), lambda: None)
        return bool(rest) and t.all_of(first, m.truth(rest[0]))

    return chain(evaluate(m, node.left), 0)


def _unary(m: Interpreter, node: ast.UnaryOp) -> Value:
    if isinstance(node.op, ast.Not):
        return condition(m, node)
    value = evaluate(m, node.operand)
    if isinstance(node.op, ast.Invert):
        return m.pure(value, lambda x: m.tensor(x).fresh() if operations.is_array(x) else m.opaque(x))
    return operations.binary(m, "sub" if isinstance(node.op, ast.USub) else "add", 0, value)


def _binary(m: Interpreter, node: ast.BinOp) -> Value:
    left, right = evaluate(m, node.left), evaluate(m, node.right)
    m.at(node)
    return operations.binary(m, operations.OPERATORS[type(node.op)], left, right)


def _subscript(m: Interpreter, node: ast.Subscript) -> Value:
    value, index = evaluate(m, node.value), evaluate(m, node.slice)
    m.at(node)
    return containers.subscript(m, value, index)


def _text(m: Interpreter, node: ast.JoinedStr) -> Value:
    plain = all(
        not isinstance(p, ast.FormattedValue) or (p.format_spec is None and p.conversion < 0) for p in node.values
    )
    parts = [evaluate(m, p.value if isinstance(p, ast.FormattedValue) else p) for p in node.values]
    if plain and all(type(part) in (str, int) for part in parts):
        return "".join(map(str, parts))[:4096]
    return m.opaque(kind="other", never_none=True)


def _launch_of(m: Interpreter, node: ast.Subscript) -> Value:
    """`kernel[grid]`, for a Triton kernel that has a contract."""
    if not all(isinstance(part, ast.Name | ast.Attribute) for part in descendants(node.value)):
        return None
    kernel = evaluate(m, node.value)
    if not (name := m.globals.contract_of(kernel)):
        return None
    grid = m.contents(evaluate(m, node.slice))
    grid = (*grid, 1, 1)[:3] if isinstance(grid, tuple) else (m.opaque(grid), m.opaque(grid), m.opaque(grid))
    takes = {parameter.arg for parameter in kernel.parameters} if isinstance(kernel, Function) else None

    def launch(*args: Value, **kwargs: Value) -> Value:
        given = {key: value for key, value in kwargs.items() if not takes or key in takes or not key.isidentifier()}
        m.call_kernel(name, list(args), given | {"@grid": grid})
        m.escape((*args, *kwargs.values()))
        return m.opaque()

    return Answer(launch)


def _call(m: Interpreter, node: ast.Call) -> Value:
    function = m.frames[-1].function
    if isinstance(node.func, ast.Name) and node.func.id == "super" and function.owner and function.positional:
        return Super(m.get((m.frames[-1], function.positional[0])), function.owner)
    if isinstance(node.func, ast.Attribute):
        receiver = evaluate(m, node.func.value)
        with m.changed(calling=True):
            callee = objects.attribute(m, receiver, node.func.attr)
    elif isinstance(node.func, ast.Subscript) and (launch := _launch_of(m, node.func)):
        callee = launch
    else:
        callee = evaluate(m, node.func)
    if m.on_require is not None and getattr(callee, "dotted", None) == "shapecheck.require":
        return m.on_require(node)
    args = _listed(m, node.args, are_arguments=True)
    keywords = [(keyword.arg, evaluate(m, keyword.value)) for keyword in node.keywords]
    spread = [value for name, value in keywords if name is None]

    def apply(values: list[Value]) -> Value:
        positional, *tables = values
        kwargs = {name: value for name, value in keywords if name is not None}
        for table in tables:
            kwargs |= table if isinstance(table, dict) else {"**": table}
        if not isinstance(positional, tuple):
            positional, kwargs["*"] = (), positional
        m.at(node)
        return calls.call(m, callee, list(positional), kwargs)

    if not spread:
        return m.each(args, lambda positional: apply([positional]))
    return m.each_of([args, *spread], lambda values: m.each_of([values[0], *map(m.contents, values[1:])], apply))


def _lambda(m: Interpreter, node: ast.Lambda) -> Value:
    return calls.define(m, node, m.scope.function.qualname)


def _named(m: Interpreter, node: ast.NamedExpr) -> Value:
    value = m.keep(evaluate(m, node.value))
    m.put((m.frames[-1], node.target.id), value)
    return value


def _slice(m: Interpreter, node: ast.Slice) -> Value:
    return Slice(*(evaluate_optional(m, part) for part in (node.lower, node.upper, node.step)))


_HANDLERS: dict[type, Callable[[Interpreter, Any], Value]] = {
    ast.Constant: lambda m, node: m.opaque() if isinstance(node.value, complex) else node.value,
    ast.Name: _name,
    ast.Attribute: lambda m, node: objects.attribute(m, evaluate(m, node.value), node.attr),
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.Tuple: lambda m, node: _listed(m, node.elts),
    ast.List: lambda m, node: m.box(_listed(m, node.elts)),
    ast.Set: lambda m, node: containers.set_of(m, _listed(m, node.elts)),
    ast.Dict: _dict,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: lambda m, node: fork(m, node.test, lambda: evaluate(m, node.body), lambda: evaluate(m, node.orelse)),
    ast.JoinedStr: _text,
    ast.Call: _call,
    ast.Lambda: _lambda,
    ast.NamedExpr: _named,
    ast.Await: lambda m, node: evaluate(m, node.value),
    ast.Yield: lambda m, node: m.opaque(evaluate_optional(m, node.value)),
    ast.YieldFrom: lambda m, node: m.opaque(evaluate(m, node.value)),
    **dict.fromkeys([ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp], comprehensions.evaluate),
}
