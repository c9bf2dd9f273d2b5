"""`guard()`: finds the functions that have contracts, and puts a check before each."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from shapecheck.core.base import settings
from shapecheck.core.base.errors import ContractWarning, suggestion
from shapecheck.core.base.judgement import Warned
from shapecheck.core.contracts import loading, registry, signatures
from shapecheck.runtime import composites, launches, operators, patching
from shapecheck.runtime.enforce import SelfChecking, warn_once
from shapecheck.runtime.imports import Watcher, is_loading
from shapecheck.runtime.kernels import Kernel


@contextlib.contextmanager
def guard() -> Iterator[None]:
    """Check every call of a function that has a `contract_for`, in all threads, until the block ends.

    It imports none of those functions: a module is guarded when it is loaded, before or during the block.

    >>> @contract_for("statistics.mean")
    ... def mean(data):
    ...     require(len(data) > 0, Rule("no-data", "there is something to average"))
    >>> with guard(), pytest.raises(ContractViolation, match="no-data"):
    ...     statistics.mean([])
    """
    entered = _enter()
    try:
        yield
    finally:
        if entered:
            _guards.leave()


@functools.cache
def guard_until_exit() -> None:
    """`guard()` for the rest of the process. Calling it again adds nothing."""
    _enter()


def _enter() -> bool:
    if settings.current().mode == "off":
        return False
    loading.load()
    _guards.enter()
    return True


def attach() -> None:
    """Look for functions that have appeared without an import that guards could see."""
    _guards.attach()


class _Guards:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self._patched: dict[int, tuple[Any, Kernel, patching.Undo]] = {}
        self._modules = {"torch"}
        self._warned: dict[str, Warned] = {}
        self._operators = operators.Operators(self.attach, self._kernel)
        self._watcher = Watcher(self._modules.__contains__, self.attach)
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def _kernel(self, name: str, signature: signatures.Signature) -> Kernel:
        return Kernel(name, signature, self._warned.setdefault(name, {}))

    def enter(self) -> None:
        with self._lock:
            self._depth += 1
            if self._depth == 1:
                sys.meta_path.insert(0, self._watcher)
                registry.listeners.append(self._registered)
            try:
                self.attach()
            except BaseException:  # A warning that is set to raise.
                self.leave()
                raise

    def leave(self) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                registry.listeners.remove(self._registered)
                with contextlib.suppress(ValueError):
                    sys.meta_path.remove(self._watcher)
                self._operators.unwatch()
                self._warned.clear()
                while self._patched:
                    self._patched.popitem()[1][2]()

    def _registered(self) -> None:
        self._operators.forget()
        self.attach()

    def attach(self) -> None:
        with self._lock:
            if not self._depth:
                return
            with _warning_on_fault("torch.ops"):
                self._operators.watch()
            for name in registry.names():
                contracts = [contract for contract in registry.contracts_for(name) if contract.guarded]
                own = [spelling for contract in contracts if not contract.pack for spelling in contract.spellings]
                for spelling in registry.spellings(name) if contracts else ():
                    if is_operator := spelling.startswith(operators.PREFIX):
                        self._operators.assign(spelling, name)
                    parts = spelling.split(".")
                    self._modules.update(".".join(parts[:cut]) for cut in range(1, len(parts)))
                    with _warning_on_fault(spelling):
                        self._attach(name, spelling, is_expected=not is_operator and spelling in own)

    def _attach(self, name: str, spelling: str, is_expected: bool) -> None:
        owner, attribute = patching.locate(spelling) or (None, "")
        if owner is None:
            return
        if operator := operators.spelling_of(owner):
            self._operators.assign(f"{operator}.{attribute}", name)
            return
        target = inspect.getattr_static(owner, attribute, None)
        is_inherited = isinstance(owner, type) and isinstance(target, FunctionType) and attribute not in vars(owner)
        heir = owner if is_inherited else object
        if isinstance(target, staticmethod | classmethod | MethodType):
            target = target.__func__
        if operator := operators.spelling_of(target):
            self._operators.assign(operator, name)
            return
        if target is None and is_expected and isinstance(owner, ModuleType | type) and not is_loading(owner):
            hint = suggestion(attribute, vars(owner))
            warn_once(f"{spelling} has a contract, but {owner.__name__} has no such function{hint}")
        target = (jit := launches.jit_of(target)) or target
        if patched := self._patched.get(id(target.__wrapped__ if isinstance(target, patching.Proxy) else target)):
            patched[1].add_name(name, heir)
            return
        if jit:
            kernel = self._kernel(name, launches.signature_for(jit.fn))
            kernel.add_name(name)
            self._patched[id(jit)] = jit, kernel, launches.guard(jit, kernel)
            return
        if composites.is_composite(target):
            if is_loading(sys.modules["torch"]):
                return
            kernel = self._kernel(name, signatures.UNKNOWN)
            kernel.add_name(name)
            self._patched[id(target)] = target, kernel, composites.guard(target, kernel)
            return
        if not callable(target) or patching.is_mock(target) or isinstance(target, patching.Proxy | SelfChecking):
            return
        if isinstance(target, type):
            warn_once(f"{spelling} is a class, which cannot be guarded; write the contract for {spelling}.__init__")
            return
        kernel = self._kernel(name, signatures.of_function(target))
        kernel.add_name(name, heir)
        self._patched[id(target)] = target, kernel, patching.patch(owner, attribute, target, kernel)


@contextlib.contextmanager
def _warning_on_fault(name: str) -> Iterator[None]:
    try:
        yield
    except ContractWarning:
        raise
    except Exception as error:
        warn_once(f"{name} could not be guarded: {type(error).__name__}: {error}", key=name)


_guards = _Guards()
