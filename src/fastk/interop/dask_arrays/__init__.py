"""Dask arrays: each function becomes tasks that call it on chunks. Errors come at once, results lazily."""

import pickle
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.tokenize import normalize_token

from fastk.arithmetic.conventions import TORCH_VECTOR
from fastk.core import quantized_views
from fastk.core.arrays import Array, is_lazy
from fastk.core.data_type import DataType, Format, element_type
from fastk.core.numbers import is_value
from fastk.core.operators import FUNCTIONS
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import CodedTensor, CustomTensor, QTensor, as_tensor, codes_of
from fastk.interop.dask_arrays.chunks import Lazy, described, lazy, wrapped
from fastk.interop.dask_arrays.elementwise import mapped
from fastk.interop.dask_arrays.extremes import extremes
from fastk.interop.dask_arrays.sorting import sorted_along
from fastk.interop.dask_arrays.statistics import counted, ranges_by_chunk
from fastk.interop.dask_arrays.sums import summed
from fastk.ir.passes import Result
from fastk.kernels.channels import Split, has_channels, key_of
from fastk.kernels.elementwise import Elementwise
from fastk.kernels.operation import Operation
from fastk.kernels.options import Options
from fastk.kernels.order import checked_axes, parameters_vary
from fastk.kernels.recipe import Recipe
from fastk.kernels.reduction import Reduction, Rows
from fastk.kernels.stages import function_of, operand_of
from fastk.kernels.steps import NeedsStagesError, Slot, Step
from fastk.ops.casts import cast
from fastk.ops.conversions import dequantize
from fastk.ops.reductions import Position
from fastk.ops.sums import Sum
from fastk.runtime.threads import serial

__all__ = [
    "FUNCTIONS",
    "TORCH_VECTOR",
    "CodedTensor",
    "CustomTensor",
    "DataType",
    "Position",
    "QTensor",
    "QuantizationInfo",
    "Result",
    "Shape",
    "Split",
    "TensorInfo",
    "apply",
    "as_array",
    "cast",
    "checked_axes",
    "codes_of",
    "computed",
    "counted",
    "dequantize",
    "described",
    "element_type",
    "function_of",
    "has_channels",
    "is_lazy",
    "key_of",
    "parameters_vary",
    "quantized_views",
    "ranges_by_chunk",
    "serial",
]

# Dask would walk the fields of a format or an operation, among which is compiled code.
normalize_token.register(Format, pickle.dumps)
normalize_token.register(Operation, lambda operation: normalize_token(operation.__reduce__()[1]))


def as_array(array: Any, argument: str, *, writable: bool | None = None) -> Array:
    if writable:
        raise ValidationError(f"{argument} is a Dask array, which has no memory to write to; use the returned value")
    return as_tensor(array.compute(), argument)  # type: ignore[return-value]


def apply(operation: Operation, sources: Sequence[Any], outs: Sequence[Any], options: Options) -> Any:
    if any(out is not None for out in outs):
        raise ValidationError("out= cannot take a lazy result; use the returned Dask array, or dask.array.store")
    named = zip(sources, operation.sources, strict=True)
    given = [operation.checked(each, name) if is_value(each) else lazy(each, name) for each, name in named]
    if isinstance(operation, Elementwise | Sum):
        step = Step(operation, tuple(map(Slot, range(len(sources)))), options)
        operation = Recipe((*range(len(sources)), step), (Slot(len(sources)),))
    tensors = [each for each in given if isinstance(each, tuple)]
    if isinstance(operation, Recipe):
        if operation.reductions and operation.outputs != (operation.reductions[0][0],):
            raise NeedsStagesError("each reduction of Dask arrays is a task of its own")
        operation = operation.with_values(given)
    infos = operation.describe([info for _, info in tensors], outs, options).results
    if isinstance(operation, Recipe):
        results = _reduced_recipe(operation, tensors) if operation.reductions else mapped(operation, tensors)
    elif isinstance(operation, Reduction):
        results = _picked(operation, tensors[0], options)
    else:
        results = sorted_along(*tensors[0], options, infos)
    coded = [wrapped(codes, info.quantization or info.data_type) for codes, info in zip(results, infos, strict=True)]
    return coded[0] if len(coded) == 1 else tuple(coded)


def computed(*tensors: Any) -> list[Any]:
    return [as_tensor(each, "a result") for each in dask.compute(*tensors)]


def _reduced_recipe(recipe: Recipe, tensors: Sequence[Lazy]) -> list[Any]:
    """For one whose only reduction is its last step."""
    ((_, step),) = recipe.reductions
    if isinstance(step.operation, Sum):
        return [_with_shape(*summed(recipe, tensors))]
    operand, used = operand_of(recipe, step, step.slots[0])
    tensors = [tensors[at] for at in used]
    (codes,), (info,) = (
        mapped(operand, tensors),
        operand.describe([info for _, info in tensors], [None], Options()).results,
    )
    assert isinstance(step.operation, Reduction)
    return _picked(step.operation, (codes, info), step.options)


def _picked(operation: Reduction, x: Lazy, options: Options) -> list[Any]:
    rows = operation.rows([x[1].shape], options)
    return [_with_shape(each, rows) for each in extremes(operation, *x, tuple(rows.axes))]


def _with_shape(x: Any, rows: Rows) -> Any:
    """Axes are dropped last: under `array.query-planning` a reduction to no dimensions takes the type of a sum."""
    if len(rows.shape) == x.ndim:
        return x
    axes, meta = tuple(rows.axes), np.zeros((0,) * len(rows.shape), x.dtype)
    return da.map_blocks(partial(np.squeeze, axis=axes), x, drop_axis=axes, dtype=x.dtype, meta=meta)
