"""`Lane`: the type of one element of a vector."""

from __future__ import annotations

import struct
from functools import cache
from typing import Literal, NamedTuple

from fastk.core.data_type import DataType, ElementType, Kind


class Lane(NamedTuple):
    """A signed ("i"), unsigned ("u"), float ("f") or complex ("c") number. Integers may have any width.

    With several `members` it is a group of such numbers that lie together in memory, such as a pixel.
    """

    kind: Literal["i", "u", "f", "c", "n"]
    bits: int
    members: int = 1

    def __str__(self) -> str:
        return f"{self.kind}{self.bits}" + f"x{self.members}" * (self.members > 1)

    @property
    def is_float(self) -> bool:
        return self.kind in "fc"

    @property
    def is_wide(self) -> bool:
        """Whether it is an integer that no vector holds, for which LLVM writes scalar code."""
        return self.bits > 64 and not self.is_float

    @property
    def signed(self) -> bool:
        return self.kind != "u"

    @property
    def itemsize(self) -> int:
        return (self.bits + 7) // 8 * self.members

    @property
    def fraction_bits(self) -> int:
        return 23 if self.bits == 32 else 52

    @property
    def min(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def max(self) -> int:
        return (1 << self.bits - self.signed) - 1

    def pack(self, value: float) -> bytes:
        """`value` as this lane stores it. Integers wrap; a float must be within the lane's range."""
        if self.is_float:
            return struct.pack("<f" if self.bits == 32 else "<d", value)
        return (int(value) & (1 << self.bits) - 1).to_bytes(self.itemsize, "little")


BOOL = Lane("u", 1)
U8, U16, U32, U64 = (Lane("u", bits) for bits in (8, 16, 32, 64))
I8, I16, I32, I64 = (Lane("i", bits) for bits in (8, 16, 32, 64))
F32, F64 = Lane("f", 32), Lane("f", 64)
#: Loading this lane reads no memory. It gives the address itself, which counts elements from 0.
INDEX = Lane("n", 64)


@cache
def storage_lane(element: ElementType) -> Lane:
    """The lane that holds an element as it lies in memory.

    Formats, floats of under 32 bits, bool and 4-bit integers are unsigned raw bits.
    """
    bits = 8 * element.itemsize
    if not isinstance(element, DataType) or element.bits < 8:
        return Lane("u", bits)
    if element.kind is Kind.COMPLEX:
        return Lane("c", bits)
    if element.kind is Kind.FLOAT:
        return Lane("f" if bits >= 32 else "u", bits)
    return Lane("i" if element.signed else "u", bits)
