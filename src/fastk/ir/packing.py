"""Blocks of numbers that are packed into bits: where each lies, and the operations that read, fold and write them.

These operations take addresses, not elements. A pass that reads packed numbers has a lane for each element, like any
other pass. A pass that writes them has a lane for each block. There a value may have several *members* in each block,
such as one for each element or one for each part, and a value with one member describes the whole block.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fastk.ir.lane import F32, I32, INDEX, Lane
from fastk.ir.program import Program, Structure
from fastk.ir.reducer import Reducer
from fastk.ir.vec import Vec


class BitField(NamedTuple):
    """Where some bits of each element lie, in bits from the start of its row, lowest bits first.

    An element's index is split into digits of mixed radix. Each of `digits`, from the lowest, is a radix and the bits
    by which one step of that digit moves. What is left of the index moves by `stride` bits a step. If the first digit
    moves by 0, neighbouring elements share their bits, as they share a scale.

    For example, `BitField(16, 4, ((16, 8), (2, 4)), 144)` has blocks of 144 bits. After 16 bits of scale, elements 0 to
    15 lie in the low halves of 16 bytes, and elements 16 to 31 in the high halves.
    """

    offset: int
    bits: int
    digits: tuple[tuple[int, int], ...]
    stride: int

    @staticmethod
    def dense(bits: int, shared_by: int = 1) -> "BitField":
        return BitField(0, bits, ((shared_by, 0),) * (shared_by > 1), bits)

    @property
    def shared_by(self) -> int:
        """How many neighbouring elements have the same bits."""
        return self.digits[0][0] if self.digits and not self.digits[0][1] else 1

    @property
    def length(self) -> int:
        """The elements from one step by `stride` to the next."""
        return math.prod([radix for radix, _ in self.digits])

    def position(self, index: Any) -> Any:
        """The first bit of the element at `index`, which is a Python integer or a `Word` of native code."""
        position = self.offset
        for count, distance in self.digits:
            position, index = position + index % count * distance, index // count
        return position + index * self.stride


#: The fields that hold a number's bits, from the lowest.
Number: TypeAlias = tuple[BitField, ...]


def lane_of(number: Number) -> Lane:
    """The narrowest unsigned lane that holds all of a number's bits."""
    return Lane("u", max(8, 1 << (sum([field.bits for field in number]) - 1).bit_length()))


def _structure_of(function: Callable[..., Vec], lanes: Sequence[Lane]) -> Structure:
    """The steps of `function`, which must use each of its arguments, and no tables or parameters."""
    program = Program.of([function(*map(Vec.load, range(len(lanes)), lanes))])
    assert program.loads == tuple(range(len(lanes))) and not program.data
    return program.structure


def unpacked(row: Vec, index: Vec, numbers: Sequence[Number], function: Callable[..., Vec]) -> Vec:
    """`function` of the `numbers` of element `index` in the row at the address `row`. Both are `INDEX` loads.

    `function` is computed only once for neighbouring elements that share their numbers.
    """
    structure = _structure_of(function, list(map(lane_of, numbers)))
    return Vec("unpacked", structure.steps[structure.results[0]].lane, (row, index), (tuple(numbers), structure))


def members(block: Vec, size: int, stored: Lane, decode: Callable[[Vec], Vec]) -> Vec:
    """A value with `size` members: `decode` of each element from the address `block` on."""
    structure = _structure_of(decode, [stored])
    return Vec("members", structure.steps[structure.results[0]].lane, (block,), (size, structure))


def places(model: Vec) -> Vec:
    """For each member of `model`, its place in the block."""
    return Vec("places", I32, (model,))


def folded(reducer: Reducer, count: int, values: Sequence[Vec]) -> list[Vec]:
    """Reduce each `count` neighbouring members to one, in an order that is the same on every CPU."""
    return _states(Vec("folded", values[0].lane, tuple(values), (reducer, count)), values)


def entry(address: Vec, place: int, lane: Lane) -> Vec:
    """Element `place` of the array at `address`, which is an `INDEX` load that is the same for the whole pass."""
    return Vec("entry", lane, (address,), place)


def in_turn(values: Vec, count: int) -> Vec:
    """Float32 `values`, one member at a time of each group of `count` neighbours.

    Whatever is computed from them must pass through `summed`, and in the end through `settled`.
    """
    return Vec("in_turn", values.lane, (values,), count)


def summed(count: int, pairs: Sequence[tuple[Vec, Vec]]) -> list[Vec]:
    """For each pair, the sum of its products over the `count` members that come `in_turn`, by one `fma` for each."""
    firsts, seconds = zip(*pairs, strict=True)
    return _states(Vec("summed", F32, (*firsts, *seconds), count), firsts)


def repeated(rows: Sequence[Sequence[float]], state: Sequence[Vec], body: Callable[..., Sequence[Vec]]) -> list[Vec]:
    """A loop that sets `state = body(state, *row)` for each of `rows`. The state comes from `summed`."""
    carried = [Vec("carried", each.lane, (each,), place) for place, each in enumerate(state)]
    columns = [Vec("column", F32, (carried[0],), each) for each in zip(*rows, strict=True)]
    return _states(Vec("repeated", F32, (*carried, *body(carried, *columns)), len(rows)), state)


def settled(values: Sequence[Vec]) -> list[Vec]:
    """`values`, which follow from `summed`, for use beside any others."""
    return _states(Vec("settled", values[0].lane, tuple(values)), values)


def _states(whole: Vec, models: Sequence[Vec]) -> list[Vec]:
    return [Vec("state", each.lane, (whole,), place) for place, each in enumerate(models)]


def packed(size: int, numbers: Sequence[Number], values: Sequence[Vec]) -> Vec:
    """A result that writes the low bits of integer `values` to their `numbers`, for a block of `size` elements."""
    return Vec("packed", INDEX, tuple(values), (size, tuple(numbers)))


def flag(mask: Vec) -> Vec:
    """A result that writes the byte 1 if any block has this `mask`, and otherwise nothing."""
    return Vec("flag", INDEX, (mask,))


def packs(structure: Structure) -> bool:
    """Whether a pass writes packed numbers."""
    return structure.steps[structure.results[0]].op == "packed"


def unpacks(structure: Structure) -> bool:
    """Whether a pass reads packed numbers."""
    return bool(packed_rows(structure))


def packed_rows(structure: Structure) -> list[int]:
    """The loads that give the addresses of packed rows, in the order in which they are unpacked."""
    return [structure.steps[step.args[0]].attribute for step in structure.steps if step.op == "unpacked"]
