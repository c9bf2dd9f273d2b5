"""The table of models. A model takes the machine and then the arguments of the function that it stands for."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from shapecheck.static.interpreter.machine import Machine, Unmodelled
from shapecheck.static.symbolic.values import ABSENT

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
METHODS: dict[tuple[str, str], Callable[..., Any]] = {}
_SIGNATURES: dict[Any, inspect.Signature] = {}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def function(*names: str) -> Callable[[F], F]:
    def register(model: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names, model))
        return model

    return register


def operation(names: str, libraries: str = "torch") -> Callable[[F], F]:
    """A model of `x.name(...)` and of `library.name(x, ...)`."""

    def register(model: F) -> F:
        for library in libraries.split():
            METHODS.update({(library, name): model for name in names.split()})
        return model

    return register


def apply(m: Machine, model: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    if model not in _SIGNATURES:
        _SIGNATURES[model] = inspect.signature(model)

    def run(values: list[Any]) -> Any:
        pairs = zip(kwargs, values[len(args) :], strict=True)
        named = {_KEYWORDS.get(name, name): value for name, value in pairs if value is not ABSENT}
        if "*" in named or "**" in named or "out" in named:
            raise Unmodelled
        try:
            _SIGNATURES[model].bind(m, *values[: len(args)], **named)
        except TypeError:
            raise Unmodelled from None
        return model(m, *values[: len(args)], **named)

    mark = m.mark()
    try:
        return m.each_of([*args, *kwargs.values()], run)
    except Unmodelled:
        m.rewind(mark)
        raise
