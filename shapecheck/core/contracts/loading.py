"""Imports the installed packs, and the modules that the `contracts` setting names."""

import functools
import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from shapecheck.core.base import settings
from shapecheck.core.base.errors import ContractError, ContractWarning, SettingsError
from shapecheck.core.base.text import printable
from shapecheck.core.contracts import callees, declaring, listing, registry
from shapecheck.core.contracts.packages import PACKAGES

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint
    from importlib.resources.abc import Traversable

GROUP = "shapecheck.packs"
_REPORTED = "SHAPECHECK_REPORTED_PACKS"  # So that the processes below this one do not say it again.

# For each pack that has been loaded, the modules that came in with it.
imported: dict[str, list[str]] = {}
broken: dict[str, list[str]] = {}
report: Callable[[str], None] = functools.partial(warnings.warn, category=ContractWarning, stacklevel=2)


def load() -> None:
    load_contracts()
    given = settings.current()
    for name in given.contracts:
        assert given.file is not None
        load_module(name, given.file.parent, f"{given.file}: contracts")


def load_module(name: str, project: Path, named_by: str) -> None:
    if name in sys.modules:
        return
    load_packs()  # What the module declares is to replace theirs.
    added = [root for root in map(str, (project, project / "src")) if root not in sys.path]
    sys.path += added
    try:
        importlib.import_module(name)
    except ContractError:
        raise
    except Exception as error:
        raise SettingsError(f"{named_by}: cannot import {name!r} ({type(error).__name__}: {error})") from None
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in added]


@functools.cache
def outside_packs() -> "list[EntryPoint]":
    from importlib import metadata

    found = {point.value: point for point in metadata.entry_points(group=GROUP) if point.value != GROUP}
    return sorted(found.values(), key=lambda point: (point.name, point.value))


@functools.cache
def load_packs() -> None:
    """All that they declare: stand-ins and engines too."""
    load_contracts()
    _import_own(modules_of(GROUP))


def load_conventions() -> None:
    load_contracts()
    _import_own(_listing().conventions)


_listing = functools.cache(listing.read)


def _import_own(names: list[str]) -> None:
    """Any that is not listed has been tried. A package that the project has declared by now stays."""
    earlier = dict(PACKAGES)
    for name in filter(_listing().modules.__contains__, names):
        importlib.import_module(name)
    PACKAGES.update(earlier)


@functools.cache
def load_contracts() -> None:
    """Ours is the module that is named like the group. It is loaded even from a checkout that is not installed."""
    from importlib.metadata import EntryPoint

    points = [EntryPoint("shapecheck", GROUP, GROUP), *outside_packs()]
    broken.update({point.name: causes for point in points if point.value not in imported and (causes := _load(point))})
    for name, causes in broken.items():
        if name not in (reported := os.environ.get(_REPORTED, "")).split(","):
            os.environ[_REPORTED] = f"{reported},{name}"
            more = f" (and {len(causes) - 1} more)" * (len(causes) > 1)
            report(printable(f"the pack {name!r} is broken, so rules may be missing: {causes[0]}{more}"))


def _load(point: "EntryPoint") -> list[str]:
    """Import what can be imported of a pack, and return what went wrong."""
    faults: list[str] = []

    def attempt(what: str, step: Callable[[], object]) -> bool:
        try:
            step()
        except (Exception, SystemExit) as error:
            faults.append(f"{what}: {type(error).__name__}: {error}{raised_in_pack(error)}")
            return False
        return True

    if not (is_tested := point.module == GROUP):  # Our own tests verify ours, which spares each process the time.
        _import_own(modules_of(GROUP))  # What this pack declares is to replace that.
    imported[point.value], modules = [], set(sys.modules)
    contracts, references = set(registry.declared.values()), len(declaring.references)
    callees.pack_modules.add(home := point.module)
    if not attempt(point.value, point.load):
        return faults
    root = point.load()
    if callable(root):
        attempt(point.value, root)
    for listed in _listing().contracts if is_tested else ():
        key = listed.module, listed.name
        registry.declared[key] = registry.declared.pop(key, listed)
    for name in modules_of(home):
        if not (is_tested and name in _listing().modules):
            attempt(name, functools.partial(importlib.import_module, name))
    for key, contract in list(registry.declared.items()):
        if contract not in contracts or f"{contract.module}.".startswith(f"{home}."):
            contract.pack = point.name
            del registry.declared[key]  # Contracts come in the order of their packs.
            if is_tested or attempt(contract.module, functools.partial(getattr, contract, "declaration")):
                registry.declared[key] = contract
    registry.changed()
    for reference in [] if is_tested else declaring.references[references:]:
        attempt(home, reference.verify)
    imported[point.value] = sorted(sys.modules.keys() - modules)
    return faults


def raised_in_pack(error: BaseException) -> str:
    """The end of a message, if a pack's own line raised the error."""
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    return f" (at {frame.f_code.co_filename}:{line})" * callees.is_in_pack(str(frame.f_globals.get("__name__")))


def modules_of(package: str) -> list[str]:
    names = [name for name, file in files_of(package) if file.name.endswith(".py") and file.name != "__main__.py"]
    return [name.removesuffix(".__init__") for name in names if all(map(str.isidentifier, name.split(".")))]


def files_of(package: str) -> "Iterator[tuple[str, Traversable]]":
    """Each file in or below a package that is loaded, with the name that it would have as a module."""
    from importlib import resources

    pending = [(package, resources.files(package))] if hasattr(sys.modules.get(package), "__path__") else []
    for name, folder in pending:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.is_file():
                yield f"{name}.{entry.name.removesuffix('.py')}", entry
            elif entry.name.isidentifier() and entry.name != "__pycache__":
                pending.append((f"{name}.{entry.name}", entry))
