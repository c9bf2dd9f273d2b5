"""Guards on `torch.ops` operators.

The hook is on the classes that all operators share. It therefore holds for every alias, for operators that are
registered later, and for the calls that a compiled graph makes.
"""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from shapecheck.core.base import counts
from shapecheck.core.contracts import signatures
from shapecheck.core.specs.matching import TRACING
from shapecheck.runtime import tracing
from shapecheck.runtime.enforce import warn_once
from shapecheck.runtime.kernels import Kernel, running

PREFIX = "torch.ops."

# Calls in these namespaces are not reported as lacking a contract.
_TORCHS_OWN = frozenset(
    {"aten", "prim", "prims", "profiler", "inductor", "inductor_prims", "_inductor_test", "rngprims", "debugprims"}
    | {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp", "symm_mem"}
    | {"mkl", "mkldnn", "onednn", "quantized", "_quantized", "quantized_decomposed", "export", "streams"}
)


def spelling_of(target: Any) -> str | None:
    """`torch.ops.space.name`, with the overload if `target` is one. None for anything but an operator."""
    names = getattr(sys.modules.get("torch._ops"), "__dict__", {})
    custom: Any = getattr(sys.modules.get("torch._library.custom_ops"), "CustomOpDef", ())
    if isinstance(target, custom):
        target = target._opoverload
    if isinstance(target, (names.get("OpOverloadPacket", ()), names.get("OpOverload", ()))):
        return f"{PREFIX}{target}".removesuffix(".default")
    return None


class _Route:
    """What to do at a call of one operator object. `kernels` has an item for each overload that it may mean."""

    def __init__(self, operator: Any, spelling: str, kernels: list[tuple[signatures.Signature, Kernel | None]]) -> None:
        self.operator, self.spelling, self.kernels = operator, spelling, kernels
        self._kernel_for = functools.lru_cache(maxsize=64)(self._choose)

    def _choose(self, count: int, *keywords: str) -> Kernel | None:
        return next((kernel for shape, kernel in self.kernels if shape.fits(count, keywords)), self.kernels[0][1])

    def call(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kernel = self.kernels[0][1] if len(self.kernels) == 1 else self._kernel_for(len(args), *kwargs)
        function = MethodType(original, self.operator)
        if kernel is None:
            return self._uncovered(function, args, kwargs)
        if running.has_checked(kernel, args, kwargs):
            return kernel.run([], function, args, kwargs)
        if kernel.safely(self._is_traced, kernel, args, kwargs) is not False:
            return function(*args, **kwargs)
        return kernel.call(function, args, kwargs)

    def _uncovered(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if running.call is not None or running.uncovered == self.spelling or _is_compiling():
            return function(*args, **kwargs)
        counts.uncovered[self.spelling] += 1
        outer, running.uncovered = running.uncovered, self.spelling
        try:
            return function(*args, **kwargs)
        finally:
            running.uncovered = outer

    def _is_traced(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A rule would pin symbolic sizes. The compiled graph's own calls are checked, if it keeps the operator."""
        if _is_compiling():
            if any(map(_may_dissolve, _overloads(self.operator))):
                kernel.skip(TRACING)
            return True
        if tracing.is_jit_tracing() or tracing.any_placeholder(*map(type, args), *map(type, kwargs.values())):
            kernel.skip("the operator is being traced")
            return True
        return False


def _is_compiling() -> bool:
    return sys.modules["torch"]._guards.TracingContext.try_get() is not None


def _may_dissolve(overload: Any) -> bool:
    """Whether a compiler may put its parts in its place, as `triton_op` asks by a rule for functionalisation."""
    torch = sys.modules["torch"]
    mode = torch._subclasses.functional_tensor.FunctionalTensorMode
    return bool(overload._can_decompose() or torch._library.simple_registry.find_torch_dispatch_rule(overload, mode))


def _overloads(operator: Any) -> list[Any]:
    is_packet = isinstance(operator, sys.modules["torch._ops"].OpOverloadPacket)
    return [getattr(operator, name) for name in operator.overloads()] if is_packet else [operator]


class Operators:
    """`look_again` is called at the first sight of an operator, which a module may just have bound to a name."""

    def __init__(self, look_again: Callable[[], None], make: Callable[[str, signatures.Signature], Kernel]) -> None:
        self._look_again, self._make = look_again, make
        self._contracts: dict[str, list[str]] = {}
        self._kernels: dict[tuple[str, str], Kernel] = {}
        self._routes: dict[Any, _Route | None] = {}
        self._originals: dict[type, Any] = {}

    def assign(self, spelling: str, contract: str) -> None:
        names = self._contracts.setdefault(spelling.removesuffix(".default"), [])
        if contract not in names:
            names.append(contract)
            self.forget()

    def forget(self) -> None:
        self._routes.clear()

    def watch(self) -> None:
        """Does nothing until torch has been imported."""
        if self._originals or not hasattr(sys.modules.get("torch"), "compiler"):
            return
        module = sys.modules["torch._ops"]
        for function in (_Route.call, Operators._route, Kernel.__call__):
            tracing.never_compile(function, callees_too=True)
        for kind in (module.OpOverloadPacket, module.OpOverload, module.TorchBindOpOverload):
            original = kind.__call__
            kind.__call__ = self._hooked(original)
            self._originals[kind] = original

    def unwatch(self) -> None:
        while self._originals:
            kind, original = self._originals.popitem()
            kind.__call__ = original  # type: ignore[method-assign]
        for table in (self._contracts, self._kernels, self._routes):
            table.clear()

    def _hooked(self, original: Callable[..., Any]) -> Callable[..., Any]:
        routes = self._routes

        @functools.wraps(original)
        def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A packet gets a new `_op` when an overload is added to it.
            route = routes.get(operator._op, False)
            if route is False:
                route = routes[operator._op] = self._route(operator)
            if isinstance(route, _Route):
                return route.call(original, args, kwargs)
            return original(operator, *args, **kwargs)

        tracing.never_compile(call, callees_too=False)
        return call

    def _route(self, operator: Any) -> _Route | None:
        space, name = str(operator).split(".")[:2]
        spelling = f"{PREFIX}{space}.{name}"
        is_torchs = space in _TORCHS_OWN
        if is_torchs and not any(known.startswith(spelling) for known in list(self._contracts)):
            return None
        self._look_again()
        try:
            kernels = [self._kernel(overload, spelling) for overload in _overloads(operator)]
        except Exception as error:
            warn_once(f"{spelling} could not be guarded: {type(error).__name__}: {error}", key=spelling)
            return None
        if not kernels or (is_torchs and not any(kernel for _, kernel in kernels)):
            return None
        return _Route(operator, spelling, kernels)

    def _kernel(self, overload: Any, packet: str) -> tuple[signatures.Signature, Kernel | None]:
        signature, spelling = signatures.of_schema(overload._schema), f"{PREFIX}{overload}"
        names = self._contracts.get(spelling) or self._contracts.get(packet)
        if not names:
            return signature, None
        kernel = self._kernels.setdefault((spelling, names[0]), self._make(names[0], signature))
        for name in names:
            kernel.add_name(name)
        return signature, kernel
