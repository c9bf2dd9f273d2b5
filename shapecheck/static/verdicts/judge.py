"""Judges what one run of the interpreter recorded."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from shapecheck.cases.values import Encoder
from shapecheck.core.base.waivers import waived_in
from shapecheck.static.interpreter.globals import Globals
from shapecheck.static.interpreter.records import Obligation, Records
from shapecheck.static.models.vocabulary import may_be_capturing
from shapecheck.static.source.index import Site
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.solver import Solver, Undecided, closure, leaves_of
from shapecheck.static.symbolic.terms import Tag
from shapecheck.static.verdicts import counterexamples
from shapecheck.static.verdicts.cases import case_of
from shapecheck.static.verdicts.concrete import Concretiser
from shapecheck.static.verdicts.downgrades import proviso_for
from shapecheck.static.verdicts.prefilter import may_be_proved
from shapecheck.static.verdicts.results import PROVED, UNDECIDED, Problem, Results, origin_of
from shapecheck.static.verdicts.search import Search

QUESTIONS_PER_RULE = 40


class Judge:
    """Reports on the `checked` files. A failure in any other file is reported at the call that leads there."""

    def __init__(self, globals: Globals, checked: Container[Path], results: Results) -> None:
        self.globals, self.checked, self.results = globals, checked, results
        self.solver = Solver()
        self.spent: Counter[tuple[Site, str]] = Counter()

    def judge(self, records: Records, entry: Site | None) -> None:
        """`entry` is the function that the run started at, if nothing was known about its arguments."""
        self.results.calls |= {site for site in records.calls if site.path in self.checked}
        for obligation in records.obligations:
            self._judge(obligation, records, entry)
        for sites, finding, example in records.warnings:
            if sites[-1].path in self.checked and not self._is_waived(finding.rule, sites):
                self.results.add(Problem(sites[-1], finding, list(sites[:-1]), example))
        for sites, rule, reason in records.unchecked:
            if sites and sites[-1].path in self.checked:
                self.results.note(sites[-1], rule, UNDECIDED, reason, entry)

    def _is_waived(self, rule: str, sites: Sequence[Site]) -> bool:
        if rule in self.globals.settings.ignore:
            return True
        texts = [(self.globals.index.source(site.path).text, site) for site in sites]
        return any(
            rule in waived_in(text.split("\n")[site.line - 1 : site.last_line])
            for text, site in texts
            if "shapecheck:" in text
        )

    def _judge(self, obligation: Obligation, records: Records, entry: Site | None) -> None:
        rule, sites = obligation.rule.name, obligation.sites
        own = [at for at, site in enumerate(sites) if site.path in self.checked]
        is_here = bool(own) and own[-1] == len(sites) - 1
        if not own or not (is_here or obligation.op):
            return
        site = sites[own[-1]]
        trace = [other for other in sites if other is not site]
        known = self.results.routes.get((site, rule, origin_of([*trace, site])))
        if known and known.finding.level == obligation.rule.level:
            return
        if not obligation.counted and not _is_worth_judging(obligation):
            return
        wants_proof = is_here and obligation.counted and self.results.is_open_to_proof(site, rule, entry)
        try:
            outcome = self._outcome(obligation, records, wants_proof) if obligation.condition is not True else None
        except Undecided:
            outcome = "the solver's budget is spent"
        if isinstance(outcome, Problem) and self._is_waived(rule, sites):
            outcome = "waived"
        if isinstance(outcome, Problem):
            outcome.site, outcome.trace = site, trace
            self.results.add(outcome)
        elif is_here and obligation.counted:
            self.results.note(site, rule, UNDECIDED if outcome else PROVED, outcome or "", entry)

    def _outcome(self, obligation: Obligation, records: Records, wants_proof: bool) -> Problem | str | None:
        """The problem, the reason why it is undecided, or None if it is proved."""
        if_captured = may_be_capturing() in t.leaves(obligation.guard, obligation.condition)
        extra: list[t.Bool] = [may_be_capturing(), *obligation.given] if if_captured else []
        if _rests_on_placeholder(obligation):
            return "an argument is None only on some paths"
        if wants_proof and may_be_proved(obligation) and Search(self.solver, obligation, records).is_proved():
            return None
        key, asked = (obligation.sites[-1], obligation.rule.name), self.solver.asked
        if self.spent[key] > QUESTIONS_PER_RULE:
            raise Undecided
        symbols = closure(t.symbols(obligation.condition, obligation.guard, *obligation.path))
        extra += [condition for symbol in symbols for condition in symbol.believed]
        failure, proviso = Search(self.solver, obligation, records, extra).failure(), None
        axes, sizes = (_tagged(obligation, tag) for tag in (Tag.NAMED, Tag.OF_LAYER))
        if failure is None and axes:
            failure = Search(self.solver, obligation, records, [*extra, *_apart(axes, 1)]).failure()
            needs_none = obligation.admits_all or obligation.rule.level == "warning"
            proviso = None if needs_none else "for sizes that the annotations allow"
        if failure is None and sizes and obligation.counted and not obligation.is_kernel:
            failure = Search(self.solver, obligation, records, [*extra, *_apart(axes, 1), *_apart(sizes, 2)]).failure()
            proviso = "unless the layer is built with equal or tiny sizes"
        searched = self.solver.asked
        self.spent[key] += searched - asked
        if failure is None:
            return _unknowns(obligation) if wants_proof else "undecided"
        model = counterexamples.example_of(self.solver, obligation, failure)
        self.spent[key] += self.solver.asked - searched
        concrete = Concretiser(model) if model else None
        finding = obligation.confirm(concrete) if concrete else None
        if model is None or concrete is None or finding is None:
            return "a counterexample was not confirmed"
        if proviso := proviso or ("if this call is captured" if if_captured else proviso_for(obligation, failure)):
            finding = dataclasses.replace(finding, level="warning", message=f"{proviso}: {finding.message}")
        del self.spent[key]  # Another route to this call gets a budget of its own.
        encoder = Encoder((), (), True, lambda _: None)
        example: dict[str, Any] = {
            name: encoder.encode(_plain(concrete(obligation.values[name])))
            for name in finding.parameters
            if name in obligation.values
        }
        example |= counterexamples.inputs_of(obligation, failure, model)
        branches = counterexamples.conditions_of(obligation, failure, model, records.branches)
        conditions = [(branch.site, counterexamples.condition_text(branch, truth)) for branch, truth in branches]
        finding, case = dataclasses.replace(finding, op=obligation.op), None
        if obligation.op:
            arguments = {name: concrete(value) for name, value in obligation.values.items()}
            case = case_of(finding, arguments, if_captured or obligation.in_graph)
        return Problem(obligation.sites[-1], finding, [], example, conditions, case)


def _tagged(obligation: Obligation, tag: Tag) -> list[t.Term]:
    return [leaf for leaf in leaves_of(obligation.condition) if tag in t.symbol_of(leaf).tags and not leaf.is_bool]


def _apart(sizes: list[t.Term], above: int) -> list[t.Bool]:
    """Code may leave out that a size has some value. Its names do say that two sizes need not be equal, or tiny."""
    differ = [t.negate(t.equal(a, b)) for a, b in itertools.combinations(sizes, 2)]
    return [*differ, *(t.below(above, size) for size in sizes)]


def _plain(value: Any) -> Any:
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def _is_worth_judging(obligation: Obligation) -> bool:
    """In code without a contract, an operation is judged only if nothing in its condition is unknown."""
    condition = obligation.condition
    if isinstance(condition, bool):
        return not condition
    return condition.has_branch or any(
        all(s.kind == "admitted" or Tag.NAMED in s.tags for s in t.inputs(part.symbols))
        for part in t.conjuncts(condition)
    )


def _rests_on_placeholder(obligation: Obligation) -> bool:
    """Engines start fields as None and test other flags before using them, which looks like a path but is none."""
    if not obligation.on_placeholder:
        return False
    return any(s.kind != "admitted" or Tag.SETTING in s.tags for s in t.inputs(t.symbols(*obligation.path)))


def _unknowns(obligation: Obligation) -> str:
    used = [
        s for part in (obligation.condition, obligation.guard) for s in sorted(t.inputs(t.symbols(part)), key=t.by_age)
    ]
    names = list(dict.fromkeys(s.name for s in used if s.kind == "unknown" and s not in t.OUTSIDE))
    if not names:
        return "it fails only for inputs that may not occur"
    return "nothing is known about " + ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
