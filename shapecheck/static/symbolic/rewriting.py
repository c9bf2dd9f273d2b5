"""Rebuilds terms with some of their parts replaced."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import Bool, Int, Term

T = TypeVar("T", Bool, Int)
Again = Callable[[Any], Any]
Change = Callable[[Term, Again], Int | None]


def _sum(constant: int, *rest: Any) -> Int:
    total: Int = constant
    for coefficient, part in zip(rest[::2], rest[1::2], strict=True):
        total = t.add(total, part, coefficient)
    return total


_REBUILD: dict[str, Callable[..., Any]] = {
    "at": t.element,
    "sum": _sum,
    "product": lambda *factors: t.product(factors),
    "div": t.divide,
    "zero": lambda value: t.equal(value, 0),
    "nonpositive": lambda value: t.at_most(value, 0),
    "not": t.negate,
    "and": t.all_of,
    "ite": t.pick,
    "branch": lambda *args: t.pick(args[0], args[1], args[2], True),
}


def rewrite(term: T, change: Change) -> T:
    """Rebuild a term from the top. `change(part, again)` gives a replacement, or None to look inside."""
    done: dict[Term, Any] = {}

    def visit(part: Any) -> Any:
        if type(part) is not Term:
            return part
        if part not in done:
            new = change(part, visit)
            if new is None:
                new = part if part.op == "var" else _REBUILD[part.op](*map(visit, part.args))
            done[part] = new
        return done[part]

    return cast(T, visit(term))


def substitute(term: T, values: Mapping[Term, Int]) -> T:
    touched = t.symbols(*values)
    return rewrite(term, lambda part, _: part if touched.isdisjoint(part.symbols) else values.get(part))


def at_index(term: T, index: Int) -> T:
    return t.memo(("at", term, index), lambda: substitute(term, {t.INDEX: index})) if type(term) is Term else term


def without_branches(condition: Bool) -> Bool:
    """The same condition in plain logic, where that lets simple reasoning see through it."""
    if type(condition) is not Term or not condition.has_branch or condition.op not in ("branch", "and", "not"):
        return condition
    rebuild = _REBUILD["ite" if condition.op == "branch" else condition.op]
    return t.memo(("plain", condition), lambda: cast(Bool, rebuild(*map(without_branches, condition.args))))
