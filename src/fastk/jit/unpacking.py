"""Reading packed numbers into a vector: a few loads and shuffles for neighbours in a row, and else lane by lane."""

import functools
import math

from llvmlite import ir

from fastk.ir.lane import U8, U16, Lane
from fastk.ir.packing import BitField, Number, lane_of
from fastk.ir.program import Step
from fastk.jit.code import BYTE, INT, Value, Word
from fastk.jit.lowering import Lowering
from fastk.jit.shuffles import filled, joined, resized, shuffle, stretched, vector_type

#: Rows of a multiple of so many elements are never read lane by lane.
_LONGEST_RUN = 32
#: Every field's positions within bytes recur after so many elements.
_PERIOD = 256


class Unpacking(Lowering):
    def _unpacked(self, step: Step, source: Lane, rows: Value, indices: Value) -> Value:
        run = min(self.count, _LONGEST_RUN)
        row, index = map(self._progression, (rows, indices))
        return joined(self.builder, [self._run(step, row, index, first, run) for first in range(0, self.count, run)])

    def _progression(self, addresses: Value) -> tuple[Word, Word | int]:
        """The first lane of an `INDEX` load, and its step from lane to lane."""
        known = self.progressions.get(addresses)
        return known or (Word(self.code, self.builder.extract_element(addresses, INT(0))), 0)

    def _run(
        self, step: Step, rows: tuple[Word, Word | int], indices: tuple[Word, Word | int], first: int, run: int
    ) -> Value:
        """The `run` lanes from `first` on. Idle lanes read nothing, since they may lie past the row."""
        code, builder, type = self.code, self.builder, vector_type(step.lane, run)

        def decoded(lane: Word | int, count: int) -> Value:
            row, index = (start + stride * lane for start, stride in (rows, indices))
            return self._decoded(step, row, index & (1 << 60) - count, count)  # LLVM learns the index's sign and step.

        if self.count == 1:
            return decoded(0, 1)
        low, high = (Word(code, code.raw(each)) for each in self.active)
        result, (index, index_step) = code.slot(type), indices
        is_awkward = index & run - 1 | index_step ^ 1 | rows[1] | (low > first) | (high < first + run)
        with builder.if_else(code.truth(is_awkward), likely=False) as (awkward, in_line):
            with awkward:
                lanes = code.buffer(run * step.lane.itemsize)
                lanes.store(ir.Constant(type, None))
                with code.range(low.max(first), high.min(first + run)) as lane:
                    lanes.store(decoded(lane, 1), (lane - first) * step.lane.itemsize)
                builder.store(lanes.load(type), result)
            with in_line:
                builder.store(decoded(first, run), result)
        return builder.load(result)

    def _decoded(self, step: Step, row: Word, index: Word, run: int) -> Value:
        """`run` neighbours from `index` on, which is a multiple of it."""
        numbers, structure = step.attribute
        shared = math.gcd(run, *[field.shared_by for number in numbers for field in number])
        few, values = type(self)(self.code, run // shared, self.context.address), dict[int, Value]()
        few.evaluate(
            structure, range(len(structure.steps)), values, lambda at, _: few._number(numbers[at], row, index, shared)
        )
        return stretched(self.builder, values[structure.results[0]], run)

    def _number(self, number: Number, row: Word, index: Word, shared: int) -> Value:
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
        """A word whose low bits are one element's."""
        position: Word = field.position(index)
        shifts = _shifts(field)
        first, last = position >> 3, position + field.bits - 1 >> 3
        if shifts == {0} and field.bits % 8 == 0:
            return self.code.word(row.load(ir.IntType(field.bits), first))
        span = (max(shifts) + field.bits + 7) // 8
        parts = [
            self.code.word(row.load(BYTE, (first + at).min(last) if at else first)) << 8 * at for at in range(span)
        ]
        return sum(parts[1:], parts[0]) >> (position & 7)

    def _neighbours(self, field: BitField, row: Word, index: Word) -> Value:
        """Bytes whose low bits are the elements'. All runs have the pattern of the first, but for a shift."""
        builder, position = self.builder, field.position(index)
        pattern = [field.position(lane) - field.offset for lane in range(self.count)]
        size = (max(pattern) + field.bits + 7) // 8
        data = row.load(vector_type(U8, size), position >> 3)
        if any(field.position(start) % 8 for start in range(0, _PERIOD, self.count)):
            # The bits that come in from the next byte are masked off later.
            pairs = vector_type(U16, size // 2)
            shift = builder.trunc((position & 7).value, pairs.element)
            by = resized(builder, builder.bitcast(shift, vector_type(U16, 1)), pairs.count)
            data = builder.bitcast(builder.lshr(builder.bitcast(data, pairs), by), data.type)
        shifts = sorted({each % 8 for each in pattern})
        if len(shifts) <= 2:
            first, *second = [builder.lshr(data, filled(data.type, shift)) for shift in shifts]
            picks = [each // 8 + size * shifts.index(each % 8) for each in pattern]
            return shuffle(builder, first, second[0] if second else None, picks)
        picks = [min(each // 8 + half, size - 1) for each in pattern for half in (0, 1)]
        windows = builder.bitcast(shuffle(builder, data, None, picks), self.type_of(U16))
        raised = builder.shl(windows, ir.Constant(windows.type, [8 - each % 8 for each in pattern]))
        return builder.trunc(builder.lshr(raised, filled(windows.type, 8)), self.type_of(U8))


@functools.cache
def _shifts(field: BitField) -> set[int]:
    return {field.position(at * field.shared_by) % 8 for at in range(_PERIOD)}
