"""The block of a pass that stores: rows of whole vectors, with a partial vector at either end."""

import functools
import itertools
import operator
from collections.abc import Sequence

from llvmlite import ir

from fastk.ir.lane import INDEX
from fastk.ir.packing import packs, unpacks
from fastk.ir.program import Structure
from fastk.jit import side_by_side
from fastk.jit.code import INT, Code, Value, View, Word
from fastk.jit.emitter import Emitter
from fastk.jit.layout_records import Context, Layout
from fastk.jit.rows import PartialVector, Row, prefetcher
from fastk.jit.shuffles import suffix
from fastk.jit.target import TARGET

# A shorter row does not repay the extra partial vector that aligns it.
_VECTORS_WORTH_ALIGNING = 6
_NARROWEST_STREAMED = 16


def build(structure: Structure, steps: Sequence[int], count: int) -> Code:
    """`steps` has each load's `Row.step`."""
    if packs(structure):
        return side_by_side.build(structure)
    code = Code("block", 5)
    pointers, strides, columns, rows, context = code.arguments
    lanes, loads = structure.pointer_lanes, len(steps)
    emitter = Emitter(code, structure, steps, count, context)
    steps = [*steps, *[1] * (len(lanes) - loads)]
    starts = [code.variable(pointers[index]) for index in range(len(lanes))]
    x_steps, row_steps = ([strides[first + at] for at in range(len(lanes))] for first in (0, len(lanes)))
    # Only elements whose size is a power of two can be brought to a vector's boundary.
    masks = [(min(count * lane.itemsize, TARGET.vector_bytes) - 1) * (lane.itemsize.bit_count() == 1) for lane in lanes]
    # Packed rows are read from their start, so the result cannot be aligned, and streams in narrower pieces.
    aligns = not unpacks(structure)
    masks = masks if aligns else [mask & _NARROWEST_STREAMED - 1 for mask in masks]
    usual = [at for at, lane in enumerate(lanes) if structure.are_usual[at] and lane != INDEX]
    widest = max([at for at in reversed(usual) if steps[at] == 1], key=lambda at: lanes[at].itemsize)

    layout = View(View(context, Context).layout, Layout)
    ahead, ahead_if_split, may_stream = layout.ahead, layout.ahead_if_split, layout.streams
    is_apart = code.variable(1)
    for read, written in itertools.product(starts[:loads], starts[loads:]):
        is_apart.set(is_apart & read.not_equal(written))
    can_stream = masks[-1] + 1 >= _NARROWEST_STREAMED
    # In place, the line is in the cache already.
    streams = may_stream & is_apart & int(can_stream)
    is_repeatable = code.opaque(is_apart & int(all(step.op not in ("call", "unpacked") for step in structure.steps)))

    # Beside many sources, fetching the results too only crowds the queue.
    fetched = [at for at in usual if at < loads or sum(map(bool, steps[:loads])) <= 2]
    # A row that repeats stays in the cache, and what lies past its end is not needed.
    advance = [step.not_equal(0) | rows.equal(1) | may_stream.equal(0) for step in row_steps[:loads]]

    with code.range(0, rows):
        row = [Row(start.get(), lanes[at], steps[at], x_steps[at]) for at, start in enumerate(starts)]
        emitter.start_row([each.start for each in row])
        head, row_streams, row_ahead = code.variable(0), code.variable(0), code.variable(ahead_if_split)
        # Choose where whole vectors start, how far to prefetch, and whether the result bypasses the cache.
        with code.when(columns >= _VECTORS_WORTH_ALIGNING * count):
            if aligns:
                head.set(streams.select(*[(-row[at].start & masks[at]) // lanes[at].itemsize for at in (-1, widest)]))
            offsets = [each.at(head) & mask for each, mask in zip(row, masks, strict=True) if each.step]
            row_ahead.set(functools.reduce(operator.or_, offsets).select(ahead_if_split, ahead))
            with code.when(streams & offsets[-1].equal(0)):
                row_streams.set(code.opaque(streams))
                # The partial vectors do not stream, and would wait for their lines.
                for end in row[-1].at(columns), row[-1].start + row_steps[-1]:
                    end.prefetch(0, 1, writes=True)
        are_new = [*advance, *[row_streams.equal(0)] * (len(lanes) - loads)]
        prefetch = prefetcher([(row[at], are_new[at]) for at in fetched], row_ahead.get())
        # Whole vectors run while x <= last. One copy of the partial vector's code serves both ends.
        x, last = code.variable(0), code.variable(head.select(-1, columns - count))
        with code.repeat(lambda: x < columns):
            with code.repeat(lambda: x <= last):
                emitter.vectors.active = 0, count
                prefetch(x, count)
                *others, final = emitter.results(lambda index: row[index].load(emitter.vectors, x))
                for value, result in zip(others, row[loads:], strict=False):
                    result.start.store(value, x * result.lane.itemsize)
                size = lanes[-1].itemsize
                _store(
                    code, final, row[-1].start.pointer(x * size), row_streams, count * size * can_stream, masks[-1] + 1
                )
                x.set(x + count)
            with code.when(x < columns):
                left = (x.equal(0) & head.not_equal(0)).select(head, columns - x)
                part = PartialVector(emitter.vectors, x.get(), left, columns)
                prefetch(x, count)
                emitter.vectors.active = part.first, part.first + left
                for value, result in zip(emitter.results(lambda at: part.load(row[at])), row[loads:], strict=True):
                    part.store(value, result, is_repeatable)
                x.set(x + left)
                last.set(columns - count)
        for start, step in zip(starts, row_steps, strict=True):
            start.set(start + step)
    code.leave(0)
    return code


def _store(code: Code, value: Value, address: Value, streams: Word, size: int, alignment: int) -> None:
    builder = code.builder
    if size < _NARROWEST_STREAMED:
        builder.store(value, address, align=1)
        return
    with builder.if_else(code.truth(streams), likely=False) as (streaming, cached):
        with streaming:
            # Without the fence LLVM would restore the type, and for some types drop the hint.
            words = builder.bitcast(value, ir.VectorType(ir.FloatType(), size // 4))
            words = code.intrinsic(f"arithmetic.fence.{suffix(words.type)}", words.type, words)
            store = builder.store(words, address, align=alignment)
            store.set_metadata("nontemporal", code.module.add_metadata([INT(1)]))
        with cached:
            builder.store(value, address, align=1)
