"""Reading a dot's matrix across its rows, with a lane of 32 bits for each row.

Every number then lies at the same bits in all lanes, so shifts and masks by constants take any layout apart.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from fastk.ir import dots
from fastk.ir.lane import INDEX, U8, U32, Lane
from fastk.ir.packing import BitField, Number, lane_of
from fastk.ir.program import Step
from fastk.ir.vec import Vec
from fastk.jit.codegen.code import BYTE, INT, Value, Word, WordLike
from fastk.jit.codegen.shuffles import filled, joined, resized, scalar_type, shuffle, vector_type
from fastk.jit.loops.dots.operands import Lanes, Pointer

_WINDOW, _LEAST_PERIOD = 16, 32
#: A product by this moves four neighbouring bits to the four bytes.
_SPREAD = 0x204081


def _gathered(addresses: Sequence[Word], type: Any) -> Value:
    vector = ir.Constant(ir.VectorType(type, len(addresses)), ir.Undefined)
    for lane, address in enumerate(addresses):
        vector = address.code.builder.insert_element(vector, address.load(type), INT(lane))
    return vector


class _Strip:
    """The `size` bytes from each of `starts` on. They are loaded and transposed 16 at a time, when first needed."""

    def __init__(self, starts: Sequence[Word], size: int) -> None:
        self.starts, self.size, self.builder = starts, size, starts[0].code.builder
        self.type = vector_type(U32, len(starts))
        #: The four words of each window, by its first byte.
        self._windows: dict[int, list[Value]] = {}

    def _transposed(self, first: int) -> list[Value]:
        builder, count = self.builder, len(self.starts)
        loaded = [start.load(vector_type(U8, min(self.size, _WINDOW)), first) for start in self.starts]
        rows = [builder.bitcast(resized(builder, each, _WINDOW), vector_type(U32, 4)) for each in loaded]
        a, b, c, d = (joined(builder, rows[at::4]) for at in range(4))

        def both(x: Value, y: Value, picks: Sequence[int]) -> list[Value]:
            """The lower and the upper halves of each 16 bytes of two vectors, mixed."""
            lanes = [start + pick for start in range(0, count, 4) for pick in picks]
            return [shuffle(builder, x, y, [lane + half for lane in lanes]) for half in (0, 2)]

        pairs = zip(*[both(x, y, (0, count, 1, count + 1)) for x, y in ((a, b), (c, d))], strict=True)
        return [word for x, y in pairs for word in both(x, y, (0, 1, count, count + 1))]

    def _bits(self, position: int, width: int, *, is_alone: bool = False) -> Value:
        """The `width` bits from `position` on, as the lowest of each lane. The others may be anything.

        A number that `is_alone`, as a block's scale is, does not repay a window.
        """
        fitting = [first for first in self._windows if 0 <= position - 8 * first <= 8 * _WINDOW - width]
        if is_alone and not fitting and width in (8, 16) and position % 8 == 0:
            return self.builder.zext(
                _gathered([start + position // 8 for start in self.starts], ir.IntType(width)), self.type
            )
        first = fitting[0] if fitting else max(min(position // 8, self.size - _WINDOW), 0)
        if first not in self._windows:
            self._windows[first] = self._transposed(first)
        (place, shift), words = divmod(position - 8 * first, 32), self._windows[first]
        low = self._moved(words[place], -shift)
        return low if shift + width <= 32 else self.builder.or_(low, self._moved(words[place + 1], 32 - shift))

    def _moved(self, word: Value, left: int) -> Value:
        return (self.builder.shl if left > 0 else self.builder.lshr)(word, filled(self.type, abs(left)))

    def _masked(self, word: Value, mask: int) -> Value:
        return self.builder.and_(word, filled(self.type, mask))

    def _field(self, field: BitField, elements: Sequence[int]) -> Value:
        """The field of one element, or those of four in a byte each."""
        positions, mask = list(map(field.position, elements)), (1 << field.bits) - 1
        distances = [each - positions[0] for each in positions]
        if distances == [0, 8, 16, 24]:
            return self._masked(self._bits(positions[0], 24 + field.bits), mask * 0x01010101)
        if distances == [0, 1, 2, 3]:
            together = self._masked(self._bits(positions[0], 4), 15)
            return self._masked(self.builder.mul(together, filled(self.type, _SPREAD)), 0x01010101)
        is_alone = field.shared_by == field.length == _LEAST_PERIOD
        singles = [self._masked(self._bits(position, field.bits, is_alone=is_alone), mask) for position in positions]
        return functools.reduce(self.builder.or_, map(self._moved, singles, range(0, 32, 8)))

    def number(self, number: Number, *elements: int) -> Value:
        """The bits of one element's number, or those of four elements in a byte each."""
        parts, below = [], 0
        for field in number:
            parts.append(self._moved(self._field(field, elements), below))
            below += field.bits
        return functools.reduce(self.builder.or_, parts)


class Matrix:
    """The matrix of a dot, of which `lanes` has a lane for each of a few rows."""

    def __init__(self, lanes: Lanes, pointers: Sequence[Pointer]) -> None:
        self.code, self.count, self.structure, self.pointers = lanes.code, lanes.count, lanes.structure, pointers
        steps = self.structure.steps
        shape, own = steps[self.structure.results[0]].attribute, steps[self.structure.results[0]].args[2:]
        #: The fields that lie in the rows behind each pointer.
        self.fields: dict[int, list[BitField]] = {}
        #: The index in its row of the first element to multiply, and the bytes from one byte of a row to the next.
        self.first, self.step = self.code.constant(0), self.code.constant(1)
        for step in (steps[at] for at in self.structure.needed(own, ()) if steps[at].op == "unpacked"):
            row, position = (steps[at].attribute for at in step.args)
            self.fields.setdefault(row, []).extend([field for number in step.attribute[0] for field in number])
            self.first = pointers[position].start
        if not self.fields:  # A plain array of bytes is one dense field.
            (row,) = dots.loads_behind(self.structure, shape.parts(own)[2][0])
            self.fields[row], self.step = [BitField.dense(8)], pointers[row].x
        codes = next(field for fields in self.fields.values() for field in fields if field.shared_by == 1)
        self.period = max(codes.length, _LEAST_PERIOD)
        #: Each four of a group's elements in this order are the bytes of one word.
        self.order = sorted(range(shape.group), key=lambda at: (codes.position(at) % 8 * (8 % codes.bits == 0), at))
        #: The bytes of a period behind each pointer.
        self.sizes = {
            at: max([field.position(x) + field.bits + 7 >> 3 for field in fields for x in range(self.period)])
            for at, fields in self.fields.items()
        }

    def _offset(self, at: int, x: WordLike) -> Word:
        """The bytes of a row before the period that starts at element `x`."""
        field, start = self.fields[at][0], self.code.constant(0) + x & (1 << 60) - 1  # The mask rules out a sign.
        return start // field.length * field.stride >> 3

    @contextmanager
    def each_period(self, y: Word, height: Word, start: Word, end: Word) -> Iterator[None]:
        """A loop over the elements from `start` to `end` of `height` rows from `y` on, in which `read` works."""
        code, period, count, x = self.code, self.period, self.count, self.code.variable(start)
        #: The row of each lane. Idle ones repeat the last.
        self._rows = [y + (height - 1).min(lane) for lane in range(count)]
        #: The numbers of whole rows, such as their zero points.
        self._of_rows = {
            at: _gathered(
                [self.pointers[at].start + row * self.pointers[at].y for row in self._rows], scalar_type(lane)
            )
            for at, lane in enumerate(self.structure.pointer_lanes)
            if at in dots.sides(self.structure)[1] and at not in self.fields and lane != INDEX
        }
        with code.repeat(lambda: x < end):
            # Periods are read in place while they lie whole and dense in memory. Any other is copied first.
            is_copied = self.step.not_equal(1) | (x + period > end)
            stop = is_copied.select(x + period, end & -period)
            origins = {at: self._origins(at, x.get(), end, is_copied) for at in self.fields}
            offsets = {at: code.variable(self._offset(at, x)) for at in self.fields}
            # Meanwhile the next rows are fetched in the order in which they lie, which takes fewer instructions.
            aheads = {
                at: code.opaque(each.start + (y + count) * each.y - self._offset(at, start) * (count - 1))
                for at, each in enumerate(self.pointers)
                if at in self.fields
            }
            with code.repeat(lambda: x < stop):
                self._strips = {}
                for at, offset in offsets.items():
                    aheads[at].prefetch(offset * count, self.sizes[at] * count)
                    self._strips[at] = _Strip([origin + offset for origin in origins[at]], self.sizes[at])
                    is_steady = period % self.fields[at][0].length == 0
                    offset.set(offset + self._offset(at, period) if is_steady else self._offset(at, x + period))
                yield
                x.set(x + period)

    def _origins(self, at: int, x: Word, end: Word, is_copied: Word) -> list[Word]:
        """For each lane, the address from which offsets count."""
        code, pointer, size, (field, *others) = self.code, self.pointers[at], self.sizes[at], self.fields[at]
        origins = [code.variable(pointer.start + row * pointer.y) for row in self._rows]
        # Rows that hold their own scales have only whole periods.
        with code.when(is_copied * int(set(others) <= {field})):
            buffer, before = code.buffer(size * self.count), self._offset(at, x)
            length = ((field.position(end - 1) + field.bits + 7 >> 3) - before).min(size)
            buffer.store(filled(vector_type(U8, size * self.count), 0))
            with code.range(0, self.count) as lane:
                source = pointer.start + (self._rows[0] + lane).min(self._rows[-1]) * pointer.y + before * self.step
                with code.either(self.step.equal(1)) as (dense, strided):
                    with dense:
                        code.copy(buffer + lane * size, source, length)
                    with strided, code.range(0, length) as byte:
                        buffer.store(source.load(BYTE, byte * self.step), lane * size + byte)
            for place, origin in enumerate(origins):
                origin.set(buffer + place * size - before)
        return [origin.get() for origin in origins]

    def read(self, lanes: Lanes, wanted: Sequence[int], elements: Sequence[int]) -> list[Vec]:
        """These steps for one element of the period, or in lanes of bytes for four."""
        steps, builder, lowering = self.structure.steps, lanes.builder, lanes.lowering

        def bits(at: int, number: Number) -> Value:
            word = self._strips[at].number(number, *elements)
            return (builder.bitcast if elements[1:] else builder.trunc)(word, lowering.type_of(lane_of(number)))

        def unpacked(step: Step) -> Value:
            (numbers, function), row, values = step.attribute, steps[step.args[0]].attribute, dict[int, Value]()
            lowering.evaluate(function, range(len(function.steps)), values, lambda at, _: bits(row, numbers[at]))
            return values[function.results[0]]

        def load(at: int, lane: Lane) -> Value:
            return bits(at, (self.fields[at][0],)) if at in self.fields else self._of_rows[at]

        known = {at: unpacked(steps[at]) for at in self.structure.needed(wanted, ()) if steps[at].op == "unpacked"}
        return lanes.steps(wanted, known, load)
