"""`QuantizationInfo`: the scales and zero points that turn codes into real values."""

from __future__ import annotations

import itertools
import struct
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import numpy as np
import numpy.typing as npt

from fastk.core.arrays import Array, as_array, is_lazy
from fastk.core.data_type import DataType, TypeLike, element_type, quantized_type
from fastk.core.float_mode import in_ieee_mode, is_ieee_mode
from fastk.core.scalars import ValueNeededError, as_index
from fastk.core.status import ValidationError

_FLOAT32, _WORDS = struct.Struct("f"), struct.Struct("qdd")
_TINY, _MODEST = 2.0**-60, 2.0**60
#: For the bit length of a zero point, the next one at which some type of codes ends.
_CODE_BITS = [
    next((bits for bits in (0, 1, 2, 3, 4, 7, 8, 15, 16, 31, 32) if bits >= length), 64) for length in range(65)
]
_INTERNED: WeakValueDictionary[tuple[Any, ...], QuantizationInfo] = WeakValueDictionary()
_serials = itertools.count(1)


class Form(NamedTuple):
    """All that a plan for any values may assume about them."""

    axis: int | None
    block_size: int | None
    #: The dimensions of the array of scales.
    ndim: int
    code_type: DataType | None
    #: Whether codes are in the order of their values.
    has_positive_scales: bool
    #: Whether the scales are positive, and far from overflow and underflow.
    has_modest_scales: bool
    has_one_zero_point: bool
    #: The zero points lie in `[-2**negative_bits, 2**positive_bits)`. With -1, none is negative.
    negative_bits: int
    positive_bits: int

    @property
    def is_symmetric(self) -> bool:
        return (self.negative_bits, self.positive_bits) == (-1, 0)


@cache
def _numbered(*fields: Any) -> tuple[int, Form]:
    return next(_serials), Form(*fields)


def _bits_of(low: int, high: int) -> tuple[int, int]:
    return _CODE_BITS[(~low).bit_length()] if low < 0 else -1, _CODE_BITS[high.bit_length()] if high > 0 else 0


@lru_cache(maxsize=1024)
def _per_tensor_form(codes: DataType | None, is_positive: bool, is_modest: bool, zero_point: int) -> tuple[int, Form]:
    return _numbered(None, None, 0, codes, is_positive, is_modest, True, *_bits_of(zero_point, zero_point))


class QuantizationInfo:
    """`real = (code - zero_point) * scale`, for a whole tensor, along an axis, or in blocks.

    Per axis, the parameters are vectors as long as that axis. Per block they have the tensor's
    shape, with `ceil(length / block_size)` along `axis`. Scales are finite float32 values. Immutable.

    With `dtype`, a result that is given these parameters has codes of that type, unless its own `dtype` or
    `out` says otherwise. It changes no code's meaning, so equality leaves it out.

    >>> QuantizationInfo(0.5, 128)
    QuantizationInfo(scale=0.5, zero_point=128)
    """

    __slots__ = ("__weakref__", "_state", "arrays", "words")
    #: For the native entry: the form's number, the scale or a serial number of the arrays, and the least zero point.
    words: bytes
    #: For the native entry, unless the parameters are per tensor: the scales and the zero points, in 32 bits.
    arrays: tuple[Array, ...]
    #: The form, the scale, the zero point, and what equality compares.
    _state: tuple[Form, Any, Any, Any]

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
        if is_per_tensor and 1e-37 < scale < 1e38 and abs(zero_point) < 1 << 32 and is_ieee_mode():  # type: ignore[operator,arg-type]
            return cls.per_tensor(_FLOAT32.unpack(_FLOAT32.pack(scale))[0], zero_point, codes)  # type: ignore[arg-type]
        return cls._checked(scale, zero_point, axis, block_size, codes)

    @classmethod
    @in_ieee_mode
    def _checked(
        cls, scale: Any, zero_point: Any, axis: Any, block_size: Any, codes: DataType | None
    ) -> QuantizationInfo:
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
        if axis is None:
            return cls.per_tensor(scales.item(), zero_points.item(), codes)
        return cls.per_axis(scales, zero_points, axis, block_size, codes)

    @classmethod
    def per_tensor(cls, scale: float, zero_point: int, codes: DataType | None) -> QuantizationInfo:
        """The constructor for a scale that is a float32 already."""
        if not (is_modest := _TINY <= scale <= _MODEST):
            _check_finite(scale)
        number, form = _per_tensor_form(codes, scale > 0, is_modest, zero_point)
        return cls._made(_WORDS.pack(number, scale, zero_point), (), (form, scale, zero_point, None))  # type: ignore[no-any-return]

    @classmethod
    def per_axis(
        cls, scales: Array, zero_points: Array, axis: int, block_size: int | None, codes: DataType | None
    ) -> QuantizationInfo:
        """The constructor for float32 and int64 arrays of one shape. Equal parameters share their serial number."""
        key = scales.tobytes(), zero_points.tobytes(), scales.shape
        if known := _INTERNED.get((key, axis, block_size, codes)):
            return known
        # Views of bytes, which nothing can make writable.
        scales, zero_points = np.ndarray(key[2], np.float32, key[0]), np.ndarray(key[2], np.int64, key[1])
        (least, most), (low, high) = _ends(scales, 1), _ends(zero_points, 0)
        _check_finite(least)
        _check_finite(most)
        is_modest = least >= _TINY and most <= _MODEST
        number, form = _numbered(
            axis, block_size, scales.ndim, codes, least > 0, is_modest, low == high, *_bits_of(low, high)
        )
        arrays = scales, scales if low == high else zero_points.astype(np.int32)
        made = cls._made(_WORDS.pack(number, next(_serials), low), arrays, (form, scales, zero_points, key))
        return _INTERNED.setdefault((key, axis, block_size, codes), made)

    @classmethod
    def _made(cls, words: bytes, arrays: tuple[Array, ...], state: tuple[Form, Any, Any, Any]) -> Any:
        self = object.__new__(cls)
        _set_words(self, words)
        _set_arrays(self, arrays)
        _set_state(self, state)
        return self

    def _reformed(self, **fields: Any) -> QuantizationInfo:
        number, form = _numbered(*self.form._replace(**fields))
        return self._made(_WORDS.pack(number, *self.values), self.arrays, (form, *self._state[1:]))  # type: ignore[no-any-return]

    @property
    def form(self) -> Form:
        return self._state[0]

    @property
    def scale(self) -> Any:
        return self._state[1]

    @property
    def zero_point(self) -> Any:
        return self._state[2]

    @property
    def axis(self) -> int | None:
        return self._state[0].axis

    @property
    def block_size(self) -> int | None:
        return self._state[0].block_size

    @property
    def code_type(self) -> DataType | None:
        return self._state[0].code_type

    @property
    def values(self) -> tuple[float, ...]:
        """The last two `words`."""
        return _WORDS.unpack(self.words)[1:]

    @property
    def position(self) -> int | None:
        """For a `VariableQuantization`, that of the argument which it stands for."""
        return None

    def as_variable(self, position: int) -> QuantizationInfo:
        return VariableQuantization._made(self.words, self.arrays, (self.form, position, None, position))  # type: ignore[no-any-return]

    def _key(self) -> tuple[Any, ...]:
        form, scale, zero_point, key = self._state
        return (scale, zero_point) if key is None else (key, form.axis, form.block_size)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("QuantizationInfo is immutable")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantizationInfo) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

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

    @in_ieee_mode
    def magnitude_range(self) -> tuple[float, float]:
        return _ends(abs(np.float32(self.scale)), 1)

    def for_codes(self, data_type: DataType) -> QuantizationInfo:
        """These parameters, remembering no other type than that of the codes which they now describe."""
        if self.code_type is None or self.code_type is data_type.plain:
            return self
        if self.position is not None:  # A result could not take the argument itself.
            raise ValueNeededError(self.position)
        return self._reformed(code_type=data_type.plain)

    def fitted(self, shape: tuple[int, ...], data_type: DataType) -> QuantizationInfo:
        """These parameters with a non-negative axis, having checked that they suit such a tensor."""
        form, (low, high) = self._state[0], (0, 0) if data_type.symmetric else (data_type.min, data_type.max)
        if (form.negative_bits >= 0 and -1 << form.negative_bits < low) or (1 << form.positive_bits) - 1 > high:
            point = next(each for each in _ends(np.asarray(self.zero_point), 0) if not low <= each <= high)
            raise ValidationError(f"zero_point {point} is outside [{low}, {high}] of {data_type.name}")
        return self.for_shape(shape).for_codes(data_type)

    def for_shape(self, shape: tuple[int, ...]) -> QuantizationInfo:
        if (form := self._state[0]).axis is None:
            return self
        if not -len(shape) <= form.axis < len(shape):
            raise ValidationError(f"quantization axis {form.axis} is out of range for shape {shape}")
        axis = form.axis % len(shape)
        needed: tuple[int, ...] = (shape[axis],)
        if form.block_size:
            needed = (*shape[:axis], -(-shape[axis] // form.block_size), *shape[axis + 1 :])
        if self.arrays[0].shape != needed:
            raise ValidationError(
                f"scale has shape {self.arrays[0].shape}, but a tensor of shape {shape} needs {needed} "
                f"for axis={form.axis}, block_size={form.block_size}"
            )
        return self if axis == form.axis else self._reformed(axis=axis)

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


_set_words, _set_arrays, _set_state = (vars(QuantizationInfo)[name].__set__ for name in ("words", "arrays", "_state"))


class VariableQuantization(QuantizationInfo):
    """Stands for whatever parameters of this form a call has at `position`."""

    __slots__ = ()

    @property
    def position(self) -> int:
        return self._state[1]  # type: ignore[no-any-return]

    @property
    def scale(self) -> NoReturn:
        raise ValueNeededError(self.position)

    zero_point = scale


def _ends(values: Any, default: Any) -> tuple[Any, Any]:
    """Unlike min and max, these have no slow start, and they too find NaN."""
    return (values.item(values.argmin()), values.item(values.argmax())) if values.size else (default, default)


def _check_finite(scale: float) -> None:
    if not abs(scale) < np.inf:
        raise ValidationError(f"scale is {scale} as float32; it must be finite")


def _values(given: Any, argument: str) -> Array:
    """Parameters are copied and constant, so a tensor's gradient does not matter."""
    if is_lazy(given):
        return np.asarray(given)
    return as_array(given.detach() if hasattr(given, "detach") else given, argument, writable=False)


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
