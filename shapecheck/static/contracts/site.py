"""One call of a function that has a contract, and the obligations that it gives rise to."""

import ast
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shapecheck.core.base import expressions
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.judgement import REMAINING
from shapecheck.core.base.rules import Rule
from shapecheck.core.messages.blame import Level
from shapecheck.static.contracts.running import run_rule
from shapecheck.static.interpreter.expressions import condition, evaluate
from shapecheck.static.interpreter.interpreter import Interpreter, worded
from shapecheck.static.interpreter.records import Concrete, Confirm, Obligation
from shapecheck.static.interpreter.state import Frame, PathEnded
from shapecheck.static.source.syntax import descendants, summary_of
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Function, Module
from shapecheck.static.symbolic.terms import Bool
from shapecheck.static.symbolic.values import ABSENT, Opaque, Value, alternatives


class CallSite:
    """`arguments` are those that the call passes."""

    def __init__(
        self, m: Interpreter, op: str, arguments: dict[str, Value], is_kernel: bool = False, is_enforced: bool = True
    ) -> None:
        self.is_enforced = is_enforced
        self.m, self.op, self.is_kernel, self.sites = m, op, is_kernel, m.sites()
        self.values = {name: m.frozen(value) for name, value in arguments.items()}
        call = m.frames[-1].node
        given = [*call.args, *(keyword.value for keyword in call.keywords)] if isinstance(call, ast.Call) else []
        written = [node for node in given if isinstance(node, ast.Constant) and node.value is None]
        nones = [value for value in arguments.values() if any(option is None for _, option in alternatives(value))]
        self.has_computed_none = len(nones) > len(written)
        self.siblings: list[Obligation] = []
        self.given = tuple(t.negate(m.is_none(value)) for value in arguments.values() if isinstance(value, Opaque))

    def oblige(
        self, rule: Rule, holds: Bool, confirm: Confirm, used: Iterable[Value], is_relation: bool = True
    ) -> None:
        """`used` are the values that the condition names. torch's own functions follow autocast, and raise plainly."""
        if self.op.startswith("torch.nn.") and (self.m.forgiving or (self.m.autocast and "dtype" in rule.name)):
            self.unchecked("autocast or an except clause may mend the call", rule.name)
            return
        has_none = any(option is None for value in used for _, option in alternatives(value))
        more = {"op": self.op, "siblings": self.siblings, "is_kernel": self.is_kernel, "given": self.given}
        more["on_placeholder"] = self.has_computed_none and has_none
        self.siblings.append(
            self.m.oblige(rule, holds, self.values, confirm, sites=self.sites, is_relation=is_relation, **more)
        )

    def demand(self, holds: Bool, rule: Rule, text: str, blamed: tuple[str, ...], shown: dict[str, Value]) -> None:
        """A condition of an annotation."""
        rule = rule if self.is_enforced else replace(rule, level="warning")
        word = worded(rule, holds, text, {name: self.m.frozen(value) for name, value in shown.items()})

        def confirm(concrete: Concrete) -> Finding | None:
            found = word(concrete)
            return found and replace(found, parameters=tuple(name for name in self.values if name in blamed))

        self.oblige(rule, holds, confirm, shown.values())

    def rule(self, rule: Rule, tree: ast.expr, origins: dict[str, tuple[str, str]], level: Level | None = None) -> Bool:
        """A rule that exists only in source, over the names of the current scope. `level` is that of its `require`."""
        m, written = self.m, dict[str, ast.expr]()
        holds, runnable = truth_of(m, tree), _without_project_code(m, tree, written)
        names: dict[str, Value] = {}
        for name in expressions.free_names(runnable):
            with m.tentatively(), m.changed(silent=True):
                names[name] = m.frozen(evaluate(m, written.get(name) or expressions.load(name)))
        blamed = {origins[name][0] if name in origins else name for name in expressions.free_names(tree)}
        notes = {name: place for name, (_, place) in origins.items()}

        def spell(node: ast.expr) -> ast.expr:
            whole: ast.expr = expressions.replace_names(node, lambda name: written.get(name.id, name))
            return level.spell(whole, level.call.lineno) if level else whole

        def confirm(concrete: Concrete) -> Finding | None:
            if concrete(holds) or (clash := run_rule(runnable, names, spell, notes, concrete)) is None:
                return None
            if level:
                return level.finding(rule, tree, clash, {name: concrete(v) for name, v in self.values.items()})
            parameters = tuple([name for name in self.values if name in blamed] or self.values)
            message = "; ".join(filter(None, (clash, rule.reason)))
            return Finding(rule.name, rule.level, message, parameters, ast.unparse(tree), hint=rule.hint)

        self.oblige(rule, holds, confirm, names.values(), relates(tree))
        return holds

    def unchecked(self, reason: str, rule: str = REMAINING) -> None:
        self.m.leave_undecided(self.sites, rule, reason)


def _without_project_code(m: Interpreter, node: Any, written: dict[str, ast.expr]) -> Any:
    """Puts a name in the place of each member of a module and each call of a function, which are never run."""
    root = node.func if isinstance(node, ast.Call) else node
    while isinstance(root, ast.Attribute):
        root = root.value
    if isinstance(root, ast.Name) and root is not node and isinstance(evaluate(m, root), Module | Function):
        written[f"_sc_{len(written)}"] = node
        return expressions.load(f"_sc_{len(written) - 1}")
    if expressions.bound_by(node):
        return node
    return expressions.map_children(node, lambda child: _without_project_code(m, child, written))


def relates(tree: ast.expr) -> bool:
    """Whether a condition compares two things, as opposed to one thing with a literal."""
    if "relates" not in vars(tree):
        sides = [(node.left, *node.comparators) for node in descendants(tree) if isinstance(node, ast.Compare)]
        vars(tree)["relates"] = any(sum(bool(summary_of(side).names) for side in pair) > 1 for pair in sides)
    return bool(vars(tree)["relates"])


def truth_of(m: Interpreter, tree: ast.expr) -> Bool:
    """The truth of a rule. It is false where it raises, or where it reads past the end of a known list."""
    mark, assumed = m.mark(), len(m.assumed)
    try:
        with m.changed(catching=False):
            holds = condition(m, tree)
        needs = [
            t.implies(t.all_of(*path[len(mark.path) :]), part) for path, part in m.assumed[assumed:] if t.is_known(part)
        ]
        holds = t.all_of(holds, *m.path[len(mark.path) :], *needs)
    except PathEnded:
        holds = False
    m.rewind(mark)
    del m.assumed[assumed:]
    return holds


def scope_for(m: Interpreter, function: Function, names: dict[str, Value]) -> Frame:
    """A frame in which expressions see these names, and then the function's globals."""
    frame = Frame(m.globals.top_level(function.source, function.imported), m.mark(), function.closure)
    for name, value in names.items():
        if value is not ABSENT:
            m.put((frame, name), value)
    return frame
