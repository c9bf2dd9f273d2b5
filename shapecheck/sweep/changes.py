"""`--since`: the lines that have changed, and the scenarios that reached them in an earlier run."""

import ast
import bisect
import contextlib
import difflib
import functools
import hashlib
import json
import re
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from shapecheck.core.base.errors import SettingsError
from shapecheck.core.base.writing import write_whole
from shapecheck.sweep import ordering
from shapecheck.sweep.results import Lines, Outcome
from shapecheck.sweep.scenarios import Scenario

_Moved = dict[int, list[int]]


def _git(source: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", "-c", "core.quotePath=false", *arguments], cwd=source, capture_output=True)
    except OSError as error:
        raise SettingsError(f"--since needs git: {error}") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise SettingsError(f"--since: git cannot compare {source}: {cause}")
    return done.stdout.decode(errors="surrogateescape")


def _text(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def _is_code(row: bytes) -> bool:
    return row.strip()[:1] not in (b"", b"#")


def changed_since(reference: str, source: Path, package: str) -> Lines:
    """By the present numbers of Python files, new ones included. Code that is gone counts as the code around it."""
    files, changed = f"{package}/*.py", Lines()
    commit = _git(source, "rev-parse", "--verify", "--end-of-options", f"{reference}^{{commit}}").strip()
    options = "--unified=0 --no-color --no-ext-diff --no-renames --no-prefix --relative".split()
    for part in re.split(r"(?m)^diff --git ", _git(source, "diff", *options, commit, "--", files))[1:]:
        if name := re.search(r"(?m)^(?:\+\+\+|---) (?!/dev/null)([^\t\n]*)", part):
            lines, rows = changed.setdefault(name[1], set()), _text(source / name[1]).splitlines()
            code = [at for at, row in enumerate(rows, 1) if _is_code(row)]
            for start, count, body in re.findall(r"(?m)^@@ \S+ \+(\d+)(?:,(\d+))? @@.*\n((?:[-+\\].*\n?)*)", part):
                lines.update(added := range(int(start), int(start) + int(count or 1)))
                if re.search(r"(?m)^-[ \t]*[^#\s]", body) and {*added}.isdisjoint(code):
                    after = bisect.bisect(code, int(start))
                    lines.update([int(start), *code[max(after - 1, 0) : after + 1]])
    for new in filter(None, _git(source, "ls-files", "-z", "--others", "--exclude-standard", "--", files).split("\0")):
        changed[new] = set(range(1, len(_text(source / new).splitlines()) + 1))
    return changed


@functools.cache
def _statements(text: bytes, lines: Collection[int]) -> dict[int, tuple[range, bool]]:
    """For each line that is code: the lines of its statement, and whether that runs as the module is imported."""
    try:
        pending: list[tuple[ast.AST, bool]] = [(node, True) for node in ast.parse(text).body]
    except (SyntaxError, ValueError):
        return dict.fromkeys(lines, (range(0), True))
    found: dict[int, tuple[range, bool]] = {}
    rows = text.splitlines()
    for node, at_import in pending:
        inner = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.stmt | ast.ExceptHandler)]
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        pending += [(each, at_import and not is_function) for each in inner]
        if isinstance(node, ast.stmt) and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
            own = range(first, max(inner[0].lineno, first + 1) if inner else (node.end_lineno or first) + 1)
            stands_for = range(first, (node.end_lineno or first) + 1) if is_function else own
            code = [line for line in own if line in lines and _is_code(rows[line - 1])]
            found |= dict.fromkeys(code, (stands_for, at_import and not is_function))
    return found


def _functions_around(text: bytes, lines: set[int]) -> set[int]:
    statements = _statements(text, range(1, len(text.splitlines()) + 1)).values()
    return {
        line for own, at_import in set(statements) if not at_import and any(n in own for n in lines) for line in own
    }


class Reach:
    """The lines that each scenario reached, kept in `folder` with the text that they are lines of."""

    def __init__(self, source: Path, folder: Path) -> None:
        self._source, self._folder = source, folder
        self._earlier: dict[tuple[str, str], tuple[_Moved, _Moved]] = {}

    def _file(self, scenario: Scenario) -> Path:
        return self._folder / f"{hashlib.sha256(scenario.name.encode()).hexdigest()[:20]}.json"

    def store(self, scenario: Scenario, outcome: Outcome) -> None:
        """A run that was cut short says too little. A folder that cannot be written only makes `--since` run more."""
        with contextlib.suppress(OSError):
            if outcome.verdict == "unsupported" and not outcome.lines:
                return
            record = {}
            for name, lines in outcome.lines.items():
                digest = hashlib.sha256(text := _text(self._source / name)).hexdigest()[:20]
                if not (kept := self._folder / f"{digest}.txt").exists():
                    kept.write_bytes(text)
                record[name] = [digest, sorted(lines)]
            is_whole = all(failure.where for failure in outcome.errors)
            write_whole(
                self._file(scenario), json.dumps({"whole": is_whole, "seconds": outcome.seconds, "files": record})
            )

    def affects(self, scenario: Scenario, changed: Lines) -> bool:
        """True also where nothing is known: of a scenario that has not run, or of code that runs on import."""
        try:
            record = self._record(scenario)
            for name, lines in changed.items():
                statements = _statements(_text(self._source / name), frozenset(lines)).values()
                if any(at_import for _, at_import in statements) or not (self._source / name).exists():
                    return True
                digest, reached = record["files"].get(name, ["", []])
                before, gone = self._lines_before(name, digest) if digest and statements else ({}, {})
                wanted = {old for own, _ in statements for line in own for old in before.get(line, ())}
                wanted |= {old for line in lines for old in gone.get(line, ())}
                if not wanted.isdisjoint(reached):
                    return True
            return not record["whole"] and not changed.keys().isdisjoint(record["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return True

    def likeliest_first(self, groups: list[list[Scenario]], changed: Lines) -> list[list[Scenario]]:
        runs = [self._run_of(group) for group in groups]
        near = {name: _functions_around(_text(self._source / name), lines) for name, lines in changed.items()}
        return [groups[at] for at in ordering.likeliest_first(runs, near)]

    def _run_of(self, group: list[Scenario]) -> ordering.Run:
        lines, seconds = Lines(), 0.0
        for scenario in group:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                seconds += (record := self._record(scenario))["seconds"]
                for name, (_, reached) in record["files"].items():
                    lines.setdefault(name, set()).update(reached)
        return ordering.Run(lines, seconds)

    def _record(self, scenario: Scenario) -> Any:
        return json.loads(self._file(scenario).read_bytes())

    def _lines_before(self, name: str, digest: str) -> tuple[_Moved, _Moved]:
        """For each present line: the statements that were in its place, or else around it; and those that are gone."""
        if (name, digest) not in self._earlier:
            old, new = (self._folder / f"{digest}.txt").read_bytes(), _text(self._source / name)
            rows, found, gone = old.splitlines(), _Moved(), _Moved()
            statements = _statements(old, range(1, len(rows) + 1))
            for kind, a, b, c, d in difflib.SequenceMatcher(None, rows, new.splitlines(), autojunk=False).get_opcodes():
                replaced = [line for line in range(a + 1, b + 1) if line in statements]
                around = [
                    max((n for n in statements if n <= a), default=0),
                    min((n for n in statements if n > b), default=0),
                ]
                for line in range(c + 1, d + 1):
                    found[line] = [line - c + a] if kind == "equal" else replaced or around
                if kind != "equal":
                    gone |= dict.fromkeys(range(c + (c < d), d + 1 + (c == d)), replaced)
            self._earlier[name, digest] = found, gone
        return self._earlier[name, digest]


def unreached(changed: Lines, source: Path, outcomes: Mapping[Scenario, Outcome]) -> dict[str, list[int]]:
    """The changed lines inside functions that no scenario ran."""
    found = {}
    for name, lines in sorted(changed.items()):
        ran = set().union(*(outcome.lines.get(name, ()) for outcome in outcomes.values()))
        statements = _statements(_text(source / name), frozenset(lines))
        if missed := [n for n, (own, at_import) in sorted(statements.items()) if not at_import and ran.isdisjoint(own)]:
            found[name] = missed
    return found
