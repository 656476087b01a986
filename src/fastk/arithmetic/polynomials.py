"""The sums that a `Formula` is made of.

A `WeightedSum` has integers with known weights. A `Polynomial` multiplies such sums by `Unknown` numbers.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from operator import add
from typing import NamedTuple, TypeAlias

import numpy as np

from fastk.arithmetic.exact import Exact, lane_for
from fastk.core.caching import cached_property
from fastk.core.scalars import ValueNeededError, Variable
from fastk.ir.lane import I16, I32, I64, Lane
from fastk.ir.vec import Vec

_ZERO, _ONE = Fraction(0), Fraction(1)
_MOST_CORNER_FACTORS = 8
#: The most products that come of multiplying out two sums, and two polynomials.
_MOST_PRODUCTS, _MOST_PARTS = 64, 256
#: Over their common denominator, weights of a few decimals need fewer bits than this, and those such as pi need more.
_SHORT_WEIGHT = 1 << 44

#: The weight of each product of distinct integers. Each integer is known by its `Vec` and its two bounds.
_Expansion: TypeAlias = dict[frozenset[tuple[Vec, int, int]], Fraction]


def common_unit(fractions: Sequence[Fraction]) -> Fraction:
    """The largest fraction of which all these are whole multiples."""
    above, below = zip(*[each.as_integer_ratio() for each in fractions], strict=True)
    return Fraction(math.gcd(*above) or 1, math.lcm(*below))


def _factors(expansion: _Expansion) -> set[tuple[Vec, int, int]]:
    return set().union(*expansion)


def _extremes(expansion: _Expansion) -> tuple[Fraction, Fraction] | None:
    """The least and greatest value, or `None` where the bounds of the terms are as good or there are too many factors.

    It is linear in each factor, so it has its extremes where each is at one of its bounds.
    """
    factors = list(_factors(expansion))
    if len(factors) > _MOST_CORNER_FACTORS or len(expansion) < 2 or max(map(len, expansion)) < 2:
        return None
    scale = math.lcm(*[weight.denominator for weight in expansion.values()])
    products = [(int(weight * scale), list(map(factors.index, each))) for each, weight in expansion.items()]
    corners = [
        sum([weight * math.prod([corner[at] for at in places]) for weight, places in products])
        for corner in itertools.product(*[(low, high) for _, low, high in factors])
    ]
    return Fraction(min(corners), scale), Fraction(max(corners), scale)


@dataclass(frozen=True, eq=False)
class WeightedSum:
    """Integers times known fractions, plus a constant."""

    #: Each integer and its weight, keyed by its `Vec`. One of weight 0 stays, since it gives the result its shape.
    terms: dict[Vec, tuple[Exact, Fraction]]
    constant: Fraction = _ZERO
    #: The sum multiplied out, if no integer is squared. That gives tighter bounds than the terms do.
    expansion: _Expansion | None = None

    @staticmethod
    def of(value: Exact | Fraction | int) -> WeightedSum:
        if not isinstance(value, Exact):
            return WeightedSum({}, Fraction(value), {frozenset(): Fraction(value)})
        return WeightedSum({value.vec: (value, _ONE)}, _ZERO, {frozenset({(value.vec, value.low, value.high)}): _ONE})

    @cached_property
    def unit(self) -> Fraction:
        """The largest fraction of which the sum is always a whole multiple."""
        return common_unit([self.constant, *[weight for _, weight in self.terms.values()]])

    @cached_property
    def _multiples(self) -> list[int]:
        """The constant and each weight, as multiples of the `unit`."""
        n, d = self.unit.as_integer_ratio()
        weights = self.constant, *[weight for _, weight in self.terms.values()]
        return [each.numerator * (d // each.denominator) // n for each in weights]

    @property
    def has_short_weights(self) -> bool:
        """Whether the `numerator` is about as narrow as the terms, so that arithmetic in integers suits it."""
        return max(map(abs, self._multiples)) < _SHORT_WEIGHT

    @cached_property
    def _range(self) -> tuple[int, int]:
        """The bounds of the `numerator`."""
        constant, *multiples = self._multiples
        pairs = zip(self.terms.values(), multiples, strict=True)
        ends = [sorted((weight * term.low, weight * term.high)) for (term, _), weight in pairs]
        low, high = (constant + sum([each[side] for each in ends]) for side in (0, 1))
        if self.expansion and (tighter := _extremes(self.expansion)):
            return max(low, math.ceil(tighter[0] / self.unit)), min(high, math.floor(tighter[1] / self.unit))
        return low, high

    @cached_property
    def bounds(self) -> tuple[Fraction, Fraction]:
        return self._range[0] * self.unit, self._range[1] * self.unit

    @property
    def magnitude(self) -> Fraction:
        return max(map(abs, self._range)) * self.unit

    @property
    def bits(self) -> int:
        """The bits of the `numerator`, without its sign."""
        return max(map(abs, self._range)).bit_length()

    def in_units(self, unit: Fraction, offset: int = 0, *, is_for_floats: bool = False) -> Exact:
        """The sum as a multiple of `unit`, which divides its own, less `offset`. `is_for_floats` favours 32 bits."""
        count = self.unit // unit
        (constant, *weights), (low, high) = [each * count for each in self._multiples], self._range
        terms = [(term, weight) for (term, _), weight in zip(self.terms.values(), weights, strict=True)]
        return _added(terms, constant - offset, low * count - offset, high * count - offset, is_for_floats)

    @cached_property
    def numerator(self) -> Exact:
        """The sum as a multiple of its own `unit`."""
        return self.in_units(self.unit)

    def scaled(self, factor: Fraction) -> WeightedSum:
        if factor == 1:
            return self
        terms = {lanes: (term, weight * factor) for lanes, (term, weight) in self.terms.items()}
        expansion = self.expansion and {product: weight * factor for product, weight in self.expansion.items()}
        return WeightedSum(terms, self.constant * factor, expansion)

    def __add__(self, other: WeightedSum) -> WeightedSum:
        terms, expansion = dict(self.terms), None
        for lanes, (term, weight) in other.terms.items():
            terms[lanes] = term, weight + terms[lanes][1] if lanes in terms else weight
        if self.expansion and other.expansion:
            expansion = dict(self.expansion)
            for product, weight in other.expansion.items():
                expansion[product] = weight + expansion[product] if product in expansion else weight
        return WeightedSum(terms, self.constant + other.constant, expansion)

    def __mul__(self, other: WeightedSum) -> WeightedSum:
        if not self.terms or not other.terms:
            return other.scaled(self.constant) if other.terms else self.scaled(other.constant)
        if self.bits + other.bits > 64:  # Vectors lack such integers, but can estimate the products of the terms.
            pairs = list(itertools.product(self._summands(), other._summands()))
            if 1 < len(pairs) <= _MOST_PRODUCTS:
                return reduce(add, [a * b for a, b in pairs])
        product = self.numerator * other.numerator
        result = WeightedSum.of(product).scaled(self.unit * other.unit)
        if not self.expansion or not other.expansion or _factors(self.expansion) & _factors(other.expansion):
            return result
        if len(self.expansion) * len(other.expansion) > _MOST_PRODUCTS:
            return result
        expansion = {a | b: p * q for a, p in self.expansion.items() for b, q in other.expansion.items()}
        return WeightedSum(result.terms, _ZERO, expansion)

    def _summands(self) -> list[WeightedSum]:
        summands = [WeightedSum.of(term).scaled(weight) for term, weight in self.terms.values()]
        return summands + [WeightedSum.of(self.constant)] * bool(self.constant)


def _added(terms: list[tuple[Exact, int]], constant: int, low: int, high: int, is_for_floats: bool) -> Exact:
    """Integers times whole weights, in the narrowest lanes that hold `[low, high]`. Partial sums may wrap."""
    if not terms:  # A lane that holds most numbers lets them share their code.
        return Exact(Exact.any_parameter(constant, 64).vec, low, high)
    if len(terms) == 1 and (constant or terms[0][1] == -1) and abs(terms[0][1]) == 1:
        own, sign = terms[0][0].vec.lane, -1 if constant < 0 < terms[0][1] else 1
        if own.min <= constant * sign <= own.max:
            terms, constant = [*terms, (Exact.parameter(constant * sign, own), sign)], 0
    if not constant and sorted([weight for _, weight in terms]) in ([1], [1, 1], [-1, 1]):
        (total, _), *others = sorted(terms, key=lambda term: -term[1])
        for term, weight in others:  # `Exact` remembers the terms, so that a saturating store is one instruction.
            total = total + term if weight > 0 else total - term
        return Exact(total.vec, low, high, total.terms, total.factors)
    lane = lane_for(low, high)
    if len(terms) > 4:
        terms = _grouped(terms)
    elif len(terms) > 2 and lane.bits == 16 and is_for_floats:
        lane = I32
    # One instruction multiplies and adds two 16-bit terms. An odd one out gets a partner of weight 0.
    short = [term for term in terms if lane.bits == 32 and term[0].fits(I16) and I16.min <= term[1] <= I16.max]
    paired = set(map(id, short))
    parts = [_times(*term, lane) for term in terms if id(term) not in paired]
    if len(short) % 2:
        short.append((short[-1][0], 0))
    for (a, p), (b, q) in zip(short[::2], short[1::2], strict=True):
        parts.append(a.vec.to(I16).add_products(b.vec.to(I16), Vec.parameter(q << 16 | p & 0xFFFF, I32)).view(lane))
    if constant:
        parts.append(Vec.parameter(constant, lane))
    return Exact(reduce(add, parts), low, high)


def _grouped(terms: Sequence[tuple[Exact, int]]) -> list[tuple[Exact, int]]:
    """Terms whose weights have one size share a product, as those of a symmetric filter can.

    A group of terms that fit 16 bits ends before it would outgrow them.
    """
    groups: list[tuple[Exact, int]] = []
    latest: dict[int, int] = {}
    for term, weight in terms:
        if (at := latest.get(abs(weight))) is not None:
            total, shared = groups[at]
            total = total + term if weight == shared else total - term
            if total.fits(I16) or not term.fits(I16):
                groups[at] = total, shared
                continue
        latest[abs(weight)] = len(groups)
        groups.append((term, weight))
    return groups


def _times(term: Exact, weight: int, lane: Lane) -> Vec:
    value = term.vec.to(lane)
    return value if weight == 1 else -value if weight == -1 else value * Vec.parameter(weight, lane)


class Unknown(NamedTuple):
    """A number that comes with each call, or its reciprocal. It stands for a fraction, as `as_fraction` says."""

    position: int
    is_whole: bool
    is_inverted: bool = False

    @staticmethod
    def of(number: Variable) -> Unknown:
        return Unknown(number.position, issubclass(number.type, int | np.integer))

    def value(self) -> Vec:
        """The number as it was given. If it is to be inverted, 0 gets a plan of its own."""
        value = Vec.variable(self.position).general()
        return value.within(self.position, math.ulp(0), sys.float_info.max, of_size=True) if self.is_inverted else value

    def within(self, value: Vec, bits: int) -> Vec:
        """`value`, with a note that it holds only where the size of this factor is at most `2**bits`."""
        low, high = (2.0**-bits, sys.float_info.max) if self.is_inverted else (0.0, 2.0**bits)
        return value.within(self.position, low, high, of_size=True)

    def fraction(self) -> tuple[Vec, Vec]:
        """Two float64s whose quotient is exactly this factor. The second is positive."""
        n, d = (Vec.variable(self.position, field) for field in ("numerator", "denominator"))
        n = n.copysign(self.value())  # That changes nothing, but it brings the value's notes along.
        return (d.copysign(n), abs(n)) if self.is_inverted else (n, d)


@dataclass(frozen=True, eq=False)
class Polynomial:
    """A sum of parts. Each is a product of unknown numbers, or of none, times a `WeightedSum`."""

    parts: dict[tuple[Unknown, ...], WeightedSum]

    @staticmethod
    def of(value: WeightedSum | Exact | Fraction | int) -> Polynomial:
        return Polynomial({(): value if isinstance(value, WeightedSum) else WeightedSum.of(value)})

    @property
    def known(self) -> WeightedSum | None:
        """The sum itself, if no unknown number is involved."""
        return self.parts.get(()) if len(self.parts) == 1 else None

    @property
    def short(self) -> WeightedSum | None:
        """`known`, if it has short weights."""
        return known if (known := self.known) and known.has_short_weights else None

    @property
    def unknowns(self) -> list[Unknown]:
        return list(dict.fromkeys(itertools.chain(*self.parts)))

    def __add__(self, other: Polynomial) -> Polynomial:
        parts = dict(self.parts)
        for numbers, part in other.parts.items():
            parts[numbers] = parts[numbers] + part if numbers in parts else part
        return Polynomial(parts)

    def __mul__(self, other: Polynomial | Exact | Fraction | None) -> Polynomial:
        """`None` stands for 1."""
        if other is None:
            return self
        if isinstance(other, Fraction):
            return Polynomial({numbers: part.scaled(other) for numbers, part in self.parts.items()})
        other = other if isinstance(other, Polynomial) else Polynomial.of(other)
        if min(len(self.parts), len(other.parts)) > 1 and len(self.parts) * len(other.parts) > _MOST_PARTS:
            raise ValueNeededError(max(self.unknowns).position)
        pairs = itertools.product(self.parts.items(), other.parts.items())
        return reduce(add, [Polynomial({tuple(sorted(a + b)): p * q}) for (a, p), (b, q) in pairs])

    def with_plain_constant(self, result_bits: int) -> WeightedSum | None:
        """For whole terms plus one number, a sum of narrow integers that has the same sign and rounds alike.

        The number keeps two fraction bits and is rounded to odd, which leaves it on the same side of every half. If it
        is larger than the terms and the result, it keeps only its sign and the residue that a wrapped result shows.
        """
        known, (numbers, *others) = self.parts.get((), WeightedSum({})), [each for each in self.parts if each] or [()]
        whole = known if numbers else WeightedSum(known.terms)
        if others or len(numbers) > 1 or whole.unit.denominator > 1:
            return None
        reach = 2 << max(result_bits, int(whole.magnitude).bit_length())
        if not numbers:
            if known.constant.denominator <= 4 and abs(known.constant) < 2 * reach:
                return known
            size = 4 * min(abs(known.constant), reach + abs(known.constant) % reach)
            quarters = math.floor(size) | (size.denominator > 1)
            return WeightedSum(known.terms, Fraction(quarters if known.constant > 0 else -quarters, 4))
        (number,), part = numbers, self.parts[numbers]
        if part.terms or abs(part.constant) != 1 or number.is_inverted or reach >> 88:
            return None
        if number.is_whole and reach >> 53:  # Fraction bits would outgrow int64.
            return known + WeightedSum.of(Exact(number.value().to(I64), I64.min, I64.max)).scaled(part.constant)
        # A float lies on the same side of every half as the fraction that it stands for.
        value = number.value()
        cut = abs(value).min(abs(value) - (abs(value) * (1 / reach)).floor() * reach + reach).copysign(value) * 4
        floor = Exact.of_float(cut.floor(), 8 * reach)
        odd = Exact(floor.vec | cut.floor().not_equal(cut).to(floor.vec.lane), floor.low, floor.high + 1)
        return known + WeightedSum.of(odd).scaled(part.constant / 4)
