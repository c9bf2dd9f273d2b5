"""The output formats of `check`."""

import dataclasses
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from shapecheck.cli import annotations
from shapecheck.cli.output import finding_data, finding_text, value_text
from shapecheck.core.base.judgement import short_path
from shapecheck.core.base.text import counted, printable
from shapecheck.static.source.index import Site
from shapecheck.static.verdicts.results import PROVED, UNDECIDED, VIOLATED, Problem, Results

_RULES_SHOWN = 4
_FIRST_UNKNOWN = re.compile(
    r"^(nothing is known about .*?)(\.(shape|ndim|dtype|device|\w+\(\)))?(, .*| and \d+ more)?$"
)


def _place(site: Site) -> str:
    return f"{short_path(str(site.path))}:{site.line}"


def _undecided(results: Results) -> list[tuple[Site, str, str]]:
    return [(*key, reason) for key, (verdict, reason) in sorted(results.verdicts.items()) if verdict == UNDECIDED]


def _summary(results: Results) -> dict[str, int]:
    counts = {
        "proved": results.count(PROVED),
        "violated": results.count(VIOLATED),
        "undecided": results.count(UNDECIDED),
    }
    accepted = {} if results.accepted is None else {"in_baseline": results.accepted}
    calls = {"call_sites": len(results.calls), "without_contract": len(results.without_contract)}
    return {"files": results.files, **calls, **counts, **accepted}


def _summary_text(results: Results) -> str:
    found = _summary(results)
    errors = sum(problem.finding.level == "error" for problem in results.problems)
    unknown = f"; {counted(found['without_contract'], 'kernel call')} without a contract" * bool(
        found["without_contract"]
    )
    return (
        f"{counted(errors, 'error')}, {counted(len(results.problems) - errors, 'warning')} "
        f"in {counted(results.files, 'file')}; "
        f"{counted(found['call_sites'], 'call site')}: {counted(found['proved'], 'rule')} proved, "
        f"{found['violated']} violated, {found['undecided']} undecided{unknown}"
    ) + ("" if results.accepted is None else f"; {counted(results.accepted, 'finding')} in the baseline")


def _details(problem: Problem) -> list[str]:
    example = "   ".join(f"{name} = {value_text(value)}" for name, value in problem.counterexample.items())
    return [
        *([f"for example: {example}"] if example else []),
        *dict.fromkeys(f"when {text}   ({_place(site)})" for site, text in problem.conditions),
        *(f"via {site.function}   ({_place(site)})" for site in problem.trace),
        *([f"help: {problem.finding.hint}"] if problem.finding.hint else []),
    ]


def _by_cause(results: Results) -> Iterator[str]:
    """The cause that leaves most rules undecided comes first. Each has a line for each of its calls."""
    causes = defaultdict[str, list[tuple[Site, str]]](list)
    for site, rule, reason in _undecided(results):
        causes[_FIRST_UNKNOWN.sub(r"\1", reason)].append((site, rule))
    for cause, found in sorted(causes.items(), key=lambda pair: -len(pair[1])):
        yield f"{counted(len(found), 'rule')} undecided: {cause}"
        for place, group in itertools.groupby(found, lambda pair: _place(pair[0])):
            rules = [rule for _, rule in group]
            yield f"  {place}: {', '.join(rules[:_RULES_SHOWN])}" + f" and {len(rules) - _RULES_SHOWN} more" * (
                len(rules) > _RULES_SHOWN
            )


def _without_contract(results: Results) -> Iterator[str]:
    first = {name: site for site, name in sorted(results.without_contract.items(), reverse=True)}
    for name, count in Counter(sorted(results.without_contract.values())).most_common():
        yield f"{counted(count, 'call')} without a contract: {name}   ({_place(first[name])})"


def _text(results: Results, undecided: bool) -> str:
    blocks = []
    for problem in results.problems:
        location = f"{_place(problem.site)} in {problem.site.function}"
        head = finding_text(dataclasses.replace(problem.finding, location=location, values=(), hint=""))
        blocks.append("\n".join([head, *(f"  {printable(line)}" for line in _details(problem))]) + "\n")
    blocks += map(printable, [*_by_cause(results), *_without_contract(results)] if undecided else [])
    return "\n".join([*blocks, _summary_text(results)])


def _json(results: Results, undecided: bool) -> str:
    findings = [
        annotations.site_data(problem.site)
        | finding_data(problem.finding)
        | {"counterexample": problem.counterexample, "trace": list(map(annotations.site_data, problem.trace))}
        | {"conditions": [annotations.site_data(site) | {"condition": text} for site, text in problem.conditions]}
        for problem in results.problems
    ]
    report: dict[str, Any] = {"findings": findings, "summary": _summary(results)}
    if undecided:
        report["undecided"] = [
            annotations.site_data(site) | {"rule": rule, "reason": why} for site, rule, why in _undecided(results)
        ]
        report["without_contract"] = [
            annotations.site_data(site) | {"kernel": name} for site, name in sorted(results.without_contract.items())
        ]
    return json.dumps(report, indent=2)


def _github(results: Results, undecided: bool) -> str:
    lines = [
        annotations.github(p.finding.level, p.site, p.finding.rule, [p.finding.message, *_details(p)])
        for p in results.problems
    ]
    listed = _undecided(results) if undecided else []
    lines += [annotations.github("notice", site, f"undecided: {rule}", [reason]) for site, rule, reason in listed]
    return "\n".join([*lines, _summary_text(results)])


def _sarif(results: Results, undecided: bool) -> str:
    entries = [
        annotations.sarif_result(p.finding, [*p.trace, p.site], [p.finding.message, *_details(p)])
        | {"properties": {"counterexample": p.counterexample}}
        for p in results.problems
    ]
    listed = _undecided(results) if undecided else []
    for site, rule, reason in listed:
        place = {"message": annotations.sarif_message(reason), "locations": [annotations.sarif_location(site)]}
        entries.append({"ruleId": rule, "kind": "open", "level": "none", **place})
    hints = {rule: "" for _, rule, _ in listed} | {p.finding.rule: p.finding.hint for p in results.problems}
    return annotations.sarif(entries, hints, [*results.errors, *results.faults], _summary(results))


FORMATS: dict[str, Callable[[Results, bool], str]] = {"text": _text, "json": _json, "github": _github, "sarif": _sarif}
