"""Puts a failed condition into words, from the same expression that was checked."""

import ast
import contextlib
import enum
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shapecheck.core.base.expressions import evaluate, free_names, load
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.functions import MISSING, resolve, signature_of
from shapecheck.core.base.rules import Rule
from shapecheck.core.base.text import counted
from shapecheck.core.values.described import Device, is_array
from shapecheck.core.values.dtypes import DType, dtype_name
from shapecheck.core.values.helpers import Broken, helper_of
from shapecheck.core.values.reading import read
from shapecheck.core.values.reads import Reads
from shapecheck.core.values.unknown import Unknown, Unreadable

_SHOWN_ITEMS = 8
_MUST_BE: dict[type, str] = {
    ast.Eq: "not {}",
    ast.NotEq: "which it must not be",
    ast.Lt: "not below {}",
    ast.LtE: "above {}",
    ast.Gt: "not above {}",
    ast.GtE: "below {}",
    ast.In: "not one of {}",
    ast.NotIn: "which it must not be",
}
_FLIPPED: dict[type, type] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}

_MAX_BLAMED = 5


def show(value: Any, depth: int = 0) -> str:
    """A short form of a value. It never shows a tensor's contents, nor calls a stranger's `repr`."""
    if is_array(value):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    if isinstance(value, DType) or type(value).__name__ == "dtype" or type(value).__module__ == "numpy.dtypes":
        return dtype_name(value)
    if isinstance(value, Unknown | Device | enum.Enum | range) or type(value).__name__ in ("device", "SymInt"):
        return str(value)
    if value is None or isinstance(value, str | bytes | int):
        return reprlib.repr(value)
    if isinstance(value, numbers.Number) or type(value).__module__ == "numpy":
        return str(value)
    if isinstance(value, list | tuple | set | frozenset) and depth < 3:
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        if len(items) > _SHOWN_ITEMS:
            ends = [", ".join(show(item, depth + 1) for item in part) for part in (items[:4], items[-2:])]
            return f"[{ends[0]}, ..., {ends[1]}] ({len(items)} entries)"
        return f"[{', '.join(show(item, depth + 1) for item in items)}]"
    return f"<{type(value).__name__}>"


def finding(rule: Rule, clash: str, blamed: Iterable[str], arguments: Mapping[str, Any], condition: str) -> Finding:
    names = set(blamed)
    parameters = tuple(name for name in arguments if name in names)[:_MAX_BLAMED]
    values = tuple(f"{name} = {show(arguments[name])}" for name in parameters)
    message = "; ".join(part for part in (clash, rule.reason) if part)
    return Finding(rule.name, rule.level, message, parameters, condition, values, rule.hint)


@dataclass(frozen=True)
class Wording:
    """Words conditions over `namespace`.

    `reads` makes an expression safe to evaluate, `spell` rewrites it in the caller's terms, and
    `notes` says of a name where its value came from.
    """

    namespace: dict[str, Any]
    reads: Reads
    spell: Callable[[ast.expr], ast.expr] = lambda node: node
    notes: Mapping[str, str] = field(default_factory=dict)

    def clash(self, condition: ast.expr, error: BaseException | None = None) -> str:
        """The numbers that make `condition` false, or that make it raise `error`."""
        if error is not None:
            raised = f"{self.text(condition)} raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            return self._with_operands(raised, condition)
        try:
            return self._why(condition)
        except Exception:  # A condition with side effects need not fail the same way twice.
            return f"{self.text(condition)} is false"

    def text(self, node: ast.expr) -> str:
        return ast.unparse(self.spell(node))

    def value(self, node: ast.expr) -> Any:
        return evaluate(self.reads.used(node), self.namespace)

    def _held(self, node: ast.expr) -> Any:
        """The value of `node`, where a tensor need not be readable."""
        return evaluate(self.reads.passed(node), self.namespace)

    def _why(self, node: ast.expr) -> str:
        match node:
            case ast.BoolOp(op=ast.And(), values=parts):
                return self._why(next(part for part in parts if not self.value(part)))
            case ast.BoolOp(values=parts):
                return ", and ".join(dict.fromkeys(self._why(part) for part in parts))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return self._why(body if self.value(test) else orelse)
            case ast.Compare(left=left, ops=ops, comparators=rights):
                pairs = zip([left, *rights], ops, rights, strict=False)
                return self._compared(*next(p for p in pairs if not self.value(ast.Compare(p[0], [p[1]], [p[2]]))))
            case ast.Call(func=ast.Name(id="all"), args=[ast.GeneratorExp() | ast.ListComp() as loop]):
                return self._first_failure(loop)
            case ast.Call(func=ast.Attribute(value=ast.Compare(ops=[_]) as test, attr="all"), args=[], keywords=[]):
                return self._first_false_entry(test)
            case ast.Call() if isinstance(result := self.value(node), Broken):
                names = [self.text(a) if not self._is_constant(a) else "the rule" for a in self._arguments(node)]
                return result.text.format(*names)
            case ast.Name() | ast.Attribute():
                return self._state(node)
            case ast.UnaryOp(op=ast.Not(), operand=ast.Name() | ast.Attribute() as operand):
                return self._state(operand)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self._with_operands(f"{self.text(operand)} is true", operand)
        return self._with_operands(f"{self.text(node)} is false", node)

    def _arguments(self, call: ast.Call) -> Sequence[ast.expr]:
        """In the order of the parameters, even if some are given by keyword."""
        if not call.keywords:
            return call.args
        keywords = {keyword.arg or "": keyword.value for keyword in call.keywords}
        return signature_of(self._held(call.func)).bind(*call.args, **keywords).args

    def _compared(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> str:
        kind = type(op)
        if isinstance(op, ast.Is | ast.IsNot):
            return f"{self.text(left)} is {self._shown(left)}"
        if self._is_constant(left) and isinstance(op, ast.In | ast.NotIn):
            return f"{self._state(right)}, which {'lacks' if kind is ast.In else 'contains'} {self._shown(left)}"
        if self._is_constant(left):
            left, right, kind = right, left, _FLIPPED.get(kind, kind)
        if not self._is_constant(right):
            return f"{self._state(left)}, but {self._state(right)}"
        if kind is ast.Eq and isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod) and self.value(right) == 0:
            divisor = self.text(left.right) if self._is_constant(left.right) else self._named(left.right)
            return f"{self._state(left.left)}, not a multiple of {divisor}"
        return f"{self._state(left)}, {_MUST_BE[kind].format(show(self.value(right)))}"

    def _first_failure(self, loop: ast.GeneratorExp | ast.ListComp) -> str:
        names = [n.id for g in loop.generators for n in ast.walk(g.target) if isinstance(n, ast.Name)]
        row = ast.Tuple([loop.elt, *map(load, names)], ast.Load())
        rows = enumerate(self.value(ast.GeneratorExp(row, loop.generators)))
        index, (_, *items) = next((index, row) for index, row in rows if not row[0])
        inner = replace(self, namespace=self.namespace | dict(zip(names, items, strict=True)))
        counts_all = len(loop.generators) == 1 and not loop.generators[0].ifs
        place = f"at index {index} of {self.text(loop.generators[0].iter)}, " if counts_all else ""
        return place + inner._why(loop.elt)

    def _first_false_entry(self, test: ast.Compare) -> str:
        """For `(x >= 0).all()`."""
        import numpy as np

        mask = np.array(self.value(test).tolist())
        index = tuple(np.argwhere(~mask)[0].tolist())
        entries = []
        for side in (test.left, *test.comparators):
            if is_array(value := self.value(side)):
                entry = value[
                    tuple(
                        min(i, size - 1) for i, size in zip(index[mask.ndim - value.ndim :], value.shape, strict=True)
                    )
                ]
                entries.append(f"{self.text(side)} is {show(entry.item())}")
            elif not self._is_constant(side):
                entries.append(self._state(side))
        return f"{self.text(test)} is false at index {list(index)}, where {' and '.join(entries)}"

    def _is_constant(self, node: ast.expr) -> bool:
        """Whether `node` is made of literals and of globals in capitals."""
        node = self.spell(node)
        if isinstance(node, ast.Attribute) and resolve(node, self.namespace) is not MISSING:
            return node.attr.isupper()
        return all(name.isupper() and len(name) > 2 and name not in self.notes for name in free_names(node))

    def _named(self, node: ast.expr) -> str:
        return f"{self.text(node)} = {self._shown(node)}"

    def _shown(self, node: ast.expr) -> str:
        value = self._held(node)
        if is_array(value) and not value.shape:
            with contextlib.suppress(Unreadable):
                value = read(value).item()
        note = self.notes.get(node.id) if isinstance(node, ast.Name) else None
        return f"{show(value)} ({note})" if note else show(value)

    def _state(self, node: ast.expr) -> str:
        """`key has 8 rows`, `lengths ends at 5`, `a + b is 3 (a = 1, b = 2)`."""
        shown = self._shown(node)
        match node:
            case ast.Subscript(value=ast.Attribute(value=owner, attr="shape"), slice=ast.Name(id=axis)):
                if axis.endswith("_axis"):
                    return f"{self.text(owner)} has {counted(self.value(node), axis.removesuffix('_axis'))}"
            case ast.Call(func=func):
                if (helper := helper_of(resolve(func, self.namespace))) and helper.phrase:
                    return helper.phrase.format(*map(self.text, self._arguments(node)), value=shown.strip("'"))
        match self.spell(node):
            case ast.Subscript(value=ast.Attribute(value=owner, attr="shape"), slice=ast.Constant(value=0)):
                return f"{ast.unparse(owner)} has {counted(self.value(node), 'row')}"
            case ast.Subscript(value=ast.Name() | ast.Attribute() as owner, slice=index):
                if ast.unparse(index) == "-1" and not ast.unparse(owner).endswith(".shape"):
                    return f"{ast.unparse(owner)} ends at {shown}"
            case ast.Attribute(value=owner, attr="ndim"):
                return f"{ast.unparse(owner)} has {counted(self.value(node), 'axis', 'axes')}"
            case ast.Call(func=ast.Name(id="len"), args=[owner]):
                return f"{ast.unparse(owner)} has {counted(self.value(node), 'entry', 'entries')}"
        stated = f"{self.text(node)} is {shown}"
        return self._with_operands(stated, node) if isinstance(node, ast.BinOp) else stated

    def _with_operands(self, text: str, node: ast.expr) -> str:
        operands = []
        for leaf in _leaves(node):
            try:
                if not self._is_constant(leaf) and _is_data(self._held(leaf)):
                    operands.append(self._named(leaf))
            except Exception:
                operands += [self._named(load(n)) for n in free_names(leaf) if _is_data(self.namespace.get(n, len))]
        return f"{text} ({', '.join(dict.fromkeys(operands))})" if operands else text


def _is_data(value: object) -> bool:
    return isinstance(value, Unknown) or not callable(value)


def _leaves(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        return [leaf for argument in node.args for leaf in _leaves(argument)] or [node]
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.Compare | ast.UnaryOp | ast.Tuple):
        return [leaf for child in ast.iter_child_nodes(node) for leaf in _leaves(child)]
    return [node] if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) else []
