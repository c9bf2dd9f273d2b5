"""A strategy for the arguments that a `@contract` admits.

Filtering would starve on a rule such as `Tk == seq_lens[-1]`. So small arguments are drawn to fit the annotations,
and then one choice at a time is changed, to a value that a broken rule suggests, until all rules hold.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import math
import numbers
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from hypothesis import reject
from hypothesis import strategies as st

from shapecheck.core.base import counts, expressions
from shapecheck.core.contracts.declaration import Condition, Declaration
from shapecheck.runtime.decorator import declaration_of
from shapecheck.testing.generation import Candidate, Choices, Unbuildable

_REPAIRS = 24


def arguments_for(function: Any, /, **given: Any) -> st.SearchStrategy[dict[str, Any]]:
    """Keyword arguments for a function, bound method or dataclass that is under `@contract`.

    A keyword gives that parameter a value or a strategy. One without an annotation or a default needs it.

    >>> @contract("n % 4 == 0")
    ... def pad(n: int): ...
    >>> assert hypothesis.find(arguments_for(pad), bool)["n"] % 4 == 0
    """
    declaration, hidden = declaration_of(function), {}
    if unknown := given.keys() - declaration.parameters:
        raise TypeError(f"{declaration.name} has no parameter {', '.join(sorted(unknown))}")
    if inspect.ismethod(function) or isinstance(function, type):
        hidden = {declaration.parameters[0]: getattr(function, "__self__", None)}
    parts = [(part, condition) for condition in declaration.rules for part in _conjuncts(condition.tree)]

    @st.composite
    def arguments(draw: st.DrawFn) -> dict[str, Any]:
        fixed = {name: draw(v) if isinstance(v, st.SearchStrategy) else v for name, v in given.items()}
        with counts.discarded():
            found = _Search(declaration, parts, Choices(draw), fixed | hidden).run()
        return {name: value for name, value in found.items() if name not in hidden}

    return arguments()


def _conjuncts(tree: ast.expr) -> list[ast.expr]:
    """Parts of a rule that can be mended one at a time."""
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        return [part for value in tree.values for part in _conjuncts(value)]
    if isinstance(tree, ast.Compare):
        pairs = zip(itertools.pairwise([tree.left, *tree.comparators]), tree.ops, strict=True)
        return [ast.Compare(left, [op], [right]) for (left, right), op in pairs]
    return [tree]


class _Trial:
    """The arguments that the choices give now. `broken` has the rules that fail, each with its names' values."""

    def __init__(self, search: "_Search") -> None:
        declaration = search.declaration
        self.broken: list[tuple[ast.expr, dict[str, Any]]] = []
        try:
            self.candidate = Candidate(declaration, search.choices, search.given)
        except Unbuildable:
            self.faults: float = math.inf
            return
        bindings = declaration.bind(self.candidate.arguments)
        for part, condition in search.parts:
            axes = {name: bindings.axes.get(key) for name, (kind, key) in condition.names.items() if kind == "axis"}
            names = {**declaration.scope, **self.candidate.arguments, **axes}
            if not _value_of(part, names, as_truth=True):
                self.broken.append((part, names))
        self.faults = len(self.broken) + len(bindings.mismatches)

    def suggestions(self) -> list[Any]:
        """The values inside the first broken rule, and numbers near them."""
        found: list[Any] = []
        for part, names in self.broken[:1]:
            for node in ast.walk(part):
                value: Any = _value_of(node, names) if isinstance(node, ast.expr) else None
                with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
                    found += value if isinstance(value, list | tuple | set | frozenset) else [value.item()]
                found.append(value)
        whole = [int(n) for n in found if isinstance(n, numbers.Integral) and not isinstance(n, bool)]
        near = [near for n in whole for near in (n + 1, n - 1, 2 * n, n // 2)]
        others = [value for value in found if isinstance(value, float | str)]
        scaled = [value / 2 for value in [*whole, *others] if not isinstance(value, str)]
        return [*dict.fromkeys([*whole, *near, *range(1, 9), 0]), *others, *scaled]


@functools.lru_cache(maxsize=1024)
def _compiled(node: ast.expr) -> CodeType:
    return compile(ast.unparse(node), "<shapecheck rule>", "eval")


def _value_of(node: ast.expr, names: dict[str, Any], as_truth: bool = False) -> Any:
    try:
        value = eval(_compiled(node), names)
        return bool(value) if as_truth else value
    except Exception:  # A rule that raises is broken, and a part of one may need a comprehension's variable.
        return None


class _Search:
    def __init__(
        self,
        declaration: Declaration,
        parts: list[tuple[ast.expr, Condition]],
        choices: Choices,
        given: Mapping[str, Any],
    ) -> None:
        self.declaration, self.parts, self.choices, self.given = declaration, parts, choices, given

    def run(self) -> dict[str, Any]:
        trial, changed = _Trial(self), [""]
        for _ in range(_REPAIRS):
            if not trial.faults:
                return trial.candidate.arguments
            key, trial = self._repair(trial, changed[-2:])
            changed.append(key)
        return reject()

    def _repair(self, trial: _Trial, recent: list[str]) -> tuple[str, _Trial]:
        """Choices that the first broken rule mentions are tried before the others. One that ends in `=` never is."""
        words = {word for part, _ in trial.broken[:1] for word in expressions.free_names(part)}
        keys = [
            key for key in (trial.candidate.used if trial.faults < math.inf else self.choices.values) if key[-1] != "="
        ]
        mentioned = [key for key in keys if words & set(re.findall(r"\w+", key))]
        others = [key for key in keys if key not in mentioned]
        return self._change(trial, mentioned, recent) or self._change(trial, others, recent) or reject()

    def _change(self, trial: _Trial, keys: list[str], recent: list[str]) -> tuple[str, _Trial] | None:
        """The first change that leaves fewer faults. Failing that, one that trades the first fault for another."""
        values, sideways = self.choices.values, None
        for key, value in self._candidates(keys, trial.suggestions()):
            before, values[key] = values[key], value
            after = _Trial(self)
            if after.faults < trial.faults:
                return key, after
            mends_first = trial.broken and all(part is not trial.broken[0][0] for part, _ in after.broken)
            if mends_first and key not in recent and after.faults < (sideways[2].faults if sideways else math.inf):
                sideways = key, value, after
            values[key] = before
        if sideways is None:
            return None
        values[sideways[0]] = sideways[1]
        return sideways[0], sideways[2]

    def _candidates(self, keys: list[str], suggested: list[Any]) -> Iterator[tuple[str, Any]]:
        for key in keys:
            now = self.choices.values[key]
            like = [True, False] if isinstance(now, bool) else [v for v in suggested if type(v) is type(now)]
            like += [float(v) for v in suggested if type(v) is int and type(now) is float]
            yield from ((key, value) for value in self.choices.options.get(key, like) if value != now)
