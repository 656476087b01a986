"""exp, log, sigmoid and tanh on float32 and float64 lanes, from operations that every CPU rounds alike."""

import math
from collections.abc import Sequence

from fastk.arithmetic import coefficients
from fastk.arithmetic.floating import at_least, at_most
from fastk.core.scalars import as_float
from fastk.ir.lane import F32, Lane
from fastk.ir.vec import Vec, VecLike

_LN2 = math.log(2)
#: What ln 2 exceeds its nearest float by.
_LN2_REST = {32: _LN2 - as_float(_LN2, 32), 64: 2.3190468138462996e-17}
#: Beyond these, exp is 0 or infinite.
_EXP_RANGE = {32: (-104.0, 89.0), 64: (-746.0, 710.0)}
_BIAS = {32: 127, 64: 1023}
_TANH_IS_ONE = 20.0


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


def _exp_in_range(x: Vec) -> Vec:
    shifter = 1.5 * 2.0**x.lane.fraction_bits  # Its last place is 1, so adding it rounds.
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
    shifter = 1.5 * 2.0**x.lane.fraction_bits + _BIAS[x.lane.bits] - 1
    biased = twice.fma(1 / _LN2, shifter)
    rest = (biased - shifter).fma(-_LN2, twice)  # Where the rounding of ln(2) adds up, tanh is flat.
    half = (biased.view(Lane("u", x.lane.bits)) << x.lane.fraction_bits).view(x.lane)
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
