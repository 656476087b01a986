"""`Distribution`: a histogram whose bins follow from the bits of a float32, so that it needs no range beforehand.

A bin holds the values that share their sign, their exponent and seven more bits, and is under 1% wide. Any two such
histograms add up exactly, so neither the order of batches nor their sizes can change a result.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from fastk.arithmetic.operand import Operand
from fastk.core.arrays import Array
from fastk.fusion.fused import fuse
from fastk.ir.lane import F32, I32
from fastk.ir.vec import Vec
from fastk.kernels.elementwise import FLOAT, Elementwise
from fastk.kernels.evaluation import float_value
from fastk.kernels.function import Function, declared
from fastk.ops.counting import counting, counts, over_chunks
from fastk.ops.sums import dot
from fastk.quantization.calibration import search
from fastk.quantization.calibration.parameters import Choices, Method, computed

#: A magnitude's key is its float32 bits without so many of the lowest. Each bin holds one key.
_DROPPED_BITS = 16
_KEY_OF_INFINITY = 0x7F80
#: The number of such bins for each sign. A tensor has all there are, and a channel the 16 octaves under its largest
#: magnitude.
_TENSOR_BINS, _CHANNEL_BINS = 1 << 15, 1 << 11
#: Before those come coarse bins for all that is smaller. Each holds so many keys, which are a quarter of an octave.
_COARSE_KEYS = 32
_COARSE_BINS = _TENSOR_BINS // _COARSE_KEYS
_LARGEST = float(np.finfo(np.float32).max)


def _bin(bins: int, x: Operand, lowest_key: Operand) -> Vec:
    """Each sign has `bins` in all. Those of the negative values follow those of the positive ones."""
    bits = float_value(x, F32).view(I32)
    key = (bits & I32.max) >> _DROPPED_BITS
    own = (key < lowest_key.stored).select(key >> _COARSE_KEYS.bit_length() - 1, key - lowest_key.stored + _COARSE_BINS)
    return own.min(bins - 1) + (bits >> 31 & bins)


@cache
def _counting(bins: int) -> Function:
    return counting(partial(_bin, bins), 2)


def _counts(x: Any, bins: int, lowest_keys: Array, axis: int | None) -> Array:
    return counts(_counting(bins), x, [lowest_keys], 2 * bins, axis)


def _lowest_keys(extremes: Array) -> Array:
    """The key of the lowest fine bin, for the tensor or for each channel."""
    bins = _CHANNEL_BINS if extremes.ndim > 1 else _TENSOR_BINS
    highest_keys = np.float32(abs(extremes).max(0).clip(max=_LARGEST)).view(np.int32) >> _DROPPED_BITS
    return np.asarray(np.maximum(highest_keys - bins + 1, 0), np.int32)


class Distribution(NamedTuple):
    """The histogram of a tensor, or one for each of its channels. Either is called a row here."""

    #: The least values, and then the greatest ones.
    extremes: Array
    #: For each row, the counts of the positive values and of the negative ones, by ascending magnitude.
    counts: Array

    @staticmethod
    def of(x: Any, axis: int | None, extremes: Array) -> Distribution:
        bins = _COARSE_BINS + (_TENSOR_BINS if axis is None else _CHANNEL_BINS)
        lowest = _lowest_keys(extremes).reshape(() if axis is None else (-1, *[1] * (x.ndim - axis - 1)))
        count, rows = partial(_counts, bins=bins, lowest_keys=lowest, axis=axis), extremes.shape[1:]
        (found,) = computed(over_chunks(count, x, (*rows, 2 * bins), axis))
        return Distribution(extremes, found.reshape(*rows, 2, bins))

    def merged(self, other: Distribution) -> Distribution:
        extremes = widest(self.extremes, other.extremes)
        return Distribution(extremes, self._counts_under(extremes) + other._counts_under(extremes))

    def _counts_under(self, extremes: Array) -> Array:
        """The counts in the bins of wider `extremes`. Fine bins that drop off the lower end join coarse ones."""
        lowest = _lowest_keys(self.extremes)
        shifts = _lowest_keys(extremes) - lowest
        moved = self.counts.copy() if shifts.any() else self.counts
        for row in np.flatnonzero(shifts):
            dropped, kept = np.split(self.counts[row, :, _COARSE_BINS:], [shifts[row]], axis=1)
            moved[row, :, _COARSE_BINS:] = np.pad(kept, [(0, 0), (0, dropped.shape[1])])
            np.add.at(moved[row].T, (lowest[row] + np.arange(dropped.shape[1])) // _COARSE_KEYS, dropped.T)
        return moved

    def ends(self, choices: Choices) -> Array:
        """The range of each row by percentile or by least squared error. A bin's values count as evenly spread."""
        ends, lowest = self.extremes.copy(), _lowest_keys(self.extremes)
        ignores_signs = choices.symmetric and choices.method is not Method.MSE
        for row in np.ndindex(lowest.shape):
            own = ends[:, *row]
            bins = _Bins.of(self.counts[row], int(lowest[row]), own, ignores_signs)
            if choices.method is Method.MSE:
                own[:] = search.least_error(choices, own, bins.errors)
            elif clipped := choices.clipped(int(bins.counts.sum())):
                high = bins.value_under(clipped)
                # A symmetric range needs only its largest magnitude.
                low = high if choices.symmetric else -bins.mirrored().value_under(clipped)
                own[:] = low, high
        return ends


def widest(a: Array, b: Array) -> Array:
    """The extremes that cover both `a` and `b`."""
    return np.stack([np.minimum(a[0], b[0]), np.maximum(a[1], b[1])])


class _Bins(NamedTuple):
    """One row's bins that are not empty, in ascending order."""

    low: Array
    high: Array
    counts: Array

    @staticmethod
    def of(counts: Array, lowest_key: int, extremes: Array, ignores_signs: bool) -> _Bins:
        def of_magnitudes(counts: Array, limits: Array) -> _Bins:
            occupied = np.flatnonzero(counts > 0)
            is_fine, fine_keys = occupied >= _COARSE_BINS, occupied + (lowest_key - _COARSE_BINS)
            low_keys = np.where(is_fine, fine_keys, occupied * _COARSE_KEYS)
            high_keys = np.where(is_fine, fine_keys + 1, np.minimum(low_keys + _COARSE_KEYS, lowest_key))
            edges = (
                np.stack([low_keys, np.minimum(high_keys, _KEY_OF_INFINITY)]).astype(np.int32) << _DROPPED_BITS
            ).view(np.float32)
            low, high = edges.astype(np.float64).clip(max(limits[0], 0), max(limits[1], 0))
            return _Bins(low, high, counts[occupied])

        if ignores_signs:
            return of_magnitudes(counts.sum(0), np.array([0, abs(extremes).max()]))
        negative, positive = of_magnitudes(counts[1], -extremes[::-1]).mirrored(), of_magnitudes(counts[0], extremes)
        return _Bins(*map(np.concatenate, zip(negative, positive, strict=True)))

    def mirrored(self) -> _Bins:
        return _Bins(-self.high[::-1], -self.low[::-1], self.counts[::-1])

    def value_under(self, clipped: int) -> float:
        """The value that `clipped` values exceed."""
        above = self.counts.sum() - self.counts.cumsum()
        at = np.argmax(above <= clipped)
        return float(self.high[at] - (self.high[at] - self.low[at]) * (clipped - above[at] + 0.5) / self.counts[at])

    def errors(self, scale: Array, low: Array, high: Array) -> Array:
        """See `search.Errors`."""
        candidates = [each[:, None].astype(np.float64) for each in (scale, low, high)]
        return _errors(self.low, self.high, self.counts, *candidates)  # type: ignore[no-any-return]


def _mean_squared_distance(start: Vec, stop: Vec, scale: Vec, low: Vec, high: Vec) -> Vec:
    """The mean of the squared distance to the nearest code, from `start` to `stop`, in units of `scale`.

    Its integral is 1/12 from one code to the next, and `d**3 / 3` from a code to the distance `d`.
    """
    a, b = start * (1 / scale), stop * (1 / scale)
    first, last = (each.rint().max(low).min(high) for each in (a, b))
    u, v = a - first, b - last
    across = ((last - first) * 0.25 + (v * v * v - u * u * u)) / (b - a)
    return first.equal(last).select(u * u + u * v + v * v, across) * (1 / 3)


@declared(Elementwise({FLOAT: _mean_squared_distance}))
def _mean_squared_error(start: Any, stop: Any, step: Any, low: Any, high: Any, *, out: Any = None) -> Any:
    """The mean squared error, in units of `step`, of values spread evenly from `start` to `stop`.

    The codes run from `low` to `high`, less their zero point.
    """


@fuse
def _errors(start: Any, stop: Any, counts: Any, scale: Any, low: Any, high: Any) -> Any:
    return dot(_mean_squared_error(start, stop, scale, low, high), counts)
