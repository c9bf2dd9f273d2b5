"""Makes the inputs that an annotation admits."""

from dataclasses import dataclass
from typing import Any, cast

from shapecheck.core.base import expressions
from shapecheck.core.specs import specs
from shapecheck.core.specs.shapes import Dim
from shapecheck.core.specs.specs import Spec
from shapecheck.static.contracts.annotations import library_of, value_of
from shapecheck.static.contracts.axes import Axes
from shapecheck.static.interpreter import objects
from shapecheck.static.interpreter.interpreter import Interpreter
from shapecheck.static.models import geometry as g
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Int, Kind, Tag
from shapecheck.static.symbolic.values import Opaque, Tensor, Value, merge, one_of, unknown_layout, unknown_shape


def is_generated(spec: Spec) -> bool:
    """Whether more can be made of an annotation than an unknown value."""
    if isinstance(spec, specs.Either):
        return all(is_generated(option) or isinstance(option, specs.Default) for option in spec.options)
    if isinstance(spec, specs.Scalar):
        return spec.kind in (int, bool, type(None))
    return isinstance(spec, specs.Array | specs.Fixed | specs.Fields) or specs.is_lengths(spec)


@dataclass
class Generator:
    """Makes values that fit annotations. A variadic axis stands for `batch_rank` axes, or for an unknown number.

    For the `inputs` of a function, a failure takes them to be laid out in order, and not to be empty.
    """

    m: Interpreter
    axes: Axes
    kind: Kind
    batch_rank: int | None
    sources: frozenset[t.Symbol] = frozenset()
    inputs: bool = False

    def _new(self, name: str, is_bool: bool = False) -> t.Term:
        sources = self.sources if self.kind == "unknown" else ()
        made = t.flag(name, self.kind, sources) if is_bool else t.variable(name, self.kind, sources=sources)
        t.symbol_of(made).tags.update([Tag.PARAMETER] * self.inputs)
        return made

    def size(self, name: str, is_named: bool = True) -> t.Term:
        symbol = t.symbol_of(size := self._new(name.rpartition(":")[2]))
        symbol.facts.append(t.at_most(0, size))
        symbol.believed += [t.at_most(1, size)] * self.inputs
        symbol.tags.update([Tag.AXIS, *[Tag.NAMED] * (is_named and self.inputs and self.kind == "unknown")])
        symbol.preferred.append(t.at_most(2, size))
        return size

    def make(self, spec: Spec, label: str, record: str = "") -> Value:
        if isinstance(spec, specs.Array):
            return self._array(spec, label, record)
        if specs.is_int(spec):
            if (key := self.axes.key(label.rpartition(".")[2], record)) in self.axes.sizes:
                return self.axes.sizes[key]
            count = self._new(label)
            t.symbol_of(count).preferred.append(t.at_most(1, count))
            return count
        if isinstance(spec, specs.Scalar) and is_generated(spec):
            return self._new(label, True) if spec.kind is bool else None
        if isinstance(spec, specs.Items) and specs.is_lengths(spec):
            length = self._new(f"len({label})")
            t.symbol_of(length).facts.append(t.at_most(0, length))
            t.symbol_of(length).typical.append(t.at_most(1, length))
            return self._values(label, length) if spec.kind is tuple else self.m.box(self._values(label, length))
        if isinstance(spec, specs.Fixed):
            return tuple(self.make(part, f"{label}[{at}]", record) for at, part in enumerate(spec.items))
        if isinstance(spec, specs.Either) and is_generated(spec):
            *others, last = [option for option in spec.options if not isinstance(option, specs.Default)]
            value = self.make(last, label, record)
            for part in reversed(others):
                option, name = self.make(part, label, record), f"which kind {label} is"
                # Which of several arrays comes may follow from what an annotation cannot say.
                is_free = self.kind == "admitted" or option is None or value is None
                value = merge(self._new(name, True) if is_free else t.flag(name), option, value, True)
            return value
        kind = spec.kind if isinstance(spec, specs.Instance | specs.Fields) else None
        result = Opaque(
            label, self.sources, library_of(kind), cls=cls if isinstance(cls := value_of(kind), Class) else None
        )
        result.never_none = result.cls is not None or result.kind is not None
        if isinstance(spec, specs.Fields):
            for name, part in (spec.fields | dict.fromkeys(spec.integer_axes, specs.Scalar("int", int))).items():
                result.children[name] = self.make(part, f"{label}.{name}", label)
            if result.cls is not None and "NamedTuple" in self.m.globals.ancestry(result.cls)[1]:
                result.fields = tuple(objects.fields_of(self.m, result.cls) or ())
                for name in result.fields:
                    objects.set_attribute(self.m, result, name, result.child(name, f"{label}.{name}"))
        return result

    def _values(self, label: str, length: Int) -> Seq:
        values = sequences.unknown(label, length, self.kind, sources=self.sources if self.kind == "unknown" else ())
        first = [t.at_most(1, values.at(index)) for index in range(sequences.SHORT)]
        next(iter(t.symbols(values.item) - t.INDEX.symbols)).preferred += first
        return values

    def _array(self, spec: specs.Array, label: str, record: str) -> Value:
        axes, shape, batch = self.axes, [], None
        is_foreign = str(getattr(value_of(spec.kind), "dotted", "")).startswith(("jax", "mlx", "tensorflow"))
        library, dtypes = library_of(spec.kind) or ("other" if is_foreign else "torch"), specs.known_dtypes(spec.dtypes)
        for at, dim in enumerate(spec.dims):
            key = axes.key(dim.axis, record) if dim.axis is not None else f"axis {at} of {label}"
            if dim.variadic and key not in axes.sizes and self.batch_rank is not None:
                axes.sizes[key] = tuple(self.size(f"{key}[{n}]") for n in range(self.batch_rank))
            if dim.variadic and not isinstance(axes.sizes.get(key), tuple):
                if dim.broadcast or key not in axes.sizes:
                    batch = unknown_shape(label, self.sources)
                    t.symbol_of(batch.length).preferred.clear()  # type: ignore[arg-type]
                batch = batch if dim.broadcast else cast(Seq, axes.sizes.setdefault(key, batch))
                continue
            if dim.formula is not None:
                sizes: Any = [self._computed(dim, key, record)]
            elif dim.size is None and key not in axes.sizes:
                sizes = [axes.sizes.setdefault(key, self.size(key, dim.axis is not None))]
            else:
                sizes = (
                    self.m.items(axes.sizes[key])
                    if dim.variadic
                    else [axes.sizes[key] if dim.size is None else dim.size]
                )
            axes.origins.setdefault(key, (label.partition(".")[0].partition("[")[0], f"axis {at} of {label}"))
            shape += [
                t.pick(self._new(f"whether {label} is broadcast", True), 1, n, True) if dim.broadcast else n
                for n in sizes
            ]
        dtype = one_of(f"{label}.dtype", dtypes, self.sources)
        is_vector = batch is None and len(shape) <= 1 and g.category(dtype) == "int"
        device = "cpu" if library == "numpy" else Opaque(f"{label}.device", self.sources, "device")
        laid_out = t.flag(f"{label}.is_contiguous()", "admitted")
        t.symbol_of(laid_out).believed.append(laid_out)
        values = self._values(label, t.product(shape)) if is_vector else None
        whole: g.Shape = tuple(shape)
        if isinstance(batch, Seq):
            whole = g.spliced(g.spliced(batch, batch.length, 0, shape[spec.star :]), 0, 0, shape[: spec.star])
        made = Tensor(whole, dtype, device, self.inputs or unknown_layout(), library, values, name=label)
        return made.view(as_laid_out=laid_out) if self.inputs else made

    def _computed(self, dim: Dim, key: str, record: str) -> Int:
        """A size that follows from others, which may not be made yet."""
        assert dim.formula is not None
        names = expressions.free_names(dim.formula)
        if all(self.axes.key(name, record) in self.axes.sizes for name in names):
            found = self.axes.compute(dim, record)
            if found is not None:
                self.m.assume(t.at_most(0, found))
                return found
        size = t.variable(dim.text, "derived", low=0)

        def define() -> None:
            found = self.axes.compute(dim, record)
            found = t.variable(dim.text) if found is None else found
            t.symbol_of(size).sources = t.symbols(found)
            t.symbol_of(size).facts.append(t.equal(size, found))

        self.axes.later.append(define)
        return size
