"""Lining up tensors and per-channel parameters with the loops over a shape."""

import math
from collections.abc import Sequence

import numpy as np

from fastk.core.tensor_info import Shape, TensorInfo, broadcast_strides
from fastk.jit.vec import Spread
from fastk.window.space import Loop

CACHE_LINE = 64
#: An operand that no loop steps through.
ABSENT = TensorInfo((), "uint8")


def _blocking(operand: TensorInfo | Spread) -> tuple[int, int] | None:
    if isinstance(operand, TensorInfo) or (operand.block_size or 1) == 1 or operand.values.shape[operand.axis] < 2:
        return None
    return operand.axis, operand.block_size or 1


def with_one_blocking(spreads: Sequence[Spread], shape: Shape) -> list[Spread]:
    """Loops can follow one kind of blocks, so parameters in any other are repeated for each element."""
    first = next(filter(None, map(_blocking, spreads)), None)
    return [
        spread
        if (blocking := _blocking(spread)) is None or blocking == first
        else Spread(spread.values.take(np.arange(shape[blocking[0]]) // blocking[1], blocking[0]))
        for spread in spreads
    ]


def loops_over(shape: Shape, operands: Sequence[TensorInfo | Spread]) -> list[Loop]:
    """A loop for each axis of `shape`, or two for one along which parameters change in blocks."""
    by_axis = list(zip(*[_strides(operand, len(shape)) for operand in operands], strict=True))
    loops = [Loop(extent, steps) for extent, steps in zip(shape, by_axis, strict=True)]
    blockings = [_blocking(operand) for operand in operands]
    for axis, size in set(filter(None, blockings)):
        count, last_block = divmod(shape[axis], size)
        pairs = list(zip(by_axis[axis], blockings, strict=True))
        inner = tuple([0 if blocked else step for step, blocked in pairs])
        outer = tuple([step if blocked else step * size for step, blocked in pairs])
        loops[axis] = Loop(size, inner, in_block=last_block > 0)
        loops.append(Loop(count + (last_block > 0), outer, last_block))
    return loops


def _strides(operand: TensorInfo | Spread, ndim: int) -> Shape:
    if isinstance(operand, TensorInfo):
        return operand.broadcast_strides(ndim)
    values = operand.values
    return broadcast_strides(values.shape, values.strides, values.itemsize, ndim)


def cached_bytes(info: TensorInfo) -> int:
    """What passes through the cache: the gaps between close elements do too, and repeated elements only once."""
    if info.strides is None:
        return info.size * info.data_type.itemsize
    moving = [
        (abs(step), extent) for step, extent in zip(info.strides, info.shape, strict=True) if step and extent != 1
    ]
    pitch = min([step for step, _ in moving], default=0)
    return math.prod([extent for _, extent in moving]) * max(min(pitch, CACHE_LINE), info.data_type.itemsize)
