"""Reading packed numbers into a vector.

A *run* of neighbours in a row takes a few loads and shuffles, if it starts at a multiple of its length. Any other
lanes, as at the ragged end of a row, are read one by one.
"""

import functools
import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from fastk.ir.lane import U8, U16, Lane
from fastk.ir.packing import BitField, Number, lane_of
from fastk.ir.program import Step, Structure
from fastk.jit.codegen.code import BYTE, INT, Value, Word
from fastk.jit.codegen.lowering import Lowering
from fastk.jit.codegen.shuffles import filled, joined, resized, shuffle, stretched, vector_type

#: Rows whose length is a multiple of this are never read lane by lane.
_LONGEST_RUN = 32
#: In every field, the positions of elements within their bytes repeat after this many elements.
_PERIOD = 256


#: The first lane of an `INDEX` load, and its step from lane to lane.
Progression = tuple[Word, Word | int]


class Unpacking(Lowering):
    def evaluate(
        self, structure: Structure, wanted: Sequence[int], values: dict[int, Value], load: Callable[[int, Lane], Value]
    ) -> None:
        """All steps that unpack come first, so that they share one branch and the arithmetic on their index."""
        if places := [index for index in wanted if structure.steps[index].op == "unpacked"]:
            steps, run = [structure.steps[index] for index in places], min(self.count, _LONGEST_RUN)
            loads = {each for step in steps for each in step.args}.intersection(wanted)
            super().evaluate(structure, sorted(loads), values, load)
            known = {each: self._progression(values[each]) for step in steps for each in step.args}
            runs = [self._run(steps, known, first, run) for first in range(0, self.count, run)]
            values.update(zip(places, [joined(self.builder, each) for each in zip(*runs, strict=True)], strict=True))
            wanted = [index for index in wanted if index not in places and index not in loads]
        super().evaluate(structure, wanted, values, load)

    def _progression(self, addresses: Value) -> Progression:
        known = self.progressions.get(addresses)
        return known or (Word(self.code, self.builder.extract_element(addresses, INT(0))), 0)

    def _run(self, steps: Sequence[Step], known: dict[int, Progression], first: int, run: int) -> list[Value]:
        """The `run` lanes of each step from `first` on. Idle lanes read nothing, since they may lie past the row."""
        code, builder, types = self.code, self.builder, [vector_type(step.lane, run) for step in steps]

        def decoded(step: Step, lane: Word | int, count: int) -> Value:
            row, index = (start + stride * lane for start, stride in map(known.__getitem__, step.args))
            # The mask changes nothing, but tells LLVM that the index is a positive multiple of `count`.
            return self._decoded(step, row, index & (1 << 60) - count, count)

        if self.count == 1:
            return [decoded(step, 0, 1) for step in steps]
        low, high = (Word(code, code.raw(each)) for each in self.active)
        results, is_awkward = list(map(code.slot, types)), (low > first) | (high < first + run)
        for row, index in dict.fromkeys(step.args for step in steps):
            (first_index, index_step), (_, row_step) = known[index], known[row]
            is_awkward |= (first_index & run - 1) | (Word(code, code.raw(index_step)) ^ 1) | row_step
        with builder.if_else(code.truth(is_awkward), likely=False) as (awkward, in_line):
            with awkward:
                buffers = [code.buffer(run * step.lane.itemsize) for step in steps]
                for buffer, type in zip(buffers, types, strict=True):
                    buffer.store(ir.Constant(type, None))
                with code.range(low.max(first), high.min(first + run)) as lane:
                    for buffer, step in zip(buffers, steps, strict=True):
                        buffer.store(decoded(step, lane, 1), (lane - first) * step.lane.itemsize)
                for buffer, type, result in zip(buffers, types, results, strict=True):
                    builder.store(buffer.load(type), result)
            with in_line:
                for step, result in zip(steps, results, strict=True):
                    builder.store(decoded(step, first, run), result)
        return list(map(builder.load, results))

    def _decoded(self, step: Step, row: Word, index: Word, run: int) -> Value:
        """The step's value for `run` neighbours from `index` on, which is a multiple of `run`."""
        numbers, structure = step.attribute
        # Neighbours that share all their numbers need only one lane between them.
        shared = math.gcd(run, *[field.shared_by for number in numbers for field in number])
        few, values = type(self)(self.code, run // shared, self.context.address), dict[int, Value]()
        few.evaluate(
            structure, range(len(structure.steps)), values, lambda at, _: few._number(numbers[at], row, index, shared)
        )
        return stretched(self.builder, values[structure.results[0]], run)

    def _number(self, number: Number, row: Word, index: Word, shared: int) -> Value:
        """A lane for every `shared`th element from `index` on, with the bits of all the number's fields."""
        builder, type, parts, below = self.builder, self.type_of(lane_of(number)), [], 0
        for field in number:
            if self.count >= 8 and field.shared_by == 1 and field.bits <= 8:
                bits = builder.zext(self._neighbours(field, row, index), type)
            else:
                bits = ir.Constant(type, ir.Undefined)
                for lane in range(self.count):
                    one = self._single(field, row, index + lane * shared)
                    bits = builder.insert_element(bits, builder.trunc(one.value, type.element), INT(lane))
            parts.append(builder.shl(builder.and_(bits, filled(type, (1 << field.bits) - 1)), filled(type, below)))
            below += field.bits
        return functools.reduce(builder.or_, parts)

    def _single(self, field: BitField, row: Word, index: Word) -> Word:
        """A word whose low bits are those of the element at `index`."""
        (first, shift), shifts = _place(field, index), _shifts(field)
        last = first + (shift + field.bits - 1 >> 3)
        if shifts == {0} and field.bits % 8 == 0:
            return self.code.word(row.load(ir.IntType(field.bits), first))
        span = (max(shifts) + field.bits + 7) // 8
        parts = [
            self.code.word(row.load(BYTE, (first + at).min(last) if at else first)) << 8 * at for at in range(span)
        ]
        return sum(parts[1:], parts[0]) >> shift

    def _neighbours(self, field: BitField, row: Word, index: Word) -> Value:
        """A byte for each element of a run, with the field in its low bits.

        Every run has the same pattern of bytes and bits as the first of its row, but for one shift of all its bytes.
        """
        builder, (first, shift) = self.builder, _place(field, index)
        pattern = [field.position(lane) - field.offset for lane in range(self.count)]
        size = (max(pattern) + field.bits + 7) // 8
        data = row.load(vector_type(U8, size), first)
        if any(field.position(start) % 8 for start in range(0, _PERIOD, self.count)):
            # The bits that come in from the next byte are masked off later.
            pairs = vector_type(U16, size // 2)
            by = resized(
                builder, builder.bitcast(builder.trunc(shift.value, pairs.element), vector_type(U16, 1)), pairs.count
            )
            data = builder.bitcast(builder.lshr(builder.bitcast(data, pairs), by), data.type)
        shifts = sorted({each % 8 for each in pattern})
        if len(shifts) <= 2:  # No element crosses a byte, so one shuffle picks from two shifted copies.
            one, *other = [builder.lshr(data, filled(data.type, each)) for each in shifts]
            picks = [each // 8 + size * shifts.index(each % 8) for each in pattern]
            return shuffle(builder, one, other[0] if other else None, picks)
        # Otherwise each element gets the 16 bits around it, which a shift of its own moves to the high byte.
        picks = [min(each // 8 + half, size - 1) for each in pattern for half in (0, 1)]
        windows = builder.bitcast(shuffle(builder, data, None, picks), self.type_of(U16))
        raised = builder.shl(windows, ir.Constant(windows.type, [8 - each % 8 for each in pattern]))
        return builder.trunc(builder.lshr(raised, filled(windows.type, 8)), self.type_of(U8))


def _place(field: BitField, index: Word) -> tuple[Word, Word]:
    """An element's first byte, and its first bit in that byte.

    Where the bits never carry into the next byte, the two are computed separately, so that LLVM can simplify each.
    """

    def with_each(change: Callable[[int], int]) -> BitField:
        digits = tuple([(count, change(distance)) for count, distance in field.digits])
        return BitField(change(field.offset), field.bits, digits, change(field.stride))

    bits = with_each(lambda distance: distance % 8)
    if bits.stride or bits.position(math.prod([count for count, _ in field.digits]) - 1) > 7:
        return field.position(index) >> 3, field.position(index) & 7
    return with_each(lambda distance: distance // 8).position(index), bits.position(index)


@functools.cache
def _shifts(field: BitField) -> set[int]:
    """The positions within a byte at which the field's elements start."""
    return {field.position(at * field.shared_by) % 8 for at in range(_PERIOD)}
