"""The tasks of a reduction: for each tile of results, start a state, fold elements into it, and finish it.

Every loop here has a stride for each column of `fold_programs`.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fastk.core.loading import backend
from fastk.jit.task import Task, Traffic, packed_group, words
from fastk.runtime.fold_programs import MOST_BANDS, POSITION, SOURCE, STATES, Bound, FoldPrograms
from fastk.runtime.layout import Layout
from fastk.runtime.tiling import elementwise_task, laid_out, task_over
from fastk.window.space import Loop, Space

# Shorter rows are reduced side by side instead, through shuffles.
_SHORTEST_FOLDED_ROW = 5
_MOST_AT_ONCE = 8


def with_dense(loops: Iterable[Loop], sizes: Mapping[int, int]) -> list[Loop]:
    """`loops`, over which the columns in `sizes` are dense arrays of elements of those sizes."""
    result, count = [], 1
    for extent, strides, *_ in loops:
        result.append(
            Loop(extent, tuple([sizes[at] * count if at in sizes else step for at, step in enumerate(strides)]))
        )
        count *= extent
    return result


class Folding(NamedTuple):
    """One pass. `operands` has the run's operand for each column."""

    programs: FoldPrograms
    operands: Sequence[int]
    traffic: Traffic

    def tasks(self, kept: Space, reduced: Sequence[Space]) -> list[Task]:
        row = reduced[0].loops[0]
        is_one_row = len(reduced) == 1 and reduced[0].size == row.extent and not self.programs.merges
        if not is_one_row or row.extent > min(_MOST_AT_ONCE, kept.size - 1) or _runs_along(row, kept.loops[0]):
            return self._through_states(kept, reduced)
        box = kept._replace(offsets=tuple(map(operator.add, kept.offsets, reduced[0].offsets)))
        task = self._banded(self.programs.at_once(row.extent), box, row.strides, keeps_row=False)
        return [task._replace(operands=[self.operands[at] for at in task.operands])]

    def _through_states(self, kept: Space, reduced: Sequence[Space]) -> list[Task]:
        fold, count = backend("fold"), len(kept.offsets)
        sizes = {at: lane.itemsize for at, lane in zip(STATES, self.programs.state.lanes, strict=False)}
        capacity = fold.STATE_BYTES // sum(sizes.values()) // 64 * 64
        places = [(at, 0) for at in range(count)]
        places[STATES[0]], places[STATES[1]] = (count, 0), (count, capacity * sizes[STATES[0]])
        tasks, still = [], (0,) * count
        for tile, outer in _tiles(kept, capacity):
            tile = with_dense(tile, sizes)
            group = [_elementwise(self.programs.start, Space(tuple(tile), still))]
            group += [self._folded(tile, box) for box in reduced]
            group.append(_elementwise(self.programs.finish, Space(tuple(tile), still)))
            tasks.append(
                task_over(outer, fold.tile_runner(), words([count]) + packed_group(group, places), self.operands)
            )
        return tasks

    def _folded(self, tile: Sequence[Loop], reduced: Space) -> Task:
        if not self.programs.state.index_lane:  # Only the first of equal extremes depends on the direction.
            reduced = reduced.ascending(SOURCE)
        row, rest = reduced.loops[0], list(reduced.loops[1:])
        if row.extent < _SHORTEST_FOLDED_ROW and rest and rest[0].extent > max(tile[0].extent, row.extent):
            row, rest[0] = rest[0], row
        if self.programs.merges or not _runs_along(row, tile[0]):
            return self._across(tile[0], row, _nearest_first([*rest, *tile[1:]]), reduced.offsets)
        return self._along(row, _nearest_first([*rest, *tile]), reduced.offsets)

    def _across(self, results: Loop, rows: Loop, others: Sequence[Loop], offsets: tuple[int, ...]) -> Task:
        """The bands overlap where they do not divide the rows."""
        bands = 1 if self.programs.merges else min(rows.extent, MOST_BANDS)
        apart = rows.extent // bands
        box = Space((results, rows._replace(extent=rows.extent - (bands - 1) * apart), *others), offsets)
        return self._banded(self.programs.across(bands), box, [apart * step for step in rows.strides], keeps_row=True)

    def _banded(self, bound: Bound, box: Space, spacing: Sequence[int], *, keeps_row: bool) -> Task:
        """`spacing` has each column's bytes from one band to the next."""
        offsets = [box.offsets[at] + band * spacing[at] for at, band in zip(bound.columns, bound.bands, strict=True)]
        box = box.of_operands(bound.columns)._replace(offsets=tuple(offsets))
        return elementwise_task(bound.program, bound.columns, box, self.traffic, keeps_row=keeps_row)

    def _along(self, row: Loop, others: Sequence[Loop], offsets: tuple[int, ...]) -> Task:
        (program, columns, _), (_, extremes, index) = self.programs.along, self.programs.state
        loops = [row, *([loop for loop in others if loop.extent > 1] or [row._replace(extent=1)])]
        box, loads = Space(tuple(loops), offsets).of_operands(columns), len(program.inputs)
        sizes = [lane.itemsize for lane in program.structure.pointer_lanes[:loads]] + [1] * (len(columns) - loads)
        lanes = backend("fold").lane_count(program.structure)
        layout = Layout(box.loops[0], box.loops[1], sizes, loads, lanes, joins_rows=False, direct=loads)
        block = backend("fold").compiled(program.structure, layout.load_steps, layout.lanes, extremes, index)
        return task_over(box, *laid_out(layout, block, program.parameters, self.traffic), columns)

    def explain(self, is_across: bool) -> str:
        program, columns, _ = self.programs.across(MOST_BANDS) if is_across else self.programs.along
        structure, steps = program.structure, [int(at != POSITION) for at in columns[: len(program.inputs)]]
        if is_across:
            code = backend("block").build(structure, steps, backend("emitter").lane_count(structure))
        else:
            fold = backend("fold")
            code = fold.build(structure, steps, fold.lane_count(structure), *self.programs.state[1:])
        return str(backend("engine").assembly(code.source))


def _runs_along(row: Loop, results: Loop) -> bool:
    """Whether vectors lie along a reduced row. Otherwise they lie across rows, with a lane for each result."""
    is_innermost = results.extent == 1 or abs(row.strides[SOURCE]) < abs(results.strides[SOURCE])
    is_long = row.extent >= _SHORTEST_FOLDED_ROW or row.extent > results.extent
    # Across rows, a handful of results would leave most lanes idle.
    return (is_innermost and is_long) or (results.extent < _SHORTEST_FOLDED_ROW and row.extent >= 64)


def _nearest_first(loops: Iterable[Loop]) -> list[Loop]:
    return sorted(loops, key=lambda loop: abs(loop.strides[SOURCE]))


def _elementwise(bound: Bound, box: Space) -> Task:
    return elementwise_task(bound.program, bound.columns, box.of_operands(bound.columns))


def _tiles(kept: Space, capacity: int) -> list[tuple[Sequence[Loop], Space]]:
    """Inner loops over at most `capacity` results, each with the space over which they repeat."""
    loops, depth = [loop for loop in kept.loops if loop.extent > 1] or [kept.loops[0]], 0
    while depth < len(loops) and loops[depth].extent <= capacity:
        capacity //= loops[depth].extent
        depth += 1
    if depth < len(loops) and capacity > 1:
        extent, strides, *_ = loops[depth]
        steps = tuple([step * capacity for step in strides])
        parts = Loop(capacity, strides, in_block=True), Loop(-(-extent // capacity), steps, extent % capacity)
        loops[depth : depth + 1] = parts
        depth += 1
    boxes = Space(tuple(loops), kept.offsets).boxes()
    return [(box.loops[:depth], Space(box.loops[depth:], box.offsets)) for box in boxes]
