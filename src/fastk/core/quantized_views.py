"""How per-axis and blocked parameters follow a tensor that is indexed, reshaped or transposed.

Each function takes parameters with a non-negative axis, the tensor's old shape, and the change.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fastk.core.quantization import QuantizationInfo
from fastk.core.status import ValidationError

Shape = tuple[int, ...]


def _mapped(
    q: QuantizationInfo, change: Callable[[Any], Any], axis: int | None, block_size: int | None
) -> QuantizationInfo:
    return QuantizationInfo(change(q.scale), change(q.zero_point), axis, block_size, q.code_type)


def transposed(q: QuantizationInfo, shape: Shape, order: Shape) -> QuantizationInfo:
    axis = order.index(q.axis)
    return _mapped(q, lambda values: values.transpose(order) if q.block_size else values, axis, q.block_size)


def reshaped(q: QuantizationInfo, shape: Shape, new_shape: Shape) -> QuantizationInfo:
    assert q.axis is not None
    # The quantized axis survives where a new one has its length, and as many elements after it.
    length, inner = shape[q.axis], math.prod(shape[q.axis + 1 :])
    for axis, extent in enumerate(new_shape):
        if extent == length and math.prod(new_shape[axis + 1 :]) == inner:
            blocks = (*new_shape[:axis], q.scale.shape[q.axis], *new_shape[axis + 1 :]) if q.block_size else -1
            return _mapped(q, operator.methodcaller("reshape", blocks), axis, q.block_size)
    raise ValidationError(
        f"reshaping {shape} to {new_shape} would split or merge the quantized axis {q.axis}; "
        "keep that axis whole, or dequantize first"
    )


def indexed(q: QuantizationInfo, shape: Shape, key: Any) -> QuantizationInfo:
    assert q.axis is not None
    items = one_item_per_axis(key, len(shape))
    place = [at for at, item in enumerate(items) if item is not None][q.axis]
    # The indices that are taken along the quantized axis. A single integer drops that axis.
    picked = np.arange(shape[q.axis])[items[place]]
    keeps_axis = picked.ndim > 0
    new_axis = sum(not isinstance(item, int) for item in items[:place]) if keeps_axis else None
    if not q.block_size:
        return _mapped(q, lambda values: values[picked], new_axis, None)

    # Where the selection cuts across blocks, each element keeps its parameters in a block of one.
    blocks, block_size = picked.reshape(-1) // q.block_size, 1
    new_blocks = blocks[:: q.block_size]
    if keeps_axis and np.array_equal(new_blocks.repeat(q.block_size)[: picked.size], blocks):
        blocks, block_size = new_blocks, q.block_size
    items[place] = slice(None) if keeps_axis else 0

    def select(values: Any) -> Any:
        return values.take(blocks, q.axis)[tuple(items)]

    return _mapped(q, select, new_axis or 0, block_size if select(q.scale).ndim else None)


def one_item_per_axis(key: Any, ndim: int) -> list[Any]:
    """`key` without an ellipsis, and with a slice for each axis that it leaves out."""
    items = [_as_int_if_index(item) for item in (key if isinstance(key, tuple) else (key,))]
    arrays = [item for item in items if item is not None and type(item) not in (int, slice, type(...))]
    if arrays and (len(arrays) > 1 or np.ndim(arrays[0]) != 1 or any(type(item) is int for item in items)):
        raise ValidationError(
            "this index would scatter the parameters of a per-axis or blocked QTensor; use integers and "
            "slices, or one vector of indices among slices, or dequantize first"
        )
    missing = ndim - sum(item is not None and item is not ... for item in items)
    gap = next((place for place, item in enumerate(items) if item is ...), len(items))
    return [*items[:gap], *[slice(None)] * missing, *items[gap + 1 :]]


def _as_int_if_index(item: Any) -> Any:
    """Like NumPy, take anything but a bool that has `__index__` as an integer, such as a torch tensor of one."""
    try:
        return item if isinstance(item, bool) else operator.index(item)
    except TypeError:
        return item
