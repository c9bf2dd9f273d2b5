"""Which functions can lead to a check, judged by the names that they mention. The others need no interpreting."""

import ast
import re
import string
from collections.abc import Iterable
from typing import Any

from shapecheck.core.contracts.conventions import CONVENTIONS
from shapecheck.static.source.index import Import, Index, Source, SourceError, Use
from shapecheck.static.source.syntax import (
    decorators_of,
    descendants,
    name_of,
    operator_of,
    statements,
    summary_of,
    targets_of,
)

ALLOCATORS = frozenset(
    {"zeros", "ones", "empty", "full", "rand", "randn", "new_zeros", "new_ones", "new_empty", "new_full"}
)
_SIZING = ALLOCATORS | {"arange", "eye", "randint", "tensor", "view", "reshape", "expand", "log2", "log"}
_DECLARING = frozenset({"shapecheck", "jaxtyping"})
_CALLED = frozenset({"__init__", "__call__", "forward"})
_NOT_IN_NAMES = str.maketrans(dict.fromkeys(string.punctuation.replace("_", ""), " "))
_HOOK = re.compile(r"install_import_hook\(\s*(?:modules\s*=\s*)?([\[(][^\])]*|[^,)]*)")
# Matched backwards from a name: the dotted names before it.
_DOTTED_START = re.compile(r"^(?:\)\(repus|[\w.])*")


class Reach:
    """`kernels` are the last parts of the names that have contracts. The conventions add names that matter."""

    def __init__(self, index: Index, kernels: Iterable[str], has_budget: bool, hooks: Iterable[str] = ()) -> None:
        self.hooks = list(hooks)
        self.index, self.kernels, self.has_budget = index, frozenset(kernels), has_budget
        self._sought = self.kernels | _DECLARING
        self.kernel_homes = tuple(name for each in CONVENTIONS for name in each.kernel_homes)
        self.token_fields = {name for each in CONVENTIONS for name in each.token_fields}
        self.capture_calls = {name: starts for each in CONVENTIONS for name, starts in each.capture_calls.items()}
        self.capture_contexts = {"shapecheck.capturing", *(n for each in CONVENTIONS for n in each.capture_contexts)}
        self._own: dict[Source, frozenset[str]] = {}
        self._all: dict[Source, tuple[frozenset[str], set[Use]]] = {}

    def weight(self, source: Source) -> int:
        """A guess at the work of checking a file, in bytes of plain source."""
        try:
            return len(source.text) * (2 + min(4 * len(self._mentioned(source)), 20)) // 2
        except SourceError:
            return 0

    def leads_to_check(self, source: Source, node: ast.AST) -> bool:
        return getattr(node, "name", None) in self.names(source) or not self.names(source).isdisjoint(
            summary_of(node).names
        )

    def has_annotations(self, source: Source, node: ast.AST) -> bool:
        """Whether a function's signature may have an annotation of jaxtyping."""
        return not self.names(source).isdisjoint(_in_signature(node))

    def hooked(self, source: Source) -> list[str]:
        """The packages whose annotations an import hook enforces."""
        parts = source.name.split(".")
        packages = [self.index.find(".".join(parts[:count]), source.roots) for count in range(1, len(parts))]
        return [*self.hooks, *(name for each in packages if isinstance(each, Source) for name in hooks_in(each))]

    def has_own_shapes(self, node: ast.AST) -> bool:
        """Whether a function states enough sizes for its plain operations to clash among themselves."""
        found = summary_of(node)
        is_compiled = any("jit" in name for name in decorators_of(node))
        return not is_compiled and not found.called.isdisjoint(_SIZING)

    def is_entry(self, source: Source, node: ast.AST) -> bool:
        if self.leads_to_check(source, node):
            return True
        found = summary_of(node)
        counts_tokens = not found.called.isdisjoint({"sum", "max"}) or not found.names.isdisjoint(self.token_fields)
        return (counts_tokens or self.has_budget) and not found.called.isdisjoint(self._allocating(source))

    def _allocating(self, source: Source) -> frozenset[str]:
        if "allocating" not in vars(source):
            vars(source)["allocating"] = _closed(source, ALLOCATORS | {"arange", "eye"})
        found: frozenset[str] = vars(source)["allocating"]
        return found

    def names(self, source: Source) -> frozenset[str]:
        """The names in a module that stand for a check, also through a module that it imports."""
        if source not in self._all:
            with self.index.recording() as uses:
                imported = {name for module in self._imported(source, 3) for name in self._own_names(module)}
                declared = self.direct(source)
            used = {name for name in imported - self.kernels if name in source.text}
            seeds = self._own_names(source) | {name for name in used if name in declared or _is_linked(source, name)}
            self._all[source] = _closed(source, seeds) if seeds - self._own_names(source) else seeds, uses
        names, uses = self._all[source]
        if not uses <= self.index.uses:
            self.index.uses |= uses
        return names

    def direct(self, source: Source) -> frozenset[str]:
        """The names in a module that have a contract themselves, as far as spelling shows."""
        if "direct" not in vars(source):
            modules = [source, *self._imported(source, 3)]
            declared = [name for module in modules if self._declares(module) for name in _decorated(module)]
            vars(source)["direct"] = self.kernels.union(declared)
        found: frozenset[str] = vars(source)["direct"]
        return found

    def declared(self, source: Source) -> frozenset[str]:
        return self.direct(source) - self.kernels

    def _declares(self, source: Source) -> bool:
        return bool(self._own_names(source)) and any(word in source.text for word in _DECLARING)

    def _mentioned(self, source: Source) -> frozenset[str]:
        if "mentioned" not in vars(source):
            vars(source)["mentioned"] = self._sought.intersection(source.text.translate(_NOT_IN_NAMES).split())
        found: frozenset[str] = vars(source)["mentioned"]
        return found

    def _own_names(self, source: Source) -> frozenset[str]:
        if source not in self._own:
            try:
                found = self._mentioned(source)
                found = found - _DECLARING | (_decorated(source) if found & _DECLARING else set())
                self._own[source] = _closed(source, found) if found else frozenset()
            except SourceError:
                self._own[source] = frozenset()
        return self._own[source]

    def _imported(self, source: Source, depth: int) -> set[Source]:
        """The modules that a module imports from, and those behind a package's `__init__.py`."""
        found = self.index.imported_by(source)
        packages = [module for module in found if module.path.stem == "__init__" and module is not source]
        return found.union(*[self._imported(package, depth - 1) for package in packages if depth > 1])


def _is_linked(source: Source, name: str) -> bool:
    """Whether a module uses another's name in a way that can be followed: bare, or on `self`, a class or a module.

    On any other object, a name such as `forward` or `build` says nothing about which function is meant.
    """
    for found in re.finditer(rf"{name}\b", source.text):
        before = _DOTTED_START.search(source.text[max(found.start() - 120, 0) : found.start()][::-1])
        *receivers, rest = (before[0][::-1] if before else "").split(".")
        is_own = receivers in ([], ["self"], ["cls"], ["super()"])
        if not rest and (is_own or isinstance(source.bindings.get(receivers[0], [None])[0], Import | ast.ClassDef)):
            return True
    return False


def _decorated(source: Source) -> set[str]:
    """Functions and classes under `@contract` by any alias, the names of jaxtyping, and the classes of such methods."""
    imports = [
        (name, each.dotted) for name, found in source.bindings.items() for each in found if isinstance(each, Import)
    ]
    aliases = {"contract", *(name for name, dotted in imports if dotted == "shapecheck.contract")}
    types = {name for name, dotted in imports if dotted.partition(".")[0] == "jaxtyping"}
    for node in statements(source.tree.body):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and name_of(node.value.func) in aliases:
            aliases.update(map(name_of, node.targets))
    found = {vars(node)["name"] for node in statements(source.tree.body, True) if aliases & set(decorators_of(node))}
    found |= {node.name for _, node, _ in source.functions if not types.isdisjoint(_in_signature(node))}
    return types | found | {owner.name for _, node, owner in source.functions if owner and node.name in found & _CALLED}


def _in_signature(node: Any) -> set[str]:
    """The names in a function's annotations, also in those that are strings."""
    given = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs, node.args.vararg, node.args.kwarg]
    hints = filter(None, [*(each and each.annotation for each in given), getattr(node, "returns", None)])
    parts = [part for hint in hints for part in descendants(hint)]
    texts = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    return {*map(name_of, parts), *(word for text in texts if "[" in text for word in re.findall(r"\w+", text))} - {""}


def hooks_in(source: Source) -> list[str]:
    try:
        found = _HOOK.findall(source.text) if "install_import_hook" in source.text else []
    except SourceError:
        return []
    return [
        name for text in found for name in re.findall(r"['\"]([\w.]+)", text) or [source.name] * ("__name__" in text)
    ]


def _closed(source: Source, seeds: Iterable[str]) -> frozenset[str]:
    """The seeds, their aliases, and the functions and classes of the module that use any of these."""
    names = set(seeds)
    uses = [
        (owner.name if owner and node.name in ("__init__", "__post_init__") else node.name, summary_of(node).names)
        for _, node, owner in source.functions
    ]
    for node in statements(source.tree.body, True):
        if operator := operator_of(node):
            uses.append((vars(node)["name"], frozenset([operator.rpartition(".")[2]])))
        elif isinstance(node, ast.ClassDef) and "jaxtyping" in source.text:
            uses += [
                (node.name, summary_of(each.annotation).names) for each in node.body if isinstance(each, ast.AnnAssign)
            ]
        elif isinstance(node, ast.ImportFrom):
            uses += [(alias.asname, frozenset([alias.name])) for alias in node.names if alias.asname]
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            value = node.value
            if isinstance(value, ast.Call) and name_of(value.func) in ("partial", "compile") and value.args:
                value = value.args[0]
            if isinstance(value, ast.Subscript | ast.BinOp) and "jaxtyping" in source.text:
                uses += [(name_of(target), summary_of(value).names) for target in targets_of(node)]
            elif isinstance(value, ast.Name | ast.Attribute):
                uses += [(name_of(target), frozenset([name_of(value)])) for target in targets_of(node)]
    while more := {name for name, used in uses if name not in names and not names.isdisjoint(used)}:
        names |= more
    return frozenset(names - {""})
