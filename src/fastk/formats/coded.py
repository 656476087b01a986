"""Real values to and from quantized codes of either kind. Float codes saturate and keep NaN, as in ONNX."""

from fastk.arithmetic import floating, quantized
from fastk.arithmetic.operand import Operand
from fastk.arithmetic.parameters import scale_of
from fastk.arithmetic.rounding import Rounding
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import Real
from fastk.core.tensor_info import TensorInfo
from fastk.formats import codec
from fastk.ir.lane import F32, F64, Lane
from fastk.ir.vec import Vec

_EVEN = RoundingPolicy.TO_NEAREST_EVEN


def finite(value: Vec) -> Vec:
    """Float32 values with their infinities saturated. NaN stays."""
    return floating.at_least(floating.at_most(value, quantized.LARGEST_FLOAT32), -quantized.LARGEST_FLOAT32)


def quantize(value: Vec, result: TensorInfo, rounding: Rounding = _EVEN) -> Vec:
    if not result.data_type.has_float_codes:
        return quantized.quantize(value, result, rounding)
    scale = scale_of(result, value.lane)
    steps = value / scale if quantized.have_positive_scales(result) else value.equal(0).select(value, value / scale)
    return codec.encode(steps, result.data_type.plain, True, rounding)


def dequantize(x: Operand, lane: Lane = F32) -> Vec:
    if not x.info.data_type.has_float_codes:
        return quantized.dequantize(x, lane)
    value = codec.decode(x.stored, x.info.data_type.plain, lane) * scale_of(x.info, lane)
    return value if lane == F64 else finite(value)


def requantize(result: TensorInfo, x: Operand, scale: Real = 1, rounding: Rounding = _EVEN) -> Vec:
    if not (result.data_type.has_float_codes or x.info.data_type.has_float_codes):
        return quantized.requantize(result, x, scale, rounding)
    if scale == 1 and quantized.have_same_codes(x.info, result):
        return x.stored
    return quantize(floating.mul(dequantize(x, F64), Vec.constant(1, F64), scale), result, rounding)
