"""Checks a set of files: from the cache where it can, and otherwise on all cores."""

import concurrent.futures
import contextlib
import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from shapecheck.core.base.errors import SettingsError
from shapecheck.core.base.text import show_bytes
from shapecheck.static.cache import Cache
from shapecheck.static.verdicts.results import Results
from shapecheck.static.worker import Worker

T = TypeVar("T")
_Checked = tuple[Path, Results, list[list[str]]]

_RECURSION_LIMIT = 30_000
_STACK_BYTES = 128 * 2**20
_BYTES_FOR_A_WORKER = 40_000
_MAX_WORKERS = 32

_worker: Worker


def check(files: Sequence[Path], cache_folder: Path | None, on_progress: Callable[[], None] = lambda: None) -> Results:
    with _collecting_by_hand():
        worker = _with_deep_stack(lambda: Worker(files))
        cache = Cache(cache_folder, worker.context) if cache_folder else None
        by_file = {file: found for file in files if cache and (found := cache.load(file, worker.evidence))}
        for _ in by_file:
            on_progress()
        for file, results, evidence in _fresh(worker, [file for file in files if file not in by_file]):
            by_file[file] = results
            if cache and not results.faults:
                cache.store(file, evidence, results)
            on_progress()
    total = Results()
    for file in files:
        total.include(by_file[file])
    total.settle()
    return total


def _fresh(worker: Worker, files: list[Path]) -> Iterator[_Checked]:
    if not files:
        return
    reach, _ = _with_deep_stack(worker.prepare)
    gc.freeze()  # Collections then pass over the packs, and forked workers share their pages.
    weights = {file: reach.weight(worker.index.source(file)) for file in files}
    workers = min(_cores(), len(files), sum(weights.values()) // _BYTES_FOR_A_WORKER, _MAX_WORKERS)
    # The heaviest go first, so that none is left for the end. The others share imports with their neighbours.
    left = dict.fromkeys([*sorted(files, key=weights.__getitem__, reverse=True)[: 8 * max(workers, 1)], *sorted(files)])
    if workers > 1:
        # A forked worker has the interpreter loaded already. Elsewhere forking is not safe.
        method, given = ("fork", worker) if sys.platform == "linux" else ("spawn", sorted(worker.checked))
        context = multiprocessing.get_context(method)
        # Where processes cannot be had, or one is killed, the rest is done here.
        with contextlib.suppress(OSError, NotImplementedError, concurrent.futures.BrokenExecutor):
            pool = concurrent.futures.ProcessPoolExecutor(workers, context, _start_worker, (given,))
            try:
                for done in concurrent.futures.as_completed([pool.submit(_work, file) for file in left]):
                    del left[done.result()[0]]
                    yield done.result()
            finally:
                pool.shutdown(cancel_futures=True)
    for file in left:
        yield _check_one(worker, file)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start_worker(given: Worker | list[Path]) -> None:
    global _worker
    gc.disable()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    _worker = given if isinstance(given, Worker) else _with_deep_stack(lambda: Worker(given))


def _work(file: Path) -> _Checked:
    return _check_one(_worker, file)


def _check_one(worker: Worker, file: Path) -> _Checked:
    return file, *_with_deep_stack(lambda: worker.check(file))


@contextlib.contextmanager
def _collecting_by_hand() -> Iterator[None]:
    limit, collects = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if collects:
            gc.freeze()
            gc.enable()


def _with_deep_stack(work: Callable[[], T]) -> T:
    """Runs on a thread of its own, whose stack is deep enough for the deepest source that is accepted."""
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    before = threading.stack_size(_STACK_BYTES)
    try:
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
    except RuntimeError as error:
        raise SettingsError(f"the check needs a thread with a stack of {show_bytes(_STACK_BYTES)}: {error}") from None
    finally:
        threading.stack_size(before)
    thread.join()
    result: T = outcome.result()
    return result
