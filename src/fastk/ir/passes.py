"""Cutting a row program into passes. A reduction ends one, and whatever uses its value runs in a later one.

Between passes, each row's values wait in memory as `State`s.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastk.ir.graph import ordered, rewritten
from fastk.ir.lane import BOOL, Lane
from fastk.ir.reads import Picks
from fastk.ir.reducer import Reducer
from fastk.ir.vec import Vec


class State(NamedTuple):
    """What a load or a store reaches: one value for each row. Threads that share a row each fold a `partial` one."""

    place: int
    lane: Lane
    identity: float = 0
    is_partial: bool = False


class Result(NamedTuple):
    """What a store reaches: a tensor among the results, or a part of it."""

    place: int
    picks: Picks = ()


class Pass(NamedTuple):
    """One loop. It stores `values` in `targets`, or with `reducers` folds them into those."""

    values: Sequence[Vec]
    targets: Sequence[State | Result]
    reducers: Sequence[tuple[Reducer, int]] = ()
    #: Whether it visits each row once, instead of each element.
    is_per_row: bool = False


def passes_of(
    values: Sequence[Vec], targets: Sequence[Result], varies_along_row: Callable[[Any], bool]
) -> tuple[list[Pass], list[State]]:
    """The passes that store `values` in `targets`, and their states. `varies_along_row` judges a load or a target."""
    nodes = ordered(values)
    if all(node.op != "reduce" for node in nodes):
        return [Pass(values, targets)], []
    depth: dict[Vec, int] = {}  # How many reductions, one after the other, lie behind a node.
    per_row: set[Vec] = set()
    for node in nodes:
        depth[node] = max([depth[each] for each in node.args], default=0) + (node.op == "reduce")
        if node.op == "reduce" or (
            not varies_along_row(node.attribute) if node.op == "load" else per_row.issuperset(node.args)
        ):
            per_row.add(node)

    states: list[State] = []

    def new_state(lane: Lane, identity: float = 0) -> State:
        states.append(State(len(states), lane, identity))
        return states[-1]

    folded: dict[Vec, list[State]] = {}
    for node in (each for each in nodes if each.op == "reduce"):
        lanes = [each.lane for each in node.args]
        folded[node] = list(map(new_state, lanes, node.attribute.identity(lanes)))

    # What elements need of a row's values is computed once, for many rows side by side, and kept.
    of_elements = [pair for pair in zip(values, targets, strict=True) if varies_along_row(pair[1])]
    used = [each for node in nodes if node not in per_row or node in folded for each in node.args]
    needed = dict.fromkeys([*used, *[value for value, _ in of_elements]])
    kept = {
        node: new_state(node.lane)
        for node in needed
        if node in per_row and depth[node] and node.op != "state" and node.lane != BOOL
    }

    def reading_states(results: Sequence[Vec], ready: dict[Vec, State]) -> list[Vec]:
        def load(node: Vec, _: object) -> Vec | None:
            state = folded[node.args[0]][node.attribute] if node.op == "state" else ready.get(node)
            return state and Vec.load(state, node.lane)

        return rewritten(results, load)

    last, passes = max(depth.values()), []
    for level in range(1, last + 1):
        reductions = [node for node in folded if depth[node] == level]
        elements = reading_states([each for node in reductions for each in node.args], kept)
        partials = [state._replace(is_partial=True) for node in reductions for state in folded[node]]
        passes.append(Pass(elements, partials, [(node.attribute, len(node.args)) for node in reductions]))
        stores: list[tuple[Vec, State | Result]] = [pair for pair in kept.items() if depth[pair[0]] == level]
        if level == last:
            stores += [pair for pair in zip(values, targets, strict=True) if not varies_along_row(pair[1])]
        if stores:
            of_rows, places = zip(*stores, strict=True)
            passes.append(Pass(reading_states(of_rows, {}), places, is_per_row=True))
    if of_elements:
        last_values, places = zip(*of_elements, strict=True)
        passes.append(Pass(reading_states(last_values, kept), places))
    return passes, states


def merger_of(fold: Pass) -> Pass:
    """The pass that folds the partial states of `fold` into the whole ones."""
    partials = [each for each in fold.targets if isinstance(each, State)]
    return Pass(
        [Vec.load(state, state.lane) for state in partials],
        [state._replace(is_partial=False) for state in partials],
        [(reducer._replace(best=None), count) for reducer, count in fold.reducers],
    )
