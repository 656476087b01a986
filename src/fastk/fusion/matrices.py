"""`@` with a small matrix in a fused body: sums of channels times its entries, stacked."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from fastk.core.numbers import is_value
from fastk.core.status import ValidationError
from fastk.fusion import views
from fastk.fusion.placeholder import actual
from fastk.ir.sizes import Facts, value_of
from fastk.kernels.function import Symbolic
from fastk.kernels.steps import View
from fastk.kernels.views.nodes import Node, from_end

_MOST_ENTRIES, _MOST_RESULTS = 256, 16


@dataclass(frozen=True)
class _OfLength(View):
    """Its operand, which must have `length` elements along `axis`. So the trace need not know its shape."""

    axis: int
    length: int

    def node(self, operands: Sequence[Node], facts: Facts) -> Node:
        (x,) = operands
        if not facts.equal(extent := x.shape[from_end(self.axis, len(x.shape))], self.length):
            raise ValidationError(f"@ got {value_of(extent)} channels, but its matrix is for {self.length}")
        return x


def matmul(a: Any, b: Any) -> Any:
    """As in NumPy. Floats are added in the order of the channels."""
    tape = next(each for each in (a, b) if isinstance(each, Symbolic)).tape
    if _is_small(b, results_along=-1):
        x, rows, axis = tape.traced(a), _entries(tape, b, beside=a), -1
        columns: Any = list(zip(*rows, strict=True)) if _is_sequence(rows[0]) else None
    elif _is_small(a, results_along=0):
        x, rows = tape.traced(b), _entries(tape, a, beside=b)
        columns, axis = rows if _is_sequence(rows[0]) else None, -min(x.ndim, 2)
    else:
        raise ValidationError(
            f"@ takes a vector or matrix of up to {_MOST_ENTRIES} entries that gives up to {_MOST_RESULTS} channels, "
            f"but got the shapes {_shape(a)} and {_shape(b)}; use fastk.dot"
        )
    count = len(columns[0] if columns else rows)
    x = views.recorded(_OfLength(axis, count), x)
    channels = [x[..., at] if axis == -1 else x[..., at, :] for at in range(count)]
    sums = [reduce(operator.add, map(operator.mul, channels, weights)) for weights in columns or [rows]]
    return views.stack(sums, axis) if columns else sums[0]


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or getattr(type(value), "is_list", False)


def _shape(value: Any) -> tuple[int, ...]:
    if is_value(actual(value)):
        return ()
    if not _is_sequence(value):
        return tuple(getattr(value, "shape", ()))
    if len(shapes := set(map(_shape, value))) > 1:
        raise ValidationError("the rows of the matrix of @ have different lengths")
    return len(value), *next(iter(shapes), ())


def _is_small(value: Any, results_along: int) -> bool:
    shape = _shape(value)
    return (
        len(shape) in (1, 2)
        and 0 < math.prod(shape) <= _MOST_ENTRIES
        and (len(shape) == 1 or shape[results_along] <= _MOST_RESULTS)
    )


def _entries(tape: Any, matrix: Any, beside: Any) -> Sequence[Any]:
    """The matrix as nested lists: of numbers if it is a list itself, and otherwise of arrays without axes."""
    if _is_sequence(matrix):
        return [_entries(tape, each, beside) if _is_sequence(each) else each for each in matrix]
    shape, whole = _shape(matrix), tape.traced(matrix)
    is_wide = whole.dtype.kind in "iu" and whole.dtype.itemsize > 2 and tape.traced(beside).dtype.kind in "iub"
    if is_wide and (numbers := tape.elements_of(matrix)) is not None:
        # As arrays, these would need products of 128 bits. One entry times 0 keeps their type in each sum.
        typing = whole[(0,) * len(shape)] * 0
        return [typing + each if len(shape) == 1 else [typing + entry for entry in each] for each in numbers]
    entries = np.empty(shape, object)
    for place in np.ndindex(shape):
        entries[place] = whole[place]
    return entries.tolist()  # type: ignore[no-any-return]
