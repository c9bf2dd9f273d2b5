"""`shapecheck check`."""

import os
import sys
from pathlib import Path

import click

from shapecheck.core.judgement import short_path
from shapecheck.core.text import printable


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option(
    "--format", "form", type=click.Choice(["text", "json", "github", "sarif"]), default="text", show_default=True
)
@click.option("--undecided", is_flag=True, help="Also list the rules that were neither proved nor violated, and why.")
@click.option("--no-cache", is_flag=True, help="Changes nothing: every run checks every file afresh.")
def check(paths: tuple[Path, ...], form: str, undecided: bool, no_cache: bool) -> None:
    """Check Python files, or the files in folders, without running or importing them."""
    from shapecheck.cli import reports
    from shapecheck.static import run

    errors: list[str] = []
    files: list[Path] = []
    for path in paths:
        found = list(run.python_files(path, errors)) if os.path.isdir(path) else [path]
        errors += [] if found else [f"{path}: the folder holds no Python file"]
        files += found
    files = list(dict.fromkeys(Path(os.path.abspath(file)) for file in files))
    if sys.stderr.isatty() and len(files) > 1:
        with click.progressbar(length=len(files), label="Checking", show_pos=True, file=sys.stderr) as bar:
            results = run.check(files, lambda: bar.update(1))
    else:
        results = run.check(files)
    results.errors[:0] = errors
    click.echo(reports.FORMATS[form](results, undecided))
    for message in (*results.errors, *results.faults):
        click.echo(printable(f"shapecheck: {short_path(message)}"), err=True)
    has_errors = any(problem.finding.level == "error" for problem in results.problems.values())
    raise SystemExit(2 if results.errors or results.faults else int(has_errors))
