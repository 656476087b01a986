"""The one loop of elementwise work: rows of whole vectors, with a partial vector at either end.

Its parameters start with a word of `Traffic` flags; the program's follow.
"""

import itertools
from collections.abc import Sequence

from llvmlite import ir

from fastk.jit.code import INT, Code, Value, Word
from fastk.jit.emitter import Emitter
from fastk.jit.engine import compiled_once
from fastk.jit.lane import Lane
from fastk.jit.lowering import Lowering
from fastk.jit.program import Structure
from fastk.jit.shuffles import interleaved, suffix
from fastk.jit.target import TARGET
from fastk.jit.task import PREFETCH_DISTANCE, Traffic

# A shorter row does not repay the extra partial vector that aligns it.
_VECTORS_WORTH_ALIGNING = 12
_NARROWEST_STREAMED = 16


class PartialVector:
    """The `count` elements from `x` on, fewer than a vector, at the start or the end of a row.

    Without masks, the vector moves back to lie inside the row. A row that is shorter than a vector goes through
    a buffer.
    """

    def __init__(self, lowering: Lowering, x: Word, count: Word, columns: Word) -> None:
        self.lowering, self.code, self.count = lowering, lowering.code, count
        self.short = columns < lowering.count
        self.start = x if TARGET.has_masks else self.short.select(x, x.min(columns - lowering.count))
        self.first = x - self.start

    @property
    def mask(self) -> Value:
        """Made anew for each use, since LLVM splits a mask into bits when it crosses a branch."""
        lowering = self.lowering
        below_end = lowering.lanes_below(self.first + self.count)
        return below_end if TARGET.has_masks else lowering.builder.xor(below_end, lowering.lanes_below(self.first))

    def load(self, row: Word, lane: Lane) -> Value:
        address = row + self.start * lane.itemsize
        if TARGET.has_masks:
            return self.lowering.masked_load(address.pointer(), self.mask, lane)
        buffer = self.code.buffer(self.lowering.count * lane.itemsize)
        with self.code.when(self.short):
            # Zeros, since leftovers could be subnormal floats, which are slow.
            buffer.store(ir.Constant(self.lowering.type_of(lane), None))
            self.code.copy(buffer, address, self.count * lane.itemsize)
        return self.short.select(buffer, address).load(self.lowering.type_of(lane))

    def store(self, value: Value, row: Word, lane: Lane, is_repeatable: Word) -> None:
        """With `is_repeatable`, the other lanes hold right results too, and need not keep their old values."""
        address, builder = row + self.start * lane.itemsize, self.lowering.builder
        if TARGET.has_masks:
            return self.lowering.masked_store(value, address.pointer(), self.mask)
        with self.code.either(self.short) as (short, long):
            with short:
                buffer = self.code.buffer(self.lowering.count * lane.itemsize)
                buffer.store(value)
                self.code.copy(address, buffer, self.count * lane.itemsize)
            with long, self.code.either(is_repeatable) as (whole, blended):
                with whole:
                    address.store(value)
                with blended:
                    mask = self.mask
                    mask = interleaved(builder, mask, mask) if lane.kind == "c" else mask
                    address.store(builder.select(mask, value, address.load(value.type)))


def prefetch_ahead(
    is_wanted: Word, row: Sequence[Word], lanes: Sequence[Lane], dense: Sequence[bool], x: Word, count: int
) -> None:
    """A long computation leaves the CPU too few loads in flight to hide the latency of memory by itself."""
    with is_wanted.code.when(is_wanted, likely=False):
        for start, lane, is_dense in zip(row, lanes, dense, strict=False):
            if is_dense:
                start.prefetch(x * lane.itemsize + PREFETCH_DISTANCE, count * lane.itemsize)


def build(structure: Structure, dense: Sequence[bool], count: int) -> Code:
    code = Code("block", 5)
    pointers, strides, columns, rows, parameters = code.arguments
    lanes, loads = structure.pointer_lanes, len(dense)
    emitter = Emitter(code, structure, dense, count, parameters + 8)
    starts = [code.variable(pointers[index]) for index in range(len(lanes))]
    row_steps = [strides[len(lanes) + index] for index in range(len(lanes))]
    alignments = [min(count * lane.itemsize, TARGET.vector_bytes) for lane in lanes]
    moving = [index for index in range(len(lanes)) if index >= loads or dense[index]]
    widest = max(reversed(moving), key=lambda index: lanes[index].itemsize)

    prefetches = parameters[0] & Traffic.PREFETCHES
    is_apart = code.variable(1)
    for source, result in itertools.product(starts[:loads], starts[loads:]):
        is_apart.set(is_apart & source.not_equal(result))
    # In place, the line is in the cache already.
    streams = (parameters[0] & Traffic.STREAMS).not_equal(0) & is_apart & int(alignments[-1] >= _NARROWEST_STREAMED)
    is_repeatable = code.opaque(is_apart & int(all(step.op != "call" for step in structure.steps)))

    with code.range(0, rows):
        row = [start.get() for start in starts]
        emitter.start_row(row)
        to_boundary = [(-row[at] & alignments[at] - 1) // lanes[at].itemsize for at in (-1, widest)]
        head = (columns >= _VECTORS_WORTH_ALIGNING * count).select(streams.select(*to_boundary), 0)
        row_streams = code.opaque(streams & (row[-1] + head * lanes[-1].itemsize & alignments[-1] - 1).equal(0))
        x, last = code.variable(0), code.variable(head.select(-1, columns - count))
        with code.repeat(lambda: x < columns):
            with code.repeat(lambda: x <= last):
                emitter.vectors.active = 0, count
                prefetch_ahead(prefetches, row, lanes, dense, x, count)
                *others, final = emitter.results(
                    lambda index, lane: row[index].load(emitter.vectors.type_of(lane), x * lane.itemsize)
                )
                for index, value in enumerate(others, loads):
                    row[index].store(value, x * lanes[index].itemsize)
                _store(code, final, row[-1].pointer(x * lanes[-1].itemsize), row_streams, count * lanes[-1].itemsize)
                x.set(x + count)
            with code.when(x < columns):
                left = (x.equal(0) & head.not_equal(0)).select(head, columns - x)
                part = PartialVector(emitter.vectors, x.get(), left, columns)
                emitter.vectors.active = part.first, part.first + left
                values = emitter.results(lambda index, lane: part.load(row[index], lane))
                for index, value in enumerate(values, loads):
                    part.store(value, row[index], lanes[index], is_repeatable)
                x.set(x + left)
                last.set(columns - count)
        for start, step in zip(starts, row_steps, strict=True):
            start.set(start + step)
    code.leave(0)
    return code


def _store(code: Code, value: Value, address: Value, streams: Word, size: int) -> None:
    builder = code.builder
    if size < _NARROWEST_STREAMED:
        builder.store(value, address, align=1)
        return
    with builder.if_else(code.truth(streams), likely=False) as (streaming, cached):
        with streaming:
            # Without the fence LLVM would restore the type, and for some types drop the hint.
            words = builder.bitcast(value, ir.VectorType(ir.FloatType(), size // 4))
            words = code.intrinsic(f"arithmetic.fence.{suffix(words.type)}", words.type, words)
            store = builder.store(words, address, align=min(size, TARGET.vector_bytes))
            store.set_metadata("nontemporal", code.module.add_metadata([INT(1)]))
        with cached:
            builder.store(value, address, align=1)


@compiled_once
def compiled(structure: Structure, dense: tuple[bool, ...], count: int) -> int:
    return build(structure, dense, count).compile()
