"""`Exact`: integer lanes with known bounds, which widen instead of overflowing."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import lru_cache, reduce

from fastk.core.data_type import DataType
from fastk.core.policies import ConvertPolicy, RoundingPolicy
from fastk.core.status import ValidationError
from fastk.ir.lane import F64, I8, I32, I64, U32, U64, Lane, storage_lane
from fastk.ir.vec import Vec

MAX_BITS = 512


def check_width(magnitude: int) -> None:
    if magnitude.bit_length() >= MAX_BITS:
        raise ValidationError(
            f"the exact value needs {magnitude.bit_length() + 1} bits, and the limit is {MAX_BITS}; round a part of it "
            "with fastk.cast(part, dtype), limit a count of shifts with & or %, or cast an operand to a float"
        )


@lru_cache(maxsize=256)
def lane_for(low: int, high: int) -> Lane:
    """The narrowest lane for these bounds."""
    needed = max(high.bit_length(), (~low).bit_length() if low < 0 else 0) + (low < 0)
    # Up to 64 bits a lane's width is a power of two, and from there on a multiple of 64.
    bits = max(8, 1 << (needed - 1).bit_length()) if needed <= 64 else math.ceil(needed / 64) * 64
    return Lane("i" if low < 0 else "u", bits)


@dataclass(slots=True)
class Exact:
    """Integers from `low` to `high`, in lanes that hold all of those and may be wider. The bounds select code."""

    vec: Vec
    low: int
    high: int
    #: For a sum: its two terms, and whether the second is subtracted.
    terms: tuple[Exact, Exact, bool] | None = None
    #: For a product: its two factors.
    factors: tuple[Exact, Exact] | None = None
    #: For the size of a divisor: the divisor itself, and the sign by which the dividend was multiplied instead.
    signed: tuple[Exact, Exact] | None = None

    @staticmethod
    def of(stored: Vec, element: DataType) -> Exact:
        """The integers or codes of stored elements."""
        assert not element.has_float_codes
        if element is DataType.BOOL:
            stored = stored.min(1)
        elif element.bits < 8:
            spare = 8 - element.bits
            stored = (stored << spare).view(I8) >> spare if element.signed else stored & 255 >> spare
        return Exact(stored, element.min, element.max)

    @staticmethod
    def of_float(value: Vec, bound: int) -> Exact:
        """Whole float64s, whose size is at most `bound`. That is under 2**94."""
        lane = lane_for(-bound, bound)
        if lane.bits <= 64:
            return Exact(value.to(I64).to(lane), -bound, bound)
        high = (value * 2.0**-32).floor()
        return Exact((high.to(I64).to(lane) << 32) + (value - high * 2.0**32).to(I64).to(lane), -bound, bound)

    @staticmethod
    def constant(value: int) -> Exact:
        return Exact(Vec.constant(value, lane_for(value, value)), value, value)

    @staticmethod
    def parameter(value: int, lane: Lane) -> Exact:
        """A number that is data, so that all numbers of this lane share their code."""
        return Exact(Vec.parameter(value, lane), lane.min, lane.max)

    @staticmethod
    def any_parameter(value: int, bits: int = 16) -> Exact:
        """A parameter in the narrowest signed lane of at least `bits` bits, so that few variants of code serve all."""
        return Exact.parameter(value, Lane("i", max(bits, lane_for(min(value, -1), max(value, 0)).bits)))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def common(self, other: Exact) -> tuple[Vec, Vec]:
        """Both values in one lane that holds either."""
        lane = lane_for(min(self.low, other.low), max(self.high, other.high))
        return self.vec.to(lane), other.vec.to(lane)

    def __add__(self, other: Exact) -> Exact:
        lane = lane_for(low := self.low + other.low, high := self.high + other.high)
        return Exact(self.vec.to(lane) + other.vec.to(lane), low, high, (self, other, False))

    def __sub__(self, other: Exact) -> Exact:
        lane = lane_for(low := self.low - other.high, high := self.high - other.low)
        return Exact(self.vec.to(lane) - other.vec.to(lane), low, high, (self, other, True))

    def __neg__(self) -> Exact:
        return Exact.constant(0) - self

    def __mul__(self, other: Exact) -> Exact:
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        lane = lane_for(min(corners), max(corners))
        half = lane_for(min(self.low, other.low), max(self.high, other.high))
        if lane.bits == 32 and half.bits == 16:
            product = self.vec.to(half).mul_wide(other.vec.to(half)).view(lane)
        else:
            product = self.vec.to(lane) * other.vec.to(lane)
        low = max(min(corners), 0) if self.vec is other.vec else min(corners)  # A square is never negative.
        return Exact(product, low, max(corners), factors=(self, other))

    def __lshift__(self, count: int) -> Exact:
        lane = lane_for(self.low << count, self.high << count)
        return Exact(self.vec.to(lane) << count, self.low << count, self.high << count)

    def __abs__(self) -> Exact:
        if self.low >= 0:
            return self
        if self.terms and self.terms[2]:  # A distance needs no wider lanes than the two values that it lies between.
            a, b = self.terms[0].common(self.terms[1])
            return Exact((a.max(b) - a.min(b)).view(Lane("u", a.lane.bits)), 0, self.magnitude)
        return Exact(abs(self.vec).view(Lane("u", self.vec.lane.bits)), max(-self.high, 0), self.magnitude)

    def min(self, other: Exact) -> Exact:
        return Exact(Vec.min(*self.common(other)), min(self.low, other.low), min(self.high, other.high))

    def max(self, other: Exact) -> Exact:
        return Exact(Vec.max(*self.common(other)), max(self.low, other.low), max(self.high, other.high))

    def sign(self) -> Exact:
        signs = self.min(Exact.constant(1)).max(Exact.constant(-1))
        return Exact(signs.vec.to(I8), -1, 1)

    def fits(self, lane: Lane) -> bool:
        return lane.min <= self.low and self.high <= lane.max

    def to_float(self, lane: Lane) -> Vec:
        """Rounded once. The value has at most 64 bits."""
        return (self.vec.to(I32) if self.magnitude <= I32.max else self.vec).to(lane)

    def digits(self, bits: int) -> list[Vec]:
        """In int64 lanes, lowest first. Only the last may be negative."""
        *lower, top = range(0, max((self.high | (~self.low if self.low < 0 else 0)).bit_length(), 1), bits)
        digits = [(self.vec >> at if at else self.vec).to(U64).view(I64) & (1 << bits) - 1 for at in lower]
        return [*digits, (self.vec >> top if top else self.vec).to(I64)]

    def floats(self) -> list[Vec]:
        """Float64s whose sum is exactly this, highest first."""
        if self.magnitude <= 1 << 53 and not self.vec.lane.is_wide:
            return [self.to_float(F64)]
        return [digit.to(F64) * 2.0 ** (52 * at) for at, digit in enumerate(self.digits(52))][::-1]

    def estimate(self, lane: Lane = F64) -> Vec:
        """Floats after so many `roundings`, and exact where they can be. A wide product is never formed."""
        if self.factors and self.vec.lane.bits > 32:
            return self.factors[0].estimate(lane) * self.factors[1].estimate(lane)
        return reduce(operator.add, self.floats()).to(lane) if self.vec.lane.is_wide else self.to_float(lane)

    @property
    def roundings(self) -> int:
        if self.magnitude <= 1 << 53:
            return 0
        return 1 + sum([each.roundings for each in self.factors]) if self.factors else self.vec.lane.bits // 52

    def shifted_right(self, count: int, rounding: RoundingPolicy) -> Exact:
        """`self / 2**count`, rounded. `count` is a parameter, unless it needs wider lanes."""
        count = min(count, self.magnitude.bit_length() + 1)
        mask, half = (1 << count) - 1, 1 << count >> 1
        lane = lane_for(self.low, self.high)
        truncates = rounding is RoundingPolicy.FLOOR or rounding is RoundingPolicy.TO_ZERO
        push = mask if rounding is RoundingPolicy.CEIL else half
        if count >= lane.bits - 1 or (not truncates and self.high + push > lane.max):
            lane = lane_for(self.low, lane.max + 1 << 2)
        value, shift = self.vec.to(lane), Vec.parameter(count, lane)
        # The shift rounds down, so each policy first adds what carries the right values over. At count 0 that is 0.
        if rounding is RoundingPolicy.TO_NEAREST_EVEN:
            value = value + Vec.parameter(max(half - 1, 0), lane) + (value >> shift & Vec.parameter(count > 0, lane))
        elif rounding is RoundingPolicy.TO_NEAREST_AWAY and self.low < 0:
            value = value + Vec.parameter(half, lane) - (value >> lane.bits - 1 & Vec.parameter(count > 0, lane))
        elif not truncates:
            value = value + Vec.parameter(push, lane)
        elif rounding is RoundingPolicy.TO_ZERO and self.low < 0:
            value = value + (value >> lane.bits - 1 & Vec.parameter(mask, lane))
        return Exact(value >> shift, self.low, self.high)

    def divided(self, divisor: Exact, rounding: RoundingPolicy) -> Exact:
        """The rounded quotient by a divisor that is positive in every lane.

        Absolute values are divided, since those of 64-bit integers still fit the CPU's own division.
        """
        quotient, rest = _divmod(abs(self), divisor)
        lane, is_negative = rest.lane, self.vec < 0
        tie_grows = {
            RoundingPolicy.TO_NEAREST_EVEN: quotient.to(lane) & 1,
            RoundingPolicy.TO_NEAREST_UP: (~is_negative).to(lane),
            RoundingPolicy.TO_NEAREST_AWAY: Vec.constant(1, lane),
        }
        if rounding.is_nearest:
            quotient += (rest + tie_grows[rounding] > divisor.vec.to(lane) - rest).to(quotient.lane)
        elif rounding is not RoundingPolicy.TO_ZERO:
            points_outward = is_negative if rounding is RoundingPolicy.FLOOR else ~is_negative
            quotient += (points_outward & rest.not_equal(0)).to(quotient.lane)
        low, high = min(self.low, 0), max(self.high, 1)
        size = quotient.to(lane_for(low, high))
        return Exact(is_negative.select(-size, size), low, high)

    def stored(self, element: DataType, overflow: ConvertPolicy = ConvertPolicy.SATURATE) -> Vec:
        """Saturated or wrapped into the storage lane of an integer or quantized type."""
        lane, value = storage_lane(element), self.vec
        if overflow is ConvertPolicy.SATURATE and (self.low < element.min or self.high > element.max):
            if element.bits >= 8:
                return self._saturated_sum(lane) if self.terms else value.saturate_to(lane)
            value = value.saturate_to(I8).max(element.min).min(element.max)
        return value.to(lane) if element.bits >= 8 else value.to(lane) & (1 << element.bits) - 1

    def _saturated_sum(self, lane: Lane) -> Vec:
        """A saturating sum or difference is one instruction, if both terms fit the lane."""
        assert self.terms
        a, b, subtracts = self.terms
        if not subtracts and not a.fits(lane):
            a, b = b, a
        if not b.fits(lane):
            b, subtracts = -b, not subtracts
        if not (a.fits(lane) and b.fits(lane)):
            return self.vec.saturate_to(lane)
        return (Vec.sub_saturated if subtracts else Vec.add_saturated)(a.vec.to(lane), b.vec.to(lane))


def _divmod(numerator: Exact, divisor: Exact) -> tuple[Vec, Vec]:
    """The unsigned quotient and remainder.

    LLVM divides wide lanes bit by bit, so with a divisor of 32 bits this does long division in digits of that size.
    """
    bits = lane_for(0, max(numerator.high, divisor.high)).bits
    if bits <= 64 or divisor.high > U32.max:
        lane = Lane("u", 192 if bits == 128 else max(bits, 32))  # At 128 bits LLVM calls a missing helper.
        n, d = numerator.vec.to(lane), divisor.vec.to(lane)
        return (quotient := n / d), n - quotient * d
    n, d = numerator.vec.to(Lane("u", bits)), divisor.vec.to(U64)
    quotient, rest = Vec.constant(0, n.lane), Vec.constant(0, U64)
    for place in reversed(range(0, numerator.high.bit_length(), 32)):
        part = rest << 32 | (n >> place).to(U64) & U32.max
        digit = part / d
        quotient, rest = quotient << 32 | digit.to(n.lane), part - digit * d
    return quotient, rest
