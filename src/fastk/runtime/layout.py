"""How a block walks a box of strided operands: the order of its loops, its lanes, and what needs staging."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress

from fastk.core.loading import backend
from fastk.jit.program import Structure
from fastk.window.space import Loop, Space

#: Rows are joined up to these lengths: in any layout, under a column of sources, and beside a repeated row.
_LONGEST_FLAT_ROW, _LONGEST_SPREAD_ROW, _LONGEST_REPEATED_ROW = 16, 48, 600
_MOST_SPREAD_BYTES = 135
#: What shuffles still gather well: so many separate planes, or elements so far apart.
_MOST_PLANES, _LONGEST_NEAR_STEP = 4, 4
_SMALL_BLOCK = 48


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


def near(step: int, size: int, limit: int = _LONGEST_NEAR_STEP) -> int | None:
    """`step` in elements, if it is short enough for shuffles."""
    return step // size if step % size == 0 and abs(step) <= limit * size else None


def _row_side(x: int, y: int, size: int) -> tuple[int | None, int | None]:
    near_x = near(x, size)
    return near_x, 1 if near_x is None and y == size else None


def _flat_side(x: int, y: int, size: int, columns: int) -> tuple[int | None, int | None]:
    near_x, near_y = near(x, size), near(y, size, max(2 * columns, _LONGEST_NEAR_STEP))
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
        self.columns, self.rows, self.sizes, self.loads = row.extent, column.extent, sizes, loads
        self.steps = list(zip(row.strides, column.strides, sizes, strict=True))
        spreads_column = joins_rows and self._spreads_column(lanes)
        self.flat = spreads_column or (joins_rows and self._is_short(lanes))
        #: The columns for which movers are compiled, or 0 for any number.
        self.period = row.extent if spreads_column or (self.flat and row.extent <= _LONGEST_FLAT_ROW) else 0
        self.sides = [_flat_side(*step, self.period) if self.period else _row_side(*step) for step in self.steps]
        #: Which operands are staged.
        self.awkward = self._do_not_run_on() if self.flat else self._have_other_steps((0, 1, 2))
        if direct is not None:
            self.awkward[direct:] = [False] * (len(sizes) - direct)
        staged = list(zip(self.awkward, self.steps, self.sides, strict=True))
        #: The step in elements at which the block itself reads each load.
        self.load_steps = tuple([1 if is_staged else x // size for is_staged, (x, _, size), _ in staged[:loads]])
        self.transposed_sizes = [
            size for is_staged, (_, _, size), side in staged if is_staged and side == (None, 1) and not self.flat
        ]
        # Many short rows would leave most lanes idle. Few rows are not worth another compilation.
        self.lanes = lanes if self.flat or self.rows * planes < 16 else min(lanes, self._lanes_of_row())

    def _lanes_of_row(self) -> int:
        if not _has_masks():
            return max(1 << (self.columns // 2).bit_length(), 4)
        one_register = min(1 << (self.columns - 1).bit_length(), 64 // max(self.sizes))
        return max(1 << (self.columns * 2 // 3).bit_length(), one_register, 4)

    def _have_other_steps(self, of_loads: tuple[int, ...]) -> list[bool]:
        """Than these, in elements along a row, or than 1 for results."""
        return [
            all(x != step * size for step in (of_loads if at < self.loads else (1,)))
            for at, (x, _, size) in enumerate(self.steps)
        ]

    def _do_not_run_on(self) -> list[bool]:
        return [
            (x, y) != (size, size * self.columns) and (x != 0 or y != 0 or at >= self.loads)
            for at, (x, y, size) in enumerate(self.steps)
        ]

    def _spreads_column(self, lanes: int) -> bool:
        """Whether one narrow source with a value for each row is all that keeps many short rows apart."""
        if not _LONGEST_FLAT_ROW < self.columns <= _LONGEST_SPREAD_ROW or self.rows < 512 or self.columns % lanes == 0:
            return False
        size = min(self.sizes)
        is_only_one = list(compress(self.steps, self._do_not_run_on())) == [(0, size, size)]
        return is_only_one and self.columns * size <= _MOST_SPREAD_BYTES

    def _is_short(self, lanes: int) -> bool:
        if self.columns > _LONGEST_REPEATED_ROW or self.rows < 64:
            return False
        if self.columns > _LONGEST_FLAT_ROW:  # Worth it only for rows that are staged once for all tiles.
            staged = [at for at, is_staged in enumerate(self._do_not_run_on()) if is_staged]
            are_repeated = all(at < self.loads and not self.steps[at][1] for at in staged)
            return are_repeated and self.columns % lanes != 0 and len(staged) <= _MOST_PLANES
        shuffled = all(_flat_side(*step, self.columns) != (None, None) for step in self.steps)
        if any(self._have_other_steps((0, 1))):
            return True
        return self.columns % lanes != 0 and (shuffled or (self.columns < 4 and not _has_masks()))


def _has_masks() -> bool:
    return bool(backend("target").TARGET.has_masks)


@lru_cache(maxsize=256)
def chosen_layout(structure: Structure, box: Space, keeps_row: bool = False) -> tuple[Layout, Space]:
    sizes, lanes = backend("emitter").pointer_sizes_and_lanes(structure)
    box, loads = arranged(box, sizes, keeps_row), len(sizes) - len(structure.results)
    planes = math.prod(map(_extent, box.loops[2:]))
    return Layout(box.loops[0], box.loops[1], sizes, loads, lanes, joins_rows=not keeps_row, planes=planes), box
