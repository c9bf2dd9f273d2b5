"""Every rule that a report can name, and what it applies to."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from importlib import resources
from types import FunctionType
from typing import Any, NamedTuple

from shapecheck.core.base.rules import Rule
from shapecheck.core.contracts import callees, loading, registry
from shapecheck.core.contracts.contract import UNKNOWN_ARGUMENT
from shapecheck.core.contracts.conventions import CONVENTIONS

TRITON, SWEEP, SOURCE = "triton", "a sweep", "source code"

_MISSPELT = Rule(UNKNOWN_ARGUMENT, "a kernel has each keyword that it is given", hint="use this release's name for it")


class Entry(NamedTuple):
    """`users` are kernels, or else say where the rule is checked."""

    rule: Rule
    users: list[str]


def users() -> Iterator[tuple[str, list[Rule]]]:
    from shapecheck.device import rules as on_device
    from shapecheck.static.models import rules as in_source
    from shapecheck.sweep import results
    from shapecheck.triton.rules import RULES

    loading.load_packs()
    for name in registry.names():
        yield name, [rule for contract in registry.contracts_for(name) for rule in contract.rules]
    yield TRITON, list(RULES)
    yield SWEEP, [on_device.SYNC, on_device.COLLECTIVE, *results.RULES]
    bodies = [each.postcondition for each in CONVENTIONS if isinstance(each.postcondition, FunctionType)]
    promised = [rule for body in bodies for rule in callees.rules_of(body)]
    yield SOURCE, [*(rule for rule in vars(in_source).values() if isinstance(rule, Rule)), _MISSPELT, *promised]


def entries() -> dict[str, Entry]:
    """Kernels word one rule differently, so it gets the messages of all."""
    found: dict[str, Entry] = {}
    for user, rules in users():
        for rule in rules:
            first, known = found.get(rule.name, (rule, []))
            messages = tuple(dict.fromkeys([*first.messages, *rule.messages]))
            found[rule.name] = Entry(dataclasses.replace(first, messages=messages), list(dict.fromkeys([*known, user])))
    return found


@functools.cache
def examples() -> dict[str, dict[str, Any]]:
    """For each built-in rule, a `failing` case, a `repaired` one and its public `reports`. `make docs` writes them."""
    found: dict[str, dict[str, Any]] = json.loads((resources.files(__package__) / "examples.json").read_bytes())
    return found
