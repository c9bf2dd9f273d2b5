"""Spares the solver the conditions that plainly hang on something unknown. That can only leave a rule undecided."""

import itertools
from collections.abc import Iterable, Sequence

from shapecheck.static.interpreter.records import Cut, Obligation
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import Bool, Tag, Term
from shapecheck.static.symbolic.values import Value

_Leaves = frozenset[Term]
_MAX_WAYS = 12


def _atoms(condition: Bool) -> list[Term]:
    if not isinstance(condition, Term):
        return []
    if condition.op not in ("and", "not"):
        return [condition]
    return t.memo(("atoms", condition), lambda: [*{atom: None for part in condition.args for atom in _atoms(part)}])


def unknowns(term: Value) -> list[_Leaves]:
    """The unknown leaves of a term, for each way through its branches."""
    if not isinstance(term, Term):
        return [frozenset()]
    return t.memo(("unknowns", term), lambda: sorted(set(_unknowns(term)), key=_order)[:_MAX_WAYS])


def _order(leaves: _Leaves) -> tuple[int, list[int]]:
    return len(leaves), sorted(map(t.by_age, leaves))


def _unknowns(term: Term) -> list[_Leaves]:
    if term.op in ("var", "at"):
        symbol = t.symbol_of(term)
        sources = t.inputs([symbol])
        is_known = (
            Tag.INDEX in symbol.tags
            or Tag.OPTIONS in symbol.tags
            or Tag.NAMED in symbol.tags
            or Tag.OF_LAYER in symbol.tags
            or symbol.least is not None
            or not sources
            or any(s.kind == "admitted" for s in sources)
        )
        return unknowns(term.args[-1]) if is_known else [frozenset([term])]
    if term.op in ("branch", "ite"):
        sides = unknowns(term.args[1]) + unknowns(term.args[2])
        return sides if term.op == "branch" else _joined([unknowns(term.args[0]), sides])
    return _joined([unknowns(arg) for arg in term.args if isinstance(arg, Term)])


def _joined(parts: list[list[_Leaves]]) -> list[_Leaves]:
    found: list[_Leaves] = [frozenset()]
    for part in parts:
        found = sorted({a | b for a, b in itertools.product(found, part)}, key=_order)[:_MAX_WAYS]
    return found


def _is_identity_test(atom: Term) -> bool:
    """`x is None`, `x == Kind.MEMBER` or `not x`, which says nothing of use about a number when it is false."""
    inner = atom.args[0]
    return atom.op == "zero" and (inner.op != "sum" or abs(inner.args[0]) >= t.FIRST_CODE)


class _Prefilter:
    """An unknown can be decided by a known condition on the same unknowns, or by an equation."""

    def __init__(self, known: Iterable[Bool], pairs: Iterable[Value] = (), facts: Iterable[Term] = ()) -> None:
        self.facts = set(facts)
        self.atoms: set[Term] = set()
        self.topics: set[_Leaves] = {frozenset(), *(way for pair in pairs for way in unknowns(pair))}
        self.fixed: set[Term] = set()
        for condition in known:
            atoms, topics, fixed = t.memo(("known", condition), lambda condition=condition: _digest(condition))  # type: ignore[misc]
            self.atoms.update(atoms)
            self.topics.update(topics)
            self.fixed.update(fixed)

    def can_be_sure(self, condition: Bool, wanted: bool) -> bool:
        """Whether, on some path, the condition might have the wanted value whatever the free unknowns are."""
        if isinstance(condition, bool):
            return condition == wanted
        op, args = condition.op, condition.args
        if condition in self.facts or (self.facts and t.negate(condition) in self.facts):
            return (condition in self.facts) == wanted
        if op == "not":
            return self.can_be_sure(args[0], not wanted)
        if op == "and":
            return (all if wanted else any)(self.can_be_sure(part, wanted) for part in args)
        if op == "branch":
            return self.can_be_sure(args[1], wanted) or self.can_be_sure(args[2], wanted)
        if condition in self.atoms:
            return True
        if op == "var" and t.symbol_of(condition).kind == "derived":
            return all(
                self._is_decidable(length) and self.can_be_sure(body, wanted)
                for _, length, body in t.symbol_of(condition).every
            )
        return self._is_decidable(condition)

    def _is_decidable(self, term: Value) -> bool:
        return any(way in self.topics or way - self.fixed in self.topics for way in unknowns(term))


def _digest(condition: Bool) -> tuple[list[Term], list[_Leaves], list[Term]]:
    equations = [part for part in t.conjuncts(condition) if part.op == "zero"] if isinstance(condition, Term) else []
    topics = [way for atom in _atoms(condition) if not _is_identity_test(atom) for way in unknowns(atom)]
    topics += [way for equation in equations for way in unknowns(equation)]
    return (
        _atoms(condition),
        topics,
        [leaf for equation in equations for way in unknowns(equation) if len(way) == 1 for leaf in way],
    )


def _assumed(obligation: Obligation) -> list[Bool]:
    return [condition for _, condition in obligation.assumed]


def may_be_proved(obligation: Obligation) -> bool:
    """A lone size may be proved by its not being negative."""
    own = t.leaves(obligation.condition)
    bounded = [leaf for leaf in own if len(own) == 1 and (leaf.args[0].facts or Tag.SIZE in leaf.args[0].tags)]
    if _Prefilter((*obligation.path, obligation.guard, *_assumed(obligation)), bounded).can_be_sure(
        obligation.condition, True
    ):
        return True
    return _Prefilter(obligation.path).can_be_sure(obligation.guard, False)


def may_be_certain(goal: Bool, obligation: Obligation, cuts: Sequence[Cut], extra: Sequence[Bool]) -> bool:
    """Whether `goal`, a way of breaking the obligation, might hold whatever the unknowns are."""
    own = t.leaves(goal)
    taken = set(obligation.path)
    assumed = [condition for path, condition in obligation.assumed if taken.issuperset(path)]
    if obligation.is_kernel:
        assumed = list(filter(_fixes_one_value, assumed)) if _has_admitted_count(goal) else []
    known = [*obligation.path, *extra, *assumed]
    facts = [
        part
        for each in known
        if isinstance(each, Term) and not own.isdisjoint(each.leaves)
        for part in t.conjuncts(each)
    ]
    literals = [fact for fact in facts if fact.op != "not" or fact.args[0].op != "and"]
    pairs = [cut.size - cut.bound for cut in cuts if own.issuperset(cut.leaves)]
    prefilter = _Prefilter(literals, pairs, facts)
    # Two settings may clash whatever they are clamped to.
    if obligation.is_relation and sum(Tag.SETTING in t.symbol_of(leaf).tags for leaf in own if not leaf.is_bool) > 1:
        prefilter.fixed.update(leaf for leaf in own if leaf.op == "var")
    return prefilter.can_be_sure(goal, True)


def _fixes_one_value(condition: Bool) -> bool:
    return isinstance(condition, Term) and condition.op == "zero" and len(condition.leaves) == 1


def _has_admitted_count(goal: Bool) -> bool:
    return any(t.symbol_of(leaf).kind == "admitted" and not leaf.is_bool for leaf in t.leaves(goal))
