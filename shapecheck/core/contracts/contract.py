"""A hand-written contract, and how a call is judged against it."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from types import FunctionType
from typing import Any

from shapecheck.core.base import counts, source
from shapecheck.core.base.errors import ContractError, nearest
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.functions import closure_of, signature_of, where_defined
from shapecheck.core.base.judgement import AFTER_ERROR, REMAINING, Judgement, active
from shapecheck.core.base.rules import Rule
from shapecheck.core.contracts import bodies, callees, fast_path
from shapecheck.core.contracts.declaration import Declaration
from shapecheck.core.contracts.requiring import Stop, is_slip
from shapecheck.core.messages import mismatches
from shapecheck.core.messages.wording import finding
from shapecheck.core.specs import specs
from shapecheck.core.specs.annotations import Reader
from shapecheck.core.specs.names import Unresolved
from shapecheck.core.values.reading import skip_reason

UNKNOWN_ARGUMENT = "unknown-argument"
NOT_KNOWN = "the contract does not know this argument"
_OUR_PACKS = "shapecheck.packs."
_P = inspect.Parameter


class ContractFault(Exception):
    """A contract's body raised outside any rule, so the call was not fully checked."""


class Contract:
    """`pack` names the installed pack that it comes from, if any. A fault in such a contract never stops a call."""

    pack: str | None = None

    def __init__(
        self,
        name: str,
        function: FunctionType,
        aliases: tuple[str, ...] = (),
        renamed: Mapping[str, str] | None = None,
        guarded: bool = True,
        returns: Any = None,
    ) -> None:
        self.name, self.spellings, self.function, self.module = name, (name, *aliases), function, function.__module__
        self.renamed, self.guarded, self.returns = renamed or {}, guarded, returns
        self._declaration: Declaration | None = None
        if not str(self.module).startswith(_OUR_PACKS):
            source.keep(function.__code__.co_filename, function.__globals__)
        if not callees.is_in_pack(self.module):  # The loader verifies a pack once all of it is there.
            with contextlib.suppress(Unresolved):
                self._declaration = self._declare(last_chance=False)

    # A process calls few of the kernels, so what follows from the signature is worked out at its first use.

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return signature_of(self.function)

    def _parameters(self, *kinds: object) -> list[inspect.Parameter]:
        return [p for p in self.signature.parameters.values() if p.kind in kinds]

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(self.signature.parameters.keys() - {self._keywords})

    @functools.cached_property
    def positional(self) -> list[str]:
        return [p.name for p in self._parameters(_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD)]

    @functools.cached_property
    def required(self) -> frozenset[str]:
        return self.names - self.defaults.keys() - {self.rest}

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        return {p.name: p.default for p in self.signature.parameters.values() if p.default is not p.empty}

    @functools.cached_property
    def rest(self) -> str | None:
        return next((p.name for p in self._parameters(_P.VAR_POSITIONAL)), None)

    @functools.cached_property
    def _keywords(self) -> str | None:
        return next((p.name for p in self._parameters(_P.VAR_KEYWORD)), None)

    @functools.cached_property
    def takes_any_keyword(self) -> bool:
        return self._keywords is not None

    @functools.cached_property
    def _by_keyword(self) -> bool:
        return not self._parameters(_P.VAR_POSITIONAL, _P.POSITIONAL_ONLY)

    @property
    def declaration(self) -> Declaration:
        """The array annotations. Others are left to type checkers: kernels take more than they declare."""
        if self._declaration is None:
            self._declaration = self._declare(last_chance=True)
        return self._declaration

    def _declare(self, last_chance: bool) -> Declaration:
        function = self.function
        reader = Reader(self.name, function.__globals__, closure_of(function), self.signature.parameters, last_chance)
        try:
            return Declaration(self.name, self.signature, reader, arrays_only=True)
        except ContractError as error:
            raise type(error)(f"{where_defined(function)}: the contract for {self.name}: {error}") from None

    @property
    def is_method(self) -> bool:
        """torch's operators may call a tensor `self` too."""
        return self.positional[:1] == ["self"] and "self" not in self.declaration.specs

    @functools.cached_property
    def rules(self) -> list[Rule]:
        annotated = any(map(specs.has_arrays, self.declaration.specs.values()))
        annotations = [mismatches.TYPE, mismatches.DTYPE, mismatches.SHAPE] if annotated else []
        return annotations + callees.rules_of(self.function)

    @functools.cached_property
    def attributes(self) -> set[str]:
        """Every name that the contract may look up on an argument."""
        return {*callees.names_in(self.function), *self.declaration.attributes}

    @functools.cached_property
    def _body(self) -> Callable[..., Any]:
        return bodies.prepared(self.function)

    @functools.cached_property
    def _fast_path(self) -> Callable[[Mapping[str, Any]], bool] | None:
        return fast_path.fast_path_for(self.declaration, self.defaults)

    @functools.cached_property
    def _fast_passes(self) -> counts.Passes:
        return counts.passes(None, self.declaration.argument_rules)

    def prepare(self) -> None:
        """Do now what the first call would."""
        _ = self._body, self._fast_path, self.rules

    def judge(self, judgement: Judgement, accepted: Collection[str] | None = None) -> Any:
        """Apply the rules to `judgement.arguments`, and return the description of the result.

        `accepted` holds the keywords that the real function takes, where that is known.
        """
        arguments = judgement.arguments
        if not self.takes_any_keyword and not self.names.issuperset(arguments):
            for name in [name for name in arguments if name not in self.names]:
                self._unknown_argument(judgement, name, accepted)
            arguments = {name: value for name, value in arguments.items() if name in self.names}
        if self._fast_path is not None and self._fast_path(arguments):
            self._fast_passes.count += 1
        else:
            every = {**self.defaults, **arguments}
            if self._keywords:
                every[self._keywords] = {name: value for name, value in arguments.items() if name not in self.names}
            bindings = self.declaration.judge(judgement, every)
            if any(mismatch.kind in ("type", "rank") for mismatch in bindings.mismatches):
                return self._abandon(judgement, AFTER_ERROR)
        token = active.set(judgement)
        try:
            result = self._body(**arguments) if self._by_keyword else self._call_by_position(arguments)
            return result if self.returns is None else copy.copy(self.returns)
        except Stop as stop:
            return self._abandon(judgement, str(stop))
        except ContractError:
            raise
        except Exception as error:
            if is_slip(error) and not isinstance(error, UnboundLocalError):
                raise ContractError(f"{where_defined(self.function)}: the contract for {self.name}: {error}") from None
            if reason := skip_reason(error) or (judgement.broken and AFTER_ERROR):
                return self._abandon(judgement, reason)
            raise ContractFault(f"the contract for {self.name} raised {type(error).__name__}: {error}") from error
        finally:
            active.reset(token)

    def _call_by_position(self, arguments: Mapping[str, Any]) -> Any:
        keywords = {**self.defaults, **arguments}
        positional = [keywords.pop(name) for name in self.positional]
        return self._body(*positional, *keywords.pop(self.rest or "", ()), **keywords)

    def _abandon(self, judgement: Judgement, reason: str) -> None:
        judgement.skip([REMAINING], reason)

    def _unknown_argument(self, judgement: Judgement, name: str, accepted: Collection[str] | None) -> None:
        """A newer kernel may take more than its contract knows, so only a likely slip is reported."""
        unused = self.names - judgement.arguments.keys()
        meant = self.renamed.get(name) or nearest(name, unused, 0.85 if accepted is None else 0.6)
        if meant is None or (accepted is not None and name in accepted):
            judgement.skip([f"argument {name}"], NOT_KNOWN)
            return
        found = misspelt(self.name, name, meant, name in self.renamed or accepted is not None, judgement.arguments)
        judgement.violate(Rule(found.rule, "", found.level), lambda: found)


def misspelt(function: str, name: str, meant: str, certain: bool, arguments: Mapping[str, Any]) -> Finding:
    rule = Rule(UNKNOWN_ARGUMENT, "", "error" if certain else "warning", hint=f"did you mean {meant}?")
    clash = f"{function.rpartition('.')[2]} has no parameter {name}, but it has {meant}"
    return finding(rule, clash, [name], arguments, "")
