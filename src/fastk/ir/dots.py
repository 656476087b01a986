"""The operation that multiplies the rows of a matrix by vectors which all of them share.

It estimates each row's sum in float64, with a bound on the error. The elements are taken in *groups* of 16 or 32,
within which no scale changes. Where a group's values are small integers times a scale, it is summed in integers.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fastk.ir.lane import F32, F64, U32
from fastk.ir.program import Structure
from fastk.ir.reducer import Reducer, row_state
from fastk.ir.vec import Vec

#: Twice the relative error of one rounding in float64.
ROUNDING = 2.0**-52
#: The bytes of the integer that stands for a float. It is exact down to 2**-14 of the largest float in its group.
FLOAT_DIGITS = 5
#: The most vectors for which a row is read once.
MOST_VECTORS = 32


class Plane(NamedTuple):
    """One summand of a matrix's values: `(bytes - zero) * scale`. Only the unsigned `bytes` change within a group."""

    bytes: Vec
    largest: int
    zero: Vec
    scale: Vec


class Planes(NamedTuple):
    """A matrix whose values are the sum of its `planes` and an `offset`."""

    planes: Sequence[Plane]
    offset: Vec | None
    #: No value of the group is larger. It is NaN for a group whose float32 values differ from that exact sum.
    reach: Vec
    #: A lower bound on a power of two that divides the group's scales and offset. It is 0 if those are all 0.
    grain: Vec


class Vectors(NamedTuple):
    """The shared operand: float32 `values`, or int32 ones that fit so many signed `digits` of a byte, times a scale."""

    values: Vec
    digits: int = FLOAT_DIGITS
    scale: Vec = Vec.constant(1, F32)


class Shape(NamedTuple):
    """The attribute of a "dot". Its arguments are the vectors' values and scale, and then those of the matrix.

    Without digits, the matrix has just its float32 values.
    """

    group: int
    digits: int
    #: The greatest byte of each plane.
    largest: tuple[int, ...]
    has_offset: bool

    def parts(self, matrix: Sequence[int]) -> tuple[Sequence[int], Sequence[int], list[Sequence[int]]]:
        """The arguments of `Planes`: the reach and the grain, any offset, and the planes' bytes, zeros and scales."""
        first = 2 + self.has_offset
        return matrix[:2], matrix[2:first], [matrix[first + at :: 3] for at in range(3)]

    @property
    def weight(self) -> float:
        """The rough time for an element, in additions of one byte."""
        products = sum([self.digits * (1 + (each > 127)) for each in self.largest])
        return 128 // self.group + 2 * products if products else 30


def combined(a: Sequence[Vec], b: Sequence[Vec]) -> list[Vec]:
    """Two estimates with their errors, as one."""
    total = a[0] + b[0]
    part = total - a[0]
    return [total, a[1] + b[1] + abs((a[0] - (total - part)) + (b[0] - part)) * 2]


def grain_of(value: Vec) -> Vec:
    """A float32's lowest set bit. For a power of two it is at least half of that."""
    bits = abs(value).view(U32)
    return abs(value) - (bits & bits - 1).view(F32)


ESTIMATES = Reducer(combined, lambda lanes: [0, 0])


def dot(matrix: Planes | Vec, vectors: Vectors, group: int) -> list[Vec]:
    """Each row's estimate, and a bound on its error. If either is not finite, they say nothing."""
    if isinstance(matrix, Vec):
        shape, parts = Shape(group, 0, (), False), [matrix]
    else:
        planes, offset, reach, grain = matrix
        shape = Shape(group, vectors.digits, tuple([each.largest for each in planes]), offset is not None)
        parts = [reach, grain] if offset is None else [reach, grain, offset]
        parts += [part for each in planes for part in (each.bytes, each.zero, each.scale)]
    whole = Vec("dot", F64, (vectors.values, vectors.scale, *parts), shape)
    return row_state(ESTIMATES, whole, whole)


def is_dot(structure: Structure) -> bool:
    return structure.steps[structure.results[0]].op == "dot"


def loads_behind(structure: Structure, steps: Sequence[int]) -> set[int]:
    """The pointers that these steps read."""
    found = set(steps)
    for at in reversed(range(len(structure.steps))):
        found.update(structure.steps[at].args * (at in found))
    return {structure.steps[at].attribute for at in found if structure.steps[at].op == "load"}


def sides(structure: Structure) -> tuple[set[int], set[int]]:
    """The pointers of a dot's vectors, and those of its matrix."""
    arguments = structure.steps[structure.results[0]].args
    return loads_behind(structure, arguments[:2]), loads_behind(structure, arguments[2:])
