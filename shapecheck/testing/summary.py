"""What the pytest summary says about the kernels that tests called."""

from collections.abc import Iterator

from shapecheck import packs
from shapecheck.core import registry
from shapecheck.core.tally import Tally
from shapecheck.core.text import counted, printable

NOTHING_CHECKED = (
    "NOTHING WAS CHECKED: --stand-ins was given, but no test called a kernel. "
    "Calls of a kernel that a test has replaced with a mock are not checked."
)


def calls_stand_ins(total: Tally) -> bool:
    packs.load_builtin()
    return any(contract.is_builtin for name in total.calls for contract in registry.contracts_for(name))


def kernels(total: Tally) -> Iterator[str]:
    """Each kernel's calls, and those of its rules that no call of any kernel came to."""
    packs.load_builtin()
    reached = {*total.held, *total.violated, *(rule for rule, _ in total.skipped)}
    for name, count in sorted(total.calls.items()):
        if contracts := registry.contracts_for(name):
            yield printable(f"{name}: {counted(count, 'call')}")
            if missed := sorted({rule.name for contract in contracts for rule in contract.rules} - reached):
                yield printable(f"  never reached: {', '.join(missed)}")
