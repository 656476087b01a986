"""The least and greatest values of Dask arrays, and their positions."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from fastk.core.arrays import Array
from fastk.core.data_type import DataType, Kind
from fastk.core.operators import FUNCTIONS
from fastk.core.tensor_info import Shape, TensorInfo
from fastk.core.tensors import codes_of
from fastk.interop.dask_arrays.chunks import column, lazy, meta_of, wrapped
from fastk.kernels.order import parameters_vary
from fastk.kernels.reduction import Reduction
from fastk.ops.casts import cast
from fastk.ops.conversions import dequantize
from fastk.ops.reductions import Position
from fastk.runtime.threads import serial


def extremes(operation: Reduction, codes: Any, info: TensorInfo, axes: Shape) -> list[Any]:
    """The results keep the reduced axes."""
    if parameters_vary(info, axes) or info.data_type.has_float_codes:
        codes, info = lazy(dequantize(wrapped(codes, info.quantization)), "x")
    codes = codes.rechunk({axis: tuple(filter(None, codes.chunks[axis])) for axis in axes})
    reduce = partial(da.reduction, axis=axes, keepdims=True)
    if not isinstance(operation, Position):
        names = ("min", "max") if operation.name == "minmax" else (operation.name,)
        steps = [partial(_extreme, name, info.data_type) for name in names]
        return [reduce(codes, step, step, dtype=info.data_type.dtype, meta=meta_of(info)) for step in steps]
    is_float = info.data_type.kind is Kind.FLOAT
    record = np.dtype([("value", np.float64 if is_float else info.data_type.dtype), ("index", np.int64)])
    chunks = [(1,) * len(sizes) if axis in axes else sizes for axis, sizes in enumerate(codes.chunks)]
    task, meta = partial(_first_in_chunk, operation.name, info, axes, record), np.zeros((0,) * info.ndim, record)
    merge = partial(_first_of_records, operation.name.removeprefix("arg"))
    records = da.map_blocks(task, codes, chunks=chunks, dtype=record, meta=meta)
    return [column(reduce(records, merge, merge, dtype=record, meta=meta), "index", np.dtype(np.int64))]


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
    indices = np.where((values == best) | (values != values), records["index"], DataType.S64.max)
    merged = np.empty(best.shape, records.dtype)
    merged["value"], merged["index"] = best, indices.min(axis, keepdims=True)
    return merged
