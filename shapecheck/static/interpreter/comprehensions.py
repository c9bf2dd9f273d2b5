"""Comprehensions and generator expressions."""

import ast
from typing import Any

from shapecheck.static.interpreter import containers, instances
from shapecheck.static.interpreter.interpreter import MAX_GUARDED, Doubt, Interpreter
from shapecheck.static.interpreter.state import Frame
from shapecheck.static.interpreter.writes import forget, noted
from shapecheck.static.symbolic import rewriting, sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.solver import parts_of
from shapecheck.static.symbolic.terms import Bool, Int, Term
from shapecheck.static.symbolic.values import Opaque, Rows, Value

MAX_UNROLLED = 64
_KINDS: dict[type, str] = {ast.DictComp: "dict", ast.SetComp: "set", ast.ListComp: "list", ast.GeneratorExp: "iterator"}


def evaluate(m: Interpreter, node: ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp) -> Value:
    item = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
    found: list[tuple[Bool, Any]] = []
    summarised: list[tuple[Int, Term]] = []
    iterables: list[Value] = []

    def run(loops: list[ast.comprehension], guard: Bool) -> None:
        if not loops:
            found.append((guard, m.keep(m.evaluate(item))))
            return
        iterables.append(m.evaluate(loops[0].iter))
        rows = containers.rows(m, iterables[-1])

        def body(value: Value, is_there: Bool, tests: list[ast.expr] | None = None) -> None:
            if tests is None:
                m.assign(loops[0].target, value)
            if not (tests := loops[0].ifs if tests is None else tests):
                return run(loops[1:], is_there)
            test = rewriting.without_branches(m.truth(m.evaluate(tests[0])))
            kept = t.all_of(is_there, m.decide(test) or test)
            m.split(test, lambda: body(value, kept, tests[1:]), lambda: None)
            return None

        length = len(rows) if isinstance(rows, tuple) else rows.length
        if isinstance(rows, tuple) and len(rows) + len(found) <= MAX_UNROLLED:
            for value in rows:
                body(value, guard)
        elif (
            isinstance(rows, Rows) and (most := m.bounds(length)[1]) <= MAX_GUARDED - len(found) and t.is_known(length)
        ):
            for at in range(int(most)):
                is_there = m.decide(test := t.below(at, length)) or test
                m.split(test, lambda: body(rows.at(at), t.all_of(guard, is_there)), lambda: None)  # noqa: B023
        else:
            summarised.append((length, index := t.variable("position", "admitted")))
            t.symbol_of(index).believed.append(inside := t.all_of(t.at_most(0, index), t.below(index, length)))
            with m.tentatively(), noted(m) as written:
                m.enter(inside)
                body(rows.at(index) if isinstance(rows, Rows) else m.opaque(rows, may_be=rows), guard)
                for _, value in found:
                    instances.make_lasting(m, value, m.scope.function.source)
            forget(m, {key: write for key, write in written.items() if key[0] is not m.scope})
            m.doubt = Doubt.LOST

    with m.changed(scope=Frame(m.scope.function, m.mark(), m.scope)):
        run(node.generators, True)
    kind, values = _KINDS[type(node)], tuple(value for _, value in found)
    is_listed, is_whole = kind in ("list", "iterator"), all(guard is True for guard, _ in found)
    result: Value = m.opaque(*values, *iterables, kind="list" if is_listed else "other", may_be=values)
    if summarised and is_listed and len(node.generators) == len(found) == 1 and not node.generators[0].ifs:
        result = _generalised(m, values[0], *summarised[0])
    elif not summarised and is_whole and kind == "dict":
        result = dict(values) if all(containers.is_key(key) for key, _ in values) else result
    elif not summarised and is_whole:
        result = values
    elif not summarised and kind != "dict" and all(t.is_int(value) or t.is_bool(value) for value in values):
        result = sequences.present([(guard, m.integer(value)) for guard, value in found])
    if isinstance(result, Opaque) and isinstance(node.generators[0].target, ast.Tuple):
        result.from_records = not isinstance(node.generators[0].iter, ast.Call)
    return (
        containers.set_of(m, result)
        if kind == "set"
        else m.box(result, kind, tuple(iterables[:1]) * (kind == "iterator"))
    )


def _generalised(m: Interpreter, value: Value, length: Int, index: Term) -> Value:
    """The sequence whose item at `index` is `value`."""
    if t.is_bool(value) or t.is_int(value):
        item = m.integer(value)
        # What is unknown in one item is another unknown in the next.
        if not any(s.id > index.id and not _is_array(s, item) for s in t.symbols(item)):
            return Seq(length, rewriting.substitute(item, {index: t.INDEX}))
    listed = m.opaque(value, length, kind="list", may_be=(value,))
    listed.like = lambda: m.opaque(listed).array.view(shape=(length,), values=None)
    return listed


def _is_array(symbol: t.Symbol, item: Value) -> bool:
    return not t.admitted(symbol.sources) and any(
        part.op == "at" and part.args[0] is symbol for part in parts_of([item])
    )
