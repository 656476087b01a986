"""Between real values and codes: `quantize` and `dequantize`."""

from collections.abc import Sequence

from fastk.arithmetic import conventions, quantized
from fastk.arithmetic.operand import Operand, OperandLike, Unpacked
from fastk.core.data_type import DataType, ElementType, Kind, TypeLike
from fastk.core.policies import Convention, RoundingPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor, Tensor
from fastk.formats import codec
from fastk.formats.codec import compute_lane, encode
from fastk.ir.vec import Vec
from fastk.kernels import evaluation
from fastk.kernels.elementwise import Elementwise, is_per_axis
from fastk.kernels.evaluation import Request
from fastk.kernels.function import declared
from fastk.kernels.function_kernel import FunctionKernel
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.options import Options
from fastk.ops.stochastic import Rounds

BYTE_CODES = (DataType.QASYMM8, DataType.QASYMM8_SIGNED)
_EVEN = RoundingPolicy.TO_NEAREST_EVEN


def only_source(request: Request) -> Operand:
    (source,) = request.sources
    assert isinstance(source, Operand)
    return source


def check_quantized_result(request: Request) -> None:
    if not request.result.is_quantized:
        raise ValidationError(f"the result is a plain {request.result.data_type}; give q, a QuantizationInfo")


def check_rounds_by_itself(request: Request) -> None:
    convention, rounding = request.options.convention, request.options.rounding
    if convention and rounding is not _EVEN:
        raise ValidationError(f"rounding is '{rounding}', but convention '{convention}' has its own; give one")


class Quantize(Rounds):
    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        return DataType.U8

    def evaluate(self, request: Request) -> Vec:
        source = only_source(request)
        check_quantized_result(request)
        if source.info.data_type.kind is Kind.COMPLEX:
            raise ValidationError(f"x is {source.info.data_type}; quantize its .real and .imag parts separately")
        check_rounds_by_itself(request)
        rounding = request.options.rounding
        if request.options.convention:
            return self.by_convention(request, source.stored)
        if source.info.is_quantized:
            return codec.requantize(request.result, source, rounding=rounding)
        value = evaluation.float_value(source, compute_lane(source.info.data_type))
        return codec.quantize(value, request.result, rounding)

    def convention_needs(self, request: Request) -> str | None:
        if request.types != [DataType.F32] or request.result.data_type not in BYTE_CODES:
            return "float32 values and 8-bit codes"
        takes_axes = request.options.convention in (Convention.ONNXRUNTIME, Convention.ONNXRUNTIME_ARM64)
        return "per-tensor parameters" if is_per_axis(request.result) and not takes_axes else None


@declared(Quantize(conventions=conventions.QUANTIZE))
def quantize(
    x: TensorLike,
    quantization: QuantizationInfo | None = None,
    dtype: TypeLike | None = None,
    *,
    rounding: RoundingPolicy | str = "to_nearest_even",
    convention: Convention | str | None = None,
    seed: int | None = None,
    out: Out = None,
) -> QTensor:
    """`fastk.quantize` with given parameters. The public function takes schemes too."""


class CpuQuantizeKernel(FunctionKernel, function=quantize, first=["convention"]):
    """The `Kernel` of `quantize`."""


class Dequantize(Elementwise):
    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        return DataType.F32

    def evaluate(self, request: Request) -> Vec:
        source, element = only_source(request), request.result.data_type
        is_packed = isinstance(source, Unpacked)
        if not source.info.is_quantized and not is_packed:
            raise ValidationError(f"t is a plain {source.info.data_type} array; use QTensor(codes, quantization)")
        if element.kind is not Kind.FLOAT:
            raise ValidationError(f"the result is {element}, but real values need a float dtype or a format")
        # The values are finite, so only a type whose range is narrower can overflow.
        is_wide = element in (DataType.F32, DataType.F64)
        is_safe = is_wide or (element is DataType.BF16 and not is_packed and quantized.has_modest_scales(source.info))
        saturates = isinstance(element, DataType) and not is_safe
        return encode(source.stored if is_packed else codec.dequantize(source), element, saturates or None)


@declared(Dequantize())
def dequantize(t: TensorLike, dtype: TypeLike | None = None, *, out: Out = None) -> Tensor:
    """The real values of the `QTensor` `t`: `(code - zero_point) * scale` in float32, then cast to `dtype`.

    `dtype` is a float type or a format, and by default float32. Both steps saturate, so finite codes give finite
    values.

    >>> dequantize(QTensor(np.int8([120, -128]), QuantizationInfo(0.5, -100)))
    array([110., -14.], dtype=float32)
    """


class CpuDequantizeKernel(FunctionKernel, function=dequantize):
    """The `Kernel` of `dequantize`."""
