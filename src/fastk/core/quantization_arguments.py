"""Reading and checking the scales, zero points, axis and block size that a user gives to `QuantizationInfo`."""

from contextlib import suppress
from typing import Any

import numpy as np
import numpy.typing as npt

from fastk.core.arrays import Array, as_array, detached, is_lazy
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError


def read_parameters(
    scale: Any, zero_point: Any, axis: Any, block_size: Any
) -> tuple[Array, Array, int | None, int | None]:
    """float32 scales and int64 zero points of one shape, their axis and their block size. Per tensor, no axis."""
    scales, zero_points = _scales(scale), _zero_points(zero_point)
    axis = None if axis is None else as_index(axis, "axis")
    block_size = None if block_size is None else as_index(block_size, "block_size")
    if block_size is None:
        scales, zero_points = _without_kept_axes(scales, axis), _without_kept_axes(zero_points, axis)
    if scales.shape != zero_points.shape:
        if scales.ndim and zero_points.ndim:
            raise ValidationError(f"zero_point has shape {zero_points.shape}; use one number or scale's {scales.shape}")
        scales, zero_points = np.broadcast_arrays(scales, zero_points)
    return scales, zero_points, _checked_axis(scales.shape, axis, block_size), block_size


def needs_gradient(value: object) -> bool:
    return getattr(value, "requires_grad", False) is True


def _as_array(given: Any, argument: str) -> Array:
    return np.asarray(given) if is_lazy(given) else as_array(detached(given), argument, writable=False)


def _scales(scale: Any) -> npt.NDArray[np.float32]:
    try:
        scales = given = _as_array(scale, "scale")
        if scales.dtype != np.float32:
            # Objects such as `Fraction`s, and the types of ml_dtypes, are not of float32's kind to NumPy.
            with np.errstate(over="ignore", under="ignore"):
                scales = given.astype(np.float32, casting="unsafe" if given.dtype.kind in "OV" else "same_kind")
    except (TypeError, ValueError, OverflowError):
        raise ValidationError(f"scale is {scale!r}; use a number or an array of them") from None
    if scales is not given and np.count_nonzero(scales) < np.count_nonzero(given):
        raise ValidationError("scale is too small for float32, in which it would be 0; use a larger one")
    return scales


def _zero_points(zero_point: Any) -> npt.NDArray[np.int64]:
    """Any type will do, as long as the values are whole. Those that are being learned are rounded."""
    with suppress(TypeError, ValueError):
        given = _as_array(zero_point.round() if needs_gradient(zero_point) else zero_point, "zero_point")
        if given.dtype == np.int64:
            return given
        with np.errstate(invalid="ignore"):
            if given.dtype.kind in "biufV" and ((points := given.astype(np.int64)) == given).all():
                return points
    raise ValidationError(f"zero_point is {zero_point!r}; use an integer in the range of the codes")


def _without_kept_axes(values: Array, axis: int | None) -> Array:
    """A vector in place of parameters of a shape such as (N, 1), which a reduction with `keepdims` gives."""
    if values.ndim < 2:
        return values
    length = values.shape[axis] if axis is not None and -values.ndim <= axis < values.ndim else 1
    return values.reshape(-1) if values.size == length else values


def _checked_axis(shape: tuple[int, ...], axis: int | None, block_size: int | None) -> int | None:
    """The axis of parameters of this shape, or `None` if they are one pair for the whole tensor."""
    if block_size is not None:
        if block_size < 1 or axis is None or not shape:
            raise ValidationError(
                f"block_size={block_size} with axis={axis} and a scale of shape {shape}: blocks need a "
                "positive size, an axis, and a scale for each block"
            )
        return axis
    if not shape or (axis is None and shape == (1,)):
        return None
    if axis is None or len(shape) > 1:
        raise ValidationError(
            f"scale has shape {shape}; use one number, a vector with axis=, or an array with block_size="
        )
    return axis
