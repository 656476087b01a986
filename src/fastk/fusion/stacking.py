"""`stack`: channels or planes as one array."""

from collections.abc import Sequence
from typing import Any

from fastk.core.operators import FUNCTIONS
from fastk.core.scalars import as_index
from fastk.core.status import ValidationError
from fastk.fusion.fused import fuse
from fastk.fusion.tape import is_tensor
from fastk.kernels.function import Symbolic
from fastk.kernels.steps import MAX_CHANNELS, STACKS


def stack(values: Sequence[Any], axis: int = -1, *, out: Any = None) -> Any:
    """`values`, a list of up to 16 arrays or numbers that broadcast, side by side along a new last axis.

    With `axis=0` they become planes instead. The result has their common type, or that of `out`. In a fused body
    this costs no pass of its own.

    >>> stack([np.uint8([1, 2]), np.uint8([3, 4]), 255])
    array([[  1,   3, 255],
           [  2,   4, 255]], dtype=uint8)
    """
    if not isinstance(values, list | tuple) or not 1 <= len(values) <= MAX_CHANNELS:
        raise ValidationError(
            f"values is a {type(values).__name__}; use a list of 1 to {MAX_CHANNELS} arrays or numbers"
        )
    if as_index(axis, "axis") not in _STACKED:
        raise ValidationError(f"axis is {axis}; use -1 to interleave the values, or 0 for planes")
    for each in values:
        if isinstance(each, Symbolic):
            return each.tape.record(STACKS[len(values)], values, [out], {"axis": axis})
    if not any(is_tensor(each) or isinstance(each, tuple) for each in values):
        raise ValidationError("values has no array; give at least one array, or use np.array")
    return _STACKED[axis](*[list(each) if isinstance(each, tuple) else each for each in values], out=out)


FUNCTIONS["stack"] = stack
#: Outside a fused body, `stack` is a fused body of its own.
_STACKED = {-1: fuse(lambda *values: stack(values, -1)), 0: fuse(lambda *values: stack(values, 0))}
