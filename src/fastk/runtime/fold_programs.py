"""The programs of one pass of a reduction: to start a state, to fold elements into it, and to finish it.

Their loads and results are the columns below.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fastk.core.caching import cached_property
from fastk.jit.lane import ADDRESS, Lane
from fastk.jit.program import LOADS, Program, rewritten
from fastk.jit.vec import Extreme, Vec
from fastk.runtime.tabulation import tabulated

#: The "address" of POSITION is an element's index among those reduced. Parameters follow the results.
SOURCE, POSITION, PARTIALS, STATES, RESULTS = 0, 1, (2, 3), (4, 5), 6
#: Rows are cut into bands that advance together, so that one visit to the state serves a row of each.
MOST_BANDS = 4


class State(NamedTuple):
    """What each result remembers: each of `extremes`, or one of them and its index."""

    key: Lane
    extremes: tuple[Extreme, ...]
    index_lane: Lane | None

    @property
    def lanes(self) -> list[Lane]:
        return [self.key, self.index_lane] if self.index_lane else [self.key] * len(self.extremes)

    def loaded(self, columns: Sequence[int]) -> list[Vec]:
        return list(map(Vec.load, columns, self.lanes))

    def position(self) -> list[Vec]:
        return [Vec.load(POSITION, ADDRESS).to(self.index_lane)] if self.index_lane else []


class Bound(NamedTuple):
    """A program, and the column and the band of each of its pointers."""

    program: Program
    columns: list[int]
    bands: list[int]


class _InBand(NamedTuple):
    column: int
    band: int


class FoldPrograms:
    """Those that reduce `keys`, and store in `results` the `values`, which are in terms of the state.

    Without `keys`, they merge the states in PARTIALS. `held` gathers what they point to.
    """

    def __init__(
        self,
        state: State,
        keys: Sequence[Vec],
        values: Sequence[Vec],
        results: Sequence[int],
        spread_columns: Mapping[int, int],
        held: list[object],
    ) -> None:
        self.state, self.merges = state, not keys
        self._keys, self._values, self._results = tabulated(keys), values, results
        self._spread_columns, self._held, self._states = spread_columns, held, STATES[: len(state.lanes)]
        self._across: dict[int, Bound] = {}

    @cached_property
    def start(self) -> Bound:
        key, extremes, index = self.state
        identities = [each.identity(key) for each in extremes] + ([index.max] if index else [])
        return self._bound(list(map(Vec.constant, identities, self.state.lanes)), self._states)

    @cached_property
    def finish(self) -> Bound:
        return self._bound(self._values, self._results)

    @cached_property
    def along(self) -> Bound:
        """The keys, for the loop that folds whole rows."""
        return self._bound(self._keys, [*self._states, *[POSITION] * bool(self.state.index_lane)])

    def across(self, bands: int) -> Bound:
        """Folds one more element of each band into the state of each result."""
        if bands not in self._across:
            old, new, extremes = self.state.loaded(STATES), self._of_bands(bands), self.state.extremes
            if self.state.index_lane:
                wins = extremes[0].beats(new[0], old[0]) | new[0].equal(old[0]) & (new[1] < old[1])
                merged = list(map(wins.select, new, old))
            else:
                merged = [each.of(a, b) for each, a, b in zip(extremes, old, new, strict=True)]
            self._across[bands] = self._bound(merged, self._states)
        return self._across[bands]

    def at_once(self, rows: int) -> Bound:
        """For so few rows that each is a band, which needs no state in memory."""
        states = dict(zip(STATES, self._of_bands(rows), strict=False))
        values = rewritten(self._values, lambda node, _: states[node.attribute] if node.op == "load" else None)
        return self._bound(values, self._results)

    def _of_bands(self, bands: int) -> list[Vec]:
        """The state after one element of each band."""
        key, extremes, index = self.state
        if self.merges:
            partial = self.state.loaded(PARTIALS)
            return [partial[0], partial[1] + self.state.position()[0]] if index else partial
        new = first = [*self._keys, *self.state.position()]
        later, band = [self._in_band(first, at) for at in range(1, bands)], Vec.constant(0, Lane("u", key.bits))
        for at, each in enumerate(later, 1):
            band = extremes[0].beats(each[0], new[0]).select(at, band)
            new = [extreme.of(a, b) for extreme, a, b in zip(extremes, new, each, strict=False)]
        return [*new, first[1] + band.to(index) * (later[0][1] - first[1])] if index and later else new

    def _in_band(self, values: Sequence[Vec], band: int) -> list[Vec]:
        def moved(node: Vec, _: object) -> Vec | None:
            if node.op in LOADS:
                return Vec("load", node.lane, (), _InBand(self._column(node.attribute), band))
            return None if node.args else node

        return rewritten(values, moved)

    def _column(self, operand: Any) -> int:
        return operand if isinstance(operand, int) else self._spread_columns[id(operand)]

    def _bound(self, values: Sequence[Vec], results: Iterable[int]) -> Bound:
        program = Program(tabulated(values))
        self._held += program.held
        loads = [at if isinstance(at, _InBand) else _InBand(self._column(at), 0) for at in program.inputs]
        pointers = [*loads, *[_InBand(at, 0) for at in results]]
        return Bound(program, [each.column for each in pointers], [each.band for each in pointers])
