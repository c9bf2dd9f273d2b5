"""einops: rearrange, repeat, reduce and einsum."""

import functools
import re
import string

from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.models import geometry as g
from shapecheck.static.models import layers, memory, products, rules
from shapecheck.static.models.registry import function
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import Int
from shapecheck.static.symbolic.values import Box, Tensor, Value, unknown_dtype, unknown_layout

_REST = "..."
_AXIS = r"\.\.\.|\w+"
_SIDE = re.compile(rf"(\s*({_AXIS}|\((\s*({_AXIS}))*+\s*\)))*+\s*")


def _groups(side: str) -> list[list[str]]:
    """The names that make up each axis. A bare `...` stands for any number of axes."""
    if not _SIDE.fullmatch(side):
        raise Unmodelled
    return [[name for name in re.findall(_AXIS, part) if name != "1"] for part in re.findall(rf"\(.*?\)|{_AXIS}", side)]


def _stacked(m: Interpreter, given: Value) -> Tensor:
    return m.tensor(m.call_model("torch.stack", [given], {}) if isinstance(given, tuple | Box) else given)


def transformed(kind: str, m: Interpreter, tensor: Value, pattern: Value, /, **given: Value) -> Tensor:
    if not isinstance(pattern, str) or pattern.count("->") != 1:
        raise Unmodelled
    x, (before, after) = _stacked(m, tensor), pattern.split("->")
    left, right = _groups(before), _groups(after)
    sizes: dict[str, Int] = {name: m.integer(size) for name, size in given.items()}
    rest = left.index([_REST]) if [_REST] in left else None
    ours, theirs = ([name for group in side for name in group] for side in (left, right))
    is_valid = all(len(named := [n for n in side if not n.isdigit()]) == len(set(named)) for side in (ours, theirs))
    is_valid &= kind == "reduce" or all(name in theirs and not name.isdigit() for name in ours)
    is_valid &= all(name in ours or (kind == "repeat" and (name in sizes or name.isdigit())) for name in theirs)
    is_valid &= kind != "rearrange" or not any(name.isdigit() for name in theirs)
    is_valid &= all(name in ours or name in theirs for name in sizes)
    sizes |= {name: int(name) for name in (*ours, *theirs) if name.isdigit()}
    is_valid &= all(sum(name not in sizes for name in group) <= 1 for group in left)
    m.check(is_valid, rules.PATTERN, f"{{pattern}} is not a pattern that {kind} can follow", pattern=pattern)
    fits = t.equal(x.rank, len(left)) if rest is None else t.at_most(len(left) - 1, x.rank)
    m.check(fits, rules.PATTERN, "{tensor} does not have the axes of {pattern}", tensor=x, pattern=pattern)
    m.learn(fits)
    shape = g.shape_of(m, x)
    for at, group in enumerate(left):
        if at != rest:
            whole = g.size(shape, at if rest is None or at < rest else g.rank(shape) - len(left) + at)
            part, free = t.product(sizes[n] for n in group if n in sizes), [n for n in group if n not in sizes]
            if free and t.same(part, 0):
                raise Unmodelled
            text = f"an axis of {{size}} in {{tensor}} cannot be split as ({' '.join(group)}), given {{known}}"
            fits = t.equal(t.remainder(whole, part), 0) if free else t.equal(whole, part)
            m.check(fits, rules.PATTERN, text, tensor=x, size=whole, known=part)
            sizes |= {name: t.divide(whole, part) for name in free}
    others: g.Shape = () if rest is None else g.between(shape, rest, len(left) - rest - 1)
    dtype = unknown_dtype() if kind == "reduce" and g.category(x.dtype) != "float" else x.dtype
    shape = _result(right, bool(re.search(r"\([^)]*\.\.\.", after)), sizes, others)
    result = x.view(shape=shape, dtype=dtype, contiguous=unknown_layout(), values=None, epoch=m.epoch(x))
    return result if kind == "rearrange" else memory.allocated(m, result)


def _result(right: list[list[str]], merges_rest: bool, sizes: dict[str, Int], others: g.Shape) -> g.Shape:
    if [_REST] in right and not merges_rest:
        at = right.index([_REST])
        axes = [t.product(map(sizes.__getitem__, group)) for group in right if group != [_REST]]
        return g.spliced(g.spliced(others, g.rank(others), 0, axes[at:]), 0, 0, axes[:at])
    if not isinstance(others, tuple) and any(_REST in group for group in right):
        raise Unmodelled
    whole = sizes | {_REST: t.product(others) if isinstance(others, tuple) else 1}
    return tuple(t.product(map(whole.__getitem__, group)) for group in right)


def reduce(m: Interpreter, tensor: Value, pattern: Value, reduction: Value, **sizes: Value) -> Tensor:
    result = transformed("reduce", m, tensor, pattern, **sizes)
    return result if reduction in ("mean", "sum", "min", "max", "prod") else result.view(dtype=unknown_dtype())


function("einops.rearrange")(functools.partial(transformed, "rearrange"))
function("einops.repeat")(functools.partial(transformed, "repeat"))
function("einops.reduce")(reduce)
layers.delegating("einops.layers.torch.Rearrange", "einops.rearrange")
layers.delegating("einops.layers.torch.Reduce", "einops.reduce")


@function("einops.einsum")
def einsum(m: Interpreter, *given: Value) -> Tensor:
    if len(given) < 2 or not isinstance(pattern := given[-1], str) or "(" in pattern or "->" not in pattern:
        raise Unmodelled
    letters = dict(zip(dict.fromkeys(re.findall(r"\w+", pattern)), string.ascii_letters, strict=False))
    equation = re.sub(r"\w+", lambda found: letters.get(found[0], "?"), pattern)
    return products.summed(m, equation, given[:-1], {letter: f"{name} " for name, letter in letters.items()})
