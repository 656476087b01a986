"""The operations that write a scheme's arrays: short blocks side by side, and long ones as the rows of a program."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from fastk.arithmetic import noise
from fastk.arithmetic.extremes import GREATEST
from fastk.arithmetic.operand import Operand
from fastk.arithmetic.rounding import Dither, Rounding
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.core.tensor_info import TensorInfo
from fastk.formats import codec
from fastk.formats.schemes.block import Block
from fastk.formats.schemes.scheme import Encoded, Scheme
from fastk.ir import packing
from fastk.ir.lane import F32, I32, I64, INDEX, Lane, storage_lane
from fastk.ir.packing import BitField
from fastk.ir.vec import Vec
from fastk.kernels.function import Function
from fastk.kernels.operation import Described, Operation, elementwise_work, loaded
from fastk.kernels.options import Options
from fastk.kernels.reduction import Rows
from fastk.runtime.work import Work


class Encoding(NamedTuple):
    """All that selects the code which quantizes."""

    scheme: Scheme
    scale_type: DataType
    searches: bool
    #: `None` is stochastic.
    rounding: RoundingPolicy | None

    @property
    def sources(self) -> tuple[str, ...]:
        """`rows` and `columns` add up to an element's index, or to that of a block's first."""
        return (
            "x",
            *["tensor_scale"] * bool(self.scheme.tensor_scale),
            *["seed", "rows", "columns"] * (not self.rounding),
        )

    @property
    def results(self) -> list[str]:
        parts = dict.fromkeys(each.part for each in self.scheme.layout(self.scale_type).values())
        return [*parts, "is_refused"]

    def encoded(self, values: dict[str, Vec], size: int | None, within: Vec | int = 0) -> Encoded:
        rounding: Rounding = self.rounding or Dither(
            noise.uniform(values["seed"], values["rows"] + values["columns"] + within)
        )
        block = Block(values["x"], size, rounding, self.searches, self.scale_type, values.get("tensor_scale"))
        return self.scheme.encode(block)


def _address(operand: Operand) -> Vec:
    return Vec.load(operand.stored.attribute, INDEX)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SideBySide(Operation):
    """Each element of its operands stands for the `unit` elements from there on, which fill whole bytes."""

    encoding: Encoding
    unit: int

    def describe(self, sources: Sequence[Described], dsts: Sequence[Any], options: Options) -> Work:
        x, *others = operands = loaded(sources)
        scheme, element, size = self.encoding.scheme, x.info.data_type, self.encoding.scheme.sizes[0]
        values = [packing.members(_address(x), self.unit, x.stored.lane, lambda each: codec.decode(each, element, F32))]
        values += [packing.members(_address(each), 1, each.stored.lane, lambda value: value) for each in others]
        places = packing.places(values[0]).to(I64)
        numbers, is_refused = self.encoding.encoded(dict(zip(self.sources, values, strict=True)), size, places)
        layout, stored = scheme.layout(self.encoding.scale_type), []
        for part in self.encoding.results[:-1]:
            names = [name for name, each in layout.items() if each.part == part]
            stored.append(packing.packed(self.unit, [layout[n].number for n in names], [numbers[n] for n in names]))
        if self.unit > size:
            is_refused = packing.folded(GREATEST.of_keys, self.unit // size, [is_refused.to(I32)])[0] > 0
        return elementwise_work(operands, list(map(Operand, dsts, [*stored, packing.flag(is_refused)])), ())


@dataclass(frozen=True, eq=False, kw_only=True)
class _AsRows(Operation):
    """Its blocks lie along `axis`. It leaves codes unpacked."""

    encoding: Encoding

    def describe(self, sources: Sequence[Described], dsts: Sequence[Any], options: Options) -> Work:
        x, *others = operands = loaded(sources)
        values = [codec.decode(x.stored, x.info.data_type, F32), *[each.stored for each in others]]
        numbers, is_refused = self.encoding.encoded(dict(zip(self.sources, values, strict=True)), None)
        stored = [*[numbers[name] for name in self.encoding.results[:-1]], is_refused]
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
    count = len(encoding.results)
    return Function(
        _SideBySide(name="quantize", sources=encoding.sources, result_count=count, encoding=encoding, unit=unit)
    )


@lru_cache(maxsize=256)
def as_rows(encoding: Encoding) -> Function:
    count = len(encoding.results)
    return Function(
        _AsRows(name="quantize", sources=encoding.sources, options=("axis",), result_count=count, encoding=encoding)
    )


@lru_cache(maxsize=64)
def of_bits(bits: int, unit: int) -> Function:
    return Function(_Bits(name="pack", sources=("codes",), bits=bits, unit=unit))
