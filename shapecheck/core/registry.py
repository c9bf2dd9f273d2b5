"""Every contract known to this process, by the dotted name of the function that it is for."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shapecheck.core.contracts import Contract
    from shapecheck.core.declaration import Declaration

_OVERLOADS = (".out", ".default")

_contracts: dict[str, dict[str, "Contract"]] = {}
_aliases: dict[str, str] = {}

# Functions and dataclasses under `@contract`, whose saved calls can be replayed.
decorated: dict[str, Callable[[], "Declaration"]] = {}
listeners: list[Callable[[], None]] = []


def register(contract: "Contract") -> None:
    """Contracts from different modules add up. Within one module a later one replaces an earlier one."""
    _aliases.update(dict.fromkeys(contract.aliases, contract.name))
    _contracts.setdefault(canonical(contract.name), {})[contract.function.__module__] = contract
    for listener in listeners:
        listener()


def canonical(name: str) -> str:
    if name not in _contracts and name not in _aliases and name.endswith(_OVERLOADS):
        name = name.rpartition(".")[0]
    return _aliases.get(name, name)


def contracts_for(name: str) -> list["Contract"]:
    return list(_contracts.get(canonical(name), {}).values())


def names() -> list[str]:
    return sorted(_contracts)
