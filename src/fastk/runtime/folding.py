"""The tasks of a reduction: for each tile of results, start a state, fold elements into it, and finish it.

Every loop here has a stride for each of the columns below.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from fastk.core.loading import backend
from fastk.jit.lane import ADDRESS, Lane
from fastk.jit.program import LOADS, Program, rewritten
from fastk.jit.task import Task, Traffic, packed_group, words
from fastk.jit.vec import Extreme, Vec
from fastk.runtime.layout import Layout, elementwise_task
from fastk.runtime.tabulation import tabulated
from fastk.window.space import Loop, Space

#: The "address" of POSITION is an element's index among those reduced. Parameters follow the results.
SOURCE, POSITION, PARTIALS, STATES, RESULTS = 0, 1, (2, 3), (4, 5), 6
# Shorter rows are reduced side by side instead, through shuffles.
_SHORTEST_FOLDED_ROW = 5
_MOST_BANDS = 4

Pass = Callable[[Space, Sequence[Space]], list[Task]]


class _Bound(NamedTuple):
    """A program, and the column and the band of each of its pointers."""

    program: Program
    columns: list[int]
    bands: list[int]


class _InBand(NamedTuple):
    """A load's operand. Rows are cut into bands that advance together, so that one pass over the state serves all."""

    column: int
    band: int


def _band_count(rows: int) -> int:
    return rows if rows <= _MOST_BANDS else _MOST_BANDS if rows >= _MOST_BANDS**2 else 1


def with_dense(loops: Iterable[Loop], sizes: Mapping[int, int]) -> list[Loop]:
    """`loops`, over which the columns in `sizes` are dense arrays of elements of those sizes."""
    result, count = [], 1
    for extent, strides, *_ in loops:
        result.append(
            Loop(extent, tuple([sizes[at] * count if at in sizes else step for at, step in enumerate(strides)]))
        )
        count *= extent
    return result


class Folding:
    def __init__(
        self,
        lanes: Sequence[Lane],
        extremes: tuple[Extreme, ...],
        index: Lane | None,
        spread_columns: Mapping[int, int],
        operands: Sequence[int],
        traffic: Traffic,
    ) -> None:
        self.lanes, self.extremes, self.index = lanes, extremes, index
        self._spread_columns, self._operands, self._traffic = spread_columns, operands, traffic
        self._states = STATES[: len(lanes)]
        self.held: list[object] = []

    def _bound(self, values: Sequence[Vec], results: Iterable[int]) -> _Bound:
        program = Program(tabulated(values))
        self.held += program.held
        loads = [at if isinstance(at, _InBand) else _InBand(self._column(at), 0) for at in program.inputs]
        pointers = [*loads, *[_InBand(at, 0) for at in results]]
        return _Bound(program, [each.column for each in pointers], [each.band for each in pointers])

    def _column(self, operand: Any) -> int:
        return operand if isinstance(operand, int) else self._spread_columns[id(operand)]

    def _in_band(self, values: Sequence[Vec], band: int) -> list[Vec]:
        def moved(node: Vec, _: object) -> Vec | None:
            if node.op in LOADS:
                return Vec("load", node.lane, (), _InBand(self._column(node.attribute), band))
            return None if node.args else node

        return rewritten(values, moved)

    def _across(self, keys: Sequence[Vec], bands: int) -> _Bound:
        """The program that folds one more element of each band into the state."""
        new = keys = [*tabulated(keys), *self._position()]
        if bands == 1:
            return self._merged(new)
        later, band = [self._in_band(keys, at) for at in range(1, bands)], Vec.constant(0, Lane("u", keys[0].lane.bits))
        for at, each in enumerate(later, 1):
            band = self.extremes[0].beats(each[0], new[0]).select(at, band)
            new = [extreme.of(a, b) for extreme, a, b in zip(self.extremes, new, each, strict=False)]
        if self.index:
            new.append(keys[1] + band.to(self.index) * (later[0][1] - keys[1]))
        return self._merged(new)

    def _loaded(self, columns: Sequence[int]) -> list[Vec]:
        return [Vec.load(at, lane) for at, lane in zip(columns, self.lanes, strict=False)]

    def _merged(self, new: Sequence[Vec]) -> _Bound:
        """The program that folds one more element into the state of each result."""
        old = self._loaded(STATES)
        if not self.index:
            return self._bound(
                [each.of(a, b) for each, a, b in zip(self.extremes, old, new, strict=True)], self._states
            )
        beats = self.extremes[0].beats
        wins = beats(new[0], old[0]) | new[0].equal(old[0]) & (new[1] < old[1])
        return self._bound([wins.select(a, b) for a, b in zip(new, old, strict=True)], self._states)

    def _position(self) -> list[Vec]:
        return [Vec.load(POSITION, ADDRESS).to(self.index)] if self.index else []

    def of(self, keys: Sequence[Vec], values: Sequence[Vec], results: Iterable[int]) -> Pass:
        """The pass that reduces `keys` and stores `values`, which are in terms of the state."""
        across = cache(partial(self._across, keys))
        along = self._bound(keys, [*self._states, *[POSITION] * bool(self.index)])
        return partial(self._tasks, across, along, self._bound(values, results))

    def in_two_stages(self, keys: Sequence[Vec], values: Sequence[Vec], result_count: int) -> tuple[Pass, Pass]:
        """A pass that leaves its states in PARTIALS, and one that goes on from those."""
        states = self._loaded(PARTIALS)
        for position in self._position():
            states[1] += position
        finish = self._bound(values, range(RESULTS, RESULTS + result_count))
        first = self.of(keys, self._loaded(STATES), PARTIALS[: len(self.lanes)])
        return first, partial(self._tasks, lambda _: self._merged(states), None, finish)

    def _tasks(
        self,
        across: Callable[[int], _Bound],
        along: _Bound | None,
        finish: _Bound,
        kept: Space,
        reduced: Sequence[Space],
    ) -> list[Task]:
        fold, count = backend("fold"), len(kept.offsets)
        capacity = fold.STATE_BYTES // sum([lane.itemsize for lane in self.lanes]) // 64 * 64
        identities = [each.identity(self.lanes[0]) for each in self.extremes] + [self.lanes[-1].max] * bool(self.index)
        start = self._bound(list(map(Vec.constant, identities, self.lanes)), self._states)
        places = [(at, 0) for at in range(count)]
        places[STATES[0]], places[STATES[1]] = (count, 0), (count, capacity * self.lanes[0].itemsize)
        sizes = {at: lane.itemsize for at, lane in zip(STATES, self.lanes, strict=False)}
        tasks, still = [], (0,) * count
        for tile, outer in _tiles(kept, capacity):
            tile = with_dense(tile, sizes)
            group = [_elementwise(start, Space(tuple(tile), still))]
            group += [self._folded(across, along, tile, box) for box in reduced]
            group.append(_elementwise(finish, Space(tuple(tile), still)))
            loops = [*outer.loops, *[Loop(1, still)] * (2 - len(outer.loops))]
            parameters = words([count]) + packed_group(group, places)
            extents, strides = [loop.extent for loop in loops], [loop.strides for loop in loops]
            tasks.append(Task(fold.tile_runner(), parameters, self._operands, outer.offsets, extents, strides))
        return tasks

    def _folded(
        self, across: Callable[[int], _Bound], along: _Bound | None, tile: Sequence[Loop], reduced: Space
    ) -> Task:
        if not self.index:  # Only the first of equal extremes depends on the direction.
            reduced = reduced.ascending(SOURCE)
        row, rest = reduced.loops[0], list(reduced.loops[1:])
        if row.extent < _SHORTEST_FOLDED_ROW and rest and rest[0].extent > max(tile[0].extent, row.extent):
            row, rest[0] = rest[0], row
        is_innermost = tile[0].extent == 1 or abs(row.strides[SOURCE]) < abs(tile[0].strides[SOURCE])
        is_long = row.extent >= _SHORTEST_FOLDED_ROW or row.extent > tile[0].extent
        # Across rows, a handful of results would leave most lanes idle.
        is_along = (is_innermost and is_long) or (tile[0].extent < _SHORTEST_FOLDED_ROW and row.extent >= 64)
        others = sorted([*rest, *tile[not is_along or not along :]], key=lambda loop: abs(loop.strides[SOURCE]))
        if along is None or not is_along:
            bands = _band_count(row.extent) if along else 1
            # The bands overlap where they do not divide the rows.
            bound, spacing = across(bands), row.extent // bands
            band = row._replace(extent=row.extent - (bands - 1) * spacing)
            box = Space((tile[0], band, *others), reduced.offsets).of_operands(bound.columns)
            places = zip(box.offsets, bound.bands, box.loops[1].strides, strict=True)
            box = box._replace(offsets=tuple([offset + at * spacing * step for offset, at, step in places]))
            return elementwise_task(bound.program, bound.columns, box, self._traffic, keeps_row=True)
        loops = [row, *[loop for loop in others if loop.extent > 1], row._replace(extent=1)]
        box = Space(tuple(loops[: max(len(loops) - 1, 2)]), reduced.offsets).of_operands(along.columns)
        program, loads = along.program, len(along.program.inputs)
        sizes, lanes = backend("emitter").pointer_sizes_and_lanes(program.structure)
        lanes = min(
            lanes, max(backend("target").TARGET.vector_bytes // min(sizes), 2)
        )  # The fold does its own unrolling.
        sizes = [*sizes[:loads], *[1] * (len(along.columns) - loads)]
        layout = Layout(box.loops[0], box.loops[1], sizes, loads, lanes, joins_rows=False, direct=loads)
        block = backend("fold").compiled(program.structure, layout.load_steps, layout.lanes, self.extremes, self.index)
        extents, strides = [loop.extent for loop in box.loops], [loop.strides for loop in box.loops]
        return Task(
            *layout.staged(block, program.parameters, self._traffic), along.columns, box.offsets, extents, strides
        )

    def explain(self, keys: Sequence[Vec], is_across: bool) -> str:
        bound = self._across(keys, _MOST_BANDS) if is_across else self._bound(keys, [])
        structure = bound.program.structure
        dense = [int(at != POSITION) for at in bound.columns[: len(bound.program.inputs)]]
        arguments = structure, dense, backend("emitter").lane_count(structure)
        code = (
            backend("block").build(*arguments)
            if is_across
            else backend("fold").build(*arguments, self.extremes, self.index)
        )
        return str(backend("engine").assembly(code.source))


def _elementwise(bound: _Bound, box: Space) -> Task:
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
