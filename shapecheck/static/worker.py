"""Checks files one at a time, in one process."""

import gc
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from shapecheck.core.base import settings
from shapecheck.core.base.errors import SettingsError
from shapecheck.core.base.judgement import REMAINING
from shapecheck.core.contracts import callees, loading, registry
from shapecheck.core.contracts.index import ContractIndex
from shapecheck.static.cache import Evidence, outside_packs
from shapecheck.static.source.index import Index, Site, Source, SourceError, Use
from shapecheck.static.source.known import KnownContract, ReadContract, read_contracts
from shapecheck.static.source.reach import Reach, hooks_in
from shapecheck.static.symbolic import terms
from shapecheck.static.verdicts.results import UNDECIDED, Results

# Syntax trees take some forty times their source. Past this much idle source they are dropped.
_SOURCE_KEPT = 5 * 2**20
_RECENT_CHECKS = 12
_OBJECTS_KEPT = 500_000


class Worker:
    def __init__(self, files: Sequence[Path]) -> None:
        self.settings, self.index, self.checked = settings.current(), Index(), frozenset(files)
        self.evidence = Evidence(self.index, self.checked)
        declaring = filter(_declares_contracts, map(self.index.source, files))
        self.contract_sources = list(dict.fromkeys([*self._configured(), *declaring]))
        self._hooks = sorted({name for file in files for name in hooks_in(self.index.source(file))})
        self._prepared: tuple[Reach, ContractIndex[KnownContract]] | None = None
        self._common_uses: set[Use] = set()
        self._unread: list[Site] = []
        self._recent = deque[set[Use]](maxlen=_RECENT_CHECKS)

    @property
    def context(self) -> object:
        """All that bears on every file's results."""
        given = self.settings
        contracts = self.evidence.of(("file", str(source.path), "") for source in self.contract_sources)
        return (
            given.ignore,
            sorted(given.versions.items()),
            given.memory_budget,
            contracts,
            self._hooks,
            outside_packs(),
        )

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

    def _with_imports(self, sources: list[Source]) -> list[Source]:
        """Importing a module of contracts also declares those of its package, and of the modules that it imports."""
        for source in sources:
            package = self.index.find(source.name.rpartition(".")[0], source.roots) if "." in source.name else None
            for other in sorted(
                [*self.index.imported_by(source), package], key=lambda each: str(getattr(each, "path", ""))
            ):
                if isinstance(other, Source) and other not in sources and _may_declare(other):
                    sources.append(other)
        return sources

    def prepare(self) -> tuple[Reach, ContractIndex[KnownContract]]:
        """Loads the interpreter and the packs, which a run that is served from the cache does without."""
        from shapecheck.static import entries  # noqa: F401
        from shapecheck.static.assembly import FullGlobals
        from shapecheck.static.models.registry import FUNCTIONS

        if self._prepared is None:
            loading.load_conventions()
            has_budget = self.settings.memory_budget is not None
            # The model of an allocator applies the budget itself.
            known: dict[tuple[str, str], KnownContract] = {
                key: each
                for key, each in registry.declared.items()
                if each.pack and (each.guarded or each.name not in FUNCTIONS)
            }
            bare = FullGlobals(
                self.index, Reach(self.index, (), has_budget), self.settings, ContractIndex(known.values())
            )
            with self.index.recording() as self._common_uses:
                sources = self._with_imports([self.index.source(each.path) for each in self.contract_sources])
                for found in read_contracts([s for s in sources if not callees.is_in_pack(s.name)], bare.constant):
                    if isinstance(found, ReadContract):
                        known[found.module, found.name] = found
                    else:
                        source, call = found
                        self._unread.append(Site(source.path, call.lineno, call.col_offset, call.lineno, "<module>"))
            contracts = ContractIndex(known.values())
            names = [spelling.split(".") for name in contracts.names for spelling in contracts.spellings(name)]
            # A method's name says nothing about which class is meant, nor an overload's about its operator.
            last = {n[-2] if n[-2][0].isupper() or n[-1] in ("out", "default") else n[-1] for n in names if len(n) > 1}
            self._prepared = Reach(self.index, last, has_budget, self._hooks), contracts
        return self._prepared

    def check(self, path: Path) -> tuple[Results, list[list[str]]]:
        """The results, and the evidence that they rest on."""
        from shapecheck.static import entries
        from shapecheck.static.assembly import FullGlobals

        reach, contracts = self.prepare()
        if gc.get_count()[0] > _OBJECTS_KEPT:
            gc.collect(0)  # Syntax trees make full collections slow, so only recent garbage is collected.
        self._drop_idle_trees()
        with self.index.recording() as uses:
            source = self.index.source(path)
            try:
                source.check_depth()
            except SourceError as error:
                results = Results(errors=[f"{source.path}: {error}"])
            else:
                terms.reset()
                uses |= self._common_uses
                results = entries.FileCheck(
                    FullGlobals(self.index, reach, self.settings, contracts), source, self.checked
                ).run()
                for site in self._unread:
                    results.note(
                        site, REMAINING, UNDECIDED, "this use of contract_for cannot be read, so calls may go unchecked"
                    )
        self._recent.append(uses)
        return results, self.evidence.of(uses)

    def _drop_idle_trees(self) -> None:
        """Modules that many files import stay, or they would be parsed again for each."""
        used = Counter(use for uses in self._recent for use in uses)
        idle = [source for source in self.index.parsed() if used["file", str(source.path), ""] < 2]
        if sum(len(source.text) for source in idle) > _SOURCE_KEPT:
            for source in idle:
                source.drop_tree()
            gc.collect()


def _declares_contracts(source: Source) -> bool:
    try:
        return "contract_for" in source.text and bool(source.tree)
    except SourceError:
        return False


def _may_declare(source: Source) -> bool:
    try:
        return ("shapecheck" in source.text or source.path.stem == "__init__") and bool(source.tree)
    except SourceError:
        return False
