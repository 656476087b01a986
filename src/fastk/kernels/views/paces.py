"""`Pace`: which reads of a value lie near enough to each other to share a buffer."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from fastk.ir.access import Index
from fastk.ir.sizes import Size, constant_of, value_of


class Pace(NamedTuple):
    """How the position along an axis follows that of a tile: its rate along each axis of the results.

    Reads of one value at the same pace lie near each other, so they can share a buffer.
    """

    rates: frozenset[tuple[int, Fraction]] = frozenset()
    #: The part of the offset that grows with the operands' extents.
    far: Size = 0

    @staticmethod
    def of(index: Index, paces: dict[int, Pace]) -> Pace:
        terms = [(paces[term.axis], value_of(term.step)) for term in index.terms if term.axis in paces]
        rates = frozenset([(axis, rate * step) for pace, step in terms for axis, rate in pace.rates])
        return Pace(rates, sum([pace.far * step for pace, step in terms], _far(index.offset)))

    def inside(self, index: Index) -> Pace:
        """The pace of the loop that fills `index` of an axis, at the largest of its steps."""
        step = max([value_of(term.step) for term in index.terms])
        return Pace(frozenset([(axis, rate / step) for axis, rate in self.rates]), self.far - _far(index.offset))


def _far(offset: Size) -> Size:
    return offset - constant_of(offset)
