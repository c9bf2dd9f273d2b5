"""What the interpreter computes with.

Constants are themselves, and a dtype or a device is its name. Integers and conditions are terms. Tuples are
tuples of values. The classes here are the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import EllipsisType
from types import SimpleNamespace as Namespace
from typing import Any, TypeAlias, TypeGuard, TypeVar

from shapecheck.core.base.rules import Rule
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class, Function, Module
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Bool, Int, Symbol, Tag, Term

MAX_ALTERNATIVES = 16
FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Named:
    """A constant that equals only itself, such as a member of an enumeration."""

    name: str


ABSENT = Named("absent")
Constant = EllipsisType | int | float | str | bytes | Named | None


@dataclass(frozen=True)
class Ratio:
    """The quotient of two integers, until it is rounded."""

    top: Int
    bottom: Int


@dataclass(eq=False, repr=False)
class Opaque:
    """An object about which little is known. Each use of it gives the same unknown answer.

    `kind` is "torch", "numpy", "list", "float", "dtype", "device", "iterator" or "setting" if that much is known, `cls`
    its class in the source, and `dotted` its name if it comes from a package that is not read. `children` are the
    attributes and items that have been asked for, and `written` the attributes that the state holds.
    """

    name: str
    sources: frozenset[Symbol] = frozenset()
    kind: str | None = None
    cls: Class | None = None
    never_none: bool = False
    is_input: bool = False
    like: Callable[[], Tensor] | None = None  # Makes `array`.
    dotted: str | None = None
    instance_of: str | None = None  # The dotted name of a class whose methods have contracts or models.
    call: object = None  # The callee and the arguments that gave it.
    attribute_of: tuple[Opaque, str] | None = None
    fields: tuple[str, ...] = ()  # Those of a named tuple.
    options: tuple[str, ...] = ()  # The dtypes that it may be.
    item: Value = None  # What it has under every key.
    ratio: Ratio | None = None  # Its value if the operands of its division are integers.
    from_records: bool = False  # A list of parts of records, as `[h for h, w in sizes]` is.
    is_int: bool = False  # As its annotation says.
    is_shared: bool = False  # It stands for each item of a list.
    members: Value = None  # What is in it, if it is a set.
    may_be: tuple[Value, ...] = ()  # Known values that a change to this one may change.

    def __post_init__(self) -> None:
        self.name, self.used_as_array = self.name[-120:], self.kind in ("torch", "numpy")
        self.children: dict[Any, Value] = {}
        self.written: dict[str, None] = {}

    @functools.cached_property
    def number(self) -> Int:
        """Its value if it is an integer, and otherwise something that tells it from other objects."""
        return t.variable(self.name, sources=self.sources)

    @functools.cached_property
    def array(self) -> Tensor:
        """What it is if it is a tensor, an array or a list."""
        if self.like is not None:
            return self.like()
        return unknown_tensor(self.name, self.kind if self.kind in ("torch", "numpy") else None, self.sources)

    def child(self, key: object, name: str) -> Value:
        if key not in self.children:
            self.children[key] = Opaque(name, self.sources, may_be=self.may_be)
        return self.children[key]

    def __repr__(self) -> str:
        return f"<{self.name}>"


def is_float(value: Value) -> bool:
    return isinstance(value, float | Ratio) or (isinstance(value, Opaque) and value.kind == "float")


def number(value: Int, name: str = "a number", is_int: bool = False) -> Opaque:
    """Something with this value if it is an integer, which may also be a float or a tensor."""
    result = Opaque(name, mentioned(value), never_none=True, is_int=is_int)
    result.number = value
    return result


class Epoch:
    """Stands for what a storage holds between two writes."""


@dataclass(eq=False)
class Tensor:
    """`library` is None for a slice of an unknown sequence. A 0-d or 1-D integer tensor may have `values`.

    They hold until something writes to `storage`, after which the state has another `epoch` for it. Two tensors may be
    one object if they share a part of their `identity`. The layout holds if the input behind it is `as_laid_out`.
    """

    shape: tuple[Int, ...] | Seq
    dtype: Value
    device: Value
    contiguous: Bool
    library: str | None = "torch"
    values: Seq | None = None
    storage: object = field(default_factory=object)
    epoch: Value = None
    origin: Origin | None = None
    strides: tuple[Int, ...] | None = None
    notes: dict[object, Any] = field(default_factory=dict)
    identity: frozenset[object] = field(default_factory=lambda: frozenset([object()]))
    as_laid_out: Bool = True
    is_weight: bool = False
    is_plan: bool = False
    name: str = "a tensor"

    @property
    def rank(self) -> Int:
        return len(self.shape) if isinstance(self.shape, tuple) else self.shape.length

    @property
    def is_placeholder(self) -> bool:
        """`torch.empty(0)` is made to be resized or replaced."""
        return isinstance(self.shape, tuple) and len(self.shape) == 1 and t.same(self.shape[0], 0)

    @property
    def sizes(self) -> Seq:
        return sequences.of(self.shape) if isinstance(self.shape, tuple) else self.shape

    def size(self, axis: int) -> Int:
        if isinstance(self.shape, tuple):
            return self.shape[axis]
        return self.shape.at(axis if axis >= 0 else self.shape.length + axis)

    def view(self, **changes: Any) -> Tensor:
        strides = None if "shape" in changes or "contiguous" in changes else self.strides
        made = object.__new__(Tensor)
        vars(made).update(vars(self), notes={}, origin=None, strides=strides, identity=frozenset([object()]))
        vars(made).update(changes)
        return made

    @property
    def is_contiguous(self) -> Bool:
        if self.as_laid_out is True:
            return self.contiguous
        otherwise: Bool = self.notes.setdefault("layout", unknown_layout())
        return t.pick(self.as_laid_out, self.contiguous, otherwise)

    def fresh(self, **changes: Any) -> Tensor:
        """A new tensor like this one, whose contents are unknown."""
        return self.view(**{"values": None, "storage": object(), "epoch": None, "is_weight": False, **changes})


@dataclass(eq=False)
class Origin:
    """The call that returned a plan, or one that an object remembers. `passed` is frozen, for a counterexample."""

    name: str
    bound: dict[str, Value]
    passed: dict[str, Value]


def earlier_call(method: str, first: bool = False) -> str:
    """The attribute that holds an object's `Origin` for a method."""
    return f"{'first' if first else 'latest'} {method.rpartition('.')[2]}(...)"


@dataclass(eq=False)
class Remembering:
    """What `frozen` makes of an object of a class that has contracts."""

    kind: str
    calls: tuple[Value, ...]


@dataclass(eq=False)
class BlockIds:
    """The storage of a tensor whose entries lie from 0 to below `blocks`."""

    blocks: Int


def unknown_shape(name: str, sources: Iterable[Symbol] = ()) -> Seq:
    rank = t.variable(f"{name}.ndim", low=0, sources=sources)
    t.symbol_of(rank).preferred.append(t.at_most(1, rank))
    sizes = Symbol(f"{name}.shape", "unknown", sources=sources)
    sizes.tags.add(Tag.SIZE)
    return Seq(rank, t.element(sizes, t.INDEX))


def unknown_tensor(name: str, library: str | None = "torch", sources: Iterable[Symbol] = ()) -> Tensor:
    shape = unknown_shape(name, sources)
    dtype, device = (Opaque(f"{name}.{kind}", frozenset(sources) & t.OUTSIDE, kind) for kind in ("dtype", "device"))
    values = sequences.unknown(name, shape.at(0), sources=sources)
    contiguous = t.flag(f"{name}.is_contiguous()", sources=dtype.sources)
    return Tensor(shape, dtype, device, contiguous, library, values, name=name)


def unknown_layout() -> Term:
    return t.flag("whether a tensor is contiguous")


def one_of(name: str, options: Iterable[str], sources: frozenset[Symbol] = frozenset()) -> Value:
    """A dtype that is one of these, if there are any. Which one is unknown, rather than any of them being admitted."""
    names = tuple(options)
    if len(names) <= 1:
        return names[0] if names else Opaque(name, sources, "dtype")
    result = Opaque(name, sources, "dtype", options=names)
    assert isinstance(result.number, Term)
    t.symbol_of(result.number).tags.add(Tag.OPTIONS)
    t.symbol_of(result.number).facts.append(t.any_of(*[t.equal(result.number, t.code_of(n)) for n in names]))
    return result


def unknown_dtype() -> Opaque:
    return Opaque("the dtype of a result", kind="dtype")


def default_float() -> Value:
    """Engines change torch's default dtype."""
    return t.memo("default dtype", lambda: one_of("the default dtype", FLOATS))


@dataclass(frozen=True)
class Generic:
    """A subscripted annotation, such as `Float[Tensor, "T"]` or a union."""

    dotted: str
    args: tuple[Value, ...]


class Box:
    """A list, set, dict, range or iterator. The state holds its contents: a tuple, a `Seq`, a dict, or unknown ones.

    An iterator goes `over` other values.
    """

    def __init__(self, kind: str, over: tuple[Value, ...] = ()) -> None:
        self.kind, self.over = kind, over


@dataclass(frozen=True)
class Rows:
    """An iterable of symbolic length, such as a `zip` of sequences."""

    length: Int
    at: Callable[[Int], Value]


@dataclass(frozen=True, eq=False)
class Choice:
    condition: Term
    yes: Value
    no: Value
    is_branch: bool


@dataclass(frozen=True, eq=False)
class Slice:
    start: Value
    stop: Value
    step: Value


@dataclass(frozen=True, eq=False)
class Partial:
    """A callable with some arguments given, such as a bound method."""

    callee: Value
    args: tuple[Value, ...]
    kwargs: dict[str, Value] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Method:
    """A method of a value that is not an instance of a class in the source."""

    receiver: Value
    name: str


@dataclass(frozen=True, eq=False)
class Answer:
    """A function of the engine, for which a convention gives the result."""

    give: Callable[..., Value]


@dataclass(frozen=True, eq=False)
class Super:
    instance: Value
    after: Class


# A dict is what a `Box` holds. A list and a namespace are what `frozen` makes of a `Box` and an `Opaque`.
Value: TypeAlias = (
    "Constant | Term | Ratio | Seq | Opaque | Tensor | Generic | Box | Rows | Choice | Slice | Rule | Function | Class"
    " | Module | Partial | Method | Answer | Super | Epoch | tuple[Value, ...]"
    " | dict[Any, Value] | list[Value] | Namespace | Origin | Remembering"
)
# What is merged keeps its type only if that is a condition or an integer.
Merged = TypeVar("Merged", Bool, Int, Value)


def alternatives(value: Value, condition: Bool = True) -> Iterator[tuple[Bool, Value]]:
    if isinstance(value, Choice):
        yield from alternatives(value.yes, t.all_of(condition, value.condition))
        yield from alternatives(value.no, t.all_of(condition, t.negate(value.condition)))
    else:
        yield condition, value


def is_constant(value: object) -> TypeGuard[Constant]:
    return value is None or value is ... or isinstance(value, int | float | str | bytes | Named)


def merge(condition: Bool, yes: Value, no: Value, is_branch: bool) -> Value:
    """The value that is `yes` where the condition holds and `no` elsewhere."""
    if isinstance(condition, bool):
        return yes if condition else no
    if isinstance(yes, Choice) and yes.condition is condition:
        yes = yes.yes
    if isinstance(no, Choice) and no.condition is condition:
        no = no.no
    if yes is no or (type(yes) is type(no) and (is_constant(yes) or type(yes) is Seq) and yes == no):
        return yes

    def both(a: Value, b: Value) -> Any:
        return merge(condition, a, b, is_branch)

    if (t.is_int(yes) and t.is_int(no)) or (t.is_bool(yes) and t.is_bool(no)):
        return t.pick(condition, yes, no, is_branch)
    if isinstance(yes, tuple) and isinstance(no, tuple) and len(yes) == len(no):
        return tuple(map(both, yes, no))
    if isinstance(yes, Seq) and isinstance(no, Seq):
        return Seq(both(yes.length, no.length), both(yes.item, no.item))
    if isinstance(yes, Tensor) and isinstance(no, Tensor) and _merge_by_parts(yes, no):
        parts = {name: both(getattr(yes, name), getattr(no, name)) for name in _TENSOR_PARTS}
        return yes.fresh(**parts, identity=yes.identity | no.identity, is_plan=yes.is_plan and no.is_plan)
    _note_adjustments(condition, yes, no)
    choice = Choice(condition, yes, no, is_branch)
    if len(options := options_of(choice)) <= MAX_ALTERNATIVES:
        return choice
    if all(map(holds_integers, options)):
        return both(*map(_as_sequence, (yes, no)))  # type: ignore[no-any-return]
    return one_of_many(choice)


def options_of(value: Value) -> list[Value]:
    return [*options_of(value.yes), *options_of(value.no)] if isinstance(value, Choice) else [value]


def one_of_many(choice: Choice) -> Opaque:
    return Opaque("a value that many branches set", mentioned(choice, choice.condition), may_be=(choice,))


def holds_integers(items: Value) -> bool:
    return all(isinstance(o, Seq) or (isinstance(o, tuple) and all(map(t.is_int, o))) for o in options_of(items))


def _as_sequence(items: Any) -> Any:
    if isinstance(items, Choice):
        return merge(items.condition, _as_sequence(items.yes), _as_sequence(items.no), items.is_branch)
    return items if isinstance(items, Seq) else sequences.of(items)


def _note_adjustments(condition: Term, *sides: Value) -> None:
    """In `n + extra if extra else n`, the unknown `extra` is probably made to suit the admitted `n`."""
    for side in sides:
        if (
            isinstance(side, Opaque)
            and isinstance(amount := vars(side).get("number"), Term)
            and t.admitted(mentioned(amount))
        ):
            for leaf in amount.leaves & condition.leaves:
                t.symbol_of(leaf).tags.add(Tag.ADJUSTS)


_TENSOR_PARTS = ("shape", "dtype", "device", "contiguous", "as_laid_out")


def _merge_by_parts(a: Tensor, b: Tensor) -> bool:
    """Tensors stay apart if one has values or an origin, or if they differ in rank."""
    plain = all(
        x.values is None and x.origin is None and not any(isinstance(k, Epoch) for k in x.notes) for x in (a, b)
    )
    same_rank = isinstance(a.shape, tuple) and isinstance(b.shape, tuple) and a.rank == b.rank
    return plain and same_rank and a.library == b.library


def mentioned(*values: Value) -> frozenset[Symbol]:
    """The admitted inputs that something computed from these values may depend on, and perhaps the outside."""
    found: set[Symbol] = set()
    for value in values:
        if isinstance(value, Term):
            for symbol in t.inputs(value.symbols):
                found |= {symbol} if symbol.kind == "admitted" else symbol.sources
        elif isinstance(value, Opaque):
            found |= value.sources
        elif isinstance(value, Tensor):
            found |= mentioned(value.shape, value.values)
        elif isinstance(value, tuple | Seq | Ratio):
            found |= mentioned(*(value if isinstance(value, tuple) else vars(value).values()))
        elif isinstance(value, Choice):
            found |= mentioned(value.yes, value.no, value.condition)
        elif isinstance(value, dict):
            found |= mentioned(*value.values())
    return frozenset(found)
