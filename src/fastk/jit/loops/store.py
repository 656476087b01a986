"""The loop of a pass that stores: rows of whole vectors, with a partial vector at either end."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from fastk.ir.lane import INDEX, Lane
from fastk.ir.packing import packs, unpacks
from fastk.ir.program import Structure
from fastk.jit.codegen.code import INT, Code, Value, View, Word
from fastk.jit.codegen.shuffles import suffix
from fastk.jit.codegen.target import TARGET
from fastk.jit.loops import side_by_side
from fastk.jit.loops.rows import PartialVector, Row, RowLoop

# A shorter row does not repay the extra partial vector that aligns it.
_VECTORS_WORTH_ALIGNING = 6
_NARROWEST_STREAMED, _CACHE_LINE = 16, 64


class _Streamed(NamedTuple):
    """The vectors that start at one of `length` elements from the `first` on."""

    first: Word
    length: Word


def build(structure: Structure, steps: Sequence[int], count: int) -> Code:
    return side_by_side.build(structure) if packs(structure) else _Store(structure, steps, count)


class _Store(RowLoop):
    def __init__(self, structure: Structure, steps: Sequence[int], count: int) -> None:
        super().__init__("store", structure, steps, count, keeps_order=False)
        lanes = structure.pointer_lanes
        #: Packed rows are read from their start, so the result cannot be aligned.
        self.aligns = not unpacks(structure)
        self.alignments = list(map(self.alignment_of, lanes))
        #: The pointers to memory that every vector needs, and not only one in doubt.
        self.usual = [at for at, lane in enumerate(lanes) if structure.are_usual[at] and lane != INDEX]
        self.read_layout(self.layout, [each.start for each in self.first_row])
        with self.each_row() as row:
            self.write_row(row)
        self.leave(0)

    def alignment_of(self, lane: Lane) -> int:
        """The boundary in bytes at which a pointer's vectors can start. Only a power of two of bytes reaches one."""
        if lane.itemsize.bit_count() > 1:
            return 1
        return min(self.count * lane.itemsize, TARGET.vector_bytes if self.aligns else _NARROWEST_STREAMED)

    def read_layout(self, layout: View, starts: Sequence[Word]) -> None:
        self.ahead, self.ahead_if_split, may_stream = layout.ahead, layout.ahead_if_split, layout.streams
        is_apart = self.variable(1)
        for read, written in itertools.product(starts[: self.loads], starts[self.loads :]):
            is_apart.set(is_apart & read.not_equal(written))
        self.can_stream = self.alignments[-1] >= _NARROWEST_STREAMED
        # In place, the line is in the cache already.
        self.streams = may_stream & is_apart & int(self.can_stream)
        steps = [step for at, step in enumerate(self.structure.steps) if at not in self.structure.fallbacks]
        computes_idle_lanes = all(step.op not in ("call", "unpacked") for step in steps)
        self.is_repeatable = self.opaque(is_apart & int(computes_idle_lanes))
        # A row that repeats stays in the cache, and what lies past its end is not needed.
        self.are_new = [
            step.not_equal(0) | self.rows.equal(1) | may_stream.equal(0) for step in self.row_steps[: self.loads]
        ]

    def prepare_row(self, row: Sequence[Row]) -> tuple[Word, Word, _Streamed]:
        """The elements before the first whole vector, how far to prefetch, and the vectors that stream."""
        head, ahead = self.variable(0), self.variable(self.ahead_if_split)
        first_streamed, streamed = self.variable(0), self.variable(0)

        def to_boundary(at: int, size: int) -> Word:
            return (-row[at].start & size - 1) // row[at].lane.itemsize

        with self.when(self.columns >= _VECTORS_WORTH_ALIGNING * self.count):
            if self.aligns:
                dense = [at for at in reversed(self.usual) if row[at].step == 1]
                widest = max(dense, key=lambda at: row[at].lane.itemsize)
                line = min(self.count * row[-1].lane.itemsize, _CACHE_LINE) if self.can_stream else 1
                head.set(self.streams.select(to_boundary(-1, line), to_boundary(widest, self.alignments[widest])))
            offsets = [each.at(head) & size - 1 for each, size in zip(row, self.alignments, strict=True) if each.step]
            ahead.set(functools.reduce(operator.or_, offsets).select(self.ahead_if_split, self.ahead))
            with self.when(self.streams & offsets[-1].equal(0)):
                span = self.span_to_stream(row[-1])
                first_streamed.set(span.first)
                streamed.set(span.length)
        return head.get(), ahead.get(), _Streamed(first_streamed.get(), streamed.get())

    def span_to_stream(self, result: Row) -> _Streamed:
        """The partial vectors do not stream, and a line that gets both kinds of store is very slow."""
        size = result.lane.itemsize
        reach = 0 if TARGET.has_masks else self.count * size  # Without masks, a partial vector is stored whole.
        start, end = result.start, result.at(self.columns)
        first, stop = start + reach + _CACHE_LINE - 1 & -_CACHE_LINE, end - reach & -_CACHE_LINE
        for unstreamed in stop - reach, start + self.row_steps[-1]:  # This row's end, and the next one's start.
            unstreamed.prefetch(0, 2 * reach + _CACHE_LINE, writes=True)
        return _Streamed((first - start) // size, ((stop - first) // size - self.count + 1).max(0))

    def write_row(self, row: Sequence[Row]) -> None:
        head, ahead, streamed = self.prepare_row(row)
        are_new = [*self.are_new, *[streamed.length.equal(0) for _ in row[self.loads :]]]
        # Beside many sources, fetching the results too only crowds the queue.
        fetches_results = sum([bool(each.step) for each in row[: self.loads]]) <= 2
        fetched = [at for at in self.usual if at < self.loads or fetches_results]
        self.sweep(
            self.whole_row(head),
            lambda x, _: self.write_whole(row, x, streamed),
            lambda part: self.write_partial(row, part),
            self.prefetcher([(row[at], are_new[at]) for at in fetched], ahead),
        )

    def write_whole(self, row: Sequence[Row], x: Word, streamed: _Streamed) -> None:
        *others, final = self.results(row, x)
        for value, result in zip(others, row[self.loads :], strict=False):
            result.start.store(value, x * result.lane.itemsize)
        size = row[-1].lane.itemsize
        if not self.can_stream:
            return row[-1].start.store(final, x * size)
        streams = self.builder.icmp_unsigned("<", (x - streamed.first).value, streamed.length.value)
        with self.builder.if_else(streams, likely=False) as (streaming, cached):
            with streaming:
                self.stream(final, row[-1].start.pointer(x * size), self.count * size)
            with cached:
                row[-1].start.store(final, x * size)

    def stream(self, value: Value, address: Value, size: int) -> None:
        """Store past the cache. Without the fence LLVM would restore the type, and for some types drop the hint."""
        words = self.builder.bitcast(value, ir.VectorType(ir.FloatType(), size // 4))
        words = self.intrinsic(f"arithmetic.fence.{suffix(words.type)}", words.type, words)
        store = self.builder.store(words, address, align=self.alignments[-1])
        store.set_metadata("nontemporal", self.module.add_metadata([INT(1)]))

    def write_partial(self, row: Sequence[Row], part: PartialVector) -> None:
        for value, result in zip(self.results(row, part), row[self.loads :], strict=True):
            part.store(value, result, self.is_repeatable)
