"""The loop that reduces along rows, and the one that gives tiles of a reduction their state."""

from collections.abc import Callable, Sequence
from functools import cache

from llvmlite import ir

from fastk.jit.code import INT, WORD, Code, Value, Word
from fastk.jit.driver import group_runner
from fastk.jit.emitter import Emitter, TargetLowering, pointer_sizes_and_lanes
from fastk.jit.engine import compiled_once
from fastk.jit.lane import Lane
from fastk.jit.program import Structure
from fastk.jit.rows import PartialVector, Row, prefetcher
from fastk.jit.shuffles import filled, joined, pieces, resized, scalar_type
from fastk.jit.target import TARGET
from fastk.jit.task import MAX_POINTERS, TRAFFIC_BYTES
from fastk.jit.vec import Extreme, Vec

STATE_BYTES = 32 << 10
_LARGEST_GROUP, _VECTORS_WORTH_ALIGNING, _GROUPS_WORTH_SEARCHING = 4, 24, 8
#: So that a byte can number them, with those at both ends.
_VECTORS_IN_CHUNK = 252

_Visit = Callable[[list[Value], int], None]


@cache
def lane_count(structure: Structure) -> int:
    """One register of the narrowest operand at most, since a fold does its own unrolling."""
    sizes, lanes = pointer_sizes_and_lanes(structure)
    return min(lanes, max(TARGET.vector_bytes // min(sizes), 2))


class _Keys:
    """The keys of one row. A fold may see an element twice, so vectors may overlap."""

    def __init__(self, emitter: Emitter, sources: Sequence[Row], columns: Word, lane: Lane, ahead: Word) -> None:
        self.emitter, self.sources, self.columns, self.lane, self.ahead = emitter, sources, columns, lane, ahead
        self.vectors, self.code, self.count = emitter.vectors, columns.code, emitter.vectors.count
        self.builder, self.type = self.code.builder, emitter.vectors.type_of(lane)
        #: The vectors that are folded among themselves first, since each step of a total waits for the one before.
        self.group = min(max(_LARGEST_GROUP * TARGET.vector_bytes // (self.count * lane.itemsize), 1), _LARGEST_GROUP)
        start, size = sources[0].start, sources[0].lane.itemsize
        to_boundary = (-start & min(self.count * size, TARGET.vector_bytes) - 1) // size
        #: Where the second vector starts, or 0 for after the first.
        self.head = (columns >= _VECTORS_WORTH_ALIGNING * self.count) * to_boundary

    def _at(self, x: Word) -> list[Value]:
        self.vectors.active = 0, self.count
        return self.emitter.results(lambda index: self.sources[index].load(self.vectors, x))

    def _folded(self, of: Callable[[Vec, Vec], Vec], lane: Lane, value: Value, count: int = 1) -> Value:
        while (half := value.type.count // 2) >= count:
            lowering = TargetLowering(self.code, half, self.vectors.parameters)
            value = lowering.expand(of, lane, *pieces(self.builder, value, half))
        return value

    def _slot(self, initial: float) -> Value:
        slot = self.code.slot(self.type)
        self.builder.store(filled(self.type, initial), slot)
        return slot

    def _scan(
        self, extremes: Sequence[Extreme], start: Word, head: Word, stop: Word, in_groups: Word, visit: _Visit
    ) -> None:
        """Call `visit(each extreme by lane, the number of vectors that they stand for)`."""
        code, count, x = self.code, self.count, self.code.variable(start)
        prefetch = prefetcher([(source, 1) for source in self.sources], self.ahead)
        with code.when(head):
            prefetch(x, count)
            visit(self._at(x), 1)
            x.set(x + head)
        for size, last in ({self.group: in_groups.select(stop, 0)} | {1: stop}).items():
            with code.repeat(lambda size=size, last=last: x + size * count <= last):  # type: ignore[misc]
                prefetch(x, size * count)
                keys = zip(*[self._at(x + at * count) for at in range(size)], strict=True)
                pairs = zip(extremes, [joined(self.builder, each) for each in keys], strict=True)
                visit([self._folded(extreme.of, self.lane, key, count) for extreme, key in pairs], size)
                x.set(x + size * count)
        with code.when(x < stop):
            prefetch(x, count)
            part = PartialVector(self.vectors, x.get(), stop - x, self.columns)
            self.vectors.active = part.first, part.first + part.count
            last_keys = self.emitter.results(lambda index: part.load(self.sources[index]))
            idle = [filled(self.type, extreme.identity(self.lane)) for extreme in extremes]
            visit([self.builder.select(part.mask, *pair) for pair in zip(last_keys, idle, strict=True)], 1)

    def extremes(self, extremes: Sequence[Extreme]) -> list[Value]:
        """Each extreme, in one lane."""
        builder, totals = self.builder, [self._slot(extreme.identity(self.lane)) for extreme in extremes]

        def visit(keys: list[Value], _: int) -> None:
            for extreme, total, key in zip(extremes, totals, keys, strict=True):
                builder.store(self.vectors.expand(extreme.of, self.lane, builder.load(total), key), total)

        self._scan(extremes, self.code.variable(0), self.head, self.columns, self.columns, visit)
        return [
            self._folded(each.of, self.lane, builder.load(total)) for each, total in zip(extremes, totals, strict=True)
        ]

    def first(self, extreme: Extreme) -> tuple[Value, Word]:
        """The extreme in one lane, and its first position.

        Each lane notes the vector that last improved it. In a long row that is only the first of a group.
        """
        code, builder, count, lane = self.code, self.builder, self.count, self.lane
        best = self._slot(extreme.identity(lane))
        x, head, found = code.variable(0), code.variable(self.head), code.variable(0)
        in_groups = (self.columns >= _GROUPS_WORTH_SEARCHING * self.group * count) & int(self.group > 1)
        with code.repeat(lambda: x < self.columns):
            total, number, numbers = self._slot(extreme.identity(lane)), self._slot(0), self._slot(0)

            def visit(keys: list[Value], vectors: int) -> None:
                old, now = builder.load(total), builder.load(number)
                improved = self.vectors.expand(extreme.beats, lane, keys[0], old)
                builder.store(builder.select(improved, now, builder.load(numbers)), numbers)
                builder.store(self.vectors.expand(extreme.of, lane, old, keys[0]), total)
                builder.store(builder.add(now, filled(self.type, vectors)), number)

            stop = (x + head + _VECTORS_IN_CHUNK * count).min(self.columns)
            self._scan([extreme], x, head, stop, in_groups, visit)
            value = resized(builder, self._folded(extreme.of, lane, builder.load(total)), count)
            with code.when(_first_lane(code, self.vectors.expand(extreme.beats, lane, value, builder.load(best)))):
                builder.store(value, best)
                place = self._first_place(builder.icmp_signed("==", builder.load(total), value), builder.load(numbers))
                start = x + (place & -count) + ((place >= count) * head).select(head - count, 0)
                if not TARGET.has_masks:  # The last vector moved back.
                    start = start.min((self.columns < count).select(0, self.columns - count))
                found.set(start + (place & count - 1))
            x.set(stop)
            head.set(0)
        with code.when(in_groups):
            near = found.min(self.columns - self.group * count)
            for start in (near + at * count for at in reversed(range(self.group))):
                matches = builder.icmp_signed("==", self._at(start)[0], builder.load(best))
                bits = code.word(builder.bitcast(matches, ir.IntType(count)))
                found.set(bits.select(start + bits.trailing_zeros(), found))
        return resized(builder, builder.load(best), 1), found.get()

    def _first_place(self, matches: Value, numbers: Value) -> Word:
        """The least `number * count + lane` among the lanes that match."""
        builder, lane = self.builder, Lane("u", max(self.lane.bits, 16))
        type = self.vectors.type_of(lane)
        places = builder.mul(builder.zext(numbers, type), filled(type, self.count))
        places = builder.add(places, ir.Constant(type, list(range(self.count))))
        return _first_lane(self.code, self._folded(Vec.min, lane, builder.select(matches, places, filled(type, -1))))


def _first_lane(code: Code, vector: Value) -> Word:
    return code.word(code.builder.extract_element(vector, INT(0)))


def build(
    structure: Structure, steps: Sequence[int], count: int, extremes: Sequence[Extreme], index: Lane | None
) -> Code:
    """Folds each row of the program's results into states. Its pointers are the loads and then the states.
    Its parameters start with the words of a `Traffic`.

    With an `index` lane, two more pointers follow: the state's index, and one whose address is the row's.
    """
    code = Code("fold", 5)
    pointers, strides, columns, rows, parameters = code.arguments
    lanes, lane = structure.pointer_lanes[: len(steps)], structure.pointer_lanes[-1]
    loads, total = len(lanes), len(lanes) + len(extremes) + (2 if index else 0)
    emitter = Emitter(code, structure, steps, count, parameters + TRAFFIC_BYTES, keeps_order=True)
    builder, one, ahead = code.builder, TargetLowering(code, 1, parameters), parameters[0]
    starts, single = [code.variable(pointers[at]) for at in range(total)], one.type_of(lane)
    row_steps = [strides[total + at] for at in range(total)]

    def beats(new: Value, old: Value) -> Word:
        return _first_lane(code, one.expand(extremes[0].beats, lane, new, old))

    with code.range(0, rows):
        row = [start.get() for start in starts]
        emitter.start_row(row)
        keys, states = _Keys(emitter, list(map(Row, row, lanes, steps)), columns, lane, ahead), row[loads:]
        if not index:
            for extreme, state, value in zip(extremes, states, keys.extremes(extremes), strict=True):
                state.store(one.expand(extreme.of, lane, state.load(single), value))
        else:
            (new, x), old = keys.first(extremes[0]), states[0].load(single)
            position = row[-1] + x * strides[total - 1]
            is_earlier = position < code.word(states[1].load(scalar_type(index)))
            with code.when(beats(new, old) | beats(old, new).equal(0) & is_earlier):
                states[0].store(new)
                states[1].store(builder.trunc(position.value, scalar_type(index)))
        for start, step in zip(starts, row_steps, strict=True):
            start.set(start + step)
    code.leave(0)
    return code


@compiled_once
def compiled(
    structure: Structure, steps: tuple[int, ...], count: int, extremes: tuple[Extreme, ...], index: Lane | None
) -> int:
    return build(structure, steps, count, extremes, index).compile()


@compiled_once
def tile_runner() -> int:
    """A block whose parameters are a count of pointers and a group of tasks, run for each column and row.

    The group's base addresses are the pointers, and then `STATE_BYTES` of the stack.
    """
    runner = group_runner()
    code = Code("tiles", 5)
    pointers, strides, columns, rows, parameters = code.arguments
    count, bases = Word(code, parameters.load(WORD)), code.buffer(8 * MAX_POINTERS)
    bases[count] = code.buffer(STATE_BYTES)
    with code.range(0, rows) as y, code.range(0, columns) as x:
        with code.range(0, count) as at:
            bases[at] = pointers[at] + x * strides[at] + y * strides[count + at]
        failure = code.call(runner, parameters + 8, bases)
        code.leave_if(failure, failure)
    code.leave(0)
    return code.compile()
