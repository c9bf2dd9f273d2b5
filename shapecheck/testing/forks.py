"""Brings back the counts of the processes that tests fork."""

import os
import shutil
import tempfile
from pathlib import Path

from shapecheck.core.base import counts
from shapecheck.core.base.counts import Counts
from shapecheck.runtime import shared_counts


class Forks:
    def __init__(self) -> None:
        self._folder: Path | None = None
        self._is_watching = hasattr(os, "register_at_fork")
        if self._is_watching:
            os.register_at_fork(before=self._prepare, after_in_child=self._join)

    def _prepare(self) -> None:
        if self._is_watching and self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="shapecheck-"))

    def _join(self) -> None:
        if self._is_watching and self._folder is not None:
            self._is_watching = False
            counts.share(shared_counts.SharedCounts(self._folder))

    def total(self) -> Counts:
        return Counts.of(shared_counts.read(self._folder).items() if self._folder else ())

    def close(self) -> None:
        if self._is_watching and self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._is_watching = False
