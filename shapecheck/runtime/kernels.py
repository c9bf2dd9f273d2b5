"""Checks one live call against the contracts written for its function."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from shapecheck.core.base import counts
from shapecheck.core.base.errors import MEANT
from shapecheck.core.base.judgement import Judgement, Warned
from shapecheck.core.contracts import registry
from shapecheck.core.contracts.checking import NOT_APPLIED, begin_call, check_call
from shapecheck.core.contracts.signatures import Signature
from shapecheck.core.values.described import is_tensor
from shapecheck.core.values.unknown import Unknown
from shapecheck.runtime import compiling, tracing
from shapecheck.runtime.enforce import enforce, warn_once

__tracebackhide__ = True


class _Running(threading.local):
    """`call` is the innermost guarded call that this thread is in, and `uncovered` names any other operator's."""

    call: "tuple[Kernel, tuple[Any, ...], dict[str, Any]] | None" = None
    uncovered: str | None = None

    def has_checked(self, kernel: "Kernel", args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a torch mode hands on the very call, or a wrapper with the same contract the same tensors."""
        if self.call is None or self.call[0].name not in kernel.names:
            return False
        if self.call[0] is kernel:
            before, now = kernel.named(*self.call[1:]), kernel.named(args, kwargs)
            return all(_is_same(before.get(name, value), value) for name, value in now.items())
        checked = {id(value) for value in (*self.call[1], *self.call[2].values())}
        return all(id(value) in checked for value in (*args, *kwargs.values()) if is_tensor(value))


def _is_same(a: Any, b: Any) -> bool:
    """The dispatcher makes new lists and numbers."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (isinstance(a, int | float | str) and isinstance(b, int | float | str) and a == b)


running = _Running()


class Kernel:
    """A function that has a contract.

    `names` starts with `name`, and has the others under which the same function has contracts, as a re-export may.
    `warned` may be shared with the other forms of one kernel, so that they do not repeat each other's warnings.
    """

    def __init__(self, name: str, signature: Signature, warned: Warned | None = None) -> None:
        self.name, self.signature, self.warned = name, signature, Warned() if warned is None else warned
        self.names = [name]
        self._classes: dict[str, set[type]] = {}
        self._is_inherited = False

    def add_name(self, name: str, heir: type = object) -> None:
        """A contract for a method that the class `heir` inherits does not bind the others that share it."""
        if name not in self.names:
            self.names.append(name)
        self._classes.setdefault(name, set()).add(heir)
        self._is_inherited |= heir is not object

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**self.signature.defaults, **dict(zip(self.signature.positional, args, strict=False)), **kwargs}

    def _names_for(self, args: tuple[Any, ...]) -> list[str]:
        if not args or isinstance(args[0], Unknown):
            return self.names
        return [name for name in self.names if isinstance(args[0], tuple(self._classes[name]))]

    def __call__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        torch = sys.modules.get("torch")
        if torch is None:
            return self.call(function, args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            compiling.check(self, args, kwargs)
            return function(*args, **kwargs)
        if tracing.may_be_recording(torch) and self.safely(tracing.is_symbolic, (args, kwargs)):
            self.skip("the function is being traced")
            return function(*args, **kwargs)
        if "torch._dynamo" not in sys.modules:
            return self.call(function, args, kwargs)
        return tracing.kept_untraced(type(self).call)(self, function, args, kwargs)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.run(self.check(args, kwargs, sys._getframe()), function, args, kwargs)

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> list[Judgement]:
        """Enforce the contracts. There is a judgement for each of the names."""
        judgements: list[Judgement] = []
        try:  # `safely`, written out: a call through `*args` costs several times a plain one.
            for name in self._names_for(args) if self._is_inherited else self.names:
                counts.calls[name] += not judgements
                judgement = check_call(Judgement(name, kwargs, caller, self.warned), args, self.signature)
                judgements.append(judgement)
                for fault in judgement.faults:
                    self._warn(fault)
                if judgement.findings or judgement.repeats:
                    enforce(
                        judgement, {each for contract in registry.contracts_for(name) for each in contract.attributes}
                    )
        except MEANT:
            raise
        except Exception as error:
            self._let_through(error)
        return judgements

    def run(
        self, judgements: list[Judgement], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make a call that has been checked."""
        asking = [self.safely(begin_call, each) for each in judgements]
        state = running.__dict__  # One look-up of the thread instead of three.
        outer, state["call"] = state.get("call"), (self, args, kwargs)
        try:
            result = function(*args, **kwargs)
        finally:
            state["call"] = outer
        for remember in filter(None, asking):
            self.safely(remember, result)
        return result

    def safely(self, step: Callable[..., Any], *args: Any) -> Any:
        """A fault of shapecheck's own never stops the call."""
        try:
            return step(*args)
        except MEANT:
            raise
        except Exception as error:
            self._let_through(error)
            return None

    def skip(self, reason: str) -> None:
        counts.skipped[f"the rules of {self.name}", reason] += 1

    def _let_through(self, error: Exception) -> None:
        self.skip(NOT_APPLIED)
        self._warn(f"{type(error).__name__}: {error}")

    def _warn(self, cause: str) -> None:
        warn_once(f"a call of {self.name} was let through unchecked: {cause}", key=self.name)
