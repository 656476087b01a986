"""Reductions, sort and top-k. They compare real values, and the first occurrence wins ties."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from fastk.core.status import ValidationError
from fastk.core.tensors import as_tensor
from fastk.kernels import reductions, sorting
from fastk.ops.function import Function

Axes: TypeAlias = int | Sequence[int] | None

_min, _max, _minmax, _argmin, _argmax = (
    Function(operation, "axis", "keepdims")
    for operation in (reductions.MIN, reductions.MAX, reductions.MINMAX, reductions.ARGMIN, reductions.ARGMAX)
)
_sort = Function(sorting.SORT, "axis", "descending", "stable")
_topk = Function(sorting.TOPK, "k", "axis", "largest")


def min(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The least value of `x`, or along `axis`. NaN propagates.

    A `QTensor` keeps its quantization, except that across a per-channel axis the result is float32.

    >>> min(np.uint8([[4, 9], [1, 7]]), axis=1)
    array([4, 1], dtype=uint8)
    """
    return _min.call(x, out, axis, keepdims)


def max(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The greatest value, like `min`.

    >>> max(np.uint8([[4, 9], [1, 7]]))
    array(9, dtype=uint8)
    """
    return _max.call(x, out, axis, keepdims)


def minmax(x: Any, axis: Axes = None, *, keepdims: bool = False, out: tuple[Any, Any] | None = None) -> Any:
    """`(min(x), max(x))` in one pass.

    >>> minmax(np.int8([4, -9, 1]))
    (array(-9, dtype=int8), array(4, dtype=int8))
    """
    if out is None:
        return _minmax.call(x, None, None, axis, keepdims)
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise ValidationError(f"out is a {type(out).__name__}; use a tuple of two arrays")
    return _minmax.call(x, *out, axis, keepdims)


def argmin(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The int64 index of the first least value, or of the first NaN. Over several axes it is flat, in C order.

    >>> argmin([4, 9, 9, 1, 1])
    array(3)
    """
    return _argmin.call(x, out, axis, keepdims)


def argmax(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The index of the first greatest value, like `argmin`.

    >>> argmax([4, 9, 9, 1, 1])
    array(1)
    """
    return _argmax.call(x, out, axis, keepdims)


def sort(x: Any, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Any:
    """`(values, int64 indices)` along `axis`, or of the flattened `x` for `None`.

    The sort is always stable, and NaN comes last in either direction.

    >>> sort(np.uint8([4, 9, 9, 1]), descending=True)
    (array([9, 9, 4, 1], dtype=uint8), array([1, 2, 0, 3]))
    """
    if axis is None:
        x = _flattened(x)
    return _sort.call(x, None, None, axis, descending, stable)


def topk(x: Any, k: int, axis: int | None = -1, *, largest: bool = True) -> Any:
    """The first `k` values and indices of `sort(x, axis, descending=largest)`.

    >>> topk(np.uint8([4, 9, 9, 1]), 2)
    (array([9, 9], dtype=uint8), array([1, 2]))
    """
    if axis is None:
        x = _flattened(x)
    return _topk.call(x, None, None, k, axis, largest)


def _flattened(x: Any) -> Any:
    return (x if hasattr(x, "reshape") else as_tensor(x, "x")).reshape(-1)
