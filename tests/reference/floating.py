"""Float and complex results: one IEEE operation at a time, so that nothing can be fused."""

import numpy as np


def compute_type(*dtypes):
    return np.result_type(np.float32, *dtypes).type


def minimum(a, b):
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


def maximum(a, b):
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


OPERATIONS = {
    "mul": np.multiply,
    "add": np.add,
    "sub": np.subtract,
    "div": np.divide,
    "minimum": minimum,
    "maximum": maximum,
}


@np.errstate(all="ignore")
def binary(op, a, b, dtype, *, scale=1):
    """`a` and `b` are real arrays or numbers; `dtype` is a float type."""
    real = compute_type(dtype, *(x.dtype for x in (a, b) if isinstance(x, np.ndarray)))
    return (OPERATIONS[op](real(a), real(b)) * real(scale)).astype(dtype)


@np.errstate(all="ignore")
def clamp(x, low=None, high=None):
    real = compute_type(x.dtype)
    low, high = real(-np.inf if low is None else low), real(np.inf if high is None else high)
    return minimum(maximum(real(x), low), high).astype(x.dtype)


@np.errstate(all="ignore")
def cast(x, dtype, *, saturate=False):
    result = x.astype(dtype)
    return np.clip(result, np.finfo(dtype).min, np.finfo(dtype).max) if saturate else result


@np.errstate(all="ignore")
def fma(a, b, c):
    """The float32 `a * b + c` with a single rounding."""
    product, c = np.float64(a) * np.float64(b), np.float64(c)  # 48 bits: exact
    total = np.asarray(product + c)
    part = total - product
    error = (product - (total - part)) + (c - part)  # Knuth's two-sum
    # An inexact sum moves to its odd neighbour, which can never look like a float32 tie.
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total).astype(np.float32)


def from_parts(real, imaginary, dtype):
    """`real + 1j * imaginary` would turn infinities into NaNs and lose the sign of zero."""
    result = np.empty(np.broadcast(real, imaginary).shape, dtype)
    result.real, result.imag = real, imaginary
    return result


@np.errstate(all="ignore")
def complex_binary(op, a, b, dtype, *, scale=1):
    """Only mul takes a real operand."""
    real = np.finfo(dtype).dtype.type
    ar, ai, br, bi = (real(part) for x in (a, b) for part in (np.real(x), np.imag(x)))
    if op != "mul":
        parts = OPERATIONS[op](ar, br), OPERATIONS[op](ai, bi)
    elif not np.iscomplexobj(a):
        parts = ar * br, ar * bi
    elif not np.iscomplexobj(b):
        parts = ar * br, ai * br
    else:
        parts = ar * br - ai * bi, ar * bi + ai * br
    return from_parts(*(part * real(scale) for part in parts), dtype)
