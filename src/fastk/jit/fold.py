"""The blocks of a pass that reduces. Each folds every element, exactly once, into the states behind its results.

Vectors lie either along the reduced rows, or across them with a lane for each state.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from llvmlite import ir

from fastk.ir.lane import I64, INDEX, Lane
from fastk.ir.program import Structure
from fastk.ir.vec import Vec
from fastk.jit import emitter
from fastk.jit.code import INT, Code, Value, View, Word
from fastk.jit.emitter import Emitter, TargetLowering
from fastk.jit.layout_records import Context, Layout
from fastk.jit.lowering import Lowering
from fastk.jit.rows import PartialVector, Row, prefetcher
from fastk.jit.shuffles import filled, joined, pieces, resized, splat
from fastk.jit.target import TARGET

_LARGEST_GROUP, _VECTORS_WORTH_ALIGNING, _GROUPS_WORTH_SEARCHING = 4, 24, 8
#: So that a byte can number them, with those at both ends.
_VECTORS_IN_CHUNK = 252
#: The rows that are folded in registers for each visit to the states. An index makes a visit costly.
_BAND_ROWS, _BAND_ROWS_WITH_INDEX = 8, 16
#: So many rows cannot each fetch further ahead without crowding the cache.
_AHEAD_IN_BAND = 256


def lane_count_along(structure: Structure) -> int:
    """One register of the narrowest operand at most, since this loop does its own unrolling."""
    narrowest = min(lane.itemsize // lane.members for lane in structure.pointer_lanes)
    return min(emitter.lane_count(structure), max(TARGET.vector_bytes // narrowest, 2))


def lane_count_across(structure: Structure) -> int:
    """A search holds three vectors for each of keys, so it takes fewer."""
    key, count = structure.pointer_lanes[structure.load_count], emitter.lane_count(structure)
    return (
        min(count, TARGET.register_count // 8 * TARGET.vector_bytes // key.itemsize) if structure.finds_first else count
    )


class _Fold(Code):
    """What both directions share. For `Structure.finds_first`, vectors hold only the key."""

    def __init__(self, name: str, structure: Structure, steps: Sequence[int], count: int) -> None:
        super().__init__(name, 5)
        pointers, strides, self.columns, self.rows, self.context = self.arguments
        self.structure, self.count, self.loads, lanes = structure, count, len(steps), structure.pointer_lanes
        self.emitter = Emitter(self, structure, steps, count, self.context, keeps_order=True)
        self.vectors, self.state_lanes = self.emitter.vectors, lanes[self.loads :]
        self.best = structure.reducers[0][0].best if structure.finds_first else None
        self.lanes = self.state_lanes[:1] if self.best else self.state_lanes
        self.identities = [
            value for reducer, each in self.by_reducer(self.state_lanes) for value in reducer.identity(each)
        ]
        self.ahead = View(View(self.context, Context).layout, Layout).ahead
        steps = [*steps, *[1] * len(self.state_lanes)]
        self.first_rows = [Row(pointers[at], lane, steps[at], strides[at]) for at, lane in enumerate(lanes)]
        self.row_steps = [strides[len(lanes) + at] for at in range(len(lanes))]

    def by_reducer(self, members: Sequence[Value]) -> Iterator[tuple[Value, list[Value]]]:
        remaining = iter(members)
        return ((reducer, list(islice(remaining, count))) for reducer, count in self.structure.reducers)

    def row(self, y: Word) -> list[Row]:
        return [
            row._replace(start=row.start + y * step) for row, step in zip(self.first_rows, self.row_steps, strict=True)
        ]

    def combined(self, lowering: Lowering, old: Sequence[Value], new: Sequence[Value]) -> list[Value]:
        lanes = self.state_lanes[: len(old)]

        def combine(*both: Vec) -> Sequence[Vec]:
            if self.best and len(lanes) == 1:
                return [self.best(*both)]
            pairs = zip(self.by_reducer(both[: len(lanes)]), self.by_reducer(both[len(lanes) :]), strict=True)
            return [value for (reducer, a), (_, b) in pairs for value in reducer.combine(a, b)]

        return lowering.expand_all(combine, [*lanes, *lanes], [*old, *new])

    def beats(self, new: Value, old: Value) -> Value:
        return self.vectors.expand(Vec.__lt__ if self.best is Vec.min else Vec.__gt__, self.lanes[0], new, old)

    def idle(self) -> list[Value]:
        return [filled(self.vectors.type_of(lane), self.identities[at]) for at, lane in enumerate(self.lanes)]

    def slots(self, values: Sequence[Value]) -> list[Value]:
        slots = [self.slot(value.type) for value in values]
        self.assign(slots, values)
        return slots

    def assign(self, slots: Sequence[Value], values: Sequence[Value]) -> None:
        for slot, value in zip(slots, values, strict=True):
            self.builder.store(value, slot)

    def read(self, slots: Sequence[Value]) -> list[Value]:
        return [self.builder.load(slot) for slot in slots]

    def whole(self, row: Sequence[Row], x: Word) -> list[Value]:
        self.vectors.active = 0, self.count
        return self.emitter.results(lambda at: row[at].load(self.vectors, x))[: len(self.lanes)]

    def partial(self, row: Sequence[Row], part: PartialVector) -> list[Value]:
        self.vectors.active = part.first, part.first + part.count
        return self.emitter.results(lambda at: part.load(row[at]))[: len(self.lanes)]

    @property
    def index_pointer(self) -> int:
        return self.structure.pointer_lanes.index(INDEX)


class Along(_Fold):
    def __init__(self, structure: Structure, steps: Sequence[int], count: int) -> None:
        super().__init__("fold_along", structure, steps, count)
        widest = max(lane.itemsize for lane in self.lanes)
        #: The vectors that are folded among themselves first, since each step of a total waits for the one before.
        self.group = min(max(_LARGEST_GROUP * TARGET.vector_bytes // (count * widest), 1), _LARGEST_GROUP)
        one = TargetLowering(self, 1, self.context)
        with self.range(0, self.rows) as y:
            row = self.row(y)
            self.emitter.start_row([each.start for each in row])
            new = self._first(row) if self.best else self._total(row)
            states = row[self.loads :]
            old = [state.start.load(one.type_of(state.lane)) for state in states]
            for state, value in zip(states, self.combined(one, old, new), strict=True):
                state.start.store(value)
        self.leave(0)

    def _head(self, row: Sequence[Row]) -> Word:
        """The elements before the first source reaches a vector's boundary, if that is worth a vector."""
        start, size = row[0].start, row[0].lane.itemsize
        to_boundary = (-start & min(self.count * size, TARGET.vector_bytes) - 1) // size
        return (self.columns >= _VECTORS_WORTH_ALIGNING * self.count) * to_boundary

    def _halved(self, values: list[Value], count: int = 1) -> list[Value]:
        while (half := values[0].type.count // 2) >= count:
            low, high = zip(*[pieces(self.builder, value, half) for value in values], strict=True)
            values = self.combined(TargetLowering(self, half, self.context), low, high)
        return values

    def _scan(
        self,
        row: Sequence[Row],
        span: tuple[Word, Word, Word],
        in_groups: Word,
        visit: Callable[[list[Value], int], None],
    ) -> None:
        """Call `visit(a state for each lane, the number of vectors behind it)` over `span`: start, head and stop."""
        (start, head, stop), count, builder = span, self.count, self.builder
        x = self.variable(start)
        prefetch = prefetcher([(each, 1) for each in row[: self.loads] if each.step and each.lane != INDEX], self.ahead)

        def visit_lanes(mask: Value, values: list[Value]) -> None:
            visit([builder.select(mask, *pair) for pair in zip(values, self.idle(), strict=True)], 1)

        with self.when(head):
            prefetch(x, count)
            values = self.whole(row, x)
            visit_lanes(self.vectors.lanes_below(head), values)
            x.set(x + head)
        for size, last in ({self.group: in_groups.select(stop, 0)} | {1: stop}).items():
            with self.repeat(lambda size=size, last=last: x + size * count <= last):  # type: ignore[misc]
                prefetch(x, size * count)
                members = zip(*[self.whole(row, x + at * count) for at in range(size)], strict=True)
                visit(self._halved([joined(builder, each) for each in members], count), size)
                x.set(x + size * count)
        with self.when(x < stop):
            prefetch(x, count)
            part = PartialVector(self.vectors, x.get(), stop - x, self.columns)
            values = self.partial(row, part)
            visit_lanes(part.mask, values)

    def _total(self, row: Sequence[Row]) -> list[Value]:
        totals = self.slots(self.idle())

        def visit(values: list[Value], _: int) -> None:
            self.assign(totals, self.combined(self.vectors, self.read(totals), values))

        self._scan(row, (self.variable(0), self._head(row), self.columns), self.columns, visit)
        return self._halved(self.read(totals))

    def _first(self, row: Sequence[Row]) -> list[Value]:
        """The best key and its first index.

        Each lane notes the vector that last improved it. In a long row that is only the first of a group.
        """
        builder, count, zeros = self.builder, self.count, filled(self.vectors.type_of(self.lanes[0]), 0)
        (best,) = self.slots(self.idle())
        x, head, found = self.variable(0), self.variable(self._head(row)), self.variable(0)
        in_groups = (self.columns >= _GROUPS_WORTH_SEARCHING * self.group * count) & int(self.group > 1)
        with self.repeat(lambda: x < self.columns):
            total, number, numbers = self.slots([*self.idle(), zeros, zeros])

            def visit(keys: list[Value], vectors: int) -> None:
                old, now, noted = self.read([total, number, numbers])
                builder.store(builder.select(self.beats(keys[0], old), now, noted), numbers)
                self.assign([total], self.combined(self.vectors, [old], keys))
                builder.store(builder.add(now, filled(now.type, vectors)), number)

            stop = (x + head + _VECTORS_IN_CHUNK * count).min(self.columns)
            self._scan(row, (x, head, stop), in_groups, visit)
            key = resized(builder, self._halved(self.read([total]))[0], count)
            with self.when(self._first_lane(self.beats(key, builder.load(best)))):
                builder.store(key, best)
                place = self._first_place(builder.icmp_signed("==", builder.load(total), key), builder.load(numbers))
                start = x + (place & -count) + ((place >= count) * head).select(head - count, 0)
                if not TARGET.has_masks:  # The last vector moved back.
                    start = start.min((self.columns < count).select(0, self.columns - count))
                found.set(start + (place & count - 1))
            x.set(stop)
            head.set(0)
        with self.when(in_groups):
            near = found.min(self.columns - self.group * count)
            for start in (near + at * count for at in reversed(range(self.group))):
                matches = builder.icmp_signed("==", self.whole(row, start)[0], builder.load(best))
                bits = self.word(builder.bitcast(matches, ir.IntType(count)))
                found.set(bits.select(start + bits.trailing_zeros(), found))
        index = row[self.index_pointer]
        return [resized(builder, builder.load(best), 1), splat(builder, (index.start + found * index.stride).value, 1)]

    def _first_place(self, matches: Value, numbers: Value) -> Word:
        """The least `number * count + lane` among the lanes that match."""
        builder, lane = self.builder, Lane("u", max(self.lanes[0].bits, 16))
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


class Across(_Fold):
    def __init__(self, structure: Structure, steps: Sequence[int], count: int) -> None:
        super().__init__("fold_across", structure, steps, count)
        # A band's rows lie far apart, so that from band to band each is one long stream of memory.
        self.bands = self.rows.divided_up(_BAND_ROWS_WITH_INDEX if self.best else _BAND_ROWS)
        self.band_steps = [step * self.bands for step in self.row_steps]
        states = self.first_rows[self.loads :]
        with self.range(0, self.bands) as top:
            self.band_rows = (self.rows - top).divided_up(self.bands)
            with self.range(0, self.columns - count + 1, count) as x:
                new = self._band(top, x, _LARGEST_GROUP, lambda row: self.whole(row, x))
                old = [state.load(self.vectors, x) for state in states]
                for state, value in zip(states, self.combined(self.vectors, old, new), strict=True):
                    state.at(x).store(value)
            with self.when(self.columns & count - 1):
                part = PartialVector(self.vectors, self.columns & -count, self.columns & count - 1, self.columns)
                new = self._band(top, part.start, 1, lambda row: self.partial(row, part))
                old = [part.load(state) for state in states]
                for state, value in zip(states, self.combined(self.vectors, old, new), strict=True):
                    part.store(value, state, self.variable(0))
        self.leave(0)

    def _each_row(self, top: Word, x: Word, group: int) -> Iterator[list[Row]]:
        """Emits the caller's loop body for `group` rows at a time, and then for single ones."""
        y, stop, row = self.variable(0), self.band_rows, self.row(top)
        starts = [self.variable(each.start) for each in row]
        for size in dict.fromkeys((group, 1)):
            with self.repeat(lambda size=size: y + size <= stop):  # type: ignore[misc]
                for _ in range(size):
                    row = [each._replace(start=start.get()) for each, start in zip(row, starts, strict=True)]
                    self.emitter.start_row([each.start for each in row])
                    for each in (each for each in row[: self.loads] if each.step and each.lane != INDEX):
                        each.at(x).prefetch(self.ahead.min(_AHEAD_IN_BAND), self.count * each.step * each.lane.itemsize)
                    yield row
                    for start, step in zip(starts, self.band_steps, strict=True):
                        start.set(start + step)
                y.set(y + size)

    def _band(self, top: Word, x: Word, group: int, values_of: Callable[[Sequence[Row]], list[Value]]) -> list[Value]:
        """The state of the band that starts at row `top`, for one vector of columns."""
        builder, totals = self.builder, self.slots(self.idle())
        number, numbers = self.slots([filled(self.vectors.type_of(self.lanes[0]), 0)] * 2)
        for row in self._each_row(top, x, group):
            new, old = values_of(row), self.read(totals)
            self.assign(totals, self.combined(self.vectors, old, new))
            if self.best:
                now, noted = self.read([number, numbers])
                noted = builder.select(self.beats(new[0], old[0]), now, noted)
                self.assign([number, numbers], [builder.add(now, filled(now.type, 1)), noted])
        if not self.best:
            return self.read(totals)
        start, step = self.row(top)[self.index_pointer].start, self.band_steps[self.index_pointer]
        first, apart = (splat(builder, each.value, self.count) for each in (start, step))
        rows = builder.zext(builder.load(numbers), self.vectors.type_of(I64))
        return [*self.read(totals), builder.add(first, builder.mul(rows, apart))]
