"""`Bundle`: a few neighbouring blocks in memory, and moving their members to and from vectors with a lane for each."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from fastk.ir.lane import U32, Lane
from fastk.ir.packing import BitField, Number
from fastk.ir.program import Structure
from fastk.jit.code import INT, Value, Word, WordLike
from fastk.jit.lowering import Lowering
from fastk.jit.shuffles import filled, joined, pieces, shuffle, vector_type
from fastk.jit.target import TARGET

#: Shuffles are cheap within 16 bytes, so words are transposed in squares of this side.
_SIDE = 4


def _transposed(builder: ir.IRBuilder, vectors: Sequence[Value]) -> list[Value]:
    """Each four lanes of four vectors are a square."""
    count = vectors[0].type.count

    def mixed(a: Value, b: Value, pattern: Sequence[int]) -> list[Value]:
        picks = [first + at % _SIDE + at // _SIDE * count for first in range(0, count, _SIDE) for at in pattern]
        return [shuffle(builder, a, b, [pick + half for pick in picks]) for half in (0, 2)]

    lower, upper = (mixed(a, b, (0, 4, 1, 5)) for a, b in (vectors[:2], vectors[2:]))
    return [each for pair in zip(lower, upper, strict=True) for each in mixed(*pair, (0, 1, 4, 5))]


class _Piece(NamedTuple):
    """Some bits of one member of one value, and where they go in a word."""

    value: int
    member: int
    source: int
    bits: int
    target: int


class Bundle(NamedTuple):
    """Lane `i` of `vectors` belongs to the block at `start + i * stride`."""

    vectors: Lowering
    start: Word
    stride: Word

    def at(self, lane: int) -> Word:
        return self.start + self.stride * lane

    def _decoded(self, structure: Structure, stored: Value) -> Value:
        values: dict[int, Value] = {}
        lowering = type(self.vectors)(self.vectors.code, stored.type.count, self.vectors.context.address)
        lowering.evaluate(structure, range(len(structure.steps)), values, lambda *_: stored)
        return values[structure.results[0]]

    def member(self, structure: Structure, place: int) -> Value:
        """One member, as `structure` decodes it."""
        lane = structure.pointer_lanes[0]
        parts = [self.at(at).load(vector_type(lane, 1), place * lane.itemsize) for at in range(self.vectors.count)]
        return self._decoded(structure, joined(self.vectors.builder, parts))

    def read(self, structure: Structure, size: int, buffer: Word, ahead: int) -> None:
        """Fill `buffer` with a vector for each of `size` members, and fetch the blocks `ahead` bytes further on."""
        code, builder, count = self.vectors.code, self.vectors.builder, self.vectors.count
        if size < _SIDE:
            for at in range(size):
                buffer.store(self.member(structure, at), 4 * count * at)
            return
        stored, lanes = structure.pointer_lanes[0], TARGET.vector_bytes // 4
        for first in range(0, count, lanes):
            starts = [self.at(first + lane) for lane in range(lanes)]
            with code.range(0, size, _SIDE) as step:
                place = step.min(size - _SIDE) if size % _SIDE else step
                starts[0].prefetch(ahead + step * lanes * stored.itemsize, _SIDE * lanes * stored.itemsize)
                runs = [start.load(vector_type(stored, _SIDE), place * stored.itemsize) for start in starts]
                rows = [self._decoded(structure, joined(builder, runs[at::_SIDE])) for at in range(_SIDE)]
                for at, vector in enumerate(_transposed(builder, rows)):
                    buffer.store(vector, 4 * (count * (place + at) + first))

    def write(self, size: int, numbers: Sequence[Number], member: Callable[[int, WordLike], Value]) -> None:
        """Write the `numbers` of `size` elements. `member(value, element)` gives a number's 32-bit lanes."""
        code, field = self.vectors.code, numbers[0][0]
        period = 32 * _SIDE // math.gcd(32 * _SIDE, field.bits)
        if tuple(numbers) != ((BitField.dense(field.bits),),) or size % period:
            return self._write(size, numbers, member)
        with code.range(0, size // period) as turn:
            moved = self._replace(start=self.start + turn * (period * field.bits // 8))
            moved._write(period, numbers, lambda value, element: member(value, turn * period + element))

    def _write(self, size: int, numbers: Sequence[Number], member: Callable[[int, WordLike], Value]) -> None:
        builder, type = self.vectors.builder, self.vectors.type_of(U32)
        words, length = _words(size, numbers)

        def word(offset: int) -> Value:
            total = filled(type, 0)
            for piece in words[offset]:
                bits = builder.lshr(member(piece.value, piece.member), filled(type, piece.source))
                bits = builder.and_(bits, filled(type, (1 << piece.bits) - 1))
                total = builder.or_(total, builder.shl(bits, filled(type, piece.target)))
            return total

        offsets = sorted(words)
        if offsets[0] < 0:
            skipped = -offsets.pop(0)
            self._store_word(builder.lshr(word(-skipped), filled(type, 8 * skipped)), 0, 4 - skipped)
        for first in range(0, len(offsets), _SIDE):
            group = offsets[first : first + _SIDE]
            vectors, count = list(map(word, group)), min(4 * _SIDE, length - group[0])
            if len(group) == 1:
                self._store_word(vectors[0], group[0], count)
                continue
            for at, row in enumerate(_transposed(builder, (vectors * 2)[:_SIDE])):
                for square, run in enumerate(pieces(builder, row, _SIDE)):
                    data = builder.bitcast(run, vector_type(Lane("u", 8), 4 * _SIDE))
                    self.at(_SIDE * square + at).store(shuffle(builder, data, None, range(count)), group[0])

    def _store_word(self, words: Value, offset: int, length: int) -> None:
        """The low `length` bytes of each lane."""
        code, builder, lane = self.vectors.code, self.vectors.builder, Lane("u", 8 * length)
        with code.either(self.stride.equal(length) & int(length != 3)) as (together, apart):
            with together:
                self.start.store(builder.trunc(words, self.vectors.type_of(lane)), offset)
            with apart:
                spilled = code.buffer(4 * self.vectors.count)
                spilled.store(words)
                spilled = code.opaque(spilled)  # Faster than taking lanes out of a vector.
                for at in range(self.vectors.count):
                    self.at(at).store(builder.trunc(spilled.load(INT, 4 * at), ir.IntType(lane.bits)), offset)


def _words(size: int, numbers: Sequence[Number]) -> tuple[dict[int, list[_Piece]], int]:
    """A block's words by their offsets in bytes, and its length. Words start where the codes, which come first, do."""
    words, start, end = defaultdict(list), numbers[0][0].offset, 0
    for value, number in enumerate(numbers):
        below = 0
        for field in number:
            for element in range(0, size, field.shared_by):
                position, done = field.position(element), 0
                end = max(end, position + field.bits)
                while done < field.bits:
                    target = (position + done - start) % 32
                    bits = min(field.bits - done, 32 - target)
                    words[(position + done - target) // 8].append(_Piece(value, element, below + done, bits, target))
                    done += bits
            below += field.bits
    return words, (end + 7) // 8
