"""The kinds of codes that a scheme may have. Each turns *steps*, which are values over their scale, into bits."""

import functools
import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastk.arithmetic.rounding import Dither, Rounding, rounded_to
from fastk.core.data_type import DataType, Format, Kind, element_type
from fastk.core.policies import RoundingPolicy
from fastk.core.status import ValidationError
from fastk.formats import codec
from fastk.formats.minifloat import BUILT_IN, Minifloat
from fastk.formats.posit import Posit
from fastk.formats.registry import UserFormat
from fastk.ir.lane import F32, I8, I32, U8, storage_lane
from fastk.ir.vec import Vec, VecLike

EVEN = RoundingPolicy.TO_NEAREST_EVEN
_MOST_LISTED = 64
#: The last place of a float32 near this one is 1.
_CARRIER = 1.5 * 2.0**23


class Codes(ABC):
    """Each kind supplies these four as fields or as properties."""

    bits: int
    #: What a scheme shows as its `code_type`.
    code_type: Any
    #: The type of an array of unpacked codes.
    element: DataType
    #: The largest value that a code has.
    largest: float

    @property
    def peak(self) -> float:
        """The value to which a block's largest magnitude is scaled by default."""
        return self.largest

    @property
    def reaches(self) -> tuple[VecLike, VecLike]:
        """How far the codes' values reach below zero, and above it."""
        return self.largest, self.largest

    @property
    def magnitude(self) -> VecLike:
        """The largest magnitude of a code's value, whatever its zero point."""
        return self.largest

    @property
    def numbers(self) -> Sequence[float]:
        """What an encoder reads as data, so that it does not select machine code."""
        return ()

    def reading(self, number: Callable[[int], Vec]) -> "Codes":
        """These codes, ready to encode. `number` reads their `numbers`, counting from 1."""
        return self

    @abstractmethod
    def encode(self, steps: Vec, rounding: Rounding) -> Vec:
        """Saturated codes, in the low bits of their storage. NaN gives some code, the same on every CPU."""

    def encode_within(self, steps: Vec, rounding: Rounding, most: Vec) -> Vec:
        """The same as `encode`, and perhaps faster, for a block whose steps are at `most` so large."""
        return self.encode(steps, rounding)

    @abstractmethod
    def decode(self, stored: Vec) -> Vec:
        """The float32 values of unsigned codes."""

    def nearest(self, values: Vec, factor: Vec) -> Vec:
        """The values of the codes nearest to `values * factor`. For `Floats`, neither may be negative."""
        return self.decode(self.encode(values * factor, EVEN))

    def unpacked(self, stored: Vec) -> Vec:
        """The bits of packed codes, as an array of the type `element` stores them."""
        return stored


@dataclass(frozen=True)
class Integers(Codes):
    """`zero` is the code that stands for 0. It is a `Vec` where each block has its own zero point."""

    bits: int
    signed: bool
    zero: VecLike = 0

    @property
    def code_type(self) -> Any:
        return element_type(self._name) if self.bits in (2, 4, 8) else self._name

    @property
    def element(self) -> DataType:  # type: ignore[override]
        return self.code_type if self.bits in (2, 4) else self.byte

    @property
    def byte(self) -> DataType:
        """The one-byte type that holds a code or a zero point."""
        return DataType.S8 if self.signed else DataType.U8

    @property
    def _name(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}"

    @property
    def lowest(self) -> int:
        return -self.signed << self.bits - 1

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    @property
    def largest(self) -> float:  # type: ignore[override]
        return (1 << self.bits - 1) - 1

    @property
    def reaches(self) -> tuple[VecLike, VecLike]:
        return self.zero - self.lowest, self.highest - self.zero

    @property
    def magnitude(self) -> VecLike:
        return (1 << self.bits) - 1 if isinstance(self.zero, Vec) else max(self.reaches)

    def with_zero(self, zero: VecLike) -> "Integers":
        return Integers(self.bits, self.signed, zero)

    def clamped(self, steps: Vec) -> Vec:
        return steps.max(self.lowest - self.zero).min(self.highest - self.zero)

    def encode(self, steps: Vec, rounding: Rounding) -> Vec:
        return self._narrowed(rounded_to(self.clamped(steps), I32, rounding))

    def encode_within(self, steps: Vec, rounding: Rounding, most: Vec) -> Vec:
        """Bytes are cheaper to clamp than floats. Only a block whose scale has saturated can overflow on the way."""
        unclamped = self._narrowed(rounded_to(steps, I32, rounding)).max(self.lowest).min(self.highest)
        return self.encode(steps, rounding).or_estimate(unclamped, ~(most < 2.0**30))

    def _narrowed(self, steps: Vec) -> Vec:
        """The bytes of whole `steps` from the zero point."""
        zero = self.zero.to(I32) if isinstance(self.zero, Vec) else self.zero
        return (steps + zero).saturate_to(storage_lane(self.byte))

    def _signed(self, stored: Vec) -> Vec:
        sign = -self.lowest
        return ((stored ^ sign) - sign).view(I8)

    def decode(self, stored: Vec) -> Vec:
        if isinstance(self.zero, Vec):
            return (self._signed(stored) if self.signed else stored).to(I32).to(F32) - self.zero
        if self.signed:
            stored = self._signed(stored)
        elif self.zero:
            stored = (stored - self.zero).view(I8)
        return stored.to(I32).to(F32)

    def nearest(self, values: Vec, factor: Vec | None = None) -> Vec:
        """The sum is rounded to a whole number. Clamping its bits spares the CPU's few units for floats."""
        total = values + _CARRIER if factor is None else values.fma(factor, _CARRIER)
        low, high = ((Vec.constant(_CARRIER + end, F32) - self.zero).view(I32) for end in (self.lowest, self.highest))
        return total.view(I32).max(low).min(high).view(F32) - _CARRIER

    def unpacked(self, stored: Vec) -> Vec:
        return self._signed(stored) if self.element is DataType.S8 else stored


@dataclass(frozen=True)
class Floats(Codes):
    element: DataType

    @property
    def code_type(self) -> DataType:
        return self.element

    @property
    def bits(self) -> int:  # type: ignore[override]
        return self.element.bits

    @property
    def format(self) -> Minifloat:
        return BUILT_IN[self.element]  # type: ignore[return-value]

    @property
    def largest(self) -> float:  # type: ignore[override]
        return self.format.largest

    def encode(self, steps: Vec, rounding: Rounding) -> Vec:
        return self.format.encode_number(steps if rounding is EVEN else self.format.rounded(steps, rounding))

    def decode(self, stored: Vec) -> Vec:
        return self.format.decode(stored, F32)

    def nearest(self, values: Vec, factor: Vec) -> Vec:
        return self.format.nearest_magnitude(values * factor)


@dataclass(frozen=True)
class OfFormat(Codes):
    """A posit or a registered format."""

    code_type: Posit | UserFormat

    @property
    def bits(self) -> int:  # type: ignore[override]
        return self.code_type.bits

    @property
    def element(self) -> DataType:  # type: ignore[override]
        return DataType.U8 if self.bits <= 8 else DataType.U16

    @property
    def largest(self) -> float:  # type: ignore[override]
        format = self.code_type
        return min(-format.min_value if isinstance(format, Posit) else format.max_value, 2.0**127)

    @property
    def peak(self) -> float:
        """A posit loses precision beyond its first regime."""
        format = self.code_type
        return min(2.0 ** (1 << format.es), self.largest) if isinstance(format, Posit) else self.largest

    def encode(self, steps: Vec, rounding: Rounding) -> Vec:
        held = steps.max(max(self.code_type.min_value, -(2.0**127))).min(self.largest)
        return codec.encode(held, self.code_type, None, rounding)

    def decode(self, stored: Vec) -> Vec:
        return codec.decode(stored, self.code_type, F32)


@dataclass(frozen=True)
class Listed(Codes):
    """Ascending float32 values, whose indices are their codes. A tie rounds to the lower value."""

    code_type: tuple[float, ...]
    #: From `reading`: each code's value, and for each but the last the midpoint to the next and `1 / distance`.
    values: Sequence[Vec] = ()
    midpoints: Sequence[Vec] = ()
    slopes: Sequence[Vec] = ()

    @property
    def bits(self) -> int:  # type: ignore[override]
        return (len(self.code_type) - 1).bit_length()

    @property
    def element(self) -> DataType:  # type: ignore[override]
        return Integers(self.bits, False).element

    @property
    def largest(self) -> float:  # type: ignore[override]
        return max(-self.code_type[0], self.code_type[-1])

    @property
    def numbers(self) -> Sequence[float]:
        """Spare codes repeat the last value, and no value gets past their midpoints."""
        pairs, spare = list(itertools.pairwise(self.code_type)), (1 << self.bits) - len(self.code_type)
        midpoints = [(low + high) / 2 for low, high in pairs] + [math.inf] * spare
        slopes = [min(1 / (high - low), 2.0**127) for low, high in pairs] + [0] * spare
        return *self.code_type, *self.code_type[-1:] * spare, *midpoints, *slopes

    def reading(self, number: Callable[[int], Vec]) -> Codes:
        count = 1 << self.bits
        read = list(map(number, range(1, 3 * count - 1)))
        return Listed(self.code_type, read[:count], read[count : 2 * count - 1], read[2 * count - 1 :])

    @property
    def reaches(self) -> tuple[VecLike, VecLike]:
        return -self.values[0], self.values[-1]

    @property
    def magnitude(self) -> VecLike:
        return self.values[-1].max(-self.values[0])

    def encode(self, steps: Vec, rounding: Rounding) -> Vec:
        if isinstance(rounding, Dither):
            pairs = zip(self.values, self.slopes, strict=False)
            passed = [(steps - low) * slope > rounding.noise for low, slope in pairs]
        elif rounding is EVEN:
            passed = [steps > midpoint for midpoint in self.midpoints]
        else:
            raise ValidationError(f"rounding is '{rounding}', but listed values take the default or 'stochastic'")
        return functools.reduce(Vec.__add__, [each.to(I32) for each in passed]).saturate_to(U8)

    def decode(self, stored: Vec) -> Vec:
        spare = (1 << self.bits) - len(self.code_type)
        return stored.lookup(np.float32(self.code_type + self.code_type[-1:] * spare), F32)  # type: ignore[arg-type]

    def nearest(self, values: Vec, factor: Vec) -> Vec:
        steps, (nearest, *others) = values * factor, self.values
        for midpoint, value in zip(self.midpoints, others, strict=True):
            nearest = (steps > midpoint).select(value, nearest)
        return nearest


def as_integers(values: Sequence[float]) -> tuple[list[int], float] | None:
    """Whole numbers within a byte's span, and the power of two that makes `values` of them. `dot` is faster on such."""
    count = max([float(each).as_integer_ratio()[1] for each in values], default=1)
    if count > 1 << 16 or not 0 < len(values) <= _MOST_LISTED:
        return None
    whole = [int(each * count) for each in values]
    return (whole, 1 / count) if max(*whole, 0) - min(*whole, 0) <= 255 else None


def codes_for(code_type: Any) -> Codes:
    """The codes for a scheme's `code_type`. For unsigned integers, the middle code stands for 0."""
    if isinstance(code_type, tuple | list | np.ndarray):
        return _listed(code_type)
    name = code_type if isinstance(code_type, str) else ""
    if not re.fullmatch("u?int[2-8]", name):
        element = element_type(code_type, "code_type").plain
        if isinstance(element, Posit | UserFormat) and element.bits <= 16 and OfFormat(element).largest > 0:
            return OfFormat(element)
        if isinstance(element, DataType) and isinstance(BUILT_IN.get(element), Minifloat):
            return Floats(element)
        if isinstance(element, Format) or element.kind is not Kind.INTEGER or not 2 <= element.bits <= 8:
            raise ValidationError(
                f"code_type is {element}; use an integer of 2 to 8 bits, a signed float of at most 8, a format of at "
                "most 16 that has positive values, or a list of values"
            )
        name = element.dtype_name
    bits, signed = int(name[-1]), name.startswith("int")
    return Integers(bits, signed, 0 if signed else 1 << bits - 1)


def _listed(given: Any) -> Listed:
    try:
        with np.errstate(over="ignore"):
            values = tuple([float(np.float32(float(each))) for each in given])
    except (TypeError, ValueError, OverflowError):
        values = ()
    ascend = all(low < high for low, high in itertools.pairwise((-math.inf, *values, math.inf)))
    if not (ascend and 2 <= len(values) <= _MOST_LISTED):
        raise ValidationError(f"code_type is {given!r:.200}; list 2 to {_MOST_LISTED} finite values in ascending order")
    return Listed(values)
