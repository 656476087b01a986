"""Cutting a row program into passes. A reduction ends one, and whatever uses its value runs in a later one.

Between passes, each row's values wait in memory as `State`s.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastk.ir.access import Access, Packed, Source, array_of
from fastk.ir.graph import ordered, rewritten, total_weight
from fastk.ir.lane import BOOL, U32, Lane
from fastk.ir.reducer import ESTIMATE_LENGTH, ExactSum, Reducer, Tally
from fastk.ir.vec import Vec

#: The weight from which storing a value and loading it twice beats computing it twice.
_WORTH_HOLDING = 40


class State(NamedTuple):
    """Memory with one value for each row. Threads that share a row each fold into a partial state of their own."""

    place: int
    lane: Lane
    identity: float = 0
    is_partial: bool = False


class Scratch(NamedTuple):
    """A tally's target: the counters of the one row that is being settled."""


class Settling(NamedTuple):
    """A pass that runs only for the rows whose `doubt` is set, and replaces their `high` and `low`."""

    exact: ExactSum
    high: State
    low: State
    doubt: State


class Pass(NamedTuple):
    """One loop. It stores `values` in `targets`, or with `reducers` or a `tally` adds them to those."""

    values: Sequence[Vec]
    targets: Sequence[State | Access | Scratch]
    reducers: Sequence[tuple[Reducer, int]] = ()
    #: Whether it visits each row once, instead of each element.
    is_per_row: bool = False
    tally: Tally | None = None
    settling: Settling | None = None


def passes_of(
    values: Sequence[Vec], targets: Sequence[Access], varies_along_row: Callable[[Any], bool]
) -> tuple[list[Pass], list[State]]:
    """The passes that store `values` in `targets`, and their states. `varies_along_row` judges a load or a target."""
    if all(node.op != "reduce" for node in ordered(values)):
        return [Pass(values, targets)], []
    of_elements = [pair for pair in zip(values, targets, strict=True) if varies_along_row(pair[1])]
    of_rows = [pair for pair in zip(values, targets, strict=True) if not varies_along_row(pair[1])]
    cut, passes = _Cut(values, [value for value, _ in of_elements], varies_along_row), list[Pass]()
    last, held = max(cut.depth.values()), cut.worth_holding(*of_elements[0]) if len(of_elements) == 1 else None
    for level in range(last + 1):
        passes += cut.reducing(level)
        if stores := [*cut.kept_after(level), *of_rows * (level == last)]:
            stored, places = zip(*stores, strict=True)
            passes.append(Pass(cut.reading_states(stored, {}), places, is_per_row=True))
        if held is not None and cut.depth[held] == level:
            passes.append(Pass(cut.reading_states([held], cut.kept), [holder := of_elements[0][1]]))
            cut.kept[held] = holder
    if of_elements:
        stored, places = zip(*of_elements, strict=True)
        passes.append(Pass(cut.reading_states(stored, cut.kept), places))
    return passes, cut.states


def _element_arguments(node: Vec) -> tuple[Vec, ...]:
    return node.args[ESTIMATE_LENGTH:] if isinstance(node.attribute, ExactSum) else node.args


class _Cut:
    """Which values belong to a row, and the states in which they wait."""

    def __init__(self, values: Sequence[Vec], stored: Sequence[Vec], varies_along_row: Callable[[Any], bool]) -> None:
        nodes, per_row = ordered(values), set[Vec]()
        #: How many reductions, one after the other, lie behind a node.
        self.depth: dict[Vec, int] = {}
        for node in nodes:
            self.depth[node] = max([self.depth[each] for each in node.args], default=0) + (node.op == "reduce")
            is_fixed = not varies_along_row(node.attribute) if node.op == "load" else per_row.issuperset(node.args)
            if is_fixed or node.op == "reduce":
                per_row.add(node)
        self._varying = [node for node in nodes if node not in per_row]
        self.states: list[State] = []
        self.folded = {node: self._states_of(node) for node in nodes if node.op == "reduce"}
        # A row's value that its elements need is computed once, in a pass over the rows, and kept in a state.
        used = [
            each for node in nodes if node not in per_row or node in self.folded for each in _element_arguments(node)
        ]
        self.kept: dict[Vec, State | Access] = {
            node: self._new_state(node.lane)
            for node in dict.fromkeys([*used, *stored])
            if node in per_row and self.depth[node] and node.op != "state" and node.lane != BOOL
        }

    def _new_state(self, lane: Lane, identity: float = 0) -> State:
        self.states.append(State(len(self.states), lane, identity))
        return self.states[-1]

    def _states_of(self, node: Vec) -> list[State]:
        lanes = node.attribute.state_lanes([each.lane for each in node.args])
        if isinstance(node.attribute, ExactSum):
            return list(map(self._new_state, (*lanes, U32)))
        return list(map(self._new_state, lanes, node.attribute.identity(lanes)))

    def _reductions(self, level: int, kind: type) -> list[Vec]:
        return [node for node in self.folded if self.depth[node] == level and isinstance(node.attribute, kind)]

    def reading_states(self, results: Sequence[Vec], ready: dict[Vec, State | Access]) -> list[Vec]:
        def load(node: Vec, _: object) -> Vec | None:
            state = self.folded[node.args[0]][node.attribute] if node.op == "state" else ready.get(node)
            return state and Vec.load(state, node.lane)

        return rewritten(results, load)

    def worth_holding(self, value: Vec, target: Access) -> Vec | None:
        """A costly value that a fold and the result both need, and that can wait in the result's own memory."""
        shared = set(ordered([value])) & set(ordered([each for node in self.folded for each in node.args]))
        for node in (each for each in reversed(self._varying) if each.lane == value.lane and each in shared):
            later = [
                each for fold in self.folded if self.depth[fold] > self.depth[node] for each in _element_arguments(fold)
            ]
            rest = ordered(self.reading_states([value, *later], self.kept | {node: target}))
            # The result may be a source too, so none may be read afterwards.
            is_enough = not any(isinstance(array_of(each.attribute), Source | Packed) for each in rest)
            is_whole = all(index.is_whole or not index.offset for index in target.indices)
            is_costly = total_weight(self.reading_states([node], self.kept)) >= _WORTH_HOLDING
            if is_enough and is_costly and is_whole:
                return node
        return None

    def reducing(self, level: int) -> list[Pass]:
        """One pass for each exact sum and each dot, and one for all other folds."""
        passes = [
            Pass(
                self.reading_states(_element_arguments(node), self.kept),
                [Scratch()],
                tally=Tally.AMOUNTS,
                settling=Settling(node.attribute, *self.folded[node]),
            )
            for node in self._reductions(level, ExactSum)
        ]
        dots = [[node] for node in self._reductions(level, Reducer) if node.args[0].op == "dot"]
        others = [node for node in self._reductions(level, Reducer) if node.args[0].op != "dot"]
        for folds in filter(None, [*dots, others]):
            elements = self.reading_states([each for node in folds for each in node.args], self.kept)
            partials = [state._replace(is_partial=True) for node in folds for state in self.folded[node]]
            passes.append(Pass(elements, partials, [(node.attribute, len(node.args)) for node in folds]))
        return passes

    def kept_after(self, level: int) -> list[tuple[Vec, State | Access]]:
        """The values of rows that later passes read, among them the estimates that the next ones settle."""
        stores = [pair for pair in self.kept.items() if self.depth[pair[0]] == level]
        for node in self._reductions(level + 1, ExactSum):
            stores += [(each.to(state.lane), state) for each, state in zip(node.args, self.folded[node], strict=False)]
        return stores


def merger_of(fold: Pass) -> Pass:
    """The pass that folds the partial states of `fold` into the whole ones."""
    partials = [each for each in fold.targets if isinstance(each, State)]
    return Pass(
        [Vec.load(state, state.lane) for state in partials],
        [state._replace(is_partial=False) for state in partials],
        [
            (Reducer(reducer.combine, reducer.identity), len(reducer.batch.row_lanes) if reducer.batch else count)
            for reducer, count in fold.reducers
        ],
    )
