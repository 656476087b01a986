"""How the elements of a row become a few values: by a `Reducer`, or by a `Tally` in memory."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from fastk.ir.lane import F64, I32, I64, Lane
from fastk.ir.vec import Vec

Combine: TypeAlias = Callable[[Sequence[Vec], Sequence[Vec]], Sequence[Vec]]
#: The state of no elements, given its lanes.
Identity: TypeAlias = Callable[[Sequence[Lane]], Sequence[float]]

#: The most elements in a batch, and the most combinations that one of them goes through.
BATCH_ELEMENTS, BATCH_DEPTH = 1 << 14, 48


class Batch(NamedTuple):
    """A cheaper state for a few elements. Loops fold a batch in registers, and then widen it into the row's state."""

    combine: Combine
    identity: Identity
    widen: Callable[[Sequence[Vec]], Sequence[Vec]]
    row_lanes: tuple[Lane, ...]
    #: Whether the state is a sum in 32 bits, of integers of up to 16 bits or of the products of two signed ones.
    #: CPUs add neighbouring lanes of those in one instruction.
    adds_short_integers: bool = False


class Reducer(NamedTuple):
    """How a row becomes a state of one or more values. The order in which states are combined is not defined."""

    combine: Combine
    identity: Identity
    #: For a state of a key and the first index that has it: `Vec.min` or `Vec.max`, by which keys are chosen.
    #: Loops then count vectors in the key's narrow lanes instead of carrying each element's index.
    best: Callable[[Vec, Vec], Vec] | None = None
    #: If set, each element gives a batch's state instead of a row's.
    batch: Batch | None = None

    def state_lanes(self, lanes: Sequence[Lane]) -> Sequence[Lane]:
        """The lanes of a row's state, given the lanes that an element gives."""
        return self.batch.row_lanes if self.batch else lanes


class Tally(Enum):
    """What each element adds to its row's counters, which lie in memory."""

    #: It gives the int32 place of a 64-bit counter, which goes up by one.
    COUNTS = auto()
    #: It gives pairs of an amount and a bit's int32 number. Counter `i` has 128 bits, of which the lowest is
    #: number `32 * i`, so together the counters hold an integer of any length.
    AMOUNTS = auto()


#: The first counters of an `ExactSum` count the terms that are +inf, -inf and NaN.
SPECIAL_COUNTERS, NAN_COUNTER = 3, 2
#: The number of the lowest bit after those.
FIRST_BIT = 32 * SPECIAL_COUNTERS
#: The widest amount in each lane. A lane then holds the sum of 64 of them, and a counter that of 2**42.
AMOUNT_BITS = {I32: 24, I64: 54}
#: The bits of the longest denominator that an `ExactSum` can have.
MOST_DIVISOR_BITS = 53


class ExactSum(NamedTuple):
    """A reduction that runs only for rows in doubt. Its state is the nearest float64, and roughly what that lacks.

    Its arguments are an estimate of that state and the doubt, and then each element's `Tally.AMOUNTS`.
    """

    counters: int
    #: The power of two that `FIRST_BIT` stands for.
    lowest: int
    #: The sum is divided by both. A `length` of `None` is the number of the row's elements.
    denominator: int = 1
    length: int | None = 1

    def state_lanes(self, lanes: Sequence[Lane]) -> Sequence[Lane]:
        return F64, F64


#: How many leading arguments of an `ExactSum` belong to the row: the estimate's two parts, and the doubt.
ESTIMATE_LENGTH = 3


def row_state(reducer: Reducer | ExactSum, *values: Vec) -> list[Vec]:
    """The state of the whole row, where `values` are the state of each element.

    It is one value for the row, and whatever uses it runs in a later pass.
    """
    whole = Vec("reduce", values[0].lane, values, reducer)
    lanes = reducer.state_lanes([each.lane for each in values])
    return [Vec("state", lane, (whole,), place) for place, lane in enumerate(lanes)]
