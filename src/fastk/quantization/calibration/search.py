"""The search for the range that gives the least squared error.

A scheme's search is compiled into its encoder, and sees each block in memory. This one moves the two ends of a range
apart from each other over many rounds, which 8-bit activations need, and it measures histograms and lazy arrays too.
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
