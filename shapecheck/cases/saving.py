"""Saves a violation as a case file."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from shapecheck.cases.files import FORMAT, parse_case
from shapecheck.cases.replay import Replay, judge_calls
from shapecheck.cases.values import CaseError, Encoder
from shapecheck.core.base import counts
from shapecheck.core.base.errors import ContractError
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.judgement import NO_ACCELERATOR, WAIVED, Judgement
from shapecheck.core.base.versions import installed
from shapecheck.core.base.writing import turn_at, write_whole
from shapecheck.core.contracts import registry
from shapecheck.core.values.described import Call, is_tensor
from shapecheck.core.values.method_calls import calls_on
from shapecheck.core.values.plans import origin_of

MAX_PER_RULE = 20
MAX_CASES = 500
MAX_UNBLAMED_VALUES = 2**16  # A mask that was only probed would add megabytes to every case.
_PLACEMENT = frozenset({"device", "is_cpu", "is_cuda", "is_npu", "get_device"})

_full: set[tuple[Path, str]] = set()


def save(judgement: Judgement, folder: Path, capturing: bool, attributes: Collection[str]) -> Path | None:
    """Write the case unless the folder has it or is full, and return its path if it is there."""
    stem = _stem(judgement.op, _worst(judgement).rule)
    if (folder, stem) in _full:
        return None
    calls = calls_of(judgement, capturing, attributes)
    if (path := folder / name_of(judgement, calls)).exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    case = case_of(judgement, calls)
    with turn_at(folder):
        names = [name for name in os.listdir(folder) if re.search(r"--[0-9a-f]{12}\.json$", name)]
        if path.name in names:
            return path
        if len(names) >= MAX_CASES or sum(name.startswith(stem) for name in names) >= MAX_PER_RULE:
            _full.add((folder, stem))
            return None
        write(path, case)
    return path


def _worst(judgement: Judgement) -> Finding:
    return min(judgement.findings + judgement.repeats, key=lambda finding: finding.level)


def name_of(judgement: Judgement, calls: list[dict[str, Any]]) -> str:
    rules = [finding.rule for finding in judgement.findings + judgement.repeats]
    return file_name(judgement.op, _worst(judgement).rule, [calls, rules])


def case_of(judgement: Judgement, calls: list[dict[str, Any]]) -> dict[str, Any]:
    first, findings = _worst(judgement), judgement.findings + judgement.repeats
    title = first.message if first in judgement.findings else first.rule
    blames = [name for finding in findings for name in finding.parameters if name in judgement.arguments]
    case = case_data(title, first.location, first.level, blames, settings_of(judgement), calls)
    if unseen := _lost_on_replay(case):
        return {key: value for key, value in case.items() if key != "blames"} | {"expect": "pass", "note": unseen}
    return case


def _lost_on_replay(case: dict[str, Any]) -> str | None:
    """Why a replay cannot see what was broken, as with floating-point values. Such a case must not fail for ever."""
    outcome = Replay(Path())
    try:
        with counts.discarded():
            judge_calls(parse_case(json.loads(json.dumps(case))), outcome)
    except (CaseError, ContractError):
        return None
    if outcome.outcome in ("violation", case["expect"]):
        return None
    causes = outcome.skips() or ["the case does not hold what made an argument wrong, such as its exact type"]
    return "The call broke a rule that a replay cannot judge: " + "; ".join(causes)


def _digest(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def _stem(op: str, rule: str) -> str:
    """The digest tells apart functions and rules whose short forms are alike."""
    return f"{_slug(op.rpartition('.')[2])}--{_slug(rule)}--{_digest([op, rule])[:4]}"


def file_name(op: str, rule: str, contents: Any) -> str:
    return f"{_stem(op, rule)}{_digest(contents)[:8]}.json"


def case_data(
    title: str, source: str, level: str, blames: list[str], settings: dict[str, Any], calls: list[Any]
) -> dict[str, Any]:
    case = {
        "format": FORMAT,
        "title": title,
        "source": source,
        "expect": "violation" if level == "error" else "warning",
        "blames": list(dict.fromkeys(blames)),
        "settings": settings,
        "calls": calls,
    }
    return {key: value for key, value in case.items() if value}


def write(path: Path, case: Mapping[str, Any]) -> None:
    write_whole(path, _layout(case, 0) + "\n")


def _layout(value: Any, depth: int) -> str:
    """JSON with one argument to a line."""
    if (
        depth >= 4
        or not value
        or not (isinstance(value, dict) or (depth == 1 and isinstance(value, list) and isinstance(value[0], dict)))
    ):
        return json.dumps(value, allow_nan=False)
    if isinstance(value, dict):
        brackets, items = ("{}", [f"{json.dumps(key)}: {_layout(item, depth + 1)}" for key, item in value.items()])
    else:
        brackets, items = "[]", [_layout(item, depth + 1) for item in value]
    indent = "\n" + "  " * depth
    return brackets[0] + ",".join(f"{indent}  {item}" for item in items) + indent + brackets[1]


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9_]+", text))[:48] or "rule"


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if is_tensor(value):
            yield value
        elif isinstance(value, list | tuple):
            yield from filter(is_tensor, value)


def calls_of(judgement: Judgement, capturing: bool, attributes: Collection[str]) -> list[dict[str, Any]]:
    calls: list[dict[str, Any]] = []
    numbers: dict[int, int] = {}

    def earlier(array: Any) -> int | None:
        origin = origin_of(array)
        if origin is not None and id(origin) not in numbers:
            calls.append(form(origin))
            numbers[id(origin)] = len(calls) - 1
        return numbers.get(id(origin))

    def form(call: Call) -> dict[str, Any]:
        arguments = {name: encoder.encode(value) for name, value in call.arguments.items()}
        return {"op": call.op, **({"capturing": True} if call.capturing else {}), "kwargs": arguments}

    accelerated = any(not t.is_cpu and not t.is_meta for t in _tensors(judgement.arguments.values()))
    blamed = {name for finding in (*judgement.findings, *judgement.repeats) for name in finding.parameters}
    beside = _tensors(value for name, value in judgement.arguments.items() if name not in blamed)
    read = judgement.read - {id(tensor) for tensor in beside if tensor.numel() > MAX_UNBLAMED_VALUES}
    encoder = Encoder(read, attributes, accelerated or not _PLACEMENT.isdisjoint(attributes), earlier)
    # Calls on one object are saved without `self`, which in a case is the latest object of its class.
    history = calls_on(judgement.arguments.get("self"))
    for call in history:
        calls.append(form(call))
    given = {name: value for name, value in judgement.arguments.items() if name != "self" or not history}
    last = form(Call(judgement.op, given, capturing))
    if judgement.results:
        last["result"] = encoder.encode(judgement.results[0])
    return [*calls, last]


def settings_of(judgement: Judgement) -> dict[str, Any]:
    """What it takes to judge the call alike on another machine."""
    versions = {
        name: v
        for name in sorted(judgement.packages)
        if (v := judgement.settings.versions.get(name) or installed(name))
    }
    ignored = [rule for rule, reason in judgement.skipped.items() if reason in (WAIVED, NO_ACCELERATOR)]
    unguarded = any(not contract.guarded for contract in registry.contracts_for(judgement.op))
    table = {"versions": versions, "ignore": ignored, "memory-budget": unguarded and judgement.settings.memory_budget}
    return {key: value for key, value in table.items() if value}
