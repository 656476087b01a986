"""The copies that fill a buffer without computing: those of its borders, and those of a gather."""

from llvmlite import ir

from fastk.ir.access import BORDER_MODES
from fastk.ir.lane import U8
from fastk.jit.codegen.code import BYTE, Code, View, Word, routine
from fastk.jit.codegen.shuffles import picked_bytes, splat, vector_type
from fastk.jit.codegen.target import TARGET
from fastk.jit.native.plan_records import PiecePlan
from fastk.jit.native.routes import floored, follow
from fastk.jit.native.space import Space

_VECTOR = 16
EDGE, REFLECT, _, WRAP = range(len(BORDER_MODES))


def inside(index: Word, length: Word, mode: Word) -> Word:
    """The index in `range(length)` of the element that a border repeats at `index`."""
    is_reflected = mode.equal(REFLECT)
    period = mode.equal(WRAP).select(length, 2 * (length - is_reflected)).max(1)
    place = index - floored(index, period) * period
    mirrored = (place < length).select(place, period - 1 + is_reflected - place)
    return mode.equal(EDGE).select(index.max(0).min(length - 1), mirrored)


def gathered(index: Word, gather: View, table: Word) -> Word:
    """The index of the element that a gather takes for `index`."""
    return ((index * table[gather.step] + table[gather.offset]).max(0) // table[gather.block]).min(table[gather.last])


@routine
def copy_runs(code: Code, target: Word, source: Word, size: Word, pitch: Word, source_pitch: Word, count: Word) -> int:
    """Copy `count` runs of `size` bytes, each a pitch after the last. A short run is one word, or two that overlap."""

    def each_run(width: int, offsets: tuple[Word | int, ...]) -> None:
        to, start = code.variable(target), code.variable(source)
        with code.range(0, count):
            for offset in offsets:
                to.store(start.load(ir.IntType(8 * width), offset), offset) if width else code.copy(to, start, size)
            to.set(to + pitch)
            start.set(start + source_pitch)

    for width in 1, 2, 4, 8, 16:
        for is_met, offsets in (size.equal(width), (0,)), (size < 2 * width, (0, size - width)):
            with code.when(is_met):
                each_run(width, offsets)
                code.leave(0)
    each_run(0, (0,))
    return 0


def _shuffled(
    line: View, table: Word, span: tuple[Word, Word], rows: tuple[Word, Word], size: Word, runs: View, length: Word
) -> Word:
    """Gather short runs along dense rows, as many at a time as one vector of the source holds. Returns their number.

    `span` has the first index and the count, and `rows` the addresses of the source's row and of the buffer's.
    """
    code, (first, count), (source, target) = table.code, span, rows
    done, picks = code.variable(0), code.buffer(2 * _VECTOR)
    low, high = gathered(first, line, table) * size, (gathered(first + count - 1, line, table) + 1) * size
    ascending = ir.Constant(vector_type(U8, _VECTOR), list(range(_VECTOR)))
    # No vector may reach past the end of either row.
    with code.repeat(lambda: ((count - done) * size >= _VECTOR) & (high - low >= _VECTOR)):
        offset, to = code.variable(gathered(first + done, line, table) * size), code.variable(target + done * size)
        start, filled = offset.min(high - _VECTOR), code.variable(0)
        with code.repeat(lambda: (done < count) & (filled + size <= _VECTOR) & (offset + size <= start + _VECTOR)):
            moved = splat(code.builder, code.builder.trunc((offset - start).value, BYTE), _VECTOR)
            picks.store(code.builder.add(ascending, moved), filled)
            filled.set(filled + size)
            done.set(done + 1)
            offset.set(gathered(first + done, line, table) * size)
        at, mask, (source_pitch, pitch) = (
            code.variable(source + start),
            picks.load(ascending.type),
            map(runs.strides.__getitem__, (0, 1)),
        )
        with code.range(0, length):
            to.store(picked_bytes(code, at.load(ascending.type), mask))
            at.set(at + source_pitch)
            to.set(to + pitch)
    return done.get()


@routine
def gather(code: Code, address: Word, table: Word, given: Word, itemsize: Word) -> int:
    """Run a piece that gathers. Its two cursors are the source and the buffer, and its loops are innermost first."""
    piece, space = View(address, PiecePlan), Space(given)
    taken = space.loop(piece.gather.loop)
    first, count = taken.first, taken.extent
    follow(piece.routes[1], table, space)
    taken.first, taken.extent = 0, 1
    follow(piece.routes[0], table, space)
    # The inner loops that have no gaps make up a run. Of the others, the longest goes from run to run.
    size, longest = code.variable(itemsize), code.variable(piece.gather.loop)
    with space.loops() as (at, loop):
        is_joined = loop.strides[0].equal(size) & loop.strides[1].equal(size)
        size.set(is_joined.select(size * loop.extent, size))
        loop.extent = is_joined.select(1, loop.extent)
        longest.set((loop.extent > space.loop(longest).extent).select(at, longest))
    runs = space.loop(longest)
    length, runs.extent = runs.extent, 1
    with code.range(0, space.size()) as number:
        source, target, rest = map(code.variable, (space.addresses[0], space.addresses[1], number))
        with space.loops() as (_, loop), code.when(loop.extent > 1):
            source.set(source + rest % loop.extent * loop.strides[0])
            target.set(target + rest % loop.extent * loop.strides[1])
            rest.set(rest // loop.extent)
        done = code.variable(0)
        if TARGET.picks_bytes:
            with code.when((size < _VECTOR) & taken.strides[0].equal(size) & taken.strides[1].equal(size)):
                done.set(_shuffled(piece.gather, table, (first, count), (source, target), size, runs, length))
        with code.range(done, count) as at:
            start = source + gathered(first + at, piece.gather, table) * taken.strides[0]
            code.call(
                copy_runs(), target + at * taken.strides[1], start, size, runs.strides[1], runs.strides[0], length
            )
    return 0
