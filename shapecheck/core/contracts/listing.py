"""Knows the built-in contracts by name, so that a process imports only the kernels that it meets.

`make docs` writes the list. A module that it lacks is imported at once.
"""

import importlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from shapecheck.core.base.errors import ContractError
from shapecheck.core.contracts.contract import Contract

FILE = Path(__file__).with_name("listing.json")


class Listed(Contract):
    """It becomes a plain contract at the first look at more than its names, which imports `declarer`."""

    def __init__(self, declarer: str, module: str, guarded: bool, *spellings: str) -> None:
        self.name, self.spellings, self.module, self.guarded = spellings[0], spellings, module, guarded
        self._declarer, self._found = declarer, list[Contract]()

    def __getattr__(self, name: str) -> Any:
        importlib.import_module(self._declarer)  # This also waits for another thread that is importing it.
        if not self._found:
            raise ContractError(f"{self._declarer} does not declare {self.name} as {FILE} says; run `make docs`")
        vars(self).update(vars(self._found[-1]))
        self.__class__ = Contract  # type: ignore[assignment]
        return getattr(self, name)

    def stands_for(self, contract: Contract) -> bool:
        if is_same := (self.spellings, self.guarded) == (contract.spellings, contract.guarded):
            self._found.append(contract)
        return is_same


class Listing(NamedTuple):
    """`modules` has all that the list speaks for, and `conventions` those of them that declare one."""

    contracts: list[Listed]
    modules: frozenset[str]
    conventions: list[str]


def read() -> Listing:
    data = json.loads(FILE.read_bytes())
    return Listing([Listed(*row) for row in data["contracts"]], frozenset(data["modules"]), data["conventions"])
