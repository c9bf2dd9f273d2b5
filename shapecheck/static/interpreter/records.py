"""What the interpreter notes for the verdicts."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shapecheck.core.base.findings import Finding
from shapecheck.core.base.rules import Rule
from shapecheck.static.interpreter.state import Assumption
from shapecheck.static.source.index import Site
from shapecheck.static.symbolic.definitions import Function
from shapecheck.static.symbolic.terms import Bool, Int, Term
from shapecheck.static.symbolic.values import Value


class Branch(NamedTuple):
    condition: Term
    test: ast.expr
    site: Site
    path: tuple[Term, ...]


class Cut(NamedTuple):
    """`x[:bound]`, by which the code says that x may be longer."""

    size: Int
    bound: Int
    path: tuple[Term, ...]
    leaves: frozenset[Term]


# Turns a symbolic value into the concrete one of a counterexample.
Concrete = Callable[[Value], Any]
# Runs a rule on a counterexample, and gives its finding if it really is broken.
Confirm = Callable[[Concrete], Finding | None]


@dataclass(eq=False)
class Obligation:
    """A condition that must hold at a site, on a `path`, wherever the contract's own `guard` applies it.

    `values` are the arguments of the call, and `siblings` its other obligations, which a counterexample meets where it
    can. One that is not `counted` matters only if it is violated. `given` says that no argument is None, and
    `on_placeholder` that the rule fails on one that is None only on some paths. The sizes of annotations may be
    any that differ, if something holds callers to them, which `admits_all` says.
    """

    rule: Rule
    condition: Bool
    guard: Bool
    path: tuple[Term, ...]
    assumed: tuple[Assumption, ...]
    sites: tuple[Site, ...]
    values: dict[str, Value]
    confirm: Confirm
    op: str = ""
    siblings: "list[Obligation]" = field(default_factory=list)
    counted: bool = True
    is_relation: bool = True
    is_kernel: bool = False
    only_always: bool = False
    in_graph: bool = False
    given: tuple[Bool, ...] = ()
    on_placeholder: bool = False
    admits_all: bool = False


@dataclass
class Records:
    """`unchecked` holds the sites, the rule and the reason for what could not even be stated.

    Functions that are `let_go` may also be called where the checker does not follow.
    """

    obligations: list[Obligation] = field(default_factory=list)
    warnings: list[tuple[tuple[Site, ...], Finding, dict[str, Any]]] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    calls: dict[Site, str] = field(default_factory=dict)
    unchecked: list[tuple[tuple[Site, ...], str, str]] = field(default_factory=list)
    entered: dict[ast.AST, Function] = field(default_factory=dict)
    demanded: set[Bool] = field(default_factory=set)
    let_go: dict[ast.AST, Function] = field(default_factory=dict)
