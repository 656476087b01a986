"""`SourceBlock`: the values that will share a scale, and the statistics that a scheme's rule can ask of them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastk.arithmetic.rounding import Rounding
from fastk.core.data_type import DataType
from fastk.ir import packing
from fastk.ir.lane import F32, I32, I64, U32
from fastk.ir.reducer import Reducer
from fastk.ir.vec import Vec


def _separately(combine: Callable[[Vec, Vec], Vec]) -> Reducer:
    """A reducer that folds any number of values, each on its own, starting from 0."""
    return Reducer(lambda a, b: list(map(combine, a, b)), lambda lanes: [0] * len(lanes))


_GREATEST, _SUM = _separately(Vec.max), _separately(operator.add)
_ENDS = Reducer(lambda a, b: [b[0].min(a[0]), b[1].max(a[1])], lambda lanes: [math.inf, -math.inf])
#: One pass over a block adds up the errors of this many candidate scales. More would not fit the registers.
_TOTALS_PER_PASS = 4
#: A long block adds its terms as integers, whose unit is this fraction of the terms' bound.
_GRAIN = 2.0**-30


@dataclass(frozen=True)
class SourceBlock:
    """A block on its way to being encoded, with the options of the call."""

    #: The values, as float32.
    values: Vec
    #: The length of a short block, which is folded in a fixed order. It is `None` for a long block, which is a row of
    #: a row program and is folded in no defined order.
    size: int | None
    rounding: Rounding
    #: Whether to search for the scale with the least squared error.
    searches: bool
    scale_type: DataType
    tensor_scale: Vec | None

    def _fold(self, reducer: Reducer, values: Sequence[Vec]) -> list[Vec]:
        return packing.folded(reducer, self.size, values) if self.size else values[0].reduce(reducer, *values[1:])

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

    def ends(self) -> list[Vec]:
        """The minimum and the maximum of a short block."""
        return self._fold(_ENDS, [self.values] * 2)

    def totals(self, terms: Sequence[Vec], bound: float = 1) -> list[Vec]:
        """The sum of each of `terms`. In a long block, a term above `bound` counts as `bound`."""
        if self.size:
            return self._fold(_SUM, terms)
        unit = bound * _GRAIN  # Sums of integers do not depend on their order.
        counts = [(each.bounded(bound) * (1 / unit)).round_to(I32).to(I64) for each in terms]
        return [each.to(F32) * unit for each in self._fold(_SUM, counts)]

    def squared_errors(self, residuals: Sequence[Vec], bound: float = 1) -> list[Vec]:
        """The sum of the squares of each of `residuals`. `bound` is that of `totals`."""
        squares = [each * each for each in residuals]
        passes = [squares[first : first + _TOTALS_PER_PASS] for first in range(0, len(squares), _TOTALS_PER_PASS)]
        return [total for terms in passes for total in self.totals(terms, bound)]


def least_error(candidates: Sequence[Sequence[Vec]]) -> Sequence[Vec]:
    """The candidate whose first item, its error, is least. A tie keeps the earlier one, and NaN displaces none."""
    best, *others = candidates
    for other in others:
        wins = other[0] < best[0]
        best = [wins.select(new, old) for new, old in zip(other, best, strict=True)]
    return best


def reciprocal(scale: Vec) -> Vec:
    """`1 / scale`, or 0 where that would be infinite."""
    inverse = 1 / scale
    return (abs(inverse) < math.inf).select(inverse, 0)
