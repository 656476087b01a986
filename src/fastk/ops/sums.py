"""`sum`, `mean` and `dot`: the exact real value, rounded once. So no order, layout or split can change a bit."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from fastk.arithmetic.computed import Computed, exact_value, is_exact, types_of
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.operand import Operand, numbers_of
from fastk.arithmetic.sums import integers
from fastk.arithmetic.sums.rounding import total
from fastk.arithmetic.sums.terms import Term
from fastk.core.data_type import DataType, ElementType, Kind, TypeLike
from fastk.core.numbers import with_numbers
from fastk.core.scalars import is_complex
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo, broadcast_shape
from fastk.core.tensors import Tensor, as_tensor
from fastk.ir.lane import F64
from fastk.ir.reducer import MOST_DIVISOR_BITS
from fastk.ir.vec import Vec
from fastk.kernels import dots, order, results, terms
from fastk.kernels.elementwise import traced
from fastk.kernels.function import Symbolic, declared
from fastk.kernels.function_kernel import FunctionKernel
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.options import Options
from fastk.kernels.reduction import Axes, Reduction, Rows


@dataclass(frozen=True, eq=False)
class Sum(Reduction):
    """The sum, or the mean, of the product of its sources."""

    is_mean: bool = False
    selects = False

    def reduced(
        self, sources: Sequence[Operand], rows: Rows, dsts: Sequence[TensorInfo | None], options: Options
    ) -> list[Operand]:
        result = self._result(sources, rows, dsts[0], options)
        if self.unrolls(sources):
            product = reduce(operator.mul, map(exact_value, sources))
            known = product.above.short
            if not known or Term(denominator=known.unit.denominator).odd_denominator >> MOST_DIVISOR_BITS:
                return [self._weighted_afterwards(product, sources, rows, result)]
        count = Vec.count(rows.from_end).to(F64) if self.is_mean else None
        rounding = terms.rounding_to(result.data_type)
        estimate = dots.estimate(sources, rows, is_fine=rounding.is_fine) if sources[1:] else None
        parts = [total(term, count, rounding, estimate) for term in terms.parts_of(sources, rows)]
        return [Operand(result, joined(parts, result.data_type))]

    def _weighted_afterwards(
        self, term: Formula, sources: Sequence[Operand], rows: Rows, result: TensorInfo
    ) -> Operand:
        """For a term whose weights are unknown or long."""
        count, info = Exact(Vec.count(rows.from_end), 0, 1 << 47), TensorInfo.checked(rows.shape, DataType.S64)
        value = integers.total_of(term, count)
        stored = traced("cast", Computed.of(value / count if self.is_mean else value, sources, info), dst=result).stored
        if self.is_mean and result.data_type.kind is not Kind.INTEGER:
            stored = count.vec.equal(0).select(traced("cast", math.nan, dst=result).stored, stored)
        return Operand(result, stored)

    def _result(self, sources: Sequence[Operand], rows: Rows, dst: TensorInfo | None, options: Options) -> TensorInfo:
        order.check_shape(dst, rows.shape)
        types = types_of(sources)
        element = results.requested_type(dst, options) or self._default_type(types)
        if element.kind is Kind.QUANTIZED or element is DataType.BOOL:
            raise ValidationError(
                f"the result is {element}, but {self.name} gives plain numbers; use those, and quantize or compare "
                "them, perhaps in a fused function"
            )
        if types[0].kind is Kind.COMPLEX and element.kind is not Kind.COMPLEX:
            raise ValidationError(f"x is complex, but the result is {element}; use a complex dtype, or the .real part")
        return results.result_info(rows.shape, element, None, dst)

    def unrolls(self, sources: Sequence[Operand]) -> bool:
        return all(is_exact(each) and not (isinstance(each, Computed) and each.formula.below) for each in sources)

    def of_elements(self, elements: Sequence[Operand]) -> Operand:
        factors, count = [exact_value(each) for each in elements], len(self.sources)
        products = [reduce(operator.mul, factors[at : at + count]) for at in range(0, len(factors), count)]
        return Computed.of(reduce(operator.add, products), elements, results.computed_info(elements, ()))

    def finished(self, partial: Operand, count: int, dst: TensorInfo | None, options: Options) -> Operand:
        assert isinstance(partial, Computed)
        result = self._result([partial], Rows.of(partial.info.shape, (), False), dst, options)
        total, is_wide = partial.formula.known, result.data_type is DataType.S64
        if is_wide and not self.is_mean and total and partial.formula.is_whole and total.magnitude <= DataType.S64.max:
            # There is nothing to round, and its bounds keep later arithmetic in narrow lanes.
            return Computed.of(partial.formula, [Operand(result, None)], result)  # type: ignore[arg-type]
        value = Computed.of(partial.formula / count, [partial], partial.info) if self.is_mean else partial
        return traced("cast", value, dst=result)

    def _default_type(self, types: Sequence[ElementType]) -> ElementType:
        if all(each.kind is Kind.INTEGER for each in types):
            is_unsigned = DataType.U64 in types and not any(getattr(each, "signed", True) for each in types)
            return DataType.F64 if self.is_mean else DataType.U64 if is_unsigned else DataType.S64
        return results.common_type(*map(_widened, types))

    def storable(self, source: Operand) -> Operand:
        if not isinstance(source, Computed):
            return source
        known, denominator = source.formula.as_ratio()
        if denominator or known.unit.denominator > 1 or known.magnitude > DataType.S64.max:
            raise ValidationError(
                f"{self.name} of a sliced, padded or stacked Dask array takes integers that int64 holds; round the "
                "value with fastk.cast, or scale the sum instead"
            )
        return traced("cast", source, dtype=DataType.S64)


def _widened(element: ElementType) -> ElementType:
    """The type of a sum of such elements, unless they are integers."""
    is_narrow = isinstance(element, DataType) and element.kind is Kind.FLOAT and element.bits < 32
    return DataType.F32 if is_narrow or element.kind is Kind.QUANTIZED else element


def joined(parts: Sequence[Vec], element: ElementType) -> Vec:
    """A stored real part, and perhaps an imaginary one, as stored elements."""
    return parts[0].with_imag(parts[1] if parts[1:] else 0) if element.kind is Kind.COMPLEX else parts[0]


@declared(Sum())
def sum(
    x: TensorLike, axis: Axes = None, *, dtype: TypeLike | None = None, keepdims: bool = False, out: Out = None
) -> Tensor:
    """The exact sum of `x`, or of each row along `axis`, rounded once to nearest even. An empty sum is 0.

    `axis` may be a tuple, and `keepdims` keeps the reduced axes. Unless `dtype` or `out` says otherwise, integers
    give int64 (uint64 for uint64), saturated. Floats under 32 bits and quantized tensors give float32, and other
    floats and formats keep their type.

    >>> sum(np.float32([1e30, 1, -1e30]))
    array(1., dtype=float32)
    """


class CpuSumKernel(FunctionKernel, function=sum):
    """The `Kernel` of `sum`."""


@declared(Sum(is_mean=True))
def mean(
    x: TensorLike, axis: Axes = None, *, dtype: TypeLike | None = None, keepdims: bool = False, out: Out = None
) -> Tensor:
    """The exact sum divided by the number of elements, rounded once. The options are those of `sum`.

    By default integers give float64. The mean of no elements is NaN.

    >>> mean(np.float16([40000, 40000]))
    array(40000., dtype=float32)
    """


class CpuMeanKernel(FunctionKernel, function=mean):
    """The `Kernel` of `mean`."""


class Dot(Sum):
    def stand_ins(self, sources: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
        sources, axis = with_numbers(super().stand_ins(sources, options), self.sources), options["axis"]
        if axis is None:
            raise ValidationError("axis is None, but dot takes one axis; flatten the operands first")
        return lined_up(sources, axis)

    def rows(self, shapes: Sequence[Shape], options: Options) -> Rows:
        axis = -1 if options.axis is None else options.axis
        if not isinstance(axis, int) or not all(-len(shape) <= axis < len(shape) for shape in shapes):
            raise ValidationError(f"axis is {axis}, but a and b have the shapes {shapes}; use one axis that both have")
        if axis >= 0 and len(shapes[0]) != len(shapes[1]):
            raise ValidationError(f"axis is {axis}, but a and b have the shapes {shapes}; count it from the end")
        if shapes[0][axis] != shapes[1][axis]:
            raise ValidationError(f"a and b have the shapes {shapes}, which differ along axis {axis}")
        return Rows.of(broadcast_shape(shapes), axis, options.keepdims)

    def _result(self, sources: Sequence[Operand], rows: Rows, dst: TensorInfo | None, options: Options) -> TensorInfo:
        if any(each.info.data_type.kind is Kind.COMPLEX or any(map(is_complex, numbers_of(each))) for each in sources):
            raise ValidationError("dot takes real operands; use fastk.sum(fastk.conj(a) * b) in a fused function")
        return super()._result(sources, rows, dst, options)


def lined_up(sources: Sequence[Any], axis: Any) -> Sequence[Any]:
    """Make an `axis` that is not negative mean the same axis in operands of different ranks.

    As in `np.vecdot`, it counts within each operand, so the one of lower rank gains axes that keep it in place.
    """
    if not isinstance(axis, int | np.integer) or axis < 0 or any(isinstance(each, Symbolic) for each in sources):
        return sources
    tensors = [each if hasattr(each, "transpose") else as_tensor(each, "an operand") for each in sources]
    ndim = max(each.ndim for each in tensors)
    if not axis < min(each.ndim for each in tensors) < ndim:
        return sources
    return [  # The `transpose` of a torch tensor only swaps two axes.
        _with_axes(as_tensor(each, "an operand") if hasattr(each, "detach") else each, ndim, int(axis))
        for each in tensors
    ]


def _with_axes(x: Any, ndim: int, axis: int) -> Any:
    """`x` with `ndim` axes, of which `axis` stays where it is and the others line up from the end."""
    added = ndim - x.ndim
    others = [each for each in range(ndim) if each != axis + added]
    return x[(None,) * added].transpose(*others[:axis], axis + added, *others[axis:])


@declared(Dot())
def dot(
    a: TensorLike,
    b: TensorLike,
    axis: int = -1,
    *,
    dtype: TypeLike | None = None,
    keepdims: bool = False,
    out: Out = None,
) -> Tensor:
    """The exact sum of the products along `axis`, rounded once. The other axes broadcast, as in `np.vecdot`.

    The operands may have different real types. The result's type follows from those that `sum` would give.

    >>> dot(np.uint8([250, 250]), np.int8([120, 120]))
    array(60000)
    """


class CpuDotKernel(FunctionKernel, function=dot):
    """The `Kernel` of `dot`."""
