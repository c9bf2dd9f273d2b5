"""Decides one obligation: proved, violated by inputs that can be trusted, or neither."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

from shapecheck.static.interpreter.records import Obligation, Records
from shapecheck.static.symbolic import rewriting
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.solver import Model, Solver, Undecided, closure, leaves_of, parts_of
from shapecheck.static.symbolic.terms import Bool, Int, Symbol, Tag, Term
from shapecheck.static.symbolic.values import Value
from shapecheck.static.verdicts.prefilter import may_be_certain

MAX_PATHS = 8
# A kernel's limits are for the model's sizes, which no annotation means to leave unbounded.
TYPICAL_AXIS = 256
_DEPENDS = "some unknown input keeps the rule"


@dataclass
class Failure:
    """Wherever `conditions` hold, the rule is broken, provided that the admitted inputs are those of `holds_for`."""

    conditions: list[Bool]
    choices: list[Bool]
    holds_for: Callable[[Model], bool] = lambda _: True
    fallback: list[Bool] = field(default_factory=list)


def _premises(obligation: Obligation, about: Callable[[Bool], bool] = lambda _: True) -> list[Bool]:
    """The assumptions that are `about` something, without the conditions that the path meets anyway."""
    taken, excluded, found = set(obligation.path), set(map(t.negate, obligation.path)), []
    for path, condition in obligation.assumed:
        if about(condition) and excluded.isdisjoint(path):
            rest = tuple([part for part in path if part not in taken])
            found.append(t.memo((rest, condition), lambda rest=rest, then=condition: t.implies(t.all_of(*rest), then)))  # type: ignore[misc]
    return list(dict.fromkeys(found))


def _topics(term: Bool) -> frozenset[Term | Symbol]:
    """What two conditions must share to bear on each other: a size, a variable or an array."""

    def find() -> frozenset[Term | Symbol]:
        sizes = [leaf for leaf in t.leaves(term) if Tag.SIZE in t.symbol_of(leaf).tags]
        return frozenset([*sizes, *(symbol for symbol in t.inputs(t.symbols(term)) if Tag.SIZE not in symbol.tags)])

    return t.memo(("topics", term), find)


def taking(term: Bool, choices: Iterable[Bool]) -> Bool:
    """A term on the path where these conditions of its branches hold."""
    taken = set(choices)

    def change(part: Term, again: rewriting.Again) -> Int | None:
        if not part.has_branch:
            return part
        if part.op == "branch" and not taken.isdisjoint((part.args[0], t.negate(part.args[0]))):
            return cast(Int, again(part.args[1 if part.args[0] in taken else 2]))
        return None

    return t.memo(("taking", term, frozenset(taken)), lambda: rewriting.rewrite(term, change))


def true_branches(goal: Bool, model: Model) -> list[Bool]:
    conditions = [part.args[0] for part in parts_of([goal]) if part.op == "branch"]
    return [condition if model.value(condition) else t.negate(condition) for condition in conditions]


def _left_open(term: Bool, condition: Term) -> Bool:
    """A term in which the branches on one condition make no paths."""

    def change(part: Term, again: rewriting.Again) -> Int | None:
        if not part.has_branch:
            return part
        return t.pick(*map(again, part.args)) if part.op == "branch" and part.args[0] is condition else None

    return t.memo(("open", term, condition), lambda: rewriting.rewrite(term, change))


def circumstances(*conditions: Bool) -> set[Symbol]:
    """The unknown state that conditions test. Two unrelated tests of it may always agree, so a path picks one."""
    return {s for s in t.inputs(t.symbols(*conditions)) if s.kind == "unknown" and Tag.PARAMETER not in s.tags}


def _first_branch(term: Term) -> Term:
    while term.op != "branch":
        term = next(arg for arg in term.args if isinstance(arg, Term) and arg.has_branch)
    condition: Term = term.args[0]
    return condition


def _amounts(term: Value) -> frozenset[Term]:
    """The integer leaves that give a term its value, as opposed to choosing its branches."""
    if not isinstance(term, Term):
        return frozenset()
    if not term.has_branch:
        return term.leaves
    parts = term.args[1:] if term.op == "branch" else term.args
    return t.memo(("amounts", term), lambda: frozenset().union(*map(_amounts, parts)))


def _is_mixed(condition: Bool, ours: set[Symbol]) -> bool:
    """Whether a condition ties our inputs to something unknown, and so may hide that they cannot occur."""
    used = t.inputs(t.symbols(condition))
    unknown = [symbol for symbol in used if symbol.kind == "unknown" and symbol not in ours]
    return bool(unknown) and (
        not used.isdisjoint(ours)
        or any(Tag.ADJUSTS in symbol.tags or not symbol.sources.isdisjoint(ours) for symbol in unknown)
    )


def _whatever(is_unsure: Callable[[Term, bool], bool], condition: Bool) -> Bool:
    """A condition that implies this one, whatever its unsure parts turn out to be."""

    @functools.cache
    def surely(part: Bool, wanted: bool) -> Bool:
        if not isinstance(part, Term) or not is_unsure(part, wanted):
            return part
        if part.op == "not":
            return t.negate(surely(part.args[0], not wanted))
        return t.all_of(*[surely(each, wanted) for each in part.args]) if part.op == "and" else not wanted

    return surely(condition, True)


def _surely(condition: Bool, ours: set[Symbol]) -> Bool:
    return _whatever(lambda part, _: _is_mixed(part, ours), condition)


def _has_lost(condition: Term) -> bool:
    return t.memo(("lost", condition), lambda: any(map(t.is_lost, t.inputs(condition.symbols))))


def _is_setting(leaf: Term) -> bool:
    return not leaf.is_bool and Tag.SETTING in t.symbol_of(leaf).tags


class Search:
    """`extra` conditions are taken for granted."""

    def __init__(self, solver: Solver, obligation: Obligation, records: Records, extra: Sequence[Bool] = ()) -> None:
        self.solver, self.obligation, self.extra = solver, obligation, extra
        self.cuts, self._demanded = records.cuts, records.demanded
        self.goal = t.all_of(obligation.guard, t.negate(obligation.condition))

    def _reached(self, choices: Sequence[Bool]) -> list[Bool]:
        """That the path is taken, whatever values the checker has lost. Where it is demanded, a run fails anyway."""

        def is_unsure(part: Term, wanted: bool) -> bool:
            return _has_lost(part) and (part if wanted else t.negate(part)) not in self._demanded

        return [_whatever(is_unsure, part) for part in (*self.obligation.path, *choices)]

    @functools.cached_property
    def _given(self) -> list[Bool]:
        found = closure(t.symbols(self.goal, *self.obligation.path)) if self.obligation.in_graph else []
        return [*self.extra, *(fact for symbol in found for fact in symbol.in_graph)]

    @functools.cached_property
    def context(self) -> list[Bool]:
        """What is known that bears on the goal. Leaving the rest out can only lose a proof."""
        obligation, topics = self.obligation, _topics(self.goal)
        known = (*obligation.path, *(condition for _, condition in obligation.assumed))
        # Small conditions link the goal to others, as `a == b` does. Outside kernels, any condition does.
        for _ in range(1 if obligation.is_kernel else 3):
            links = [found for found in map(_topics, known) if not topics.isdisjoint(found)]
            topics = topics.union(*[found for found in links if len(found) <= 2 or not obligation.is_kernel])

        def about(condition: Bool) -> bool:
            return not topics.isdisjoint(_topics(condition))

        return [*filter(about, obligation.path), *_premises(obligation, about), *self._given]

    @functools.cached_property
    def everything(self) -> list[Bool]:
        return [*self.obligation.path, *_premises(self.obligation), *self._given]

    @functools.cached_property
    def _tied(self) -> dict[Term, Int]:
        """Unknown sizes that the call's other rules equate with known ones. A test of one is a test of the other."""
        tied: dict[Term, Int] = {}
        for other in self.obligation.siblings:
            holds = other.condition
            if other is not self.obligation and other.guard is True and isinstance(holds, Term) and holds.op == "zero":
                unknown = [leaf for leaf in holds.leaves if t.symbol_of(leaf).kind == "unknown"]
                sign = t.polynomial(holds.args[0]).get((unknown[0],)) if len(unknown) == 1 else None
                if sign in (1, -1) and Tag.SIZE in t.symbol_of(unknown[0]).tags:
                    tied.setdefault(unknown[0], unknown[0] - holds.args[0] * sign)
        return tied

    def is_proved(self) -> bool:
        if self.goal is True:
            return not self.solver.possible(self.everything)
        alone = [t.negate(self.obligation.condition)]  # Many calls share this question.
        return not self.solver.possible(alone) or not self.solver.possible([self.goal, *self.context])

    @functools.cached_property
    def open_goals(self) -> list[Bool]:
        """The ways of breaking the rule that might be certain."""
        guard, condition = self.obligation.guard, self.obligation.condition
        if not may_be_certain(self.goal, self.obligation, self.cuts, self.extra):
            return []
        goals = (
            [t.all_of(guard, t.negate(part)) for part in t.conjuncts(condition)]
            if isinstance(condition, Term)
            else [guard]
        )
        return [goal for goal in goals if may_be_certain(goal, self.obligation, self.cuts, self.extra)]

    def _is_typical(self, goal: Bool) -> bool:
        """Whether it can happen at all with an engine's typical sizes."""
        bounds = [
            fact for symbol in closure(t.symbols(goal)) if Tag.SETTING not in symbol.tags for fact in symbol.typical
        ]
        return not self.obligation.is_kernel or self.solver.possible([goal, *bounds])

    def failure(self) -> Failure | None:
        return next(filter(None, map(self._failure, self.open_goals)), None)

    def _failure(self, goal: Bool) -> Failure | None:
        """Tries the paths through the goal's own branches, as far as they might make it certain."""
        pending: list[tuple[Bool, list[Bool]]] = [(goal, [])]
        if isinstance(goal, Term) and goal.has_branch and t.is_known(goal):  # Then the solver can pick the path.
            if (model := self.solver.example([goal, *self.context, *self._typical([goal])])) is None:
                return None
            pending.append((taking(goal, taken := true_branches(goal, model)), taken))
        path, paths = set(self.obligation.path), 0
        for _ in range(8 * MAX_PATHS):
            if not pending or paths >= MAX_PATHS:
                break
            part, choices = pending.pop()
            if not may_be_certain(part, self.obligation, self.cuts, [*self.extra, *choices]):
                continue
            if (
                isinstance(part, Term)
                and part.has_branch
                and not path.isdisjoint(sides := [c := _first_branch(part), t.negate(c)])
            ):
                pending.append((taking(part, decided := list(path.intersection(sides))), [*choices, *decided]))
            elif isinstance(part, Term) and part.has_branch:
                condition = _first_branch(part)
                own, earlier = (
                    circumstances(condition),
                    circumstances(*(choice for choice in choices if choice not in path)),
                )
                if own and (not earlier or own.isdisjoint(earlier)):
                    pending.append((_left_open(part, condition), choices))
                # A graph is captured only in the states that the engine makes up for it.
                if not own or (not self.obligation.in_graph and (not earlier or not own.isdisjoint(earlier))):
                    pending += [(taking(part, [side]), [*choices, side]) for side in (t.negate(condition), condition)]
            elif self._is_typical(part):
                paths += 1
                if found := self._on_path(goal, part, choices):
                    return found
        return None

    def _on_path(self, goal: Bool, part: Bool, choices: list[Bool]) -> Failure | None:
        found = self._among_admitted(goal, choices)
        if isinstance(found, Failure):
            return found
        return (None if found is _DEPENDS else self._always(part, choices)) or self._expected(part, choices)

    def _is_certain(self, goal: Bool, given: list[Bool]) -> bool:
        return not self.solver.possible([t.negate(goal), *self.context, *given], exact=True)

    def _always(self, goal: Bool, choices: list[Bool]) -> Failure | None:
        """It fails on this path whatever the inputs."""
        # That code copes with an empty input does not say that it ever gets one.
        sizes = [leaf for leaf in leaves_of(goal, *choices) if {Tag.SIZE, Tag.NUMEL} & t.symbol_of(leaf).tags]
        conditions = [goal, *self.everything, *self._reached(choices), *(t.at_most(1, size) for size in sizes)]
        if self._is_certain(goal, choices) and self.solver.possible(conditions):
            return Failure(conditions, choices)
        return None

    def _expected(self, goal: Bool, choices: list[Bool]) -> Failure | None:
        """It fails whenever a tensor is longer than a bound to which the code, on this path, cuts it."""
        if self.obligation.only_always or self.obligation.in_graph:
            return None
        ours, taken = t.inputs(t.symbols(goal)), {*self.obligation.path, *choices}
        for cut in self.cuts:
            if not taken.issuperset(cut.path) or isinstance(cut.size, int) or cut.leaves - t.leaves(goal):
                continue
            longer = t.all_of(t.below(cut.bound, cut.size), t.below(0, cut.bound))
            path = [_surely(part, ours) for part in (*self.obligation.path, *choices)]
            conditions = [goal, *self.everything, *self._reached([*choices, longer]), *path]
            if self._is_certain(goal, [*choices, longer]) and self.solver.possible(conditions):
                return Failure(conditions, choices)
        return None

    def _among_admitted(self, goal: Bool, taken: list[Bool]) -> Failure | str | None:
        """It fails for some admitted inputs, whatever the unknown ones are."""
        bounded = {leaf: least for leaf in leaves_of(goal) if (least := t.symbol_of(leaf).least) is not None}
        admitted = t.admitted(t.symbols(goal, *bounded.values()))
        if not admitted or self.obligation.only_always:
            return None
        # A test of an unknown amount that the other side uses, as in `if extra: pad(extra)`, may be about our inputs.
        amounts_used = _amounts(goal)
        choices = [
            c
            for c in taken
            if not _is_mixed(c, admitted)
            and all(t.symbol_of(leaf).kind == "admitted" for leaf in t.leaves(c) & amounts_used)
        ]
        goal = taking(goal, choices)
        ours = t.admitted(t.symbols(goal, *bounded.values()))
        amounts = [symbol for symbol in ours if not symbol.is_bool]
        if not self.obligation.is_relation and amounts and all(Tag.SETTING in symbol.tags for symbol in amounts):
            return None  # Each setting is valid by itself.
        path = [rewriting.substitute(taking(part, choices), self._tied) for part in self.obligation.path]
        path = [*(_surely(part, ours) for part in (*path, *choices)), *self._reached(choices)]
        conditions = [goal, *self.context, *choices, *path]
        conditions += [*self._typical(conditions), *[rewriting.substitute(goal, bounded)] * bool(bounded)]

        def holds_for(model: Model) -> bool:
            return self._is_certain(goal, [*choices, *model.pinned("admitted")])

        unknown = [
            part
            for part in leaves_of(goal)
            if part.op == "var" and t.symbol_of(part).kind == "unknown" and not part.is_bool
        ]
        # Settings that fail when the unknowns are small and when they are large may well fail for any.
        unknown = unknown if any(Tag.SETTING in symbol.tags for symbol in ours) else []
        extremes = [rewriting.substitute(goal, dict.fromkeys(unknown, size)) for size in (1, 4096)] if unknown else []
        extremes += [t.at_most(leaf, 4096) for leaf in leaves_of(goal) if unknown and _is_setting(leaf)]
        for attempt in ([], extremes) if extremes else ([],):
            model = self.solver.example([*conditions, *attempt])
            if model is None:
                return _DEPENDS if attempt and len(choices) == len(taken) else None
            if holds_for(model):
                model = self._with_small_settings(goal, [*conditions, *attempt], holds_for) or model
                whole = [*conditions, *self.everything]
                return Failure([*whole, *self._typical(whole), *attempt], choices, holds_for, model.pinned("admitted"))
        return _DEPENDS if len(choices) == len(taken) else None

    def _with_small_settings(
        self, goal: Bool, conditions: list[Bool], holds_for: Callable[[Model], bool]
    ) -> Model | None:
        settings = list(filter(_is_setting, leaves_of(goal)))
        for bound in (8, 1024) if settings else ():
            with contextlib.suppress(Undecided):
                model = self.solver.example([*conditions, *[t.at_most(leaf, bound) for leaf in settings]])
                if model is not None and holds_for(model):
                    return model
        return None

    def _typical(self, conditions: list[Bool]) -> list[Bool]:
        found = closure(t.symbols(*conditions))
        bounds = [fact for symbol in found for fact in symbol.typical]
        axes = [part for part in leaves_of(self.goal) if part.op == "var" and Tag.AXIS in t.symbol_of(part).tags]
        return bounds + [t.at_most(axis, TYPICAL_AXIS) for axis in axes if self.obligation.is_kernel]
