"""Integer arithmetic with numbers that come with each call. One form has to serve every value."""

from fractions import Fraction

import numpy as np

from fastk.arithmetic import estimates
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.rounding import IntegerResult, from_float, whole
from fastk.arithmetic.scaling import by_zero, stored_quotient
from fastk.core.scalars import MAX_DENOMINATOR, ValueNeededError, Variable
from fastk.ir.lane import F32, F64, I64, U32, Lane
from fastk.ir.vec import Vec

#: Under the first, float64 holds an integer exactly. Under the second, it estimates a quotient to within an eighth.
_MOST_EXACT, _MOST_ESTIMATED = 2.0**52, 2.0**47
#: A formula takes numbers from 2**-_SMALLEST_BITS to _LARGEST in size with each call. Others get a plan of their own.
_SMALLEST_BITS, _LARGEST = 64, 1 << 32


def as_exact(value: Vec, bound: int) -> Exact:
    """A whole float64 as an integer. Its size is at most `bound`, which is under 2**94."""
    lane = lane_for(-bound, bound)
    if lane.bits <= 64:
        return Exact(value.to(I64).to(lane), -bound, bound)
    high = (value * 2.0**-32).floor()
    return Exact((high.to(I64).to(lane) << 32) + (value - high * 2.0**32).to(I64).to(lane), -bound, bound)


def fixed_point(value: Vec, reach: int, fraction_bits: int) -> Exact:
    """`value * 2**fraction_bits`, rounded to odd. Beyond `reach`, only its sign and its residue are kept."""
    size = abs(value)
    size = size.min(size - (size * (1 / reach)).floor() * reach + reach)
    scaled = size.copysign(value) * 2.0**fraction_bits
    floor = as_exact(scaled.floor(), 2 * reach << fraction_bits)
    return Exact(floor.vec | scaled.floor().not_equal(scaled).to(floor.vec.lane), floor.low, floor.high + 1)


def scaled(
    result: IntegerResult, x: Exact, y: Exact | None, factor: Fraction, number: Variable, *, divides: bool = False
) -> Vec:
    """`x / y * factor`, times `number` or divided by it.

    It is estimated in float64. Near a tie, exact products tell the side; and where float64 is too narrow, integers do.
    """
    element, operands = result.element, [x] if y is None else [x, y]
    # A wrapped quotient depends on all digits of a huge number.
    needs_all_digits = not result.saturates and (divides or y is not None or factor.denominator.bit_count() > 1)
    is_too_wide = any(each.vec.lane.bits > 64 for each in operands)
    if needs_all_digits or is_too_wide or max(abs(factor.numerator), factor.denominator) > _MOST_EXACT:
        raise ValueNeededError(number.position)
    n, d = (Vec.variable(number.position, field) for field in ("numerator", "denominator"))
    if divides:
        n, d = (n < 0).select(-d, d), abs(n)

    # The result is `top * n / (bottom * d)`. Both terms are kept as integers and as floats, and `value` estimates it.
    exact_top, exact_bottom = x * Exact.any_parameter(factor.numerator), Exact.any_parameter(factor.denominator)
    above, below = (Vec.parameter(term, F64) for term in factor.as_integer_ratio())
    ratio = (n / d * (above / below)).bounded(2.0**200)
    value, top, bottom = x.to_float(F64) * ratio, x.to_float(F64) * above, below
    if y is not None:
        exact_top, exact_bottom = exact_top * y.sign(), exact_bottom * abs(y).max(Exact.constant(1))
        value, top, bottom = value / y.to_float(F64), top * y.sign().to_float(F64), bottom * abs(y.to_float(F64))
    limit = min(2.0 ** (element.bits + 1), _MOST_ESTIMATED) if result.saturates else _MOST_ESTIMATED
    value = value.max(-limit).min(limit)

    def stored(value: Vec) -> Vec:
        if limit == _MOST_ESTIMATED:
            return from_float(value, result)
        value = value.max(element.min).min(element.max) if element.bits == 32 else value
        return stored_quotient(value, element.max, result)

    # It suffices to know on which side of the nearest half the result lies. Kahan's determinant has that sign.
    half = (value + value).rint() * 0.5
    product = half * bottom * d
    side = top.fma(n, -product) + (-(half * bottom)).fma(d, product)
    codes = stored(side.equal(0).select(half, half + Vec.constant(0.25, F64).copysign(side)))

    # That holds while the floats are exact. Vectors with larger values are done in integers.
    is_huge = abs(value) >= _MOST_ESTIMATED
    if limit == _MOST_ESTIMATED or exact_top.magnitude >= _MOST_EXACT or exact_bottom.high * limit >= _MOST_EXACT:
        doubt = is_huge | (abs(top) >= _MOST_EXACT) | (abs(half * bottom) >= _MOST_EXACT)
        codes = _in_integers(result, exact_top, exact_bottom, n, d).or_estimate(codes, doubt)

    # Away from ties, the estimate alone is enough.
    if result.rounding.is_nearest and limit < _MOST_ESTIMATED:
        if element.bits <= 8 and y is None and x.magnitude < 1 << 31:
            term = x.to_float(F32), ratio.bounded(2.0**10).to(F32)
            codes = estimates.floored(codes, element, Vec.constant(0.5, F32), term)
        else:
            codes = codes.or_estimate(stored(value.rint()), abs(value - value.rint()) > 0.5 - 2.0**-16)

    if y is not None or divides:
        is_zero = d.equal(0) if y is None else y.vec.equal(0)
        sign = x.sign() * Exact.any_parameter((factor > 0) - (factor < 0)) * as_exact(_sign(n), 1)
        codes = is_zero.select(by_zero(sign, element), codes)
    return codes.general()


def _sign(value: Vec) -> Vec:
    return value.equal(0).select(0, Vec.constant(1, F64).copysign(value))


def _split(value: Vec) -> tuple[Exact, Vec]:
    """A float64 as a signed mantissa of 53 bits, or 0, and an exponent. It equals `mantissa * 2**(exponent - 1075)`."""
    is_tiny = abs(value) < 2.0**-900
    bits = is_tiny.select(value * 2.0**100, value).view(I64)
    size = value.equal(0).select(0, bits & (1 << 52) - 1 | 1 << 52)
    exponent = bits >> 52 & 0x7FF
    return Exact((bits < 0).select(-size, size), -1 << 53, 1 << 53), is_tiny.select(exponent - 100, exponent)


def _in_integers(result: IntegerResult, top: Exact, bottom: Exact, n: Vec, d: Vec) -> Vec:
    """`top * n / (bottom * d)`, exactly."""
    (n_bits, n_exponent), (d_bits, d_exponent) = _split(n), _split(d)
    # Longer shifts change nothing: up, a quotient saturates or wraps to zero; down, it stays under a quarter.
    up, down = bottom.high.bit_length() + 118, top.magnitude.bit_length() + 4

    def shifted(value: Exact, count: Vec, most: int) -> Exact:
        bound = value.magnitude << most
        lane = Lane("i", lane_for(-bound, bound).bits)
        return Exact(value.vec.to(lane) << count.max(0).min(most).to(lane), -bound, bound)

    numerator = top * shifted(n_bits, n_exponent - d_exponent, up)
    divisor = abs(bottom * shifted(d_bits.max(Exact.constant(1)), d_exponent - n_exponent, down))
    return result.store(numerator.divided(divisor, result.rounding))


def rounded(number: Variable, result: IntegerResult) -> Vec:
    """The number, rounded. Its float lies on the same side of every half as the fraction that it stands for."""
    return whole(Vec.variable(number.position), result.rounding)


def is_whole(number: Variable) -> bool:
    return issubclass(number.type, int | np.integer)


def as_ratio(number: Variable) -> tuple[Exact, Fraction, Exact | None, estimates.Estimate | None]:
    """A numerator, its unit, a denominator and an estimate, for a number that is 0 or of moderate size."""
    if is_whole(number):
        value = Vec.variable(number.position).within(number.position, -_LARGEST, _LARGEST)
        return as_exact(value.general(), _LARGEST), Fraction(1), None, None
    n, d = (Vec.variable(number.position, field) for field in ("numerator", "denominator"))
    n = n.within(number.position, 2.0**-_SMALLEST_BITS, _LARGEST, of_size=True).general()
    # A number that is no simple fraction is its own numerator, whose last bit is worth at least the unit.
    (mantissa, exponent), bits = _split(n), _SMALLEST_BITS + 52
    bound = _LARGEST * MAX_DENOMINATOR << bits
    lane = lane_for(-bound, bound)
    numerator = Exact(mantissa.vec.to(lane) << (exponent + (bits - 1075)).max(0).to(lane), -bound, bound)
    value, grain = n / d, n.rint().equal(n).select(d, 2.0**bits)
    estimate = estimates.Estimate(value, abs(value), abs(value), 1, grain)
    return numerator, Fraction(1, 1 << bits), Exact(d.to(I64).to(U32), 1, MAX_DENOMINATOR), estimate
