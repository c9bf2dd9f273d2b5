"""Each model against the real operation: the same verdict, and the same shape, dtype and values."""

import ast
import random
import re

import numpy as np
import pytest
import torch

from shapecheck.core.values.dtypes import dtype_name
from shapecheck.static.assembly import FullGlobals
from shapecheck.static.interpreter.state import PathEnded
from shapecheck.static.models.registry import FUNCTIONS
from shapecheck.static.run import Worker
from shapecheck.static.symbolic import sequences, terms
from shapecheck.static.symbolic.solver import Solver
from shapecheck.static.symbolic.values import Choice, Opaque, Rows, Tensor, default_float
from shapecheck.static.verdicts.concrete import Concretiser, terms_of

# x, y and z are tensors, u and w integer vectors, and a and b their NumPy twins. d and e are axes, n and k sizes.
EXPRESSIONS = """
x[d] ; x[:, d] ; x[..., d] ; x[None, ..., :1] ; x[d:e] ; x[:, d::2] ; x[-k:] ; x[u % 1] ; x[x > 0].ndim ; u[d] ; u[1:]
u[:-1] ; x.copy_(y) ; x.narrow(d, 0, n) ; x.index_select(d, u * 0) ; x + y ; x * 2 ; x < y ; x / y ; u / 2 ; u - w
u * 2.0 ; x - u ; u // 2 ; x.add_(y) ; torch.maximum(u, w) ; u.clamp(max=1) ; torch.where(x > 0, x, y)
x.masked_fill(y > 0, 0) ; x.softmax(d) ; x.exp() ; x.view(n, -1) ; x.view(n, k) ; x.reshape(-1, k, 1)
x.transpose(d, e).view(-1) ; x.transpose(0, -1).view(n, -1) ; x.view_as(y) ; x[..., :1].view(-1) ; x.flatten(d, e)
x.flatten() ; x.unflatten(d, (n, -1)) ; x.transpose(d, e) ; x.permute(d, e) ; x.mT.mT.ndim if x.ndim > 1 else 0
x.permute(2, 0, 1).is_contiguous() ; x[:, :1].is_contiguous() ; x.squeeze(d) ; x.squeeze() ; x.unsqueeze(d) ; x.t()
x.size(d) ; x.expand(n, -1, k) ; x.expand_as(y) ; x.expand(n, k).is_contiguous() ; x.repeat(n, k)
x.repeat_interleave(n, dim=d) ; x.repeat_interleave(n) ; x.repeat_interleave(u, dim=d) ; torch.cat([x, y], d)
torch.cat([u, w]) ; torch.stack([x, y], dim=d) ; x.split(n, d) ; x.split([n, k], dim=d) ; x.chunk(n, d) ; x.unbind(d)
F.pad(x, (d, e)) ; F.pad(x, (0, 0, 1, n)) ; F.pad(u, (1, 0)) ; x @ y ; torch.matmul(x, y.transpose(0, -1))
torch.bmm(x, y) ; x.mm(y) ; torch.outer(u, x) ; F.linear(x, z[0]) ; x @ y.half() ; torch.einsum("ab,bc->ac", x, y)
torch.einsum("...a,...a->...", x, y) ; torch.einsum("aa", x) ; torch.einsum("abc,dbc", z, y) ; x.sum(d)
x.sum((0, -1), keepdim=True) if x.ndim > 1 else 0 ; u.sum() ; x.mean(dim=d, keepdim=True) ; x.amax(d) ; x.max(d).values
x.argmin(d) ; u.max() ; u.min().item() ; (x > 0).any(d) ; x.logsumexp(d) ; u.cumsum(0) ; x.cumsum(d)
u.int().cumsum(-1) ; u.diff() ; x.half() ; x.to(torch.int32) ; x.to("cpu", torch.bfloat16) ; x.type_as(u)
x.half() + y.bfloat16() ; u.int() + w ; u.tolist() ; torch.zeros(n, k) ; torch.ones((n,), dtype=torch.int32)
torch.full((n, k), 3) ; torch.empty(n - 2).shape ; torch.arange(d, 3) ; x.new_zeros(n, k) ; torch.zeros_like(u)
torch.tensor([n, k]) ; torch.tensor([[n], [k]]) ; torch.eye(n) ; torch.from_numpy(a)
torch.empty_strided((n, 2), (k, 1)).is_contiguous() ; sorted([n, k, n]) ; len(set([n, k, n])) ; len(str('auto')[:n])
F.scaled_dot_product_attention(z, x, x) ; F.scaled_dot_product_attention(z, z, z, y)
F.scaled_dot_product_attention(z, z[:1], z[:1], enable_gqa=True) ; np.cumsum(a) ; np.diff(a) ; np.concatenate([[0], a])
np.append(a, n) ; np.pad(a, (1, n)) ; a[:n] - b ; a.astype(np.int32) ; a.max() ; np.repeat(a, b) ; np.arange(n, k)
np.zeros((n, k)) ; a.reshape(n, -1) ; np.array([n, k]) ; a[::-1] ; np.minimum(a, 1) ; a.tolist()
x.as_strided((n, 1), (0, 0)) ; x.topk(n, d).indices.shape ; x.argsort(d).shape ; x.sort(d).values
x.gather(d, y.long() * 0).shape ; x.select(d, e) ; x.movedim(d, e) ; torch.addmm(x, y, z[0]) ; torch.baddbmm(x, z, y)
F.glu(x, d) ; F.one_hot(u, 5).shape ; F.layer_norm(x, (n,)) ; F.embedding(u * 0, z[0])
F.cross_entropy(z[0], u * 0).shape
nn.Linear(n, k)(x) ; nn.Embedding(5, k)(u) ; nn.LayerNorm([n])(x) ; nn.RMSNorm(n)(x)
nn.Conv1d(n, k, 2, padding=d % 2)(x) ; nn.Conv2d(n, 2, k, stride=2, padding=1)(z) ; nn.ConvTranspose1d(n, k, 3, 2)(z)
nn.MaxPool1d(n)(z) ; nn.AvgPool2d(n)(z) ; nn.AdaptiveAvgPool1d(n)(z) ; nn.BatchNorm1d(n)(z.repeat(2, 1, 1))
nn.GroupNorm(1, n)(z.repeat(1, 1, 2)) ; nn.Flatten()(x)
nn.Sequential(nn.Linear(n, 3), nn.GELU(), nn.Dropout(), nn.Linear(k, 2))(x) ; nn.ModuleList([nn.Linear(n, k)])[0](x)
nn.MultiheadAttention(n, 1, batch_first=True)(z, z, z)[0] ; nn.GRU(n, k)(z)[0]
nn.LSTM(n, k, 2, bidirectional=True)(z)[0] ; nn.TransformerEncoderLayer(n, 1, 4)(z) ; nn.Linear(n, k).weight
nn.Parameter(x) + y ; einops.rearrange(z, "a b c -> c (a b)") ; einops.rearrange(x, "... (h w) -> h ... w", h=n)
einops.reduce(x, "a b -> b", "sum") ; einops.repeat(x, "a ... -> a r ... 1", r=k)
einops.einsum(x, y, "a b, b c -> a c") ; einops.rearrange(x, "a 1 -> a") ; F.rms_norm(x, (n,)) ; nn.Identity()(x)
F.nll_loss(z[0], u * 0).shape ; nn.CrossEntropyLoss(reduction="none")(z[0], u * 0) ; nn.Softmax(d)(x) ; nn.GLU(d)(x)
nn.LogSoftmax(d)(x) ; nn.Unflatten(d, (n, -1))(x) ; nn.TransformerEncoder(nn.TransformerEncoderLayer(n, 1, 4), 2)(z)
nn.ParameterList([x, y])[1] ; nn.ModuleDict({"a": nn.Linear(n, k)})["a"](x) ; nn.Buffer(x)
nn.ParameterDict({"a": x})["a"] ; nn.Sequential(einops.layers.torch.Rearrange("a b c -> c (a b)"))(x)
nn.Sequential(einops.layers.torch.Reduce("a ... -> a", "max"))(x)
x.reshape(d - 1, -1) ; x.view(d, e - 1) ; x.unflatten(0, (d - 1, -1)) ; x.expand(d - 1, *x.shape)
nn.GLU()(x) ; nn.GRU(n, k, 2, batch_first=True)(x)[1]
"""
PLAIN_LAYERS = """ReLU ReLU6 LeakyReLU ELU SELU CELU SiLU Mish Sigmoid LogSigmoid Tanh Softplus Softsign Hardswish
Hardsigmoid Hardtanh Dropout1d Dropout2d Dropout3d AlphaDropout"""
# For each number of spatial axes. `s` has one or two axes more.
SPATIAL = """
nn.Conv#d(n, 2, k, stride=e % 2 + 1, padding=d % 3, dilation=n % 2 + 1)(s)
nn.Conv#d(2, 2, k, padding="same", groups=2)(s)
nn.ConvTranspose#d(n, 2, k, 2, d % 2, e % 2)(s) ; nn.MaxPool#d(k, n, d % 2)(s) ; nn.AvgPool#d(k, n, e % 2)(s)
nn.AdaptiveMaxPool#d(n)(s) ; nn.AdaptiveAvgPool#d(n)(s) ; nn.BatchNorm#d(n)(s) ; nn.BatchNorm#d(n, affine=False)(s)
F.conv#d(s, torch.ones(2, n, *[k] * #), stride=2) ; F.conv_transpose#d(s, torch.ones(n, 2, *[k] * #))
F.max_pool#d(s, k) ; F.avg_pool#d(s, k, n) ; F.adaptive_max_pool#d(s, n) ; F.adaptive_avg_pool#d(s, n)
"""
EXPRESSIONS += " ; ".join(f"nn.{name}()(x)" for name in PLAIN_LAYERS.split())
for count in (1, 2, 3):
    EXPRESSIONS += re.sub(r"\bs\b", f"s{count}", SPATIAL.replace("#", str(count)))
IMPORTS = "import einops, einops.layers.torch, torch, numpy as np, torch.nn as nn, torch.nn.functional as F"
WRITES = ["x[d] = y", "x[:n] = y", "x[..., :1] = y", "x[:, d] = 1.0", "u[1:] = w", "u[d] = n", "a[:n] = b"]


def draw(rng):
    def shape(rank=None):
        return [rng.choice([1, 2, 2, 3]) for _ in range(rank or rng.randint(1, 3))]

    x = shape()
    y = rng.choice([x, x, x[1:] or x, x[::-1], shape(), shape(len(x))])
    u, w = (torch.tensor([rng.randrange(4) for _ in range(rng.randint(1, 3))]) for _ in "uw")
    numbers = {name: rng.randint(-3, 2) for name in "de"} | {name: rng.randint(1, 4) for name in "nk"}
    arrays = {"a": u.numpy().copy(), "b": w.numpy().copy()}
    arrays |= {"x": torch.ones(x), "y": torch.ones(y), "z": torch.ones(shape(3)), "u": u, "w": w}
    for count in (1, 2, 3):
        channels = rng.choice([numbers["n"], 2])
        arrays[f"s{count}"] = torch.ones(*[2] * rng.randint(0, 1), channels, *(2 * size for size in shape(count)))
    return arrays | numbers


def facts(value, with_values=True):
    if isinstance(value, tuple | list):
        return [facts(item) for item in value]
    if not hasattr(value, "shape") or isinstance(value, np.generic):
        return value
    known = value.values if hasattr(value, "library") else value.tolist()
    is_index = dtype_name(value.dtype).startswith("int") and len(value.shape) <= 1
    return list(value.shape), dtype_name(value.dtype), known if is_index and with_values else None


class Interpreted:
    """Runs code on symbolic sizes, which are then held to the real ones."""

    def __init__(self, project, given, symbolic):
        terms.reset()
        checker = Worker([file := project.write("m.py", IMPORTS)])
        reach, contracts = checker.prepare()
        globals = FullGlobals(checker.index, reach, checker.settings, contracts)
        self.m = m = globals.start(globals.top_level(checker.index.source(file)))
        m.strict = True
        self.pins = [terms.equal(default_float().number, terms.code_of("float32"))]
        for name, value in given.items():
            if not isinstance(value, int):
                values = sequences.of(value.tolist()) if name in "uwab" else None
                shape = tuple(self.size(size) if symbolic and not values else size for size in value.shape)
                value = Tensor(
                    shape, dtype_name(value.dtype), "cpu", True, "numpy" if name in "ab" else "torch", values
                )
            m.put((m.scope, name), value)

    def size(self, size):
        variable = terms.variable("size", "admitted", low=1)
        self.pins.append(terms.equal(variable, size))
        return variable

    def outcome(self, write, expression):
        m, value = self.m, None
        try:
            m.execute(ast.parse(write).body)
            value = m.frozen(m.evaluate(ast.parse(expression, mode="eval").body))
        except PathEnded:
            value = PathEnded
        mentioned = [value.length] if isinstance(value, Rows) else terms_of(value, 5)[0]
        model = Solver().example(self.pins, mentioned, short=False, true_to_products=True)
        reached = [o for o in m.records.obligations if all(map(model.value, o.path))]
        if not all(model.value(o.condition) for o in reached):
            return "refused"
        if not all(model.value(condition) for path, condition in m.assumed if all(map(model.value, path))):
            return "outside the assumptions"
        while isinstance(value, Choice):
            value = value.yes if model.value(value.condition) else value.no
        if isinstance(value, Rows):
            value = tuple(value.at(index) for index in range(model.value(value.length)))
        if isinstance(value, Tensor):
            value = value.view(contiguous=True, epoch=value.epoch)  # A strided example may be given a longer axis.
        return "opaque" if value is PathEnded or isinstance(value, Opaque) else Concretiser(model)(value)


CASES = [("", text.strip()) for line in EXPRESSIONS.split("\n") for text in line.split(";") if text.strip()]
# A layer's dtype is left unknown, since `Module.to` may change it.
CASES = [("", f"({text}).shape" if re.match(r"nn\.|F\.\w*(conv|pool|norm)", text) else text) for _, text in CASES]
CASES += [(write, write[0]) for write in WRITES]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("write", "expression"), CASES)
def test_a_model_agrees_with_the_real_operation(project, write, expression):
    rng, compared = random.Random(write + expression), 0
    for attempt in range(9):
        given = draw(rng)
        ours = Interpreted(project, given, symbolic=attempt % 3 == 2).outcome(write, expression)
        exec(IMPORTS, scope := dict(given))
        shown = {name: facts(value) for name, value in given.items()}
        try:
            exec(write, scope)
            real = eval(expression, scope)
        except (RuntimeError, LookupError, ValueError, AssertionError):
            real = "refused"
        if isinstance(ours, str) and ours != "refused":
            continue
        compared += 1
        with_values = getattr(ours, "values", True) is not None
        assert facts(ours, with_values) == facts(real, with_values), shown
    assert compared >= 3


def test_each_layer_is_compared():
    names = [name for name in FUNCTIONS if re.fullmatch(r"(torch\.nn|einops\.layers\.torch)(\.functional)?\.\w+", name)]
    assert len(names) > 80
    assert [name for name in names if f".{name.rpartition('.')[2]}(" not in EXPRESSIONS] == []
