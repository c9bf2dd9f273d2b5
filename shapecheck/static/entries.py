"""Checks one file: chooses where to start interpreting, and accounts for every call that has a contract."""

import ast
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Container, Mapping, Set
from pathlib import Path
from typing import Any

from shapecheck.core.base.errors import ContractError
from shapecheck.core.base.judgement import REMAINING
from shapecheck.core.contracts.conventions import CONVENTIONS
from shapecheck.core.contracts.loading import raised_in_pack
from shapecheck.static.assembly import FullGlobals
from shapecheck.static.contracts import bodies, conventions, decorated
from shapecheck.static.contracts.declared import Declared, declared_by
from shapecheck.static.contracts.inputs import SymbolicInputs
from shapecheck.static.interpreter import calls, instances, objects
from shapecheck.static.interpreter.interpreter import Exhausted, Interpreter
from shapecheck.static.interpreter.records import Records
from shapecheck.static.interpreter.state import PathEnded
from shapecheck.static.source import spelling
from shapecheck.static.source.index import Site, Source
from shapecheck.static.source.reach import ALLOCATORS
from shapecheck.static.source.syntax import Definition, calls_in, descendants, name_of, statements, summary_of
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.definitions import Class, Function
from shapecheck.static.symbolic.values import Value
from shapecheck.static.uncovered import kernel_calls
from shapecheck.static.verdicts.judge import Judge
from shapecheck.static.verdicts.results import UNDECIDED, Results

# The steps for a function that only calls others which have checks. Those get a run of their own if it ends early.
DISTANT_BUDGET = 2000
MODEL_BUDGET = 20_000


class FileCheck:
    def __init__(self, globals: FullGlobals, source: Source, checked: Container[Path]) -> None:
        self.globals, self.source, self.results = globals, source, Results(files=1)
        self.judge = Judge(globals, checked, self.results)
        self.uses_mocks = spelling.uses_mocks(source)
        self.entered: set[ast.AST] = set()
        self.started: set[ast.AST] = set()
        self.let_go: dict[ast.AST, Function] = {}
        self.stopped: dict[ast.AST, str] = {}

    def run(self) -> Results:
        globals, source = self.globals, self.source
        functions = [self._function(*found) for found in source.functions]
        every = [function for function in functions if "contract_for" not in function.decorators]
        functions = [function for function in every if globals.reach.is_entry(source, function.node)]
        self._start_at_conventions()
        for function in functions:
            if (declared := declared_by(self._interpreter(), function)) is not None:
                for rank, by_default in itertools.product(decorated.batch_ranks(declared), self._instances(function)):
                    if function.node not in self.stopped:
                        self._interpret(
                            function, functools.partial(self._check_body, function, declared, rank, by_default)
                        )
        top = globals.top_level(source)
        called = {name_of(call.func) for call in calls_in(top.node)}
        if not called.isdisjoint(globals.reach.names(source)) or self._builds_a_model(called):
            self._start_at(top)
        # Callers go first, so that a helper is seen with its real arguments.
        used = frozenset().union(*[summary_of(f.node).names - {f.qualname.rpartition(".")[2]} for f in functions])
        for function in sorted(
            functions, key=lambda f: f.qualname.rpartition(".")[2] in used or f.qualname.count(".") > bool(f.owner)
        ):
            if function.node not in self.entered:
                self._start_at(function)
        for function in (*functions, top):
            self._account_for(function)
        self._start_at_callbacks(functions)
        self._start_at_methods(every, spelt := dict(kernel_calls(globals, source)))
        for function in every:
            node, owner = function.node, function.owner
            if node not in self.entered and (
                globals.reach.has_own_shapes(node) or (owner is not None and spelling.has_layers(node, owner.node))
            ):
                self._start_at(function, alone=True)
        for call in source.nodes if "shapecheck" in source.text or "jaxtyped" in source.text else ():
            if isinstance(call, ast.Call) and self._wraps_by_hand(call):
                self._undecided(top, REMAINING, "a contract is followed only as a decorator", call)
        self.results.without_contract.update(spelt)
        return self.results

    def _start_at_methods(self, functions: list[Function], spelt: Mapping[Site, str]) -> None:
        """A call of what may be a kernel's method, such as `plan`, shows only in a run of its function."""
        reach = self.globals.reach
        methods = [site for site, name in spelt.items() if not name.startswith(("torch.ops.", *reach.kernel_homes))]
        owners = {site.function for site in methods if site not in self.results.calls}
        for function in (
            functions if any(name[0].isupper() for name in reach.names(self.source) & reach.kernels) else ()
        ):
            if function.qualname in owners:
                self._interpret(function, lambda m, f=function: calls.run(m, f, self._arguments(m, f)), True)  # type: ignore[misc]

    def _wraps_by_hand(self, call: ast.Call) -> bool:
        """As in `contract("n > 0")(f)` and `contract(f)`."""
        takes_function = len(call.args) == 1 and isinstance(call.args[0], ast.Name | ast.Attribute | ast.Lambda)
        callee = call.func.func if isinstance(call.func, ast.Call) else call.func
        if not takes_function or name_of(callee) not in ("contract", "jaxtyped"):
            return False
        return callee is not call.func or not isinstance(self.globals.evaluate(call.args[0], self.source), str)

    def _instances(self, function: Function) -> list[bool]:
        """Whether to make `self` with the constructor's defaults, for each run."""
        is_method = function.owner and not function.qualname.endswith(".__init__")
        return (
            [False, True]
            if is_method and function.owner and instances.has_defaults(self._interpreter(), function.owner)
            else [False]
        )

    def _builds_a_model(self, called: Set[str]) -> bool:
        if called.isdisjoint(ALLOCATORS | {"randint"}):
            return False
        classes = [self.globals.global_name(self.source, name) for name in sorted(called) if name[:1].isupper()]
        return any(isinstance(cls, Class) and objects.is_module(self._interpreter(), cls) for cls in classes)

    def _start_at_callbacks(self, functions: list[Function]) -> None:
        """The calls that were followed are not all that such a function gets. Its other arguments are lost."""
        handed_on = spelling.handed_on(self.source) if functions else set()
        named = [
            f
            for f in functions
            if f.qualname.rpartition(".")[2] in handed_on and not any("property" in d for d in f.decorators)
        ]
        for function in {each.node: each for each in (*self.let_go.values(), *named)}.values():
            is_open = function.node not in self.started and self.globals.reach.leads_to_check(
                function.source, function.node
            )
            if is_open and function.node in self.entered and declared_by(self._interpreter(), function) is None:
                self._interpret(function, lambda m, f=function: calls.run(m, f, self._arguments(m, f, frozenset())))  # type: ignore[misc]

    def _function(self, qualname: str, node: Definition, owner: ast.ClassDef | None) -> Function:
        cls = self.globals.cls(owner, self.source, qualname.rpartition(".")[0]) if owner else None
        return self.globals.function(node, self.source, qualname, cls)

    def _interpreter(self) -> Interpreter:
        return self.globals.start(self.globals.top_level(self.source))

    def _interpret(
        self, function: Function, start: Callable[[Interpreter], object], on_unknown_arguments: bool = False
    ) -> None:
        m = self._interpreter()
        try:
            try:
                with contextlib.suppress(PathEnded):
                    start(m)
            except Exhausted:
                self.stopped[function.node] = "the budget of steps is spent"
                if m.limit > DISTANT_BUDGET and not m.errors_only:
                    self._undecided(function, REMAINING, self.stopped[function.node])
            else:
                self.entered |= m.records.entered.keys()
                self.results.called.update(map(_place_of, filter(self._is_served, m.records.entered.values())))
            self.let_go |= m.records.let_go
            records = self._without_mocked(m.records) if self.uses_mocks else m.records
            self.judge.judge(records, _place_of(function) if on_unknown_arguments else None)
        except Exception as error:
            if sys.flags.dev_mode:
                raise
            place = raised_in_pack(error)
            is_packs = place or isinstance(error, ContractError)
            self.stopped[function.node] = f"a fault in {'a pack' if is_packs else 'shapecheck'}"
            self._undecided(function, REMAINING, self.stopped[function.node])
            cause = f"{error!r:.400}{place}"
            self.results.faults.append(f"{self.source.path}: {function.qualname} was not fully checked: {cause}")
        self.entered |= set() if m.errors_only else {function.node}

    def _is_served(self, callee: Function) -> bool:
        """Whether this file's calls show what a function of another file is given. A test's calls do not."""
        ours, theirs = (source.name.split(".") for source in (self.source, callee.source))
        is_test = self.uses_mocks or any(part.startswith("test") for part in ours)
        leads_to_check = callee.imported is None and self.globals.reach.leads_to_check(callee.source, callee.node)
        return callee.source is not self.source and ours[0] == theirs[0] and not is_test and leads_to_check

    def _without_mocked(self, records: Records) -> Records:
        """A test may give anything to a kernel that it has replaced. Only contracts in its own source still apply."""
        kept = []
        for obligation in records.obligations:
            if obligation.counted and not obligation.is_kernel:
                kept.append(obligation)
            elif obligation.counted and obligation.sites[-1].path == self.source.path:
                records.unchecked.append((obligation.sites, obligation.rule.name, "the file uses mocks"))
        records.obligations = kept
        return records

    def _undecided(self, function: Function, rule: str, reason: str, node: Any = None) -> Site:
        node = node or function.node
        line = getattr(node, "lineno", 1)
        last = line if node is function.node else node.end_lineno
        site = Site(self.source.path, line, getattr(node, "col_offset", 0), last, function.qualname)
        self.results.note(site, rule, UNDECIDED, reason)
        return site

    def _arguments(
        self, m: Interpreter, function: Function, sources: frozenset[t.Symbol] = t.OUTSIDE, by_default: bool = False
    ) -> dict[str, Value]:
        # The arguments of a parametrised test take only the values that are listed.
        bound = calls.unknown_arguments(m, function, frozenset() if "parametrize" in function.decorators else sources)
        if function.owner is not None and function.positional and "staticmethod" not in function.decorators:
            is_init = function.qualname.endswith(".__init__")
            fresh = (
                objects.instance_of(m, function.owner, "self", t.OUTSIDE)
                if is_init
                else instances.unknown_instance(m, function.owner, {}, (), by_default)
            )
            bound[function.positional[0]] = function.owner if "classmethod" in function.decorators else fresh
        return bound

    def _start_at(self, function: Function, alone: bool = False) -> None:
        """`alone` looks at its plain operations, and follows only the smallest of its calls."""

        def start(m: Interpreter) -> None:
            if function.owner is None and self._builds_a_model(summary_of(function.node).called):
                m.helper_budget = MODEL_BUDGET
            elif function.qualname != "<module>" and self.globals.reach.direct(self.source).isdisjoint(
                summary_of(function.node).names
            ):
                m.limit, m.helper_budget = DISTANT_BUDGET, DISTANT_BUDGET // (50 if alone else 8)
            calls.run(m, function, self._arguments(m, function))

        self.started.add(function.node)
        self._interpret(function, start, on_unknown_arguments=function.qualname != "<module>")

    def _check_body(
        self, function: Function, declared: Declared, rank: int | None, by_default: bool, m: Interpreter
    ) -> None:
        m.errors_only, m.limit = by_default, m.limit if declared.is_contract else MODEL_BUDGET
        decorated.check_body(m, function, declared, self._arguments(m, function, by_default=by_default), rank)

    def _start_at_conventions(self) -> None:
        globals, source = self.globals, self.source
        found = list(conventions.patched_in(self._interpreter(), source))
        for node in statements(source.tree.body):
            if isinstance(node, ast.ClassDef):
                own = [inner for inner in node.body if isinstance(inner, Definition)]
                has_checks = any(globals.reach.leads_to_check(source, inner) for inner in own)
                if has_checks or any(inner.name == c.method for inner in own for c in CONVENTIONS):
                    entries = conventions.entries_of(self._interpreter(), globals.cls(node, source, node.name))
                    found += [entry for entry in entries if has_checks or entry.method.node in own]
        for entry in found:
            if not getattr(declared_by(self._interpreter(), entry.method), "is_contract", False):
                self._interpret(entry.method, functools.partial(self._follow, entry))

    def _follow(self, entry: conventions.Entry, m: Interpreter) -> None:
        convention = entry.convention
        m.excluded = frozenset(convention.excluded)
        given = convention.inputs(maker := SymbolicInputs(m, entry))
        bound = conventions.arguments(m, entry, given)
        inputs = {**given, "self": bound[entry.method.positional[0]]}
        if not all(conventions.call_first(m, entry, inputs["self"], *call) for call in maker.earlier):
            return
        postcondition = convention.postcondition and functools.partial(
            bodies.postcondition, m, convention.postcondition, inputs
        )
        calls.run(m, entry.method, bound, postcondition)

    def _account_for(self, function: Function) -> None:
        """A call that no path reached gets a run of its own function, and failing that counts as undecided."""
        for attempt in range(2):
            reached = {
                (site.line, site.column, site.last_line) for site in self.results.calls if site.path == self.source.path
            }
            missed = [
                call
                for call in calls_in(function.node)
                if (call.lineno, call.col_offset, call.end_lineno) not in reached
            ]
            missed = [call for call in missed if self._has_contract(call)]
            is_fresh = function.node not in self.started and function.qualname != "<module>"
            if attempt or not missed or not is_fresh or declared_by(self._interpreter(), function):
                break
            self._start_at(function)
        for call in missed:
            reason = self.stopped.get(function.node, "no path that the checker follows reaches this call")
            self.results.calls.add(self._undecided(function, REMAINING, reason, call))

    def _has_contract(self, call: ast.Call) -> bool:
        func = call.func.value if isinstance(call.func, ast.Subscript) else call.func
        parts = descendants(func)
        if not all(isinstance(part, ast.Name | ast.Attribute) for part in parts):
            return False
        if self.globals.reach.names(self.source).isdisjoint(map(name_of, parts)):
            return False
        callee = self.globals.evaluate(func, self.source)
        if isinstance(func, ast.Attribute) and func.attr in self.globals.reach.declared(self.source) - {
            "forward",
            "__init__",
        }:
            return True  # A method of some object.
        is_decorated = isinstance(callee, Function | Class) and declared_by(self._interpreter(), callee) is not None
        return is_decorated or self.globals.contract_of(callee) is not None


def _place_of(function: Function) -> Site:
    node = function.node
    return Site(function.source.path, node.lineno, node.col_offset, node.lineno, function.qualname)
