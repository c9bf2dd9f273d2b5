"""Judges the calls of a case file. Nothing in the file is evaluated or imported."""

import dataclasses
import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shapecheck.cases.files import Case, read_case
from shapecheck.cases.values import CaseError, ResultOf
from shapecheck.core.base import counts, settings
from shapecheck.core.base.errors import ContractError, suggestion
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.judgement import Judgement
from shapecheck.core.base.text import printable
from shapecheck.core.contracts import loading, registry
from shapecheck.core.contracts.checking import begin_call, check_call
from shapecheck.core.contracts.declaration import Declaration
from shapecheck.core.specs import specs
from shapecheck.core.values import method_calls
from shapecheck.core.values.described import Call, Described, Record
from shapecheck.core.values.unknown import Unknown


@dataclass
class Replay:
    """`skipped` maps rule names to reasons. `error` says why the case could not be judged. `results` are described."""

    path: Path
    case: Case | None = None
    findings: list[Finding] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    results: list[Any] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        if self.error is not None:
            return "error"
        if any(finding.level == "error" for finding in self.findings):
            return "violation"
        return "warning" if self.findings else "pass"

    def skips(self) -> list[str]:
        return [printable(f"skipped {rule}: {reason}") for rule, reason in self.skipped.items()]

    def difference(self) -> str | None:
        """How the outcome differs from what the case expects, if it does."""
        if self.case is None or self.error is not None:
            return self.error
        expected, blames = self.case.expect, self.case.blames
        allowed = {"pass": ("pass", "warning"), "warning": ("warning", "violation"), "violation": ("violation",)}
        if self.outcome not in allowed[expected]:
            return f"expected {expected}, but the outcome is {self.outcome}"
        named = {name for finding in self.findings for name in finding.parameters}
        if blames and expected != "pass" and not named.intersection(blames):
            return f"expected a finding about {' or '.join(blames)}, but the findings name {', '.join(sorted(named))}"
        return None


def replay(path: Path) -> Replay:
    loading.load_packs()  # A case may name their enumerations.
    loading.load()
    outcome = Replay(path)
    try:
        outcome.case = read_case(path)
        judge_calls(outcome.case, outcome)
    except (CaseError, ContractError) as error:
        outcome.error = str(error)
    return outcome


def settings_for(case: Case) -> settings.Settings:
    project = settings.current()
    ignore = (*project.ignore, *case.settings.get("ignore", ()))
    versions = {**project.versions, **case.settings.get("versions", {})}
    return dataclasses.replace(dataclasses.replace(project, **case.settings), ignore=ignore, versions=versions)


def judge_calls(case: Case, outcome: Replay) -> list[Call]:
    """Fill in `outcome`, and return the calls with earlier results in place."""
    given, results = settings_for(case), outcome.results
    calls: list[Call] = []
    instances: dict[str, method_calls.Instance] = {}
    for at, saved in enumerate(case.calls):
        where = f"calls[{at}]"
        arguments = {name: filled(value, results, f"{where}.kwargs.{name}") for name, value in saved.arguments.items()}
        call = Call(saved.op, arguments, saved.capturing)
        judgement = Judgement(call.op, arguments, given=given)
        judgement.capturing = call.capturing
        if call.op in registry.decorated and not registry.contracts_for(call.op):
            result = _judge_decorated(registry.decorated[call.op](), judgement, case.results, at)
        else:
            result = _judge_kernel(judgement, arguments, instances, where)
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, Described) and part.origin is None:
                part.origin = call
        counts.calls[registry.canonical(call.op)] += 1
        calls.append(call)
        results.append(Unknown("an earlier call was refused") if result is None and judgement.broken else result)
        place = f"{outcome.path}, call {at}"
        outcome.findings += [dataclasses.replace(finding, location=place) for finding in judgement.findings]
        outcome.skipped |= judgement.skipped
    return calls


def _judge_kernel(
    judgement: Judgement, arguments: dict[str, Any], instances: dict[str, method_calls.Instance], where: str
) -> Any:
    """`instances` holds the latest object of each class, which a method's call without `self` is made on."""
    contracts = registry.contracts_for(judgement.op)
    if not contracts:
        hint = suggestion(judgement.op, [*registry.names(), *registry.decorated], 0.9)
        advice = hint or "; if it is your own, name its module with --contracts, or in the `contracts` setting"
        advice = f"; the pack {min(loading.broken)!r} is broken" if loading.broken and not hint else advice
        raise CaseError(f"{where}.op: no contract is known for {judgement.op!r}{advice}")
    kind, _, method = registry.canonical(judgement.op).rpartition(".")
    if "self" not in arguments and any(contract.is_method for contract in contracts):
        if method == "__init__" or kind not in instances:
            instances[kind] = method_calls.Instance([kind], {})
        arguments["self"] = instances[kind]
    _check_present(sorted(name for contract in contracts for name in contract.required), judgement, where)
    if check_call(judgement).faults:
        raise CaseError(judgement.faults[0])
    if remember := begin_call(judgement):
        remember(judgement.described)
    if method == "__init__" and "self" in arguments:
        return arguments["self"]
    return None if isinstance(judgement.described, method_calls.Remembered) else judgement.described


def _judge_decorated(declaration: Declaration, judgement: Judgement, results: dict[int, Any], at: int) -> Any:
    arguments = dict(judgement.arguments)
    for name, parameter in declaration.signature.parameters.items():
        empty: Any = {inspect.Parameter.VAR_POSITIONAL: (), inspect.Parameter.VAR_KEYWORD: {}}
        default = empty.get(parameter.kind, parameter.default)
        if name in ("self", "cls") and default is parameter.empty:
            default = Unknown(f"the case does not hold {name}")
        if default is parameter.empty:
            _check_present([name], judgement, f"calls[{at}]")
        arguments.setdefault(name, default)
    if unknown := sorted(arguments.keys() - declaration.parameters):
        hint = suggestion(unknown[0], declaration.parameters)
        raise CaseError(f"calls[{at}].kwargs: {judgement.op} has no parameter {unknown[0]!r}{hint}")
    bindings = declaration.judge(judgement, arguments)
    if at in results:
        declaration.judge_result(judgement, bindings, results[at])
        return results[at]
    unjudged = [condition.text for condition in declaration.ensures]
    judgement.skip(unjudged + ["result"] * (declaration.result is not specs.ANYTHING), "the case holds no result")
    return Unknown("the case holds no result")


def _check_present(names: list[str], judgement: Judgement, where: str) -> None:
    for name in names:
        if name not in judgement.arguments:
            near = suggestion(name, judgement.arguments, 0.75).replace("did you mean", "is it misspelt as")
            raise CaseError(f"{where}.kwargs: {judgement.op} needs {name!r}{near}")


def filled(value: Any, results: list[Any], where: str) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(item if type(item) is int else filled(item, results, where) for item in value)
    if isinstance(value, dict):
        return {key: filled(item, results, where) for key, item in value.items()}
    if isinstance(value, Record):
        return Record(value._classes, filled(value._fields, results, where))
    if not isinstance(value, ResultOf):
        return value
    if not 0 <= value.call < len(results):
        raise CaseError(f"{where}: result_of {value.call} is not an earlier call")
    result = results[value.call]
    if result is None:
        raise CaseError(f"{where}: the contract of call {value.call} describes no result")
    if value.index is None or isinstance(result, Unknown):
        return result
    if not isinstance(result, tuple | list) or not 0 <= value.index < len(result):
        raise CaseError(f"{where}: the result of call {value.call} has no item {value.index}")
    return result[value.index]
