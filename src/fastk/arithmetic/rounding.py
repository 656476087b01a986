"""`IntegerResult`, rounding floats and integers by each policy, and the noise of stochastic rounding."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from fastk.arithmetic.exact import Exact
from fastk.core.data_type import DataType
from fastk.core.policies import ConvertPolicy, RoundingPolicy
from fastk.ir.lane import F32, F64, I8, I32, I64, U32, U64, Lane, storage_lane
from fastk.ir.vec import Vec


class IntegerResult(NamedTuple):
    """A plain integer type, and the policies by which a real value becomes one."""

    element: DataType
    overflow: ConvertPolicy = ConvertPolicy.SATURATE
    rounding: RoundingPolicy = RoundingPolicy.TO_NEAREST_EVEN

    @property
    def saturates(self) -> bool:
        return self.overflow is ConvertPolicy.SATURATE

    @property
    def is_wide(self) -> bool:
        """Whether float64 cannot hold every half in its range."""
        return self.element.bits > 32

    @property
    def limit(self) -> float:
        """A size from which all values saturate, or 0 if the result wraps or `is_wide`."""
        return 2.0 ** (self.element.bits + 1) if self.saturates and not self.is_wide else 0

    def store(self, value: Exact) -> Vec:
        return value.stored(self.element, self.overflow)

    def store_float(self, value: Vec, high: int) -> Vec:
        """Round and store floats that round as the exact values do. They fit 32 bits, and are at most `high`."""
        lane = I32 if high <= I32.max else U32
        return self.store(Exact(rounded_to(value, lane, self.rounding), lane.min, lane.max))

    def clamped(self, value: Vec) -> Vec:
        """Float64s that round within the range, if there is a `limit`. The ends are no ties and no integers."""
        low = self.element.min + (0.25 if self.rounding is RoundingPolicy.FLOOR else -0.25)
        high = self.element.max + (-0.25 if self.rounding is RoundingPolicy.CEIL else 0.25)
        return value.max(low).min(high) if self.limit else value

    def of_float(self, value: Vec) -> Vec:
        """The elements for `clamped` float64s, which round as the exact values do and are at most 2**50."""
        if self.limit:
            return self.store_float(value, self.element.max)
        shifter = Vec.constant(1.5 * 2.0**52, F64)  # Its last place is 1, so a sum with it has the integer in its bits.
        return self.store(
            Exact((whole(value, self.rounding) + shifter).view(I64) - shifter.view(I64), -1 << 50, 1 << 50)
        )

    def of_floor(self, floor: Vec, is_exact: Vec) -> Vec:
        """The elements, given the int32 floor of each value, or of that plus 1/2 if it is to be rounded to nearest."""
        if self.rounding is RoundingPolicy.TO_NEAREST_EVEN:
            floor = floor & is_exact.select(-2, Vec.constant(-1, I32))
        elif self.rounding is RoundingPolicy.TO_NEAREST_AWAY:
            floor = floor - (is_exact & (floor <= 0)).to(I32)
        elif self.rounding is RoundingPolicy.TO_ZERO:
            floor = floor + (~is_exact & (floor < 0)).to(I32)
        elif self.rounding is RoundingPolicy.CEIL:
            floor = floor + (~is_exact).to(I32)
        return self.store(Exact(floor, I32.min, I32.max))

    def of_quarters(self, quarters: Exact) -> Vec:
        """The elements for four times the values, rounded to odd."""
        return self.store(quarters.shifted_right(2, self.rounding))

    def equivalent(self, factor: Fraction, magnitude: int, divisor: int = 1) -> Fraction:
        """A fraction of small terms that gives the same results for numerators and divisors up to these.

        A result changes only where the factor crosses m / 2x, so any fraction between the same two of those
        will do. The simplest is the mediant of the factor's neighbours in the Farey sequence of order 2x.
        """
        size, divisor = abs(factor), max(divisor, 1)
        period = 2 << self.element.bits
        if size > period * divisor and (self.saturates or divisor == 1):
            size = Fraction(period * divisor) if self.saturates else period + size % period
        order = 2 * max(magnitude, 1)
        if size.denominator > order:
            n, d = size.as_integer_ratio()
            # p0/q0 and p1/q1 are the last two convergents of its continued fraction.
            p0, q0, p1, q1 = 0, 1, 1, 0
            while q0 + (term := n // d) * q1 <= order:
                p0, q0, p1, q1, n, d = p1, q1, p0 + term * p1, q0 + term * q1, d, n - term * d
            steps = (order - q0) // q1 + 1
            size = Fraction(p0 + steps * p1, q0 + steps * q1)
        return size if factor >= 0 else -size


class _Sign(IntegerResult):
    @property
    def limit(self) -> float:
        return 1

    def clamped(self, value: Vec) -> Vec:
        return value.max(-0.25).min(0.25)

    def of_float(self, value: Vec) -> Vec:
        return (value > 0).to(I8) - (value < 0).to(I8)

    def of_floor(self, floor: Vec, is_exact: Vec) -> Vec:
        return (floor | (~is_exact).to(I32)).saturate_to(I8).min(1).max(-1)

    def of_quarters(self, quarters: Exact) -> Vec:
        return quarters.sign().vec


#: A result that is only the value's sign. Like a floor, it changes at an integer.
SIGN = _Sign(DataType.S8, rounding=RoundingPolicy.FLOOR)


@dataclass(frozen=True, eq=False)
class Dither:
    """Stochastic rounding: a value goes up where its fraction exceeds `noise`, a float32 between 0 and 1."""

    noise: Vec

    def __str__(self) -> str:
        return "stochastic"


Rounding: TypeAlias = RoundingPolicy | Dither


def whole(value: Vec, rounding: Rounding) -> Vec:
    if isinstance(rounding, Dither):
        below = value.floor()
        return (value - below > rounding.noise.to(value.lane)).select(below + 1, below)
    if rounding is RoundingPolicy.TO_NEAREST_EVEN:
        return value.rint()
    if rounding is RoundingPolicy.TO_ZERO:
        return value.trunc()
    if rounding is RoundingPolicy.CEIL:
        return -(-value).floor()
    if rounding is RoundingPolicy.TO_NEAREST_AWAY:
        return whole(abs(value), RoundingPolicy.TO_NEAREST_UP).copysign(value)
    below = value.floor()
    if rounding is RoundingPolicy.FLOOR:
        return below
    # Adding 1/2 first would round, and carry the float just under 1/2 up to 1.
    return (value - below >= 0.5).select(below + 1, below)


def rounded_to(value: Vec, lane: Lane, rounding: Rounding) -> Vec:
    """`value` as integers of `lane`, within whose range it must lie."""
    if rounding is RoundingPolicy.TO_NEAREST_EVEN:
        return value.round_to(lane)
    return (value if rounding is RoundingPolicy.TO_ZERO else whole(value, rounding)).to(lane)


def from_float(value: Vec, result: IntegerResult) -> Vec:
    """NaN gives 0, and infinities saturate under either policy."""
    saturated = _saturated(value, result)
    if result.saturates:
        return saturated
    lane = Lane("i", max(result.element.bits, 32))
    rounded, modulus = whole(value, result.rounding), 2.0**lane.bits
    residue = rounded - (rounded * (1 / modulus)).rint() * modulus
    wrapped = (residue < modulus / 2).select(residue.to(lane), lane.min)
    return (abs(value) < float("inf")).select(result.store(Exact(wrapped, lane.min, lane.max)), saturated)


def _saturated(value: Vec, result: IntegerResult) -> Vec:
    element, rounding = result.element, result.rounding
    if element.signed:
        value = value.is_nan().select(0, value)
    value = value.max(element.min)
    if element.bits <= 16:
        # The conversion to the stored lane saturates too, and LLVM packs faster when it sees that.
        return Exact(rounded_to(value.min(element.max), I32, rounding), I32.min, I32.max).stored(element)
    lane = storage_lane(element)
    if element.bits <= value.lane.fraction_bits:
        return rounded_to(value.min(element.max), lane, rounding)
    return (value < int(element.max) + 1).select(rounded_to(value, lane, rounding), element.max)


def to_float64(integers: Vec, rounding: RoundingPolicy) -> Vec:
    """64-bit integers as float64s, rounded by any policy but ties to even."""
    high, low = (integers & ~0x7FF).to(F64), (integers & 0x7FF).to(F64)
    nearest = high + low
    excess = low - (nearest - high)
    bits = nearest.view(I64)
    # The neighbour of the nearest float on the side of the exact value.
    other = (bits + ((bits ^ excess.view(I64)) >> 63 | 1)).view(F64)
    direction = {
        RoundingPolicy.FLOOR: -excess,
        RoundingPolicy.TO_ZERO: -excess * nearest,
        RoundingPolicy.TO_NEAREST_AWAY: excess * nearest,
    }.get(rounding, excess)
    moves = direction > 0
    if rounding.is_nearest:  # Such a policy differs from ties to even only at a tie.
        moves = moves & (other - nearest).equal(excess * 2)
    return moves.select(other, nearest)


def _mixed(bits: Vec) -> Vec:
    """The finalizer of MurmurHash3."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


def uniform_noise(seed: Vec, index: Vec) -> Vec:
    """Odd multiples of 2**-24 between 0 and 1, which depend on a seed and an element's index and nothing else."""
    seed, index = seed.view(U64), index.view(U64)
    first = _mixed(seed.to(U32) + 0x9E3779B9)
    second = _mixed(seed.high_half() ^ first)
    bits = _mixed(_mixed(index.to(U32) + first) ^ index.high_half() + second)
    return (bits >> 8 | 1).view(I32).to(F32) * 2.0**-24
