"""Groups contracts by the function that they are for, whichever of its names each gives."""

from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar


class Named(Protocol):
    name: str
    spellings: tuple[str, ...]
    module: str


C = TypeVar("C", bound=Named)


class ContractIndex(Generic[C]):
    """A function's canonical name is the one in its first contract."""

    def __init__(self, contracts: Iterable[C]) -> None:
        self._homes: dict[str, str] = {}
        self._groups: dict[str, list[C]] = {}
        for contract in sorted(contracts, key=lambda contract: contract.name.endswith(".out")):
            spellings = list(map(self._normal, contract.spellings))
            known = {self._homes[name] for name in spellings if name in self._homes}
            home, *merged = sorted(known, key=list(self._groups).index) if known else spellings[:1]
            if merged:
                self._homes = {spelling: home if name in merged else name for spelling, name in self._homes.items()}
            earlier = [each for name in merged for each in self._groups.pop(name)]
            self._groups.setdefault(home, []).extend([*earlier, contract])
            self._homes |= dict.fromkeys(spellings, home)
        self.names = sorted(self._groups)
        self.owners = {name.rpartition(".")[0] for name in self._homes}

    def _normal(self, name: str) -> str:
        operator = name.removesuffix(".default").removesuffix(".out")
        return f"{self._homes.get(operator, operator)}.out" if name.endswith(".out") else operator

    def canonical(self, name: str) -> str:
        """An `.out` overload without a contract of its own goes by its operator's name."""
        if name.endswith((".out", ".default")) and (name := self._normal(name)) not in self._homes:
            name = name.removesuffix(".out")
        return self._homes.get(name, name)

    def contracts_for(self, name: str) -> tuple[C, ...]:
        """An operator's contracts also bind its `.out` overload, unless their module has one for that."""
        own = self._groups.get(name := self.canonical(name), [])
        general = self._groups.get(name.removesuffix(".out"), []) if name.endswith(".out") else []
        return (*(each for each in general if all(each.module != other.module for other in own)), *own)

    def spellings(self, name: str) -> list[str]:
        """All names of the function with this canonical name."""
        found = [spelling for contract in self._groups.get(name, ()) for spelling in contract.spellings]
        general = self.spellings(name.removesuffix(".out")) if name.endswith(".out") else []
        return list(dict.fromkeys([*found, *(f"{spelling.removesuffix('.default')}.out" for spelling in general)]))
