"""Finds the model of a call."""

from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.interpreter.objects import MODULE

# Importing a module registers its models.
from shapecheck.static.models import (  # noqa: F401
    creation,
    einops,
    iterables,
    joining,
    methods,
    numbers,
    reductions,
    selection,
    tensors,
    vocabulary,
)
from shapecheck.static.models.registry import FUNCTIONS, METHODS, apply
from shapecheck.static.symbolic.values import Opaque, Tensor, Value

_HOMES = {"torch": "torch", "torch.Tensor": "torch", "torch.nn.functional": "torch", "numpy": "numpy"}


def call_function(m: Interpreter, dotted: str, args: list[Value], kwargs: dict[str, Value]) -> Value:
    if dotted in FUNCTIONS:
        return apply(m, FUNCTIONS[dotted], args, kwargs)
    home, _, name = dotted.rpartition(".")
    if home not in _HOMES or (_HOMES[home], name) not in METHODS or not args:
        raise Unmodelled
    library = _HOMES[home]
    model = METHODS[library, name]
    return m.each(args[0], lambda first: apply(m, model, [creation.as_array(m, first, library), *args[1:]], kwargs))


def modelled(m: Interpreter, owner: str, name: str) -> str | None:
    """The name of a model for this method of a library's class."""
    homes = [owner, MODULE] if owner.startswith("torch.nn.") else [owner]
    return next((dotted for home in homes if (dotted := f"{home}.{name}") in FUNCTIONS), None)


def call_method(m: Interpreter, receiver: Value, name: str, args: list[Value], kwargs: dict[str, Value]) -> Value:
    if not isinstance(receiver, Tensor):
        if isinstance(receiver, Opaque) or "*" in kwargs:
            raise Unmodelled
        return methods.method(m, receiver, name, args, kwargs)
    model = tensors.model_of(receiver, name)
    if model is None:
        return tensors.unmodelled(m, receiver, name, args, kwargs)
    if receiver.library is None and ("numpy", name) not in METHODS:
        receiver = receiver.view(library="torch", notes=receiver.notes)
    return apply(m, model, [receiver, *args], kwargs)
