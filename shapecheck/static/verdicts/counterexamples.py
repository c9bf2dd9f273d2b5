"""Chooses small numbers for a failure, and says which branches lead to it."""

import ast
from collections.abc import Sequence
from typing import Any

from shapecheck.core.messages.blame import negated
from shapecheck.static.interpreter.records import Branch, Obligation
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import SHORT
from shapecheck.static.symbolic.solver import Model, Solver, Undecided, closure, leaves_of, parts_of, sizes_in
from shapecheck.static.symbolic.terms import Bool, Tag, Term
from shapecheck.static.verdicts.concrete import terms_of
from shapecheck.static.verdicts.search import Failure, taking, true_branches

MAX_CONDITIONS = 6
_MAX_TRIES = 24


class _Wishes:
    """Adds to the conditions as many wishes as can be met, the earlier ones first."""

    def __init__(self, solver: Solver, conditions: list[Bool], mentioned: list[Any], is_exact: bool) -> None:
        self.solver, self.conditions, self.mentioned, self.tries = solver, list(conditions), mentioned, 0
        self.short, self.is_exact = True, is_exact
        self.model = solver.example(conditions, mentioned, True, is_exact)
        if self.model is None:
            self.short, self.model = False, solver.example(conditions, mentioned, False, is_exact)

    def grant(self, wishes: Sequence[Bool]) -> None:
        wishes = [wish for wish in wishes if isinstance(wish, Term)]
        if self.model is None or not wishes or self.tries >= _MAX_TRIES:
            return
        model: Model | None = self.model
        if not all(map(self.model.value, wishes)):
            self.tries += 1
            try:
                model = self.solver.example([*self.conditions, *wishes], self.mentioned, self.short, self.is_exact)
            except Undecided:
                model = None
        if model is not None:
            self.conditions, self.model = [*self.conditions, *wishes], model
        elif len(wishes) > 1:
            self.grant(wishes[: len(wishes) // 2])
            self.grant(wishes[len(wishes) // 2 :])


def _small(terms: list[Term], bound: int) -> list[Bool]:
    return [t.all_of(t.at_most(0, term), t.at_most(term, bound)) for term in terms]


def example_of(solver: Solver, obligation: Obligation, failure: Failure) -> Model | None:
    mentioned, wishes = terms_of(tuple(obligation.values.values()), 4)
    leaves = [leaf for leaf in leaves_of(*failure.conditions, *mentioned) if not leaf.is_bool]
    found = closure(t.symbols(*failure.conditions))
    admitted = [leaf for leaf in leaves if t.symbol_of(leaf).kind == "admitted"]
    own = [leaf for leaf in leaves_of(obligation.condition) if not leaf.is_bool and t.symbol_of(leaf).kind == "unknown"]
    # An unknown argument should look right to the other rules, so that the contract gets as far as this one.
    siblings = sorted((o for o in obligation.siblings if o is not obligation), key=lambda o: o.rule.level)
    others = [t.implies(o.guard, o.condition) for o in siblings]
    is_linear = not isinstance(failure.conditions[0], Term) or failure.conditions[0].is_linear
    for forced in ([], failure.fallback):
        chosen = _Wishes(solver, [*failure.conditions, *forced], mentioned, not is_linear)
        chosen.grant(
            [wish for leaf in admitted if Tag.MODEL in t.symbol_of(leaf).tags for wish in t.symbol_of(leaf).typical]
        )
        chosen.grant(wishes)
        for symbol in reversed([symbol for symbol in found if Tag.SETTING in symbol.tags]):
            chosen.grant(symbol.preferred)
        chosen.grant([wish for symbol in found for wish in symbol.preferred])
        for bound in (SHORT - 1, 8, 1024):
            chosen.grant(_small([leaf for leaf in admitted if Tag.MODEL not in t.symbol_of(leaf).tags], bound))
        chosen.grant([t.at_most(1, leaf) for leaf in own])
        chosen.grant([t.at_most(1, size) for size in sizes_in(leaves)])
        chosen.grant(others)
        chosen.grant(_small(own, 8))
        for bound in (128, 8):
            chosen.grant(_small(sizes_in(leaves), bound))
        if chosen.model is not None and failure.holds_for(chosen.model):
            return chosen.model
    return None


def inputs_of(obligation: Obligation, failure: Failure, model: Model) -> dict[str, Any]:
    """The admitted inputs that the rule depends on, by name."""
    used = set(closure(t.symbols(taking(failure.conditions[0], true_branches(failure.conditions[0], model)))))
    found = {t.symbol_of(term): value for term, value in model.variables.items()}
    named = sorted((symbol for symbol in found if symbol in used and symbol.kind == "admitted"), key=t.by_age)
    return {
        symbol.name: found[symbol] for symbol in named if not symbol.is_bool and symbol.name not in obligation.values
    }


def conditions_of(
    obligation: Obligation, failure: Failure, model: Model, branches: Sequence[Branch]
) -> list[tuple[Branch, bool]]:
    """The branches taken that decide the rule's values, and then the last of those that lead to the call."""
    deciding, leading = t.symbols(*failure.choices), t.symbols(*obligation.path)
    on_path = set(parts_of([*obligation.path, *failure.choices]))
    taken: dict[Term, tuple[Branch, bool]] = {}
    for branch in branches:
        is_known = branch.condition in on_path or on_path.issuperset(t.conjuncts(branch.condition))
        if is_known and branch.condition not in taken and all(map(model.value, branch.path)):
            taken[branch.condition] = branch, model.value(branch.condition)
    found = [pair for pair in taken.values() if not (deciding | leading).isdisjoint(pair[0].condition.symbols)]
    latest_first = found[::-1]
    ranked = sorted(latest_first, key=lambda pair: (deciding.isdisjoint(pair[0].condition.symbols), not pair[1]))
    return [pair for pair in found if pair in ranked[:MAX_CONDITIONS]]


def condition_text(branch: Branch, truth: bool) -> str:
    text = ast.unparse(branch.test if truth else negated(branch.test))
    return text if len(text) <= 120 else text[:117] + "..."
