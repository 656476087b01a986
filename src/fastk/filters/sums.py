"""The two steps that all filters share: a weighted sum of neighbours, and rounding that to the type of the input.

Integers stay exact between the two. So do codes, as the number of steps from their zero point.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, reduce
from operator import add
from typing import Any

from fastk.arithmetic.computed import Computed, exact_value, is_exact
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.integer import whole
from fastk.arithmetic.operand import Operand
from fastk.arithmetic.quantized import centred, codes_type, known_scale, scale_of, zero_point_of
from fastk.arithmetic.rounding import IntegerResult
from fastk.arithmetic.strategies import stored, to_float
from fastk.core.data_type import DataType, Kind
from fastk.core.policies import Convention, RoundingPolicy
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo, broadcast_shape
from fastk.formats.codec import compute_lane
from fastk.ir.lane import F32, F64, I32, U8, Lane
from fastk.ir.vec import Vec
from fastk.kernels import results
from fastk.kernels.elementwise import Elementwise, is_per_axis, traced
from fastk.kernels.operation import OPERATIONS
from fastk.kernels.options import Options


def _has_steps(x: Operand) -> bool:
    return x.info.is_quantized and not x.info.data_type.has_float_codes


def _exact(value: Formula, sources: Sequence[Any]) -> Computed:
    """Its type only stands in, and is one that leaves float32 as it is."""
    infos = [each.info for each in sources if isinstance(each, Operand)]
    integers = [each for each in sources if is_exact(each)] or [
        Operand(TensorInfo((), DataType.S16), sources[0].stored)
    ]
    return Computed.of(
        value, integers, TensorInfo.checked(broadcast_shape([each.shape for each in infos]), DataType.S16)
    )


def _widened(x: Operand) -> Operand:
    """An exact value, or floats of the precision in which to add them."""
    if _has_steps(x):
        return _exact(Formula.of(centred(x, 16)), [x])
    if x.info.is_quantized:
        return traced("dequantize", x)
    if is_exact(x) or x.info.data_type.kind is Kind.COMPLEX:
        return x
    return traced("cast", x, dtype=DataType.F32 if compute_lane(x.info.data_type) == F32 else DataType.F64)


@dataclass(frozen=True, eq=False, kw_only=True)
class _WeightedSum(Elementwise):
    """Its sources are `count` neighbours, and then a weight for each unless all are 1. Floats are added in order."""

    count: int
    #: If set, the weights are arrays that are not negative, and that add up to no more than this.
    most: int

    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Operand:
        taps, weights = list(map(_widened, sources[: self.count])), sources[self.count :]
        if not is_exact(taps[0]):
            wide = taps[0].info.data_type
            terms = [traced("mul", *pair, dtype=wide) for pair in zip(taps, weights, strict=True)] if weights else taps
            return reduce(lambda a, b: traced("add", a, b), terms)
        values = list(map(exact_value, taps))
        pairs = zip(values, map(exact_value, weights), strict=False)
        total = reduce(add, [value * weight for value, weight in pairs] if weights else values)
        if self.most and (known := total.known) and (own := values[0].known):  # The weights' types give looser bounds.
            low, high = (int(end * self.most / own.unit) for end in own.bounds)
            low, high = min(low, 0), max(high, 0)
            total = Formula.of(Exact(known.in_units(own.unit).vec.to(lane_for(low, high)), low, high)) * own.unit
        return _exact(total, [*taps, *weights])

    def __reduce__(self) -> tuple[Any, ...]:
        return _summing, (self.count, len(self.sources) > self.count, self.most)


@cache
def _summing(count: int, is_weighted: bool, most: int) -> _WeightedSum:
    return _WeightedSum(
        name="filter", sources=("x",) * count + ("a weight",) * count * is_weighted, count=count, most=most
    )


def weighted_sum(taps: Sequence[Any], weights: Sequence[Any] = (), most: int = 0) -> Any:
    """The sum of traced values, each times its weight if there are weights."""
    return taps[0].tape.record(_summing(len(taps), bool(weights), most), [*taps, *weights], [], {})


class _Ones(Elementwise):
    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Operand:
        return _exact(Formula.of(Exact(Vec.constant(1, U8), 0, 1)), sources)


class _Finished(Elementwise):
    """Rounds a sum. Its second source is any of the neighbours, whose type the result has by default."""

    def trace(self, sources: Sequence[Any], dst: TensorInfo | None, options: Options) -> Operand:
        value, model = sources
        element = results.requested_type(dst, options) or self.default_type([model], options)
        q = results.requested_quantization(dst, options)
        are_codes = element.kind is not Kind.FLOAT or element.plain is model.info.data_type.plain
        if model.info.is_quantized and are_codes:
            q = q or model.info.quantization
        result = results.result_info(results.broadcast_into([value.info.shape], dst), element, q, dst)
        if options.convention:
            return Operand(result, _by_convention(value, model, result, options.convention))
        if not _has_steps(model):
            return traced("quantize" if q else "cast", value, dst=result)
        steps, own = exact_value(value), model.info.quantization
        if q == own and not result.data_type.has_float_codes:
            return Operand(result, _codes(steps, result))
        if is_per_axis(model.info) or is_per_axis(result) or result.data_type.has_float_codes:
            real = Operand(
                TensorInfo.checked(result.shape, DataType.F64), to_float(steps, F64) * scale_of(model.info, F64)
            )
            return traced("quantize" if q else "cast", real, dst=result)
        real_value = steps * Fraction(float(known_scale(model.info)))
        if q is None:
            return traced("cast", _exact(real_value, [value]), dst=result)
        return Operand(result, _codes(real_value / Fraction(float(known_scale(result))), result))


def _zero_point(info: TensorInfo) -> Exact:
    element = codes_type(info)
    lane = Lane("i", max(lane_for(-element.max, element.max).bits, 16))
    return Exact(zero_point_of(info, lane), element.min, element.max)


def _codes(steps: Formula, result: TensorInfo) -> Vec:
    return (whole(steps, RoundingPolicy.TO_NEAREST_EVEN) + _zero_point(result)).stored(codes_type(result))


def _by_convention(mean: Operand, model: Operand, result: TensorInfo, convention: Convention) -> Vec:
    """LiteRT averages the codes themselves. onnxruntime averages real values, which `mean` then has."""
    infos = model.info, result
    if {each.data_type for each in infos} not in ({DataType.QASYMM8}, {DataType.QASYMM8_SIGNED}) or any(
        map(is_per_axis, infos)
    ):
        raise ValidationError(f"convention '{convention}' needs 8-bit codes with per-tensor parameters, in and out")
    if convention is Convention.LITERT:
        if result.quantization != model.info.quantization:
            raise ValidationError("convention 'litert' keeps the parameters of x; leave out quantization=")
        rounding = IntegerResult(codes_type(result), rounding=RoundingPolicy.TO_NEAREST_AWAY)
        return stored(exact_value(mean) + Formula.of(_zero_point(result)), rounding)
    codes, element = mean.stored / scale_of(result, F32) + zero_point_of(result, F32), codes_type(result)
    return Exact(codes.max(element.min).min(element.max).round_to(I32), element.min, element.max).stored(element)


_ONES = OPERATIONS["ones"] = _Ones(name="ones", sources=("x",))
_FINISHED = OPERATIONS["filtered"] = _Finished(name="filtered", sources=("x", "x"))


def ones_like(x: Any) -> Any:
    return x.tape.record(_ONES, [x], [], {})


def finished(value: Any, model: Any, **options: Any) -> Any:
    """A traced sum in the type of `model`, unless `options` or the call's `out` name another."""
    return value.tape.record(_FINISHED, [value, model], [], options)
