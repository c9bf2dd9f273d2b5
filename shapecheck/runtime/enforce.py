"""Acts on the findings of a live call: saves the case, then raises or warns."""

import os
import shlex
import sys
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

from shapecheck.core.base.errors import ContractViolation, ContractWarning
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.judgement import Judgement, short_path
from shapecheck.core.contracts import registry
from shapecheck.core.values.reading import is_capturing

__tracebackhide__ = True  # pytest then ends a traceback at the line that made the call.

_told: set[str] = set()

# Each is given a finding and the line about its saved case, before the finding is raised or shown.
listeners: list[Callable[[Finding, str | None], None]] = []
# Each is given a call that could be saved as a case, and what its contract may look up, before the listeners are.
keepers: list[Callable[[Judgement, Collection[str]], None]] = []


class SelfChecking:
    """A callable that enforces its own contract, so guards leave it alone."""


def enforce(judgement: Judgement, attributes: Collection[str] = (), can_replay: bool = True) -> None:
    """`attributes` are the names that the contract may look up on its arguments."""
    if not judgement.findings and not judgement.repeats:
        return
    note = _save(judgement, attributes, can_replay)
    for keeper in keepers if can_replay and judgement.findings else ():
        keeper(judgement, attributes)
    for finding in judgement.findings:
        announce(finding, note)
    if judgement.settings.mode != "warn" and any(finding.level == "error" for finding in judgement.findings):
        violation = ContractViolation(sorted(judgement.findings, key=lambda finding: finding.level))
        if note:
            violation.add_note(note)
        raise violation from None
    frame = judgement.caller
    for finding in judgement.findings:
        text = "\n".join(filter(None, (str(finding), note)))
        if frame is None:
            warnings.warn(text, ContractWarning, stacklevel=2)
        else:
            module = frame.f_globals.get("__name__")
            warnings.warn_explicit(text, ContractWarning, frame.f_code.co_filename, frame.f_lineno, module)


def announce(finding: Finding, note: str | None = None) -> None:
    for listener in listeners:
        listener(finding, note)


def warn_once(text: str, key: str | None = None) -> None:
    if (key or text) not in _told:
        _told.add(key or text)
        warnings.warn(text, ContractWarning, stacklevel=2)


def _save(judgement: Judgement, attributes: Collection[str], can_replay: bool) -> str | None:
    """A line about the saved case. Failing to save never hides the violation."""
    folder = judgement.settings.cases
    if folder is None:
        return None
    if not can_replay:
        return "  note: no case was saved, since a replay does not run the kernel"
    if "<" in judgement.op:
        return "  note: no case was saved, since a replay cannot reach what is defined inside a function"
    from shapecheck.cases.saving import save

    try:
        path = save(judgement, folder, is_capturing(), attributes)
    except Exception as error:
        return f"  note: the case could not be saved in {folder}: {error}"
    if path is None:
        return f"  note: the case was not saved, as {folder} has reached its limit"
    if "__main__" in (modules := _modules_for_replay(judgement)):
        return (
            f"  saved: {short_path(str(path))}\n  note: to replay it, move the contract from the script into a module"
        )
    options = [word for module in modules for word in ("--contracts", module)]
    roots = os.pathsep.join(dict.fromkeys(filter(None, map(_import_root, modules))))
    command = shlex.join(["shapecheck", "replay", *options, short_path(str(path))])
    return "  saved: " + f"PYTHONPATH={shlex.quote(roots)} " * bool(roots) + command


def _modules_for_replay(judgement: Judgement) -> list[str]:
    """Those with the call's contracts that are neither packs nor in the `contracts` setting."""
    contracts, parts = registry.contracts_for(judgement.op), judgement.op.split(".")
    prefixes = [name for cut in range(1, len(parts)) if (name := ".".join(parts[:cut])) in sys.modules]
    owners = [contract.module for contract in contracts if not contract.pack] if contracts else prefixes[-1:]
    return [owner for owner in dict.fromkeys(owners) if owner not in judgement.settings.contracts]


def _import_root(module: str) -> str | None:
    """The folder that a module was imported from, unless a replay looks there anyway."""
    if not (file := getattr(sys.modules.get(module), "__file__", None)):
        return None
    root = Path(file).parents[module.count(".") + (Path(file).stem == "__init__")]
    return None if root.name == "site-packages" or root in (Path.cwd(), Path.cwd() / "src") else short_path(str(root))
