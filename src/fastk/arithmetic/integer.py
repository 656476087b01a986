"""Integer results: the exact value, rounded once, then saturated or wrapped.

Each function takes an `IntegerResult` and its operands, and returns the stored lanes.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import TypeAlias

from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.rounding import IntegerResult
from fastk.arithmetic.scaling import equivalent, scaled, stored_quotient
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.jit.lane import F32, F64, I16, I32, U16, Lane, storage_lane
from fastk.jit.vec import Vec

Number: TypeAlias = Exact | Fraction

_ONE, _Q15 = Fraction(1), Fraction(1, 1 << 15)
#: The low halves of a Q15 product above which it gains one and two.
_Q15_STEPS = {
    RoundingPolicy.TO_NEAREST_EVEN: (0x4000, 0xBFFF),
    RoundingPolicy.TO_NEAREST_UP: (0x3FFF, 0xBFFF),
    RoundingPolicy.FLOOR: (0x7FFF, 0xFFFF),
}
_ROUND: dict[RoundingPolicy, Callable[[Fraction], int]] = {
    RoundingPolicy.TO_NEAREST_EVEN: round,
    RoundingPolicy.TO_NEAREST_UP: lambda value: math.floor(value + _ONE / 2),
    RoundingPolicy.TO_ZERO: math.trunc,
    RoundingPolicy.FLOOR: math.floor,
    RoundingPolicy.TO_NEAREST_AWAY: lambda value: math.trunc(value + (_ONE if value > 0 else -_ONE) / 2),
    RoundingPolicy.CEIL: math.ceil,
}


def mul(result: IntegerResult, a: Number, b: Number, scale: Fraction = _ONE) -> Vec:
    if isinstance(a, Fraction):
        a, b = b, a
    assert isinstance(a, Exact)
    suits_q15 = a.vec.lane == I16 and result.element is DataType.S16 and result.rounding in _Q15_STEPS
    if isinstance(b, Fraction):
        if suits_q15 and _fits(gain := b * scale / _Q15, I16):
            return (_q15_product if gain == I16.min else _q15_gain)(a.vec, _in_lane(gain, I16), result)
        return scaled(a, b * scale, result)
    if suits_q15 and scale == _Q15 and b.vec.lane == I16:
        return _q15_product(a.vec, b.vec, result)
    return scaled(a * b, scale, result)


def _q15_product(a: Vec, b: Vec, result: IntegerResult) -> Vec:
    """In 16-bit lanes throughout. Only -1 * -1 overflows, and its low half is zero."""
    high, low = a.mul_high(b), (a * b).view(U16)
    product = high.add_saturated(high) if result.saturates else high + high
    for step in _Q15_STEPS[result.rounding]:
        product = (low > step).select(product + 1, product)
    return product


def _q15_gain(a: Vec, gain: Vec, result: IntegerResult) -> Vec:
    """A gain above -1 cannot overflow. Rounding a tie up is wrong for "even" where the floor is even."""
    if result.rounding is RoundingPolicy.FLOOR:
        return _q15_product(a, gain, result)
    product = a.mul_fractions(gain)
    if result.rounding is RoundingPolicy.TO_NEAREST_UP:
        return product
    return (a * gain).equal(0x4000).select(product - 1, product)


def add(result: IntegerResult, a: Number, b: Number) -> Vec:
    if isinstance(a, Fraction):
        a, b = b, a
    if isinstance(b, Fraction) and b < 0 and not result.element.signed:
        return _combined(result, a, -b, Exact.__sub__, Vec.sub_saturated)
    return _combined(result, a, b, Exact.__add__, Vec.add_saturated)


def sub(result: IntegerResult, a: Number, b: Number) -> Vec:
    if isinstance(b, Fraction):
        return add(result, a, -b)
    return _combined(result, a, b, Exact.__sub__, Vec.sub_saturated)


def _combined(
    result: IntegerResult,
    a: Number,
    b: Number,
    exact: Callable[[Exact, Exact], Exact],
    saturated: Callable[[Vec, Vec], Vec],
) -> Vec:
    lane, tensor = storage_lane(result.element), a if isinstance(a, Exact) else b
    assert isinstance(tensor, Exact)
    if result.saturates and result.element.bits >= 8 and _fits(a, lane) and _fits(b, lane):
        return saturated(_in_lane(a, lane), _in_lane(b, lane))
    if all(isinstance(each, Exact) or each.denominator == 1 for each in (a, b)):
        return result.store(exact(*[_term(each, tensor, result, 0) for each in (a, b)]))
    quarters = exact(*[_term(each, tensor, result, 2) for each in (a, b)])
    return result.store(quarters.shifted_right(2, result.rounding))


def _fits(number: Number, lane: Lane) -> bool:
    if isinstance(number, Exact):
        return lane.min <= number.low and number.high <= lane.max
    return number.denominator == 1 and lane.min <= number <= lane.max


def _in_lane(number: Number, lane: Lane) -> Vec:
    return number.vec.to(lane) if isinstance(number, Exact) else Vec.parameter(int(number), lane)


def _term(number: Number, tensor: Exact, result: IntegerResult, fraction_bits: int) -> Exact:
    """A number in fixed point. Rounding a scalar to odd keeps it on the same side of every half."""
    if isinstance(number, Exact):
        return number << fraction_bits if fraction_bits else number
    reach: int = 2 << max(result.element.bits, tensor.magnitude.bit_length())
    size: Fraction = min(abs(number), reach + abs(number) % reach)  # Beyond, only its sign and its residue matter.
    fixed = (size if number > 0 else -size) * 2**fraction_bits
    return Exact.any_parameter(math.floor(fixed) | (fixed.denominator > 1))


def div(result: IntegerResult, a: Number, b: Number, scale: Fraction = _ONE) -> Vec:
    element = result.element
    if isinstance(b, Fraction):
        assert isinstance(a, Exact)
        return scaled(a, scale / b, result) if b else _by_zero(a, element)
    if isinstance(a, Fraction):
        scale *= abs(a) or _ONE
        a = Exact(Vec.parameter((a > 0) - (a < 0), I16), -1, 1)
    n, d = equivalent(scale, a.magnitude, result, b.magnitude).as_integer_ratio()
    largest = max(a.magnitude * n, b.magnitude * d)
    # The correctly rounded quotient of such integers is on the right side of every half.
    lane = next((lane for lane in (F32, F64) if largest < 1 << lane.fraction_bits - 2), None)
    if lane and result.saturates and element.bits <= 32:
        top, bottom = a.to_float(lane), b.to_float(lane)
        if n != d:
            top, bottom = top * Vec.parameter(n, lane), bottom * Vec.parameter(d, lane)
        # A tiny divisor in place of 0 makes 0/0 zero, and anything else saturate. It is lost in any other.
        ratio = top / (bottom + 2.0**-60)
        if element.bits > lane.fraction_bits:
            ratio = ratio.to(F64)
        return stored_quotient(ratio.max(element.min).min(element.max), element.max, result)
    one = Exact(Vec.constant(1, I32), 1, 1)
    numerator, divisor = a * b.min(one).max(Exact(-one.vec, -1, -1)), abs(b).max(one)
    if n != d:
        numerator, divisor = numerator * Exact.any_parameter(n), divisor * Exact.any_parameter(d)
    return b.vec.equal(0).select(_by_zero(a, element), result.store(numerator.divided(divisor, result.rounding)))


def _by_zero(a: Exact, element: DataType) -> Vec:
    lane = lane_for(element.min, element.max)
    ends = (a.vec > 0).select(element.max, (a.vec < 0).select(element.min, Vec.constant(0, lane)))
    return Exact(ends, element.min, element.max).stored(element)


def _bound(number: Number, tensor: Exact, result: IntegerResult) -> Exact:
    """Rounding is monotone, so it can come before a minimum or a maximum."""
    if isinstance(number, Exact):
        return number
    value, element = _ROUND[result.rounding](number), result.element
    if not result.saturates:
        return _term(Fraction(value), tensor, result, 0)
    lane = lane_for(min(tensor.low, element.min), max(tensor.high, element.max))
    return Exact.parameter(min(max(value, lane.min), lane.max), lane)


def _selecting(choose: Callable[[Exact, Exact], Exact]) -> Callable[[IntegerResult, Number, Number], Vec]:
    def select(result: IntegerResult, a: Number, b: Number) -> Vec:
        tensor = a if isinstance(a, Exact) else b
        assert isinstance(tensor, Exact)
        return result.store(choose(_bound(a, tensor, result), _bound(b, tensor, result)))

    return select


minimum, maximum = _selecting(Exact.min), _selecting(Exact.max)


def clamp(result: IntegerResult, x: Exact, min: Fraction, max: Fraction) -> Vec:
    return result.store(x.max(_bound(min, x, result)).min(_bound(max, x, result)))


def absolute(result: IntegerResult, x: Exact) -> Vec:
    return result.store(abs(x))


def identity(result: IntegerResult, x: Number) -> Vec:
    if isinstance(x, Exact):
        return result.store(x)
    return result.store(_bound(x, Exact(Vec.constant(0, I32), 0, 0), result))


def comparable(a: Number, b: Number) -> tuple[Vec, Vec]:
    """Lanes that compare as the numbers do."""
    tensor = a if isinstance(a, Exact) else b
    assert isinstance(tensor, Exact)
    lane = tensor.vec.lane
    if _fits(a, lane) and _fits(b, lane):
        return _in_lane(a, lane), _in_lane(b, lane)
    bits = 0 if isinstance(a, Exact) and isinstance(b, Exact) else 1
    return Exact.common(*[_term(each, tensor, IntegerResult(DataType.BOOL), bits) for each in (a, b)])
