"""Dask arrays: each function becomes tasks that call it on chunks. Errors come at once, results lazily."""

import pickle
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import normalize_token

from fastk.core.arrays import Array
from fastk.core.data_type import Format
from fastk.core.numbers import is_value
from fastk.core.status import ValidationError
from fastk.core.tensors import as_tensor, is_packed
from fastk.interop.dask_arrays import packed
from fastk.interop.dask_arrays.chunks import Lazy, described, lazy, result_of, wrapped
from fastk.interop.dask_arrays.elementwise import mapped
from fastk.interop.dask_arrays.extremes import extremes
from fastk.interop.dask_arrays.sorting import sorted_along
from fastk.interop.dask_arrays.statistics import counted, ranges_by_chunk
from fastk.interop.dask_arrays.sums import summed
from fastk.kernels.elementwise import Elementwise
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.kernels.phases import operand_of
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction, Rows
from fastk.kernels.steps import RecipeStep, Slot
from fastk.ops.sums import Sum

#: What the lower layers call, through `adapter_for` and `lazy_adapter`.
__all__ = ["apply", "as_array", "computed", "counted", "described", "packed", "ranges_by_chunk"]

# By default Dask would hash every field of a format or an operation, including compiled code.
normalize_token.register(Format, pickle.dumps)
normalize_token.register(Operation, lambda operation: normalize_token(operation.__reduce__()[1]))


def as_array(array: Any, argument: str, *, writable: bool | None = None) -> Array:
    if writable:
        raise ValidationError(f"{argument} is a Dask array, which has no memory to write to; use the returned value")
    return as_tensor(array.compute(), argument)  # type: ignore[return-value]


def apply(operation: Operation, sources: Sequence[Any], outs: Sequence[Any], options: Options) -> Any:
    """The lazy result of a function's call. Elementwise operations and sums run as recipes of one step."""
    if any(out is not None for out in outs):
        raise ValidationError("out= cannot take a lazy result; use the returned Dask array, or dask.array.store")
    if any(map(is_packed, sources)):
        return packed.on_values(operation, sources, options)
    named = zip(sources, operation.sources, strict=True)
    given = [operation.checked(each, name) if is_value(each) else lazy(each, name) for each, name in named]
    if isinstance(operation, Elementwise | Sum):
        step = RecipeStep(operation, tuple(map(Slot, range(len(sources)))), options)
        operation = Recipe((*range(len(sources)), step), (Slot(len(sources)),))
    tensors = [each for each in given if isinstance(each, tuple)]
    if isinstance(operation, Recipe):
        graph = operation.graph([each[1] if isinstance(each, tuple) else each for each in given])
        reductions = operation.long_reductions(graph)
        operation = operation.with_values(given)
    infos = operation.describe([info for _, info in tensors], outs, options).results
    if isinstance(operation, Recipe):
        results = _reduced_recipe(operation, tensors) if reductions else mapped(operation, tensors)
    elif isinstance(operation, Reduction):
        results = _extremes(operation, tensors[0], options)
    else:
        results = sorted_along(*tensors[0], options, infos)
    coded = [wrapped(codes, info.quantization or info.data_type) for codes, info in zip(results, infos, strict=True)]
    return coded[0] if len(coded) == 1 else tuple(coded)


def computed(*tensors: Any) -> list[Any]:
    return [as_tensor(each, "a result") for each in dask.compute(*tensors)]


def _reduced_recipe(recipe: Recipe, tensors: Sequence[Lazy]) -> list[Any]:
    """The codes of a recipe whose only reduction is its last step."""
    step = recipe.values[recipe.outputs[0].place]
    assert isinstance(step, RecipeStep)
    if recipe.has_views and isinstance(step.operation, Sum):  # The views of each operand are tasks of their own.
        tensors = [_stored(recipe, step, slot, tensors) for slot in step.slots]
        step = step._replace(operands=tuple(map(Slot, range(len(tensors)))))
        recipe = Recipe((*range(len(tensors)), step), (Slot(len(tensors)),))
    if isinstance(step.operation, Sum):
        return [_without_reduced_axes(*summed(recipe, tensors))]
    assert isinstance(step.operation, Reduction)
    return _extremes(step.operation, _stored(recipe, step, step.slots[0], tensors), step.options)


def _stored(recipe: Recipe, step: RecipeStep, slot: Slot, tensors: Sequence[Lazy]) -> Lazy:
    """An operand of a reducing step."""
    operand, used = operand_of(recipe, step, slot)
    tensors = [tensors[at] for at in used]
    return mapped(operand, tensors)[0], operand.describe([info for _, info in tensors], [None], Options()).results[0]


def _extremes(operation: Reduction, x: Lazy, options: Options) -> list[Any]:
    rows = operation.rows([x[1].shape], options)
    return [_without_reduced_axes(each, rows) for each in extremes(operation, *x, tuple(rows.axes))]


def _without_reduced_axes(x: Any, rows: Rows) -> Any:
    """Drop the reduced axes that a result should not keep.

    The reductions all keep them, since under `array.query-planning` one to no dimensions takes the type of a sum.
    """
    if len(rows.shape) == x.ndim:
        return x
    axes = tuple(rows.axes)
    return da.map_blocks(partial(np.squeeze, axis=axes), x, drop_axis=axes, **result_of(len(rows.shape), x.dtype))
