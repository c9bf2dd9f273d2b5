"""The `contract_for` functions that a check applies. Those of packs are imported, and the project's own are read."""

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from shapecheck.core.contracts.contract import Contract
from shapecheck.static.source.index import Import, Source
from shapecheck.static.source.syntax import Definition, name_of


@dataclass
class ReadContract:
    name: str
    spellings: tuple[str, ...]
    module: str
    renamed: Mapping[str, str]
    source: Source
    node: Definition
    qualname: str


KnownContract = Contract | ReadContract


def read_contracts(
    sources: Iterable[Source], constant: Callable[[ast.expr, Source], object]
) -> Iterator[ReadContract | tuple[Source, ast.Call]]:
    """Each contract, or else the call of `contract_for` that cannot be read."""
    for source in sources:
        aliases = [name for name, found in source.bindings.items() if Import("shapecheck.contract_for") in found]
        decorated = {call: (name, node) for name, node, _ in source.functions for call in node.decorator_list}
        for call in source.nodes:
            if not isinstance(call, ast.Call) or name_of(call.func) not in ("contract_for", *aliases):
                continue
            given = dict(zip(["name"], call.args, strict=False)) | {k.arg or "name": k.value for k in call.keywords}
            options = {key: constant(node, source) for key, node in given.items()}
            others, renamed = options.get("aliases", ()), options.get("renamed") or {}
            listed = (options.get("name"), *(others if isinstance(others, tuple) else [others]))
            names = tuple(name for name in listed if isinstance(name, str))
            table = renamed if isinstance(renamed, dict) and all(type(to) is str for to in renamed.values()) else {}
            if names and call in decorated:
                qualname, node = decorated[call]
                yield ReadContract(names[0], names, source.name, table, source, node, qualname)
            if names != listed or table != renamed or call not in decorated:
                yield source, call
