"""What the pytest summary says about the kernels that tests called."""

from collections.abc import Iterator

from shapecheck.core.base.counts import Counts
from shapecheck.core.base.text import counted, printable
from shapecheck.core.contracts import loading, registry

NOTHING_CHECKED = (
    "NOTHING WAS CHECKED: --stand-ins was given, but no test called a kernel. "
    "Calls of a kernel that a test has replaced with a mock are not checked."
)


def calls_stand_ins(total: Counts) -> bool:
    loading.load_contracts()
    return bool(total.launches) or any(map(registry.contracts_for, total.calls))


def kernels(total: Counts) -> Iterator[str]:
    """Each kernel's calls, and those of its rules that no call of any kernel came to."""
    loading.load_contracts()
    reached = {*total.held, *total.violated, *(rule for rule, _ in total.skipped)}
    for name, count in sorted(total.calls.items()):
        if (contracts := registry.contracts_for(name)) or name in total.launches:
            yield printable(f"{name}: {counted(count, 'call')}")
            if missed := sorted({rule.name for contract in contracts for rule in contract.rules} - reached):
                yield printable(f"  never reached: {', '.join(missed)}")
