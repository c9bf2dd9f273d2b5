"""States what an annotation asks of a value."""

from dataclasses import dataclass

from shapecheck.core.base import expressions
from shapecheck.core.messages import mismatches
from shapecheck.core.specs import specs
from shapecheck.core.specs.shapes import BRACED, Dim
from shapecheck.core.specs.specs import ANYTHING, Spec
from shapecheck.static.contracts.annotations import library_of, value_of
from shapecheck.static.contracts.axes import Axes
from shapecheck.static.contracts.site import CallSite
from shapecheck.static.interpreter import objects
from shapecheck.static.interpreter.interpreter import Interpreter
from shapecheck.static.interpreter.operations import equal, is_array
from shapecheck.static.models import geometry as g
from shapecheck.static.models.python import is_instance
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.values import ABSENT, Box, Opaque, Tensor, Value, is_float

_MAX_DEPTH = 8
_CONTAINERS: dict[str, type] = {"list": list, "set": set, "dict": dict}


@dataclass
class Matcher:
    m: Interpreter
    axes: Axes
    site: CallSite

    def match(self, spec: Spec, value: Value, parameter: str, label: str = "", record: str = "") -> None:
        if spec is ANYTHING:
            return
        before, found = dict(self.axes.sizes), []
        keys = [key for axis in specs.axes_of([spec]) if (key := self.axes.key(axis, record)) not in before]

        def one(option: Value) -> Value:
            self.axes.sizes = dict(before)
            self._match(spec, option, parameter, label or parameter, record)
            found.append(self.axes.sizes)
            return tuple(self.axes.sizes.get(key) for key in keys)

        merged = zip(keys, self.m.items(self.m.each(value, one)), strict=True)
        own = found[0] if len(found) == 1 else before
        self.axes.sizes = own | {key: size for key, size in merged if t.is_int(size) or type(size) in (tuple, Seq)}

    def count(self, name: str, value: Value, parameter: str, label: str, record: str = "") -> None:
        """Bind the axis that an integer parameter or field is named like."""
        if t.is_int(value) or isinstance(value, Opaque):
            self._size(Dim(name, name), self.m.integer(value), parameter, label, record)

    def _wrong_type(self, value: Value, parameter: str, label: str, wanted: str) -> None:
        text = f"{_plain(label)} is {{value}}, not {wanted}"
        self.site.demand(False, mismatches.TYPE, text, (parameter,), {"value": value})

    def _undecided(self, spec: Spec, label: str) -> None:
        rule = mismatches.SHAPE if specs.has_arrays(spec) else mismatches.TYPE
        self.site.unchecked(f"it is not known whether {label} fits its annotation", rule.name)

    def _is_evident(self, spec: Spec, value: Value) -> bool:
        """Whether a value plainly fits an annotation that has no parts."""
        if isinstance(spec, specs.Scalar):
            kinds: dict[type, bool] = {type(None): value is None, str: isinstance(value, str), bool: t.is_bool(value)}
            kinds[int] = t.is_int(value) or t.is_bool(value)
            return kinds.get(spec.kind, kinds[int] or is_float(value))
        if isinstance(spec, specs.Instance) and isinstance(kind := value_of(spec.kind), Opaque | Class):
            return is_instance(self.m, value, kind) is True
        return spec is ANYTHING or (isinstance(spec, specs.Default) and value == spec.value)

    def _match(self, spec: Spec, value: Value, parameter: str, label: str, record: str) -> None:
        m, held = self.m, self.m.contents(value)
        if any(self._is_evident(option, value) for option in specs.options_of(spec)):
            return
        if isinstance(spec, specs.Either):
            self._either(spec, value, parameter, label, record)
        elif isinstance(spec, specs.Array):
            self._array(spec, value, parameter, label, record)
        elif isinstance(spec, specs.Fixed) and isinstance(value, tuple):
            if len(value) != len(spec.items):
                self._wrong_type(value, parameter, label, f"a tuple of {len(spec.items)}")
            for at, (part, item) in enumerate(zip(spec.items, value, strict=False)):
                self.match(part, item, parameter, f"{label}[{at}]", record)
        elif isinstance(spec, specs.Fields) and isinstance(value, Opaque) and label.count(".") < _MAX_DEPTH:
            for name in spec.integer_axes:
                self.count(name, objects.attribute(m, value, name), parameter, f"{label}.{name}", label)
            for name, part in spec.fields.items():
                self.match(part, objects.attribute(m, value, name), parameter, f"{label}.{name}", label)
        elif isinstance(spec, specs.Items) and isinstance(held, tuple | dict | Seq):
            own = _CONTAINERS[value.kind] if isinstance(value, Box) else tuple
            if not issubclass(own, spec.kind) or (isinstance(held, dict) and spec.key is None):
                self.site.unchecked(f"{label} is a {own.__name__}, which may not fit", mismatches.TYPE.name)
            items = (
                dict(enumerate(held)) if isinstance(held, tuple) else {0: held.item} if isinstance(held, Seq) else held
            )
            for key, item in items.items() if isinstance(held, dict) == (spec.key is not None) else ():
                self.match(spec.key or ANYTHING, key, parameter, f"a key of {label}", record)
                self.match(spec.item, item, parameter, f"{label}[{key!r}]", record)
        elif isinstance(value, Tensor) and value.library == "torch" and (wanted := _never_a_tensor(spec)):
            self._wrong_type(value, parameter, label, wanted)
        elif value is not ABSENT:
            self._undecided(spec, label)

    def _either(self, spec: specs.Either, value: Value, parameter: str, label: str, record: str) -> None:
        others = [o for o in spec.options if not self._is_evident(o, None) and not isinstance(o, specs.Default)]
        absent = any(self._is_evident(option, None) for option in spec.options) and self.m.is_none(value)
        if len(others) != 1:
            self._undecided(spec, label)
        elif self.m.decide(absent) is None:
            before = dict(self.axes.sizes)
            self.m.split(absent, lambda: None, lambda: self._match(others[0], value, parameter, label, record))
            self.axes.sizes = before
        elif not self.m.decide(absent):
            self._match(others[0], value, parameter, label, record)

    def _array(self, spec: specs.Array, value: Value, parameter: str, label: str, record: str) -> None:
        m, name, library, demand = self.m, _plain(label), library_of(spec.kind), self.site.demand
        if not is_array(value) and not (isinstance(value, Opaque) and value.kind is None and value.cls is None):
            if isinstance(value, Opaque):
                self._undecided(spec, label)
            else:
                self._wrong_type(value, parameter, label, "an array")
            return
        if isinstance(value, Opaque):
            value.used_as_array = True
            m.assume(t.negate(m.is_none(value)))
            m.learn(t.negate(m.is_none(value)))
        x = m.tensor(value)
        if x.library is None:
            x.notes["is_array"] = True
        if library and x.library and library != x.library and isinstance(value, Tensor) and x.values is not None:
            self._wrong_type(value, parameter, label, f"a {library} array")
        if dtypes := specs.known_dtypes(spec.dtypes):
            fits = set(g.options(x.dtype) or "?") <= set(dtypes) or t.any_of(*[equal(m, x.dtype, d) for d in dtypes])
            text = f"{name} is {{value}}, not {spec.text.partition('[')[0]}"
            demand(fits, mismatches.DTYPE, text, (parameter,), {"value": x})
        rank, count, star = g.rank(g.shape_of(m, x)), len(spec.dims), spec.star
        fits = t.equal(rank, count) if star is None else t.at_most(count - 1, rank)
        axes = _plain(" ".join(dim.text for dim in spec.dims))
        text = f"{name} is {{value}}, which does not have the axes '{axes}'"
        demand(fits, mismatches.SHAPE, text, (parameter,), {"value": x})
        m.assume(fits)
        m.learn(fits)
        shape = g.shape_of(m, x)
        for at, dim in enumerate(spec.dims):
            if dim.variadic:
                size: Value = g.between(shape, at, count - at - 1)
            else:
                size = g.size(shape, at if star is None or at < star else g.rank(shape) - count + at)
            self._size(dim, size, parameter, label if dim.variadic else f"axis {at} of {label}", record)

    def _size(self, dim: Dim, size: Value, parameter: str, where: str, record: str) -> None:
        m, axes, path = self.m, self.axes, self.m.path

        def compare(wanted: Value, source: str, blamed: list[str]) -> None:
            fits = (
                m.unknown_flag()
                if wanted is None or size is None or (dim.variadic and dim.broadcast)
                else g.are_alike(size, wanted) or equal(m, size, wanted)
            )
            text = f"{_plain(where)} is {{size}}, but {_plain(dim.text)} is {{wanted}}{_plain(source)}"
            if dim.size is not None:
                text = f"{_plain(where)} is {{size}}, not {dim.size}"
            applies = t.all_of(*[part for part in path if part not in m.path])
            fits = t.implies(applies, t.any_of(fits, dim.broadcast and not dim.variadic and equal(m, size, 1)))
            self.site.demand(fits, mismatches.SHAPE, text, (parameter, *blamed), {"size": size, "wanted": wanted})

        if dim.formula is not None:
            names = expressions.free_names(dim.formula)

            def blamed() -> list[str]:
                return [axes.origins[n][0] if n in axes.origins else n.removeprefix(BRACED) for n in names]

            axes.later.append(lambda: compare(axes.compute(dim, record), "", blamed()))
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


def _never_a_tensor(spec: Spec) -> str | None:
    if isinstance(spec, specs.Fixed):
        return "a tuple"
    return "an int" if specs.is_int(spec) else "a list" if specs.is_lengths(spec) else None


def _plain(text: str) -> str:
    """Text that goes into a format string."""
    return text.replace("{", "{{").replace("}", "}}")
