"""`Approximation`: a real number as the sum of two float64s, with a bound on what they miss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from fastk.arithmetic.floating import two_product, two_sum
from fastk.ir.lane import F64
from fastk.ir.vec import Vec

#: Twice the relative error of one rounding. The factor of two covers the roundings in computing the bounds.
ROUNDING = 2.0**-52
#: What an addition drops counts so many times, so that it is never taken for the bound of an exact batch.
SLACK = 128
#: Stands in for an error that may have underflowed.
_TINY = 2.0**-1000


class Approximation(NamedTuple):
    """The number lies within `error` of `high + low`."""

    high: Vec
    low: Vec
    error: Vec

    @staticmethod
    def of_sum(parts: Sequence[Vec]) -> Approximation:
        zero = Vec.constant(0, F64)
        return reduce(Approximation.plus, [Approximation(each, zero, zero) for each in parts])

    def plus(self, other: Approximation) -> Approximation:
        high, lacking = two_sum(self.high, other.high)
        low, dropped = two_sum(self.low, lacking)
        dropped = abs(dropped)
        if other.low.op != "constant":  # The only constant is 0.
            low, more = two_sum(low, other.low)
            dropped += abs(more)
        # `min` makes an overflow's NaN infinite, so that the error is NaN only if one of the two was.
        rounded_off = (dropped * SLACK).min(math.inf)
        return Approximation(high, low, self.error + other.error + rounded_off)

    def in_multiples(self, quantum: Vec) -> Approximation:
        """If all terms are multiples of a power of two, so is the error. One under `quantum` is then zero."""
        return self._replace(error=(self.error < quantum).select(0, self.error))

    def normalized(self) -> Approximation:
        """The same number, with `high` rounded to nearest."""
        return Approximation(*two_sum(self.high, self.low), self.error)

    def times(self, factor: Vec) -> Approximation:
        high, lacking = two_product(self.high, factor)
        low = self.low * factor + lacking
        error = self.error * abs(factor) + (abs(self.low * factor) + abs(low)) * ROUNDING + _TINY
        is_exact = self.error.equal(0) & self.low.equal(0)
        return Approximation(high, low, is_exact.select(0, error)).normalized()

    def over(self, divisor: Vec) -> Approximation:
        """For a positive, whole divisor."""
        high = self.high / divisor
        rest, dropped = two_sum((-high).fma(divisor, self.high), self.low)
        low = rest / divisor
        missed = self.error + (abs(dropped) + abs((-low).fma(divisor, rest))) * 2
        return Approximation(high, low, missed.equal(0).select(0, missed / divisor + _TINY)).normalized()
