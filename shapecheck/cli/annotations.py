"""Findings for other programs: GitHub's annotations, and SARIF."""

import json
import os
import urllib.parse
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from shapecheck.cli import catalogue
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.judgement import short_path
from shapecheck.core.base.rules import Rule
from shapecheck.core.base.text import printable
from shapecheck.static.source.index import Site


def _path(site: Site) -> str:
    return short_path(str(site.path))


def site_data(site: Site) -> dict[str, Any]:
    return {"path": _path(site), "line": site.line, "function": site.function}


def github(level: str, site: Site, title: str, lines: list[str]) -> str:
    def escaped(text: str, reserved: str) -> str:
        return "".join(f"%{ord(c):02X}" if c in reserved else c for c in text)

    properties = {"file": _path(site), "line": site.line, "endLine": site.last_line, "title": printable(title)}
    head = ",".join(f"{name}={escaped(str(value), '%:,' + chr(10) + chr(13))}" for name, value in properties.items())
    return f"::{level} {head}::" + "%0A".join(escaped(printable(line), "%") for line in lines)


def sarif_location(site: Site) -> dict[str, Any]:
    path = Path(_path(site))
    uri = path.as_uri() if path.is_absolute() else urllib.parse.quote(os.fsencode(path.as_posix()))
    return {
        "physicalLocation": {
            "artifactLocation": {"uri": uri},
            "region": {"startLine": site.line, "endLine": site.last_line},
        },
        "logicalLocations": [{"fullyQualifiedName": site.function, "kind": "function"}],
    }


def sarif_message(text: str) -> dict[str, str]:
    """SARIF reads `[text](target)` as a link, and `{0}` as a placeholder."""
    return {"text": text.replace("](", "]\\(").replace("{", "{{").replace("}", "}}")}


def sarif_result(finding: Finding, route: Sequence[Site], lines: Sequence[str]) -> dict[str, Any]:
    """`route` ends at the finding."""
    return {
        "ruleId": finding.rule,
        "level": finding.level,
        "message": sarif_message("\n".join(lines)),
        "locations": [sarif_location(route[-1])],
        "codeFlows": [{"threadFlows": [{"locations": [{"location": sarif_location(site)} for site in route]}]}],
    }


def _descriptor(name: str, known: Mapping[str, catalogue.Entry], hint: str) -> dict[str, Any]:
    """A rule that no pack has is the project's own, and most often its text."""
    rule = known[name].rule if name in known else Rule(name, f"the rule {name} holds")
    full = "; ".join(filter(None, (rule.reason, rule.source)))
    texts = {"shortDescription": rule.reason or name, "fullDescription": full or name, "help": hint or full or name}
    return {"id": name} | {key: sarif_message(text) for key, text in texts.items()}


def sarif(results: list[dict[str, Any]], hints: Mapping[str, str], faults: Sequence[str], summary: object) -> str:
    """`hints` has one for each rule that occurs."""
    known = catalogue.entries() if hints else {}
    rules = [_descriptor(rule, known, hint) for rule, hint in sorted(hints.items())]
    notes = [{"level": "error", "message": sarif_message(short_path(text))} for text in faults]
    run = {
        "tool": {"driver": {"name": "shapecheck", "version": metadata.version("shapecheck"), "rules": rules}},
        "invocations": [{"executionSuccessful": not notes, "toolExecutionNotifications": notes}],
        "results": results,
        "properties": summary,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)
