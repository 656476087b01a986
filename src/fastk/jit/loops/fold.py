"""The loops of a pass that reduces. Each folds every element, exactly once, into the states behind its results.

Vectors lie either along the reduced rows, or across them with a lane for each state.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TypeAlias

from fastk.ir.lane import I16, I32, U8, Lane
from fastk.ir.packing import unpacks
from fastk.ir.program import Structure
from fastk.ir.reducer import Combine, Reducer
from fastk.ir.vec import Vec
from fastk.jit.codegen import emitter
from fastk.jit.codegen.code import Code, Value, Word, WordLike
from fastk.jit.codegen.emitter import TargetLowering
from fastk.jit.codegen.shuffles import filled, joined, pieces, vector_type
from fastk.jit.codegen.target import TARGET
from fastk.jit.codegen.x86 import MULTIPLY_PAIRS
from fastk.jit.loops.rows import PartialVector, Row, RowLoop, Span

#: A vector for each member of a state.
Vectors: TypeAlias = Sequence[Value]

_SUM_BYTES = {16: "sse2.psad.bw", 32: "avx2.psad.bw", 64: "avx512.psad.bw.512"}


class Folding:
    """Elements are `started` into running states, which are `combined`, and at last `merged` into a row's."""

    def __init__(self, code: Code, context: Word, reducer: Reducer, lanes: Sequence[Lane]) -> None:
        self.code, self.context, self.reducer, self.element_lanes = code, context, reducer, lanes
        self._running = reducer.batch or reducer
        self._is_short = bool(reducer.batch and reducer.batch.adds_short_integers)
        self.lanes = [I32] if self._is_short else lanes
        self.row_lanes = reducer.state_lanes(lanes)

    def _applied(
        self, function: Callable[[Sequence[Vec]], Sequence[Vec]], lanes: Sequence[Lane], values: Vectors
    ) -> Vectors:
        lowering = TargetLowering(self.code, values[0].type.count, self.context)
        return lowering.expand_all(lambda *members: function(members), lanes, values)

    def _paired(self, combine: Combine, lanes: Sequence[Lane], a: Vectors, b: Vectors) -> Vectors:
        return self._applied(lambda both: combine(both[: len(a)], both[len(a) :]), [*lanes, *lanes], [*a, *b])

    def idle(self, count: int) -> Vectors:
        """Elements that change nothing."""
        lanes = self.element_lanes
        return list(map(filled, [vector_type(lane, count) for lane in lanes], self._running.identity(lanes)))

    def started(self, elements: Vectors, *, are_one_row: bool = False) -> Vectors:
        """Elements of one row may come back in fewer lanes."""
        if not self._is_short:
            return elements
        if are_one_row and (sums := self._neighbours_added(elements)):
            return [sums]
        return self._applied(lambda x: [x[0].mul_wide(x[1]) if x[1:] else x[0].to(I32)], self.element_lanes, elements)

    def _neighbours_added(self, elements: Vectors) -> Value:
        builder, lane, (first, *others) = self.code.builder, self.element_lanes[0], elements
        size = min(first.type.count * (1 if lane == U8 else 2), TARGET.vector_bytes)
        if not TARGET.is_x86 or size < 16:
            return None
        words = vector_type(I32, size // 4)
        if lane == U8:
            name, wide = f"x86.{_SUM_BYTES[size]}", vector_type(Lane("u", 64), size // 8)
            parts = [
                self.code.intrinsic(name, wide, each, filled(each.type, 0)) for each in pieces(builder, first, size)
            ]
            return joined(builder, [builder.bitcast(each, words) for each in parts])
        if not lane.signed:
            pairs = builder.bitcast(first, vector_type(I32, first.type.count // 2))
            return builder.add(
                builder.and_(pairs, filled(pairs.type, 0xFFFF)), builder.lshr(pairs, filled(pairs.type, 16))
            )
        first = builder.sext(first, vector_type(I16, first.type.count))
        factors = [pieces(builder, each, size // 2) for each in (first, *(others or [filled(first.type, 1)]))]
        name = f"x86.{MULTIPLY_PAIRS[size]}"
        return joined(builder, [self.code.intrinsic(name, words, *pair) for pair in zip(*factors, strict=True)])

    def combined(self, a: Vectors, b: Vectors) -> Vectors:
        return self._paired(self._running.combine, self.lanes, a, b)

    def of_all(self, states: Sequence[Vectors]) -> Vectors:
        """A power of two of states, combined in pairs so that no step waits long for another."""
        while len(states) > 1:
            states = list(map(self.combined, states[::2], states[1::2]))
        return states[0]

    def in_one_lane(self, state: Vectors) -> Vectors:
        while half := state[0].type.count // 2:
            state = self.combined(*zip(*[pieces(self.code.builder, each, half) for each in state], strict=True))
        return state

    def merged(self, row_state: Vectors, state: Vectors) -> Vectors:
        count, combine, batch = len(row_state), self.reducer.combine, self.reducer.batch
        return self._applied(
            lambda both: combine(both[:count], batch.widen(both[count:]) if batch else both[count:]),
            [*self.row_lanes, *self.lanes],
            [*row_state, *state],
        )


#: The vectors of each reducer.
States: TypeAlias = Sequence[Vectors]

_LARGEST_GROUP, _VECTORS_WORTH_ALIGNING = 4, 24
#: An element also goes through the combinations in its group, at the row's ends and across lanes. With those, this
#: many keep within `BATCH_DEPTH`.
_GROUPS_IN_BATCH = 32
#: The rows that are folded in registers for each visit to the states. An index or a batch makes a visit costly.
_BAND_ROWS, _TALL_BAND_ROWS = 8, 16
#: So many rows cannot each fetch further ahead without crowding the cache.
_AHEAD_IN_BAND = 256


def lane_count_along(structure: Structure) -> int:
    """One register of the narrowest operand at most, since this loop does its own unrolling."""
    narrowest = 1 if unpacks(structure) else min(lane.itemsize // lane.members for lane in structure.pointer_lanes)
    return min(emitter.lane_count(structure), max(TARGET.vector_bytes // narrowest, 2))


def lane_count_across(structure: Structure) -> int:
    """A search needs three registers for each register of keys, so it takes fewer lanes."""
    key, count = structure.pointer_lanes[structure.load_count], emitter.lane_count(structure)
    return (
        min(count, TARGET.register_count // 8 * TARGET.vector_bytes // key.itemsize) if structure.finds_first else count
    )


def _cut(items: Iterable[Value], lengths: Iterable[int]) -> list[list[Value]]:
    remaining = iter(items)
    return [list(islice(remaining, length)) for length in lengths]


class Slots:
    """States in local variables."""

    def __init__(self, code: Code, states: States) -> None:
        self._builder, self._slots = code.builder, [[code.slot(each.type) for each in state] for state in states]
        self.set(states)

    def get(self) -> States:
        return [list(map(self._builder.load, slots)) for slots in self._slots]

    def set(self, states: States) -> None:
        for value, slot in zip(chain(*states), chain(*self._slots), strict=True):
            self._builder.store(value, slot)


class Fold(RowLoop):
    """What both directions share."""

    def __init__(self, structure: Structure, steps: Sequence[int], count: int) -> None:
        super().__init__(f"fold_{type(self).__name__.lower()}", structure, steps, count, keeps_order=True)
        self.foldings = [Folding(self, self.context, *each) for each in structure.folds]
        #: What the loop over elements folds with.
        self.inner = self.inner_foldings()
        self.is_batched = any(reducer.batch for reducer, _ in structure.reducers)
        self.ahead: Word = self.layout.ahead
        self.write()
        self.leave(0)

    def write(self) -> None:
        raise NotImplementedError

    def inner_foldings(self) -> Sequence[Folding]:
        return self.foldings

    def idle(self) -> States:
        return [each.idle(self.count) for each in self.inner]

    def elements(self, row: Sequence[Row], place: Word | PartialVector) -> States:
        return _cut(self.results(row, place), [len(each.element_lanes) for each in self.inner])

    def add(self, totals: Slots, new: States) -> None:
        totals.set(list(map(Folding.combined, self.inner, totals.get(), new)))

    def merged(self, old: Sequence[Value], new: States) -> list[Value]:
        """A vector for each state in memory."""
        rows = _cut(old, [len(each.row_lanes) for each in self.foldings])
        return list(chain(*map(Folding.merged, self.foldings, rows, new)))


class Along(Fold):
    def write(self) -> None:
        widest = max(lane.itemsize for each in self.inner for lane in each.element_lanes)
        #: The vectors that are folded among themselves first, since each step of a total waits for the one before.
        self.group = min(max(_LARGEST_GROUP * TARGET.vector_bytes // (self.count * widest), 1), _LARGEST_GROUP)
        with self.each_row() as row:
            self.fold(row)

    def fold(self, row: Sequence[Row]) -> None:
        x, head = self.variable(0), self.variable(self.head(row))
        with self.repeat(lambda: x < self.columns):
            totals, stop = Slots(self, self.started(self.idle())), self.columns
            if self.is_batched:
                stop = stop.min(x + head + _GROUPS_IN_BATCH * self.group * self.count)
            self.scan(row, Span(x, head, stop), 1, lambda new, _: self.add(totals, new))
            self.merge(row, list(map(Folding.in_one_lane, self.inner, totals.get())))
            x.set(stop)
            head.set(0)

    def merge(self, row: Sequence[Row], new: States) -> None:
        states = row[self.loads :]
        old = [state.start.load(vector_type(state.lane, 1)) for state in states]
        for state, value in zip(states, self.merged(old, new), strict=True):
            state.start.store(value)

    def started(self, elements: States) -> States:
        return [each.started(own, are_one_row=True) for each, own in zip(self.inner, elements, strict=True)]

    def head(self, row: Sequence[Row]) -> Word:
        """The elements before the first source reaches a vector's boundary, if that is worth a vector."""
        if unpacks(self.structure):  # Packed rows are fast only from their start.
            return self.variable(0)
        start, size = row[0].start, row[0].lane.itemsize
        to_boundary = (-start & min(self.count * size, TARGET.vector_bytes) - 1) // size
        return (self.columns >= _VECTORS_WORTH_ALIGNING * self.count) * to_boundary

    def scan(self, row: Sequence[Row], span: Span, in_groups: WordLike, visit: Callable[[States, int], None]) -> None:
        """Call `visit(a state for each lane, the number of vectors behind it)` over `span`."""

        def whole(x: Word, size: int) -> None:
            group = zip(*[self.started(self.elements(row, x + at * self.count)) for at in range(size)], strict=True)
            visit(list(map(Folding.of_all, self.inner, group)), size)

        def partial(part: PartialVector) -> None:
            both = list(zip(self.elements(row, part), self.idle(), strict=True))
            select = functools.partial(self.builder.select, part.mask)
            visit(self.started([list(map(select, *pair)) for pair in both]), 1)

        prefetch = self.prefetcher([(row[at], 1) for at in self.moving], self.ahead)
        self.sweep(span, whole, partial, prefetch, [(self.group, in_groups)])


class Across(Fold):
    def write(self) -> None:
        # A band's rows lie far apart, so that from band to band each is one long stream of memory.
        is_tall = self.is_batched or self.structure.finds_first
        self.bands = self.rows.divided_up(_TALL_BAND_ROWS if is_tall else _BAND_ROWS)
        self.band_steps = [step * self.bands for step in self.row_steps]
        states, self.ahead = self.first_row[self.loads :], self.opaque(self.ahead.min(_AHEAD_IN_BAND))

        def whole(top: Word, x: Word) -> None:
            new = self.band(top, self._each_row(top, x, _LARGEST_GROUP))
            old = [state.load(self.vectors, x) for state in states]
            for state, value in zip(states, self.merged(old, new), strict=True):
                state.at(x).store(value)

        def partial(top: Word, part: PartialVector) -> None:
            new = self.band(top, self._each_row(top, part, 1))
            for state, value in zip(states, self.merged(list(map(part.load, states)), new), strict=True):
                part.store(value, state, self.constant(0))

        with self.range(0, self.bands) as top:
            self.band_rows = (self.rows - top).divided_up(self.bands)
            self.sweep(self.whole_row(), lambda x, _: whole(top, x), lambda part: partial(top, part))

    def _each_row(self, top: Word, place: Word | PartialVector, group: int) -> Iterator[States]:
        """Emits the caller's loop body for `group` rows at a time, and then for single ones."""
        y, stop, starts = self.variable(0), self.band_rows, [self.variable(each.start) for each in self.row(top)]
        x = place.start if isinstance(place, PartialVector) else place
        for size in dict.fromkeys((group, 1)):
            with self.repeat(lambda size=size: y + size <= stop):  # type: ignore[misc]
                for _ in range(size):
                    row = self.enter(starts)
                    for each in map(row.__getitem__, self.moving):
                        each.at(x).prefetch(self.ahead, self.count * each.step * each.lane.itemsize)
                    yield list(map(Folding.started, self.inner, self.elements(row, place)))
                    for start, step in zip(starts, self.band_steps, strict=True):
                        start.set(start + step)
                y.set(y + size)

    def band(self, top: Word, rows: Iterator[States]) -> States:
        """The state of the band that starts at row `top`, for one vector of columns."""
        totals = Slots(self, list(map(Folding.started, self.inner, self.idle())))
        for new in rows:
            self.add(totals, new)
        return totals.get()
