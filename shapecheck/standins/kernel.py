"""A stand-in kernel: the contract's signature and rules, then the reference's arithmetic."""

import dataclasses
import functools
import inspect
import numbers
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shapecheck.core.base import counts, settings
from shapecheck.core.base.errors import ContractError
from shapecheck.core.base.judgement import REMAINING, Judgement
from shapecheck.core.contracts import registry, signatures
from shapecheck.core.contracts.checking import check_call, with_origin
from shapecheck.core.contracts.contract import Contract
from shapecheck.core.contracts.declaring import reference_for, reference_of
from shapecheck.core.messages.wording import show
from shapecheck.core.values import plans
from shapecheck.core.values.described import Described
from shapecheck.core.values.dtypes import dtype_name
from shapecheck.core.values.reading import has_no_data, is_traced
from shapecheck.core.values.unknown import Unknown
from shapecheck.device import graphs, state
from shapecheck.runtime import tracing
from shapecheck.runtime.dispatch import tensors_in
from shapecheck.runtime.enforce import SelfChecking, warn_once
from shapecheck.runtime.kernels import Kernel, running

__tracebackhide__ = True


def not_modelled(what: str) -> NotImplementedError:
    return NotImplementedError(f"{what} is not modelled by shapecheck's stand-ins")


def stand_in_for(name: str) -> "StandIn":
    """The same object each time: a client that was imported under earlier stand-ins keeps its reference."""
    name = registry.canonical(name)
    if not (contracts := registry.contracts_for(name)):
        raise ContractError(f"no contract is known for {name!r}, so it has no stand-in")
    return _made(name, contracts[0], reference_of(name))


made: list["StandIn"] = []


class StandIn(SelfChecking):
    """Without a reference it checks a call, and has a result on meta tensors alone."""

    def __init__(self, name: str, contract: Contract, reference: reference_for | None, is_out: bool = False) -> None:
        self.name, self._contract, self._is_out = name, contract, is_out
        self.reference = options = reference or reference_for(name)
        self._modelled = reference.parameters(contract) if reference else None
        self._ignored = {*options.ignored, *["self"] * contract.is_method}
        self.__module__, _, self.__name__ = name.rpartition(".")
        self.__qualname__ = self.__name__
        parameters = [
            parameter.replace(annotation=parameter.empty, default=_real_default(parameter))
            for parameter in contract.signature.parameters.values()
            if parameter.name not in options.absent and (is_out or parameter.name not in options.overload)
        ]
        parameters += [
            inspect.Parameter(newer, inspect.Parameter.KEYWORD_ONLY, default=None) for newer in options.newer
        ]
        self.__signature__ = inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
        signature = signatures.of_function(self)
        self._kernel = functools.cache(lambda name: Kernel(name, signature))
        self.is_updatable = options.updatable and (is_out or not options.overload)
        self.default = self
        made.append(self)
        if state.placed:
            torch.compiler.allow_in_graph(self)
        if options.outputs and not is_out:
            self.out = StandIn(name, contract, reference, is_out=True)

    def __repr__(self) -> str:
        return f"<stand-in for {self.name}>"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return types.MethodType(self, instance) if self._contract.is_method and instance is not None else self

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if state.placed and self._modelled is not None and any(map(is_traced, tensors_in((args, kwargs)))):
            # Dynamo asks for the result's shapes. The contract would fix sizes that must stay symbolic.
            (bound := self.__signature__.bind(*args, **kwargs)).apply_defaults()
            return self.reference.compute(**{name: bound.arguments[name] for name in self._modelled})
        return tracing.untraced(self._checked)(args, kwargs)

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for newer in self.reference.newer:
            if kwargs.pop(newer, None) is not None:
                raise not_modelled(f"the argument {newer} of {self.name}")
        kernel = self._kernel(registry.canonical(self.name + ".out" * self._is_out))
        with graphs.unrecorded():
            if settings.current().mode == "off" or running.has_checked(kernel, args, kwargs):
                return self._run(*args, **kwargs)
            judgements = kernel.check(args, kwargs, sys._getframe())
            result = kernel.run(judgements, self._run, args, kwargs)
            if judgements and not judgements[0].broken and not graphs.is_updating():
                self._hold_to(judgements[0].described, result, self.__signature__.bind(*args, **kwargs).arguments)
            if self.reference.sizes_only:
                plans.stamp(result)
            return result

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}() {error}") from None
        given, reference = bound.arguments.copy(), self.reference
        empty = next((v for v in given.values() if isinstance(v, torch.Tensor) and has_no_data(v)), None)
        if empty is not None and not reference.sizes_only and self.__name__ != "__init__":
            return self._shapes_only(args, kwargs, given, empty)
        if self._modelled is None and self.__name__ == "__init__":
            return None
        if self._modelled is None:
            raise not_modelled(f"the result of {self.name}")
        for name, value in given.items():
            is_known = reference.sizes_only or name in self._modelled or name in self._ignored
            if not is_known and not self._is_default(name, value):
                raise not_modelled(f"the argument {name} of {self.name}")
        bound.apply_defaults()
        arguments = {name: value for name, value in bound.arguments.items() if name in self._modelled}
        return graphs.launch(
            self, inspect.BoundArguments(bound.signature, given), functools.partial(reference.compute, **arguments)
        )

    def _is_default(self, name: str, value: Any) -> bool:
        default = self.__signature__.parameters[name].default
        return value is default or (isinstance(value, numbers.Number | str) and value == default)

    def _hold_to(self, described: Any, result: Any, arguments: Mapping[str, Any]) -> None:
        """A fault in an installed pack never stops a call."""
        if clash := disagreement(self.name, described, result, arguments):
            text = with_origin(clash, self._contract)
            if not self._contract.pack:
                raise ContractError(text)
            warn_once(text)

    def _shapes_only(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], given: Mapping[str, Any], like: torch.Tensor
    ) -> Any:
        quiet = dataclasses.replace(settings.current(), ignore=tuple(rule.name for rule in self._contract.rules))
        with counts.discarded():
            judgement = check_call(Judgement(self.name, kwargs, given=quiet), args, self._kernel(self.name).signature)
        result = _empty(judgement.described, like)
        buffers = [given.get(name) for name in self.reference.outputs]
        if not buffers or buffers[0] is None:
            returns_nothing = self._contract.signature.return_annotation is None
            if result is None and REMAINING in judgement.skipped and not returns_nothing:
                raise not_modelled(f"this call of {self.name} on meta tensors")
            return result
        if isinstance(buffers[0], list | tuple):
            return tuple(buffers[0])
        return (*buffers, *result[len(buffers) :]) if isinstance(result, tuple) else buffers[0]


_made = functools.cache(StandIn)


def _real_default(parameter: inspect.Parameter) -> Any:
    """A pack does not import torch as it loads, so it names a default dtype."""
    is_dtype = parameter.name.endswith("dtype") and isinstance(parameter.default, str)
    return getattr(torch, parameter.default, parameter.default) if is_dtype else parameter.default


def disagreement(name: str, described: Any, result: Any, arguments: Mapping[str, Any]) -> str | None:
    outputs = [arguments.get(output) for output in stand_in_for(name).reference.outputs]
    buffers = [part for value in outputs for part in (value if isinstance(value, list | tuple) else [value])]
    clash = next(_differences(described, result, "the result", buffers), None)
    if buffers and isinstance(buffers[0], torch.Tensor) and not any(buffers[0] is part for part in tensors_in(result)):
        clash = f"it does not return the buffer {stand_in_for(name).reference.outputs[0]}"
    return clash and f"the reference for {name} disagrees with its contract: {clash}"


def _differences(described: Any, result: Any, label: str, buffers: list[Any]) -> Iterator[str]:
    """The caller's own `buffers` have had their rules."""
    if isinstance(described, tuple | list):
        if not isinstance(result, tuple | list) or len(result) != len(described):
            yield f"{label} is {show(result)}, not {len(described)} values"
            return
        for at, pair in enumerate(zip(described, result, strict=True)):
            yield from _differences(*pair, f"item {at} of {label}", buffers)
    elif isinstance(described, Described):
        is_alike = isinstance(result, torch.Tensor) and result.ndim == described.ndim
        sizes = zip(described.shape, result.shape, strict=True) if is_alike else ()
        is_alike = is_alike and all(isinstance(wanted, Unknown) or wanted == size for wanted, size in sizes)
        is_buffer = isinstance(result, torch.Tensor) and any(result is buffer for buffer in buffers)
        if not is_buffer and not (is_alike and dtype_name(result.dtype) == dtype_name(described.dtype)):
            yield f"{label} is {show(result)}, not {show(described)}"


def _empty(described: Any, like: torch.Tensor) -> Any:
    if isinstance(described, tuple | list):
        return type(described)(_empty(part, like) for part in described)
    if not isinstance(described, Described):
        return None if described is None else 0
    if any(isinstance(size, Unknown) for size in described.shape):
        raise not_modelled("a result whose size depends on the values of a meta tensor")
    return like.new_empty(described.shape, dtype=getattr(torch, dtype_name(described.dtype)))


@functools.cache
class Placeholder:
    """A kernel that tests can patch and code can name, but that nothing can call."""

    def __init__(self, name: str) -> None:
        self._name, self.__name__ = name, name.rpartition(".")[2]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return Placeholder(f"{self._name}.{name}")

    def __repr__(self) -> str:
        return f"<placeholder for {self._name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise not_modelled(self._name)
