"""The block of a pass that tallies: vectors say where each element goes, and single lanes add it to the counters.

Amounts of like size that share their counters are first added up in vectors.
"""

from collections.abc import Sequence

from llvmlite import ir

from fastk.ir.lane import I32, I64, INDEX
from fastk.ir.program import Structure
from fastk.ir.reducer import AMOUNT_BITS, FIRST_BIT, Tally
from fastk.ir.vec import Vec
from fastk.jit.code import INT, Code, Value, View, Word, WordLike
from fastk.jit.emitter import Emitter, TargetLowering
from fastk.jit.fold import Slots
from fastk.jit.layout_records import Context, Layout
from fastk.jit.rows import PartialVector, Row, prefetcher
from fastk.jit.shuffles import filled, splat, suffix, vector_type
from fastk.jit.target import TARGET

COUNTER = ir.IntType(128)
#: How many amounts are added up at a time. A word has a bit for each.
_STRETCH = 64


def _aligned(amount: Vec, bit: Vec, top: Vec) -> list[Vec]:
    """`amount` at `bit` as one amount at `top` and one `AMOUNT_BITS` below, or a flag that it lies lower still."""
    distance = top - bit.to(I64)
    is_far, shift = distance > AMOUNT_BITS, distance & 63
    near = is_far.select(0, amount)
    return [near >> shift, near << (AMOUNT_BITS - shift & 63) & (1 << AMOUNT_BITS) - 1, near.not_equal(amount)]


class _Tallying(Code):
    def __init__(self, structure: Structure, steps: Sequence[int], count: int) -> None:
        super().__init__("tally", 5)
        pointers, strides, self.columns, rows, self.context = self.arguments
        self.count, self.has_amounts, lanes = count, structure.tally is Tally.AMOUNTS, structure.pointer_lanes
        self.emitter = Emitter(self, structure, [*steps, 0], count, self.context, keeps_order=True)
        self.ahead = View(View(self.context, Context).layout, Layout).ahead
        # Lanes go through memory, which is faster than taking them out of a vector.
        self.buffers = [self.opaque(self.buffer(8 * _STRETCH)) for _ in structure.results]
        self.sizes = [structure.steps[at].lane.itemsize for at in structure.results]
        with self.range(0, rows) as y:
            starts = [pointers[at] + y * strides[len(lanes) + at] for at in range(len(lanes))]
            #: The counters of the next element, and how far those of the one after it lie from them.
            self.counters, self.apart = self.variable(starts[-1]), strides[len(lanes) - 1]
            self.emitter.start_row(starts)
            self.add_row([Row(starts[at], lanes[at], step, strides[at]) for at, step in enumerate([*steps, 0])])
        self.leave(0)

    def add_row(self, row: Sequence[Row]) -> None:
        count, vectors, whole = self.count, self.emitter.vectors, self.columns & -self.count
        prefetch = prefetcher([(each, 1) for each in row if each.step and each.lane != INDEX], self.ahead)
        with self.range(0, whole, _STRETCH if self.has_amounts else count) as start:
            length = (whole - start).min(_STRETCH) if self.has_amounts else count
            with self.range(0, length, count) as lane:
                vectors.active = 0, count
                prefetch(start + lane, count)
                self.spill(self.emitter.results(lambda at: row[at].load(vectors, start + lane)), lane)
            if self.has_amounts:
                with self.either((whole - start >= _STRETCH) & self.apart.equal(0)) as (together, singly):
                    with together:
                        for amounts, bits in zip(self.buffers[::2], self.buffers[1::2], strict=True):
                            self.add_stretch(amounts, bits)
                    with singly:
                        self.add_lanes(0, length, 2)
            else:
                self.add_lanes(0, count, count)
        with self.when(self.columns > whole):
            part = PartialVector(vectors, whole, self.columns - whole, self.columns)
            vectors.active = part.first, part.first + part.count
            self.spill(self.emitter.results(lambda at: part.load(row[at])), 0)
            self.add_lanes(*vectors.active, 1)

    def spill(self, results: Sequence[Value], lane: WordLike) -> None:
        for buffer, size, vector in zip(self.buffers, self.sizes, results, strict=True):
            buffer.store(vector, lane * size)

    def add_lanes(self, start: WordLike, stop: WordLike, unrolled: int) -> None:
        with self.range(start, stop, unrolled) as first:
            for lane in (first + at for at in range(unrolled)):
                if self.has_amounts:
                    for amounts, bits in zip(self.buffers[::2], self.buffers[1::2], strict=True):
                        self.add(amounts[lane].value, self.word(bits.load(INT, 4 * lane)))
                else:
                    self.counters[self.word(self.buffers[0].load(INT, 4 * lane))] += 1
                self.counters.set(self.counters + self.apart)

    def add(self, amount: Value, bit: Word) -> None:
        builder, counter = self.builder, self.counters + (bit >> 5) * 16
        shifted = builder.shl(builder.sext(amount, COUNTER), builder.zext((bit & 31).value, COUNTER))
        counter.store(builder.add(counter.load(COUNTER), shifted))

    def add_stretch(self, amounts: Word, bits: Word) -> None:
        builder = self.builder

        def reduced(name: str, vector: Value) -> Value:
            return self.intrinsic(f"vector.reduce.{name}.{suffix(vector.type)}", vector.type.element, vector)

        # The special counters thus always lie too low to take part.
        top = self.word(reduced("smax", bits.load(vector_type(I32, _STRETCH)))).max(FIRST_BIT + AMOUNT_BITS)
        count = TARGET.vector_bytes // 4
        words, lowering = vector_type(I64, count), TargetLowering(self, count, self.context)
        totals, left = Slots(self, [[filled(words, 0)] * 2]), self.variable(0)
        with self.range(0, _STRETCH, count) as lane:
            inputs = amounts.load(words, 8 * lane), bits.load(vector_type(I32, count), 4 * lane)
            *parts, are_far = lowering.expand_all(
                _aligned, [I64, I32, I64], [*inputs, splat(builder, top.value, count)]
            )
            totals.set([list(map(builder.add, *totals.get(), parts))])
            left.set(left | self.word(builder.bitcast(are_far, ir.IntType(count))) << lane)
        for total, bit in zip(*totals.get(), (top, top - AMOUNT_BITS), strict=True):
            self.add(reduced("add", total), bit)
        with self.repeat(left.get):
            lane = left.trailing_zeros()
            self.add(amounts[lane].value, self.word(bits.load(INT, 4 * lane)))
            left.set(left & left - 1)


def build(structure: Structure, steps: Sequence[int], count: int) -> Code:
    return _Tallying(structure, steps, count)
