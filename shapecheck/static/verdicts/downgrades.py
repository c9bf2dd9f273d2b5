"""Failures that are certain on their path, but rest on a configuration that may not exist. They are warnings."""

from shapecheck.static.interpreter.records import Obligation
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import Tag
from shapecheck.static.symbolic.values import mentioned
from shapecheck.static.verdicts.search import Failure, circumstances


def proviso_for(obligation: Obligation, failure: Failure) -> str | None:
    """The proviso under which the failure happens, if it has one."""
    if obligation.rule.level != "error":
        return None
    used = t.inputs(t.symbols(obligation.condition))
    if obligation.is_kernel and not obligation.is_relation and used and all(Tag.MODEL in s.tags for s in used):
        return "for a model of these sizes"
    path = [
        part for each in (*obligation.path, *failure.choices) if isinstance(each, t.Term) for part in t.conjuncts(each)
    ]
    state = circumstances(*path)
    # The shapes that a convention gives are those of the usual mode.
    is_given = not obligation.op and any(Tag.MODEL in s.tags for s in mentioned(*obligation.values.values()))
    for part in path:
        # Engines name their modes with strings, and forbid many combinations far from the code that tests them.
        _, code = (part.op == "zero" and t.fixed_by(part)) or (None, 0)
        if isinstance(mode := t.constant_of(code), str) and (set() < circumstances(part) < state or is_given):
            return f"if the mode {mode!r} goes with the other conditions"
    return None
