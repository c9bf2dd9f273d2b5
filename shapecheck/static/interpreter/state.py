"""The interpreter's memory and path. Branches run one after the other, and merge where they join."""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from shapecheck.static.symbolic import bounds, rewriting
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Function, Scope
from shapecheck.static.symbolic.terms import Bool, Int, Term
from shapecheck.static.symbolic.values import ABSENT, Box, Choice, Merged, Value, merge, one_of_many

MAX_LEAVES = 32

Key = tuple[object, str]
# A condition, after the path on which it is assumed.
Assumption = tuple[tuple[Term, ...], Bool]


class PathEnded(Exception):
    """This path goes no further: it raised, returned or left a loop."""


class Known(dict[Any, Any]):
    """What a path has settled. `open` and `bounds` keep what was worked out from that, for when a branch comes back."""

    __slots__ = ("bounds", "open")

    def afresh(self) -> "Known":
        self.open, self.bounds = set[Term](), dict[Term, bounds.Interval]()
        return self


class Mark(NamedTuple):
    trail: int
    path: tuple[Term, ...]
    known: Known


class Exit(NamedTuple):
    """One way of reaching a join: the conditions since the fork, what was written since, and a value."""

    conditions: tuple[Term, ...]
    writes: dict[Key, Value]
    value: Value


@dataclass(eq=False)
class Loop:
    start: Mark
    iteration: Mark
    finals: int
    breaks: list[Exit] = field(default_factory=list)
    continues: list[Exit] = field(default_factory=list)


@dataclass(eq=False)
class Frame(Scope):
    """One call of a function. `node` is the statement or call that it is at, and `finals` what a jump runs first."""

    function: Function
    start: Mark
    parent: Scope | None = None
    node: Any = None
    returns: list[Exit] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    finals: list[list[ast.stmt]] = field(default_factory=list)
    on_return: Callable[[Value], None] | None = None
    on_annotation: Callable[[ast.AnnAssign, Value], None] | None = None


class State:
    """`path` holds the conditions of the branches taken. `assumed` holds what must be true for the code to work.

    While `catching`, the code goes on after an exception, so that is a condition of the path too. `demanded` are the
    conditions of branches whose other side raises. `jumps` counts returns, breaks and continues.
    """

    def __init__(self, shared: dict[Key, Value]) -> None:
        self.memory: dict[Key, Value] = {}
        self.shared = shared
        self.trail: list[tuple[Key, Value]] = []
        self.path: tuple[Term, ...] = ()
        self.known = Known().afresh()
        self.demanded: set[Bool] = set()
        self.catching, self.jumps = False, 0
        self.assumed: list[Assumption] = []
        self.makes_paths = True
        self.steps = 0.0
        self.in_contract: int | None = None

    def get(self, key: Key) -> Value:
        value = self.memory.get(key, ABSENT)
        return self.settle(self.shared.get(key, ABSENT) if value is ABSENT else value)

    def put(self, key: Key, value: Value) -> None:
        self.trail.append((key, self.memory.get(key, ABSENT)))
        self.memory[key] = value

    def settle(self, value: Value) -> Value:
        """A value without the alternatives that the path rules out."""
        while type(value) is Choice and (truth := self.decide(value.condition)) is not None:
            value = value.yes if truth else value.no
        while type(value) is Term and value.op == "branch" and (truth := self.decide(value.args[0])) is not None:
            value = value.args[1 if truth else 2]
        return value

    def decide(self, condition: Bool, depth: int = 4) -> bool | None:
        """What the path says about a condition, as far as that shows without a solver."""
        if isinstance(condition, bool):
            return condition
        if condition.op == "not":
            truth = self.decide(condition.args[0], depth)
            return None if truth is None else not truth
        if condition in (known := self.known):
            return bool(known[condition])
        if condition in known.open or condition.op == "var":
            return None
        truth = self._derive(condition, depth)
        if truth is None:
            known.open.add(condition)
        return truth

    def _derive(self, condition: Term, depth: int) -> bool | None:
        op, args = condition.op, condition.args
        if op == "and" and depth:
            truth: bool | None = True
            for part in args:
                if (own := self.decide(part, depth - 1)) is False:
                    return False
                truth = truth and own
            return truth
        if op == "branch" and depth and (truth := self.decide(args[0], depth - 1)) is not None:
            return self.decide(args[1 if truth else 2], depth - 1)
        if op == "zero" and (pair := t.fixed_by(condition)) and pair[0] in self.known:
            return bool(self.known[pair[0]] == pair[1])
        if op in ("zero", "nonpositive"):
            low, high = self.bounds(args[0])
            if op == "zero":
                return False if low > 0 or high < 0 else True if low == high else None
            return True if high <= 0 else False if low > 0 else None
        return None

    def bounds(self, value: Int) -> bounds.Interval:
        return bounds.Bounds(self.known, self.known.bounds).of(value)

    def pick(self, condition: Bool, yes: Int, no: Int) -> Int:
        truth = self.decide(condition)
        return t.pick(condition if truth is None else truth, yes, no)

    def smaller(self, a: Int, b: Int) -> Int:
        return b if self.decide(t.at_most(b, a)) else self.pick(t.at_most(a, b), a, b)

    def larger(self, a: Int, b: Int) -> Int:
        return a if self.decide(t.at_most(b, a)) else self.pick(t.at_most(a, b), b, a)

    def learn(self, condition: Bool) -> None:
        truth = self.decide(condition)
        if truth is False:
            raise PathEnded
        if truth or isinstance(condition, bool):
            return
        self.known = known = Known(self.known).afresh()
        for part in t.conjuncts(condition):
            negative = part.op == "not"
            atom = part.args[0] if negative else part
            if negative and atom.op == "and":
                still_open = [inner for inner in atom.args if self.decide(inner) is None]
                if len(still_open) == 1 and all(self.decide(inner) is not False for inner in atom.args):
                    self.learn(t.negate(still_open[0]))
                    known = self.known
            known[atom] = not negative
            if not negative and atom.op == "zero" and (pair := t.fixed_by(atom)):
                known[pair[0]] = pair[1]
            for core, limit in bounds.limits_in(part):
                known[core,] = bounds.both(limit, known.get((core,), bounds.ANY))
            known.afresh()

    def enter(self, condition: Bool) -> None:
        """Go on only where the condition holds."""
        if type(condition) is Term and self.decide(condition) is None:
            self.path += t.conjuncts(condition)
        self.learn(condition)
        if type(condition) is Term and condition.has_branch:
            self.learn(rewriting.without_branches(condition))

    def demand(self, condition: Bool) -> None:
        """Go on only where the condition holds. Elsewhere the code raises."""
        if isinstance(condition, Term) and not self.catching:
            self.demanded.update(t.conjuncts(condition))
        self.enter(condition)

    def assume(self, condition: Bool) -> None:
        if condition is False or (self.catching and self.in_contract is None):
            self.enter(condition)
        elif condition is not True:
            self.assumed.append((self.path, condition))

    def mark(self) -> Mark:
        return Mark(len(self.trail), self.path, self.known)

    def rewind(self, mark: Mark) -> None:
        for key, old in reversed(self.trail[mark.trail :]):
            self.memory[key] = old
        del self.trail[mark.trail :]
        self.path, self.known = mark.path, mark.known

    def exit(self, mark: Mark, value: Value = None) -> Exit:
        self.steps += (len(self.trail) - mark.trail) / 16
        writes = {key: self.memory[key] for key, _ in self.trail[mark.trail :]}
        return Exit(self.path[len(mark.path) :], writes, value)

    def join(self, mark: Mark, exits: list[Exit], others_raise: bool = False) -> Value:
        """Go on from `mark` along any of the exits, which exclude each other."""
        self.rewind(mark)
        if not exits:
            raise PathEnded
        *others, last = exits
        writes, value, shared = dict(last.writes), last.value, list(last.conditions)
        for other in reversed(others):
            own = [condition for condition in other.conditions if condition not in shared]
            # After a plain fork, the first condition alone tells the two sides apart.
            is_fork = len(exits) == 2 and own and t.negate(own[0]) in last.conditions
            selector = _within_bounds(t.all_of(*(own[:1] if is_fork else own)))
            if not own:
                selector = t.flag("which way a function or a loop is left")
            for key in {**writes, **other.writes}:
                before = self.memory.get(key, ABSENT)
                before = self.shared.get(key, ABSENT) if before is ABSENT else before
                writes[key] = self._merged(key, selector, other.writes.get(key, before), writes.get(key, before))
            value = merge(selector, other.value, value, self.makes_paths and self.in_contract is None)
            shared = [condition for condition in shared if condition in other.conditions]
        for key, written in writes.items():
            self.put(key, written)
        (self.demand if others_raise else self.enter)(_within_bounds(either([exit.conditions for exit in exits])))
        return value

    def _merged(self, key: Key, selector: Bool, yes: Value, no: Value) -> Value:
        is_branch = self.makes_paths and self.in_contract is None
        if (yes is ABSENT or no is ABSENT) and isinstance(key[0], Frame | Box):
            return no if yes is ABSENT else yes  # Using what was never assigned would raise.
        if isinstance(key[0], Box) and isinstance(yes, dict) and isinstance(no, dict) and yes is not no:
            return {k: merge(selector, yes.get(k, ABSENT), no.get(k, ABSENT), is_branch) for k in {**yes, **no}}
        return merge(selector, yes, no, is_branch)

    def split(self, condition: Bool, yes: Callable[[], Merged], no: Callable[[], Merged]) -> Merged:
        if (truth := self.decide(condition)) is not None:
            return yes() if truth else no()
        mark, exits, jumps_before = self.mark(), [], self.jumps
        self.steps += 4
        for side, run in ((condition, yes), (t.negate(condition), no)):
            jumps = self.jumps
            try:
                self.enter(side)
                value = run()
                exits.append(self.exit(mark, value))
            except PathEnded:
                if self.jumps == jumps and not self.catching and isinstance(other := t.negate(side), Term):
                    self.demanded.update(t.conjuncts(other))
            self.rewind(mark)
        return cast(Merged, cast(object, self.join(mark, exits, self.jumps == jumps_before)))

    def _take_apart(self, choice: Choice, yes: Callable[[], Merged], no: Callable[[], Merged]) -> Merged:
        """A branch of the checked code stays one inside a contract, and no other choice becomes one."""
        if self.in_contract is not None:
            return self.split(
                t.pick(choice.condition, True, False, True) if choice.is_branch else choice.condition, yes, no
            )
        before, self.makes_paths = self.makes_paths, self.makes_paths and choice.is_branch

        def restoring(run: Callable[[], Merged]) -> Merged:
            inner, self.makes_paths = self.makes_paths, before
            try:
                return run()
            finally:
                self.makes_paths = inner

        try:
            return self.split(choice.condition, lambda: restoring(yes), lambda: restoring(no))
        finally:
            self.makes_paths = before

    def each(self, value: Value, use: Callable[[Value], Merged]) -> Merged:
        """Use each alternative of a value on its own path."""
        if type(value) is not Choice:
            return use(value)
        return self._take_apart(value, lambda: self.each(value.yes, use), lambda: self.each(value.no, use))

    def each_of(
        self, values: list[Value], use: Callable[[list[Value]], Merged], limit: int = 24, keeps_rest: bool = False
    ) -> Merged:
        """`each` for several values. Past `limit` combinations, the rest become unknown, or are kept."""
        values = list(map(self.settle, values))
        choice = next(
            (value for value in values if type(value) is Choice and (value.is_branch or not keeps_rest)), None
        )
        if choice is None or limit <= 1:
            return use([one_of_many(value) if type(value) is Choice and not keeps_rest else value for value in values])

        def side(chosen: Value) -> Callable[[], Merged]:
            return lambda: self.each_of(
                [chosen if value is choice else value for value in values], use, limit // 2 + limit % 2, keeps_rest
            )

        return self._take_apart(choice, side(choice.yes), side(choice.no))

    @contextmanager
    def tentatively(self) -> Iterator[Mark]:
        """Whatever happens inside leaves no trace."""
        mark, assumed = self.mark(), len(self.assumed)
        try:
            yield mark
        except PathEnded:
            pass
        finally:
            self.rewind(mark)
            del self.assumed[assumed:]


def _within_bounds(condition: Bool) -> Bool:
    """Conditions grow at each join. A part that has grown too large is lost."""
    if not isinstance(condition, Term) or len(condition.leaves) <= MAX_LEAVES:
        return condition

    def lost(part: Term) -> Term:
        return t.memo(("too large", part), lambda: t.flag("the way here", sources=t.admitted(part.symbols)))

    return t.all_of(*[part if len(part.leaves) <= MAX_LEAVES else lost(part) for part in t.conjuncts(condition)])


def either(paths: list[tuple[Term, ...]]) -> Bool:
    """That one of the paths is taken. Paths that cover a fork between them need no condition."""
    if any(not path for path in paths):
        return True
    by_first: dict[Term, list[tuple[Term, ...]]] = {}
    for path in paths:
        by_first.setdefault(path[0], []).append(path[1:])
    return t.any_of(*[t.all_of(first, either(rest)) for first, rest in by_first.items()])
