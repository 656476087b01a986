"""`QuantizationInfo`: the scales and zero points that turn codes into real values."""

from __future__ import annotations

import struct
from contextlib import suppress
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np
import numpy.typing as npt

from fastk.core.arrays import Array, as_array, is_lazy
from fastk.core.caching import cached_property
from fastk.core.data_type import DataType, TypeLike, element_type, quantized_type
from fastk.core.float_mode import in_ieee_mode
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError

_INTERNED: WeakValueDictionary[tuple[Any, ...], QuantizationInfo] = WeakValueDictionary()

_FLOAT32 = struct.Struct("f")


class QuantizationInfo:
    """`real = (code - zero_point) * scale`, for a whole tensor, along an axis, or in blocks.

    Per axis, the parameters are vectors as long as that axis. Per block they have the tensor's
    shape, with `ceil(length / block_size)` along `axis`. Scales are finite float32 values. Immutable.

    With `dtype`, a result that is given these parameters has codes of that type, unless its own `dtype` or
    `out` says otherwise. It changes no code's meaning, so equality leaves it out.

    >>> QuantizationInfo(0.5, 128)
    QuantizationInfo(scale=0.5, zero_point=128)
    """

    scale: Any
    zero_point: Any
    axis: int | None
    block_size: int | None
    code_type: DataType | None
    _key: tuple[Any, ...]

    @in_ieee_mode
    def __new__(
        cls,
        scale: npt.ArrayLike,
        zero_point: npt.ArrayLike = 0,
        axis: int | None = None,
        block_size: int | None = None,
        dtype: TypeLike | None = None,
    ) -> QuantizationInfo:
        codes = None if dtype is None else quantized_type(element_type(dtype), "dtype").plain
        is_per_tensor = type(scale) is float and type(zero_point) is int and axis is None and block_size is None
        if is_per_tensor and 1e-37 < scale < 1e38 and abs(zero_point) < 1 << 32:  # type: ignore[operator,arg-type]
            pair = _FLOAT32.unpack(_FLOAT32.pack(scale))[0], zero_point
            return _INTERNED.get((pair, codes)) or cls._interned(pair, pair, None, None, codes)
        scales, zero_points = _scales(scale), _zero_points(zero_point)
        if block_size is None:
            scales, zero_points = _without_kept_axes(scales, axis), _without_kept_axes(zero_points, axis)
        if scales.shape != zero_points.shape:
            if scales.ndim and zero_points.ndim:
                raise ValidationError(
                    f"zero_point has shape {zero_points.shape}; use one number or scale's {scales.shape}"
                )
            scales, zero_points = np.broadcast_arrays(scales, zero_points)
        axis, block_size = _granularity(scales.shape, axis, block_size)
        key: tuple[Any, ...]
        values: tuple[Any, ...]
        if axis is None:
            key = values = (float(scales.item()), int(zero_points.item()))
        else:
            key = (scales.tobytes(), zero_points.tobytes(), scales.shape, axis, block_size)
            # Views of bytes, which nothing can make writable.
            values = np.ndarray(scales.shape, np.float32, key[0]), np.ndarray(scales.shape, np.int64, key[1])
        return cls._interned(key, values, axis, block_size, codes)

    @classmethod
    def _interned(
        cls, key: Any, values: Any, axis: int | None, block_size: int | None, codes: DataType | None
    ) -> QuantizationInfo:
        self = super().__new__(cls)
        vars(self).update(
            scale=values[0], zero_point=values[1], axis=axis, block_size=block_size, code_type=codes, _key=key
        )
        # Plans are found by the identity of their arguments, so equal parameters share one object.
        return _INTERNED.setdefault((key, codes), self)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("QuantizationInfo is immutable")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantizationInfo) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizationInfo, (self.scale, self.zero_point, self.axis, self.block_size, self.code_type)

    def __repr__(self) -> str:
        scale, zero_point = (
            np.array2string(np.asarray(values), separator=", ", threshold=8, formatter={"all": str}).replace("\n", "")
            for values in (np.float32(self.scale), self.zero_point)
        )
        axis = "" if self.axis is None else f", axis={self.axis}"
        block = "" if self.block_size is None else f", block_size={self.block_size}"
        dtype = "" if self.code_type is None else f", dtype='{self.code_type}'"
        return f"QuantizationInfo(scale={scale}, zero_point={zero_point}{axis}{block}{dtype})"

    @cached_property
    def zero_point_range(self) -> tuple[int, int]:
        if self.axis is None:
            return self.zero_point, self.zero_point
        points = self.zero_point
        return (int(points.min()), int(points.max())) if points.size else (0, 0)

    @cached_property
    @in_ieee_mode
    def scale_range(self) -> tuple[float, float]:
        return (self.scale,) * 2 if self.axis is None else (self.scale.min(initial=1), self.scale.max(initial=1))

    @property
    def has_positive_scales(self) -> bool:
        """Whether codes are in the order of their values."""
        return bool(self.scale_range[0] > 0)

    def for_codes(self, data_type: DataType) -> QuantizationInfo:
        """These parameters, remembering no other type than that of the codes which they now describe."""
        if self.code_type is None or self.code_type is data_type.plain:
            return self
        return self._interned(self._key, (self.scale, self.zero_point), self.axis, self.block_size, data_type.plain)

    def fitted(self, shape: tuple[int, ...], data_type: DataType) -> QuantizationInfo:
        """These parameters with a non-negative axis, having checked that they suit such a tensor."""
        low, high = (0, 0) if data_type.symmetric else (data_type.min, data_type.max)
        for point in self.zero_point_range:
            if not low <= point <= high:
                raise ValidationError(f"zero_point {point} is outside [{low}, {high}] of {data_type.name}")
        if self.axis is None:
            return self.for_codes(data_type)
        if not -len(shape) <= self.axis < len(shape):
            raise ValidationError(f"quantization axis {self.axis} is out of range for shape {shape}")
        axis = self.axis % len(shape)
        needed: tuple[int, ...] = (shape[axis],)
        if self.block_size:
            needed = (*shape[:axis], -(-shape[axis] // self.block_size), *shape[axis + 1 :])
        if self.scale.shape != needed:
            raise ValidationError(
                f"scale has shape {self.scale.shape}, but a tensor of shape {shape} needs {needed} "
                f"for axis={self.axis}, block_size={self.block_size}"
            )
        if axis == self.axis:
            return self.for_codes(data_type)
        return QuantizationInfo(self.scale, self.zero_point, axis, self.block_size, self.code_type).for_codes(data_type)

    def aligned(self, values: Any, ndim: int) -> Any:
        """`scale` or `zero_point` with a tensor's `ndim` dimensions; a blocked axis counts blocks."""
        if self.axis is None or self.block_size:
            return values
        return values.reshape([len(values) if axis == self.axis % ndim else 1 for axis in range(ndim)])

    def expanded(self, values: Any, shape: tuple[int, ...]) -> Any:
        """`scale` or `zero_point` in a form that broadcasts against a tensor of `shape`."""
        if self.axis is not None and self.block_size:
            return values.take(np.arange(shape[self.axis]) // self.block_size, self.axis)
        return self.aligned(values, len(shape))


def _values(given: Any, argument: str) -> Array:
    """Parameters are copied and constant, so a tensor's gradient does not matter."""
    if is_lazy(given):
        return np.asarray(given)
    return as_array(given.detach() if hasattr(given, "detach") else given, argument)


def _without_kept_axes(values: Array, axis: Any) -> Array:
    """A vector for parameters such as (N, 1), which a reduction with `keepdims` gives."""
    if values.ndim < 2:
        return values
    along = None if axis is None else as_index(axis, "axis")
    length = values.shape[along] if along is not None and -values.ndim <= along < values.ndim else 1
    return values.reshape(-1) if values.size == length else values


def _scales(scale: Any) -> npt.NDArray[np.float32]:
    try:
        scales = given = _values(scale, "scale")
        if scales.dtype != np.float32:
            with np.errstate(over="ignore", under="ignore"):
                scales = given.astype(np.float32, casting="unsafe" if given.dtype.kind in "OV" else "same_kind")
    except (TypeError, ValueError, OverflowError):
        raise ValidationError(f"scale is {scale!r}; use a number or an array of them") from None
    # Unlike min and max, these have no slow start, and they too find NaN.
    for end in (scales.item(scales.argmin()), scales.item(scales.argmax())) if scales.size else ():
        if not abs(end) < np.inf:
            raise ValidationError(f"scale is {end} as float32; it must be finite")
    if scales is not given and np.count_nonzero(scales) < np.count_nonzero(given):
        raise ValidationError("scale is too small for float32, in which it would be 0; use a larger one")
    return scales


def _zero_points(zero_point: Any) -> npt.NDArray[np.int64]:
    with suppress(TypeError, ValueError):
        given = _values(zero_point, "zero_point")
        if given.dtype == np.int64:
            return given
        with np.errstate(invalid="ignore"):
            if given.dtype.kind in "biufV" and ((points := given.astype(np.int64)) == given).all():
                return points
    raise ValidationError(f"zero_point is {zero_point!r}; use an integer in the range of the codes")


def _granularity(shape: tuple[int, ...], axis: Any, block_size: Any) -> tuple[int | None, int | None]:
    axis = None if axis is None else as_index(axis, "axis")
    if block_size is not None:
        block_size = as_index(block_size, "block_size")
        if block_size < 1 or axis is None or not shape:
            raise ValidationError(
                f"block_size={block_size} with axis={axis} and a scale of shape {shape}: blocks need a "
                "positive size, an axis, and a scale for each block"
            )
        return axis, block_size
    if not shape or (axis is None and shape == (1,)):
        return None, None
    if axis is None or len(shape) > 1:
        raise ValidationError(
            f"scale has shape {shape}; use one number, a vector with axis=, or an array with block_size="
        )
    return axis, None
