"""Rounding the quotient of two polynomials where an estimate in float64 is in doubt.

A pair of float64s decides nearly all such elements, still in vectors. The rest go to a long division.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from fastk.arithmetic.estimates import Terms, Weight
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.floating import made_odd, two_sum
from fastk.arithmetic.rounding import IntegerResult
from fastk.core.policies import RoundingPolicy
from fastk.ir.lane import F64, I64, U64, Lane
from fastk.ir.quotients import FLOAT_BITS, Product, Quotient, scaled_by_power
from fastk.ir.vec import Vec
from fastk.jit.native.pinning import Pinned
from fastk.system.loading import LazyModule

if TYPE_CHECKING:
    from fastk.jit.native import long_division
else:
    long_division = LazyModule("fastk.jit.native.long_division")

#: The bits of each digit of a long known factor.
_DIGIT = 60


class _Sum(NamedTuple):
    """A polynomial's value lies within `error` of `high + low`."""

    high: Vec
    low: Vec
    error: Vec
    #: Its terms as exact floats, each with its weight.
    terms: list[tuple[Vec, Weight]]
    odd_denominator: Vec

    @staticmethod
    def of(terms: Terms) -> _Sum:
        """Each product is added to a total that is far larger, so that what the addition drops is easy to find."""
        pairs = [(digit, w) for each, w in zip(terms.integers, terms.weights, strict=True) for digit in each.floats()]
        spread = reduce(operator.add, [abs(value) * weight.size for value, weight in pairs])
        start = total = spread * 4
        low = Vec.constant(0, F64)
        for value, weight in pairs:
            before, total = total, value.fma(weight.high, total)
            low = value.roughly(weight.low, low + value.fma(weight.high, before - total))
        error = spread * ((terms.roundings + len(pairs)) ** 2 * 2.0**-101)
        return _Sum(total - start, low, error, pairs, terms.odd_denominator)


def _sign_near_zero(error: Vec, terms: list[tuple[Vec, Vec]], odd_denominator: Vec) -> Vec:
    """The sign of a sum that is within `2 * error` of 0, or NaN. Each term comes with the `twos` of its weight.

    The terms that are large enough to be seen add up to a multiple of a quantum, and so to 0 if that is large. Then the
    faint ones decide, if they agree.
    """
    twos, least, most = Vec.constant(math.inf, F64), Vec.constant(0, F64), Vec.constant(0, F64)
    for value, own in terms:
        is_faint = abs(value) <= error * 4
        faint = is_faint.select(value, 0)
        twos, least, most = is_faint.select(twos, own.min(twos)), least.min(faint), most.max(faint)
    is_decided = (twos > error * odd_denominator * (6 * len(terms) + 3)) & (least.equal(0) | most.equal(0))
    return is_decided.select(least + most, math.nan)


def _parts(
    above: Terms, below: Terms | None, first_part: Callable[[Vec, Vec], tuple[Vec, Vec]], is_fine: bool
) -> tuple[Vec, Vec, Vec, Vec]:
    """The quotient as `first + rest`, on the right side of each multiple of a unit; its distance; and a doubt.

    `first_part(estimate, is_about_zero)` gives a multiple of the unit, and that unit. The distance is the quotient's
    from the nearest multiple, or 0 where it is too small to measure. Unless it `is_fine`, `first` is that multiple.
    """
    one, zero = Vec.constant(1, F64), Vec.constant(0, F64)
    n, d = _Sum.of(above), _Sum.of(below) if below else _Sum(one, zero, zero, [], one)
    top, bottom = n.high + n.low, d.high + d.low
    first, unit = first_part(top / bottom if below else top, abs(top) <= n.error)
    side = (-first).fma(d.high, n.high) + (-first).fma(d.low, n.low) if below else n.high - first + n.low
    error, rest = n.error + abs(first) * d.error + abs(side) * 2.0**-49, zero
    if is_fine:
        rest = (side / (bottom * unit)).bounded(2.0**40).rint() * unit
        side = (-rest).fma(bottom, side)
    terms = [(value * weight.high, weight.twos) for value, weight in n.terms]
    terms += [(value * weight.high * -first, weight.twos * unit) for value, weight in d.terms] or [(-first, unit)]
    is_measured = abs(side) > error
    sign = _sign_near_zero(error, terms, n.odd_denominator * d.odd_denominator)
    sign = is_measured.select(side, sign).or_estimate(side, ~is_measured)
    rest = rest + sign.equal(0).select(0, (unit * 0.5).copysign(sign))
    doubt = sign.is_nan() | ~(abs(side) + error < unit * (bottom * 0.9 - d.error))
    return first, rest, is_measured.select(side, 0), doubt


def rounded(above: Terms, below: Terms | None, result: IntegerResult) -> Vec:
    """The quotient as an integer result."""
    limit = result.limit or (2.0**65 if result.is_wide else 2.0**49)

    def nearest_half(value: Vec, _: Vec) -> tuple[Vec, Vec]:
        return (value.bounded(limit) * 2).rint() * 0.5, Vec.constant(0.5, F64)

    first, rest, distance, doubt = _parts(above, below, nearest_half, result.is_wide)
    if result.saturates:
        doubt = doubt & ~(abs(first).equal(limit) & (distance * first > 0))
    if result.is_wide:
        estimate = result.of_quarters(Exact.of_float(first * 4, 1 << 67) + Exact.of_float(rest * 4, 1 << 42))
    else:
        estimate = result.of_float(result.clamped(first + rest))
    low, flags = _divided(above, below, is_for_float=False)
    lane = Lane("i", 128)
    size = low.to(lane) | (flags & 7).to(lane) << 64
    quarters = Exact((flags & 128).equal(0).select(size, -size), -1 << 67, 1 << 67)
    return result.of_quarters(quarters).or_estimate(estimate, doubt)


def as_float64(above: Terms, below: Terms | None, *, odd: bool) -> Vec:
    """The nearest float64. With `odd`, one that rounds to every narrower float as the quotient does."""

    def with_quarter_place(value: Vec, is_about_zero: Vec) -> tuple[Vec, Vec]:
        unit = (value.view(I64) & 0x7FF << 52).view(F64) * 2.0**-54
        return is_about_zero.select(0, value), is_about_zero.select(2.0**500, unit)

    first, rest, _, doubt = _parts(above, below, with_quarter_place, is_fine=True)
    # Beside 0, only 0 itself is certain. A tiny quotient may have made products underflow.
    doubt = doubt | (abs(first) < (2.0**-200 if below else 2.0**-600)) & (first.not_equal(0) | rest.not_equal(0))
    estimate = made_odd(*two_sum(first, rest)) if odd else first + rest
    low, flags = _divided(above, below, is_for_float=True)
    quarters = Exact(low.view(I64), 0, 1 << FLOAT_BITS)
    if odd:
        kept = quarters.vec >> 2 | (quarters.vec & 3).min(1)
    else:
        kept = quarters.shifted_right(2, RoundingPolicy.TO_NEAREST_EVEN).vec
    size = scaled_by_power(kept, (flags.view(I64) >> 8) + 2)
    return (flags & 128).equal(0).select(size, -size).or_estimate(estimate, doubt)


class _LongDivision:
    """The `ScalarFunction` that answers a `Quotient`, which it keeps alive."""

    def __init__(self, quotient: Quotient) -> None:
        self.question = Pinned(quotient)

    @property
    def address(self) -> int:
        return long_division.divide()

    def raise_failure(self) -> NoReturn:
        raise MemoryError("fastk found no memory for a long division")


def _divided(above: Terms, below: Terms | None, *, is_for_float: bool) -> list[Vec]:
    """The two words of the answer to a `Quotient`. Both sides are multiplied by all their denominators."""
    floats: dict[Vec, int] = {}
    sides = [above.products, below.products if below else [(None, Fraction(1), ())]]
    fractions = above.fractions | (below.fractions if below else {})
    powers = {each: max([numbers.count(each) for side in sides for _, _, numbers in side]) for each in fractions}
    scale = math.lcm(*[factor.denominator for side in sides for _, factor, _ in side])
    products = []
    for is_below, side in enumerate(sides):
        for term, factor, numbers in side:
            shared = [fractions[each][0] for each in numbers]
            shared += [fractions[each][1] for each, power in powers.items() for _ in range(power - numbers.count(each))]
            size, sign = abs(int(factor * scale)), 1 if factor > 0 else -1
            for digit in [[each] for each in term.floats()] if term else [[]]:
                indices = [floats.setdefault(each, len(floats)) for each in (*digit, *shared)]
                for at in range(0, max(size.bit_length(), 1), _DIGIT):
                    if multiple := size >> at & (1 << _DIGIT) - 1:
                        products.append(Product(bool(is_below), sign * multiple, at, indices))
    function = _LongDivision(Quotient(is_for_float, products))
    question = Vec.parameter(function.question.address, U64)
    return [question.call(function, U64, Vec.constant(word, U64), *floats) for word in (0, 1)]
