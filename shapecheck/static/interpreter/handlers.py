"""`try`. A statement raises where it can neither end nor jump, and perhaps wherever it is not modelled exactly."""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterable

from shapecheck.static.interpreter import writes
from shapecheck.static.interpreter.interpreter import Doubt, Interpreter
from shapecheck.static.interpreter.state import Exit, Mark, PathEnded, either
from shapecheck.static.source.syntax import descendants, name_of, statements, targets_of
from shapecheck.static.symbolic import terms as t

_OF_OPERATIONS = frozenset({"RuntimeError", "ValueError", "IndexError"})
_JUMPS = ast.Return | ast.Break | ast.Continue


def execute_try(m: Interpreter, node: ast.Try | ast.TryStar) -> None:
    def guarded() -> None:
        handlers = [each for each in node.handlers if _matters(m, each.body, not isinstance(each.body[-1], ast.Raise))]
        for name in filter(None, (each.name for each in handlers)):
            m.put((m.scope, name), m.opaque())
        caught = [each.type for each in handlers if each.type and not isinstance(each.body[-1], ast.Raise)]
        steps = [(each, functools.partial(m.execute, [each])) for each in node.body]
        attempt(m, steps, node.orelse, [each.body for each in handlers], names_an_operation_s_error(caught))

    finals = m.frames[-1].finals
    finals.append(node.finalbody)

    def run() -> None:
        try:
            guarded()
        finally:
            finals.pop()

    again = [*node.finalbody, ast.copy_location(ast.Raise(), node)]
    attempt(m, [(node, run)], [], [again] if _matters(m, node.finalbody, m.catching and bool(node.finalbody)) else [])
    m.execute(node.finalbody)


def run_finals(m: Interpreter, kept: int) -> None:
    """Before a jump out of all `try` statements of this function but the first few."""
    frame = m.frames[-1]
    before = frame.finals
    try:
        for at in reversed(range(kept, len(before))):
            frame.finals = before[:at]
            m.execute(before[at])
    finally:
        frame.finals = before


def _matters(m: Interpreter, block: list[ast.stmt], goes_on: bool) -> bool:
    source = m.scope.function.source
    return goes_on or any(
        isinstance(node, _JUMPS) or m.globals.reach.leads_to_check(source, node) for node in statements(block)
    )


def names_an_operation_s_error(caught: Iterable[ast.expr]) -> bool:
    """Code that catches just these expects an operation to fail. `except Exception` only hides that it does."""
    return any(name_of(part) in _OF_OPERATIONS for node in caught for part in descendants(node))


def attempt(
    m: Interpreter,
    steps: Iterable[tuple[ast.stmt, Callable[[], None]]],
    success: list[ast.stmt],
    handlers: list[list[ast.stmt]],
    forgives: bool = False,
) -> None:
    if not handlers:
        for _, step in steps:
            step()
        m.execute(success)
        return

    def handle(rest: list[list[ast.stmt]]) -> None:
        is_first = t.flag("which exception is raised") if rest[1:] else True
        m.split(is_first, lambda: m.execute(rest[0]), lambda: handle(rest[1:]))

    start, raised, exits, jumps = m.mark(), list[Exit](), list[Exit](), [len(each) for each, _ in _jumps(m)]
    with contextlib.suppress(PathEnded):
        with m.changed(catching=True, forgiving=m.forgiving or forgives):
            for node, step in steps:
                _take(m, node, step, start, raised)
        m.execute(success)
        exits.append(m.exit(start))
    with contextlib.suppress(PathEnded):
        m.join(start, raised)
        m.doubt = max(m.doubt, Doubt.MAY_RAISE)  # The exception may be one that no handler takes.
        handle(handlers)
        exits.append(m.exit(start))
    m.join(start, exits)
    if not m.catching and jumps == [len(each) for each, _ in _jumps(m)]:
        m.demanded.update(m.path[len(start.path) :])


def _jumps(m: Interpreter) -> list[tuple[list[Exit], Mark]]:
    """The returns, breaks and continues so far, and where their conditions start."""
    frame = m.frames[-1]
    loops = [pair for loop in frame.loops for pair in ((loop.breaks, loop.start), (loop.continues, loop.iteration))]
    return [(frame.returns, frame.start), *loops]


def _take(m: Interpreter, node: ast.stmt, step: Callable[[], None], start: Mark, raised: list[Exit]) -> None:
    mark, outer, done, lists = m.mark(), m.doubt, list[Exit](), _jumps(m)
    counts = [len(exits) for exits, _ in lists]
    raises, m.doubt = t.flag(f"whether line {node.lineno} raises"), Doubt.NONE
    with writes.noted(m) as written, contextlib.suppress(PathEnded):
        m.enter(t.negate(raises))
        step()
        done.append(m.exit(mark))
    symbol = t.symbol_of(raises)
    symbol.sources = frozenset() if m.doubt == Doubt.LOST else t.OUTSIDE
    (symbol.believed if m.doubt else symbol.facts).append(t.negate(raises))
    m.doubt = max(m.doubt, outer)

    ways = [exit.conditions for exit in done]
    for (exits, since), count in zip(lists, counts, strict=True):
        ways += [exit.conditions[len(mark.path) - len(since.path) :] for exit in exits[count:]]
    if isinstance(node, ast.Assign | ast.AugAssign) and all(isinstance(each, ast.Name) for each in targets_of(node)):
        stored = [n.id for n in descendants(node.value) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        for name in {*map(name_of, targets_of(node))}.difference(stored):
            written.pop((m.scope, name), None)  # It is assigned last.
    m.rewind(mark)
    with contextlib.suppress(PathEnded):
        m.enter(t.negate(either(ways)))
        writes.forget(m, written)
        raised.append(m.exit(start))
    m.join(mark, done)
