"""The contract of one decorated function: resolving it, and judging the calls that look wrong."""

import builtins
import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from shapecheck.core.base import counts, functions, settings
from shapecheck.core.base.errors import ContractError, ContractViolation
from shapecheck.core.base.judgement import Judgement, Warned
from shapecheck.core.contracts.declaration import Condition, Declaration
from shapecheck.core.messages import mismatches
from shapecheck.core.specs.annotations import Reader
from shapecheck.core.specs.matching import Bindings
from shapecheck.runtime import codegen, tracing
from shapecheck.runtime.enforce import enforce

_lock = threading.RLock()


class Checker:
    """`function` is what a checked call runs, and `subject` the function or class that was decorated."""

    def __init__(
        self,
        name: str,
        subject: Any,
        function: Callable[..., Any],
        signature: inspect.Signature,
        rules: Sequence[Condition],
        ensures: Sequence[Condition],
        budget: int | None,
        declared_by: Mapping[str, type] | None = None,
    ) -> None:
        self.name, self.subject, self.function, self.signature = name, subject, function, signature
        self.rules, self.ensures, self.budget, self.declared_by = rules, ensures, budget, declared_by
        short_name = name.rpartition(".")[2]
        self.short_name = short_name if short_name.isidentifier() else "function"
        # Another decorator lies in between, which may care how each argument is passed.
        self.forwards = not inspect.isfunction(function) or hasattr(function, "__wrapped__")
        self.is_operator = short_name.startswith("__") and short_name.endswith("__")
        # As under `@contextmanager`, the return annotation is then that of the function underneath.
        self.hides_kind = _runs_later(inspect.unwrap(function)) and not _runs_later(function)
        self.faces = [subject]
        self.warned: Warned = {}
        self.checked: Callable[..., Any] | None = None
        self.construction_budget: int | None = None
        self._scope = functions.ModuleScope(_scope_of(subject))
        self._frames = frames_around(subject)

    @property
    def scope(self) -> dict[str, Any]:
        return self._scope.names

    def declare(self, last_chance: bool = True) -> Declaration:
        with _lock:
            if "declaration" not in vars(self):
                scope = self.scope
                reader = Reader(self.name, scope, self._outer_names(scope), self.signature.parameters, last_chance)
                try:
                    self.declaration = Declaration(
                        self.name, self.signature, reader, self.rules, self.ensures, declared_by=self.declared_by
                    )
                except ContractError as error:
                    where = functions.where_defined(self.subject)
                    raise type(error)(f"{where}: the contract of {self.name}: {error}") from None
                self.declaration.faces, self._frames = self.faces, []
            return self.declaration

    def resolve(self, last_chance: bool = True) -> Callable[..., Any]:
        with _lock:
            if self.checked is None:
                self.declare(last_chance)
                self.checked = codegen.write_wrapper(self, settings.current().ignore)
            return self.checked

    def _outer_names(self, scope: dict[str, Any]) -> dict[str, Any]:
        """The locals of the functions around, and what a class body adds to the globals."""
        names = {parameter.__name__: parameter for parameter in getattr(self.subject, "__type_params__", ())}
        for frame in reversed(self._frames):
            in_class = not frame.f_code.co_flags & inspect.CO_OPTIMIZED
            hidden = (scope.keys() | vars(builtins).keys()) if in_class else ()
            names |= {name: value for name, value in frame.f_locals.items() if name not in hidden}
        return names

    def __getstate__(self) -> dict[str, Any]:
        with contextlib.suppress(ContractError):
            self.resolve(last_chance=False)
        return {**vars(self), "_frames": [], "warned": {}}

    def skips(self, bindings: Bindings) -> tuple[tuple[str, str], ...]:
        return tuple([(mismatches.rule_of(kind).name, reason) for kind, reason in bindings.skips])

    def sizes(self, bindings: Bindings) -> list[Any]:
        return [bindings.axes.get(axis) for axis in self.declaration.axes]

    def is_pending(self, result: Any) -> bool:
        """Whether `result` only stands for the value that the return annotation describes."""
        if not any(hasattr(type(result), name) for name in ("__await__", "__enter__", "__aenter__")):
            return False
        self._judgement({}).skip(self.declaration.rules_after, "another decorator wraps the result")
        return True

    def recheck(self, eager: bool, error: Exception, arguments: dict[str, Any]) -> Bindings:
        if eager or not tracing.is_tracing():
            return tracing.untraced(self._judge)(arguments)
        bindings = self.declaration.bind(arguments, tracing=True)
        self._refuse_trace(bindings, error)
        return bindings

    def recheck_result(
        self, eager: bool, error: Exception, arguments: dict[str, Any], axes: dict[str, Any], result: Any
    ) -> None:
        if eager or not tracing.is_tracing():  # After a graph break, Dynamo may run the rest of a call eagerly.
            tracing.untraced(self._judge_result)(arguments, axes, result)
        else:
            bindings = self.declaration.bind(arguments, tracing=True)
            self.declaration.bind_result(bindings, result)
            self._refuse_trace(bindings, error)

    def _refuse_trace(self, bindings: Bindings, error: Exception) -> None:
        """Raising makes Dynamo run the call eagerly, which words it in full, unless fullgraph forbids that."""
        if bindings.mismatches:
            first = bindings.mismatches[0]
            rule, text = mismatches.rule_of(first.kind).name, first.place.label + " is not " + first.spec.text
        elif not isinstance(error, codegen.Recheck):
            rule, text = "rule-raised", "a rule raised " + type(error).__name__
        elif error.args:
            rule, text = error.args[0], "this does not hold"
        else:
            return
        text = "error[" + rule + "]: " + text + ", calling " + self.name + " under torch.compile"
        if tracing.must_raise(rule, text):
            raise ContractViolation(text)

    def _judgement(self, arguments: dict[str, Any]) -> Judgement:
        return Judgement(self.name, arguments, sys._getframe(1), self.warned)

    def _judge(self, arguments: dict[str, Any]) -> Bindings:
        judgement = self._judgement(arguments)
        counts.calls[self.name] += 1
        if reason := tracing.other_tracer(arguments.values()):
            judgement.skip(self.declaration.rules_before, reason)
            return Bindings(arguments, ())
        bindings = self.declaration.judge(judgement, arguments)
        enforce(judgement, self.declaration.attributes)
        return bindings

    def _judge_result(self, arguments: dict[str, Any], axes: dict[str, Any], result: Any) -> None:
        judgement = self._judgement(arguments)
        if reason := tracing.other_tracer(arguments.values()):
            judgement.skip(self.declaration.rules_after, reason)
            return
        # The sizes are those from before the call, which may have changed its arguments.
        bindings = self.declaration.bind(arguments)
        bindings.axes = {axis: size for axis, size in axes.items() if size is not None and axis in bindings.origins}
        self.declaration.judge_result(judgement, bindings, result)
        enforce(judgement, self.declaration.attributes)

    def budgeted(self, arguments: dict[str, Any]) -> Callable[..., Any]:
        from shapecheck.runtime.budget import budgeted

        assert self.budget is not None
        return budgeted(self.function, self.budget, self._judgement(arguments))

    def unbudgeted(self) -> Callable[..., Any]:
        tracing.count_trace("", (), ("memory-budget",))
        return self.function


def _runs_later(function: Any) -> bool:
    return functions.def_keyword(function) != "def" or inspect.isgeneratorfunction(function)


def _scope_of(subject: Any) -> dict[str, Any]:
    while isinstance(subject, functools.partial):
        subject = subject.func
    scope = getattr(inspect.unwrap(subject), "__globals__", None)
    if scope is None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_globals.get("__name__") != subject.__module__:
            frame = frame.f_back
        scope = frame.f_globals if frame else getattr(sys.modules.get(subject.__module__), "__dict__", {})
    return scope


def frames_around(subject: Any) -> list[FrameType]:
    """The running function and class bodies in which `subject` is defined, innermost first."""
    qualname = getattr(subject, "__qualname__", "")
    frames = []
    frame: FrameType | None = sys._getframe() if "." in qualname else None
    while frame and frame.f_code.co_name != "<module>":
        if (
            qualname.startswith(frame.f_code.co_qualname + ".")
            and frame.f_globals.get("__name__") == subject.__module__
        ):
            frames.append(frame)
        frame = frame.f_back
    return frames
