"""`resize`. Along each axis, a result is a weighted sum of a few neighbours, whose place follows from its own."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import Tensor
from fastk.filters.sums import finished, weighted_sum
from fastk.filters.windows import FilterKernel, applied, as_operand, axes_for, hashable, neighbours, windows
from fastk.fusion import views
from fastk.fusion.placeholder import derived, known
from fastk.ir.access import LARGEST_PIXEL
from fastk.kernels.function import Symbolic
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.views.kinds import Resampled
from fastk.kernels.views.nodes import from_end
from fastk.ops.sums import sum as exact_sum

#: With more neighbours than this along an axis, their sum is a reduction.
_MOST_GATHERED = 24


#: What selects the code for one axis: the axis, which counts from the end; the number of neighbours; and a bound on the
#: sum of their weights, which is 0 where those are all 1 and the windows lie side by side.
_Axis: TypeAlias = tuple[int, int, int]


@lru_cache(maxsize=64)
def _weights(method: str, old: int, new: int) -> tuple[Array, int]:
    """Whole weights with a row for each neighbour and a column for each result, and the sum of each column."""
    if method == "nearest" or old == 1:
        return np.ones((1, new), np.uint8), 1
    step, offset, block = Resampled.line(method, old, new)
    first, rest = np.divmod(np.arange(offset, offset + new * step, step), block)
    if method == "linear":
        before, inside = first.searchsorted([0, old - 1])
        rest[:before], rest[inside:] = 0, block
        weights = np.array([block - rest, rest])
    else:
        taps = int((rest + old + new - 1).max() // new)
        starts = (np.minimum(first, old - taps) + np.arange(taps)[:, None]) * new
        lows = np.arange(0, new * old, old)
        weights = np.maximum(np.minimum(starts + new, lows + old) - np.maximum(starts, lows), 0)
    unit = math.gcd(*weights.ravel().tolist())
    return weights // unit, sum(weights[:, 0].tolist()) // unit


def _bound(total: int, divisor: int) -> int:
    """A bound on one axis's `total`. Each is other code, so there are few: where sums of bytes outgrow their lanes."""
    if divisor <= 1 << 8:
        return 1 << (total - 1).bit_length()
    return 1 << max(8, -(-(total - 1).bit_length() // 4) * 4)


@lru_cache(maxsize=64)
def _plan(method: str, axes: Any, ndim: int, *given: Any) -> tuple[Any, ...]:
    """The axes in the order in which to resize them, the divisor, and each axis's weights.

    `given` has the `ndim` old extents, and then the new ones.
    """
    old, shape = given[:ndim], given[ndim:]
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
    tables = [_weights(method, old[axis], wanted[axis]) for axis in order]
    steps, arrays, divisor, current = list[_Axis](), [], math.prod([total for _, total in tables]), list(old)
    for axis, (weights, total) in zip(order, tables, strict=True):
        is_pool = old[axis] == len(weights) * wanted[axis] and weights.max() == 1 and total <= _MOST_GATHERED
        steps.append((axis, len(weights), most := 0 if is_pool else _bound(total, divisor)))
        dtype = np.uint8 if most < 1 << 8 else np.int16 if most < 1 << 15 else np.int64 if most >> 31 else np.int32
        # With a weight for each channel too, a row of pixels is one long row of numbers.
        pixel = current[axis:][1:] if math.prod(current[axis:][1:]) <= LARGEST_PIXEL else [1] * (-axis - 1)
        arrays.append(weights.astype(dtype).repeat(math.prod(pixel)).reshape(*weights.shape, *pixel))
        current[axis] = wanted[axis]
    return tuple(steps), divisor, *arrays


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
    if all(taps == 1 for _, taps, _ in steps):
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
    extents = shape if type(shape) in (tuple, list) else views.integers(shape, "shape")
    given = known(method), hashable(axes), len(old := source.shape), *old, *extents  # type: ignore[misc]
    if isinstance(source, Symbolic):  # The extents may be placeholders.
        steps, *operands = derived(_plan, *given)
        steps, operands[1:] = known(steps), map(source.tape.traced, operands[1:])
    else:
        steps, *operands = _plan(*given)
    return applied(_resize, (method, steps), source, *operands, out=out)  # type: ignore[no-any-return]


class CpuResizeKernel(FilterKernel, function=resize):
    """The `Kernel` of `resize`."""
