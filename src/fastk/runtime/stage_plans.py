"""The plans of the stages that fill a work's buffers, and the size of the tiles that they run on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fastk.core.thresholds import FITTED
from fastk.ir.access import BORDER_MODES
from fastk.ir.sizes import Size, constant_of, value_of
from fastk.ir.vec import Vec
from fastk.jit.native import copying, walk
from fastk.jit.native.plan_records import (
    BorderPlan,
    GatherPlan,
    PassPlan,
    PieceLoop,
    PiecePlan,
    PieceSpan,
    StagePlan,
    TileLoop,
    Tiling,
)
from fastk.jit.native.space import words_of_space
from fastk.runtime.cursors import Cursors
from fastk.runtime.work import Piece, Stage, Work

#: Margins make up much of a tiny call, whose plan serves large ones too. So a buffer counts at most so many times.
_MOST_PER_ELEMENT = 64


def walker(loops: Sequence[Any]) -> int:
    """The routine that runs a pass over these loops."""
    return (walk.walk_blocks if any(loop.blocks for loop in loops) else walk.walk)()


class StagePlans:
    """`plan_pass` gives the plan of the one pass behind some cursors, and its values after the rewrites."""

    def __init__(self, cursors: Cursors, plan_pass: Callable[[Cursors], tuple[PassPlan, Sequence[Vec]]]) -> None:
        self._cursors, self._work, self._sizes, self._plan_pass = cursors, cursors.work, cursors.sizes, plan_pass
        #: The values of each piece, and how many of them there are for each element of the work.
        self.computed: list[tuple[Sequence[Vec], float]] = []
        self._stages = list(map(self._stage, cursors.work.stages))

    def _share(self, shape: Sequence[Size]) -> float:
        return min(math.prod(map(value_of, shape)) / max(math.prod(self._work.shape), 1), _MOST_PER_ELEMENT)

    def _stage(self, stage: Stage) -> StagePlan:
        buffer, place_of, ndim = stage.buffer, self._sizes.place_of, len(stage.buffer.shape)
        borders = [
            BorderPlan(ndim + axis, BORDER_MODES.index(mode), place_of(start), place_of(length))
            for axis, mode, start, length in reversed(stage.borders)
        ]
        pieces = list(map(self._piece, stage.pieces))
        return StagePlan(
            self._sizes.header_of(buffer),
            ndim,
            buffer.itemsize,
            constant_of(buffer.shape[-1]) * buffer.has_pixels,
            pieces,
            borders,
        )

    def _piece(self, piece: Piece) -> PiecePlan:
        sizes, shape = self._sizes, tuple(map(value_of, piece.shape))
        work = Work(self._work.sources, (), shape, piece.values, self._work.family, piece.targets)
        cursors, pass_, gather = Cursors(work, self._cursors.positions, sizes, piece.shape), None, None
        if piece.gather:
            (load,), (axis, *line) = piece.values, piece.gather
            for access in load.attribute, piece.targets[0]:
                cursors.cursor_of(access, load.lane)
            gather = GatherPlan(cursors.loops.index(axis), *map(sizes.place_of, line), copying.gather())  # type: ignore[call-arg]
        else:
            pass_, values = self._plan_pass(cursors)
            self.computed.append((values, self._share(piece.shape)))
        lengths = [sizes.place_of(piece.shape[axis]) for axis in cursors.loops]
        loops = list(map(PieceLoop, lengths, [axis.blocks for axis in cursors.axes()]))
        spans = [
            PieceSpan(-1 if axis is None else cursors.loops.index(axis), *map(sizes.place_of, others))
            for axis, *others in piece.spans
        ]
        ranges = sizes.reserved(object(), 1 + 2 * len(loops)) + 1
        return PiecePlan(loops, spans, cursors.routes(range(len(cursors))), len(cursors), pass_, gather, ranges)

    @property
    def bytes_per_element(self) -> float:
        return sum([stage.buffer.itemsize * self._share(stage.buffer.shape) for stage in self._work.stages])

    def tiling(self) -> Tiling:
        cursors, pieces = self._cursors, [piece for stage in self._stages for piece in stage.pieces]
        margins = [sum([stage.margins.get(axis, 0) for stage in self._work.stages]) for axis in cursors.loops]
        loops = [TileLoop(loop, max(FITTED.margins_per_tile * margin, 1)) for loop, margin in enumerate(margins)]
        loops.sort(key=lambda own: abs(cursors.strides.get(cursors.loops[own.loop], 0)))
        elements = int(FITTED.buffer_bytes / max(self.bytes_per_element, 1 / 16))
        words = max([words_of_space(len(piece.loops), piece.cursor_count) for piece in pieces])
        run = walker([*cursors.axes(), *[loop for piece in pieces for loop in piece.loops]])
        return Tiling(self._stages, loops, elements, run, words)
