"""Integer results: the exact value, rounded once, then saturated or wrapped.

Each function takes an `IntegerResult` and its operands, and returns the stored lanes. `additive` and `selecting`
make one from arithmetic on `Exact` alone, and lift every other kind of `Number` for it.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from fastk.arithmetic import variables
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.listed import Ratio, as_ratio, over_one_denominator
from fastk.arithmetic.rounding import IntegerResult
from fastk.arithmetic.scaling import by_zero, equivalent, scaled, stored_quotient
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import ValueNeededError, Variable
from fastk.ir.lane import F32, F64, I16, I32, U16, Lane
from fastk.ir.vec import Vec

#: A tensor's elements, a known number, one that comes with each call, or a list of fractions.
Number: TypeAlias = Exact | Fraction | Variable | Ratio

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


def additive(function: Callable[..., Exact]) -> Callable[..., Vec]:
    """For a function that adds, subtracts, compares and chooses, and so works in any unit."""

    def lifted(result: IntegerResult, *operands: Number) -> Vec:
        if any(isinstance(each, Ratio) for each in operands):
            numerators, denominator = over_one_denominator(list(map(_known, operands)))
            return div(result, function(*numerators), denominator)
        if all(isinstance(each, Exact) or _is_whole(each) for each in operands):
            return result.store(function(*_in_fixed_point(operands, result, 0)))
        codes = result.store(function(*_in_fixed_point(operands, result, 2)).shifted_right(2, result.rounding))
        return codes.general() if any(isinstance(each, Variable) for each in operands) else codes

    return lifted


def selecting(function: Callable[..., Exact]) -> Callable[..., Vec]:
    """For a function that gives one of its operands or options, by their order. Rounding can then come first."""

    def lifted(result: IntegerResult, *operands: Number, **bounds: Number) -> Vec:
        if any(isinstance(each, Ratio) for each in operands):
            return additive(function)(result, *operands, *bounds.values())
        tensor = _tensor_among(operands)
        return result.store(function(*[_bound(each, tensor, result) for each in (*operands, *bounds.values())]))

    return lifted


identity = selecting(lambda x: x)


def compared(relation: Callable[[Vec, Vec], Vec], a: Number, b: Number) -> Vec:
    if isinstance(a, Ratio) or isinstance(b, Ratio):
        return relation(*Exact.common(*over_one_denominator([_known(a), _known(b)])[0]))
    lane = _tensor_among([a, b]).vec.lane
    if _fits(a, lane) and _fits(b, lane):
        return relation(_in_lane(a, lane), _in_lane(b, lane))
    bits = 0 if isinstance(a, Exact) and isinstance(b, Exact) else 1
    mask = relation(*Exact.common(*_in_fixed_point([a, b], IntegerResult(DataType.BOOL), bits)))
    return mask.general() if isinstance(a, Variable) or isinstance(b, Variable) else mask


def _known(number: Number) -> Exact | Fraction | Ratio:
    if isinstance(number, Variable):
        raise ValueNeededError(number.position)
    return number


def _tensor_among(operands: Sequence[Number]) -> Exact:
    tensors = [each for each in operands if isinstance(each, Exact)]
    return max(tensors, key=lambda each: each.magnitude, default=Exact(Vec.constant(0, I32), 0, 0))


def _is_whole(number: Number) -> bool:
    return isinstance(number, Fraction) and number.denominator == 1


def _fits(number: Any, lane: Lane) -> bool:
    return number.fits(lane) if isinstance(number, Exact) else _is_whole(number) and lane.min <= number <= lane.max


def _in_lane(number: Any, lane: Lane) -> Vec:
    return number.vec.to(lane) if isinstance(number, Exact) else Vec.parameter(int(number), lane)


def _reach(tensor: Exact, result: IntegerResult) -> int:
    """Beyond this, only a number's sign and its residue matter."""
    return 2 << max(result.element.bits, tensor.magnitude.bit_length())


def _in_fixed_point(operands: Sequence[Number], result: IntegerResult, fraction_bits: int) -> list[Exact]:
    """Rounding a number to odd keeps it on the same side of every half. That holds for one number at a time."""
    tensor = _tensor_among(operands)
    lane, reach = tensor.vec.lane, _reach(tensor, result)

    def lifted(number: Any) -> Exact:
        if isinstance(number, Exact):
            return number << fraction_bits if fraction_bits else number
        if isinstance(number, Variable):
            return variables.fixed_point(Vec.variable(number.position), reach, fraction_bits)
        if not fraction_bits and _fits(number, lane):
            return Exact.parameter(int(number), lane)
        if not fraction_bits and not lane.signed and _fits(-number, lane):
            return -Exact.parameter(int(-number), lane)
        size = min(abs(number), reach + abs(number) % reach)
        fixed = (size if number > 0 else -size) * 2**fraction_bits
        return Exact.any_parameter(math.floor(fixed) | (fixed.denominator > 1))

    return list(map(lifted, operands))


def _bound(number: Any, tensor: Exact, result: IntegerResult) -> Exact:
    if isinstance(number, Exact):
        return number
    element = result.element
    lane = lane_for(min(tensor.low, element.min), max(tensor.high, element.max))
    if isinstance(number, Variable):
        rounded = variables.fixed_point(variables.rounded(number, result), _reach(tensor, result), 0)
        return Exact(rounded.vec.saturate_to(lane), lane.min, lane.max) if result.saturates else rounded
    value = _ROUND[result.rounding](number)
    if not result.saturates:
        return _in_fixed_point([tensor, Fraction(value)], result, 0)[1]
    return Exact.parameter(min(max(value, lane.min), lane.max), lane)


def mul(result: IntegerResult, a: Number, b: Number, scale: Fraction | Variable = _ONE) -> Vec:
    if isinstance(a, Ratio) or isinstance(b, Ratio):
        (an, ad), (bn, bd) = as_ratio(_known(a)), as_ratio(_known(b))
        return div(result, an * bn, ad * bd, scale)
    if not isinstance(a, Exact):
        a, b = b, a
    assert isinstance(a, Exact) and not isinstance(b, Ratio)
    if isinstance(b, Variable):
        return variables.scaled(result, a, None, _constant(scale), b)
    if isinstance(scale, Variable):
        x, factor = (a, b) if isinstance(b, Fraction) else (a * b, _ONE)
        return variables.scaled(result, x, None, factor, scale)
    suits_q15 = a.vec.lane == I16 and result.element is DataType.S16 and result.rounding in _Q15_STEPS
    if isinstance(b, Fraction):
        if suits_q15 and _fits(gain := b * scale / _Q15, I16):
            return (_q15_product if gain == I16.min else _q15_gain)(a.vec, _in_lane(gain, I16), result)
        return scaled(a, b * scale, result)
    if suits_q15 and scale == _Q15 and b.vec.lane == I16:
        return _q15_product(a.vec, b.vec, result)
    return scaled(a * b, scale, result)


def _constant(scale: Fraction | Variable) -> Fraction:
    """A product has room for one variable."""
    if isinstance(scale, Variable):
        raise ValueNeededError(scale.position)
    return scale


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


def div(result: IntegerResult, a: Number, b: Number, scale: Fraction | Variable = _ONE) -> Vec:
    if isinstance(a, Ratio) or isinstance(b, Ratio):
        a, b = over_one_denominator([_known(a), _known(b)])[0]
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
        # A tiny divisor in place of 0 makes 0/0 zero, and anything else saturate. It is lost in any other.
        ratio = top / (bottom + 2.0**-60)
        if element.bits > lane.fraction_bits:
            ratio = ratio.to(F64)
        return stored_quotient(ratio.max(element.min).min(element.max), element.max, result)
    numerator, divisor = a * b.sign(), abs(b).max(Exact.constant(1))
    if n != d:
        numerator, divisor = numerator * Exact.any_parameter(n), divisor * Exact.any_parameter(d)
    return b.vec.equal(0).select(by_zero(a, element), result.store(numerator.divided(divisor, result.rounding)))
