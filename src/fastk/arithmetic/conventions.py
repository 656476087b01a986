"""Other runtimes' vector formulas on 8-bit codes, by operation and convention.

Where a runtime itself refuses its parameters or overflows, the call is refused.
"""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from fastk.arithmetic import estimates, floating, quantized
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.operand import Operand
from fastk.arithmetic.quantized import (
    MODEST_RATIO,
    byte_product,
    centred,
    centred_floats,
    code_floats,
    codes_type,
    from_lowest,
    known_scale,
    offset,
    quantization_of,
    scale_of,
    zero_point_of,
)
from fastk.core.policies import Convention
from fastk.core.scalars import Real, as_float
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo, broadcast_shape
from fastk.ir.lane import F32, F64, I32, I64, U16, U32
from fastk.ir.vec import Vec, VecLike

Formulas = dict[Convention, Callable[..., Vec]]
#: With a wider margin or more codes near a tie, as a ratio of 1/2 has, an estimate is too often in doubt to pay.
_WIDEST_MARGIN, _MOST_TIES = 256, 4
#: The codes that PyTorch adds at a time, on any x86 CPU.
TORCH_VECTOR = 64


def _known_ratio(formula: Callable[..., Any], *tensors: TensorInfo, low: float = 0, high: float = MODEST_RATIO) -> Any:
    """`formula` of the float32 scales of `tensors`, which must lie in `[low, high)`. Each scale gets its own plan."""
    with np.errstate(all="ignore"):
        ratio = formula(*map(known_scale, tensors))
    if not low <= ratio < high:
        raise ValidationError(
            f"the scales give a ratio of {ratio}, but this convention covers [{low:g}, {high:g}); "
            "use other scales, or no convention"
        )
    return ratio


def _ratio(formula: Callable[..., Any], *tensors: TensorInfo, low: float = 0, high: float = MODEST_RATIO) -> Vec:
    """Like `_known_ratio`, for scales that may change. `formula` is about their product over the last of them."""
    positions = [quantization_of(info).position for info in tensors]
    if all(each is None for each in positions) or not all(map(quantized.has_modest_scales, tensors)):
        ratio = _known_ratio(formula, *tensors, low=low, high=high)
        return _double(ratio) if isinstance(ratio, np.float64) else _single(ratio)
    powers = [*[1] * (len(tensors) - 1), -1]
    factors = list(zip(tensors, positions, powers, strict=True))
    known = math.prod([float(known_scale(info)) ** power for info, position, power in factors if position is None])
    varying = tuple([(position, power) for _, position, power in factors if position is not None])
    value: Vec = formula(*[scale_of(info, F32) for info in tensors])
    return value.product_within(varying, low / known, high / known)


def _wide(scale: Any) -> Any:
    return scale.to(F64) if isinstance(scale, Vec) else np.float64(scale)


def _exponent(value: Vec) -> Vec:
    """That of `math.frexp`, for a normal float32."""
    return (value.view(I32) >> 23) - 126


def _single(value: Any) -> Vec:
    return Vec.parameter(value, F32)


def _double(value: Any) -> Vec:
    return Vec.parameter(value, F64)


def _stored(codes: Vec, result: TensorInfo) -> Vec:
    return Exact(codes, I32.min, I32.max).stored(codes_type(result))


def _quantized_multiplier(ratio: Vec) -> tuple[Vec, Vec]:
    """A positive float64 as `multiplier * 2**(exponent - 31)`. Rounding its bits carries into the exponent."""
    bits = ratio.min(2.0**20).view(I64) + (1 << 21)
    return (bits >> 22 & (1 << 30) - 1 | 1 << 30).to(I32), (bits >> 52).to(I32) - 1022


def _rounded_twice(x: Vec, ratio: Vec, *, may_grow: bool) -> Vec:
    """LiteRT's MultiplyByQuantizedMultiplier on 32-bit lanes, saturating where that would overflow."""
    multiplier, exponent = _quantized_multiplier(ratio)
    if may_grow:
        limit = Vec.constant(I32.max, I32) >> exponent.max(0)
        x = x.min(limit).max(~limit) << exponent.max(0)
    product = x.mul_fractions((exponent < -31).select(0, multiplier))
    shift = (-exponent).max(0).min(31).view(U32)
    magnitude = (abs(product).view(U32) + (Vec.constant(1, U32) << shift >> 1) >> shift).view(I32)
    return (product < 0).select(-magnitude, magnitude)


def _litert_codes(result: TensorInfo, x: Vec, ratio: Vec) -> Vec:
    """The codes of `x * ratio`, with an estimate where one suits.

    That uses the fact that rounding twice is rounding once after a push away from zero, by half a unit of the first
    rounding.
    """
    codes = offset(_rounded_twice(x, ratio, may_grow=True), result)
    if not quantized.suits_estimates(result):
        return codes
    multiplier, exponent = _quantized_multiplier(ratio)
    push, value = (exponent < 0).select((2.0**30 / multiplier.to(F64)).to(F32), 0), x.to(F32)
    return quantized.estimated(codes, result, (value + push.copysign(value), quantized.ratio_lanes(ratio)))


def _product_ratio(a: Any, b: Any, result: Any) -> Any:
    return a * b / result


def _litert_mul(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    ratio = _ratio(lambda *scales: _product_ratio(*map(_wide, scales)), a.info, b.info, result)
    return _litert_codes(result, byte_product(a, b), ratio)


def _xnnpack_mul_ratio(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    return _ratio(_product_ratio, a.info, b.info, result, low=2**-16, high=2**8)


def _xnnpack_mul(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    """The formula is fastk's own, within the range that XNNPACK accepts."""
    return offset((byte_product(a, b).to(F32) * _xnnpack_mul_ratio(result, a, b)).round_to(I32), result)


def _xnnpack_arm64_mul(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    """The exact product with the float32 ratio, ties up. Each half of its significand keeps within 32 bits."""
    ratio = _xnnpack_mul_ratio(result, a, b)
    high, low = ratio.view(I32) >> 12 & 0x7FF | 0x800, ratio.view(I32) & 0xFFF
    product, shift = byte_product(a, b), 12 - _exponent(ratio)
    return offset(product * high + (product * low >> 12) + (Vec.constant(1, I32) << shift - 1) >> shift, result)


def _onnxruntime_mul(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    ratio = _ratio(_product_ratio, a.info, b.info, result)
    return _stored((byte_product(a, b).to(F32) * ratio + zero_point_of(result, F32)).round_to(I32), result)


def _onnxruntime_arm64_mul(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    ratio = _ratio(_product_ratio, a.info, b.info, result)
    return _stored(byte_product(a, b).to(F32).fma(ratio, zero_point_of(result, F32)).round_to(I32), result)


def _torch_mul(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    ratio = _ratio(lambda sa, sb, so: sa * sb * (1 / so), a.info, b.info, result)
    return offset((byte_product(a, b).to(F32) * ratio).round_to(I32), result)


def _acl_mul(result: TensorInfo, a: Operand, b: Operand, scale: Real = 1) -> Vec:
    """In fixed point with 18 fraction bits where that cannot overflow, and otherwise in float32."""
    factor, zero_point = np.float32(as_float(scale, 32)), quantization_of(result).zero_point
    ratio = _known_ratio(lambda sa, sb, so: sa * sb / so * factor, a.info, b.info, result)
    if 65536 * ratio + np.float32(zero_point) <= 8191:
        return offset(byte_product(a, b) * Vec.parameter(int(ratio * 2**18), I32) + 163840 >> 18, result)
    inverse = _known_ratio(lambda so: 1 / (so / factor), result, high=math.inf)
    x, y = (centred(each).to_float(F32) * scale_of(each.info, F32) for each in (a, b))
    return quantized.to_codes(x * y * _single(inverse), result)


def _litert_add(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    """The operand of the larger scale has the ratio 1/2, which is exact."""
    first, second = (scale_of(each.info, F64) for each in (a, b))
    codes = [from_lowest(each) for each in (a, b)]
    points = [zero_point_of(each.info, I32, -codes_type(each.info).min) for each in (a, b)]
    larger, smaller = (
        (first >= second).select(*codes[::step]).to(I32) - (first >= second).select(*points[::step]) for step in (1, -1)
    )
    total = (larger << 19) + _rounded_twice(smaller << 20, first.min(second) / (first.max(second) * 2), may_grow=False)
    each_ratio = [_ratio(lambda s, so: _wide(s) / _wide(so), each.info, result, high=2**19) for each in (a, b)]
    ratio = each_ratio[0].max(each_ratio[1]) * 2.0**-19
    if any(quantization_of(info).position is not None for info in (a.info, b.info, result)):
        return offset(_rounded_twice(total, ratio, may_grow=True), result).general()
    scales = [float(quantization_of(each.info).scale) for each in (a, b)]
    exact = offset(_rounded_twice(total, ratio, may_grow=max(scales) > 2**18 * float(known_scale(result))), result)
    ratios = np.divide(scales, quantization_of(result).scale)
    # Terms may cancel, so the error follows their size and not the sum's.
    margin = estimates.MARGIN << max(math.frexp(sum(ratios))[1], 0)
    ties = abs(np.outer(ratios, np.arange(256)) % 1 - 0.5) < margin * 2.0**-16
    if margin > _WIDEST_MARGIN or np.count_nonzero(ties) > _MOST_TIES:
        return exact
    terms = [(centred_floats(each), quantized.ratio_lanes(_double(r))) for each, r in zip((a, b), ratios, strict=True)]
    return quantized.estimated(exact, result, *terms, margin=Vec.parameter(margin, U16))


def _weighted_sum(a: Operand, b: Operand, multipliers: Sequence[Vec], start: VecLike) -> Vec:
    """`start` plus each operand's distance from its zero point, times its multiplier."""
    ma, mb = multipliers
    za, zb = (zero_point_of(each.info, I32) - int(codes_type(each.info).min) for each in (a, b))
    return -(za * ma) - zb * mb + start + from_lowest(a).to(I32) * ma + from_lowest(b).to(I32) * mb


def _xnnpack_add(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    ratios = [_ratio(operator.truediv, each.info, result, low=2**-10, high=2**8) for each in (a, b)]
    shift = 21 - _exponent(ratios[0].max(ratios[1]))
    multipliers = [(ratio * (shift + 127 << 23).view(F32)).round_to(I32) for ratio in ratios]
    return offset(_weighted_sum(a, b, multipliers, Vec.constant(1, I32) << shift - 1) >> shift, result)


def _onnxruntime_arm64_add(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    """Integer multipliers, with ties away from zero. Outside their range it takes a scalar loop, which is left out."""
    ratios = [float(_known_ratio(np.divide, each.info, result, low=2**-14, high=2**8)) for each in (a, b)]
    shift = 22 - math.frexp(max(ratios))[1]
    multipliers = [round(ratio * 2**shift) for ratio in ratios]
    if shift > 31 or max(multipliers) == 1 << 22:
        raise ValidationError(
            f"the scales give a ratio of {max(ratios)}, but this convention does not cover one under 2**-10 or "
            "within two places below a power of two; use other scales, or no convention"
        )
    total = _weighted_sum(a, b, [Vec.parameter(each, I32) for each in multipliers], 0)
    # The sum may fill its 32 bits, so the half is added after all but the last bit is shifted out.
    return offset((total + (total >> 31) >> Vec.parameter(shift - 1, I32)) + 1 >> 1, result)


def _varying(a: Operand, b: Operand) -> list[tuple[bool, bool]]:
    """Whether each operand varies along each axis on which either does, from the last."""
    extents = zip_longest(reversed(a.info.shape), reversed(b.info.shape), fillvalue=1)
    return [(m != 1, n != 1) for m, n in extents if m != 1 or n != 1]


def _onnxruntime_add(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    """Its kernel broadcasts only the second operand, so a first one that is constant along a row takes that place."""
    axes = _varying(a, b)
    if not axes or not axes[0][0]:
        a, b = b, a
    ra, rb = (_ratio(operator.truediv, each.info, result) for each in (a, b))
    za, zb, zo = (zero_point_of(info, F32) for info in (a.info, b.info, result))
    x, y = (code_floats(each) for each in (a, b))
    return _stored(x.fma(ra, y.fma(rb, zo - ra.fma(za, rb * zb))).round_to(I32), result)


def _torch_add(result: TensorInfo, a: Operand, b: Operand) -> Vec:
    def real(each: Operand) -> Vec:
        ratio = _ratio(lambda scale, so: scale * 512 * (1 / so) / 512, each.info, result)  # No sum may overflow.
        scale = (ratio >= 0).select(scale_of(each.info, F32), 0)  # This keeps the ratio's note.
        return code_floats(each).fma(scale, -scale * zero_point_of(each.info, F32))

    codes = offset(((real(a) + real(b)) * (1 / scale_of(result, F32))).round_to(I32), result)
    if len(set(_varying(a, b))) <= 1:  # PyTorch then sees all elements as one row.
        return codes
    shape = broadcast_shape([a.info.shape, b.info.shape])
    axis = next(axis for axis in range(-1, -len(shape) - 1, -1) if shape[axis] != 1)
    if shape[axis] % TORCH_VECTOR:
        raise ValidationError(
            f"convention 'torch' of add does not broadcast rows of {shape[axis]}, since PyTorch rounds the end of "
            f"each by another formula; use rows of a multiple of {TORCH_VECTOR}, or operands of one shape"
        )
    return codes.in_multiples(axis, TORCH_VECTOR)


def _divided(x: Vec, result: TensorInfo) -> Vec:
    scale = scale_of(result, F32)
    return x.quotient(scale) if quantized.has_modest_scales(result) else x / scale


def _litert_quantize(result: TensorInfo, x: Vec) -> Vec:
    """On x86, what 32 bits cannot hold converts to their minimum, and adding the zero point wraps."""
    steps = _divided(x, result)
    away = (steps + Vec.constant(0.5 - 2**-25, F32).copysign(steps)).to(I32)
    codes = _stored((abs(steps) < 2**31).select(away, I32.min) + zero_point_of(result, I32), result)
    return quantized.with_estimate(codes, x, result)


def _xnnpack_quantize(result: TensorInfo, x: Vec) -> Vec:
    return offset((x * (1 / scale_of(result, F32))).min(1024).max(-1024).round_to(I32), result)


def _xnnpack_arm64_quantize(result: TensorInfo, x: Vec) -> Vec:
    return quantized.to_codes(x * (1 / scale_of(result, F32)), result)


def _onnxruntime_quantize(result: TensorInfo, x: Vec) -> Vec:
    if not quantized.has_modest_scales(result):
        return offset(_divided(x, result).max(-1024).min(1024).round_to(I32), result)
    limit = scale_of(result, F32) * 1024
    return quantized.with_estimate(offset(_divided(x.max(-limit).min(limit), result).round_to(I32), result), x, result)


def _torch_quantize(result: TensorInfo, x: Vec) -> Vec:
    codes = x.fma(1 / scale_of(result, F32), zero_point_of(result, F32))
    return quantized.with_estimate(_stored(codes.min(1024).max(-1024).round_to(I32), result), x, result)


def _litert_requantize(result: TensorInfo, x: Operand, scale: Real = 1) -> Vec:
    steps = centred(x)
    if steps.high > I32.max:
        raise ValidationError("convention 'litert' takes 32-bit accumulators as int32 with zero point 0")
    return _litert_codes(result, steps.vec.to(I32), quantized.ratio_of(x.info, result, scale))


def _float_requantize(result: TensorInfo, x: Operand, scale: Real = 1) -> Vec:
    """The last step of the matrix products of XNNPACK and onnxruntime."""
    if codes_type(x.info).bits != 32 or not quantization_of(x.info).form.is_symmetric:
        raise ValidationError("this convention of requantize takes int32 accumulators with zero point 0")
    ratio = floating.in_lanes(scale, F32) * scale_of(x.info, F32) / scale_of(result, F32)
    return quantized.to_codes(centred(x).vec.to(F32) * ratio, result)


def _xnnpack_arm64_requantize(result: TensorInfo, x: Operand, scale: Real = 1) -> Vec:
    if not codes_type(result).signed:
        raise ValidationError(
            "convention 'xnnpack_arm64' of requantize needs an int8 result, since XNNPACK rounds uint8 layers "
            "differently from core to core"
        )
    return _float_requantize(result, x, scale)


MUL: Formulas = {
    Convention.LITERT: _litert_mul,
    Convention.XNNPACK: _xnnpack_mul,
    Convention.XNNPACK_ARM64: _xnnpack_arm64_mul,
    Convention.ONNXRUNTIME: _onnxruntime_mul,
    Convention.ONNXRUNTIME_ARM64: _onnxruntime_arm64_mul,
    Convention.TORCH: _torch_mul,
    Convention.ACL: _acl_mul,
}
ADD: Formulas = {
    Convention.LITERT: _litert_add,
    Convention.XNNPACK: _xnnpack_add,
    Convention.XNNPACK_ARM64: _xnnpack_add,
    Convention.ONNXRUNTIME: _onnxruntime_add,
    Convention.ONNXRUNTIME_ARM64: _onnxruntime_arm64_add,
    Convention.TORCH: _torch_add,
}
QUANTIZE: Formulas = {
    Convention.LITERT: _litert_quantize,
    Convention.XNNPACK: _xnnpack_quantize,
    Convention.XNNPACK_ARM64: _xnnpack_arm64_quantize,
    Convention.ONNXRUNTIME: _onnxruntime_quantize,
    Convention.ONNXRUNTIME_ARM64: _onnxruntime_quantize,
    Convention.TORCH: _torch_quantize,
}
REQUANTIZE: Formulas = {
    Convention.LITERT: _litert_requantize,
    Convention.XNNPACK: _float_requantize,
    Convention.XNNPACK_ARM64: _xnnpack_arm64_requantize,
    Convention.ONNXRUNTIME: _float_requantize,
    Convention.ONNXRUNTIME_ARM64: _float_requantize,
}
#: The formulas that take the option `scale`.
TAKE_SCALE = (_acl_mul, *REQUANTIZE.values())
