"""`Operand`: a tensor as arithmetic sees it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from fastk.core.numbers import Numbers
from fastk.core.scalars import Scalar
from fastk.core.tensor_info import TensorInfo
from fastk.ir.vec import Vec


class Operand(NamedTuple):
    """A tensor's description, and its elements in their `storage_lane`."""

    info: TensorInfo
    stored: Vec


OperandLike: TypeAlias = Operand | Scalar


def numbers_of(source: OperandLike) -> Sequence[Scalar]:
    """A number, the entries of a list of numbers, or nothing for a tensor that has a type."""
    if not isinstance(source, Operand):
        return (source,)
    return source.info.data_type.values if isinstance(source.info.data_type, Numbers) else ()


def arrays_of(sources: Sequence[OperandLike]) -> list[Operand]:
    """The operands that have a type."""
    return [source for source in sources if isinstance(source, Operand) and not numbers_of(source)]


def infos_of(sources: Sequence[OperandLike]) -> list[TensorInfo]:
    return [source.info for source in sources if isinstance(source, Operand)]
