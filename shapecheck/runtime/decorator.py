"""`@contract`."""

import dataclasses
import functools
import inspect
import linecache
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, overload

from shapecheck.core.base import functions, settings
from shapecheck.core.base.errors import ContractError
from shapecheck.core.base.text import parse_bytes
from shapecheck.core.contracts import registry
from shapecheck.core.contracts.declaration import Condition, Declaration
from shapecheck.core.specs.annotations import field_annotations
from shapecheck.core.specs.names import Unresolved
from shapecheck.core.values.described import dotted_name
from shapecheck.core.values.unknown import Unknown
from shapecheck.runtime import schemas, tracing
from shapecheck.runtime.checker import Checker, frames_around

T = TypeVar("T", bound=Callable[..., Any])


@overload
def contract(subject: T, /) -> T: ...
@overload
def contract(*rules: str, ensures: Sequence[str] = (), memory_budget: str | int | None = None) -> Callable[[T], T]: ...
def contract(*rules: Any, ensures: Sequence[str] = (), memory_budget: str | int | None = None) -> Any:
    """Check a function's annotations and `rules` at each call, or a dataclass's at each construction.

    A rule is a Python expression over parameters, axis names and the function's globals. `ensures` also
    sees `result`. `memory_budget`, such as `"1GiB"`, refuses any larger tensor before it is allocated.

    >>> @contract("T == sum(lengths)", ensures=["len(result) == len(lengths)"])
    ... def requests(x: Float[torch.Tensor, "T D"], lengths: list[int]):
    ...     return x.split(lengths)
    >>> first, second = requests(torch.zeros(5, 64), [2, 3])
    """
    if len(rules) == 1 and (
        callable(rules[0]) or isinstance(rules[0], classmethod | property | functools.cached_property)
    ):
        if getattr(rules[0], "__name__", "") == "<lambda>" and _is_in_decorator(rules[0]):
            raise ContractError(f"{functions.where_defined(rules[0])}: a rule is a string like 'n > 0', not a lambda")
        return _apply(rules[0], (), ensures, memory_budget)
    return lambda subject: _apply(subject, rules, ensures, memory_budget)


def _is_in_decorator(function: Any) -> bool:
    code = function.__code__
    return linecache.getline(code.co_filename, code.co_firstlineno).lstrip().startswith("@")


def declaration_of(subject: Any) -> Declaration:
    """The contract that `@contract` has put on a function, method or dataclass."""
    function = subject.__init__ if isinstance(subject, type) else subject  # type: ignore[misc]
    while function is not None:
        names = getattr(function, "__globals__", {})
        if isinstance(checker := names.get("_sc_checker"), Checker):
            return checker.declare()
        function = names.get("_sc_check") or getattr(function, "__wrapped__", None)
    # When checks are off there is no wrapper.
    if declare := hasattr(subject, "__qualname__") and registry.decorated.get(dotted_name(subject)):
        return declare()
    raise ContractError(f"{subject!r} is not under @contract")


def _apply(subject: Any, rules: Sequence[str], ensures: Any, memory_budget: str | int | None) -> Any:
    again = functools.partial(_apply, rules=rules, ensures=ensures, memory_budget=memory_budget)
    if isinstance(subject, staticmethod | classmethod):
        return _same_or(subject, subject.__func__, again, type(subject))
    if isinstance(subject, property):
        accessors: dict[Any, Any] = {
            subject.fget: subject.getter,
            subject.fset: subject.setter,
            subject.fdel: subject.deleter,
        }
        newest = max(filter(None, accessors), key=_recency, default=None)
        return _same_or(subject, newest, again, accessors[newest])
    if isinstance(subject, functools.cached_property):
        return _same_or(subject, subject.func, again, functools.cached_property)
    if not callable(subject):
        raise ContractError(f"@contract goes on a function or a dataclass, not on {subject!r}")
    if isinstance(subject, getattr(sys.modules.get("torch.nn"), "Module", ())):
        raise ContractError(f"@contract goes on the forward method of {type(subject).__name__}, not on an instance")

    name = dotted_name(subject if hasattr(subject, "__qualname__") else type(subject))

    def make() -> Checker:
        is_one = isinstance(ensures, str) or not isinstance(ensures, Iterable)
        try:
            return _checker(name, subject, rules, [ensures] if is_one else ensures, memory_budget)
        except (ContractError, ValueError) as error:
            raise ContractError(f"{functions.where_defined(subject)}: the contract of {name}: {error}") from None

    if settings.current().mode == "off":
        if "<" not in name:
            registry.decorated[name] = lambda: make().declare()
        return subject
    checker = make()
    if "<" not in name:
        registry.decorated[name] = checker.declare
    try:
        wrapper = checker.resolve(last_chance=False)
    except Unresolved:
        wrapper = _delayed(checker)
    if isinstance(subject, type):
        return _check_construction(subject, wrapper, checker)
    checker.faces.append(wrapper)
    schemas.make_readable(wrapper, checker.signature, checker.scope)
    return _with_face_of(subject, wrapper)


def _with_face_of(subject: Any, wrapper: Any) -> Any:
    functools.update_wrapper(wrapper, subject, updated=())
    # With Dynamo's marks, torch.compile would take the wrapper for one of its own.
    marks = ("_torchdynamo", "get_compiler_config", "__wrapped__")
    vars(wrapper).update({n: v for n, v in getattr(subject, "__dict__", {}).items() if not n.startswith(marks)})
    vars(wrapper).update({n: getattr(subject, n) for n in ("cache_info", "cache_clear") if hasattr(subject, n)})
    return wrapper


def _recency(accessor: Any) -> tuple[bool, int]:
    """Highest for the accessor of a property that the decorator stands above."""
    code = getattr(inspect.unwrap(accessor), "__code__", None)
    return bool(frames_around(accessor)), code.co_firstlineno if code else 0


def _same_or(descriptor: Any, function: Any, decorate: Callable[[Any], Any], rebuild: Callable[[Any], Any]) -> Any:
    checked = decorate(function)
    return descriptor if checked is function else rebuild(checked)


def _checker(
    name: str, subject: Any, rules: Sequence[str], ensures: Sequence[str], budget: str | int | None
) -> Checker:
    before, after = list(map(Condition.parse, rules)), list(map(Condition.parse, ensures))
    try:
        limit = None if budget is None else parse_bytes(budget)
    except ValueError as error:
        raise ContractError(f"memory_budget: {error}") from None
    if not isinstance(subject, type):
        if limit and inspect.isasyncgenfunction(subject):
            raise ContractError("memory_budget does not work on an async generator")
        return Checker(name, subject, subject, functions.signature_of(subject), before, after, limit)
    if "__dataclass_fields__" not in vars(subject):
        raise ContractError("a class under @contract must be a dataclass; put @contract above @dataclass")
    declared = field_annotations(subject, _init_only(subject))
    every = vars(subject)["__dataclass_fields__"].values()
    defaults = {f.name: f.default for f in every if f.default is not dataclasses.MISSING}
    fields = [
        inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, annotation=a, default=defaults.get(n, functions.MISSING))
        for n, (a, _) in declared.items()
        if n != "self"
    ]
    signature = inspect.Signature([inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *fields])
    checker = Checker(
        name,
        subject,
        _instance,
        signature,
        before,
        after,
        None,
        {n: b for n, (_, b) in declared.items() if b is not subject},
    )
    checker.construction_budget = limit
    return checker


def _init_only(kind: Any) -> list[str]:
    """The `InitVar` parameters of a dataclass."""
    stored = {field.name for field in dataclasses.fields(kind)}
    taken = functions.signature_of(kind.__init__).parameters
    return [name for name in taken if name in kind.__dataclass_fields__.keys() - stored]


def _instance(self: Any, /, **fields: Any) -> Any:
    return self


def _unset() -> Unknown:
    return Unknown("a field is not set")


def _delayed(checker: Checker) -> Callable[..., Any]:
    """Stands in until the first call, by when forward references can be resolved."""

    @tracing.at_trace_time
    def resolve() -> bool:
        checker.resolve()
        return True

    parameters = handed_on = "*args, **kwargs"
    if not checker.forwards:
        parameters, handed_on = functions.parameter_list(checker.signature), functions.argument_list(checker.signature)
    call = "await " * inspect.iscoroutinefunction(checker.function) + f"_sc_checker.checked({handed_on})"
    lines = [
        f"{functions.def_keyword(checker.function)} {checker.short_name}({parameters}):",
        "    if _sc_tracing() or _sc_checker.checked is None: _sc_resolve()",
        *(f"    {line}" for line in functions.hand_back(checker.function, call)),
    ]
    given = {"_sc_checker": checker, "_sc_resolve": resolve, "_sc_tracing": tracing.tracing_test()}
    wrapper = functions.generate_wrapper(checker.name, lines, given)
    if not checker.forwards:
        functions.set_defaults(wrapper, checker.signature)
    return wrapper


def _check_construction(kind: type, check: Callable[..., Any], checker: Checker) -> type:
    original = kind.__init__  # type: ignore[misc]
    signature, init_only = functions.signature_of(original), _init_only(kind)
    first = next(iter(signature.parameters.values()))
    own = first.name + "[0]" * (first.kind is first.VAR_POSITIONAL)
    fields = "".join(
        f", {n}={n}"
        if n in init_only
        else f", {n}={own}.{n}" + f" if _sc_hasattr({own}, {n!r}) else _sc_unset()" * (n not in signature.parameters)
        for n in list(checker.signature.parameters)[1:]
    )
    given: dict[str, Any] = {"_sc_check": check, "_sc_hasattr": hasattr, "_sc_unset": _unset}
    lines = [
        f"def __init__({functions.parameter_list(signature)}):",
        f"    _sc_init({functions.argument_list(signature)})",
        f"    _sc_check({own}{fields})",
    ]
    init = original
    if checker.construction_budget:
        bare = signature.replace(return_annotation=functions.MISSING)
        bare = bare.replace(parameters=[p.replace(annotation=functions.MISSING) for p in bare.parameters.values()])
        init = Checker(checker.name, original, original, bare, (), (), checker.construction_budget).resolve()
    wrapper = functions.generate_wrapper(checker.name, lines, {**given, "_sc_init": init})
    functions.set_defaults(wrapper, signature)
    kind.__init__ = functools.update_wrapper(wrapper, original)  # type: ignore[misc]
    return kind
