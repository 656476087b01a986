"""`Access`: which element of which array a load reads, or a store writes.

A work's loops run over its axes, which count from the end. Along each axis of the array, an access takes the index
`(i * step + offset) // block`, where `i` is the position in one of those loops:

| Indices of the last axis | Stands for |
| `i` | an ordinary operand |
| `2` | a channel, or an axis along which the operand is broadcast |
| `i + 1`, `2 * i` | a neighbour; every other element |
| `i + j` | a sliding window |
| `i // 32` | the scales of blocks |

No access leaves its array. What lies beyond an edge is a `Border` of a `Buffer`, which is filled before it is read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import numpy.typing as npt

from fastk.core.quantization import QuantizationInfo
from fastk.core.tensor_info import TensorInfo
from fastk.ir.sizes import Size, constant_of

#: The most channels that lie together as a pixel.
LARGEST_PIXEL = 4


@dataclass(frozen=True)
class Source:
    """A tensor among a work's sources."""

    place: int


@dataclass(frozen=True)
class Result:
    place: int


@dataclass(frozen=True)
class Packed:
    """One of the arrays of a packed source. `part` counts its codes, scales, zero points and tensor scale from 0."""

    place: int
    part: int
    itemsize: int


@dataclass(frozen=True)
class Parameters:
    """The scales (part 0) or the zero points (part 1) of a quantization along an axis or in blocks."""

    quantization: QuantizationInfo
    part: int

    @property
    def values(self) -> npt.NDArray[Any]:
        return self.quantization.arrays[self.part]


@dataclass(frozen=True, eq=False)
class Known:
    """An array that the plan itself holds."""

    values: npt.NDArray[Any]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A value that is computed for one tile at a time. Only the part of it that the tile reads is in memory."""

    shape: tuple[Size, ...]
    itemsize: int

    @property
    def has_pixels(self) -> bool:
        """Whether its last axis is so short that it is always in memory whole."""
        return isinstance(self.shape[-1], int) and self.shape[-1] <= LARGEST_PIXEL


class Counter(Enum):
    """An array without memory, which is loaded as an `INDEX`."""

    #: Each element is its own place in C order.
    POSITION = auto()
    #: Each element is the number of elements.
    SIZE = auto()


Array: TypeAlias = Source | Result | Packed | Parameters | Known | Buffer | Counter


class Term(NamedTuple):
    """The position along one of the work's axes, times a step."""

    axis: int
    step: Size = 1
    #: The extent of that axis of the work. `None` if it is simply the array's, whose whole axis is taken.
    length: Size | None = None


class Index(NamedTuple):
    """`(sum(terms) + offset) // block`. Only the index of a whole axis has a block."""

    terms: tuple[Term, ...] = ()
    offset: Size = 0
    block: int = 1

    @staticmethod
    def whole(axis: int, block: int = 1) -> Index:
        return Index((Term(axis),), 0, block)

    @property
    def is_whole(self) -> bool:
        return bool(self.terms) and self.terms[0].length is None


class Access(NamedTuple):
    array: Array
    #: One for each axis of the array.
    indices: tuple[Index, ...]

    @staticmethod
    def whole(array: Array, shape: Sequence[int]) -> Access:
        """All of an array, which broadcasts against the work's last axes."""
        axes = range(-len(shape), 0)
        return Access(array, tuple([Index() if shape[axis] == 1 else Index.whole(axis) for axis in axes]))

    @staticmethod
    def along(array: Array, axes: Sequence[int]) -> Access:
        return Access(array, tuple(map(Index.whole, axes)))

    @property
    def axes(self) -> set[int]:
        """The work's axes along which the element changes."""
        if self.array is Counter.SIZE:
            return set()
        return {term.axis for index in self.indices for term in index.terms}

    def moved(self, new_axis: Callable[[int], int]) -> Access:
        """The same elements in a work whose axes have other numbers."""
        indices = [
            index._replace(terms=tuple([term._replace(axis=new_axis(term.axis)) for term in index.terms]))
            for index in self.indices
        ]
        return Access(self.array, tuple(indices))

    def split(self) -> tuple[Access, int]:
        """This access without its constant offsets along a buffer's dense last axes, and the bytes that those make."""
        if not isinstance(self.array, Buffer):
            return self, 0
        indices, ahead, stride = list(self.indices), 0, self.array.itemsize
        for axis in range(-1, -len(indices) - 1, -1):
            offset, extent = constant_of(indices[axis].offset), self.array.shape[axis]
            indices[axis], ahead = indices[axis]._replace(offset=indices[axis].offset - offset), ahead + offset * stride
            if not self.array.has_pixels or axis < -1:
                break
            stride *= constant_of(extent)
        return Access(self.array, tuple(indices)), ahead

    def parameters(self, q: QuantizationInfo, part: int) -> Access:
        """The scales or the zero points of these elements, which take whole axes."""
        assert q.axis is not None
        indices = list(self.indices)
        indices[q.axis] = indices[q.axis]._replace(block=q.block_size or 1)
        return Access(Parameters(q, part), tuple(indices) if q.block_size else (indices[q.axis],))


class Border(NamedTuple):
    """Along `axis` of a buffer, `length` elements from `start` on are computed, and the others are copies of those."""

    axis: int
    #: A mode of `np.pad`, among `BORDER_MODES`.
    mode: str
    start: Size
    length: Size


BORDER_MODES = "edge", "reflect", "symmetric", "wrap"


class Gather(NamedTuple):
    """Along `axis`, a copy takes the element `(i * step + offset) // block`, but none before 0 or after `last`."""

    axis: int
    step: Size
    offset: Size
    block: Size
    last: Size


def parameters_of(info: TensorInfo, part: int) -> Access:
    """The scales or the zero points of a value whose axes are the work's last ones."""
    assert info.quantization is not None
    return Access.whole(Counter.POSITION, info.shape).parameters(info.quantization, part)


def array_of(read: object) -> Array | None:
    """The array behind the attribute of a load, unless that reads something else, such as the state of a row."""
    return read.array if isinstance(read, Access) else None


class Field(NamedTuple):
    """What a variable reads: a field of the `ValueWords` that the call has at a position."""

    position: int
    name: str
