"""What one stand-in package consists of."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from shapecheck.standins.changes import Changes

Members = Callable[[], Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Package:
    """Its parts are functions, since torch is not imported until a part is needed.

    `modules` take the place of any that exist, and `fallbacks` are provided where none does. `hooks` are run for
    other packages' modules, once those are loaded. `unknown` gives an attribute that no module lists, or None.
    """

    name: str
    modules: Mapping[str, Members]
    fallbacks: Mapping[str, Members] = dataclasses.field(default_factory=dict)
    hooks: Mapping[str, Callable[[Any, Changes], None]] = dataclasses.field(default_factory=dict)
    distribution: tuple[str, str] | None = None
    unknown: Callable[[str, str], Any] = lambda module, name: None
