"""Annotations: making the inputs that they admit, and stating what they ask of a value."""

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shapecheck.core import expressions, mismatches
from shapecheck.core.dtypes import ITEMSIZE
from shapecheck.core.rules import Rule
from shapecheck.core.shapes import BRACED, Dim, parse_shape
from shapecheck.static.index import Source
from shapecheck.static.interpreter import objects
from shapecheck.static.interpreter.definitions import Class, Function
from shapecheck.static.interpreter.machine import Machine, Unmodelled
from shapecheck.static.interpreter.operators import equal, is_array
from shapecheck.static.models import geometry as g
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Bool, Int, Kind
from shapecheck.static.symbolic.values import Generic, Opaque, Tensor, merge, one_of

_LISTS = ("list", "List", "Sequence")
_TUPLES = ("tuple", "Tuple")


@dataclass(frozen=True)
class Spec:
    """`form` is "array", "int", "bool", "none", "lengths", "tuple", "union", "record" or "any"."""

    form: str
    parts: tuple["Spec", ...] = ()
    names: tuple[str, ...] = ()
    dims: tuple[Dim, ...] = ()
    dtypes: tuple[str, ...] | None = None
    library: str | None = None
    cls: Class | None = None

    @property
    def axes(self) -> list[str]:
        inner = [axis for part in self.parts for axis in part.axes] if self.form != "record" else []
        return [dim.axis for dim in self.dims if dim.axis is not None] + inner

    @property
    def has_arrays(self) -> bool:
        return self.form in ("array", "record") or any(part.has_arrays for part in self.parts)

    @property
    def is_variadic(self) -> bool:
        return any(dim.variadic for dim in self.dims) or any(part.is_variadic for part in self.parts)


ANY = Spec("any")


def read(m: Machine, node: ast.expr | None, function: Function) -> Spec:
    if node is None:
        return ANY
    found: Spec = m.world.once(
        (node, "spec"),
        lambda: _spec(m, m.world.evaluate(node, function.source, live=function.live), function.source, ()),
    )
    return found if isinstance(found, Spec) else ANY


def _spec(m: Machine, value: Any, source: Source, around: tuple[Class, ...]) -> Spec:
    if isinstance(value, str):
        try:
            return (
                _spec(m, m.world.evaluate(expressions.parse(value), source), source, around) if len(around) < 4 else ANY
            )
        except ValueError:
            return ANY
    if isinstance(value, Class):
        return _record(m, value, around)
    dotted = getattr(value, "dotted", None) or ""
    name = dotted.rpartition(".")[2]
    if not isinstance(value, Generic):
        library = {"torch.Tensor": "torch", "numpy.ndarray": "numpy"}.get(dotted)
        return Spec(
            "none" if value is None else name if dotted in ("builtins.int", "builtins.bool") else "any", library=library
        )
    if dotted.startswith("jaxtyping.") and len(value.args) == 2 and isinstance(value.args[1], str):
        return _array(name, _spec(m, value.args[0], source, around), value.args[1])
    parts = tuple(
        _spec(m, part, source, around) for part in value.args[: 1 if name == "Annotated" else None] if part is not ...
    )
    if name in ("Union", "Optional"):
        flat = [option for part in parts for option in (part.parts if part.form == "union" else [part])]
        return Spec("union", (*flat, *[Spec("none")] * (name == "Optional")))
    if name in _LISTS or (name in _TUPLES and value.args[-1:] == (...,)):
        return Spec("lengths", names=(name,)) if [part.form for part in parts] == ["int"] else ANY
    return Spec("tuple", parts) if name in _TUPLES else parts[0] if name in ("Annotated", "Final") and parts else ANY


def _array(name: str, inner: Spec, shape: str) -> Spec:
    try:
        dims = parse_shape(shape.strip())
    except ValueError:
        return ANY
    dtypes = _dtypes(name)
    if inner.dtypes is not None:
        dtypes = tuple(dtype for dtype in inner.dtypes if dtypes is None or dtype in dtypes)
    return Spec("array", names=(name,), dims=dims + inner.dims, dtypes=dtypes, library=inner.library)


@functools.cache
def _dtypes(name: str) -> tuple[str, ...] | None:
    import jaxtyping

    found = getattr(vars(jaxtyping).get(name), "dtypes", None)
    return tuple(dtype for dtype in ITEMSIZE if dtype in found) or None if isinstance(found, tuple) else None


def _record(m: Machine, cls: Class, around: tuple[Class, ...]) -> Spec:
    fields = objects.fields_of(m, cls) if cls not in around else None
    parts = {}
    for name, (node, owner) in (fields or {}).items():
        part = _spec(m, m.world.evaluate(node.annotation, owner.source), owner.source, (*around, cls))
        parts[name] = or_none(part) if isinstance(node.value, ast.Constant) and node.value.value is None else part
    return Spec(
        "record" if any(part.has_arrays for part in parts.values()) else "any",
        tuple(parts.values()),
        tuple(parts),
        cls=cls,
    )


def or_none(spec: Spec) -> Spec:
    options = spec.parts if spec.form == "union" else (spec,)
    return (
        spec
        if spec.form == "any" or any(o.form == "none" for o in options)
        else Spec("union", (*options, Spec("none")))
    )


@dataclass
class Axes:
    """The axes of one call. `formula` evaluates a computed size, given the axes."""

    shared: frozenset[str]
    formula: Callable[[ast.expr, dict[str, Any]], Any]
    sizes: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, tuple[str, str]] = field(default_factory=dict)
    later: list[Callable[[], None]] = field(default_factory=list)

    def key(self, axis: str, record: str) -> str:
        return axis if axis in self.shared or not record else f"{record}:{axis}"

    def compute(self, m: Machine, dim: Dim, record: str) -> Int | None:
        assert dim.formula is not None
        own = {
            key.rpartition(":")[2]: size
            for key, size in self.sizes.items()
            if ":" not in key or key.startswith(f"{record}:")
        }
        if record and any(name.startswith(BRACED) for name in expressions.free_names(dim.formula)):
            return None
        try:
            return m.integer(self.formula(dim.formula, own))
        except Unmodelled:
            return None

    def finish(self) -> None:
        while self.later:
            self.later.pop(0)()


@dataclass
class Maker:
    """Makes values that fit annotations. A variadic axis stands for `batch_rank` axes."""

    m: Machine
    axes: Axes
    kind: Kind
    batch_rank: int | None

    def size(self, name: str) -> t.Term:
        size = t.variable(name.rpartition(":")[2], self.kind, low=1 if self.kind == "legal" else 0)
        t.symbol_of(size).tags.add("axis")
        t.symbol_of(size).preferred.append(t.at_most(2, size))
        return size

    def make(self, spec: Spec, label: str, record: str = "") -> Any:
        m = self.m
        if spec.form == "array":
            return self._array(spec, label, record)
        if spec.form == "int":
            if (key := self.axes.key(label.rpartition(".")[2], record)) in self.axes.sizes:
                return self.axes.sizes[key]
            count = t.variable(label, self.kind)
            t.symbol_of(count).preferred.append(t.at_most(1, count))
            return count
        if spec.form in ("bool", "none"):
            return t.flag(label, self.kind) if spec.form == "bool" else None
        if spec.form == "lengths":
            values = self._values(label, t.variable(f"len({label})", self.kind, low=0))
            t.symbol_of(values.length).usual.append(t.at_most(1, values.length))  # type: ignore[arg-type]
            return values if spec.names[0] in _TUPLES else m.box(values)
        if spec.form == "tuple":
            return tuple(self.make(part, f"{label}[{at}]", record) for at, part in enumerate(spec.parts))
        if spec.form == "union" and all(part.form != "any" for part in spec.parts):
            value = self.make(spec.parts[-1], label, record)
            for part in reversed(spec.parts[:-1]):
                value = merge(t.flag(f"which {label}", self.kind), self.make(part, label, record), value, True)
            return value
        result = Opaque(label, kind=spec.library, cls=spec.cls)
        result.never_none = spec.cls is not None or spec.library is not None
        if spec.form == "record":
            own = {axis for part in spec.parts for axis in part.axes}
            for name, part in sorted(zip(spec.names, spec.parts, strict=True), key=lambda pair: not pair[1].has_arrays):
                if part.has_arrays or name in own:
                    result.children[name] = self.make(part, f"{label}.{name}", label)
            if spec.cls is not None and "NamedTuple" in m.world.ancestry(spec.cls)[1]:
                result.children["fields"] = list(spec.names)
                for name in spec.names:
                    objects.set_attribute(m, result, name, result.child(name, f"{label}.{name}"))
        return result

    def _values(self, label: str, length: Int) -> Seq:
        values = sequences.unknown(label, length, self.kind)
        first = [t.at_most(1, values.at(index)) for index in range(sequences.SHORT)]
        next(iter(t.symbols(values.item) - t.INDEX.symbols)).preferred += first
        return values

    def _array(self, spec: Spec, label: str, record: str) -> Any:
        axes, shape = self.axes, []
        for at, dim in enumerate(spec.dims):
            key = axes.key(dim.axis, record) if dim.axis is not None else f"axis {at} of {label}"
            if dim.variadic and key not in axes.sizes and self.batch_rank is not None:
                axes.sizes[key] = tuple(self.size(f"{key}[{n}]") for n in range(self.batch_rank))
            if dim.variadic and not isinstance(axes.sizes.get(key), tuple):
                return Opaque(label, kind=spec.library or "torch")
            if dim.formula is not None:
                sizes = [self._computed(dim, key, record)]
            elif dim.size is None and key not in axes.sizes:
                sizes = [axes.sizes.setdefault(key, self.size(key))]
            else:
                sizes = list(axes.sizes[key]) if dim.variadic else [axes.sizes[key] if dim.size is None else dim.size]
            axes.origins.setdefault(key, (label.partition(".")[0].partition("[")[0], f"axis {at} of {label}"))
            shape += [
                t.pick(t.flag(f"{label} is broadcast", self.kind), 1, n, True) if dim.broadcast else n for n in sizes
            ]
        dtype = Opaque(f"{label}.dtype", kind="dtype") if spec.dtypes is None else one_of(f"{label}.dtype", spec.dtypes)
        is_vector = len(shape) <= 1 and g.category(dtype) == "int"
        device = "cpu" if spec.library == "numpy" else Opaque(f"{label}.device", kind="device")
        contiguous = self.kind == "legal" or t.flag("contiguous")
        values = self._values(label, t.product(shape)) if is_vector else None
        return Tensor(tuple(shape), dtype, device, contiguous, spec.library or "torch", values)

    def _computed(self, dim: Dim, key: str, record: str) -> Int:
        """A size that follows from others, which may not be made yet."""
        assert dim.formula is not None
        names = expressions.free_names(dim.formula)
        if all(self.axes.key(name, record) in self.axes.sizes for name in names):
            found = self.axes.compute(self.m, dim, record)
            if found is not None:
                self.m.assume(t.at_most(0, found))
                return found
        size = t.variable(dim.text, "derived", low=0)

        def define() -> None:
            found = self.axes.compute(self.m, dim, record)
            found = t.variable(dim.text) if found is None else found
            t.symbol_of(size).sources = t.symbols(found)
            t.symbol_of(size).facts.append(t.equal(size, found))

        self.axes.later.append(define)
        return size


# Takes a condition, its rule, a text with fields, the blamed parameters and the values of the fields.
Demand = Callable[[Bool, Rule, str, tuple[str, ...], dict[str, Any]], None]


@dataclass
class Matcher:
    m: Machine
    axes: Axes
    demand: Demand

    def match(self, spec: Spec, value: Any, parameter: str, label: str = "", record: str = "") -> None:
        if spec.form != "any":
            before = dict(self.axes.sizes)

            def one(option: Any) -> tuple[Any, ...]:
                self.axes.sizes = dict(before)
                self._match(spec, option, parameter, label or parameter, record)
                found.append(self.axes.sizes)
                return tuple(self.axes.sizes.get(key) for key in keys)

            found: list[dict[str, Any]] = []
            keys = [key for axis in dict.fromkeys(spec.axes) if (key := self.axes.key(axis, record)) not in before]
            merged = self.m.each(value, one)
            own = found[0] if len(found) == 1 else before
            self.axes.sizes = own | {
                key: size for key, size in zip(keys, merged, strict=True) if t.is_int(size) or type(size) is tuple
            }

    def _wrong_type(self, value: Any, parameter: str, label: str, wanted: str) -> None:
        self.demand(
            False, mismatches.TYPE, f"{_plain(label)} is {{value}}, not {wanted}", (parameter,), {"value": value}
        )

    def _match(self, spec: Spec, value: Any, parameter: str, label: str, record: str) -> None:
        m = self.m
        if spec.form == "union":
            others = [part for part in spec.parts if part.form != "none"]
            if len(others) == 1:
                absent = len(spec.parts) > 1 and m.is_none(value)
                if m.decide(absent) is None:
                    before = dict(self.axes.sizes)
                    m.split(absent, lambda: None, lambda: self._match(others[0], value, parameter, label, record))
                    self.axes.sizes = before
                elif not m.decide(absent):
                    self._match(others[0], value, parameter, label, record)
            elif spec.has_arrays and value is not None:
                self.demand(m.unknown_flag(), mismatches.SHAPE, "", (parameter,), {})
        elif spec.form == "array":
            self._array(spec, value, parameter, label, record)
        elif spec.form == "tuple" and isinstance(value, tuple):
            if len(value) != len(spec.parts):
                self._wrong_type(value, parameter, label, f"a tuple of {len(spec.parts)}")
            for at, (part, item) in enumerate(zip(spec.parts, value, strict=False)):
                self.match(part, item, parameter, f"{label}[{at}]", record)
        elif spec.form == "record" and isinstance(value, Opaque):
            for name, part in zip(spec.names, spec.parts, strict=True):
                if part.has_arrays:
                    self.match(part, objects.attribute(m, value, name), parameter, f"{label}.{name}", label)
        elif isinstance(value, Tensor) and value.library == "torch" and spec.form in ("int", "lengths", "tuple"):
            self._wrong_type(
                value, parameter, label, {"int": "an int", "lengths": "a list", "tuple": "a tuple"}[spec.form]
            )
        elif spec.has_arrays:
            self.demand(m.unknown_flag(), mismatches.SHAPE, "", (parameter,), {})

    def _array(self, spec: Spec, value: Any, parameter: str, label: str, record: str) -> None:
        m, name = self.m, _plain(label)
        if not is_array(value) and not (isinstance(value, Opaque) and value.kind is None and value.cls is None):
            if not isinstance(value, Opaque):
                self._wrong_type(value, parameter, label, "an array")
            return
        if isinstance(value, Opaque):
            value.used_as_array = True
            m.assume(t.negate(m.is_none(value)))
            m.learn(t.negate(m.is_none(value)))
        x = m.tensor(value)
        if x.library is None:
            x.notes["is_array"] = True
        if (
            spec.library
            and x.library
            and spec.library != x.library
            and isinstance(value, Tensor)
            and x.values is not None
        ):
            self._wrong_type(value, parameter, label, f"a {spec.library} array")
        if spec.dtypes is not None:
            fits = set(g.options(x.dtype) or ["?"]) <= set(spec.dtypes) or t.any_of(
                *[equal(m, x.dtype, d) for d in spec.dtypes]
            )
            self.demand(fits, mismatches.DTYPE, f"{name} is {{value}}, not {spec.names[0]}", (parameter,), {"value": x})
        star = next((at for at, dim in enumerate(spec.dims) if dim.variadic), None)
        rank, count = g.rank(g.shape_of(m, x)), len(spec.dims)
        fits = t.equal(rank, count) if star is None else t.at_most(count - 1, rank)
        shape_text = _plain(" ".join(dim.text for dim in spec.dims))
        self.demand(
            fits,
            mismatches.SHAPE,
            f"{name} is {{value}}, which does not have the axes '{shape_text}'",
            (parameter,),
            {"value": x},
        )
        m.assume(fits)
        m.learn(fits)
        shape = g.shape_of(m, x)
        for at, dim in enumerate(spec.dims):
            if dim.variadic:
                size: Any = shape[at : len(shape) - count + at + 1] if isinstance(shape, tuple) else None
            else:
                size = g.size(shape, at if star is None or at < star else g.rank(shape) - count + at)
            self._size(dim, size, x, parameter, label if dim.variadic else f"axis {at} of {label}", record)

    def _size(self, dim: Dim, size: Any, x: Tensor, parameter: str, where: str, record: str) -> None:
        m, axes, path = self.m, self.axes, self.m.path

        def compare(wanted: Any, source: str, blamed: list[str]) -> None:
            fits = (
                m.unknown_flag()
                if wanted is None or size is None or (dim.variadic and dim.broadcast)
                else equal(m, size, wanted)
            )
            text = f"{_plain(where)} is {{size}}, but {_plain(dim.text)} is {{wanted}}{_plain(source)}"
            if dim.size is not None:
                text = f"{_plain(where)} is {{size}}, not {dim.size}"
            applies = t.all_of(*[part for part in path if part not in m.path])
            fits = t.implies(applies, t.any_of(fits, dim.broadcast and not dim.variadic and t.equal(size, 1)))
            self.demand(fits, mismatches.SHAPE, text, (parameter, *blamed), {"size": size, "wanted": wanted})

        if dim.formula is not None:
            names = expressions.free_names(dim.formula)

            def blamed() -> list[str]:
                return [axes.origins[n][0] if n in axes.origins else n.removeprefix(BRACED) for n in names]

            axes.later.append(lambda: compare(axes.compute(m, dim, record), "", blamed()))
        elif dim.size is not None:
            compare(dim.size, "", [])
        elif dim.axis is not None:
            key = axes.key(dim.axis, record)

            def against_axis() -> None:
                if key in axes.sizes:
                    binder, place = axes.origins.get(key, ("", ""))
                    compare(axes.sizes[key], f" ({place})" if place else "", [binder])

            if dim.broadcast:
                axes.later.append(against_axis)
            elif key in axes.sizes:
                against_axis()
            elif size is not None:
                axes.sizes[key], axes.origins[key] = size, (parameter, where)


def _plain(text: str) -> str:
    """Text that goes into a format string."""
    return text.replace("{", "{{").replace("}", "}}")
