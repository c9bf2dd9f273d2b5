"""What a module's spelling says about how its functions are used."""

import ast

from shapecheck.static.source.index import Source
from shapecheck.static.source.syntax import Definition, calls_in, name_of, statements, summary_of

_REPLACING = frozenset({"patch", "object", "multiple", "Mock", "MagicMock", "setattr", "setitem"})


def has_layers(function: ast.AST, owner: ast.ClassDef) -> bool:
    """Whether it is the `forward` of a class that makes several of torch's own layers."""
    members = statements(owner.body) if getattr(function, "name", "") == "forward" else ()
    inits = [each for each in members if isinstance(each, Definition) and each.name == "__init__"]
    return sum(name_of(call.func).startswith(("Linear", "Conv")) for init in inits for call in calls_in(init)) > 1


def handed_on(source: Source) -> set[str]:
    """The names that are used other than by calling them."""
    called = {node.func for node in source.nodes if isinstance(node, ast.Call)}
    names = (node for node in source.nodes if isinstance(node, ast.Name | ast.Attribute))
    return {name_of(node) for node in names if isinstance(node.ctx, ast.Load) and node not in called}


def uses_mocks(source: Source) -> bool:
    if "mock" not in source.text and "monkeypatch" not in source.text:
        return False
    if summary_of(source.tree).called.isdisjoint(_REPLACING):
        return False
    nodes = source.import_statements
    imported = [f"{getattr(node, 'module', '')}.{alias.name}" for node in nodes for alias in node.names]
    fixtures = {argument.arg for _, node, _ in source.functions for argument in node.args.args}
    return any("mock" in name.split(".") for name in imported) or not fixtures.isdisjoint({"monkeypatch", "mocker"})
