"""A saved case's arguments as real tensors."""

import dataclasses
import os
import sys
import types
from pathlib import Path
from typing import Any

from shapecheck.cases.files import read_case
from shapecheck.cases.replay import Replay, judge_calls
from shapecheck.cases.values import CaseError, CaseTensor, ResultOf
from shapecheck.core.base.text import counted
from shapecheck.core.contracts import loading
from shapecheck.core.values.described import Described, Record
from shapecheck.core.values.dtypes import dtype_name, holds_integers
from shapecheck.core.values.unknown import Unknown


def case_arguments(path: str | os.PathLike[str], call: int = -1, device: str = "cpu") -> dict[str, Any]:
    """The keyword arguments of one call of a case, the last by default, to call your own function with.

    Where the case holds no values, floating-point tensors are random, with a fixed seed, and others zero.
    With `device="meta"` nothing is allocated. A saved object has only the attributes that rules read. It is an
    instance of its dataclass or NamedTuple if that is loaded, and otherwise a `SimpleNamespace`.

    >>> assert case_arguments("case.json", device="meta")["query"].is_meta
    """
    import torch

    try:
        loading.load_packs()  # These and the contracts import the enumerations that a case may name.
        loading.load()
        case = read_case(Path(path))
        calls = case.calls
        if not -len(calls) <= call < len(calls):
            raise CaseError(f"it has {counted(len(calls), 'call')}, so there is no call {call}")
        if len(calls) > 1:
            calls = judge_calls(case, Replay(Path(path)))
        return dict(as_real(dict(calls[call].arguments), device, torch.Generator().manual_seed(0)))
    except CaseError as error:
        raise ValueError(f"{path}: {error}") from None


def as_real(value: Any, device: str, generator: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(as_real(item, device, generator) for item in value)
    if isinstance(value, dict):
        return {key: as_real(item, device, generator) for key, item in value.items()}
    if isinstance(value, Record):
        return _instance(value._classes[0], as_real(value._fields, device, generator))
    if isinstance(value, ResultOf):
        raise CaseError(f"result_of {value.call} is not an earlier call")
    if isinstance(value, Unknown):
        raise CaseError(f"it uses a value that it does not describe: {value._reason}")
    if any(isinstance(size, Unknown) for size in getattr(value, "shape", ())):
        raise CaseError("it uses a value that it does not describe; give it `versions` if that is a plan")
    return _tensor(value, device, generator) if isinstance(value, Described) else value


def _instance(name: str, fields: dict[str, Any]) -> Any:
    """Nothing is imported for it, and no constructor runs."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        kind: Any = sys.modules.get(".".join(parts[:cut]))
        for part in parts[cut:]:
            kind = getattr(kind, "__dict__", {}).get(part)
        if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return tuple.__new__(kind, map(fields.get, kind._fields))
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            instance = object.__new__(kind)
            for field in dataclasses.fields(kind):
                if field.name in fields:
                    object.__setattr__(instance, field.name, fields[field.name])
            return instance
    return types.SimpleNamespace(**fields)


def _tensor(described: Described, device: str, generator: Any) -> Any:
    import torch

    dtype, shape, strides = getattr(torch, dtype_name(described.dtype)), described.shape, described.stride()
    offset = described.offset if isinstance(described, CaseTensor) else 0
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    span = offset + (0 if 0 in shape else last + 1)
    if device == "meta" and described.place != "cpu":
        return torch.empty(span, dtype=dtype, device="meta").as_strided(shape, strides, offset)
    filling = torch.zeros(span) if holds_integers(dtype) else torch.randn(span, generator=generator)
    storage = filling.to(dtype)
    if described.values is not None:
        places = torch.arange(span).as_strided(shape, strides, offset)
        storage[places] = torch.tensor(described.values, dtype=dtype).reshape(shape)
    tensor = storage.to("cpu" if described.place == "cpu" else device).as_strided(shape, strides, offset)
    return tensor.numpy() if described.library == "numpy" else tensor
