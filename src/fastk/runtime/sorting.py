"""The pass that sorts rows: by fastk's blocks for codes of up to 16 bits, and by NumPy for the rest."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from fastk.core.tensor_info import TensorInfo
from fastk.core.thresholds import FITTED
from fastk.jit import callbacks, sorting
from fastk.jit.layout_records import Layout
from fastk.jit.packing import Elements, Object
from fastk.jit.walk import NO_LIMIT
from fastk.runtime.arguments import array_at
from fastk.runtime.layout import Box, Layouts, Note
from fastk.runtime.work import Sort

_NUMPY_BATCH, _NUMPY_SLOWDOWN = 1 << 16, 10


class _CodeLayouts(Layouts):
    def __init__(self, itemsize: int, has_table: bool, k: int | None) -> None:
        super().__init__()
        self._method, self._k = sorting.Method(itemsize, has_table, is_dense=False), k
        self._fallback = sorting.best_block(self._method, k, 1, NO_LIMIT)

    def _best(self, box: Box) -> sorting.Block:
        method = self._method._replace(is_dense=all(key.x == 1 for key in box.pointers))
        return sorting.best_block(method, self._k, box.least, box.most)

    def layout(self, box: Box) -> Layout:
        block = self._best(box)
        is_allowed = not box.geometry.is_frozen or sorting.compiled.is_ready(*block)
        return Layout(0, [], sorting.compiled(*(block if is_allowed else self._fallback)))

    def rehearse(self, box: Box) -> Note:
        build, method = self._best(box)
        sorting.compiled(build, method)
        return "counting" if method.counter_bits else "comparing in vectors", partial(build, method)

    def compile_fallbacks(self) -> None:
        sorting.compiled(*self._fallback)


class _NumPyLayouts(Layouts):
    def layout(self, box: Box) -> Layout:
        return Layout(0, [], callbacks.python_block())

    def rehearse(self, box: Box) -> Note:
        return "NumPy's stable argsort", None

    def compile_fallbacks(self) -> None:
        callbacks.python_block()


_code_layouts, _NUMPY_LAYOUTS = cache(_CodeLayouts), _NumPyLayouts()


def sorter(sort: Sort, operands: Sequence[TensorInfo]) -> tuple[Layouts, tuple[Any, ...]]:
    """The layouts and the data of the pass over the source, the sorted codes and the indices."""
    if sort.keys is None:
        return _NUMPY_LAYOUTS, (Object(partial(_sort_with_numpy, sort, [each.data_type.dtype for each in operands])),)
    keys = Elements(sort.keys()) if callable(sort.keys) else sort.keys
    return _code_layouts(operands[0].data_type.itemsize, callable(sort.keys), sort.k), sorting.Data(keys, sort.k or 0)


def costs(sort: Sort) -> tuple[float, float]:
    """The nanoseconds for each element and each row."""
    factor = _NUMPY_SLOWDOWN if sort.keys is None else 1
    if sort.k is None:
        return factor * FITTED.ns_per_sorted, factor * FITTED.sort_ns_per_row
    return factor * FITTED.ns_per_scanned, factor * (FITTED.sort_ns_per_row + FITTED.ns_per_sorted * 8 * sort.k)


def _sort_with_numpy(sort: Sort, dtypes: Sequence[np.dtype[Any]], arguments: bytes) -> int:
    pointers, strides, length, rows = memoryview(arguments).cast("q")
    starts, steps = ((ctypes.c_int64 * count).from_address(at) for at, count in ((pointers, 3), (strides, 6)))
    k, batch = sort.k or length, max(_NUMPY_BATCH // length, 1)
    source, values, indices = (
        array_at(starts[at], (rows, k if at else length), (steps[3 + at], steps[at]), dtype)
        for at, dtype in enumerate(dtypes)
    )
    assert sort.order
    for part in (slice(start, start + batch) for start in range(0, rows, batch)):
        indices[part] = order = sort.order(source[part], k)
        values[part] = np.take_along_axis(source[part], order, 1)
    return 1
