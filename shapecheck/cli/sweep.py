"""`shapecheck sweep`."""

import contextlib
import itertools
import os
import re
import signal
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shapecheck.cli import output
from shapecheck.core.base import settings
from shapecheck.core.base.judgement import short_path
from shapecheck.core.base.text import counted, printable

if TYPE_CHECKING:
    from shapecheck.sweep.locating import Target


def _shard(ctx: click.Context, param: click.Parameter, value: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", value)) or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{value!r} is not I/N, with I from 1 to N")
    return int(match[1]), int(match[2])


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


@click.command()
@click.argument("path", required=False, type=click.Path(path_type=Path))
@click.option("--engine", metavar="NAME", help="vllm-ascend or vllm-cuda, where PATH does not tell.")
@click.option("-k", "expression", metavar="EXPRESSION", default="", help="Select scenarios as pytest selects tests.")
@click.option("--scenario", "names", metavar="NAME", multiple=True, help="Run this one, which need not be listed.")
@click.option("--list", "lists", is_flag=True, help="List the scenarios, and run none.")
@click.option("--since", metavar="REF", help="Run only scenarios that reach lines changed since REF.")
@click.option("--baseline", type=click.Path(path_type=Path), help="Do not report the findings that this file holds.")
@click.option("--update-baseline", is_flag=True, help="Write the present findings to the baseline first.")
@click.option("--fail-fast", is_flag=True, help="Stop at the first new finding that fails the sweep.")
@click.option("--jobs", type=click.IntRange(1), help="How many engines run at once.  [default: the cores, at most 8]")
@click.option("--shard", metavar="I/N", default="1/1", callback=_shard, help="Run one part of N, from 1.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="For the schedules of --time.")
@click.option("--time", "seconds", type=click.FloatRange(0), default=0, help="Then explore for this many seconds.")
@click.option(
    "--format", "form", type=click.Choice(["text", "json", "github", "sarif"]), default="text", show_default=True
)
@output.fail_on
def sweep(
    path: Path | None,
    engine: str | None,
    expression: str,
    names: tuple[str, ...],
    lists: bool,
    since: str | None,
    baseline: Path | None,
    update_baseline: bool,
    fail_fast: bool,
    jobs: int | None,
    shard: tuple[int, int],
    seed: int,
    seconds: float,
    form: str,
    fail_on: str,
) -> None:
    """Run an unedited engine on the CPU, through many configurations and schedules, and report what fails.

    PATH is a checkout of vllm-ascend or vLLM. Without it, the one around you or else the installed engine is used.
    """
    from shapecheck.cli import sweep_report
    from shapecheck.sweep import causes, changes, locating, run, scenarios
    from shapecheck.sweep.baseline import Baseline

    target, baseline = locating.locate(path, engine), baseline or settings.current().baseline
    if update_baseline and baseline is None:
        raise click.UsageError("--update-baseline needs --baseline FILE, or the baseline setting")
    accepted = Baseline(baseline, target.engine.name, must_exist=not update_baseline) if baseline else None
    groups = scenarios.chosen(target.engine, target.source, names, expression, shard)
    cache = _cache_for(target, create=not lists)
    reach = changes.Reach(target.source, cache)
    changed = changes.changed_since(since, target.source, target.engine.packages[0]) if since else None
    if changed is not None:
        groups = [kept for group in groups if (kept := [each for each in group if reach.affects(each, changed)])]
        groups = reach.likeliest_first(groups, changed)
    planned = list(itertools.chain(*groups))
    if lists:
        click.echo("".join(f"{scenario.name}\n" for scenario in planned), nl=False)
        return

    where = [short_path(str(target.source))] if target.is_checkout else ["--engine", target.engine.name]
    report = sweep_report.Report(planned, accepted, command=["shapecheck", "sweep", *where])

    def serve(running: run.Sweep) -> None:
        more = scenarios.explored(target.engine, [group[0].features for group in groups], seed)
        with contextlib.closing(running.outcomes(groups, more, seconds)) as outcomes:
            for scenario, outcome in outcomes:
                _say(report.add(scenario, outcome))
                if target.is_checkout and scenario in planned:
                    reach.store(scenario, outcome)
                new = report.new()[scenario]
                if fail_fast and not update_baseline and (new.failures if fail_on == "warning" else new.errors):
                    break
        if accepted and update_baseline:
            accepted.update(report.outcomes)
        report.causes = causes.causes_of(report.new())
        for cause in running.shrink([cause for cause in report.causes if cause.is_error]):
            _say(f"shrunk {cause.failure.finding.rule} to {cause.example.name}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _say(f"shapecheck: sweeping {target.engine.name} in {target.source}: {counted(len(planned), 'scenario')}")
    try:
        if planned:
            with run.Sweep(target, cache / "engine.log", jobs or min(_cores(), 8)) as running:
                serve(running)
            if all(outcome.verdict == "unsupported" for outcome in report.outcomes.values()):
                report.notes.append(f"NOTHING WAS CHECKED: every scenario is unsupported; see {running.log}")
    except KeyboardInterrupt:
        report.causes = report.causes or causes.causes_of(report.new())
        report.notes.append("the sweep was interrupted, so these are the results so far")
    report.unreached = None if changed is None else changes.unreached(changed, target.source, report.outcomes)
    report.save_cases(settings.current().cases or cache / "cases")
    click.echo(sweep_report.FORMATS[form](report))
    for note in report.notes:
        _say(f"shapecheck: {note}")
    raise SystemExit(2 if report.notes else int(any(cause.is_error or fail_on == "warning" for cause in report.causes)))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cache_for(target: "Target", create: bool) -> Path:
    """git ignores it. Where it cannot be written, a temporary folder will do."""
    root = (target.source if target.is_checkout else Path.cwd()) / ".shapecheck_cache"
    folder = root / f"sweep-{target.engine.name}"
    try:
        if create:
            folder.mkdir(parents=True, exist_ok=True)
            (root / ".gitignore").write_text("*\n", encoding="ascii")
    except OSError:
        return Path(tempfile.mkdtemp(prefix="shapecheck-"))
    return folder
