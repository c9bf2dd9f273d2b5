"""The axes of one symbolic call."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field

from shapecheck.core.base import expressions
from shapecheck.core.specs.shapes import BRACED, Dim
from shapecheck.static.contracts.site import scope_for
from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.symbolic.definitions import Function
from shapecheck.static.symbolic.terms import Int
from shapecheck.static.symbolic.values import Opaque, Value


@dataclass
class Axes:
    """An axis of a record is its own unless it is `shared`. `origins` has the parameter and place that bound each."""

    m: Interpreter
    function: Function
    shared: frozenset[str]
    arguments: dict[str, Value]
    sizes: dict[str, Value] = field(default_factory=dict)
    origins: dict[str, tuple[str, str]] = field(default_factory=dict)
    later: list[Callable[[], None]] = field(default_factory=list)

    def copy(self) -> "Axes":
        return Axes(self.m, self.function, self.shared, self.arguments, dict(self.sizes), dict(self.origins))

    def key(self, axis: str, record: str) -> str:
        return axis if axis in self.shared or not record else f"{record}:{axis}"

    def compute(self, dim: Dim, record: str) -> Int | None:
        assert dim.formula is not None
        m, values, node = self.m, self.arguments, self.m.frames[-1].node
        braced = {n: n.removeprefix(BRACED) for n in expressions.free_names(dim.formula) if n.startswith(BRACED)}
        if record and braced:
            return None
        names = {axis: Opaque(axis) for axis in self.shared} | values
        names |= {key.rpartition(":")[2]: n for key, n in self.sizes.items() if key.rpartition(":")[0] in ("", record)}
        names |= {name: values[bare] for name, bare in braced.items() if bare in values}
        tree = expressions.renamed(dim.formula, {name: bare for name, bare in braced.items() if bare not in values})
        try:
            with m.changed(scope=scope_for(m, self.function, names), silent=True):
                return m.integer(m.evaluate(ast.fix_missing_locations(tree)))
        except Unmodelled:
            return None
        finally:
            m.frames[-1].node = node

    def finish(self) -> None:
        while self.later:
            self.later.pop(0)()
