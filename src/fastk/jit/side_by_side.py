"""The block of a pass that packs: short blocks side by side, a lane for each.

Their members are transposed into vectors that stay in the first-level cache. A fold is then plain arithmetic on
whole vectors, in an order that no CPU changes, and so is everything that follows from it, such as a scale.
"""

from collections.abc import Callable, Iterable, Sequence

from fastk.ir.lane import BOOL, U8, U32, Lane
from fastk.ir.program import Structure
from fastk.ir.vec import Vec
from fastk.jit.bundles import Bundle
from fastk.jit.code import BYTE, INT, Code, Value, Word, WordLike
from fastk.jit.emitter import TargetLowering
from fastk.jit.lowering import Lowering
from fastk.jit.shuffles import splat
from fastk.jit.target import TARGET

_AHEAD = 4096
#: A loop over members is unrolled until it has about so many steps.
_STEPS_IN_A_TURN = 40


def _lane_count(structure: Structure) -> int:
    """Two registers at a time hide the wait for a scale, unless the arithmetic is long enough to do that itself."""
    return TARGET.vector_bytes // 4 * (2 if len(structure.steps) < 150 and TARGET.vector_bytes < 64 else 1)


def build(structure: Structure) -> Code:
    code = Code("block", 5)
    pointers, strides, columns, rows, context = code.arguments
    vectors, operands = TargetLowering(code, _lane_count(structure), context), range(len(structure.pointer_lanes))
    for step in structure.steps:
        if step.op == "lookup":
            vectors.load_table(step)

    # Bundles lie along the rows, unless too many lanes would be repeats.
    def bundles_in(extent: Word) -> Word:
        return (extent < vectors.count).select(extent, extent.divided_up(vectors.count))

    turns = 4 * bundles_in(rows) * columns < 3 * bundles_in(columns) * rows
    columns, rows = turns.select(rows, columns), turns.select(columns, rows)
    x_steps, y_steps = ([strides[side * len(operands) + at] for at in operands] for side in (turns, 1 - turns))
    # The last bundle of a row moves back to fit. Where none fits, all lanes take the same block.
    fits, starts = columns >= vectors.count, [pointers[at] for at in operands]
    width = fits.select(vectors.count, 1)
    with code.range(0, rows) as y, code.range(0, columns, width) as x:
        first = x.min(columns - width)
        bundles = [
            Bundle(vectors, start + y * y_step + first * x_step, x_step * fits)
            for start, x_step, y_step in zip(starts, x_steps, y_steps, strict=True)
        ]
        _Members(structure, vectors, bundles).emit()
    code.leave(0)
    return code


class _Members:
    """Emits the steps for one bundle. A step with several members is computed in each loop that needs it."""

    def __init__(self, structure: Structure, vectors: Lowering, bundles: Sequence[Bundle]) -> None:
        self.structure, self.steps, self.vectors, self.bundles = structure, structure.steps, vectors, bundles
        self.code, self.builder = vectors.code, vectors.builder
        #: The number of members of each step.
        self.sizes: list[int] = []
        #: The values of the steps that have one, and the buffers of those that have more and are kept.
        self.single: dict[int, Value] = {}
        self.kept: dict[int, Word] = {}

    def emit(self) -> None:
        for step in self.steps:
            size = max([self.sizes[each] for each in step.args], default=1)
            if step.op in ("members", "places"):
                size = step.attribute[0]
            self.sizes.append(size // step.attribute[1] if step.op == "folded" else size)
        for index, step in enumerate(self.steps):
            if step.op == "members":
                self._read(index)
            elif step.op == "folded":
                self._fold(index)
            elif self.sizes[index] == 1 and step.op not in ("load", "state", "places", "packed", "flag"):
                self.vectors.evaluate(self.structure, [index], self.single, _no_load)
        for result, bundle in zip(self.structure.results, self.bundles[self.structure.load_count :], strict=True):
            step = self.steps[result]
            if step.op == "packed":
                self._write(result, bundle)
            else:
                with self.builder.if_then(self.vectors.any(self.single[step.args[0]]), likely=False):
                    bundle.start.store(BYTE(1))

    def _read(self, index: int) -> None:
        (size, structure), (address,) = self.steps[index].attribute, self.steps[index].args
        bundle = self.bundles[self.steps[address].attribute]
        if size == 1:
            self.single[index] = bundle.member(structure, 0)
        else:
            bundle.read(structure, size, self._buffer(index), _AHEAD)

    def _write(self, index: int, bundle: Bundle) -> None:
        (size, numbers), values = self.steps[index].attribute, self.steps[index].args
        self._keep(values)

        def member(value: int, element: WordLike) -> Value:
            return self.builder.bitcast(self._member(values[value], element, size), self.vectors.type_of(U32))

        bundle.write(size, numbers, member)

    def _stored_lane(self, index: int) -> Lane:
        return U8 if self.steps[index].lane == BOOL else self.steps[index].lane

    def _buffer(self, index: int) -> Word:
        self.kept[index] = self.code.buffer(self.sizes[index] * self.vectors.count * self._stored_lane(index).itemsize)
        return self.kept[index]

    def _store(self, index: int, place: WordLike, value: Value) -> None:
        lane = self._stored_lane(index)
        value = self.builder.zext(value, self.vectors.type_of(lane)) if self.steps[index].lane == BOOL else value
        self.kept[index].store(value, place * self.vectors.count * lane.itemsize)

    def _member(self, index: int, place: WordLike, size: int) -> Value:
        """The member of a known step that belongs to `place` among `size`."""
        if index in self.single:
            return self.single[index]
        step, lane, place = self.steps[index], self._stored_lane(index), place // (size // self.sizes[index])
        if step.op == "places":
            return splat(self.builder, self.builder.trunc(self.code.raw(place), INT), self.vectors.count)
        value = self.kept[index].load(self.vectors.type_of(lane), place * self.vectors.count * lane.itemsize)
        return self.builder.trunc(value, self.vectors.type_of(BOOL)) if step.lane == BOOL else value

    def _is_known(self, index: int) -> bool:
        return index in self.single or index in self.kept or self.steps[index].op == "places"

    def _behind(self, wanted: Iterable[int], size: int) -> tuple[list[int], list[int]]:
        """The steps of `size` members that `wanted` need and that are not known, and the other steps that they use."""
        pending = list(dict.fromkeys(wanted))
        inner, inputs = [], []
        for index in pending:
            if self._is_known(index) or self.sizes[index] < size:
                inputs.append(index)
            else:
                inner.append(index)
                pending += [each for each in dict.fromkeys(self.steps[index].args) if each not in pending]
        return inner, inputs

    def _computer(self, wanted: Sequence[int], size: int) -> tuple[Callable[[WordLike], list[Value]], int]:
        """A function that gives one member of each of `wanted`, and how many steps that takes."""
        inputs = self._behind(wanted, size)[1]
        self._keep(inputs)
        needed = self.structure.needed(wanted, inputs)

        def compute(place: WordLike) -> list[Value]:
            values = {index: self._member(index, place, size) for index in inputs}
            self.vectors.evaluate(self.structure, needed, values, _no_load)
            return [values[index] for index in wanted]

        return compute, len(needed)

    def _loop(self, count: int, steps: int, body: Callable[[Word], None]) -> None:
        unrolled = next(
            each for each in (4, 2, 1) if count % each == 0 and (steps * each <= _STEPS_IN_A_TURN or each == 1)
        )
        with self.code.range(0, count // unrolled) as turn:
            for at in range(unrolled):
                body((turn & 0xFFFF) * unrolled + at)  # The mask spares signed divisions.

    def _keep(self, wanted: Iterable[int]) -> None:
        """Fill the buffers of `wanted`, and of the steps on their way that others will use."""
        wanted = list(wanted)
        for size in sorted({self.sizes[index] for index in wanted}):
            missing = {index for index in wanted if self.sizes[index] == size and not self._is_known(index)}
            inner = set(self._behind(missing, size)[0])
            used = {each for at, step in enumerate(self.steps) if at not in inner for each in step.args}
            if missing:
                self._fill(sorted(missing | inner & used if size < max(self.sizes) else missing), size)

    def _fill(self, wanted: Sequence[int], size: int) -> None:
        compute, steps = self._computer(wanted, size)
        for index in wanted:
            self._buffer(index)

        def body(place: Word) -> None:
            for index, value in zip(wanted, compute(place), strict=True):
                self._store(index, place, value)

        self._loop(size, steps, body)

    def _fold(self, index: int) -> None:
        builder, step, groups = self.builder, self.steps[index], self.sizes[index]
        (reducer, count), lanes = step.attribute, [self.steps[each].lane for each in step.args]
        compute, steps = self._computer(step.args, groups * count)
        states = {at: each.attribute for at, each in enumerate(self.steps) if each.args == (index,)}
        slots = [self.code.slot(self.vectors.type_of(lane)) for lane in lanes]

        def combine(*both: Vec) -> Sequence[Vec]:
            return reducer.combine(both[: len(lanes)], both[len(lanes) :])  # type: ignore[no-any-return]

        def assign(values: Sequence[Value]) -> None:
            for value, slot in zip(values, slots, strict=True):
                builder.store(value, slot)

        def fold(group: WordLike) -> dict[int, Value]:
            def add(place: Word) -> None:
                values = compute(place + group * count)
                assign(self.vectors.expand_all(combine, lanes * 2, [*map(builder.load, slots), *values]))

            assign(self.vectors.expand_all(lambda: list(map(Vec.constant, reducer.identity(lanes), lanes)), [], []))
            self._loop(count, steps + len(lanes), add)
            return {at: builder.load(slots[place]) for at, place in states.items()}

        if groups == 1:
            return self.single.update(fold(0))
        for at in states:
            self._buffer(at)
        with self.code.range(0, groups) as group:
            for at, value in fold(group & 0xFFFF).items():
                self._store(at, group, value)


def _no_load(index: int, lane: Lane) -> Value:
    raise AssertionError("a pass that packs reads only members")
