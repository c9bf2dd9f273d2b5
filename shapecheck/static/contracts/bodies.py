"""Interprets the `contract_for` functions of a call."""

import ast
import contextlib
import functools
from collections.abc import Callable, Mapping

from shapecheck import vocabulary
from shapecheck.core.base.errors import ContractError, suggestion
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.functions import where_defined
from shapecheck.core.base.judgement import NO_ACCELERATOR
from shapecheck.core.base.rules import Rule
from shapecheck.core.base.source import require_arguments
from shapecheck.core.contracts.contract import NOT_KNOWN, UNKNOWN_ARGUMENT, Contract, misspelt
from shapecheck.core.messages.blame import Level
from shapecheck.static.contracts import annotations, decorated, methods
from shapecheck.static.contracts.axes import Axes
from shapecheck.static.contracts.running import run_contract
from shapecheck.static.contracts.site import CallSite, relates, truth_of
from shapecheck.static.interpreter import calls
from shapecheck.static.interpreter.expressions import evaluate
from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.interpreter.records import Concrete
from shapecheck.static.interpreter.state import Frame, PathEnded
from shapecheck.static.interpreter.statements import execute
from shapecheck.static.source.known import KnownContract
from shapecheck.static.source.syntax import summary_of
from shapecheck.static.symbolic import rewriting
from shapecheck.static.symbolic.definitions import Function
from shapecheck.static.symbolic.values import ABSENT, Opaque, Origin, Tensor, Value, alternatives

# A call's merged arguments are taken apart into this many cases. The contract sorts out what is left.
MAX_CASES = 2


def call(m: Interpreter, name: str, args: list[Value], kwargs: dict[str, Value]) -> Value:
    if m.silent:
        m.escape(args[0] if args and m.globals.has_methods(getattr(args[0], "instance_of", None) or "") else None)
        return m.opaque(*args, *kwargs.values())
    if not m.errors_only:
        m.records.calls[m.sites()[-1]] = name
    args, kwargs = list(map(m.settle, args)), {key: m.settle(value) for key, value in kwargs.items()}

    def apply(values: list[Value]) -> Value:
        named = {key: value for key, value in zip(kwargs, values[len(args) :], strict=True) if value is not ABSENT}
        results = [
            _apply(m, name, each, values[: len(args)], named) for each in m.globals.contracts.contracts_for(name)
        ]
        return results[0]

    with m.changed(strict=False):
        result = m.each_of([*args, *kwargs.values()], apply, 1 if m.in_graph else MAX_CASES, keeps_rest=True)
    for key in ("out", "output"):
        m.escape(kwargs.get(key))
    return result


def _by_name(function: Function, args: list[Value], kwargs: dict[str, Value]) -> dict[str, Value]:
    return dict(zip(function.positional, args, strict=False)) | {k: v for k, v in kwargs.items() if k.isidentifier()}


def _apply(m: Interpreter, name: str, contract: KnownContract, args: list[Value], kwargs: dict[str, Value]) -> Value:
    imported = contract if isinstance(contract, Contract) else None
    if isinstance(contract, Contract):
        function = m.globals.from_object(contract.function)
    else:
        function = m.globals.function(contract.node, contract.source, contract.qualname)
    if not isinstance(function, Function):
        CallSite(m, name, {}).unchecked("the contract's source cannot be read")
        return m.opaque()
    known = {parameter.arg for parameter in function.parameters}
    if "@grid" in kwargs:  # That of a Triton launch, which only a contract that asks for it gets.
        kwargs = {key.removeprefix("@"): value for key, value in kwargs.items() if key != "@grid" or "grid" in known}
    passed = _by_name(function, args, kwargs)
    site = CallSite(m, name, passed, is_kernel=True)
    foreign = [] if function.node.args.kwarg else sorted(passed.keys() - known)
    for keyword in foreign:
        if meant := contract.renamed.get(keyword):
            site.oblige(Rule(UNKNOWN_ARGUMENT, ""), False, functools.partial(_misspelt, site, keyword, meant), ())
        else:
            site.unchecked(NOT_KNOWN, f"argument {keyword}")
    try:
        bound = calls.bind(m, function, args, kwargs)
    except Unmodelled:
        site.unchecked("the arguments do not fit the contract's signature")
        m.escape(passed.get("self"))
        return m.opaque()
    result = interpret(m, site, function, bound, imported)
    if isinstance(result, Tensor) and result.is_plan:
        result.origin = Origin(name, bound, site.values)
    methods.remember(m, bound.get("self"), Origin(name, bound, site.values))
    # An argument that the contract does not know may ask for another kind of result.
    is_open = result is None or bool(foreign) or (imported is not None and imported.returns is not None)
    return m.opaque(*passed.values()) if is_open else result


def _misspelt(site: CallSite, keyword: str, meant: str, concrete: Concrete) -> Finding:
    return misspelt(site.op, keyword, meant, True, {keyword: concrete(site.values[keyword])})


def interpret(
    m: Interpreter, site: CallSite, function: Function, bound: dict[str, Value], imported: Contract | None
) -> Value:
    """Run a contract's body. What it assumes on the way ends with it."""
    depth = len(m.frames)

    def on_require(node: ast.Call) -> None:
        given = require_arguments(node)
        rule = evaluate(m, given["rule"]) if {"condition", "rule"} <= given.keys() else None
        m.each(rule, functools.partial(state, node, given))

    def state(node: ast.Call, given: dict[str, ast.expr], rule: Value) -> None:
        if not isinstance(rule, Rule):
            site.unchecked(f"the rule at {m.frames[-1].function.source.path.name}:{node.lineno} cannot be read")
            return
        if imported is None:
            holds = site.rule(rule, given["condition"], {}, _level_of(m.frames[depth:], node))
        elif _is_all_on_host(bound) and not summary_of(given["condition"]).called.isdisjoint(("on_device", "on_host")):
            site.unchecked(NO_ACCELERATOR, rule.name)  # The kernel may have a build for the CPU.
            return
        else:
            holds, place = truth_of(m, given["condition"]), m.site(m.frames[-1], node)
            used = [m.get((m.scope, name)) for name in summary_of(given["condition"]).names]
            confirm = functools.partial(run_contract, imported, site.values, rule, place)
            site.oblige(rule, holds, confirm, used, relates(given["condition"]))
        if "stop" in given and m.truth(evaluate(m, given["stop"])) is True:
            m.assume(holds)
            m.learn(rewriting.without_branches(holds))

    with m.tentatively(), m.changed(in_contract=len(m.path), on_require=on_require, on_leave=site.unchecked):
        declaration = imported.declaration if imported else annotations.declaration_of(m, function, arrays_only=True)
        decorated.match_arguments(site, Axes(m, function, declaration.shared, bound), declaration.specs)
        result = _detached(m, calls.run(m, function, bound))
        if len(m.path) > (m.in_contract or 0):
            site.unchecked("the contract may end early")
        return result
    site.unchecked("the contract ends early")
    return None


def _is_all_on_host(arguments: Mapping[str, Value]) -> bool:
    tensors = [x for x in arguments.values() if isinstance(x, Tensor) and x.library == "torch"]
    return len(tensors) > 1 and all(x.device == "cpu" for x in tensors)


def _level_of(frames: list[Frame], require: ast.Call) -> Level | None:
    """The way from a contract down to a `require`, by which its parameters are blamed."""
    level = None
    for frame, call in zip(frames, [*(frame.node for frame in frames[:-1]), require], strict=True):
        if not isinstance(frame.function.node, ast.FunctionDef) or not isinstance(call, ast.Call):
            return None
        level = Level(frame.function.node, call, level, vars(vocabulary), run=False)
    return level


def _detached(m: Interpreter, value: Value) -> Value:
    """A result that outlives the contract's memory."""
    options = [option for _, option in alternatives(value)]
    if len(options) > 1:
        return None
    if isinstance(value, tuple):
        return tuple(_detached(m, item) or Opaque("a result") for item in value)
    return value if isinstance(value, Tensor) else None


def postcondition(m: Interpreter, body: Callable[..., None], inputs: Mapping[str, Value], result: Value) -> None:
    """Hold a returned value to what a convention promises. The calls that it makes count as the function's own."""
    function = m.globals.from_object(body)
    if not isinstance(function, Function) or isinstance(function.node, ast.Lambda):
        CallSite(m, "", {}).unchecked("the postcondition's source cannot be read")
        return
    for name in set(function.positional[1:]) - inputs.keys():
        hint = suggestion(name, inputs)
        raise ContractError(f"{where_defined(body)}: the postcondition takes {name!r}, which is no input{hint}")
    bound = {function.positional[0]: result} | {name: inputs[name] for name in function.positional[1:]}
    if "require" in summary_of(function.node).called:
        interpret(m, CallSite(m, "", bound), function, bound, None)
        return
    frame = Frame(function, m.mark())
    for name, value in bound.items():
        m.put((frame, name), value)
    m.frames.append(frame)
    try:
        with m.changed(scope=frame), contextlib.suppress(PathEnded):
            execute(m, function.node.body)
    finally:
        m.frames.pop()
