"""IEEE-like floats, each described by one `Minifloat` record."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from fastk.arithmetic.floating import at_least, at_most
from fastk.arithmetic.rounding import Rounding, whole
from fastk.core.arrays import Array
from fastk.core.caching import cached_property
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.formats.base import Codec
from fastk.ir.lane import F32, F64, I8, I16, I32, U8, U16, U32, U64, Lane
from fastk.ir.vec import Vec

_F32_FRACTION, _F32_BIAS, _F32_INFINITY = 23, 127, 0x7F800000


class Specials(Enum):
    """Which codes are not finite numbers."""

    IEEE = auto()  # The top exponent holds the infinities and NaNs.
    NAN_AT_TOP = auto()  # The largest magnitude is NaN.
    NAN_AT_NEGATIVE_ZERO = auto()
    NONE = auto()


@dataclass(frozen=True)
class Minifloat(Codec):
    """A sign, an exponent and a fraction in at most a byte, with subnormals."""

    exponent_bits: int
    fraction_bits: int
    bias: int
    specials: Specials

    @cached_property
    def sign_bit(self) -> int:
        return 1 << self.exponent_bits + self.fraction_bits

    @cached_property
    def largest_code(self) -> int:
        reserved = {Specials.IEEE: 1 << self.fraction_bits, Specials.NAN_AT_TOP: 1}
        return self.sign_bit - 1 - reserved.get(self.specials, 0)

    @property
    def largest(self) -> float:
        return self.magnitude(self.largest_code)

    def magnitude(self, code: int) -> float:
        """The value of an unsigned code, were it finite."""
        exponent = max(code >> self.fraction_bits, 1)
        significand = code - (exponent - 1 << self.fraction_bits)
        return math.ldexp(significand, exponent - self.bias - self.fraction_bits)

    @cached_property
    def _upper_halves(self) -> Array:
        """The upper 16 bits of each code's value as a float32. The lower 16 are always zero."""
        values = np.full(self.sign_bit, np.nan, np.float32)
        values[: self.largest_code + 1] = [self.magnitude(code) for code in range(self.largest_code + 1)]
        if self.specials is Specials.IEEE:
            values[self.largest_code + 1] = np.inf
        values = np.concatenate([values, -values])
        if self.specials is Specials.NAN_AT_NEGATIVE_ZERO:
            values[self.sign_bit] = -np.nan
        return (values.view(np.uint32) >> 16).astype(np.uint16)

    def decode(self, stored: Vec, lane: Lane) -> Vec:
        """Where it can, this moves a byte's fields to where float16 has them, which is faster than a table of 256."""
        if self.sign_bit < 0x80 or self.largest_code >> self.fraction_bits == 31:
            return _from_upper_half(stored.lookup(self._upper_halves, U16)).to(lane)
        shift = 10 - self.fraction_bits
        half = (stored.view(I8).to(I16) << shift) & (0x8000 | 0x7F << shift)
        if self.specials is Specials.NAN_AT_NEGATIVE_ZERO:
            half = half.equal(0x8000).select(0xFE00, half)
        elif self.exponent_bits < 5:
            half = ((half & 0x7FFF) > self.largest_code << shift).select(half | 0x7C00, half)
        return (half.view(U16).from_half() * 2.0 ** (15 - self.bias)).to(lane)

    def encode_number(self, value: Vec) -> Vec:
        """`encode` with saturation, for float32s other than NaN."""
        code = (self._nearest_code(abs(value).min(self.largest)).view(I32) & 255).saturate_to(U8)
        # Narrowing with saturation keeps the sign, and bytes take fewer instructions.
        sign = value.view(I32).saturate_to(I8).view(U8) >> 8 - self.sign_bit.bit_length() & self.sign_bit
        if self.specials is Specials.NAN_AT_NEGATIVE_ZERO:
            return code.equal(0).select(code, code | sign)
        return code | sign

    def nearest_magnitude(self, magnitude: Vec) -> Vec:
        """The saturated value nearest to a float32 that is not negative."""
        binade = (magnitude.view(U32) & _F32_INFINITY).view(F32).max(2.0 ** (1 - self.bias))
        carrier = (binade.view(U32) + (_F32_FRACTION - self.fraction_bits << _F32_FRACTION)).view(F32)
        return (magnitude + carrier - carrier).min(self.largest)

    def encode(self, value: Vec, saturate: bool | None) -> Vec:
        value = _narrowed(value)
        if saturate is None:
            overflows = self.specials is Specials.IEEE
        else:
            overflows = not saturate and self.specials is not Specials.NONE
        # Infinity, or else NaN, is the code after the largest.
        code = self._nearest_code(abs(value).min(self.magnitude(self.largest_code + overflows)))
        sign = value.view(U32) >> 32 - self.sign_bit.bit_length() & self.sign_bit
        if self.specials is Specials.NAN_AT_NEGATIVE_ZERO:
            signed = (code & 0xFF).equal(0).select(code, code | sign)
            return value.is_nan().select(self.sign_bit, signed).to(U8)
        if self.specials is Specials.NONE:
            # ml_dtypes makes NaN the zero of the other sign, but the sign of a computed NaN varies by CPU.
            zero = sign ^ self.sign_bit if saturate is False else 0
            return value.is_nan().select(zero, code | sign).to(U8)
        quiet = 1 << self.fraction_bits - 1 if self.specials is Specials.IEEE else 0
        return (value.is_nan().select(self.largest_code + 1 + quiet, code) | sign).to(U8)

    def rounded(self, value: Vec, rounding: Rounding) -> Vec:
        return _on_grid(value, rounding, self.fraction_bits, 2.0 ** (1 - self.bias), self.largest)

    def _nearest_code(self, magnitude: Vec) -> Vec:
        """Lanes whose low byte is the code nearest to `magnitude`.

        Adding a float whose last place is the format's own makes the CPU round, subnormals included.
        That float carries the exponent's share of the code in its low bits, so the sum ends in the code.
        """
        dropped = _F32_FRACTION - self.fraction_bits
        smallest = _F32_BIAS + 1 - self.bias << _F32_FRACTION
        binade = (magnitude.view(U32) & _F32_INFINITY).max(smallest)
        offset = (dropped << _F32_FRACTION) - (smallest >> dropped)
        return (magnitude + (binade + offset + (binade >> dropped)).view(F32)).view(U32)


@dataclass(frozen=True)
class WideFloat(Codec):
    """A float of 16 bits or more, which the CPU converts itself or which is the upper half of a float32."""

    element: DataType
    fraction_bits: int
    bias: int

    @property
    def largest(self) -> float:
        return math.ldexp(2 - 2.0**-self.fraction_bits, self.bias)

    def rounded(self, value: Vec, rounding: Rounding) -> Vec:
        if self.element.bits >= value.lane.bits:
            return value
        return _on_grid(value, rounding, self.fraction_bits, 2.0 ** (1 - self.bias), self.largest)

    def decode(self, stored: Vec, lane: Lane) -> Vec:
        if self.element is DataType.F16:
            stored = stored.from_half()
        elif self.element is DataType.BF16:
            stored = _from_upper_half(stored)
        return stored.to(lane)

    def encode(self, value: Vec, saturate: bool | None) -> Vec:
        value = _narrowed(value) if self.element.bits == 16 else value.to(Lane("f", self.element.bits))
        if saturate:
            value = at_least(at_most(value, self.largest), -self.largest)
        if self.element is DataType.F16:
            return value.to_half()
        return _to_upper_half(value) if self.element is DataType.BF16 else value


class PowerOfTwo(Codec):
    """E8M0: the byte `b` is `2**(b - 127)`, and 255 is NaN. It has neither a sign nor a zero."""

    largest = 2.0**127

    def decode(self, stored: Vec, lane: Lane) -> Vec:
        power = (stored.to(U32) << _F32_FRACTION).max(1 << _F32_FRACTION - 1)
        return power.equal(_F32_INFINITY).select(math.nan, power.view(F32)).to(lane)

    def encode(self, value: Vec, saturate: bool | None) -> Vec:
        is_held = value > 0 if saturate is False else value >= 0
        size = abs(_narrowed(value)).min(math.inf if saturate is False else self.largest)
        code = (size < 1.5 / self.largest).select(0, size.view(U32) + (1 << _F32_FRACTION - 1) >> _F32_FRACTION)
        return is_held.select(code, 255).to(U8)

    def rounded(self, value: Vec, rounding: Rounding) -> Vec:
        power = _on_grid(value, rounding, 0, 1 / self.largest, self.largest)
        return (value > 0).select(power.max(1 / self.largest), value)


def _on_grid(value: Vec, rounding: Rounding, fraction_bits: int, least_normal: float, largest: float) -> Vec:
    """`value`, rounded to the precision of a narrower float. As in IEEE 754, rounding toward zero never overflows."""
    power = (value.view(Lane("u", value.lane.bits)) & -1 << value.lane.fraction_bits).view(value.lane)
    place = abs(power).max(least_normal).min(2.0 ** (math.frexp(largest)[1] - 1)) * 2.0**-fraction_bits
    result = (whole(value / place, rounding) * place).copysign(value)
    if rounding in (RoundingPolicy.TO_ZERO, RoundingPolicy.FLOOR):
        result = result.min(largest)
    if rounding in (RoundingPolicy.TO_ZERO, RoundingPolicy.CEIL):
        result = result.max(-largest)
    return (abs(value) < math.inf).select(result, value)


def _from_upper_half(bits: Vec) -> Vec:
    return Vec.constant(0, U16).join(bits).view(F32)


def _to_upper_half(value: Vec) -> Vec:
    bits = value.view(U32)
    rounded = bits + 0x7FFF + (bits >> 16 & 1)
    return (value.is_nan().select(bits | 1 << 22, rounded) >> 16).to(U16)


def _narrowed(value: Vec) -> Vec:
    """A float32 that rounds to every float of 16 bits or fewer as `value` does.

    It is `value` rounded to odd at 13 bits: two more than float16 has, and few enough to be exact
    in float32 wherever bfloat16 is not zero.
    """
    if value.lane == F32:
        return value
    bits, dropped = value.view(U64), (1 << 40) - 1
    return ((bits | (bits & dropped) + dropped) & ~dropped).view(F64).to(F32)


BUILT_IN: dict[DataType, Codec] = {
    DataType.F4_E2M1FN: Minifloat(2, 1, 1, Specials.NONE),
    DataType.F6_E2M3FN: Minifloat(2, 3, 1, Specials.NONE),
    DataType.F6_E3M2FN: Minifloat(3, 2, 3, Specials.NONE),
    DataType.F8_E3M4: Minifloat(3, 4, 3, Specials.IEEE),
    DataType.F8_E4M3: Minifloat(4, 3, 7, Specials.IEEE),
    DataType.F8_E4M3B11FNUZ: Minifloat(4, 3, 11, Specials.NAN_AT_NEGATIVE_ZERO),
    DataType.F8_E4M3FN: Minifloat(4, 3, 7, Specials.NAN_AT_TOP),
    DataType.F8_E4M3FNUZ: Minifloat(4, 3, 8, Specials.NAN_AT_NEGATIVE_ZERO),
    DataType.F8_E5M2: Minifloat(5, 2, 15, Specials.IEEE),
    DataType.F8_E5M2FNUZ: Minifloat(5, 2, 16, Specials.NAN_AT_NEGATIVE_ZERO),
    DataType.F8_E8M0FNU: PowerOfTwo(),
    DataType.BF16: WideFloat(DataType.BF16, 7, 127),
    DataType.F16: WideFloat(DataType.F16, 10, 15),
    DataType.F32: WideFloat(DataType.F32, 23, 127),
    DataType.F64: WideFloat(DataType.F64, 52, 1023),
}
