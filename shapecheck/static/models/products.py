"""Matrix products, einsum and scaled dot-product attention."""

from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.interpreter.operations import equal
from shapecheck.static.models import geometry as g
from shapecheck.static.models import memory, rules
from shapecheck.static.models.registry import function, operation
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import Int
from shapecheck.static.symbolic.values import Box, Tensor, Value, unknown_dtype, unknown_layout


def _known(m: Interpreter, *tensors: Tensor) -> list[tuple[Int, ...]]:
    if not all(isinstance(g.shape_of(m, x), tuple) for x in tensors):
        g.unknown_rank(m, rules.PRODUCT)
    return [g.dims(m, x) for x in tensors]


def result(m: Interpreter, x: Tensor, other: Tensor, shape: g.Shape) -> Tensor:
    if x.library == "numpy":
        return x.fresh(shape=shape, dtype=g.promoted(m, x.dtype, other.dtype, "numpy"), contiguous=unknown_layout())
    # A caller's autocast lets floating-point operands differ, so only a conflict of known dtypes is stated.
    if m.autocast:
        return x.fresh(shape=shape, dtype=unknown_dtype(), contiguous=unknown_layout())
    if isinstance(x.dtype, str) and isinstance(other.dtype, str):
        m.check(
            equal(m, x.dtype, other.dtype), rules.DTYPES, "{input} and {other} differ in dtype", input=x, other=other
        )
    contiguous = t.any_of(t.all_of(x.contiguous, other.contiguous), unknown_layout())
    return memory.allocated(m, x.fresh(shape=shape, contiguous=contiguous))


def contract(m: Interpreter, x: Tensor, y: Tensor, a: Int, b: Int) -> None:
    text = "{input} and {other} cannot be multiplied: the summed axes are {left} and {right}"
    m.check(t.equal(a, b), rules.PRODUCT, text, y.is_weight, input=x, other=y, left=a, right=b)


@operation("matmul", "torch numpy")
def matmul(m: Interpreter, x: Tensor, other: Value) -> Tensor:
    y = m.tensor(other)
    if not isinstance(shape := g.shape_of(m, x), tuple) and t.same(y.rank, 2):
        contract(m, x, y, x.size(-1), y.size(0))
        return result(m, x, y, g.spliced(shape, g.rank(shape) - 1, 1, [y.size(1)]))
    a, b = _known(m, x, y)
    m.check(bool(a and b), rules.AXIS, "{input} and {other} each need an axis", input=x, other=y)
    contract(m, x, y, a[-1], b[-2:][0])
    batch = g.broadcast(m, x, y, a[:-2], b[:-2])
    return result(m, x, y, (*batch, *a[-2:-1], *b[-1:][: len(b) - 1]))


def _register_plain(name: str, rank: int) -> None:
    @operation(name)
    def model(m: Interpreter, x: Tensor, mat2: Value) -> Tensor:
        y = m.tensor(mat2)
        ranks = t.all_of(t.equal(x.rank, rank), t.equal(y.rank, rank))
        m.check(ranks, rules.AXIS, f"{name} takes {rank} axes, not {{input}} and {{mat2}}", input=x, mat2=y)
        m.check(
            rank == 2 or t.equal(x.size(0), y.size(0)),
            rules.PRODUCT,
            "{input} and {mat2} differ in batch size",
            input=x,
            mat2=y,
        )
        contract(m, x, y, x.size(rank - 1), y.size(rank - 2))
        return result(m, x, y, (*map(x.size, range(rank - 1)), y.size(rank - 1)))


_register_plain("mm", 2)
_register_plain("bmm", 3)


@operation("outer")
def outer(m: Interpreter, x: Tensor, vec2: Value) -> Tensor:
    y = m.tensor(vec2)
    m.check(
        t.all_of(t.equal(x.rank, 1), t.equal(y.rank, 1)),
        rules.AXIS,
        "outer takes vectors, not {input} and {vec2}",
        input=x,
        vec2=y,
    )
    dtype = g.promoted(m, x.dtype, y.dtype, "torch")
    return memory.allocated(m, x.fresh(shape=(x.size(0), y.size(0)), dtype=dtype, contiguous=True))


@function("torch.einsum", "numpy.einsum")
def einsum(m: Interpreter, equation: Value, *operands: Value) -> Tensor:
    return summed(m, equation, operands, {})


def summed(m: Interpreter, equation: Value, operands: tuple[Value, ...], names: dict[str, str]) -> Tensor:
    """`names` has the user's word for each letter."""
    if not isinstance(equation, str) or not operands:
        raise Unmodelled
    tensors = [m.tensor(x) for x in (m.items(operands[0]) if isinstance(operands[0], tuple | Box) else operands)]
    inputs, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    if len(inputs.split(",")) != len(tensors) or not all(c.isalpha() or c in ".," for c in inputs + output):
        raise Unmodelled
    sizes: dict[str, Int] = {}
    batch: g.Sizes = ()
    for letters, x, shape in zip(inputs.split(","), tensors, _known(m, *tensors), strict=True):
        before, dots, after = letters.partition(".")
        fits = len(shape) >= len(before + after) if dots else len(shape) == len(letters)
        m.check(
            fits,
            rules.AXIS,
            "{operand} does not have the axes {equation}",
            operand=x,
            equation="".join(names.get(letter, letter) for letter in letters).replace(".", "...").strip(),
        )
        batch = g.broadcast(m, tensors[0], x, batch, shape[len(before) : len(shape) - len(after)])
        own: dict[str, Int] = {}
        for letter, size in zip(before + after, shape[: len(before)] + shape[len(shape) - len(after) :], strict=True):
            earlier = own.get(letter, sizes.get(letter, size))
            stretches = letter not in own and t.any_of(t.equal(size, 1), t.equal(earlier, 1))
            text = f"{names.get(letter, letter).strip()} is {{size}} in {{operand}}, but {{earlier}} before"
            m.check(
                t.any_of(t.equal(size, earlier), stretches), rules.PRODUCT, text, operand=x, size=size, earlier=earlier
            )
            own[letter], sizes[letter] = (
                size,
                earlier if t.same(size, 1) else t.pick(t.equal(earlier, 1), size, earlier),
            )
    if not arrow:
        output = "." + "".join(sorted(letter for letter in sizes if inputs.count(letter) == 1))
    if any(letter not in sizes for letter in output.replace(".", "")):
        raise Unmodelled
    shape = tuple(size for letter in output for size in (batch if letter == "." else [sizes[letter]]))
    dtype = tensors[0].dtype
    for x in tensors[1:]:
        dtype = g.promoted(m, dtype, x.dtype, x.library)
    return memory.allocated(m, tensors[0].fresh(shape=shape, dtype=dtype, contiguous=unknown_layout()))
