"""The rules by which a block gets its scale, and the search for a better one."""

import math
from collections.abc import Callable

from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.formats import codec
from fastk.formats.minifloat import BUILT_IN
from fastk.ir.lane import F32, I32, U32, storage_lane
from fastk.ir.vec import Vec
from fastk.quantization.schemes.block import SourceBlock, least_error, reciprocal
from fastk.quantization.schemes.codes import EVEN, Codes, Floats, Integers

E8M0, E4M3 = DataType.F8_E8M0FNU, DataType.F8_E4M3FN
E8M0_NAN = 255
#: The types that a scale may have, and the least scale that a rule chooses in each. NVFP4 sets that of e4m3.
LEAST_SCALES = {
    DataType.F32: 2.0**-126,
    DataType.BF16: 2.0**-126,
    DataType.F16: 2.0**-24,
    E4M3: 2.0**-6,
    E8M0: 2.0**-127,
}
#: For integer codes, the largest fraction by which a search shrinks the scale. Fewer bits gain more from clipping.
_REACH_BY_BITS = {2: 0.66, 3: 0.48, 4: 0.3, 5: 0.15, 6: 0.08}


def largest_scale(element: DataType) -> float:
    return BUILT_IN[element].largest  # type: ignore[attr-defined,no-any-return]


def scale_of(stored: Vec, element: DataType) -> Vec:
    """The float32 value of a scale's bits."""
    return codec.decode(stored.view(storage_lane(element)), element, F32)


def bits_of(scale: Vec, element: DataType) -> Vec:
    """The bits of a scale that the type `element` holds exactly, in the low bits of integer lanes."""
    if element is DataType.F16:
        return scale.to_half()
    if element is E4M3:
        return Floats(E4M3).encode(scale, EVEN)
    return scale.view(U32) >> {DataType.F32: 0, DataType.BF16: 16, E8M0: 23}[element]


def rounded(scale: Vec, element: DataType, rounding: RoundingPolicy = EVEN) -> Vec:
    """A positive float32, rounded to a scale of the type `element` and kept within that type's range."""
    scale = scale.max(LEAST_SCALES[element]).min(largest_scale(element))
    if element is DataType.F32:
        return scale
    if rounding is not EVEN or element is E8M0:
        return BUILT_IN[element].rounded(scale, rounding)
    if element is E4M3:
        return Floats(E4M3).format.nearest_magnitude(scale)
    return codec.decode(codec.encode(scale, element), element, F32)


def shared_exponent(largest: Vec, peak: float, *, rounds_up: bool) -> Vec:
    """MX's power of two, which brings `largest` into the binade of `peak`, or with `rounds_up` to at most `peak`."""
    fraction, exponent = math.frexp(peak)
    bits = largest.view(I32) + (int((2 - 2 * fraction) * 2**23) + (1 << 23) - 1 if rounds_up else 0)
    byte = ((bits.view(U32) >> 23).view(I32) - (exponent - 1 + rounds_up)).max(0).min(254)
    return (byte << 23).max(1 << 22).view(F32)


def exact_reciprocal(power: Vec) -> Vec:
    """`1 / power` for a value of E8M0."""
    return ((254 << 23) - (power.view(I32) & 255 << 23)).max(1 << 22).view(F32)


def _neighbours(scale: Vec, codes: Codes, element: DataType) -> list[Vec]:
    """The scales that a search tries beside the plain one. They were chosen on the weights of language models."""
    if element is E8M0:
        others = [scale * 2, scale * 0.5]
    elif isinstance(codes, Floats) and element is E4M3:
        others = [(scale.view(I32) + (step << 20)).view(F32) for step in range(-3, 9) if step]
    elif isinstance(codes, Floats):
        others = [scale * 2 ** (step / 8) for step in range(-2 * (codes.bits <= 6), 8) if step]
    else:
        reach = _REACH_BY_BITS.get(codes.bits, 0.04) if isinstance(codes, Integers) else 0.2
        others = [scale * (1 - reach * step / 14) for step in range(-1, 15) if step]
    return [rounded(each, element) for each in others]


def searched(block: SourceBlock, codes: Codes, plain: Vec, effective: Callable[[Vec], Vec]) -> Vec:
    """Of the `plain` scale and its neighbours, the first with the least squared error.

    `effective` turns a stored scale into the factor that multiplies the codes.
    """
    tried = [plain, *_neighbours(plain, codes, block.scale_type)]
    factors = list(map(effective, tried))
    totals = block.squared_errors([codes.residual(block.values * reciprocal(each)) for each in factors], codes.peak**2)
    # Each total is in steps of its own scale. A scale that is too small to have a reciprocal must not look perfect.
    ratios = [reciprocal(each).equal(0).select(math.nan, each / factors[0]) for each in factors]
    errors = [total * ratio * ratio for total, ratio in zip(totals, ratios, strict=True)]
    errors[0] *= 1 - 2.0**-16  # A smaller gain could be the rounding of the sums.
    return least_error(list(zip(errors, tried, strict=True)))[1]
