"""An integer times a fraction, rounded exactly, by the cheapest method that is exact for that fraction."""

from fractions import Fraction

from fastk.arithmetic import estimates
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.rounding import IntegerResult, rounded_to
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.ir.lane import F32, F64, I16, I32, U16, Lane, storage_lane
from fastk.ir.vec import Vec

_ONE_255TH = Fraction(1, 255)
#: From this denominator on, ties are rare.
_MANY_DIGITS = 1 << 16


def scaled(x: Exact, factor: Fraction, result: IntegerResult) -> Vec:
    """`x * factor` in the result's storage lane."""
    n, d = factor.as_integer_ratio()
    if n == d:
        return result.store(x)
    if d == 1 and n > 0 and result.saturates and x.magnitude > 255 and x.fits(storage_lane(result.element)):
        return _saturated_multiple(x, n, result.element)
    if factor == _ONE_255TH and x.low >= 0 and x.high <= 255 * 255:
        return result.store(_divided_by_255(x, result.rounding))
    shift = d.bit_length() - 1 if d.bit_count() == 1 else None
    # A saturating product of a byte becomes a table anyway, so all its factors can share the general code.
    if shift is not None and not (x.magnitude <= 255 and result.saturates):
        if n == 1:
            return result.store(x.shifted_right(shift, result.rounding))
        if x.magnitude <= 1 << 16 and I16.min <= n <= I16.max:
            return result.store((x * Exact.parameter(n, I16)).shifted_right(shift, result.rounding))
    simple = equivalent(factor, x.magnitude, result)
    through_floats = _scaled_in_floats(x, simple, result)
    return _scaled_in_integers(x, factor, simple, result) if through_floats is None else through_floats


def _divided_by_255(x: Exact, rounding: RoundingPolicy) -> Exact:
    """For `x` from 0 to 255 * 255. There are no ties, since 255 is odd."""
    push = 127 if rounding.is_nearest else (254 if rounding is RoundingPolicy.CEIL else 0)
    return Exact((x.vec.to(U16) + (push + 1)).mul_high(257), 0, 255)


def _scaled_in_integers(x: Exact, factor: Fraction, simple: Fraction, result: IntegerResult) -> Vec:
    """By a shift or a division, behind an estimate if that is slow. `simple` is the `equivalent` of `factor`."""
    n, d = factor.as_integer_ratio()
    is_dyadic = d.bit_count() == 1
    if is_dyadic and n.bit_length() <= 64:
        product = (x * Exact.any_parameter(n, 32)).shifted_right(d.bit_length() - 1, result.rounding)
    else:
        product = x * Exact.any_parameter(simple.numerator, 32) if simple.numerator != 1 else x
        product = product.divided(Exact.any_parameter(simple.denominator, 32), result.rounding)
    is_quick = is_dyadic and product.vec.lane.bits <= 64
    return result.store(product) if is_quick else _with_estimate(result.store(product), x, simple, result)


def _with_estimate(exact: Vec, x: Exact, factor: Fraction, result: IntegerResult) -> Vec:
    """`exact` is `x * factor` in scalar code, for which float64 can usually stand in."""
    if x.vec.lane.bits > 64:
        return exact
    if factor.denominator < _MANY_DIGITS:
        above, below = (Vec.parameter(float(term), F64) for term in factor.as_integer_ratio())
        return estimates.small_quotient(exact, x.to_float(F64) * above, below, result)
    if x.magnitude * abs(factor) > 2**40:
        return exact
    estimate = estimates.Estimate.of_integer(x) * estimates.Estimate.of_fraction(factor)
    return estimate._replace(grain=None).rounded(exact, result)


def _saturated_multiple(x: Exact, count: int, element: DataType) -> Vec:
    """`x * count` in the result's own lanes: comparing `x` with two limits tells where the product overflows."""
    value = x.vec.to(lane := storage_lane(element))
    product = value * Vec.parameter(count, lane)
    if element.signed:
        product = (value < Vec.parameter(-(-element.min // count), lane)).select(element.min, product)
    return (value > Vec.parameter(element.max // count, lane)).select(element.max, product)


def equivalent(factor: Fraction, magnitude: int, result: IntegerResult, divisor: int = 1) -> Fraction:
    """A fraction of small terms that gives the same results for numerators and divisors up to these.

    A result changes only where the factor crosses m / 2x, so any fraction between the same two of those
    will do. The simplest is the mediant of the factor's neighbours in the Farey sequence of order 2x.
    """
    size, divisor = abs(factor), max(divisor, 1)
    period = 2 << result.element.bits
    if size > period * divisor and (result.saturates or divisor == 1):
        size = Fraction(period * divisor) if result.saturates else period + size % period
    order = 2 * max(magnitude, 1)
    if size.denominator > order:
        n, d = size.as_integer_ratio()
        # p0/q0 and p1/q1 are the last two convergents of its continued fraction.
        p0, q0, p1, q1 = 0, 1, 1, 0
        while q0 + (term := n // d) * q1 <= order:
            p0, q0, p1, q1, n, d = p1, q1, p0 + term * p1, q0 + term * q1, d, n - term * d
        steps = (order - q0) // q1 + 1
        size = Fraction(p0 + steps * p1, q0 + steps * q1)
    return size if factor >= 0 else -size


def _scaled_in_floats(x: Exact, factor: Fraction, result: IntegerResult) -> Vec | None:
    """`x * n / d` in a float type that gives exact results, or `None` if there is none.

    Where the result is in range, `x * n` is an exact float. Its correctly rounded quotient by `d` is then exact at ties
    and integers. Any other quotient lies at least 1 / 2d from those, which is more than its error.
    """
    element = result.element
    if result.saturates and element.bits <= 32:
        low, high = element.min, element.max
    elif x.magnitude * abs(factor) < I32.max:
        low, high = I32.min, I32.max
    else:
        return None
    (n, d), reach = factor.as_integer_ratio(), max(~low, high).bit_length()
    lane = next((lane for lane in (F32, F64) if d << reach < 2 << lane.fraction_bits), None)
    if lane is None or lane_for(x.low, x.high).bits > 64:
        return None
    # With such a denominator, no value but 0 is a tie or an integer, so one product is near enough.
    if lane == F64 and d > 2 * x.magnitude and d << reach < 1 << 50:
        value = x.to_float(lane) * Vec.parameter(n / d, lane)
    else:
        value = (x.to_float(lane) * Vec.parameter(float(n), lane)).quotient(Vec.parameter(d, lane))
    if x.magnitude * abs(factor) > 1 << 30 or high > I32.max:
        value = value.max(low).min(high)
    exact = stored_quotient(value, high, result)
    # Only fractions of large terms need float64, and they seldom give a tie.
    if lane == F64 and result.saturates and element.bits <= 8 and result.rounding.is_nearest and x.magnitude <= I32.max:
        ratio = Vec.parameter(max(min(n / d, 2.0**10), -(2.0**10)), F32)
        return estimates.floored(exact, element, Vec.constant(0.5, F32), (x.to_float(F32), ratio))
    return exact


def stored_quotient(value: Vec, high: int, result: IntegerResult) -> Vec:
    """Round and store a float that rounds as the exact result does. It fits 32 bits, and is at most `high`."""
    lane = I32 if high <= I32.max else Lane("u", 32)
    return result.store(Exact(rounded_to(value, lane, result.rounding), lane.min, lane.max))


def by_zero(x: Exact, element: DataType) -> Vec:
    """x/0 saturates by the sign of x, and 0/0 is 0."""
    lane = lane_for(element.min, element.max)
    ends = (x.vec > 0).select(element.max, (x.vec < 0).select(element.min, Vec.constant(0, lane)))
    return Exact(ends, element.min, element.max).stored(element)
