"""`Formula`: an exact rational value that has not been rounded yet.

It is a weighted sum of integers, perhaps over a denominator that differs between elements. Where that is 0 the
value is infinite, with the sum's sign, and 0/0 is 0.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, reduce
from typing import Any, TypeAlias

from fastk.arithmetic import variables
from fastk.arithmetic.estimates import Estimate
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.rounding import IntegerResult
from fastk.arithmetic.weighted import weighted_sum
from fastk.core.caching import cached_property
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import Variable
from fastk.core.status import ValidationError
from fastk.ir.lane import F64, I8, U8
from fastk.ir.vec import Vec

MAX_BITS = 512
_MOST_CORNER_FACTORS = 8
_ONE = Fraction(1)

#: The weight of each product of distinct integers. Each integer is known by its `Vec` and its two bounds.
_Polynomial: TypeAlias = dict[frozenset[tuple[Vec, int, int]], Fraction]


def check_width(magnitude: int) -> None:
    if magnitude.bit_length() >= MAX_BITS:
        raise ValidationError(
            f"the exact value needs {magnitude.bit_length() + 1} bits, and the limit is {MAX_BITS}; round a part of it "
            "with fastk.cast(part, dtype), limit a count of shifts with & or %, or cast an operand to a float"
        )


def _common_unit(fractions: Sequence[Fraction]) -> Fraction:
    """The largest fraction of which all these are whole multiples."""
    above, below = zip(*[each.as_integer_ratio() for each in fractions], strict=True)
    return Fraction(math.gcd(*above) or 1, math.lcm(*below))


def _factors(polynomial: _Polynomial) -> set[tuple[Vec, int, int]]:
    return set().union(*polynomial)


def _extremes(polynomial: _Polynomial) -> tuple[Fraction, Fraction] | None:
    """The least and greatest value, or `None` if there are no products or too many factors.

    It is linear in each factor, so it has its extremes where each is at one of its bounds.
    """
    factors = list(_factors(polynomial))
    if len(factors) > _MOST_CORNER_FACTORS or max(map(len, polynomial)) < 2:
        return None
    scale = math.lcm(*[weight.denominator for weight in polynomial.values()])
    products = [(int(weight * scale), list(map(factors.index, each))) for each, weight in polynomial.items()]
    corners = [
        sum([weight * math.prod([corner[at] for at in places]) for weight, places in products])
        for corner in itertools.product(*[(low, high) for _, low, high in factors])
    ]
    return Fraction(min(corners), scale), Fraction(max(corners), scale)


@dataclass(frozen=True, eq=False)
class Formula:
    #: Each integer and its weight, keyed by its `Vec`.
    terms: dict[Vec, tuple[Exact, Fraction]]
    constant: Fraction = Fraction(0)
    denominator: Exact | None = None
    #: The sum multiplied out, if no integer is squared. That gives tighter bounds than the terms do.
    polynomial: _Polynomial | None = None
    #: Makes an estimate from those of the operands, for when the formula's own terms are too wide for float64.
    composed: Callable[[], Estimate | None] = field(default=lambda: None)
    #: If the formula is a single operation, the function that rounds just that, which may be faster.
    direct: Callable[[IntegerResult], Vec] | None = None

    @staticmethod
    def of(value: Any) -> Formula:
        if isinstance(value, Formula):
            return value
        if isinstance(value, Exact):
            factor = value.vec, value.low, value.high
            return Formula({value.vec: (value, _ONE)}, polynomial={frozenset({factor}): _ONE})
        if not isinstance(value, Variable):
            return Formula({}, Fraction(value), polynomial={frozenset(): Fraction(value)})
        numerator, unit, denominator, estimate = variables.as_ratio(value)
        return replace(Formula.of(numerator) * unit, denominator=denominator, composed=lambda: estimate)

    @property
    def is_constant(self) -> bool:
        return not self.terms and self.denominator is None

    @property
    def may_be_infinite(self) -> bool:
        return self.denominator is not None and not self.denominator.low

    @cached_property
    def sum_bounds(self) -> tuple[Fraction, Fraction]:
        """The bounds of the sum, without the denominator."""
        ends = [sorted((weight * term.low, weight * term.high)) for term, weight in self.terms.values()]
        low, high = (self.constant + sum([each[side] for each in ends]) for side in (0, 1))
        if self.polynomial and (tighter := _extremes(self.polynomial)):
            return max(low, tighter[0]), min(high, tighter[1])
        return low, high

    @property
    def bounds(self) -> tuple[Fraction, Fraction]:
        """The bounds of the finite values."""
        low, high = self.sum_bounds
        if self.denominator is None:
            return low, high
        least = max(self.denominator.low, 1)
        return min(low / least, Fraction(0)), max(high / least, Fraction(0))

    @property
    def magnitude(self) -> Fraction:
        return max(-self.bounds[0], self.bounds[1])

    @cached_property
    def unit(self) -> Fraction:
        """The largest fraction of which the sum is always a whole multiple."""
        return _common_unit([self.constant, *[weight for _, weight in self.terms.values()]])

    def in_units(self, unit: Fraction, offset: int = 0, *, is_for_floats: bool = False) -> Exact:
        """The sum as a multiple of `unit`, less `offset`."""
        low, high = (end / unit - offset for end in self.sum_bounds)
        terms = [(term, int(weight / unit)) for term, weight in self.terms.values()]
        return weighted_sum(
            terms, int(self.constant / unit) - offset, math.floor(low), math.ceil(high), is_for_floats=is_for_floats
        )

    @cached_property
    def numerator(self) -> Exact:
        """The sum as a multiple of its own `unit`."""
        return self.in_units(self.unit)

    @property
    def sum(self) -> Formula:
        return self if self.denominator is None else Formula(self.terms, self.constant, None, self.polynomial)

    @cached_property
    def estimate(self) -> Estimate | None:
        integers = [term for term, _ in self.terms.values()] + ([self.denominator] if self.denominator else [])
        weights = [abs(each) for each in (self.constant, *[weight for _, weight in self.terms.values()]) if each]
        are_moderate = all(2.0**-200 < each < 2.0**200 for each in weights)
        if not are_moderate or any(each.vec.lane.bits > 64 for each in integers):
            return self.composed()
        total = Estimate.of_fraction(self.constant)
        for term, weight in self.terms.values():
            total = total + Estimate.of_integer(term) * Estimate.of_fraction(weight)
        total = total._replace(grain=Vec.parameter(min(self.unit.denominator, 2**200), F64))
        return total / Estimate.of_integer(self.denominator) if self.denominator else total

    def _estimated_by(self, combine: Callable[..., Estimate | None], *operands: Formula) -> Formula:
        """This formula, whose estimate may be had by combining those of `operands`."""

        def composed() -> Estimate | None:
            estimates = [each.estimate for each in operands]
            return None if any(each is None for each in estimates) else combine(*estimates)

        return replace(self, composed=cache(composed), direct=None)

    def _over(self, *denominators: Exact | None) -> Formula:
        """This sum over the product of the denominators that there are."""
        factors = [each for each in denominators if each]
        product = reduce(operator.mul, factors) if factors else None
        return replace(self, denominator=product)

    def _scaled(self, factor: Fraction) -> Formula:
        """The sum times `factor`. A term stays even if its weight is 0, since its array gives the result its shape."""
        terms = {lanes: (term, weight * factor) for lanes, (term, weight) in self.terms.items()}
        polynomial = self.polynomial and {product: weight * factor for product, weight in self.polynomial.items()}
        return Formula(terms, self.constant * factor, None, polynomial)

    def _plus(self, other: Formula) -> Formula:
        """The sum of the sums, without the denominators."""
        terms, polynomial = dict(self.terms), None
        for lanes, (term, weight) in other.terms.items():
            terms[lanes] = term, weight + terms.get(lanes, (term, 0))[1]
        if self.polynomial and other.polynomial:
            polynomial = dict(self.polynomial)
            for product, weight in other.polynomial.items():
                polynomial[product] = weight + polynomial.get(product, 0)
        return Formula(terms, self.constant + other.constant, None, polynomial)

    def _times(self, other: Formula | Exact | None) -> Formula:
        """The product of the sums, without the denominators. `None` stands for 1."""
        other = Formula.of(other or 1)
        if not self.terms or not other.terms:
            return other._scaled(self.constant) if other.terms else self._scaled(other.constant)
        product = self.numerator * other.numerator
        if self.numerator.vec is other.numerator.vec:  # A square is never negative.
            product = Exact(product.vec, 0, product.high)
        result = Formula.of(product)._scaled(self.unit * other.unit)
        if not self.polynomial or not other.polynomial or _factors(self.polynomial) & _factors(other.polynomial):
            return result
        pairs = list(itertools.product(self.polynomial.items(), other.polynomial.items()))
        return replace(result, polynomial={a | b: p * q for (a, p), (b, q) in pairs}) if len(pairs) <= 64 else result

    def __add__(self, value: Any) -> Formula:
        other = Formula.of(value)
        if self.denominator is other.denominator and not self.may_be_infinite:
            return self._plus(other)._over(self.denominator)._estimated_by(operator.add, self, other)
        a, b = (each._denominator_for_sums() for each in (self, other))
        total = self._times(b)._plus(other._times(a))
        if a and b and not a.low and not b.low:  # Opposite infinities cancel.
            both = Exact((a.vec.equal(0) & b.vec.equal(0)).to(U8), 0, 1)
            total = total._plus(Formula.of((self.numerator.sign() + other.numerator.sign()) * both)._scaled(total.unit))
        return total._over(a, b)._estimated_by(operator.add, self, other)

    def _denominator_for_sums(self) -> Exact | None:
        """The denominator, with 1 in its place where the value is 0/0, so that adding that changes nothing."""
        if not (below := self.denominator) or below.low:
            return below
        return Exact((self.numerator.vec.equal(0) & below.vec.equal(0)).select(1, below.vec), 0, max(below.high, 1))

    def __neg__(self) -> Formula:
        return self * -1

    def __sub__(self, other: Any) -> Formula:
        return self + -Formula.of(other)

    def __mul__(self, value: Any) -> Formula:
        other = Formula.of(value)
        return self._times(other)._over(self.denominator, other.denominator)._estimated_by(operator.mul, self, other)

    def __truediv__(self, value: Any) -> Formula:
        other = Formula.of(value)
        if other.is_constant and other.constant:
            return self * (1 / other.constant)
        below, above = other.numerator, self._times(other._denominator_for_sums())._scaled(1 / other.unit)
        if below.low < 0:
            above = above._times(Exact((below.vec < 0).select(-1, Vec.constant(1, I8)), -1, 1))
        return above._over(self.denominator, abs(below))._estimated_by(operator.truediv, self, other)

    def __abs__(self) -> Formula:
        if self.sum_bounds[0] >= 0:
            return replace(self, direct=None)
        return Formula.of(abs(self.numerator))._scaled(self.unit)._over(self.denominator)._estimated_by(abs, self)

    def max(self, value: Any) -> Formula:
        other = Formula.of(value)
        return self._chosen((self - other).sign().vec > 0, other)._estimated_by(Estimate.max, self, other)

    def min(self, value: Any) -> Formula:
        return -(-self).max(-Formula.of(value))

    def _chosen(self, mask: Vec, other: Formula) -> Formula:
        """This value where `mask` is set, and `other` elsewhere."""

        def either(a: Exact, b: Exact) -> Exact:
            return Exact(mask.select(*a.common(b)), min(a.low, b.low), max(a.high, b.high))

        unit = _common_unit([self.unit, other.unit])
        above = Formula.of(either(self.in_units(unit), other.in_units(unit)))._scaled(unit)
        denominators = [each.denominator or Exact.constant(1) for each in (self, other)]
        return above._over(either(*denominators)) if self.denominator or other.denominator else above

    def sign(self) -> Exact:
        return self.numerator.sign()

    def rank(self) -> Exact | None:
        """Integers in the order of the values. `None` for a quotient whose nearest float64s have that order too."""
        above, below = self.numerator, self.denominator
        if below is None:
            return above
        if (above.magnitude * below.high).bit_length() < 52:
            return None
        # Two quotients differ by at least one over the product of their denominators.
        beyond = above.sign() * Exact.constant(above.magnitude + 1)
        above = Exact(below.vec.equal(0).select(*beyond.common(above)), beyond.low, beyond.high)
        return (above << 2 * below.high.bit_length()).divided(below.max(Exact.constant(1)), RoundingPolicy.FLOOR)

    def with_bounds(self, low: int, high: int) -> Formula:
        """The same value, which must be whole and within these bounds, so that it takes narrower lanes."""
        return Formula.of(Exact(self.in_units(_ONE).vec.to(lane_for(low, high)), low, high))
