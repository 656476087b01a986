"""`Formula`: an exact rational value that has not been rounded yet. All arithmetic on integers is done on these.

It is a sum of integers, whose weights are known or come with each call, perhaps over a denominator that differs between
elements. Where that is 0 the value is infinite, with the sum's sign, and 0/0 is 0.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import reduce
from typing import Any, TypeVar

from fastk.arithmetic import estimates, near_ties
from fastk.arithmetic.exact import Exact, check_width, lane_for
from fastk.arithmetic.polynomials import Polynomial, Unknown, WeightedSum, common_unit
from fastk.arithmetic.rounding import SIGN
from fastk.core.caching import cached_property
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import ValueNeededError, Variable
from fastk.ir.lane import I8, I64, U8
from fastk.ir.vec import Vec

#: Where an unknown number has to be an integer in lanes, one of more bits gets a plan of its own.
UNKNOWN_BITS = 32
_ONE = Fraction(1)

Factor = TypeVar("Factor", Exact, Polynomial)


def _product(*factors: Factor | None) -> Factor | None:
    """The product of the factors that there are."""
    present = [each for each in factors if each]
    return reduce(operator.mul, present) if present else None


def _flag(mask: Vec) -> Exact:
    return Exact(mask.to(U8), 0, 1)


def _sign(value: Polynomial) -> Exact:
    if (known := value.short or value.with_plain_constant(0)) and known.has_short_weights:
        return known.numerator.sign()
    (numbers, part), *others = value.parts.items()
    if numbers and not others:
        signs = [Exact(SIGN.of_float(each.value()), -1, 1) for each in numbers]
        return reduce(operator.mul, signs, _sign(Polynomial.of(part)))
    terms = estimates.Terms(value)
    sign = estimates.in_float64(near_ties.rounded(terms, None, SIGN), terms, None, SIGN)
    return Exact(estimates.in_32_bits(sign, terms, SIGN), -1, 1)


@dataclass(frozen=True, eq=False)
class Formula:
    """`above / (denominator * divisor)`, in which `None` stands for 1."""

    above: Polynomial
    #: It is never negative.
    denominator: Exact | None = None
    #: It is positive. It is what could not join the denominator, because it has unknown numbers or long weights.
    divisor: Polynomial | None = None
    #: For a choice between formulas, a quicker way to a saturated result: it rounds each, and then chooses.
    stored_by_parts: Callable[[Any], Vec] | None = field(default=None, init=False)

    @staticmethod
    def of(value: Any) -> Formula:
        """A formula, a `WeightedSum`, an `Exact`, a `Variable`, a `Fraction` or an int, as a formula."""
        if isinstance(value, Variable) and value.is_long:
            return Formula.of(Exact(Vec.integer(value).general(), I64.min, I64.max))
        if isinstance(value, Variable):
            return Formula(Polynomial({(Unknown.of(value),): WeightedSum.of(1)}))
        return value if isinstance(value, Formula) else Formula(Polynomial.of(value))

    @property
    def known(self) -> WeightedSum | None:
        """The formula as a sum, if it has no unknown numbers and divides by no array."""
        return None if self.denominator or self.divisor else self.above.known

    @property
    def constant(self) -> Fraction | None:
        """The value, if it is one known number."""
        return known.constant if (known := self.known) and not known.terms else None

    @property
    def is_number(self) -> bool:
        """Whether it is the same for all elements."""
        return not (self.denominator or self.divisor or any(part.terms for part in self.above.parts.values()))

    @property
    def unknowns(self) -> list[Unknown]:
        return self.above.unknowns + (self.divisor.unknowns if self.divisor else [])

    @property
    def is_whole(self) -> bool:
        """Whether its form shows that it is a finite integer."""
        are_whole = all(each.is_whole and not each.is_inverted for each in self.above.unknowns)
        units = [part.unit.denominator for part in self.above.parts.values()]
        return are_whole and max(units) == 1 and not self.denominator and not self.divisor

    @property
    def may_be_infinite(self) -> bool:
        return self.denominator is not None and not self.denominator.low

    @property
    def below(self) -> Polynomial | None:
        """All that it divides by, with 1 in the place of 0."""
        if self.denominator is None:
            return self.divisor
        return Polynomial.of(self.denominator.max(Exact.constant(1))) * self.divisor

    @property
    def largest_integer(self) -> int:
        """The greatest size that one of its integers can have. Their weights do not count."""
        sums = [*self.above.parts.values(), *(self.divisor.parts.values() if self.divisor else ())]
        sizes = [term.magnitude for each in sums for term, _ in each.terms.values()]
        return max([self.denominator.high if self.denominator else 0, *sizes])

    def as_ratio(self) -> tuple[WeightedSum, Exact | None]:
        """The formula as a known sum over integers, however wide. A float that it has gets a plan for each value."""
        above = _with_integers(self.above)
        formula = above / _with_integers(self.divisor) if self.divisor else above
        known, denominator = formula.above.known, _product(formula.denominator, self.denominator)
        assert known
        if formula.divisor and (divisor := formula.divisor.known):
            size = Exact(divisor.numerator.vec, max(divisor.numerator.low, 1), divisor.numerator.high)
            known, denominator = known.scaled(1 / divisor.unit), _product(denominator, size)
        return known, denominator

    def _times(self, other: Formula) -> Polynomial:
        """What lies above, times what `other` divides by, with 1 in its place where `other` is 0/0."""
        return self.above * other._proper_denominator * other.divisor

    @cached_property
    def _proper_denominator(self) -> Exact | None:
        """The denominator, with 1 in its place where the value is 0/0, so that this counts as any other 0."""
        if not (below := self.denominator) or below.low:
            return below
        is_zero = below.vec.equal(0) & self.sign_where(below.vec.equal(0)).vec.equal(0)
        return Exact(is_zero.select(1, below.vec), 0, max(below.high, 1))

    def __add__(self, value: Any) -> Formula:
        other = Formula.of(value)
        if self.denominator is other.denominator and self.divisor is other.divisor and not self.may_be_infinite:
            return replace(self, above=self.above + other.above)
        total, (a, b) = self._times(other) + other._times(self), (each._proper_denominator for each in (self, other))
        if a and b and not a.low and not b.low:  # Opposite infinities cancel.
            both = a.vec.equal(0) & b.vec.equal(0)
            signs = (self.sign_where(both) + other.sign_where(both)) * _flag(both)
            total += Polynomial.of(signs) * (total.known.unit if total.known else _ONE)
        return Formula(total, _product(a, b), _product(self.divisor, other.divisor))

    def __neg__(self) -> Formula:
        return replace(self, above=self.above * -_ONE)

    def __sub__(self, other: Any) -> Formula:
        return self + -Formula.of(other)

    def __mul__(self, value: Any) -> Formula:
        other = Formula.of(value)
        below = _product(self.denominator, other.denominator), _product(self.divisor, other.divisor)
        return Formula(self.above * other.above, *below)

    def __truediv__(self, value: Any) -> Formula:
        other = Formula.of(value)
        return replace(self, above=self._times(other)) * _reciprocal(other.above)

    def __abs__(self) -> Formula:
        if (known := self.above.known) and known.bounds[0] >= 0:
            return self
        if short := self.above.short:
            return replace(self, above=Polynomial.of(abs(short.numerator)) * short.unit)
        return self * self.sign()

    def max(self, value: Any) -> Formula:
        other = Formula.of(value)
        return self.where(self.compared(operator.gt, other), other)

    def min(self, value: Any) -> Formula:
        other = Formula.of(value)
        return self.where(self.compared(operator.lt, other), other)

    def where(self, mask: Vec, other: Formula) -> Formula:
        """This value where `mask` is set, and `other` elsewhere."""

        def integers(a: Exact, b: Exact) -> Exact:
            return Exact(mask.select(*a.common(b)), min(a.low, b.low), max(a.high, b.high))

        def sums(a: Polynomial, b: Polynomial) -> Polynomial:
            if a.known and b.known and (a.known + b.known).has_short_weights and a.short and b.short:
                unit = common_unit([a.known.unit, b.known.unit])
                return Polynomial.of(integers(a.known.in_units(unit), b.known.in_units(unit))) * unit
            return a * _flag(mask) + b * _flag(~mask)

        def either(choose: Callable[[Any, Any], Any], a: Any, b: Any, one: Any) -> Any:
            return choose(a or one, b or one) if a or b else None

        denominator = either(integers, self.denominator, other.denominator, Exact.constant(1))
        return Formula(
            sums(self.above, other.above), denominator, either(sums, self.divisor, other.divisor, Polynomial.of(1))
        )

    def compared(self, relation: Callable[[Vec, Vec], Vec], value: Any) -> Vec:
        """The mask of `relation(self, value)`. Equal infinities are equal."""
        other = Formula.of(value)
        if (a := self.known) and (b := other.known) and self.is_whole and other.is_whole:
            left, right = a.in_units(_ONE).common(b.in_units(_ONE))  # Their difference would need wider lanes.
            if not left.lane.is_wide:
                return relation(left, right)
        difference = (self - other).above
        known = difference.with_plain_constant(0) or difference.known
        integer = known.numerator if known and known.has_short_weights else _sign(difference)
        return relation(*integer.common(Exact.constant(0)))

    @cached_property
    def _sign(self) -> Exact:
        return _sign(self.above)

    def sign(self) -> Exact:
        return self._sign

    def sign_where(self, mask: Vec) -> Exact:
        """The sign where `mask` is set. A costly one is not worked out for vectors without such a lane."""
        sign = self.sign()
        return sign if self.above.short else Exact(sign.vec.or_estimate(Vec.constant(0, sign.vec.lane), mask), -1, 1)

    def rank(self) -> Exact | None:
        """Integers in the order of the values. `None` for a quotient whose nearest float64s have that order too."""
        (numbers, part), *others = self.above.parts.items()
        if numbers and not others:  # Of a factor that all elements share, only the sign matters.
            sign = _sign(Polynomial({numbers: WeightedSum.of(1)}))
            ordered = replace(self, above=Polynomial.of(part) * sign)
            return ordered._rank(may_use_floats=False)
        return self._rank(may_use_floats=True)

    def _rank(self, *, may_use_floats: bool) -> Exact | None:
        known, below = self.as_ratio()
        check_width(1 << known.bits >> 1)
        above = known.numerator
        if below is None:
            return above
        if may_use_floats and (above.magnitude * below.high).bit_length() < 52:
            return None
        # Two quotients differ by at least one over the product of their denominators.
        beyond = above.sign() * Exact.constant(above.magnitude + 1)
        above = Exact(below.vec.equal(0).select(*beyond.common(above)), beyond.low, beyond.high)
        return (above << 2 * below.high.bit_length()).divided(below.max(Exact.constant(1)), RoundingPolicy.FLOOR)


def _reciprocal(value: Polynomial) -> Formula:
    (numbers, part), *others = value.parts.items()
    if numbers and not others:
        inverted = tuple(sorted([each._replace(is_inverted=not each.is_inverted) for each in numbers]))
        return Formula(Polynomial({inverted: WeightedSum.of(1)})) * _reciprocal(Polynomial.of(part))
    if known := value.short:
        if known.constant and not known.terms:
            return Formula.of(1 / known.constant)
        below = known.numerator
        if below.low >= 0:
            return Formula(Polynomial.of(1 / known.unit), below)
        sign = Exact((below.vec < 0).select(-1, Vec.constant(1, I8)), -1, 1)
        return Formula(Polynomial.of(sign) * (1 / known.unit), replace(abs(below), signed=(below, sign)))
    if value.known and value.known.bounds[0] > 0:
        return Formula(Polynomial.of(1), None, value)
    sign = _sign(value)
    is_zero = sign.vec.equal(0)
    sign = Exact(is_zero.select(1, sign.vec), -1, 1)
    return Formula(Polynomial.of(sign), _flag(~is_zero), value * sign + Polynomial.of(_flag(is_zero)))


def _with_integers(value: Polynomial) -> Formula:
    """`value`, with each unknown number as an integer in lanes."""
    factors = {}
    for each in value.unknowns:
        if not each.is_whole:
            raise ValueNeededError(each.position)
        number = each._replace(is_inverted=False).within(each.value(), UNKNOWN_BITS)
        integer = Exact.of_float(number, 1 << UNKNOWN_BITS)
        if each.is_inverted:
            size = abs(integer).max(Exact.constant(1))
            factors[each] = Formula(
                Polynomial.of(integer.sign()), Exact(size.vec.to(lane_for(1, size.high)), 1, size.high)
            )
        else:
            factors[each] = Formula.of(integer)
    parts = [
        math.prod([factors[each] for each in numbers], start=Formula.of(part)) for numbers, part in value.parts.items()
    ]
    return reduce(operator.add, parts)
