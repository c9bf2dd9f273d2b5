"""Checks one live call against the contracts written for its function."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from shapecheck.core import origins, registry, tally
from shapecheck.core.contracts import Contract
from shapecheck.core.described import Call, Described
from shapecheck.core.errors import ContractError, suggestion
from shapecheck.core.functions import where_defined
from shapecheck.core.judgement import Judgement, Warned
from shapecheck.core.reading import is_capturing
from shapecheck.runtime import tracing
from shapecheck.runtime.enforce import enforce, warn_once


class Kernel:
    """A function that has a contract. Arguments are named by its own signature, which drifts by version."""

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.warned = name, Warned()
        try:
            parameters = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):
            parameters = None
        kinds = {parameter.kind.name for parameter in parameters or ()}
        self.positional = [p.name for p in parameters or () if p.kind.name.startswith("POSITIONAL")]
        self.takes_more = parameters is None or "VAR_POSITIONAL" in kinds
        self.accepted = None if parameters is None or "VAR_KEYWORD" in kinds else {p.name for p in parameters}

    def __call__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if tracing.is_tracing():
            tracing.count_trace("", (), (f"the rules of {self.name}",))
            return function(*args, **kwargs)
        remember = tracing.untraced(self.check)(args, kwargs)
        result = function(*args, **kwargs)
        if remember is not None:
            remember(result)
        return result

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        """Enforce the contracts. If later calls will ask about this one, returns what to give its result to."""
        plan, method, kept = None, None, None
        tally.calls[self.name] += 1
        for contract in registry.contracts_for(self.name):
            judgement = Judgement(self.name, {}, sys._getframe(1), self.warned)
            try:
                result = self._judge(contract, judgement, args, kwargs)
            except ContractError:
                raise
            except Exception as error:
                result = None
                judgement.skip([f"the rules of {self.name}"], "the contract could not be applied")
                warn_once(f"a call of {self.name} was let through unchecked: {error}", key=self.name)
            if judgement.findings or judgement.repeats:
                enforce(judgement, contract.attributes)
            if isinstance(result, Described) and result.is_plan:
                plan = Call(self.name, judgement.arguments, is_capturing())
            if isinstance(result, origins.Remembered):
                method, kept = judgement, result
            elif method is None:
                method = judgement
        if method is not None and "self" in method.arguments:
            succeeded = origins.begin_call(Call(self.name, method.arguments, is_capturing()), kept, method.read)
            if succeeded is not None:
                return lambda _: succeeded()
        return None if plan is None else lambda result: origins.remember(result, plan)

    def _judge(self, contract: Contract, judgement: Judgement, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = self.positional
        if self.takes_more and len(args) > len(names):
            names = [*names, *contract.positional[len(names) :]]
        arguments = dict(zip(names, args, strict=False), **kwargs) if args else kwargs
        if len(args) > len(names) and contract.rest:
            arguments[contract.rest] = args[len(names) :]
        judgement.arguments = arguments
        if self.accepted is not None and not contract.names <= self.accepted:
            self._check_signature(contract)
        if not contract.required <= arguments.keys():
            raise TypeError(f"it has no argument {', '.join(sorted(contract.required - arguments.keys()))}")
        return contract.judge(judgement, self.accepted)

    def _check_signature(self, contract: Contract) -> None:
        """A pack knows arguments that older versions lack. In the user's own contract that is a slip."""
        assert self.accepted is not None
        unknown = contract.required - self.accepted
        if unknown and not contract.is_builtin and not self.takes_more:
            name = min(unknown)
            where = f"{where_defined(contract.function)}: the contract for {self.name}"
            raise ContractError(
                f"{where} has the parameter {name!r}, which the function lacks{suggestion(name, self.accepted)}"
            )
