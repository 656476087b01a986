"""Decoding and encoding any float type, format or quantized codes. Operations compute between the two, in floats.

Float codes saturate and keep NaN, as in ONNX.
"""

import math
from collections.abc import Sequence

from fastk.arithmetic import floating, quantized
from fastk.arithmetic.operand import Operand
from fastk.arithmetic.quantized import scale_of
from fastk.arithmetic.rounding import Rounding
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import Real
from fastk.core.tensor_info import TensorInfo
from fastk.formats.base import Arithmetic, Codec
from fastk.formats.minifloat import BUILT_IN
from fastk.ir.lane import F32, F64, Lane
from fastk.ir.vec import Vec


def _codec(element: ElementType) -> Codec:
    return element if isinstance(element, Codec) else BUILT_IN[element]  # type: ignore[index]


def _fits_float32(element: ElementType) -> bool:
    if not isinstance(element, DataType):
        return False
    return element.bits <= {Kind.FLOAT: 32, Kind.COMPLEX: 64}.get(element.kind, 16)


def compute_lane(*elements: ElementType) -> Lane:
    """float32, or float64 for formats and for types whose values float32 does not hold."""
    return F32 if all(map(_fits_float32, elements)) else F64


def decode(stored: Vec, element: ElementType, lane: Lane) -> Vec:
    """The values of stored elements of a float type or format, in a float32 or float64 `lane`."""
    return _codec(element).decode(stored, lane)


def encode(
    value: Vec, element: ElementType, saturate: bool | None = None, rounding: Rounding = RoundingPolicy.TO_NEAREST_EVEN
) -> Vec:
    """float32 or float64 values, rounded once to `element`, in its storage lane."""
    codec = _codec(element)
    return codec.encode(
        value if rounding is RoundingPolicy.TO_NEAREST_EVEN else codec.rounded(value, rounding), saturate
    )


def nearest(value: Vec, element: DataType) -> Vec:
    """`value`, rounded to the float type `element` but in its own lane. Too large a value does not saturate."""
    held = decode(encode(value, element), element, value.lane)
    return abs(held).equal(math.inf).select(held, _codec(element).rounded(value, RoundingPolicy.TO_NEAREST_EVEN))


def kept_in_range(name: str, element: ElementType, value: Vec, operands: Sequence[Vec]) -> Vec:
    return element.kept_in_range(name, value, operands) if isinstance(element, Codec) else value


def own_arithmetic(name: str, element: ElementType) -> Arithmetic | None:
    """The format's own version of an operation, from stored lanes to a stored lane.

    It applies when every operand and the result have that type, and the scale is 1.
    """
    return element.own_arithmetic(name) if isinstance(element, Codec) else None


def decodes_every_code(element: ElementType) -> bool:
    return not isinstance(element, Codec) or element.decodes_every_code


_EVEN = RoundingPolicy.TO_NEAREST_EVEN


def finite(value: Vec) -> Vec:
    """Float32 values with their infinities saturated. NaN stays."""
    return floating.at_least(floating.at_most(value, quantized.LARGEST_FLOAT32), -quantized.LARGEST_FLOAT32)


def quantize(value: Vec, result: TensorInfo, rounding: Rounding = _EVEN) -> Vec:
    if not result.data_type.has_float_codes:
        return quantized.quantize(value, result, rounding)
    scale = scale_of(result, value.lane)
    steps = value / scale if quantized.have_positive_scales(result) else value.equal(0).select(value, value / scale)
    return encode(steps, result.data_type.plain, True, rounding)


def dequantize(x: Operand, lane: Lane = F32) -> Vec:
    if not x.info.data_type.has_float_codes:
        return quantized.dequantize(x, lane)
    value = decode(x.stored, x.info.data_type.plain, lane) * scale_of(x.info, lane)
    return value if lane == F64 else finite(value)


def requantize(result: TensorInfo, x: Operand, scale: Real = 1, rounding: Rounding = _EVEN) -> Vec:
    if not (result.data_type.has_float_codes or x.info.data_type.has_float_codes):
        return quantized.requantize(result, x, scale, rounding)
    if scale == 1 and quantized.have_same_codes(x.info, result):
        return x.stored
    return quantize(floating.mul(dequantize(x, F64), Vec.constant(1, F64), scale), result, rounding)
