"""The rules by which a block gets its scale, and the search for a better one."""

import math
from collections.abc import Callable, Sequence

from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.formats import codec
from fastk.formats.minifloat import BUILT_IN
from fastk.formats.schemes.block import Block, least, reciprocal
from fastk.formats.schemes.codes import EVEN, Codes, Floats, Integers
from fastk.ir.lane import F32, I32, U32, storage_lane
from fastk.ir.vec import Vec

E8M0, E4M3 = DataType.F8_E8M0FNU, DataType.F8_E4M3FN
#: The types of scales, and the least one of each that a rule chooses. As in NVFP4, e4m3's is a normal number.
LEAST_SCALES = {
    DataType.F32: 2.0**-126,
    DataType.BF16: 2.0**-126,
    DataType.F16: 2.0**-24,
    E4M3: 2.0**-6,
    E8M0: 2.0**-127,
}
#: So many candidates share one pass over a block.
_AT_A_TIME = 4


def largest_scale(element: DataType) -> float:
    return BUILT_IN[element].largest  # type: ignore[attr-defined,no-any-return]


def scale_of(stored: Vec, element: DataType) -> Vec:
    """The float32 value of a scale's bits, without a table."""
    if element is E4M3:
        return Floats(E4M3).decode(stored)
    return codec.decode(stored.view(storage_lane(element)), element, F32)


def bits_of(scale: Vec, element: DataType) -> Vec:
    """A scale that `element` holds, in the low bits of integer lanes."""
    if element is DataType.F16:
        return scale.to_half()
    if element is E4M3:
        return Floats(E4M3).encode(scale, EVEN)
    return scale.view(U32) >> {DataType.F32: 0, DataType.BF16: 16, E8M0: 23}[element]


def held(scale: Vec, element: DataType, rounding: RoundingPolicy = EVEN) -> Vec:
    """The scale of type `element` for a positive float32."""
    scale = scale.max(LEAST_SCALES[element]).min(largest_scale(element))
    if element is DataType.F32:
        return scale
    if rounding is not EVEN or element is E8M0:
        return BUILT_IN[element].rounded(scale, rounding)
    if element is E4M3:
        return Floats(E4M3).format.nearest_magnitude(scale)
    return codec.decode(codec.encode(scale, element), element, F32)


def shared_exponent(largest: Vec, peak: float, *, rounds_up: bool) -> Vec:
    """MX's power of two, which brings `largest` into the binade of `peak`, or with `rounds_up` to no more than it."""
    fraction, exponent = math.frexp(peak)
    bits = largest.view(I32) + (int((2 - 2 * fraction) * 2**23) + (1 << 23) - 1 if rounds_up else 0)
    byte = ((bits.view(U32) >> 23).view(I32) - (exponent - 1 + rounds_up)).max(0).min(254)
    return (byte << 23).max(1 << 22).view(F32)


def exact_reciprocal(power: Vec) -> Vec:
    """`1 / power` for a value of E8M0."""
    return ((254 << 23) - (power.view(I32) & 255 << 23)).max(1 << 22).view(F32)


def factors_for(codes: Codes, element: DataType) -> Sequence[float]:
    """What the search multiplies a block's plain scale by. They were chosen on the weights of language models."""
    if element is E8M0:
        return 2, 0.5
    if isinstance(codes, Floats) and codes.bits <= 6:
        return [2 ** (step / 8) for step in (-2, -1, 1, 2, 3, 4, 5, 6)]
    if isinstance(codes, Floats):
        return [2 ** (step / 8) for step in range(1, 8)]
    reach = {2: 0.64, 3: 0.45, 4: 0.28, 5: 0.14, 6: 0.07}.get(codes.bits, 0.035) if isinstance(codes, Integers) else 0.2
    return [1 - reach * step / 7 for step in range(1, 8)]


def searched(
    block: Block, codes: Codes, scales: Sequence[Vec], real: Callable[[Vec], Vec] = lambda scale: scale
) -> Vec:
    """Of `scales`, the first with the least squared error. `real` gives the factor that a scale stands for."""
    candidates, unit = [], reciprocal(real(scales[0]))
    for first in range(0, len(scales), _AT_A_TIME):
        few = scales[first : first + _AT_A_TIME]
        misses = [codes.miss(block.values * reciprocal(real(scale))) for scale in few]
        errors = block.totals([miss * miss for miss in misses], codes.peak**2)
        ratios = [real(scale) * unit for scale in few]
        candidates += [(error * ratio * ratio, scale) for error, ratio, scale in zip(errors, ratios, few, strict=True)]
    return least(candidates)[1]
