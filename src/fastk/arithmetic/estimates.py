"""Short ways to a result: estimate it, and follow the definition only where that may be wrong.

For 8-bit codes an estimate has 16 fraction bits and includes the 1/2 that rounds it, so its upper half is the code
unless its lower half is near zero. For codes that do not saturate, one float32 rounding is off by at most one last
place. Wider results take an `Estimate` in float64.
"""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from fastk.arithmetic.exact import Exact
from fastk.arithmetic.parameters import codes_type, zero_point_of
from fastk.arithmetic.rounding import IntegerResult, from_float, whole
from fastk.core.data_type import DataType
from fastk.core.tensor_info import TensorInfo
from fastk.ir.lane import F32, F64, I16, I64, U16
from fastk.ir.vec import Vec

_ONE, _SMALL = 2.0**16, 1 << 50
#: In last places. It covers the roundings of a value, its ratio, their product, the sum, and the definition's own.
MARGIN = 8


def suit(result: TensorInfo) -> bool:
    return codes_type(result).bits <= 8


def ratio_lanes(ratio: Vec) -> Vec:
    """For 32-bit integers, a smaller ratio also gives no step, and a larger one also saturates all but zero."""
    return ratio.max(2.0**-60).min(2.0**10).to(F32)


def codes(exact: Vec, result: TensorInfo, *terms: tuple[Vec, Vec], margin: Vec | None = None) -> Vec:
    """The `exact` codes, whose steps from the zero point are close to the sum of each value times its ratio."""
    return floored(exact, codes_type(result), zero_point_of(result, F32, 0.5), *terms, margin=margin)


def floored(exact: Vec, element: DataType, origin: Vec, *terms: tuple[Vec, Vec], margin: Vec | None = None) -> Vec:
    """The `exact` elements, which are the saturated floor of nearly `origin` plus each value times its ratio.

    The `margin` for "nearly" is a power of two of last places, below 2**15.
    """
    margin = Vec.constant(MARGIN, U16) if margin is None else margin
    total = origin * _ONE + margin.to(F32)
    for value, ratio in terms[:-1]:
        total = value.roughly(ratio * _ONE, total)
    fixed = terms[-1][0].estimated(terms[-1][1] * _ONE, total)
    estimate = Exact(fixed.high_half(), I16.min, I16.max).stored(element)
    return exact.or_estimate(estimate, fixed.low_half_below(margin * 2))


def small_quotient(exact: Vec, top: Vec, bottom: Vec, result: IntegerResult) -> Vec:
    """The `exact` quotient of 64-bit integers, given as float64s. Vectors cannot divide those, but most are small.

    The correctly rounded quotient of a small integer lies on the right side of every half.
    """
    shifter = Vec.constant(1.5 * 2.0**52, F64)  # Its last place is 1, so a sum with it has the integer in its bits.
    value = (whole(top / bottom, result.rounding) + shifter).view(I64) - shifter.view(I64)
    return exact.or_estimate(result.store(Exact(value, -_SMALL, _SMALL)), (abs(top) >= _SMALL) | bottom.equal(0))


class Estimate(NamedTuple):
    """float64 values that are off by at most `roundings * 2**-53` times their `spread`, and so of their `size`."""

    value: Vec
    #: What the value would be if nothing cancelled, and a bound on that which is the same for all elements.
    spread: Vec
    size: Vec
    roundings: int
    #: The exact value is a fraction whose denominator is at most this.
    grain: Vec | None = None
    #: Whether nothing has cancelled, so that the error is relative to the value.
    is_product: bool = True

    @staticmethod
    def of_integer(x: Exact) -> Estimate:
        value = x.to_float(F64)
        return Estimate(value, abs(value), Vec.parameter(float(x.magnitude), F64), 1, Vec.constant(1, F64))

    @staticmethod
    def of_fraction(x: Fraction) -> Estimate:
        size, grain = (Vec.parameter(float(each), F64) for each in (abs(x), min(x.denominator, 2**200)))
        return Estimate(Vec.parameter(float(x), F64), size, size, int(bool(x)), grain)

    def _grain_with(self, other: Estimate) -> Vec | None:
        return None if self.grain is None or other.grain is None else self.grain * other.grain

    def __add__(self, other: Estimate) -> Estimate:  # type: ignore[override]
        if not self.roundings:
            return other
        value, spread, size = (a + b for a, b in zip(self[:3], other[:3], strict=True))
        return Estimate(value, spread, size, max(self.roundings, other.roundings) + 1, self._grain_with(other), False)

    def __mul__(self, other: Estimate) -> Estimate:  # type: ignore[override]
        value, spread, size = (a * b for a, b in zip(self[:3], other[:3], strict=True))
        roundings, is_product = self.roundings + other.roundings + 1, self.is_product and other.is_product
        return Estimate(value, spread, size, roundings, self._grain_with(other), is_product)

    def __truediv__(self, other: Estimate) -> Estimate | None:
        if not other.is_product:
            return None
        spread, grain = self.spread / other.spread, self._grain_with(other)
        roundings = self.roundings + other.roundings + 1
        return Estimate(
            self.value / other.value,
            spread,
            spread,
            roundings,
            None if grain is None else grain * other.size,
            self.is_product,
        )

    def __abs__(self) -> Estimate:
        return self._replace(value=abs(self.value))

    def max(self, other: Estimate) -> Estimate:
        return (self + other)._replace(value=self.value.maximum(other.value), is_product=False)

    def _error(self, size: Vec) -> Vec:
        """Twice the bound covers its own roundings, and the term beside it covers underflow."""
        return size * ((self.roundings + 1) * 2.0**-52) + 2.0**-900

    def rounded(self, exact: Vec, result: IntegerResult, *, per_element: bool = False) -> Vec:
        """The `exact` elements. Near a tie, a value whose denominator is small can only be that tie."""
        value, error = self.value, self._error(self.spread if per_element else self.size)
        nearest = value.rint()
        if result.rounding.is_nearest:
            is_near, mark = ~(abs(value - nearest) < 0.5 - 2.0**-50 - error), value.floor() + 0.5
        else:
            is_near, mark = ~(abs(value - nearest) > error), nearest
        doubt = is_near
        if self.grain is not None:
            value, doubt = is_near.select(mark, value), is_near & ~(self.grain * (error + 2.0**-50) < 0.125)
        if per_element and result.saturates:
            doubt = doubt & ~(abs(self.value) - error > 2.0 ** (result.element.bits + 1))
        return exact.or_estimate(from_float(value, result), doubt)

    def as_float32(self, exact: Vec) -> Vec:
        """The `exact` nearest float32s."""
        error, value = self._error(self.spread), self.value
        return exact.or_estimate((value + 0.0).to(F32), (value - error).to(F32).not_equal((value + error).to(F32)))
