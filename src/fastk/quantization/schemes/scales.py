"""The rules by which a block gets its scale."""

from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.formats import codec
from fastk.formats.minifloat import BUILT_IN
from fastk.ir.lane import F32, I32, U32, storage_lane
from fastk.ir.vec import Vec
from fastk.quantization.schemes.codes import EVEN, Floats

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


def shared_exponent(largest: Vec, peak: Vec, *, rounds_up: bool) -> Vec:
    """MX's power of two, which brings `largest` into the binade of `peak`, or with `rounds_up` to at most `peak`."""
    # The bits of floats are ordered like their logarithms, so this takes their quotient's.
    ratio = largest.view(I32) - (peak.view(I32) - (1 << 23) + 1 if rounds_up else peak.view(I32) & 255 << 23)
    byte = ((ratio >> 23) + 127).max(0).min(254)
    return (byte << 23).max(1 << 22).view(F32)


def exact_reciprocal(power: Vec) -> Vec:
    """`1 / power` for a value of E8M0."""
    return ((254 << 23) - (power.view(I32) & 255 << 23)).max(1 << 22).view(F32)


def binade(magnitude: Vec) -> Vec:
    """The greatest normal power of two that is at most `magnitude`, or else the least."""
    return (magnitude.view(I32) & 255 << 23).max(1 << 23).min(254 << 23).view(F32)
