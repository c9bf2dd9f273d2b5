"""The sweep's part of a baseline: each accepted cause, and the scenarios that showed it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shapecheck.core.base import baselines
from shapecheck.sweep.causes import causes_of
from shapecheck.sweep.configurations import traits_of
from shapecheck.sweep.results import Failure, Outcome
from shapecheck.sweep.scenarios import Scenario

_FIELDS = ("rule", "level", "kind", "path", "function", "code")


@dataclasses.dataclass
class _Entry:
    """`scenarios` has, for wrong output, the first wrong token of each."""

    cause: tuple[str, ...]
    features: list[str]
    scenarios: dict[str, str]


class Baseline:
    def __init__(self, file: Path, engine: str, must_exist: bool) -> None:
        self._file, self._engine = file, engine
        self._read(must_exist)

    def _read(self, must_exist: bool) -> None:
        with baselines.reading(self._file, must_exist) as self._stored:
            own = self._stored.get("sweep", {}).get(self._engine, {"judged": [], "findings": []})
            self._judged = set(own["judged"])
            self._entries = [
                _Entry(tuple(entry[name] for name in _FIELDS), list(entry["features"]), dict(entry["scenarios"]))
                for entry in own["findings"]
            ]

    def accepts(self, scenario: Scenario, failure: Failure) -> bool:
        """A known cause is new in a scenario that was judged without it."""
        alike = [entry for entry in self._entries if entry.cause == failure.cause]
        if scenario.name in self._judged:
            return any(entry.scenarios.get(scenario.name) == failure.where for entry in alike)
        traits = traits_of(scenario.features, [name.removeprefix("no ") for entry in alike for name in entry.features])
        return any(traits.issuperset(entry.features) for entry in alike)

    def update(self, outcomes: Mapping[Scenario, Outcome]) -> None:
        """What it holds about scenarios that were not judged now is kept."""
        baselines.update(self._file, lambda: self._updated(outcomes))

    def _updated(self, outcomes: Mapping[Scenario, Outcome]) -> dict[str, Any]:
        self._read(must_exist=False)
        judged = {scenario.name for scenario, outcome in outcomes.items() if outcome.verdict != "unsupported"}
        for entry in self._entries:
            entry.scenarios = {name: where for name, where in entry.scenarios.items() if name not in judged}
        for cause in causes_of(outcomes):
            key, features = cause.failure.cause, list(cause.features)
            if not (alike := [entry for entry in self._entries if (entry.cause, entry.features) == (key, features)]):
                self._entries += (alike := [_Entry(key, features, {})])
            alike[0].scenarios |= {scenario.name: failure.where for scenario, failure in cause.seen.items()}
        self._entries = sorted((each for each in self._entries if each.scenarios), key=lambda e: (e.cause, e.features))
        self._judged |= judged
        own = {"findings": list(map(_written, self._entries)), "judged": sorted(self._judged)}
        return self._stored | {"sweep": self._stored.get("sweep", {}) | {self._engine: own}}


def _written(entry: _Entry) -> dict[str, Any]:
    rest = {"features": entry.features, "scenarios": dict(sorted(entry.scenarios.items()))}
    return dict(zip(_FIELDS, entry.cause, strict=True)) | rest
