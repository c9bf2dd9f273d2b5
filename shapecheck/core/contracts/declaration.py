"""A contract declared by annotations and rule strings, and how a call is judged against it."""

import ast
import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from shapecheck.core.base import counts, expressions
from shapecheck.core.base.errors import ContractError
from shapecheck.core.base.findings import Finding
from shapecheck.core.base.functions import ModuleScope
from shapecheck.core.base.judgement import AFTER_ERROR, Judgement, active
from shapecheck.core.base.rules import Rule
from shapecheck.core.messages import mismatches
from shapecheck.core.messages.wording import Wording, finding
from shapecheck.core.specs import specs
from shapecheck.core.specs.annotations import Reader
from shapecheck.core.specs.matching import Bindings, Place
from shapecheck.core.specs.names import classify, reads_for
from shapecheck.core.specs.specs import ANYTHING, Spec
from shapecheck.core.values.reading import skip_reason
from shapecheck.core.values.reads import GUARDS, Reads
from shapecheck.core.values.unknown import Unknown


@dataclass
class Condition:
    """A rule written as a string. `names` says which of its names are parameters and axes."""

    text: str
    tree: ast.expr
    names: dict[str, tuple[str, str]] = field(default_factory=dict)

    @staticmethod
    def parse(text: object) -> "Condition":
        if not isinstance(text, str) or not text.strip():
            raise ContractError(f"a rule is a Python expression in a string, not {text!r}")
        try:
            tree = expressions.parse(text)
        except ValueError as error:
            raise ContractError(f"the rule {error}") from None
        if isinstance(tree, ast.Tuple | ast.List | ast.GeneratorExp | ast.Lambda | ast.JoinedStr):
            raise ContractError(f"the rule {text!r} can never fail; join conditions with 'and', or use all(...)")
        if isinstance(tree, ast.Constant) and isinstance(tree.value, str):
            raise ContractError(f"the rule {text!r} can never fail; it has a pair of quotes too many")
        return Condition(text.strip(), tree)

    @property
    def rule(self) -> Rule:
        return Rule(self.text, "")


class Declaration:
    """`faces` are the decorated function and its wrapper. `@no_type_check` on either waives the annotations."""

    faces: Sequence[object] = ()

    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        reader: Reader,
        rules: Sequence[Condition] = (),
        ensures: Sequence[Condition] = (),
        arrays_only: bool = False,
        declared_by: Mapping[str, type] | None = None,
    ) -> None:
        self.name, self.rules, self.ensures = name, rules, ensures
        self.signature, self.parameters = signature, list(signature.parameters)
        self._scope = ModuleScope(reader.function.scope)
        found = {
            p.name: _with_default(reader.read(p.annotation, p.name, arrays_only, (declared_by or {}).get(p.name)), p)
            for p in signature.parameters.values()
        }
        # A union chooses by the axes that are bound already, so it goes last.
        self.specs = {n: s for n, s in sorted(found.items(), key=lambda i: _is_union(i[1])) if s is not ANYTHING}
        self.result = ANYTHING if arrays_only else reader.read(signature.return_annotation, "the result")
        self.axes = reader.finish()
        self.integer_axes = [name for name in self.parameters if name in self.axes]
        self.shared = frozenset([*self.axes, *(n for n, s in self.specs.items() if _holds_only(s, int))])
        self.integer_axes += [
            name for name in self.parameters if name in self._record_axes() and name not in self.integer_axes
        ]
        self.attributes = {a for formula, *_ in reader.formulas for a in expressions.attribute_names(formula.tree)}
        if ensures and "result" in self.parameters:
            raise ContractError("in ensures, 'result' is the returned value, but a parameter has that name")
        before = {*specs.axes_of(list(self.specs.values())), *self.integer_axes, *self._record_axes()}
        for condition in (*rules, *ensures):
            late = any(condition is other for other in ensures)
            values = [*self.parameters, "result"] if late else self.parameters
            axes = self.axes if late else [axis for axis in self.axes if axis in before]
            condition.names = classify(condition.tree, values, axes, self.scope, f"the rule {condition.text!r}")
            self.attributes |= expressions.attribute_names(condition.tree)
            self._refuse_uncalled_method(condition.tree, condition.text)
        self.attributes |= {
            n for r in reader.records.values() if isinstance(r, specs.Fields) for n in (*r.fields, *r.integer_axes)
        }
        self.attributes |= {name for formula, *_ in reader.formulas for _, name in formula.inputs.values()}

    @property
    def scope(self) -> dict[str, Any]:
        return self._scope.names

    def _refuse_uncalled_method(self, test: ast.expr, text: str) -> None:
        match test:
            case ast.BoolOp(values=parts):
                for part in parts:
                    self._refuse_uncalled_method(part, text)
            case ast.UnaryOp(op=ast.Not(), operand=part):
                self._refuse_uncalled_method(part, text)
            case ast.Attribute(value=ast.Name(id=name), attr=attr):
                spec = self.specs.get(name, ANYTHING) if name in self.parameters or name != "result" else self.result
                kinds = [part.kind for part in specs.walk(spec) if isinstance(part, specs.Array | specs.Instance)]
                if any(_is_method(kind, attr) for kind in kinds):
                    raise ContractError(f"in the rule {text!r}, {name}.{attr} is a method and always true; add ()")

    def _record_axes(self) -> set[str]:
        records = [r for spec in self.specs.values() for r in specs.walk(spec) if isinstance(r, specs.Fields)]
        for record in records:
            inner = [r for s in record.parts() for r in specs.walk(s) if isinstance(r, specs.Fields)]
            records += [r for r in inner if r not in records]
        return {axis for record in records for axis in specs.axes_of(record.parts())} & self.shared

    def bind(self, arguments: Mapping[str, Any], tracing: bool = False) -> Bindings:
        bindings = Bindings(arguments, self.shared, tracing)
        for name in self.integer_axes:
            bindings.count(name, arguments.get(name), Place(name, name))
        for name, spec in self.specs.items():
            if name in arguments:
                bindings.match(spec, arguments[name], Place(name, name))
        self._finish(bindings)
        return bindings

    def _finish(self, bindings: Bindings) -> None:
        bindings.finish()
        if bindings.mismatches and any(getattr(face, "__no_type_check__", False) for face in self.faces):
            bindings.mismatches = []

    def bind_result(self, bindings: Bindings, result: Any) -> None:
        bindings.mismatches, bindings.skips = [], []
        bindings.match(self.result, result, Place("result", "result"))
        self._finish(bindings)

    def judge(self, judgement: Judgement, arguments: Mapping[str, Any]) -> Bindings:
        token = active.set(judgement)
        try:
            bindings = self.bind(arguments)
            self._conclude(judgement, bindings, self.argument_rules, self.rules, arguments)
        finally:
            active.reset(token)
        return bindings

    def judge_result(self, judgement: Judgement, bindings: Bindings, result: Any) -> None:
        token = active.set(judgement)
        try:
            judgement.results = (result,)
            self.bind_result(bindings, result)
            values = {**bindings.arguments, "result": result}
            self._conclude(judgement, bindings, self.result_rules, self.ensures, values)
        finally:
            active.reset(token)

    @functools.cached_property
    def argument_rules(self) -> tuple[str, ...]:
        return _annotation_rules(list(self.specs.values()))

    @functools.cached_property
    def result_rules(self) -> tuple[str, ...]:
        return _annotation_rules([self.result])

    @property
    def rules_before(self) -> tuple[str, ...]:
        return (*self.argument_rules, *(condition.text for condition in self.rules))

    @property
    def rules_after(self) -> tuple[str, ...]:
        return (*self.result_rules, *(condition.text for condition in self.ensures))

    def reads(self, plain: Sequence[str], scope: Mapping[str, Any]) -> Reads:
        """How to guard a rule, given the names that its axes and its globals go by."""
        scalars = [name for name, spec in self.specs.items() if _holds_only(spec, object)]
        return reads_for([*plain, *scalars], scope, [*self.parameters, "result"])

    def _conclude(
        self,
        judgement: Judgement,
        bindings: Bindings,
        annotation_rules: Sequence[str],
        conditions: Sequence[Condition],
        values: Mapping[str, Any],
    ) -> None:
        held = set(annotation_rules)
        for mismatch in bindings.mismatches:
            rule = mismatches.rule_broken(mismatch)
            held.discard(rule.name)
            judgement.violate(rule, functools.partial(mismatches.explain, mismatch, values))
        for kind, reason in dict.fromkeys(bindings.skips):
            held.discard(mismatches.rule_of(kind).name)
            judgement.skip([mismatches.rule_of(kind).name], reason)
        for name in held:
            counts.held[name] += 1
        if any(m.kind != "dtype" for m in bindings.mismatches) and judgement.findings + judgement.repeats:
            judgement.skip([condition.text for condition in conditions], AFTER_ERROR)
            return
        for condition in conditions:
            self._apply(condition, judgement, bindings, values)

    def _apply(self, condition: Condition, judgement: Judgement, bindings: Bindings, values: Mapping[str, Any]) -> None:
        axes = {name: key for name, (kind, key) in condition.names.items() if kind == "axis"}
        namespace = {name: self.scope[name] for name in expressions.free_names(condition.tree) if name in self.scope}
        namespace |= GUARDS | {name: values[name] for name in condition.names if name not in axes}
        namespace |= {n: bindings.axes.get(key, Unknown(f"no argument binds the axis {n}")) for n, key in axes.items()}
        reads = self.reads(list(axes), self.scope)
        failure = None
        try:
            if expressions.evaluate(reads.used(condition.tree), namespace):
                counts.held[condition.text] += 1
                return
        except Exception as error:
            if reason := skip_reason(error):
                judgement.skip([condition.text], reason)
                return
            if isinstance(error, AttributeError) and inspect.ismodule(error.obj):
                raise ContractError(f"the contract of {self.name}: the rule {condition.text!r}: {error}") from None
            failure = error

        def explain() -> Finding:
            origins = {name: bindings.origins[key] for name, key in axes.items() if key in bindings.origins}
            notes = {name: mismatches.origin_text(*origin) for name, origin in origins.items()}
            clash = Wording(namespace, reads, notes=notes).clash(condition.tree, failure)
            blamed = [*(condition.names.keys() - axes), *(place.parameter for place, _ in origins.values())]
            return finding(condition.rule, clash, blamed, values, condition.text)

        judgement.violate(condition.rule, explain)


def _with_default(spec: Spec, parameter: inspect.Parameter) -> Spec:
    if spec is ANYTHING:
        return spec
    if parameter.kind == parameter.VAR_POSITIONAL:
        return specs.Items(spec.text, tuple, spec)
    if parameter.kind == parameter.VAR_KEYWORD:
        return specs.Items(spec.text, dict, spec, ANYTHING)
    if parameter.default is parameter.empty or hasattr(parameter.default, "dtype"):
        return spec
    trial = Bindings({}, ())
    trial.match(spec, parameter.default, Place("", ""))
    if not trial.mismatches:
        return spec
    default = specs.Scalar("None", type(None)) if parameter.default is None else specs.Default("", parameter.default)
    return specs.Either(spec.text, [*specs.options_of(spec), default])


def _is_method(kind: type | None, name: str) -> bool:
    found = inspect.getattr_static(kind, name, None)
    return callable(found) and inspect.isroutine(found) and not is_dataclass(kind)


def _is_union(spec: Spec) -> bool:
    return any(isinstance(s, specs.Either) and sum(map(specs.has_arrays, s.options)) > 1 for s in specs.walk(spec))


def _holds_only(spec: Spec, kind: type) -> bool:
    """Whether a value is a scalar of this kind or None; for `object`, any scalars, also in lists."""
    containers = (specs.Either, specs.Fixed, specs.Items) if kind is object else specs.Either
    return all(
        issubclass(s.kind, kind | None) if isinstance(s, specs.Scalar) else isinstance(s, containers)
        for s in specs.walk(spec)
    )


def _annotation_rules(found: list[Spec]) -> tuple[str, ...]:
    if any(map(specs.has_arrays, found)):
        return (mismatches.TYPE.name, mismatches.DTYPE.name, mismatches.SHAPE.name)
    return (mismatches.TYPE.name,) if any(spec is not ANYTHING for spec in found) else ()
