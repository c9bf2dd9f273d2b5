"""Every contract known to this process, by the dotted name of the function that it is for."""

import functools
from collections.abc import Callable, Iterable

from shapecheck.core.contracts.contract import Contract
from shapecheck.core.contracts.declaration import Declaration
from shapecheck.core.contracts.index import ContractIndex
from shapecheck.core.contracts.listing import Listed

# By the module that declares each and its name. So in one module, a later contract replaces the earlier.
declared: dict[tuple[str, str], Contract] = {}
# Functions and dataclasses under `@contract`, whose saved calls can be replayed.
decorated: dict[str, Callable[[], Declaration]] = {}
listeners: list[Callable[[], None]] = []


def register(contract: Contract) -> None:
    known = declared.get(key := (contract.module, contract.name))
    if isinstance(known, Listed) and known.stands_for(contract):
        return
    if known and known.pack:  # The module is imported again, as after a test has restored `sys.modules`.
        contract.pack = known.pack
    else:
        declared.pop(key, None)
    declared[key] = contract
    changed()


def changed() -> None:
    for cached in (_index, contracts_for):
        cached.cache_clear()
    for listener in listeners:
        listener()


@functools.cache
def _index() -> ContractIndex[Contract]:
    """Packs go first, whenever the project's modules were imported."""
    return ContractIndex(sorted(declared.values(), key=lambda contract: contract.pack is None))


def canonical(name: str) -> str:
    return _index().canonical(name)


@functools.lru_cache(maxsize=4096)
def contracts_for(name: str) -> tuple[Contract, ...]:
    return _index().contracts_for(name)


def spellings(name: str) -> list[str]:
    return _index().spellings(name)


def never_called(called: Iterable[str]) -> list[str]:
    """The names of the project's own contracts that are not among `called`. A slip in a name shows only here."""
    seen = set(map(canonical, called))
    return [name for name in names() if name not in seen and not any(each.pack for each in contracts_for(name))]


def names() -> list[str]:
    return _index().names
