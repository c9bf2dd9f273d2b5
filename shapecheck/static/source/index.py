"""Reads source files, and finds what a module's names are bound to without running it."""

import ast
import contextlib
import functools
import hashlib
import itertools
import os
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shapecheck.core.base.text import show_bytes
from shapecheck.static.source.syntax import Definition, children, descendants, statements, targets_of

MAX_DEPTH = 400
MAX_BYTES = 16 * 2**20
# Something that a check has relied on: a "file" by its path, a "module" by a root and a dotted name, or a "version".
Use = tuple[str, str, str]
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")


class SourceError(Exception):
    """A file cannot be read as Python. The text says why."""


@dataclass(frozen=True)
class Import:
    dotted: str


class Site(NamedTuple):
    path: Path
    line: int
    column: int
    last_line: int
    function: str


class Source:
    """One module. `roots` are the folders in which its absolute imports are looked for."""

    def __init__(self, path: Path, package: str, roots: tuple[Path, ...]) -> None:
        self.path, self.name, self.roots = path, package, roots
        if path.stem != "__init__":
            self.name = f"{self.name}.{path.stem}".lstrip(".")

    @functools.cached_property
    def text(self) -> str:
        try:
            if self.path.exists() and not self.path.is_file():
                raise SourceError("not a regular file")
            if self.path.stat().st_size > MAX_BYTES:
                raise SourceError(f"larger than the limit of {show_bytes(MAX_BYTES)}")
            return _decode(self.path.read_bytes())
        except OSError as error:
            raise SourceError(f"cannot be read: {error.strerror}") from None
        except (SyntaxError, ValueError, LookupError) as error:
            raise SourceError(f"cannot be decoded: {error}") from None

    @functools.cached_property
    def digest(self) -> str:
        try:
            return hashlib.sha256(self.text.encode(errors="surrogatepass")).hexdigest()
        except SourceError as error:
            return str(error)

    @functools.cached_property
    def _lines(self) -> list[bytes]:
        return self.text.encode(errors="replace").split(b"\n")

    def words_for(self, node: ast.AST) -> str:
        """A short expression as it is written, and any other by its line."""
        if isinstance(node, ast.Call) and node.func.lineno == node.func.end_lineno:
            return f"{self.words_for(node.func)}(...)"
        line, lines = getattr(node, "lineno", 0), self._lines
        is_short = isinstance(node, ast.expr) and line == node.end_lineno and line <= len(lines)
        text = lines[line - 1][node.col_offset : node.end_col_offset] if is_short else b""  # type: ignore[attr-defined]
        return text.decode(errors="replace") if 0 < len(text) <= 60 else f"a value at {self.path.name}:{line}"

    def drop_tree(self) -> None:
        for name in vars(self).keys() - {"path", "name", "roots", "text", "digest"}:
            del vars(self)[name]

    @functools.cached_property
    def tree(self) -> ast.Module:
        try:
            return _parse(self.text)
        except SyntaxError as error:
            line = f"line {error.lineno}: " if error.lineno else ""
            raise SourceError(f"cannot be parsed: {line}{error.msg}") from None
        except ValueError as error:
            raise SourceError(f"cannot be parsed: {error}") from None
        except (RecursionError, MemoryError):
            raise SourceError(f"nested more than {MAX_DEPTH} deep") from None

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        return descendants(self.tree)

    @functools.cached_property
    def import_statements(self) -> list[ast.Import | ast.ImportFrom]:
        """Also those inside functions and classes."""
        return [node for node in statements(self.tree.body, True) if isinstance(node, ast.Import | ast.ImportFrom)]

    def check_depth(self) -> None:
        for statement in self.tree.body:
            # Every level takes at least one character, so a short statement cannot be too deep.
            if statement.lineno == statement.end_lineno and (statement.end_col_offset or 0) < MAX_DEPTH:
                continue
            level: list[ast.AST] = [statement]
            for _ in range(MAX_DEPTH):
                if not (level := [child for node in level for child in children(node)]):
                    break
            else:
                raise SourceError(f"nested more than {MAX_DEPTH} deep in the statement at line {statement.lineno}")

    @functools.cached_property
    def bindings(self) -> dict[str, list[ast.stmt | Import]]:
        return bindings_in(self.tree.body, self)

    @functools.cached_property
    def reassigned(self) -> frozenset[str]:
        """Globals that a function assigns."""
        if "global " not in self.text:
            return frozenset()
        return frozenset(
            name for node in statements(self.tree.body, True) if isinstance(node, ast.Global) for name in node.names
        )

    @functools.cached_property
    def stored_attributes(self) -> dict[str, set[str]]:
        """The attributes that are assigned anywhere but on `self` in a constructor, and the names in their values."""
        found: dict[str, set[str]] = {}
        for _, function, _ in self.functions:
            own = function.args.args[0].arg if function.name == "__init__" and function.args.args else None
            for statement in statements(function.body, True):
                for target in targets_of(statement):
                    for node in descendants(target):
                        is_store = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                        if is_store and isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != own:
                            value = descendants(getattr(statement, "value", statement))
                            found.setdefault(node.attr, set()).update(n.id for n in value if isinstance(n, ast.Name))
        return found

    @functools.cached_property
    def functions(self) -> list[tuple[str, Definition, ast.ClassDef | None]]:
        """Every function with its qualified name, and its class if it is a method."""
        found: list[tuple[str, Definition, ast.ClassDef | None]] = []

        def visit(block: list[ast.stmt], prefix: str, owner: ast.ClassDef | None) -> None:
            for node in statements(block):
                if isinstance(node, ast.ClassDef):
                    visit(node.body, f"{prefix}{node.name}.", node)
                elif isinstance(node, Definition):
                    found.append((prefix + node.name, node, owner))
                    visit(node.body, f"{prefix}{node.name}.", None)

        visit(self.tree.body, "", None)
        return found

    def imports(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Import]]:
        for alias in node.names:
            if isinstance(node, ast.Import):
                top = alias.name.partition(".")[0]
                yield alias.asname or top, Import(alias.name if alias.asname else top)
                continue
            parts = self.name.split(".") + ["__init__"] * (self.path.stem == "__init__")
            base = parts[: max(len(parts) - node.level, 0)] if node.level else []
            yield alias.asname or alias.name, Import(".".join(filter(None, [*base, node.module, alias.name])))


def _parse(source: str | bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def _decode(data: bytes) -> str:
    """As an import does. `tokenize` alone is stricter: it wants UTF-8 up to the cookie, and in every comment."""
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    head = [line.decode(errors="replace").encode() + b"\n" for line in data.split(b"\n", 2)[:2]]
    encoding, _ = tokenize.detect_encoding(iter(head).__next__)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        try:
            _parse(data)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise error from None
        return data.decode(encoding, errors="replace")


def bindings_in(block: list[ast.stmt], source: Source) -> dict[str, list[ast.stmt | Import]]:
    """The statements of a module or class body that bind each name. Star imports are under `*`."""
    found: dict[str, list[ast.stmt | Import]] = {}
    for node in statements(block):
        pairs: list[tuple[str, ast.stmt | Import]]
        if isinstance(node, ast.Import | ast.ImportFrom):
            pairs = list(source.imports(node))
        elif isinstance(node, Definition | ast.ClassDef):
            pairs = [(node.name, node)]
        else:
            names = [n for target in targets_of(node) for n in ast.walk(target) if isinstance(n, ast.Name)]
            pairs = [(name.id, node) for name in names]
        for name, binding in pairs:
            found.setdefault(name, []).append(binding)
    return found


def _place(folder: Path) -> tuple[str, tuple[Path, ...]]:
    """The package that a folder is, which may skip an `__init__.py` on the way, and its import roots."""
    top, project = None, None
    for depth, parent in enumerate((folder, *folder.parents)):
        if os.path.isfile(parent / "__init__.py") and parent.name.isidentifier():
            top = parent
        elif any(os.path.exists(parent / mark) for mark in _PROJECT_MARKS):
            project = parent
            break
        elif top is not None and depth > len(folder.relative_to(top).parts) + 1:
            break
    roots = [top.parent if top else folder, *([project, project / "src"] if project else [])]
    return ".".join(folder.relative_to(top.parent).parts) if top else "", tuple(dict.fromkeys(roots))


class Index:
    """The files that have been read."""

    def __init__(self) -> None:
        self._sources: dict[Path, Source] = {}
        self._found: dict[tuple[Path, str], Source | Path | None] = {}
        self._places: dict[Path, tuple[str, tuple[Path, ...]]] = {}
        self.uses: set[Use] = set()

    @contextlib.contextmanager
    def recording(self) -> Iterator[set[Use]]:
        """Gives what is used inside. A recording around this one gets it too."""
        outer, self.uses = self.uses, set()
        try:
            yield self.uses
        finally:
            outer |= self.uses
            self.uses = outer

    def parsed(self) -> list[Source]:
        return [source for source in self._sources.values() if "tree" in vars(source)]

    def source(self, path: Path) -> Source:
        if path not in self._sources:
            path = Path(os.path.abspath(path))
            if path.parent not in self._places:
                self._places[path.parent] = _place(path.parent)
            self._sources.setdefault(path, Source(path, *self._places[path.parent]))
        self.uses.add(("file", str(path), ""))
        return self._sources[path]

    def find(self, dotted: str, roots: tuple[Path, ...]) -> Source | Path | None:
        """A module, or the folder of a package without an `__init__.py`."""
        top = dotted.partition(".")[0]
        found = [self.find_in(root, dotted) for root in roots if self.find_in(root, top)]
        return next((each for each in found if isinstance(each, Source)), None) or next(filter(None, found), None)

    def imported_by(self, source: Source) -> set[Source]:
        """The modules that a module imports from."""
        try:
            nodes = source.import_statements
        except SourceError:
            return set()
        found: set[Source] = set()
        for node in nodes:
            whole = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for dotted in whole or [target.dotted for _, target in source.imports(node)]:
                modules = (self.find(name, source.roots) for name in (dotted, dotted.rpartition(".")[0]) if name)
                found.update(itertools.islice((module for module in modules if isinstance(module, Source)), 1))
        return found

    def find_in(self, root: Path, dotted: str) -> Source | Path | None:
        if (root, dotted) not in self._found:
            folder = root.joinpath(*dotted.split("."))
            file = next(filter(os.path.isfile, (folder / "__init__.py", Path(f"{folder}.py"))), None)
            self._found[root, dotted] = self.source(file) if file else folder if os.path.isdir(folder) else None
        self.uses.add(("module", str(root), dotted))
        if isinstance(found := self._found[root, dotted], Source):
            self.uses.add(("file", str(found.path), ""))
        return found
