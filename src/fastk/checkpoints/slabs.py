"""Working through tensors a slab at a time: cutting them, reading values, measuring errors, and the threads.

A *slab* is a piece of a tensor that one task converts, and a *span* is the range of its elements in C order.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from fastk.checkpoints.disk import MappedFile
from fastk.core.arrays import Array
from fastk.core.tensors import QTensor, Tensor
from fastk.ops.casts import cast
from fastk.ops.conversions import dequantize
from fastk.runtime import threads

Result = TypeVar("Result")
#: Gives the slab at a span.
SlabReader: TypeAlias = Callable[[range], Tensor]

#: A slab of this many elements stays in the cache, and hides the cost of the calls.
SLAB = 1 << 21
#: More threads would only wait for the disk, and each holds a slab in memory.
_MOST_WORKERS = 8
#: The pages of the sources are given back after this many slabs.
_SLABS_RESIDENT = 8
#: An estimate measures this share of a slab, but at least this many elements.
_SHARE, _FEWEST = 1 / 32, 1 << 16


def spans(shape: tuple[int, ...], unit: int) -> Iterator[range]:
    """Cut a tensor into spans of whole units. If a unit is made of rows, no span crosses into the next matrix."""
    size = math.prod(shape)
    if size:
        is_by_rows = bool(shape) and unit >= shape[-1]
        matrix = math.prod(shape[-2:]) if is_by_rows else size
        step = max(SLAB // unit, 1) * unit
        for first in range(0, size, matrix):
            for start in range(first, first + matrix, step):
                yield range(start, min(start + step, first + matrix))


def values(slab: Tensor, dtype: np.dtype[Any]) -> Array:
    """A slab's real values in a float type, along one axis."""
    if not isinstance(slab, np.ndarray) or slab.dtype != dtype:
        slab = dequantize(slab, dtype) if isinstance(slab, QTensor) else cast(slab, dtype)
    return np.reshape(slab, -1)


def results(tasks: Iterable[Callable[[], Result]], sources: Sequence[MappedFile]) -> Generator[Result, None, None]:
    """Run tasks that each read a slab of the sources, and give their results in order.

    Tasks start in order, so one may wait for an earlier one. Closing the iterator finishes the few that are queued.
    """
    count = min(threads.get_num_threads(), _MOST_WORKERS)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(count, "fastk-checkpoint") as pool:
        for number, task in enumerate(tasks, 1):
            pending.append(pool.submit(_alone, task))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
            if number % _SLABS_RESIDENT == 0:
                for source in sources:
                    source.release_pages()
        while pending:
            yield pending.popleft().result()


def _alone(task: Callable[[], Result]) -> Result:
    """Run a task without fastk's own threads, since the pool already has one for each core."""
    with threads.serial():
        return task()


class SquaredError(NamedTuple):
    """Two sums of squares. Those of slabs and of tensors can be added up."""

    squared_difference: float = 0.0
    squared_reference: float = 0.0

    def plus(self, other: "SquaredError") -> "SquaredError":
        return SquaredError(
            self.squared_difference + other.squared_difference, self.squared_reference + other.squared_reference
        )

    @property
    def relative(self) -> float:
        """The root mean square of the differences, over that of the reference."""
        if not self.squared_difference:
            return 0.0
        return math.sqrt(self.squared_difference / self.squared_reference) if self.squared_reference else math.inf


def error(reference: Tensor, other: Tensor) -> SquaredError:
    """Equal infinities do not differ, and nor do two NaNs. Any other value that is not finite differs infinitely."""
    with np.errstate(all="ignore"):
        if all(map(_fits_float32, (reference, other))):
            first, second = (values(slab, np.dtype(np.float32)) for slab in (reference, other))
            quick = SquaredError(_squares(first - second), _squares(first))
            if math.isfinite(sum(quick)) and quick.squared_reference > 2.0**-60:
                return quick
        # Float32 overflowed or underflowed, or there are values that are not finite.
        first, second = (np.asarray(slab).reshape(-1) for slab in (reference, other))
        differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
        first, second = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (first, second))
        difference = _squares(np.abs(first[differs] - second[differs]))
        return SquaredError(
            math.inf if math.isnan(difference) else difference, _squares(np.abs(first[np.isfinite(first)]))
        )


def estimated_error(reference: Tensor, other: Tensor, unit: int) -> SquaredError:
    """The error of a slab, estimated from its first `unit`s. Measuring all would take longer than converting it."""
    count = min(-(-max(int(reference.size * _SHARE), _FEWEST) // unit) * unit, reference.size)
    first, second = (slab[: len(slab) * count // slab.size] if slab.ndim else slab for slab in (reference, other))
    return SquaredError(*(total * reference.size / count for total in error(first, second)))


def _fits_float32(slab: Any) -> bool:
    return not isinstance(slab, np.ndarray) or ("float" in slab.dtype.name and slab.itemsize <= 4)


def _squares(x: Array) -> float:
    """Short runs are summed in the type of `x`, which is fast, and their sums in float64, which is accurate."""
    runs, rest = x[: x.size & -1024].reshape(-1, 1024), x[x.size & -1024 :]
    return float(np.einsum("ij,ij->i", runs, runs).sum(dtype=np.float64)) + float(np.einsum("i,i", rest, rest))
