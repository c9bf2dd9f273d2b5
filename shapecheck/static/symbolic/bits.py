"""`bit_length`, and the power of two that rounds a size up."""

from shapecheck.static.symbolic import terms as t
from shapecheck.static.symbolic.terms import Int, Term

_BITS = 64


def _measured() -> dict[Int, Int]:
    """For each bit length, the magnitude that it is of."""
    return t.memo("bit lengths", dict[Int, Int])


def length(value: Term) -> Term:
    def make() -> Term:
        bits, size = t.variable("bit_length", "derived", 0, value.symbols), t.larger(value, -value)
        spans = [t.all_of(t.equal(bits, n), t.at_most(2**n // 2, size), t.below(size, 2**n)) for n in range(_BITS)]
        t.symbol_of(bits).facts.append(t.any_of(*spans))
        _measured()[bits] = size
        return bits

    return t.memo(("bit_length", value), make)


def power_of_two(bits: Int) -> Term | None:
    """None unless `bits` came from `length`. It is stated by the magnitude, which is easier on the solver."""

    def make() -> Term:
        size = _measured()[bits]
        power = t.variable("a power of two", "derived", 1, t.symbols(size))
        facts = t.symbol_of(power).facts
        facts += [t.below(size, power), t.any_of(t.equal(power, 1), t.at_most(power, 2 * size))]
        facts += [t.any_of(t.at_most(power, 2**n), t.at_most(2 ** (n + 1), power)) for n in range(1, _BITS)]
        return power

    return t.memo(("power of two", bits), make) if bits in _measured() else None
