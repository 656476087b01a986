"""`Block`: the values that share a scale, as a scheme's rule sees them, and what rules ask of them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastk.arithmetic.rounding import Rounding
from fastk.core.data_type import DataType
from fastk.formats.schemes.codes import MODEST_STEPS
from fastk.ir import packing
from fastk.ir.lane import F32, I32, I64, U32
from fastk.ir.reducer import Reducer
from fastk.ir.vec import Vec


def _each(combine: Callable[[Vec, Vec], Vec]) -> Reducer:
    return Reducer(lambda a, b: list(map(combine, a, b)), lambda lanes: [0] * len(lanes))


_GREATEST, _SUM = _each(Vec.max), _each(operator.add)
_ENDS = Reducer(lambda a, b: [b[0].min(a[0]), b[1].max(a[1])], lambda lanes: [math.inf, -math.inf])
#: The totals of so many candidates fit the registers in one pass over a block.
AT_A_TIME = 4
#: The totals of a long block count in this fraction of their terms' bound.
_GRAIN = 2.0**-30


@dataclass(frozen=True)
class Block:
    #: In float32.
    values: Vec
    #: How many neighbours are folded together. `None` is a whole row of a row program, in no defined order.
    size: int | None
    rounding: Rounding
    #: Whether to search for the scale with the least squared error.
    searches: bool
    scale_type: DataType
    tensor_scale: Vec | None

    def _fold(self, reducer: Reducer, values: Sequence[Vec]) -> list[Vec]:
        return packing.folded(reducer, self.size, values) if self.size else values[0].reduce(reducer, *values[1:])

    def largest(self, values: Vec | None = None) -> Vec:
        """The largest magnitude, or NaN if there is one. As integers, the magnitudes are in that order."""
        return self._fold(_GREATEST, [abs(self.values if values is None else values).view(I32)])[0].view(F32)

    def first_largest(self, values: Vec | None = None) -> tuple[Vec, Vec]:
        """`largest`, and the first value that has it, for a block with a `size`."""
        assert self.size
        bits = (self.values if values is None else values).view(I32)
        # Among signed integers a positive float is greatest, and among unsigned ones a negative float.
        signed, unsigned = self._fold(_GREATEST, [bits, bits.view(U32)])
        positive, negative = signed.max(0), (unsigned.view(I32) < 0).select(unsigned.view(I32) & I32.max, 0)
        size = positive.max(negative)
        # Only where both signs have it does the order matter.
        earliness = self.size - (packing.places(bits) & self.size - 1)
        ranks = (bits & I32.max).equal(size).select(earliness * 2 + (bits < 0).to(I32), 0)
        first = self._fold(_GREATEST, [ranks])[0] << 31
        sign = (
            size.equal(0)
            .select(0, first)
            .or_estimate((negative > positive).to(I32) << 31, positive.equal(negative) & (size > 0))
        )
        return size.view(F32), (size | sign).view(F32)

    def greatest(self, *values: Vec) -> list[Vec]:
        """The greatest of each, or 0 if that is greater. They hold no NaN, or else the result does not matter."""
        return [each.max(0).view(F32) for each in self._fold(_GREATEST, [each.view(I32) for each in values])]

    def ends(self) -> list[Vec]:
        """The least value and the greatest, for a block with a `size`."""
        return self._fold(_ENDS, [self.values] * 2)

    def totals(self, terms: Sequence[Vec], bound: float = 1) -> list[Vec]:
        """The sum of each of `terms`, which in a block without a `size` count as no more than `bound`."""
        if self.size:
            return self._fold(_SUM, terms)
        unit = bound * _GRAIN  # Sums of integers do not depend on their order.
        whole = [(each.bounded(bound) * (1 / unit)).round_to(I32).to(I64) for each in terms]
        return [each.to(F32) * unit for each in self._fold(_SUM, whole)]


def least(candidates: Sequence[Sequence[Vec]]) -> Sequence[Vec]:
    """The first of the `candidates` whose first item, its error, is least. NaN never wins."""
    best, *others = candidates
    for other in others:
        wins = other[0] < best[0]
        best = [wins.select(new, old) for new, old in zip(other, best, strict=True)]
    return best


def modest(factor: Vec, largest: Vec) -> Vec:
    """`factor`, unless a scale has saturated so badly that the `largest` value would take over `MODEST_STEPS`."""
    return abs(factor).min(MODEST_STEPS / largest).copysign(factor)


def reciprocal(scale: Vec) -> Vec:
    """0 where `scale` is too small to have one."""
    inverse = 1 / scale
    return (abs(inverse) < math.inf).select(inverse, 0)
