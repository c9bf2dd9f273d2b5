"""One launch of a kernel: its contract if it has one, and then each program of its grid."""

import itertools
import math
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch

from shapecheck.core.base import counts, settings
from shapecheck.core.base.errors import MEANT
from shapecheck.core.base.judgement import Warned, users_frame
from shapecheck.core.values.described import dotted_name
from shapecheck.core.values.reading import is_capturing
from shapecheck.device import graphs, state
from shapecheck.runtime import launches
from shapecheck.runtime.enforce import warn_once
from shapecheck.triton import accesses, extras, language, syntax
from shapecheck.triton.arguments import kernel_values
from shapecheck.triton.bounds import Bounds, Origin
from shapecheck.triton.internals import builder
from shapecheck.triton.rules import RULES
from shapecheck.triton.views import View

__tracebackhide__ = True

HUGE, ENDLESS = 4096, 10**6
_EDGES = 'only the edges of a huge grid were run, as triton-grid = "edges" asks'

warned: dict[Any, Warned] = {}
trying: list[str] = []  # The configuration, while an autotuner tries one.
hidden_from: list[object] = []  # Tracers that are not to see kernels run, which would take twice as long.
_turn = [threading.RLock()]  # The interpreter's state is global.
os.register_at_fork(after_in_child=lambda: _turn.__setitem__(0, threading.RLock()))


def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
    """In the place of `JITFunction.run`."""
    if warmup:
        return
    for hook in getattr(kernel, "pre_run_hooks", ()):
        hook(*args, **kwargs)
    arguments = launches.arguments_of(kernel.fn, args, kwargs)
    sizes = launches.grid_of(grid, arguments)
    with graphs.unrecorded():
        # A graph keeps the addresses that it captured, whatever becomes of the tensors.
        kept = {name: value.detach() if isinstance(value, torch.Tensor) else value for name, value in arguments.items()}
    launch = _Launch(kernel.fn, arguments, sizes, kwargs.get("num_warps") or 4, Origin.of(sys._getframe()))
    launch()
    if not trying:
        launch.arguments = kept
        graphs.record(launch)


@dataclass
class _Launch:
    function: Any
    arguments: dict[str, Any]
    grid: tuple[int, int, int]
    warps: int
    origin: Origin

    def __call__(self) -> None:
        """One frame takes a tracer off and puts it back, or the tracer would lose count of calls and returns."""
        if (tracer := sys.gettrace()) not in hidden_from:
            return self._run()
        sys.settrace(None)
        try:
            self._run()
        finally:
            sys.settrace(tracer)

    def _run(self) -> None:
        with _turn[0], graphs.unrecorded():
            name = launches.check(self.function, self.arguments, self.grid) or dotted_name(self.function)
            counts.launches[name] += 1
            views: list[View] = []
            bounds = Bounds(name, views, self.origin, is_capturing(), warned)
            kernel, programs = syntax.interpreted(self.function), itertools.product(*self._axes(bounds))
            bounds.notes += trying
            builder.set_grid_dim(*self.grid)
            extras.warps[0] = self.warps
            accesses.running.append(bounds)
            try:
                with language.interpreting(), state.unplaced():
                    values = kernel_values(self.function, self.arguments, views)
                    for program in programs:
                        builder.set_grid_idx(*program)
                        bounds.doubt = None
                        try:
                            kernel(**values)
                        except Exception as error:
                            _explain(error, f"program {list(program)} of {name}, launched at {self.origin.place}")
                            raise
            finally:
                accesses.running.pop()
            bounds.finish()

    def _axes(self, bounds: Bounds) -> list[Sequence[int]]:
        axes, total = list(map(range, self.grid)), math.prod(self.grid)
        where = f"{self.origin.place}: {bounds.name} has {total:,} programs"
        if total > HUGE and settings.current().triton_grid == "edges":
            bounds.skip(_EDGES, *RULES)
            warn_once(f"{where}; {_EDGES}, so its results are incomplete", key=f"edges of {bounds.name}")
            return [sorted({*axis[:2], *axis[-2:]}) for axis in axes]
        if total > ENDLESS:
            advice = "to run only the edges of its grid, set SHAPECHECK_TRITON_GRID=edges"
            warn_once(f"{where}, which will take long; {advice}", key=f"size of {bounds.name}")
        return list(axes)


def _explain(error: Exception, where: str) -> None:
    if isinstance(error, MEANT):  # Only the kernel's own lines are of interest.
        steps = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if users_frame(frame) is frame]
        error.__traceback__ = None
        for frame, line in reversed(steps):
            error.__traceback__ = TracebackType(error.__traceback__, frame, frame.f_lasti, line)
    else:
        error.add_note(f"  in {where}")
    if "power of 2" in str(error):
        error.add_note("  help: if the kernel is for triton-ascend, which takes any size, add the stand-in torch_npu")
