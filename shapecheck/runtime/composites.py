"""Guards for built-in functions of torch, placed in its dispatcher.

Dynamo, TorchScript and tensor subclasses know such a function by its identity, so it must not be replaced. In the
dispatcher a call also has the dtypes that autocast gives it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from shapecheck.runtime import tracing
from shapecheck.runtime.kernels import Kernel
from shapecheck.runtime.patching import Undo

__tracebackhide__ = True

_NAMES = ("scaled_dot_product_attention",)
# Plug-ins bring kernels of their own for other devices, and may be imported later.
_DEVICES = ("CPU", "CUDA", "XPU", "MPS", "Meta", "NestedTensor")
_OWN_CALLERS = ("shapecheck.packs.", "shapecheck.testing.")


def is_composite(function: Any) -> bool:
    builtins = sys.modules.get("torch._C._nn")
    return any(function is getattr(builtins, name, False) for name in _NAMES)


def guard(function: Any, kernel: Kernel) -> Undo:
    """A composite operator is taken apart at the autograd key, or in inference mode after `BackendSelect`."""
    torch = sys.modules["torch"]
    operator = getattr(torch.ops.aten, function.__name__).default
    keys = torch.DispatchKey
    take_apart = functools.partial(operator._op_dk, keys.CompositeImplicitAutograd)

    def before_autograd(*args: Any, **kwargs: Any) -> Any:
        return _call(kernel, take_apart, args, kwargs)

    def before_backend(active: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(kernel, functools.partial(operator.redispatch, active.remove(keys.BackendSelect)), args, kwargs)

    library = torch.library.Library("aten", "IMPL")
    for hook in (before_autograd, before_backend):
        tracing.never_compile(hook, callees_too=True)
    for key in (f"Autograd{device}" for device in _DEVICES):
        if not operator.has_kernel_for_dispatch_key(getattr(keys, key)):
            library.impl(operator, before_autograd, key)
    library.impl(operator, before_backend, "BackendSelect", with_keyset=True)

    def undo() -> None:
        library._destroy()
        operator._dispatch_cache.clear()

    operator._dispatch_cache.clear()
    return undo


def _call(kernel: Kernel, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_own_call():
        return function(*args, **kwargs)
    if any(getattr(value, "is_nested", False) for value in args):
        kernel.skip("a nested tensor has no one shape")
        return function(*args, **kwargs)
    return kernel(function, args, kwargs)


def _is_own_call() -> bool:
    frame = sys._getframe(2).f_back
    while frame and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_OWN_CALLERS)
