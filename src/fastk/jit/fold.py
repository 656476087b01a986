"""The loop that reduces along rows, and the one that gives tiles of a reduction their state."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from fastk.jit.block import PartialVector, prefetch_ahead
from fastk.jit.code import INT, WORD, Code, Value, Word
from fastk.jit.driver import group_runner
from fastk.jit.emitter import Emitter, TargetLowering
from fastk.jit.engine import compiled_once
from fastk.jit.lane import Lane
from fastk.jit.lowering import Lowering
from fastk.jit.program import Structure
from fastk.jit.shuffles import filled, joined, pieces, resized, scalar_type
from fastk.jit.target import TARGET
from fastk.jit.task import MAX_POINTERS, Traffic
from fastk.jit.vec import Extreme

STATE_BYTES = 32 << 10
_VECTORS_IN_CHUNK, _VECTORS_WORTH_ALIGNING = 64, 24


class _Row(NamedTuple):
    """The keys of one row."""

    emitter: Emitter
    pointers: Sequence[Word]
    columns: Word
    prefetch: Callable[[Word, int], None]

    def scan(self, x: Word, stop: Word, visit: Callable[[list[Value], Value | None, Word], None], group: int) -> None:
        """Call `visit(keys, mask of the live lanes, position of lane 0)`, at first for `group` vectors at a time."""
        vectors, pointers = self.emitter.vectors, self.pointers
        code, count = vectors.code, vectors.count
        at = code.variable(x)
        vectors.active = 0, count
        for size in dict.fromkeys((group, 1)):
            with code.repeat(lambda size=size: at + size * count <= stop):  # type: ignore[misc]
                if size == group:
                    self.prefetch(at, size * count)
                for _ in range(size):
                    keys = self.emitter.results(
                        lambda i, lane: pointers[i].load(vectors.type_of(lane), at * lane.itemsize)
                    )
                    visit(keys, None, at.get())
                    at.set(at + count)
        with code.when(at < stop):
            part = PartialVector(vectors, at.get(), stop - at, self.columns)
            vectors.active = part.first, part.first + part.count
            visit(self.emitter.results(lambda i, lane: part.load(pointers[i], lane)), part.mask, part.start)

    def folded(
        self, start: Word, stop: Word, extremes: Sequence[Extreme], lane: Lane, stash: "_Stash | None"
    ) -> list[Value]:
        """Each extreme of a chunk, in one lane."""
        vectors = self.emitter.vectors
        code, builder, type = vectors.code, vectors.builder, vectors.type_of(lane)
        # Vectors take turns at the totals, since each step waits for the one before.
        group = min(max(4 * TARGET.vector_bytes // (vectors.count * lane.itemsize), 1), 4)
        identities = [filled(type, extreme.identity(lane)) for extreme in extremes]
        totals = [[code.slot(type) for _ in range(group)] for _ in extremes]
        turns = itertools.cycle(range(group))

        def visit(keys: list[Value], mask: Value | None, x: Word) -> None:
            turn = next(turns)
            for key, extreme, slots, identity in zip(keys, extremes, totals, identities, strict=True):
                live = key if mask is None else builder.select(mask, key, identity)
                builder.store(vectors.expand(extreme.of, lane, builder.load(slots[turn]), live), slots[turn])
                if stash:
                    stash.add(live, x)

        for slots, identity in zip(totals, identities, strict=True):
            for slot in slots:
                builder.store(identity, slot)
        self.scan(start, stop, visit, group)
        results = []
        for extreme, slots in zip(extremes, totals, strict=True):
            value = joined(builder, list(map(builder.load, slots)))
            while (half := value.type.count // 2) > 0:
                lowering = TargetLowering(code, half, vectors.parameters)
                value = lowering.expand(extreme.of, lane, *pieces(builder, value, half))
            results.append(value)
        return results


class _Stash:
    """The keys of a chunk, kept so that finding a position need not compute them again."""

    def __init__(self, vectors: Lowering, lane: Lane) -> None:
        self.vectors, self.code = vectors, vectors.code
        self.size = vectors.count * lane.itemsize
        self.keys, self.starts = (
            self.code.buffer(_VECTORS_IN_CHUNK * self.size),
            self.code.buffer(8 * _VECTORS_IN_CHUNK),
        )
        self.count = self.code.variable(0)

    def add(self, keys: Value, x: Word) -> None:
        self.keys.store(keys, self.count * self.size)
        self.starts[self.count] = x
        self.count.set(self.count + 1)

    def first_match(self, key: Value) -> Word:
        """Backwards through all of them, since a mispredicted exit would cost more than a short row does."""
        code, builder, count = self.code, self.code.builder, self.vectors.count
        wanted, found = resized(builder, key, count), code.variable(0)
        with code.range(0, self.count) as step:
            at = self.count - step - 1
            matches = builder.icmp_signed("==", self.keys.load(wanted.type, at * self.size), wanted)
            bits = code.word(builder.bitcast(matches, ir.IntType(count)))
            found.set(bits.select(self.starts[at] + bits.trailing_zeros(), found))
        return found.get()


def build(
    structure: Structure, dense: Sequence[bool], count: int, extremes: Sequence[Extreme], index: Lane | None
) -> Code:
    """Folds each row of the program's results into states. Its pointers are the loads and then the states.
    Its parameters start with a word of `Traffic` flags.

    With an `index` lane, two more pointers follow: the state's index, and one whose address is the row's.
    """
    code = Code("fold", 5)
    pointers, strides, columns, rows, parameters = code.arguments
    lanes, lane = structure.pointer_lanes[: len(dense)], structure.pointer_lanes[-1]
    loads, total = len(lanes), len(lanes) + len(extremes) + (2 if index else 0)
    emitter, one = (
        Emitter(code, structure, dense, count, parameters + 8, keeps_order=True),
        TargetLowering(code, 1, parameters),
    )
    builder, single = code.builder, one.type_of(lane)
    starts = [code.variable(pointers[at]) for at in range(total)]
    row_steps = [strides[total + at] for at in range(total)]

    stash = _Stash(emitter.vectors, lane) if index else None

    def beats(new: Value, old: Value) -> Word:
        return code.word(builder.extract_element(one.expand(extremes[0].beats, lane, new, old), INT(0)))

    with code.range(0, rows):
        row = [start.get() for start in starts]
        emitter.start_row(row)
        keys, states = (
            _Row(emitter, row, columns, partial(prefetch_ahead, parameters[0] & Traffic.PREFETCHES, row, lanes, dense)),
            row[loads:],
        )
        chunk = _VECTORS_IN_CHUNK * count if index else columns
        head = (-row[0] & min(count * lanes[0].itemsize, TARGET.vector_bytes) - 1) // lanes[0].itemsize
        x, best, best_x = code.variable(0), code.slot(single), code.variable(0)
        size = code.variable(((columns >= _VECTORS_WORTH_ALIGNING * count) * head).select(head, chunk))
        builder.store(filled(single, extremes[0].identity(lane)), best)
        with code.repeat(lambda: x < columns):
            stop = (x + size).min(columns)
            if stash:
                stash.count.set(0)
            values = keys.folded(x.get(), stop, extremes, lane, stash)
            if stash:
                with code.when(beats(values[0], builder.load(best))):
                    builder.store(values[0], best)
                    best_x.set(stash.first_match(values[0]))
            else:
                for extreme, state, value in zip(extremes, states, values, strict=True):
                    state.store(one.expand(extreme.of, lane, state.load(single), value))
            x.set(stop)
            size.set(chunk)
        if index:
            new, old = builder.load(best), states[0].load(single)
            position = row[-1] + best_x * strides[total - 1]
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
    structure: Structure, dense: tuple[bool, ...], count: int, extremes: tuple[Extreme, ...], index: Lane | None
) -> int:
    return build(structure, dense, count, extremes, index).compile()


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
