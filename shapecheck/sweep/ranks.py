"""Runs one configuration: a process for each rank, which is forked for each schedule."""

import contextlib
import dataclasses
import functools
import operator
import os
import time
from collections.abc import Mapping, Sequence
from multiprocessing import connection
from pathlib import Path
from typing import Any

from shapecheck.device import state
from shapecheck.device.meetings import Call, Meetings
from shapecheck.device.rules import COLLECTIVE
from shapecheck.sweep import schedules, warming, worker
from shapecheck.sweep.configurations import Features, limits_of
from shapecheck.sweep.engines import Engine
from shapecheck.sweep.forks import Fork, ForkServer
from shapecheck.sweep.models import Model
from shapecheck.sweep.results import WRONG_OUTPUT, Failure, Outcome
from shapecheck.sweep.schedules import Schedule
from shapecheck.sweep.worker import Worker

_SHRINK_RUNS = 30


class Ranks:
    """With `traces`, each outcome has the lines of the engine's own package that ran."""

    def __init__(
        self, engine: Engine, folders: Mapping[str, Path], features: Features, scratch: Path, traces: bool
    ) -> None:
        limits = limits_of(features, engine.block_size)
        with state.unplaced():
            model = Model(features, scratch / str(os.getpid()))

        def start(rank: int) -> tuple[Worker, Outcome]:
            return (made := Worker(engine, folders, features, model, rank, traces)), made.at_start

        self._starts = [functools.partial(start, rank) for rank in range(limits.ranks)]
        self._can_fork, self._used = engine.can_fork(features), set[str]()
        self._servers: list[ForkServer[Worker, Outcome]] = []

    def outcome_of(self, schedule: Schedule, keeps_caches: bool = False) -> Outcome:
        """What went wrong at the start is part of each outcome."""
        if not self._servers:
            self._servers = list(map(ForkServer, self._starts))
            self._at_start = _gathered(self._servers)
        if self._at_start.is_cut_short:
            return self._at_start
        work, warm = (
            operator.methodcaller("run", schedule, keeps_caches),
            functools.partial(warming.contracts, self._used),
        )
        outcome = _gathered(
            forks := [each.fork(work, warm) if self._can_fork else each.work(work) for each in self._servers]
        )
        self._used.update(outcome.counts.calls)
        for fork in forks:
            fork.stop()
        self._servers = self._servers if self._can_fork else []
        if outcome.verdict == "pass" and schedule.aim and schedule.aim not in outcome.reached:
            outcome.lacking = f"the schedule did not reach its aim: {schedule.aim}"
        outcome.add(self._at_start.failures)
        outcome.add_lines(self._at_start.lines)
        return outcome

    def shrunk(self, schedule: Schedule, failure: Failure) -> tuple[Schedule, Failure]:
        """A smaller schedule with the same cause, and the failure as that shows it.

        A fault in the first draft must not shrink into another, perhaps accepted, in a later one.
        """

        def shown_by(candidate: Schedule, keeps_caches: bool = False) -> Failure | None:
            failures = self.outcome_of(candidate, keeps_caches).failures
            return next((each for each in failures if (each.cause, each.draft) == (failure.cause, failure.draft)), None)

        tried: set[tuple[schedules.Request, ...]] = set()
        candidates = schedules.smaller(schedule.requests)
        while len(tried) < _SHRINK_RUNS and (requests := next(candidates, None)):
            if requests not in tried:
                tried.add(requests)
                if found := shown_by(candidate := schedules.spelt_out(requests)):
                    schedule, failure, candidates = candidate, found, schedules.smaller(requests)
        if failure.finding.rule == WRONG_OUTPUT:
            failure = shown_by(schedule, keeps_caches=True) or failure
        return schedule, failure


def _gathered(forks: Sequence[Fork[Any]]) -> Outcome:
    """Carries the ranks' collectives until each has given its outcome."""
    meetings, began = Meetings(len(forks)), time.monotonic()
    running: dict[Any, int] = {fork.pipe: rank for rank, fork in enumerate(forks)}
    outcomes: dict[int, Outcome] = {}
    while running:
        for pipe in connection.wait(list(running), worker.START_SECONDS + worker.STEP_SECONDS) or list(running):
            fork = forks[rank := running[pipe]]
            if isinstance(item := fork.receive(0), Call):
                answers = meetings.arrive(rank, item)
            else:
                del running[pipe]
                outcomes[rank] = item or Outcome(lacking=f"its process ended with {fork.stop()}", is_cut_short=True)
                answers = meetings.leave(rank, outcomes[rank].is_cut_short)
            for waiting, answer in answers.items():
                with contextlib.suppress(OSError):
                    forks[waiting].pipe.send(answer)
    return _merged([outcomes[rank] for rank in sorted(outcomes)], time.monotonic() - began)


def _merged(outcomes: Sequence[Outcome], seconds: float) -> Outcome:
    """Where a rank has another fault, that is why the ranks disagree."""
    whole = Outcome(seconds=seconds)
    for rank, each in enumerate(outcomes):
        whole.add([dataclasses.replace(f, rank=rank if len(outcomes) > 1 else None) for f in each.failures])
        whole.lacking, whole.worst = whole.lacking or each.lacking, max(whole.worst, each.worst)
        whole.is_cut_short |= each.is_cut_short
        whole.reached |= each.reached
        whole.counts += each.counts
        whole.add_lines(each.lines)
    if whole.lacking or any(failure.finding.rule != COLLECTIVE.name for failure in whole.errors):
        whole.failures = [failure for failure in whole.failures if failure.finding.rule != COLLECTIVE.name]
    return whole
