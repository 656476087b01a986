"""The two ends of the order, and floats as integers in that order, which compare at a fraction of the latency."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastk.ir.lane import I64, Lane
from fastk.ir.reducer import Reducer
from fastk.ir.vec import Vec


class Extreme(NamedTuple):
    """Reducers of integer keys."""

    of_keys: Reducer
    #: Its state is a key, and the first index that has it.
    with_index: Reducer
    #: The same for a key of several digits, highest first.
    of_digits: Reducer


def _extreme(
    choose: Callable[[Vec, Vec], Vec], beats: Callable[[Vec, Vec], Vec], worst: Callable[[Lane], int]
) -> Extreme:
    def first(a: Sequence[Vec], b: Sequence[Vec]) -> list[Vec]:
        takes_b = b[-1] < a[-1]
        for x, y in zip(a[-2::-1], b[-2::-1], strict=True):
            takes_b = beats(y, x) | y.equal(x) & takes_b
        return [choose(a[0], b[0]), *map(takes_b.select, b[1:], a[1:])]

    def last(lanes: Sequence[Lane]) -> list[int]:
        return [*map(worst, lanes[:-1]), I64.max]

    return Extreme(
        Reducer(lambda a, b: [choose(a[0], b[0])], lambda lanes: [worst(lanes[0])]),
        Reducer(first, last, choose),
        Reducer(first, last),
    )


LEAST = _extreme(Vec.min, operator.lt, operator.attrgetter("max"))
GREATEST = _extreme(Vec.max, operator.gt, operator.attrgetter("min"))


def _flipped(bits: Vec) -> Vec:
    return bits ^ bits >> bits.lane.bits - 1 & bits.lane.max


def _turn(bits: Vec, infinity: int, extreme: Extreme) -> int:
    """The offset that wraps the NaNs at the other end around to this one."""
    return (bits.lane.max - infinity) * (1 if extreme is LEAST else -1)


def ordinal(bits: Vec, infinity: int, extreme: Extreme) -> Vec:
    """A float's bits as signed integers in order, with -0 below +0 and every NaN at the `extreme`."""
    return _flipped(bits) + _turn(bits, infinity, extreme)


def from_ordinal(key: Vec, infinity: int, extreme: Extreme) -> Vec:
    return _flipped(key - _turn(key, infinity, extreme))


def rank(bits: Vec, infinity: int, extreme: Extreme) -> Vec:
    """Like `ordinal`, but the zeros are equal, and so are the NaNs."""
    # Negative numbers move up to meet +0, so their NaNs are one step further from wrapping.
    zero = _turn(bits, infinity, extreme) - (extreme is GREATEST)
    key = (bits < 0).select(zero + bits.lane.min - bits, bits + zero)
    return key.max(zero - infinity - 1) if extreme is LEAST else key.min(zero + infinity + 1)
