"""Notes which lines of an engine run."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import coverage

from shapecheck.sweep.results import Lines
from shapecheck.triton import launch, syntax


class Tracer:
    """One serves a process and its forks, since it is slow to make, and remembers which files to trace."""

    def __init__(self, source: Path, package: str) -> None:
        self._source, self._package = source, source / package
        self._coverage = coverage.Coverage(data_file=None, config_file=False, include=str(self._package / "*"))
        self._coverage.set_option("run:disable_warnings", ["no-data-collected"])

    @contextlib.contextmanager
    def lines_into(self, lines: Lines) -> Iterator[None]:
        """A Triton function counts as a whole."""
        try:
            with self._coverage.collect():
                launch.hidden_from.append(sys.gettrace())
                yield
        finally:
            data = self._coverage.get_data()
            ran = [(file, data.lines(file) or []) for file in data.measured_files()]
            ran += [(code.co_filename, [line for _, _, line in code.co_lines() if line]) for code in syntax.entered]
            data.erase()
            for file, numbers in ran:
                if numbers and Path(file).is_relative_to(self._package):
                    lines.setdefault(Path(file).relative_to(self._source).as_posix(), set()).update(numbers)
