"""`IntegerResult`, and how floats and integers become each other under each policy."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fastk.arithmetic.exact import Exact
from fastk.core.data_type import DataType
from fastk.core.policies import ConvertPolicy, RoundingPolicy
from fastk.ir.lane import F64, I32, I64, Lane, storage_lane
from fastk.ir.vec import Vec


class IntegerResult(NamedTuple):
    """A plain integer type, and the policies by which a real value becomes one."""

    element: DataType
    overflow: ConvertPolicy = ConvertPolicy.SATURATE
    rounding: RoundingPolicy = RoundingPolicy.TO_NEAREST_EVEN

    @property
    def saturates(self) -> bool:
        return self.overflow is ConvertPolicy.SATURATE

    def store(self, value: Exact) -> Vec:
        return value.stored(self.element, self.overflow)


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
