"""A file of accepted findings. Each is known by its file, function, rule, code and origin, so lines may move."""

import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shapecheck.core.base import baselines
from shapecheck.static.source.index import Index
from shapecheck.static.verdicts.results import Problem, Results

_FIELDS = ("path", "function", "rule", "level", "code", "origin")
_Key = tuple[str, ...]


class Baseline:
    """Paths in it are relative to its own folder."""

    def __init__(self, file: Path, must_exist: bool) -> None:
        self._file, self._index = Path(os.path.abspath(file)), Index()
        self._read(file, must_exist)

    def _read(self, file: Path, must_exist: bool) -> None:
        with baselines.reading(file, must_exist) as self._stored:
            self._known = Counter[_Key](
                tuple(str(entry[name]) for name in _FIELDS) for entry in self._stored["findings"]
            )

    def _name(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._file.parent)).as_posix()

    def _key(self, problem: Problem) -> _Key:
        site, finding = problem.site, problem.finding
        lines = self._index.source(site.path).text.split("\n")[site.line - 1 : site.last_line]
        lines[0] = lines[0].encode()[site.column :].decode(errors="ignore")
        # What a formatter may change is left out.
        code = re.sub(r",(?=[)\]}])", "", re.sub(r"#.*|\s|\\$", "", "\n".join(lines), flags=re.M)).replace('"', "'")
        return self._name(site.path), site.function, finding.rule, finding.level, code, problem.origin

    def apply(self, results: Results) -> None:
        """Take out the accepted findings. If there are more alike than were accepted, the later ones stay."""
        left, before = Counter(self._known), len(results.problems)
        for route in sorted(results.routes):
            if left[key := self._key(results.routes[route])] > 0:
                left[key] -= 1
                del results.routes[route]
        results.accepted = before - len(results.problems)

    def update(self, results: Results, checked: Collection[Path]) -> None:
        """Entries for files that still exist, but were not checked now, are kept."""
        baselines.update(self._file, lambda: self._updated(results, checked))

    def _updated(self, results: Results, checked: Collection[Path]) -> dict[str, Any]:
        self._read(self._file, must_exist=False)
        names = set(map(self._name, checked))
        others = [
            key for key in self._known.elements() if key[0] not in names and (self._file.parent / key[0]).exists()
        ]
        self._known = Counter([*others, *map(self._key, results.routes.values())])
        entries = [dict(zip(_FIELDS, key, strict=True)) for key in sorted(self._known.elements())]
        return self._stored | {"findings": entries}
