"""Test data that dwells on the edges of each type."""

import numpy as np

from tests.reference.floating import from_parts
from tests.reference.integer import limits
from tests.reference.quantized import Q

INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
FLOATS = ("float16", "float32", "float64")


def every(dtype):
    """All the values of a type of at most 16 bits; integers in ascending order."""
    if np.dtype(dtype) == np.float16:
        return every(np.uint16).view(dtype)
    low, high = limits(dtype)
    return np.arange(low, high + 1).astype(dtype)


def every_pair(first, second):
    a, b = every(first), every(second)
    return np.repeat(a, b.size), np.tile(b, a.size)


def edges(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        parts = np.array([0, -0.0, 1.5, np.inf, np.nan, np.finfo(dtype).max])
        return from_parts(parts[:, None], parts, dtype).ravel()
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1 + info.eps, 1.5, 2.5, info.max, np.inf]
        return np.array([np.nan, *sizes, *(-float(size) for size in sizes)], dtype)
    low, high = limits(dtype)
    small = [value for value in (-255, -3, -2, -1, 0, 1, 2, 3, 255) if low <= value <= high]
    return np.array(sorted({low, low + 1, low // 2, *small, high // 2, high // 2 + 1, high - 1, high}), dtype)


def noise(rng, dtype, shape):
    """Random values. Wide integers come in every magnitude, or nearly all products would saturate."""
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        return from_parts(*(noise(rng, np.finfo(dtype).dtype, shape) for _ in "ri"), dtype)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape) * 2.0 ** rng.integers(-8, 9, shape), dtype)
    if dtype.itemsize == 1:
        return rng.integers(*limits(dtype), shape, endpoint=True).astype(dtype)
    values = rng.integers(*limits(dtype), shape, dtype, endpoint=True)
    return np.asarray(values >> rng.integers(0, 8 * dtype.itemsize, shape, dtype))


def values(rng, dtype, count=500):
    return np.concatenate([edges(dtype), noise(rng, dtype, count)])


def pairs(rng, first, second, count=500):
    """Every pair of edge values, then `count` random pairs."""
    a, b = edges(first), edges(second)
    return (
        np.concatenate([np.repeat(a, b.size), noise(rng, first, count)]),
        np.concatenate([np.tile(b, a.size), noise(rng, second, count)]),
    )


def parameters(rng, dtype, shape=(), axis=None, block_size=None, *, scale=0.05):
    """Random quantization, within a factor of two of `scale`, for a tensor of `shape`."""
    if axis is None:
        size = ()
    elif block_size is None:
        size = shape[axis]
    else:
        size = list(shape)
        size[axis] = -(-shape[axis] // block_size)
    scales = np.float32(scale * 2 ** rng.uniform(-1, 1, size))
    zero_points = noise(rng, dtype, size).astype(np.int64)
    return Q(float(scales), int(zero_points)) if axis is None else Q(scales, zero_points, axis, block_size)


def near_ties(rng, scale, shape, reach=300):
    """float32 values within two ulps of a rounding boundary, where quantizers disagree."""
    ties = np.float32((rng.integers(-reach, reach, shape) + 0.5) * scale)
    return (ties.view(np.int32) + rng.integers(-2, 3, shape, np.int32)).view(np.float32)
