"""Finds an engine's entry points, and gives them the arguments that its convention admits."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shapecheck.core.contracts.conventions import CONVENTIONS, Convention
from shapecheck.static.interpreter import calls, instances
from shapecheck.static.interpreter.interpreter import Interpreter
from shapecheck.static.source.index import Source
from shapecheck.static.source.syntax import name_of, statements
from shapecheck.static.symbolic.definitions import Class, Function
from shapecheck.static.symbolic.values import Value


class Entry(NamedTuple):
    """`cls` is None for a function that is assigned to a class of the engine."""

    convention: Convention
    cls: Class | None
    method: Function


def has_base(m: Interpreter, cls: Class, endings: tuple[str, ...]) -> bool:
    known, foreign = m.globals.ancestry(cls)
    return any(name.endswith(endings) for name in (*(c.node.name for c in known), *foreign))


def entries_of(m: Interpreter, cls: Class) -> list[Entry]:
    methods = [(c, m.globals.class_member(cls, c.method)) for c in CONVENTIONS if has_base(m, cls, tuple(c.classes))]
    return [Entry(c, cls, method) for c, method in methods if isinstance(method, Function) and method.positional]


def _patches(source: Source, method: str, classes: Sequence[str]) -> Iterator[ast.Name]:
    """For each `Class.method = function` at the top of a module."""
    for node in statements(source.tree.body) if any(classes) and f".{method} =" in source.text else ():
        match node:
            case ast.Assign([ast.Attribute(owner, name)], ast.Name() as value) if name == method:
                yield from [value] * name_of(owner).endswith(tuple(classes))


def patched_in(m: Interpreter, source: Source) -> Iterator[Entry]:
    for c in CONVENTIONS:
        for method in (m.globals.evaluate(name, source) for name in _patches(source, c.method, c.classes)):
            if isinstance(method, Function) and method.source is source and method.positional:
                yield Entry(c, None, method)


def call_first(m: Interpreter, entry: Entry, instance: Value, name: str, given: Mapping[str, Value]) -> bool:
    """Runs another method of the object, if it has that. Its branches on configuration make no paths."""
    source = entry.method.source
    patched = (m.globals.evaluate(each, source) for each in _patches(source, name, entry.convention.classes))
    method = m.globals.class_member(entry.cls, name) if entry.cls else next(patched, None)
    if not isinstance(method, Function) or not method.positional:
        return False
    bound = calls.unknown_arguments(m, method)
    bound |= {name: given[name] for name in bound if name in given} | {method.positional[0]: instance}
    with m.changed(makes_paths=False):
        calls.run(m, method, bound)
    return True


def arguments(m: Interpreter, entry: Entry, given: Mapping[str, Any]) -> dict[str, Value]:
    """The engine calls by position, so a parameter may have any name, unless its name shows another order."""
    convention, cls, method = entry
    built = cls if convention.method != "__init__" else None
    instance = instances.unknown_instance(m, built, given.get("self", {}), convention.constant)
    instance.cls = cls
    given = {name: value for name, value in given.items() if name != "self"}
    bound = calls.unknown_arguments(m, method) | {method.positional[0]: instance}
    own, typical = method.positional[1:], list(convention.positional)
    in_order = len(own) >= len(typical) - 1 and all(
        name not in typical or typical.index(name) == at for at, name in enumerate(own)
    )
    in_order = in_order and method.default_nodes.keys() >= set(own[len(typical) :])
    in_order = in_order and not (set(own) - set(typical)) & given.keys()
    names = dict(zip(own, typical, strict=False)) if in_order else {}
    return bound | {name: given[names.get(name, name)] for name in bound if names.get(name, name) in given}
