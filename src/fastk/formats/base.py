"""`Codec`: what every number format supplies, and `CodedFormat`, a `Format` that is its own codec."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

from fastk.arithmetic.rounding import Rounding
from fastk.core.data_type import Format
from fastk.core.status import ValidationError
from fastk.ir.lane import Lane
from fastk.ir.vec import Vec

Arithmetic: TypeAlias = Callable[..., Vec]


class Codec(ABC):
    """Conversions between a format's stored bits and float32 or float64 lanes."""

    #: Whether `decode` is known not to fail.
    decodes_every_code = True

    @abstractmethod
    def decode(self, stored: Vec, lane: Lane) -> Vec: ...

    @abstractmethod
    def encode(self, value: Vec, saturate: bool | None) -> Vec: ...

    def rounded(self, value: Vec, rounding: Rounding) -> Vec:
        """Values for `encode` that leave it nothing to round. They may lie beyond the finite range."""
        raise ValidationError(f"rounding is '{rounding}', but {self} has a rounding of its own; leave it out")

    def kept_in_range(self, name: str, value: Vec, operands: Sequence[Vec]) -> Vec:
        """The `value` of an operation, for a format that must not see it overflow or underflow its lane."""
        return value

    def own_arithmetic(self, name: str) -> Arithmetic | None:
        return None


class CodedFormat(Format, Codec):
    """The format of a `CustomTensor`."""
