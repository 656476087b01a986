"""`Reducer`: how the elements of a row become a few values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fastk.ir.lane import Lane

if TYPE_CHECKING:
    from fastk.ir.vec import Vec


class Reducer(NamedTuple):
    """How a row becomes a state of one or more values. The order in which states are combined is not defined."""

    combine: Callable[[Sequence[Vec], Sequence[Vec]], Sequence[Vec]]
    #: The state of no elements, given its lanes.
    identity: Callable[[Sequence[Lane]], Sequence[float]]
    #: For a state of a key and the first index that has it: `Vec.min` or `Vec.max`, by which keys are chosen.
    #: Loops then count vectors in the key's narrow lanes instead of carrying each element's index.
    best: Callable[[Vec, Vec], Vec] | None = None

    def state_lanes(self, lanes: Sequence[Lane]) -> Sequence[Lane]:
        """Those of a row's state, given those of an element's."""
        return lanes
