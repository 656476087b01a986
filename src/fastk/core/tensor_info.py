"""`TensorInfo`: everything about a tensor but its elements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fastk.core.data_type import DataType, ElementType, Kind, TypeLike, element_type, quantized_type
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor, as_tensor, codes_of, type_of

Shape = tuple[int, ...]

MAX_DIMENSIONS = 64  # NumPy's own limit.
_MAX_BYTES = 1 << 62


@dataclass(frozen=True, init=False)
class TensorInfo:
    """An immutable description of a tensor, which is what a kernel's `configure` and `validate` take.

    `shape` is in NumPy's order. `data_type` is a `DataType`, a NumPy or PyTorch dtype, a name, or a format; with a
    `quantization` it is the type of the codes. `strides` are in bytes, and `None` means C order.

    >>> TensorInfo((2, 3), "uint8", QuantizationInfo(0.5)).data_type
    DataType.QASYMM8
    """

    shape: Shape
    data_type: ElementType
    quantization: QuantizationInfo | None
    strides: Shape | None

    def __init__(
        self,
        shape: int | Iterable[int],
        data_type: TypeLike,
        quantization: QuantizationInfo | None = None,
        strides: Iterable[int] | None = None,
    ) -> None:
        shape, element = _integers(shape, "shape"), element_type(data_type, "data_type")
        check_shape(shape, element.itemsize)
        if strides is not None:
            strides = _integers(strides, "strides")
            reach = sum(abs(step) * max(n, 1) for step, n in zip(strides, shape, strict=False))
            if len(strides) != len(shape) or reach > _MAX_BYTES:
                raise ValidationError(f"strides {strides} do not suit shape {shape}; give one for each axis")
        self._fill(shape, element, quantization, strides)

    def _fill(self, shape: Shape, data_type: ElementType, quantization: Any, strides: Shape | None) -> None:
        if quantization is not None:
            if not isinstance(quantization, QuantizationInfo):
                raise ValidationError(f"quantization is {quantization!r}; use a QuantizationInfo")
            data_type = quantized_type(data_type, "the type")
            quantization = quantization.fitted(shape, data_type).for_codes(data_type.plain)
            if data_type is DataType.QASYMM16_SIGNED and quantization.form.is_symmetric:
                data_type = DataType.QSYMM16
        if strides is not None and strides == dense_strides(shape, data_type.itemsize):
            strides = None
        vars(self).update(shape=shape, data_type=data_type, quantization=quantization, strides=strides)

    @classmethod
    def checked(
        cls, shape: Shape, data_type: ElementType, quantization: Any = None, strides: Shape | None = None
    ) -> TensorInfo:
        """The constructor for a shape and strides that are already known to be sound."""
        self = object.__new__(cls)
        self._fill(shape, data_type, quantization, strides)
        return self

    @classmethod
    def of(cls, tensor: object, argument: str = "tensor") -> TensorInfo:
        """The description of an array, `QTensor`, `CustomTensor`, or anything that converts to one."""
        tensor = as_tensor(tensor, argument)
        data, data_type = codes_of(tensor), type_of(tensor, argument)
        if data.itemsize != data_type.itemsize:
            raise ValidationError(f"{argument} holds {data.dtype}, but {data_type} needs {data_type.dtype}")
        quantization = tensor.quantization if isinstance(tensor, QTensor) else None
        return cls.checked(data.shape, data_type, quantization, None if data.flags.c_contiguous else data.strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        return self.data_type.kind is Kind.QUANTIZED

    @property
    def byte_strides(self) -> Shape:
        """The strides in bytes, also where `strides` is `None`."""
        return self.strides or dense_strides(self.shape, self.data_type.itemsize)

    def broadcast_strides(self, ndim: int) -> Shape:
        """The strides within a shape of `ndim` dimensions: 0 wherever this tensor has one element."""
        return broadcast_strides(self.shape, self.strides, self.data_type.itemsize, ndim)


@lru_cache(maxsize=256)
def broadcast_strides(shape: Shape, strides: Shape | None, itemsize: int, ndim: int) -> Shape:
    steps = zip(strides or dense_strides(shape, itemsize), shape, strict=True)
    return (0,) * (ndim - len(shape)) + tuple([step if extent > 1 else 0 for step, extent in steps])


def _integers(values: Any, argument: str) -> Shape:
    return tuple(as_index(n, argument) for n in (values if isinstance(values, Iterable) else [values]))


def check_shape(shape: Shape, itemsize: int) -> None:
    if len(shape) > MAX_DIMENSIONS:
        raise ValidationError(f"shape has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * itemsize > _MAX_BYTES:
        raise ValidationError(f"shape {shape} needs non-negative extents that total under 2**62 bytes")


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless tensor. `order` lists its axes from the outermost; the default is C order."""
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = itemsize
        itemsize *= shape[axis] or 1
    return tuple(strides)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """NumPy's broadcast, without its limit of 32 dimensions."""
    if len(set(shapes)) == 1:
        return shapes[0]
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                raise ValidationError(
                    f"shapes {' and '.join(map(str, shapes))} do not broadcast: from the last axis on, "
                    "extents must be equal or 1"
                )
    return tuple(result)


def pixel_axes(info: TensorInfo) -> list[int]:
    """The axis of an interleaved tensor's channels, and then that of its pixels if it has more than one.

    A tensor is interleaved if its last axis has the least stride. For any other the list is empty.
    """
    long_axes = [axis for axis in range(info.ndim) if info.shape[axis] > 1]
    by_stride = sorted(long_axes, key=lambda axis: abs(info.byte_strides[axis]))
    is_interleaved = info.size and by_stride[:1] == [info.ndim - 1]
    return by_stride[:2] if is_interleaved else []
