"""The operations that write a scheme's arrays: short blocks side by side, and long ones as the rows of a program."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from fastk.arithmetic import noise
from fastk.arithmetic.extremes import GREATEST
from fastk.arithmetic.operand import Operand
from fastk.arithmetic.rounding import Dither, Rounding
from fastk.core.data_type import DataType, ElementType
from fastk.core.policies import RoundingPolicy
from fastk.core.tensor_info import TensorInfo
from fastk.formats import codec, coded
from fastk.ir import packing
from fastk.ir.lane import F32, I32, I64, INDEX, Lane, storage_lane
from fastk.ir.packing import BitField
from fastk.ir.vec import Vec
from fastk.kernels.function import Function
from fastk.kernels.operation import Described, Operation, elementwise_work, loaded
from fastk.kernels.options import Options
from fastk.kernels.reduction import Rows
from fastk.quantization.schemes.block import SourceBlock
from fastk.quantization.schemes.scheme import Encoded, Scheme
from fastk.runtime.work import Work


class Encoding(NamedTuple):
    """The options of a call to `quantize` that select its machine code."""

    scheme: Scheme
    scale_type: DataType
    searches: bool
    #: `None` stands for stochastic rounding.
    rounding: RoundingPolicy | None

    @property
    def sources(self) -> tuple[str, ...]:
        """For stochastic rounding, `rows + columns` is the index of an element, or of a unit's first element."""
        scaled = ("tensor_scale",) if self.scheme.tensor_scale else ()
        return "x", *scaled, *(() if self.rounding else ("seed", "rows", "columns"))

    @property
    def arrays(self) -> list[str]:
        """The names of the `PackedArrays` that are written. The operations have one more result, for refusals."""
        return list(dict.fromkeys(each.array for each in self.scheme.layout(self.scale_type).values()))

    def encoded(self, sources: Sequence[Vec], size: int | None, place_in_unit: Vec | int = 0) -> Encoded:
        named = dict(zip(self.sources, sources, strict=True))
        rounding: Rounding = self.rounding or Dither(
            noise.uniform(named["seed"], named["rows"] + named["columns"] + place_in_unit)
        )
        block = SourceBlock(named["x"], size, rounding, self.searches, self.scale_type, named.get("tensor_scale"))
        return self.scheme.encode(block)


def _float32(stored: Vec, element: ElementType) -> Vec:
    """The values of a float type as float32, in which finite ones stay finite."""
    value = codec.decode(stored, element, F32)
    return (abs(stored) < math.inf).select(coded.finite(value), value) if element is DataType.F64 else value


def _address(operand: Operand) -> Vec:
    return Vec.load(operand.stored.attribute, INDEX)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SideBySide(Operation):
    """Encodes short blocks. Each element of `x` and of the results is the first of a `unit` (see `units.py`)."""

    encoding: Encoding
    unit: int

    def describe(self, sources: Sequence[Described], dsts: Sequence[Any], options: Options) -> Work:
        x, *others = operands = loaded(sources)
        scheme, element, size = self.encoding.scheme, x.info.data_type, self.encoding.scheme.block_extents[0]
        values = [packing.members(_address(x), self.unit, x.stored.lane, lambda each: _float32(each, element))]
        values += [packing.members(_address(each), 1, each.stored.lane, lambda value: value) for each in others]
        numbers, is_refused = self.encoding.encoded(values, size, packing.places(values[0]).to(I64))
        layout, stored = scheme.layout(self.encoding.scale_type), []
        for array in self.encoding.arrays:
            names = [name for name, each in layout.items() if each.array == array]
            stored.append(packing.packed(self.unit, [layout[n].number for n in names], [numbers[n] for n in names]))
        if self.unit > size:
            is_refused = packing.folded(GREATEST.of_keys, self.unit // size, [is_refused.to(I32)])[0] > 0
        return elementwise_work(operands, list(map(Operand, dsts, [*stored, packing.flag(is_refused)])), ())


@dataclass(frozen=True, eq=False, kw_only=True)
class _AsRows(Operation):
    """Encodes long blocks, which lie along the option `axis`. It gives each code a byte or two of its own."""

    encoding: Encoding

    def describe(self, sources: Sequence[Described], dsts: Sequence[Any], options: Options) -> Work:
        x, *others = operands = loaded(sources)
        values = [_float32(x.stored, x.info.data_type), *[each.stored for each in others]]
        numbers, is_refused = self.encoding.encoded(values, None)
        stored = [*[numbers[name] for name in self.encoding.arrays], is_refused]
        results = list(map(Operand, dsts, map(_as_stored, stored, dsts)))
        return Rows.of(x.info.shape, options.axis, True).work(operands, results, [False] * len(dsts), least_extent=1)


def _as_stored(bits: Vec, dst: TensorInfo) -> Vec:
    lane = storage_lane(dst.data_type)
    return bits.to(Lane("u", lane.bits)).view(lane)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Bits(Operation):
    """Like `_SideBySide`, for codes that only have to be packed."""

    bits: int
    unit: int

    def describe(self, sources: Sequence[Described], dsts: Sequence[Any], options: Options) -> Work:
        (x,) = loaded(sources)
        codes = packing.members(_address(x), self.unit, x.stored.lane, lambda each: each)
        stored = packing.packed(self.unit, [(BitField.dense(self.bits),)], [codes])
        return elementwise_work([x], [Operand(dsts[0], stored)], ())


@lru_cache(maxsize=256)
def side_by_side(encoding: Encoding, unit: int) -> Function:
    count = len(encoding.arrays) + 1
    return Function(
        _SideBySide(name="quantize", sources=encoding.sources, result_count=count, encoding=encoding, unit=unit)
    )


@lru_cache(maxsize=256)
def as_rows(encoding: Encoding) -> Function:
    count = len(encoding.arrays) + 1
    return Function(
        _AsRows(name="quantize", sources=encoding.sources, options=("axis",), result_count=count, encoding=encoding)
    )


@lru_cache(maxsize=64)
def of_bits(bits: int, unit: int) -> Function:
    return Function(_Bits(name="pack", sources=("codes",), bits=bits, unit=unit))
