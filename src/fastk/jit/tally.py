"""The block of a pass that tallies: vectors say where each element goes, and single lanes add it to the counters."""

from collections.abc import Sequence

from llvmlite import ir

from fastk.ir.lane import INDEX
from fastk.ir.program import Structure
from fastk.ir.reducer import Tally
from fastk.jit.code import Code, Value, View, Word, WordLike
from fastk.jit.emitter import Emitter
from fastk.jit.layout_records import Context, Layout
from fastk.jit.rows import PartialVector, Row, prefetcher

COUNTER = ir.IntType(128)


def build(structure: Structure, steps: Sequence[int], count: int) -> Code:
    code = Code("tally", 5)
    pointers, strides, columns, rows, context = code.arguments
    builder, lanes, steps = code.builder, structure.pointer_lanes, [*steps, 0]
    emitter = Emitter(code, structure, steps, count, context, keeps_order=True)
    ahead = View(View(context, Context).layout, Layout).ahead
    # Lanes go through memory, which is faster than taking them out of a vector.
    buffers = [code.opaque(code.buffer(8 * count)) for _ in structure.results]
    types = [ir.IntType(structure.steps[at].lane.bits) for at in structure.results]

    def spill(results: Sequence[Value]) -> None:
        for buffer, vector in zip(buffers, results, strict=True):
            buffer.store(vector)

    def add(counters: Word, lane: WordLike) -> None:
        values = [buffer.load(type, lane * (type.width // 8)) for buffer, type in zip(buffers, types, strict=True)]
        if structure.tally is Tally.COUNTS:
            counters[code.word(values[0])] += 1
            return
        for amount, bit in zip(values[::2], map(code.word, values[1::2]), strict=True):
            counter = counters + (bit >> 5) * 16
            shifted = builder.shl(builder.sext(amount, COUNTER), builder.zext((bit & 31).value, COUNTER))
            counter.store(builder.add(counter.load(COUNTER), shifted))

    with code.range(0, rows) as y:
        starts = [pointers[at] + y * strides[len(lanes) + at] for at in range(len(lanes))]
        row = [Row(starts[at], lane, steps[at], strides[at]) for at, lane in enumerate(lanes)]
        counters, apart = code.variable(starts[-1]), strides[len(lanes) - 1]
        emitter.start_row(starts)
        prefetch = prefetcher([(each, 1) for each in row if each.step and each.lane != INDEX], ahead)

        def add_lanes(start: WordLike, stop: WordLike, unrolled: int) -> None:
            with code.range(start, stop, unrolled) as first:
                for lane in range(unrolled):
                    add(counters, first + lane)
                    counters.set(counters + apart)

        with code.range(0, columns - count + 1, count) as x:
            emitter.vectors.active = 0, count
            prefetch(x, count)
            spill(emitter.results(lambda at: row[at].load(emitter.vectors, x)))
            add_lanes(0, count, count if structure.tally is Tally.COUNTS else 2)
        with code.when(columns & count - 1):
            part = PartialVector(emitter.vectors, columns & -count, columns & count - 1, columns)
            emitter.vectors.active = part.first, part.first + part.count
            spill(emitter.results(lambda at: part.load(row[at])))
            add_lanes(*emitter.vectors.active, 1)
    code.leave(0)
    return code
