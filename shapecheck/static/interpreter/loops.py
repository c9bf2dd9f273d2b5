"""Loops. A short one is unrolled. Any other runs once, knowing nothing of what its body changes."""

import ast
import contextlib
from collections.abc import Callable
from typing import Any

from shapecheck.static.index import statements
from shapecheck.static.interpreter import containers
from shapecheck.static.interpreter.definitions import Frame, Loop
from shapecheck.static.interpreter.expressions import condition, evaluate
from shapecheck.static.interpreter.machine import Machine
from shapecheck.static.interpreter.state import Dead, Key
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.values import ABSENT, Box, Opaque, Rows, Tensor, mentioned

MAX_UNROLLED = 16


def written_by(m: Machine, run: Callable[[], Any]) -> dict[Key, bool]:
    """What some code writes on any of its paths, found by a trial run, and whether it keeps a tensor's form."""
    written: dict[Key, bool] = {}
    before, frame = dict(m.memory), m.frames[-1]
    put, returns = m.put, len(frame.returns)

    def noting(key: Key, value: Any) -> None:
        old = before.get(key, ABSENT)
        if value is not old and (
            old is not ABSENT or not isinstance(key[0], Frame | Box) or key[0] is m.scope is frame
        ):
            written[key] = written.get(key, True) and _same_form(old, value)
        put(key, value)

    jumps = [(loop, len(loop.breaks), len(loop.continues)) for loop in frame.loops]
    with m.tentatively(), m.changed(silent=True, on_trial=True, put=noting):
        run()
    del frame.returns[returns:]
    for loop, breaks, continues in jumps:
        del loop.breaks[breaks:], loop.continues[continues:]
    return written


def _same_form(old: Any, new: Any) -> bool:
    if not isinstance(old, Tensor) or not isinstance(new, Tensor):
        return False
    return old.shape == new.shape and old.dtype == new.dtype and old.device == new.device


def forget(m: Machine, written: dict[Key, bool]) -> None:
    for key, keeps_form in written.items():
        old = m.get(key)
        if key[1] == "@epoch":
            m.put(key, object())
        elif key[1] == "@now":
            m.resized(key[0])
        elif keeps_form and isinstance(old, Tensor):
            m.put(key, old.fresh(contiguous=t.flag("contiguous")))
        else:
            kind = ("list" if key[0].kind == "list" else "other") if isinstance(key[0], Box) else None
            m.put(key, Opaque(key[1] or "a container", mentioned(old), kind))


def jump(m: Machine, node: ast.Break | ast.Continue) -> None:
    if loops := m.frames[-1].loops:
        loop = loops[-1]
        exits, mark = (loop.breaks, loop.start) if isinstance(node, ast.Break) else (loop.continues, loop.iteration)
        exits.append(m.exit(mark))
    raise Dead


def _iterate(m: Machine, loop: Loop, body: list[ast.stmt]) -> None:
    from shapecheck.static.interpreter.statements import execute

    loop.iteration, loop.continues = m.mark(), []
    m.frames[-1].loops.append(loop)
    try:
        execute(m, body)
        loop.continues.append(m.exit(loop.iteration))
    except Dead:
        pass
    finally:
        m.frames[-1].loops.pop()
    m.join(loop.iteration, loop.continues)


def for_loop(m: Machine, node: ast.For | ast.AsyncFor) -> None:
    iterable = evaluate(m, node.iter)
    m.each(iterable, lambda option: m.each(m.contents(option), lambda held: _for(m, node, containers.rows(m, held))))


def _for(m: Machine, node: ast.For | ast.AsyncFor, items: tuple[Any, ...] | Rows) -> None:
    from shapecheck.static.interpreter.statements import assign, execute

    if isinstance(items, tuple) and len(items) <= MAX_UNROLLED:
        loop = Loop(m.mark(), m.mark())
        try:
            for item in items:
                assign(m, node.target, item)
                _iterate(m, loop, node.body)
            execute(m, node.orelse)
            loop.breaks.append(m.exit(loop.start))
        except Dead:
            pass
        m.join(loop.start, loop.breaks)
        return
    rows = items if isinstance(items, Rows) else Rows(len(items), lambda _: m.opaque(items))

    def start() -> None:
        # Every position is reached, unless an earlier one can end the loop.
        index = t.variable("position", "unknown" if _can_stop(node) else "legal", sources=mentioned(rows.length))
        m.enter(t.all_of(t.at_most(0, index), t.below(index, rows.length)))
        assign(m, node.target, rows.at(index))

    _summarise(m, node, start, [rows.length])


def while_loop(m: Machine, node: ast.While) -> None:
    _summarise(m, node, lambda: m.enter(t.without_branches(condition(m, node.test))), [])


def _can_stop(
    node: ast.For | ast.AsyncFor | ast.While, kinds: Any = ast.Break | ast.Return | ast.Raise | ast.Assert
) -> bool:
    return any(isinstance(inner, kinds) for inner in statements(node.body))


def _summarise(
    m: Machine, node: ast.For | ast.AsyncFor | ast.While, start: Callable[[], None], sources: list[Any]
) -> None:
    from shapecheck.static.interpreter.statements import execute

    def once() -> None:
        start()
        _iterate(m, Loop(m.mark(), m.mark()), node.body)

    written: dict[Key, bool] = {}
    # Forgetting one value may open a path that writes another. In a trial, the loop around this one sees to that.
    for _ in range(1 if m.on_trial else 4):
        found = written_by(m, once)
        fresh = {key: kept for key, kept in found.items() if key not in written or (written[key] and not kept)}
        matters = any(m.get(key) is not ABSENT or isinstance(key[0], Opaque) for key in fresh)
        written |= fresh
        forget(m, fresh)
        if not matters:
            break
    mark, branches = m.mark(), len(m.records.branches)
    with contextlib.suppress(Dead):
        if not m.on_trial:
            once()
    inside = [branch.condition for branch in m.records.branches[branches:]]
    m.rewind(mark)
    forget(m, written)
    if _can_stop(node, ast.Return | ast.Raise | ast.Assert):  # Only some inputs get past such a loop.
        used = [m.get((m.scope, name.id)) for name in ast.walk(node) if isinstance(name, ast.Name)]
        m.enter(m.unknown_flag(*sources, *inside, *used))
    if not _can_stop(node, ast.Break):
        if isinstance(node, ast.While):
            m.enter(t.negate(t.without_branches(condition(m, node.test))))
        execute(m, node.orelse)
    elif node.orelse:
        m.split(m.unknown_flag(*sources, *inside), lambda: execute(m, node.orelse), lambda: None)
