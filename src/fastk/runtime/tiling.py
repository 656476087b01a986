"""Running a block in its layout: what to prefetch, and the tiles in which awkward operands pass through buffers."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from fastk.core.loading import backend
from fastk.jit.program import Program
from fastk.jit.task import AHEAD_IN_CACHE, IN_CACHE, SCRATCH, Task, Traffic, words
from fastk.runtime.layout import Layout, chosen_layout, near
from fastk.runtime.operands import CACHE_LINE
from fastk.window.space import Loop, Space

#: Scratch memory in which whole rows are transposed, which keeps the other operands' runs long.
BAND_BYTES = 320 << 10
_BYTES_WORTH_BANDS, _MOST_POINTERS_IN_BAND = 768 << 10, 8
#: Of all operands together, since they have to stay in the first-level cache.
_TILE_BYTES = _PREFETCHED_BYTES = 16 << 10


def task_over(box: Space, block: int, parameters: bytes, operands: Sequence[int]) -> Task:
    """A box of one loop gets a second."""
    loops = [*box.loops, *[Loop(1, (0,) * len(box.offsets))] * (2 - len(box.loops))]
    return Task(
        block, parameters, operands, box.offsets, [loop.extent for loop in loops], [loop.strides for loop in loops]
    )


def elementwise_task(
    program: Program,
    operands: Sequence[int],
    box: Space,
    traffic: Traffic = IN_CACHE,
    *,
    keeps_row: bool = False,
    band: int | None = None,
) -> Task:
    """The task of `program` over `box`, whose strides are those of the program's pointers.

    With `keeps_row`, the first loop stays the row, and other rows may write the same results. It may use
    `BAND_BYTES` of the scratch memory, from the offset `band` on.
    """
    layout, box = chosen_layout(program.structure, box, keeps_row)
    block = backend("block").compiled(program.structure, layout.load_steps, layout.lanes)
    if band is None or not _is_large_transpose(layout) or len(operands) > _MOST_POINTERS_IN_BAND:
        return task_over(box, *laid_out(layout, block, program.parameters, traffic), operands)
    box = Space(tuple([loop._replace(strides=(*loop.strides, 0)) for loop in box.loops]), (*box.offsets, band))
    return task_over(box, *laid_out(layout, block, program.parameters, traffic, in_band=True), [*operands, SCRATCH])


def _is_large_transpose(layout: Layout) -> bool:
    return layout.columns * layout.rows * sum(layout.transposed_sizes) >= _BYTES_WORTH_BANDS


def laid_out(
    layout: Layout, block: int, parameters: bytes, traffic: Traffic, *, in_band: bool = False
) -> tuple[int, bytes]:
    """The block and parameters that run `block` in `layout`. `in_band`, it takes one more pointer, to `BAND_BYTES`."""
    furthest = traffic.ahead_if_split and _furthest_prefetch(layout, traffic)
    ahead, ahead_if_split = min(traffic.ahead, furthest), min(traffic.ahead_if_split, furthest)
    parameters = words(Traffic(ahead, ahead_if_split, traffic.streams and not layout.awkward[-1])) + parameters
    if not layout.flat and not any(layout.awkward):
        return block, parameters
    staging, movers = backend("staging"), backend("movers")
    columns, rows = tile = _tile(layout, BAND_BYTES - CACHE_LINE if in_band else staging.BUFFER_BYTES, in_band)
    pointers: list[Any] = []
    used = 0
    for at, (x, y, size) in enumerate(layout.steps):
        if not layout.awkward[at]:
            pointers.append(staging.Staged(x, y))
            continue
        sides = movers.Side(*layout.sides[at]), movers.Side(1, layout.period or None)
        mover = movers.compiled(size, *(sides if at < layout.loads else sides[::-1]), layout.period)
        repeats = at < layout.loads and y == 0 and columns >= layout.columns
        # An odd number of cache lines keeps a band's rows from evicting each other.
        pitch = (_lines(size * columns) | 1) * CACHE_LINE if in_band else size * columns
        pointers.append(staging.Staged(size, pitch, mover, used, repeats))
        used += _lines(pitch * rows) * CACHE_LINE
    ahead = ahead_if_split or AHEAD_IN_CACHE * _is_large_transpose(layout)
    record = staging.parameters(block, parameters, pointers, layout.loads, tile, layout.flat, ahead, in_band)
    return staging.compiled(), record


def _lines(size: int) -> int:
    return -(-size // CACHE_LINE)


def _furthest_prefetch(layout: Layout, traffic: Traffic) -> int:
    moving = [(abs(x) * layout.columns, abs(y), near(x, size)) for x, y, size in layout.steps[: layout.loads] if x]
    # Past the end of a short row with a long gap after it, nothing is worth fetching.
    if any(is_near and row < min(0.7 * y, 8 * traffic.ahead_if_split) for row, y, is_near in moving):
        return 0
    advancing = sum([y > 0 for _, y, _ in moving]) or len(moving)
    if advancing < len(moving) and traffic.ahead == AHEAD_IN_CACHE:  # Beside a repeated row it is a loss.
        return 0
    return _PREFETCHED_BYTES // max(advancing, 1)


def _tile(layout: Layout, room: int, in_band: bool) -> tuple[int, int]:
    """Columns and rows, whose buffers fit in `room` bytes."""
    sizes = list(compress(layout.sizes, layout.awkward)) or [1]
    capacity = (room - CACHE_LINE * len(sizes)) // sum(sizes)
    if layout.transposed_sizes:
        rows = min(max(CACHE_LINE * (1 if in_band else 2) // min(layout.transposed_sizes), 16), capacity)
        padding = 2 * CACHE_LINE * len(sizes) // sum(sizes) + 1 if in_band else 0
        return min(layout.columns, _in_vectors(capacity // rows - padding)), rows
    gaps = sum([abs(x) - size for x, _, size in layout.steps if abs(near(x, size) or 0) > 1 and not layout.flat])
    elements = _in_vectors(min(capacity, _TILE_BYTES // (layout.sizes[-1] + sum(sizes) + 2 * gaps)))
    rows = _in_vectors(max(elements // layout.columns, 1))
    return layout.columns if layout.flat else min(layout.columns, elements), rows


def _in_vectors(count: int) -> int:
    return count // 64 * 64 or count
