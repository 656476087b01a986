"""`resize`. Along each axis, a result is a weighted sum of a few neighbours, whose place follows from its own."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape
from fastk.core.tensors import Tensor
from fastk.filters.sums import finished, weighted_sum
from fastk.filters.windows import FilterKernel, applied, as_operand, axes_for, hashable, neighbours, windows
from fastk.fusion import views
from fastk.ir.access import LARGEST_PIXEL
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.views.kinds import Resampled
from fastk.kernels.views.nodes import from_end
from fastk.ops.sums import sum as exact_sum

#: With more neighbours than this along an axis, their sum is a reduction.
_MOST_GATHERED = 24


class _Axis(NamedTuple):
    """What selects the code for one axis, which counts from the end."""

    axis: int
    taps: int
    #: A bound on the sum of the weights, which is 0 where they are all 1, and the windows lie side by side.
    most: int


def _weights(method: str, old: int, new: int) -> tuple[Array, int]:
    """Whole weights with a row for each neighbour and a column for each result, and the sum of each column."""
    at = np.arange(new)
    if method == "nearest" or old == 1:
        return np.ones((1, new), np.uint8), 1
    step, offset, block = Resampled.line(method, old, new)
    first, rest = np.divmod(at * step + offset, block)
    if method == "linear":
        later = np.where(first < 0, 0, np.where(first > old - 2, block, rest))
        weights = np.stack([block - later, later])
    else:
        taps = int((rest + old + new - 1).max() // new)
        starts = (np.minimum(first, old - taps) + np.arange(taps)[:, None]) * new
        weights = (np.minimum(starts + new, (at + 1) * old) - np.maximum(starts, at * old)).clip(0)
    weights //= np.gcd.reduce(weights, None)
    total = int(weights[:, 0].sum())
    return weights.astype(np.uint8 if total < 256 else np.int16 if total < 1 << 15 else np.int64), total


@lru_cache(maxsize=64)
def _plan(method: str, old: Shape, shape: Any, axes: Any) -> tuple[tuple[_Axis, ...], list[Any]]:
    """The axes in the order in which to resize them, and the body's operands: the divisor, and each axis's weights."""
    if method not in ("linear", "nearest", "area"):
        raise ValidationError(f"method is {method!r}; use 'linear', 'nearest' or 'area'")
    extents = views.integers(shape, "shape")
    wanted = dict(
        zip([from_end(axis, len(old)) for axis in axes_for(axes, len(extents), "shape")], extents, strict=True)
    )
    if len(wanted) < len(extents) or min(extents) < 1 or not all(old[axis] for axis in wanted):
        raise ValidationError(
            f"x of shape {old} cannot be resized to {shape}; use different axes, and none that is empty"
        )
    # Shrinking comes first and growing last, so that the values between them are few. Whole rows are cheap to move.
    shrinking = sorted([axis for axis in wanted if wanted[axis] < old[axis]])
    order = shrinking + sorted([axis for axis in wanted if wanted[axis] > old[axis]], reverse=True)
    steps, arrays, divisor, current = list[_Axis](), [], 1, list(old)
    for axis in order:
        weights, total = _weights(method, old[axis], new := wanted[axis])
        is_pool = old[axis] == len(weights) * new and weights.max() == 1 and total <= _MOST_GATHERED
        steps.append(_Axis(axis, len(weights), 0 if is_pool else 1 << (total - 1).bit_length()))
        # With a weight for each channel too, a row of pixels is one long row of numbers.
        pixel = current[axis:][1:] if math.prod(current[axis:][1:]) <= LARGEST_PIXEL else [1] * (-axis - 1)
        spread = weights.reshape(*weights.shape, *[1] * len(pixel))
        arrays.append(np.ascontiguousarray(np.broadcast_to(spread, (*weights.shape, *pixel))))
        divisor, current[axis] = divisor * total, new
    return tuple(steps), [divisor, *arrays]


def _resize(x: Any, method: str, steps: Sequence[_Axis], divisor: int, *arrays: Any) -> Any:
    value = model = x
    for (axis, taps, most), weights in zip(steps, arrays, strict=True):
        model = views.recorded(Resampled(method, axis, 0, 1), model, weights)
        if not most:
            value = weighted_sum(neighbours(value, [axis], [taps], [taps]))
        elif taps <= _MOST_GATHERED:
            taken = [views.recorded(Resampled(method, axis, tap, taps), value, weights) for tap in range(taps)]
            value = weighted_sum(taken, [weights[tap] for tap in range(taps)], most) if taps > 1 else taken[0]
        else:
            inside = views.moveaxis(windows(value, [axis], [taps], [1]), -1, 0)
            each = views.recorded(Resampled(method, axis, 0, 1, taps - 1), inside, weights)
            value = exact_sum(weighted_sum([each], [weights[(slice(None), *[None] * (x.ndim + axis))]]), 0)
    if all(step.taps == 1 for step in steps):
        return value
    return finished(value / divisor, model)


def resize(
    x: TensorLike,
    shape: int | Sequence[int],
    *,
    method: str = "linear",
    axes: int | Sequence[int] | None = None,
    out: Out = None,
) -> Tensor:
    """`x` with the extents `shape` along `axes`, by default the first ones.

    The centres of pixels lie at half-integers, and the edge repeats. "linear" blends the two nearest pixels along each
    axis, "nearest" takes the pixel that holds the new centre, and "area" averages all that the new pixel covers. The
    result has the type of `x`. For integers and codes it is exact, and rounded once.

    >>> resize(np.uint8([0, 100]), 4)
    array([  0,  25,  75, 100], dtype=uint8)
    """
    source = as_operand(x)
    steps, operands = _plan(method, tuple(source.shape), hashable(shape), hashable(axes))
    return applied(_resize, (method, steps), source, *operands, out=out)  # type: ignore[no-any-return]


class CpuResizeKernel(FilterKernel, function=resize):
    """The `Kernel` of `resize`."""
