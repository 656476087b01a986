"""`Program`: what one loop computes, as a `Structure` that selects code and the data that the code reads."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from fastk.core.caching import cached_property
from fastk.ir.graph import ordered
from fastk.ir.lane import INDEX, Lane
from fastk.ir.reducer import Reducer, Tally
from fastk.ir.vec import Vec

_WITH_DATA = ("parameter", "call", "lookup")


class Step(NamedTuple):
    """A `Vec` whose arguments are earlier steps.

    The attribute of a load is its pointer's index. That of a step with data is the data's index, and for a
    look-up also the table's length.
    """

    op: str
    lane: Lane
    args: tuple[int, ...]
    attribute: Any


@dataclass(frozen=True, eq=False)
class Structure:
    """All that selects code. Its pointers are one for each load, then one for each result.

    With `reducers`, each takes the next few results, and folds them into the states behind its pointers instead.
    With a `tally`, one pointer to the counters follows those of the loads.
    Equal structures are one object, which is quick to look up.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    reducers: tuple[tuple[Reducer, int], ...]
    tally: Tally | None

    def __str__(self) -> str:
        return " ".join(f"{step.op}:{step.lane}" for step in self.steps)

    @cached_property
    def pointer_lanes(self) -> list[Lane]:
        loads = [step.lane for step in self.steps if step.op == "load"]
        if self.reducers:
            return loads + [lane for reducer, lanes in self.folds for lane in reducer.state_lanes(lanes)]
        return loads + ([INDEX] if self.tally else [self.steps[result].lane for result in self.results])

    @cached_property
    def folds(self) -> list[tuple[Reducer, list[Lane]]]:
        """Each reducer, and the lanes of what an element gives it."""
        lanes = iter([self.steps[result].lane for result in self.results])
        return [(reducer, list(islice(lanes, count))) for reducer, count in self.reducers]

    @cached_property
    def load_count(self) -> int:
        return sum([step.op == "load" for step in self.steps])

    @property
    def finds_first(self) -> bool:
        """Whether it only looks for the first index of the best key. See `Reducer.best`."""
        return len(self.reducers) == 1 and self.reducers[0][0].best is not None

    @cached_property
    def are_usual(self) -> list[bool]:
        """For each pointer, whether more than a fallback needs it."""
        loads = [index not in self.fallbacks for index, step in enumerate(self.steps) if step.op == "load"]
        return loads + [True] * (len(self.pointer_lanes) - len(loads))

    @cached_property
    def fallbacks(self) -> set[int]:
        """The steps that only an `or_estimate` in doubt needs."""
        return set(range(len(self.steps))).difference(self.needed(self.results, ()))

    def needed(self, results: Sequence[int], known: Container[int]) -> list[int]:
        """The steps between the `known` ones and `results`, in order, where there is no doubt."""
        pending = [each for each in results if each not in known]
        found = set(pending)
        for index in pending:
            step = self.steps[index]
            for argument in step.args[step.op == "or_estimate" :]:
                if argument not in found and argument not in known:
                    found.add(argument)
                    pending.append(argument)
        return sorted(found)

    def behind(self, results: Sequence[int], known: Container[int]) -> list[int]:
        """Like `needed`, but with all that any doubt needs."""
        found = {each for each in results if each not in known}
        for index in range(max(found, default=-1), -1, -1):
            if index in found:
                found.update([each for each in self.steps[index].args if each not in known])
        return sorted(found)

    def inputs(self, steps: Sequence[int], known: Container[int]) -> list[int]:
        """The `known` steps that these take."""
        return sorted({each for index in steps for each in self.steps[index].args if each in known})


@cache
def _structure(steps: tuple[tuple[Any, ...], ...], *fields: Any) -> Structure:
    return Structure(tuple([Step(*step) for step in steps]), *fields)


class Program(NamedTuple):
    structure: Structure
    #: What each load reads.
    loads: tuple[Any, ...]
    #: The bytes of parameters, the places of variables, the tables of look-ups, and the scalar functions of calls.
    data: tuple[Any, ...]

    @staticmethod
    def of(
        results: Sequence[Vec], reducers: Sequence[tuple[Reducer, int]] = (), tally: Tally | None = None
    ) -> "Program":
        loads: dict[tuple[Any, Lane], int] = {}
        data: dict[object, tuple[int, Any]] = {}
        steps: dict[tuple[Any, ...], int] = {}
        places: dict[Vec, int] = {}
        for node in ordered(results):
            op, attribute = node.op, node.attribute
            if op == "load":
                attribute = loads.setdefault((attribute, node.lane), len(loads))
            elif op == "variable":
                attribute, _ = data.setdefault(attribute, (len(data), attribute))
            elif op in _WITH_DATA:
                # Parameters that happen to be equal stay apart, so that their values do not select code.
                place, _ = data.setdefault(id(node if op == "parameter" else attribute), (len(data), attribute))
                attribute = (place, len(attribute)) if op == "lookup" else place
            arguments = tuple([places[argument] for argument in node.args])
            places[node] = steps.setdefault((op, node.lane, arguments, attribute), len(steps))
        structure = _structure(tuple(steps), tuple([places[result] for result in results]), tuple(reducers), tally)
        return Program(structure, tuple([each for each, _ in loads]), tuple([each for _, each in data.values()]))
