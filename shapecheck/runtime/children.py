"""Takes guards into the processes below `shapecheck run`, and brings back what they found."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from shapecheck.core.base import counts, settings
from shapecheck.core.base.counts import Counts
from shapecheck.core.base.findings import Finding
from shapecheck.core.contracts import loading, registry
from shapecheck.runtime import enforce, guards, shared_counts

_STARTUP = Path(__file__).parents[1] / "startup"
_MAX_FINDINGS = 200


def startup_path() -> str:
    """A PYTHONPATH with which a new process runs `startup/sitecustomize.py`."""
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != str(_STARTUP)]
    return os.pathsep.join([str(_STARTUP), *(others if any(others) else ())])


def prepare(folder: Path) -> dict[str, str]:
    """The environment of a command whose Python processes are to report to `folder`."""
    loading.load()
    given = settings.current()
    names = [spelling for name in registry.names() for spelling in registry.spellings(name)]
    packs = [point.module for point in loading.outside_packs()]
    plan = {
        # pytest loads its plugins, shapecheck among them, with a finder that goes before ours.
        "packages": sorted({"shapecheck", "pytest", *(name.partition(".")[0] for name in [*names, *packs])}),
        "packs": packs,
        # The project's modules may import anything, which is not safe in the middle of another import.
        "at_once": bool(given.contracts),
        "settings": given.file and str(given.file),
    }
    (folder / "plan.json").write_text(json.dumps(plan), encoding="ascii")
    environment = {**os.environ, "PYTHONPATH": startup_path(), "SHAPECHECK_RUN": str(folder)}
    if os.environ.get("SHAPECHECK_CASES", "").strip():
        environment["SHAPECHECK_CASES"] = str(given.cases)
    return environment


def join(folder: str, settings_file: str | None) -> None:
    """Guard this process for the rest of its life. `startup/sitecustomize.py` calls this."""
    if settings_file:
        settings.fallback_files.append(Path(settings_file))
        settings.forget()
    shared = shared_counts.SharedCounts(Path(folder))
    shown: dict[tuple[str, ...], str] = {}

    def record(finding: Finding, note: str | None) -> None:
        place = (
            finding.rule,
            finding.op,
            finding.location,
            *(finding.launch and (finding.launch, *finding.parameters)),
        )
        if place not in shown and len(shown) < _MAX_FINDINGS:
            shown[place] = "\n".join(filter(None, (str(finding), note)))
        shared.add(("finding", (finding.level, place, shown[place]) if place in shown else (finding.level, (), "")), 1)

    counts.share(shared)
    enforce.listeners.append(record)
    guards.guard_until_exit()
    calm_pytest()


def calm_pytest() -> None:
    """pytest warns about a plugin's package that was imported before it started, unless the docstring has this word."""
    for module in filter(None, map(sys.modules.get, ("shapecheck", "jaxtyping"))):
        module.__doc__ = f"{module.__doc__ or ''}\nPYTEST_DONT_REWRITE"


@dataclass(frozen=True)
class Outcome:
    """`findings` has a level and a text for each rule and calling line. `faults` say why processes went unguarded."""

    total: Counts
    findings: list[tuple[str, str]]
    has_errors: bool
    faults: list[str]


def collect(folder: Path) -> Outcome:
    totals = shared_counts.read(folder)
    found = sorted(key for kind, key in totals if kind == "finding")
    by_place = {place: (level, text) for level, place, text in reversed(found) if text}
    faults = {path.read_text(encoding="utf-8", errors="replace") for path in folder.glob("*.fault")}
    has_errors = any(level == "error" for level, _, _ in found)
    return Outcome(Counts.of(totals.items()), sorted(by_place.values()), has_errors, sorted(faults))
