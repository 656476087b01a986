"""The elementwise operations that compare or choose values: comparisons, where and lut."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fastk.arithmetic import floating, integer, listed
from fastk.arithmetic.operand import Operand, Source, arrays_of, numbers_of
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.numbers import numpy_type
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import TensorInfo
from fastk.formats.codec import compute_lane, nearest
from fastk.jit.lane import F32, F64, U8, Lane, storage_lane
from fastk.jit.vec import Vec
from fastk.kernels import evaluation
from fastk.kernels.conversions import is_nonzero
from fastk.kernels.elementwise import Elementwise
from fastk.kernels.evaluation import Request
from fastk.kernels.options import Options, Table


@dataclass(frozen=True, eq=False)
class Converting(Elementwise):
    """An operation that finds values, and leaves their way into the result's type to `cast`."""

    cast: Elementwise = field(kw_only=True)

    def converted(self, source: Source, request: Request) -> Vec:
        return self.cast.evaluate(request._replace(sources=[source]))


class Comparison(Converting):
    """Its table has the relation on lanes as its FLOAT entry, which serves integers too."""

    def default_type(self, sources: Sequence[Source], options: Options) -> ElementType:
        return DataType.BOOL

    def evaluate(self, request: Request) -> Vec:
        self.check_not_mixed(request.types)
        truth = TensorInfo.checked(request.result.shape, DataType.BOOL)
        return self.converted(Operand(truth, self._mask(request).to(U8)), request)

    def _mask(self, request: Request) -> Vec:
        kinds, relation = {element.kind for element in request.types}, self.functions[Kind.FLOAT]
        is_real = Kind.COMPLEX not in kinds and not any(isinstance(each, complex) for each in request.numbers)
        if is_real and kinds == {Kind.INTEGER} and all(each == each for each in request.numbers):
            a, b = (evaluation.exact_value(source, is_bound=True) for source in request.sources)
            if isinstance(a, listed.Ratio) or isinstance(b, listed.Ratio):
                a, b, _ = listed.over_one_denominator(a, b)
            return relation(*integer.comparable(a, b))
        lane = F32 if Kind.QUANTIZED in kinds else compute_lane(*request.types)
        values = [_as_seen(source, request.types, lane) for source in request.sources]
        if is_real:
            return relation(*values)
        if Kind.COMPLEX not in self.functions:
            raise ValidationError(f"complex numbers have no order, so {self.name} needs real operands")
        return self.functions[Kind.COMPLEX](*map(floating.promoted, values))


def _as_seen(source: Source, types: Sequence[ElementType], lane: Lane) -> Vec:
    """An operand's values. Numbers are rounded to the type of a float array, even one narrower than `lane`."""
    narrow = [each for each in types if isinstance(each, DataType) and each.kind is Kind.FLOAT and each.bits < 32]
    if not narrow or not numbers_of(source):
        return evaluation.float_value(source, lane)
    value = evaluation.float_value(source, F64)
    if value.lane.kind == "c":
        return nearest(value.real(), narrow[0]).to(lane).with_imag(nearest(value.imag(), narrow[0]).to(lane))
    return nearest(value, narrow[0]).to(lane)


class Where(Converting):
    def default_type(self, sources: Sequence[Source], options: Options) -> ElementType:
        choices = sources[1:]
        return super().default_type(choices, options) if arrays_of(choices) else numpy_type(choices)

    def default_quantization(
        self, sources: Sequence[Source], shape: tuple[int, ...], options: Options
    ) -> QuantizationInfo | None:
        return super().default_quantization(sources[1:], shape, options)

    def evaluate(self, request: Request) -> Vec:
        condition, *choices = request.sources
        self.check_not_mixed([each.info.data_type for each in arrays_of(choices)])
        mask = is_nonzero(condition) if isinstance(condition, Operand) else Vec.parameter(bool(condition), U8) > 0
        return mask.select(*[self.converted(choice, request) for choice in choices])


def _table_of(options: Options) -> Table:
    if options.table is None:
        raise ValidationError("table is missing; use an array of 256 entries")
    return options.table


class Lookup(Converting):
    def default_type(self, sources: Sequence[Source], options: Options) -> ElementType:
        return _table_of(options).data_type

    def default_quantization(
        self, sources: Sequence[Source], shape: tuple[int, ...], options: Options
    ) -> QuantizationInfo | None:
        return _table_of(options).quantization

    def evaluate(self, request: Request) -> Vec:
        (source,), table = request.sources, _table_of(request.options)
        assert isinstance(source, Operand)
        codes, lane = source.info.data_type.plain, storage_lane(table.data_type)
        if codes is not DataType.U8 and codes is not DataType.S8:
            raise ValidationError(f"x is {source.info.data_type}; lut takes uint8 or int8 values or codes")
        index = source.stored.view(U8)
        entries = np.roll(np.frombuffer(table.entries, f"{lane.kind}{lane.itemsize}"), codes.min)
        if lane.kind == "c":
            part = Lane("f", lane.bits // 2)
            found = index.lookup(entries.real.copy(), part).with_imag(index.lookup(entries.imag.copy(), part))
        else:
            found = index.lookup(entries, lane)
        if table.quantization is None and table.data_type is request.result.data_type.plain:
            return found  # For a quantized result, the entries are its codes.
        info = TensorInfo.checked(source.info.shape, table.data_type, table.quantization)
        return self.converted(Operand(info, found), request)
