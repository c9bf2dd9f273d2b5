"""One rank of an engine. It is forked for each schedule, so no scenario sees what another has left."""

import contextlib
import dataclasses
import gc
import os
import signal
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from shapecheck.core.base import counts, settings
from shapecheck.device import collectives, graphs, state
from shapecheck.runtime import enforce
from shapecheck.sweep import forks, observing, tracing
from shapecheck.sweep.configurations import Features, limits_of
from shapecheck.sweep.engines import Engine, Server
from shapecheck.sweep.models import Model
from shapecheck.sweep.observing import Hang, Observer
from shapecheck.sweep.oracles import Oracle
from shapecheck.sweep.results import Outcome
from shapecheck.sweep.schedules import Request, Schedule

START_SECONDS, STEP_SECONDS = 300, 60
_IDLE_STEPS = 50


@contextlib.contextmanager
def _within(seconds: int, what: str) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise Hang(f"{what} has not ended after {seconds} s")

    signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


class Worker:
    def __init__(
        self, engine: Engine, folders: Mapping[str, Path], features: Features, model: Model, rank: int, traces: bool
    ) -> None:
        self._model, self._limits = model, limits_of(features, engine.block_size)
        self._replica, place = divmod(rank, self._limits.ranks // self._limits.data)
        self._has_output = place == (self._limits.pipeline - 1) * self._limits.tensor
        self._observer = Observer(folders)
        self._tracer = tracing.Tracer(folders[engine.packages[0]], engine.packages[0]) if traces else None
        enforce.listeners.append(self._observer.found)
        enforce.keepers.append(self._observer.keep)
        if self._limits.ranks > 1:
            collectives.routes.append(forks.ask)
        # As torchrun sets them, where each rank has a machine to itself.
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(self._limits.ranks), LOCAL_RANK="0")
        lenient = dataclasses.replace(given := settings.current(), ignore=(*given.ignore, *engine.waived_at_start))
        with self._observed(), settings.replaced(lenient), _within(START_SECONDS, "the engine's start"):
            self._server = engine.start(features, self._limits, model.files)
        self.at_start, self._observer.outcome = self._observer.outcome, Outcome()
        graphs.Graph.replays = 0
        gc.freeze()

    @contextlib.contextmanager
    def _observed(self) -> Iterator[None]:
        outcome = self._observer.outcome
        try:
            with self._tracer.lines_into(outcome.lines) if self._tracer else contextlib.nullcontext():
                yield
        except collectives.Abandoned:
            outcome.is_cut_short = True
        except BaseException as error:
            traceback.print_exc()
            self._observer.raised(error)
            outcome.is_cut_short = True

    def run(self, schedule: Schedule, keeps_caches: bool) -> Iterator[Outcome]:
        server, outcome, before = self._server, self._observer.outcome, counts.snapshot()
        requests = [each for each in schedule.requests if each.replica(self._limits.data) == self._replica]
        server.keeps_caches = keeps_caches and self._limits.ranks == self._limits.data and self._model.has_plain_caches
        torch.manual_seed(0)
        with self._observed():
            self._serve(server, requests, max(request.at for request in schedule.requests))
        outcome.counts = counts.snapshot() - before
        if self._has_output and not outcome.is_cut_short:
            try:
                self._judge(requests, outcome)
            except Exception as error:
                traceback.print_exc()
                outcome.lacking = f"a fault in shapecheck's plain model: {type(error).__name__}: {error}"
        yield outcome

    def _judge(self, requests: Sequence[Request], outcome: Outcome) -> None:
        with state.unplaced(), torch.inference_mode():
            oracle = Oracle(self._server, self._model, requests)
            # Wrong tokens would make all that follows from them wrong too.
            if wrong := oracle.tokens() or oracle.experts() or oracle.drafts(self._limits):
                self._observer.wrong(wrong, self._server)
        outcome.worst, outcome.reached = oracle.worst, observing.reached(self._server, requests, self._limits)

    def _serve(self, server: Server, requests: Sequence[Request], last_arrival: int) -> None:
        """After a broken rule, what a kernel computes means nothing."""
        step = idle = 0
        while True:
            for number, request in enumerate(requests):
                if request.at == step:
                    server.add(number, request.tokens(), request.new, request.sampling(), request.is_adapted)
            if server.is_busy():
                done = sum(len(tokens) for each in server.steps for tokens in each.sampled.values())
                with _within(STEP_SECONDS, f"step {len(server.steps)}"):
                    server.step()
                is_further = sum(len(tokens) for each in server.steps for tokens in each.sampled.values()) > done
                has_work = len(server.finished) < sum(request.at <= step for request in requests)
                idle = idle + 1 if not is_further and (has_work or self._limits.data == 1) else 0
            elif step >= last_arrival:
                return
            if idle > _IDLE_STEPS:
                self._observer.stalled(f"no request got a token in {_IDLE_STEPS} steps", server)
            if self._observer.outcome.errors:
                raise collectives.Abandoned
            step += 1
