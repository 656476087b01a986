"""Counting how many elements fall in each of some bins. `histogram` and calibration are built on this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastk.arithmetic.operand import infos_of
from fastk.core.arrays import Array
from fastk.core.tensor_info import Shape
from fastk.core.tensors import QTensor, codes_of, lazy_adapter
from fastk.core.thresholds import FITTED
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

    bin_of: Callable[..., Vec]

    def describe(self, sources: Sequence[Described], dsts: Sequence[Any], options: Options) -> Work:
        operands = loaded(sources)
        infos, shape = infos_of(operands), dsts[0].shape
        reduced = tuple([axis for axis in range(-len(shape), 0) if shape[axis] == 1])
        bins = [self.bin_of(*operands)]
        return Work(infos, dsts, infos[0].shape, bins, "reduction", (), reduced, Tally.COUNTS)


def counting(bin_of: Callable[..., Vec], source_count: int) -> Function:
    """A function for `counts`. `bin_of` takes an `Operand` or a number for each source, and gives an int32 bin."""
    return Function(_Counting(bin_of, name="histogram", sources=("x", *["a parameter"] * (source_count - 1))))


def over_chunks(count: Callable[[Any], Array], x: Any, shape: Shape, axis: int | None = None) -> Any:
    """`count(x)`, an int64 array of `shape`. For a lazy `x`, the lazy sum over chunks that are not cut along `axis`."""
    adapter = lazy_adapter(x)
    return adapter.counted(count, x, shape, axis) if adapter else count(x)


def counts(function: Function, x: Any, others: Sequence[Any], bins: int, axis: int | None = None) -> Array:
    """How many elements of `x` fall in each bin, in all or for each index of `axis`. `x` is in memory.

    `others` are the further sources of `function`. Arrays among them broadcast to `x`.
    """
    found = np.zeros((bins,) if axis is None else (x.shape[axis], bins), np.int64)
    _add_counts(function, x, others, found, axis)
    return found


def _add_counts(function: Function, x: Any, others: Sequence[Any], found: Array, axis: int | None) -> None:
    if axis is None and x.size >= FITTED.elements_worth_own_counters + 8 * found.size:
        x = _add_in_shares(function, x, others, found)
    first_counters = found[..., 0].reshape([n if at == axis else 1 for at, n in enumerate(x.shape)])
    function.call(x, *others, first_counters)


def _add_in_shares(function: Function, x: Any, others: Sequence[Any], found: Array) -> Any:
    """Let each thread count an equal share of `x` into counters of its own. Returns what is left to count."""
    count, strides = threads.get_num_threads(), codes_of(x).strides
    # Split the outermost axis that is long enough to leave little over.
    axis = max(range(x.ndim), key=lambda at: (x.shape[at] >= 8 * count, abs(strides[at])))
    is_per_axis = isinstance(x, QTensor) and x.quantization.axis is not None
    if count == 1 or x.shape[axis] < count or is_per_axis:
        return x
    share, before = x.shape[axis] // count, (slice(None),) * axis
    shares = x[(*before, slice(share * count))].reshape(*x.shape[:axis], count, share, *x.shape[axis + 1 :])
    own = np.zeros((count, found.size + 16), np.int64)  # The padding keeps threads off each other's cache lines.
    _add_counts(function, shares, others, own, axis)
    found += own[:, : found.size].sum(0)
    return x[(*before, slice(share * count, None))]
