"""`shapecheck replay`."""

import json
import os
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from shapecheck.cases import replay as replaying
from shapecheck.cases.files import find_cases
from shapecheck.cases.replay import Replay
from shapecheck.cli.output import COLOURS, finding_data, finding_text
from shapecheck.core.base.text import counted, printable
from shapecheck.standins import installation


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True)
@click.option("--contracts", metavar="MODULE", multiple=True, help="Import this module of contracts too.")
def replay(paths: tuple[Path, ...], form: str, contracts: tuple[str, ...]) -> None:
    """Judge case files, or the cases in folders, against what each expects."""
    installation.load_contracts(contracts)
    outcomes = list(_outcomes(paths))
    unread = [outcome for outcome in outcomes if outcome.error is not None]
    differing = [outcome for outcome in outcomes if outcome.error is None and outcome.difference()]
    if form == "json":
        click.echo(json.dumps({"cases": list(map(_data, outcomes))}, indent=2))
    else:
        for outcome in outcomes:
            if outcome.error is None:
                click.echo(_text(outcome))
    for outcome in unread:
        click.echo(printable(f"shapecheck: {outcome.path}: {outcome.error}"), err=True)
    if form == "text":
        good = len(outcomes) - len(unread) - len(differing)
        click.echo(
            f"{counted(len(outcomes), 'case')}: {good} as expected, {len(differing)} not, {len(unread)} unreadable"
        )
    raise SystemExit(2 if unread else 1 if differing else 0)


def _outcomes(paths: tuple[Path, ...]) -> Iterator[Replay]:
    seen: set[Path] = set()
    for given in paths:
        found = list(find_cases(given)) if os.path.isdir(given) else [given]
        if not found:
            yield Replay(given, error="the folder holds no case file")
        yield from (replaying.replay(path) for path in found if path not in seen)
        seen.update(found)


def _data(outcome: Replay) -> dict[str, Any]:
    return {
        "path": str(outcome.path),
        "outcome": outcome.outcome,
        "findings": list(map(finding_data, outcome.findings)),
        "skipped": list(outcome.skipped),
        **({} if outcome.error is None else {"error": outcome.error}),
    }


def _text(outcome: Replay) -> str:
    difference = outcome.difference()
    verdict = click.style(outcome.outcome, fg=COLOURS[outcome.outcome]) + ", as expected"
    if difference:
        verdict = click.style(f"FAILED, {printable(difference)}", fg="red", bold=True)
    details = [textwrap.indent(text, "  ") for text in (*map(finding_text, outcome.findings), *outcome.skips())]
    return "\n".join([f"{printable(str(outcome.path))}: {verdict}", *details])
