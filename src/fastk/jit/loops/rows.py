"""Reading and writing a row: whole vectors, the partial ones at its ends, and what lies ahead."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from fastk.ir.lane import INDEX, Lane
from fastk.jit.codegen.code import Value, Word, WordLike
from fastk.jit.codegen.lowering import Lowering
from fastk.jit.codegen.shuffles import shuffle, splat, stretched
from fastk.jit.codegen.target import TARGET


class Row(NamedTuple):
    """One operand's row. Its elements are `step` apart: 0 if it repeats one, 1, or for a source also 2."""

    start: Word
    lane: Lane
    step: int = 1
    #: The distance between elements in bytes, which only an `INDEX` needs.
    stride: WordLike = 0

    def at(self, x: Word) -> Word:
        return self.start + x * (self.step * self.lane.itemsize)

    def load(self, lowering: Lowering, x: Word) -> Value:
        if self.lane == INDEX:
            builder, count = lowering.builder, lowering.count
            progression = self.start + x * self.stride, self.stride
            first, stride = (splat(builder, x.code.raw(each), count) for each in progression)
            indices = builder.add(first, builder.mul(stride, ir.Constant(first.type, list(range(count)))))
            lowering.progressions[indices] = progression
            return indices
        return self.gathered(lowering, lambda skip: self.vector(lowering, x, skip))

    def vector(self, lowering: Lowering, x: Word, skip: int) -> Value:
        """The memory from `skip` places after element `x`."""
        return self.start.load(lowering.type_of(self.lane), (x * self.step + skip) * self.lane.itemsize)

    def gathered(self, lowering: Lowering, vector: Callable[[int], Value]) -> Value:
        """At step 2, the second vector starts one place early, so that it ends with the last element."""
        first, count = vector(0), lowering.count
        if self.step == 1:
            return first
        parts = first.type.count // count
        places = [2 * lane + (2 * lane >= count) for lane in range(count)]
        picks = [place * parts + part for place in places for part in range(parts)]
        return shuffle(lowering.builder, first, vector(count - 1), picks)


def prefetcher(rows: Sequence[tuple[Row, WordLike]], ahead: Word) -> Callable[[Word, int], None]:
    """A function that fetches what lies `ahead` bytes past `count` elements from `x` on, unless `ahead` is 0.

    No vector may go without, since it keeps the CPU's own prefetcher from learning. A row paired with 0, for "not
    new", fetches one place again and again, which costs less than a branch.
    """
    code = ahead.code
    masks = [code.opaque(-is_new) if isinstance(is_new, Word) else -is_new for _, is_new in rows]
    starts = [row.start + (ahead & mask) for (row, _), mask in zip(rows, masks, strict=True)]

    def prefetch(x: Word, count: int) -> None:
        with code.when(ahead):
            for (row, _), start, mask in zip(rows, starts, masks, strict=True):
                size = row.step * row.lane.itemsize
                start.prefetch((x & mask) * size, count * size)

    return prefetch


class PartialVector:
    """The `count` elements from `x` on, fewer than a vector, at the start or the end of a row.

    Without masks, the vector moves back to lie inside the row. A row that is shorter than a vector goes through
    a buffer.
    """

    def __init__(self, lowering: Lowering, x: Word, count: Word, columns: Word) -> None:
        self.lowering, self.code, self.count = lowering, lowering.code, count
        self.short = columns < lowering.count
        self.start = x if TARGET.has_masks else self.short.select(x, x.min(columns - lowering.count))
        self.first = x - self.start

    @property
    def mask(self) -> Value:
        """Made anew for each use, since LLVM splits a mask into bits when it crosses a branch."""
        lowering = self.lowering
        below_end = lowering.lanes_below(self.first + self.count)
        return below_end if TARGET.has_masks else lowering.builder.xor(below_end, lowering.lanes_below(self.first))

    def load(self, row: Row) -> Value:
        if row.lane == INDEX:
            return row.load(self.lowering, self.start)
        lowering, lane, address = self.lowering, row.lane, row.at(self.start)
        places = (self.count - 1) * row.step + 1

        def masked(skip: int) -> Value:
            left = (places > skip).select(places - skip, 0).min(lowering.count - 1) if row.step > 1 else self.count
            return lowering.masked_load(address.pointer(skip * lane.itemsize), lowering.lanes_below(left), lane)

        if TARGET.has_masks:
            return row.gathered(lowering, masked)
        size = lowering.count * lane.itemsize
        buffer = self.code.buffer(size * row.step)
        with self.code.when(self.short):
            for offset in range(0, size * row.step, size):
                # Zeros, since leftovers could be subnormal floats, which are slow.
                buffer.store(ir.Constant(lowering.type_of(lane), None), offset)
            self.code.copy(buffer, address, places * lane.itemsize)
        address = self.short.select(buffer, address)
        return row.gathered(lowering, lambda skip: address.load(lowering.type_of(lane), skip * lane.itemsize))

    def store(self, value: Value, row: Row, is_repeatable: Word) -> None:
        """With `is_repeatable`, the other lanes hold right results too, and need not keep their old values."""
        address, lane, builder = row.at(self.start), row.lane, self.lowering.builder
        if TARGET.has_masks:
            return self.lowering.masked_store(value, address.pointer(), self.mask)
        if lane.members > 1:  # LLVM would pass such a vector over the branches below in single lanes.
            buffer = self.code.buffer(self.lowering.count * lane.itemsize)
            buffer.store(value)
            skipped = self.first * lane.itemsize
            return self.code.copy(address + skipped, buffer + skipped, self.count * lane.itemsize)
        with self.code.either(self.short) as (short, long):
            with short:
                buffer = self.code.buffer(self.lowering.count * lane.itemsize)
                buffer.store(value)
                self.code.copy(address, buffer, self.count * lane.itemsize)
            with long, self.code.either(is_repeatable) as (whole, blended):
                with whole:
                    address.store(value)
                with blended:
                    mask = stretched(builder, self.mask, value.type.count)
                    # LLVM would make a masked store of this, which is slow on AMD's CPUs.
                    old = self.code.opaque(address).load(value.type)
                    address.store(builder.select(mask, value, old))
