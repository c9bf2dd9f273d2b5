"""What a new tensor may cost."""

import re

from shapecheck.core.base.findings import Finding
from shapecheck.core.base.rules import MEMORY_BUDGET
from shapecheck.core.base.text import counted, show_bytes
from shapecheck.core.values.dtypes import ITEMSIZE
from shapecheck.static.interpreter.interpreter import Interpreter
from shapecheck.static.interpreter.records import Concrete
from shapecheck.static.models import geometry as g
from shapecheck.static.models import rules
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.solver import Model, parts_of
from shapecheck.static.symbolic.terms import Int, Tag
from shapecheck.static.symbolic.values import Tensor

LONG_CONTEXT = 131_072
_LENGTHS = re.compile(r"(?<![a-z])len(gth)?s?(?![a-z(])")


def _counts_tokens(size: Int) -> bool:
    """Whether a size grows with the sum or the maximum of some lengths, or with a token field."""
    parts = t.polynomial(size)
    atoms = [atom for factors, coefficient in parts.items() if coefficient > 0 for atom in factors]
    return any(atom.op == "var" and Tag.TOKENS in t.symbol_of(atom).tags for atom in atoms) or any(
        atom.op in ("branch", "ite") and all(_counts_tokens(side) or t.same(side, 0) for side in atom.args[1:])
        for atom in atoms
    )


def _may_be_a_mask(counts: list[t.Symbol], shape: tuple[Int, ...]) -> bool:
    """A mask is a sum by a maximum, the square of one maximum, or two maxima of lengths.

    Other maxima are rather a height and a width, or with 1 added the number of some ids.
    """
    if all(Tag.OF_RECORDS in count.tags and count.name == counts[0].name for count in counts):
        return False
    if any(count.name != "max" for count in counts):
        return True
    is_square = len(counts) == 1 and sum(isinstance(size, t.Term) and size.op == "var" for size in shape) > 1
    return is_square or all(any(_LENGTHS.search(each.name) for each in t.inputs([count])) for count in counts)


def allocated(m: Interpreter, x: Tensor, is_direct: bool = False) -> Tensor:
    """Holds a new tensor to the memory budget. One that is allocated directly must not grow quadratically."""
    if m.silent or m.in_contract is not None or not isinstance(x.shape, tuple) or x.device == "meta":
        return x
    item_size = min(ITEMSIZE[name] for name in g.options(x.dtype) or ["bool"])
    if m.memory_budget is not None:
        budget, needed = m.memory_budget, t.product(x.shape) * item_size

        def confirm(concrete: Concrete) -> Finding | None:
            text = f"a tensor of shape {list(concrete(x.shape))} needs at least {show_bytes(concrete(needed))}"
            text += f", but the budget is {show_bytes(budget)}"
            return (
                None
                if concrete(needed) <= budget
                else Finding(MEMORY_BUDGET.name, "error", text, ("size",), hint=MEMORY_BUDGET.hint)
            )

        m.oblige(
            MEMORY_BUDGET, t.at_most(needed, budget), {"size": x.shape}, confirm, only_always=True, counted=is_direct
        )
    if is_direct and sum(map(_counts_tokens, x.shape)) >= 2:
        tokens = [term for term in parts_of(x.shape) if term.op == "var" and Tag.TOKENS in t.symbol_of(term).tags]
        if not _may_be_a_mask(list(map(t.symbol_of, tokens)), x.shape):
            return x
        model = Model(dict.fromkeys(tokens, LONG_CONTEXT))
        shape = [max(model.value(size), LONG_CONTEXT if _counts_tokens(size) else 1) for size in x.shape]
        item_size = ITEMSIZE[x.dtype] if isinstance(x.dtype, str) else 2
        text = (
            f"two axes of this tensor grow with the number of tokens: at a context of {LONG_CONTEXT}, "
            f"{shape} takes {show_bytes(t.product(shape) * item_size)} at {counted(item_size, 'byte')} an element"  # type: ignore[arg-type]
        )
        finding = Finding(rules.QUADRATIC.name, "warning", text, ("size",), hint=rules.QUADRATIC.hint)
        m.records.warnings.append((m.sites(), finding, {"size": shape}))
    return x
