"""The `shapecheck` command."""

import contextlib
import io
import os
import sys
from typing import Any

import click

from shapecheck.cli.check import check
from shapecheck.cli.explain import explain
from shapecheck.cli.replay import replay
from shapecheck.cli.rules import rules
from shapecheck.cli.run import run
from shapecheck.cli.sweep import sweep
from shapecheck.core.base import settings
from shapecheck.core.base.errors import ContractError
from shapecheck.core.base.text import printable
from shapecheck.core.contracts import loading


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except OSError as error:  # A full disk, most likely under the report.
            with contextlib.suppress(OSError):
                cause = f"{error.filename or 'the output'}: {error.strerror or error}"
                click.echo(printable(f"shapecheck: {cause}"), err=True)
            for stream in (1, 2):  # Python would try their buffers again as it exits.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            raise SystemExit(2) from None

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        loading.report = lambda text: click.echo(f"shapecheck: {text}", err=True)
        try:
            settings.current()
            return super().invoke(ctx)
        except ContractError as error:
            click.echo(f"shapecheck: {printable(str(error))}", err=True)
            ctx.exit(2)


@click.group(
    cls=_Commands,
    commands=[check, explain, replay, run, rules, sweep],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="shapecheck")
def main() -> None:
    """Check the shape contracts of LLM serving engines and their kernels.

    Exit codes: 0 clean, 1 errors found, 2 could not run or could not read some input.
    """
