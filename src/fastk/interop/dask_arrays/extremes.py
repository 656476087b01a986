"""The least and greatest values of Dask arrays, and their positions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from fastk.core.arrays import Array
from fastk.core.data_type import DataType, Kind
from fastk.core.operators import FUNCTIONS
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import codes_of
from fastk.interop.dask_arrays.chunks import column, lazy, reduced_chunks, result_of, wrapped
from fastk.kernels.order import parameters_vary
from fastk.kernels.reduction import Reduction
from fastk.ops.casts import cast
from fastk.ops.conversions import dequantize
from fastk.ops.reductions import Position
from fastk.runtime.threads import serial


def extremes(operation: Reduction, codes: Any, info: TensorInfo, axes: Shape) -> list[Any]:
    """The codes of each result, which keep the reduced axes."""
    if parameters_vary(info, axes) or info.data_type.has_float_codes:
        codes, info = lazy(dequantize(wrapped(codes, info.quantization)), "x")
    codes = codes.rechunk({axis: tuple(filter(None, codes.chunks[axis])) for axis in axes})  # Drop empty chunks.
    if isinstance(operation, Position):
        return [_position(operation.name, codes, info, axes)]
    names = ("min", "max") if operation.name == "minmax" else (operation.name,)
    return [_reduced(codes, partial(_extreme, name, info.data_type), axes, info.data_type.dtype) for name in names]


def _reduced(x: Any, step: Callable[..., Any], axes: Shape, dtype: Any) -> Any:
    return da.reduction(x, step, step, axis=axes, keepdims=True, **result_of(x.ndim, dtype))


def _position(name: str, codes: Any, info: TensorInfo, axes: Shape) -> Any:
    """Each chunk gives a record of its extreme and that one's index in the whole row. The records are then merged."""
    is_float = info.data_type.kind is Kind.FLOAT
    record = np.dtype([("value", np.float64 if is_float else info.data_type.dtype), ("index", np.int64)])
    task, chunks = partial(_first_in_chunk, name, info, axes, record), reduced_chunks(codes.chunks, axes)
    records = da.map_blocks(task, codes, chunks=chunks, **result_of(info.ndim, record))
    merged = _reduced(records, partial(_first_of_records, name.removeprefix("arg")), axes, record)
    return column(merged, "index", np.dtype(np.int64))


def _extreme(name: str, element: Any, chunk: Any, axis: Shape, keepdims: bool, computing_meta: bool = False) -> Any:
    if computing_meta:
        return chunk
    with serial():
        return codes_of(FUNCTIONS[name](wrapped(chunk, element), axis, keepdims=keepdims))


def _first_in_chunk(name: str, info: TensorInfo, axes: Shape, record: Any, chunk: Any, block_info: Any = None) -> Array:
    tensor, location = wrapped(chunk, info.data_type), block_info[0]["array-location"]
    with serial():
        local = FUNCTIONS[name](tensor, axes, keepdims=True)
        records = np.zeros(local.shape, record)
        cast(FUNCTIONS[name.removeprefix("arg")](tensor, axes, keepdims=True), out=records["value"])
    # Turn the flat index within the chunk into one within the whole array, an axis at a time.
    step = 1
    for axis in reversed(axes):
        local, coordinate = np.divmod(local, chunk.shape[axis])
        records["index"] += (coordinate + location[axis][0]) * step
        step *= info.shape[axis]
    return records


def _first_of_records(name: str, records: Any, axis: Shape, keepdims: bool, computing_meta: bool = False) -> Any:
    if computing_meta:
        return records
    values = records["value"]
    best = _extreme(name, None, values, axis, True)
    is_best = (values == best) | (values != values)  # If any value is NaN, so is the best.
    indices = np.where(is_best, records["index"], DataType.S64.max)
    merged = np.empty(best.shape, records.dtype)
    merged["value"], merged["index"] = best, indices.min(axis, keepdims=True)
    return merged
