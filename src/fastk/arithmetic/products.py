"""The product or the quotient of two integers or numbers, times a scale, rounded once."""

from fractions import Fraction
from typing import Any, TypeAlias

from fastk.arithmetic import estimates, variables
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.rounding import IntegerResult
from fastk.arithmetic.scaling import by_zero, equivalent, scaled, stored_quotient
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import ValueNeededError, Variable
from fastk.ir.lane import F32, F64, I16, U16, Lane
from fastk.ir.vec import Vec

#: A tensor's elements, a known number, or one that comes with each call.
Factor: TypeAlias = Exact | Fraction | Variable

_ONE, _Q15 = Fraction(1), Fraction(1, 1 << 15)
#: A Q15 product is twice its high half, plus one for each of these that its low half exceeds.
_Q15_STEPS = {
    RoundingPolicy.TO_NEAREST_EVEN: (0x4000, 0xBFFF),
    RoundingPolicy.TO_NEAREST_UP: (0x3FFF, 0xBFFF),
    RoundingPolicy.FLOOR: (0x7FFF, 0xFFFF),
}


def is_whole(number: Any) -> bool:
    return isinstance(number, Fraction) and number.denominator == 1


def fits(number: Any, lane: Lane) -> bool:
    return number.fits(lane) if isinstance(number, Exact) else is_whole(number) and lane.min <= number <= lane.max


def in_lane(number: Any, lane: Lane) -> Vec:
    return number.vec.to(lane) if isinstance(number, Exact) else Vec.parameter(int(number), lane)


def mul(result: IntegerResult, a: Factor, b: Factor, scale: Fraction | Variable = _ONE) -> Vec:
    if not isinstance(a, Exact):
        a, b = b, a
    assert isinstance(a, Exact)
    if isinstance(b, Variable):
        return variables.scaled(result, a, None, _constant(scale), b)
    if isinstance(scale, Variable):
        x, factor = (a, b) if isinstance(b, Fraction) else (a * b, _ONE)
        return variables.scaled(result, x, None, factor, scale)
    suits_q15 = a.vec.lane == I16 and result.element is DataType.S16 and result.rounding in _Q15_STEPS
    if isinstance(b, Fraction):
        if suits_q15 and fits(gain := b * scale / _Q15, I16):
            multiply = _q15_product if gain == I16.min else _q15_gain
            return multiply(a.vec, in_lane(gain, I16), result)
        return scaled(a, b * scale, result)
    if suits_q15 and scale == _Q15 and b.vec.lane == I16:
        return _q15_product(a.vec, b.vec, result)
    return scaled(a * b, scale, result)


def _constant(scale: Fraction | Variable) -> Fraction:
    """A product takes only one variable, so any other must be a known number."""
    if isinstance(scale, Variable):
        raise ValueNeededError(scale.position)
    return scale


def _q15_product(a: Vec, b: Vec, result: IntegerResult) -> Vec:
    """`a * b / 2**15`, in 16-bit lanes throughout. Only -1 * -1 overflows, and its low half is zero."""
    high, low = a.mul_high(b), (a * b).view(U16)
    product = high.add_saturated(high) if result.saturates else high + high
    for step in _Q15_STEPS[result.rounding]:
        product = (low > step).select(product + 1, product)
    return product


def _q15_gain(a: Vec, gain: Vec, result: IntegerResult) -> Vec:
    """`_q15_product` for a gain above -1, which cannot overflow.

    One instruction rounds ties up. For ties to even, those above an even number are then taken back down.
    """
    if result.rounding is RoundingPolicy.FLOOR:
        return _q15_product(a, gain, result)
    product = a.mul_fractions(gain)
    if result.rounding is RoundingPolicy.TO_NEAREST_UP:
        return product
    return (a * gain).equal(0x4000).select(product - 1, product)


def div(result: IntegerResult, a: Factor, b: Factor, scale: Fraction | Variable = _ONE) -> Vec:
    if not isinstance(b, Exact):
        assert isinstance(a, Exact)
        if isinstance(b, Variable):
            return variables.scaled(result, a, None, _constant(scale), b, divides=True)
        return mul(result, a, 1 / b, scale) if b else by_zero(a, result.element)
    if isinstance(a, Variable):
        return variables.scaled(result, Exact.constant(1), b, _constant(scale), a)
    if isinstance(scale, Variable):
        x, factor = (Exact.constant(1), a) if isinstance(a, Fraction) else (a, _ONE)
        return variables.scaled(result, x, b, factor, scale)
    if isinstance(a, Fraction):
        scale *= abs(a) or _ONE
        a = Exact(Vec.parameter((a > 0) - (a < 0), I16), -1, 1)
    return _quotient(result, a, b, scale)


def _quotient(result: IntegerResult, a: Exact, b: Exact, scale: Fraction) -> Vec:
    element = result.element
    n, d = equivalent(scale, a.magnitude, result, b.magnitude).as_integer_ratio()
    largest = max(a.magnitude * n, b.magnitude * d)
    # The correctly rounded quotient of such integers is on the right side of every half.
    lane = next((lane for lane in (F32, F64) if largest < 1 << lane.fraction_bits - 2), None)
    if lane and result.saturates and element.bits <= 32:
        top, bottom = a.to_float(lane), b.to_float(lane)
        if n != d:
            top, bottom = top * Vec.parameter(n, lane), bottom * Vec.parameter(d, lane)
        # The tiny addend makes 0/0 zero and x/0 saturate. Any other divisor rounds it away.
        ratio = top / (bottom + 2.0**-60)
        if element.bits > lane.fraction_bits:
            ratio = ratio.to(F64)
        return stored_quotient(ratio.max(element.min).min(element.max), element.max, result)
    numerator, divisor = a * b.sign(), abs(b).max(Exact.constant(1))
    if n != d:
        numerator, divisor = numerator * Exact.any_parameter(n), divisor * Exact.any_parameter(d)
    exact = b.vec.equal(0).select(by_zero(a, element), result.store(numerator.divided(divisor, result.rounding)))
    if max(a.vec.lane.bits, b.vec.lane.bits) > 64 or max(abs(n), d) >> 16:
        return exact
    top, bottom = (each.to_float(F64) * Vec.parameter(term, F64) for each, term in ((a, n), (b, d)))
    return estimates.small_quotient(exact, top, bottom, result)
