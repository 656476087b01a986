"""Exponentials, logarithms, powers and angles on float32 and float64 lanes, from operations that all CPUs share."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache

import numpy as np

from fastk.arithmetic import coefficients
from fastk.arithmetic.floating import at_least, at_most, two_product, two_sum
from fastk.core.arrays import Array
from fastk.core.scalars import as_float
from fastk.ir.lane import F32, F64, U32, U64, Lane
from fastk.ir.vec import Vec, VecLike

_LN2 = math.log(2)
#: What ln 2 exceeds its nearest float by.
_LN2_REST = {32: _LN2 - as_float(_LN2, 32), 64: 2.3190468138462996e-17}
#: Beyond these, exp is 0 or infinite.
_EXP_RANGE = {32: (-104.0, 89.0), 64: (-746.0, 710.0)}
_BIAS = {32: 127, 64: 1023}
_TANH_IS_ONE = 20.0
#: Up to this size, three floats hold enough digits of pi to reduce an angle.
_MODERATE_ANGLE = {32: 2.0**17, 64: 2.0**40}
#: The fraction bits of pi that the largest float64 needs.
_PI_BITS = 1280


def _horner(x: Vec, terms: Sequence[VecLike]) -> Vec:
    first, *others = terms
    total = first if isinstance(first, Vec) else Vec.constant(first, x.lane)
    for term in others:
        total = total.fma(x, term)
    return total


def _by_pairs(x: Vec, terms: Sequence[float]) -> Vec:
    """The same polynomial as one in x**2, which halves the chain that each lane waits for."""
    odd = len(terms) % 2
    return _horner(x * x, [*terms[:odd], *[x.fma(*terms[at : at + 2]) for at in range(odd, len(terms), 2)]])


def _shifter(lane: Lane) -> float:
    """Its last place is 1, so adding it rounds, and leaves the integer in the sum's last bits."""
    return 1.5 * 2.0**lane.fraction_bits


def _bits(x: Vec) -> Vec:
    return x.view(Lane("u", x.lane.bits))


def _exp_in_range(x: Vec) -> Vec:
    shifter = _shifter(x.lane)
    power = x.fma(1 / _LN2, shifter) - shifter
    rest = power.fma(-_LN2_REST[x.lane.bits], power.fma(-_LN2, x))
    return _horner(rest, [*coefficients.EXP[x.lane.bits], 1, 1]).ldexp(power)


def exp(x: Vec) -> Vec:
    low, high = _EXP_RANGE[x.lane.bits]
    return _exp_in_range(at_most(at_least(x, low), high))


def sigmoid(x: Vec) -> Vec:
    small = _exp_in_range(at_least(-abs(x), _EXP_RANGE[x.lane.bits][0]))
    return (x < 0).select(small, 1) / (small + 1)


def tanh(x: Vec) -> Vec:
    """It is h / (1 + h) for h = (exp(2|x|) - 1) / 2. For a small h, h - h * that has less of the division's error."""
    twice = at_most(abs(x + x), 2 * _TANH_IS_ONE)
    shifter = _shifter(x.lane) + _BIAS[x.lane.bits] - 1
    biased = twice.fma(1 / _LN2, shifter)
    rest = (biased - shifter).fma(-_LN2, twice)  # Where the rounding of ln(2) adds up, tanh is flat.
    half = (_bits(biased) << x.lane.fraction_bits).view(x.lane)
    h = _by_pairs(rest, coefficients.EXP[x.lane.bits]).fma(rest * rest, rest).fma(half, half - 0.5)
    ratio = h / (h + 1)
    return (h < 1).select((-h).fma(ratio, h), ratio).copysign(x)


def log(x: Vec) -> Vec:
    mantissa = x.mantissa()
    f = mantissa - 1
    if x.lane == F32:
        near_one = _by_pairs(f, coefficients.LOG[32]).fma(f * f, f)
    else:  # log(1 + f) is 2 atanh(s), and since 2s = f - sf, the error of s touches only a small correction.
        s = f / (f + 2)
        near_one = _by_pairs(s * s, coefficients.ATANH[64]).fma(s * s, -f).fma(s, f)
    return x.exponent(mantissa).fma(_LN2, near_one)


def _power_in_float64(size: Vec, y: Vec) -> Vec:
    """`size**y` for float32s. The logarithm needs more digits than they have, since `y` magnifies its error."""
    mantissa = size.mantissa()
    f = (mantissa - 1).to(F64)
    s = f / (f + 2)
    power = _horner(s * s, coefficients.SHORT_LOG2[64]).fma(s, size.exponent(mantissa).to(F64)) * y.to(F64)
    power = at_most(at_least(power, -200), 200)
    biased = power + (_shifter(F64) + _BIAS[64])
    rest = power - (biased - (_shifter(F64) + _BIAS[64]))
    scale = (_bits(biased) << 52).view(F64)
    return (_by_pairs(rest, coefficients.SHORT_EXP2[64]) * rest).fma(scale, scale).to(F32)


def _power_in_pairs(size: Vec, y: Vec) -> Vec:
    """`size**y` for float64s. Each step of the logarithm and the exponential keeps what it lacks."""
    mantissa = size.mantissa()
    f, exponent = mantissa - 1, size.exponent(mantissa)
    reciprocal = 1 / (f + 2)
    s = f * reciprocal
    s_low = (-s).fma(f, f - (s + s)) * reciprocal
    square, square_low = two_product(s, s)
    cube, cube_low = two_product(square, s)
    third, third_low = two_product(cube, Vec.constant(2 / 3, F64))
    low = square_low.fma(s, cube_low).fma(2 / 3, cube.fma(float(Fraction(2, 3) - Fraction(2 / 3)), third_low))
    low = (s_low + s_low).fma(square.fma(square, square) + 1, low)
    low = (cube * square).fma(_by_pairs(square, coefficients.ATANH_TAIL[64]), low)
    near_one, first = two_sum(s + s, third)
    whole, second = two_product(exponent, Vec.constant(_LN2, F64))
    high, last = two_sum(whole, near_one)
    high, low = two_sum(high, exponent.fma(_LN2_REST[64], low + first + second + last))

    # Where a part is not finite, the rough product tells whether the result is 0, infinite or NaN.
    rough, (least, most) = (whole + near_one) * y, _EXP_RANGE[64]
    product, lacking = two_product(high, y)
    is_inside = (product > least) & (product < most)
    product = is_inside.select(product, at_most(at_least(rough * math.inf, least), most))
    power = product.fma(1 / _LN2, _shifter(F64)) - _shifter(F64)
    rest = power.fma(-_LN2, product), power.fma(-_LN2_REST[64], is_inside.select(low.fma(y, lacking), 0))
    r, r_low = two_sum(*rest)
    leading = r + 1
    tail = (r * r).fma(_by_pairs(r, coefficients.EXP[64]), r_low.fma(leading, r - (leading - 1)))
    return (leading + tail).ldexp(power)


def pow(x: Vec, y: Vec) -> Vec:
    """The special cases are C's."""
    size = (_power_in_float64 if x.lane == F32 else _power_in_pairs)(abs(x), y)
    is_whole = y.rint().equal(y)
    is_odd = is_whole & (y * 0.5).rint().not_equal(y * 0.5)
    value = (is_whole | ~((x < 0) & (x > -math.inf))).select(is_odd.select(size.copysign(x), size), math.nan)
    is_one = y.equal(0) | x.equal(1) | x.equal(-1) & abs(y).equal(math.inf)
    return is_one.select(1, value).or_estimate(size, ~(x > 0) | size.is_nan())


@cache
def _pi() -> Fraction:
    """By Machin's formula, in integers."""

    def arccot(n: int) -> int:
        terms = range(1, _PI_BITS // (n.bit_length() - 1), 2)
        return sum([(-1) ** (k // 2) * ((1 << _PI_BITS) // (k * n**k)) for k in terms])

    return Fraction(16 * arccot(5) - 4 * arccot(239), 1 << _PI_BITS)


def _in_floats(value: Fraction, bits: int, count: int) -> list[float]:
    """Floats of falling size whose sum is nearest to `value`."""
    first = as_float(value, bits)
    return [first, *(_in_floats(value - Fraction(first), bits, count - 1) if count > 1 else ())]


@cache
def _half_turns() -> Array:
    """For each exponent `e`, `2**(e - 52) / pi` modulo 2 as four float64s. Each holds the next 53 places."""
    places = 52 + 3 * 53
    inverse, table = int((1 << _PI_BITS) / _pi()), np.empty((4, 1024))
    for exponent in range(1024):
        rest = (inverse >> _PI_BITS - places - exponent + 52) + (1 << places) & (2 << places) - 1
        rest -= 1 << places
        for part, shift in enumerate((159, 106, 53, 0)):
            digit = rest + (1 << shift >> 1) >> shift
            table[part, exponent], rest = math.ldexp(digit, shift - places), rest - (digit << shift)
    return table


def _sin_near_zero(r: Vec, flips: Vec) -> Vec:
    """`sin(r)` for `|r|` up to a quarter turn, negated where the top bit of `flips` is set."""
    square = r * r
    value = (r * square).fma(_horner(square, coefficients.SIN[r.lane.bits]), r)
    value = at_most(at_least(value, -1), 1)  # Near the peak, the roundings could carry it just beyond.
    return (_bits(value) ^ flips).view(r.lane)


def _sin_of_huge(size: Vec, quarter_turns: int) -> Vec:
    """Payne and Hanek's way for float64s: of 1 / pi, only the digits that give the fraction of a turn are used."""
    mantissa = (_bits(size) & (1 << 52) - 1 | 1075 << 52).view(F64) + (size - size)
    *parts, last = (((_bits(size) >> 52) - 1023).to(U32).lookup(each, F64) for each in _half_turns())
    (first, first_low), (second, second_low), (third, low) = (two_product(mantissa, each) for each in parts)
    turns = first - (first * 0.5).rint() * 2 + first_low
    shifted = turns + second + quarter_turns * 0.5 + _shifter(F64)
    high, low = turns - (shifted - _shifter(F64) - quarter_turns * 0.5), mantissa.fma(last, low)
    for part in second, second_low, third:
        high, lacking = two_sum(high, part)
        low += lacking
    pi, pi_low = _in_floats(_pi(), 64, 2)
    return _sin_near_zero(high.fma(pi, high.fma(pi_low, low * pi)), shifted.view(U64) << 63)


def _sin_of_size(size: Vec, quarter_turns: int) -> Vec:
    """`sin(size + quarter_turns * pi / 2)`, for 0 or 1 of those."""
    bits, shifter = size.lane.bits, _shifter(size.lane)
    shifted = size.fma(1 / math.pi, 0.5) + shifter if quarter_turns else size.fma(1 / math.pi, shifter)
    count, rest = shifted - shifter - 0.5 if quarter_turns else shifted - shifter, size
    for part in _in_floats(_pi(), bits, 3):
        rest = count.fma(-part, rest)
    moderate, is_large = _sin_near_zero(rest, _bits(shifted) << bits - 1), size > _MODERATE_ANGLE[bits]
    large = _sin_of_size(size.to(F64), quarter_turns).to(F32) if bits == 32 else _sin_of_huge(size, quarter_turns)
    return is_large.select(large, moderate).or_estimate(moderate, is_large, by_lane=bits == 64)


def sin(x: Vec) -> Vec:
    size = abs(x)
    return (_bits(_sin_of_size(size, 0)) ^ _bits(x) ^ _bits(size)).view(x.lane)


def cos(x: Vec) -> Vec:
    return _sin_of_size(abs(x), 1)


def atan2(y: Vec, x: Vec) -> Vec:
    """A number of quarter turns, plus or minus the arctangent of the smaller size over the larger."""
    across, up, one = abs(x), abs(y), Vec.constant(1, x.lane)
    is_steep, direction = up > across, one.copysign(x)
    ratio = across.equal(up).select((up > 0).select(one, 0), across.min(up) / up.max(across))
    t, quarters = ratio * is_steep.select(-direction, direction), is_steep.select(one, one - direction)
    (high, low), square = _in_floats(_pi() / 2, x.lane.bits, 2), t * t
    rest = (t * square).fma(_by_pairs(square, coefficients.ATAN[x.lane.bits]), quarters * low)
    return quarters.fma(high, t + rest).copysign(y)
