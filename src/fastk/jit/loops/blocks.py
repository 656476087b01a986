"""`Block`: one compiled form of a pass's loop."""

from typing import NamedTuple

from fastk.ir.program import Structure
from fastk.jit.codegen import emitter
from fastk.jit.codegen.code import Code, machine_code
from fastk.jit.loops import fold, search, store, tally


class Block(NamedTuple):
    structure: Structure
    #: Each load's step along a row, in elements: 0, 1 or 2.
    steps: tuple[int, ...]
    lane_count: int
    #: For a reduction, whether vectors lie along its rows.
    is_along: bool

    def code(self) -> Code:
        structure = self.structure
        if not structure.reducers:
            return (tally.build if structure.tally else store.build)(structure, self.steps, self.lane_count)
        loops = search if structure.finds_first else fold
        block: Code = (loops.Along if self.is_along else loops.Across)(structure, self.steps, self.lane_count)
        return block


def universal(structure: Structure, *, is_along: bool) -> Block:
    """The block for dense rows, to which buffering can bring any operands."""
    lane_count = (
        fold.lane_count_along if is_along else fold.lane_count_across if structure.reducers else emitter.lane_count
    )
    return Block(structure, (1,) * structure.load_count, lane_count(structure), is_along)


@machine_code
def compiled(block: Block) -> Code:
    return block.code()
