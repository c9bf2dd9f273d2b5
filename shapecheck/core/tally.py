"""This process's counts of calls checked and of rules held, violated and skipped."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from shapecheck.core.text import counted, printable

K = TypeVar("K")

# The kind of a count, and what is counted.
Entry = tuple[str, Any]


class Ledger(Protocol):
    def add(self, entry: Entry, step: int) -> None: ...

    def totals(self) -> Iterable[tuple[Entry, int]]: ...


class _Counts(defaultdict[K, int]):
    """Only ever written with `+=` and `-=`, and read through `snapshot`."""

    kind: str


def _counts(kind: str) -> _Counts[Any]:
    counts = _Counts[Any](int)
    counts.kind = kind
    return counts


calls: _Counts[str] = _counts("calls")
held: _Counts[str] = _counts("held")
violated: _Counts[str] = _counts("violated")
skipped: _Counts[tuple[str, str]] = _counts("skipped")
uncovered: _Counts[str] = _counts("uncovered")
_ALL: tuple[_Counts[Any], ...] = (calls, held, violated, skipped, uncovered)
_ledger: Ledger | None = None


class Passes:
    """Calls that passed a generated check, which has time for one addition and no more."""

    __slots__ = ("count", "op", "rules")

    def __init__(self, op: str | None, rules: tuple[str, ...]) -> None:
        self.op, self.rules, self.count = op, rules, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return passes, (self.op, self.rules)


_passes: dict[tuple[str | None, tuple[str, ...]], Passes] = {}


def passes(op: str | None, rules: tuple[str, ...]) -> Passes:
    """The counter whose every step is one call of `op` (if given) and one holding of each rule."""
    return _passes.setdefault((op, rules), (_DivertedPasses if _ledger else Passes)(op, rules))


class _DivertedCounts(_Counts[Any]):
    """Reads as zero, so that `+=` hands over just the step and threads cannot undo each other's counts."""

    def __getitem__(self, key: Any) -> int:
        return 0

    def __setitem__(self, key: Any, step: int) -> None:
        if step and _ledger:
            _ledger.add((self.kind, key), step)


class _DivertedPasses(Passes):
    __slots__ = ()

    @property
    def count(self) -> int:
        return 0

    @count.setter
    def count(self, step: int) -> None:
        if step and _ledger:
            _ledger.add(("passes", (self.op, self.rules)), step)


def divert(ledger: Ledger) -> None:
    """Keep all later counts in `ledger`. Checks hold on to their counters, so those change class in place."""
    global _ledger
    _ledger = ledger
    for counts in _ALL:
        counts.__class__ = _DivertedCounts
    for counter in list(_passes.values()):
        counter.__class__ = _DivertedPasses


@dataclass
class Tally:
    """`uncovered` counts the calls of operators that have no contract."""

    calls: Counter[str] = field(default_factory=Counter)
    held: Counter[str] = field(default_factory=Counter)
    violated: Counter[str] = field(default_factory=Counter)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)
    uncovered: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(*(a - b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def to_data(self) -> str:
        """ASCII text for another process: execnet refuses the lone surrogates that a name may hold."""
        return json.dumps([[[kind, key], n] for kind, counts in vars(self).items() for key, n in counts.items()])

    @staticmethod
    def from_data(data: str) -> "Tally":
        return Tally.of(json.loads(data))

    @staticmethod
    def of(totals: Iterable[tuple[Entry, int]]) -> "Tally":
        """Entries of other kinds are left out."""
        tally = Tally()
        for (kind, key), count in totals:
            if kind == "passes":
                op, rules = key
                tally.calls.update({op: count} if op else {})
                for rule in rules:
                    tally.held[rule] += count
            elif kind in vars(tally):
                vars(tally)[kind][tuple(key) if kind == "skipped" else key] += count
        return tally + Tally()

    def headline(self) -> str:
        return (
            f"{counted(self.calls.total(), 'call')} checked: {counted(self.held.total(), 'rule')} held, "
            f"{self.violated.total()} violated, {self.skipped.total()} skipped"
        )

    def skips(self) -> list[str]:
        """A line for each reason why rules were skipped."""
        by_reason = defaultdict(list)
        for (rule, reason), count in sorted(self.skipped.items()):
            by_reason[reason].append(f"{rule} ({count})")
        return [printable(f"skipped, {reason}: {', '.join(rules)}") for reason, rules in by_reason.items()]


def snapshot() -> Tally:
    totals: list[tuple[Entry, int]] = [((each.kind, key), n) for each in _ALL for key, n in list(each.items())]
    totals += [(("passes", key), counter.count) for key, counter in list(_passes.items())]
    return Tally.of([*totals, *(_ledger.totals() if _ledger else ())])


def take_back(tally: Tally) -> None:
    for counts in _ALL:
        for key, count in getattr(tally, counts.kind).items():
            counts[key] -= count
