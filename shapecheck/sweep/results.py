"""What a sweep finds, as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shapecheck.core.base.counts import Counts
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.rules import Rule

EXCEPTION, WRONG_OUTPUT, HANG = "engine-exception", "wrong-output", "hang"
RULES = (
    Rule(EXCEPTION, "the engine serves a valid schedule without an exception", hint="start at the last frame shown"),
    Rule(WRONG_OUTPUT, "the engine's tokens are those of a plain model", hint="look at slots, positions and masks"),
    Rule(HANG, "each request is finished in time", hint="look for a rank or a request that is never scheduled"),
)
# The lines that ran, by the file's name below the engine's folder.
Lines = dict[str, set[int]]


class Case(NamedTuple):
    name: str
    data: dict[str, Any]


class Place(NamedTuple):
    """`name` is the file's path from the folder that holds its package, and `code` its line without layout."""

    path: str
    line: int
    function: str
    name: str
    code: str


@dataclass(frozen=True)
class Failure:
    """One finding in one scenario.

    `kind` tells causes apart that share a rule and a place: it is an exception's type, or what output is wrong. `where`
    is the first wrong token, and `draft` its place among drafts. `trace` leads to `place`.
    `rank` is the first that shows it, where there are several.
    """

    finding: Finding
    place: Place
    trace: tuple[Place, ...] = ()
    kind: str = ""
    where: str = ""
    case: Case | None = None
    rank: int | None = None
    draft: int = 0

    @property
    def cause(self) -> tuple[str, ...]:
        """It survives moved lines. Wrong output has no line of its own."""
        place = (
            ("",) * 3 if self.finding.rule == WRONG_OUTPUT else (self.place.name, self.place.function, self.place.code)
        )
        return (self.finding.rule, self.finding.level, self.kind, *place)


@dataclass
class Outcome:
    """`lacking` says why a scenario could not be judged. `worst` is the largest error of a log-probability.

    `reached` has what the run has done, in the words of a schedule's aim.
    """

    failures: list[Failure] = field(default_factory=list)
    lacking: str = ""
    seconds: float = 0.0
    worst: float = 0.0
    lines: Lines = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    reached: set[str] = field(default_factory=set)
    is_cut_short: bool = False

    def add(self, failures: Iterable[Failure]) -> None:
        """A cause counts once."""
        for failure in failures:
            if failure.cause not in [known.cause for known in self.failures]:
                self.failures.append(failure)

    def add_lines(self, lines: Lines) -> None:
        for name, numbers in lines.items():
            self.lines.setdefault(name, set()).update(numbers)

    @property
    def errors(self) -> list[Failure]:
        return [failure for failure in self.failures if failure.finding.level == "error"]

    @property
    def verdict(self) -> Literal["pass", "fail", "unsupported"]:
        return "fail" if self.errors else "unsupported" if self.lacking else "pass"
