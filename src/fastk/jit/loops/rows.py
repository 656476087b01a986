"""`RowLoop`: the one walk along a row, by whole vectors and the partial ones at its ends."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from fastk.ir.lane import INDEX, Lane
from fastk.ir.program import Structure
from fastk.jit.codegen.code import Code, Value, View, Word, WordLike
from fastk.jit.codegen.emitter import Emitter
from fastk.jit.codegen.lowering import Lowering
from fastk.jit.codegen.shuffles import shuffle, splat, stretched
from fastk.jit.codegen.target import TARGET
from fastk.jit.native.layout_records import Context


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


class Span(NamedTuple):
    """A row's elements from `start` to `stop`. The first `head` of them are a partial vector, to align the others."""

    start: Word
    head: Word
    stop: Word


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


class RowLoop(Code):
    """What the loops that store, fold and tally share. A subclass says what becomes of each vector's results.

    `steps` has each load's `Row.step`, and `count` is the number of lanes. With `keeps_order`, lanes are computed in
    the order in which they lie in memory.
    """

    def __init__(self, name: str, structure: Structure, steps: Sequence[int], count: int, *, keeps_order: bool) -> None:
        super().__init__(name, 5)
        pointers, strides, self.columns, self.rows, self.context = self.arguments
        self.structure, self.count, self.loads, lanes = structure, count, len(steps), structure.pointer_lanes
        self.emitter = Emitter(self, structure, steps, count, self.context, keeps_order=keeps_order)
        self.vectors, self.layout = self.emitter.vectors, View(self.context, Context).layout
        steps = [*steps, *[1] * (len(lanes) - self.loads)]
        #: Each pointer's first row, and its bytes from one row to the next.
        self.first_row = [Row(pointers[at], lane, steps[at], strides[at]) for at, lane in enumerate(lanes)]
        self.row_steps = [strides[len(lanes) + at] for at in range(len(lanes))]
        #: The loads that step through memory along a row.
        self.moving = [at for at in range(self.loads) if steps[at] and lanes[at] != INDEX]

    def row(self, y: Word) -> list[Row]:
        pairs = zip(self.first_row, self.row_steps, strict=True)
        return [each._replace(start=each.start + y * step) for each, step in pairs]

    @contextmanager
    def each_row(self) -> Iterator[list[Row]]:
        starts = [self.variable(each.start) for each in self.first_row]
        with self.range(0, self.rows):
            yield self.enter(starts)
            for start, step in zip(starts, self.row_steps, strict=True):
                start.set(start + step)

    def enter(self, starts: Sequence[Word]) -> list[Row]:
        """The row at `starts`, with the steps computed that are the same all along it."""
        row = [each._replace(start=start + 0) for each, start in zip(self.first_row, starts, strict=True)]
        self.emitter.start_row([each.start for each in row])
        return row

    def results(self, row: Sequence[Row], place: Word | PartialVector) -> list[Value]:
        """Those of the whole vector from the element `place` on, or of a partial one."""
        if isinstance(place, PartialVector):
            self.vectors.active = place.first, place.first + place.count
            return self.emitter.results(lambda at: place.load(row[at]))
        self.vectors.active = 0, self.count
        return self.emitter.results(lambda at: row[at].load(self.vectors, place))

    def prefetcher(self, rows: Iterable[tuple[Row, WordLike]], ahead: Word) -> Callable[[Word, int], None]:
        """A function that fetches what lies `ahead` bytes past `count` elements from `x` on, unless `ahead` is 0.

        No vector may go without, since it keeps the CPU's own prefetcher from learning. A row paired with 0, for "not
        new", fetches one place again and again, which costs less than a branch.
        """
        masked = [(row, self.opaque(-is_new) if isinstance(is_new, Word) else -is_new) for row, is_new in rows]
        starts = [row.start + (ahead & mask) for row, mask in masked]

        def prefetch(x: Word, count: int) -> None:
            with self.when(ahead):
                for (row, mask), start in zip(masked, starts, strict=True):
                    size = row.step * row.lane.itemsize
                    start.prefetch((x & mask) * size, count * size)

        return prefetch

    def sweep(
        self,
        span: Span,
        whole: Callable[[Word, int], None],
        partial: Callable[[PartialVector], None],
        prefetch: Callable[[Word, int], None] = lambda x, count: None,
        groups: Sequence[tuple[int, WordLike]] = (),
    ) -> None:
        """Visit each element of `span` once, in order: by `whole(x, vectors)` from `x` on, or else by `partial`.

        `groups` lists numbers of vectors to take at a time before single ones, each with the condition for doing so.
        """
        (_, head, stop), count, x = span, self.count, self.variable(span.start)
        # Whole vectors end at `last` at the latest. One copy of the partial vector's code serves both ends.
        last = self.variable(head.select(-1, stop))
        with self.repeat(lambda: x < stop):
            for size, is_wanted in *[each for each in groups if each[0] > 1], (1, 1):
                latest = last * is_wanted - size * count
                with self.repeat(functools.partial(x.__le__, latest)):
                    prefetch(x, size * count)
                    whole(x.get(), size)
                    x.set(x + size * count)
            with self.when(x < stop):
                left = (last < 0).select(head, stop - x)
                prefetch(x, count)
                partial(PartialVector(self.vectors, x.get(), left, self.columns))
                x.set(x + left)
                last.set(stop)

    def whole_row(self, head: WordLike = 0) -> Span:
        return Span(self.constant(0), self.constant(0) + head, self.columns)
