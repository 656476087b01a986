"""The loop of a pass that stores, for operands that are in the cache and apart from its results, as those of a filter.

Such a pass has many loads and fairly short rows, so what counts is the time for each row. Nothing is aligned or
prefetched, the last vector of a row moves back to overlap the one before, and neighbours share a pointer.
"""

from collections.abc import Sequence
from typing import TypeAlias

from fastk.ir.program import Structure
from fastk.jit.codegen.code import Word
from fastk.jit.loops.rows import PartialVector, Row, RowLoop

#: For each load, an earlier one or itself, and by how many bytes it is always ahead of that.
Neighbours: TypeAlias = tuple[tuple[int, int], ...]


class NeighbourStore(RowLoop):
    def __init__(self, structure: Structure, steps: Sequence[int], count: int, neighbours: Neighbours) -> None:
        super().__init__("store", structure, steps, count, keeps_order=False)
        with self.each_row() as own:
            row = [own[at]._replace(start=own[first].start + ahead) for at, (first, ahead) in enumerate(neighbours)]
            row += own[self.loads :]
            with self.either(self.columns < count) as (short, long):
                with short:
                    part = PartialVector(self.vectors, self.constant(0), self.columns, self.columns)
                    for value, result in zip(self.results(row, part), row[self.loads :], strict=True):
                        part.store(value, result, self.constant(1))
                with long, self.range(0, self.columns, count) as x:
                    self.write_whole(row, x.min(self.columns - count))
        self.leave(0)

    def write_whole(self, row: Sequence[Row], x: Word) -> None:
        for value, result in zip(self.results(row, x), row[self.loads :], strict=True):
            result.start.store(value, x * result.lane.itemsize)
