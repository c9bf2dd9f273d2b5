"""Walks syntax trees, and sums up what they mention."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Definition = ast.FunctionDef | ast.AsyncFunctionDef
_READERS = frozenset({"len", "sum", "max", "min", "sorted", "list", "tuple", "zip", "enumerate", "tensor", "array"})


def children(node: ast.AST) -> list[ast.AST]:
    """`ast.iter_child_nodes`, but quicker, and without the leaves that only say load or store."""
    found: list[ast.AST] = []
    _add_children(node, found)
    return found


def _add_children(node: ast.AST, found: list[ast.AST]) -> None:
    for name in _BRANCHES[type(node)]:
        value = getattr(node, name, None)
        if type(value) is list:
            found += filter(None, value) if None in value else value
        elif value is not None:
            found.append(value)


class _Branches(dict[type[ast.AST], tuple[str, ...]]):
    """The fields of each kind of node that hold other nodes, by the grammar in its docstring."""

    def __missing__(self, kind: type[ast.AST]) -> tuple[str, ...]:
        fields = re.findall(r"(\w+)[*?]* (\w+)[,)]", kind.__doc__ or "")
        return self.setdefault(kind, tuple(name for held, name in fields if held not in _LEAVES))


_LEAVES = frozenset("identifier string constant int expr_context boolop operator unaryop cmpop".split())
_BRANCHES = _Branches()


def descendants(node: ast.AST) -> list[ast.AST]:
    found = [node]
    for each in found:
        if type(each) is not ast.Name:
            _add_children(each, found)
    return found


def statements(block: list[ast.stmt], inside_definitions: bool = False) -> Iterator[ast.stmt]:
    pending = block[::-1]
    while pending:
        yield (node := pending.pop())
        if inside_definitions or not isinstance(node, Definition | ast.ClassDef):
            holders = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
            inner = [s for part in ("body", "orelse", "finalbody") for h in holders for s in getattr(h, part, ())]
            pending += inner[::-1]


def targets_of(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.Assign | ast.Delete):
        return node.targets
    if isinstance(node, ast.With | ast.AsyncWith):
        return [item.optional_vars for item in node.items if item.optional_vars]
    if isinstance(node, ast.AnnAssign) and node.value is None:
        return []
    return [node.target] if isinstance(node, ast.AnnAssign | ast.AugAssign | ast.For | ast.AsyncFor) else []


def name_of(node: ast.AST) -> str:
    """The last part of a dotted name."""
    if isinstance(node, ast.Subscript):
        return name_of(node.value)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def operator_of(node: ast.AST) -> str | None:
    """`torch.ops.space.name`, for a function that a decorator of `torch.library` turns into that operator."""
    for decorator in getattr(node, "decorator_list", ()):
        if isinstance(decorator, ast.Call) and name_of(decorator.func) in ("custom_op", "triton_op"):
            given = [*decorator.args[:1], *(keyword.value for keyword in decorator.keywords if keyword.arg == "name")]
            if given and isinstance(name := getattr(given[0], "value", None), str):
                return f"torch.ops.{name.replace('::', '.')}"
    return None


@dataclass(frozen=True)
class Summary:
    """What a function's text mentions."""

    called: frozenset[str]
    names: frozenset[str]
    assigned: frozenset[str]
    outer: frozenset[str]
    globals: frozenset[str]
    is_generator: bool
    node: ast.AST

    def may_change(self, name: str) -> bool:
        """Whether it does anything with a variable but read its items."""
        inside = descendants(self.node)
        read = {node.value for node in inside if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)}
        read |= {node.iter for node in inside if isinstance(node, ast.For | ast.comprehension)}
        read.update(*[node.args for node in inside if isinstance(node, ast.Call) and name_of(node.func) in _READERS])
        return any(isinstance(node, ast.Name) and node.id == name and node not in read for node in inside)


def summary_of(node: ast.AST) -> Summary:
    if "summary" not in vars(node):
        kinds = defaultdict[type, list[Any]](list)
        for each in descendants(node):
            kinds[type(each)].append(each)
        texts = [a for n in kinds[ast.Call] if name_of(n.func) == "getattr" for a in n.args if type(a) is ast.Constant]
        names = [n.id for n in kinds[ast.Name]] + [n.attr for n in kinds[ast.Attribute]]
        vars(node)["summary"] = Summary(
            called=frozenset(name_of(n.func) for n in kinds[ast.Call]),
            names=frozenset([*names, *(n.name for n in kinds[ast.alias]), *(str(text.value) for text in texts)]),
            assigned=frozenset(n.id for n in kinds[ast.Name] if type(n.ctx) is not ast.Load),
            outer=frozenset(name for n in kinds[ast.Nonlocal] for name in n.names),
            globals=frozenset(name for n in kinds[ast.Global] for name in n.names),
            is_generator=bool(kinds[ast.Yield] or kinds[ast.YieldFrom]),
            node=node,
        )
    found: Summary = vars(node)["summary"]
    return found


def decorators_of(node: ast.AST) -> list[str]:
    """The last part of each decorator's name."""
    return [name_of(each.func if isinstance(each, ast.Call) else each) for each in getattr(node, "decorator_list", ())]


def calls_in(function: Any) -> list[ast.Call]:
    """The calls in a function's own statements."""
    simple = [node for node in statements(function.body) if not isinstance(node, Definition | ast.ClassDef)]
    parts = [part for node in simple for part in children(node) if isinstance(part, ast.expr | ast.withitem)]
    return [node for part in parts for node in descendants(part) if isinstance(node, ast.Call)]
