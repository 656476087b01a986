"""From a box of strided operands to a task: the order of its loops, its lanes, and what needs staging."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any

from fastk.core.loading import backend
from fastk.jit.program import Program, Structure
from fastk.jit.task import AHEAD_IN_CACHE, IN_CACHE, SCRATCH, Task, Traffic, words
from fastk.window.space import Loop, Space

_LONGEST_REPEATED_ROW, _LONGEST_SPREAD_ROW, _MOST_SPREAD_BYTES = 600, 48, 135
_LONGEST_FLAT_ROW, _MOST_PLANES, _LONGEST_NEAR_STEP = 16, 4, 4
_TILE_BYTES, _MOST_POINTERS_IN_BAND = 16 << 10, 8
_SMALL_BLOCK = 48
#: Scratch memory for transposing whole rows, which keeps the other operands' runs long, and the block that needs it.
BAND_BYTES, _BYTES_WORTH_BANDS = 320 << 10, 768 << 10
#: Of all sources together, since they wait in the first-level cache.
_PREFETCHED_BYTES = 16 << 10


def arranged(box: Space, sizes: Sequence[int], keeps_row: bool) -> Space:
    """`box` with two loops or more: the result ascending, and beside its row the loop that suits the others."""
    given, offsets = box.ascending(-1)
    loops = [loop for index, loop in enumerate(given) if loop.extent > 1 or (keeps_row and not index)]
    if len(loops) > 2:
        far = [at for at, size in enumerate(sizes) if abs(loops[0].strides[at]) > _LONGEST_NEAR_STEP * size]
        if far:
            second = min(loops[1:], key=lambda loop: abs(loop.strides[far[0]]) or float("inf"))
        else:
            second = max(loops[1:], key=_extent) if loops[0].extent * loops[1].extent < _SMALL_BLOCK else loops[1]
        loops.insert(1, loops.pop(loops.index(second, 1)))
    loops = loops or [Loop(1, tuple(sizes))]
    return Space((*loops, *[Loop(1, (0,) * len(sizes))] * (2 - len(loops))), offsets)


def _extent(loop: Loop) -> int:
    return loop.extent


def _near(step: int, size: int, limit: int = _LONGEST_NEAR_STEP) -> int | None:
    """`step` in elements, if it is short enough for shuffles."""
    return step // size if step % size == 0 and abs(step) <= limit * size else None


def _row_side(x: int, y: int, size: int) -> tuple[int | None, int | None]:
    near = _near(x, size)
    return near, 1 if near is None and y == size else None


def _flat_side(x: int, y: int, size: int, columns: int) -> tuple[int | None, int | None]:
    near_x, near_y = _near(x, size), _near(y, size, max(2 * columns, _LONGEST_NEAR_STEP))
    if near_y is None or (near_x is None and (columns > _MOST_PLANES or abs(near_y) > 2)):
        return None, None
    return near_x, near_y


class Layout:
    """How a block walks the two innermost loops of operands with these element sizes.

    The block itself takes rows that are dense or broadcast, and reads those at step 2. Other operands are staged,
    and short rows are `flat`: joined into long ones, by staging the operands that do not run on from row to row.
    The operands from index `direct` on are never staged. Outer loops repeat the two `planes` times.
    """

    def __init__(
        self,
        row: Loop,
        column: Loop,
        sizes: Sequence[int],
        loads: int,
        lanes: int,
        *,
        joins_rows: bool = True,
        planes: int = 1,
        direct: int | None = None,
    ) -> None:
        self.columns, self.sizes, self.loads = row.extent, sizes, loads
        self.steps = list(zip(row.strides, column.strides, sizes, strict=True))
        self.awkward = [x != size and (x != 0 or at >= loads) for at, (x, _, size) in enumerate(self.steps)]
        if direct is not None:
            self.awkward[direct:] = [False] * (len(sizes) - direct)
        spreads_column = joins_rows and self._spreads_column(column.extent, lanes)
        self.flat = spreads_column or (joins_rows and self._is_short(column.extent, lanes))
        #: The columns for which movers are compiled, or 0 for any number.
        self.period = row.extent if spreads_column or (self.flat and row.extent <= _LONGEST_FLAT_ROW) else 0
        if self.flat:
            self.awkward = self._do_not_run_on()
        self.sides = [_flat_side(*step, self.period) if self.period else _row_side(*step) for step in self.steps]
        for at, (x, _, size) in enumerate(self.steps[: 0 if self.flat else loads]):
            self.awkward[at] &= x != 2 * size
        #: The step in elements at which the block itself reads each load.
        self.load_steps = tuple(
            [1 if self.awkward[at] else x // size for at, (x, _, size) in enumerate(self.steps[:loads])]
        )
        self._transposed = [
            not self.flat and side == (None, 1) and awkward
            for side, awkward in zip(self.sides, self.awkward, strict=True)
        ]
        transposed_bytes = row.extent * column.extent * sum(compress(sizes, self._transposed))
        self.wants_band = transposed_bytes >= _BYTES_WORTH_BANDS and len(sizes) <= _MOST_POINTERS_IN_BAND
        self.lanes = lanes
        # Many short rows would leave most lanes idle. Few rows are not worth another compilation.
        if not self.flat and column.extent * planes >= 16:
            fitted = 1 << (row.extent * 2 // 3 if _has_masks() else row.extent // 2).bit_length()
            fitted = max(fitted, min(1 << (row.extent - 1).bit_length(), 64 // max(sizes)) * _has_masks())
            self.lanes = min(lanes, max(fitted, 4))

    def _do_not_run_on(self) -> list[bool]:
        return [
            (x, y) != (size, size * self.columns) and (x != 0 or y != 0 or at >= self.loads)
            for at, (x, y, size) in enumerate(self.steps)
        ]

    def _spreads_column(self, rows: int, lanes: int) -> bool:
        """Whether one narrow source with a value for each row is all that keeps many short rows apart."""
        if not _LONGEST_FLAT_ROW < self.columns <= _LONGEST_SPREAD_ROW or rows < 512 or self.columns % lanes == 0:
            return False
        size = min(self.sizes)
        is_only_one = list(compress(self.steps, self._do_not_run_on())) == [(0, size, size)]
        return is_only_one and self.columns * size <= _MOST_SPREAD_BYTES

    def _is_short(self, rows: int, lanes: int) -> bool:
        if self.columns > _LONGEST_REPEATED_ROW or rows < 64:
            return False
        if self.columns > _LONGEST_FLAT_ROW:  # Worth it only for rows that are staged once for all tiles.
            staged = [at for at, is_staged in enumerate(self._do_not_run_on()) if is_staged]
            are_repeated = all(at < self.loads and not self.steps[at][1] for at in staged)
            return are_repeated and self.columns % lanes != 0 and len(staged) <= _MOST_PLANES
        shuffled = all(_flat_side(*step, self.columns) != (None, None) for step in self.steps)
        if any(self.awkward):
            return True
        return self.columns % lanes != 0 and (shuffled or (self.columns < 4 and not _has_masks()))

    def staged(self, block: int, parameters: bytes, traffic: Traffic, in_band: bool = False) -> tuple[int, bytes]:
        """The block and parameters that run `block` in this layout. `in_band`, it takes a pointer to `BAND_BYTES`."""
        furthest = traffic.ahead_if_split and self._furthest_prefetch(traffic)
        ahead, ahead_if_split = min(traffic.ahead, furthest), min(traffic.ahead_if_split, furthest)
        parameters = words(Traffic(ahead, ahead_if_split, traffic.streams and not self.awkward[-1])) + parameters
        if not self.flat and not any(self.awkward):
            return block, parameters
        staging, movers = backend("staging"), backend("movers")
        tile = self._tile(BAND_BYTES - 64 if in_band else staging.BUFFER_BYTES, in_band)
        pointers: list[Any] = []
        used = 0
        for at, (x, y, size) in enumerate(self.steps):
            if not self.awkward[at]:
                pointers.append(staging.Staged(x, y))
                continue
            sides = movers.Side(*self.sides[at]), movers.Side(1, self.period or None)
            mover = movers.compiled(size, *(sides if at < self.loads else sides[::-1]), self.period)
            repeats = at < self.loads and y == 0 and tile[0] >= self.columns
            # An odd number of cache lines keeps a band's rows from evicting each other.
            pitch = (-(-size * tile[0] // 64) | 1) * 64 if in_band else size * tile[0]
            pointers.append(staging.Staged(size, pitch, mover, used, repeats))
            used += -(-pitch * tile[1] // 64) * 64
        ahead = ahead_if_split or AHEAD_IN_CACHE * self.wants_band
        return staging.compiled(), staging.parameters(
            block, parameters, pointers, self.loads, tile, self.flat, ahead, in_band
        )

    def _furthest_prefetch(self, traffic: Traffic) -> int:
        moving = [(abs(x) * self.columns, abs(y), _near(x, size)) for x, y, size in self.steps[: self.loads] if x]
        # Past the end of a short row with a long gap after it, nothing is worth fetching.
        if any(is_near and row < min(0.7 * y, 8 * traffic.ahead_if_split) for row, y, is_near in moving):
            return 0
        advancing = sum([y > 0 for _, y, _ in moving]) or len(moving)
        if advancing < len(moving) and traffic.ahead == AHEAD_IN_CACHE:  # Repeated rows make it a loss.
            return 0
        return _PREFETCHED_BYTES // max(advancing, 1)

    def _tile(self, room: int, in_band: bool) -> tuple[int, int]:
        sizes = list(compress(self.sizes, self.awkward)) or [1]
        capacity = (room - 64 * len(sizes)) // sum(sizes)
        if any(self._transposed):
            rows = min(max((64 if in_band else 128) // min(compress(self.sizes, self._transposed)), 16), capacity)
            columns = capacity // rows - in_band * (128 * len(sizes) // sum(sizes) + 1)
            return min(self.columns, columns // 64 * 64 or columns), rows
        gaps = sum([abs(x) - size for x, _, size in self.steps if abs(_near(x, size) or 0) > 1 and not self.flat])
        elements = min(capacity, _TILE_BYTES // (self.sizes[-1] + sum(sizes) + 2 * gaps))
        elements = elements // 64 * 64 or elements
        rows = max(elements // self.columns, 1)
        return self.columns if self.flat else min(self.columns, elements), rows // 64 * 64 or rows


def _has_masks() -> bool:
    return bool(backend("target").TARGET.has_masks)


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
    extents, strides, offsets = [loop.extent for loop in box.loops], [loop.strides for loop in box.loops], box.offsets
    in_band = False
    if band is not None and layout.wants_band:
        operands, offsets, strides, in_band = (
            [*operands, SCRATCH],
            (*offsets, band),
            [(*each, 0) for each in strides],
            True,
        )
    return Task(*layout.staged(block, program.parameters, traffic, in_band), operands, offsets, extents, strides)


@lru_cache(maxsize=256)
def chosen_layout(structure: Structure, box: Space, keeps_row: bool = False) -> tuple[Layout, Space]:
    sizes, lanes = backend("emitter").pointer_sizes_and_lanes(structure)
    box, loads = arranged(box, sizes, keeps_row), len(sizes) - len(structure.results)
    planes = math.prod(map(_extent, box.loops[2:]))
    return Layout(box.loops[0], box.loops[1], sizes, loads, lanes, joins_rows=not keeps_row, planes=planes), box
