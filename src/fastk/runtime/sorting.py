"""The work of sort and topk: by fastk's blocks for codes of up to 16 bits, and by NumPy for the rest."""

import ctypes
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from fastk.core.arrays import Array
from fastk.core.loading import backend
from fastk.core.tensor_info import TensorInfo
from fastk.jit.program import Program
from fastk.jit.task import SCRATCH, Phase, Task, words
from fastk.jit.vec import Vec
from fastk.runtime.tiling import elementwise_task, task_over
from fastk.runtime.work import Work
from fastk.window.space import Loop, Space
from fastk.window.window import Window

_NS_PER_ROW, _NS_PER_SORTED, _NS_PER_SCANNED = 20.0, 1.5, 0.05
_BLOCK = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.POINTER(ctypes.c_int64)] * 2, *[ctypes.c_int64] * 3)
_NUMPY_BATCH = 1 << 16


class RowWork(Work):
    """Work on whole rows along `axis`. The window indexes the rows."""

    family = "sort"
    #: What becomes of the sorted codes, in terms of their load, if the result has other parameters.
    conversion: Vec | None = None

    def __init__(self, source: TensorInfo, results: Sequence[TensorInfo], axis: int | None) -> None:
        self.sources, self.results = (source,), tuple(results)
        operands = source, *results
        self.length, self.k = (1 if axis is None else info.shape[axis] for info in operands[:2])
        self.steps = [info.data_type.itemsize if axis is None else info.byte_strides[axis] for info in operands]
        loops = [
            Loop(extent, (*[info.byte_strides[at] for info in operands], 0))
            for at, extent in enumerate(source.shape)
            if at != axis
        ]
        self.space = Space.merged([*loops, Loop(min(self.k, 1), (0,) * 4)], 4, 0)
        sorted_share = min(self.length, 8 * self.k + 64)
        self.cost = self.space.size * (_NS_PER_ROW + _NS_PER_SORTED * sorted_share + _NS_PER_SCANNED * self.length)

    @abstractmethod
    def block(self) -> tuple[int, bytes, int]:
        """The block, its parameters, and the scratch memory that it needs."""

    def tasks(self, window: Window | None, group: int = 0) -> list[Task]:
        tasks = []
        for box in self.space.boxes(window):
            block, parameters, scratch_size = self.block()
            self.scratch_size = max(self.scratch_size, (group + 1) * scratch_size)
            with_scratch = box._replace(offsets=(*box.offsets[:3], group * scratch_size))
            tasks.append(task_over(with_scratch, block, parameters, (0, 1, 2, SCRATCH)))
            if self.conversion is not None:
                values = Space((Loop(self.k, (0, self.steps[1])), *box.loops), box.offsets).of_operands([1, 1])
                tasks.append(elementwise_task(Program([self.conversion]), (1, 1), values))
        return tasks

    def phases(self, windows: Sequence[Window | None], threads: int) -> list[Phase]:
        return [[self.tasks(window, group) for group, window in enumerate(windows)]]


class CodeSort(RowWork):
    """`keys` are the bits to flip for codes to sort as unsigned numbers, or a table of such numbers."""

    def __init__(
        self, source: TensorInfo, results: Sequence[TensorInfo], axis: int | None, keys: int | Callable[[], Array]
    ) -> None:
        super().__init__(source, results, axis)
        self._keys = keys

    def _method(self, length: int, is_dense: bool) -> Any:
        return backend("sorting").Method.of(self.sources[0].data_type.itemsize, callable(self._keys), length, is_dense)

    def block(self) -> tuple[int, bytes, int]:
        sorting, keys, itemsize = backend("sorting"), self._keys, self.sources[0].data_type.itemsize
        if callable(keys):
            self.constants = [keys()]
            keys = self.constants[0].ctypes.data
        capacity = min(self.length, max(3 * self.k, 64))
        parameters = words([self.length, *self.steps, keys, self.k, capacity])
        method = self._method(self.length, self.steps == [itemsize, itemsize, 8])
        if self.k == self.length:
            return sorting.sort_block(method, self.length), parameters, method.scratch_size(self.length)
        if sorting.extracts(self.length, self.k):
            lanes = max(1 << (self.length - 1).bit_length(), 8)
            return sorting.extraction_block(method._replace(counter_bits=0), lanes), parameters, 0
        most = min(self.length, capacity + sorting.SCANNED)
        sort = sorting.sort_block(self._method(most, True), most)
        block = sorting.selection_block(method._replace(counter_bits=0), sort)
        return block, parameters, sorting.selection_scratch_size(capacity)

    def explain(self) -> str:
        method = self._method(self.length, True)
        source = backend("sorting").sort_source(method, self.length)
        name = "counting sort" if method.counter_bits else "ranking by comparisons"
        return f"{name}\n{backend('engine').assembly(source)}"


class NumPySort(RowWork):
    """`order(rows, k)` gives the indices of the first `k` elements of each row of a matrix."""

    def __init__(
        self, source: TensorInfo, results: Sequence[TensorInfo], axis: int | None, order: Callable[[Array, int], Array]
    ) -> None:
        super().__init__(source, results, axis)
        self.cost *= 10
        self._order, self._callback = order, _BLOCK(self._run)
        self._failures: dict[int, BaseException] = {}

    def block(self) -> tuple[int, bytes, int]:
        return ctypes.cast(self._callback, ctypes.c_void_p).value or 0, b"", 0

    def _run(self, pointers: Any, strides: Any, columns: int, rows: int, parameters: int) -> int:
        try:
            source, values, indices = (
                _array(
                    pointers[at],
                    (rows, columns, self.k if at else self.length),
                    (strides[4 + at], strides[at], self.steps[at]),
                    info,
                )
                for at, info in enumerate((*self.sources, *self.results))
            )
            batch = max(_NUMPY_BATCH // self.length, 1)
            for row in range(rows):
                for start in range(0, columns, batch):
                    part = row, slice(start, start + batch)
                    indices[part] = order = self._order(source[part], self.k)
                    values[part] = np.take_along_axis(source[part], order, 1)
        except BaseException as error:  # ctypes would print it and carry on.
            self._failures[threading.get_native_id()] = error
            return threading.get_native_id()
        return 0

    def raise_failure(self, failure: int) -> NoReturn:
        raise self._failures.pop(failure)

    def explain(self) -> str:
        return "NumPy's stable argsort"


def _array(address: int, shape: tuple[int, ...], strides: tuple[int, ...], info: TensorInfo) -> Array:
    layout = {"data": (address, False), "shape": shape, "strides": strides, "typestr": f"|V{info.data_type.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout)).view(info.data_type.dtype)
