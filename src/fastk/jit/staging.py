"""A block that runs another on tiles, passing awkward operands through dense buffers in the cache."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from fastk.jit.code import Code, Word
from fastk.jit.engine import compiled_once
from fastk.jit.task import MAX_POINTERS, words

BUFFER_BYTES = 64 << 10


class Staged(NamedTuple):
    """One pointer as the inner block sees it. Without a `mover` it points into the operand itself."""

    x_step: int
    y_step: int
    mover: int = 0
    buffer_offset: int = 0
    #: Whether every tile would fill the buffer with the same values.
    repeats: bool = False


class _Field(IntEnum):
    """The parameters' words. Each field of `Staged` follows for all pointers, then the inner parameters."""

    BLOCK = 0
    POINTERS = 1
    LOADS = 2
    TILE_COLUMNS = 3
    TILE_ROWS = 4
    FLAT = 5
    AHEAD = 6
    HAS_SCRATCH = 7
    END = 8


def parameters(
    block: int,
    inner: bytes,
    pointers: Sequence[Staged],
    loads: int,
    tile: tuple[int, int],
    flat: bool,
    ahead: int,
    has_scratch: bool,
) -> bytes:
    """With `flat`, the inner block sees each tile as one row. With `has_scratch`, a last pointer holds the buffers."""
    fields = [value for field in zip(*pointers, strict=True) for value in field]
    return words([block, len(pointers), loads, *tile, flat, ahead, has_scratch, *fields]) + inner


@compiled_once
def compiled() -> int:
    code = Code("staged", 5)
    pointers, strides, columns, rows, record = code.arguments
    count, loads, flat = record[_Field.POINTERS], record[_Field.LOADS], record[_Field.FLAT]
    x_steps, y_steps, movers, offsets, repeats, inner_parameters = (
        record + 8 * _Field.END + count * (8 * field) for field in range(len(Staged._fields) + 1)
    )
    stack, inner, pair, pair_steps = map(code.buffer, (BUFFER_BYTES, 8 * MAX_POINTERS, 16, 32))
    has_scratch = record[_Field.HAS_SCRATCH]
    buffers, row_steps = (
        has_scratch.select(pointers[count - 1 + has_scratch] + 63 & -64, stack),
        strides + (count + has_scratch) * 8,
    )
    tile_columns, tile_rows = record[_Field.TILE_COLUMNS], record[_Field.TILE_ROWS]

    # The first tile is cut short so that the others start on a cache line of the last operand.
    last, is_row = count - 1, tile_rows.equal(1)
    step, lead = is_row.select(strides[last], row_steps[last]), code.variable(0)
    is_worth_it = is_row.select(columns > tile_columns, flat & (rows > tile_rows)) & movers[last].equal(0)
    with code.repeat(lambda: is_worth_it & (lead < 64) & (pointers[last] + lead * step & 63).not_equal(0)):
        lead.set(lead + 1)
    size = is_row.select(tile_columns, tile_rows)
    back = ((lead & 63).not_equal(0) & (lead < size)).select(lead - size, 0)

    with (
        code.range(is_row.select(0, back), rows, tile_rows) as top,
        code.range(is_row.select(back, 0), columns, tile_columns) as left,
    ):
        x, y = (left < 0).select(0, left), (top < 0).select(0, top)
        width, height = (left + tile_columns).min(columns) - x, (top + tile_rows).min(rows) - y

        def own(index: Word) -> Word:
            return pointers[index] + x * strides[index] + y * row_steps[index]

        def move(index: Word, outside: int) -> None:
            for side, start, x_step, y_step in (
                (outside, own(index), strides[index], row_steps[index]),
                (1 - outside, inner[index], x_steps[index], y_steps[index]),
            ):
                pair[side], pair_steps[side], pair_steps[2 + side] = start, x_step, y_step
            moved_rows = repeats[index].select(rows.min(tile_rows), height)
            code.call(movers[index], pair, pair_steps, width, moved_rows, record[_Field.AHEAD])

        with code.range(0, count) as index:
            inner[index] = movers[index].select(buffers + offsets[index], own(index))
            with code.when(movers[index].not_equal(0) & (index < loads) & (repeats[index] * y).equal(0)):
                move(index, 0)
        shape = flat.select(width * height, width), flat.select(1, height)
        failure = code.call(record[_Field.BLOCK], inner, x_steps, *shape, inner_parameters)
        code.leave_if(failure, failure)
        with code.range(loads, count) as index, code.when(movers[index]):
            move(index, 1)
    code.leave(0)
    return code.compile()
