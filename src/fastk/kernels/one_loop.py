"""Whether the steps of a recipe fit one row program, in which all reductions have the same rows."""

from collections.abc import Iterable, Sequence
from itertools import dropwhile
from typing import Any, NamedTuple

from fastk.arithmetic.operand import Operand
from fastk.core.tensor_info import Shape
from fastk.ir.access import Access
from fastk.kernels.reduction import Reduction, Rows
from fastk.kernels.steps import RecipeStep, Slot, View
from fastk.runtime.work import Work


class RowFit(NamedTuple):
    """How a recipe's values lie along the rows of its reductions."""

    steps: Sequence[int | RecipeStep]
    #: The rows of each reduction that the outputs need, by its place.
    rows: dict[int, Rows]
    #: Whether each output lacks the reduced axes.
    lacking: Sequence[bool]
    #: For each value, `Rows.lacks_reduced` of the nearest reductions that it follows from.
    lacks: Sequence[set[bool]]
    #: The place of each value that the outputs need, and whether it is needed without the reduced axes.
    uses: Sequence[tuple[int, bool]]

    @staticmethod
    def of(
        steps: Sequence[int | RecipeStep], outputs: Sequence[Slot], reductions: Iterable[Slot], shapes: Sequence[Shape]
    ) -> "RowFit":
        """`shapes` has that of each value, and `reductions` the steps that need a loop over their rows."""
        rows = {}
        for (place,) in reductions:
            step = steps[place]
            assert isinstance(step, RecipeStep) and isinstance(step.operation, Reduction)
            rows[place] = step.operation.rows([shapes[each.place] for each in step.slots], step.options)
        lacks: list[set[bool]] = []
        for place, step in enumerate(steps):
            behind = [] if isinstance(step, int) else [lacks[each.place] for each in step.slots]
            lacks.append({rows[place].lacks_reduced} if place in rows else set().union(*behind))
        lacking = [True in lacks[each.place] for each in outputs]
        uses = list(dict.fromkeys(zip([each.place for each in outputs], lacking, strict=True)))
        for place, is_lacking in uses:  # The list grows as it is walked.
            if isinstance(step := steps[place], RecipeStep):
                wanted = dict.fromkeys((each.place, is_lacking and place not in rows) for each in step.slots)
                uses += [each for each in wanted if each not in uses]
        return RowFit(steps, rows, lacking, lacks, uses)

    def _rows(self, *, keepdims: bool) -> Rows:
        whole, axes = next(iter(self.rows.values()))[:2]
        return Rows.of(whole, tuple(axes), keepdims)

    def obstacle(self, results: Sequence[Shape]) -> str | None:
        """Why results of these shapes need several row programs, or `None` if one will do."""
        steps = [(self.steps[place], self.lacks[place]) for place, _ in self.uses]
        if any(lacks and isinstance(step, RecipeStep) and isinstance(step.operation, View) for step, lacks in steps):
            return "it takes a view of a reduction"
        if any(self.lacks[place] - {is_lacking} for place, is_lacking in self.uses):
            return "it combines values that lack the reduced axes with others; use keepdims=True"
        if len({(each.whole, each.from_end) for each in self.rows.values()}) > 1:
            return "its reductions differ in their axes or their operands' shapes"
        dropping, keeping = self._rows(keepdims=False), self._rows(keepdims=True)
        for shape, is_lacking in zip(results, self.lacking, strict=True):
            fitting = [dropping.shape] if is_lacking else [dropping.whole, keeping.shape]
            if _without_leading_ones(shape) not in map(_without_leading_ones, fitting):
                return f"a result of shape {shape} does not fit the rows of shape {dropping.whole}"
        return None

    def work(self, sources: Sequence[Any], accesses: Sequence[Access | None], results: Sequence[Operand]) -> Work:
        """The one row program of a recipe without views, whose `sources` read `accesses`."""
        rows = self._rows(keepdims=False)
        read = [(accesses[at], lacks) for place, lacks in self.uses if isinstance(at := self.steps[place], int)]
        measured = [each.moved(rows.whole_axis) if lacks else each for each, lacks in read if each]
        selects = any(self.steps[place].operation.selects for place in self.rows)  # type: ignore[union-attr]
        return rows.work(sources, results, self.lacking, least_extent=int(selects), measured=measured)


def _without_leading_ones(shape: Shape) -> Shape:
    return tuple(dropwhile(lambda extent: extent == 1, shape))
