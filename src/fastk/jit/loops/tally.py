"""The loop of a pass that tallies: vectors say where each element goes, and single lanes add it to the counters.

Amounts of like size that share their counters are first added up in vectors.
"""

from collections.abc import Iterator, Sequence

from llvmlite import ir

from fastk.ir.lane import I32, Lane
from fastk.ir.program import Structure
from fastk.ir.reducer import AMOUNT_BITS, FIRST_BIT, Tally
from fastk.ir.vec import Vec
from fastk.jit.codegen.code import INT, Code, Value, Word, WordLike
from fastk.jit.codegen.emitter import TargetLowering
from fastk.jit.codegen.shuffles import filled, reduced, splat, vector_type
from fastk.jit.codegen.target import TARGET
from fastk.jit.loops.fold import Slots
from fastk.jit.loops.rows import PartialVector, Row, RowLoop

COUNTER = ir.IntType(128)
#: How many amounts are added up at a time. A word has a bit for each.
_STRETCH = 64


def _aligned(amount: Vec, bit: Vec, top: Vec) -> list[Vec]:
    """`amount` at `bit` as one amount at `top` and one just below that, or a flag that it lies lower still."""
    bits, last = AMOUNT_BITS[amount.lane], amount.lane.bits - 1
    distance = top - bit.to(amount.lane)
    near = (distance > bits).select(0, amount)
    return [near >> (distance & last), near << (bits - distance & last) & (1 << bits) - 1, near.not_equal(amount)]


class _Tallying(RowLoop):
    """Spills the results of up to `_STRETCH` elements to buffers, from which a subclass adds them to the counters."""

    #: Whether `add_vectors` gains from a whole stretch at a time.
    takes_stretches = False

    def __init__(self, structure: Structure, steps: Sequence[int], count: int) -> None:
        super().__init__("tally", structure, steps, count, keeps_order=True)
        # Lanes go through memory, which is faster than taking them out of a vector.
        self.sizes = [structure.steps[at].lane.itemsize for at in structure.results]
        self.buffers = [self.opaque(self.buffer(size * _STRETCH)) for size in self.sizes]
        self.ahead = self.layout.ahead
        with self.each_row() as row:
            #: The counters of the next element, and how far those of the one after it lie from them.
            self.counters, self.apart = self.variable(row[-1].start), self.constant(0) + row[-1].stride
            self.add_row(row)
        self.leave(0)

    def add_lane(self, lane: Word) -> None:
        raise NotImplementedError

    def add_vectors(self, count: int) -> None:
        """Add the first `count` spilled lanes, which are whole vectors."""
        self.add_lanes(0, count, count)

    def add_row(self, row: Sequence[Row]) -> None:
        def spill(place: Word | PartialVector, lane: WordLike) -> None:
            for buffer, size, vector in zip(self.buffers, self.sizes, self.results(row, place), strict=True):
                buffer.store(vector, lane * size)

        def whole(x: Word, vectors: int) -> None:
            with self.range(0, vectors * self.count, self.count) as lane:
                spill(x + lane, lane)
            self.add_vectors(vectors * self.count)

        def partial(part: PartialVector) -> None:
            spill(part, 0)
            self.add_lanes(part.first, part.first + part.count, 1)

        prefetch = self.prefetcher([(row[at], 1) for at in self.moving], self.ahead)
        groups = [(_STRETCH // self.count, 1)] * self.takes_stretches
        self.sweep(self.whole_row(), whole, partial, prefetch, groups)

    def add_lanes(self, start: WordLike, stop: WordLike, unrolled: int) -> None:
        with self.range(start, stop, unrolled) as first:
            for at in range(unrolled):
                self.add_lane(first + at)
                self.counters.set(self.counters + self.apart)


class _Counts(_Tallying):
    def add_lane(self, lane: Word) -> None:
        self.counters[self.word(self.buffers[0].load(INT, 4 * lane))] += 1


class _Amounts(_Tallying):
    takes_stretches = True

    @property
    def pairs(self) -> Iterator[tuple[Word, Word, Lane]]:
        """Each buffer of amounts, that of their bits' numbers, and the amounts' lane."""
        lanes = [Lane("i", 8 * size) for size in self.sizes[::2]]
        return zip(self.buffers[::2], self.buffers[1::2], lanes, strict=True)

    def add_vectors(self, count: int) -> None:
        if count < _STRETCH:
            return self.add_lanes(0, count, 2)
        with self.either(self.apart.equal(0)) as (together, singly):
            with together:
                for pair in self.pairs:
                    self.add_stretch(*pair)
            with singly:
                self.add_lanes(0, count, 2)

    def add_lane(self, lane: Word) -> None:
        for pair in self.pairs:
            self.add_spilled(*pair, lane)

    def add_spilled(self, amounts: Word, bits: Word, own: Lane, lane: Word) -> None:
        self.add(amounts.load(ir.IntType(own.bits), own.itemsize * lane), self.word(bits.load(INT, 4 * lane)))

    def add(self, amount: Value, bit: Word) -> None:
        builder, counter = self.builder, self.counters + (bit >> 5) * 16
        shifted = builder.shl(builder.sext(amount, COUNTER), builder.zext((bit & 31).value, COUNTER))
        counter.store(builder.add(counter.load(COUNTER), shifted))

    def add_stretch(self, amounts: Word, bits: Word, own: Lane) -> None:
        builder, count = self.builder, TARGET.vector_bytes // 4
        highest = self.word(reduced(self, "smax", bits.load(vector_type(I32, _STRETCH))))
        top = highest.max(FIRST_BIT + AMOUNT_BITS[own])  # So the special counters always lie too low to take part.
        words, lowering = vector_type(own, count), TargetLowering(self, count, self.context)
        tops = splat(builder, builder.trunc(top.value, words.element), count)
        totals, left = Slots(self, [[filled(words, 0)] * 2]), self.variable(0)
        with self.range(0, _STRETCH, count) as lane:
            inputs = amounts.load(words, own.itemsize * lane), bits.load(vector_type(I32, count), 4 * lane), tops
            *parts, are_far = lowering.expand_all(_aligned, [own, I32, own], inputs)
            totals.set([list(map(builder.add, *totals.get(), parts))])
            left.set(left | self.word(builder.bitcast(are_far, ir.IntType(count))) << lane)
        for total, bit in zip(*totals.get(), (top, top - AMOUNT_BITS[own]), strict=True):
            self.add(reduced(self, "add", total), bit)
        with self.repeat(left.get):
            self.add_spilled(amounts, bits, own, left.trailing_zeros())
            left.set(left & left - 1)


def build(structure: Structure, steps: Sequence[int], count: int) -> Code:
    return (_Counts if structure.tally is Tally.COUNTS else _Amounts)(structure, steps, count)
