"""`shapecheck explain`."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from shapecheck.cases import saving
from shapecheck.cli import catalogue, logs
from shapecheck.cli.output import coloured, value_text
from shapecheck.core.base.errors import SettingsError, suggestion
from shapecheck.core.base.text import counted, decode, printable
from shapecheck.standins import installation

_IN_FULL = 5
_FILE_NAME = re.compile(r"\S*/\S*|\S+\.(log|txt|out|err)")
_COMMANDS = {
    catalogue.TRITON: "shapecheck run --stand-ins triton -- python YOUR_SCRIPT",
    catalogue.SWEEP: "shapecheck sweep YOUR_CHECKOUT",
}


@click.command()
@click.argument("what")
@click.option("--all", "shows_all", is_flag=True, help=f"Explain every match in full, not just the first {_IN_FULL}.")
@click.option("--save-cases", type=click.Path(path_type=Path), help="Save the calls that are shown in this folder.")
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True)
def explain(what: str, shows_all: bool, save_cases: Path | None, form: str) -> None:
    """Explain a rule. WHAT is its name, a vendor's error code or message, a log file, or - to read a log.

    Exits with 1 if no rule matches.
    """
    installation.load_contracts()
    entries = catalogue.entries()
    found = [logs.Match(what, "", len(what), False)] if what in entries else logs.matches(_log(what), entries)
    shown = found if shows_all or form == "json" else found[:_IN_FULL]
    for match in shown if save_cases else ():
        _save(match.name, save_cases or Path())
    if form == "json":
        click.echo(json.dumps({"matches": [_data(match, entries[match.name]) for match in found]}, indent=2))
    elif not found:
        click.echo(f"no match{suggestion(what[:80], entries, 0.8)}")
    else:
        if not found[0].phrase:
            click.echo(
                f"Only a code matches, which {counted(len(found), 'rule')} can cause. A full log may say which.\n"
            )
        for match in shown:
            head, *details = map(printable, _lines(match, entries[match.name]))
            click.echo("\n  ".join([coloured(entries[match.name].rule.level, head), *details]) + "\n")
        for rule in (entries[match.name].rule for match in found[len(shown) :]):
            click.echo(coloured(rule.level, printable(f"{rule.level}[{rule.name}]: {rule.reason}")))
    raise SystemExit(int(not found))


def _log(what: str) -> str:
    if what != "-" and not os.path.exists(what) and not _FILE_NAME.fullmatch(what):
        return what
    try:
        return decode(sys.stdin.buffer.read() if what == "-" else Path(what).read_bytes())
    except (OSError, ValueError) as error:
        raise SettingsError(f"{what}: cannot be read: {getattr(error, 'strerror', error)}") from None


def _cases(name: str) -> dict[str, dict[str, Any]]:
    return {kind: case for kind, case in catalogue.examples().get(name, {}).items() if kind != "reports"}


def _save(name: str, folder: Path) -> None:
    for kind, case in _cases(name).items():
        folder.mkdir(parents=True, exist_ok=True)
        saving.write(folder / f"{name}--{kind}.json", case)


def _calls(case: dict[str, Any]) -> list[dict[str, str]]:
    """Each call's arguments as text, and its kernel under the empty name."""
    return [
        {"": call["op"]} | {name: f"{name}={value_text(value, in_full=True)}" for name, value in call["kwargs"].items()}
        for call in case["calls"]
    ]


def _example(cases: dict[str, dict[str, Any]]) -> Iterator[str]:
    failing, is_captured = _calls(cases["failing"]), any("capturing" in call for call in cases["failing"]["calls"])
    for kind, case in cases.items():
        for at, call in enumerate(calls := _calls(case)):
            before = failing[at] if kind == "repaired" and len(calls) == len(failing) else {}
            kernel, *given = [text for name, text in call.items() if not name or text != before.get(name)]
            same = ["..."] * (len(given) < len(call) - 1)
            dropped = f" without {', '.join(gone)}" if (gone := sorted(before.keys() - call.keys())) else ""
            place = ", in a captured graph" if case["calls"][at].get("capturing") else ", outside a graph" * is_captured
            yield f"{kind}: {kernel}({', '.join([*same, *given])}){dropped}{place}"
        if settings := case.get("settings"):
            yield f"  with the settings {json.dumps(settings)}"


def _repeat(entry: catalogue.Entry) -> str:
    if _cases(name := entry.rule.name):
        return f"shapecheck explain {shlex.quote(name)} --save-cases example && shapecheck replay example"
    return _COMMANDS.get(entry.users[0], "shapecheck check YOUR_FILE")


def _lines(match: logs.Match, entry: catalogue.Entry) -> Iterator[str]:
    rule, users, cases = entry.rule, entry.users, _cases(match.name)
    yield f"{rule.level}[{rule.name}]: {rule.reason}"
    details = {
        "matched": match.seen,
        "applies to": ", ".join(users[:3]) + f" and {len(users) - 3} more" * (len(users) > 3),
        "help": rule.hint,
        "basis": rule.source,
        "reported": " ".join(catalogue.examples().get(rule.name, {}).get("reports", ())[:3]),
    }
    yield from (f"{key}: {text}" for key, text in details.items() if text)
    yield from _example(cases) if cases else ()
    yield f"on a CPU: {_repeat(entry)}"


def _data(match: logs.Match, entry: catalogue.Entry) -> dict[str, Any]:
    rule = entry.rule
    about = {"rule": rule.name, "level": rule.level, "reason": rule.reason, "hint": rule.hint, "source": rule.source}
    return about | {"matched": match.seen, "applies_to": entry.users, "repeat": _repeat(entry)} | _cases(rule.name)
