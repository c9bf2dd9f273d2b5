"""Makes the symbolic inputs that a convention asks for."""

import ast
import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shapecheck.core.contracts.conventions import Convention
from shapecheck.static.contracts import conventions, neighbours
from shapecheck.static.contracts.conventions import Entry
from shapecheck.static.interpreter import calls
from shapecheck.static.interpreter.interpreter import Interpreter
from shapecheck.static.interpreter.state import PathEnded
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class, Function
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import INDEX, Int, Tag, Term
from shapecheck.static.symbolic.values import (
    ABSENT,
    Answer,
    BlockIds,
    Choice,
    Opaque,
    Rows,
    Tensor,
    Value,
    merge,
    one_of,
    unknown_tensor,
)


class SymbolicInputs:
    """Implements `extend.Inputs` for one method of one class."""

    def __init__(self, m: Interpreter, entry: Entry) -> None:
        self.m, self.entry = m, entry
        self._sizes: dict[str, t.Term] = {}
        self.earlier: list[tuple[str, Mapping[str, Value]]] = []

    def size(self, name: str, *typical: int) -> Value:
        if name not in self._sizes:
            self._sizes[name] = size = t.variable(name, "admitted", 1)
            self.m.learn(t.all_of(t.below(0, size), t.negate(t.equal(size, 0))))
            t.symbol_of(size).tags.add(Tag.MODEL)
            t.symbol_of(size).typical.append(t.any_of(*[t.equal(size, value) for value in typical]))
        return self._sizes[name]

    def amount(self, name: str, low: Int) -> Value:
        amount = t.variable(name, sources=t.OUTSIDE)
        t.symbol_of(amount).facts.append(fact := t.at_most(low, amount))
        t.symbol_of(amount).least = low if isinstance(low, Term) and t.is_known(low) else None
        self.m.learn(fact)
        return amount

    def either(self, name: str, yes: Value, no: Value) -> Value:
        flag = t.flag(name, "admitted")
        return flag if (yes, no) == (True, False) else merge(flag, yes, no, True)

    def dtype(self, name: str, *options: str) -> Value:
        return one_of(name, options, t.OUTSIDE)

    def array(self, shape: Sequence[Value], dtype: Value, contiguous: bool | None = None) -> Value:
        def make(sizes: Value) -> Value:
            if not isinstance(sizes, tuple) or not all(map(t.is_int, sizes)):
                return unknown_tensor("a tensor", sources=t.OUTSIDE)
            return Tensor(
                tuple(map(self.m.integer, sizes)),
                dtype,
                "accelerator",
                t.flag("whether an input is contiguous", sources=t.OUTSIDE) if contiguous is None else contiguous,
            )

        return self.m.pure(shape if isinstance(shape, Choice) else tuple(shape), make)

    def divides(self, divisor: Int, multiple: Int) -> None:
        self.m.assume(fact := t.equal(t.remainder(multiple, divisor), 0))
        self.m.learn(fact)

    def at_most(self, values: Seq | Int, bound: Int) -> None:
        if isinstance(values, Seq):
            self.m.assume(sequences.each(values.length, t.at_most(values.item, bound)))
        else:
            self.m.assume(t.at_most(values, bound))

    def split_point(self, name: str, offsets: Seq, span: Value) -> tuple[Value, Value]:
        def make(is_single: bool) -> tuple[Value, Value]:
            count = t.variable(name, "admitted", 0)
            symbol, tokens, each = t.symbol_of(count), offsets.at(count), 1 if is_single else 2
            symbol.facts.append(t.below(count, offsets.length))
            symbol.tags.add(Tag.REQUESTS)
            leading = [t.implies(t.at_most(n, count), t.equal(offsets.at(n), n * each)) for n in range(sequences.SHORT)]
            longer = t.implies(t.below(count + 1, offsets.length), t.below(tokens + each, offsets.at(count + 1)))
            symbol.typical += [*leading, longer]
            if is_single:
                symbol.facts.append(t.equal(tokens, count))
            return count, count if is_single else tokens

        def point(option: Value) -> Value:
            return t.memo((name, offsets, is_single := t.same(option, 1)), lambda: make(is_single))

        requests, tokens = self.m.items(self.m.pure(span, point))
        return requests, tokens

    def answers(self, name: str, result: Callable[..., Any]) -> None:
        self.m.answers[name] = result

    def has_base(self, *endings: str) -> bool:
        return self.entry.cls is not None and conventions.has_base(self.m, self.entry.cls, endings)

    def parameter(self, name: str) -> inspect.Parameter | None:
        method, empty = self.entry.method, inspect.Parameter.empty
        for each in (each for each in method.parameters if each.arg == name):
            default, annotation = (
                ast.unparse(n) if n else empty for n in (method.default_nodes.get(name), each.annotation)
            )
            return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        return None

    def after(self, method: str, arguments: Mapping[str, Value]) -> None:
        self.m.errors_only = True
        self.earlier.append((method, arguments))

    def sibling_defines(self, ending: str, member: str) -> bool:
        classes = [cls for other in self._siblings(ending) if other for cls in self.m.globals.ancestry(other)[0]]
        return any(member in cls.bindings for cls in classes if cls.node.name != ending)

    def _siblings(self, ending: str) -> list[Class | None]:
        m, cls = self.m, self.entry.cls

        def fits(other: Class) -> bool:
            return conventions.has_base(m, other, (ending,))

        return (
            [neighbours.beside(m, c, [ending], fits, {c.node.name}) for c in m.globals.ancestry(cls)[0]] if cls else []
        )

    def from_sibling(self, ending: str, member: str, *arguments: Value) -> Value:
        m, siblings = self.m, self._siblings(ending)
        members = [m.globals.class_member(other, member) for other in siblings if other and other.node.name != ending]
        # Code that a subclass inherits may serve its base's sibling only, so the two must agree.
        sibling, found = next(filter(None, siblings), None), members[0] if members else ABSENT
        if any(other is not found and other is not ABSENT for other in members):
            return None
        if not isinstance(found, Function):
            return None if found is ABSENT else found
        mark = m.mark()
        with contextlib.suppress(PathEnded), m.changed(silent=True, makes_paths=False):
            result = calls.call(m, found, [*[sibling] * ("classmethod" in found.decorators), *arguments], {})
            return result if isinstance(result, tuple | Choice) else None
        m.rewind(mark)
        return None

    def count(self, name: str, low: int, typical: int, example: int | None = None, tokens: bool = False) -> Value:
        count = t.variable(name, "admitted", low)
        symbol = t.symbol_of(count)
        symbol.typical.append(t.at_most(count, typical))
        symbol.preferred += [t.equal(count, example)] if example is not None else []
        symbol.tags.update([Tag.TOKENS] * tokens)
        return count

    def padded(self, name: str, count: Int) -> Value:
        rows = t.variable(name, "admitted")
        symbol = t.symbol_of(rows)
        symbol.facts.append(t.at_most(count, rows))
        symbol.typical.append(t.at_most(rows, count + 64))
        symbol.preferred.append(t.equal(rows, t.divide(count + 7, 8) * 8))
        symbol.tags.add(Tag.TOKENS)
        symbol.in_graph.append(t.equal(rows, count))
        return rows

    def offsets(self, name: str, requests: Term, total: Int) -> Value:
        values = sequences.unknown(name, requests + 1, "admitted")
        [symbol] = t.symbols(values.item) - INDEX.symbols
        symbol.tags.add(Tag.OFFSETS)
        t.symbol_of(requests).tags.add(Tag.REQUESTS)
        symbol.facts += [t.equal(values.at(0), 0), t.equal(values.at(requests), total), t.at_most(requests, total)]
        symbol.every.append((True, requests, t.below(values.item, values.at(INDEX + 1))))
        symbol.every.append(
            (True, requests + 1, t.all_of(t.at_most(INDEX, values.item), t.at_most(values.item, total)))
        )
        return values

    def lengths(self, name: str, offsets: Seq, typical: int, block: int) -> Value:
        spans = self.differences(offsets)
        values = sequences.unknown(name, spans.length, "admitted", low=1)
        [symbol] = t.symbols(values.item) - INDEX.symbols
        symbol.every.append((True, spans.length, t.at_most(spans.item, values.item)))
        symbol.typical += [t.at_most(values.at(index), typical) for index in range(sequences.SHORT)]
        cached = [values.at(index) - spans.at(index) for index in range(sequences.SHORT)]
        symbol.typical += [t.equal(t.remainder(count, block), 0) for count in cached]
        return values

    def differences(self, offsets: Seq) -> Seq:
        return Seq(offsets.length - 1, offsets.at(INDEX + 1) - offsets.item)

    def largest(self, values: Seq) -> Value:
        return sequences.extreme(values, largest=True)

    def vector(self, values: Seq, dtype: str, device: str) -> Value:
        return Tensor((values.length,), dtype, device, True, values=values)

    def rows(self, name: str, count: Int, width: Int | None = None) -> Value:
        tensor = unknown_tensor(name, sources=t.OUTSIDE)
        assert isinstance(tensor.shape, Seq)
        t.symbol_of(tensor.shape.length).facts.append(t.at_most(1, tensor.shape.length))  # type: ignore[arg-type]
        shape = Seq(tensor.rank, t.pick(t.equal(INDEX, 0), count, tensor.shape.item))
        if width is not None:
            t.memo(("numel", shape), lambda: count * width)
        return tensor.fresh(shape=shape)

    def in_state(self, name: str, left: Any, right: Any) -> None:
        self.m.states[name] = sequences.equal(left, right) if isinstance(left, Seq) else t.equal(left, right)

    def record(self, name: str, **fields: Value) -> Value:
        record = Opaque(name, t.OUTSIDE, kind="other", never_none=True, is_input=True)
        record.children.update(fields)
        return record

    def function(self, result: Callable[..., Any]) -> Any:
        return Answer(result)

    def table(self, name: str, item: Value) -> Value:
        return Opaque(name, t.OUTSIDE, kind="other", never_none=True, is_input=True, item=item)

    def listing(self, name: str, item: Value) -> Value:
        return Rows(t.variable(f"the length of {name}", low=1, sources=t.OUTSIDE), lambda _: item)

    def block_ids(self, table: Tensor, blocks: Int) -> Value:
        return table.view(storage=BlockIds(blocks))

    def call_later(self, method: str, inputs: Callable[[], Mapping[str, Value]]) -> None:
        m, cls = self.m, self.entry.cls
        found = cls and m.globals.class_member(cls, method)
        if not isinstance(found, Function) or m.silent:
            return
        with m.tentatively(), m.changed(answers=dict(m.answers), states=dict(m.states)):
            given, bound = inputs(), calls.unknown_arguments(m, found)
            calls.run(m, found, bound | {name: given[name] for name in bound if name in given})

    def produced_by(self, convention: Convention, given: Mapping[str, Value], parameter: str) -> Value:
        m, cls = self.m, self.entry.cls

        def fits(other: Class) -> bool:
            return any(entry.convention is convention for entry in conventions.entries_of(m, other))

        builder = cls and neighbours.beside(
            m, cls, convention.classes, fits, neighbours.annotated_names(self.entry, parameter)
        )
        if builder is None:
            return None
        method, mark = m.globals.class_member(builder, convention.method), m.mark()
        assert isinstance(method, Function)
        # The builder's own calls are checked where it is an entry point, but plans must be made.
        obligations = len(m.records.obligations)
        # Its branches on configuration make no paths: which of them go with this class is decided elsewhere.
        with contextlib.suppress(PathEnded), m.changed(makes_paths=False):
            result = calls.run(m, method, conventions.arguments(m, Entry(convention, builder, method), given))
            del m.records.obligations[obligations:]
            return result
        m.rewind(mark)
        return None
