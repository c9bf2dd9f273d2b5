"""Sequences of integers whose length is symbolic."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from shapecheck.static.symbolic import rewriting
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import INDEX, Bool, Int, Kind, Symbol, Tag, Term

# A counterexample's sequences are at most this long, which lets it state every fact about them exactly.
SHORT = 4
# The items of a sequence whose length has a small bound, each with the condition under which it is there.
Guarded = list[tuple[Bool, Int]]


@dataclass(frozen=True)
class Seq:
    """`item` is the element at INDEX."""

    length: Int
    item: Int

    def at(self, index: Int) -> Int:
        return rewriting.at_index(self.item, index)

    def part(self, start: Int, length: Int, step: int = 1) -> "Seq":
        return Seq(length, self.at(start + INDEX * step))

    def map(self, change: Callable[[Int], Int]) -> "Seq":
        return Seq(self.length, change(self.item))

    def join(self, other: "Seq") -> "Seq":
        item = t.pick(t.below(INDEX, self.length), self.item, other.at(INDEX - self.length))
        return Seq(self.length + other.length, item)

    def items(self) -> tuple[Int, ...] | None:
        return tuple(map(self.at, range(self.length))) if isinstance(self.length, int) and self.length <= 64 else None


def of(items: Iterable[Int]) -> Seq:
    listed = list(items)
    if len(listed) > 64:
        return unknown("items", len(listed))
    item = listed[-1] if listed else 0
    for index in reversed(range(len(listed) - 1)):
        item = t.pick(t.at_most(INDEX, index), listed[index], item)
    return Seq(len(listed), item)


def present(items: Guarded) -> Seq:
    """The items whose conditions hold."""
    count: Int = 0
    places = []
    for is_there, _ in items:
        places.append(count)
        count += t.pick(is_there, 1, 0)
    return _placed(items, places, count)


def in_order(items: Guarded) -> Seq:
    places = [
        sum(
            t.pick(t.all_of(is_there, t.at_most(other, item) if before < at else t.below(other, item)), 1, 0)
            for before, (is_there, other) in enumerate(items)
        )
        for at, (_, item) in enumerate(items)
    ]
    return _placed(items, places, sum(t.pick(is_there, 1, 0) for is_there, _ in items))


def _placed(items: Guarded, places: Sequence[Int], count: Int) -> Seq:
    found = items[-1][1] if items else 0
    for (is_there, item), place in zip(items[:-1], places, strict=False):
        found = t.pick(t.all_of(is_there, t.equal(INDEX, place)), item, found)
    return Seq(count, found)


def distinct(items: Guarded) -> Guarded:
    return [
        (t.all_of(is_there, *[t.negate(t.all_of(was, t.equal(other, item))) for was, other in items[:at]]), item)
        for at, (is_there, item) in enumerate(items)
    ]


def unknown(
    name: str, length: Int, kind: Kind = "unknown", low: int | None = None, sources: Iterable[Symbol] = ()
) -> Seq:
    array = Symbol(name, kind, sources=sources)
    item = t.element(array, INDEX)
    if low is not None:
        array.every.append((True, length, t.at_most(low, item)))
    return Seq(length, item)


def _derived(name: str, *sources: Int | Bool) -> Term:
    return t.variable(name, "derived", sources=t.symbols(*sources) - INDEX.symbols)


def _witness(length: Int, body: Int | Bool) -> tuple[Term, Bool]:
    index = _derived("position", length, body)
    t.symbol_of(index).tags.add(Tag.INDEX)
    return index, t.all_of(t.at_most(0, index), t.below(index, length))


def each(length: Int, body: Bool) -> Bool:
    """Whether `body` holds at every INDEX below `length`."""
    if type(body) is not Term or INDEX.symbols.isdisjoint(body.symbols):
        return t.any_of(t.at_most(length, 0), body)
    if isinstance(length, int) and length <= 64:
        return t.all_of(*[rewriting.at_index(body, index) for index in range(length)])

    def make() -> Term:
        holds = t.flag("all", "derived", t.symbols(length, body) - INDEX.symbols)
        index, in_range = _witness(length, body)
        t.symbol_of(holds).facts.append(t.any_of(holds, t.all_of(in_range, t.negate(rewriting.at_index(body, index)))))
        t.symbol_of(holds).every.append((holds, length, body))
        return holds

    return t.memo(("each", length, body), make)


def equal(a: Seq, b: Seq) -> Bool:
    length = b.length if isinstance(b.length, int) else a.length
    # The first items are often all that is known, as with the rows of two tensors of unknown rank.
    first = t.equal(a.at(0), b.at(0))
    head = t.implies(t.below(0, length), first) if t.is_known(first) else True
    return t.all_of(t.equal(a.length, b.length), head, each(length, t.equal(a.item, b.item)))


def extreme(values: Seq, largest: bool) -> Int:
    if (items := values.items()) is not None and items:
        best = items[0]
        for item in items[1:]:
            best = t.larger(best, item) if largest else t.smaller(best, item)
        return best

    def make() -> Term:
        best = _derived("max" if largest else "min", values.length, values.item)
        index, in_range = _witness(values.length, values.item)
        symbol = t.symbol_of(best)
        symbol.facts.append(t.implies(t.below(0, values.length), t.all_of(in_range, t.equal(best, values.at(index)))))
        symbol.every.append(
            (True, values.length, t.at_most(values.item, best) if largest else t.at_most(best, values.item))
        )
        symbol.tags.update([Tag.TOKENS] * largest)
        return best

    return t.memo(("extreme", values, largest), make)


def running_sum(values: Seq) -> Seq:
    if (items := values.items()) is not None:
        return of(sum(items[: index + 1]) for index in range(len(items)))
    if INDEX.symbols.isdisjoint(t.symbols(values.item)):
        return Seq(values.length, (INDEX + 1) * values.item)

    def make() -> Seq:
        sums = Symbol("running sum", "derived", sources=t.symbols(values.length, values.item) - INDEX.symbols)
        before = t.pick(t.at_most(INDEX, 0), 0, t.element(sums, INDEX - 1))
        sums.every.append((True, values.length, t.equal(t.element(sums, INDEX), before + values.item)))
        never_negative = each(values.length, t.at_most(0, values.item))
        last, here = t.element(sums, values.length - 1), t.element(sums, INDEX)
        sums.every.append(
            (never_negative, values.length, t.all_of(t.at_most(values.item, here), t.at_most(here, last)))
        )
        return Seq(values.length, here)

    return t.memo(("running sum", values), make)


def total(values: Seq) -> Int:
    if (items := values.items()) is not None:
        return sum(items)
    if INDEX.symbols.isdisjoint(t.symbols(values.item)):
        return values.length * values.item

    def make() -> Term:
        result = _derived("sum", values.length, values.item)
        last = running_sum(values).at(values.length - 1)
        t.symbol_of(result).facts.append(t.equal(result, t.pick(t.at_most(values.length, 0), 0, last)))
        t.symbol_of(result).tags.add(Tag.TOKENS)
        if (ends := _telescoped(values)) is not None:
            t.symbol_of(result).facts.append(t.implies(t.below(0, values.length), t.equal(result, ends)))
        return result

    return t.memo(("total", values), make)


def _telescoped(values: Seq) -> Int | None:
    """The sum of differences of neighbours, which is the last less the first."""
    parts = t.polynomial(values.item)
    lower = next((factors[0] for factors, c in parts.items() if c == -1 and len(factors) == 1), None)
    if lower is None or not t.same(values.item, rewriting.at_index(lower, INDEX + 1) - lower):
        return None
    return rewriting.at_index(lower, values.length) - rewriting.at_index(lower, 0)
