"""exp, log, sigmoid and tanh on float32 and float64 lanes, from operations that every CPU rounds alike."""

import math
from collections.abc import Mapping, Sequence

from fastk.arithmetic import coefficients
from fastk.core.scalars import as_float
from fastk.jit.lane import F32, I32, Lane
from fastk.jit.vec import Vec

_LN2 = math.log(2)
#: What ln 2 exceeds its nearest float by.
_LN2_REST = {32: _LN2 - as_float(_LN2, 32), 64: 2.3190468138462996e-17}
#: Beyond these, exp is 0 or infinite.
_EXP_RANGE = {32: (-104.0, 89.0), 64: (-746.0, 710.0)}
_TANH_IS_ONE = 20.0


def _polynomial(x: Vec, by_width: Mapping[int, Sequence[float]]) -> Vec:
    first, *others = by_width[x.lane.bits]
    total = Vec.constant(first, x.lane)
    for term in others:
        total = total.fma(x, term)
    return total


def _at_least(x: Vec, low: float) -> Vec:
    """NaN stays."""
    return Vec.constant(low, x.lane).max(x)


def _at_most(x: Vec, high: float) -> Vec:
    return Vec.constant(high, x.lane).min(x)


def _exp_in_range(x: Vec) -> Vec:
    shifter = 1.5 * 2.0**x.lane.fraction_bits  # Its last place is 1, so adding it rounds.
    power = x.fma(1 / _LN2, shifter) - shifter
    rest = power.fma(-_LN2_REST[x.lane.bits], power.fma(-_LN2, x))
    return _polynomial(rest, coefficients.EXP).fma(rest, 1).fma(rest, 1).ldexp(power)


def exp(x: Vec) -> Vec:
    low, high = _EXP_RANGE[x.lane.bits]
    return _exp_in_range(_at_most(_at_least(x, low), high))


def sigmoid(x: Vec) -> Vec:
    small = _exp_in_range(_at_least(-abs(x), _EXP_RANGE[x.lane.bits][0]))
    return (x < 0).select(small, 1) / (small + 1)


def tanh(x: Vec) -> Vec:
    size = _at_most(abs(x), _TANH_IS_ONE)
    square = size * size
    series = (_polynomial(square, coefficients.TANH) * square).fma(size, size)
    large = 1 - 2 / (_exp_in_range(size + size) + 1)
    return (size < coefficients.TANH_SERIES_LIMIT).select(series, large).copysign(x)


def log(x: Vec) -> Vec:
    """x is m * 2**e with m near 1, and log(m) is 2 atanh(s) for s = (m - 1) / (m + 1)."""
    lane, fraction = x.lane, x.lane.fraction_bits
    whole = Lane("i", lane.bits)
    is_tiny = x < (2.0**-126 if lane == F32 else 2.0**-1022)
    bits = is_tiny.select(x * 2.0**fraction, x).view(whole)
    exponent = bits - Vec.constant(math.sqrt(0.5), lane).view(whole) >> fraction
    f = (bits - (exponent << fraction)).view(lane) - 1
    s = f / (f + 2)
    square = s * s
    # Since 2s = f - sf, the error of s touches only this small correction.
    near_one = _polynomial(square, coefficients.LOG).fma(square, -f).fma(s, f)
    power = exponent.to(I32).to(lane)
    result = is_tiny.select(power - fraction, power).fma(_LN2, near_one)
    special = x.equal(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)
