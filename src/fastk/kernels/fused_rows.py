"""A recipe with reductions as one row program. All its reductions must have the same rows."""

from collections.abc import Sequence
from typing import Any

from fastk.arithmetic.operand import Operand
from fastk.core.tensor_info import Shape
from fastk.ir.reads import Source
from fastk.kernels.reduction import Reduction, Rows
from fastk.kernels.steps import NeedsStagesError, RecipeStep, Slot
from fastk.runtime.work import Work


def _trimmed(shape: Shape) -> Shape:
    return shape[next((axis for axis, extent in enumerate(shape) if extent != 1), len(shape)) :]


def row_work(
    steps: Sequence[int | RecipeStep],
    outputs: Sequence[Slot],
    values: Sequence[Any],
    sources: Sequence[Any],
    results: Sequence[Operand],
) -> Work | None:
    """`None` if the outputs need no reduction. `values` are those of the steps, and `results` those of the outputs."""
    rows: dict[int, Rows] = {}
    #: For each value, whether the reductions that it follows from have left out their axes.
    lacks: list[set[bool]] = []
    for place, step in enumerate(steps):
        if isinstance(step, RecipeStep) and isinstance(step.operation, Reduction):
            rows[place] = step.operation.rows([values[each.place].info.shape for each in step.slots], step.options)
            lacks.append({rows[place].lacks_reduced})
        else:
            lacks.append(set() if isinstance(step, int) else set().union(*[lacks[each.place] for each in step.slots]))
    lacking = [True in lacks[each.place] for each in outputs]

    # From the outputs back, each value is needed with the reduced axes or without.
    needed = list(dict.fromkeys(zip([each.place for each in outputs], lacking, strict=True)))
    for place, is_lacking in needed:
        if lacks[place] - {is_lacking}:
            raise NeedsStagesError("it combines values that lack the reduced axes with others; use keepdims=True")
        if isinstance(step := steps[place], RecipeStep):
            wanted = dict.fromkeys((each.place, is_lacking and place not in rows) for each in step.slots)
            needed += [each for each in wanted if each not in needed]
    used = {place: rows[place] for place, _ in needed if place in rows}
    if not used:
        return None
    if len({(each.whole, each.from_end) for each in used.values()}) > 1:
        raise NeedsStagesError("its reductions differ in their axes or their operands' shapes")
    whole, axes = next(iter(used.values()))[:2]
    dropping, keeping = (Rows.of(whole, tuple(axes), keepdims) for keepdims in (False, True))
    for result, is_lacking in zip(results, lacking, strict=True):
        fitting = [dropping.shape] if is_lacking else [whole, keeping.shape]
        if _trimmed(result.info.shape) not in map(_trimmed, fitting):
            raise NeedsStagesError(f"a result of shape {result.info.shape} does not fit the rows of shape {whole}")

    tensors = [at for at, each in enumerate(sources) if isinstance(each, Operand)]
    return dropping.work(
        sources,
        results,
        lacking,
        least_extent=max([int(steps[place].operation.selects) for place in used]),  # type: ignore[union-attr]
        measured=[Source(tensors.index(at), (), each) for place, each in needed if (at := steps[place]) in tensors],
    )
