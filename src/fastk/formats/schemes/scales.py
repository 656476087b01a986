"""The rules by which a block gets its scale, and the search for a better one."""

import itertools
import math
from collections.abc import Callable, Sequence

from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.formats import codec
from fastk.formats.minifloat import BUILT_IN
from fastk.formats.schemes.block import AT_A_TIME, Block, least, reciprocal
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


def largest_scale(element: DataType) -> float:
    return BUILT_IN[element].largest  # type: ignore[attr-defined,no-any-return]


def scale_of(stored: Vec, element: DataType) -> Vec:
    """The float32 value of a scale's bits."""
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


def neighbours(scale: Vec, codes: Codes, element: DataType) -> list[Vec]:
    """The scales that a search tries beside the plain one. They were chosen on the weights of language models."""
    if element is E8M0:
        others = [scale * 2, scale * 0.5]
    elif isinstance(codes, Floats) and element is E4M3:
        others = [(scale.view(I32) + (step << 20)).view(F32) for step in range(-3, 9) if step]
    elif isinstance(codes, Floats):
        others = [scale * 2 ** (step / 8) for step in range(-2 * (codes.bits <= 6), 8) if step]
    else:
        reach = (
            {2: 0.66, 3: 0.48, 4: 0.3, 5: 0.15, 6: 0.08}.get(codes.bits, 0.04) if isinstance(codes, Integers) else 0.2
        )
        others = [scale * (1 - reach * step / 14) for step in range(-1, 15) if step]
    return [held(each, element) for each in others]


def searched(
    block: Block, codes: Codes, scales: Sequence[Vec], real: Callable[[Vec], Vec] = lambda scale: scale
) -> Vec:
    """Of `scales`, the first with the least squared error. `real` gives the factor that a scale stands for."""
    reals = list(map(real, scales))
    misses = [codes.miss(block.values * reciprocal(each)) for each in reals]
    squares = [miss * miss for miss in misses]
    totals = [block.totals(squares[first:][:AT_A_TIME], codes.peak**2) for first in range(0, len(scales), AT_A_TIME)]
    # A scale that is too small to have a reciprocal must not look perfect.
    ratios = [reciprocal(each).equal(0).select(math.nan, each / reals[0]) for each in reals]
    errors = [total * ratio * ratio for total, ratio in zip(itertools.chain(*totals), ratios, strict=True)]
    return least(list(zip(errors, scales, strict=True)))[1]
