"""Sends a case through replay, a live call and the source check, which must agree."""

import dataclasses
import gc
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shapecheck.cases.files import Case
from shapecheck.cases.replay import Replay, filled, replay, settings_for
from shapecheck.core.base import counts, settings
from shapecheck.core.base.errors import ContractViolation
from shapecheck.core.base.judgement import REMAINING
from shapecheck.core.contracts import loading, registry, signatures
from shapecheck.core.contracts.declaring import reference_of
from shapecheck.core.values.described import Call, Described
from shapecheck.core.values.reading import capturing
from shapecheck.runtime.kernels import Kernel
from shapecheck.standins import installation
from shapecheck.standins.kernel import disagreement, stand_in_for
from shapecheck.static import run
from shapecheck.static.verdicts.results import PROVED
from shapecheck.testing.case_source import FIRST_LINE, source_of
from shapecheck.testing.saved import as_real

_MAX_BYTES = 2**26  # A larger call gets meta tensors, and so is checked but not computed.


class _Verdict(NamedTuple):
    """The names of the rules that a reader found broken, and of those that it could not judge."""

    broken: set[str]
    open: set[str]

    def excuses(self, rule: str) -> bool:
        return rule in self.broken | self.open or REMAINING in self.open


def check_parity(path: str | os.PathLike[str]) -> Counter[str]:
    """Raise `AssertionError` unless each reader of a case finds the rules that replay does, or says that it cannot.

    Each computed result must also have the shape and dtype that its contract describes. Returns what was compared.

    >>> assert check_parity("case.json")["found in source"] == 1
    """
    installation.load_contracts()
    if faults := [f"the pack {name!r} is broken: {cause}" for name in loading.broken for cause in loading.broken[name]]:
        raise AssertionError("\n".join(faults))
    outcome, compared = replay(Path(path)), Counter[str]()
    if outcome.case is None or outcome.error is not None:
        raise ValueError(f"{path}: {outcome.error}")
    if not all(registry.contracts_for(call.op) for call in outcome.case.calls):
        return Counter({"cases of @contract, not compared": 1})
    replayed = _Verdict({finding.rule for finding in outcome.findings}, set(outcome.skipped))
    given = dataclasses.replace(settings_for(outcome.case), mode="raise", cases=None)
    with settings.replaced(given), counts.discarded() as counted, warnings.catch_warnings(action="ignore"):
        faults = list(_call_live(outcome.case, outcome, compared))
        live = counts.Counts.of(counted.items())
        in_source, proved = _check_source(outcome.case, outcome)
    verdicts = {"live": _Verdict(set(live.violated), {rule for rule, _ in live.skipped}), "in source": in_source}
    for where, verdict in verdicts.items():
        faults += [f"replay finds {r}, which is missed {where}" for r in replayed.broken if not verdict.excuses(r)]
        faults += [f"{r} is found {where}, but not by replay" for r in verdict.broken if not replayed.excuses(r)]
        compared.update(f"{'found' if rule in verdict.broken else 'left open'} {where}" for rule in replayed.broken)
    faults += [f"replay finds {rule}, which is proved in source" for rule in proved]
    if faults:
        raise AssertionError("\n".join(f"{path}: {fault}" for fault in sorted(faults)))
    return compared


def _call_live(case: Case, outcome: Replay, compared: Counter[str]) -> Iterator[str]:
    """Each call goes to its stand-in, or without a reference to its guard. Gives what is wrong with the results."""
    results: list[Any] = []
    instances: dict[str, object] = {}
    generator = torch.Generator().manual_seed(0)
    for call, described in zip(case.calls, outcome.results, strict=True):
        size = sum(value.nbytes for value in call.arguments.values() if isinstance(value, Described))
        device, name = "cpu" if size <= _MAX_BYTES else "meta", registry.canonical(call.op)
        arguments = as_real(filled(dict(call.arguments), results, "kwargs"), device, generator)
        if registry.contracts_for(name)[0].is_method:
            kind, _, method = name.rpartition(".")
            if method == "__init__" or kind not in instances:
                instances[kind] = type(kind, (), {})()
            arguments.setdefault("self", instances[kind])
        try:
            results.append(_launch(Call(name, arguments, call.capturing), described))
        except ContractViolation:
            results.append(described)
        except NotImplementedError:
            compared["results not computed"] += 1
            results.append(described)
        except Exception as error:
            yield f"the reference for {name} fails on a call that its contract admits: {type(error).__name__}: {error}"
            return
        else:
            compared["results computed" if device == "cpu" and reference_of(name) else "results not computed"] += 1
            if reference_of(name) and (clash := disagreement(name, described, results[-1], arguments)):
                yield clash


def _launch(call: Call, described: Any) -> Any:
    if call.capturing:
        with capturing():
            return _launch(Call(call.op, call.arguments), described)
    if (reference := reference_of(call.op)) is None:
        guard = Kernel(call.op, signatures.UNKNOWN)
        return guard.call(lambda **given: given.get("self", described), (), dict(call.arguments))
    kernel = stand_in_for(call.op)
    return (kernel if call.arguments.keys().isdisjoint(reference.overload) else kernel.out)(**call.arguments)


def _check_source(case: Case, outcome: Replay) -> tuple[_Verdict, set[str]]:
    """The verdict, and the rules that are proved at a call where replay finds them broken."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "shapecheck_case.py")).write_text(source_of(case), encoding="utf-8")
        results = run.check([file], None)
    gc.unfreeze()  # A check freezes the heap, for a process that ends with it.
    if results.errors or results.faults:
        raise AssertionError("\n".join([*results.errors, *results.faults]))
    # Such a warning does not claim that the call is captured.
    broken = {p.finding.rule for p in results.problems if not p.finding.message.startswith("if this call is captured")}
    unproved = {rule for (_, rule), (verdict, _) in results.verdicts.items() if verdict != PROVED}
    proved = {(site.line - FIRST_LINE, rule) for (site, rule), (kind, _) in results.verdicts.items() if kind == PROVED}
    found = {(int(finding.location.rpartition(" ")[2]), finding.rule) for finding in outcome.findings}
    return _Verdict(broken, unproved - broken), {rule for _, rule in proved & found}
