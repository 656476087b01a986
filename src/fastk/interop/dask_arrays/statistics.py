"""What calibration and histograms need of a Dask array: the ranges of its blocks, and counts."""

from functools import partial
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np

from fastk.core.arrays import Array
from fastk.core.tensor_info import Shape
from fastk.interop.dask_arrays.chunks import lazy, result_of, sizes_between, wrapped
from fastk.ops.conversions import dequantize
from fastk.runtime.threads import serial


def ranges_by_chunk(ranges: Any, x: Any, axis: int, size: int) -> Array:
    """Compute `ranges(x, axis, size)`, the two ends of each block along `axis`, from chunks of whole blocks."""
    codes, info = lazy(x, "x")
    sizes = sizes_between({cut // size * size for cut in accumulate(codes.chunks[axis])}, info.shape[axis], 1)
    codes = codes.rechunk({axis: sizes})
    chunks = ((2,), *codes.chunks[:axis], tuple([-(-n // size) for n in sizes]), *codes.chunks[axis + 1 :])
    task = partial(_ranges_in_chunk, ranges, info.data_type, axis, size)
    ends = da.map_blocks(task, codes, chunks=chunks, new_axis=0, **result_of(len(chunks), np.float64))
    return np.asarray(ends.compute())


def _ranges_in_chunk(ranges: Any, element: Any, axis: int, size: int, chunk: Any) -> Array:
    with serial():
        return np.asarray(ranges(wrapped(chunk, element), axis, size), np.float64)


def counted(count: Any, x: Any, shape: Shape, whole_axis: int | None) -> Any:
    """The sum of `count(chunk)`, an int64 array of `shape`, over chunks that are not cut along `whole_axis`."""
    codes, info = lazy(x, "x")
    if info.quantization and info.quantization.axis is not None:
        codes, info = lazy(dequantize(x), "x")
    codes = codes if whole_axis is None else codes.rechunk({whole_axis: -1})
    chunks = (*[(1,) * blocks for blocks in codes.numblocks], *[(extent,) for extent in shape])
    task = partial(_counts_in_chunk, count, info.quantization or info.data_type)
    new_axes = list(range(info.ndim, len(chunks)))
    parts = da.map_blocks(task, codes, chunks=chunks, new_axis=new_axes, **result_of(len(chunks), np.int64))
    return parts.sum(tuple(range(info.ndim)))


def _counts_in_chunk(count: Any, coding: Any, chunk: Any) -> Array:
    with serial():
        return np.expand_dims(count(wrapped(chunk, coding)), tuple(range(chunk.ndim)))
