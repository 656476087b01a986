"""The iteration space of several strided operands, in as few loops as their layouts allow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastk.core.status import ValidationError
from fastk.window.window import Dimension, Window

# With fewer rows than this for each core, whole rows do not divide evenly among threads.
_ROWS_PER_CORE = 8
_LONG_ROW, _LARGE_PLANE = 1024, 16384


class Loop(NamedTuple):
    """One dimension: its extent, and each operand's byte stride along it.

    The two loops of a blocked axis with a short last block do not merge with others. The loop
    over blocks has `last_block`, that block's length; the loop inside a block has `in_block`.
    """

    extent: int
    strides: tuple[int, ...]
    last_block: int = 0
    in_block: bool = False

    def continues_in(self, outer: Loop) -> bool:
        """Whether `outer` steps exactly over this loop in every operand."""
        if self.last_block or self.in_block or outer.last_block or outer.in_block:
            return False
        return outer.strides == tuple([stride * self.extent for stride in self.strides])


class Space(NamedTuple):
    """Nested loops, innermost first, and the byte offset at which each operand starts."""

    loops: tuple[Loop, ...]
    offsets: tuple[int, ...]

    @classmethod
    def merged(cls, loops: Sequence[Loop], operands: int, leader: int = -1) -> Space:
        """Order `loops` by the strides of operand `leader`, and merge every run that is contiguous."""
        still = (0,) * operands
        if any(loop.extent == 0 for loop in loops):
            return cls((Loop(0, still),), still)
        result: list[Loop] = []
        moving = [loop for loop in loops if loop.extent > 1]
        for loop in sorted(moving, key=lambda loop: abs(loop.strides[leader])):
            if result and result[-1].continues_in(loop):
                result[-1] = Loop(result[-1].extent * loop.extent, result[-1].strides)
            else:
                result.append(loop)
        return cls(tuple(result) or (Loop(1, still),), still)

    @property
    def size(self) -> int:
        return math.prod([loop.extent for loop in self.loops])

    @property
    def window(self) -> Window:
        return Window.covering([loop.extent for loop in self.loops])

    def of_operands(self, operands: Sequence[int]) -> Space:
        loops = [Loop(loop.extent, tuple([loop.strides[at] for at in operands])) for loop in self.loops]
        return Space(tuple(loops), tuple([self.offsets[at] for at in operands]))

    def ascending(self, leader: int) -> Space:
        """The same box, walked so that operand `leader` never steps backwards."""
        offsets, loops = self.offsets, list(self.loops)
        for index, (extent, strides, *_) in enumerate(loops):
            if strides[leader] < 0:
                offsets = tuple([at + (extent - 1) * step for at, step in zip(offsets, strides, strict=True)])
                loops[index] = Loop(extent, tuple([-step for step in strides]))
        return Space(tuple(loops), offsets)

    def split_dimension(self, cores: int) -> int:
        """DimY, unless there is one row, or a dimension that divides into more or into longer runs."""
        extents = [loop.extent for loop in self.loops]
        if len(extents) == 1:
            return Window.DimX
        if len(extents) > 2 and extents[-1] >= _ROWS_PER_CORE * cores and extents[0] * extents[1] < _LARGE_PLANE:
            return len(extents) - 1
        if extents[Window.DimY] >= _ROWS_PER_CORE * cores:
            return Window.DimY
        outer = max(range(Window.DimY, len(extents)), key=extents.__getitem__)
        return Window.DimX if extents[outer] < _ROWS_PER_CORE * cores and extents[0] > _LONG_ROW else outer

    def check(self, window: Window) -> None:
        """Refuse a window that is malformed or reaches outside this space."""
        window.validate()
        full = self.window
        for index, (start, end, step) in enumerate(window):
            if start < 0 or end > full[index].end or not step:
                raise ValidationError(
                    f"window dimension {index} is {(start, end, step)}; it must lie within the kernel's "
                    f"{tuple(full[index])} and have a positive step"
                )
        if not self.size and window.num_iterations_total():
            raise ValidationError(f"window is {window}, but the kernel's is empty")

    def boxes(self, window: Window | None = None) -> list[Space]:
        """The non-empty rectangular spaces that together hold exactly the elements of `window`."""
        ragged = next((index for index, loop in enumerate(self.loops) if loop.last_block), None)
        if window is None and ragged is None:
            return [self] if self.size else []
        windows = [window or self.window]
        if ragged is not None:
            whole, last = windows[0], self.loops[ragged].extent - 1
            inner = next(index for index, loop in enumerate(self.loops) if loop.in_block)
            windows = [_clipped(whole, ragged, last)]
            if last in range(*whole[ragged]):
                short = _clipped(whole, inner, self.loops[ragged].last_block)
                windows.append(short.set(ragged, (last, last + 1)))
        return [self._box(part) for part in windows if part.num_iterations_total()]

    def _box(self, window: Window) -> Space:
        loops, offsets = [], self.offsets
        for index, loop in enumerate(self.loops):
            start, end, step = window[index]
            offsets = tuple([at + start * stride for at, stride in zip(offsets, loop.strides, strict=True)])
            loops.append(Loop((end - start) // step, tuple([stride * step for stride in loop.strides])))
        return Space(tuple(loops), offsets)


def _clipped(window: Window, dimension: int, limit: int) -> Window:
    start, end, step = window[dimension]
    count = len(range(start, min(end, limit), step))
    return window.copy().set(dimension, Dimension(start, start + count * step, step))
