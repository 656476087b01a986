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
        """`value`, rounded by `rounding` so that `encode` has nothing left to round. It may exceed the finite range."""
        raise ValidationError(f"rounding is '{rounding}', but {self} has a rounding of its own; leave it out")

    def kept_in_range(self, name: str, value: Vec, operands: Sequence[Vec]) -> Vec:
        """The result `value` of the operation `name`. A format that never overflows or underflows clamps it here."""
        return value

    def own_arithmetic(self, name: str) -> Arithmetic | None:
        return None


class CodedFormat(Format, Codec):
    """The format of a `CustomTensor`."""
