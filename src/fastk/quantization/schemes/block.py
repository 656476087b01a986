"""`SourceBlock`: the values that will share a scale, and the statistics that a scheme's rule can ask of them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fastk.arithmetic.rounding import Rounding
from fastk.core.data_type import DataType
from fastk.ir import packing
from fastk.ir.lane import F32, F64, I32, I64, U32
from fastk.ir.reducer import Reducer, row_state
from fastk.ir.vec import Vec, VecLike


def _separately(combine: Callable[[Vec, Vec], Vec]) -> Reducer:
    """A reducer that folds any number of values, each on its own, starting from 0."""
    return Reducer(lambda a, b: list(map(combine, a, b)), lambda lanes: [0] * len(lanes))


_GREATEST, _SUM = _separately(Vec.max), _separately(operator.add)
_ENDS = Reducer(lambda a, b: [b[0].min(a[0]), b[1].max(a[1])], lambda lanes: [math.inf, -math.inf])


@dataclass(frozen=True)
class SourceBlock:
    """A block on its way to being encoded, with the options of the call."""

    #: The values, as float32.
    values: Vec
    #: The length of a short block, which is folded in a fixed order. It is `None` for a long block, which is a row of
    #: a row program and is folded in no defined order.
    size: int | None
    #: The number of values.
    count: Vec
    rounding: Rounding
    #: Whether to search for the scale with the least squared error.
    searches: bool
    scale_type: DataType
    #: The address of the scheme's `numbers`.
    numbers: Vec
    tensor_scale: Vec | None
    #: The weight of each value's squared error in a search, if they differ.
    importance: Vec | None

    def in_parts(self, size: int) -> "SourceBlock":
        """The same values, in shorter blocks."""
        return replace(self, size=size, count=Vec.constant(size, I64))

    def number(self, place: int) -> Vec:
        return packing.entry(self.numbers, place, F32)

    def _fold(self, reducer: Reducer, values: Sequence[Vec]) -> list[Vec]:
        return packing.folded(reducer, self.size, values) if self.size else row_state(reducer, *values)

    def largest(self, values: Vec | None = None) -> Vec:
        """The largest magnitude, or NaN if the block has one. Comparing the bits as integers gives both."""
        return self._fold(_GREATEST, [abs(self.values if values is None else values).view(I32)])[0].view(F32)

    def first_largest(self, values: Vec | None = None) -> tuple[Vec, Vec]:
        """The largest magnitude of a short block, and the first value that has that magnitude."""
        assert self.size
        bits = (self.values if values is None else values).view(I32)
        # Among signed integers a positive float is greatest, and among unsigned ones a negative float.
        signed, unsigned = self._fold(_GREATEST, [bits, bits.view(U32)])
        positive, negative = signed.max(0), (unsigned.view(I32) < 0).select(unsigned.view(I32) & I32.max, 0)
        magnitude, likely_sign = positive.max(negative), (negative > positive).to(I32) << 31
        # The order matters only where both signs have that magnitude. Then each value that has it gets a rank, which
        # is higher for earlier values and has the sign in its lowest bit.
        is_tied = positive.equal(negative) & (magnitude > 0)
        earliness = self.size - (packing.places(bits) & self.size - 1)
        ranks = (bits & I32.max).equal(magnitude).select(earliness * 2 + (bits < 0).to(I32), 0)
        first_sign = self._fold(_GREATEST, [ranks])[0] << 31
        sign = magnitude.equal(0).select(0, first_sign).or_estimate(likely_sign, is_tied)
        return magnitude.view(F32), (magnitude | sign).view(F32)

    def greatest(self, *values: Vec) -> list[Vec]:
        """The maximum of each of `values` and 0. The result is meaningless for a block with NaN."""
        return [each.max(0).view(F32) for each in self._fold(_GREATEST, [each.view(I32) for each in values])]

    def ends_with_zero(self) -> list[Vec]:
        """The ends of the range of the values and 0."""
        above, below = self.greatest(self.values, -self.values)
        return [-below, above]

    def ends(self) -> list[Vec]:
        """The minimum and the maximum of a short block."""
        return self._fold(_ENDS, [self.values] * 2)

    def in_turn(self, values: Vec) -> Vec:
        """`values`, for use in `dots`. What follows from those must be `settled` before any other use."""
        return packing.in_turn(values, self.size) if self.size else values

    def dots(self, pairs: Sequence[tuple[Vec, Vec]], bound: VecLike) -> list[Vec]:
        """The sum of each pair's products, which come `in_turn` and are at most `bound`. A long block gives float64."""
        if self.size:
            return packing.summed(self.size, pairs)
        # Sums of integers do not depend on their order. Added to the carrier, a product becomes one in its last bits.
        room = (self.count.to(F32).max(2.0**13) * 2.0**-10).to(F64) * (
            bound.to(F64) if isinstance(bound, Vec) else bound
        )
        carrier = (room.view(I64) & 0x7FF << 52 | 1 << 51).view(F64) * 2
        totals = self._fold(_SUM, [a.to(F64).fma(b.to(F64), carrier).view(I64) for a, b in pairs])
        carriers = carrier.view(I64) * self.count
        return [(each - carriers).to(F64) * (carrier * (2.0**-52 / 1.5)) for each in totals]

    def repeated(
        self, rows: Sequence[Sequence[float]], state: Sequence[Vec], body: Callable[..., Sequence[Vec]]
    ) -> Sequence[Vec]:
        """The result of `state = body(state, *row)` for each of `rows`."""
        if self.size:
            return packing.repeated(rows, state, body)
        for row in rows:
            state = body(state, *[Vec.constant(each, F32) for each in row])
        return state

    def settled(self, values: Sequence[Vec]) -> Sequence[Vec]:
        return packing.settled(values) if self.size else values


def reciprocal(scale: Vec) -> Vec:
    """`1 / scale`, or 0 where that would be infinite."""
    inverse = 1 / scale
    return (abs(inverse) < math.inf).select(inverse, 0)
