"""The shape, type, quantization and layout of a result."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from fastk.arithmetic.computed import types_of
from fastk.arithmetic.operand import OperandLike, infos_of
from fastk.core.data_type import DataType, ElementType, Format, Kind, element_type, quantized_type
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo, broadcast_shape, check_shape, dense_strides
from fastk.kernels.options import Options


@lru_cache(maxsize=1024)
def common_type(*elements: ElementType) -> ElementType:
    """NumPy's result type. Integers that it would turn into floats, and mixed formats or narrow floats, have none."""
    plain = {element.plain for element in elements}
    if len(plain) == 1:
        return elements[0].plain
    are_integers = all(element.kind is Kind.INTEGER for element in plain)
    if not any(isinstance(each, Format) or (each.kind is Kind.FLOAT and each.bits <= 8) for each in plain):
        with suppress(TypeError):
            common = element_type(np.result_type(*[element.dtype for element in plain]))
            if common.kind is Kind.INTEGER or not are_integers:
                return common
    raise ValidationError(
        f"{' and '.join(map(str, elements))} have no safe common type; give the result's with dtype= or out="
    )


def requested_type(dst: TensorInfo | None, options: Options) -> ElementType | None:
    if dst is None:
        return options.dtype or (options.quantization.code_type if options.quantization else None)
    if options.dtype is not None and options.dtype.plain is not dst.data_type.plain:
        raise ValidationError(f"dtype is {options.dtype}, but out is {dst.data_type}; give only one of them")
    return dst.data_type


def requested_quantization(dst: TensorInfo | None, options: Options) -> QuantizationInfo | None:
    given = options.quantization
    if dst is None or dst.quantization is None:
        return given
    if given is not None and given.fitted(dst.shape, quantized_type(dst.data_type, "out")) != dst.quantization:
        raise ValidationError(f"quantization is {given}, but out has {dst.quantization}; give only one")
    return dst.quantization


def broadcast_into(shapes: Sequence[Shape], dst: TensorInfo | None) -> Shape:
    """The shape to which `shapes` broadcast, or that of `dst` if they broadcast to it."""
    shape = broadcast_shape(shapes)
    if dst is None or dst.shape == shape:
        return shape
    trailing = zip(reversed(shape), reversed(dst.shape), strict=False)
    if len(shape) > dst.ndim or any(extent not in (1, wanted) for extent, wanted in trailing):
        raise ValidationError(f"out has shape {dst.shape}, but the operands broadcast to shape {shape}")
    return dst.shape


def result_info(
    shape: Shape,
    element: ElementType,
    quantization: QuantizationInfo | None,
    dst: TensorInfo | None,
    models: Sequence[TensorInfo] = (),
) -> TensorInfo:
    """Without a `dst`, the result has the order of axes on which the full-sized `models` agree."""
    if quantization is None and element.kind is Kind.QUANTIZED:
        raise ValidationError(
            "a quantized result needs its parameters; pass quantization=, or an out that is a QTensor"
        )
    if dst is not None:
        return TensorInfo.checked(shape, element, quantization, dst.strides)
    check_shape(shape, element.itemsize)
    orders = {_axis_order(info) for info in models if info.shape == shape}
    order = orders.pop() if len(orders) == 1 else None
    strides = dense_strides(shape, element.itemsize, order) if order else None
    return TensorInfo.checked(shape, element, quantization, strides)


def computed_info(sources: Sequence[OperandLike], models: Sequence[TensorInfo]) -> TensorInfo:
    """The description of an exact value that has not been rounded yet.

    Its type only decides the precision beside floats. Masks alone count as int8, which leaves that at float32.
    """
    try:
        element = common_type(*[each for each in types_of(sources) if each is not DataType.BOOL] or [DataType.S8])
    except ValidationError:
        element = DataType.S64
    element = element if element.kind is Kind.INTEGER else DataType.S64  # An exact mean counts as float64.
    return result_info(broadcast_into([info.shape for info in infos_of(sources)], None), element, None, None, models)


def _axis_order(info: TensorInfo) -> Shape | None:
    """The axes by descending stride, or `None` for a tensor that is broadcast or in C order."""
    strides = info.strides
    if strides is None or any(step == 0 and extent > 1 for step, extent in zip(strides, info.shape, strict=True)):
        return None
    return tuple(sorted(range(info.ndim), key=lambda axis: -abs(strides[axis])))


def as_integer_type(element: ElementType) -> DataType:
    assert isinstance(element, DataType)
    return element
