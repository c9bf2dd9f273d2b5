"""A rule, and the record of its being broken."""

from dataclasses import dataclass
from typing import Literal

from shapecheck.core.errors import ContractError
from shapecheck.core.text import printable

Level = Literal["error", "warning"]


@dataclass(frozen=True)
class Rule:
    """A named condition.

    `reason` says what must hold, `hint` how to repair a call, `source` what the rule rests on.
    """

    name: str
    reason: str
    level: Level = "error"
    hint: str = ""
    source: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ContractError(f"a rule's name is a non-empty string, not {self.name!r}")
        if self.level not in ("error", "warning"):
            raise ContractError(f"rule {self.name}: level is 'error' or 'warning', not {self.level!r}")


@dataclass(frozen=True)
class Finding:
    """One broken rule. It holds text only, so it pickles and keeps no tensor alive."""

    rule: str
    level: Level
    message: str
    parameters: tuple[str, ...]
    condition: str = ""
    values: tuple[str, ...] = ()
    hint: str = ""
    op: str = ""
    location: str = ""

    def __str__(self) -> str:
        place = ", ".join(part for part in (self.location, self.op and f"calling {self.op}") if part)
        details = (
            place and f"--> {place}",
            self.condition and f"rule: {self.condition}",
            "   ".join(self.values),
            self.hint and f"help: {self.hint}",
        )
        lines = [f"{self.level}[{self.rule}]: {self.message}", *(f"  {line}" for line in details if line)]
        return "\n".join(map(printable, lines))
