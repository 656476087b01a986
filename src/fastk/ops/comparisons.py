"""Comparisons, which look at the values that the user sees and give bool arrays."""

import math
import operator
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from fastk.arithmetic import floating
from fastk.arithmetic.computed import Computed, exact_value
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.operand import Operand, OperandLike, numbers_of
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.formats.codec import compute_lane, nearest
from fastk.ir.lane import F32, F64, U8, Lane
from fastk.ir.vec import Vec
from fastk.kernels import evaluation
from fastk.kernels.elementwise import COMPLEX, FLOAT, Elementwise, converted
from fastk.kernels.evaluation import Request
from fastk.kernels.function import declared
from fastk.kernels.function_kernel import FunctionKernel
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.options import Options


class Comparison(Elementwise):
    """The FLOAT entry of its function table compares two `Vec`s, and serves integers too."""

    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        return DataType.BOOL

    def evaluate(self, request: Request) -> Vec:
        self.check_not_mixed(request.types)
        truth = TensorInfo.checked(request.result.shape, DataType.BOOL)
        return converted(Operand(truth, self._mask(request).to(U8)), request)

    def _mask(self, request: Request) -> Vec:
        kinds, relation = {element.kind for element in request.types}, self.functions[Kind.FLOAT]
        is_real = not request.has_complex_operand
        has_nan = any(each != each for each in request.numbers)
        if is_real and kinds == {Kind.INTEGER} and not has_nan:
            a, b = [_exactly(each, request.sources) for each in request.sources]
            return a.compared(relation, b)
        lane = F32 if Kind.QUANTIZED in kinds else compute_lane(*request.types)
        values = [_as_seen(source, request.types, lane) for source in request.sources]
        if is_real:
            return relation(*values)
        if Kind.COMPLEX not in self.functions:
            raise ValidationError(f"complex numbers have no order, so {self.name} needs real operands")
        return self.functions[Kind.COMPLEX](*map(floating.promoted, values))


def _exactly(source: OperandLike, sources: Sequence[OperandLike]) -> Formula:
    """The exact value of `source`. A huge integer stands in for infinity, but not beside a formula, which has its
    own.
    """
    if source in (math.inf, -math.inf) and any(isinstance(each, Computed) for each in sources):
        return Formula.of(1 if source == math.inf else -1) / 0
    return exact_value(source, is_bound=True)


def _as_seen(source: OperandLike, types: Sequence[ElementType], lane: Lane) -> Vec:
    """An operand's values. Numbers are rounded to the type of a float array, even one narrower than `lane`."""
    narrow = [each for each in types if isinstance(each, DataType) and each.kind is Kind.FLOAT and each.bits < 32]
    if not narrow or not numbers_of(source):
        return evaluation.float_value(source, lane)
    value = evaluation.float_value(source, F64)
    if value.lane.kind == "c":
        return nearest(value.real(), narrow[0]).to(lane).with_imag(nearest(value.imag(), narrow[0]).to(lane))
    return nearest(value, narrow[0]).to(lane)


@declared(Comparison({FLOAT: operator.lt}))
def less(a: TensorLike, b: TensorLike, *, out: Out = None) -> npt.NDArray[np.bool_]:
    """`a < b` as a bool array, or in `out`. The operands are arrays, coded tensors or numbers that broadcast together.

    A number is first rounded to the type of a float array, and integers are compared exactly.

    >>> less([1, 2, 3], 2)
    array([ True, False, False])
    """


class CpuLessKernel(FunctionKernel, function=less):
    """The `Kernel` of `less`."""


@declared(Comparison({FLOAT: operator.le}))
def less_equal(a: TensorLike, b: TensorLike, *, out: Out = None) -> npt.NDArray[np.bool_]:
    """`a <= b`, like `less`.

    >>> less_equal([1, 2, 3], 2)
    array([ True,  True, False])
    """


class CpuLessEqualKernel(FunctionKernel, function=less_equal):
    """The `Kernel` of `less_equal`."""


@declared(Comparison({FLOAT: operator.gt}))
def greater(a: TensorLike, b: TensorLike, *, out: Out = None) -> npt.NDArray[np.bool_]:
    """`a > b`, like `less`.

    >>> greater([1, 2, 3], 2)
    array([False, False,  True])
    """


class CpuGreaterKernel(FunctionKernel, function=greater):
    """The `Kernel` of `greater`."""


@declared(Comparison({FLOAT: operator.ge}))
def greater_equal(a: TensorLike, b: TensorLike, *, out: Out = None) -> npt.NDArray[np.bool_]:
    """`a >= b`, like `less`.

    >>> greater_equal([1, 2, 3], 2)
    array([False,  True,  True])
    """


class CpuGreaterEqualKernel(FunctionKernel, function=greater_equal):
    """The `Kernel` of `greater_equal`."""


@declared(Comparison({FLOAT: Vec.equal, COMPLEX: floating.complex_equal}))
def equal(a: TensorLike, b: TensorLike, *, out: Out = None) -> npt.NDArray[np.bool_]:
    """`a == b`, like `less`, but also for complex values.

    >>> equal([1, 2, 3], 2)
    array([False,  True, False])
    """


class CpuEqualKernel(FunctionKernel, function=equal):
    """The `Kernel` of `equal`."""


@declared(Comparison({FLOAT: Vec.not_equal, COMPLEX: lambda a, b: ~floating.complex_equal(a, b)}))
def not_equal(a: TensorLike, b: TensorLike, *, out: Out = None) -> npt.NDArray[np.bool_]:
    """`a != b`, like `less`, but also for complex values.

    >>> not_equal([1, 2, 3], 2)
    array([ True, False,  True])
    """


class CpuNotEqualKernel(FunctionKernel, function=not_equal):
    """The `Kernel` of `not_equal`."""
