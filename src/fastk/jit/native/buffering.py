"""Running a layout's loop on tiles, with awkward operands passed through dense buffers in the cache."""

from fastk.core.thresholds import FITTED
from fastk.jit.codegen.code import Code, View, Word, routine
from fastk.jit.native.call_records import Failure
from fastk.jit.native.layout_records import Context


def _in_lines(size: Word) -> Word:
    return size + 63 & -64


class _Tiles:
    """The tiles of one box. The inner loop sees a buffered pointer's buffer, and the others as they are."""

    def __init__(self, code: Code) -> None:
        self.code, (self.pointers, self.strides, self.columns, self.rows, self.context) = code, code.arguments
        self.layout = View(self.context, Context).layout
        self.buffering = buffering = self.layout.buffering
        self.count = buffering.pointers.count
        self.row_steps = self.strides + 8 * self.count
        self.width = self.columns.min(buffering.tile_columns)
        fitting = (buffering.tile_columns // self.width).max(1)
        self.height = buffering.tile_rows.select(buffering.tile_rows, (fitting >= 64).select(fitting & -64, fitting))
        self.inner, self.inner_strides, self.offsets = (code.words(each * self.count) for each in (1, 2, 1))

    def lay_out_buffers(self) -> Word:
        """Set the inner loop's strides and each buffer's offset. Returns the bytes of all buffers."""
        code, size = self.code, self.code.variable(0)
        with code.each(self.buffering.pointers) as (at, pointer):
            pitch = pointer.itemsize * self.width
            pitch = self.buffering.is_padded.select(_in_lines(pitch) | 64, pitch)  # An odd number of lines.
            self.inner_strides[at] = pointer.mover.select(pointer.itemsize, self.strides[at])
            self.inner_strides[self.count + at] = pointer.mover.select(pitch, self.row_steps[at])
            self.offsets[at] = size
            size.set(size + pointer.mover.select(_in_lines(pitch * self.height.min(self.rows)), 0))
        return size.get()

    def origin(self) -> tuple[Word, Word]:
        """The first tile's column and row. It may start before the box, so that the others start on a cache line."""
        code, buffering, last, is_row = self.code, self.buffering, self.count - 1, self.height.equal(1)
        step, lead = is_row.select(self.strides[last], self.row_steps[last]), code.variable(0)
        has_several = is_row.select(self.columns > self.width, buffering.joins_rows & (self.rows > self.height))
        aligns = has_several & buffering.aligns & buffering.pointers[last].mover.equal(0)
        with code.repeat(lambda: aligns & (lead < 64) & (self.pointers[last] + lead * step & 63).not_equal(0)):
            lead.set(lead + 1)
        length = is_row.select(self.width, self.height)
        start = ((lead & 63).not_equal(0) & (lead < length)).select(lead - length, 0)
        return is_row.select(start, 0), is_row.select(0, start)

    def run(self, buffers: Word, x: Word, y: Word, width: Word, height: Word) -> Word:
        """Fill the buffers for one tile, run the loop, and empty them. Returns the loop's failure."""
        code, buffering = self.code, self.buffering
        pair, pair_strides = code.buffer(16), code.buffer(32)

        def in_operand(at: Word) -> Word:
            return self.pointers[at] + x * self.strides[at] + y * self.row_steps[at]

        def move(at: Word, mover: Word, rows: Word, *, fills: bool) -> None:
            sides = [(in_operand(at), self.strides), (self.inner[at], self.inner_strides)]
            for side, (start, steps) in enumerate(sides if fills else sides[::-1]):
                pair[side], pair_strides[side], pair_strides[2 + side] = start, steps[at], steps[self.count + at]
            code.call(mover, pair, pair_strides, width, rows, buffering.ahead)

        with code.each(buffering.pointers) as (at, pointer):
            self.inner[at] = pointer.mover.select(buffers + self.offsets[at], in_operand(at))
            # A source whose rows are all the same fills its buffer once, for every tile.
            repeats = self.row_steps[at].equal(0) & self.width.equal(self.columns)
            with code.when(pointer.mover.not_equal(0) & (at < buffering.load_count) & (repeats * y).equal(0)):
                move(at, pointer.mover, repeats.select(self.rows.min(self.height), height), fills=True)
        shape = buffering.joins_rows.select(width * height, width), buffering.joins_rows.select(1, height)
        failure = code.call(self.layout.loop, self.inner, self.inner_strides, *shape, self.context)
        with code.range(buffering.load_count, failure.select(0, self.count)) as at:
            mover = buffering.pointers[at].mover
            with code.when(mover):
                move(at, mover, height, fills=False)
        return failure


@routine
def buffered(code: Code, pointers: Word, strides: Word, columns: Word, rows: Word, context: Word) -> int:
    """A loop that runs the layout's own loop on each tile."""
    tiles = _Tiles(code)
    size, (first_column, first_row) = tiles.lay_out_buffers(), tiles.origin()
    with code.memory(size, FITTED.tile_bytes + 1024) as buffers:
        code.leave_if(buffers.equal(0), Failure.MEMORY)
        with code.range(first_row, rows, tiles.height) as top, code.range(first_column, columns, tiles.width) as left:
            x, y = left.max(0), top.max(0)
            failure = tiles.run(
                buffers, x, y, (left + tiles.width).min(columns) - x, (top + tiles.height).min(rows) - y
            )
            code.leave_if(failure, failure)
    return 0
