"""Integer results: the exact rational value, rounded once, then saturated or wrapped.

A rational array is a pair (numerators, denominators) of object arrays of Python ints, which is much
quicker than an array of `Fraction`. A zero denominator marks an infinity or, in 0/0, a NaN.
"""

import bisect
import math
from fractions import Fraction

import ml_dtypes
import numpy as np

ROUNDINGS = ("to_zero", "to_nearest_up", "to_nearest_even", "floor", "to_nearest_away", "ceil")
OVERFLOWS = ("saturate", "wrap")


def limits(dtype):
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def fraction(number):
    """What a scale or a scalar stands for: the simplest fraction that rounds to it, else itself."""
    if not isinstance(number, float | np.floating):
        return Fraction(number.item() if isinstance(number, np.generic) else number)
    exact, bounds = Fraction(float(number)), range(1, 2**20 + 1)

    def suffices(bound):
        return type(number)(float(exact.limit_denominator(bound))) == number

    first = bisect.bisect(bounds, False, key=suffices)
    return exact.limit_denominator(bounds[first]) if first < len(bounds) else exact


def _float_ratio(value):
    if math.isfinite(value):
        return value.as_integer_ratio()
    return (value > 0) - (value < 0), 0


def rational(x):
    if not isinstance(x, np.ndarray):
        return tuple(np.array([term], object) for term in fraction(x).as_integer_ratio())
    if x.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            return np.frompyfunc(_float_ratio, 1, 2)(x.astype(object))
    return x.astype(object), np.array([1], object)


def rounded(n, d, rounding):
    """n / d for d > 0."""
    floor = n // d
    if rounding == "floor":
        return floor
    twice_remainder = 2 * (n - floor * d)
    if rounding == "to_zero":
        up = (n < 0) & (twice_remainder > 0)
    elif rounding == "ceil":
        up = twice_remainder > 0
    elif rounding == "to_nearest_away":
        up = (twice_remainder > d) | ((twice_remainder == d) & (n > 0))
    elif rounding == "to_nearest_up":
        up = twice_remainder >= d
    else:
        assert rounding == "to_nearest_even"
        up = (twice_remainder > d) | ((twice_remainder == d) & (floor % 2 == 1))
    return floor + up.astype(object)


def narrow(n, d, dtype, overflow="saturate", rounding="to_nearest_even"):
    low, high = limits(dtype)
    n, d = np.where(d < 0, -n, n), abs(d)
    value = rounded(n, np.where(d == 0, 1, d), rounding)
    value = (value - low) % (high - low + 1) + low if overflow == "wrap" else np.minimum(np.maximum(value, low), high)
    value[(d == 0) & (n > 0)] = high
    value[(d == 0) & (n < 0)] = low
    return value.astype(dtype)


def binary(op, a, b, dtype, *, scale=1, **policies):
    """`a` and `b` are integer arrays or numbers."""
    (an, ad), (bn, bd) = rational(a), rational(b)
    if op == "mul":
        n, d = an * bn, ad * bd
    elif op == "div":
        n, d = an * bd, ad * bn
    else:
        combine = {"add": np.add, "sub": np.subtract, "minimum": np.minimum, "maximum": np.maximum}[op]
        n, d = combine(an * bd, bn * ad), ad * bd
    scale = fraction(scale)
    return narrow(n * scale.numerator, d * scale.denominator, dtype, **policies)


def cast(x, dtype, **policies):
    """From an integer or float array."""
    return narrow(*rational(x), dtype, **policies)


def absolute(x, dtype):
    n, d = rational(x)
    return narrow(abs(n), d, dtype)


def clamp(x, low=None, high=None):
    smallest, largest = limits(x.dtype)

    def one(value):
        value = value if low is None else max(value, low)
        value = value if high is None else min(value, high)
        return round(min(max(value, smallest), largest))

    return np.frompyfunc(one, 1, 1)(x.astype(object)).astype(x.dtype)
