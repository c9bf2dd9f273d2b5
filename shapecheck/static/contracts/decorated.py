"""Functions and dataclasses that declare a contract: their calls, and their bodies."""

import ast
import contextlib
import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from shapecheck.core.base.rules import Rule
from shapecheck.core.specs import specs
from shapecheck.core.specs.specs import ANYTHING, Spec
from shapecheck.static.contracts import annotations
from shapecheck.static.contracts.annotations import library_of
from shapecheck.static.contracts.axes import Axes
from shapecheck.static.contracts.declared import Declared, constructor_of, declared_by, with_arrays
from shapecheck.static.contracts.generation import Generator, is_generated
from shapecheck.static.contracts.matching import Matcher
from shapecheck.static.contracts.site import CallSite, scope_for, truth_of
from shapecheck.static.interpreter import calls, objects
from shapecheck.static.interpreter.interpreter import Doubt, Interpreter, Unmodelled
from shapecheck.static.interpreter.state import Assumption, PathEnded
from shapecheck.static.source.syntax import summary_of
from shapecheck.static.symbolic import rewriting
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class, Function
from shapecheck.static.symbolic.values import ABSENT, Box, Opaque, Tensor, Value, options_of

# The steps for the body of a function that is also checked on its own.
CALLEE_BUDGET = 12_000


def match_arguments(site: CallSite, axes: Axes, wanted: Mapping[str, Spec], binds_counts: bool = True) -> None:
    matcher, bound = Matcher(site.m, axes, site), axes.arguments
    for name in [name for name in bound if name in axes.shared and binds_counts]:
        if t.is_int(bound[name]) or specs.is_int(wanted.get(name, ANYTHING)):
            matcher.count(name, bound[name], name, name)
    for name, spec in wanted.items():
        matcher.match(spec, bound[name], name)
    axes.finish()


def _scope(axes: Axes, values: dict[str, Value]) -> AbstractContextManager[None]:
    unbound = {axis.lstrip("*"): Opaque(axis) for axis in axes.shared}
    sizes = {key.lstrip("*"): size for key, size in sorted(axes.sizes.items()) if ":" not in key}
    return axes.m.changed(scope=scope_for(axes.m, axes.function, unbound | sizes | values), strict=False)


def _check_rules(site: CallSite, rules: dict[str, ast.expr], axes: Axes, values: dict[str, Value]) -> None:
    origins = {key: origin for key, origin in axes.origins.items() if key not in values}
    node = site.m.frames[-1].node
    with _scope(axes, values):
        for text, tree in rules.items():
            site.rule(Rule(text, ""), tree, origins)
    site.m.frames[-1].node = node


def _assume_rules(m: Interpreter, rules: dict[str, ast.expr], axes: Axes, values: dict[str, Value]) -> None:
    node = m.frames[-1].node
    with _scope(axes, values), m.changed(silent=True):
        for tree in rules.values():
            holds = truth_of(m, tree)
            for part in t.conjuncts(holds) if isinstance(holds, t.Term) else [holds]:
                # A rule that is not understood may rule out any input that it mentions, as a branch on it would.
                if any(s.kind == "unknown" and t.admitted(s.sources) for s in t.inputs(t.symbols(part))):
                    m.demand(rewriting.without_branches(part))
                else:
                    m.assume(part)
                    m.learn(rewriting.without_branches(part))
    m.frames[-1].node = node


def _check_call(
    m: Interpreter, function: Function, declared: Declared, bound: dict[str, Value]
) -> tuple[Axes, list[Assumption]]:
    """Gives the axes, and what holds if the call goes ahead."""
    found, sites = [], []

    def check(values: list[Value]) -> None:
        chosen = dict(zip(bound, values, strict=True))
        site = CallSite(m, function.dotted, chosen, is_enforced=declared.is_enforced)
        sites.append(site)
        for reason in declared.unread:
            site.unchecked(reason)
        with m.tentatively(), m.changed(in_contract=len(m.path)):
            axes = Axes(m, function, declared.shared, chosen)
            match_arguments(site, axes, declared.specs, declared.is_contract)
            found.append(axes)
            _check_rules(site, declared.rules, axes, chosen)

    if not m.silent and not m.errors_only:
        m.records.calls[m.sites()[-1]] = function.dotted
    m.doubt = max(m.doubt, Doubt.MAY_RAISE)
    m.each_of(list(bound.values()), check, 8, keeps_rest=True)
    only = found[0] if len(found) == 1 else None
    met = [(o.path, t.implies(o.guard, o.condition)) for site in sites for o in site.siblings if declared.is_enforced]
    return Axes(m, function, declared.shared, bound, only.sizes if only else {}, only.origins if only else {}), met


def _check_result(declared: Declared, axes: Axes, result: Value) -> None:
    def check(option: Value) -> None:
        values = axes.arguments | {"result": option}
        site, own = CallSite(m, "", values, is_enforced=declared.is_enforced), axes.copy()
        with m.tentatively(), m.changed(in_contract=len(m.path)):
            Matcher(m, own, site).match(declared.result, option, "result")
            own.finish()
            _check_rules(site, declared.ensures, own, values)

    (m := axes.m).each(result, check)


def _check_variable(axes: Axes, node: ast.AnnAssign, value: Value) -> None:
    """Nothing enforces the annotation of a variable."""
    m, name = axes.m, ast.unparse(node.target)
    if with_arrays(spec := annotations.spec_of(m, axes.function, node.annotation)):
        m.at(node)
        site, own = CallSite(m, "", {name: value}, is_enforced=False), axes.copy()
        with m.tentatively(), m.changed(in_contract=len(m.path)):
            Matcher(m, own, site).match(spec, value, name)
            own.finish()


def _has_known_shapes(value: Value) -> bool:
    if isinstance(value, Tensor):
        return isinstance(value.shape, tuple) and not any(map(t.is_lost, t.inputs(t.symbols(*value.shape))))
    if isinstance(value, tuple):
        return all(map(_has_known_shapes, value))
    return not isinstance(value, Opaque) and all(map(_has_known_shapes, set(options_of(value)) - {value}))


def call(m: Interpreter, function: Function, bound: dict[str, Value]) -> Value:
    """The body is also checked on its own. Where it does not show what the result is, its declaration does."""
    if m.in_contract is not None or (declared := declared_by(m, function)) is None:
        return calls.step_into(m, function, bound)
    axes, met = _check_call(m, function, declared, bound)
    result: Value = ABSENT
    is_refused = any(path == m.path and condition is False for path, condition in met)
    is_shown = any(isinstance(value, Tensor) and _has_known_shapes(value) for value in bound.values())
    is_silent = m.silent or (declared.is_contract and not is_shown and declared.budget is None)
    options: dict[str, object] = {
        "silent": is_silent,
        "errors_only": m.errors_only or declared.budget is None,
        "strict": False,
    }
    options |= {"assumed": [*m.assumed, *(pair for pair in met if pair[1] is not True)]}
    with contextlib.suppress(Unmodelled), m.changed(**options, memory_budget=declared.budget):
        on_return = None if is_silent or _is_stub(function) else functools.partial(_check_result, declared, axes)
        if not is_refused:
            result = calls.step_into(m, function, bound, on_return, CALLEE_BUDGET)
    if result is ABSENT:
        changed = [value for name, value in bound.items() if summary_of(function.node).may_change(name)]
        m.escape(tuple(value for value in changed if isinstance(value, Box | Opaque)))
    elif not specs.has_arrays(declared.result):
        return result
    if result is ABSENT or _is_stub(function) or not _has_known_shapes(result):
        label = f"{function.qualname}(...)"
        result = Generator(
            m, axes, "unknown", None, t.OUTSIDE if is_refused else m.sources_of(*bound.values()) & t.OUTSIDE
        ).make(declared.result, label)
    else:
        with m.tentatively(), m.changed(in_contract=len(m.path), silent=True):
            Matcher(m, axes, CallSite(m, "", {})).match(declared.result, result, "result")
    axes.finish()
    _assume_rules(m, declared.ensures, axes, bound | {"result": result})
    return result


def check_construction(m: Interpreter, cls: Class, instance: Opaque) -> None:
    declared, fields = declared_by(m, cls), objects.fields_of(m, cls)
    if declared is not None and fields is not None and m.in_contract is None:
        values = {name: objects.attribute(m, instance, name) for name in fields}
        _check_call(m, constructor_of(m, cls), declared, {"self": instance, **values})


def batch_ranks(declared: Declared) -> list[int | None]:
    """The numbers of axes that `...` and `*batch` are tried with. A proof needs the run where it is unknown."""
    parts = list(declared.specs.values())
    for part in parts:
        parts += [inner for inner in part.parts() if inner not in parts]
    has_batch = any(isinstance(part, specs.Array) and part.star is not None for part in parts)
    return [1, 2, None] if has_batch and declared.admits_any_size else [None]


def check_body(
    m: Interpreter, function: Function, declared: Declared, bound: dict[str, Value], batch_rank: int | None
) -> None:
    """Run the body on every input that it declares. `bound` has unknown values for the parameters."""
    axes = Axes(m, function, declared.shared, bound)
    generator = Generator(m, axes, "admitted" if declared.admits_any_size else "unknown", batch_rank, t.OUTSIDE, True)
    for name in declared.counts:
        if specs.is_int(wanted := declared.specs.get(name, ANYTHING)) or not is_generated(wanted):
            bound[name] = axes.sizes[name] = generator.size(name)
            axes.origins[name] = (name, name)
    for name in [parameter.arg for parameter in function.parameters if parameter.arg in declared.specs]:
        wanted = declared.specs[name]
        is_made = is_generated(wanted) or (isinstance(wanted, specs.Instance) and library_of(wanted.kind))
        if is_made and (name not in axes.sizes or specs.has_arrays(wanted)):
            bound[name] = generator.make(wanted, name)
    axes.finish()
    budget = declared.budget or m.memory_budget
    with contextlib.suppress(PathEnded), m.changed(strict=True, memory_budget=budget, admits_all=declared.is_enforced):
        _assume_rules(m, declared.rules, axes, bound)
        if declared.unread:  # Nothing says which inputs such a rule admits.
            m.demand(m.unknown_flag(*bound.values()))
        if not _is_stub(function):
            on_return = functools.partial(_check_result, declared, axes)
            calls.run(m, function, bound, on_return, functools.partial(_check_variable, axes))


def _is_stub(function: Function) -> bool:
    body: Any = function.node.body
    return all(
        isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        for node in body
    )
