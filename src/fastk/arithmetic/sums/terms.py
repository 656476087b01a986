"""`Term`: the exact real value of each element of a sum, as a product that has not been rounded."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from fastk.arithmetic.exact import Exact
from fastk.ir.lane import F32, F64, I16, I32, I64, Lane
from fastk.ir.reducer import AMOUNT_BITS, FIRST_BIT, NAN_COUNTER, ExactSum
from fastk.ir.vec import Vec

#: The counters above the highest that an amount goes to, which take its carries and the sign.
_SPARE_COUNTERS = 4


class Factor(NamedTuple):
    """Floats, and the most significant bits that one of them has."""

    value: Vec
    precision: int


class Term(NamedTuple):
    """`integer * factors * scales / denominator`. The scales are finite float32s, the same along a row."""

    integer: Exact | None = None
    factors: tuple[Factor, ...] = ()
    scales: tuple[Vec, ...] = ()
    denominator: int = 1

    def times(self, other: Term) -> Term:
        a, b = self.integer, other.integer
        integer = a * b if a and b else a or b
        if a and b and integer and a.fits(I16) and b.fits(I16):  # CPUs multiply and add such pairs at once.
            integer = Exact(a.vec.to(I16).mul_wide(b.vec.to(I16)), integer.low, integer.high)
        factors, scales = self.factors + other.factors, self.scales + other.scales
        return Term(integer, factors, scales, self.denominator * other.denominator)

    @property
    def odd_denominator(self) -> int:
        return self.denominator // (self.denominator & -self.denominator)


class _Binary(NamedTuple):
    """`mantissa * 2**exponent`, where the exponent counts up from `lowest`."""

    mantissa: Exact
    exponent: Vec
    lowest: int
    span: int

    @staticmethod
    def of(value: Vec) -> _Binary:
        fraction, whole = value.lane.fraction_bits, Lane("i", value.lane.bits)
        bits, top = value.view(whole), (1 << whole.bits - fraction - 1) - 1
        exponent = (bits >> fraction & top).max(1) - 1
        size, limit = (bits & whole.max) - (exponent << fraction), (2 << fraction) - 1
        mantissa = Exact((bits < 0).select(-size, size), -limit, limit)
        return _Binary(mantissa, exponent.to(I32), 1 - top // 2 - fraction, top)

    def times(self, other: _Binary) -> _Binary:
        return _Binary(self.mantissa * other.mantissa, *map(operator.add, self[1:], other[1:]))


def _special(term: Term, floats: Sequence[Vec]) -> Vec:
    """The term where it is infinite or NaN, and otherwise something finite."""
    if len(floats) == 1 and not term.integer:
        return floats[0]
    signs = [
        ((abs(each) > 0) & (abs(each) < math.inf)).select(Vec.constant(1, each.lane).copysign(each), each).to(F32)
        for each in floats
    ]
    return reduce(operator.mul, [*signs, *([term.integer.sign().to_float(F32)] if term.integer else [])])


def amounts_of(term: Term) -> tuple[list[Vec], ExactSum]:
    """What each element adds to an exact sum's counters, and how those are read."""
    floats = [*[each.value for each in term.factors], *term.scales]
    parts = [_Binary(term.integer, Vec.constant(0, I32), 0, 0)] if term.integer else []
    product = reduce(_Binary.times, [*parts, *map(_Binary.of, floats)])
    mantissa, bits = product.mantissa, AMOUNT_BITS[I64]
    digits = mantissa.digits(bits) if mantissa.magnitude >> AMOUNT_BITS[I32] else [mantissa.vec.to(I32)]
    pairs = [(digit, product.exponent + (FIRST_BIT + at * bits)) for at, digit in enumerate(digits)]
    if term.factors:
        special = _special(term, floats)
        counter = special.is_nan().select(NAN_COUNTER, (special < 0).to(I32))
        is_finite = abs(special) < math.inf
        pairs[0] = is_finite.select(pairs[0][0], 1), is_finite.select(pairs[0][1], counter << 5)
    highest = FIRST_BIT + product.span + (len(digits) - 1) * bits
    halvings = (term.denominator // term.odd_denominator).bit_length() - 1
    exact = ExactSum(highest // 32 + 1 + _SPARE_COUNTERS, product.lowest - halvings, term.odd_denominator)
    return [each for pair in pairs for each in pair], exact


def float_digits(digits: Sequence[Vec], bits: int) -> list[Vec]:
    """Each digit times its place value, as a float64. That is exact for digits of up to 53 bits."""
    return [digit.to(F64) * 2.0 ** (at * bits) for at, digit in enumerate(digits)]
