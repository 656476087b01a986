"""The default quantized arithmetic. Results are the stored codes of the tensor described by `result`.

Scales and zero points are operands like any other, so arithmetic on them is written on `Vec`.
"""

from collections.abc import Callable

import numpy as np

from fastk.arithmetic import estimates, floating
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.operand import Operand
from fastk.arithmetic.rounding import Rounding, whole
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real
from fastk.core.tensor_info import TensorInfo
from fastk.ir.access import parameters_of
from fastk.ir.lane import F32, F64, I16, I32, I64, U16, U32, U64, Lane, storage_lane
from fastk.ir.vec import Vec


def quantization_of(info: TensorInfo) -> QuantizationInfo:
    assert info.quantization is not None
    return info.quantization


def codes_type(info: TensorInfo) -> DataType:
    assert isinstance(info.data_type, DataType)
    return info.data_type


def known_scale(info: TensorInfo) -> np.float32:
    """The one scale, for arithmetic that has to look at it. Each value then gets a plan of its own."""
    return np.float32(quantization_of(info).scale)


def scale_of(info: TensorInfo, lane: Lane) -> Vec:
    q = quantization_of(info)
    if q.axis is not None:
        return Vec.load(parameters_of(info, 0), F32).to(lane)
    return Vec.parameter(q.scale, lane) if q.position is None else Vec.variable(q.position).to(lane)


def zero_point_of(info: TensorInfo, lane: Lane, plus: float = 0) -> Vec:
    q = quantization_of(info)
    if not q.form.has_one_zero_point:
        points = Vec.load(parameters_of(info, 1), U32 if q.form.positive_bits == 32 else I32).to(lane)
        return points + plus if plus else points
    if q.position is None:
        return Vec.parameter(q.values[1] + plus, lane)
    point = Vec.variable(q.position, "second") + plus
    return (point if lane.is_float else point.to(I64)).to(lane)


def centred(operand: Operand, bits: int = 32) -> Exact:
    """`code - zero_point`, in lanes of at least `bits` bits."""
    element = codes_type(operand.info)
    codes, span = Exact.of(operand.stored, element), element.max - element.min
    # Symmetric channels and accumulators are common, and would otherwise cost an operand or wider lanes.
    q = quantization_of(operand.info)
    if (element.bits == 32 or q.axis is not None) and q.form.is_symmetric:
        return codes
    lane = Lane("i", max(lane_for(-span, span).bits, bits))
    if lane.bits == 16:  # To these lanes, CPUs widen signed codes as they load them.
        return Exact(codes.vec.to(lane) - zero_point_of(operand.info, lane, 0), -span, span)
    return Exact(from_lowest(operand).to(lane) - zero_point_of(operand.info, lane, -element.min), -span, span)


def from_lowest(operand: Operand) -> Vec:
    """`code - lowest code`, which is unsigned and so cheaper to widen."""
    codes = Exact.of(operand.stored, codes_type(operand.info))
    return (codes.vec - codes.low if codes.low else codes.vec).view(Lane("u", codes.vec.lane.bits))


def _above_two_to_23(operand: Operand) -> tuple[Vec, int]:
    """Codes of up to 16 bits as float32s, and by how much those exceed them.

    Putting a code into the low bits of 2**23 is cheaper than converting it.
    """
    return from_lowest(operand).to(U16).join(0x4B00).view(F32), 2**23 - codes_type(operand.info).min


def code_floats(operand: Operand) -> Vec:
    """Codes of up to 16 bits, as float32s."""
    floats, excess = _above_two_to_23(operand)
    return floats - excess


def centred_floats(operand: Operand) -> Vec:
    """`code - zero_point`, as float32s."""
    if codes_type(operand.info).bits > 16:
        return centred(operand).to_float(F32)
    floats, excess = _above_two_to_23(operand)
    return floats - zero_point_of(operand.info, F32, excess)


#: With ratios up to this, arithmetic on 8-bit codes stays finite and within 32-bit integers.
MODEST_RATIO = 2.0**14
_BEYOND_16_BITS = 2.0**20
_EVEN = RoundingPolicy.TO_NEAREST_EVEN
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def offset(steps: Vec, result: TensorInfo) -> Vec:
    """The codes of whole 32-bit steps from the zero point, for codes of up to 16 bits."""
    element = codes_type(result)
    if element.bits <= 8:
        codes = steps.saturate_to(I16).add_saturated(zero_point_of(result, I16))
    else:
        codes = steps + zero_point_of(result, I32)
    return Exact(codes, codes.lane.min, codes.lane.max).stored(element)


def to_codes(steps: Vec, result: TensorInfo) -> Vec:
    """`rint(steps) + zero_point`, saturated, for any float. NaN gives the zero point."""
    element = codes_type(result)
    if element.bits <= 16:
        return offset(steps.bounded(_BEYOND_16_BITS).round_to(I32), result)
    codes = steps.is_nan().select(0, steps).rint().to(F64) + zero_point_of(result, F64)
    return codes.max(element.min).min(element.max).to(storage_lane(element))


def quantize(value: Vec, result: TensorInfo, rounding: Rounding = _EVEN) -> Vec:
    scale = scale_of(result, value.lane)
    if rounding is not _EVEN:
        return to_codes(whole(value / scale, rounding), result)
    if codes_type(result).bits > 16 or not has_modest_scales(result):
        return to_codes(value / scale, result)
    steps = value.bounded(scale * _BEYOND_16_BITS).quotient(scale).round_to(I32)
    return with_estimate(offset(steps, result), value, result)


def suits_estimates(result: TensorInfo) -> bool:
    return codes_type(result).bits <= 8


def ratio_lanes(ratio: Vec) -> Vec:
    """For 32-bit integers, a smaller ratio also gives no step, and a larger one also saturates all but zero."""
    return ratio.max(2.0**-60).min(2.0**10).to(F32)


def estimated(exact: Vec, result: TensorInfo, *terms: tuple[Vec, Vec], margin: Vec | None = None) -> Vec:
    """The `exact` codes, whose steps from the zero point are close to the sum of each value times its ratio."""
    return estimates.floored(exact, codes_type(result), zero_point_of(result, F32, 0.5), *terms, margin=margin)


def with_estimate(codes: Vec, value: Vec, result: TensorInfo) -> Vec:
    """The `codes` of `value`, for any way to quantize it in float32."""
    if value.lane != F32 or not suits_estimates(result) or not has_modest_scales(result):
        return codes
    # The value is exact and the definition is off by half a place, which leaves an error under 3.5.
    return estimated(codes, result, (value, 1 / scale_of(result, F32)), margin=Vec.constant(4, U16))


def has_modest_scales(info: TensorInfo) -> bool:
    """Whether `Vec.quotient` is exact for every value that matters. Such scales are positive."""
    return quantization_of(info).form.has_modest_scales


def have_positive_scales(*tensors: TensorInfo) -> bool:
    return all(quantization_of(info).form.has_positive_scales for info in tensors)


def dequantize(x: Operand, lane: Lane = F32) -> Vec:
    """Always finite: the code nearest to a float32 may lie beyond the largest one."""
    value = centred(x).to_float(lane) * scale_of(x.info, lane)
    return value if lane == F64 or has_modest_scales(x.info) else value.max(-LARGEST_FLOAT32).min(LARGEST_FLOAT32)


def requantize(result: TensorInfo, x: Operand, scale: Real = 1, rounding: Rounding = _EVEN) -> Vec:
    if scale == 1 and have_same_codes(x.info, result):
        return x.stored
    value = dequantize(x, F64)
    codes = quantize(value if scale == 1 else value * floating.in_lanes(scale, F64), result, rounding)
    steps = centred(x)
    suits = suits_estimates(result) and have_positive_scales(x.info, result) and rounding is _EVEN
    if not suits or steps.magnitude > 1 << 31:
        return codes
    ratio = ratio_of(x.info, result, scale)
    return estimated(codes, result, (steps.vec.to(I32).to(F32), ratio_lanes(ratio)))


def ratio_of(source: TensorInfo, result: TensorInfo, scale: Real) -> Vec:
    return scale_of(source, F64) * floating.in_lanes(scale, F64) / scale_of(result, F64)


def have_same_codes(source: TensorInfo, result: TensorInfo) -> bool:
    same = source.data_type.plain is result.data_type.plain and source.quantization == result.quantization
    return same and (quantization_of(source).axis is None or source.shape == result.shape)


def _are_bytes(*tensors: TensorInfo) -> bool:
    return all(codes_type(info).bits <= 8 for info in tensors)


def mul(result: TensorInfo, a: Operand, b: Operand, scale: Real = 1) -> Vec:
    ratio = scale_of(a.info, F32) * scale_of(b.info, F32) / scale_of(result, F32) * floating.in_lanes(scale, F32)
    if _are_bytes(a.info, b.info, result) and have_positive_scales(a.info, b.info, result):
        # A larger ratio saturates every product but zero, just as this one does. NaN is 0 * inf.
        modest = floating.at_most(ratio, MODEST_RATIO).max(0)
        return offset((byte_product(a, b).to(F32) * modest).round_to(I32), result)
    x, y = centred(a), centred(b)
    product = x.to_float(F32) * y.to_float(F32)
    if max(x.magnitude, y.magnitude) > 1 << 24:
        product = (abs(x).vec.to(U64) * abs(y).vec.to(U64)).to(F32).copysign(product)
    return to_codes(product * ratio, result)


def byte_product(a: Operand, b: Operand) -> Vec:
    return centred(a, 16).vec.to(I16).mul_wide(centred(b, 16).vec.to(I16))


def _sum(combine: Callable[[Vec, Vec], Vec]) -> Callable[[TensorInfo, Operand, Operand], Vec]:
    def operation(result: TensorInfo, a: Operand, b: Operand) -> Vec:
        total = combine(*[centred_floats(x) * (scale_of(x.info, F32) / scale_of(result, F32)) for x in (a, b)])
        parameters = [quantization_of(info) for info in (a.info, b.info, result)]
        if not _are_bytes(a.info, b.info, result):
            return to_codes(total, result)
        if any(q.position is not None for q in parameters):
            return to_codes(total, result).general()
        *sources, (least, _) = [q.magnitude_range() for q in parameters]
        is_modest = max(most for _, most in sources) < MODEST_RATIO * least
        return offset(total.round_to(I32), result) if is_modest else to_codes(total, result)

    return operation


add, sub = _sum(Vec.__add__), _sum(Vec.__sub__)


def _selecting(
    choose: Callable[[Exact, Exact], Exact], of_floats: Callable[[Vec, Vec], Vec]
) -> Callable[[TensorInfo, Operand, Operand], Vec]:
    def operation(result: TensorInfo, a: Operand, b: Operand) -> Vec:
        """Requantizing to positive scales keeps the order, so it can come first."""
        if not have_positive_scales(result):
            return quantize(of_floats(dequantize(a, F64), dequantize(b, F64)), result)
        element = codes_type(result)
        return choose(*[Exact.of(requantize(result, each), element) for each in (a, b)]).stored(element)

    return operation


minimum, maximum = _selecting(Exact.min, Vec.min), _selecting(Exact.max, Vec.max)


def clamp(result: TensorInfo, x: Operand, min: Real, max: Real) -> Vec:
    if not have_positive_scales(x.info):
        value = dequantize(x, F64)
        bounds = [floating.in_lanes(bound, F32).to(F64) for bound in (min, max)]
        return quantize(value.max(bounds[0]).min(bounds[1]), result)
    element = codes_type(x.info)
    low, high = (Exact(_code_of(bound, x.info), element.min, element.max) for bound in (min, max))
    return requantize(result, Operand(x.info, Exact.of(x.stored, element).max(low).min(high).stored(element)))


def _code_of(bound: Real, info: TensorInfo) -> Vec:
    """`quantize` of a float32 number."""
    element, steps = codes_type(info), (floating.in_lanes(bound, F32) / scale_of(info, F32)).rint()
    code = (steps.to(F64) + zero_point_of(info, F64)).max(element.min).min(element.max)
    return code.to(I32 if element.bits < 32 else I64).to(lane_for(element.min, element.max))
