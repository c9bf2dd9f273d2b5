"""What a check finds, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shapecheck.core.base.findings import Finding
from shapecheck.static.source.index import Site

PROVED, UNDECIDED, VIOLATED = range(3)
Verdicts = dict[tuple[Site, str], tuple[int, str]]


@dataclass
class Problem:
    """A finding at a site. `trace` holds the calls that lead there, and `conditions` the branches taken.

    `case` is the counterexample as a case file, if the finding is about a call that has a contract.
    """

    site: Site
    finding: Finding
    trace: list[Site]
    counterexample: dict[str, Any]
    conditions: list[tuple[Site, str]] = field(default_factory=list)
    case: dict[str, Any] | None = None

    @property
    def origin(self) -> str:
        return origin_of([*self.trace, self.site])


def origin_of(sites: Sequence[Site]) -> str:
    """The function that a chain of calls starts in."""
    return sites[0].function


@dataclass
class Results:
    """`verdicts` has the worst verdict for each site and rule, with the reason if that is undecided.

    Verdicts that come from starting a function `on_unknown_arguments` wait there, under that function, until it is
    known whether another file has `called` it. `accepted` counts the problems that a baseline has taken out.
    `routes` has a problem for each site, rule and origin, so that a baseline can tell a new caller from an old one.
    """

    verdicts: Verdicts = field(default_factory=dict)
    on_unknown_arguments: dict[Site, Verdicts] = field(default_factory=dict)
    called: set[Site] = field(default_factory=set)
    routes: dict[tuple[Site, str, str], Problem] = field(default_factory=dict)
    calls: set[Site] = field(default_factory=set)
    without_contract: dict[Site, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    files: int = 0
    accepted: int | None = None

    def note(self, site: Site, rule: str, verdict: int, reason: str = "", entry: Site | None = None) -> None:
        verdicts = self.verdicts if entry is None else self.on_unknown_arguments.setdefault(entry, {})
        if verdict > verdicts.get((site, rule), (-1, ""))[0]:
            verdicts[site, rule] = verdict, reason

    def is_open_to_proof(self, site: Site, rule: str, entry: Site | None) -> bool:
        earlier = (self.verdicts, self.on_unknown_arguments.get(entry, {}) if entry else {})
        return all(verdicts.get((site, rule), (PROVED,))[0] == PROVED for verdicts in earlier)

    def add(self, problem: Problem) -> None:
        key = problem.site, problem.finding.rule, problem.origin
        self.note(problem.site, problem.finding.rule, VIOLATED)
        if key not in self.routes or problem.finding.level < self.routes[key].finding.level:
            self.routes[key] = problem

    @property
    def problems(self) -> list[Problem]:
        """One for each site and rule, in order: the first error, or else the first warning."""
        shown: dict[tuple[Site, str], Problem] = {}
        for problem in sorted(self.routes.values(), key=lambda problem: problem.finding.level):
            shown.setdefault((problem.site, problem.finding.rule), problem)
        return [shown[key] for key in sorted(shown)]

    def include(self, other: "Results") -> None:
        for (site, rule), (verdict, reason) in other.verdicts.items():
            self.note(site, rule, verdict, reason)
        for problem in other.routes.values():
            self.add(problem)
        self.on_unknown_arguments |= other.on_unknown_arguments
        self.called |= other.called
        self.calls |= other.calls
        self.without_contract |= other.without_contract
        self.errors += other.errors
        self.faults += other.faults
        self.files += other.files

    def settle(self) -> None:
        """A function that another file calls is judged by those calls, as far as they reach."""
        judged_calls = {site[:4] for site in self.calls}
        self.without_contract = {s: name for s, name in self.without_contract.items() if s[:4] not in judged_calls}
        for is_called in (False, True):
            judged = {site for site, _ in self.verdicts} if is_called else set()
            for function in [
                function for function in self.on_unknown_arguments if (function in self.called) == is_called
            ]:
                for (site, rule), (verdict, reason) in self.on_unknown_arguments.pop(function).items():
                    if site not in judged:
                        self.note(site, rule, verdict, reason)

    def count(self, verdict: int) -> int:
        return sum(found == verdict for found, _ in self.verdicts.values())
