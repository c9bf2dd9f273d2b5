"""The table of models. A model takes the interpreter and then the arguments of the function that it stands for."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.symbolic.values import ABSENT, Value

F = TypeVar("F", bound=Callable[..., Any])

T = TypeVar("T")

FUNCTIONS: dict[str, Callable[..., Value]] = {}
METHODS: dict[tuple[str, str], Callable[..., Value]] = {}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def function(*names: str) -> Callable[[F], F]:
    def register(model: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names, model))
        return model

    return register


def builtin(*names: str) -> Callable[[F], F]:
    return function(*[f"builtins.{name}" for name in names])


def operation(names: str, libraries: str = "torch") -> Callable[[F], F]:
    """A model of `x.name(...)` and of `library.name(x, ...)`."""

    def register(model: F) -> F:
        for library in libraries.split():
            METHODS.update({(library, name): model for name in names.split()})
        return model

    return register


@functools.lru_cache(maxsize=4096)
def _takes(model: Callable[..., Value], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(model).bind(*range(count + 1), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def call(m: Interpreter, model: Callable[..., T], args: list[Any], kwargs: dict[str, Value]) -> T:
    if not _takes(model, len(args), tuple(kwargs)):
        raise Unmodelled
    return model(m, *args, **kwargs)


def apply(m: Interpreter, model: Callable[..., Value], args: list[Value], kwargs: dict[str, Value]) -> Value:
    def run(values: list[Value]) -> Value:
        pairs = zip(kwargs, values[len(args) :], strict=True)
        named = {_KEYWORDS.get(name, name): value for name, value in pairs if value is not ABSENT}
        if "*" in named or "**" in named or "out" in named:
            raise Unmodelled
        return call(m, model, values[: len(args)], named)

    mark = m.mark()
    try:
        return m.each_of([*args, *kwargs.values()], run)
    except Unmodelled:
        m.rewind(mark)
        raise
