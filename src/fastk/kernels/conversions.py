"""The elementwise operations whose purpose is the result's type: cast, quantize, dequantize, requantize."""

from collections.abc import Sequence

from fastk.arithmetic import floating, quantized
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.operand import Operand, Source
from fastk.arithmetic.rounding import to_float64
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.policies import Convention, ConvertPolicy, RoundingPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.formats.codec import compute_lane, encode
from fastk.jit.lane import F32, F64, U8, Lane
from fastk.jit.vec import Vec
from fastk.kernels import evaluation
from fastk.kernels.elementwise import Elementwise, infos_of, is_per_axis
from fastk.kernels.evaluation import Request
from fastk.kernels.options import Options

_BYTE_CODES = (DataType.QASYMM8, DataType.QASYMM8_SIGNED)
_EVEN = RoundingPolicy.TO_NEAREST_EVEN


def exact_lane(request: Request) -> Lane:
    """The narrowest lane that holds the source, so that the only rounding is to the result."""
    if not request.types or request.result.is_quantized:
        return F64
    source = request.types[0]
    is_direct = source.kind is Kind.INTEGER and request.result.data_type in (DataType.F32, DataType.C64)
    return (
        F32
        if (is_direct and request.options.rounding is _EVEN) or source.kind is Kind.QUANTIZED
        else compute_lane(source)
    )


def _only_source(request: Request) -> Operand:
    (source,) = request.sources
    assert isinstance(source, Operand)
    return source


class Cast(Elementwise):
    def default_type(self, sources: Sequence[Source], options: Options) -> ElementType:
        raise ValidationError("cast needs the result's type; give dtype, out or dst")

    def integers_from_codes(self, request: Request) -> Vec:
        raise ValidationError("x is a QTensor; cast it to a float, use fastk.requantize, or take its codes from .data")

    def evaluate(self, request: Request) -> Vec:
        (source,), element = request.sources, request.result.data_type
        options, own = request.options, next(iter(request.types), None)
        _check_policies(element, options)
        if isinstance(source, Operand) and own is not None:
            if own.kind is Kind.QUANTIZED and element.kind is Kind.QUANTIZED:
                return quantized.requantize(request.result, source, rounding=options.rounding)
            if own is element and not options.saturate:
                return source.stored
            if element is DataType.BOOL and own.kind is not Kind.QUANTIZED:
                return is_nonzero(source).to(U8)
        if element.kind not in (Kind.FLOAT, Kind.COMPLEX):
            return super().evaluate(request)
        value = _castable(source, request)
        if element.kind is Kind.FLOAT:
            is_real = value.lane.kind != "c"
            return encode(value, element, options.saturate, options.rounding) if is_real else super().evaluate(request)
        if options.saturate is None and options.rounding is _EVEN:
            return evaluation.stored_value(value, request)
        value, part = floating.promoted(value), DataType.F32 if element is DataType.C64 else DataType.F64
        real, imag = (encode(each, part, options.saturate, options.rounding) for each in (value.real(), value.imag()))
        return real.with_imag(imag)


def _check_policies(element: ElementType, options: Options) -> None:
    if options.overflow is ConvertPolicy.WRAP and (element.kind is not Kind.INTEGER or element is DataType.BOOL):
        raise ValidationError(f"overflow is 'wrap', but {element} does not wrap; leave it at 'saturate'")
    if options.saturate is not None and element.kind not in (Kind.FLOAT, Kind.COMPLEX):
        raise ValidationError(f"saturate is for floats, but the result is {element}; integers take overflow=")
    if options.rounding is not _EVEN and element is DataType.BOOL:
        raise ValidationError(f"rounding is '{options.rounding}', but a cast to bool tests for zero; leave it out")


def _castable(source: Source, request: Request) -> Vec:
    """Floats that round to the result as the source does."""
    element, rounding, lane = request.result.data_type, request.options.rounding, exact_lane(request)
    if isinstance(source, Operand) and source.info.data_type in (DataType.S64, DataType.U64) and lane == F64:
        if element.bits <= (64 if element.kind is Kind.COMPLEX else 32):
            return floating.rounded_to_odd(source.stored)
        if rounding is not _EVEN:
            return to_float64(source.stored, rounding)
    return evaluation.float_value(source, lane)


def is_nonzero(source: Operand) -> Vec:
    element = source.info.data_type
    if element.kind is Kind.INTEGER:
        exact = evaluation.exact_value(source)
        assert isinstance(exact, Exact)
        return (source.stored if element is DataType.BOOL else exact.vec).not_equal(0)
    value = evaluation.float_value(source, compute_lane(element))
    return value.real().not_equal(0) | value.imag().not_equal(0) if value.lane.kind == "c" else value.not_equal(0)


class Dequantize(Elementwise):
    def default_type(self, sources: Sequence[Source], options: Options) -> ElementType:
        return DataType.F32

    def evaluate(self, request: Request) -> Vec:
        source, element = _only_source(request), request.result.data_type
        if not source.info.is_quantized:
            raise ValidationError(f"t is a plain {source.info.data_type} array; use QTensor(codes, quantization)")
        if element.kind is not Kind.FLOAT:
            raise ValidationError(f"the result is {element}, but real values need a float dtype or a format")
        # The values are finite, so only a type whose range is narrower can overflow.
        is_wide = element in (DataType.F32, DataType.F64)
        is_safe = is_wide or (element is DataType.BF16 and quantized.has_modest_scales(source.info))
        saturates = isinstance(element, DataType) and not is_safe
        return encode(quantized.dequantize(source), element, saturates or None)


def _check_quantized_result(request: Request) -> None:
    if not request.result.is_quantized:
        raise ValidationError(f"the result is a plain {request.result.data_type}; give q, a QuantizationInfo")


class Quantize(Elementwise):
    def default_type(self, sources: Sequence[Source], options: Options) -> ElementType:
        return DataType.U8

    def evaluate(self, request: Request) -> Vec:
        source = _only_source(request)
        _check_quantized_result(request)
        if source.info.data_type.kind is Kind.COMPLEX:
            raise ValidationError(f"x is {source.info.data_type}; quantize its .real and .imag parts separately")
        convention, rounding = request.options.convention, request.options.rounding
        if convention:
            if rounding is not _EVEN:
                raise ValidationError(f"rounding is '{rounding}', but convention '{convention}' has its own; give one")
            return self.by_convention(request, source.stored)
        if source.info.is_quantized:
            return quantized.requantize(request.result, source, rounding=rounding)
        value = evaluation.float_value(source, compute_lane(source.info.data_type))
        return quantized.quantize(value, request.result, rounding)

    def convention_needs(self, request: Request) -> str | None:
        if request.types != [DataType.F32] or request.result.data_type not in _BYTE_CODES:
            return "float32 values and 8-bit codes"
        takes_axes = request.options.convention is Convention.ONNXRUNTIME
        return "per-tensor parameters" if is_per_axis(request.result) and not takes_axes else None


class Requantize(Elementwise):
    def default_type(self, sources: Sequence[Source], options: Options) -> ElementType:
        return infos_of(sources)[0].data_type.plain

    def evaluate(self, request: Request) -> Vec:
        source = _only_source(request)
        if not source.info.is_quantized:
            if source.info.data_type.kind is not Kind.INTEGER:
                raise ValidationError(f"t is {source.info.data_type}; use a QTensor, or fastk.quantize")
            accumulators = TensorInfo.checked(source.info.shape, source.info.data_type, QuantizationInfo(1))
            source = source._replace(info=accumulators)
        _check_quantized_result(request)
        if request.options.convention:
            return self.by_convention(request._replace(sources=[source]), source)
        return quantized.requantize(request.result, source, request.options.scale)

    def convention_needs(self, request: Request) -> str | None:
        if request.types[0] not in (*_BYTE_CODES, DataType.QASYMM32_SIGNED):
            return "8-bit codes or int32 accumulators"
        if request.result.data_type not in _BYTE_CODES or is_per_axis(request.result):
            return "an 8-bit result with per-tensor parameters"
        return None
