"""Arrays whose elements need a description to mean anything: `QTensor` and `CustomTensor`."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from fastk.core import quantized_views
from fastk.core.arrays import Array, adapter_for, as_array, is_lazy
from fastk.core.data_type import DataType, ElementType, Format, element_type, quantized_type
from fastk.core.lazy import LazyData
from fastk.core.operators import FUNCTIONS, Operators, in_place
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.system.float_mode import in_ieee_mode

_type_of_codes = lru_cache(maxsize=64)(element_type)


class CodedTensor(Operators, LazyData):
    """Arrays, and the immutable coding that says what they mean. The native entry reads the three slots directly."""

    __slots__ = ("_arrays", "_coding", "data")
    #: The codes. A packed tensor has an array without memory in this slot, which only gives the shape.
    data: Array
    #: A `QuantizationInfo`, a `Format` or a `Packing`.
    _coding: Any
    #: The arrays of a packed tensor. Other tensors leave it unset.
    _arrays: Any
    data_type: Any

    __iadd__, __isub__, __imul__, __itruediv__ = map(in_place, ("add", "sub", "mul", "div"))

    def __init__(self, data: Any, coding: object, argument: str = "data") -> None:
        object.__setattr__(self, "data", data if is_lazy(data) else as_array(data, argument))
        object.__setattr__(self, "_coding", coding)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"cannot set {name}: write into .data[...], or make a new {type(self).__name__}")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data, self._coding)

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        codes = self.data if is_lazy(self.data) else np.array2string(self.data, separator=", ", prefix=prefix)
        coding = self._coding.for_codes(None) if isinstance(self, QTensor) else self._coding
        return f"{prefix}{codes}, dtype={self.data.dtype}, {coding!r})"

    def __len__(self) -> int:
        return len(self.data)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("the real values are computed, so they need a copy; the codes are in .data")
        return np.asarray(self.compute()._real_values(), dtype)

    def __float__(self) -> float:
        return float(np.asarray(self).item())

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    @property
    def _stored(self) -> Array:
        """See `codes_of`. Only for a packed tensor does this differ from `data`."""
        return self.data

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def size(self) -> int:
        return self.data.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the codes."""
        return self.data.dtype

    @property
    def nbytes(self) -> int:
        """The bytes of the codes."""
        return self.data.nbytes

    @property
    def T(self) -> Self:
        return self.transpose()

    def copy(self) -> Self:
        """This tensor with a copy of its codes."""
        return self.with_data(self.data.copy())

    def __getitem__(self, key: Any) -> Self:
        return self._view(self.data[key], quantized_views.indexed, key)

    def reshape(self, *shape: Any) -> Self:
        """Like `ndarray.reshape`. A new shape that would split or merge a quantized axis is refused."""
        data = self.data.reshape(*shape)
        return self._view(data, quantized_views.reshaped, data.shape)

    def transpose(self, *axes: Any) -> Self:
        """Like `ndarray.transpose`. Per-axis and blocked parameters follow their axis."""
        order = self._order_of(axes)
        return self._view(self.data.transpose(order), quantized_views.transposed, order)

    def _order_of(self, axes: tuple[Any, ...]) -> tuple[int, ...]:
        """The arguments of `transpose` as a permutation of the axes."""
        # NumPy checks and reads them, on an array whose stride along each axis is that axis's number.
        probe = np.ndarray((1,) * self.ndim, np.uint8, buffer=bytes(1), strides=range(self.ndim))
        return probe.transpose(*axes).strides

    def ordinary(self) -> QTensor | CustomTensor:
        """This tensor as a plain `QTensor` or `CustomTensor`, if it is packed or of a subclass."""
        return (QTensor if isinstance(self, QTensor) else CustomTensor)(self.data, self._coding)

    def _view(self, data: Any, follow: Callable[..., QuantizationInfo], change: object) -> Self:
        """The tensor of `data`, which is a view of the codes. `follow` applies the same `change` to parameters."""
        return self.with_data(data)

    def _real_values(self) -> Array:
        raise NotImplementedError


class QTensor(CodedTensor):
    """An array of `codes`, which are integers or narrow floats, with the `quantization` that gives their values.

    `data` is the codes, and shares their memory. `np.asarray` gives the real values in float32. Indexing, `reshape`
    and `transpose` give `QTensor`s, and Python's operators are fastk's functions.

    >>> t = QTensor(np.array([126, 130], np.uint8), QuantizationInfo(0.5, 128))
    >>> np.asarray(t)
    array([-1.,  1.], dtype=float32)
    """

    __slots__ = ()
    #: For a packed tensor, its `Scheme` and its arrays. For any other, both are `None`.
    scheme: Any = None
    packed: Any = None

    def __init__(self, codes: npt.ArrayLike, quantization: QuantizationInfo) -> None:
        if not isinstance(quantization, QuantizationInfo):
            raise ValidationError(f"quantization is {quantization!r}; use a QuantizationInfo")
        super().__init__(codes, quantization, "codes")
        quantization.fitted(self.shape, self.data_type)

    @staticmethod
    def from_packed(
        scheme: Any, shape: Any, codes: Any, scale: Any = None, zero_point: Any = None, tensor_scale: Any = None
    ) -> QTensor:
        """The tensor of `shape` in `scheme` that has these arrays as its `packed`.

        The arrays are not read, and are copied only if their rows have gaps.

        >>> np.asarray(QTensor.from_packed("int4", (3,), np.uint8([0xE1, 0x03]), np.float32([0.5])))
        array([ 0.5, -1. ,  1.5], dtype=float32)
        """
        return FUNCTIONS["from_packed"](scheme, shape, codes, scale, zero_point, tensor_scale)  # type: ignore[no-any-return]

    @property
    def quantization(self) -> QuantizationInfo:
        """The scales and zero points, with the type of the codes as their `code_type`."""
        return self._coding.for_codes(_type_of_codes(self.data.dtype))  # type: ignore[no-any-return]

    @property
    def data_type(self) -> DataType:
        """The quantized type, such as `DataType.QASYMM8` for uint8 codes."""
        data_type = quantized_type(element_type(self.data.dtype, "codes"), "codes")
        symmetric = data_type is DataType.QASYMM16_SIGNED and self._coding.form.is_symmetric
        return DataType.QSYMM16 if symmetric else data_type

    def _view(self, data: Any, follow: Callable[..., QuantizationInfo], change: object) -> Self:
        quantization = self._coding.fitted(self.shape, self.data_type)
        if quantization.axis is not None:
            quantization = follow(quantization, self.shape, change)
        return type(self)(data, quantization)

    @in_ieee_mode
    def _real_values(self) -> Array:
        q = self.quantization
        steps = self.data
        if not self.data_type.has_float_codes:
            steps = steps.astype(np.int64) - q.expanded(q.zero_point, self.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.asarray(steps.astype(np.float32) * np.float32(q.expanded(q.scale, self.shape)))
        largest = np.finfo(np.float32).max
        return values.clip(-largest, largest, out=values)


class CustomTensor(CodedTensor):
    """An array of `raw_bits`, which are unsigned integers, with the `format` that gives their values.

    `data` is the raw bits, and shares their memory. `np.asarray` gives the real values in float64. To make one from
    values, use `cast(x, format)`.
    """

    __slots__ = ()

    def __init__(self, raw_bits: npt.ArrayLike, format: ElementType | str) -> None:
        format = element_type(format, "format") if isinstance(format, str) else format
        if not isinstance(format, Format):
            raise ValidationError(f"format is {format!r}; use fastk.posit(...) or a registered format")
        super().__init__(raw_bits, format, "raw_bits")
        if self.data.dtype.name != format.dtype.name:
            raise ValidationError(f"raw_bits is {self.data.dtype}, but {format} is stored as {format.dtype}")

    @property
    def format(self) -> Format:
        return self._coding  # type: ignore[no-any-return]

    data_type = format

    def _real_values(self) -> Array:
        return FUNCTIONS["cast"](self, np.float64)  # type: ignore[no-any-return]


Tensor: TypeAlias = Array | QTensor | CustomTensor


def codes_of(tensor: Any) -> Array:
    """The array, perhaps lazy, that holds a coded tensor's bytes. Anything else comes back as it is."""
    return tensor._stored if isinstance(tensor, CodedTensor) else tensor


def is_packed(value: object) -> bool:
    """Whether `value` is a packed tensor or a view of one, which stand for their float32 values."""
    return isinstance(value, QTensor) and not isinstance(value._coding, QuantizationInfo)


def arrays_in(tensor: Any) -> list[Array]:
    """The arrays that hold the elements of a tensor."""
    return [each for each in tensor._arrays if each is not None] if is_packed(tensor) else [codes_of(tensor)]


def type_of(tensor: Any, argument: str) -> ElementType:
    """The element type of an array or a coded tensor, which may be lazy."""
    return tensor.data_type if isinstance(tensor, CodedTensor) else element_type(tensor.dtype, argument)


def lazy_adapter(tensor: Any) -> Any:
    """The adapter that computes with a lazy array, or with a tensor of lazy codes. For anything else, `None`."""
    codes = codes_of(tensor)
    return adapter_for(codes) if is_lazy(codes) else None


def as_tensor(value: object, argument: str, *, writable: bool = False) -> Tensor:
    """`value` as an `ndarray`, `QTensor` or `CustomTensor`, and never as a subclass.

    The result shares the memory of `value` where it can. A packed tensor is unpacked, and a Dask array is computed.
    """
    if type(value) in (np.ndarray, QTensor, CustomTensor):
        return value  # type: ignore[return-value]
    if isinstance(value, CodedTensor):
        if writable and is_packed(value):
            raise ValidationError(f"{argument} is packed, which only quantize can write; quantize the result")
        return value.ordinary()
    return as_array(value, argument, writable=writable)
