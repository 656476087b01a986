"""`stack`: channels or planes as one array."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.fusion import views
from fastk.fusion.fused import fuse
from fastk.fusion.tape import is_tensor
from fastk.kernels.function import Symbolic


def stack(values: Sequence[Any], axis: int = -1, *, out: Any = None) -> Any:
    """`values`, a list of arrays or numbers that broadcast, side by side along a new last axis.

    With `axis=0` they become planes instead. The result has their common type, or that of `out`. In a fused body
    this costs no pass of its own.

    >>> stack([np.uint8([1, 2]), np.uint8([3, 4]), 255])
    array([[  1,   3, 255],
           [  2,   4, 255]], dtype=uint8)
    """
    if not isinstance(values, list | tuple) or not values:
        raise ValidationError(f"values is a {type(values).__name__}; use a list of one or more arrays or numbers")
    if any(isinstance(each, Symbolic) for each in values):
        if out is not None:
            raise ValidationError(
                "out= has no place inside a fused function; return the value, and give out= to the call"
            )
        return views.stack(values, axis)
    if not any(is_tensor(each) or isinstance(each, tuple) for each in values):
        raise ValidationError("values has no array; give at least one array, or use np.array")
    return _stacking(as_index(axis, "axis"))(
        *[list(each) if isinstance(each, tuple) else each for each in values], out=out
    )


@lru_cache(maxsize=64)
def _stacking(axis: int) -> Any:
    """Outside a fused body, `stack` is a fused body of its own."""
    return fuse(lambda *values: views.stack(values, axis))
