"""What the loads and variables of a program read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy.typing as npt

from fastk.core.quantization import QuantizationInfo
from fastk.core.tensor_info import TensorInfo

#: Axes that count from the end, each with the one index that is taken along it.
Picks: TypeAlias = tuple[tuple[int, int], ...]


class Source(NamedTuple):
    """What a load reads: a tensor among the sources, or a part of it."""

    place: int
    picks: Picks = ()
    #: Whether its axes are those that a reduction keeps, instead of the work's last ones.
    lacks_reduced: bool = False


class Count(NamedTuple):
    """What a load of an `INDEX` reads: the number of elements along these axes."""

    axes: tuple[int, ...]


class Parameters(NamedTuple):
    """What a load reads: the array of a tensor's scales (0) or zero points (1)."""

    quantization: QuantizationInfo
    part: int
    #: For each axis of that array, the work's axis counted from the end, or `None` where the tensor has one element.
    axes: tuple[int | None, ...]

    @staticmethod
    def of(info: TensorInfo, part: int = 0, axes: Sequence[int] = ()) -> Parameters:
        """`axes` are the tensor's own, unless they are the last ones."""
        q, axes = info.quantization, axes or range(-info.ndim, 0)
        assert q is not None and q.axis is not None
        moving = tuple([None if extent == 1 else axis for axis, extent in zip(axes, info.shape, strict=True)])
        return Parameters(q, part, moving if q.block_size else (moving[q.axis],))


class Channels:
    """What a load reads: the plan's own array of a value for each index along `axis`."""

    def __init__(self, values: npt.NDArray[Any], axis: int) -> None:
        self.values, self.axis = values, axis


class Field(NamedTuple):
    """What a variable reads: a field of the `ValueWords` that the call has at a position."""

    position: int
    name: str
