"""What an engine promises the code that it calls. Packs declare it, and the static checker starts from it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from shapecheck.core.base.errors import ContractError


class Inputs(Protocol):
    """Makes symbolic inputs, any value of which is admitted. Counts can be added and subtracted.

    A counterexample stays within `typical`, and takes `example` if it can.

    >>> def step(given: Inputs):
    ...     return {"x": given.array((given.count("tokens", low=1, typical=2048), given.size("width", 128)), "float16")}
    """

    def count(self, name: str, low: int, typical: int, example: int | None = None, tokens: bool = False) -> Any: ...

    def size(self, name: str, *typical: int) -> Any:
        """A size of the model. A proof holds for any value, and a counterexample has one of the `typical` ones."""

    def amount(self, name: str, low: Any) -> Any:
        """An integer of which only a lower bound is known. No counterexample rests on its value."""

    def either(self, name: str, yes: Any, no: Any) -> Any:
        """One of two values, both of which occur."""

    def dtype(self, name: str, *options: str) -> Any:
        """One of these, though it is not known which."""

    def array(self, shape: Sequence[Any], dtype: Any, contiguous: bool | None = None) -> Any:
        """A tensor on the accelerator."""

    def divides(self, divisor: Any, multiple: Any) -> None: ...

    def at_most(self, values: Any, bound: Any) -> None:
        """A count, or each of some `lengths`, is no more than `bound`."""

    def split_point(self, name: str, offsets: Any, span: Any) -> tuple[Any, Any]:
        """A number of leading requests that have at most `span` tokens each, and the number of their tokens."""

    def answers(self, name: str, result: Callable[..., Any]) -> None:
        """What the engine's function or method `name` returns, given its arguments. None leaves the call as it is."""

    def has_base(self, *endings: str) -> bool: ...

    def from_sibling(self, ending: str, member: str, *arguments: Any) -> Any:
        """An attribute, or a static method's result, of the class with this ending that goes with this one; or None."""

    def sibling_defines(self, ending: str, member: str) -> bool:
        """Whether that class has this member, other than from the base that is named just so."""

    def parameter(self, name: str) -> inspect.Parameter | None:
        """The method's own, with its annotation and its default as text."""

    def after(self, method: str, arguments: Mapping[str, Any]) -> None:
        """The engine has just called this method of the object. That is one of its ways, so nothing is proved."""

    def padded(self, name: str, count: Any) -> Any:
        """At least `count`, and exactly that while a graph is captured."""

    def offsets(self, name: str, requests: Any, total: Any) -> Any:
        """Increasing values from 0 to `total`, one more than there are requests."""

    def lengths(self, name: str, offsets: Any, typical: int, block: int) -> Any:
        """One value for each request, no less than its span in `offsets`. Usually the rest is whole blocks."""

    def differences(self, offsets: Any) -> Any: ...

    def largest(self, values: Any) -> Any: ...

    def vector(self, values: Any, dtype: str, device: str) -> Any: ...

    def rows(self, name: str, count: Any, width: Any = None) -> Any:
        """A tensor of which only the first size is known, and perhaps the `width`: the elements in each row."""

    def in_state(self, name: str, left: Any, right: Any) -> None:
        """Two counts, or two `lengths`, are equal wherever the code finds the engine's constant `name`."""

    def record(self, name: str, **fields: Any) -> Any:
        """An object with these attributes, among unknown others."""

    def function(self, result: Callable[..., Any]) -> Any:
        """Something that the code may call, such as a record's method."""

    def table(self, name: str, item: Any) -> Any:
        """A mapping that has `item` under every key."""

    def listing(self, name: str, item: Any) -> Any:
        """A list of unknown length, of which `item` stands for every entry."""

    def block_ids(self, table: Any, blocks: Any) -> Any:
        """The same `array`, whose entries are known to lie from 0 to below `blocks`."""

    def call_later(self, method: str, inputs: Callable[[], Mapping[str, Any]]) -> None:
        """The engine will call this method of the class, if it has one, with these arguments by name.

        It is checked at once, with all that is known here, and then leaves no trace.
        """

    def produced_by(self, convention: "Convention", arguments: Mapping[str, Any], parameter: str) -> Any:
        """What the matching method of a neighbouring class returns for these arguments; None if there is none.

        `parameter` takes the result, and its annotation helps to choose the class.
        """


@dataclass(frozen=True, eq=False)
class Convention:
    """Applies to `method` in a class whose own name, or a base's, ends in one of `classes`.

    `inputs` gives arguments by name. An engine that calls by position lists the names in `positional`.
    Under `self` it may give attributes, which are also the constructor's arguments of those names. `postcondition` is a
    contract body that takes the result, and then any inputs by name. `constant` inputs are the same at every call,
    so an attribute that is set from one at the first call is known at all. `excluded` names the engine's
    constants and classes for the modes in which `inputs` does not hold; nothing equals or is one of those.

    The last four hold in all checked code. `token_fields` are attributes that count tokens. `capture_calls` says of
    functions, by the last part of their names, whether they start or end a capture. `capture_contexts` are
    dotted names. A call is a kernel's, with or without a contract, if its name starts with one of `kernel_homes`.

    >>> rows = Convention("forward", ["AcmeLayer"], lambda given: {"n": given.count("n", low=1, typical=64)})
    """

    method: str
    classes: Sequence[str]
    inputs: Callable[[Inputs], Mapping[str, Any]]
    positional: Sequence[str] = ()
    postcondition: Callable[..., None] | None = None
    excluded: Sequence[str] = ()
    constant: Sequence[str] = ()
    token_fields: Sequence[str] = ()
    capture_calls: Mapping[str, bool] = field(default_factory=dict)
    capture_contexts: Sequence[str] = ()
    kernel_homes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.classes, str) or not callable(self.inputs):
            raise ContractError(f"the convention for {self.method} takes a list of class names, and then a function")
        CONVENTIONS.append(self)


CONVENTIONS: list[Convention] = []
