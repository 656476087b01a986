"""Counting elements by the place that some arithmetic gives each. `histogram` and `Observer` are made of this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastk.arithmetic.operand import infos_of
from fastk.core.arrays import Array, adapter_for, is_lazy
from fastk.core.tensors import codes_of
from fastk.core.thresholds import FITTED
from fastk.ir.passes import Result
from fastk.ir.reducer import Tally
from fastk.ir.vec import Vec
from fastk.kernels.function import Function
from fastk.kernels.operation import Described, Operation, loaded
from fastk.kernels.options import Options
from fastk.runtime import threads
from fastk.runtime.work import Work


@dataclass(frozen=True, eq=False)
class _Counting(Operation):
    """Its `dst` is the first counter of each row, and has one element along the axes that are counted together."""

    place: Callable[..., Vec]

    def describe(self, sources: Sequence[Described], dsts: Sequence[Any], options: Options) -> Work:
        operands = loaded(sources)
        infos, shape = infos_of(operands), dsts[0].shape
        reduced = tuple([axis for axis in range(-len(shape), 0) if shape[axis] == 1])
        places = [self.place(*operands)]
        return Work(infos, dsts, infos[0].shape, places, "reduction", [Result(0)], reduced, Tally.COUNTS)


def counting(place: Callable[..., Vec], source_count: int) -> Function:
    """`place` takes an `Operand` or a number for each source, and gives a 32-bit index within the counters."""
    return Function(_Counting(place, name="histogram", sources=("x", *["a parameter"] * (source_count - 1))))


def counts(function: Callable[[], Function], x: Any, others: Sequence[Any], size: int, axis: int | None = None) -> Any:
    """`size` counters in all, or for each index of `axis`. Arrays among the `others` broadcast to `x`."""
    shape = (size,) if axis is None else (x.shape[axis], size)
    if is_lazy(codes := codes_of(x)):
        task = partial(counts, function, others=others, size=size, axis=axis)
        return adapter_for(codes).counted(task, x, shape, axis)
    found = np.zeros(shape, np.int64)
    _add_counts(function(), x, others, found, axis)
    return found


def _add_counts(function: Function, x: Any, others: Sequence[Any], found: Array, axis: int | None) -> None:
    if axis is None and x.size >= FITTED.elements_worth_own_counters + 8 * found.size:
        x = _add_in_shares(function, x, others, found)
    function.call(x, *others, found[..., 0].reshape([n if at == axis else 1 for at, n in enumerate(x.shape)]))


def _add_in_shares(function: Function, x: Any, others: Sequence[Any], found: Array) -> Any:
    """Each thread counts a share into counters of its own. Returns the rest of `x`."""
    count, strides = threads.get_num_threads(), codes_of(x).strides
    axis = max(range(x.ndim), key=lambda at: (x.shape[at] >= 8 * count, abs(strides[at])))
    if count == 1 or x.shape[axis] < count or getattr(getattr(x, "quantization", None), "axis", None) is not None:
        return x
    share, before = x.shape[axis] // count, (slice(None),) * axis
    shares = x[(*before, slice(share * count))].reshape(*x.shape[:axis], count, share, *x.shape[axis + 1 :])
    own = np.zeros((count, found.size + 16), np.int64)  # Threads that share a cache line slow each other.
    _add_counts(function, shares, others, own, axis)
    found += own[:, : found.size].sum(0)
    return x[(*before, slice(share * count, None))]
