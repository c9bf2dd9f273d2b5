"""Asks z3 whether conditions can hold together. Its budget counts work, not seconds, so that verdicts repeat."""

import functools
import math
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

from shapecheck.static.symbolic import rewriting
from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.sequences import SHORT
from shapecheck.static.symbolic.terms import Bool, Int, Symbol, Tag, Term

WORK_LIMIT = 150_000
_MAX_INDICES = 14


class Undecided(Exception):
    """The solver ran out of work."""


class Model:
    """Values for the symbols. One that the conditions did not mention is 1, or false."""

    def __init__(self, values: dict[Term, Any]) -> None:
        self._values = values
        self.arrays: dict[tuple[Symbol, int], int] = {}
        self.variables = {term: value for term, value in values.items() if term.op == "var"}
        for term in [term for term in values if term.op == "at"]:
            self.arrays[term.args[0], self.value(term.args[1])] = values[term]

    def value(self, term: Any) -> Any:
        if type(term) is not Term:
            return term
        if term not in self._values:
            self._values[term] = self._compute(term)
        return self._values[term]

    def _compute(self, term: Term) -> Any:
        op, value = term.op, self.value
        if op == "var":
            return False if term.is_bool else 1
        if op == "at":
            return self.arrays.get((term.args[0], value(term.args[1])), 1)
        if op in ("ite", "branch"):
            return value(term.args[1] if value(term.args[0]) else term.args[2])
        args = list(map(value, term.args))
        if op == "sum":
            return args[0] + sum(c * part for c, part in zip(args[1::2], args[2::2], strict=True))
        if op == "div":
            return args[0] // args[1] if args[1] else 0
        if op in ("product", "and"):
            return math.prod(args) if op == "product" else all(args)
        return args[0] <= 0 if op == "nonpositive" else not args[0]

    def pinned(self, kind: str) -> list[Bool]:
        """Conditions that hold every symbol of one kind to its value here."""
        found = [(term, value) for term, value in self.variables.items() if t.symbol_of(term).kind == kind]
        found += [(t.element(array, at), value) for (array, at), value in self.arrays.items() if array.kind == kind]
        return [(term if value else t.negate(term)) if term.is_bool else t.equal(term, value) for term, value in found]


def closure(found: Iterable[Symbol]) -> list[Symbol]:
    """These symbols and all that their facts mention, in a fixed order."""
    seen, queue = set(found), list(found)
    for symbol in queue:
        more = t.symbols(*symbol.facts, *[part for fact in symbol.every for part in fact]) - seen
        seen |= more
        queue += more
    return sorted(seen - t.INDEX.symbols, key=t.by_age)


def parts_of(conditions: Iterable[Any], known: Container[Any] = ()) -> list[Term]:
    """Every term inside, each after its own parts, but for those that are `known` with their parts."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        for arg in term.args:
            if type(arg) is Term and arg not in seen and arg not in known:
                visit(arg)
        seen[term] = None

    for condition in conditions:
        if type(condition) is Term and condition not in seen and condition not in known:
            visit(condition)
    return list(seen)


def leaves_of(*terms: Any) -> list[Term]:
    return sorted(t.leaves(*terms), key=t.by_age)


def with_facts(conditions: Sequence[Bool], mentioned: Sequence[Any], exact: bool, short: bool) -> list[Bool]:
    """The conditions and the facts about their symbols. Quantified facts are stated for the positions in use.

    `exact` adds the first few positions, and `short` says that sequences have no others.
    """
    found = closure(t.symbols(*conditions, *mentioned))
    facts = [fact for symbol in found for fact in symbol.facts]
    quantified = [fact for symbol in found for fact in symbol.every]
    if not quantified:
        return _with_sizes([*conditions, *facts], mentioned)
    used: dict[Int, None] = dict.fromkeys(range(SHORT) if exact else ())
    for term in leaves_of(*conditions, *mentioned, *facts):
        if term.op == "at":
            used[term.args[1]] = None
        elif term.op == "var" and Tag.INDEX in t.symbol_of(term).tags:
            used[term] = None
    positions = [index for index in used if t.INDEX.symbols.isdisjoint(t.symbols(index))][:_MAX_INDICES]
    for guard, length, body in quantified:
        for index in range(min(length, 64)) if isinstance(length, int) else positions[: SHORT if short else None]:
            facts.append(t.memo((guard, length, body, index), functools.partial(_instance, guard, length, body, index)))
        if short and not isinstance(length, int):
            facts.append(t.at_most(length, SHORT))
    return _with_sizes([*conditions, *facts], mentioned)


def _with_model_sizes(full: list[Bool], conditions: Sequence[Bool]) -> list[Bool]:
    """Where the conditions fix a size of the model, products with it become linear."""
    fixed = {c: pair for c in conditions if type(c) is Term and c.op == "zero" and (pair := t.fixed_by(c))}
    sizes = {size: value for size, value in fixed.values() if size.op == "var" and Tag.MODEL in t.symbol_of(size).tags}
    if not sizes:
        return full
    key = frozenset(sizes.items())
    return [
        c if type(c) is not Term or c.is_linear else t.memo((key, c), functools.partial(rewriting.substitute, c, sizes))
        for c in full
    ]


def _signs_of_products(conditions: Sequence[Bool]) -> list[Bool]:
    """The least that should be known of a product that is taken as one more unknown."""

    def facts(condition: Term) -> list[Bool]:
        products = [term for term in parts_of([condition]) if term.op == "product"]
        return [t.implies(t.all_of(*[t.below(0, factor) for factor in p.args]), t.below(0, p)) for p in products]

    goal = conditions[0] if conditions else True
    return t.memo(("signs", goal), lambda: facts(goal)) if type(goal) is Term and not goal.is_linear else []


def _instance(guard: Bool, length: Int, body: Bool, index: Int) -> Bool:
    return t.implies(t.all_of(guard, t.at_most(0, index), t.below(index, length)), rewriting.at_index(body, index))


def sizes_in(conditions: Iterable[Any]) -> list[Term]:
    """The sizes of tensors of unknown rank."""
    return [term for term in leaves_of(*conditions) if term.op == "at" and Tag.SIZE in term.args[0].tags]


def _with_sizes(conditions: list[Bool], mentioned: Sequence[Any]) -> list[Bool]:
    return conditions + [t.at_most(0, size) for size in sizes_in([*conditions, *mentioned])]


def _text(term: Any) -> str:
    if type(term) is Term:
        return f"t{term.id}"
    if isinstance(term, bool):
        return str(term).lower()
    return str(term) if term >= 0 else f"(- {-term})"


_FORMS = {"product": "(* {})", "div": "(div {})", "zero": "(= {} 0)", "nonpositive": "(<= {} 0)", "not": "(not {})"}
_FORMS |= {"and": "(and {})", "ite": "(ite {})", "branch": "(ite {})"}


class Solver:
    """z3's older arithmetic is the quicker one on linear conditions, and weak on others, so each has a context.

    Unless an answer must be `true_to_products`, a product of unknowns is one more unknown. That can only make
    more things seem possible.
    """

    def __init__(self) -> None:
        self._linear, self._general = (
            _Context(is_linear=True),
            _Context(is_linear=False),
        )
        self.asked = 0
        self._answers: dict[Any, Model | bool | None] = {}

    def possible(self, conditions: Sequence[Bool], exact: bool = False) -> bool:
        return self._ask(conditions, (), exact, False, False, False) is not False

    def example(
        self,
        conditions: Sequence[Bool],
        mentioned: Sequence[Any] = (),
        short: bool = True,
        true_to_products: bool = False,
    ) -> Model | None:
        """Values that meet the conditions, also for the `mentioned` terms."""
        answer = self._ask(conditions, mentioned, True, short, True, true_to_products)
        return answer if isinstance(answer, Model) else None

    def _ask(
        self,
        conditions: Sequence[Bool],
        mentioned: Sequence[Any],
        exact: bool,
        short: bool,
        values: bool,
        true_to_products: bool,
    ) -> Any:
        if False in conditions:
            return False
        key = (frozenset(conditions), tuple(mentioned), exact, short, values, true_to_products)
        if key not in self._answers:
            self.asked += 1
            full = _with_model_sizes(with_facts(conditions, mentioned, exact, short), conditions)
            is_linear = all(
                term.is_linear if true_to_products else not term.multiplies_admitted
                for term in full
                if isinstance(term, Term)
            )
            full += _signs_of_products(conditions) if is_linear else []
            self._answers[key] = (self._linear if is_linear else self._general).solve(full, mentioned, values)
        if self._answers[key] is None:
            raise Undecided
        return self._answers[key]


class _Context:
    """Terms go to z3 as SMT-LIB text, which is several times quicker than building its Python objects."""

    def __init__(self, is_linear: bool) -> None:
        self._is_linear, options = is_linear, f"(set-option :smt.arith.solver {2 if is_linear else 6})"
        self._options = f"{options}(set-option :rlimit {WORK_LIMIT})(set-option :random-seed 0)"
        self._context: Any = None
        self._declared: set[Term | Symbol] = set()

    def solve(self, conditions: list[Bool], mentioned: Sequence[Any], values: bool) -> Model | bool | None:
        declarations = list(map(self._declare, parts_of([*conditions, *mentioned], self._declared)))
        asserted = " ".join(_text(condition) for condition in conditions if condition is not True)
        answer = self._run(f"{''.join(declarations)}(push)(assert (and true {asserted}))(check-sat)").strip()
        result: Model | bool | None = {"sat": True, "unsat": False}.get(answer)
        if result and values:
            leaves = leaves_of(*conditions, *mentioned)
            listing = self._run(f"(get-value ({' '.join(map(_text, leaves))}))") if leaves else ""
            found = re.findall(r"\(t\d+\s+(true|false|\d+|\(- \d+\))\)", listing)
            numbers = [text == "true" if text[0] in "tf" else int(text.strip("()").replace(" ", "")) for text in found]
            result = Model(dict(zip(leaves, numbers, strict=True))) if len(found) == len(leaves) else None
        self._run("(pop)")
        return result

    def _declare(self, term: Term) -> str:
        self._declared.add(term)
        sort, prefix = "Bool" if term.is_bool else "Int", ""
        multiplies = term.op == "product" or (term.op == "div" and isinstance(term.args[1], Term))
        if term.op == "var" or (multiplies and self._is_linear):
            return f"(declare-const t{term.id} {sort})"
        if term.op == "at":
            array = term.args[0]
            prefix = "" if array in self._declared else f"(declare-fun a{array.id} (Int) Int)"
            self._declared.add(array)
            body = f"(a{array.id} {_text(term.args[1])})"
        elif term.op == "sum":
            pairs = zip(term.args[1::2], term.args[2::2], strict=True)
            body = f"(+ {_text(term.args[0])} {' '.join(f'(* {_text(c)} {_text(part)})' for c, part in pairs)})"
        elif term.op == "div" and multiplies:  # z3 keeps a remainder from being negative, where Python rounds down.
            a, b = map(_text, term.args)
            body = f"(ite (> {b} 0) (div {a} {b}) (div (- {a}) (- {b})))"
        else:
            body = _FORMS[term.op].format(" ".join(map(_text, term.args)))
        return f"{prefix}(define-fun t{term.id} () {sort} {body})"

    def _run(self, commands: str) -> str:
        import z3

        if self._context is None:
            self._context = z3.Context()
            commands = self._options + commands
        try:
            return str(z3.Z3_eval_smtlib2_string(self._context.ref(), commands))
        except z3.Z3Exception:  # The work limit can strike outside check-sat, and leaves the context unusable.
            self._context, self._declared = None, set()
            raise Undecided from None
