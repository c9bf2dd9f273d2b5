"""Interval arithmetic: the least and the greatest value of a term, as far as they show without a solver."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import Bool, Int, Tag, Term

Interval = tuple[float, float]
ANY: Interval = (-math.inf, math.inf)
_MAX_DEPTH = 12


def _core(term: Term) -> tuple[int, int, Term]:
    """The term as `offset + scale * core`. Terms that differ only in those numbers share their core."""
    return t.memo(("core", term), lambda: _core_of_sum(term)) if term.op == "sum" else (0, 1, term)


def _core_of_sum(term: Term) -> tuple[int, int, Any]:
    scale = math.gcd(*term.args[1::2]) * (1 if term.args[1] > 0 else -1)
    return term.args[0], scale, t.divide((term - term.args[0]) * (1 if scale > 0 else -1), abs(scale))


def limits_in(condition: Bool) -> list[tuple[Term, Interval]]:
    """The cores that a condition confines."""
    return t.memo(("limits", condition), lambda: list(_limits_in(condition))) if isinstance(condition, Term) else []


def _limits_in(condition: Term) -> Iterator[tuple[Term, Interval]]:
    for part in t.conjuncts(condition):
        atom = part.args[0] if part.op == "not" else part
        if atom.op == "nonpositive" or part.op == "zero":
            offset, scale, core = _core(atom.args[0])
            low, high = (0, 0) if part.op == "zero" else (-math.inf, 0) if atom is part else (1, math.inf)
            low, high = (low - offset, high - offset) if scale > 0 else (offset - high, offset - low)
            yield core, (-_floor(-low, abs(scale)), _floor(high, abs(scale)))


def _floor(a: float, b: int) -> float:
    return a if abs(a) == math.inf else a // b


def both(a: Interval, b: Interval) -> Interval:
    return max(a[0], b[0]), min(a[1], b[1])


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _plus(a: Interval, b: Interval) -> Interval:
    return a[0] + b[0], a[1] + b[1]


def _by_facts(core: Term) -> Interval:
    found = (0, math.inf) if core.op == "at" and Tag.SIZE in t.symbol_of(core).tags else ANY
    for leaf in core.args[2::2] if core.op == "sum" else [core]:
        for fact in t.symbol_of(leaf).facts if leaf.op in ("var", "at") else ():
            for other, limit in limits_in(fact):
                found = both(found, limit) if other is core else found
    return found


class Bounds:
    """`known` has the interval of a core under the key `(core,)`. `found` keeps those that follow from it."""

    def __init__(self, known: Mapping[Any, Any], found: dict[Term, Interval]) -> None:
        self.known, self._found = known, found

    def of(self, term: Int, depth: int = 0) -> Interval:
        if not isinstance(term, Term):
            return term, term
        if term in self._found:
            return self._found[term]
        offset, scale, core = _core(term)
        if core not in self._found:
            own = self._by_parts(core, depth + 1) if depth < _MAX_DEPTH else ANY
            low, high = both(both(own, _by_facts(core)), self.known.get((core,), ANY))
            self._found[core] = (low, high) if high > -(2**63) and low < 2**63 else ANY
        low, high = self._found[core] if scale > 0 else self._found[core][::-1]
        return (offset + scale * low, offset + scale * high) if abs(offset) < 2**63 else ANY

    def _by_parts(self, term: Term, depth: int) -> Interval:
        op, args = term.op, term.args
        if op == "sum":
            found: Interval = (0, 0)
            for scale, part in zip(args[1::2], args[2::2], strict=True):
                found = _plus(found, _times((scale, scale), self.of(part, depth)))
            return found
        if op == "product":
            found = (1, 1)
            for factor in args:
                found = _times(found, self.of(factor, depth))
            return found
        if op == "div":
            low, high = self.of(args[0], depth)
            if isinstance(args[1], int):
                return _floor(low, args[1]), _floor(high, args[1])
            largest = max(-low, high)
            return (0, high) if low >= 0 and self.of(args[1], depth)[0] >= 0 else (-largest, largest)
        if op in ("ite", "branch"):
            yes = self._side(args[0], args[1], args[2], depth)
            no = self._side(t.negate(args[0]), args[2], args[1], depth)
            return min(yes[0], no[0]), max(yes[1], no[1])
        return ANY

    def _side(self, condition: Bool, side: Int, other: Int, depth: int) -> Interval:
        """The condition of a minimum or a clamp confines the side that it chooses."""
        found = self.of(side, depth)
        for core, limit in limits_in(condition) if isinstance(side, Term) else ():
            for base in (0, other):
                if isinstance(difference := side - base, Term) and (parts := _core(difference))[2] is core:
                    above = _plus((parts[0], parts[0]), _times((parts[1], parts[1]), limit))
                    found = both(found, _plus(above, self.of(base, depth)))
        return found
