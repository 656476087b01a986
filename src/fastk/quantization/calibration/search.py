"""The search for the range that gives the least squared error.

Short rows are blocks of a scheme, whose encoder searches. Long rows and histograms have outliers, so that each end of
their range needs many trials of its own. Those run here as an axis of candidates, which adds no compiled code.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from fastk.core.arrays import Array
from fastk.fusion.fused import fuse
from fastk.ir.vec import Vec
from fastk.kernels.elementwise import FLOAT, Elementwise
from fastk.kernels.function import declared
from fastk.ops.casts import cast
from fastk.ops.sums import sum
from fastk.quantization.calibration.parameters import Choices, computed
from fastk.quantization.packing.encoders import LONGEST_UNIT
from fastk.quantization.packing.quantizing import quantize
from fastk.quantization.schemes.scheme import Scheme

#: A function that measures candidates, which lie along the first axis. It takes their scales, and their lowest and
#: highest codes less the zero points. It gives each one's sum of squared errors, in units of its scale.
Errors: TypeAlias = Callable[[Array, Array, Array], Array]

#: What each round multiplies an end by. The first factor wins ties, so an end moves only where that gains.
_ROUNDS = (
    np.array([1, 0.85, 0.7, 0.55, 0.4, 0.25, 0.12, 0.04]),
    *[1 + step * np.array([0, -1, 1, -2, 2]) for step in (0.07, 0.014, 0.0025)],
)


def _squared_distance(x: Vec, scale: Vec, low: Vec, high: Vec) -> Vec:
    steps = x * (1 / scale)
    distance = steps - steps.rint().max(low).min(high)
    return distance * distance


@declared(Elementwise({FLOAT: _squared_distance}))
def _squared_error(x: Any, step: Any, low: Any, high: Any, *, out: Any = None) -> Any:
    """The squared distance, in steps, from `x` to the nearest of the codes `low` to `high`."""


@lru_cache(maxsize=64)
def _summed_errors(axes: tuple[int, ...]) -> Callable[..., Any]:
    return fuse(lambda x, scale, low, high: sum(_squared_error(cast(x, np.float32), scale, low, high), axes))


def squared_errors(x: Any, axes: tuple[int, ...], *candidates: Array) -> Array:
    """With `x` and `axes` given, an `Errors` that measures the rows of `x` exactly."""
    shifted = tuple([axis + 1 for axis in axes])
    aligned = [np.expand_dims(each.astype(np.float32), shifted) for each in candidates]
    return computed(_summed_errors(shifted)(x, *aligned))[0]  # type: ignore[no-any-return]


def best_of(choices: Choices, candidates: Array, errors: Errors) -> Array:
    """Each row's best range. The candidates lie along the second axis."""
    scale, zero_point = choices.parameters_for(candidates)
    found = errors(scale, choices.codes.min - zero_point, choices.codes.max - zero_point)
    best = np.argmin(found * np.square(scale, dtype=np.float64), 0)
    return np.take_along_axis(candidates, best[None, None], 1)[:, 0]


def least_error(choices: Choices, ends: Array, errors: Errors) -> Array:
    """The range within `ends` that has the least error among those tried.

    Each round moves one end at a time, or both together if they are symmetric. An end at zero stays there.
    """
    whole = best = np.stack([np.minimum(ends[0], 0), np.maximum(ends[1], 0)])
    sides = [slice(None)] if choices.symmetric else [side for side in (1, 0) if whole[side].any()]
    for factors in _ROUNDS:
        for side in sides:
            candidates = np.repeat(best[:, None], len(factors), 1)
            candidates[side] *= factors.reshape(-1, *[1] * (ends.ndim - 1))
            best = best_of(choices, candidates.clip(whole[0], whole[1]), errors)
    return best


def suits_a_scheme(choices: Choices, length: int) -> bool:
    return length <= LONGEST_UNIT and choices.codes.bits <= 8


def of_short_rows(choices: Choices, rows: Any, extremes: Array) -> Array:
    """The best range for each row of a matrix. Blocks are whole multiples of 32, so that few lengths compile."""
    scheme = Scheme(choices.codes.plain, -(-rows.shape[1] // 32) * 32, zero_point=not choices.symmetric)
    found = computed(*quantize(rows, scheme, method="mse").packed.per_block)
    scale, *zero_point = (each.reshape(extremes.shape[1:]).astype(np.float64) for each in found)
    codes = [-scheme.peak, scheme.peak] if choices.symmetric else [choices.codes.min, choices.codes.max]
    ends = np.stack([scale * (code - zero_point[0] if zero_point else code) for code in codes])
    # A scheme's plain scale may differ from that of the extremes in its last bit, and must not take its place.
    return np.where(np.isclose(scale, choices.parameters_for(extremes)[0], 2.0**-21, 0), extremes, ends)
