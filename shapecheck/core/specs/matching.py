"""Matches values against specs and binds their axes.

torch.compile traces this module, so a mismatch is plain data here and is worded elsewhere.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from shapecheck.core.specs import specs
from shapecheck.core.specs.shapes import Dim
from shapecheck.core.specs.specs import Spec
from shapecheck.core.values.described import Described, Record, is_instance
from shapecheck.core.values.reading import read, read_all, skip_reason
from shapecheck.core.values.unknown import Unknown, Unreadable

TRACING = "torch.compile is tracing"
_ABSENT = object()


class Place:
    """Where a value sits: `label` is `meta.lengths[0]` and `parameter` is `meta`."""

    def __init__(self, parameter: str, label: str, records: tuple[Any, ...] = (), record_label: str = "") -> None:
        self.parameter, self.label, self.records, self.record_label = parameter, label, records, record_label

    def inner(self, step: str) -> "Place":
        return Place(self.parameter, self.label + step, self.records, self.record_label)


class Mismatch:
    """`kind` is "type", "dtype", "rank", "length", "size", "formula" or "union"."""

    def __init__(self, kind: str, spec: Spec, value: Any, place: Place) -> None:
        self.kind, self.spec, self.value, self.place = kind, spec, value, place
        self.dim: Dim | None = None
        self.position = 0
        self.actual: Any = None
        self.expected: Any = None
        self.origins: dict[str, tuple[Place, int | None]] = {}
        self.used: list[str] = []
        self.options: list[Mismatch] = []


def read_traced(value: Any, is_new: bool = False) -> Any:
    """`read` while tracing: even a list is off limits, as each new length would compile anew."""
    if isinstance(value, (int, float)):  # Dynamo cannot trace hasattr on a symbolic number.
        return value
    if isinstance(value, (list, dict)) or (hasattr(value, "dtype") and hasattr(value, "shape")):
        raise Unreadable(TRACING)
    return value


def broadcast(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...] | None:
    rank = max(len(left), len(right))
    left, right = (1,) * (rank - len(left)) + left, (1,) * (rank - len(right)) + right
    joined: tuple[Any, ...] = ()
    for a, b in zip(left, right):  # noqa: B905
        if a != b and a != 1 and b != 1:
            return None
        joined += (b if a == 1 else a,)
    return joined


class Bindings:
    """The axes bound during one call. An axis of a record is its own unless it is in `shared`."""

    def __init__(self, arguments: Mapping[str, Any], shared: Collection[str], tracing: bool = False) -> None:
        self.arguments, self.shared, self.tracing = arguments, shared, tracing
        self.axes: dict[str, Any] = {}
        self.origins: dict[str, tuple[Place, int | None]] = {}
        self.loose: dict[str, bool] = {}
        self.pending: list[tuple[Mismatch, Dim]] = []
        self.mismatches: list[Mismatch] = []
        self.skips: list[tuple[str, str]] = []

    def count(self, name: str, value: Any, place: Place) -> None:
        """Bind the axis that an integer parameter or field is named like."""
        if not isinstance(value, (bool, Unknown)) and specs.is_scalar(value, int):
            self._size(Mismatch("size", specs.ANYTHING, value, place), Dim(name, name), None, value)

    def match(self, spec: Spec, value: Any, place: Place) -> None:
        if self.tracing and not spec.traceable:
            self.skips.append(("type", TRACING))
        elif isinstance(value, Unknown) and not isinstance(value, Record):
            self.skips.append(("type", value._reason))
        elif isinstance(spec, specs.Array):
            try:
                self._array(spec, value, place)
            except RuntimeError as error:
                if (reason := skip_reason(error)) is None:
                    raise
                self.skips.append(("size", reason))
        elif isinstance(spec, specs.Either):
            self._either(spec, value, place)
        elif isinstance(spec, specs.Both):
            before = len(self.mismatches)
            for part in spec.specs:
                if len(self.mismatches) == before:
                    self.match(part, value, place)
        elif not self._has_type(spec, value):
            self.mismatches.append(Mismatch("type", spec, value, place))
        elif isinstance(spec, specs.Fields):
            self._fields(spec, value, place)
        elif isinstance(value, Record):
            return
        elif isinstance(spec, specs.Items):
            self._items(spec, value, place)
        elif isinstance(spec, specs.Fixed):
            if len(value) != len(spec.items):
                self.mismatches.append(Mismatch("length", spec, value, place))
                return
            for at, item in enumerate(spec.items):
                self.match(item, value[at], place.inner(f"[{at}]"))

    def finish(self) -> None:
        """Check the computed sizes, which wait until every axis has had its chance to be bound."""
        pending, self.pending = self.pending, []
        for mismatch, dim in pending:
            try:
                self._formula(mismatch, dim)
            except Unreadable as reason:
                self.skips.append(("size", reason.args[0]))

    def _has_type(self, spec: Spec, value: Any) -> bool:
        if isinstance(spec, specs.Scalar):
            return specs.is_scalar(value, spec.kind, self.tracing)
        if isinstance(spec, specs.Default):
            return value is spec.value or (type(value) is type(spec.value) and _equal_scalars(value, spec.value))
        if isinstance(spec, specs.Hint):
            if _is_described(value):
                self.skips.append(("type", "the case only describes an object"))
                return True
            return spec.admits(value)
        kind = getattr(spec, "kind", tuple)
        return isinstance(value, kind) or is_instance(value, kind)

    def _array(self, spec: specs.Array, value: Any, place: Place) -> None:
        if spec.kind is None:
            fits = not isinstance(value, Record) and hasattr(value, "shape") and hasattr(value, "dtype")
        else:
            fits = isinstance(value, spec.kind) or is_instance(value, spec.kind)
        if not fits:
            self.mismatches.append(Mismatch("type", spec, value, place))
            return
        if not spec.admits(value.dtype):
            self.mismatches.append(Mismatch("dtype", spec, value, place))
        shape, star = value.shape, spec.star
        extra = len(shape) - len(spec.dims)
        if extra < -1 or (star is None and extra != 0):
            self.mismatches.append(Mismatch("rank", spec, value, place))
            return
        for at, dim in enumerate(spec.dims):
            if dim.name is None and dim.size is None and dim.formula is None:
                continue
            mismatch = Mismatch("size", spec, value, place)
            position = at if star is None or at <= star else at + extra
            if dim.variadic:
                self._sizes(mismatch, dim, tuple(shape[at : at + extra + 1]))
            elif isinstance(shape[position], Unknown):
                self.skips.append(("size", shape[position]._reason))
            elif not dim.broadcast or shape[position] != 1:
                self._size(mismatch, dim, position, shape[position])

    def _key(self, axis: str, place: Place) -> str:
        return axis if axis in self.shared or not place.records else f"{place.record_label}:{axis}"

    def _size(self, mismatch: Mismatch, dim: Dim, position: int | None, size: Any) -> None:
        mismatch.dim, mismatch.position, mismatch.actual = dim, position or 0, size
        if dim.formula is not None:
            self.pending.append((mismatch, dim))
            return
        if dim.name is None:
            mismatch.expected = dim.size
        else:
            key = self._key(dim.name, mismatch.place)
            if key not in self.axes:
                self.axes[key], self.origins[key] = size, (mismatch.place, position)
                return
            mismatch.expected, mismatch.origins = self.axes[key], {dim.name: self.origins[key]}
        if size != mismatch.expected:
            self.mismatches.append(mismatch)

    def _sizes(self, mismatch: Mismatch, dim: Dim, sizes: tuple[Any, ...]) -> None:
        key = self._key(f"*{dim.name}", mismatch.place)
        if key not in self.axes:
            self.axes[key], self.origins[key], self.loose[key] = sizes, (mismatch.place, None), dim.broadcast
            return
        earlier, loose = self.axes[key], self.loose.get(key, False)
        joined = broadcast(earlier, sizes)
        if joined is None or (not loose and joined != earlier) or (not dim.broadcast and joined != sizes):
            mismatch.dim, mismatch.actual, mismatch.expected = dim, sizes, earlier
            mismatch.origins = {f"*{dim.name}": self.origins[key]}
            self.mismatches.append(mismatch)
        else:
            self.axes[key], self.loose[key] = joined, loose and dim.broadcast

    def _formula(self, mismatch: Mismatch, dim: Dim) -> None:
        assert isinstance(mismatch.spec, specs.Array)
        formula, place = mismatch.spec.formulas[dim.text], mismatch.place
        if self.tracing and formula.walks:
            raise Unreadable(TRACING)
        inputs = []
        for kind, name in formula.inputs.values():
            if kind == "axis":
                key = self._key(name, place)
                if key not in self.axes:
                    raise Unreadable("no argument binds the axis " + name)
                inputs.append(self.axes[key])
                mismatch.origins[name] = self.origins[key]
            elif place.records:
                inputs.append(place.records[-1] if name == "self" else _field(place.records[-1], name))
            else:
                inputs.append(self.arguments[name])
                mismatch.used.append(name)
        guards = (read_traced, read_traced) if self.tracing else (read, read_all)
        try:
            mismatch.expected = formula.compute(*guards, is_instance, *inputs)
            if mismatch.expected == mismatch.actual:
                return
        except Unreadable:
            raise
        except Exception as error:
            if reason := skip_reason(error):
                raise Unreadable(reason) from None
            mismatch.kind, mismatch.expected = "formula", error
        self.mismatches.append(mismatch)

    def _either(self, spec: specs.Either, value: Any, place: Place) -> None:
        failures = []
        for option in spec.options:
            trial = Bindings(self.arguments, self.shared, self.tracing)
            trial.axes, trial.origins, trial.loose = dict(self.axes), dict(self.origins), dict(self.loose)
            trial.match(option, value, place)
            for mismatch, dim in trial.pending:
                try:
                    trial._formula(mismatch, dim)
                except Unreadable:
                    continue
            if not trial.mismatches:
                self.axes, self.origins, self.loose = trial.axes, trial.origins, trial.loose
                self.pending += trial.pending
                self.skips += trial.skips
                return
            if trial.mismatches[0].kind != "type" or trial.mismatches[0].place is not place:
                failures.append((option, trial.mismatches[0]))
        if len(failures) == 1:
            self.match(failures[0][0], value, place)
            return
        mismatch = Mismatch("union" if failures else "type", spec, value, place)
        mismatch.options = [first for _, first in failures]
        self.mismatches.append(mismatch)

    def _items(self, spec: specs.Items, value: Any, place: Place) -> None:
        if isinstance(value, Iterator) or not hasattr(value, "__len__") or hasattr(value, "dtype"):
            return  # Walking it would use it up, or read a tensor.
        before = len(self.mismatches)
        exact = spec.item.kind if isinstance(spec.item, specs.Scalar) and spec.key is None else None
        for key, item in enumerate(value) if spec.key is None else value.items():
            if type(item) is exact:
                continue
            if spec.key is not None:
                self.match(spec.key, key, Place(place.parameter, "a key of " + place.label))
            self.match(spec.item, item, place.inner(f"[{key!r}]"))
            if len(self.mismatches) > before:
                return

    def _fields(self, spec: specs.Fields, value: Any, place: Place) -> None:
        for around in place.records:
            if around is value:
                return
        inside = Place(place.parameter, place.label, (*place.records, value), place.label)
        for name in spec.integer_axes:
            self.count(name, _field(value, name), inside.inner("." + name))
        for name, part in spec.fields.items():
            item = _field(value, name)
            if item is not _ABSENT and not (item is None and _defaults_to_none(spec.kind, name)):
                self.match(part, item, inside.inner("." + name))


def _field(record: Any, name: str) -> Any:
    if isinstance(record, Record):
        return record._fields.get(name, Unknown(record._reason))
    return record.get(name, _ABSENT) if isinstance(record, dict) else getattr(record, name, _ABSENT)


def _defaults_to_none(kind: Any, name: str) -> bool:
    if hasattr(kind, "__dataclass_fields__"):
        return kind.__dataclass_fields__[name].default is None
    return getattr(kind, "_field_defaults", {}).get(name, _ABSENT) is None


def _equal_scalars(left: Any, right: Any) -> bool:
    return type(left) in (int, float, str, tuple) and bool(left == right)


def _is_described(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, Described | Unknown) or any(map(_is_described, items))
