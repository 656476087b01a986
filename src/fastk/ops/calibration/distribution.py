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
from fastk.ir.lane import F32, I32
from fastk.ir.vec import Vec
from fastk.kernels.elementwise import FLOAT, Elementwise
from fastk.kernels.evaluation import float_value
from fastk.kernels.function import Function, declared
from fastk.ops.calibration import search
from fastk.ops.calibration.parameters import Choices, Method, computed
from fastk.ops.counting import counting, counts
from fastk.ops.fusion.fused import fuse
from fastk.ops.sums import dot

_DROPPED_BITS = 16
#: The bins of each sign. A tensor has them all. A channel keeps the 16 octaves under its largest size, and its lowest
#: bin takes all that is smaller.
_TENSOR_BINS, _CHANNEL_BINS = 1 << 15, 1 << 11
_LARGEST = float(np.finfo(np.float32).max)


def _place(bins: int, x: Operand, lowest: Operand) -> Vec:
    bits = float_value(x, F32).view(I32)
    size = (((bits & I32.max) >> _DROPPED_BITS) - lowest.stored).max(0).min(bins - 1)
    return size + (bits >> 31 & bins)


@cache
def _counting(bins: int) -> Function:
    return counting(partial(_place, bins), 2)


def _lowest_keys(extremes: Array) -> Array:
    """For each row, the leading bits of the sizes in its lowest bin."""
    largest = np.float32(abs(extremes).max(0).clip(max=_LARGEST)).view(np.int32) >> _DROPPED_BITS
    return np.asarray(np.maximum(largest - (_CHANNEL_BINS if extremes.ndim > 1 else _TENSOR_BINS) + 1, 0), np.int32)


class Distribution(NamedTuple):
    """Of a tensor, or of each of its channels."""

    #: The least values, and then the greatest ones.
    extremes: Array
    #: For each row, the counts of the positive values and of the negative ones, by ascending size.
    counts: Array

    @staticmethod
    def of(x: Any, axis: int | None, extremes: Array) -> Distribution:
        bins = _TENSOR_BINS if axis is None else _CHANNEL_BINS
        lowest = _lowest_keys(extremes).reshape(() if axis is None else (-1, *[1] * (x.ndim - axis - 1)))
        (found,) = computed(counts(partial(_counting, bins), x, [lowest], 2 * bins, axis))
        return Distribution(extremes, found.reshape(*extremes.shape[1:], 2, bins))

    def merged(self, other: Distribution) -> Distribution:
        extremes = widest(self.extremes, other.extremes)
        return Distribution(extremes, self._counts_under(extremes) + other._counts_under(extremes))

    def _counts_under(self, extremes: Array) -> Array:
        shifts = _lowest_keys(extremes) - _lowest_keys(self.extremes)
        moved = self.counts.copy() if shifts.any() else self.counts
        for row in np.flatnonzero(shifts):
            old, moved[row] = self.counts[row, :, shifts[row] :], 0
            moved[row, :, : old.shape[1]] = old
            moved[row, :, 0] += self.counts[row, :, : shifts[row]].sum(1)
        return moved

    def ends(self, choices: Choices) -> Array:
        """The range of each row by percentile or by least squared error. A bin's values count as evenly spread."""
        ends, lowest = self.extremes.copy(), _lowest_keys(self.extremes)
        for row in np.ndindex(lowest.shape):
            own = ends[:, *row]
            bins = _Bins.of(
                self.counts[row], int(lowest[row]), own, choices.symmetric and choices.method is not Method.MSE
            )
            if choices.method is Method.MSE:
                own[:] = search.least_error(choices, own, bins.errors)
            elif clipped := choices.clipped(int(bins.counts.sum())):
                high = bins.value_under(clipped)
                own[:] = high if choices.symmetric else -bins.mirrored().value_under(clipped), high
        return ends


def widest(a: Array, b: Array) -> Array:
    return np.stack([np.minimum(a[0], b[0]), np.maximum(a[1], b[1])])


class _Bins(NamedTuple):
    """One row's bins that are not empty, in ascending order."""

    low: Array
    high: Array
    counts: Array

    @staticmethod
    def of(counts: Array, lowest: int, extremes: Array, of_sizes: bool) -> _Bins:
        def side(counts: Array, limits: Array) -> _Bins:
            places = np.flatnonzero(counts > 0)
            keys = np.stack([(places + lowest) * (places > 0), np.minimum(places + lowest + 1, 0x7F80)])
            edges = (keys.astype(np.int32) << _DROPPED_BITS).view(np.float32).astype(np.float64)
            return _Bins(*edges.clip(max(limits[0], 0), max(limits[1], 0)), counts[places])  # type: ignore[call-arg]

        if of_sizes:
            return side(counts.sum(0), np.array([0, abs(extremes).max()]))
        both = side(counts[1], -extremes[::-1]).mirrored(), side(counts[0], extremes)
        return _Bins(*map(np.concatenate, zip(*both, strict=True)))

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
    """The squared distance integrates to 1/12 from code to code, and to `d**3 / 3` over `d` from a code."""
    a, b = start * (1 / scale), stop * (1 / scale)
    first, last = (each.rint().max(low).min(high) for each in (a, b))
    u, v = a - first, b - last
    across = ((last - first) * 0.25 + (v * v * v - u * u * u)) / (b - a)
    return first.equal(last).select(u * u + u * v + v * v, across) * (1 / 3)


@declared(Elementwise({FLOAT: _mean_squared_distance}))
def _mean_squared_error(start: Any, stop: Any, step: Any, low: Any, high: Any, *, out: Any = None) -> Any:
    """In squared steps, of values that are spread evenly from `start` to `stop`, with the codes `low` to `high`."""


@fuse
def _errors(start: Any, stop: Any, counts: Any, scale: Any, low: Any, high: Any) -> Any:
    return dot(_mean_squared_error(start, stop, scale, low, high), counts)
