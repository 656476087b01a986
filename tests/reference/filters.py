"""Filters on arrays of `Fraction`s, element by element."""

import itertools
import math
from fractions import Fraction

import numpy as np


def fractions(x):
    return np.vectorize(Fraction, [object])(np.asarray(x).astype(object))


def rounded(values, dtype, zero_point=0):
    limits = np.iinfo(dtype)
    codes = [min(max(round(each) + zero_point, limits.min), limits.max) for each in values.ravel()]
    return np.array(codes, dtype).reshape(values.shape)


def _each_window(x, axes, lengths, steps, reduce):
    """`reduce` of a list with the value at each place of a window, for all windows at once."""
    taps = []
    for place in itertools.product(*map(range, lengths)):
        key = [slice(None)] * x.ndim
        for axis, at, length, step in zip(axes, place, lengths, steps, strict=True):
            key[axis] = slice(at, x.shape[axis] - length + 1 + at, step)
        taps.append(x[tuple(key)])
    return reduce(taps)


def _padded(x, axes, widths, mode="constant", **options):
    given = dict(zip([axis % x.ndim for axis in axes], widths, strict=True))
    return np.pad(x, [given.get(axis, (0, 0)) for axis in range(x.ndim)], mode, **options)


def correlate(x, weights, axes, mode, step):
    weights = np.array(weights, object)
    if mode != "valid":
        x = _padded(x, axes, [(n // 2, n - 1 - n // 2) for n in weights.shape], mode)
    return _each_window(
        x, axes, weights.shape, [step] * len(axes), lambda taps: sum(map(np.multiply, taps, weights.flat))
    )


def max_pool(x, axes, sizes, steps, padding):
    padded = _padded(x, axes, [(padding, padding)] * len(axes), constant_values=-math.inf)
    return _each_window(padded, axes, sizes, steps, np.maximum.reduce)


def avg_pool(x, axes, sizes, steps, padding, count_padding):
    widths = [(padding, padding)] * len(axes)
    counted = _padded(x * 0 + 1, axes, widths, constant_values=int(count_padding))
    return _each_window(_padded(x, axes, widths), axes, sizes, steps, sum) / _each_window(
        counted, axes, sizes, steps, sum
    )


def _blend(method, old, new, at):
    """The weight of each old pixel in the new one at `at`."""
    centre = (at + Fraction(1, 2)) * old / new
    if method == "nearest":
        return [(math.floor(centre), 1)]
    if method == "linear":
        left, share = divmod(centre - Fraction(1, 2), 1)
        return [(max(left, 0), 1 - share), (min(left + 1, old - 1), share)]
    start, stop = Fraction(at * old, new), Fraction((at + 1) * old, new)
    return [(j, (min(stop, j + 1) - max(start, j)) / (stop - start)) for j in range(math.floor(start), math.ceil(stop))]


def resize(x, axes, shape, method):
    for axis, new in zip(axes, shape, strict=True):
        lines = np.moveaxis(x, axis, 0)
        blended = [sum(lines[j : j + 1] * w for j, w in _blend(method, len(lines), new, at)) for at in range(new)]
        x = np.moveaxis(np.concatenate(blended), 0, axis)
    return x
