"""Finds the calls of kernels by their spelling, to tell which of them no contract was applied to."""

import ast
import re
from collections.abc import Iterator

from shapecheck.static.interpreter.globals import Globals
from shapecheck.static.source.index import Site, Source
from shapecheck.static.source.syntax import name_of

_OPERATOR = re.compile(r"torch\.ops\.(?!aten\.|prims\.|higher_order\.|load_library)\w+\.\w")
_NO_KERNEL = re.compile(r"_*([A-Z]|(is|has|can|use|supports?)_)")
_LAUNCH = re.compile(r"\]\(")


def kernel_calls(globals: Globals, source: Source) -> Iterator[tuple[Site, str]]:
    """Operators, launches of Triton kernels, and calls into a package of kernels or of its classes' methods."""
    reach, text = globals.reach, source.text
    words = {home.rstrip(".").rpartition(".")[2] for home in reach.kernel_homes} | {"torch.ops", "triton"}
    if not reach.names(source) and not _LAUNCH.search(text) and not any(word in text for word in words):
        return
    imports = {name: target.dotted for node in source.import_statements for name, target in source.imports(node)}
    classes = tuple(f"{dotted}." for dotted in imports.values() if globals.has_methods(dotted))
    spellings = (each for name in globals.contracts.names for each in globals.contracts.spellings(name))
    methods = {each.rpartition(".")[2] for each in spellings if each.startswith(classes)} if classes else set()
    for call in (node for node in source.nodes if isinstance(node, ast.Call)):
        is_launch, func = isinstance(call.func, ast.Subscript), getattr(call.func, "value", call.func)
        parts = _dotted(func if is_launch else call.func)
        if not parts or _NO_KERNEL.match(parts[-1]):
            continue
        name = ".".join([imports.get(parts[0], parts[0]), *parts[1:]])
        if is_launch:
            is_kernel = "grid" in ast.unparse(call.func) or isinstance(getattr(call.func, "slice", None), ast.Tuple)
            is_kernel = is_kernel and ("triton" in text or "kernel" in name_of(func))
        else:
            is_method = len(parts) > 1 and parts[0] not in imports and parts[:-1] != ["self"] and parts[-1] in methods
            is_kernel = is_method or bool(_OPERATOR.match(name)) or name.startswith(reach.kernel_homes)
        if is_kernel:
            yield _site(source, call), name.removesuffix(".default")


def _dotted(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Attribute) and (parts := _dotted(node.value)):
        return [*parts, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def _site(source: Source, call: ast.Call) -> Site:
    around = [name for name, node, _ in source.functions if node.lineno <= call.lineno <= (node.end_lineno or 0)]
    return Site(source.path, call.lineno, call.col_offset, call.end_lineno or call.lineno, ["<module>", *around][-1])
