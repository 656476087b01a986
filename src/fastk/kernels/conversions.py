"""The elementwise operations whose purpose is the result's type: cast, quantize, dequantize, requantize."""

from collections.abc import Sequence

from fastk.arithmetic import floating, quantized
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.operand import Operand, Source
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.policies import Convention
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.formats.codec import compute_lane
from fastk.jit.lane import F32, F64, U8, Lane
from fastk.jit.vec import Vec
from fastk.kernels import evaluation
from fastk.kernels.elementwise import Elementwise, infos_of, is_per_axis
from fastk.kernels.evaluation import Request
from fastk.kernels.options import Options

_BYTE_CODES = (DataType.QASYMM8, DataType.QASYMM8_SIGNED)


def exact_lane(request: Request) -> Lane:
    """The narrowest lane that holds the source, so that the only rounding is to the result."""
    if not request.types or request.result.is_quantized:
        return F64
    source = request.types[0]
    is_direct = source.kind is Kind.INTEGER and request.result.data_type in (DataType.F32, DataType.C64)
    return F32 if is_direct or source.kind is Kind.QUANTIZED else compute_lane(source)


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
        if not isinstance(source, Operand) or source.info.is_quantized:
            return super().evaluate(request)
        own = source.info.data_type
        if own is element and not request.options.saturate:
            return source.stored
        if element is DataType.BOOL:
            return is_nonzero(source).to(U8)
        is_narrow = element.kind is Kind.FLOAT and element.bits <= 32 and element is not DataType.F32
        if is_narrow and own in (DataType.S64, DataType.U64):
            return evaluation.stored_value(floating.rounded_to_odd(source.stored), request)
        return super().evaluate(request)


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
        return evaluation.stored_value(quantized.dequantize(source), request)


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
        if request.options.convention:
            return self.by_convention(request, source.stored)
        if source.info.is_quantized:
            return quantized.requantize(request.result, source)
        return quantized.quantize(evaluation.float_value(source, compute_lane(source.info.data_type)), request.result)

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
