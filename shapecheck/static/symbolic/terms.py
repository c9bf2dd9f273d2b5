"""Integer and Boolean terms. Equal terms are one object, and Python's own ints and bools are the constants."""

import enum
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeGuard, TypeVar, overload

# An unknown input could be anything. Any value of an admitted one really occurs. A derived one follows from its facts.
Kind = Literal["unknown", "admitted", "derived"]
MAX_PRODUCT = 64
FIRST_CODE = 10**15

T = TypeVar("T")


class Tag(enum.StrEnum):
    """What a symbol stands for, where that bears on which counterexamples are believed."""

    ADJUSTS = "an unknown amount that may be made to suit an admitted one"
    AXIS = "an axis of an annotation"
    INDEX = "a position in a sequence"
    MODEL = "a size of the model"
    OF_LAYER = "an argument that a layer's constructor must be given"
    NAMED = "an axis of an annotation that need not admit every size"
    NUMEL = "the number of elements in a tensor of unknown rank"
    OF_RECORDS = "a sum or maximum over parts of records"
    OFFSETS = "where each request's tokens start"
    OPTIONS = "one of a few dtypes"
    PARAMETER = "an argument of the function that a run starts at"
    REQUESTS = "a number of requests"
    SETTING = "an environment variable"
    SIZE = "the sizes of a tensor of unknown rank"
    TOKENS = "a number of tokens"


class Symbol:
    """A variable, or an array of integers.

    `facts` always hold; each of `every` is (guard, length, body over INDEX). No proof rests on what is `believed`,
    but a failure may. `typical` holds in a counterexample, `preferred` where it can, and `in_graph` during capture.
    `sources` are the symbols that this one was computed from.
    """

    def __init__(self, name: str, kind: Kind, is_bool: bool = False, sources: Iterable["Symbol"] = ()) -> None:
        self.name, self.kind, self.is_bool, self.id = name, kind, is_bool, next(_table.ids)
        self.sources = frozenset(sources)
        self.facts: list[Bool] = []
        self.every: list[tuple[Bool, Int, Bool]] = []
        self.believed: list[Bool] = []
        self.typical: list[Bool] = []
        self.preferred: list[Bool] = []
        self.in_graph: list[Bool] = []
        self.tags: set[Tag] = set()
        self.least: Int | None = None  # Of an unknown amount that admitted ones bound from below.

    def __repr__(self) -> str:
        return self.name


class Term:
    __slots__ = ("args", "has_branch", "id", "is_bool", "is_linear", "leaves", "multiplies_admitted", "op", "symbols")

    def __init__(self, op: str, args: tuple[Any, ...], is_bool: bool) -> None:
        self.op, self.args, self.is_bool, self.id = op, args, is_bool, next(_table.ids)
        self.is_linear: bool = op != "product" and (op != "div" or type(args[1]) is not Term)
        self.has_branch: bool = op == "branch"
        for arg in args:
            if type(arg) is Term:
                self.is_linear &= arg.is_linear
                self.has_branch |= arg.has_branch

    symbols: frozenset[Symbol]
    leaves: frozenset["Term"]
    multiplies_admitted: bool

    def _fill_in(self, name: str) -> Any:
        """The three attributes above are worked out at their first use, which for most terms never comes."""
        op, parts = self.op, [arg for arg in self.args if type(arg) is Term]
        found: Any
        if name == "multiplies_admitted":
            multiplies = op == "product" or (op == "div" and type(self.args[1]) is Term)
            found = not self.is_linear and (
                (multiplies and all(s.kind != "unknown" and Tag.MODEL not in s.tags for s in self.symbols))
                or any(part.multiplies_admitted for part in parts)
            )
        elif name in ("symbols", "leaves"):
            sets = [getattr(part, name) for part in parts]
            if op in ("var", "at"):
                sets.append(frozenset([self.args[0] if name == "symbols" else self]))
            found = sets[0].union(*sets[1:]) if len(sets) > 1 else sets[0]
        else:
            raise AttributeError(name)
        setattr(self, name, found)
        return found

    if not TYPE_CHECKING:
        __getattr__ = _fill_in

    def __add__(self, other: "Int") -> "Int":
        return add(self, other)

    def __sub__(self, other: "Int") -> "Int":
        return add(self, other, -1)

    def __rsub__(self, other: "Int") -> "Int":
        return add(other, self, -1)

    def __mul__(self, other: "Int") -> "Int":
        return multiply(self, other)

    def __neg__(self) -> "Int":
        return multiply(self, -1)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return str(self.args[0].name) if self.op == "var" else f"{self.op}{self.args}"


Int = int | Term
Bool = bool | Term


# Sets of terms have no repeatable order. Wherever order matters, sort them by this.
by_age = operator.attrgetter("id")


class _Table:
    def __init__(self) -> None:
        self.ids = itertools.count(10)
        self.terms: dict[Any, Term] = {}
        self.memo: dict[Any, Any] = {}


_table = _Table()
# The position in the body of a quantified fact, or in the element of a sequence.
INDEX = Term("var", (Symbol("index", "derived"),), False)
# The sources of what comes from outside the checked code. A branch on that may go either way. Any other unknown has
# the one value that the code gives it, which the checker has lost.
OUTSIDE = frozenset([Symbol("the outside", "unknown")])


def reset() -> None:
    """Forget every term, so that one file's verdicts do not depend on the files before it."""
    _table.ids, _table.terms, _table.memo = itertools.count(100), {}, {}


def made() -> int:
    return len(_table.terms)


def memo(key: object, make: Callable[[], T]) -> T:
    found: T = _table.memo.get(key, _table)
    if found is _table:
        found = _table.memo[key] = make()
    return found


def _make(op: str, args: tuple[Any, ...], is_bool: bool = False) -> Term:
    key = (op, is_bool, args)
    term = _table.terms.get(key)
    if term is None:
        term = _table.terms[key] = Term(op, args, is_bool)
    return term


def variable(name: str, kind: Kind = "unknown", low: int | None = None, sources: Iterable[Symbol] = ()) -> Term:
    term = _make("var", (Symbol(name, kind, sources=sources),))
    if low is not None:
        symbol_of(term).facts.append(at_most(low, term))
    return term


def flag(name: str, kind: Kind = "unknown", sources: Iterable[Symbol] = ()) -> Term:
    return _make("var", (Symbol(name, kind, True, sources),), True)


def element(array: Symbol, index: Int) -> Term:
    return _make("at", (array, index))


def symbol_of(term: Term) -> Symbol:
    symbol: Symbol = term.args[0]
    return symbol


def symbols(*terms: object) -> frozenset[Symbol]:
    return frozenset().union(*[term.symbols for term in terms if type(term) is Term])


def leaves(*terms: object) -> frozenset[Term]:
    """The variables and array elements inside."""
    return frozenset().union(*[term.leaves for term in terms if type(term) is Term])


def inputs(found: Iterable[Symbol]) -> set[Symbol]:
    """These symbols, with each derived one replaced by those that it follows from."""
    result: set[Symbol] = set()
    for symbol in found:
        result |= inputs(symbol.sources) if symbol.kind == "derived" else {symbol}
    return result


def is_lost(symbol: Symbol) -> bool:
    is_given = symbol in OUTSIDE or any(s.kind == "unknown" and not is_lost(s) for s in inputs(symbol.sources))
    return symbol.kind == "unknown" and not is_given


def admitted(found: Iterable[Symbol]) -> set[Symbol]:
    return {symbol for symbol in inputs(found) if symbol.kind == "admitted"}


def is_known(*terms: object) -> bool:
    """Whether they follow from admitted inputs alone."""
    return all(symbol.kind == "admitted" for symbol in inputs(symbols(*terms)))


def is_int(value: object) -> TypeGuard[Int]:
    return type(value) is int or (type(value) is Term and not value.is_bool)


def is_bool(value: object) -> TypeGuard[Bool]:
    return type(value) is bool or (type(value) is Term and value.is_bool)


def same(a: object, b: object) -> bool:
    return a is b or (type(a) is int and type(b) is int and a == b)


_Polynomial = dict[tuple[Term, ...], int]


def polynomial(value: Int) -> _Polynomial:
    """The coefficient of each product of atoms; the constant has the empty product."""
    if isinstance(value, int):
        return {(): int(value)} if value else {}
    if value.op != "sum":
        return {_factors(value): 1}
    parts = dict(zip(map(_factors, value.args[2::2]), value.args[1::2], strict=True))
    return parts | {(): value.args[0]} if value.args[0] else parts


def _factors(term: Term) -> tuple[Term, ...]:
    return term.args if term.op == "product" else (term,)


def _from(parts: _Polynomial) -> Int:
    constant = parts.get((), 0)
    terms = [(f[0] if len(f) == 1 else _make("product", f), c) for f, c in parts.items() if f and c]
    if not terms:
        return constant
    if len(terms) == 1 and terms[0][1] == 1 and not constant:
        return terms[0][0]
    terms.sort(key=lambda pair: pair[0].id)
    return _make("sum", (constant, *[item for term, c in terms for item in (c, term)]))


def add(a: Int, b: Int, times: int = 1) -> Int:
    if isinstance(a, int) and isinstance(b, int):
        return a + times * b
    if type(b) is int and b == 0:
        return a
    found: Int | None = _table.memo.get(key := ("+", a, b, times))
    if found is None:
        found = _table.memo[key] = _added(a, b, times)
    return found


def _added(a: Int, b: Int, times: int) -> Int:
    parts = polynomial(a)
    for factors, coefficient in polynomial(b).items():
        parts[factors] = parts.get(factors, 0) + times * coefficient
    return _from(parts)


def multiply(a: Int, b: Int) -> Int:
    left, right = polynomial(a), polynomial(b)
    if len(left) * len(right) > MAX_PRODUCT or any(len(factors) > 12 for factors in (*left, *right)):
        return variable("product", sources=symbols(a, b))
    parts: _Polynomial = {}
    for (f, c), (g, d) in itertools.product(left.items(), right.items()):
        factors = tuple(sorted(f + g, key=by_age))
        parts[factors] = parts.get(factors, 0) + c * d
    return _from(parts)


def product(values: Iterable[Int]) -> Int:
    total: Int = 1
    for value in values:
        total = total * value
    return total


def _common(products: list[tuple[Term, ...]]) -> list[Term]:
    common = list(products[0])
    for factors in products[1:]:
        rest = list(factors)
        common = [atom for atom in common if atom in rest and rest.pop(rest.index(atom))]
    return common


def _without(parts: _Polynomial, atoms: list[Term], divisor: int) -> Int:
    result = {}
    for factors, coefficient in parts.items():
        rest = list(factors)
        for atom in atoms:
            rest.remove(atom)
        result[tuple(rest)] = coefficient // divisor
    return _from(result)


def divide(a: Int, b: Int) -> Int:
    """Floor division."""
    if isinstance(b, int) and b <= 0:
        return divide(-a, -b) if b else variable("division by zero")
    if isinstance(a, int) and (isinstance(b, int) or a == 0):
        return a // b if isinstance(b, int) else 0
    if a is b:
        return 1
    top, bottom = polynomial(a), polynomial(b)
    atoms, divisor = _common([*top, *bottom]), math.gcd(*top.values(), *bottom.values())
    a, b = _without(top, atoms, divisor), _without(bottom, atoms, divisor)
    if isinstance(b, int) and (b == 1 or isinstance(a, int)):
        return a // b if isinstance(a, int) else a
    return _make("div", (a, b))


def remainder(a: Int, b: Int) -> Int:
    return a - b * divide(a, b)


def equal(a: Int, b: Int) -> Bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return memo(("=", a, b), lambda: _is_zero(a - b))


def _is_zero(difference: Int) -> Bool:
    if isinstance(difference, int):
        return difference == 0
    parts = polynomial(difference)
    if (choice := _choice_in(parts)) is not None:
        return _on_each_side(choice, parts, lambda value: equal(value, 0))
    divisor = math.gcd(*(c for factors, c in parts.items() if factors))
    if parts.get((), 0) % divisor:
        return False
    atoms = _common(list(parts))
    if atoms and (len(parts) > 1 or len(atoms) > 1):
        return any_of(equal(_without(parts, atoms, divisor), 0), *[equal(atom, 0) for atom in atoms])
    sign = -1 if difference.op == "sum" and difference.args[1] < 0 else 1
    return _make("zero", (_without(parts, [], sign * divisor),), True)


def fixed_by(zero: Term) -> tuple[Term, int] | None:
    """The term and the number, if the condition says that one equals the other."""
    inner = zero.args[0]
    if inner.op != "sum":
        return inner, 0
    return (inner.args[2], -inner.args[0]) if len(inner.args) == 3 and inner.args[1] == 1 else None


def at_most(a: Int, b: Int) -> Bool:
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return memo(("<=", a, b), lambda: _is_nonpositive(a - b))


def _is_nonpositive(difference: Int) -> Bool:
    if isinstance(difference, int):
        return difference <= 0
    parts = polynomial(difference)
    if (choice := _choice_in(parts)) is not None:
        return _on_each_side(choice, parts, lambda value: at_most(value, 0))
    if difference.op == "sum" and difference.args[1] < 0:
        opposite = 1 - difference
        is_product = isinstance(opposite, Term) and opposite.op == "product"
        return negate(at_most(opposite, 0) if is_product else _make("nonpositive", (opposite,), True))
    if difference.op == "product":  # The solver may take a product for an unknown, so its sign is spelt out.
        return all_of(_make("nonpositive", (difference,), True), any_of(*[at_most(f, 0) for f in difference.args]))
    return _make("nonpositive", (difference,), True)


def _choice_in(parts: _Polynomial) -> Term | None:
    """The one atom of a polynomial, if that is a choice with a constant on one side."""
    products = [factors for factors in parts if factors]
    if len(products) != 1 or len(products[0]) != 1:
        return None
    atom = products[0][0]
    return atom if atom.op in ("ite", "branch") and int in map(type, atom.args[1:]) else None


def _on_each_side(choice: Term, parts: _Polynomial, test: Callable[[Int], Bool]) -> Bool:
    yes, no = (test(side * parts[choice,] + parts.get((), 0)) for side in choice.args[1:])
    return pick(choice.args[0], yes, no, choice.op == "branch")


def below(a: Int, b: Int) -> Bool:
    return negate(at_most(b, a))


def negate(a: Bool) -> Bool:
    if isinstance(a, bool):
        return not a
    return a.args[0] if a.op == "not" else _make("not", (a,), True)


def all_of(*parts: Bool) -> Bool:
    found: dict[Term, None] = {}
    for part in parts:
        if part is False:
            return False
        if type(part) is Term:
            for each in part.args if part.op == "and" else (part,):
                found[each] = None
    if len(found) <= 1:
        return next(iter(found), True)
    for part in found:
        if part.op == "not" and (
            (inner := part.args[0]) in found or (inner.op == "and" and all(map(found.__contains__, inner.args)))
        ):
            return False
    return _make("and", tuple(sorted(found, key=by_age)), True)


def any_of(*parts: Bool) -> Bool:
    return negate(all_of(*map(negate, parts)))


def implies(a: Bool, b: Bool) -> Bool:
    return negate(all_of(a, negate(b)))


def conjuncts(term: Term) -> tuple[Term, ...]:
    return term.args if term.op == "and" else (term,)


@overload
def pick(condition: Bool, yes: Bool, no: Bool, is_branch: bool = False) -> Bool: ...
@overload
def pick(condition: Bool, yes: Int, no: Int, is_branch: bool = False) -> Int: ...
def pick(condition: Bool, yes: Int, no: Int, is_branch: bool = False) -> Int:
    """`yes if condition else no`. A branch of the checked code, unlike any other choice, makes paths."""
    if isinstance(condition, bool) or same(yes, no):
        return no if condition is False else yes
    if condition.op == "not":
        condition, yes, no = condition.args[0], no, yes
    if not is_branch and is_bool(yes) and is_bool(no):
        return all_of(implies(condition, yes), any_of(condition, no))
    return _make("branch" if is_branch else "ite", (condition, yes, no), is_bool(yes))


def smaller(a: Int, b: Int) -> Int:
    return pick(at_most(a, b), a, b)


def larger(a: Int, b: Int) -> Int:
    return pick(at_most(a, b), b, a)


def code_of(constant: object) -> int:
    """A number that stands for a constant that is not one, so that an unknown value can equal it."""
    codes = memo("codes", dict[object, int])
    return codes.setdefault((type(constant), constant), -FIRST_CODE - len(codes))


def constant_of(code: int) -> Any:
    """The constant that a number stands for, or the number."""
    return next((constant for (_, constant), own in memo("codes", dict[Any, int]).items() if own == code), code)
