"""Arranging a dot's vectors, one group at a time."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fastk.ir import dots
from fastk.ir.lane import BOOL, F32, F64, I32, INDEX, U8, U32, U64, Lane
from fastk.ir.vec import Vec
from fastk.jit.codegen.code import Value, View, Word
from fastk.jit.codegen.shuffles import shuffle, splat
from fastk.jit.loops.dots.operands import Lanes, Pointer
from fastk.jit.loops.rows import Row


class Norms(NamedTuple):
    """What bounds the error, over all arranged groups of one vector. Each is a float64."""

    #: The sum of the squares of the groups' scales, or else a bound on that of the floats.
    squares: int
    #: Twice the most that the digits lack, added up over the elements.
    missed: int
    #: The bits of the least grain that is not 0, less one.
    grain: int


class Group(NamedTuple):
    """Where the parts of an arranged group lie, in bytes from its start. Its digits, or its floats, come first."""

    #: The sum of each two digits over the elements, as an int32.
    sums: int
    #: Two float64s: the scale, and the sum of the whole integers.
    scale: int
    total: int
    size: int

    @staticmethod
    def of(shape: dots.Shape) -> "Group":
        sums = shape.group * (shape.digits or 8)
        scale = sums + ((shape.digits + 1) // 2 * 4 + 7 & -8)
        return Group(sums, scale, scale + 8, scale + 16 if shape.digits else sums)


def paired(digits: Sequence[Vec]) -> list[Vec]:
    """Each two sums of digits as one, which an int32 still holds."""
    return [digits[at] + (digits[at + 1] << 8) if digits[at + 1 :] else digits[at] for at in range(0, len(digits), 2)]


def as_float(pairs: Sequence[Vec]) -> Vec:
    """The integer whose digits of 16 bits have these sums, as a float64."""
    *lower, top = [each.to(F64) for each in pairs]
    return functools.reduce(lambda high, low: high.roughly(Vec.constant(65536, F64), low), reversed(lower), top)


class Arranging:
    """It has a lane for each element of a group. `order` lists those as the matrix has them."""

    def __init__(self, lanes: Lanes, pointers: Sequence[Pointer], order: Sequence[int]) -> None:
        step = lanes.structure.steps[lanes.structure.results[0]]
        self.lanes, self.pointers, self.order, self.steps = lanes, pointers, order, step.args[:2]
        self.shape: dots.Shape = step.attribute
        self.group = Group.of(self.shape)

    def arrange(self, vector: Word, x: Word, length: Word, place: Word, norms: View) -> None:
        """Write the group from element `x` on to `place`. Elements before 0, or from `length` on, count as 0."""
        lanes, size = self.lanes, self.shape.group
        low, high = (-x).max(0).min(size), (length - x).min(size).max(0)
        lanes.lowering.active = low, high
        values, scale = lanes.steps(self.steps, {}, functools.partial(self._load, vector, x, low, high))
        is_active = lanes.of(lanes.builder.xor(*map(lanes.lowering.lanes_below, (low, high))), BOOL)
        values, scale = lanes.fixed(is_active.select(values, 0), is_active.select(scale, 0))
        if self.shape.digits:
            scale = self._write_digits(values, scale, place, norms)
        else:
            place.store(*lanes.emitted(values.to(F64)))
            scale = self._largest(values).view(F32).to(F64) * (math.isqrt(size - 1) + 1)
        squares = norms.field_address("squares")
        lanes.store_first(squares, scale.roughly(scale, lanes.repeated(squares, F64)))

    def _load(self, vector: Word, x: Word, low: Word, high: Word, at: int, lane: Lane) -> Value:
        """Only the lanes from `low` to `high` are read. Unless those are all, and dense, they go through a buffer."""
        lowering, pointer, size, code = self.lanes.lowering, self.pointers[at], self.shape.group, x.code
        row = Row(pointer.start + vector * pointer.z, lane, 1, pointer.x)
        if lane == INDEX:
            return row.load(lowering, x)
        type, buffer, address = lowering.type_of(lane), code.buffer(size * lane.itemsize), code.variable(row.at(x))
        with code.when(pointer.x ^ lane.itemsize | low | high ^ size):
            address.set(buffer)
            buffer.store(splat(code.builder, row.start.load(type.element), size))
            with code.range(low, pointer.x.select(high, 0)) as each:
                buffer.store(row.start.load(type.element, (x + each) * pointer.x), each * lane.itemsize)
        return address.load(type)

    def _largest(self, values: Vec) -> Vec:
        """The bits of the largest size among float32s, where a NaN is larger than all."""
        return self.lanes.folded("umax", abs(values).view(U32))

    def _in_fixed_point(self, values: Vec, bias: int, norms: View) -> tuple[list[Vec], Vec, Vec]:
        """The two words of floats as integers plus `bias`, their scale and their grain. Two bits are left spare."""
        lanes, bits = self.lanes, 8 * self.shape.digits
        top = self._largest(values)
        exponent = (top >> 23).to(U64) + (1023 - 126 - (bits - 2))
        unit, reciprocal, carrier = (exponent << 52).view(F64), (2046 - exponent << 52).view(F64), 2.0**52 + bias
        # Adding the carrier rounds to an integer, and leaves that in the low bits.
        (raised,) = lanes.fixed(values.to(F64) * reciprocal + carrier)
        rounded = lanes.folded("add", ((raised - carrier) * unit).not_equal(values.to(F64)).to(I32))
        missed = norms.field_address("missed")
        lanes.store_first(missed, rounded.to(F64) * unit + lanes.repeated(missed, F64))
        low, high = lanes.fixed(raised.view(U64).to(U32), raised.view(U64).high_half())
        used = lanes.folded("or", low - bias) | 1 << 30  # Floats such as 0.5 leave the low bits empty.
        grain = top.equal(0).select(0, unit * (used & -used).view(I32).to(F64))
        return [low, high], (top < 0xFF << 23).select(unit, math.nan), grain

    def _write_digits(self, values: Vec, scale: Vec, place: Word, norms: View) -> Vec:
        """Returns the group's scale. With a bias of 128 in each byte, the digits are the bytes of the integers."""
        lanes, size, bias = self.lanes, self.shape.group, int.from_bytes(b"\x80" * self.shape.digits, "little")
        if values.lane == F32:
            words, scale, grain = self._in_fixed_point(values, bias, norms)
        else:
            shared = lanes.folded("or", scale.view(U32)).view(F32)
            words, scale, grain = [values.view(U32) + bias], shared.to(F64), dots.grain_of(shared).to(F64)
        least = norms.field_address("grain")
        lanes.store_first(least, (grain.view(U64) - 1).min(lanes.repeated(least, U64)))
        sums = []
        for digit in range(self.shape.digits):
            (unsigned,) = lanes.fixed((words[digit // 4] >> 8 * (digit % 4)).to(U8))
            place.store(shuffle(lanes.builder, lanes.emitted(unsigned ^ 0x80)[0], None, self.order), digit * size)
            sums.append(lanes.folded("add", unsigned.to(I32)) - 0x80 * size)
        for at, pair in enumerate(pairs := paired(sums)):
            lanes.store_first(place + self.group.sums + 4 * at, pair)
        if self.shape.has_offset:
            lanes.store_first(place + self.group.total, as_float(pairs))
        lanes.store_first(place + self.group.scale, scale)
        return scale
