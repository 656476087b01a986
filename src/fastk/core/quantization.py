"""`QuantizationInfo`: the scales and zero points that turn codes into real values."""

from __future__ import annotations

import itertools
import struct
from functools import cache, lru_cache
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import numpy as np
import numpy.typing as npt

from fastk.core.arrays import Array
from fastk.core.data_type import DataType, TypeLike, element_type, quantized_type
from fastk.core.quantization_arguments import needs_gradient, read_parameters
from fastk.core.scalars import ValueNeededError
from fastk.core.status import ValidationError
from fastk.system.float_mode import in_ieee_mode, is_ieee_mode

_FLOAT32, _WORDS = struct.Struct("f"), struct.Struct("qdd")
#: The per-axis and blocked parameters that are in use, by their contents.
_INTERNED: WeakValueDictionary[tuple[Any, ...], QuantizationInfo] = WeakValueDictionary()
_serials = itertools.count(1)


#: Scales between these two are modest.
LEAST_MODEST_SCALE, MOST_MODEST_SCALE = 2.0**-60, 2.0**60
#: The bits in the magnitude of each type of codes. A zero point's are rounded up to these, so that there are few forms.
_CODE_BITS = 0, 1, 2, 3, 4, 7, 8, 15, 16, 31, 32, 64
_ROUNDED_UP = [next(bits for bits in _CODE_BITS if bits >= length) for length in range(65)]
_numbers = itertools.count(1)


class Form(NamedTuple):
    """What is known of a quantization apart from its values. One plan serves all quantizations of one form."""

    axis: int | None
    block_size: int | None
    #: The dimensions of the array of scales.
    ndim: int
    code_type: DataType | None
    #: Only with positive scales are codes in the order of their values.
    has_positive_scales: bool
    #: Whether the scales are positive, and far from overflow and underflow.
    has_modest_scales: bool
    has_one_zero_point: bool
    #: The zero points lie in `[-2**negative_bits, 2**positive_bits)`. `negative_bits` is -1 if none is negative.
    negative_bits: int
    positive_bits: int

    @property
    def is_symmetric(self) -> bool:
        """Whether every zero point is 0."""
        return (self.negative_bits, self.positive_bits) == (-1, 0)


@cache
def numbered_form(*fields: Any) -> tuple[int, Form]:
    """The number by which the native entry knows the form with these fields, and that form."""
    return next(_numbers), Form(*fields)


def zero_point_bits(low: int, high: int) -> tuple[int, int]:
    """The `negative_bits` and `positive_bits` of zero points from `low` to `high`."""
    negative_bits = _ROUNDED_UP[(~low).bit_length()] if low < 0 else -1
    positive_bits = _ROUNDED_UP[high.bit_length()] if high > 0 else 0
    return negative_bits, positive_bits


@lru_cache(maxsize=1024)
def per_tensor_form(codes: DataType | None, is_positive: bool, is_modest: bool, zero_point: int) -> tuple[int, Form]:
    return numbered_form(None, None, 0, codes, is_positive, is_modest, True, *zero_point_bits(zero_point, zero_point))


class QuantizationInfo:
    """`real = (code - zero_point) * scale`, for a whole tensor, along an axis, or in blocks. It is immutable.

    Per tensor, `scale` and `zero_point` are numbers. With `axis`, they are vectors as long as that axis. With
    `block_size` too, they have the tensor's shape, but `ceil(length / block_size)` along `axis`. Either may always
    be one number if the other is an array. Scales are finite, and are rounded to float32.

    With `dtype`, a result that is given these parameters has codes of that type, unless its own `dtype` or `out`
    says otherwise. It changes no code's meaning, so equality leaves it out.

    A torch tensor that needs a gradient is copied too, and gets its gradient from `fake_quantize`. Such a zero point
    is rounded to a whole number.

    >>> QuantizationInfo(0.5, 128)
    QuantizationInfo(scale=0.5, zero_point=128)
    """

    __slots__ = ("__weakref__", "_state", "_twin", "arrays", "words")
    #: Three words for the native entry: the number of the form, the scale, and the least zero point. Where there are
    #: many scales, a serial number that identifies the arrays takes the place of the scale.
    words: bytes
    #: For the native entry, the float32 scales and the int32 zero points. Per tensor it is empty.
    arrays: tuple[Array, ...]
    #: The form, the scale, the zero point, the arrays' contents, which equality compares, and `learned`.
    #: One slot is quick to set.
    _state: tuple[Form, Any, Any, Any, Any]
    #: The last result of `for_codes`, if it has given one. A tensor's `quantization` asks for it on every use.
    _twin: QuantizationInfo

    def __new__(
        cls,
        scale: npt.ArrayLike,
        zero_point: npt.ArrayLike = 0,
        axis: int | None = None,
        block_size: int | None = None,
        dtype: TypeLike | None = None,
    ) -> QuantizationInfo:
        codes = None if dtype is None else quantized_type(element_type(dtype), "dtype").plain
        # Parameters may be made anew for every call, so two ordinary numbers skip the slow checks on arrays.
        if type(scale) is float and type(zero_point) is int and axis is None and block_size is None:
            is_ordinary = 1e-37 < scale < 1e38 and abs(zero_point) < 1 << 32
            if is_ordinary and is_ieee_mode():
                return cls.per_tensor(_FLOAT32.unpack(_FLOAT32.pack(scale))[0], zero_point, codes)
        return cls._checked(scale, zero_point, axis, block_size, codes)

    @classmethod
    @in_ieee_mode
    def _checked(
        cls, scale: Any, zero_point: Any, axis: Any, block_size: Any, codes: DataType | None
    ) -> QuantizationInfo:
        scales, zero_points, axis, block_size = read_parameters(scale, zero_point, axis, block_size)
        if axis is None:
            made = cls.per_tensor(scales.item(), zero_points.item(), codes)
        else:
            made = cls.per_axis(scales, zero_points, axis, block_size, codes)
        if needs_gradient(scale) or needs_gradient(zero_point):
            return cls._made(made.words, made.arrays, (*made._state[:4], (scale, zero_point)))
        return made

    @classmethod
    def per_tensor(cls, scale: float, zero_point: int, codes: DataType | None) -> QuantizationInfo:
        """The constructor for a scale that is a float32 already."""
        is_modest = LEAST_MODEST_SCALE <= scale <= MOST_MODEST_SCALE
        if not is_modest:
            _check_finite(scale)
        number, form = per_tensor_form(codes, scale > 0, is_modest, zero_point)
        return cls._made(_WORDS.pack(number, scale, zero_point), (), (form, scale, zero_point, None, None))

    @classmethod
    def per_axis(
        cls, scales: Array, zero_points: Array, axis: int, block_size: int | None, codes: DataType | None
    ) -> QuantizationInfo:
        """The constructor for float32 and int64 arrays of one shape. Equal arguments give the same object."""
        contents = scale_bytes, zero_point_bytes, shape = scales.tobytes(), zero_points.tobytes(), scales.shape
        key = contents, axis, block_size, codes
        if known := _INTERNED.get(key):
            return known
        # These are views of bytes, so nothing can make them writable.
        scales, zero_points = np.ndarray(shape, np.float32, scale_bytes), np.ndarray(shape, np.int64, zero_point_bytes)
        (least, most), (low, high) = _ends(scales, 1), _ends(zero_points, 0)
        _check_finite(least)
        _check_finite(most)
        is_modest, has_one_zero_point = least >= LEAST_MODEST_SCALE and most <= MOST_MODEST_SCALE, low == high
        number, form = numbered_form(
            axis, block_size, scales.ndim, codes, least > 0, is_modest, has_one_zero_point, *zero_point_bits(low, high)
        )
        # A single zero point is read from `words`, so any array can fill the second place.
        arrays = scales, scales if has_one_zero_point else zero_points.astype(np.int32)
        made = cls._made(_WORDS.pack(number, next(_serials), low), arrays, (form, scales, zero_points, contents, None))
        return _INTERNED.setdefault(key, made)

    @classmethod
    def _made(cls, words: bytes, arrays: tuple[Array, ...], state: tuple[Form, Any, Any, Any, Any]) -> QuantizationInfo:
        self = object.__new__(cls)
        _set_words(self, words)
        _set_arrays(self, arrays)
        _set_state(self, state)
        return self

    def _with_form(self, **fields: Any) -> QuantizationInfo:
        """The same values, with these fields of the form replaced."""
        number, form = numbered_form(*self.form._replace(**fields))
        return self._made(_WORDS.pack(number, *self.values), self.arrays, (form, *self._state[1:4], None))

    def along(self, axis: int) -> QuantizationInfo:
        """The same values along another axis."""
        return self if axis == self.axis else self._with_form(axis=axis)

    @property
    def form(self) -> Form:
        return self._state[0]

    @property
    def scale(self) -> Any:
        """A float per tensor, and otherwise a read-only float32 array."""
        return self._state[1]

    @property
    def zero_point(self) -> Any:
        """An int per tensor, and otherwise a read-only int64 array with the shape of `scale`."""
        return self._state[2]

    @property
    def axis(self) -> int | None:
        """The axis along which the parameters vary, or `None` per tensor."""
        return self._state[0].axis

    @property
    def block_size(self) -> int | None:
        """How many neighbours along `axis` share their parameters, or `None` without blocks."""
        return self._state[0].block_size

    @property
    def code_type(self) -> DataType | None:
        """The type that was given as `dtype`, that of the tensor whose parameters these are, or `None`."""
        return self._state[0].code_type

    @property
    def learned(self) -> tuple[Any, Any] | None:
        """The scale and the zero point as they were given, if either is a torch tensor that needs a gradient."""
        return self._state[4]  # type: ignore[no-any-return]

    @property
    def values(self) -> tuple[float, ...]:
        """The last two `words`."""
        return _WORDS.unpack(self.words)[1:]

    @property
    def position(self) -> int | None:
        """For a `VariableQuantization`, the position of the argument that it stands for."""
        return None

    def as_variable(self, position: int) -> QuantizationInfo:
        return VariableQuantization._made(self.words, self.arrays, (self.form, position, None, position, None))

    def _key(self) -> tuple[Any, ...]:
        form, scale, zero_point, contents, _ = self._state
        return (scale, zero_point) if contents is None else (contents, form.axis, form.block_size)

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
        """The least and the greatest magnitude of the scales."""
        return _ends(abs(np.float32(self.scale)), 1)

    def for_codes(self, code_type: DataType | None) -> QuantizationInfo:
        """These parameters with this `code_type`."""
        if self._state[0].code_type is code_type and not self._state[4]:
            return self
        twin: QuantizationInfo | None = getattr(self, "_twin", None)
        if twin is None or twin._state[0].code_type is not code_type:
            _set_twin(self, twin := self._with_form(code_type=code_type))
        return twin

    def fitted(self, shape: tuple[int, ...], data_type: DataType) -> QuantizationInfo:
        """These parameters with a non-negative axis, having checked that they suit such a tensor."""
        form = self._state[0]
        low, high = (0, 0) if data_type.symmetric else (data_type.min, data_type.max)
        is_too_low = form.negative_bits >= 0 and -1 << form.negative_bits < low
        if is_too_low or (1 << form.positive_bits) - 1 > high:
            point = next(each for each in _ends(np.asarray(self.zero_point), 0) if not low <= each <= high)
            raise ValidationError(f"zero_point {point} is outside [{low}, {high}] of {data_type.name}")
        return self.for_shape(shape)

    def for_shape(self, shape: tuple[int, ...]) -> QuantizationInfo:
        """These parameters with a non-negative axis, having checked that their shape suits `shape`."""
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
        return self.along(axis)

    def expanded(self, values: Any, shape: tuple[int, ...]) -> Any:
        """`values`, which is `scale` or `zero_point`, in a shape that broadcasts against a tensor of `shape`."""
        if self.axis is None:
            return values
        if self.block_size:
            return values.take(np.arange(shape[self.axis]) // self.block_size, self.axis)
        return values.reshape([len(values) if axis == self.axis % len(shape) else 1 for axis in range(len(shape))])


# The slots' own setters get past `__setattr__`, and are faster than `object.__setattr__`.
_set_words, _set_arrays, _set_state, _set_twin = (
    vars(QuantizationInfo)[name].__set__ for name in ("words", "arrays", "_state", "_twin")
)


class VariableQuantization(QuantizationInfo):
    """While a plan is made, stands for any parameters of this form that a call has at `position`."""

    __slots__ = ()

    @property
    def position(self) -> int:
        return self._state[1]  # type: ignore[no-any-return]

    @property
    def scale(self) -> NoReturn:
        raise ValueNeededError(self.position)

    zero_point = scale


def _ends(values: Any, default: Any) -> tuple[Any, Any]:
    """The least and the greatest value, or `default` if there are none. Both are NaN if any value is.

    On short arrays `argmin` and `argmax` are much faster than `min` and `max`.
    """
    return (values.item(values.argmin()), values.item(values.argmax())) if values.size else (default, default)


def _check_finite(scale: float) -> None:
    if not abs(scale) < np.inf:
        raise ValidationError(f"scale is {scale} as float32; it must be finite")
