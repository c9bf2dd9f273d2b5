"""Works out from an expression where it may read a tensor's values, and guards those places."""

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from shapecheck.core.base.expressions import COMPREHENSIONS, bound_by, load, map_children
from shapecheck.core.values.described import is_instance
from shapecheck.core.values.reading import read, read_all

_METADATA = (
    "shape ndim dtype device layout itemsize nbytes requires_grad is_cuda is_cpu is_meta is_npu is_sparse "
    "size dim ndimension numel nelement stride strides storage_offset element_size is_contiguous "
    "is_floating_point is_complex is_pinned get_device data_ptr flags"
)
METADATA = frozenset(_METADATA.split())
_INSPECTORS = frozenset({"len", "isinstance", "type", "id", "hasattr", "callable"})
_TORCH_INSPECTORS = frozenset({"is_tensor", "is_floating_point", "is_complex", "numel"})
_ON_ANYTHING = frozenset({"int", "float", "bool", "abs", "round", "type", "range"})
_REDUCERS = frozenset({"int", "float", "bool", "str", "all", "any", "range", "min", "max", "sum", "abs"})

# What a guarded expression calls, by the names that it uses.
GUARDS = {"_sc_read": read, "_sc_read_all": read_all, "_sc_isinstance": is_instance}


@dataclass(frozen=True)
class Reads:
    """`is_plain` says that a name, or a `module.name`, never holds a tensor, nor anything with a tensor inside.

    `takes_tensors` says that a callee guards its own reads, and `gives_plain` that its result is plain.
    """

    is_plain: Callable[[str], bool]
    takes_tensors: Callable[[ast.expr], bool]
    gives_plain: Callable[[ast.expr], bool]

    def plain(self, node: ast.AST) -> bool:
        """Whether the value of `node` needs no guard, given that its operands have theirs."""
        match node:
            case ast.Name(id=name):
                return self.is_plain(name)
            case ast.Attribute(value=ast.Name(id=name), attr=attr):
                return attr in METADATA or (self.is_plain(name) and self.is_plain(f"{name}.{attr}"))
            case ast.Attribute(value=value, attr=attr):
                return attr in METADATA or (isinstance(value, ast.Attribute) and self.plain(value))
            case ast.Subscript(value=value) | ast.Starred(value=value):
                return self.plain(value)
            case ast.Call(func=ast.Name(id=name)) if name in _INSPECTORS or name in _REDUCERS:
                return True
            case ast.Call(func=func):
                return self.gives_plain(func) or (isinstance(func, ast.Attribute) and func.attr in METADATA)
            case ast.IfExp(body=body, orelse=orelse):
                return self.plain(body) and self.plain(orelse)
            case ast.BoolOp(values=items) | ast.Tuple(elts=items) | ast.List(elts=items):
                return all(map(self.plain, items))
            case ast.BinOp(left=left, right=right):
                return self.plain(left) and self.plain(right)
        return isinstance(node, ast.Constant | ast.Compare | ast.UnaryOp | ast.JoinedStr)

    def used(self, node: Any, guard: str = "_sc_read") -> Any:
        """`node` in a place that looks at its value."""
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load) or self.plain(node):
                return self.passed(node)
            is_new = [ast.Constant(True)] * isinstance(node, ast.Call)
            return ast.copy_location(ast.Call(load(guard), [self.passed(node), *is_new], []), node)
        if isinstance(node, ast.BoolOp | ast.IfExp | ast.Tuple | ast.List | ast.Starred | ast.keyword):
            return map_children(node, lambda child: self.used(child, guard))
        return self.passed(node)

    def passed(self, node: Any) -> Any:
        """`node` in a place that only hands its value on."""
        match node:
            case ast.Attribute(attr=attr) if attr in METADATA:
                return map_children(node, self.passed)
            case ast.Compare(ops=ops) if all(isinstance(op, ast.Is | ast.IsNot) for op in ops):
                return map_children(node, self.passed)
            case ast.Tuple() | ast.List() | ast.Dict() | ast.keyword():
                return map_children(node, self.passed)
            case ast.IfExp(test=test):
                return map_children(node, lambda child: self.used(child) if child is test else self.passed(child))
            case ast.Call():
                return self._call(node)
        if isinstance(node, (*COMPREHENSIONS, ast.Lambda)):
            own = bound_by(node)
            inner = Reads(lambda name: name not in own and self.is_plain(name), self.takes_tensors, self.gives_plain)
            return map_children(node, inner.used)
        return map_children(node, self.used) if node._fields else node

    def _call(self, node: ast.Call) -> Any:
        func = node.func
        name = func.id if isinstance(func, ast.Name) else None
        inspects = name in _INSPECTORS or (isinstance(func, ast.Attribute) and func.attr in _TORCH_INSPECTORS)
        argument = self.passed if inspects or self.takes_tensors(func) else lambda a: self.used(a, "_sc_read_all")
        call = map_children(node, lambda child: self.passed(child) if child is func else argument(child))
        if name == "isinstance":
            call.func = load("_sc_isinstance")
        return call

    def walks(self, tree: ast.AST, arrays: Collection[str] = ()) -> bool:
        """Whether `tree` indexes, measures or iterates what may be a list. `arrays` are known not to be.

        So may any method that it calls.
        """
        for node in ast.walk(tree):
            match node:
                case ast.Call(func=ast.Name(id="len"), args=[ast.Name(id=name)]) if name in arrays:
                    continue
                case ast.Call(func=ast.Name(id=name), args=[walked]) if name not in _ON_ANYTHING:
                    pass
                case ast.Call(func=ast.Attribute(value=walked, attr=attr)) if attr not in METADATA:
                    pass
                case ast.Subscript(value=walked) | ast.comprehension(iter=walked) | ast.Starred(value=walked):
                    pass
                case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[walked]):
                    if isinstance(walked, ast.Call):  # A global, such as a tuple of layouts.
                        continue
                case _:
                    continue
            if not self.plain(walked):
                return True
        return False
