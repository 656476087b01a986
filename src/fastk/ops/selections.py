"""Choosing each element by a condition or from a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastk.arithmetic.computed import Computed
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.integer import whole
from fastk.arithmetic.operand import Operand, OperandLike, arrays_of
from fastk.arithmetic.rounding import IntegerResult
from fastk.arithmetic.strategies import stored
from fastk.core.data_type import DataType, ElementType, Kind, TypeLike
from fastk.core.numbers import Table, numpy_type, with_numbers
from fastk.core.quantization import QuantizationInfo
from fastk.core.scalars import SCALAR_TYPES, ValueNeededError
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import Tensor
from fastk.ir.lane import Lane, storage_lane
from fastk.ir.vec import GivenTable, Vec
from fastk.kernels.elementwise import Elementwise, converted, traced
from fastk.kernels.evaluation import Request
from fastk.kernels.function import declared
from fastk.kernels.function_kernel import FunctionKernel
from fastk.kernels.lookup_tables import as_table
from fastk.kernels.operation import Operation, Out, TensorLike
from fastk.kernels.options import Options
from fastk.kernels.results import as_integer_type
from fastk.ops.casts import is_nonzero


class Where(Elementwise):
    """The condition has no say in the result's type."""

    def stand_ins(self, sources: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
        condition, *choices = sources
        if all(isinstance(each, SCALAR_TYPES) for each in sources):
            return [*Operation.stand_ins(self, [condition], options), *choices]
        return [condition, *with_numbers(choices, self.sources[1:])]

    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        choices = sources[1:]
        return super().default_type(choices, options) if arrays_of(choices) else numpy_type(choices)

    def default_quantization(
        self, sources: Sequence[OperandLike], shape: tuple[int, ...], options: Options
    ) -> QuantizationInfo | None:
        return super().default_quantization(sources[1:], shape, options)

    def evaluate(self, request: Request) -> Vec:
        condition, *choices = request.sources
        self.check_not_mixed([each.info.data_type for each in arrays_of(choices)])
        return is_nonzero(condition).select(*[converted(choice, request) for choice in choices])


@declared(Where(keeps_quantization=True))
def where(
    condition: TensorLike,
    x: TensorLike,
    y: TensorLike,
    *,
    dtype: TypeLike | None = None,
    quantization: QuantizationInfo | None = None,
    out: Out = None,
) -> Tensor:
    """`x` where `condition` is not zero and `y` elsewhere, each cast to the result's type. All three broadcast.

    `dtype`, `quantization` and `out` are as for `mul`. `QTensor`s with equal parameters keep them.

    >>> where([True, False], np.uint8([1, 2]), 300)
    array([  1, 255], dtype=uint8)
    """


class CpuWhereKernel(FunctionKernel, function=where):
    """The `Kernel` of `where`."""


_INDEX_TYPES = DataType.U8, DataType.S8, DataType.U16, DataType.S16


def _table_of(options: Options) -> Table:
    if options.table is None:
        raise ValidationError("table is missing; use an array of entries")
    return options.table


class Lookup(Elementwise):
    def default_type(self, sources: Sequence[OperandLike], options: Options) -> ElementType:
        return _table_of(options).form.data_type

    def default_quantization(
        self, sources: Sequence[OperandLike], shape: tuple[int, ...], options: Options
    ) -> QuantizationInfo | None:
        return _table_of(options).form.quantization

    def evaluate(self, request: Request) -> Vec:
        (source,), table = request.sources, _table_of(request.options)
        assert isinstance(source, Operand)
        if source.info.data_type.kind is Kind.FLOAT and _is_worked_out(source):
            source = traced("cast", source, dtype=DataType.S32)
        form, first = table.form, _first_index(source, table.form.length)
        index = _whole(source, request)
        found = _in_known(table, index, first) if table.position is None else _in_given(table, index, first)
        if form.quantization is None and form.data_type is request.result.data_type.plain:
            return found  # For a quantized result, the entries are its codes.
        info = TensorInfo.checked(source.info.shape, form.data_type, form.quantization)
        return converted(Operand(info, found), request)


def _is_worked_out(x: Operand) -> bool:
    """Whether a fused body has computed it. Such an index may be of any real type, as after `@` with a float matrix."""
    return isinstance(x, Computed) or x.stored.op != "load"


def _first_index(x: Operand, length: int) -> int:
    """The value of `x` that takes the first entry."""
    if isinstance(x, Computed) and x.types == (DataType.BOOL,):
        return 0  # Counts of masks start at 0.
    codes = x.info.data_type.plain
    if codes not in _INDEX_TYPES and codes.kind is Kind.INTEGER and _is_worked_out(x):
        return 0
    if not isinstance(codes, DataType) or codes not in _INDEX_TYPES:
        raise ValidationError(f"x is {x.info.data_type}; lut takes integers or codes of 8 or 16 bits")
    return int(codes.min) if length == 1 << codes.bits else 0


def _whole(x: Operand, request: Request) -> Exact:
    if not isinstance(x, Computed):
        return Exact.of(x.stored, as_integer_type(x.info.data_type))
    if (known := x.formula.known) and known.magnitude < DataType.S32.max:
        return whole(x.formula, request.options.rounding)
    return Exact.of(stored(x.formula, IntegerResult(DataType.S32, rounding=request.options.rounding)), DataType.S32)


def _clamped(index: Exact, first: int, last: int) -> Vec:
    """The place of each entry, from 0 to `last`."""
    place, lane = index - Exact.constant(first) if first else index, lane_for(0, last)
    if place.low < 0 or place.high > last:
        place = place.max(Exact.constant(0)).min(Exact.parameter(last, lane))
    return place.vec.to(lane)


def _in_known(table: Table, index: Exact, first: int) -> Vec:
    """`Vec.lookup` needs a power of two of entries, and takes the index modulo that."""
    lane, last = storage_lane(table.form.data_type), min(table.form.length - 1, max(index.high - first, 0))
    entries = np.frombuffer(table.entries, f"{lane.kind}{lane.itemsize}")[: max(1 << last.bit_length(), 16)]
    if index.low >= first and index.high - first == last and (last + 1).bit_count() == 1:
        # Rotating the entries once saves subtracting the least value from every index.
        place, entries = index.vec.to(lane_for(0, last)), np.roll(entries, first)
    else:
        place = _clamped(index, first, last)
    if lane.kind != "c":
        return place.lookup(entries, lane)
    part = Lane("f", lane.bits // 2)
    return place.lookup(entries.real.copy(), part).with_imag(place.lookup(entries.imag.copy(), part))


def _in_given(table: Table, index: Exact, first: int) -> Vec:
    """A look-up in whatever table of this form a call has."""
    lane, last = storage_lane(table.form.data_type), min(table.form.length - 1, max(index.high - first, 0))
    assert table.position is not None
    if lane.kind == "c":
        raise ValueNeededError(table.position)
    return _clamped(index, first, last).lookup_given(GivenTable(table.position, max(1 << last.bit_length(), 16)), lane)


@declared(Lookup(), table=as_table)
def lut(x: TensorLike, table: TensorLike, *, out: Out = None) -> Tensor:
    """Look up each element of `x`, which has integers or codes of 8 or 16 bits, in the vector `table`.

    The value is the index, clamped to the table. Only a table with exactly one entry for each value of the type starts
    at the type's minimum, so int8 reads `table[x + 128]` from 256 entries. The table has up to 65,536 entries, and the
    result has its type.

    >>> lut(np.uint8([0, 200]), np.arange(256, dtype=np.uint8)[::-1])
    array([255,  55], dtype=uint8)
    """


class CpuLutKernel(FunctionKernel, function=lut):
    """The `Kernel` of `lut`."""
