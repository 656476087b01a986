"""`requantize`: codes or accumulators with other parameters."""

from collections.abc import Sequence

from fastk.arithmetic import conventions, floating
from fastk.arithmetic.operand import OperandLike, Unpacked, infos_of
from fastk.core.data_type import DataType, ElementType, Kind, TypeLike
from fastk.core.policies import Convention, RoundingPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import QTensor
from fastk.formats import codec
from fastk.ir.lane import F64
from fastk.ir.vec import Vec
from fastk.kernels.elementwise import Elementwise, is_per_axis
from fastk.kernels.evaluation import Request
from fastk.kernels.function import declared
from fastk.kernels.function_kernel import FunctionKernel
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.options import Options
from fastk.ops.conversions import BYTE_CODES, check_quantized_result, check_rounds_by_itself, only_source


class Requantize(Elementwise):
    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        return infos_of(sources)[0].data_type.plain

    def evaluate(self, request: Request) -> Vec:
        source, convention, rounding = only_source(request), request.options.convention, request.options.rounding
        check_rounds_by_itself(request)
        if isinstance(source, Unpacked) and not convention:
            check_quantized_result(request)
            value = floating.mul(source.stored.to(F64), Vec.constant(1, F64), request.options.scale)
            return codec.quantize(value, request.result, rounding)
        if not source.info.is_quantized:
            if source.info.data_type.kind is not Kind.INTEGER:
                raise ValidationError(f"t is {source.info.data_type}; use a QTensor, or fastk.quantize")
            accumulators = TensorInfo.checked(source.info.shape, source.info.data_type, QuantizationInfo(1))
            source = source._replace(info=accumulators)
        check_quantized_result(request)
        if convention:
            return self.by_convention(request._replace(sources=[source]), source)
        return codec.requantize(request.result, source, request.options.scale, rounding=rounding)

    def convention_needs(self, request: Request) -> str | None:
        if request.types[0] not in (*BYTE_CODES, DataType.QASYMM32_SIGNED):
            return "8-bit codes or int32 accumulators"
        if request.result.data_type not in BYTE_CODES or is_per_axis(request.result):
            return "an 8-bit result with per-tensor parameters"
        return None


@declared(Requantize(conventions=conventions.REQUANTIZE))
def requantize(
    t: TensorLike,
    quantization: QuantizationInfo | None = None,
    dtype: TypeLike | None = None,
    *,
    scale: Real = 1,
    convention: Convention | str | None = None,
    rounding: RoundingPolicy | str = "to_nearest_even",
    out: Out = None,
    q: QuantizationInfo | None = None,
) -> QTensor:
    """The `QTensor` with the parameters `quantization`, or `q`, whose real values are those of `t` times `scale`.

    The codes have the type `dtype`, else the one that `q` was calibrated for, else that of `t`. A plain integer
    array counts as accumulators of scale 1. `convention` names a runtime whose bits to reproduce, and has its own
    `rounding`.

    >>> accumulators = QTensor(np.int32([1000, -50000]), QuantizationInfo(0.001))
    >>> requantize(accumulators, QuantizationInfo(0.125), np.int8).data
    array([   8, -128], dtype=int8)
    """


class CpuRequantizeKernel(FunctionKernel, function=requantize):
    """The `Kernel` of `requantize`."""
