"""`Loop`: one compiled form of a pass, which runs over the rows and columns of a box."""

from typing import NamedTuple

from fastk.ir.program import Structure
from fastk.jit.codegen import emitter
from fastk.jit.codegen.code import Code, machine_code
from fastk.jit.loops import fold, search, store, tally
from fastk.jit.loops.neighbours import Neighbours, NeighbourStore


class Loop(NamedTuple):
    structure: Structure
    #: Each load's step along a row, in elements: 0, 1 or 2.
    steps: tuple[int, ...]
    lane_count: int
    #: For a reduction, whether vectors lie along its rows.
    is_along: bool
    #: Set for a store that is a `NeighbourStore`.
    neighbours: Neighbours | None = None

    @staticmethod
    def universal(structure: Structure, *, is_along: bool) -> "Loop":
        """The loop for dense rows, to which buffering can bring any operands."""
        lane_count = (
            fold.lane_count_along if is_along else fold.lane_count_across if structure.reducers else emitter.lane_count
        )
        return Loop(structure, (1,) * structure.load_count, lane_count(structure), is_along)

    def code(self) -> Code:
        structure = self.structure
        if self.neighbours is not None:
            return NeighbourStore(structure, self.steps, self.lane_count, self.neighbours)
        if not structure.reducers:
            return (tally.build if structure.tally else store.build)(structure, self.steps, self.lane_count)
        family = search if structure.finds_first else fold
        code: Code = (family.Along if self.is_along else family.Across)(structure, self.steps, self.lane_count)
        return code


#: The address of a loop.
compiled = machine_code(Loop.code)
