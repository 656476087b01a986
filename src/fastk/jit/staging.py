"""Running a layout's block on tiles, with awkward operands passed through dense buffers in the cache."""

from fastk.core.thresholds import FITTED
from fastk.jit.call_records import Failure
from fastk.jit.code import Code, View, Word, item, routine
from fastk.jit.layout_records import Context, Layout, Staged, Staging


def _in_lines(size: Word) -> Word:
    return size + 63 & -64


@routine
def staged(code: Code, pointers: Word, strides: Word, columns: Word, rows: Word, context: Word) -> Word:
    layout = View(View(context, Context).layout, Layout)
    staging = View(layout.staging, Staging)
    count, joins_rows = staging.pointers[0], staging.joins_rows
    row_steps, failure = strides + 8 * count, code.variable(0)
    tile_columns = columns.min(staging.tile_columns)
    fitting = (staging.tile_columns // tile_columns).max(1)
    tile_rows = staging.tile_rows.select(staging.tile_rows, (fitting >= 64).select(fitting & -64, fitting))

    # What the inner block sees of each pointer.
    inner, inner_strides, offsets, size = code.words(count), code.words(2 * count), code.words(count), code.variable(0)
    with code.each(staging.pointers, Staged) as (at, pointer):
        pitch = pointer.itemsize * tile_columns
        pitch = staging.is_padded.select(_in_lines(pitch) | 64, pitch)
        inner_strides[at] = pointer.mover.select(pointer.itemsize, strides[at])
        inner_strides[count + at], offsets[at] = pointer.mover.select(pitch, row_steps[at]), size
        size.set(size + pointer.mover.select(_in_lines(pitch * tile_rows.min(rows)), 0))

    # The first tile is cut short so that the others start on a cache line of the last operand.
    last, is_row = count - 1, tile_rows.equal(1)
    step, lead = is_row.select(strides[last], row_steps[last]), code.variable(0)
    is_worth_it = is_row.select(columns > tile_columns, joins_rows & (rows > tile_rows))
    is_worth_it &= staging.aligns & item(staging.pointers, Staged, last).mover.equal(0)
    with code.repeat(lambda: is_worth_it & (lead < 64) & (pointers[last] + lead * step & 63).not_equal(0)):
        lead.set(lead + 1)
    length = is_row.select(tile_columns, tile_rows)
    back = ((lead & 63).not_equal(0) & (lead < length)).select(lead - length, 0)

    pair, pair_strides = code.buffer(16), code.buffer(32)
    with code.memory(size, FITTED.tile_bytes + 1024) as buffers:
        code.leave_if(buffers.equal(0), Failure.MEMORY)
        with (
            code.range(is_row.select(0, back), rows, tile_rows) as top,
            code.range(is_row.select(back, 0), columns, tile_columns) as left,
            code.when(failure.equal(0)),
        ):
            x, y = left.max(0), top.max(0)
            width, height = (left + tile_columns).min(columns) - x, (top + tile_rows).min(rows) - y

            def own(at: Word) -> Word:
                return pointers[at] + x * strides[at] + y * row_steps[at]

            def move(at: Word, mover: Word, outside: int, rows: Word) -> None:
                for side, start, steps in (outside, own(at), strides), (1 - outside, inner[at], inner_strides):
                    pair[side], pair_strides[side], pair_strides[2 + side] = start, steps[at], steps[count + at]
                code.call(mover, pair, pair_strides, width, rows, staging.ahead)

            with code.each(staging.pointers, Staged) as (at, pointer):
                inner[at] = pointer.mover.select(buffers + offsets[at], own(at))
                # A source whose rows are all the same fills its buffer once, for every tile.
                repeats = row_steps[at].equal(0) & tile_columns.equal(columns)
                with code.when(pointer.mover.not_equal(0) & (at < staging.load_count) & (repeats * y).equal(0)):
                    move(at, pointer.mover, 0, repeats.select(rows.min(tile_rows), height))
            shape = joins_rows.select(width * height, width), joins_rows.select(1, height)
            failure.set(code.call(layout.block, inner, inner_strides, *shape, context))
            with code.range(staging.load_count, count * failure.equal(0)) as at:
                mover = item(staging.pointers, Staged, at).mover
                with code.when(mover):
                    move(at, mover, 1, height)
    return failure
