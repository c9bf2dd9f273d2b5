"""Routes every call of a function through a hook, and undoes that."""

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

from shapecheck.core.base import functions

# Takes the unpatched function, the positional arguments and the keywords, and makes the call.
Hook = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
Undo = Callable[[], None]


def is_mock(thing: Any) -> bool:
    return isinstance(thing, getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ()))


def locate(name: str) -> tuple[Any, str] | None:
    """The loaded module or class that should hold the function, and its name there."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        owner = sys.modules.get(".".join(parts[:cut]))
        if owner is not None:
            for part in parts[cut:-1]:
                owner = getattr(owner, "__dict__", {}).get(part)
            return None if owner is None or is_mock(owner) else (owner, parts[-1])
    return None


def patch(owner: Any, attribute: str, target: Any, hook: Hook) -> Undo:
    if isinstance(target, FunctionType):
        return _swap_code(target, hook)
    return _replace(owner, attribute, target, hook)


def _swap_code(function: FunctionType, hook: Hook) -> Undo:
    """The function object stays, so aliases, closures and partials that hold it are all covered."""
    code, wrapped = function.__code__, vars(function).get("__wrapped__")
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    functools.update_wrapper(original, function)
    original.__kwdefaults__ = function.__kwdefaults__
    if wrapped is None:
        del original.__wrapped__  # type: ignore[attr-defined]
    else:
        original.__wrapped__ = wrapped  # type: ignore[attr-defined]

    key = f"_shapecheck_{id(function):x}"
    call = f"{key}(args, kwargs)"
    steps = [f"return await {call}"] if inspect.iscoroutinefunction(function) else functions.hand_back(function, call)
    cells = ", ".join(f"cell{at}" for at in range(len(code.co_freevars)))  # New code must have as many.
    lines = [
        f"def outer({cells}):",
        f"  {functions.def_keyword(function)} guarded(*args, **kwargs):",
        f"    if False: [{cells}]",
        *(f"    {step}" for step in steps),
    ]
    trampoline = functions.inner_code(functions.generate("guard", lines, {}).__code__)

    function.__globals__[key] = functools.partial(hook, original)
    # `getfullargspec` does not follow `__wrapped__`.
    added = {} if wrapped or "__signature__" in vars(function) else {"__signature__": functions.signature_of(original)}
    vars(function).update(added, __wrapped__=original)
    _set_code(function, trampoline.replace(co_name=code.co_name, co_qualname=code.co_qualname))

    def undo() -> None:
        _set_code(function, code)
        # A generator that has not started, or another thread, may still be on its way to this name.
        function.__globals__[key] = lambda args, kwargs: original(*args, **kwargs)
        for name in ("__wrapped__", *added):
            vars(function).pop(name, None)
        if wrapped is not None:
            vars(function)["__wrapped__"] = wrapped

    return undo


def _set_code(function: FunctionType, code: CodeType) -> None:
    """Dynamo remembers a function's parameters, and would bind a call of the new code to those of the old."""
    function.__code__ = code
    getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", {}).pop(function, None)


class Proxy:
    """Takes the place of a callable that is not a Python function."""

    def __init__(self, target: Any, hook: Hook | None) -> None:
        functools.update_wrapper(self, target, updated=())
        self.__wrapped__ = target
        self._hook: Hook | None = hook

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hook(self.__wrapped__, args, kwargs) if self._hook else self.__wrapped__(*args, **kwargs)

    def __getitem__(self, grid: Any) -> Any:
        """A kernel that is launched as `kernel[grid](...)`."""
        return Proxy(self.__wrapped__[grid], self._hook)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Binds if the target would, as a cached or compiled method does."""
        target = self.__wrapped__
        is_method = hasattr(type(target), "__get__") and target.__get__(instance, owner) is not target
        return MethodType(self, instance) if is_method and instance is not None else self

    def __reduce__(self) -> Any:
        """Pickle finds a function by its name, and that may now lead here."""
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return operator.getitem, ((self.__wrapped__,), 0)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__dict__["__wrapped__"], name)
        return Proxy(value, self._hook) if name in ("out", "default") and callable(value) else value


def _replace(owner: Any, attribute: str, target: Any, hook: Hook) -> Undo:
    proxy = Proxy(target, hook)

    def swap(old: Any, new: Any) -> None:
        for home in owner.__mro__ if isinstance(owner, type) else [owner]:
            held = vars(home).get(attribute)
            if held is old:
                setattr(home, attribute, new)
            elif isinstance(held, staticmethod | classmethod) and held.__func__ is old:
                setattr(home, attribute, type(held)(new))
        for module in list(sys.modules.values()):
            names = vars(module) if type(module) is type(sys) else {}
            names.update({name: new for name, value in list(names.items()) if value is old})

    def undo() -> None:
        proxy._hook = None
        swap(proxy, target)

    swap(target, proxy)
    return undo
