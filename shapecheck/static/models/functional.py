"""`torch.nn.functional`: what layers compute. A size that the weights fix is no fault of an input that may have it."""

import functools

from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.models import geometry as g
from shapecheck.static.models import products, rules
from shapecheck.static.models.registry import function
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import Bool, Int
from shapecheck.static.symbolic.values import FLOATS, Box, Tensor, Value, one_of, unknown_layout

HOME = "torch.nn.functional"


def fits(m: Interpreter, condition: Bool, text: str, /, **values: Value) -> None:
    m.check(condition, rules.LAYER, text, only_always=True, **values)
    m.learn(condition)


def computed(m: Interpreter, x: Tensor, shape: g.Shape) -> Tensor:
    """A caller's autocast may choose the dtype."""
    return x.fresh(shape=shape, dtype=one_of("the dtype of a layer's result", FLOATS), contiguous=unknown_layout())


def with_rank(m: Interpreter, x: Tensor, low: int, high: int | None = None) -> g.Shape:
    wanted = f"at least {low}" if high is None else " or ".join(map(str, range(low, high + 1)))
    condition = t.all_of(t.at_most(low, x.rank), high is None or t.at_most(x.rank, high))
    m.check(condition, rules.AXIS, f"the layer takes {wanted} axes, not {{input}}", input=x)
    m.learn(condition)
    return g.shape_of(m, x)


def has_size(m: Interpreter, x: Tensor, axis: int, wanted: Int, what: str) -> None:
    m.assume(t.below(0, wanted))
    m.learn(t.below(0, wanted))
    text = f"the layer takes {{wanted}} {what}, but {{input}} has {{size}}"
    fits(m, t.equal(x.size(axis), wanted), text, input=x, size=x.size(axis), wanted=wanted)


def per_axis(m: Interpreter, value: Value, count: int) -> tuple[Int, ...]:
    if not isinstance(value, tuple | Box) and not t.is_int(value):  # One size, or one for each axis.
        raise Unmodelled
    found = tuple(map(m.integer, m.items(value))) if isinstance(value, tuple | Box) else (m.integer(value),)
    if len(found) not in (1, count):
        raise Unmodelled
    return found * (count // len(found))


@function(f"{HOME}.linear")
def linear(m: Interpreter, input: Value, weight: Value, bias: Value = None) -> Tensor:
    x, w = m.tensor(input), m.tensor(weight)
    if not t.same(w.rank, 2):
        g.unknown_rank(m, rules.PRODUCT)
        raise Unmodelled
    shape = with_rank(m, x, 1)
    m.assume(t.below(0, w.size(1)))
    m.learn(t.below(0, w.size(1)))
    products.contract(m, x, w, x.size(-1), w.size(1))
    shape = g.spliced(shape, g.rank(shape) - 1, 1, [w.size(0)])
    return computed(m, x, shape) if w.is_weight else products.result(m, x, w, shape)


@function(f"{HOME}.embedding")
def embedding(m: Interpreter, input: Value, weight: Value, *options: Value, **more: Value) -> Tensor:
    ids, table = m.tensor(input), m.tensor(weight)
    m.check(g.category(ids.dtype) in ("int", None), rules.DTYPES, "{input} does not hold indices", input=ids)
    shape = g.shape_of(m, ids)
    return table.fresh(shape=g.spliced(shape, g.rank(shape), 0, [table.size(-1)]), contiguous=True)


@function(f"{HOME}.layer_norm", f"{HOME}.rms_norm")
def layer_norm(m: Interpreter, input: Value, normalized_shape: Value, *others: Value, **options: Value) -> Tensor:
    x, sizes = m.tensor(input), m.items(normalized_shape)
    with_rank(m, x, len(sizes))
    for at, size in enumerate(sizes):
        has_size(m, x, at - len(sizes), m.integer(size), f"entries on axis {at - len(sizes)}")
    return computed(m, x, g.shape_of(m, x))


def _slid(m: Interpreter, x: Tensor, channels: Int | None, sizes: list[Int]) -> Tensor:
    fits(m, t.all_of(*[t.below(0, size) for size in sizes]), "{input} is smaller than the layer's kernel", input=x)
    shape, new = g.shape_of(m, x), [x.size(-len(sizes) - 1) if channels is None else channels, *sizes]
    return computed(m, x, g.spliced(shape, g.rank(shape) - len(new), len(new), new))


def convolve(
    count: int,
    m: Interpreter,
    input: Value,
    weight: Value,
    bias: Value = None,
    stride: Value = 1,
    padding: Value = 0,
    dilation: Value = 1,
    groups: Value = 1,
) -> Tensor:
    x, w = m.tensor(input), m.tensor(weight)
    with_rank(m, x, count + 1, count + 2)
    has_size(m, x, -count - 1, w.size(1) * m.integer(groups), "channels")
    sizes = [x.size(at - count) for at in range(count)]
    if padding != "same":
        steps, gaps, pads = (
            per_axis(m, each, count) for each in (stride, dilation, 0 if padding == "valid" else padding)
        )
        spans = [gap * (w.size(2 + at) - 1) + 1 for at, gap in enumerate(gaps)]
        sizes = [
            t.divide(n + 2 * pad - span, step) + 1 for n, pad, span, step in zip(sizes, pads, spans, steps, strict=True)
        ]
    return _slid(m, x, w.size(0), sizes)


def convolve_transposed(
    count: int,
    m: Interpreter,
    input: Value,
    weight: Value,
    bias: Value = None,
    stride: Value = 1,
    padding: Value = 0,
    output_padding: Value = 0,
    groups: Value = 1,
    dilation: Value = 1,
) -> Tensor:
    x, w = m.tensor(input), m.tensor(weight)
    with_rank(m, x, count + 1, count + 2)
    has_size(m, x, -count - 1, w.size(0), "channels")
    options = zip(*[per_axis(m, each, count) for each in (stride, padding, output_padding, dilation)], strict=True)
    sizes = [
        (x.size(at - count) - 1) * step - 2 * pad + gap * (w.size(2 + at) - 1) + extra + 1
        for at, (step, pad, extra, gap) in enumerate(options)
    ]
    return _slid(m, x, w.size(1) * m.integer(groups), sizes)


def pool(
    count: int, m: Interpreter, input: Value, kernel_size: Value, stride: Value = None, padding: Value = 0
) -> Tensor:
    with_rank(m, x := m.tensor(input), count + 1, count + 2)
    options = [per_axis(m, each, count) for each in (kernel_size, kernel_size if stride is None else stride, padding)]
    is_inside = t.all_of(*[t.at_most(2 * pad, size) for size, _, pad in zip(*options, strict=True)])
    fits(m, is_inside, "the padding {padding} is over half of the kernel", padding=padding)
    sizes = [
        t.divide(x.size(at - count) + 2 * pad - k, step) + 1
        for at, (k, step, pad) in enumerate(zip(*options, strict=True))
    ]
    return _slid(m, x, None, sizes)


def pool_to(count: int, m: Interpreter, input: Value, output_size: Value) -> Tensor:
    with_rank(m, x := m.tensor(input), count + 1, count + 2)
    if isinstance(output_size, tuple | Box) and None in m.items(output_size):
        raise Unmodelled
    return _slid(m, x, None, list(per_axis(m, output_size, count)))


def average_in_space(
    m: Interpreter, input: Value, kernel_size: Value, stride: Value = None, padding: Value = 0
) -> Tensor:
    """Unlike the other pools, it wants the kernel to fit without the padding."""
    pool(3, m, input, kernel_size)
    return pool(3, m, input, kernel_size, stride, padding)


for _count in (1, 2, 3):
    function(f"{HOME}.conv{_count}d")(functools.partial(convolve, _count))
    function(f"{HOME}.conv_transpose{_count}d")(functools.partial(convolve_transposed, _count))
    for _kind in ("max", "avg"):
        function(f"{HOME}.{_kind}_pool{_count}d")(functools.partial(pool, _count))
        function(f"{HOME}.adaptive_{_kind}_pool{_count}d")(functools.partial(pool_to, _count))
function(f"{HOME}.avg_pool3d")(average_in_space)


@function(f"{HOME}.glu")
def halved(m: Interpreter, input: Value, dim: Value = -1) -> Tensor:
    x = m.tensor(input)
    shape, axis = g.shape_of(m, x), g.axis_of(m, x, dim)
    fits(m, t.equal(t.remainder(g.size(shape, axis), 2), 0), "axis {dim} of {input} has no halves", input=x, dim=dim)
    return x.fresh(shape=g.spliced(shape, axis, 1, [t.divide(g.size(shape, axis), 2)]), contiguous=unknown_layout())


@function(f"{HOME}.one_hot")
def one_hot(m: Interpreter, tensor: Value, num_classes: Value) -> Tensor:
    x, count = m.tensor(tensor), m.integer(num_classes)
    if t.same(count, -1):
        raise Unmodelled
    return x.fresh(shape=(*g.dims(m, x), count), dtype="int64", contiguous=True)


@function(f"{HOME}.cross_entropy", f"{HOME}.nll_loss")
def class_loss(
    m: Interpreter,
    input: Value,
    target: Value,
    weight: Value = None,
    *,
    ignore_index: Value = None,
    reduction: Value = "mean",
    label_smoothing: Value = None,
) -> Tensor:
    x, labels = m.tensor(input), m.tensor(target)
    scores, given = g.dims(m, x), g.dims(m, labels)
    if len(scores) < 2 or reduction not in ("none", "mean", "sum"):
        raise Unmodelled
    rows = (scores[0], *scores[2:])
    options = {"int": [rows], "float": [scores]}.get(g.category(labels.dtype) or "", [rows, scores])
    alike = t.any_of(*[len(each) == len(given) and t.all_of(*map(t.equal, each, given)) for each in options])
    m.check(
        alike, rules.LAYER, "the classes are on axis 1 of {input}, so {target} does not fit", input=x, target=labels
    )
    return computed(m, x, rows if reduction == "none" else ())
