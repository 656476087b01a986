"""Narrow floats and posits, rounded by searching the list of their values."""

from fractions import Fraction

import ml_dtypes
import numpy as np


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
