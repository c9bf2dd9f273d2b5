"""Calls: into the source, to contracts and models, or to code that cannot be seen."""

import ast
import re
from collections.abc import Callable
from typing import cast

from shapecheck.core.contracts.callees import LIBRARIES
from shapecheck.static.interpreter import declared_classes, effects, handlers, objects
from shapecheck.static.interpreter.globals import is_pure
from shapecheck.static.interpreter.interpreter import GRAPH, Doubt, Exhausted, Interpreter, Unmodelled, last_name
from shapecheck.static.interpreter.state import Frame, PathEnded
from shapecheck.static.source.index import Import
from shapecheck.static.source.syntax import descendants, name_of, summary_of
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class, Function
from shapecheck.static.symbolic.terms import Tag, Term
from shapecheck.static.symbolic.values import (
    ABSENT,
    Answer,
    Box,
    Method,
    Opaque,
    Partial,
    Super,
    Tensor,
    Value,
    holds_integers,
    is_constant,
    options_of,
)

MAX_CALL_DEPTH = 12

_TRANSPARENT = "staticmethod classmethod property cached_property override final no_grad inference_mode compile disable"
_TRANSPARENT += " cache lru_cache wraps contract contract_for jaxtyped beartype dict setter no_type_check typechecked"
_RESIZING = frozenset("append extend insert pop remove clear add update setdefault popitem discard appendleft".split())
RESHAPING = frozenset("unsqueeze_ squeeze_ transpose_ t_ resize_ resize_as_ set_ as_strided_ swapaxes_ resize".split())
_IGNORED = frozenset("print debug info warning error exception warn warning_once info_once format".split())
_VETTING = re.compile(r"^_*(assert|check|ensure|validate|verify)($|_|[A-Z])")


def call(m: Interpreter, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
    """In `kwargs`, `*` and `**` hold arguments that could not be spread."""

    def apply(option: Value) -> Value:
        try:
            return _call(m, option, args, kwargs)
        except Unmodelled:
            return _unknown_call(m, option, args, kwargs)

    return m.each(callee, apply)


def _call(m: Interpreter, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
    if m.answers and (answer := m.answers.get(last_name(callee))) and (result := answer(*args, **kwargs)) is not None:
        return result
    if isinstance(callee, Answer):
        return callee.give(*args, **kwargs)
    if isinstance(callee, Partial):
        return call(m, callee.callee, [*callee.args, *args], callee.kwargs | kwargs)
    if isinstance(callee, Class):
        if "*" in kwargs:
            raise Unmodelled
        return objects.construct(m, callee, args, kwargs)
    if isinstance(callee, Method):
        return m.call_method(callee.receiver, callee.name, args, kwargs)
    if callee is None:
        raise PathEnded
    dotted = getattr(callee, "dotted", None)
    if m.in_contract is None and (name := m.globals.contract_of(callee) or m.globals.contract_written_by(callee)):
        m.doubt = max(m.doubt, Doubt.MAY_RAISE)
        return m.call_kernel(name, args, kwargs)
    if isinstance(callee, Function):
        return m.call_source(callee, bind(m, callee, args, kwargs))
    if dotted is not None and dotted.rpartition(".")[2] in m.globals.reach.kernels and m.globals.has_methods(dotted):
        instance = m.opaque(*args, *kwargs.values(), kind="other", never_none=True, instance_of=dotted)
        if m.globals.contracted(f"{dotted}.__init__"):
            call(m, m.globals.external(f"{dotted}.__init__"), [instance, *args], kwargs)
        return instance
    if dotted is not None:
        if (capturing := m.globals.reach.capture_calls.get(dotted.rpartition(".")[2])) is not None:
            m.put(GRAPH, capturing)
        return m.call_model(dotted, args, kwargs)
    held_in = callee.attribute_of if isinstance(callee, Opaque) and m.in_contract is None else None
    if held_in and (name := declared_classes.kernel_in(m.globals, held_in[1], m.frames[-1].function.source)):
        return m.call_kernel(name, args, kwargs)
    if method := m.special(callee, "__call__") or m.special(callee, "forward"):
        return call(m, method, args, kwargs)
    raise Unmodelled


def _unknown_call(m: Interpreter, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
    receiver, name = (callee.receiver, callee.name) if isinstance(callee, Method) else (None, "")
    if isinstance(callee, Opaque):
        receiver, name = callee.attribute_of or (None, (callee.dotted or "").rpartition(".")[2])
    if name == "register_buffer" and len(args) >= 2 and isinstance(args[0], str):
        return m.call_model(f"{objects.MODULE}.{name}", [receiver, *args[:2]], {})
    given = (*args, *kwargs.values())
    result = m.opaque(receiver, callee, *given)
    if isinstance(callee, Function | Class) and _reads_the_outside(callee):
        result.sources |= t.OUTSIDE
    if all(is_constant(value) or isinstance(value, Opaque | Term) for value in given):
        result.call = ((receiver, name) if isinstance(callee, Method) else callee, *kwargs, *given)
    if m.on_leave is not None and (
        _may_state_rules(m, callee) or any(isinstance(v, Function | Partial) for v in given)
    ):
        m.on_leave(f"{result.name} cannot be followed, and may state rules")
    if name in _IGNORED or m.in_contract is not None:
        return result
    if _VETTING.search(name) and t.admitted(m.sources_of(*given)):  # Only some inputs may get past it.
        m.demand(m.unknown_flag(*given))
    dotted = getattr(callee, "dotted", None) or ""
    is_library = dotted.startswith(("torch.", "numpy.", "math.", "builtins."))
    if isinstance(receiver, Tensor) or (is_library and not dotted.startswith(("torch.ops", "torch.distributed"))):
        is_in_place = name.endswith("_") or name in ("fill", "sort", "copyto")
        m.escape((kwargs.get("out"), (receiver, *args[:1]) if is_in_place else ()))
        is_given = name in ("setattr", "delattr", "next", "exec", "eval", "vars", "shuffle")
        options = [option for value in given for option in options_of(value)]
        m.escape(tuple(v for v in options if is_given or isinstance(v, Method | Function | Partial)))
        result.may_be = tuple(value for value in options if isinstance(value, Box | tuple) and _holds_objects(m, value))
        return result
    if isinstance(receiver, Opaque) and name in RESHAPING:
        effects.reshaped(m, receiver)
    elif isinstance(receiver, Opaque) and name in _RESIZING and receiver.cls is None:
        effects.resized(m, receiver)
    elif not isinstance(receiver, Super):
        m.escape(receiver)
    if isinstance(callee, Function | Class) and not RESHAPING.isdisjoint(summary_of(callee.node).called):
        for tensor in [value for value in given if isinstance(value, Tensor)]:
            effects.reshaped(m, tensor)
    m.escape((*given, callee if isinstance(callee, Function) else None, *getattr(callee, "may_be", ())))
    return result


def _reads_the_outside(callee: Function | Class) -> bool:
    """As far as its own text shows."""
    found = (binding for name in summary_of(callee.node).names for binding in callee.source.bindings.get(name, ()))
    return any(not is_pure(each.dotted) if isinstance(each, Import) else each is not callee.node for each in found)


def _holds_objects(m: Interpreter, container: Value) -> bool:
    return not holds_integers(m.contents(container))


def _may_state_rules(m: Interpreter, callee: Value) -> bool:
    """A method of an unknown object may, if it is called for its effect alone."""
    if dotted := isinstance(callee, Opaque) and callee.dotted:
        return dotted.partition(".")[0] not in LIBRARIES and not dotted.startswith("shapecheck.vocabulary.")
    if isinstance(callee, Opaque) and callee.attribute_of:
        frame = m.frames[-1]
        return any(isinstance(node, ast.Expr) and node.value is frame.node for node in descendants(frame.function.node))
    return not isinstance(callee, Method)


def define(m: Interpreter, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, qualname: str) -> Function:
    outer = m.scope.function
    function = Function(node, outer.source, qualname, m.scope, None, outer.imported)
    function.defaults = {name: m.evaluate(default) for name, default in function.default_nodes.items()}
    return function


def default_of(m: Interpreter, function: Function, name: str) -> Value:
    if name not in function.defaults and name in function.default_nodes:
        function.defaults[name] = m.globals.evaluate(
            function.default_nodes[name], function.source, imported=function.imported
        )
    return cast(Value, function.defaults.get(name, ABSENT))


def bind(m: Interpreter, function: Function, args: list[Value], kwargs: dict[str, Value]) -> dict[str, Value]:
    """The value of each parameter. Keywords that it does not take are left out."""
    spec, positional = function.node.args, function.positional
    hidden = "*" in kwargs or "**" in kwargs
    if len(args) > len(positional) and not spec.vararg:
        raise Unmodelled
    bound, forwarded = dict(zip(positional, args, strict=False)), _known_entries(kwargs.get("**"))
    for parameter in function.parameters:
        name = parameter.arg
        if name not in bound:
            given = kwargs.get(name, forwarded.get((name,), ABSENT))
            default = (
                m.opaque(kwargs.get("*"), kwargs.get("**"))
                if hidden
                else default_of(m, function, name)
                if m.present(given) is not True
                else None
            )
            if given is ABSENT and default is ABSENT:
                raise Unmodelled
            bound[name] = m.pure(given, lambda option, default=default: default if option is ABSENT else option)  # type: ignore[misc]
    if spec.vararg:
        bound[spec.vararg.arg] = kwargs.get("*", tuple(args[len(positional) :]))
    if spec.kwarg:
        extra = {name: value for name, value in kwargs.items() if name not in bound and name != "*"}
        rest = Opaque(spec.kwarg.arg, m.sources_of(kwargs.get("**")), "other")
        rest.children.update({key: value for key, value in forwarded.items() if key[0] not in bound})
        bound[spec.kwarg.arg] = m.box(rest if "**" in kwargs else extra, "dict")
    return bound


def _known_entries(table: Value) -> dict[tuple[str], Value]:
    """What a convention has put among otherwise unknown keywords."""
    entries = table.children if isinstance(table, Opaque) else {}
    return {key: value for key, value in entries.items() if isinstance(key, tuple) and t.is_int(value)}


def unknown_arguments(m: Interpreter, function: Function, sources: frozenset[t.Symbol] = t.OUTSIDE) -> dict[str, Value]:
    spec = function.node.args
    bound = {p.arg: objects.annotated(m, p.arg, p.annotation, function.source, sources) for p in function.parameters}
    for symbol in t.symbols(*(value.number for value in bound.values())):
        symbol.tags.add(Tag.PARAMETER)
    return {**bound, **{rest.arg: Opaque(rest.arg, sources) for rest in (spec.vararg, spec.kwarg) if rest}}


def step_into(
    m: Interpreter,
    function: Function,
    bound: dict[str, Value],
    on_return: Callable[[Value], None] | None = None,
    budget: int | None = None,
) -> Value:
    """Without a `budget` of steps, only a function that leads to no check has one."""
    recursive = any(frame.function.node is function.node for frame in m.frames)
    if recursive or len(m.frames) >= MAX_CALL_DEPTH + 8 * (m.in_contract is not None) or not _can_follow(function):
        raise Unmodelled
    if budget is None and (
        m.in_contract is not None
        or m.strict
        or _continues_constructor(m, function, bound)
        or (not m.silent and m.globals.reach.leads_to_check(function.source, function.node))
    ):
        return run(m, function, bound)
    budget = budget or m.helper_budget
    if m.globals.too_costly.get(function.node, -1) >= budget:
        raise Unmodelled
    mark, outer_limit, assumed = m.mark(), m.limit, len(m.assumed)
    try:
        with m.changed(limit=min(outer_limit, m.steps + budget)):
            return run(m, function, bound, on_return)
    except Exhausted:
        if m.steps > outer_limit:
            raise
    m.globals.too_costly[function.node] = budget
    m.rewind(mark)
    del m.assumed[assumed:]
    raise Unmodelled


def _continues_constructor(m: Interpreter, function: Function, bound: dict[str, Value]) -> bool:
    """A base's `__init__` is a part of the constructor that calls it, and so has no budget of its own."""
    caller = m.frames[-1].function
    if not all(each.qualname.endswith(".__init__") and each.positional for each in (caller, function)):
        return False
    return bound[function.positional[0]] is m.get((m.frames[-1], caller.positional[0]))


def _can_follow(function: Function) -> bool:
    """Not a generator, a method that subclasses fill in, or a function that a decorator may have changed."""
    if isinstance(function.node, ast.Lambda):
        return True
    body = [
        node
        for node in function.node.body
        if not isinstance(getattr(node, "value", None), ast.Constant) or isinstance(node, ast.Return)
    ]
    is_stub = function.owner is not None and all(isinstance(node, ast.Pass | ast.Raise) for node in body)
    return (
        not is_stub
        and not summary_of(function.node).is_generator
        and all(name in _TRANSPARENT.split() or _holds_a_contract(function, name) for name in function.decorators)
    )


def _holds_a_contract(function: Function, name: str) -> bool:
    match function.source.bindings.get(name):
        case [ast.Assign(value=ast.Call(func))]:
            return name_of(func) in ("contract", "jaxtyped")
    return False


def run(
    m: Interpreter,
    function: Function,
    bound: dict[str, Value],
    on_return: Callable[[Value], None] | None = None,
    on_annotation: Callable[[ast.AnnAssign, Value], None] | None = None,
) -> Value:
    """Execute a function's body. `on_return` sees each returned value on its own path."""
    frame = Frame(function, m.mark(), function.closure, on_return=on_return, on_annotation=on_annotation)
    for name, value in bound.items():
        m.put((frame, name), m.keep(value))
    frame.start = m.mark()
    if not m.silent and not m.errors_only:
        m.records.entered[function.node] = function
    captures = not m.globals.reach.capture_calls.keys().isdisjoint(summary_of(function.node).called)
    m.frames.append(frame)
    try:
        autocast = m.autocast or "autocast" in function.decorators
        with m.changed(scope=frame, in_graph=m.in_graph or captures, autocast=autocast):
            if isinstance(function.node, ast.Lambda):
                m.at(function.node.body)
                leave(m, function.node, m.evaluate(function.node.body))
            else:
                m.execute(function.node.body)
                leave(m, function.node.body[-1] if function.node.body else function.node, None)
    except PathEnded:
        pass
    finally:
        m.frames.pop()
    return m.join(frame.start, frame.returns, others_raise=True)


def leave(m: Interpreter, node: ast.AST, value: Value) -> None:
    frame = m.frames[-1]
    handlers.run_finals(m, 0)
    if frame.on_return is not None:
        m.at(node)
        with m.tentatively(), m.changed(catching=False):
            frame.on_return(value)
    frame.returns.append(m.exit(frame.start, value))
    m.jumps += 1
    raise PathEnded
