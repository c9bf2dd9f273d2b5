"""Which kernel an unknown value is, or which class with contracts it has, as far as a module's assignments say."""

import ast
from collections import defaultdict

from shapecheck.static.interpreter.globals import Globals
from shapecheck.static.source.index import Source
from shapecheck.static.source.syntax import descendants, name_of, statements
from shapecheck.static.symbolic.values import Opaque

_NEUTRAL = frozenset({"", "Optional", "Union", "typing"})
_LISTS = frozenset({"list", "List", "Sequence"})
# The dotted name of a class, and whether it is that of a list's items.
Stated = tuple[str, bool]


def stated_by(globals: Globals, annotation: ast.expr, source: Source) -> Stated | None:
    parts = [part for part in descendants(annotation) if isinstance(part, ast.Name | ast.Attribute)]
    named = [part for part in parts if name_of(part) not in _NEUTRAL | _LISTS]
    if not named or name_of(named[0]) not in globals.reach.kernels or len(named) != len(descendants(named[0])):
        return None
    dotted = getattr(globals.evaluate(named[0], source), "dotted", None) or ""
    return (dotted, not _LISTS.isdisjoint(map(name_of, parts))) if globals.has_methods(dotted) else None


def of_attribute(globals: Globals, name: str, source: Source) -> Stated | None:
    """If all classes of the module that state something of an attribute with this name agree."""

    def gather() -> dict[str, set[Stated | None]]:
        found, made = defaultdict[str, set[Stated | None]](set), dict[str, Stated | None]()
        has_classes = any(kernel[0].isupper() and kernel in source.text for kernel in globals.reach.names(source))
        for node in statements(source.tree.body, True) if has_classes else ():
            match node:
                case ast.AnnAssign(target, annotation):
                    found[name_of(target)].add(stated_by(globals, annotation, source))
                case ast.Assign([ast.Attribute(attr=attribute)], ast.Call(func)):
                    found[attribute].add(stated_by(globals, func, source))
                case ast.Expr(ast.Call(ast.Attribute(ast.Attribute(attr=attribute), "append"), [ast.Call(func)])):
                    found[attribute].add((stated := stated_by(globals, func, source)) and (stated[0], True))
                case ast.Assign([ast.Name(local)], ast.Call(func)):
                    made[local] = stated_by(globals, func, source)
                case ast.Expr(ast.Call(ast.Attribute(ast.Attribute(attr=attribute), "append"), [ast.Name(local)])):
                    found[attribute].add((stated := made.get(local)) and (stated[0], True))
        return found

    found = globals.once((source, "attributes"), gather).get(name, ())
    return next(iter(found)) if len(found) == 1 else None


def kernel_in(globals: Globals, attribute: str, source: Source) -> str | None:
    """The kernel that is all that the module ever assigns to an attribute, but for None."""

    def gather() -> dict[str, list[ast.expr]]:
        found = defaultdict[str, list[ast.expr]](list)
        for node in statements(source.tree.body, True):
            match node:
                case ast.Assign([ast.Attribute(attr=name)], value) if getattr(value, "value", ...) is not None:
                    is_compiled = isinstance(value, ast.Call) and ast.unparse(value.func) == "torch.compile"
                    found[name] += getattr(value, "args", [])[:1] if is_compiled else [value]
        return found

    values = globals.once((source, "assigned"), gather).get(attribute, ()) if globals.reach.names(source) else ()
    if len(values) != 1 or name_of(values[0]) not in globals.reach.kernels:
        return None
    imports = (node for node in statements(source.tree.body, True) if isinstance(node, ast.ImportFrom))
    homes = {target.dotted for node in imports for name, target in source.imports(node) if name == name_of(values[0])}
    return globals.contract_of(globals.imported(homes.pop(), source.roots)) if len(homes) == 1 else None


def give(value: Opaque, stated: Stated | None) -> None:
    if stated and stated[1]:
        value.kind = "list"
        value.item = Opaque(f"{value.name}[...]", value.sources, "other", instance_of=stated[0], is_shared=True)
    elif stated:
        value.instance_of = stated[0]
