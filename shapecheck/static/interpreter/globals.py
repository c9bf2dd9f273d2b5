"""What names mean outside any function: imports, globals, classes, and the contracts that apply."""

import ast
import builtins
import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, ClassVar, TypeVar, cast

from shapecheck.core.base.functions import closure_of
from shapecheck.core.base.rules import Rule
from shapecheck.core.base.settings import Settings
from shapecheck.core.base.source import first_line
from shapecheck.core.contracts.callees import LIBRARIES, is_library
from shapecheck.core.contracts.contract import Contract
from shapecheck.core.contracts.index import ContractIndex
from shapecheck.core.contracts.requiring import require
from shapecheck.core.values import dtypes
from shapecheck.core.values.helpers import helper_of
from shapecheck.static.interpreter.state import Key
from shapecheck.static.source.index import Import, Index, Source, SourceError
from shapecheck.static.source.known import KnownContract
from shapecheck.static.source.reach import Reach
from shapecheck.static.source.syntax import Definition, name_of, operator_of
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class, Function, Module, Scope
from shapecheck.static.symbolic.values import ABSENT, Box, Named, Opaque, Partial, Tensor, Value, is_constant

# These are modelled or opaque, even where their source lies beside the checked code.
_CONTRACT_WORDS = ("Rule", "capturing", "contract", "contract_for", "require")
_STAR_IMPORT = re.compile(r"import[\s\\]*\*")
_CHANGE = r"(?:\[.*\]\s*[-+*|]?=(?!=)|\.(?:add|append|clear|extend|insert|pop|remove|setdefault|update)\()"
NEVER_READ = frozenset(
    {"torch", "torch_npu", "numpy", "jaxtyping", "shapecheck", "builtins", "typing", "os", "math", "functools"}
    | {"dataclasses", "enum", "types", "copy", "itertools"}
)
_PURE = re.compile(
    r"(builtins(?!\.(__|input|open))|bisect|collections|copy|einops|functools|heapq|itertools|math|numpy|operator|re|statistics|typing)\b"
    r"|torch(\.(Tensor|fft|linalg|nn|special)\b|\.(?!is_|get_|version|cuda|npu)\w+$|$)"
)
_ENUMS = frozenset({"Enum", "IntEnum", "StrEnum", "Flag", "IntFlag"})


T = TypeVar("T")


class Globals:
    """Values are made once for each checked file, since they hold that file's terms."""

    interpret: ClassVar[Callable[["Globals", ast.expr, Function, Scope | None], Value]]  # `assembly` supplies it.

    def __init__(self, index: Index, reach: Reach, settings: Settings, contracts: ContractIndex[KnownContract]) -> None:
        self.index, self.reach, self.settings, self.contracts = index, reach, settings, contracts
        self.shared: dict[Key, Value] = {}
        self.values: dict[object, Any] = {}
        self.too_costly: dict[ast.AST, int] = {}  # The budget of steps that a helper has overrun.

    def once(self, key: object, make: Callable[[], T]) -> T:
        if key not in self.values:
            self.values[key] = Opaque("a circular definition")
            self.values[key] = make()
        return cast(T, self.values[key])

    def constant(self, node: ast.expr, source: Source) -> object:
        """`evaluate`, with what a list or dict holds in its place."""
        value = self.evaluate(node, source)
        return self.shared.get((value, "")) if isinstance(value, Box) else value

    def contracted(self, dotted: str | None) -> str | None:
        """The name under which this function has a contract."""
        return self.contracts.canonical(dotted) if dotted and self.contracts.contracts_for(dotted) else None

    def has_methods(self, dotted: str) -> bool:
        """Whether this is a class, some method of which has a contract."""
        return dotted.rpartition(".")[2][:1].isupper() and dotted in self.contracts.owners

    def contract_of(self, callee: Value) -> str | None:
        """`contracted`, for a value."""
        found = self.contracted(getattr(callee, "dotted", None))
        return found or (self.contracted(operator_of(callee.node)) if isinstance(callee, Function) else None)

    def contract_written_by(self, callee: Value) -> str | None:
        """The name that a pack's function is the contract for, since a convention may call it."""
        if not isinstance(callee, Function) or callee.imported is None:
            return None
        real = callee.imported.get(callee.qualname)
        known = (each for name in self.contracts.names for each in self.contracts.contracts_for(name))
        near = (each for each in known if each.module == callee.imported["__name__"])
        return next((each.name for each in near if isinstance(each, Contract) and each.function is real), None)

    def function(self, node: Definition, source: Source, qualname: str, owner: Class | None = None) -> Function:
        return self.once(node, lambda: Function(node, source, qualname, owner.closure if owner else None, owner))

    def cls(self, node: ast.ClassDef, source: Source, qualname: str) -> Class:
        return self.once(node, lambda: Class(node, source, qualname))

    def top_level(self, source: Source, imported: dict[str, Any] | None = None) -> Function:
        body: Any = ast.FunctionDef("<module>", ast.arguments([], [], None, [], [], None, []), source.tree.body, [])
        return self.once(
            (source, "<module>", id(imported)), lambda: Function(body, source, "<module>", imported=imported)
        )

    def evaluate(
        self, node: ast.expr, source: Source, closure: Scope | None = None, imported: dict[str, Any] | None = None
    ) -> Value:
        """The value of an expression that belongs to no call, such as a default or a global's."""
        if isinstance(node, ast.Constant):
            return cast(Value, node.value)
        return self.interpret(node, self.top_level(source, imported), closure)

    def external(self, dotted: str) -> Value:
        return self.once(("external", dotted), lambda: _external(dotted))

    def imported(self, dotted: str, roots: tuple[Path, ...]) -> Value:
        top, *rest = dotted.split(".")
        if self.contracted(dotted):
            return self.external(dotted)
        value = self._module(top, roots) or self.external(top)
        for at, name in enumerate(rest, 1):
            if not isinstance(value, Module):
                return self.external(dotted)
            inner = self._module(f"{value.name}.{name}", roots) if at < len(rest) else None
            value = inner or self.member(value, name)
        return value

    def _module(self, dotted: str, roots: tuple[Path, ...]) -> Module | None:
        found = None if dotted.partition(".")[0] in NEVER_READ else self.index.find(dotted, roots)
        return Module(dotted, found if isinstance(found, Source) else None, roots) if found else None

    def member(self, module: Module, name: str) -> Value:
        dotted = f"{module.name}.{name}"
        if module.imported is not None:
            return (
                self.from_object(getattr(module.imported, name)) if hasattr(module.imported, name) else Opaque(dotted)
            )
        if self.contracted(dotted):
            return self.external(dotted)
        if inner := self._module(dotted, module.roots):
            return self._shadowing(module, inner, name) or inner
        value = self.global_name(module.source, name) if module.source else ABSENT
        return self.external(dotted) if value is ABSENT else value

    def _shadowing(self, package: Module, inner: Module, name: str) -> Value:
        """After `from .run import run`, the package's `run` is the function and no longer the module."""
        try:
            bindings = package.source.bindings.get(name, []) if package.source else []
        except SourceError:
            return None
        if inner.source is None or Import(f"{inner.name}.{name}") not in bindings:
            return None
        return self.member(inner, name)

    def lookup(self, function: Function, name: str) -> Value:
        """A name that is not local."""
        if function.imported is not None and name in function.imported:
            return self.from_object(function.imported[name])
        value = ABSENT if function.imported is not None else self.global_name(function.source, name)
        if value is ABSENT:
            return self.external(f"builtins.{name}" if hasattr(builtins, name) else f"{function.source.name}.{name}")
        return value

    def global_name(self, source: Source, name: str) -> Value:
        def make() -> Value:
            try:
                if name.isascii() and name not in source.text and not _STAR_IMPORT.search(source.text):
                    return ABSENT
                bindings = source.bindings.get(name, [])
                if name in source.reassigned:
                    return Opaque(name, t.OUTSIDE)
            except SourceError:
                return ABSENT
            if not bindings and not hasattr(builtins, name):
                for star in source.bindings.get("*", []):
                    assert isinstance(star, Import)
                    value = self.imported(star.dotted[:-1] + name, source.roots)
                    is_ours = star.dotted == "shapecheck.*" and name in _CONTRACT_WORDS
                    if is_ours or not (dotted := getattr(value, "dotted", None)) or self.contracted(dotted):
                        return value
            return self.bound(name, bindings, source, None) if bindings else ABSENT

        return self.once((source, name), make)

    def bound(self, name: str, bindings: list[ast.stmt | Import], source: Source, owner: Class | None) -> Value:
        """The value of a name in a module or class. With a fallback for a failed import, it is the import."""
        qualname = f"{owner.qualname}.{name}" if owner else name
        imports = [self.imported(binding.dotted, source.roots) for binding in bindings if isinstance(binding, Import)]
        if imports:
            return next((value for value in imports if self.contracted(getattr(value, "dotted", None))), imports[0])
        real = [
            b
            for b in bindings
            if not {"overload", "setter", "deleter"} & set(map(name_of, getattr(b, "decorator_list", ())))
        ]
        binding = real[0] if len(real) == 1 else None
        if isinstance(binding, Definition):
            return self.function(binding, source, qualname, owner)
        if isinstance(binding, ast.ClassDef):
            return self.cls(binding, source, qualname)
        if owner is not None and _ENUMS & set(self.ancestry(owner)[1]):
            number = getattr(getattr(binding, "value", None), "value", None)
            return number if type(number) is int and "IntEnum" in self.ancestry(owner)[1] else Named(qualname)
        if not isinstance(binding, ast.Assign | ast.AnnAssign) or (assigned := binding.value) is None:
            return Opaque(qualname, t.OUTSIDE)
        target = binding.targets[0] if isinstance(binding, ast.Assign) else binding.target
        value = self.once(binding, lambda: self.evaluate(assigned, source))
        if isinstance(target, ast.Tuple) and isinstance(value, tuple) and len(value) == len(target.elts):
            value = dict(zip(map(name_of, target.elts), value, strict=True)).get(name, Opaque(qualname))
        elif not isinstance(target, ast.Name):
            return Opaque(qualname)
        # Other code fills in placeholders and containers, unless capitals say that they are constant.
        if value is None or (isinstance(value, Box) and not (name.isupper() and self.shared.get((value, "")))):
            return Opaque(qualname, t.OUTSIDE)
        if isinstance(value, Box) and (value.kind == "iterator" or re.search(rf"\b{name}{_CHANGE}", source.text)):
            return Opaque(qualname, t.OUTSIDE)
        for field in list(value.written) if isinstance(value, Opaque) and value.cls is not None else ():
            held = self.shared.get((value, field))
            if held is None or isinstance(held, Box) or field in source.stored_attributes:
                self.shared[value, field] = Opaque(f"{qualname}.{field}", t.OUTSIDE)
        return value.view(values=None) if isinstance(value, Tensor) and not name.isupper() else value

    def ancestry(self, cls: Class) -> tuple[list[Class], list[str]]:
        """A class and its bases in the source, in order, and the names of the bases that are not."""
        if cls.ancestry is None:
            cls.ancestry = [cls], []
            known, foreign = [cls], []
            for node in cls.node.bases:
                base = self.evaluate(node.value if isinstance(node, ast.Subscript) else node, cls.source, cls.closure)
                inner, outer = self.ancestry(base) if isinstance(base, Class) else ([], [_last(base) or name_of(node)])
                known = [c for c in known if c is cls or c not in inner] + [c for c in inner if c is not cls]
                foreign += outer
            cls.ancestry = known, foreign
        return cls.ancestry

    def class_member(self, cls: Class, name: str, after: Class | None = None) -> Value:
        order = self.ancestry(cls)[0]
        for owner in order[order.index(after) + 1 :] if after in order else order:
            if name in owner.bindings:
                if name not in owner.members:
                    owner.members[name] = Opaque(name)
                    owner.members[name] = self.bound(name, owner.bindings[name], owner.source, owner)
                return cast(Value, owner.members[name])
        return ABSENT

    def from_object(self, thing: object) -> Value:
        """A real object of a pack, as a value."""
        if is_constant(thing) or isinstance(thing, Rule):
            return thing
        if isinstance(thing, tuple | frozenset | set | range):
            items = sorted(thing, key=repr) if isinstance(thing, set | frozenset) else thing
            return tuple(map(self.from_object, items))
        return self.once(("imported", id(thing)), lambda: self._from_object(thing))

    def _from_object(self, thing: Any) -> Value:
        if isinstance(thing, dict):
            self.shared[box := Box("dict"), ""] = {key: self.from_object(value) for key, value in thing.items()}
            return box
        if isinstance(thing, list):
            self.shared[box := Box("list"), ""] = tuple(map(self.from_object, thing))
            return box
        if isinstance(thing, ModuleType):
            is_own = thing.__name__.partition(".")[0] not in LIBRARIES
            return Module(thing.__name__, None, (), thing) if is_own else self.external(thing.__name__)
        if isinstance(thing, functools.partial):
            keywords = {name: self.from_object(value) for name, value in thing.keywords.items()}
            return Partial(self.from_object(thing.func), tuple(map(self.from_object, thing.args)), keywords)
        if type(thing).__name__ == "dtype":
            return dtypes.dtype_name(thing)
        if thing is require or thing is Rule:
            return self.external(f"shapecheck.{thing.__name__}")
        if not callable(thing) or not hasattr(thing, "__name__"):
            return Opaque("a constant of a pack")
        function = inspect.unwrap(thing)
        if isinstance(function, FunctionType) and not helper_of(thing) and not is_library(thing):
            source, code = self.index.source(Path(function.__code__.co_filename)), function.__code__
            names = function.__globals__ | closure_of(function) if code.co_freevars else function.__globals__
            with contextlib.suppress(SourceError):
                for qualname, node, _ in source.functions:
                    if node.name == code.co_name and first_line(node) == code.co_firstlineno:
                        return Function(node, source, qualname, imported=names)
        return self.external(f"{thing.__module__}.{thing.__name__}")


def _last(value: Value) -> str:
    return (getattr(value, "dotted", None) or "").rpartition(".")[2]


def is_pure(dotted: str) -> bool:
    """Whether what a library's function gives follows from its arguments."""
    return bool(_PURE.match(dotted))


def _external(dotted: str) -> Value:
    parent, _, name = dotted.rpartition(".")
    if parent in ("torch", "numpy") and dtypes.ALIASES.get(name, name) in dtypes.ITEMSIZE:
        return dtypes.ALIASES.get(name, name)
    if dotted in ("math.inf", "torch.inf", "numpy.inf"):
        return float("inf")
    if dotted == "typing.TYPE_CHECKING":
        return False
    if dotted == "numpy.newaxis":
        return None
    value = Opaque(dotted, frozenset() if is_pure(dotted) else t.OUTSIDE, dotted=dotted, is_input=True)
    owner = parent.rpartition(".")[2]
    if owner[:1].isupper() and not owner.isupper() and name[:1].isupper():  # Members of one class differ.
        value.number, value.never_none = t.code_of(Named(dotted)), True
    return value
