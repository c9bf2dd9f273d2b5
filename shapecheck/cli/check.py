"""`shapecheck check`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shapecheck.cli import output
from shapecheck.core.base import settings
from shapecheck.core.base.judgement import short_path
from shapecheck.core.base.text import counted, printable, read_text

if TYPE_CHECKING:
    from shapecheck.static.verdicts.results import Results


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option(
    "--format", "form", type=click.Choice(["text", "json", "github", "sarif"]), default="text", show_default=True
)
@click.option("--undecided", is_flag=True, help="Also list the rules that were neither proved nor violated, and why.")
@click.option(
    "--exclude", metavar="PATTERN", multiple=True, help="Leave out of folders what matches, as in .gitignore."
)
@click.option("--force-exclude", is_flag=True, help="Leave out excluded files even if they are named.")
@click.option("--baseline", type=click.Path(path_type=Path), help="Do not report the findings that this file holds.")
@click.option("--update-baseline", is_flag=True, help="Write the present findings to the baseline first.")
@click.option(
    "--save-cases", type=click.Path(path_type=Path), help="Save counterexamples as case files in this folder."
)
@click.option("--no-cache", is_flag=True, help="Neither read nor write .shapecheck_cache.")
@output.fail_on
def check(
    paths: tuple[Path, ...],
    form: str,
    undecided: bool,
    exclude: tuple[str, ...],
    force_exclude: bool,
    baseline: Path | None,
    update_baseline: bool,
    save_cases: Path | None,
    no_cache: bool,
    fail_on: str,
) -> None:
    """Check Python files, or the files in folders, without running or importing them."""
    from shapecheck.cli import reports
    from shapecheck.static import cache, run
    from shapecheck.static.baseline import Baseline

    given = settings.current()
    project, baseline = given.file.parent if given.file else Path.cwd(), baseline or given.baseline
    if update_baseline and baseline is None:
        raise click.UsageError("--update-baseline needs --baseline FILE, or the baseline setting")
    accepted = Baseline(baseline, must_exist=not update_baseline) if baseline else None
    files, errors = _files(paths, [(project, given.exclude), (Path.cwd(), exclude)], force_exclude)
    cache_folder = None if no_cache else project / cache.FOLDER
    if sys.stderr.isatty() and len(files) > 1:
        with click.progressbar(length=len(files), label="Checking", show_pos=True, file=sys.stderr) as bar:
            results = run.check(files, cache_folder, lambda: bar.update(1))
    else:
        results = run.check(files, cache_folder)
    results.errors[:0] = errors
    if accepted and update_baseline and (results.errors or results.faults):
        results.errors.append("the baseline was not updated, as not all input was checked")
    elif accepted and update_baseline:
        accepted.update(results, files)
    if accepted:
        accepted.apply(results)
    notes = [*_unread_settings(paths, given.file), *([_save(results, save_cases)] if save_cases else [])]
    click.echo(reports.FORMATS[form](results, undecided))
    for message in (*notes, *results.errors, *results.faults):
        click.echo(printable(f"shapecheck: {short_path(message)}"), err=True)
    fails = any(problem.finding.level in ("error", fail_on) for problem in results.problems)
    raise SystemExit(2 if results.errors or results.faults else int(fails))


def _unread_settings(paths: tuple[Path, ...], in_use: Path | None) -> Iterator[str]:
    for file in dict.fromkeys(settings.file_above(Path(os.path.abspath(path))) for path in paths):
        with contextlib.suppress(OSError, ValueError):
            if file and file != in_use and "tool.shapecheck" in read_text(file, settings.MAX_BYTES):
                yield f"{file}: its settings do not apply; they are read from the working directory upwards"


def _files(
    paths: tuple[Path, ...], excluded: list[tuple[Path, tuple[str, ...]]], is_forced: bool
) -> tuple[list[Path], list[str]]:
    """Unless exclusions are forced, a file that is named is checked, whatever would leave it out of a folder."""
    from shapecheck.static.source.files import Patterns, is_excluded, python_files

    patterns, files, errors = [Patterns.of(base, lines) for base, lines in excluded if lines], [], list[str]()
    for path in paths:
        if is_forced and is_excluded(Path(os.path.abspath(path)), patterns):
            continue
        found = list(python_files(path, patterns, errors)) if os.path.isdir(path) else [Path(os.path.abspath(path))]
        errors += [] if found else [f"{path}: the folder holds no Python file that is not excluded or ignored"]
        files += found
    return list(dict.fromkeys(files)), errors


def _save(results: "Results", folder: Path) -> str:
    from shapecheck.cases import saving

    cases = [(problem, problem.case) for problem in results.problems if problem.case]
    try:
        for problem, case in cases:
            folder.mkdir(parents=True, exist_ok=True)
            source = f"{short_path(str(problem.site.path))}:{problem.site.line}"
            name = saving.file_name(problem.finding.op, problem.finding.rule, case["calls"])
            saving.write(folder / name, {**case, "source": source})
    except OSError as error:
        results.errors.append(f"{folder}: the cases cannot be saved: {error.strerror}")
        return "not every case was saved"
    others = len(results.problems) - len(cases)
    return f"saved {counted(len(cases), 'case')} in {folder}" + (
        f"; no case for {counted(others, 'finding')} on plain operations, which have no contract" if others else ""
    )
