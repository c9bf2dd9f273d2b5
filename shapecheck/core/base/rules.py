"""A rule."""

from dataclasses import dataclass

from shapecheck.core.base.errors import ContractError
from shapecheck.core.base.findings import Level


@dataclass(frozen=True)
class Rule:
    """A named condition.

    `reason` says what must hold, `hint` how to repair a call, `source` what the rule rests on. `messages` are
    what the real kernel prints when the rule is broken: error codes, and phrases with `...` for the parts that vary.

    >>> ROWS = Rule("rows-mismatch", "the offsets cover every row", hint="slice off the padding")
    """

    name: str
    reason: str
    level: Level = "error"
    hint: str = ""
    source: str = ""
    messages: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ContractError(f"a rule's name is a non-empty string, not {self.name!r}")
        if self.level not in ("error", "warning"):
            raise ContractError(f"rule {self.name}: level is 'error' or 'warning', not {self.level!r}")


MEMORY_BUDGET = Rule(
    "memory-budget",
    "no one tensor may exceed the memory budget",
    hint="build only the part that the kernel reads, or build it in tiles",
    source="the project's own budget; vllm-ascend#1551",
    messages=(
        "NPU out of memory",
        "CUDA out of memory",
        "HIP out of memory",
        "DefaultCPUAllocator: can't allocate memory",
    ),
)
