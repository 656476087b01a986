"""What the operations that order values share: comparable values, axes, and the results that hold selected values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastk.arithmetic.exact import Exact
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.formats import codec
from fastk.ir.lane import F32, Lane
from fastk.ir.vec import Vec
from fastk.kernels import results
from fastk.kernels.options import Options

#: The bits of infinity in each IEEE type. Without the sign, bits ascend with the magnitude, and NaN lies above these.
_INFINITIES: dict[ElementType, int] = {
    DataType.F16: 0x7C00,
    DataType.BF16: 0x7F80,
    DataType.F32: 0x7F80 << 16,
    DataType.F64: 0x7FF0 << 48,
}


class Comparable(NamedTuple):
    """Values as the stored elements of an integer or IEEE type."""

    stored: Vec
    element: ElementType

    @staticmethod
    def of(stored: Vec, element: ElementType) -> "Comparable":
        if element.kind is Kind.FLOAT and element not in _INFINITIES:
            lane = codec.compute_lane(element)
            return Comparable(codec.decode(stored, element, lane), DataType.F32 if lane == F32 else DataType.F64)
        if element.bits >= 8:
            return Comparable(stored, element)
        value = Exact.of(stored, results.as_integer_type(element)).vec
        return Comparable(value, DataType.S8 if value.lane.signed else DataType.U8)

    @property
    def infinity(self) -> int | None:
        """The bits of infinity, or `None` for integers."""
        return _INFINITIES.get(self.element)

    @property
    def bits(self) -> Vec:
        return self.stored.view(Lane("i", self.stored.lane.bits))


def check_ordered(name: str, source: TensorInfo) -> None:
    if source.data_type.kind is Kind.COMPLEX:
        raise ValidationError(f"x is {source.data_type}, which has no order; {name} needs real values")
    if source.is_quantized and source.quantization is None:
        raise ValidationError(f"x is {source.data_type} without parameters; give its quantization")


def checked_axes(axis: int | tuple[int, ...] | None, shape: Shape) -> list[int]:
    """Ascending and non-negative. As in NumPy and PyTorch, a 0-d tensor takes the axes 0 and -1."""
    if axis is None or (not shape and axis in (0, -1)):
        return list(range(len(shape)))
    given = axis if isinstance(axis, tuple) else (axis,)
    axes = sorted({each % len(shape) for each in given if -len(shape) <= each < len(shape)})
    if len(axes) != len(given):
        raise ValidationError(
            f"axis is {axis}, but x has shape {shape}; use distinct axes from {-len(shape)} to {len(shape) - 1}"
        )
    return axes


def parameters_vary(source: TensorInfo, axes: Sequence[int]) -> bool:
    """Whether elements along `axes` may differ in scale or zero point, or have codes out of their order."""
    q = source.quantization
    return q is not None and (q.axis in axes or q.block_size is not None or not q.form.has_positive_scales)


def check_shape(dst: TensorInfo | None, shape: Shape) -> None:
    if dst is not None and dst.shape != shape:
        raise ValidationError(f"out has shape {dst.shape}, but the result has shape {shape}")


def indices_info(shape: Shape, dst: TensorInfo | None) -> TensorInfo:
    check_shape(dst, shape)
    if dst is not None and dst.data_type is not DataType.S64:
        raise ValidationError(f"out is {dst.data_type}, but indices are int64")
    return results.result_info(shape, DataType.S64, None, dst)


def values_info(
    shape: Shape,
    element: ElementType,
    q: QuantizationInfo | None,
    dst: TensorInfo | None,
    options: Options,
    *,
    is_real: bool = False,
) -> TensorInfo:
    """Selected values of type `element`. A `dst` holds them exactly, or else is quantized as their source is.

    With `is_real` they are the float32 values of quantized elements.
    """
    check_shape(dst, shape)
    wanted = dst.data_type if dst is not None else (options.dtype or element)
    own = results.requested_quantization(dst, options)
    if own is not None and (q is not None or is_real):
        return results.result_info(shape, wanted, own, dst)
    if own is None and wanted.plain is element.plain:
        return results.result_info(shape, element, q, dst)
    are_plain = all(isinstance(each, DataType) and each.kind is not Kind.QUANTIZED for each in (element, wanted))
    if own is not None or not are_plain or not np.can_cast(element.dtype, wanted.dtype):
        raise ValidationError(f"out is {wanted}, but the values are {element}; use that type")
    return results.result_info(shape, wanted, None, dst)
