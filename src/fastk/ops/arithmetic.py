"""Elementwise arithmetic. docs/arithmetic.md defines every bit of the results."""

import operator
from collections.abc import Sequence
from typing import TypeAlias

from fastk.arithmetic import conventions, floating, integer, quantized
from fastk.arithmetic.exact import Exact
from fastk.core.arrays import Array
from fastk.core.data_type import DataType, TypeLike
from fastk.core.policies import Convention, ConvertPolicy, RoundingPolicy
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import Real
from fastk.core.tensors import Tensor
from fastk.ir.vec import Vec
from fastk.kernels import evaluation
from fastk.kernels.elementwise import COMPLEX, FLOAT, INTEGER, QUANTIZED, Elementwise
from fastk.kernels.evaluation import Request
from fastk.kernels.function import declared
from fastk.kernels.function_kernel import Dst, FunctionKernel, Src
from fastk.kernels.operation import Out, TensorLike

Bound: TypeAlias = Real | Sequence[Real] | Array | None


class Product(Elementwise):
    def integers_from_codes(self, request: Request) -> Vec:
        """As in Arm Compute, two QSYMM16 tensors give the int32 product of their codes."""
        if [*request.types, request.result.data_type] != [DataType.QSYMM16, DataType.QSYMM16, DataType.S32]:
            return super().integers_from_codes(request)
        self.check_saturates(request)
        return evaluation.in_integers(self.functions[INTEGER], request, selects=False)


@declared(
    Product(
        {INTEGER: integer.mul, FLOAT: floating.mul, COMPLEX: floating.complex_mul, QUANTIZED: quantized.mul},
        conventions.MUL,
    )
)
def mul(
    a: TensorLike,
    b: TensorLike,
    *,
    scale: Real = 1,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    convention: Convention | str | None = None,
    out: Out = None,
) -> Tensor:
    """`a * b * scale`, where `a` and `b` are arrays, coded tensors or numbers that broadcast together.

    An integer result is the exact value, rounded once by `rounding`, and then saturated or wrapped as `overflow`
    says. The result is written to `out`, which is returned, or else to a new array. It has the type of `out`, else
    `dtype`, else the arrays' common type; numbers never widen it. A quantized result takes its parameters from `out`
    or `quantization`, and `convention` names a runtime whose bits to reproduce.

    >>> mul(np.uint8([255, 128]), np.uint8([200, 128]), scale=1 / 255)
    array([200,  64], dtype=uint8)
    """


class CpuMulKernel(FunctionKernel, function=mul):
    """The `Kernel` of `mul`. Like every kernel, it takes the options of its function in `configure`."""

    def configure(
        self,
        src1: Src,
        src2: Src,
        dst: Dst = None,
        scale: Real = 1,
        overflow: ConvertPolicy | str = "saturate",
        rounding: RoundingPolicy | str = "to_nearest_even",
        convention: Convention | str | None = None,
    ) -> None: ...


@declared(Elementwise({COMPLEX: floating.complex_mul}))
def complex_mul(a: TensorLike, b: TensorLike, *, scale: Real = 1, out: Out = None) -> Tensor:
    """`mul` for complex results alone. Only its kernel is public."""


class CpuComplexMulKernel(FunctionKernel, function=complex_mul):
    """The kernel of `mul` for complex results alone, as Arm Compute has it."""


@declared(
    Elementwise(
        {
            INTEGER: integer.exactly(operator.add),
            FLOAT: operator.add,
            COMPLEX: floating.complex_add,
            QUANTIZED: quantized.add,
        },
        conventions.ADD,
    )
)
def add(
    a: TensorLike,
    b: TensorLike,
    *,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    convention: Convention | str | None = None,
    out: Out = None,
) -> Tensor:
    """`a + b`, with the options of `mul`.

    >>> add(np.uint8([10, 250]), 20)
    array([ 30, 255], dtype=uint8)
    """


class CpuAddKernel(FunctionKernel, function=add):
    """The `Kernel` of `add`."""


@declared(
    Elementwise(
        {
            INTEGER: integer.exactly(operator.sub),
            FLOAT: operator.sub,
            COMPLEX: floating.complex_sub,
            QUANTIZED: quantized.sub,
        }
    )
)
def sub(
    a: TensorLike,
    b: TensorLike,
    *,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    convention: Convention | str | None = None,
    out: Out = None,
) -> Tensor:
    """`a - b`, with the options of `mul`.

    >>> sub(np.uint8([10, 250]), 20)
    array([  0, 230], dtype=uint8)
    """


class CpuSubKernel(FunctionKernel, function=sub):
    """The `Kernel` of `sub`."""


@declared(Elementwise({INTEGER: integer.exactly(lambda a, b: integer.absolute(a - b)), FLOAT: lambda a, b: abs(a - b)}))
def absdiff(
    a: TensorLike,
    b: TensorLike,
    *,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Out = None,
) -> Tensor:
    """`|a - b|`, with the options of `mul`.

    >>> absdiff(np.uint8([10, 250]), 200)
    array([190,  50], dtype=uint8)
    """


class CpuAbsDiffKernel(FunctionKernel, function=absdiff):
    """The `Kernel` of `absdiff`."""


@declared(Elementwise({INTEGER: integer.div, FLOAT: floating.div}))
def div(
    a: TensorLike,
    b: TensorLike,
    *,
    scale: Real = 1,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Out = None,
) -> Tensor:
    """`a / b * scale`, with the options of `mul`. For integers, x/0 saturates by sign and 0/0 is 0.

    >>> div(np.int8([7, -7, 0]), np.int8([2, 0, 0]))
    array([   4, -128,    0], dtype=int8)
    """


class CpuDivKernel(FunctionKernel, function=div):
    """The `Kernel` of `div`."""


@declared(
    Elementwise({INTEGER: integer.selecting(Exact.min), FLOAT: Vec.minimum, QUANTIZED: quantized.minimum}, selects=True)
)
def minimum(
    a: TensorLike,
    b: TensorLike,
    *,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Out = None,
) -> Tensor:
    """The smaller of `a` and `b`, with the options of `mul`. NaN propagates, and -0 is below +0.

    >>> minimum(np.float32([1, 3, np.nan]), 2)
    array([ 1.,  2., nan], dtype=float32)
    """


class CpuMinimumKernel(FunctionKernel, function=minimum):
    """The `Kernel` of `minimum`."""


@declared(
    Elementwise({INTEGER: integer.selecting(Exact.max), FLOAT: Vec.maximum, QUANTIZED: quantized.maximum}, selects=True)
)
def maximum(
    a: TensorLike,
    b: TensorLike,
    *,
    overflow: ConvertPolicy | str = "saturate",
    rounding: RoundingPolicy | str = "to_nearest_even",
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Out = None,
) -> Tensor:
    """The larger of `a` and `b`, with the options of `mul`. NaN propagates, and -0 is below +0.

    >>> maximum(np.float32([1, 3, np.nan]), 2)
    array([ 2.,  3., nan], dtype=float32)
    """


class CpuMaximumKernel(FunctionKernel, function=maximum):
    """The `Kernel` of `maximum`."""


@declared(
    Elementwise(
        {
            INTEGER: integer.selecting(lambda x, low, high: x.max(low).min(high)),
            FLOAT: floating.clamp,
            QUANTIZED: quantized.clamp,
        },
        selects=True,
        keeps_quantization=True,
    )
)
def clamp(x: TensorLike, min: Bound = None, max: Bound = None, *, out: Out = None) -> Tensor:
    """`x` limited to `[min, max]`, in the type of `x` or of `out`. NaN stays NaN.

    A bound is a number, `None` for no limit, or a sequence with a number for each channel of the last axis. For a
    `QTensor` the bounds are real values, and the result keeps its parameters.

    >>> clamp(np.uint8([0, 77, 255]), 20, 300)
    array([ 20,  77, 255], dtype=uint8)
    """


class CpuClampKernel(FunctionKernel, function=clamp):
    """The `Kernel` of `clamp`."""
