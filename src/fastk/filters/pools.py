"""`max_pool` and `avg_pool`."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastk.core.policies import Convention, member_of
from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError
from fastk.core.tensor_info import Shape
from fastk.core.tensors import Tensor
from fastk.filters.sums import finished, ones_like, weighted_sum
from fastk.filters.windows import (
    MOST_TAPS,
    FilterKernel,
    applied,
    as_operand,
    axes_for,
    hashable,
    neighbours,
    padded,
    per_axis,
    windows,
)
from fastk.kernels.function import Symbolic
from fastk.kernels.operation import Out, TensorLike
from fastk.ops.conversions import dequantize
from fastk.ops.reductions import max as greatest
from fastk.ops.sums import sum as exact_sum

Lengths = int | Sequence[int]


class _Pool(NamedTuple):
    axes: tuple[int, ...]
    sizes: Shape
    steps: Shape
    padding: Shape

    def padded(self, x: Any, mode: str) -> Any:
        return padded(x, self.axes, [(each, each) for each in self.padding], mode)

    def summed(self, x: Any) -> Any:
        """The sum of each window of `x` with its padding, one axis after the other."""
        total = self.padded(x, "constant")
        for axis, size, step in zip(self.axes, self.sizes, self.steps, strict=True):
            if size <= MOST_TAPS:
                total = weighted_sum(neighbours(total, [axis], [size], [step]))
            else:
                total = exact_sum(weighted_sum([windows(total, [axis], [size], [step])]), -1)
        return total


@lru_cache(maxsize=256)
def _pool(size: Any, step: Any, axes: Any, padding: Any) -> _Pool:
    """One number for `size` means a square over the first two axes, unless other arguments give the number of axes."""
    counts = [len(each) for each in (axes, size, step, padding) if type(each) is tuple]
    count = 1 if isinstance(axes, int | np.integer) else counts[0] if counts else 2
    sizes, widths = per_axis(size, count, "size"), per_axis(padding, count, "padding", 0)
    if any(width >= length for width, length in zip(widths, sizes, strict=True)):
        raise ValidationError(f"padding is {padding}, so a window of size {size} could miss x; use less than the size")
    return _Pool(axes_for(axes, count, "size"), sizes, sizes if step is None else per_axis(step, count, "step"), widths)


def _pool_of(x: Any, size: Any, step: Any, axes: Any, padding: Any) -> _Pool:
    if axes is None and isinstance(size, int) and not isinstance(x, Symbolic) and as_operand(x).ndim == 1:
        axes = 0
    return _pool(*map(hashable, (size, step, axes, padding)))


def _max_pool(x: Any, pool: _Pool) -> Any:
    x = pool.padded(x, "edge")  # A window that reaches past an edge has the element at that edge anyway.
    for axis, size, step in zip(pool.axes, pool.sizes, pool.steps, strict=True):
        x = greatest(windows(x, [axis], [size], [step]), -1)
    return x


def max_pool(
    x: TensorLike,
    size: Lengths,
    step: Lengths | None = None,
    *,
    axes: Lengths | None = None,
    padding: Lengths = 0,
    out: Out = None,
) -> Tensor:
    """The greatest value in each window of `size`. NaN propagates, and a `QTensor` keeps its parameters.

    The windows lie along `axes`, by default the first ones, of which one number for `size` takes two. They are `step`
    apart, by default their size, and one that would reach past the `padding` is left out.

    >>> max_pool(np.int8([[1, 5, 2, 0], [3, 4, 9, 1]]), 2)
    array([[5, 9]], dtype=int8)
    """
    return applied(_max_pool, (_pool_of(x, size, step, axes, padding),), x, out=out)  # type: ignore[no-any-return]


def _avg_pool(x: Any, pool: _Pool, counts_padding: bool, convention: Convention | None, *q: QuantizationInfo) -> Any:
    model = windows(pool.padded(x, "constant"), pool.axes, pool.sizes, pool.steps)[(..., *[0] * len(pool.axes))]
    if convention is Convention.ONNXRUNTIME:
        total = weighted_sum(neighbours(dequantize(pool.padded(x, "constant")), pool.axes, pool.sizes, pool.steps))
    else:
        total = pool.summed(x)
    count = pool.summed(ones_like(x)) if any(pool.padding) and not counts_padding else math.prod(pool.sizes)
    return finished(total / count, model, convention=convention, quantization=q[0] if q else None)


def avg_pool(
    x: TensorLike,
    size: Lengths,
    step: Lengths | None = None,
    *,
    axes: Lengths | None = None,
    padding: Lengths = 0,
    count_padding: bool = False,
    quantization: QuantizationInfo | None = None,
    convention: Convention | str | None = None,
    out: Out = None,
) -> Tensor:
    """The mean of each window, in the type of `x`. The windows are those of `max_pool`.

    With `count_padding` the padding counts as the real value 0, and otherwise not at all. For integers and codes the
    mean is exact, and rounded once to nearest even. `convention` "litert" or "onnxruntime" gives the codes of that
    runtime instead. A `QTensor` keeps its parameters unless `quantization` gives others.

    >>> avg_pool(np.uint8([[1, 5, 2, 0], [3, 4, 9, 1]]), 2)
    array([[3, 3]], dtype=uint8)
    """
    pool, known = _pool_of(x, size, step, axes, padding), None
    if convention is not None:
        known = member_of(Convention, convention, "convention")
        if known not in (Convention.LITERT, Convention.ONNXRUNTIME) or math.prod(pool.sizes) > MOST_TAPS:
            raise ValidationError(
                f"convention is '{known}'; use 'litert' or 'onnxruntime', with windows of up to {MOST_TAPS} elements"
            )
    given = () if quantization is None else (quantization,)
    return applied(_avg_pool, (pool, bool(count_padding), known), x, *given, out=out)  # type: ignore[no-any-return]


class CpuMaxPoolKernel(FilterKernel, function=max_pool):
    """The `Kernel` of `max_pool`."""


class CpuAvgPoolKernel(FilterKernel, function=avg_pool):
    """The `Kernel` of `avg_pool`."""
