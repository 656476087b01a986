"""Rearranging vectors for a pass that packs: the halves of a fold, and the bytes of a layout."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from fastk.ir.lane import U8, U16
from fastk.ir.packing import BitField, Number
from fastk.jit.codegen.code import Value
from fastk.jit.codegen.shuffles import filled, shuffle, vector_type

#: A vector for each member of a state.
State = Sequence[Value]
#: Shuffles are cheapest within so many 32-bit lanes.
_NEAR = 4


def folded(builder: ir.IRBuilder, combine: Callable[[State, State], State], states: list[State], width: int) -> State:
    """`width` states hold groups of `width` lanes. The result has a lane for each group, in their order.

    Lane `i` of a group meets lane `i + width // 2` first, and so on, however long the vectors are.
    """
    count = states[0][0].type.count
    groups = [[(at * count + lane) // width for lane in range(count)] for at in range(width)]
    while width := width // 2:
        span = count if width >= _NEAR else min(_NEAR, count)
        lower = [
            side + lane
            for first in range(0, count, span)
            for side in (0, count)
            for lane in range(first, first + span)
            if not lane & width
        ]
        halves = lower, [lane + width for lane in lower]
        states = [
            combine(*[[shuffle(builder, *both, half) for both in zip(a, b, strict=True)] for half in halves])
            for a, b in zip(states[::2], states[1::2], strict=True)
        ]
        groups = [[(a + b)[lane] for lane in lower] for a, b in zip(groups[::2], groups[1::2], strict=True)]
    return [shuffle(builder, each, None, map(groups[0].index, range(count))) for each in states[0]]


class _Piece(NamedTuple):
    """Some bits of one byte of a number's values, and how far up they lie there and in the byte that they go to."""

    byte: int
    source: int
    bits: int
    target: int


def arranged(
    builder: ir.IRBuilder, size: int, numbers: Sequence[Number], values: Sequence[Value]
) -> Iterator[tuple[int, Value]]:
    """The bytes of `size` elements, in stretches with their offsets. `values` has a vector for each number."""
    if tuple(numbers) == ((BitField.dense(4),),) and size % 2 == 0 and values[0].type.element.width == 8:
        pairs = builder.bitcast(values[0], vector_type(U16, size // 2))  # A third of the instructions of the rest.
        pairs = builder.and_(pairs, filled(pairs.type, 0x0F0F))
        yield (
            0,
            builder.trunc(builder.or_(pairs, builder.lshr(pairs, filled(pairs.type, 4))), vector_type(U8, size // 2)),
        )
        return
    stretches: dict[tuple[int, int], list[tuple[Value, dict[int, list[_Piece]]]]] = {}
    for number, value in zip(numbers, values, strict=True):
        itemsize, below = value.type.element.width // 8, 0
        data = builder.bitcast(value, vector_type(U8, value.type.count * itemsize))
        for field in number:
            pieces = defaultdict(list)
            for element in range(0, size, field.shared_by):
                source, done = 8 * itemsize * (element * value.type.count // size) + below, 0
                while done < field.bits:
                    (byte, shift), (place, target) = divmod(source + done, 8), divmod(field.position(element) + done, 8)
                    pieces[place].append(_Piece(byte, shift, min(field.bits - done, 8 - shift, 8 - target), target))
                    done += pieces[place][-1].bits
            below += field.bits
            start, stop, parts = min(pieces), max(pieces) + 1, [(data, dict(pieces))]
            for other in [each for each in stretches if each[0] < stop and start < each[1]]:
                start, stop, parts = min(start, other[0]), max(stop, other[1]), parts + stretches.pop(other)
            stretches[start, stop] = parts
    for (start, stop), parts in stretches.items():
        total = ir.Constant(vector_type(U8, stop - start), None)
        for data, by_place in parts:
            for turn in range(max(map(len, by_place.values()))):
                lists = [by_place.get(place, ()) for place in range(start, stop)]
                total = builder.or_(
                    total, _moved(builder, data, [each[turn] if each[turn:] else None for each in lists])
                )
        yield start, total


def _moved(builder: ir.IRBuilder, data: Value, wanted: Sequence[_Piece | None]) -> Value:
    """A byte for each of `wanted`, with just its bits."""
    idle = next(each for each in wanted if each)._replace(bits=0)
    pieces, type = [each or idle for each in wanted], vector_type(U8, len(wanted))
    bits = shuffle(builder, data, None, [each.byte for each in pieces])
    bits = builder.lshr(bits, ir.Constant(type, [max(each.source - each.target, 0) for each in pieces]))
    bits = builder.shl(bits, ir.Constant(type, [max(each.target - each.source, 0) for each in pieces]))
    return builder.and_(bits, ir.Constant(type, [(1 << each.bits) - 1 << each.target for each in pieces]))
