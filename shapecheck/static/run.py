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

from shapecheck.core.errors import SettingsError
from shapecheck.core.text import show_bytes
from shapecheck.static.cache import Cache
from shapecheck.static.checker import Checker
from shapecheck.static.verdicts.results import Results

T = TypeVar("T")
_Checked = tuple[Path, Results, list[list[str]]]

_RECURSION_LIMIT = 30_000
_STACK_BYTES = 128 * 2**20
_BYTES_FOR_A_WORKER = 40_000
_MAX_WORKERS = 32

_checker: Checker


def check(files: Sequence[Path], cache_folder: Path | None, on_progress: Callable[[], None] = lambda: None) -> Results:
    with _collecting_by_hand():
        checker = _with_deep_stack(lambda: Checker(files))
        cache = Cache(cache_folder, checker.context) if cache_folder else None
        by_file = {file: found for file in files if cache and (found := cache.load(file, checker.evidence))}
        for _ in by_file:
            on_progress()
        for file, results, evidence in _fresh(checker, [file for file in files if file not in by_file]):
            by_file[file] = results
            if cache and not results.faults:
                cache.store(file, evidence, results)
            on_progress()
    total = Results()
    for file in files:
        total.include(by_file[file])
    total.settle()
    return total


def _fresh(checker: Checker, files: list[Path]) -> Iterator[_Checked]:
    if not files:
        return
    reach = _with_deep_stack(checker.prepare)
    weights = {file: reach.weight(checker.index.source(file)) for file in files}
    workers = min(_cores(), len(files), sum(weights.values()) // _BYTES_FOR_A_WORKER, _MAX_WORKERS)
    left = dict.fromkeys(sorted(files, key=weights.__getitem__, reverse=True))
    if workers > 1:
        # A forked worker has the interpreter loaded already. Elsewhere forking is not safe.
        method, given = ("fork", checker) if sys.platform == "linux" else ("spawn", sorted(checker.checked))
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
        yield _check_one(checker, file)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start_worker(given: Checker | list[Path]) -> None:
    global _checker
    gc.disable()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    _checker = given if isinstance(given, Checker) else _with_deep_stack(lambda: Checker(given))


def _work(file: Path) -> _Checked:
    return _check_one(_checker, file)


def _check_one(checker: Checker, file: Path) -> _Checked:
    return file, *_with_deep_stack(lambda: checker.check(file))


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
