"""Gives an engine's entry points the inputs that its convention admits."""

import ast
import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

from shapecheck.core.conventions import CONVENTIONS, Convention
from shapecheck.static.index import descendants
from shapecheck.static.interpreter import calls, objects
from shapecheck.static.interpreter.definitions import Class, Function, name_of, summary_of
from shapecheck.static.interpreter.machine import Machine
from shapecheck.static.interpreter.state import Dead
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import INDEX
from shapecheck.static.symbolic.values import Opaque, Tensor, unknown_tensor


def applies(m: Machine, convention: Convention, cls: Class) -> bool:
    known, foreign = m.world.ancestry(cls)
    return any(name.endswith(tuple(convention.classes)) for name in (*(c.node.name for c in known), *foreign))


def entries_of(m: Machine, cls: Class) -> list[tuple[Convention, Function]]:
    methods = [(c, m.world.class_member(cls, c.method)) for c in CONVENTIONS]
    return [
        (c, method)
        for c, method in methods
        if isinstance(method, Function) and method.positional and applies(m, c, cls)
    ]


def arguments(
    m: Machine, convention: Convention, cls: Class, method: Function, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The engine calls by position, so a parameter may have any name, unless its name shows another order."""
    bound = calls.unknown_arguments(m, method) | {method.positional[0]: objects.unknown_instance(m, cls)}
    own, usual = method.positional[1:], list(convention.positional)
    in_order = len(own) >= len(usual) - 1 and all(
        name not in usual or usual.index(name) == at for at, name in enumerate(own)
    )
    in_order = in_order and not (set(own) - set(usual)) & given.keys()
    names = dict(zip(own, usual, strict=False)) if in_order else {}
    return bound | {name: given[names.get(name, name)] for name in bound if names.get(name, name) in given}


class Inputs:
    """Implements `core.conventions.Inputs` for one method of one class."""

    def __init__(self, m: Machine, cls: Class, method: Function, convention: Convention) -> None:
        self.m, self.cls, self.method, self.convention = m, cls, method, convention

    def count(self, name: str, low: int, usual: int, example: int | None = None, tokens: bool = False) -> Any:
        count = t.variable(name, "legal", low)
        symbol = t.symbol_of(count)
        symbol.usual.append(t.at_most(count, usual))
        symbol.preferred += [t.equal(count, example)] if example is not None else []
        symbol.tags.update(["tokens"] * tokens)
        return count

    def padded(self, name: str, count: Any) -> Any:
        rows = t.variable(name, "legal")
        symbol = t.symbol_of(rows)
        symbol.facts.append(t.at_most(count, rows))
        symbol.usual.append(t.at_most(rows, count + 64))
        symbol.preferred.append(t.equal(rows, t.divide(count + 7, 8) * 8))
        symbol.tags.add("tokens")
        symbol.in_graph.append(t.equal(rows, count))
        return rows

    def offsets(self, name: str, requests: Any, total: Any) -> Any:
        values = sequences.unknown(name, requests + 1, "legal")
        [symbol] = t.symbols(values.item) - INDEX.symbols
        symbol.facts += [t.equal(values.at(0), 0), t.equal(values.at(requests), total), t.at_most(requests, total)]
        symbol.every.append((True, requests, t.below(values.item, values.at(INDEX + 1))))
        symbol.every.append(
            (True, requests + 1, t.all_of(t.at_most(INDEX, values.item), t.at_most(values.item, total)))
        )
        return values

    def lengths(self, name: str, offsets: Any, usual: int, block: int) -> Any:
        spans = self.differences(offsets)
        values = sequences.unknown(name, spans.length, "legal", low=1)
        [symbol] = t.symbols(values.item) - INDEX.symbols
        symbol.every.append((True, spans.length, t.at_most(spans.item, values.item)))
        symbol.usual += [t.at_most(values.at(index), usual) for index in range(sequences.SHORT)]
        cached = [values.at(index) - spans.at(index) for index in range(sequences.SHORT)]
        symbol.usual += [t.equal(t.remainder(count, block), 0) for count in cached]
        return values

    def differences(self, offsets: Any) -> Any:
        return Seq(offsets.length - 1, offsets.at(INDEX + 1) - offsets.item)

    def largest(self, values: Any) -> Any:
        return sequences.extreme(values, largest=True)

    def vector(self, values: Any, dtype: str, device: str) -> Any:
        return Tensor((values.length,), dtype, device, True, values=values)

    def rows(self, name: str, count: Any) -> Any:
        tensor = unknown_tensor(name)
        assert isinstance(tensor.shape, Seq)
        t.symbol_of(tensor.shape.length).facts.append(t.at_most(1, tensor.shape.length))  # type: ignore[arg-type]
        return tensor.fresh(shape=Seq(tensor.rank, t.pick(t.equal(INDEX, 0), count, tensor.shape.item)))

    def in_state(self, name: str, left: Any, right: Any) -> None:
        self.m.states[name] = t.equal(left, right)

    def record(self, name: str, **fields: Any) -> Any:
        record = Opaque(name, kind="other")
        record.never_none = record.is_input = True
        record.children.update(fields)
        return record

    def produced_by(self, convention: Convention, given: Mapping[str, Any], parameter: str) -> Any:
        m = self.m
        builder = self._neighbour(convention, parameter)
        if builder is None:
            return None
        method, mark = m.world.class_member(builder, convention.method), m.mark()
        # The builder's own calls are checked where it is an entry point, but plans must be made.
        obligations = len(m.records.obligations)
        # Its branches on configuration make no paths: which of them go with this class is decided elsewhere.
        with contextlib.suppress(Dead), m.changed(makes_paths=False):
            result = calls.run(m, method, arguments(m, convention, builder, method, given))
            del m.records.obligations[obligations:]
            return result
        m.rewind(mark)
        return None

    def _neighbour(self, convention: Convention, parameter: str) -> Class | None:
        """The class, known to the module of this one or of a base, that builds what the parameter takes."""
        m = self.m
        position = list(self.convention.positional).index(parameter) + 1
        named = [p for p in self.method.parameters if p.arg == parameter] or self.method.parameters[
            position : position + 1
        ]
        wanted = {
            name_of(node) or getattr(node, "value", "")
            for p in named
            if p.annotation
            for node in descendants(p.annotation)
        }
        for base in m.world.ancestry(self.cls)[0]:
            defined = [
                m.world.global_name(base.source, name)
                for name, found in base.source.bindings.items()
                if _is_class(found) or any(ending in name for ending in convention.classes)
            ]
            found = [
                cls for cls in defined if isinstance(cls, Class) and any(c is convention for c, _ in entries_of(m, cls))
            ]
            found = [cls for cls in found if wanted & summary_of(cls.node).names] or found
            if found:
                scores = [_shared_start(cls.node.name, base.node.name) for cls in found]
                best = [cls for cls, score in zip(found, scores, strict=True) if score == max(scores)]
                return min(best, key=lambda cls: len(m.world.ancestry(cls)[0])) if _one_family(m, best) else None
        return None


def _shared_start(a: str, b: str) -> int:
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))


def _one_family(m: Machine, classes: list[Class]) -> bool:
    return any(all(base in m.world.ancestry(cls)[0] for cls in classes) for base in classes)


def _is_class(bindings: list[Any]) -> bool:
    return any(isinstance(binding, ast.ClassDef) for binding in bindings)
