"""The interpreter's frames, budget and record keeping, and how it views a value as one type or another."""

import ast
import enum
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, ClassVar, cast

from shapecheck.core.base.findings import Finding
from shapecheck.core.base.rules import Rule
from shapecheck.core.messages.wording import show
from shapecheck.static.interpreter.globals import Globals
from shapecheck.static.interpreter.records import Concrete, Confirm, Obligation, Records
from shapecheck.static.interpreter.state import Frame, PathEnded, State
from shapecheck.static.source.index import Site
from shapecheck.static.symbolic import sequences
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class, Function
from shapecheck.static.symbolic.sequences import Seq
from shapecheck.static.symbolic.terms import Bool, Int, Term
from shapecheck.static.symbolic.values import (
    ABSENT,
    Box,
    Choice,
    Epoch,
    Merged,
    Opaque,
    Partial,
    Ratio,
    Remembering,
    Rows,
    Tensor,
    Value,
    mentioned,
    merge,
    options_of,
)

ENTRY_BUDGET = 150_000
# The steps that a function without any check in it may take, before its result is given up as opaque.
HELPER_BUDGET = 2000
MAX_GUARDED = 16
_SIZED = re.compile(r"(?i)(list|dict|set|tuple|deque|str|int|float|Counter|Mapping|Sequence|Sequential|Tensor)$")
GRAPH = ("graph", "@capturing")


class Exhausted(Exception):
    """The budget of steps is spent."""


class Unmodelled(Exception):
    """A model does not cover this use, so the result is opaque."""


class Doubt(enum.IntEnum):
    """How far the path falls short of saying whether a statement raises."""

    NONE = 0
    MAY_RAISE = 1
    LOST = 2  # It may even raise for certain.


def identity(value: Opaque) -> Int:
    """What a test of a value compares. The same call is taken to give the same answer to it."""
    return value.number if value.call is None else t.memo(("result", value.call), lambda: value.number)


class Interpreter(State):
    """While `silent`, nothing is recorded. While `strict`, every torch operation counts as a check.

    `on_trial` marks a run that only finds out what some code writes.
    With `errors_only`, the code is judged on its own elsewhere, so nothing is counted.
    `calling` says that the attribute being looked up is about to be called.
    While `forgiving`, the code catches what a torch operation raises. Under `autocast`, torch mends mixed dtypes.
    """

    # Python's grammar is recursive, and models and contracts are written on top of it. `assembly` supplies these.
    evaluate: ClassVar[Callable[["Interpreter", ast.expr], Value]]
    execute: ClassVar[Callable[["Interpreter", list[ast.stmt]], None]]
    assign: ClassVar[Callable[["Interpreter", ast.expr, Value], None]]
    call: ClassVar[Callable[["Interpreter", Value, list[Value], dict[str, Value]], Value]]
    call_model: ClassVar[Callable[["Interpreter", str, list[Value], dict[str, Value]], Value]]
    call_method: ClassVar[Callable[["Interpreter", Value, str, list[Value], dict[str, Value]], Value]]
    operate: ClassVar[Callable[["Interpreter", str, Value, Value], Value]]
    operate_in_place: ClassVar[Callable[["Interpreter", str, Value, Value], Value]]
    index: ClassVar[Callable[["Interpreter", Tensor, Value], Value]]
    write: ClassVar[Callable[["Interpreter", Tensor, Value, Value], None]]
    tensor_attribute: ClassVar[Callable[["Interpreter", Tensor, str], Value]]
    escape: ClassVar[Callable[["Interpreter", Value], None]]
    call_kernel: ClassVar[Callable[["Interpreter", str, list[Value], dict[str, Value]], Value]]
    call_source: ClassVar[Callable[["Interpreter", Function, dict[str, Value]], Value]]
    modelled: ClassVar[Callable[["Interpreter", str, str], str | None]]
    constructed: ClassVar[Callable[["Interpreter", Class, Opaque], None]]

    def __init__(self, globals: Globals) -> None:
        super().__init__(globals.shared)
        self.globals = globals
        self.records = Records(demanded=self.demanded)
        self.frames: list[Frame] = []
        self.limit, self._made = ENTRY_BUDGET, t.made()
        self.helper_budget = HELPER_BUDGET
        self.silent = self.strict = self.in_graph = self.calling = self.on_trial = False
        self.forgiving = self.autocast = self.errors_only = self.admits_all = False
        self.doubt = Doubt.NONE
        self.memory_budget = globals.settings.memory_budget
        self.on_require: Callable[..., None] | None = None
        self.excluded: frozenset[str] = frozenset()
        self.states: dict[str, Bool] = {}
        self.answers: dict[str, Callable[..., Value]] = {}
        self.on_leave: Callable[[str], None] | None = None
        self.scope: Frame = None  # type: ignore[assignment]

    @contextmanager
    def changed(self, **attributes: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in attributes}
        vars(self).update(attributes)
        try:
            yield
        finally:
            vars(self).update(before)

    def site(self, frame: Frame, node: Any = None) -> Site:
        node, function = node or frame.node, frame.function
        return Site(function.source.path, node.lineno, node.col_offset, node.end_lineno, function.qualname)

    def sites(self) -> tuple[Site, ...]:
        """The calls that lead here, outermost first."""
        return tuple(
            self.site(frame) for frame in self.frames if frame.node is not None and frame.function.imported is None
        )

    def oblige(
        self, rule: Rule, condition: Bool, values: dict[str, Value], confirm: Confirm, **more: Any
    ) -> Obligation:
        cut = len(self.path) if self.in_contract is None else self.in_contract
        guard, sites = t.all_of(*self.path[cut:]), more.pop("sites", None) or self.sites()
        condition = True if self.decide(condition) else condition
        found = Obligation(rule, condition, guard, self.path[:cut], tuple(self.assumed), sites, values, confirm, **more)
        found.in_graph, found.admits_all = self.in_graph, self.admits_all
        found.counted &= not self.errors_only
        if not self.silent:
            self.records.obligations.append(found)
        return found

    def leave_undecided(self, sites: tuple[Site, ...], rule: str, reason: str) -> None:
        if not self.silent and not self.errors_only:
            self.records.unchecked.append((sites, rule, reason))

    def check(self, condition: Bool, rule: Rule, text: str, /, only_always: bool = False, **values: Value) -> None:
        """A condition of a torch operation. `text` words its failure from `values`. Afterwards it is assumed."""
        condition = condition if (truth := self.decide(condition)) is None else truth
        if self.in_contract is None and not (self.silent or self.forgiving) and (self.strict or condition is not True):
            values = {name: self.frozen(value) for name, value in values.items()}
            self.oblige(
                rule,
                condition,
                values,
                worded(rule, condition, text, values),
                counted=self.strict,
                only_always=only_always,
            )
        # The rest would only slow the solver.
        if self.strict or self.catching or isinstance(condition, bool) or condition.is_linear:
            self.assume(condition)

    def opaque(self, *sources: Value, kind: str | None = None, **known: Any) -> Opaque:
        return Opaque(self.name_for(sources), self.sources_of(*sources), kind, **known)

    def unknown_flag(self, *sources: Value) -> Term:
        return t.flag(self.name_for(sources), sources=self.sources_of(*sources))

    def sources_of(self, *values: Value) -> frozenset[t.Symbol]:
        return mentioned(*map(self.contents, values))

    def name_for(self, sources: tuple[Value, ...]) -> str:
        """In the words of the checked code. In a contract, what is unknown is one of the call's arguments."""
        if self.in_contract is not None and (given := [s for s in sources if isinstance(s, Opaque | Tensor)]):
            return given[0].name
        frame = next((frame for frame in reversed(self.frames) if frame.function.imported is None), None)
        return "a value" if frame is None or frame.node is None else frame.function.source.words_for(frame.node)

    def is_excluded(self, value: Value) -> bool:
        """Whether this is a constant or a class that the convention in force rules out."""
        return last_name(value) in self.excluded

    def note_state(self, value: Value, is_in_state: Bool) -> None:
        """Assume what the convention in force says of the state that this constant names."""
        if isinstance(is_in_state, Term) and (fact := self.states.get(last_name(value))) is not None:
            self.assume(t.implies(is_in_state, fact))

    def box(self, contents: Value, kind: str = "list", over: tuple[Value, ...] = ()) -> Box:
        box = Box(kind, over)
        self.put((box, ""), contents)
        return box

    def contents(self, value: Value) -> Value:
        """What a list, set or dict holds now; any other value as it is."""
        if not isinstance(value, Box):
            return value
        held = self.get((value, ""))
        return Opaque(f"a {value.kind}") if held is ABSENT else held

    def keep(self, value: Value) -> Value:
        """The value as a variable holds it. Nothing is known of an iterator there, which any use may advance."""
        if (type(value) is Box and value.kind == "iterator") or type(value) is Choice:
            for option in options_of(value):
                if isinstance(option, Box) and option.kind == "iterator":
                    held = self.contents(option)
                    return Opaque(self.name_for(()), mentioned(held), "iterator", may_be=(held,))
        return value

    def special(self, value: Value, name: str) -> Value:
        """A bound method such as `__len__`, if the value's class is in the source or has a model of it."""
        if type(value) is not Opaque:
            return None
        if value.cls is not None and isinstance(method := self.globals.class_member(value.cls, name), Function):
            return Partial(method, (value,))
        if value.instance_of and (dotted := self.modelled(value.instance_of, name)):
            return Partial(self.globals.external(dotted), (value,))
        return None

    def current(self, value: Value) -> Value:
        """An opaque object is replaced when it may have changed."""
        if type(value) is Opaque and (value, "@now") in self.memory:
            return self.pure(self.get((value, "@now")), lambda now: value if now is ABSENT else self.current(now))
        return value

    def pure(self, value: Value, use: Callable[[Value], Merged]) -> Merged:
        """`each`, for a use that has no effect and cannot fail."""
        value = self.settle(value)
        if type(value) is not Choice:
            return use(value)
        self.spend(1 / 4)
        yes, no = self.pure(value.yes, use), self.pure(value.no, use)
        return cast(Merged, cast(object, merge(value.condition, yes, no, value.is_branch)))

    def integer(self, value: Value) -> Int:
        value = self.settle(value)
        if t.is_int(value):
            return value
        if t.is_bool(value):
            return t.pick(value, 1, 0)
        if isinstance(value, Opaque):
            return value.number
        if isinstance(value, Choice):
            return self.each(value, self.integer)
        if isinstance(value, Tensor) and (value.shape == () or not isinstance(value.shape, tuple)):
            return self.values_of(value).at(0)
        if value is None:
            raise PathEnded
        raise Unmodelled

    def tensor(self, value: Value) -> Tensor:
        if isinstance(value, Opaque) and value.cls is None and value.kind in (None, "torch", "numpy", "list"):
            return value.array
        if not isinstance(value, Tensor):
            raise PathEnded if value is None else Unmodelled
        return value

    def values_of(self, tensor: Tensor) -> Seq:
        """The contents, if it is a 0-d or 1-D tensor of integers."""
        epoch = self.epoch(tensor)
        if tensor.values is not None and epoch is tensor.epoch:
            return tensor.values
        length = 1 if tensor.shape == () else tensor.size(0)
        if epoch not in tensor.notes:
            tensor.notes[epoch] = sequences.unknown(f"the contents of {tensor.name}", length, sources=mentioned(tensor))
        found: Seq = tensor.notes[epoch]
        return found

    def epoch(self, tensor: Tensor) -> Value:
        epoch = self.get((tensor.storage, "@epoch"))
        return None if epoch is ABSENT else epoch

    def overwrite(self, tensor: Tensor) -> None:
        self.put((tensor.storage, "@epoch"), Epoch())

    def sequence(self, value: Value) -> Seq:
        """A sequence of integers."""
        value = self.contents(value)
        if isinstance(value, Choice):
            value = self.pure(value, self.sequence)
        if isinstance(value, Seq):
            return value
        if isinstance(value, tuple):
            return sequences.of(map(self.integer, value))
        tensor = self.tensor(value)
        if isinstance(tensor.shape, tuple) and tensor.rank != 1:
            raise Unmodelled
        return self.values_of(tensor)

    def guarded(self, values: Seq) -> sequences.Guarded | None:
        """The items of a sequence that is known to be short."""
        most = self.bounds(values.length)[1]
        places = range(int(most)) if most <= MAX_GUARDED else None
        return (
            None
            if places is None
            else [(self.decide(g := t.below(at, values.length)) or g, values.at(at)) for at in places]
        )

    def items(self, value: Value) -> tuple[Value, ...]:
        """The items of a tuple or list of known length."""
        value = self.contents(value)
        if isinstance(value, Seq):
            value = value.items()
        if not isinstance(value, tuple):
            raise Unmodelled
        return value

    def constant(self, value: Value) -> int:
        """An integer that is known, such as an axis."""
        found = self.integer(value)
        if not isinstance(found, int):
            raise Unmodelled
        return found

    def length(self, value: Value) -> Int:
        value = self.contents(value)
        if isinstance(value, Choice):
            return self.each(value, self.length)
        if isinstance(value, dict):
            return sum(self.integer(self.present(item)) for item in value.values())
        if isinstance(value, tuple | str | bytes):
            return len(value)
        if isinstance(value, Seq | Rows):
            return value.length
        if method := self.special(value, "__len__"):
            return self.integer(self.call(method, [], {}))
        tensor = self.tensor(value)
        if tensor.shape == () and tensor.library is None:  # The sum of a data frame, say.
            return t.variable(f"len({tensor.name})", low=0, sources=mentioned(tensor))
        if tensor.shape == ():
            raise PathEnded
        return tensor.size(0)

    def present(self, item: Value) -> Bool:
        return self.pure(item, lambda option: option is not ABSENT)

    def truth(self, value: Value) -> Bool:
        if t.is_bool(value):
            return value
        return self.pure(value, self._truth)

    def _truth(self, value: Value) -> Bool:
        if t.is_bool(value):
            return value
        if value is None or isinstance(value, int | float | str | bytes | tuple):
            return bool(value)
        if isinstance(value, Term | Ratio):
            return t.negate(t.equal(value.top if isinstance(value, Ratio) else value, 0))
        if (isinstance(value, Box) and value.kind != "iterator") or isinstance(value, Seq | Rows):
            try:
                return t.below(0, self.length(value))
            except Unmodelled:
                return self.unknown_flag(value)
        if isinstance(value, Tensor):
            return self._truth(self.integer(value)) if value.shape == () else self.unknown_flag(value)
        if not isinstance(value, Opaque):
            return True
        if value.never_none and (method := self.special(value, "__bool__") or self.special(value, "__len__")):
            return self.truth(self.call(method, [], {}))
        if value.never_none and (value.instance_of or (value.cls is not None and self._is_plain(value.cls))):
            return True
        if value.call is not None:  # The same test is taken to give the same answer, as `is_310p()` does.
            found = t.memo(value.call, lambda: self.unknown_flag(value))
            return t.all_of(found, t.negate(self.is_none(value)))
        present = t.negate(self.is_none(value))
        return t.all_of(present, t.below(0, self.length(value)) if value.kind == "list" else self._truth(value.number))

    def _is_plain(self, cls: Class) -> bool:
        """Whether no base that cannot be read makes it a container or a number."""
        return not any(map(_SIZED.search, self.globals.ancestry(cls)[1]))

    def is_none(self, value: Value) -> Bool:
        def test(option: Value) -> Bool:
            if isinstance(option, Opaque) and not option.never_none:
                return t.equal(identity(option), t.code_of(None))
            return option is None

        return self.pure(value, test)

    def frozen(self, value: Value, depth: int = 3) -> Value:
        """A value as it is now, for a counterexample. A list becomes `[its contents]`, and an object a namespace."""
        value = self.settle(value)
        if isinstance(value, Choice):
            return Choice(value.condition, self.frozen(value.yes, depth), self.frozen(value.no, depth), True)
        if isinstance(value, Tensor):
            has_values = value.values is not None or value.notes
            return value.view(
                values=self.values_of(value) if has_values else None, origin=value.origin, notes=value.notes
            )
        if isinstance(value, tuple):
            return tuple(self.frozen(item, depth) for item in value)
        if isinstance(value, Box):
            return [self.frozen(self.contents(value), depth - 1)] if depth else None
        if isinstance(value, Opaque) and value.instance_of and self.globals.has_methods(value.instance_of):
            return Remembering(value.instance_of, tuple(self.get((value, name)) for name in value.written))
        if isinstance(value, Opaque) and value.written and depth:
            held = {name: self.get((value, name)) for name in value.written}
            fields = {name: item for name, item in (value.children | held).items() if str(name).isidentifier()}
            return SimpleNamespace(**{name: self.frozen(item, depth - 1) for name, item in fields.items()})
        return value

    def at(self, node: ast.AST) -> None:
        made = t.made()  # A step on large terms is more work than one on small ones.
        self.steps, self._made = self.steps + (made - self._made) // 8, made
        self.spend(1)
        self.frames[-1].node = node

    def spend(self, steps: float) -> None:
        self.steps += steps
        if self.steps > self.limit:
            raise Exhausted


def last_name(value: Value) -> str:
    name = getattr(value, "dotted", None) or getattr(value, "qualname", None) or getattr(value, "name", "")
    return name.rpartition(".")[2] if isinstance(name, str) else ""


def worded(rule: Rule, condition: Bool, text: str, values: dict[str, Value]) -> Confirm:
    def confirm(concrete: Concrete) -> Finding | None:
        if concrete(condition):
            return None
        message = text.format(**{name: show(concrete(value)) for name, value in values.items()})
        return Finding(rule.name, rule.level, message, tuple(values), hint=rule.hint)

    return confirm
