"""Checks a set of files."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from shapecheck import packs
from shapecheck.core import registry, settings
from shapecheck.core.errors import SettingsError
from shapecheck.static.entries import FileCheck
from shapecheck.static.index import Index, Source, SourceError
from shapecheck.static.interpreter.world import World
from shapecheck.static.reach import Reach
from shapecheck.static.symbolic import terms
from shapecheck.static.verdicts.results import Results

_SKIPPED_FOLDERS = frozenset({"__pycache__", "node_modules", "site-packages"})
_RECURSION_LIMIT = 30_000
_STACK_BYTES = 512 * 2**20


def python_files(path: Path, errors: list[str]) -> Iterator[Path]:
    """A file, or the Python files below a folder, without hidden folders and virtual environments."""
    if not os.path.isdir(path):
        yield path
        return
    for root, folders, files in os.walk(
        path, onerror=lambda error: errors.append(f"{error.filename}: {error.strerror}")
    ):
        kept = (name for name in folders if name[0] != "." and name not in _SKIPPED_FOLDERS)
        folders[:] = sorted(name for name in kept if not os.path.exists(os.path.join(root, name, "pyvenv.cfg")))
        yield from (Path(root, name) for name in sorted(files) if name.endswith(".py") and name[0] != ".")


class Checker:
    def __init__(self, files: Sequence[Path]) -> None:
        packs.load_builtin()
        self.settings, self.index = settings.current(), Index()
        self.sources = list(dict.fromkeys(map(self.index.source, files)))
        self.checked = frozenset(source.path for source in self.sources)
        self.contract_sources = [*self._configured(), *filter(_declares_contracts, self.sources)]
        self.contract_sources = list(dict.fromkeys(self.contract_sources))
        has_budget = self.settings.memory_budget is not None
        own = World(self.index, Reach(self.index, (), has_budget), self.settings, self.contract_sources).own_contracts
        builtin = [c for name in registry.names() for c in registry.contracts_for(name) if c.is_builtin and c.guarded]
        functions = [name for c in builtin for name in (c.name, *c.aliases) if not name.split(".")[-2][0].isupper()]
        self.reach = Reach(self.index, {name.rpartition(".")[2] for name in (*functions, *own)}, has_budget)

    def _configured(self) -> Iterator[Source]:
        """The modules of the `contracts` setting, which are read here and not imported."""
        for name in self.settings.contracts:
            assert self.settings.file is not None
            folder = self.settings.file.parent
            found = self.index.find(name, (folder, folder / "src", *map(Path, filter(None, sys.path))))
            try:
                if not isinstance(found, Source):
                    raise SourceError("there is no such module")
                found.check_depth()
            except SourceError as error:
                raise SettingsError(f"{self.settings.file}: contracts: cannot read {name!r}: {error}") from None
            yield found

    def check(self, source: Source) -> Results:
        gc.collect(0)  # Syntax trees make full collections slow, so only each file's own garbage is collected.
        terms.reset()
        try:
            source.check_depth()
        except SourceError as error:
            return Results(errors=[f"{source.path}: {error}"])
        return FileCheck(
            World(self.index, self.reach, self.settings, self.contract_sources), source, self.checked
        ).run()


def _declares_contracts(source: Source) -> bool:
    try:
        return "contract_for" in source.text and "shapecheck.packs" not in source.name and bool(source.tree)
    except SourceError:
        return False


def check(files: Sequence[Path], on_progress: Callable[[], None] = lambda: None) -> Results:
    """Runs on a thread of its own, whose stack is deep enough for the deepest source that is accepted."""
    results = Results()
    raised: list[BaseException] = []

    def work() -> None:
        try:
            checker = Checker(files)
            for source in checker.sources:
                results.include(checker.check(source))
                on_progress()
        except BaseException as error:
            raised.append(error)

    limit, stack = sys.getrecursionlimit(), threading.stack_size(_STACK_BYTES)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    collects = gc.isenabled()
    gc.disable()
    try:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join()
    finally:
        sys.setrecursionlimit(limit)
        threading.stack_size(stack)
        if collects:
            gc.freeze()
            gc.enable()
    if raised:
        raise raised[0]
    return results
