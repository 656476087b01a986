"""`ReductionWork`: the extremes of a tensor along some of its axes, or their first positions."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fastk.core.caching import cached_property
from fastk.core.data_type import DataType
from fastk.core.tensor_info import TensorInfo
from fastk.jit.lane import I32, I64
from fastk.jit.program import ordered
from fastk.jit.task import ORIGIN, SCRATCH, Phase, Task
from fastk.jit.vec import Extreme, Vec
from fastk.runtime.expression import Expression
from fastk.runtime.fold_programs import PARTIALS, POSITION, RESULTS, SOURCE, STATES, FoldPrograms, State
from fastk.runtime.folding import Folding, with_dense
from fastk.runtime.operands import ABSENT, cached_bytes, loops_over, with_one_blocking
from fastk.runtime.work import Work, raise_scalar_failure
from fastk.window.space import Loop, Space
from fastk.window.window import Window

# Up to so many results, threads each take a share of the reduced loops and merge their states afterwards.
_FEW_RESULTS = 8192
# So many short rows, such as the pixels of an image, are reduced side by side.
_WIDENING, _WIDEST_SHORT_ROW, _MOST_WIDENED_RESULTS = 64, 64, 256


class ReductionWork(Work):
    """The window indexes the results.

    `keys` has for each extreme the integers to compare, in terms of load 0. The state is each of `extremes`,
    or with `finds` one of them and its index, and `finish` turns it into stored results. `aligned` describes
    those with the source's dimensions.
    """

    family = "reduction"

    def __init__(
        self,
        source: TensorInfo,
        results: Sequence[TensorInfo],
        aligned: Sequence[TensorInfo],
        keys: Sequence[Vec],
        extremes: tuple[Extreme, ...],
        finds: bool,
        finish: Callable[[list[Vec]], list[Vec]],
    ) -> None:
        self.sources, self.results = (source,), tuple(results)
        reduced_shape = tuple([n if kept == 1 else 1 for n, kept in zip(source.shape, aligned[0].shape, strict=True)])
        positions = TensorInfo.checked(reduced_shape, DataType.U8)
        index = (I32 if positions.size <= I32.max else I64) if finds else None
        self._state = State(keys[0].lane, extremes, index)
        values = finish(self._state.loaded(STATES))
        spreads = [node.attribute for node in ordered([*keys, *values]) if node.op == "spread"]
        columns = {id(spread): at for at, spread in enumerate(spreads, RESULTS + len(results))}
        spreads = with_one_blocking(spreads, source.shape)
        self.constants = [spread.values for spread in spreads]
        operands: list[Any] = [source, positions if finds else ABSENT, *[ABSENT] * 4, *aligned, *spreads]
        self._operands = [0, ORIGIN, SCRATCH, SCRATCH, ORIGIN, ORIGIN, *range(1, len(operands) - RESULTS + 1)]
        self._expression = Expression(keys)
        self._traffic = self._expression.traffic(source.size, cached_bytes(source), 1, only_reads=True)
        self._keys, self._values, self._columns = keys, values, columns
        self._held: list[object] = []

        loops = loops_over(source.shape, operands)
        kept = [loop for loop in loops if loop.strides[RESULTS] or not loop.extent]
        # A loop that repeats the same elements has its first extreme in its first iteration.
        reduced = [
            loop for loop in loops if loop not in kept and any(loop.strides[at] for at in (SOURCE, *columns.values()))
        ]
        self.space = Space.merged(kept, len(operands), SOURCE)
        self._reduced = Space.merged(reduced, len(operands), SOURCE)

    @cached_property
    def cost(self) -> float:  # type: ignore[override]
        inner = self.space.loops[0] if self._is_across() else self._reduced.loops[0]
        whole = Space((inner, Loop(self.space.size * self._reduced.size // max(inner.extent, 1), ())), ())
        return self._expression.estimated_cost(
            whole, whole.size * self.sources[0].data_type.itemsize * len(self._state.lanes)
        )

    def _is_across(self) -> bool:
        kept, reduced = self.space.loops[0], self._reduced.loops[0]
        return kept.extent > 1 and abs(kept.strides[SOURCE]) < abs(reduced.strides[SOURCE])

    def _pass(self, keys: Sequence[Vec], *, finishes: bool = True) -> Folding:
        """One that does not finish leaves its states in PARTIALS."""
        values = self._values if finishes else self._state.loaded(STATES)
        results = range(RESULTS, RESULTS + len(values)) if finishes else PARTIALS[: len(values)]
        return Folding(
            FoldPrograms(self._state, keys, values, results, self._columns, self._held), self._operands, self._traffic
        )

    @cached_property
    def _whole(self) -> Folding:
        return self._pass(self._keys)

    def tasks(self, window: Window | None) -> list[Task]:
        return [task for phase in self._phases(window, 1) for group in phase for task in group]

    def phases(self, windows: Sequence[Window | None], threads: int) -> list[Phase]:
        shares_reduced = len(windows) < threads or (self._is_across() and self._reduced.size >= 256)
        if self.space.size <= _FEW_RESULTS and (shares_reduced or len(windows) == 1):
            return self._phases(None, threads)
        return [[self._directly(window) for window in windows]]

    def _directly(self, window: Window | None) -> list[Task]:
        return [task for kept in self.space.boxes(window) for task in self._whole.tasks(kept, self._reduced.boxes())]

    def _phases(self, window: Window | None, parts: int) -> list[Phase]:
        """Partial states in scratch memory, and then their merger, if that serves threads or short rows."""
        kept_boxes, reduced_boxes = self.space.boxes(window), self._reduced.boxes()
        if len(kept_boxes) != 1 or len(reduced_boxes) != 1:
            return [[self._directly(window)]]
        (kept,), (reduced,) = kept_boxes, reduced_boxes
        row, inner = kept.loops[0], reduced.loops[0]
        width, rest = _WIDENING if self._widens(kept, inner) else 1, []
        if width > 1:
            groups = Loop(inner.extent // width, tuple([step * width for step in inner.strides]))
            last = tuple([step * (inner.extent - width) for step in inner.strides])
            # An element may be seen twice, so the rows that are left over just overlap the others.
            rest = [Space((groups._replace(extent=1), *reduced.loops[1:]), last)] * bool(inner.extent % width)
            reduced = reduced._replace(loops=(groups, *reduced.loops[1:]))
        dimension = reduced.split_dimension(parts)
        parts = min(parts, reduced.loops[dimension].extent)
        if parts == width == 1:
            return [[self._directly(window)]]

        sizes = dict(zip(PARTIALS, [lane.itemsize for lane in self._state.lanes], strict=False))
        share = -(-kept.size * width // 8) * 64
        self.scratch_size = max(self.scratch_size, 2 * parts * share)
        wide = with_dense([row._replace(extent=row.extent * width), *kept.loops[1:]], sizes)

        def placed(loops: Sequence[Loop], part: int) -> Space:
            starts = {at: (2 * part + at - PARTIALS[0]) * share for at in PARTIALS}
            return Space(tuple(loops), tuple([starts.get(at, offset) for at, offset in enumerate(kept.offsets)]))

        def only(steps: dict[int, int]) -> tuple[int, ...]:
            return tuple([steps.get(at, 0) for at in range(len(kept.offsets))])

        partial, merge = self._pass(self._keys, finishes=False).tasks, self._pass(()).tasks
        shares = [reduced.boxes(reduced.window.split_window(dimension, part, parts)) for part in range(parts)]
        first = [partial(placed(wide, part), boxes + rest * (part == 0)) for part, boxes in enumerate(shares)]
        side_by_side = {at: size * row.extent for at, size in sizes.items()} | {POSITION: inner.strides[POSITION]}
        states = Loop(width, only(side_by_side)), Loop(parts, only(dict.fromkeys(PARTIALS, 2 * share)))
        second = merge(placed([wide[0]._replace(extent=row.extent), *wide[1:]], 0), [Space(states, only({}))])
        return [first, [second]]

    def _widens(self, kept: Space, inner: Loop) -> bool:
        row = kept.loops[0]
        if not 1 < row.extent <= _WIDEST_SHORT_ROW or kept.size > _MOST_WIDENED_RESULTS:
            return False
        read = SOURCE, *range(RESULTS + len(self.results), len(row.strides))
        return inner.extent >= 4 * _WIDENING and all(inner.strides[at] == row.strides[at] * row.extent for at in read)

    @property
    def held(self) -> object:
        return self._held, self.constants

    def explain(self) -> str:
        is_across = self._is_across()
        return f"{'across' if is_across else 'along'} rows\n{self._whole.explain(is_across)}"

    def raise_failure(self, failure: int) -> NoReturn:
        raise_scalar_failure(self._held, failure)
