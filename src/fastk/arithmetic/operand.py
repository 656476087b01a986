"""`Operand`: a tensor as arithmetic sees it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fastk.core.numbers import Numbers
from fastk.core.scalars import Scalar
from fastk.core.tensor_info import TensorInfo
from fastk.ir.lane import Lane
from fastk.ir.vec import Vec


class Operand(NamedTuple):
    """A tensor's description, and its elements in their `storage_lane`."""

    info: TensorInfo
    stored: Vec


class Decoded(NamedTuple):
    """What the bits of a packed tensor mean. Each element is `steps * scale + offset`, in float32."""

    codes: Vec
    steps: Vec
    scale: Vec
    offset: Vec | None = None


class Unpacked(Operand):
    """The float32 values of a packed tensor. They combine with plain arrays, and with quantized ones."""

    #: What the values follow from, if they come straight from the tensor's arrays.
    decoded: Decoded | None = None


OperandLike: TypeAlias = Operand | Scalar


def numbers_of(source: OperandLike) -> Sequence[Scalar]:
    """A number, the entries of a list of numbers, or nothing for a tensor that has a type."""
    if not isinstance(source, Operand):
        return (source,)
    return source.info.data_type.values if isinstance(source.info.data_type, Numbers) else ()


def arrays_of(sources: Sequence[OperandLike]) -> list[Operand]:
    """The operands that have a type."""
    return [source for source in sources if isinstance(source, Operand) and not numbers_of(source)]


def with_info(operand: Operand, info: TensorInfo) -> Operand:
    """The same elements under another description. A subclass keeps what else it knows."""
    copy = operand._replace(info=info)
    getattr(copy, "__dict__", {}).update(getattr(operand, "__dict__", {}))
    return copy


def infos_of(sources: Sequence[OperandLike]) -> list[TensorInfo]:
    return [source.info for source in sources if isinstance(source, Operand)]


def looked_up(index: Vec, entries: Sequence[float], lane: Lane) -> Vec:
    """`entries[index]`. The length of a table selects code, so it is padded to a power of two."""
    if len(entries) == 1:
        return Vec.parameter(entries[0], lane)
    table = np.zeros(max(16, 1 << (len(entries) - 1).bit_length()), f"{lane.kind}{lane.itemsize}")
    table[: len(entries)] = entries
    return index.lookup(table, lane)
