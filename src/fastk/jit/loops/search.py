"""The loops of a pass that finds the first index of the best key. Their lanes hold keys and vector numbers."""

from collections.abc import Iterator, Sequence

from llvmlite import ir

from fastk.ir.lane import I64, Lane
from fastk.ir.reducer import Reducer
from fastk.ir.vec import Vec
from fastk.jit.codegen.code import INT, Value, Word
from fastk.jit.codegen.emitter import TargetLowering
from fastk.jit.codegen.shuffles import filled, pieces, resized, splat
from fastk.jit.codegen.target import TARGET
from fastk.jit.loops import fold
from fastk.jit.loops.fold import Folding, Slots, States
from fastk.jit.loops.rows import Row, Span

_GROUPS_WORTH_SEARCHING = 8
#: Few enough for a byte to number them, together with the partial vectors at both ends.
_VECTORS_IN_CHUNK = 252


class _Search(fold.Fold):
    def inner_foldings(self) -> Sequence[Folding]:
        ((reducer, lanes),) = self.structure.folds
        best = reducer.best
        assert best
        steps, self.best, self.key = self.structure.steps, best, lanes[0]
        self.index_pointer = steps[steps[self.structure.results[1]].args[0]].attribute
        of_keys = Reducer(lambda a, b: [best(a[0], b[0])], lambda _: reducer.identity(lanes)[:1])
        return [Folding(self, self.context, of_keys, [self.key])]

    def beats(self, new: Value, old: Value) -> Value:
        return self.vectors.expand(Vec.__lt__ if self.best is Vec.min else Vec.__gt__, self.key, new, old)

    def new_notes(self) -> Slots:
        """For each lane: its best key, the number of the next vector, and that of the one that last improved it."""
        zeros = filled(self.vectors.type_of(self.key), 0)
        return Slots(self, [[*self.idle()[0], zeros, zeros]])

    def note(self, notes: Slots, new: States, vectors: int) -> None:
        ((old, now, noted),), ((keys,),), builder = notes.get(), new, self.builder
        noted = builder.select(self.beats(keys, old), now, noted)
        notes.set([[*self.inner[0].combined([old], [keys]), builder.add(now, filled(now.type, vectors)), noted]])


class Along(_Search, fold.Along):
    def fold(self, row: Sequence[Row]) -> None:
        """In a long row, lanes note only which group of vectors had their best key. That one is searched again."""
        builder, count, best = self.builder, self.count, Slots(self, self.idle())
        x, head, found = self.variable(0), self.variable(self.head(row)), self.variable(0)
        in_groups = (self.columns >= _GROUPS_WORTH_SEARCHING * self.group * count) & int(self.group > 1)
        with self.repeat(lambda: x < self.columns):
            notes, stop = self.new_notes(), (x + head + _VECTORS_IN_CHUNK * count).min(self.columns)
            self.scan(row, Span(x, head, stop), in_groups, lambda new, vectors: self.note(notes, new, vectors))
            ((keys, _, numbers),) = notes.get()
            key = resized(builder, self.inner[0].in_one_lane([keys])[0], count)
            with self.when(self._first_lane(self.beats(key, best.get()[0][0]))):
                best.set([[key]])
                place = self._first_place(builder.icmp_signed("==", keys, key), numbers)
                start = x + (place & -count) + ((place >= count) * head).select(head - count, 0)
                if not TARGET.has_masks:  # The last vector moved back.
                    start = start.min((self.columns < count).select(0, self.columns - count))
                found.set(start + (place & count - 1))
            x.set(stop)
            head.set(0)
        ((key,),), index = best.get(), row[self.index_pointer]
        with self.when(in_groups):
            near = found.min(self.columns - self.group * count)
            for start in (near + at * count for at in reversed(range(self.group))):
                matches = builder.icmp_signed("==", self.elements(row, start)[0][0], key)
                bits = self.word(builder.bitcast(matches, ir.IntType(count)))
                found.set(bits.select(start + bits.trailing_zeros(), found))
        self.merge(row, [[resized(builder, key, 1), splat(builder, (index.start + found * index.stride).value, 1)]])

    def _first_place(self, matches: Value, numbers: Value) -> Word:
        """The least `number * count + lane` among the lanes that match."""
        builder, lane = self.builder, Lane("u", max(self.key.bits, 16))
        type = self.vectors.type_of(lane)
        places = builder.mul(builder.zext(numbers, type), filled(type, self.count))
        places = builder.select(
            matches, builder.add(places, ir.Constant(type, list(range(self.count)))), filled(type, -1)
        )
        while (half := places.type.count // 2) >= 1:
            places = TargetLowering(self, half, self.context).expand(Vec.min, lane, *pieces(builder, places, half))
        return self._first_lane(places)

    def _first_lane(self, vector: Value) -> Word:
        return self.word(self.builder.extract_element(vector, INT(0)))


class Across(_Search, fold.Across):
    def band(self, top: Word, rows: Iterator[States]) -> States:
        builder, notes = self.builder, self.new_notes()
        for new in rows:
            self.note(notes, new, 1)
        ((keys, _, numbers),) = notes.get()
        start, step = self.row(top)[self.index_pointer].start, self.band_steps[self.index_pointer]
        first, apart = (splat(builder, each.value, self.count) for each in (start, step))
        return [[keys, builder.add(first, builder.mul(builder.zext(numbers, self.vectors.type_of(I64)), apart))]]
