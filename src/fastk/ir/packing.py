"""Blocks of numbers that are packed into bits: where each lies, and the operations that read, fold and write them.

These operations take addresses. A pass that `unpacks` has a lane for each element, like any other. A pass that
writes `packed` has a lane for each block, and each of its values has one or more *members* in that block.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fastk.ir.lane import I32, INDEX, Lane
from fastk.ir.program import Program, Structure
from fastk.ir.reducer import Reducer
from fastk.ir.vec import Vec


class BitField(NamedTuple):
    """Where some bits of each element lie, in bits from the start of its row, lowest bits first.

    An element's index is split into digits. Each of `digits`, from the lowest, has a count and a distance in bits,
    and what is left of the index moves by `stride`. A first distance of 0 shares the bits, as a scale is shared.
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
        return self.digits[0][0] if self.digits and not self.digits[0][1] else 1

    def position(self, index: Any) -> Any:
        """For a Python integer, or for a word of native code."""
        position = self.offset
        for count, distance in self.digits:
            position, index = position + index % count * distance, index // count
        return position + index * self.stride


#: The fields that hold a number's bits, from the lowest.
Number: TypeAlias = tuple[BitField, ...]


def lane_of(number: Number) -> Lane:
    """The narrowest unsigned lane that holds it."""
    return Lane("u", max(8, 1 << (sum([field.bits for field in number]) - 1).bit_length()))


def _structure_of(function: Callable[..., Vec], lanes: Sequence[Lane]) -> Structure:
    """`function` uses each of its arguments, and neither tables nor parameters."""
    program = Program.of([function(*map(Vec.load, range(len(lanes)), lanes))])
    assert program.loads == tuple(range(len(lanes))) and not program.data
    return program.structure


def unpacked(row: Vec, index: Vec, numbers: Sequence[Number], function: Callable[..., Vec]) -> Vec:
    """`function` of the `numbers` of element `index` in the row at the address `row`. Both are `INDEX` loads.

    Elements that share their numbers share the work too.
    """
    structure = _structure_of(function, list(map(lane_of, numbers)))
    return Vec("unpacked", structure.steps[structure.results[0]].lane, (row, index), (tuple(numbers), structure))


def members(block: Vec, size: int, stored: Lane, decode: Callable[[Vec], Vec]) -> Vec:
    """`decode` of the `size` elements from the address `block` on."""
    structure = _structure_of(decode, [stored])
    return Vec("members", structure.steps[structure.results[0]].lane, (block,), (size, structure))


def places(model: Vec) -> Vec:
    """For each member of `model`, its place in the block."""
    return Vec("places", I32, (model,))


def folded(reducer: Reducer, count: int, values: Sequence[Vec]) -> list[Vec]:
    """The state of each `count` neighbouring members, which are combined in a fixed order."""
    whole = Vec("folded", values[0].lane, tuple(values), (reducer, count))
    return [Vec("state", each.lane, (whole,), place) for place, each in enumerate(values)]


def packed(size: int, numbers: Sequence[Number], values: Sequence[Vec]) -> Vec:
    """A result that writes the low bits of integer `values` to their `numbers`, for a block of `size` elements."""
    return Vec("packed", INDEX, tuple(values), (size, tuple(numbers)))


def flag(mask: Vec) -> Vec:
    """A result that writes the byte 1 if any block has this `mask`, and otherwise nothing."""
    return Vec("flag", INDEX, (mask,))


def packs(structure: Structure) -> bool:
    return structure.steps[structure.results[0]].op == "packed"


def unpacks(structure: Structure) -> bool:
    return any(step.op == "unpacked" for step in structure.steps)


def packed_rows(structure: Structure) -> list[int]:
    """The loads that give the addresses of packed rows, in the order in which they are unpacked."""
    return [structure.steps[step.args[0]].attribute for step in structure.steps if step.op == "unpacked"]
