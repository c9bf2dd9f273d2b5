"""What is known about `self` in a method that is entered from outside."""

import ast
from collections.abc import Collection, Mapping
from typing import cast

from shapecheck.static.interpreter import objects
from shapecheck.static.interpreter.calls import default_of, run, unknown_arguments
from shapecheck.static.interpreter.interpreter import Exhausted, Interpreter
from shapecheck.static.interpreter.state import Assumption, PathEnded
from shapecheck.static.source.index import Source
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class, Function
from shapecheck.static.symbolic.values import ABSENT, Box, Choice, Opaque, Tensor, Value, options_of


def unknown_instance(
    m: Interpreter,
    cls: Class | None,
    known: Mapping[str, Value],
    constant: Collection[str] = (),
    by_default: bool = False,
) -> Opaque:
    """`self` at some time after construction. It has what only `__init__` assigns.

    `known` values are the constructor's arguments, and the attributes that a base from another package sets. Other
    arguments are unknown, or have their defaults.
    """
    instance = objects.instance_of(m, cls, "self", t.OUTSIDE)
    instance.is_input = bool(known)
    instance.children.update(known)
    if cls is not None:
        key = (cls, "self", by_default, *map(id, known.values()), *constant)
        if key not in m.globals.values:
            m.globals.values[key] = (*_initial_fields(m, cls, known, constant, by_default), known)
        fields, facts, _ = m.globals.values[key]
        instance.children.update(fields)
        m.assumed += facts
    return instance


def _initial_fields(
    outer: Interpreter, cls: Class, known: Mapping[str, Value], constant: Collection[str], by_default: bool
) -> tuple[dict[str, Value], list[Assumption]]:
    m = type(outer)(outer.globals)
    # A constructor branches on configuration, whose combinations engines restrict elsewhere.
    m.silent, m.limit, m.makes_paths, m.known = True, 8000, False, outer.known
    m.helper_budget = min(outer.helper_budget, 2000 if objects.is_module(m, cls) else 200)
    init = m.globals.class_member(cls, "__init__")
    instance = objects.instance_of(m, cls, "self", t.OUTSIDE)
    instance.is_input = True
    instance.children.update(known)
    if not isinstance(init, Function) or not init.positional:
        return {}, []
    bound = unknown_arguments(m, init) | (_defaults(m, init) if by_default else {})
    for name in init.positional[1:] if objects.is_module(m, cls) else ():
        if name not in init.default_nodes and isinstance(size := bound[name], Opaque) and size.cls is None:
            for symbol in t.symbols(size.number):
                symbol.tags.add(t.Tag.OF_LAYER)
    if keywords := init.node.args.kwarg:
        cast(Opaque, bound[keywords.arg]).children.update({(name,): value for name, value in known.items()})
    try:
        run(m, init, bound | {name: known[name] for name in bound if name in known} | {init.positional[0]: instance})
    except (PathEnded, Exhausted):
        return {}, []
    sources, fields = [c.source for c in m.globals.ancestry(cls)[0]], dict[str, Value]()
    for name in instance.written:
        value = m.get((instance, name))
        stores = [source.stored_attributes[name] for source in sources if name in source.stored_attributes]
        if value is None and stores and all(used and used <= set(constant) for used in stores):
            fields[name] = None  # The first call stands for all.
        elif not stores and (value := _constant(m, value, name, cls.source)) is not None:
            fields[name] = value
        elif name in known:
            fields[name] = Opaque(f"self.{name}", t.OUTSIDE)
    return fields, [((), part) for part in m.path]


def _defaults(m: Interpreter, init: Function) -> dict[str, Value]:
    """Also those of a dataclass that configures it, if each of its fields has one."""
    found = {name: default_of(m, init, name) for name in init.default_nodes}
    for parameter in init.parameters[1:]:
        cls = objects.annotated(m, parameter.arg, parameter.annotation, init.source).cls
        fields = objects.fields_of(m, cls) if cls and parameter.arg not in found else None
        if cls and fields and all(isinstance(node.value, ast.Constant) for node, _ in fields.values()):
            found[parameter.arg] = made = objects.instance_of(m, cls, parameter.arg, t.OUTSIDE)
            made.children = {name: getattr(node.value, "value", None) for name, (node, _) in fields.items()}
            if m.globals.class_member(cls, "__post_init__") is not ABSENT:
                del found[parameter.arg]
    return found


def has_defaults(m: Interpreter, cls: Class) -> bool:
    """Whether a layer's constructor has sizes of its own."""
    init = m.globals.class_member(cls, "__init__") if objects.is_module(m, cls) else None
    values = _defaults(m, init).values() if isinstance(init, Function) else ()
    return any(type(value) is int or (isinstance(value, Opaque) and value.cls) for value in values)


def make_lasting(m: Interpreter, value: Value, source: Source) -> None:
    """A layer, with all that it holds, keeps what its constructor has assigned and no other code does."""
    for layer in value if isinstance(value, tuple) else options_of(value):
        if isinstance(layer, Opaque) and (layer.instance_of or "").startswith(("torch.nn.", "einops.layers.")):
            classes = m.globals.ancestry(layer.cls)[0] if layer.cls else []
            sources = {source, *(cls.source for cls in classes)}
            written, layer.written = layer.written, {}
            for name in written:
                is_stored = any(name in each.stored_attributes for each in sources)
                held = None if is_stored else _constant(m, m.get((layer, name)), name, source)
                layer.children[name] = Opaque(f"{layer.name}.{name}") if held is None else held


def _constant(m: Interpreter, value: Value, name: str, source: Source) -> Value:
    """An attribute's value, unless it is a placeholder or a container that other code may fill in."""
    options = options_of(value)
    make_lasting(m, tuple(value.values()) if isinstance(value, dict) else value, source)
    for option in options:
        if isinstance(option, Opaque) and not option.instance_of:
            option.sources |= t.OUTSIDE  # Other code may have changed it.
    if isinstance(value, Tensor):
        return None if value.is_placeholder else value.fresh(name=f"self.{name}", is_weight=value.is_weight)
    if any(
        option is ABSENT or isinstance(option, Box) or (isinstance(option, Tensor) and option.values)
        for option in options
    ):
        return None
    if not isinstance(value, Choice) and (value is None or (isinstance(value, int | float | str) and not value)):
        return None
    return value
