"""Keeps each file's results, with all that they rest on.

An entry is JSON behind its own checksum, written and then renamed. One that is damaged or stale is a miss.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import sys
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from shapecheck.core.base import versions
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.writing import write_whole
from shapecheck.core.contracts import loading
from shapecheck.static.source.index import Index, Site, Use
from shapecheck.static.verdicts.results import Problem, Results, Verdicts

FOLDER = ".shapecheck_cache"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@functools.cache
def _own_code() -> str:
    """The checker and its packs, and the libraries that its verdicts depend on."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    libraries = [sys.version, *map(versions.installed, ("z3-solver", "jaxtyping"))]
    return _digest(b"\0".join([ascii(libraries).encode(), *(file.read_bytes() for file in files)]))


def outside_packs() -> list[tuple[str, str]]:
    """The files of other packs, and of the modules that they bring in. Ours is part of `_own_code`."""
    if not loading.outside_packs():
        return []
    loading.load_contracts()
    found = []
    for point in loading.outside_packs():
        paths = [
            getattr(sys.modules.get(name), "__file__", None) for name in (point.module, *loading.imported[point.value])
        ]
        files = [*(file for _, file in loading.files_of(point.module)), *map(Path, filter(None, paths))]
        found.append((point.value, _digest(b"\0".join(file.read_bytes() for file in files if file.is_file()))))
    return found


class Evidence:
    """What the things that a check has used are like now."""

    def __init__(self, index: Index, checked: Container[Path]) -> None:
        self._index, self._checked = index, checked
        self._seen: dict[Use, str] = {}

    def of(self, uses: Iterable[Use]) -> list[list[str]]:
        return [[*use, self.state(use)] for use in sorted(uses)]

    def state(self, use: Use) -> str:
        if use not in self._seen:
            self._seen[use] = self._look(*use)
        return self._seen[use]

    def _look(self, kind: str, name: str, detail: str) -> str:
        if kind == "version":
            return str(versions.installed(name))
        if kind == "module":
            found = self._index.find_in(_path(name), detail)
            return str(getattr(found, "path", found))
        source = self._index.source(_path(name))
        return f"{source.digest} {source.path in self._checked} {source.name} {list(map(str, source.roots))}"


class Cache:
    """`context` is whatever bears on every file, such as the settings."""

    def __init__(self, folder: Path, context: object) -> None:
        self._folder, self._context = folder, _digest(f"{_own_code()}{context!a}".encode())

    def _entry(self, file: Path) -> Path:
        return self._folder / _digest(os.fsencode(file))[:32]

    def _checksum(self, file: Path, body: str) -> str:
        return _digest(self._context.encode() + os.fsencode(file) + body.encode())

    def load(self, file: Path, evidence: Evidence) -> Results | None:
        try:
            checksum, _, body = self._entry(file).read_text(encoding="utf-8").partition("\n")
            if checksum != self._checksum(file, body):
                return None
            uses, results = json.loads(body)
            is_fresh = all(evidence.state((kind, name, detail)) == state for kind, name, detail, state in uses)
            return _decoded(results) if is_fresh else None
        except (OSError, ValueError, TypeError, LookupError):
            return None

    def store(self, file: Path, uses: list[list[str]], results: Results) -> None:
        """A folder that cannot be written only makes the next run slower."""
        body = json.dumps([uses, _encoded(results)], default=str)
        with contextlib.suppress(OSError):
            if not (self._folder / ".gitignore").exists():
                self._folder.mkdir(exist_ok=True)
                (self._folder / ".gitignore").write_text("*\n", encoding="ascii")
            write_whole(self._entry(file), f"{self._checksum(file, body)}\n{body}")


def _encoded(results: Results) -> dict[str, Any]:
    return {
        "verdicts": _listed(results.verdicts),
        "on_unknown_arguments": [
            [function, _listed(verdicts)] for function, verdicts in results.on_unknown_arguments.items()
        ],
        "called": sorted(results.called),
        "problems": [vars(p) | {"finding": dataclasses.asdict(p.finding)} for p in results.routes.values()],
        "calls": sorted(results.calls),
        "without_contract": list(results.without_contract.items()),
        "errors": results.errors,
        "files": results.files,
    }


def _listed(verdicts: Verdicts) -> list[list[Any]]:
    return [[*key, *verdict] for key, verdict in verdicts.items()]


def _verdicts(listed: list[list[Any]]) -> Verdicts:
    return {(_site(site), rule): (verdict, reason) for site, rule, verdict, reason in listed}


@functools.lru_cache(maxsize=256)
def _path(text: str) -> Path:
    return Path(text)


def _site(fields: list[Any]) -> Site:
    return Site(_path(fields[0]), *fields[1:])


def _decoded(data: dict[str, Any]) -> Results:
    results = Results(calls=set(map(_site, data["calls"])), errors=data["errors"], files=data["files"])
    results.verdicts, results.called = _verdicts(data["verdicts"]), set(map(_site, data["called"]))
    results.on_unknown_arguments = {
        _site(function): _verdicts(listed) for function, listed in data["on_unknown_arguments"]
    }
    results.without_contract = {_site(site): name for site, name in data["without_contract"]}
    for each in data["problems"]:
        finding = each["finding"] | {name: tuple(each["finding"][name]) for name in ("parameters", "values")}
        conditions = [(_site(site), text) for site, text in each["conditions"]]
        trace = list(map(_site, each["trace"]))
        results.add(
            Problem(_site(each["site"]), Finding(**finding), trace, each["counterexample"], conditions, each["case"])
        )
    return results
