"""Narrow floats and posits, rounded by searching the list of their values."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

from tests.reference import integer


def every(dtype):
    return np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)


@np.errstate(all="ignore")
def nearest(x, dtype, saturate=None):
    """One rounding of float64 values, ties to the even code. ml_dtypes supplies only the special codes."""
    sizes = every(dtype)[: len(every(dtype)) // 2].astype(np.float64)
    has_infinity, sizes = np.isinf(sizes).any(), sizes[np.isfinite(sizes)]
    largest, sizes = sizes[-1], np.append(sizes, 2 * sizes[-1] - sizes[-2])
    above = np.clip(np.searchsorted(sizes, abs(x)), 1, len(sizes) - 1)
    middle = (sizes[above - 1] + sizes[above]) / 2
    size = sizes[above - ((abs(x) < middle) | ((abs(x) == middle) & (above % 2 == 1)))]
    saturates = not has_infinity if saturate is None else saturate
    size = np.where(size > largest, largest if saturates else np.inf, size)
    return np.where(np.isnan(x), x, np.copysign(size, x)).astype(np.float32).astype(dtype)


def posit_value(code, bits, es):
    """A `Fraction`, or None for NaR."""
    if code in (0, 1 << bits - 1):
        return None if code else Fraction(0)
    if code >> bits - 1:
        return -posit_value((1 << bits) - code, bits, es)
    digits = format(code, f"0{bits - 1}b")
    run = len(digits) - len(digits.lstrip(digits[0]))
    rest = digits[run + 1 :].ljust(es, "0")
    exponent = ((run - 1 if digits[0] == "1" else -run) << es) + int("0" + rest[:es], 2)
    return Fraction(int("1" + rest[es:], 2), 1 << len(rest[es:])) * Fraction(2) ** exponent


def posit_code(value, bits, es):
    """The boundary between two neighbours is the posit of one more bit that lies between them."""
    if value is None or value == 0:
        return 0 if value == 0 else 1 << bits - 1
    if value < 0:
        return (1 << bits) - posit_code(-value, bits, es)
    low, high = 1, (1 << bits - 1) - 1
    while low < high:
        code = (low + high) // 2
        boundary = posit_value(2 * code + 1, bits + 1, es)
        low, high = (code + 1, high) if value > boundary or (value == boundary and code % 2) else (low, code)
    return low


def rounded(value, dtype, rounding, saturate=None):
    """One int or float under any policy, in rational arithmetic. Overflow is IEEE 754's."""
    if not math.isfinite(value) or not value:
        size = abs(value)
    else:
        info, exact = ml_dtypes.finfo(dtype), Fraction(value)
        exponent = abs(value).bit_length() - 1 if isinstance(value, int) else math.frexp(value)[1] - 1
        place = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
        terms = (np.array([term], object) for term in (exact / place).as_integer_ratio())
        size = abs(integer.rounded(*terms, rounding)[0] * place)
        is_inward = rounding in ("to_zero", "floor" if value > 0 else "ceil")
        size = float(size) if size <= float(info.max) else float(info.max) if is_inward else math.inf
    has_infinity = np.isinf(np.float32(np.inf).astype(dtype))
    if size == math.inf and (not has_infinity if saturate is None else saturate):
        size = float(ml_dtypes.finfo(dtype).max)
    return math.copysign(size, value)
