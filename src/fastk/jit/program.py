"""`Program`: expressions as a list of steps, which selects code, and the values that the code reads."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fastk.core.caching import cached_property
from fastk.core.loading import backend
from fastk.jit.lane import U64, Lane
from fastk.jit.vec import Spread, Vec

#: Rough time of an operation on one byte of lanes, relative to an addition.
_WEIGHTS = {
    **dict.fromkeys(("constant", "parameter", "view", "load", "spread", "or_estimate"), 0),
    **dict.fromkeys(("minimum", "maximum", "saturate_to"), 3),
    "div": 8,
    "sqrt": 10,
    "lookup": 5,
    "call": 400,
}
_GATHER_WEIGHT, _INTEGER_DIVISION_WEIGHT, _SCALARIZED_WEIGHT = 100, 60, 8
LOADS = ("load", "spread")
_PLACED = frozenset((*LOADS, "parameter", "call", "lookup"))


class Step(NamedTuple):
    """A `Vec` whose arguments are earlier steps. `attribute` holds places instead of values."""

    op: str
    lane: Lane
    args: tuple[int, ...]
    attribute: Any


@dataclass(frozen=True, eq=False)
class Structure:
    """All that selects code. The block's pointers are one for each load, then one for each result.

    Equal structures are one object, which is quick to look up.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @cached_property
    def pointer_lanes(self) -> list[Lane]:
        loads = [step.lane for step in self.steps if step.op == "load"]
        return loads + [self.steps[result].lane for result in self.results]

    @cached_property
    def are_usual(self) -> list[bool]:
        """For each pointer, whether more than a fallback needs it."""
        loads = [index not in self.fallbacks for index, step in enumerate(self.steps) if step.op == "load"]
        return loads + [True] * len(self.results)

    @cached_property
    def fallbacks(self) -> dict[int, int]:
        """The steps that only an `or_estimate` in doubt needs, each with that step."""
        owners: dict[int, int | None] = dict.fromkeys(self.results)
        for index in reversed(range(len(self.steps))):
            step = self.steps[index]
            for position, argument in enumerate(step.args):
                owner = index if step.op == "or_estimate" and not position else owners[index]
                owners[argument] = owner if owners.get(argument, owner) == owner else None
        return {index: owner for index, owner in owners.items() if owner is not None}


@cache
def _structure(steps: tuple[tuple[Any, ...], ...], results: tuple[int, ...]) -> Structure:
    return Structure(tuple([Step(*step) for step in steps]), results)


def ordered(results: Iterable[Vec], *, usual: bool = False) -> list[Vec]:
    """Every node behind `results`, in the order of creation. The `usual` ones leave out the fallbacks."""
    pending = list(results)
    found = set(pending)
    for node in pending:
        for argument in node.args[1:] if usual and node.op == "or_estimate" else node.args:
            if argument not in found:
                found.add(argument)
                pending.append(argument)
    return sorted(found, key=attrgetter("serial"))


def rewritten(results: Sequence[Vec], replace: Callable[[Vec, tuple[Vec, ...]], Vec | None]) -> list[Vec]:
    """A copy of `results` in which `replace(node, its new arguments)` stands for a node, unless it is `None`."""
    new: dict[int, Vec] = {}
    for node in ordered(results):
        arguments = tuple([new[argument.serial] for argument in node.args])
        other = replace(node, arguments)
        new[node.serial] = Vec(node.op, node.lane, arguments, node.attribute) if other is None else other
    return [new[result.serial] for result in results]


def weight(node: Vec) -> float:
    """The rough time of one lane of `node`, in additions of one byte."""
    if node.op == "lookup" and len(node.attribute) > 256:
        return _GATHER_WEIGHT
    size = max(node.lane.itemsize, node.args[0].lane.itemsize if node.args else 0)
    if node.op == "div" and not node.lane.is_float:
        return _INTEGER_DIVISION_WEIGHT * size * (size if size > 8 else 1)
    scalarized = size > 8 and not node.lane.is_float
    return _WEIGHTS.get(node.op, 1) * size * (_SCALARIZED_WEIGHT if scalarized else 1)


class Program:
    """`inputs` has, for each load, an operand's index or a `Spread`. `held` must outlive every run."""

    def __init__(self, results: Sequence[Vec], nodes: Sequence[Vec] | None = None) -> None:
        """`nodes` saves ordering the results again."""
        self.inputs: list[int | Spread] = []
        self.held: list[Any] = []
        self._parameters = bytearray()
        self._tables: dict[int, Any] = {}
        steps: dict[tuple[Any, ...], int] = {}
        places: dict[Vec, int] = {}
        place_of = places.__getitem__
        for node in nodes or ordered(results):
            op, attribute = node.op, node.attribute
            if op in _PLACED:
                op, attribute = "load" if op == "spread" else op, self._place(node)
            places[node] = steps.setdefault((op, node.lane, tuple(map(place_of, node.args)), attribute), len(steps))
        self.structure = _structure(tuple(steps), tuple(map(place_of, results)))
        self.parameters = bytes(self._parameters)

    def _place(self, node: Vec) -> Any:
        op, value = node.op, node.attribute
        if op == "parameter":
            return self._append(value)
        if op in LOADS:
            self.inputs.append(value)
            return len(self.inputs) - 1
        if op == "call":
            self.held.append(value)
            return self._append(U64.pack(value.address))
        if id(value) not in self._tables:
            self._tables[id(value)] = self._place_table(value)
        return self._tables[id(value)]

    def _place_table(self, value: Any) -> tuple[int, int]:
        if backend("target").TARGET.planes_suit(len(value), value.itemsize):
            planes = np.resize(value, max(len(value), 64)).view(np.uint8).reshape(-1, value.itemsize).T
            return self._append(planes.tobytes()), len(value)
        self.held.append(np.ascontiguousarray(value if len(value) >= 4 else np.resize(value, 4)))
        return self._append(U64.pack(self.held[-1].ctypes.data)), len(value)

    def _append(self, data: bytes) -> int:
        self._parameters += data
        return len(self._parameters) - len(data)
