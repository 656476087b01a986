"""Operations written in simpler ones, for CPUs that have no instruction for them."""

import math

from fastk.ir.lane import F32, F64, I32, U16, U32, U64, Lane
from fastk.ir.vec import Vec

_REBIAS = 127 - 15 << 23


def from_half(half: Vec) -> Vec:
    bits = half.to(I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + (magnitude >= 0x7C00).select(Vec.constant(2 * _REBIAS, I32), _REBIAS)
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    return ((magnitude < 0x400).select(subnormal, normal) | (bits & 0x8000) << 16).view(F32)


def to_half(value: Vec) -> Vec:
    magnitude = abs(value).min(65536.0)
    bits = magnitude.view(I32)
    normal = bits - _REBIAS + 0xFFF + (bits >> 13 & 1) >> 13
    # The last place of 0.5 is float16's smallest step, so the sum rounds to it.
    subnormal = (magnitude + 0.5).view(I32) & 0x7FF
    code = value.is_nan().select(0x7E00, (magnitude < 2.0**-14).select(subnormal, normal))
    return (code.view(U32) | value.view(U32) >> 16 & 0x8000).to(U16)


def int64_to_float64(value: Vec) -> Vec:
    """Each half becomes the fraction of a float. Taking away their exponents' worth is exact, and the sum rounds."""
    bits = value.view(U64)
    high, low = bits >> 32 ^ 0x45300000_80000000, bits & 0xFFFFFFFF | 0x43300000_00000000
    return high.view(F64) - (2.0**84 + 2.0**63 + 2.0**52) + low.view(F64)


def roundeven(value: Vec) -> Vec:
    """From this size on every float is whole, so adding it rounds."""
    whole = 2.0**value.lane.fraction_bits
    return (abs(value) < whole).select((abs(value) + whole - whole).copysign(value), value)


def floor(value: Vec) -> Vec:
    nearest = roundeven(value)
    return (nearest > value).select(nearest - 1, nearest)


def trunc(value: Vec) -> Vec:
    return floor(abs(value)).copysign(value)


def ldexp(value: Vec, exponent: Vec) -> Vec:
    """In two steps, of which only the second can round. A normal result needs only its exponent changed."""
    lane, fraction = value.lane, value.lane.fraction_bits
    whole = Lane("u", lane.bits)
    twice_bias = (1 << lane.bits - fraction - 1) - 2
    biased = (exponent + (1.5 * 2.0**fraction + twice_bias)).view(whole)
    first = biased >> 1
    exact = value * (first << fraction).view(lane) * (biased - first << fraction).view(lane)
    normal = value.view(whole) + ((exponent + 1.5 * 2.0**fraction).view(whole) << fraction)
    return exact.or_estimate(normal.view(lane), ~(abs(exponent) < twice_bias // 2 - 2))


def bounded(value: Vec, limit: Vec) -> Vec:
    return value.is_nan().select(0, value).max(-limit).min(limit)


def quotient(value: Vec, divisor: Vec, reciprocal: Vec) -> Vec:
    """Correctly rounded: Brisebarre, Muller and Raina, IEEE Transactions on Computers 53(8), 2004."""
    estimate = value * reciprocal
    return (-estimate).fma(divisor, value).fma(reciprocal, estimate)


def _split_normal(value: Vec) -> tuple[Vec, Vec]:
    lane, fraction = value.lane, value.lane.fraction_bits
    whole = Lane("i", lane.bits)
    exponent = value.view(whole) - Vec.constant(0.75, lane).view(whole) >> fraction
    return (value.view(whole) - (exponent << fraction)).view(lane), exponent.to(I32).to(lane)


def _split(value: Vec) -> tuple[Vec, Vec]:
    fraction, is_tiny = value.lane.fraction_bits, value < (2.0**-126 if value.lane == F32 else 2.0**-1022)
    mantissa, power = _split_normal(is_tiny.select(abs(value) * 2.0**fraction, value))
    return mantissa, is_tiny.select(power - fraction, power)


def _is_unusual(value: Vec) -> Vec:
    """Anything but a positive normal number."""
    least = 1 << value.lane.fraction_bits
    return value.view(Lane("i", value.lane.bits)) + least < 2 * least


def mantissa(value: Vec) -> Vec:
    exact = (value >= 0).select(_split(value)[0], math.nan)
    return exact.or_estimate(_split_normal(value)[0], _is_unusual(value))


def exponent(value: Vec, mantissa: Vec) -> Vec:
    exact = (value < math.inf).select((value > 0).select(_split(value)[1], -math.inf), value)
    return exact.or_estimate(_split_normal(value)[1], _is_unusual(value))


def low_half_below(value: Vec, limit: Vec) -> Vec:
    return value & 0xFFFF < limit
