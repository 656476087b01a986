"""`sort` and `topk` of Dask arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from fastk.core.arrays import Array
from fastk.core.tensor_info import TensorInfo
from fastk.core.tensors import codes_of
from fastk.interop.dask_arrays.chunks import column, result_of, wrapped
from fastk.kernels.options import Options
from fastk.kernels.order import checked_axes
from fastk.ops import sorting
from fastk.runtime.threads import serial

#: How many chunks' candidates one task of `topk` merges.
_FAN_IN = 8


def sorted_along(codes: Any, info: TensorInfo, options: Options, results: Sequence[TensorInfo]) -> list[Any]:
    """The codes of the values, and the indices. Only `topk` can do without joining the chunks along its axis."""
    axes = checked_axes(options.axis, info.shape)
    if options.k is not None and axes and codes.numblocks[axes[0]] > 1:
        best = _best(codes, info, options, axes[0], options.k)
        return [column(best, name, each.data_type.dtype) for name, each in zip(best.dtype.names, results, strict=True)]
    codes = codes.rechunk(dict.fromkeys(axes, -1))
    chunks = [(results[0].shape[axis],) if axis in axes else sizes for axis, sizes in enumerate(codes.chunks)]
    task = partial(_sort_chunk, info.data_type, options)
    pairs = da.map_blocks(task, codes, chunks=chunks, **result_of(info.ndim, object))
    return [
        da.map_blocks(partial(_item, at), pairs, **result_of(result.ndim, result.data_type.dtype))
        for at, result in enumerate(results)
    ]


def _best(codes: Any, info: TensorInfo, options: Options, axis: int, k: int) -> Any:
    """`topk` as records of a code and its index. Each chunk gives candidates, and a tree of tasks merges them."""
    record = np.dtype([("code", f"u{info.data_type.itemsize}"), ("index", np.int64)])
    task = partial(_best_in_chunk, info, options, axis, record)
    while True:
        sizes = tuple([min(size, k) for size in codes.chunks[axis]])
        chunks = (*codes.chunks[:axis], sizes, *codes.chunks[axis + 1 :])
        codes = da.map_blocks(task, codes, chunks=chunks, **result_of(info.ndim, record))
        if len(sizes) == 1:
            return codes
        groups = tuple([sum(sizes[at : at + _FAN_IN]) for at in range(0, len(sizes), _FAN_IN)])
        codes = codes.rechunk({axis: tuple(filter(None, groups)) or (0,)})


def _best_in_chunk(
    info: TensorInfo, options: Options, axis: int, record: Any, chunk: Any, block_info: Any = None
) -> Array:
    """The best `k` of a chunk of codes, or of earlier candidates.

    Equal candidates stay in the order of their indices, so the first still wins.
    """
    are_candidates = chunk.dtype == record
    codes = chunk["code"].view(info.data_type.dtype) if are_candidates else chunk
    options = options._replace(k=min(options.k or 0, chunk.shape[axis]))
    values, places = _sort_chunk(info.data_type, options, codes)
    best = np.empty(places.shape, record)
    best["code"] = codes_of(values).view(record["code"])
    if are_candidates:
        best["index"] = np.take_along_axis(chunk["index"], places, axis)
    else:
        best["index"] = places + block_info[0]["array-location"][axis][0]
    return best


def _sort_chunk(element: Any, options: Options, chunk: Any) -> Any:
    with serial():
        if options.k is None:
            return sorting.sort(wrapped(chunk, element), options.axis, descending=options.descending)  # type: ignore[arg-type]
        return sorting.topk(wrapped(chunk, element), options.k, options.axis, largest=options.largest)  # type: ignore[arg-type]


def _item(at: int, pair: Any) -> Array:
    return codes_of(pair[at])
