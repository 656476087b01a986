"""Running a pass that reads buffers, one tile of its loops at a time.

For each tile, the stages are visited twice. From the last to the first, each learns which box of its buffer is read,
and so what it reads itself. Then, from the first to the last, each fills its box. The table of sizes holds those boxes,
so each thread has its own copy.
"""

from fastk.jit.codegen.code import Code, View, Word, WordLike, routine
from fastk.jit.native.call_records import Call, Failure
from fastk.jit.native.copying import EDGE, WRAP, copy_runs, gathered, inside
from fastk.jit.native.layout_records import NO_LIMIT
from fastk.jit.native.plan_records import PassPlan
from fastk.jit.native.routes import floored, follow
from fastk.jit.native.space import Space

#: A tile that takes a part of a long loop takes a multiple of this, so that its rows are whole vectors.
_GRANULE = 64
_BYTES_ON_STACK = 16 << 10


class _Box:
    """The part of a buffer's axis that is in memory. Its words in the table start at `place`."""

    def __init__(self, table: Word, place: Word) -> None:
        self.words = table + 8 * place

    @staticmethod
    def of(table: Word, stage: View, axis: WordLike) -> "_Box":
        return _Box(table, stage.header + 2 + 3 * axis)

    stride = property(lambda self: self.words[-1])
    start = property(lambda self: self.words[0])
    stop = property(lambda self: self.words[1])

    def include(self, start: Word, stop: Word) -> None:
        self.words[0], self.words[1] = self.start.min(start), self.stop.max(stop)


class _Tile:
    def __init__(self, code: Code, call: Word, pass_: Word) -> None:
        self.code, self.call, self.pass_ = code, View(call, Call), View(pass_, PassPlan)
        self.tiling, count = self.call.plan.tiling, self.call.plan.sizes.initial.count
        self.table = code.words(count)
        code.copy(self.table, self.call.sizes, 8 * count)
        #: The loops of the piece at hand.
        self.inner = Space(code.words(self.tiling.space_words))

    def ask_for(self, route: View, space: Space) -> None:
        """Widen the box of a buffer by what a route through it reads."""
        code, table = self.code, self.table
        with code.each(route.axes) as (_, axis), code.when(axis.box):
            low, high = code.variable(table[axis.offset]), code.variable(table[axis.offset] + axis.width)
            with code.each(axis.moves) as (_, move):
                loop = space.loop(move.loop)
                first = loop.first * table[move.step]
                last = first + (loop.extent - 1) * loop.step * table[move.step]
                low.set(low + first.min(last))
                high.set(high + first.max(last))
            _Box(table, axis.box).include(low.get(), high.get())

    def enter(self, piece: View) -> None:
        """Make `inner` the loops of a piece, as far as they run for this tile."""
        inner, ranges = Space(self.inner.address, piece.cursor_count), self.table + 8 * piece.ranges
        inner.clear()
        with self.code.each(piece.loops) as (at, own):
            inner.append(ranges[2 * at + 1], 0, own.blocks).first = ranges[2 * at]

    def bound(self, stage: View, piece: View) -> None:
        """Find the iterations of a piece that fill the stage's box, and ask for what those read."""
        code, table, ranges = self.code, self.table, self.table + 8 * piece.ranges
        runs = code.variable(1)
        with code.each(piece.loops) as (at, own):
            ranges[2 * at], ranges[2 * at + 1] = 0, table[own.length]
            runs.set(runs & (table[own.length] > 0))
        with code.each(piece.spans) as (axis, span):
            first, stop = self.runs_in(_Box.of(table, stage, axis), span)
            runs.set(runs & (first < stop))
        ranges[-1] = runs
        with code.when(runs):
            with code.each(piece.spans) as (axis, span):
                first, stop = self.runs_in(box := _Box.of(table, stage, axis), span)
                box.include(*[table[span.offset] + each * table[span.step] for each in (first, stop)])
                with code.when(span.loop >= 0):
                    ranges[2 * span.loop], ranges[2 * span.loop + 1] = first, stop - first
            self.enter(piece)
            inner = Space(self.inner.address)
            with code.when(piece.gather.address):
                loop = inner.loop(piece.gather.loop)
                first, last = (gathered(at, piece.gather, table) for at in (loop.first, loop.first + loop.extent - 1))
                loop.first, loop.extent = first, last - first + 1
            with code.range(0, piece.gather.address.select(1, piece.routes.count)) as at:
                self.ask_for(piece.routes[at], inner)

    def runs_in(self, box: _Box, span: View) -> tuple[Word, Word]:
        """The first of a span's runs that meets the box, and the one after the last. A run is filled whole."""
        offset, step = self.table[span.offset], self.table[span.step].max(1)
        first, stop = self.code.variable(box.start - offset), self.code.variable(box.stop - offset)
        with self.code.when(step > 1):
            first.set(floored(first, step))
            stop.set(floored(stop + step - 1, step))
        return first.max(0), stop.min(self.table[span.length])

    def widen_for_borders(self, stage: View) -> None:
        """A box that reaches into a border needs the elements of which that is a copy."""
        with self.code.each(stage.borders) as (_, border):
            box, start = _Box.of(self.table, stage, border.axis), self.table[border.start]
            stop = start + self.table[border.length]
            before, after = start - box.start, box.stop - stop
            for beyond, is_first in (before, True), (after, False):
                with self.code.when(beyond > 0):
                    reach = border.mode.equal(EDGE).select(1, border.mode.equal(WRAP).select(stop, beyond + 1))
                    count = reach.min(stop - start)
                    box.include(*((start, start + count) if is_first else (stop - count, stop)))

    def find_boxes(self, tile: Space) -> Word:
        """Find each buffer's box and strides. Returns the bytes of them all."""
        code, table, size = self.code, self.table, self.code.variable(0)
        with code.each(self.tiling.stages) as (_, stage):
            table[stage.header - 1] = 0
            with code.range(0, stage.ndim) as axis:
                box = _Box.of(table, stage, axis)
                box.words[0], box.words[1] = NO_LIMIT // 2, -NO_LIMIT // 2
        with code.each(self.pass_.routes) as (_, route):
            self.ask_for(route, tile)
        with code.range(0, self.tiling.stages.count) as count:
            stage = self.tiling.stages[self.tiling.stages.count - 1 - count]
            first = _Box.of(table, stage, 0)
            with code.when(first.start < first.stop):
                with code.when(stage.channels):
                    _Box.of(table, stage, stage.ndim - 1).include(code.constant(0), stage.channels)
                self.widen_for_borders(stage)
                with code.each(stage.pieces) as (_, piece):
                    self.bound(stage, piece)
                stride, origin = code.variable(stage.itemsize), code.variable(size)
                with code.range(0, stage.ndim) as inward:
                    box = _Box.of(table, stage, stage.ndim - 1 - inward)
                    box.words[-1] = stride
                    origin.set(origin - box.start * stride)
                    stride.set(stride * (box.stop - box.start))
                table[stage.header], table[stage.header - 1] = origin, stride
                size.set(size + stride + 63 & -64)
        return size.get()

    def fill(self, memory: Word) -> None:
        code, table, call = self.code, self.table, self.call
        with code.each(self.tiling.stages) as (_, stage), code.when(table[stage.header - 1]):
            table[stage.header] += memory
            with code.each(stage.pieces) as (_, piece), code.when(table[piece.ranges - 1] & call.failure.equal(0)):
                self.enter(piece)
                with code.either(piece.gather.address) as (gathers, computes):
                    with gathers, code.when(call.is_rehearsal.equal(0)):
                        code.call(piece.gather.routine, piece.address, table, self.inner.address, stage.itemsize)
                    with computes:
                        with code.each(piece.routes) as (_, route):
                            follow(route, table, Space(self.inner.address))
                        code.call(self.tiling.walk, call.address, piece.pass_, self.inner.address)
            with code.each(stage.borders) as (_, border):
                self.fill_border(stage, border)

    def fill_border(self, stage: View, border: View) -> None:
        """The copies take the whole box along the other axes, so the corners are right after the last border."""
        code, table = self.code, self.table
        box, length, start = (
            _Box.of(table, stage, border.axis),
            table[border.length],
            code.variable(table[stage.header]),
        )
        with code.range(0, stage.ndim) as axis, code.when(axis.not_equal(border.axis)):
            other = _Box.of(table, stage, axis)
            start.set(start + other.start * other.stride)
        pitch = box.stride * (box.stop - box.start)
        count = table[stage.header - 1] // pitch
        offset = table[border.start]
        sides = (box.start, offset.min(box.stop)), ((offset + length).max(box.start), box.stop)
        for first, stop in sides:
            with code.range(first, stop) as at:
                source = start + (offset + inside(at - offset, length, border.mode)) * box.stride
                code.call(copy_runs(), start + at * box.stride, source, box.stride, pitch, pitch, count)


def _tile_extents(tiling: View, whole: Space, extents: Word) -> None:
    """A tile takes at least a few margins of each loop, and then as much of the inner loops as there is room for."""
    code, elements = extents.code, extents.code.variable(1)
    with code.each(tiling.loops) as (_, own):
        loop = whole.loop(own.loop)
        extents[own.loop] = loop.extent.min(own.least)
        elements.set(elements * extents[own.loop])
    with code.each(tiling.loops) as (_, own):
        length, others = whole.loop(own.loop).extent, elements // extents[own.loop]
        share = length.divided_up(length.divided_up((tiling.elements // others).max(extents[own.loop])))
        extents[own.loop] = (share > 2 * _GRANULE).select(share + _GRANULE - 1 & -_GRANULE, share).min(length)
        elements.set(others * extents[own.loop])


@routine
def walk_tiles(code: Code, call: Word, pass_: Word, address: Word) -> int:
    """`walk` for the passes of a plan that has stages. The loops of its space are never merged."""
    self, whole = _Tile(code, call, pass_), Space(address)
    with code.when(self.pass_.routes.count.equal(0)):
        code.leave(code.call(self.tiling.walk, call, pass_, address))
    tile, rows = (Space.with_room(code, whole.count, whole.cursors) for _ in range(2))
    rows.assign(whole)
    with rows.loops() as (_, loop), code.when(loop.is_reduced * self.pass_.row_length):
        loop.extent = self.pass_.row_length
    code.leave_if(rows.size().equal(0), 0)
    extents, starts, is_done = code.words(whole.count), code.words(whole.count), code.variable(0)
    _tile_extents(self.tiling, rows, extents)
    with rows.loops() as (at, _):
        starts[at] = 0
    memory, room, taken = code.variable(code.buffer(_BYTES_ON_STACK)), code.variable(_BYTES_ON_STACK), code.variable(0)
    with code.repeat(lambda: (is_done | self.call.failure).equal(0)):
        tile.assign(rows)
        with tile.loops() as (at, loop):
            tile.narrow(loop, starts[at], extents[at].min(loop.extent - starts[at]))
        with code.when((size := self.find_boxes(tile)) > room):
            code.api("PyMem_RawFree", taken)
            room.set(size + size // 8)
            taken.set(code.api("PyMem_RawMalloc", room + 64))
            memory.set(taken + 63 & -64)
            with code.when(taken.equal(0)):
                self.call.failure = Failure.MEMORY
                code.leave(0)
        self.fill(memory.get())
        with code.each(self.pass_.routes) as (_, route):
            follow(route, self.table, tile)
        with code.when(self.call.failure.equal(0)):
            code.call(self.tiling.walk, call, pass_, tile.address)
        is_done.set(1)
        with code.each(self.tiling.loops) as (_, own), code.when(is_done):
            is_done.set(starts[own.loop] + extents[own.loop] >= rows.loop(own.loop).extent)
            starts[own.loop] = is_done.select(0, starts[own.loop] + extents[own.loop])
        is_done.set(is_done | self.call.is_rehearsal)
    code.api("PyMem_RawFree", taken)
    return 0
