"""Dask arrays: each function becomes tasks that call it on chunks. Errors come at once, results lazily."""

import pickle
from collections.abc import Sequence
from typing import Any

import dask
from dask.base import normalize_token

from fastk.core.arrays import Array
from fastk.core.data_type import Format
from fastk.core.numbers import is_value
from fastk.core.status import ValidationError
from fastk.core.tensors import as_tensor, is_packed
from fastk.interop.dask_arrays import packed
from fastk.interop.dask_arrays.chunks import described, lazy, wrapped
from fastk.interop.dask_arrays.elementwise import mapped
from fastk.interop.dask_arrays.reductions import extremes, reduced, sorted_along
from fastk.interop.dask_arrays.statistics import counted, ranges_by_chunk
from fastk.kernels.elementwise import Elementwise
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction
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
        results = reduced(operation, tensors) if reductions else mapped(operation, tensors)
    elif isinstance(operation, Reduction):
        results = extremes(operation, tensors[0], options)
    else:
        results = sorted_along(*tensors[0], options, infos)
    coded = [wrapped(codes, info.quantization or info.data_type) for codes, info in zip(results, infos, strict=True)]
    return coded[0] if len(coded) == 1 else tuple(coded)


def computed(*tensors: Any) -> list[Any]:
    return [as_tensor(each, "a result") for each in dask.compute(*tensors)]
