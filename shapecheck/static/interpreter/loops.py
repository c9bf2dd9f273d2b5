"""Loops. They are unrolled while they are short and known. The rest runs once, knowing nothing of what it changes."""

import ast
import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

from shapecheck.static.interpreter import containers, handlers, writes
from shapecheck.static.interpreter.expressions import condition, evaluate
from shapecheck.static.interpreter.interpreter import Doubt, Interpreter
from shapecheck.static.interpreter.state import Frame, Key, Loop, PathEnded
from shapecheck.static.source.syntax import statements
from shapecheck.static.symbolic import rewriting
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.values import ABSENT, Box, Opaque, Rows, Value

MAX_UNROLLED = 16
_MAX_ROUNDS_ON_NEW_OBJECTS = 2
_Node = ast.For | ast.AsyncFor | ast.While


def jump(m: Interpreter, node: ast.Break | ast.Continue) -> None:
    if loops := m.frames[-1].loops:
        loop = loops[-1]
        handlers.run_finals(m, loop.finals)
        exits, mark = (loop.breaks, loop.start) if isinstance(node, ast.Break) else (loop.continues, loop.iteration)
        exits.append(m.exit(mark))
        m.jumps += 1
    raise PathEnded


def _new_loop(m: Interpreter) -> Loop:
    return Loop(m.mark(), m.mark(), len(m.frames[-1].finals))


def _iterate(m: Interpreter, loop: Loop, body: list[ast.stmt]) -> None:
    loop.iteration, loop.continues = m.mark(), []
    m.frames[-1].loops.append(loop)
    try:
        m.execute(body)
        loop.continues.append(m.exit(loop.iteration))
    except PathEnded:
        pass
    finally:
        m.frames[-1].loops.pop()
    m.join(loop.iteration, loop.continues)


def _unroll(
    m: Interpreter,
    node: _Node,
    goes_on: Callable[[int], t.Bool | None],
    start: Callable[[int], None],
    rest: Callable[[int], None],
) -> None:
    """`goes_on` says whether there is a round with this number, or is None if the `rest` cannot be unrolled."""
    loop = _new_loop(m)

    def finish(last: Callable[[], None]) -> None:
        last()
        loop.breaks.append(m.exit(loop.start))
        m.jumps += 1
        raise PathEnded

    with contextlib.suppress(PathEnded):
        for at in itertools.count():
            if (test := goes_on(at)) is None:
                finish(lambda: rest(at))  # noqa: B023
            else:
                m.split(test, lambda: None, lambda: finish(lambda: m.execute(node.orelse)))
                start(at)
                _iterate(m, loop, node.body)
    m.join(loop.start, loop.breaks)


def for_loop(m: Interpreter, node: ast.For | ast.AsyncFor) -> None:
    def over(iterable: Value) -> None:
        live = _containers_in(iterable)
        m.each(containers.iterated(m, iterable), lambda held: _for(m, node, containers.rows(m, held), live))

    m.each(evaluate(m, node.iter), over)


def _containers_in(iterable: Value) -> list[Box]:
    return [iterable, *itertools.chain(*map(_containers_in, iterable.over))] if isinstance(iterable, Box) else []


def _for(m: Interpreter, node: ast.For | ast.AsyncFor, items: tuple[Value, ...] | Rows, live: list[Box]) -> None:
    """A loop sees the changes that it makes to the `live` containers."""
    length = len(items) if isinstance(items, tuple) else items.length
    is_short, before = m.bounds(length)[1] <= MAX_UNROLLED and t.is_known(length), list(map(m.contents, live))

    def is_changed() -> bool:
        return any(m.contents(box) is not m.settle(held) for box, held in zip(live, before, strict=True))

    def rest(first: int) -> None:
        def start() -> None:
            held = items if isinstance(items, Rows) else Rows(length, lambda _: m.opaque(items, may_be=items))
            rows = containers.rows(m, Opaque("a list that its loop changes", may_be=(*live,))) if is_changed() else held
            assert isinstance(rows, Rows)
            index = t.variable("position", "admitted")
            if _can_stop(node):  # An earlier round may end the loop.
                t.symbol_of(index).believed.append(t.equal(index, first))
            m.enter(t.all_of(t.at_most(first, index), t.below(index, rows.length)))
            m.assign(node.target, rows.at(index))

        _summarise(m, node, start, [length])

    _unroll(
        m,
        node,
        lambda at: t.below(at, length) if is_short and not is_changed() else None,
        lambda at: m.assign(node.target, items[at] if isinstance(items, tuple) else items.at(at)),
        rest,
    )


def while_loop(m: Interpreter, node: ast.While) -> None:
    before = len(m.path)

    def test() -> t.Bool:
        return rewriting.without_branches(condition(m, node.test))

    def goes_on(at: int) -> t.Bool | None:
        mark, found = m.mark(), test()
        if m.decide(found) is False:
            return False
        is_bounded = all(math.isfinite(sum(m.bounds(leaf))) for leaf in t.leaves(found) if not leaf.is_bool)
        if at < MAX_UNROLLED and is_bounded and t.is_known(found, *m.path[before:]):
            return found
        m.rewind(mark)
        return None

    _unroll(m, node, goes_on, lambda _: None, lambda _: _summarise(m, node, lambda: m.enter(test()), []))


def _can_stop(node: _Node, kinds: Any = ast.Break | ast.Return | ast.Raise | ast.Assert) -> bool:
    return any(isinstance(inner, kinds) for inner in statements(node.body))


def _summarise(m: Interpreter, node: _Node, start: Callable[[], None], sources: list[Value]) -> None:
    def once() -> None:
        start()
        _iterate(m, _new_loop(m), node.body)

    written: dict[Key, writes.Write] = {}
    born = 0
    # Forgetting one value may open a path that writes another. Each trial also writes to objects that it has made.
    while born < _MAX_ROUNDS_ON_NEW_OBJECTS:
        found = {key: writes.together(written.get(key), write) for key, write in writes.on_trial(m, once).items()}
        fresh = {key: write for key, write in found.items() if key not in written or written[key].kept != write.kept}
        is_held = any(m.get(key) is not ABSENT for key in fresh)
        born = 0 if is_held else born + (1 if any(isinstance(owner, Opaque | Frame) for owner, _ in fresh) else 2)
        written |= found
        writes.forget(m, fresh)
    mark, branches = m.mark(), len(m.records.branches)
    with contextlib.suppress(PathEnded):
        if not m.on_trial:
            once()
    inside = [branch.condition for branch in m.records.branches[branches:]]
    m.rewind(mark)
    writes.forget(m, written)
    m.doubt = Doubt.LOST
    if _can_stop(node, ast.Return | ast.Raise | ast.Assert):  # Only some inputs get past such a loop.
        used = [m.get((m.scope, name.id)) for name in ast.walk(node) if isinstance(name, ast.Name)]
        (m.enter if _can_stop(node, ast.Return) else m.demand)(m.unknown_flag(*sources, *inside, *used))
    if not _can_stop(node, ast.Break):
        if isinstance(node, ast.While):
            m.demand(t.negate(rewriting.without_branches(condition(m, node.test))))
        m.execute(node.orelse)
    elif node.orelse:
        m.split(m.unknown_flag(*sources, *inside), lambda: m.execute(node.orelse), lambda: None)
