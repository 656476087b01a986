"""A recipe with reductions as one row program. All its reductions must have the same rows."""

from collections.abc import Iterable, Sequence
from itertools import dropwhile
from typing import Any

from fastk.arithmetic.operand import Operand
from fastk.core.tensor_info import Shape
from fastk.ir.access import Access
from fastk.kernels.reduction import Reduction, Rows
from fastk.kernels.steps import NeedsPhasesError, RecipeStep, Slot
from fastk.runtime.work import Work


def row_work(
    steps: Sequence[int | RecipeStep],
    outputs: Sequence[Slot],
    values: Sequence[Any],
    sources: Sequence[Any],
    accesses: Sequence[Access | None],
    results: Sequence[Operand],
) -> Work | None:
    """`None` if the outputs need no reduction.

    `values` are those of the steps, `accesses` those of the `sources`, and `results` those of the outputs.
    """
    rows = {
        place: step.operation.rows([values[each.place].info.shape for each in step.slots], step.options)
        for place, step in enumerate(steps)
        if isinstance(step, RecipeStep) and isinstance(step.operation, Reduction)
    }
    lacks = _lacks_reduced(steps, rows)
    lacking = [True in lacks[each.place] for each in outputs]
    uses = _uses(steps, rows, zip([each.place for each in outputs], lacking, strict=True))
    if any(lacks[place] - {is_lacking} for place, is_lacking in uses):
        raise NeedsPhasesError("it combines values that lack the reduced axes with others; use keepdims=True")
    used = {place: rows[place] for place, _ in uses if place in rows}
    if not used:
        return None
    if len({(each.whole, each.from_end) for each in used.values()}) > 1:
        raise NeedsPhasesError("its reductions differ in their axes or their operands' shapes")
    whole, axes = next(iter(used.values()))[:2]
    dropping, keeping = (Rows.of(whole, tuple(axes), keepdims) for keepdims in (False, True))
    for result, is_lacking in zip(results, lacking, strict=True):
        fitting = [dropping.shape] if is_lacking else [whole, keeping.shape]
        if _without_leading_ones(result.info.shape) not in map(_without_leading_ones, fitting):
            raise NeedsPhasesError(f"a result of shape {result.info.shape} does not fit the rows of shape {whole}")

    read = [(accesses[at], is_lacking) for place, is_lacking in uses if isinstance(at := steps[place], int)]
    measured = [each.moved(dropping.whole_axis) if is_lacking else each for each, is_lacking in read if each]
    selects = any(steps[place].operation.selects for place in used)  # type: ignore[union-attr]
    return dropping.work(sources, results, lacking, least_extent=int(selects), measured=measured)


def _lacks_reduced(steps: Sequence[int | RecipeStep], rows: dict[int, Rows]) -> list[set[bool]]:
    """For each value, `Rows.lacks_reduced` of the nearest reductions that it follows from."""
    lacks: list[set[bool]] = []
    for place, step in enumerate(steps):
        if place in rows:
            lacks.append({rows[place].lacks_reduced})
        elif isinstance(step, int):
            lacks.append(set())
        else:
            lacks.append(set().union(*[lacks[each.place] for each in step.slots]))
    return lacks


def _uses(
    steps: Sequence[int | RecipeStep], rows: dict[int, Rows], of_outputs: Iterable[tuple[int, bool]]
) -> list[tuple[int, bool]]:
    """The place of each value that the outputs need, and whether it is needed without the reduced axes."""
    uses = list(dict.fromkeys(of_outputs))
    for place, is_lacking in uses:  # The list grows as it is walked.
        if isinstance(step := steps[place], RecipeStep):
            wanted = dict.fromkeys((each.place, is_lacking and place not in rows) for each in step.slots)
            uses += [each for each in wanted if each not in uses]
    return uses


def _without_leading_ones(shape: Shape) -> Shape:
    return tuple(dropwhile(lambda extent: extent == 1, shape))
