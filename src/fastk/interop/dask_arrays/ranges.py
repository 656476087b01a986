"""The ranges of a Dask array's blocks, for `calibrate`."""

from functools import partial
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np

from fastk.core.arrays import Array
from fastk.interop.dask_arrays.chunks import lazy, sizes_between, wrapped
from fastk.runtime.threads import serial


def ranges_by_chunk(ranges: Any, x: Any, axis: int, size: int) -> Array:
    """`ranges(x, axis, size)`, the two ends of each block along `axis`, from chunks of whole blocks."""
    codes, info = lazy(x, "x")
    sizes = sizes_between({cut // size * size for cut in accumulate(codes.chunks[axis])}, info.shape[axis], 1)
    codes = codes.rechunk({axis: sizes})
    chunks = ((2,), *codes.chunks[:axis], tuple([-(-n // size) for n in sizes]), *codes.chunks[axis + 1 :])
    task, meta = partial(_ranges_in_chunk, ranges, info.data_type, axis, size), np.zeros((0,) * len(chunks))
    return np.asarray(da.map_blocks(task, codes, chunks=chunks, new_axis=0, dtype=meta.dtype, meta=meta).compute())


def _ranges_in_chunk(ranges: Any, element: Any, axis: int, size: int, chunk: Any) -> Array:
    with serial():
        return np.asarray(ranges(wrapped(chunk, element), axis, size), np.float64)
