"""`calibrate`: quantization parameters from an array's range."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastk.core.arrays import Array, is_lazy
from fastk.core.data_type import DataType, TypeLike, element_type, quantized_type
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.core.tensors import CodedTensor, QTensor, as_tensor
from fastk.kernels.order import checked_axes
from fastk.ops.arithmetic import maximum, minimum
from fastk.ops.conversions import cast, dequantize
from fastk.ops.fusion import fuse
from fastk.ops.order import minmax
from fastk.ops.selections import where

_SMALLEST_SCALE = 2.0**-126


def calibrate(
    x: Any,
    dtype: TypeLike = np.uint8,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    symmetric: bool = False,
) -> QuantizationInfo:
    """Parameters with which the codes of `dtype` span the values of `x`, and zero exactly.

    There is one pair for the tensor, for each index of `axis`, or for each block along it. `symmetric`
    gives the middle code as zero point and leaves the lowest unused: [-127, 127] for int8. Where all
    values are zero, the scale is 1. NaN and infinity are refused. The parameters remember `dtype`, and a
    result that is given them has it.

    >>> calibrate(np.float32([-1, 0.5, 2.984375]))
    QuantizationInfo(scale=0.015625, zero_point=64, dtype='uint8')
    """
    codes = DataType.QASYMM8 if dtype is np.uint8 else quantized_type(element_type(dtype), "dtype")
    if type(x) is not np.ndarray and not is_lazy(x.data if isinstance(x, CodedTensor) else x):
        x = as_tensor(x, "x")
    if axis is not None:
        axes = checked_axes((as_index(axis, "axis"),), x.shape)
        axis = axes[0]
    if block_size is not None and (axis is None or as_index(block_size, "block_size") < 1):
        raise ValidationError(f"block_size is {block_size} with axis={axis}; blocks need a positive size and an axis")
    if axis is None:
        low, high = _range(x, None)
    elif block_size is None:
        low, high = _range(x, tuple([other for other in range(x.ndim) if other != axis]))
    else:
        low, high = _block_ranges(dequantize(x) if isinstance(x, QTensor) else x, axis, int(block_size))
    scale, zero_point = _parameters_of_range(codes, bool(symmetric))(np.asarray(low), np.asarray(high))
    try:
        if axis is None:
            return QuantizationInfo(float(scale), int(zero_point), dtype=codes)
        return QuantizationInfo(scale, zero_point, axis, block_size, codes)
    except ValidationError:
        raise ValidationError(
            "x has NaN, infinity or a range beyond float32 scales; clamp or replace those values first"
        ) from None


def _range(x: Any, axes: tuple[int, ...] | None) -> Any:
    """The least and the greatest values, as plain arrays in memory."""
    if not x.size:
        return np.zeros((2, *[n for axis, n in enumerate(x.shape) if axes is not None and axis not in axes]))
    ends = minmax(x, axes)
    return ends if type(ends[0]) is np.ndarray else np.asarray(np.stack([cast(end, np.float64) for end in ends]))


def _block_ranges(x: Any, axis: int, size: int) -> Array:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    whole, ranges = length // size * size, []
    for start, stop in (0, whole), (whole, length):
        if stop > start or not length:
            count = -(-(stop - start) // size)
            blocks = x[(slice(None),) * axis + (slice(start, stop),)].reshape(
                *before, count, min(size, stop - start), *after
            )
            ranges.append(_range(blocks, (axis + 1,)))
    return np.concatenate(ranges, axis + 1)


def _scale(span: Any) -> Any:
    return cast(where(span == 0, 1, maximum(span, _SMALLEST_SCALE)), np.float32)


@cache
def _parameters_of_range(codes: DataType, symmetric: bool) -> Callable[[Any, Any], tuple[Any, Any]]:
    lowest, highest = codes.min, codes.max
    middle, steps = (lowest + highest + 1) // 2, highest - lowest

    @fuse
    def centred(low: Any, high: Any) -> Any:
        return _scale(maximum(cast(high, np.float64), -cast(low, np.float64)) / (highest - middle))

    @fuse
    def spanning(low: Any, high: Any) -> Any:
        low, high = minimum(cast(low, np.float64), 0), maximum(cast(high, np.float64), 0)
        scale = _scale(high / steps - low / steps)
        return scale, minimum(cast(-low / scale, np.int64) + lowest, highest)

    return (lambda low, high: (centred(low, high), middle)) if symmetric or codes.symmetric else spanning
