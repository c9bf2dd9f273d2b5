"""This process's counts of calls checked and of rules held, violated and skipped."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from shapecheck.core.text import counted, printable

calls: defaultdict[str, int] = defaultdict(int)
held: defaultdict[str, int] = defaultdict(int)
violated: defaultdict[str, int] = defaultdict(int)
skipped: defaultdict[tuple[str, str], int] = defaultdict(int)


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
    return _passes.setdefault((op, rules), Passes(op, rules))


@dataclass
class Tally:
    calls: Counter[str] = field(default_factory=Counter)
    held: Counter[str] = field(default_factory=Counter)
    violated: Counter[str] = field(default_factory=Counter)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(*(a - b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def to_data(self) -> dict[str, Any]:
        """Lists, strings and numbers, to send to another process."""
        plain = {name: dict(getattr(self, name)) for name in ("calls", "held", "violated")}
        return {**plain, "skipped": [[*key, count] for key, count in self.skipped.items()]}

    @staticmethod
    def from_data(data: dict[str, Any]) -> "Tally":
        skips = Counter({(rule, reason): count for rule, reason, count in data["skipped"]})
        return Tally(Counter(data["calls"]), Counter(data["held"]), Counter(data["violated"]), skips)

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
    tally = Tally(Counter(calls), Counter(held), Counter(violated), Counter(skipped))
    for counter in list(_passes.values()):
        if counter.op:
            tally.calls[counter.op] += counter.count
        for rule in counter.rules:
            tally.held[rule] += counter.count
    return tally + Tally()
