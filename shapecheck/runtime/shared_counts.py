"""Counts that outlive their process, however it ends.

Each count is a cell of a memory-mapped file, so nothing has to be flushed. Line n of X.keys names cell n of X.cells.
"""

import json
import mmap
import os
import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shapecheck.core.base.counts import Entry
from shapecheck.runtime.enforce import warn_once

_PAGE_CELLS = 2048


class SharedCounts:
    """This process's counts, in files of `folder`. A forked child starts from zero, in files of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._cells: dict[Entry, memoryview] = {}
        self._free = memoryview(b"")
        self._keys = Path()

    def add(self, entry: Entry, step: int) -> None:
        cell = self._cells.get(entry) or self._new_cell(entry)
        cell[0] += step

    def _new_cell(self, entry: Entry) -> memoryview:
        with self._lock:
            if entry not in self._cells:
                try:
                    self._cells[entry] = self._cell_on_disk(entry)
                except OSError as error:
                    self._free = memoryview(b"")
                    self._cells[entry] = memoryview(bytearray(8)).cast("q")
                    if self._folder.exists():  # Otherwise the run is over, and no report is to come.
                        warn_once(f"the report will lack counts of this process: {error}", key="shared counts")
            return self._cells[entry]

    def _cell_on_disk(self, entry: Entry) -> memoryview:
        if not self._free:
            self._keys = self._folder / f"{uuid.uuid4().hex}.keys"
            with self._keys.with_suffix(".cells").open("w+b") as file:
                file.write(bytes(8 * _PAGE_CELLS))  # A sparse file would turn a full disk into SIGBUS.
                file.flush()
                self._free = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        with self._keys.open("a", encoding="ascii") as keys:
            keys.write(json.dumps(entry) + "\n")
        cell, self._free = self._free[:1], self._free[1:]
        return cell


def read(folder: Path) -> Counter[Entry]:
    """The sum over every process that has written to the folder."""
    totals = Counter[Entry]()
    for keys in sorted(folder.glob("*.keys")):
        for entry, count in _page(keys):
            totals[entry] += count
    return totals


def _page(keys: Path) -> Iterator[tuple[Entry, int]]:
    *lines, _unfinished = keys.read_bytes().split(b"\n")
    cells = memoryview(keys.with_suffix(".cells").read_bytes()).cast("q")
    return zip((_hashable(json.loads(line)) for line in lines), cells, strict=False)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
