"""`calibrate` finds parameters for one array, and `Observer` for any number of batches, in constant memory."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np

from fastk.core.arrays import Array
from fastk.core.data_type import TypeLike
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real, as_index
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor, lazy_adapter
from fastk.kernels.operation import TensorLike
from fastk.kernels.order import checked_axes
from fastk.ops.casts import cast
from fastk.ops.conversions import dequantize
from fastk.ops.inputs import input_tensor
from fastk.ops.sorting import topk
from fastk.ops.unary import abs
from fastk.quantization.calibration import search
from fastk.quantization.calibration.distribution import Distribution, widest
from fastk.quantization.calibration.parameters import (
    DEFAULT_PERCENTILE,
    Choices,
    Method,
    computed,
    other_axes,
    range_of,
    row_parameters,
)
from fastk.system.float_mode import in_ieee_mode

#: Longer rows are counted into a histogram once, instead of being searched or ordered.
_LONGEST_EXACT_ROW = 1 << 16

#: Dynamic quantization calibrates many small arrays, for which checking the options would take longer than the work.
_known_choices: Callable[..., Choices] = lru_cache(maxsize=64, typed=True)(Choices.of)


def calibrate(
    x: TensorLike,
    dtype: TypeLike = np.uint8,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    symmetric: bool = False,
    method: Method | str = "minmax",
    percentile: Real = DEFAULT_PERCENTILE,
) -> QuantizationInfo:
    """The `QuantizationInfo` with which codes of `dtype` span the values of `x`, and hold zero exactly.

    There is one scale and zero point for the tensor, for each index of `axis`, or for each `block_size` elements
    along it. `symmetric` makes the middle code the zero point and leaves the lowest unused: [-127, 127] for int8.

    `method="minmax"` spans all values, `"percentile"` clips those beyond `percentile` at either end, and `"mse"`
    searches for the range with the least squared error. Where all values are zero, the scale is 1. NaN and infinity
    are refused. The parameters remember `dtype`, and a result that is given them has that type.

    >>> calibrate(np.float32([-1, 0.5, 2.984375]))
    QuantizationInfo(scale=0.015625, zero_point=64, dtype='uint8')
    """
    try:
        choices = _known_choices(dtype, symmetric, method, percentile)
    except TypeError:  # An option cannot be hashed.
        choices = Choices.of(dtype, symmetric, method, percentile)
    is_lazy = False
    if type(x) is not np.ndarray:
        x = input_tensor(x, "x", "calibrate")
        is_lazy = bool(lazy_adapter(x))
    if axis is not None:
        (axis,) = checked_axes((as_index(axis, "axis"),), x.shape)
    # `row_parameters` spans the extremes of each row. Where a row's range is found first, its two ends stand in for it.
    reduced = other_axes(x.ndim, axis)
    if block_size is not None:
        if axis is None or (block_size := as_index(block_size, "block_size")) < 1:
            raise ValidationError(
                f"block_size is {block_size} with axis={axis}; blocks need a positive size and an axis"
            )
        values = dequantize(x) if isinstance(x, QTensor) else x
        if choices.method is Method.MINMAX and x.size and not is_lazy and x.shape[axis] % block_size == 0:
            x, reduced = values.reshape(*x.shape[:axis], -1, block_size, *x.shape[axis + 1 :]), (axis + 1,)
        else:
            x, reduced = _ends_of_blocks(choices, values, axis, block_size), (0,)
    elif choices.method is not Method.MINMAX or not x.size or is_lazy:
        x, reduced = _ends(choices, x, reduced), (0,)
    scale, zero_point = row_parameters.call(x, None, None, reduced, choices.codes, choices.symmetric)
    return choices.quantization(scale, zero_point, axis, block_size)


@in_ieee_mode
def _ends(choices: Choices, x: Any, axes: tuple[int, ...] | None) -> Array:
    """The chosen range of each row along `axes`: first all the low ends, and then the high ones."""
    extremes = range_of(x, axes)
    if choices.method is Method.MINMAX or not x.size:
        return extremes
    choices.check(extremes, "x")
    axes = tuple(range(x.ndim)) if axes is None else axes
    length = math.prod([x.shape[axis] for axis in axes])
    if choices.method is Method.PERCENTILE and not choices.clipped(length):
        return extremes
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    errors = partial(search.squared_errors, x, axes)
    if length > _LONGEST_EXACT_ROW and len(kept) < 2:
        found = Distribution.of(x, kept[0] if kept else None, extremes).ends(choices)
        if choices.method is Method.PERCENTILE:
            return found
        # A histogram cannot see that values lie exactly on the codes, as pixels do. Then the whole range is better.
        return search.best_of(choices, np.stack([extremes, found], 1), errors)
    if choices.method is Method.MSE and not search.suits_a_scheme(choices, length):
        return search.least_error(choices, extremes, errors)
    rows = cast(x, np.float32).transpose(*kept, *axes).reshape(-1, length)
    if choices.method is Method.MSE:
        return search.of_short_rows(choices, rows, extremes)
    return _percentiles(choices, rows).reshape(extremes.shape)


def _percentiles(choices: Choices, rows: Any) -> Array:
    """The least and the greatest value of each row that is not clipped. If symmetric, the greatest magnitude twice."""
    rank = choices.clipped(rows.shape[1]) + 1
    if choices.symmetric:
        low = high = topk(abs(rows), rank)[0][:, -1]
    else:
        low, high = (topk(rows, rank, largest=largest)[0][:, -1] for largest in (False, True))
    return np.stack(computed(low, high)).astype(np.float64)


def _ends_of_blocks(choices: Choices, x: Any, axis: int, size: int) -> Array:
    """`_ends` for each block of `size` elements along `axis`."""
    if adapter := lazy_adapter(x):
        return adapter.ranges_by_chunk(partial(_ends_of_blocks, choices), x, axis, size)  # type: ignore[no-any-return]
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    whole, ranges = length // size * size, []
    for start, stop in (0, whole), (whole, length):  # The whole blocks, and then a shorter last one.
        if stop > start or not length:
            count = -(-(stop - start) // size)
            part = x[(slice(None),) * axis + (slice(start, stop),)]
            blocks = part.reshape(*before, count, min(size, stop - start), *after)
            ranges.append(_ends(choices, blocks, (axis + 1,)))
    return np.concatenate(ranges, axis + 1)


class Observer:
    """Takes batches one by one, and gives the parameters for them all. The options are those of `calibrate`.

    The result depends neither on the order of the batches nor on how the values are divided among them, or among
    observers that are then merged. It pickles, so each thread or process can have its own.

    >>> observer = Observer(np.int8, method="minmax", symmetric=True)
    >>> observer.update(np.float32([1, -2])).update(np.float32([31.75])).result()
    QuantizationInfo(scale=0.25, zero_point=0, dtype='int8')
    """

    def __init__(
        self,
        dtype: TypeLike = np.uint8,
        method: Method | str = "mse",
        *,
        axis: int | None = None,
        symmetric: bool = False,
        percentile: Real = DEFAULT_PERCENTILE,
    ) -> None:
        self._choices = Choices.of(dtype, symmetric, method, percentile)
        self._axis = None if axis is None else as_index(axis, "axis")
        #: The two fields of a `Distribution`. The method "minmax" needs no counts, and has `None` for them.
        self._seen: tuple[Array, Array | None] | None = None

    def __repr__(self) -> str:
        codes, symmetric, method, percentile = self._choices
        last = f", percentile={percentile}" * (method is Method.PERCENTILE)
        return f"Observer('{codes.plain}', '{method}', axis={self._axis}, symmetric={symmetric}{last})"

    @in_ieee_mode
    def update(self, batch: Any) -> Self:
        """Take in the values of `batch`, and return this observer.

        A batch with NaN or infinity is refused, and changes nothing.
        """
        x = input_tensor(batch, "batch", "Observer.update")
        axis = None if self._axis is None else checked_axes((self._axis,), x.shape)[0]
        if x.size:
            extremes = range_of(x, other_axes(x.ndim, axis))
            self._choices.check(extremes, "batch")
            is_counted = self._choices.method is not Method.MINMAX
            self._add(extremes, Distribution.of(x, axis, extremes).counts if is_counted else None, "batch")
        return self

    @in_ieee_mode
    def merge(self, other: "Observer") -> Self:
        """Take in all that `other` has seen, and return this observer. Both must have the same options."""
        if not isinstance(other, Observer) or (other._choices, other._axis) != (self._choices, self._axis):
            raise ValidationError(f"other is {other!r}; use an {self!r}")
        if other._seen:
            self._add(*other._seen, "other")
        return self

    def _add(self, extremes: Array, counts: Array | None, argument: str) -> None:
        if self._seen is None:
            self._seen = extremes, counts
            return
        known, known_counts = self._seen
        if extremes.shape != known.shape:
            raise ValidationError(f"{argument} has {extremes.shape[1]} channels, but earlier ones had {known.shape[1]}")
        if counts is None or known_counts is None:
            self._seen = widest(known, extremes), None
        else:
            self._seen = Distribution(known, known_counts).merged(Distribution(extremes, counts))

    @in_ieee_mode
    def result(self) -> QuantizationInfo:
        """The `QuantizationInfo` for all values so far. More batches may follow."""
        if self._seen is None:
            raise ValidationError("the observer has seen no values; call update first")
        extremes, counts = self._seen
        ends = extremes if counts is None else Distribution(extremes, counts).ends(self._choices)
        return self._choices.quantization(*self._choices.parameters_for(ends), self._axis, None)
