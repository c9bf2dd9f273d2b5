"""This process's counts of calls checked and of rules held, violated and skipped."""

import contextlib
import json
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from shapecheck.core.base.text import counted, printable

K = TypeVar("K")

# The kind of a count, and what is counted.
Entry = tuple[str, Any]


class SharedCounts(Protocol):
    def add(self, entry: Entry, step: int) -> None: ...


class _Table(defaultdict[K, int]):
    """Only ever written with `+=` and `-=`, and read through `snapshot`."""

    kind: str


def _table(kind: str) -> _Table[Any]:
    table = _Table[Any](int)
    table.kind = kind
    return table


calls: _Table[str] = _table("calls")
held: _Table[str] = _table("held")
violated: _Table[str] = _table("violated")
skipped: _Table[tuple[str, str]] = _table("skipped")
uncovered: _Table[str] = _table("uncovered")
launches: _Table[str] = _table("launches")
_ALL: tuple[_Table[Any], ...] = (calls, held, violated, skipped, uncovered, launches)
_diverted = defaultdict[Entry, int](int)
_sinks: list[SharedCounts] = []


class _Thread(threading.local):
    set_aside: Counter[Entry] | None = None


_thread = _Thread()


def add(entry: Entry, step: int) -> None:
    if (set_aside := _thread.set_aside) is not None:
        set_aside[entry] += step
        return
    _diverted[entry] += step
    for sink in _sinks:
        sink.add(entry, step)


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
    return _passes.setdefault((op, rules), (_DivertedPasses if type(calls) is _DivertedTable else Passes)(op, rules))


class _DivertedTable(_Table[Any]):
    """Reads as zero, so that `+=` hands over just the step and threads cannot undo each other's counts."""

    def __getitem__(self, key: Any) -> int:
        return 0

    def __setitem__(self, key: Any, step: int) -> None:
        if step:
            add((self.kind, key), step)


class _DivertedPasses(Passes):
    __slots__ = ()

    @property
    def count(self) -> int:
        return 0

    @count.setter
    def count(self, step: int) -> None:
        if step:
            add(("passes", (self.op, self.rules)), step)


def share(sink: SharedCounts) -> None:
    """Give all later counts to `sink` too."""
    _sinks.append(sink)
    _divert()


def _divert() -> None:
    """Send all later counts through `add`. Checks hold on to their counters, so those change class in place."""
    if type(calls) is not _DivertedTable:
        for table in _ALL:
            table.__class__ = _DivertedTable
        for key, counter in list(_passes.items()):
            _diverted["passes", key] += counter.count
            counter.__class__ = _DivertedPasses


@dataclass
class Counts:
    """`uncovered` counts the calls of operators that have no contract. `launches` are the calls of Triton kernels."""

    calls: Counter[str] = field(default_factory=Counter)
    held: Counter[str] = field(default_factory=Counter)
    violated: Counter[str] = field(default_factory=Counter)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)
    uncovered: Counter[str] = field(default_factory=Counter)
    launches: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(*(a - b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def to_data(self) -> str:
        """ASCII text for another process: execnet refuses the lone surrogates that a name may hold."""
        return json.dumps([[[kind, key], n] for kind, table in vars(self).items() for key, n in table.items()])

    @staticmethod
    def from_data(data: str) -> "Counts":
        return Counts.of(json.loads(data))

    @staticmethod
    def of(totals: Iterable[tuple[Entry, int]]) -> "Counts":
        """Entries of other kinds are left out."""
        total = Counts()
        for (kind, key), count in totals:
            if kind == "passes":
                op, rules = key
                total.calls.update({op: count} if op else {})
                for rule in rules:
                    total.held[rule] += count
            elif kind in vars(total):
                vars(total)[kind][tuple(key) if kind == "skipped" else key] += count
        return total + Counts()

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


def snapshot() -> Counts:
    totals: list[tuple[Entry, int]] = [((each.kind, key), n) for each in _ALL for key, n in list(each.items())]
    totals += [(("passes", key), counter.count) for key, counter in list(_passes.items())]
    return Counts.of([*totals, *list(_diverted.items())])


@contextlib.contextmanager
def discarded() -> Iterator[Counter[Entry]]:
    """Sets aside what this thread counts, as when it judges a call again."""
    _divert()
    outer, _thread.set_aside = _thread.set_aside, Counter()
    try:
        yield _thread.set_aside
    finally:
        _thread.set_aside = outer
