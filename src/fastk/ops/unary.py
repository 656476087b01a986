"""Functions of one array, `atan2` and `pow`. `dtype`, `quantization` and `out` describe the result, as for `mul`."""

import operator
from collections.abc import Sequence

from fastk.arithmetic import floating, integer, transcendental
from fastk.arithmetic.operand import OperandLike
from fastk.core.data_type import DataType, ElementType, TypeLike
from fastk.core.quantization import QuantizationInfo
from fastk.core.tensors import Tensor
from fastk.formats.codec import compute_lane
from fastk.ir.lane import F32, F64, Lane
from fastk.ir.vec import Vec
from fastk.kernels.elementwise import COMPLEX, FLOAT, INTEGER, Elementwise
from fastk.kernels.evaluation import Request, float_lane, float_value, stored_value
from fastk.kernels.function import declared
from fastk.kernels.function_kernel import FunctionKernel
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.options import Options


def _lane_of_approximation(request: Request) -> Lane:
    """float32 results may be computed in float32. Narrower ones are the float64 result, rounded once."""
    return float_lane(request) if request.result.data_type is DataType.F32 else F64


def _lane_of_root(request: Request) -> Lane:
    """float32 has over twice the precision of every narrower float, so its root rounds as the exact one does."""
    element = request.result.data_type
    is_narrow = element.kind is FLOAT and request.types == [element] and compute_lane(element) == F32
    return F32 if is_narrow else _lane_of_approximation(request)


class Magnitude(Elementwise):
    """Complex values have real magnitudes."""

    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        element = super().default_type(sources, options)
        return {DataType.C64: DataType.F32, DataType.C128: DataType.F64}.get(element, element)  # type: ignore[arg-type]

    def evaluate(self, request: Request) -> Vec:
        if not request.has_complex_operand:
            return super().evaluate(request)
        return stored_value(floating.magnitude(float_value(request.sources[0], float_lane(request))), request)


@declared(Elementwise({INTEGER: integer.exactly(operator.neg), FLOAT: operator.neg, COMPLEX: operator.neg}))
def neg(
    x: TensorLike, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Out = None
) -> Tensor:
    """`-x`, saturated. `dtype`, `quantization` and `out` describe the result, as for `mul`.

    >>> neg(np.int8([-128, 3]))
    array([127,  -3], dtype=int8)
    """


class CpuNegKernel(FunctionKernel, function=neg):
    """The `Kernel` of `neg`."""


@declared(Magnitude({INTEGER: integer.exactly(integer.absolute), FLOAT: operator.abs}))
def abs(
    x: TensorLike, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Out = None
) -> Tensor:
    """`|x|`, with the options of `neg`. The most negative integer saturates, and complex values give real ones.

    >>> abs(np.int8([-128, -3]))
    array([127,   3], dtype=int8)
    """


class CpuAbsKernel(FunctionKernel, function=abs):
    """The `Kernel` of `abs`."""


@declared(Elementwise({INTEGER: integer.identity, FLOAT: floating.identity, COMPLEX: floating.conj}))
def conj(
    x: TensorLike, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Out = None
) -> Tensor:
    """The complex conjugate of `x`, with the options of `neg`. Real values stay as they are.

    >>> conj(np.complex64([1 + 2j]))
    array([1.-2.j], dtype=complex64)
    """


class CpuConjKernel(FunctionKernel, function=conj):
    """The `Kernel` of `conj`."""


@declared(Elementwise({FLOAT: Vec.sqrt}, float_lane=_lane_of_root))
def sqrt(
    x: TensorLike, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Out = None
) -> Tensor:
    """The correctly rounded square root of `x`, with the options of `neg`. Plain integers give float32.

    >>> sqrt(np.uint8([4, 9]))
    array([2., 3.], dtype=float32)
    """


class CpuSqrtKernel(FunctionKernel, function=sqrt):
    """The `Kernel` of `sqrt`."""


@declared(Elementwise({FLOAT: transcendental.exp}, float_lane=_lane_of_approximation))
def exp(
    x: TensorLike, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Out = None
) -> Tensor:
    """`e**x`, within 2 ulp in float32 and 4 in float64. The result's type is as for `sqrt`.

    >>> exp(np.float32([0, -np.inf]))
    array([1., 0.], dtype=float32)
    """


class CpuExpKernel(FunctionKernel, function=exp):
    """The `Kernel` of `exp`."""


@declared(Elementwise({FLOAT: transcendental.log}, float_lane=_lane_of_approximation))
def log(
    x: TensorLike, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Out = None
) -> Tensor:
    """The natural logarithm, within 2 ulp in float32 and 4 in float64. The result's type is as for `sqrt`.

    >>> log(np.float32([1, 0]))
    array([  0., -inf], dtype=float32)
    """


class CpuLogKernel(FunctionKernel, function=log):
    """The `Kernel` of `log`."""


@declared(Elementwise({FLOAT: transcendental.sigmoid}, float_lane=_lane_of_approximation))
def sigmoid(
    x: TensorLike, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Out = None
) -> Tensor:
    """`1 / (1 + e**-x)`, within 3 ulp in float32 and 4 in float64. The result's type is as for `sqrt`.

    >>> sigmoid(np.float32([0, 100]))
    array([0.5, 1. ], dtype=float32)
    """


class CpuSigmoidKernel(FunctionKernel, function=sigmoid):
    """The `Kernel` of `sigmoid`."""


@declared(Elementwise({FLOAT: transcendental.tanh}, float_lane=_lane_of_approximation))
def tanh(
    x: TensorLike, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Out = None
) -> Tensor:
    """The hyperbolic tangent, within 2 ulp in float32 and 4 in float64. The result's type is as for `sqrt`.

    >>> tanh(np.float32([0, -20]))
    array([ 0., -1.], dtype=float32)
    """


class CpuTanhKernel(FunctionKernel, function=tanh):
    """The `Kernel` of `tanh`."""


@declared(Elementwise({FLOAT: transcendental.sin}, float_lane=_lane_of_approximation))
def sin(
    x: TensorLike, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Out = None
) -> Tensor:
    """The sine of radians of any size, within 2 ulp in float32 and 4 in float64. The result is as for `sqrt`.

    >>> sin(np.float32([0, np.pi / 2]))
    array([0., 1.], dtype=float32)
    """


class CpuSinKernel(FunctionKernel, function=sin):
    """The `Kernel` of `sin`."""


@declared(Elementwise({FLOAT: transcendental.cos}, float_lane=_lane_of_approximation))
def cos(
    x: TensorLike, *, dtype: TypeLike | None = None, quantization: QuantizationInfo | None = None, out: Out = None
) -> Tensor:
    """The cosine, like `sin`.

    >>> cos(np.float32([0, np.pi]))
    array([ 1., -1.], dtype=float32)
    """


class CpuCosKernel(FunctionKernel, function=cos):
    """The `Kernel` of `cos`."""


@declared(Elementwise({FLOAT: transcendental.atan2}, float_lane=_lane_of_approximation))
def atan2(
    y: TensorLike,
    x: TensorLike,
    *,
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Out = None,
) -> Tensor:
    """The angle of the point `(x, y)`, from -pi to pi, within 2 ulp in float32 and 4 in float64.

    The operands broadcast together, and the result's type is as for `sqrt`. Zeros and infinities are as in C.

    >>> atan2(np.int16([1, 0]), np.int16([1, -1]))
    array([0.7853982, 3.1415927], dtype=float32)
    """


class CpuAtan2Kernel(FunctionKernel, function=atan2):
    """The `Kernel` of `atan2`."""


@declared(Elementwise({FLOAT: transcendental.pow}, float_lane=_lane_of_approximation))
def pow(
    base: TensorLike,
    exponent: TensorLike,
    *,
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Out = None,
) -> Tensor:
    """`base**exponent`, within 1 ulp in float32 and 4 in float64. The operands are as for `atan2`.

    The special cases are C's, so a negative base needs a whole exponent, and any base to the power 0 is 1.

    >>> pow(np.float32([-3, 0, 10]), 2)
    array([  9.,   0., 100.], dtype=float32)
    """


class CpuPowKernel(FunctionKernel, function=pow):
    """The `Kernel` of `pow`."""
