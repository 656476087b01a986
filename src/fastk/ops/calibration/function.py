"""`calibrate`: quantization parameters from an array's values."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fastk.core.arrays import Array, adapter_for, is_lazy
from fastk.core.data_type import TypeLike
from fastk.core.float_mode import in_ieee_mode
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real, as_index
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor, as_tensor, codes_of
from fastk.kernels.order import checked_axes
from fastk.ops.calibration import search
from fastk.ops.calibration.distribution import Distribution
from fastk.ops.calibration.parameters import (
    DEFAULT_PERCENTILE,
    Choices,
    Method,
    computed,
    other_axes,
    range_of,
    row_parameters,
)
from fastk.ops.casts import cast
from fastk.ops.conversions import dequantize
from fastk.ops.sorting import topk
from fastk.ops.unary import abs

#: Longer rows are counted into a histogram once, instead of being searched or ordered.
_LONGEST_EXACT_ROW = 1 << 16

_known_choices: Callable[..., Choices] = lru_cache(maxsize=64)(Choices.of)


def calibrate(
    x: Any,
    dtype: TypeLike = np.uint8,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    symmetric: bool = False,
    method: Method | str = "minmax",
    percentile: Real = DEFAULT_PERCENTILE,
) -> QuantizationInfo:
    """Parameters with which the codes of `dtype` span the values of `x`, and zero exactly.

    There is one pair for the tensor, for each index of `axis`, or for each block along it. `symmetric`
    gives the middle code as zero point and leaves the lowest unused: [-127, 127] for int8. The method "percentile"
    clips the values beyond that percentile at either end, and "mse" searches for the range with the least squared
    error. Where all values are zero, the scale is 1. NaN and infinity are refused. The parameters remember `dtype`,
    and a result that is given them has it.

    >>> calibrate(np.float32([-1, 0.5, 2.984375]))
    QuantizationInfo(scale=0.015625, zero_point=64, dtype='uint8')
    """
    is_plain = isinstance(dtype, type) and type(method) is str and percentile is DEFAULT_PERCENTILE
    choices = (_known_choices if is_plain else Choices.of)(dtype, bool(symmetric), method, percentile)
    is_dask = type(x) is not np.ndarray and is_lazy(codes_of(x))
    if type(x) is not np.ndarray and not is_dask:
        x = as_tensor(x, "x")
    if axis is not None:
        (axis,) = checked_axes((as_index(axis, "axis"),), x.shape)
    others = other_axes(x.ndim, axis)
    if block_size is not None:
        if axis is None or (block_size := as_index(block_size, "block_size")) < 1:
            raise ValidationError(
                f"block_size is {block_size} with axis={axis}; blocks need a positive size and an axis"
            )
        x, others = _ends_of_blocks(choices, dequantize(x) if isinstance(x, QTensor) else x, axis, block_size), (0,)
    elif choices.method is not Method.MINMAX or not x.size or is_dask:
        x, others = _ends(choices, x, others), (0,)
    scale, zero_point = row_parameters.call(x, None, None, others, choices.codes, choices.symmetric)
    return choices.quantization(scale, zero_point, axis, block_size)


@in_ieee_mode
def _ends(choices: Choices, x: Any, axes: tuple[int, ...] | None) -> Array:
    """The low ends of the rows' ranges, and then the high ones."""
    ends, axes = range_of(x, axes), tuple(range(x.ndim)) if axes is None else axes
    length, kept = math.prod([x.shape[axis] for axis in axes]), [axis for axis in range(x.ndim) if axis not in axes]
    if choices.method is Method.MINMAX or not x.size:
        return ends
    choices.check(ends, "x")
    if choices.method is Method.PERCENTILE and not choices.clipped(length):
        return ends
    errors = partial(search.squared_errors, x, axes)
    if length > _LONGEST_EXACT_ROW and len(kept) < 2:
        found = Distribution.of(x, kept[0] if kept else None, ends).ends(choices)
        # A histogram cannot see that values lie on the codes' own grid, as pixels do.
        return search.best_of(choices, np.stack([ends, found], 1), errors) if choices.method is Method.MSE else found
    if choices.method is Method.MSE:
        return search.least_error(choices, ends, errors)
    rows = cast(x, np.float32).transpose(*kept, *axes).reshape(-1, length)
    rows, count = abs(rows) if choices.symmetric else rows, choices.clipped(length) + 1
    limits = computed(*[topk(rows, count, largest=each)[0][:, -1] for each in (choices.symmetric, True)])
    return np.stack(limits).astype(np.float64).reshape(ends.shape)


def _ends_of_blocks(choices: Choices, x: Any, axis: int, size: int) -> Array:
    if is_lazy(codes := codes_of(x)):
        return adapter_for(codes).ranges_by_chunk(partial(_ends_of_blocks, choices), x, axis, size)  # type: ignore[no-any-return]
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    whole, ranges = length // size * size, []
    for start, stop in (0, whole), (whole, length):
        if stop > start or not length:
            count = -(-(stop - start) // size)
            part = x[(slice(None),) * axis + (slice(start, stop),)]
            blocks = part.reshape(*before, count, min(size, stop - start), *after)
            ranges.append(_ends(choices, blocks, (axis + 1,)))
    return np.concatenate(ranges, axis + 1)
