"""Turns symbolic values into the concrete ones of a counterexample."""

from types import SimpleNamespace
from typing import Any

from shapecheck.core.values.described import Call, Described
from shapecheck.core.values.dtypes import ITEMSIZE, DType
from shapecheck.core.values.method_calls import Instance, Remembered, begin_call
from shapecheck.static.models import geometry
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import SHORT, Seq
from shapecheck.static.symbolic.solver import Model
from shapecheck.static.symbolic.terms import Bool, Term
from shapecheck.static.symbolic.values import Choice, Named, Opaque, Origin, Ratio, Remembering, Tensor

MAX_ITEMS = 10_000
_MAX_RANK = 5
_TYPICAL_DTYPES = ("bfloat16", "float16", "float32", "int32", "int64")


class _WithValues(Described):
    __slots__ = ()

    def contents(self) -> Any:
        import numpy as np

        return super().contents() if self.values is None else np.array(self.values)


class _WithGaps(_WithValues):
    """It is known not to be contiguous, and its strides are only an example of that."""

    __slots__ = ()
    has_known_strides = False


def terms_of(value: Any, depth: int = 3) -> tuple[list[Any], list[Bool]]:
    """The terms whose values a counterexample needs, and what would keep it small."""
    found: list[Any] = []
    wishes: list[Bool] = []
    inner: list[Any] = []
    if isinstance(value, Term):
        found = [value]
    elif isinstance(value, Seq):
        found, wishes = [value.length, *map(value.at, range(_MAX_RANK))], [t.at_most(value.length, _MAX_RANK)]
    elif isinstance(value, Tensor):
        inner = [value.shape, value.dtype, value.device, value.contiguous]
        wishes = [t.at_most(1, size) for size in value.shape] if isinstance(value.shape, tuple) else []
        wishes.append(value.contiguous)
        inner += (
            [value.values]
            if geometry.category(value.dtype) != "float" and value.values and t.same(value.rank, 1)
            else []
        )
        inner += list(value.origin.passed.values()) if value.origin else []
    elif isinstance(value, Remembering | Origin):
        parts = value.calls if isinstance(value, Remembering) else [*value.passed.values()][1:]
        found, wishes = terms_of(tuple(parts), depth + 1)
    elif isinstance(value, Opaque):
        found = [value.number]
        typical = [name for name in _TYPICAL_DTYPES if name in (geometry.options(value))]
        wishes = [t.equal(value.number, t.code_of(name)) for name in typical[:1]]
        inner = [value.array if value.used_as_array else value.array.values] if "array" in vars(value) else []
    elif isinstance(value, Choice | SimpleNamespace | tuple | list):
        inner = list(value) if isinstance(value, tuple | list) else list(vars(value).values())
    for part in inner if depth else ():
        more, further = terms_of(part, depth - 1)
        found, wishes = found + more, wishes + further
    return [term for term in found if isinstance(term, Term)], wishes


class Concretiser:
    def __init__(self, model: Model) -> None:
        self.model = model

    def __call__(self, value: Any, depth: int = 4) -> Any:
        if isinstance(value, Term):
            return self.model.value(value)
        if isinstance(value, Choice):
            return self(value.yes if self(value.condition) else value.no, depth)
        if isinstance(value, Seq):
            return tuple(self(value.at(index)) for index in range(min(self(value.length), MAX_ITEMS)))
        if isinstance(value, tuple):
            return tuple(self(item, depth) for item in value)
        if isinstance(value, list):
            held = self(value[0], depth)
            return list(held) if isinstance(held, tuple) else held
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, Remembering):
            return self._instance(value)
        if isinstance(value, SimpleNamespace):
            return SimpleNamespace(**{name: self(item, depth - 1) for name, item in vars(value).items()})
        if isinstance(value, Opaque):
            return self._opaque(value, depth) if depth > 0 else None
        if isinstance(value, Ratio):
            return self(value.top) / (self(value.bottom) or 1)
        if isinstance(value, Named):
            return value.name
        return DType(value) if isinstance(value, str) and value in ITEMSIZE else value

    def _instance(self, value: Remembering) -> Instance:
        owner = Instance([value.kind], {})
        for call in dict.fromkeys(map(self, value.calls)):
            if isinstance(call, Origin):
                given = {name: self(each) for name, each in call.passed.items() if name != "self"}
                succeeded = begin_call(
                    Call(call.name, given | {"self": owner}), Remembered(()), [*map(id, given.values())]
                )
                assert succeeded is not None
                succeeded(None)
        return owner

    def _dtype(self, dtype: Any) -> DType:
        name = self(dtype)
        return name if isinstance(name, DType) else DType((geometry.options(dtype) or ["bfloat16"])[0])

    def _tensor(self, x: Tensor) -> Any:
        shape = [max(size, 0) for size in self(x.shape)[:8]]
        may_be_list = x.library is None and "is_array" not in x.notes
        if may_be_list and x.values is not None and len(shape) <= 1 and not t.same(x.rank, 1):
            return list(self(x.values))
        dtype, values = self._dtype(x.dtype), None
        if x.values is not None and len(shape) <= 1 and "int" in dtype and (not shape or shape[0] <= MAX_ITEMS):
            values = list(self(x.values)) if shape else self(x.values.at(0))
        strides, kind = self(x.strides) if x.strides else None, _WithValues
        if strides is None and not self(x.contiguous):
            kind = _WithGaps
            shape = [max(size, 1) for size in shape]
            shape[:1] = [2] if shape and max(shape) == 1 else shape[:1]
            strides = tuple(2 * stride for stride in Described(shape, dtype).stride())
        result = kind(shape, dtype, values, strides, "cpu" if self(x.device) == "cpu" else None, x.library or "torch")
        if x.origin is not None:
            result.origin = Call(x.origin.name, {name: self(value) for name, value in x.origin.passed.items()})
        return result

    def _opaque(self, value: Opaque, depth: int) -> Any:
        number = self(value.number)
        constant = t.constant_of(number)
        if constant is None and not value.never_none:
            return None
        if value.used_as_array:
            return self._tensor(value.array.view(library=value.array.library or "torch"))
        if "array" in vars(value) or value.kind == "list":
            items = {
                key[0]: item for key, item in value.children.items() if isinstance(key, tuple) and type(key[0]) is int
            }
            listed = self(value.array.values or Seq(value.array.size(0), 1))
            return [
                self(items[at], depth - 1) if at in items and at < SHORT else item for at, item in enumerate(listed)
            ]
        fields = {
            name: item
            for name, item in value.children.items()
            if isinstance(item, Opaque | Tensor | Term) and str(name).isidentifier()
        }
        if fields and value.kind not in ("dtype", "device", "setting"):
            return SimpleNamespace(**{name: self(item, depth - 1) for name, item in fields.items()})
        return self(constant) if constant is not None else 1
