"""Short ways to a rounded quotient of polynomials: estimate it with a bound on the error, and see if that decides.

Each function takes the `exact` result, which is then computed only for vectors with a lane in doubt. Near a tie, a
value whose denominator is small can only be that tie, so ordinary ties raise no doubt.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

from fastk.arithmetic.exact import Exact
from fastk.arithmetic.floating import made_odd, two_product
from fastk.arithmetic.polynomials import Polynomial, Unknown
from fastk.arithmetic.rounding import IntegerResult
from fastk.core.caching import cached_property
from fastk.core.data_type import DataType
from fastk.core.scalars import as_float
from fastk.ir.lane import F32, F64, I16, I32, I64, U16
from fastk.ir.vec import Vec

#: In last places of `floored`. It covers the roundings of a value, its ratio, their product, the sum, and a definition.
MARGIN = 8
_WIDEST_MARGIN, _ONE = 256, 2.0**16
#: An estimate in float64 is rounded to a multiple of this, and may be off by a quarter of it.
_STEP = 2.0**-12
#: An estimate in fixed point needs so many fraction bits above its error, or it would too often be in doubt.
_FEWEST_FRACTION_BITS = 8
#: A smaller weight is raised to this, so that it keeps its sign and never underflows. It then counts as having the
#: second size, of which its error is a negligible share.
_LEAST_WEIGHT, _RAISED_SIZE = 2.0**-800, 2.0**-590


def floored(exact: Vec, element: DataType, origin: Vec, *terms: tuple[Vec, Vec], margin: Vec | None = None) -> Vec:
    """The `exact` 8-bit elements, which are the saturated floor of nearly `origin` plus each value times its ratio.

    The estimate is a float32 with 16 fraction bits, so its upper half is the element unless its lower half is within
    `margin` of zero. For elements that do not saturate, one rounding is off by at most one such last place.
    """
    margin = Vec.constant(MARGIN, U16) if margin is None else margin
    total = origin * _ONE + margin.to(F32)
    for value, ratio in terms[:-1]:
        total = value.roughly(ratio * _ONE, total)
    fixed = terms[-1][0].estimated(terms[-1][1] * _ONE, total)
    estimate = Exact(fixed.high_half(), I16.min, I16.max).stored(element)
    return exact.or_estimate(estimate, fixed.low_half_below(margin * 2))


def _last_place(value: Vec) -> Vec:
    """The largest power of two that divides a float64 other than 0."""
    size, bits = abs(value), abs(value).view(I64)
    return (bits << 12).equal(0).select(size, size - (bits & bits - 1).view(F64))


class Weight(NamedTuple):
    """A term's weight as `high + low`. It is the same for all elements, so it is worked out before the loop."""

    high: Vec
    low: Vec
    #: Its error is relative to this.
    size: Vec
    #: The weight is a multiple of this power of two, over an odd number. It is infinite for a weight of 0.
    twos: Vec

    @staticmethod
    def of(factor: Fraction, numbers: Sequence[tuple[Vec, Vec]] = ()) -> Weight:
        """`factor` times each number's fraction. It is NaN if a product on the way has left the range of float64."""
        (n, d), nearest = factor.as_integer_ratio(), as_float(factor)
        rest = float(factor - Fraction(nearest)) if math.isfinite(nearest) else math.nan
        size, twos = abs(nearest), as_float(Fraction(n & -n, d & -d)) if n else math.inf
        if is_tiny := bool(n) and size < _LEAST_WEIGHT:
            nearest, rest, size = _LEAST_WEIGHT if n > 0 else -_LEAST_WEIGHT, 0, _RAISED_SIZE
        known = Weight(*[Vec.parameter(each, F64) for each in (nearest, rest, size, twos)])
        if not numbers:
            return known
        high, low, power = known.high, known.low, known.twos
        is_zero, is_raised = high.equal(0), abs(high) < (math.inf if is_tiny else 0)

        def raised(value: Vec) -> Vec:
            nonlocal is_raised
            is_raised = is_raised | (abs(value) < _LEAST_WEIGHT)
            return abs(value).max(_LEAST_WEIGHT).copysign(value)

        for above, below in numbers:
            quotient = above / below
            ratio, ratio_low = raised(quotient), (-quotient).fma(below, above) / below
            product, lacking = two_product(high, ratio)
            high, low = raised(product), lacking + (high * ratio_low + low * ratio)
            is_zero, power = is_zero | above.equal(0), power * (_last_place(above) / _last_place(below))
        high = (abs(high) < is_raised.select(2.0**-700, Vec.constant(math.inf, F64))).select(high, math.nan)
        weight = high, is_raised.select(0, low), is_raised.select(_RAISED_SIZE, abs(high)), power.min(2.0**1000)
        return Weight(*map(is_zero.select, (0, 0, 0, math.inf), weight))


class Terms:
    """A polynomial as integers times weights. Constants come first, so that they are added before the loop."""

    def __init__(self, polynomial: Polynomial) -> None:
        self.polynomial = polynomial
        self.fractions = {each: each.fraction() for each in polynomial.unknowns}
        #: Each integer or else `None`, its known factor, and its unknown ones.
        self.products: list[tuple[Exact | None, Fraction, tuple[Unknown, ...]]] = []
        for numbers, part in polynomial.parts.items():
            if self.fractions and len(part.terms) > 1 and part.bits < 32:
                self.products.append((part.numerator, part.unit, numbers))
                continue
            self.products += [(term, weight, numbers) for term, weight in part.terms.values()]
            if part.constant or not part.terms:
                self.products.insert(0, (None, part.constant, numbers))
        self.integers = [term or Exact.constant(1) for term, _, _ in self.products]
        #: The most roundings that lie behind a term of the sum.
        self.roundings = len(self.products) + 2 * max(map(len, polynomial.parts)) + 3
        self.roundings += max([each.roundings for each in self.integers])

    @cached_property
    def weights(self) -> list[Weight]:
        return [Weight.of(factor, [self.fractions[each] for each in numbers]) for _, factor, numbers in self.products]

    @property
    def varying(self) -> list[tuple[Exact, Vec]]:
        """Each integer and its weight."""
        return [(term, weight.high) for (term, _, _), weight in zip(self.products, self.weights, strict=True) if term]

    @property
    def origin(self) -> Vec:
        """The sum of the constants."""
        constants = [weight.high for (term, _, _), weight in zip(self.products, self.weights, strict=True) if not term]
        return reduce(operator.add, constants, Vec.constant(0, F64))

    @cached_property
    def usual_size(self) -> float:
        """The sum of the terms' largest sizes, if the unknown numbers are about 1."""
        return sum([abs(as_float(factor)) * (term.magnitude if term else 1) for term, factor, _ in self.products])

    @cached_property
    def odd_denominator(self) -> Vec:
        """A common multiple of the odd parts of the weights' denominators."""
        known = math.lcm(*[factor.denominator for _, factor, _ in self.products])
        product = Vec.parameter(as_float(known // (known & -known)), F64)
        for number, (_, below) in self.fractions.items():
            for _ in range(max([numbers.count(number) for numbers in self.polynomial.parts])):
                product = product * (below / _last_place(below))
        return product

    @property
    def twos(self) -> Vec:
        return reduce(Vec.min, [each.twos for each in self.weights])

    @cached_property
    def value(self) -> Vec:
        return _dot([each.estimate() for each in self.integers], [each.high for each in self.weights])

    def spread(self, *, per_element: bool = True) -> Vec:
        """What the sum would be if nothing cancelled, or a bound on that for all elements."""
        if not per_element:
            sizes = [Vec.parameter(float(each.magnitude), F64) for each in self.integers]
        else:
            sizes = [each.estimate() if each.low >= 0 else abs(each.estimate()) for each in self.integers]
        return _dot(sizes, [each.size for each in self.weights])

    @property
    def precision(self) -> float:
        """The error of `value` is at most this share of the `spread`. A factor of two covers the bound's roundings."""
        return self.roundings * 2.0**-52


def _dot(values: Sequence[Vec], weights: Sequence[Vec]) -> Vec:
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = value.roughly(weight, total)
    return total


def in_32_bits(exact: Vec, above: Terms, result: IntegerResult) -> Vec:
    """For narrow terms and results. Float32 is the quickest, but fixed point has more bits and recognizes ties."""
    codes = _in_fixed_point(exact, above, result)
    suits_float32 = result.element.bits <= 8 and result.saturates and result.rounding.is_nearest
    return _in_float32(codes, above, result.element) if suits_float32 else codes


def _in_float32(exact: Vec, above: Terms, element: DataType) -> Vec:
    terms, origin = (
        [(term, (abs(weight) > 2.0**-60).select(weight, 0)) for term, weight in above.varying],
        above.origin + 0.5,
    )
    if not terms or max([term.magnitude for term, _ in terms]) >> 31:
        return exact
    if len(above.products) == 1:  # Its error is relative. A larger weight also saturates all but zero.
        size, margin = above.weights[0].high, Vec.constant(MARGIN, F64)
        terms = [(terms[0][0], terms[0][1].bounded(2.0**10))]
    else:  # Each term, weight, product and partial sum errs by at most `size * 2**-24`.
        size, rate = above.spread(per_element=False) + 1, (len(terms) + 4) / 256
        if (above.usual_size + 1) * rate + 3 > _WIDEST_MARGIN:
            return exact
        margin = (size * rate + 3).min(_WIDEST_MARGIN)
    origin = ((margin < _WIDEST_MARGIN) & ~size.is_nan()).select(origin, math.nan)  # NaN puts all in doubt.
    floats = [(term.to_float(F32), weight.to(F32)) for term, weight in terms]
    return floored(exact, element, origin.to(F32), *floats, margin=margin.to(I64).to(U16))


def _paired(values: Sequence[Vec], weights: Sequence[Vec]) -> Vec:
    """The sum of int16 values times int32 weights that fit 16 bits. An odd one out gets a partner of weight 0."""
    values, weights, starts = [*values, values[-1]], [*weights, Vec.constant(0, I32)], range(0, len(values), 2)
    pairs = [values[at].add_products(values[at + 1], weights[at + 1] << 16 | weights[at] & 0xFFFF) for at in starts]
    return reduce(operator.add, pairs)


def _in_fixed_point(exact: Vec, above: Terms, result: IntegerResult) -> Vec:
    """One instruction multiplies and adds a pair of 16-bit terms, so each weight is taken as two such digits."""
    terms, origin, values = above.varying, above.origin, list[Vec]()
    if not result.limit or not terms or not all(term.fits(I16) or term.fits(U16) for term, _ in terms):
        return exact
    reach = sum([min(term.magnitude, 0x8000) for term, _ in terms])
    low_bits = min(15, 32 - reach.bit_length())
    margin = (reach >> low_bits + 1) + 2  # It covers the last digits, the shift of their sum, and the origin.
    if above.usual_size * margin >= 2 ** (32 - _FEWEST_FRACTION_BITS):
        return exact
    for term, weight in terms:
        values.append(term.vec.to(I16) if term.fits(I16) else (term.vec.to(U16) ^ 0x8000).view(I16))
        origin = origin if term.fits(I16) else origin + weight * 0x8000

    # The fraction bits are as many as the sum and each first digit leave room for. With too few, all is in doubt.
    size = above.spread(per_element=False) + 2
    room = reduce(Vec.max, [abs(weight) * 2**16 for _, weight in terms], size) * 1.01
    bits = (1023 + 30 - (room.view(I64) >> 52)).max(0).min(20)
    one = (bits + 1023 << 52).view(F64)
    fits = (size < math.inf) & (one >= margin << _FEWEST_FRACTION_BITS)
    scaled = [fits.select(weight * one, 0) for _, weight in terms]
    high = _paired(values, [each.rint().to(I32) for each in scaled])
    low = _paired(values, [((each - each.rint()) * 2.0**low_bits).rint().to(I32) for each in scaled])
    start = fits.select((origin + 0.5 * result.rounding.is_nearest) * one + (margin + 0.5), 0)
    fixed = high + start.rint().to(I32) + (low >> low_bits)

    is_near = fixed & fits.select(one - 1, 0).to(I32) < 2 * margin
    doubt = is_near & ~(fits & (above.twos.min(0.5) / above.odd_denominator * one > 2 * margin))
    if not result.rounding.is_nearest and len(terms) == len(above.products):  # Silence and black are exactly 0.
        doubt &= reduce(operator.or_, [term.vec.to(U16) for term, _ in terms]).to(I32).not_equal(0) | ~fits
    return exact.or_estimate(result.of_floor(fixed >> bits.to(I32), is_near), doubt)


def _quotient(above: Terms, below: Terms | None, *, per_element: bool) -> tuple[Vec, Vec]:
    """An estimate of `above / below`, which is positive, and a bound on its error."""
    value, error = above.value, above.spread(per_element=per_element) * above.precision
    if below is None:
        return value, error
    slack = below.spread() * below.precision
    reciprocal = 1 / (below.value - slack).max(0)
    value = value * reciprocal
    return value, (error + abs(value) * slack * 3) * reciprocal


def _has_relative_error(above: Terms, below: Terms | None) -> bool:
    return len(above.products) == 1 and (below is None or (len(below.products) == 1 and not below.fractions))


def _value(above: Terms, below: Terms | None) -> Vec:
    return above.value if below is None else above.value * (1 / below.value)


def in_float64(exact: Vec, above: Terms, below: Terms | None, result: IntegerResult) -> Vec:
    """For integer results."""
    is_wide = above.usual_size * above.precision > _STEP / 16
    if result.limit and _has_relative_error(above, below):
        value, is_unsure = _value(above, below), ~(abs(above.weights[0].high) < math.inf)
    else:
        value, error = _quotient(above, below, per_element=is_wide or below is not None)
        is_unsure = ~(error < _STEP / 4)
        if result.limit and (is_wide or below or above.fractions):  # A value far beyond the limit saturates anyway.
            is_unsure = ~(abs(value) > is_unsure.select(error + result.limit, -1))
    shifter = 1.5 * 2.0**52 * _STEP  # Its last place is the step, so a sum with it has the fraction in its last bits.
    shifted = result.clamped(value) + shifter
    # A value that is no tie lies at least a quantum from one.
    quantum, odd = above.twos.min(0.5), above.odd_denominator
    if below:
        quantum, odd = above.twos.min(below.twos * 0.5), odd * below.odd_denominator
    is_plain = quantum / odd >= (below.value * (2 * _STEP) if below else _STEP)
    tie = is_plain.select(-1, Vec.constant(round(0.5 / _STEP) if result.rounding.is_nearest else 0, I64))
    doubt = is_unsure | (shifted.view(I64) & round(1 / _STEP) - 1).equal(tie)
    return exact.or_estimate(result.of_float(shifted - shifter), doubt, by_lane=result.rounding.is_nearest)


def as_float32(exact: Vec, above: Terms, below: Terms | None) -> Vec:
    """For the nearest float32s."""
    if _has_relative_error(above, below):
        value = _value(above, below) + 0.0
        error = abs(value) * (above.precision + (below.precision if below else 0))
    else:
        value, error = _quotient(above, below, per_element=True)
        value = value + 0.0
    low, high = ((value + each).to(F32) for each in (-error, error))
    return exact.or_estimate(high, low.not_equal(high) | (low.view(I32) ^ high.view(I32) < 0), by_lane=True)


def small_float64(exact: Vec, above: Terms, below: Terms, *, odd: bool) -> Vec:
    """For whole weights. Most wide integers are small, and while float64 holds both sums, one division rounds them."""
    top, bottom = above.value + 0.0, below.value
    value = made_odd(top / bottom, (-(top / bottom)).fma(bottom, top)) if odd else top / bottom
    return exact.or_estimate(value, ~(above.spread() + bottom < 2.0**52))


def small_quotient(exact: Vec, top: Vec, bottom: Vec, result: IntegerResult) -> Vec:
    """The `exact` quotient of 64-bit integers, given as float64s. Vectors cannot divide those, but most are small.

    The correctly rounded quotient of a small integer lies on the right side of every half.
    """
    return exact.or_estimate(result.of_float(result.clamped(top / bottom)), (abs(top) >= 2.0**50) | bottom.equal(0))
