"""The least and greatest values, and their positions. They compare real values, and the first occurrence wins."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import numpy.typing as npt

from fastk.arithmetic import extremes
from fastk.arithmetic.computed import Computed, exact_value
from fastk.arithmetic.exact import Exact
from fastk.arithmetic.extremes import GREATEST, LEAST, Extreme
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.operand import Operand
from fastk.core.data_type import DataType, Kind
from fastk.core.quantization import QuantizationInfo
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import Tensor
from fastk.formats import codec
from fastk.ir.lane import I64
from fastk.ir.reducer import row_state
from fastk.ir.vec import Vec
from fastk.kernels import order
from fastk.kernels.elementwise import traced
from fastk.kernels.function import declared
from fastk.kernels.function_kernel import FunctionKernel
from fastk.kernels.operation import Out, TensorLike
from fastk.kernels.options import Options
from fastk.kernels.reduction import Axes, Reduction, Rows, rounded
from fastk.kernels.results import as_integer_type, computed_info


def _are_real(x: Operand, rows: Rows) -> bool:
    """Whether quantized elements are compared by their float32 values."""
    return order.parameters_vary(x.info, rows.axes) or x.info.data_type.has_float_codes


def _keys(x: Operand, rows: Rows) -> order.Comparable:
    if _are_real(x, rows):
        return order.Comparable(codec.dequantize(x), DataType.F32)
    return order.Comparable.of(x.stored, x.info.data_type)


def extreme_of(x: Operand, rows: Rows, extreme: Extreme) -> Operand:
    """The least or the greatest value of each row, in the type of its keys."""
    keys = _keys(x, rows)
    if infinity := keys.infinity:
        (state,) = row_state(extreme.of_keys, extremes.ordinal(keys.bits, infinity, extreme))
        found = extremes.from_ordinal(state, infinity, extreme).view(keys.stored.lane)
    else:
        (found,) = row_state(extreme.of_keys, keys.stored)
    q = None if infinity else x.info.quantization
    if q is not None and q.axis is not None and q.axis != rows.kept.index(q.axis):  # Axes before it are dropped.
        q = QuantizationInfo(q.scale, q.zero_point, rows.kept.index(q.axis), dtype=q.code_type)
    return Operand(TensorInfo.checked(rows.shape, keys.element, q), found)


@dataclass(frozen=True, eq=False)
class Extremes(Reduction):
    """`min`, `max` and `minmax`, which give one result for each of `extremes`."""

    extremes: tuple[Extreme, ...]

    def storable(self, source: Operand) -> Operand:
        return rounded(source, None, Options()) if isinstance(source, Computed) else source

    def reduced(
        self, sources: Sequence[Operand], rows: Rows, dsts: Sequence[TensorInfo | None], options: Options
    ) -> list[Operand]:
        (x,) = sources
        if isinstance(x, Computed):  # Rounding keeps the order, so it can come first.
            x = traced("cast", x, dtype=dsts[0].data_type) if dsts[0] and not dsts[0].is_quantized else self.storable(x)
        order.check_ordered(self.name, x.info)
        is_real, results = _are_real(x, rows), []
        for extreme, dst in zip(self.extremes, dsts, strict=True):
            found, element = extreme_of(x, rows, extreme), DataType.F32 if is_real else x.info.data_type
            result = order.values_info(rows.shape, element, found.info.quantization, dst, options, is_real=is_real)
            results.append(Operand(result, _stored(found, result)))
        return results

    def unrolls(self, sources: Sequence[Operand]) -> bool:
        return sources[0].info.data_type.kind is not Kind.COMPLEX

    def of_elements(self, elements: Sequence[Operand]) -> Operand:
        name = "minimum" if self.extremes == (LEAST,) else "maximum"
        if all(isinstance(each, Computed) for each in elements):
            formula = reduce(getattr(Formula, name[:3]), map(exact_value, elements))
            return Computed.of(formula, elements, computed_info(elements, ()))
        q, *others = {each.info.quantization for each in elements}
        if others or elements[0].info.data_type.has_float_codes or (q and not q.form.has_positive_scales):
            elements = [traced("dequantize", each) for each in elements]
        if (q := elements[0].info.quantization) is None:
            return reduce(partial(traced, name), elements)
        codes = [
            Operand(TensorInfo.checked(each.info.shape, each.info.data_type.plain), each.stored) for each in elements
        ]
        info, stored = reduce(partial(traced, name), codes)
        return Operand(TensorInfo.checked(info.shape, info.data_type, q), stored)

    def finished(self, partial: Operand, count: int, dst: TensorInfo | None, options: Options) -> Operand:
        if isinstance(partial, Computed):
            return rounded(partial, dst, options)
        if dst is None:
            return partial
        if partial.info.is_quantized and dst.data_type is partial.info.data_type.plain:  # It takes the codes.
            return traced("cast", partial, dst=dst, quantization=partial.info.quantization)
        return traced("quantize" if dst.is_quantized else "cast", partial, dst=dst)


def _stored(found: Operand, result: TensorInfo) -> Vec:
    """An extreme as a stored element of `result`. The keys of 2 and 4-bit integers are bytes, which are narrowed."""
    lane = found.stored.lane
    if result.data_type.bits in (2, 4) and result.quantization == found.info.quantization and lane.bits == 8:
        return Exact(found.stored, lane.min, lane.max).stored(as_integer_type(result.data_type))
    return traced("quantize" if result.is_quantized else "cast", found, dst=result).stored


@dataclass(frozen=True, eq=False)
class Position(Reduction):
    """`argmin` and `argmax`."""

    extreme: Extreme

    def storable(self, source: Operand) -> Operand:
        if not isinstance(source, Computed):
            return source
        if (rank := source.formula.rank()) and rank.fits(I64):
            return Operand(TensorInfo.checked(source.info.shape, DataType.S64), rank.vec.to(I64))
        return traced("cast", source, dtype=DataType.F64)

    def reduced(
        self, sources: Sequence[Operand], rows: Rows, dsts: Sequence[TensorInfo | None], options: Options
    ) -> list[Operand]:
        (x,) = sources
        order.check_ordered(self.name, x.info)
        if isinstance(x, Computed) and (rank := x.formula.rank()):
            key, *lower = rank.digits(63)[::-1] if rank.vec.lane.is_wide else [rank.vec]
        else:
            keys, lower = _keys(self.storable(x), rows), []
            key = extremes.rank(keys.bits, keys.infinity, self.extreme) if keys.infinity else keys.stored
        reducer = self.extreme.of_digits if lower else self.extreme.with_index
        *_, index = row_state(reducer, key, *lower, Vec.index(rows.from_end))
        return [Operand(order.indices_info(rows.shape, dsts[0]), index)]


@declared(Extremes((LEAST,)))
def min(x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out: Out = None) -> Tensor:
    """The least value of `x`, or of each row along `axis`, which may be a tuple. NaN propagates.

    The result has the type of `x`, and with `keepdims` its number of dimensions. A `QTensor` keeps its parameters,
    unless they vary along `axis` or it is packed: then the result is float32.

    >>> min(np.uint8([[4, 9], [1, 7]]), axis=1)
    array([4, 1], dtype=uint8)
    """


class CpuMinKernel(FunctionKernel, function=min):
    """The `Kernel` of `min`."""


@declared(Extremes((GREATEST,)))
def max(x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out: Out = None) -> Tensor:
    """The greatest value, like `min`.

    >>> max(np.uint8([[4, 9], [1, 7]]))
    array(9, dtype=uint8)
    """


class CpuMaxKernel(FunctionKernel, function=max):
    """The `Kernel` of `max`."""


@declared(Extremes((LEAST, GREATEST), result_count=2))
def minmax(
    x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out: tuple[Out, Out] | None = None
) -> tuple[Tensor, Tensor]:
    """`(min(x, axis), max(x, axis))` in one pass. `out` is a pair of arrays.

    >>> minmax(np.int8([4, -9, 1]))
    (array(-9, dtype=int8), array(4, dtype=int8))
    """


class CpuMinMaxKernel(FunctionKernel, function=minmax):
    """The `Kernel` of `minmax`."""


@declared(Position(LEAST))
def argmin(x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out: Out = None) -> npt.NDArray[np.int64]:
    """The int64 index of the first least value, or of the first NaN, in `x` or in each row along `axis`.

    Over several axes it is a flat index in C order.

    >>> argmin([4, 9, 9, 1, 1])
    array(3)
    """


class CpuArgMinKernel(FunctionKernel, function=argmin):
    """The `Kernel` of `argmin`."""


@declared(Position(GREATEST))
def argmax(x: TensorLike, axis: Axes = None, *, keepdims: bool = False, out: Out = None) -> npt.NDArray[np.int64]:
    """The index of the first greatest value, like `argmin`.

    >>> argmax([4, 9, 9, 1, 1])
    array(1)
    """


class CpuArgMaxKernel(FunctionKernel, function=argmax):
    """The `Kernel` of `argmax`."""
