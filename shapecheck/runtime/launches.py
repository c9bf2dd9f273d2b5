"""Contracts on Triton kernels, which are launched as `kernel[grid](...)`. Nothing here imports Triton."""

import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shapecheck.core.base import counts, settings
from shapecheck.core.base.functions import signature_of
from shapecheck.core.contracts import registry, signatures
from shapecheck.core.values.described import dotted_name
from shapecheck.runtime import patching
from shapecheck.runtime.kernels import Kernel, running

__tracebackhide__ = True

_GRID = "grid"
_signature = functools.cache(signature_of)


def jit_of(thing: Any) -> Any:
    """The kernel inside any `autotune` and `heuristics`, where it has all of its arguments. None for anything else."""
    if not any(kind.__module__.startswith("triton.runtime.") for kind in type(thing).__mro__):
        return None
    inner = getattr(thing, "fn", None)
    return thing if inspect.isfunction(inner) else jit_of(inner)


def signature_for(function: Callable[..., Any]) -> signatures.Signature:
    own = signatures.of_function(function)
    return dataclasses.replace(own, accepted=own.accepted and own.accepted | {_GRID})


def arguments_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Other keywords, such as `num_warps`, are for the compiler."""
    signature = _signature(function)
    try:
        bound = signature.bind(*args, **{name: value for name, value in kwargs.items() if name in signature.parameters})
    except TypeError as error:
        raise TypeError(f"{function.__name__}() {error}") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def grid_of(grid: Any, arguments: Mapping[str, Any]) -> tuple[int, int, int]:
    given = grid(dict(arguments)) if callable(grid) else grid
    try:
        x, y, z = (*map(operator.index, given), *[1] * (3 - len(given)))
    except (TypeError, ValueError):
        raise TypeError(f"a grid is a tuple of one to three integers, not {given!r}") from None
    if min(x, y, z) < 0:
        raise ValueError(f"a grid has no negative size, unlike {given!r}")
    return x, y, z


def _with_grid(kernel: Kernel, arguments: dict[str, Any], grid: Any) -> dict[str, Any]:
    is_asked = any(_GRID in contract.names for name in kernel.names for contract in registry.contracts_for(name))
    return {**arguments, _GRID: grid_of(grid, arguments)} if is_asked and _GRID not in arguments else arguments


def guard(jit: Any, kernel: Kernel) -> patching.Undo:
    own = vars(jit).get("run")

    def run(*args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        launch = functools.partial(own or type(jit).run.__get__(jit), *args, grid=grid, warmup=warmup, **kwargs)
        if warmup or not (given := kernel.safely(lambda: _with_grid(kernel, arguments_of(jit.fn, args, kwargs), grid))):
            return launch()
        return kernel(lambda **_: launch(), (), given)

    jit.run = run
    return lambda: setattr(jit, "run", own) if own else delattr(jit, "run")


def check(function: Callable[..., Any], arguments: dict[str, Any], grid: Any) -> str | None:
    """Count a stand-in's launch, and enforce its contracts unless a guard just has. Gives their name, if it has any."""
    kernel = _kernel_for(function, tuple(registry.declared.values()), len(sys.modules))
    if kernel is None or settings.current().mode == "off":
        counts.calls[dotted_name(function)] += 1
        return None
    if not running.has_checked(kernel, (), arguments):
        kernel.check((), _with_grid(kernel, arguments, grid), sys._getframe())
    return kernel.name


@functools.lru_cache(maxsize=1024)
def _kernel_for(function: Callable[..., Any], *state: object) -> Kernel | None:
    """A contract may name the kernel in any module that has it."""

    def means_it(spelling: str) -> bool:
        owner, attribute = patching.locate(spelling) or (None, "")
        jit = jit_of(getattr(owner, "__dict__", {}).get(attribute))
        return spelling == dotted_name(function) or (jit is not None and jit.fn is function)

    names = [name for name in registry.names() if any(map(means_it, registry.spellings(name)))]
    kernel = Kernel(names[0], signature_for(function)) if names else None
    for name in names:
        assert kernel is not None
        kernel.add_name(name)
    return kernel
