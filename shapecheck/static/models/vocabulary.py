"""The symbolic meaning of `shapecheck.vocabulary`. A helper without one is opaque, so its rule is undecided."""

from collections.abc import Callable

from shapecheck.core.base import versions
from shapecheck.static.interpreter import objects
from shapecheck.static.interpreter.interpreter import GRAPH, Interpreter, Unmodelled
from shapecheck.static.interpreter.operations import is_array
from shapecheck.static.interpreter.state import PathEnded
from shapecheck.static.models import creation, tensors
from shapecheck.static.models import geometry as g
from shapecheck.static.models.registry import F, function
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import INDEX, Bool
from shapecheck.static.symbolic.values import BlockIds, Box, Opaque, Origin, Tensor, Value, earlier_call


def helper(name: str) -> Callable[[F], F]:
    return function(f"shapecheck.vocabulary.{name}")


def may_be_capturing() -> t.Term:
    return t.memo("capturing", lambda: t.flag("whether a graph is being captured", sources=t.OUTSIDE))


def _array(m: Interpreter, value: Value) -> Tensor:
    if isinstance(value, Opaque):
        value.used_as_array = True
    return m.tensor(value)


@helper("dtype")
def dtype(m: Interpreter, value: Value) -> Value:
    return value if isinstance(value, str) or getattr(value, "kind", None) == "dtype" else _array(m, value).dtype


helper("itemsize")(lambda m, value: tensors.item_size(m, dtype(m, value)))
helper("contiguous")(lambda m, array: _array(m, array).is_contiguous)
helper("integer")(lambda m, value: m.integer(value))
helper("lengths")(lambda m, value: m.box(m.sequence(value)))
helper("same_values")(lambda m, left, right: sequences.equal(m.sequence(left), m.sequence(right)))
helper("in_capture")(lambda m: m.get(GRAPH) is True or may_be_capturing())
helper("in_replay")(lambda m: False)
helper("unknown")(lambda m, reason: m.opaque())
helper("chip")(lambda m: m.globals.settings.versions.get("chip"))
helper("memory_budget")(lambda m: m.memory_budget)


@helper("is_lengths")
def is_lengths(m: Interpreter, value: Value) -> Value:
    held = m.contents(value)
    if isinstance(held, Seq) or (isinstance(held, tuple) and all(map(t.is_int, held))):
        return True
    if isinstance(held, Tensor) and held.library is not None:
        kind = g.category(held.dtype)
        return t.all_of(t.equal(held.rank, 1), m.unknown_flag(held) if kind is None else kind == "int")
    if isinstance(held, tuple) and any(isinstance(item, float | str | tuple | Box) or item is None for item in held):
        return False
    return isinstance(held, tuple | Opaque | Tensor) and t.all_of(
        t.negate(m.is_none(held)), t.flag(getattr(held, "name", "the items of a list"))
    )


@helper("differences")
def differences(m: Interpreter, offsets: Value, start: Value = None) -> Value:
    ends = m.sequence(offsets) if start is None else sequences.of([m.integer(start)]).join(m.sequence(offsets))
    return m.box(Seq(m.larger(ends.length - 1, 0), ends.at(INDEX + 1) - ends.item))


@helper("non_decreasing")
def non_decreasing(m: Interpreter, values: Value) -> Value:
    items = m.sequence(values)
    return sequences.each(items.length - 1, t.at_most(items.item, items.at(INDEX + 1)))


@helper("each_at_least")
def each_at_least(m: Interpreter, values: Value, low: Value) -> Value:
    items = m.sequence(values)
    return sequences.each(items.length, t.at_most(m.integer(low), items.item))


@helper("each_at_most")
def each_at_most(m: Interpreter, values: Value, high: Value) -> Value:
    items = m.sequence(values)
    if not isinstance(high, Box | tuple | Seq) and not (isinstance(high, Tensor) and t.same(high.rank, 1)):
        return sequences.each(items.length, t.at_most(items.item, m.integer(high)))
    bounds = m.sequence(high)
    return sequences.each(t.smaller(items.length, bounds.length), t.at_most(items.item, bounds.item))


@helper("blocks_needed")
def blocks_needed(m: Interpreter, key_lengths: Value, block_size: Value) -> Value:
    size = m.constant(block_size)
    return sequences.total(m.sequence(key_lengths).map(lambda length: t.divide(length + size - 1, size)))


@helper("blocks_in_range")
def blocks_in_range(m: Interpreter, table: Value, key_lengths: Value, block_size: Value, blocks: Value) -> Value:
    entries = _array(m, table)
    if not isinstance(entries.storage, BlockIds) or m.epoch(entries) is not None:
        raise Unmodelled
    return t.any_of(t.at_most(entries.storage.blocks, m.integer(blocks)), t.flag("the block table's entries"))


@helper("on_host")
def on_host(m: Interpreter, array: Value) -> Bool:
    return tensors.is_on_host(m, _array(m, array))


@helper("on_device")
def on_device(m: Interpreter, *arrays: Value) -> Value:
    return t.all_of(*[t.any_of(m.is_none(x), t.negate(on_host(m, x))) for x in arrays if x is not None])


@helper("version_in")
def version_in(m: Interpreter, package: Value, specifier: Value) -> bool:
    if not isinstance(package, str) or not isinstance(specifier, str):
        raise Unmodelled
    name = versions.canonical(package)
    m.globals.index.uses.add(("version", name, ""))
    version = m.globals.settings.versions.get(name) or versions.installed(name)
    try:
        return version is not None and versions.satisfies(version, specifier)
    except ValueError:
        raise Unmodelled from None


@helper("not_covered")
def not_covered(m: Interpreter, reason: Value) -> None:
    if m.on_leave is not None:
        m.on_leave(str(reason))
    raise PathEnded


@helper("tensor")
def tensor(m: Interpreter, shape: Value, element_type: Value) -> Tensor:
    return Tensor(creation.sizes_from(m, (shape,)), element_type, "accelerator", True)


@helper("plan")
def plan(m: Interpreter, sizes: Value, element_type: Value) -> Tensor:
    if not (options := m.guarded(m.sequence(sizes))):
        raise Unmodelled
    size = options[0][1]
    if len(options) > 1:
        size = t.variable("the size of a plan")
        t.symbol_of(size).facts.append(
            t.any_of(*[t.all_of(is_there, t.equal(size, item)) for is_there, item in options])
        )
    return Tensor((size,), element_type, "accelerator", True, is_plan=True)


@helper("planned")
def planned(m: Interpreter, holder: Value, planner: Value, first: Value = False) -> Value:
    if not isinstance(planner, str):
        raise Unmodelled

    def arguments(origin: Value) -> Value:
        if not isinstance(origin, Origin) or origin.name != m.globals.contracts.canonical(planner):
            if m.on_leave is not None:
                m.on_leave("the plan's origin is not known")
            raise PathEnded
        result = Opaque("the plan's call", kind="other", never_none=True)
        for name, value in origin.bound.items():
            objects.set_attribute(m, result, name, value)
        return result

    if not isinstance(holder, Opaque) or not holder.instance_of:
        return arguments(m.tensor(holder).origin if is_array(holder) else None)
    held = m.get((holder, name := earlier_call(planner, first is True)))
    unknown = holder.child(name, f"the {name} of {holder.name}")
    return m.each(held, lambda option: arguments(option) if isinstance(option, Origin) else unknown)


helper("remembered")(lambda m, *marks: None)


@helper("each_between")
def each_between(m: Interpreter, values: Value, low: Value, high: Value, where: Value = None) -> Value:
    items = m.sequence(values)
    inside = t.all_of(t.at_most(m.integer(low), items.item), t.at_most(items.item, m.integer(high)))
    return sequences.each(items.length, t.any_of(inside, where is not None and t.equal(m.sequence(where).item, 0)))


helper("each_plus")(lambda m, values, amount: m.box(m.sequence(values).map(lambda value: value + m.integer(amount))))
