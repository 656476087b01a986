"""`calibrate`: quantization parameters from an array's range."""

from typing import Any

import numpy as np

from fastk.core.arrays import Array, is_lazy
from fastk.core.data_type import DataType, TypeLike, element_type, quantized_type
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.core.tensors import CodedTensor, QTensor, as_tensor
from fastk.kernels.order import checked_axes
from fastk.ops.conversions import cast, dequantize
from fastk.ops.order import minmax

_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-126, float(np.finfo(np.float32).max)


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
    values are zero, the scale is 1. NaN and infinity are refused.

    >>> calibrate(np.float32([-1, 0.5, 2.984375]))
    QuantizationInfo(scale=0.015625, zero_point=64)
    """
    codes = quantized_type(element_type(dtype), "dtype")
    if not is_lazy(x.data if isinstance(x, CodedTensor) else x):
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
    return QuantizationInfo(*_parameters(low, high, codes, bool(symmetric) or codes.symmetric), axis, block_size)


def _range(x: Any, axes: tuple[int, ...] | None) -> Array:
    """The least and the greatest values as float64, stacked."""
    if not x.size:
        return np.zeros((2, *[n for axis, n in enumerate(x.shape) if axes is not None and axis not in axes]))
    low, high = minmax(x, axes)
    if type(low) is not np.ndarray or low.dtype.kind not in "fiu":
        return np.asarray(np.stack([cast(low, np.float64), cast(high, np.float64)]))
    return np.array([low, high], np.float64)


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


def _parameters(low: Array, high: Array, codes: DataType, symmetric: bool) -> tuple[Any, Any]:
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    middle = (codes.min + codes.max + 1) // 2
    steps = codes.max - (middle if symmetric else codes.min)
    span = np.maximum(high, -low) / steps if symmetric else high / steps - low / steps
    if not (span <= _LARGEST_SCALE).all():
        raise ValidationError(
            "x has NaN, infinity or a range beyond float32 scales; clamp or replace those values first"
        )
    scale = np.where(span > 0, np.maximum(span, _SMALLEST_SCALE), 1).astype(np.float32)
    if symmetric:
        return scale, middle
    return scale, np.minimum(np.rint(low / -scale) + codes.min, codes.max).astype(np.int64)
