"""Attributes, and instances of the classes in the source."""

import ast

from shapecheck.core.values import dtypes
from shapecheck.static.interpreter import declared_classes, effects
from shapecheck.static.interpreter.interpreter import Interpreter, Unmodelled
from shapecheck.static.interpreter.state import PathEnded
from shapecheck.static.source.index import Source
from shapecheck.static.source.syntax import decorators_of, name_of, statements, targets_of
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class, Function, Module
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Tag, Term
from shapecheck.static.symbolic.values import (
    ABSENT,
    Box,
    Method,
    Named,
    Opaque,
    Partial,
    Super,
    Tensor,
    Value,
    mentioned,
)

MODULE = "torch.nn.Module"
_KINDS = {
    "builtins.float": "float",
    "torch.Tensor": "torch",
    "numpy.ndarray": "numpy",
    "builtins.list": "list",
    "typing.List": "list",
}
_KINDS |= {"torch.dtype": "dtype", "torch.device": "device", "torch.LongTensor": "torch", "torch.IntTensor": "torch"}
PROPERTIES = frozenset({"shape", "ndim", "dtype", "device", "T", "mT", "data", "itemsize", "is_cuda", "is_cpu"})
# Only arrays have these, so using one on an unknown value shows that it is an array.
_TELLING = frozenset(
    "shape ndim dtype device size dim numel to cpu npu cuda view reshape contiguous is_contiguous tolist stride "
    "unsqueeze squeeze flatten transpose permute expand clone pin_memory numpy astype int long float half bfloat16 "
    "cumsum sum max min item copy_ repeat_interleave new_zeros new_empty new_ones new_full chunk detach".split()
)
_RECORD_BASES = frozenset({"NamedTuple", "BaseModel", "BaseSettings", "Struct", "PreTrainedConfig", "PretrainedConfig"})


def attribute(m: Interpreter, value: Value, name: str) -> Value:
    return m.each(value, lambda option: m.current(_attribute(m, option, name)))


def _attribute(m: Interpreter, value: Value, name: str) -> Value:
    if isinstance(value, Module):
        return m.globals.member(value, name)
    if isinstance(value, Opaque):
        if name in value.written and (held := m.get((value, name))) is not ABSENT:
            return m.each(held, lambda option: _unwritten(m, value, name) if option is ABSENT else option)
        return _unwritten(m, value, name)
    if isinstance(value, Tensor):
        return m.tensor_attribute(value, name)
    if isinstance(value, Class):
        return _bound(m, m.globals.class_member(value, name), None, value, name)
    if isinstance(value, Super):
        cls = value.instance if isinstance(value.instance, Class) else getattr(value.instance, "cls", None)
        member = m.globals.class_member(cls or value.after, name, value.after)
        return Method(value, name) if member is ABSENT else _bound(m, member, value.instance, cls, name)
    if value is None:
        raise PathEnded
    if isinstance(value, str) and name in ("itemsize", "type", "is_floating_point"):
        known = {
            "itemsize": dtypes.ITEMSIZE.get(value),
            "type": value.partition(":")[0],
            "is_floating_point": "float" in value,
        }
        return m.opaque() if known[name] is None else known[name]
    if type(value) is int and name == "value":  # A member of an IntEnum.
        return value
    if isinstance(value, Box | tuple | Seq | str | int | Term):
        return Method(value, name) if name not in PROPERTIES else m.opaque(value)
    return t.memo(("attribute", value, name), m.opaque) if isinstance(value, Named) else m.opaque()


def _unwritten(m: Interpreter, value: Opaque, name: str) -> Value:
    if name in value.children:
        return value.children[name]
    if value.dotted is not None:
        return m.globals.external(f"{value.dotted}.{name}")
    if value.instance_of and m.globals.contracted(f"{value.instance_of}.{name}"):
        return Partial(m.globals.external(f"{value.instance_of}.{name}"), (value,))
    if value.cls is None and (method := m.special(value, name)):
        return method
    if value.cls is not None:
        member = m.globals.class_member(value.cls, name)
        order = m.globals.ancestry(value.cls)[0]
        owner = next((cls for cls in order if name in cls.annotated), None)
        is_set = member is not ABSENT and not (type(member) is int and member == 0)  # Subclasses fill in a 0.
        if isinstance(member, Function | Class) or (is_set and _is_class_constant(m, value.cls, name)):
            return _bound(m, member, value, value.cls, name)
        if any(name in cls.made_on_demand and _starts_as_none(cls, name) for cls in order):
            return None  # The first call stands for all.
        if method := m.special(value, name):
            return method
        if owner is not None:
            value.children[name] = annotated(
                m, f"{value.name}.{name}", owner.annotated[name].annotation, owner.source, value.sources
            )
    elif value.kind in ("torch", "numpy") or (value.kind is None and name in _TELLING and not _is_own_object(m, value)):
        value.used_as_array = True
        return m.tensor_attribute(m.tensor(value), name)
    child = value.child(name, f"{value.name}.{name}")
    assert isinstance(child, Opaque)
    child.attribute_of = child.attribute_of or (value, name)
    if m.frames and m.in_contract is None and not (child.cls or child.instance_of) and child.item is None:
        declared_classes.give(child, declared_classes.of_attribute(m.globals, name, m.frames[-1].function.source))
    if name in ("device", "dtype") and child.kind is None:
        child.kind = name
    if name in m.globals.reach.token_fields and isinstance(child.number, Term):
        t.symbol_of(child.number).tags.add(Tag.TOKENS)
    return child


def _is_own_object(m: Interpreter, value: Opaque) -> bool:
    """Whether this is an attribute that its class fills with an object from the source, and so no tensor."""
    holder, name = value.attribute_of or (None, "")
    if holder is None or holder.cls is None:
        return False
    stated = [(kind, cls) for cls in m.globals.ancestry(holder.cls)[0] for kind in cls.held_kinds.get(name, ())]
    classes = filter(None, (annotated(m, name, kind, cls.source).cls for kind, cls in stated))
    return any({"Tensor", "Parameter", "ndarray"}.isdisjoint(m.globals.ancestry(cls)[1]) for cls in classes)


def _starts_as_none(cls: Class, name: str) -> bool:
    inits = [node for node in cls.bindings.get("__init__", ()) if isinstance(node, ast.FunctionDef)]
    stores = [s for init in inits for s in statements(init.body) if name in map(name_of, targets_of(s))]
    values = [getattr(store, "value", None) for store in stores]
    return bool(values) and all(isinstance(value, ast.Constant) and value.value is None for value in values)


def _is_class_constant(m: Interpreter, kind: Class, name: str) -> bool:
    """A decorator, or a base such as pydantic's, may turn an annotated value into a field's default."""
    order, foreign = m.globals.ancestry(kind)
    has_fields = not _RECORD_BASES.isdisjoint(foreign)
    is_field = any(name in cls.annotated and (has_fields or cls.decorators) for cls in order)
    assigns = any(f"self.{name} =" in cls.source.text or name in cls.source.stored_attributes for cls in order)
    return not is_field and not assigns


def _bound(m: Interpreter, member: Value, instance: Value, cls: Value, name: str) -> Value:
    if member is ABSENT:
        return t.memo(("member", cls, name), lambda: Opaque(name, t.OUTSIDE))
    if not isinstance(member, Function) or "staticmethod" in member.decorators:
        return member
    if "classmethod" in member.decorators:
        return Partial(member, (cls,))
    if instance is None or isinstance(instance, Class):
        return member
    if "property" in member.decorators or "cached_property" in member.decorators:
        return m.call(member, [instance], {})
    return Partial(member, (instance,))


def set_attribute(m: Interpreter, target: Value, name: str, value: Value) -> None:
    if isinstance(target, Tensor) and name in ("data", "shape", "dtype"):
        effects.reshaped(m, target)
    elif isinstance(target, Opaque) and name in ("data", "shape") and target.used_as_array:
        effects.resized(m, target)
    elif isinstance(target, Opaque) and (setter := _setter_of(m, target, name)):
        m.call(setter, [target, value], {})
    elif m.special(target, "__setattr__"):
        m.escape((target, value))
    elif isinstance(target, Opaque) and target.dotted is None:
        m.escape(target.may_be)
        target.written[name] = None
        m.put((target, name), value)
    elif isinstance(target, Class):
        target.members[name] = Opaque(f"{target.qualname}.{name}", mentioned(value))
    else:
        m.escape(value)


def _setter_of(m: Interpreter, owner: Opaque, name: str) -> Function | None:
    for cls in m.globals.ancestry(owner.cls)[0] if owner.cls else ():
        for node in cls.bindings.get(name, ()):
            if isinstance(node, ast.FunctionDef) and "setter" in decorators_of(node):
                return m.globals.function(node, cls.source, f"{cls.qualname}.{name}", cls)
    return None


def annotated(
    m: Interpreter, name: str, annotation: ast.expr | None, source: Source, sources: frozenset[t.Symbol] = frozenset()
) -> Opaque:
    """An unknown value. A plain annotation says which kind it is, but not that it is never None."""
    value = Opaque(name, sources)
    if annotation and (stated := declared_classes.stated_by(m.globals, annotation, source)):
        declared_classes.give(value, stated)
        return value
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str) and annotation.value.isidentifier():
        annotation = ast.Name(annotation.value, ast.Load())
    if isinstance(annotation, ast.BinOp) and isinstance(annotation.right, ast.Constant):
        return annotated(m, name, annotation.left, source, sources)
    if isinstance(annotation, ast.Subscript):
        inner = annotation.slice if name_of(annotation) == "Optional" else annotation.value
        return annotated(m, name, inner, source, sources)
    if isinstance(annotation, ast.Name | ast.Attribute):
        kind = m.globals.once(annotation, lambda: m.globals.evaluate(annotation, source))
        if isinstance(kind, Class) and not {"Enum", "IntEnum", "TypedDict", "Protocol"} & set(
            m.globals.ancestry(kind)[1]
        ):
            value.cls = kind
        dotted = getattr(kind, "dotted", None) or ""
        value.kind, value.is_int = _KINDS.get(dotted), dotted == "builtins.int"
        value.instance_of = MODULE if value.cls and is_module(m, value.cls) else None
    return value


def fields_of(m: Interpreter, cls: Class) -> dict[str, tuple[ast.AnnAssign, Class]] | None:
    """The fields of a dataclass or NamedTuple, in order."""
    order, foreign = m.globals.ancestry(cls)
    records = [c for c in reversed(order) if "dataclass" in c.decorators or "NamedTuple" in foreign]
    return {name: (node, c) for c in records for name, node in c.annotated.items()} if records else None


def instance_of(m: Interpreter, cls: Class | None, name: str, sources: frozenset[t.Symbol]) -> Opaque:
    base = MODULE if cls and is_module(m, cls) else None
    return Opaque(name, sources, cls=cls, never_none=True, instance_of=base)


def is_module(m: Interpreter, cls: Class) -> bool:
    return not {"Module", "PreTrainedModel", "LightningModule"}.isdisjoint(m.globals.ancestry(cls)[1])


def construct(m: Interpreter, cls: Class, args: list[Value], kwargs: dict[str, Value]) -> Value:
    foreign = set(m.globals.ancestry(cls)[1]) - {"ABC", "Generic", "object"}
    if foreign & {"Enum", "IntEnum", "TypedDict"} or m.globals.class_member(cls, "__new__") is not ABSENT:
        raise Unmodelled
    instance = instance_of(m, cls, cls.node.name, t.OUTSIDE if foreign else frozenset())
    init, fields = m.globals.class_member(cls, "__init__"), fields_of(m, cls)
    if isinstance(init, Function) and (fields is None or init.owner is cls):
        m.call(init, [instance, *args], kwargs)
        return instance
    if init is ABSENT and fields is None and not foreign:
        return instance
    if fields is None or len(args) > len(fields) or (args and foreign - {"NamedTuple"}):
        raise Unmodelled
    given = dict(zip(fields, args, strict=False)) | kwargs
    for name, (node, owner) in fields.items():
        if name not in given and node.value is not None and "**" not in given:
            default = node.value
            if isinstance(default, ast.Call) and name_of(default.func) == "field":
                default = next((k.value for k in default.keywords if k.arg == "default"), default)
            given[name] = m.globals.evaluate(default, owner.source)
    for name, value in given.items():
        set_attribute(m, instance, name, value)
    if "NamedTuple" in foreign and given.keys() == fields.keys():
        instance.fields = tuple(fields)
    if isinstance(after := m.globals.class_member(cls, "__post_init__"), Function):
        m.call(after, [instance], {})
    m.constructed(cls, instance)
    return instance
