"""Turns what happens in an engine into failures, and tells its faults from ours."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from shapecheck.cases import saving
from shapecheck.cases.values import CaseError
from shapecheck.core.base.errors import ContractError
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.judgement import Judgement, captured_at
from shapecheck.core.values.reading import is_capturing
from shapecheck.device import graphs
from shapecheck.sweep.engines import Limits, Refused, Server
from shapecheck.sweep.oracles import Wrong
from shapecheck.sweep.results import EXCEPTION, HANG, WRONG_OUTPUT, Case, Failure, Outcome, Place
from shapecheck.sweep.schedules import Request

_OURS = str(Path(__file__).parents[1]) + os.sep
# These only pass on what torch or the engine's own kernel raised.
_PASSING_ON = tuple(_OURS + part for part in ("device", "triton", "runtime", "sweep", "core/base/judgement.py"))
_LACKING = re.compile(
    r"shapecheck's stand-in|'_OpNamespace' '\w+' object has no attribute|module 'torch\.\w+' has no attribute"
    r"|not compiled with \w+ enabled|not linked with support for|not supported in interpreter|Cannot access accelerator"
    r"|Could not run '[\w:.]+' with arguments from|Cannot (initialize|get) CUDA|Found no NVIDIA driver"
    r"|No backend type associated with"
    r"|Unsupported function referenced|compatible backends for target|\" not implemented for '\w+'"
)
_TRACE = 8


class Hang(BaseException):
    """Raised wherever the engine is, so that it cannot be caught there."""


class Observer:
    """`folders` has the folder that holds each of the engine's packages, its own first."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        self._roots = {f"{folder / package}{os.sep}": folder for package, folder in folders.items()}
        self._cases: dict[int, Case] = {}
        self.outcome = Outcome()

    def _place(self, code: CodeType, line: int) -> Place | None:
        file = code.co_filename
        folder = next((folder for root, folder in self._roots.items() if file.startswith(root)), None)
        name = folder and Path(file).relative_to(folder).as_posix()
        return Place(file, line, code.co_qualname, name, _statement_at(file, line)) if name else None

    def _fail(self, finding: Finding, frames: Iterable[tuple[CodeType, int]], **details: Any) -> bool:
        """`frames` lead inwards. The failure is placed on the last line of the engine's own package among them."""
        places = [place for code, line in frames if (place := self._place(code, line))]
        own = [at for at, place in enumerate(places) if place.path.startswith(next(iter(self._roots)))]
        if not places:
            return False
        last = own[-1] if own else len(places) - 1
        if last < len(places) - 1:
            inmost = f"reaching {places[-1].function} ({places[-1].name}:{places[-1].line})"
            finding = dataclasses.replace(finding, values=(*finding.values, inmost))
        self.outcome.add([Failure(finding, places[last], tuple(places[:last][-_TRACE:]), **details)])
        return True

    def keep(self, judgement: Judgement, attributes: Collection[str]) -> None:
        with contextlib.suppress(ContractError, CaseError):
            calls = saving.calls_of(judgement, is_capturing(), attributes)
            case = Case(saving.name_of(judgement, calls), saving.case_of(judgement, calls))
            self._cases = dict.fromkeys(map(id, judgement.findings), case)

    def found(self, given: Finding, note: str | None) -> None:
        """For a rule that was broken. A stray load is a warning, as engines often discard what it reads."""
        finding = given
        if finding.launch and re.search(r"\ba load reads", finding.message) and finding.rule != "int32-overflow":
            finding = dataclasses.replace(finding, level="warning")
        is_replayed = captured_at.get() and not finding.launch
        if is_replayed and finding.message in [known.finding.message for known in self.outcome.failures]:
            return  # A graph replays the arguments that its update was refused for.
        stack = _stack_at(captured_at.get() or sys._getframe())
        kind = finding.parameters[0] if finding.launch else ""
        if not self._fail(finding, stack, kind=kind, case=self._cases.pop(id(given), None)):
            self.outcome.lacking = f"a finding outside the engine: {finding.message}"

    def raised(self, error: BaseException) -> None:
        """After a broken rule an exception is only its effect."""
        while _is_wrapper(error) and (inner := error.__cause__ or error.__context__):
            error = inner
        frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        for captured in [at for failed, at in graphs.failed if failed is error]:
            inside = [at for at, (code, _) in enumerate(frames) if code is graphs.Graph.resume.__code__]
            frames = _stack_at(captured) + frames[inside[-1] :]
        text = _worded(error)
        if self.outcome.errors:
            return
        if isinstance(error, Refused):
            self.outcome.lacking = f"the engine refuses it: {' '.join(str(error).split())[:300]}"
        elif isinstance(error, Hang):
            is_interpreted = any(code.co_filename.startswith(f"{_OURS}triton") for code, _ in frames)
            if is_interpreted or not self._fail(Finding(HANG, "error", str(error), ()), frames):
                self.outcome.lacking = f"shapecheck is too slow: {error}"
        elif isinstance(error, ModuleNotFoundError) and not self._is_engines(error.name):
            self.outcome.lacking = f"a package is missing: {text}"
        elif lack := _lack_behind(error):
            self.outcome.lacking = f"shapecheck lacks something: {_worded(lack)}"
        elif self._is_ours(frames) or not self._fail(
            Finding(EXCEPTION, "error", text, ()), frames, kind=type(error).__name__
        ):
            file, line = frames[-1][0].co_filename, frames[-1][1]
            self.outcome.lacking = f"a fault in shapecheck: {text} ({os.path.basename(file)}:{line})"

    def _is_engines(self, module: str | None) -> bool:
        return any(
            f"{folder / (module or '').partition('.')[0]}{os.sep}" in self._roots for folder in self._roots.values()
        )

    def _is_ours(self, frames: Sequence[tuple[CodeType, int]]) -> bool:
        """Whether code of ours ran below the engine's last line, and did more than pass a call on.

        A pack's function that only does so has pytest's `__tracebackhide__` among its variables.
        """
        for code, line in reversed(frames):
            if self._place(code, line):
                return False
            passes_on = code.co_filename.startswith(_PASSING_ON) or "__tracebackhide__" in code.co_varnames
            if code.co_filename.startswith(_OURS) and not passes_on:
                return True
        return True

    def stalled(self, message: str, server: Server) -> None:
        self._at(server.attention, Finding(HANG, "error", message, ()))

    def wrong(self, wrong: Wrong, server: Server) -> None:
        finding = Finding(WRONG_OUTPUT, "error", f"wrong {wrong.kind}: {wrong.message}", ())
        function = server.drafter if wrong.kind == "drafts" else server.attention
        self._at(function, finding, kind=wrong.kind, where=wrong.where, draft=wrong.draft)

    def _at(self, function: Callable[..., Any], finding: Finding, **details: Any) -> None:
        code = inspect.unwrap(function).__code__
        if not self._fail(finding, [(code, code.co_firstlineno)], **details):
            place = Place(code.co_filename, code.co_firstlineno, code.co_qualname, "", "")
            self.outcome.failures.append(Failure(finding, place, **details))


def _stack_at(frame: FrameType) -> list[tuple[CodeType, int]]:
    return [(each.f_code, line) for each, line in traceback.walk_stack(frame)][::-1]


def _worded(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _lack_behind(error: BaseException | None) -> BaseException | None:
    """An engine may have raised an error of its own for it. Dynamo names our files where it cannot trace them."""
    while error and not (isinstance(error, ContractError) or _LACKING.search(str(error))):
        if type(error).__module__ == "torch._dynamo.exc" and _OURS in str(error):
            break
        error = error.__cause__
    return error


def _is_wrapper(error: BaseException) -> bool:
    """Dynamo wraps what went wrong as it traced. An engine may quote any error in one of its own."""
    if type(error) is RuntimeError and error.__context__ and str(error.__context__) in str(error):
        return True
    return type(error).__name__ in ("BackendCompilerFailed", "TorchRuntimeError", "InternalTorchDynamoError")


@functools.cache
def _statements(file: str) -> list[ast.stmt]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and not hasattr(node, "body")]


@functools.cache
def _statement_at(file: str, line: int) -> str:
    """As it reads whatever its layout and comments."""
    found = [node for node in _statements(file) if node.lineno <= line <= (node.end_lineno or 0)]
    return ast.unparse(found[0])[:200] if found else linecache.getline(file, line).strip()


def reached(server: Server, requests: Sequence[Request], limits: Limits) -> set[str]:
    """What a run has done, in the words of a schedule's aim."""
    found, begun = set(+server.reached), set[int]()
    for step in server.steps:
        prefills = {n for n, (start, _) in step.scheduled.items() if start < requests[n].prompt}
        ends = {n: start + count for n, (start, count) in step.scheduled.items()}
        sizes = [count for _, count in step.scheduled.values()]
        facts = {
            "full batch": len(step.scheduled) == limits.requests or sum(sizes) == limits.budget,
            "prefill beside decodes": 0 < len(prefills) < len(step.scheduled),
            "chunk": any(end < requests[n].prompt for n, end in ends.items()),
            "cache hit": any(start for n, (start, _) in step.scheduled.items() if n not in begun),
            "block edge": any(end > limits.block for n, end in ends.items() if n not in prefills),
            "maximum length": max(ends.values(), default=0) >= limits.length - 1,
            "draft": any(step.verified.values()),
            "replay": graphs.Graph.replays > 0,
        }
        found |= {name for name, is_so in facts.items() if is_so}
        begun |= step.scheduled.keys()
    return found
