"""Quick forms of the commonest operations, for operands whose types need no promotion. Any other goes to Triton.

Triton works out types and spreads scalars in Python, which takes several times as long as the arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from shapecheck.triton.internals import Changes, Handle, builder, numpy_dtype

__tracebackhide__ = True

Tensor = tl.tensor
_INTEGERS = {"int32": 2**31, "int64": 2**63}
_NUMBERS = {"int32", "int64", "fp16", "bf16", "fp32"}
# The builder's operation for integers, and that for float32.
_OPERATORS = {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "floordiv": ("sdiv", None),
    "mod": ("srem", None),
    "truediv": (None, "fdiv"),
    "and": ("and", None),
    "or": ("or", None),
}
_COMPARISONS = {name: (f"icmpS{name.upper()}", f"fcmpO{name.upper()}") for name in ("lt", "le", "gt", "ge")}
_COMPARISONS |= {"eq": ("icmpEQ", "fcmpOEQ"), "ne": ("icmpNE", "fcmpUNE")}
_templates: dict[tuple[str, Any], dict[str, Any]] = {}


def _made(handle: Any, dtype: Any, is_block: bool) -> Any:
    """A tensor, with the attributes of an earlier one of the same type."""
    key = dtype.name, is_block and handle.data.shape
    if (template := _templates.get(key)) is None:
        kind = tl.block_type(dtype, list(handle.data.shape)) if is_block else dtype
        template = _templates[key] = dict(vars(Tensor(None, kind)))
    made = object.__new__(Tensor)
    made.__dict__.update(template)
    made.handle = handle
    return made


def _is_block(value: Any) -> bool:
    return type(value) is Tensor and type(value.type) is tl.block_type


def _as(value: Any, dtype: Any) -> Any:
    """The handle of a tensor of this type, or of a number that takes it. None for anything else."""
    kind, name = type(value), dtype.name
    if kind is Tensor:
        own = value.dtype.name
        is_narrower = own == "int32" and name == "int64"
        return (
            value.handle if own == name else builder.create_int_cast(value.handle, dtype, True) if is_narrower else None
        )
    fits = kind is int and -_INTEGERS.get(name, 0) <= value < _INTEGERS.get(name, 0)
    is_float = name == "fp32" and (kind is float or (kind is int and abs(value) < 2**24))
    return Handle(np.array([value], numpy_dtype(dtype)), dtype) if fits or is_float else None


def _operator(names: tuple[str | None, str | None], is_reflected: bool, is_test: bool, original: Any) -> Any:
    for_integers, for_floats = (name and f"create_{name}" for name in names)
    creators = {"int32": for_integers, "int64": for_integers, "fp32": for_floats}
    creators |= {"int1": for_integers} if names[0] in ("and", "or") else {}

    def apply(self: Any, other: Any, **options: Any) -> Any:
        dtype = other.dtype if type(other) is Tensor and other.dtype.name == "int64" else self.dtype
        if create := creators.get(dtype.name):
            a, b = _as(self, dtype), _as(other, dtype)
            if a is not None and b is not None and type(a.owner) is type(b.owner) is int:
                result = getattr(builder, create)(b, a) if is_reflected else getattr(builder, create)(a, b)
                return _made(result, tl.int1 if is_test else dtype, _is_block(self) or _is_block(other))
        if names[0] == "add" and type(self.dtype) is tl.pointer_type and type(self.handle.owner) is int:
            offset = _as(other, other.dtype if type(other) is Tensor and other.dtype.name in _INTEGERS else tl.int64)
            if offset is not None:
                return _made(
                    builder.create_addptr(self.handle, offset), self.dtype, _is_block(self) or _is_block(other)
                )
        return original(self, other, **options)

    return apply


def _is_plain(handle: Any) -> bool:
    return handle.exact is None and type(handle.owner) is int


def _indexed(original: Callable[..., Any], self: Any, index: Any, **options: Any) -> Any:
    """For `x[:, None]` and its like."""
    if type(index) is not tuple or not _is_block(self) or not _is_plain(self.handle):
        return original(self, index, **options)
    if len(index) - index.count(None) != self.handle.data.ndim or any(
        part not in (None, slice(None)) for part in index
    ):
        return original(self, index, **options)
    handle = Handle(self.handle.data[index], self.handle.dtype)
    handle.owner = self.handle.owner
    return _made(handle, self.dtype, True)


def _cast(original: Callable[..., Any], self: Any, dtype: Any, *args: Any, **options: Any) -> Any:
    if args or options or type(dtype) is not tl.dtype or not {self.dtype.name, dtype.name} <= _NUMBERS:
        return original(self, dtype, *args, **options)
    if self.dtype.name == dtype.name:
        return self
    is_whole = self.dtype.name in _INTEGERS and dtype.name in _INTEGERS
    handle = builder.create_int_cast(self.handle, dtype, True) if is_whole else builder.cast_impl(self.handle, dtype)
    return _made(handle, dtype, _is_block(self))


def _is_simple(pointer: Any, mask: Any) -> bool:
    """Whether the pointer is one to numbers, with a lane for each of the mask's."""
    if type(pointer) is not Tensor or type(pointer.dtype) is not tl.pointer_type:
        return False
    is_mask = type(mask) is Tensor and mask.dtype.name == "int1" and _spreads(mask, pointer)
    return pointer.dtype.element_ty.name in _NUMBERS and (mask is None or is_mask)


def _spreads(value: Any, over: Any) -> bool:
    own, whole = value.handle.data.shape, over.handle.data.shape
    is_alike = len(own) == len(whole) and all(size in (1, wanted) for size, wanted in zip(own, whole, strict=True))
    return not _is_block(value) or (is_alike and _is_block(over))


_EVERY_LANE = Handle(np.ones(1, bool), tl.int1)


def _load(
    original: Callable[..., Any], pointer: Any, mask: Any = None, other: Any = None, *args: Any, **options: Any
) -> Any:
    is_zero = other is None or (type(other) in (int, float) and other == 0 and mask is not None)
    if args or options or not _is_simple(pointer, mask) or not is_zero:
        return original(pointer, mask, other, *args, **options)
    handle = builder.create_masked_load(pointer.handle, _EVERY_LANE if mask is None else mask.handle, None)
    return _made(handle, pointer.dtype.element_ty, _is_block(pointer))


def _store(original: Callable[..., Any], pointer: Any, value: Any, mask: Any = None, *args: Any, **options: Any) -> Any:
    is_simple = not args and not options and _is_simple(pointer, mask) and type(value) is Tensor
    if not is_simple or value.dtype.name not in _NUMBERS or not _spreads(value, pointer) or pointer.type.is_const():
        return original(pointer, value, mask, *args, **options)
    value = value.to(pointer.dtype.element_ty)
    return builder.create_masked_store(pointer.handle, value.handle, _EVERY_LANE if mask is None else mask.handle)


def _where(original: Callable[..., Any], condition: Any, x: Any, y: Any, **options: Any) -> Any:
    dtype = x.dtype if type(x) is Tensor else getattr(y, "dtype", tl.void)
    if type(condition) is Tensor and condition.dtype.name == "int1" and dtype.name in _NUMBERS:
        a, b = _as(x, dtype), _as(y, dtype)
        if a is not None and b is not None and not (a.exact or b.exact) and a.owner is b.owner is Handle.owner:
            handle = Handle(np.where(condition.handle.data, a.data, b.data), dtype)
            return _made(handle, dtype, _is_block(condition) or _is_block(x) or _is_block(y))
    return original(condition, x, y, **options)


def take(changes: Changes) -> None:
    for name, names in (_OPERATORS | _COMPARISONS).items():
        for side in ("", "r") if name in _OPERATORS else ("",):
            if original := changes.current(Tensor, method := f"__{side}{name}__"):
                changes[Tensor, method] = _operator(names, side == "r", name in _COMPARISONS, original)
    changes.wrap(Tensor, "__getitem__", _indexed)
    changes.wrap(Tensor, "to", _cast)
    changes.wrap(tl, "load", _load)
    changes.wrap(tl, "store", _store)
    changes.wrap(tl, "where", _where)
    changes[Handle, "__post_init__"] = lambda self: None  # It only tests the interpreter's own bookkeeping.
    changes[tl, "arange"] = functools.partial(_range, changes.current(tl, "arange"), {})


def _range(original: Callable[..., Any], known: dict[Any, Any], start: Any, end: Any, **options: Any) -> Any:
    if type(start) is not int or type(end) is not int:
        return original(start, end, **options)
    if (start, end) not in known:
        known[start, end] = original(start, end).handle.data
    return _made(Handle(known[start, end], tl.int32), tl.int32, True)
