"""A short way to 8-bit codes: estimate them in fixed point, and follow the definition only where that may be wrong.

An estimate has 16 fraction bits and includes the 1/2 that rounds it, so its upper half is the code unless its
lower half is near zero. For codes that do not saturate, one float32 rounding is off by at most one last place.
"""

from fastk.arithmetic.exact import Exact
from fastk.arithmetic.parameters import codes_type, zero_point_of
from fastk.core.data_type import DataType
from fastk.core.tensor_info import TensorInfo
from fastk.ir.lane import F32, I16, U16
from fastk.ir.vec import Vec

_ONE = 2.0**16
#: In last places. It covers the roundings of a value, its ratio, their product, the sum, and the definition's own.
MARGIN = 8


def suit(result: TensorInfo) -> bool:
    return codes_type(result).bits <= 8


def ratio_lanes(ratio: Vec) -> Vec:
    """For 32-bit integers, a smaller ratio also gives no step, and a larger one also saturates all but zero."""
    return ratio.max(2.0**-60).min(2.0**10).to(F32)


def codes(exact: Vec, result: TensorInfo, *terms: tuple[Vec, Vec], margin: Vec | None = None) -> Vec:
    """The `exact` codes, whose steps from the zero point are close to the sum of each value times its ratio."""
    return floored(exact, codes_type(result), zero_point_of(result, F32, 0.5), *terms, margin=margin)


def floored(exact: Vec, element: DataType, origin: Vec, *terms: tuple[Vec, Vec], margin: Vec | None = None) -> Vec:
    """The `exact` elements, which are the saturated floor of nearly `origin` plus each value times its ratio.

    The `margin` for "nearly" is a power of two of last places, below 2**15.
    """
    margin = Vec.constant(MARGIN, U16) if margin is None else margin
    total = origin * _ONE + margin.to(F32)
    for value, ratio in terms[:-1]:
        total = value * (ratio * _ONE) + total
    fixed = terms[-1][0].estimated(terms[-1][1] * _ONE, total)
    estimate = Exact(fixed.high_half(), I16.min, I16.max).stored(element)
    return exact.or_estimate(estimate, fixed.to(U16) < margin * 2)
