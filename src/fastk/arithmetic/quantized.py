"""The default quantized arithmetic. Results are the stored codes of the tensor described by `result`."""

from collections.abc import Callable

import numpy as np

from fastk.arithmetic import estimates, floating
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.operand import Operand
from fastk.arithmetic.parameters import (
    centred,
    centred_floats,
    codes_type,
    derived,
    in_lanes,
    quantization_of,
    reciprocal_scale,
    scale_of,
    zero_point_of,
)
from fastk.arithmetic.rounding import whole
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import Real, as_float
from fastk.core.tensor_info import TensorInfo
from fastk.jit.lane import F32, F64, I16, I32, U16, U64, Lane, storage_lane
from fastk.jit.vec import Spread, Vec

#: With ratios up to this, arithmetic on 8-bit codes stays finite and within 32-bit integers.
MODEST_RATIO = 2.0**14
_BEYOND_16_BITS = 2.0**20
_EVEN = RoundingPolicy.TO_NEAREST_EVEN
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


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


def quantize(value: Vec, result: TensorInfo, rounding: RoundingPolicy = _EVEN) -> Vec:
    scale = scale_of(result, value.lane)
    if rounding is not _EVEN:
        return to_codes(whole(value / scale, rounding), result)
    if codes_type(result).bits > 16 or not has_modest_scales(result):
        return to_codes(value / scale, result)
    steps = value.bounded(scale * _BEYOND_16_BITS).quotient(scale).round_to(I32)
    return with_estimate(offset(steps, result), value, result)


def with_estimate(codes: Vec, value: Vec, result: TensorInfo) -> Vec:
    """The `codes` of `value`, for any way to quantize it in float32."""
    if value.lane != F32 or not estimates.suit(result) or not has_modest_scales(result):
        return codes
    # The value is exact and the definition is off by half a place, which leaves an error under 3.5.
    return estimates.codes(codes, result, (value, reciprocal_scale(result)), margin=Vec.constant(4, U16))


def has_modest_scales(info: TensorInfo) -> bool:
    """Whether `Vec.quotient` is exact for every value that matters. Such scales are positive."""
    low, high = quantization_of(info).scale_range
    return low >= 2.0**-60 and high <= 2.0**60


def have_positive_scales(*tensors: TensorInfo) -> bool:
    return all(quantization_of(info).has_positive_scales for info in tensors)


def dequantize(x: Operand, lane: Lane = F32) -> Vec:
    """Always finite: the code nearest to a float32 may lie beyond the largest one."""
    value = centred(x).to_float(lane) * scale_of(x.info, lane)
    return value if lane == F64 or has_modest_scales(x.info) else value.max(-_LARGEST_FLOAT32).min(_LARGEST_FLOAT32)


def requantize(result: TensorInfo, x: Operand, scale: Real = 1, rounding: RoundingPolicy = _EVEN) -> Vec:
    if scale == 1 and _same_codes(x.info, result):
        return x.stored
    value = dequantize(x, F64)
    codes = quantize(value if scale == 1 else value * floating.parameter(scale, F64), result, rounding)
    steps = centred(x)
    has_ratios = have_positive_scales(x.info, result) and _have_few_ratios(x.info, result)
    if not estimates.suit(result) or steps.magnitude > 1 << 31 or not has_ratios or rounding is not _EVEN:
        return codes
    ratio = derived(lambda sa, so: np.float64(sa) * as_float(scale) / so, x.info, result)
    return estimates.codes(codes, result, (steps.vec.to(I32).to(F32), estimates.ratio_lanes(ratio)))


def _have_few_ratios(*tensors: TensorInfo) -> bool:
    """One for each channel at most. Blocks, or channels along different axes, would take memory like a tensor's."""
    parameters = [(quantization_of(info), info.ndim) for info in tensors]
    axes = {q.axis - ndim for q, ndim in parameters if q.axis is not None}
    return len(axes) <= 1 and not any(q.block_size for q, _ in parameters)


def _same_codes(source: TensorInfo, result: TensorInfo) -> bool:
    same = source.data_type.plain is result.data_type.plain and source.quantization == result.quantization
    return same and (quantization_of(source).axis is None or source.shape == result.shape)


def _are_bytes(*tensors: TensorInfo) -> bool:
    return all(codes_type(info).bits <= 8 for info in tensors)


def mul(result: TensorInfo, a: Operand, b: Operand, scale: Real = 1) -> Vec:
    factor = np.float32(as_float(scale, 32))
    ratio = derived(lambda sa, sb, so: sa * sb / so * factor, a.info, b.info, result)
    if _are_bytes(a.info, b.info, result) and have_positive_scales(a.info, b.info, result):
        # A larger ratio saturates every product but zero, just as this one does. NaN is 0 * inf.
        modest = Spread(np.fmax(np.minimum(ratio.values, np.float32(MODEST_RATIO)), 0), *ratio[1:])
        return offset((byte_product(a, b).to(F32) * in_lanes(modest, F32)).round_to(I32), result)
    x, y = centred(a), centred(b)
    product = x.to_float(F32) * y.to_float(F32)
    if max(x.magnitude, y.magnitude) > 1 << 24:
        product = (abs(x).vec.to(U64) * abs(y).vec.to(U64)).to(F32).copysign(product)
    return to_codes(product * in_lanes(ratio, F32), result)


def byte_product(a: Operand, b: Operand) -> Vec:
    return centred(a, 16).vec.to(I16).mul_wide(centred(b, 16).vec.to(I16))


def _sum(combine: Callable[[Vec, Vec], Vec]) -> Callable[[TensorInfo, Operand, Operand], Vec]:
    def operation(result: TensorInfo, a: Operand, b: Operand) -> Vec:
        ratios = [derived(np.divide, each.info, result) for each in (a, b)]
        terms = [centred_floats(each) * in_lanes(ratio, F32) for each, ratio in zip((a, b), ratios, strict=True)]
        if _are_bytes(a.info, b.info, result) and all((abs(ratio.values) <= MODEST_RATIO).all() for ratio in ratios):
            return offset(combine(*terms).round_to(I32), result)
        return to_codes(combine(*terms), result)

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
        bounds = [floating.parameter(bound, F32).to(F64) for bound in (min, max)]
        return quantize(value.max(bounds[0]).min(bounds[1]), result)
    element = codes_type(x.info)
    low, high = (Exact(_code_of(bound, x.info), element.min, element.max) for bound in (min, max))
    return requantize(result, Operand(x.info, Exact.of(x.stored, element).max(low).min(high).stored(element)))


def _code_of(bound: Real, info: TensorInfo) -> Vec:
    """`quantize` of a float32 number, worked out before the run."""
    element, value = codes_type(info), np.float32(as_float(bound, 32))
    q = quantization_of(info)
    points = q.aligned(q.zero_point, info.ndim)
    codes = derived(lambda scale: np.float64(np.rint(value / scale)) + points, info)
    bounded = np.maximum(np.minimum(codes.values, element.max), element.min)
    return in_lanes(codes._replace(values=bounded), Lane("i" if element.signed else "u", 8 * element.itemsize))
