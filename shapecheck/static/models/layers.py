"""`torch.nn`: layers, their containers, parameters and buffers. A layer is an object that holds its own arguments."""

import functools
from collections.abc import Callable

from shapecheck.static.interpreter import containers, objects
from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.interpreter.objects import MODULE
from shapecheck.static.models import functional, registry, rules
from shapecheck.static.models import geometry as g
from shapecheck.static.models.functional import HOME, computed, fits, has_size, per_axis, with_rank
from shapecheck.static.models.registry import function
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import Int
from shapecheck.static.symbolic.values import FLOATS, Box, Opaque, Slice, Tensor, Value, one_of

_Model = Callable[..., Value]
_HELD = "its layers"


def _made(m: Interpreter, dotted: str, **fields: Value) -> Opaque:
    made = Opaque(dotted.rpartition(".")[2], t.OUTSIDE, "other", never_none=True, instance_of=dotted)
    for name, value in fields.items():
        objects.set_attribute(m, made, name, value)
    return made


def _weight(*shape: Int) -> Tensor:
    """`Module.to` may change its dtype and device."""
    dtype = t.memo("weights", lambda: one_of("the dtype of the weights", FLOATS, t.OUTSIDE))
    return Tensor(shape, dtype, Opaque("the device of the weights", t.OUTSIDE, "device"), True, is_weight=True)


def _layer(name: str, fields: Callable[..., dict[str, Value]], forward: _Model) -> None:
    """`fields` takes the constructor's arguments. `forward` takes a function that reads one, and then the inputs."""
    dotted = name if "." in name else f"torch.nn.{name}"

    def construct(m: Interpreter, *args: Value, device: Value = None, dtype: Value = None, **kwargs: Value) -> Value:
        return _made(m, dotted, **registry.call(m, fields, list(args), kwargs))

    def call(m: Interpreter, layer: Value, *args: Value, **kwargs: Value) -> Value:
        return registry.call(m, forward, [functools.partial(objects.attribute, m, layer), *args], kwargs)

    function(dotted)(construct)
    function(f"{dotted}.forward")(call)


def delegating(name: str, dotted: str) -> None:
    """A layer that passes its own arguments on to a function."""

    def forward(m: Interpreter, field: Callable[[str], Value], x: Value) -> Value:
        args, kwargs = field("its arguments"), field("its keywords")
        if not isinstance(args, tuple) or not isinstance(kwargs, dict):
            raise Unmodelled
        return m.call_model(dotted, [x, *args], kwargs)

    _layer(name, lambda m, *args, **kwargs: {"its arguments": args, "its keywords": kwargs}, forward)


def _linear(m: Interpreter, in_features: Value, out_features: Value, bias: Value = True) -> dict[str, Value]:
    inputs, outputs = m.integer(in_features), m.integer(out_features)
    own: dict[str, Value] = {"bias": _weight(outputs)} if bias is True else {}
    return own | {"weight": _weight(outputs, inputs), "in_features": inputs, "out_features": outputs}


def _embedding(
    m: Interpreter, num_embeddings: Value, embedding_dim: Value, *more: Value, **options: Value
) -> dict[str, Value]:
    rows, width = m.integer(num_embeddings), m.integer(embedding_dim)
    return {"weight": _weight(rows, width), "num_embeddings": rows, "embedding_dim": width}


def _norm(m: Interpreter, normalized_shape: Value, *more: Value, **options: Value) -> dict[str, Value]:
    sizes = m.items(normalized_shape) if isinstance(normalized_shape, tuple | Box) else (normalized_shape,)
    return {"normalized_shape": sizes}


def _normalised(m: Interpreter, field: Callable[[str], Value], input: Value) -> Value:
    """An unknown size may be a whole shape."""
    if not all(t.is_int(size) or getattr(size, "is_int", False) for size in m.items(field("normalized_shape"))):
        return computed(m, m.tensor(input), g.shape_of(m, m.tensor(input)))
    return functional.layer_norm(m, input, field("normalized_shape"))


def _by_channel(
    ranks: tuple[int, int | None], name: str, m: Interpreter, field: Callable[[str], Value], input: Value
) -> Value:
    shape = with_rank(m, x := m.tensor(input), *ranks)
    if field("its sizes count") is True:
        has_size(m, x, 1, m.integer(field(name)), "channels")
    return computed(m, x, shape)


_layer("Linear", _linear, lambda m, field, input: m.call_model(f"{HOME}.linear", [input, field("weight")], {}))
_layer("Embedding", _embedding, lambda m, field, input: m.call_model(f"{HOME}.embedding", [input, field("weight")], {}))
_layer("LayerNorm", _norm, _normalised)
_layer("RMSNorm", _norm, _normalised)
_layer("Identity", lambda m, *args, **kwargs: {}, lambda m, field, input: input)
_layer(
    "GroupNorm",
    lambda m, num_groups, num_channels, eps=None, affine=True: {
        "num_channels": num_channels,
        "its sizes count": affine,
    },
    functools.partial(_by_channel, (2, None), "num_channels"),
)


def _register_spatial(count: int) -> None:
    def sizes(transposed: bool, m: Interpreter, given: dict[str, Value], **fields: Value) -> dict[str, Value]:
        inputs, outputs, groups = (m.integer(given[name]) for name in ("in_channels", "out_channels", "groups"))
        first, second = (inputs, outputs) if transposed else (outputs, inputs)
        if t.same(groups, 0):
            raise Unmodelled
        kernel = per_axis(m, given["kernel_size"], count)
        return given | fields | {"weight": _weight(first, t.divide(second, groups), *kernel), "kernel_size": kernel}

    def plain(
        m: Interpreter,
        in_channels: Value,
        out_channels: Value,
        kernel_size: Value,
        stride: Value = 1,
        padding: Value = 0,
        dilation: Value = 1,
        groups: Value = 1,
        bias: Value = True,
        padding_mode: Value = "zeros",
    ) -> dict[str, Value]:
        given = {"in_channels": in_channels, "out_channels": out_channels, "groups": groups, "kernel_size": kernel_size}
        return sizes(
            False, m, given, options=(None, *(_repeated(m, v, count) for v in (stride, padding, dilation)), groups)
        )

    def transposed(
        m: Interpreter,
        in_channels: Value,
        out_channels: Value,
        kernel_size: Value,
        stride: Value = 1,
        padding: Value = 0,
        output_padding: Value = 0,
        groups: Value = 1,
        bias: Value = True,
        dilation: Value = 1,
    ) -> dict[str, Value]:
        given = {"in_channels": in_channels, "out_channels": out_channels, "groups": groups, "kernel_size": kernel_size}
        steps, pads, extras, gaps = (_repeated(m, v, count) for v in (stride, padding, output_padding, dilation))
        return sizes(True, m, given, options=(None, steps, pads, extras, groups, gaps))

    def forward(name: str, m: Interpreter, field: Callable[[str], Value], input: Value) -> Value:
        return m.call_model(f"{HOME}.{name}{count}d", [input, field("weight"), *m.items(field("options"))], {})

    _layer(f"Conv{count}d", plain, functools.partial(forward, "conv"))
    _layer(f"ConvTranspose{count}d", transposed, functools.partial(forward, "conv_transpose"))
    _layer(
        f"BatchNorm{count}d",
        lambda m, num_features, eps=None, momentum=None, affine=True: {
            "num_features": num_features,
            "its sizes count": True,
        },
        functools.partial(_by_channel, (2 if count == 1 else count + 2, count + 2), "num_features"),
    )
    for kind in ("Max", "Avg"):
        delegating(f"{kind}Pool{count}d", f"{HOME}.{kind.lower()}_pool{count}d")
        delegating(f"Adaptive{kind}Pool{count}d", f"{HOME}.adaptive_{kind.lower()}_pool{count}d")


def _repeated(m: Interpreter, value: Value, count: int) -> Value:
    return value if isinstance(value, str) else per_axis(m, value, count)


for _count in (1, 2, 3):
    _register_spatial(_count)
for _name in (
    "ReLU ReLU6 LeakyReLU ELU SELU CELU GELU SiLU Mish Sigmoid LogSigmoid Tanh Softplus Softsign Hardswish Hardsigmoid "
    "Hardtanh Dropout Dropout2d Dropout3d AlphaDropout"
).split():
    _layer(_name, lambda m, *args, **kwargs: {}, lambda m, field, input: m.call_model("torch.relu", [input], {}))
_layer(
    "Dropout1d",
    lambda m, *args, **kwargs: {},
    lambda m, field, input: computed(m, x := m.tensor(input), with_rank(m, x, 2, 3)),
)
for _name, _function in {
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "GLU": "glu",
    "Unflatten": "unflatten",
}.items():
    delegating(_name, f"{HOME}.{_function}")
_layer(
    "Flatten",
    lambda m, start_dim=1, end_dim=-1: {"start_dim": start_dim, "end_dim": end_dim},
    lambda m, field, input: m.call_model("torch.flatten", [input, field("start_dim"), field("end_dim")], {}),
)
_layer(
    "CrossEntropyLoss",
    lambda m, weight=None, *, reduction="mean", ignore_index=None, label_smoothing=None: {"reduction": reduction},
    lambda m, field, input, target: functional.class_loss(m, input, target, reduction=field("reduction")),
)


def _attention(
    m: Interpreter,
    embed_dim: Value,
    num_heads: Value,
    dropout: Value = None,
    bias: Value = None,
    *,
    kdim: Value = None,
    vdim: Value = None,
    batch_first: Value = False,
) -> dict[str, Value]:
    width, heads = m.integer(embed_dim), m.integer(num_heads)
    fits(m, t.equal(t.remainder(width, heads), 0), "{heads} heads do not divide {width}", heads=heads, width=width)
    widths = tuple(width if given is None else m.integer(given) for given in (None, kdim, vdim))
    return {"embed_dim": width, "num_heads": heads, "its widths": widths, "its layout": (batch_first,)}


def _attend(
    m: Interpreter,
    field: Callable[[str], Value],
    query: Value,
    key: Value,
    value: Value,
    *masks: Value,
    **options: Value,
) -> Value:
    (batch_first,), inputs = m.items(field("its layout")), list(map(m.tensor, (query, key, value)))
    for x, width in zip(inputs, m.items(field("its widths")), strict=True):
        with_rank(m, x, 2, 3)
        has_size(m, x, -1, m.integer(width), "features")
    q, k, v = (g.dims(m, x) for x in inputs)
    if not isinstance(batch_first, bool):
        raise Unmodelled
    is_alike = len(q) == len(k) == len(v) and t.all_of(*map(t.equal, k[:-1], v[:-1]))
    is_alike = t.all_of(is_alike, len(q) == 2 or t.equal(q[1 - batch_first], k[1 - batch_first]))
    m.check(
        is_alike, rules.LAYER, "{query}, {key} and {value} differ in batch or length", query=query, key=key, value=value
    )
    return computed(m, inputs[0], q), m.opaque(*inputs)


def _encode(m: Interpreter, field: Callable[[str], Value], src: Value, *masks: Value, **options: Value) -> Value:
    shape = with_rank(m, x := m.tensor(src), 2, 3)
    has_size(m, x, -1, m.integer(field("its width")), "features")
    return computed(m, x, shape)


def _recurrent(
    m: Interpreter,
    input_size: Value,
    hidden_size: Value,
    num_layers: Value = 1,
    *,
    bias: Value = True,
    batch_first: Value = False,
    dropout: Value = None,
    bidirectional: Value = False,
) -> dict[str, Value]:
    layout = (m.integer(num_layers), m.integer(m.truth(bidirectional)) + 1, batch_first)
    return {"input_size": input_size, "hidden_size": hidden_size, "its layout": layout}


def _recur(has_cell: bool, m: Interpreter, field: Callable[[str], Value], input: Value, hx: Value = None) -> Value:
    if not isinstance(input, Tensor):  # It may be a packed sequence.
        raise Unmodelled
    (layers, ways, batch_first), width = m.items(field("its layout")), m.integer(field("hidden_size"))
    with_rank(m, input, 2, 3)
    has_size(m, input, -1, m.integer(field("input_size")), "features")
    if not isinstance(batch_first, bool):
        raise Unmodelled
    *rows, _ = g.dims(m, input)
    state = (m.integer(layers) * m.integer(ways), *([rows[1 - batch_first]] if rows[1:] else []), width)
    last = (computed(m, input, state), computed(m, input, state)) if has_cell else computed(m, input, state)
    return computed(m, input, (*rows, width * m.integer(ways))), last


_layer("MultiheadAttention", _attention, _attend)
_layer("TransformerEncoderLayer", lambda m, d_model, *args, **kwargs: {"its width": d_model}, _encode)
_layer(
    "TransformerEncoder",
    lambda m, encoder_layer, *args, **kwargs: {"its width": objects.attribute(m, encoder_layer, "its width")},
    _encode,
)
_layer("LSTM", _recurrent, functools.partial(_recur, True))
_layer("GRU", _recurrent, functools.partial(_recur, False))


def _held(m: Interpreter, container: Value) -> Value:
    return objects.attribute(m, container, _HELD)


def _in_turn(m: Interpreter, field: Callable[[str], Value], input: Value) -> Value:
    for layer in m.items(field(_HELD)):
        input = m.call(layer, [input], {})
    return input


def _listed(m: Interpreter, modules: Value = None) -> dict[str, Value]:
    """Of a list that a loop of unknown length has made, the layer of one round stands for each."""
    held = () if modules is None else containers.iterated(m, modules)
    if isinstance(held, Opaque) and len(held.may_be) == 1 and getattr(held.may_be[0], "instance_of", None):
        held = Opaque(held.name, held.sources, "list", never_none=True, like=held.like, item=held.may_be[0])
    return {_HELD: held}


def _item(m: Interpreter, container: Opaque, index: Value) -> Value:
    found = containers.subscript(m, _held(m, container), index)
    return _made(m, str(container.instance_of), **{_HELD: found}) if isinstance(index, Slice) else found


def _append(m: Interpreter, container: Value, module: Value) -> Value:
    objects.set_attribute(m, container, _HELD, (*m.items(_held(m, container)), module))
    return container


_layer("Sequential", lambda m, *layers: {_HELD: layers}, _in_turn)
for _name in ("ModuleList", "ParameterList", "ModuleDict", "ParameterDict"):
    function(f"torch.nn.{_name}")(
        lambda m, modules=None, _name=_name: _made(m, f"torch.nn.{_name}", **_listed(m, modules))
    )
for _name in ("Sequential", "ModuleList", "ParameterList", "ModuleDict", "ParameterDict"):
    function(f"torch.nn.{_name}.__getitem__")(_item)
    function(f"torch.nn.{_name}.__iter__")(_held)
    function(f"torch.nn.{_name}.__len__")(lambda m, container: m.length(_held(m, container)))
    function(f"torch.nn.{_name}.append")(_append)


@function("torch.nn.Parameter", "torch.nn.parameter.Parameter", "torch.nn.Buffer")
def parameter(m: Interpreter, data: Value, requires_grad: Value = None, *, persistent: Value = None) -> Tensor:
    x, like = m.tensor(data), _weight()
    return x.view(dtype=like.dtype if g.category(x.dtype) == "float" else x.dtype, device=like.device, is_weight=True)


@function(f"{MODULE}.register_buffer", f"{MODULE}.register_parameter", f"{MODULE}.add_module")
def register(m: Interpreter, module: Value, name: Value, tensor: Value, persistent: Value = None) -> None:
    if not isinstance(name, str):
        raise Unmodelled
    objects.set_attribute(m, module, name, parameter(m, tensor) if isinstance(tensor, Tensor) else tensor)


for _name in "to type float half bfloat16 double cpu cuda npu train eval requires_grad_".split():
    function(f"{MODULE}.{_name}")(lambda m, module, *args, **kwargs: module)
for _name in "parameters named_parameters buffers state_dict load_state_dict zero_grad".split():
    function(f"{MODULE}.{_name}")(lambda m, module, *args, **kwargs: m.opaque(module))
