"""Rounding a `Formula` once, by the cheapest method that is exact for it."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from fastk.arithmetic import estimates, floating, products
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.formulas import Formula, check_width
from fastk.arithmetic.rounding import IntegerResult
from fastk.arithmetic.scaling import by_zero, scaled, stored_quotient
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.ir.lane import F32, F64, I16, I32, I64, U8, U16, U64, Lane
from fastk.ir.vec import Vec

_HALF = Fraction(1, 2)
#: Beyond this denominator ties are rare, so an estimate seldom has to be followed up.
_SIMPLE_DENOMINATOR = 1 << 14


def stored(formula: Formula, result: IntegerResult) -> Vec:
    """The formula's value in the storage lane of `result`."""
    if formula.direct:
        return formula.direct(result)
    if formula.denominator is None:
        formula = _simplified(formula)
        if (short := _without_division(formula, result.rounding)) is not None:
            return result.store(short)
        if (found := _by_reciprocal(formula, result)) is not None:
            return found
    if _bits(formula) <= 32:
        if formula.denominator is not None:
            return products.div(result, formula.numerator, formula.denominator, formula.unit)
        codes = scaled(formula.numerator, formula.unit, result)
        if len(formula.terms) == 1 or formula.unit.denominator < _SIMPLE_DENOMINATOR:
            return codes
    else:
        above, below = _ratio(formula)
        codes = result.store(above.divided(below, result.rounding))
        if formula.may_be_infinite and formula.denominator:
            codes = formula.denominator.vec.equal(0).select(by_zero(above, result.element), codes)
        if estimate := formula.estimate:
            is_large = formula.magnitude > 2**40 and _bits(formula) < 120
            codes = estimate.rounded(codes, result, per_element=is_large or result.element.bits > 32)
    return _with_float32_estimate(codes, formula, result)


def whole(formula: Formula, rounding: RoundingPolicy) -> Exact:
    """The rounded value, never saturated. An infinite one counts as the largest finite one, with its sign."""
    if formula.denominator is None and (short := _without_division(formula := _simplified(formula), rounding)):
        return short
    low, high = math.floor(formula.bounds[0]), math.ceil(formula.bounds[1])
    if formula.may_be_infinite:
        high = max(-low, high, 1)
        low = -high if low < 0 else 0
    if element := next((each for each in (DataType.S32, DataType.S64) if each.min <= low and high <= each.max), None):
        # The bounds hold only for the numbers that the formula accepts, whereas its `direct` function accepts any.
        value = stored(replace(formula, direct=None), IntegerResult(element, rounding=rounding))
        return Exact(value.max(low).min(high) if formula.may_be_infinite else value, low, high)
    above, below = _ratio(formula)
    value = above.divided(below, rounding).vec.to(lane_for(low, high))
    if formula.may_be_infinite and formula.denominator:
        value = formula.denominator.vec.equal(0).select(above.sign().vec.to(value.lane) * high, value)
    return Exact(value, low, high)


def check_size(formula: Formula) -> None:
    """Refuse a formula whose exact value needs too many bits."""
    formula = _simplified(formula) if formula.denominator is None else formula
    below = _largest_denominator(formula)
    above = int(max(map(abs, formula.sum_bounds)) * formula.unit.denominator)
    check_width(max([above, below, *[term.magnitude for term, _ in formula.terms.values()]]))


def _largest_denominator(formula: Formula) -> int:
    return formula.unit.denominator * (formula.denominator.high if formula.denominator else 1)


def _bits(formula: Formula) -> int:
    """The bits of the larger of the numerator and the denominator, leaving out their constant factors."""
    above = max(map(abs, formula.sum_bounds)) / formula.unit
    return max(int(above), formula.denominator.high if formula.denominator else 0).bit_length()


def _ratio(formula: Formula) -> tuple[Exact, Exact]:
    """The numerator and the denominator, in which 1 replaces 0."""
    scale = formula.unit.denominator
    above, below = formula.in_units(Fraction(1, scale)), Exact.any_parameter(scale)
    if formula.denominator:
        below = below * formula.denominator.max(Exact.constant(1))
    return above, below


def _simplified(formula: Formula) -> Formula:
    """A formula of simpler weights that rounds alike, if there is one.

    Weights such as `1 - 0.7` barely miss a simple fraction. That matters only at ties, and there only by its sign.
    """
    if formula.unit.denominator < 1 << 32:
        return formula
    terms = {lanes: (term, weight.limit_denominator(1 << 20)) for lanes, (term, weight) in formula.terms.items()}
    simple = Formula(terms, formula.constant.limit_denominator(1 << 20))
    rest, step = formula - simple, Fraction(1, 4 * simple.unit.denominator)
    if max(map(abs, rest.sum_bounds)) >= step or _bits(simple) > 29 or _bits(rest) > 32:
        return formula
    return simple + Formula.of(rest.sign()) * step


def _without_division(formula: Formula, rounding: RoundingPolicy) -> Exact | None:
    """The rounded value by a shift. `None` unless the denominator is a power of two and the sum fits 64 bits."""
    scale = formula.unit.denominator
    if scale == 1:
        return formula.in_units(Fraction(1))
    low, high = (int(end * scale) for end in formula.sum_bounds)
    if scale.bit_count() > 1 or lane_for(low, high + scale).bits > 64 or scale >> 32:
        return None
    if (average := _average(formula, rounding)) is not None:
        return average
    offset = _narrowing_offset(low, high, scale, rounding)
    value = formula.in_units(Fraction(1, scale), offset).shifted_right(scale.bit_length() - 1, rounding).vec
    top = high // scale if rounding is RoundingPolicy.FLOOR else -(-high // scale)
    if offset:
        value = value.to(lane := lane_for(low // scale, top)) + Vec.parameter(offset // scale, lane)
    return Exact(value, low // scale, top)


def _narrowing_offset(low: int, high: int, scale: int, rounding: RoundingPolicy) -> int:
    """What to subtract from a sum in `[low, high]` so that it fits narrower lanes, or 0.

    This makes a sum of two Q15 products fit 32 bits. An even multiple of `scale` changes only the roundings that
    depend on the sign, and rounding down allows an odd one too.
    """
    if rounding in (RoundingPolicy.TO_ZERO, RoundingPolicy.TO_NEAREST_AWAY) or (low >= I32.min and high <= I32.max):
        return 0
    offset = (low + high) // 2 // (2 * scale) * 2 * scale
    if rounding is RoundingPolicy.FLOOR:
        offset += scale
    return offset if lane_for(low - offset, high - offset).bits < lane_for(low, high).bits else 0


def _average(formula: Formula, rounding: RoundingPolicy) -> Exact | None:
    """The rounded value without wider lanes, if the formula is the mean of two short unsigned integers."""
    pairs, plus_half = list(formula.terms.values()), (formula.constant, rounding) == (_HALF, RoundingPolicy.FLOOR)
    if [weight for _, weight in pairs] != [_HALF] * 2 or (formula.constant and not plus_half):
        return None
    if not all(term.fits(U16) for term, _ in pairs):
        return None
    a, b = pairs[0][0].common(pairs[1][0])
    value = a.average(b)  # This rounds a half up.
    if rounding is RoundingPolicy.TO_NEAREST_EVEN:
        value = value - ((a ^ b) & value & 1)
    elif rounding in (RoundingPolicy.FLOOR, RoundingPolicy.TO_ZERO) and not plus_half:
        value = value - ((a ^ b) & 1)
    return Exact(value, 0, max(term.high for term, _ in pairs))


def _by_reciprocal(formula: Formula, result: IntegerResult) -> Vec | None:
    """The rounded value by one float32 product, or `None` if that is not exact for this formula.

    A reciprocal with a relative error under 2**-25 hits each tie and each integer exactly, and carries no other value
    across a tie. Some small multiple of the denominator usually has such a reciprocal.
    """
    scale, reach = formula.unit.denominator, min(math.ceil(formula.magnitude), result.element.max + 2)
    largest = max([Fraction(0), *[abs(weight) for _, weight in formula.terms.values()]]) * scale
    if not result.saturates or len(formula.terms) < 2 or scale * reach >= 1 << 22 or formula.unit == Fraction(1, 255):
        return None
    for divisor in range(scale, scale * 16, scale):
        reciprocal = float(np.float32(1 / divisor))
        outgrows_int16 = divisor > scale and largest * divisor > I16.max * scale
        if outgrows_int16 or max(map(abs, formula.sum_bounds)) * divisor > 1 << 24:
            break
        if abs(Fraction(reciprocal) * divisor - 1) < Fraction(1, 1 << 25):
            above = formula.in_units(Fraction(1, divisor), is_for_floats=True).to_float(F32)
            return stored_quotient(above * Vec.parameter(reciprocal, F32), I32.max, result)
    return None


def _with_float32_estimate(codes: Vec, formula: Formula, result: IntegerResult) -> Vec:
    """An estimate for 8-bit results. Each weight, product and partial sum errs by at most `size * 2**-24`."""
    terms = list(formula.terms.values())
    size = abs(formula.constant) + 1 + sum([abs(weight) * term.magnitude for term, weight in terms])
    suits = result.element.bits <= 8 and result.saturates and result.rounding.is_nearest and formula.denominator is None
    margin = 1 << int((len(terms) + 3) * size / 256 + 2).bit_length()
    are_small = all(term.magnitude <= 1 << 24 and abs(weight) <= size for term, weight in terms)
    if not (suits and terms and are_small) or margin > 256:
        return codes
    pairs = [(term.to_float(F32), Vec.parameter(float(weight), F32)) for term, weight in terms]
    origin = Vec.parameter(float(formula.constant + _HALF), F32)
    return estimates.floored(codes, result.element, origin, *pairs, margin=Vec.constant(margin, U16))


def to_float(formula: Formula, lane: Lane, *, odd: bool = False) -> Vec:
    """The nearest float. With `odd`, a float64 that rounds to every narrower float as the exact value does."""
    above, below = _ratio(formula)
    largest = max(above.magnitude, _largest_denominator(formula))
    if formula.denominator is None and formula.unit.denominator == 1 and above.vec.lane.bits <= 64:
        return floating.rounded_to_odd(above.vec) if odd and largest >> 53 else above.to_float(lane)
    if largest <= 1 << 24 and not odd:
        value = above.to_float(lane) / _narrow(below, largest).to_float(lane)
    elif largest <= 1 << 53:
        top, bottom = above.to_float(F64), _narrow(below, largest).to_float(F64)
        value = top / bottom
        value = (value if lane == F64 and not odd else floating.made_odd(value, (-value).fma(bottom, top))).to(lane)
    else:
        value = _wide_quotient(above, below, odd=odd or lane == F32).to(lane)
        if lane == F32 and (estimate := formula.estimate):
            value = estimate.as_float32(value)
    if not formula.may_be_infinite or not formula.denominator:
        return value
    is_infinite = formula.denominator.vec.equal(0) & above.vec.not_equal(0)
    return is_infinite.select(Vec.constant(math.inf, lane).copysign(value), value)


def _narrow(positive: Exact, high: int) -> Exact:
    return Exact(positive.vec.to(lane_for(0, high)), 1, high)


def _wide_quotient(above: Exact, below: Exact, *, odd: bool) -> Vec:
    """The float64 quotient of wide integers, from its leading 63 bits. The last of those tells if any others follow."""
    check_width(max(above.magnitude, below.high) >> 64)
    spare = below.high.bit_length() + 63
    lane = Lane("u", max(lane_for(0, max(above.magnitude, 1) << spare).bits, 192))
    top, bottom = abs(above).vec.to(lane) << spare, below.vec.to(lane)
    quotient = top / bottom
    dropped = (lane.bits - 63 - (quotient | 1 << 62).leading_zeros()).max(0)
    is_exact = ((quotient >> dropped << dropped) * bottom).equal(top)
    leading = (quotient >> dropped).to(U64) | (~is_exact).to(U8).to(U64)
    size = floating.rounded_to_odd(leading) if odd else leading.to(F64)
    power = (dropped.to(I64) + (1023 - spare) << 52).view(F64)
    return (above.vec < 0).select(-size, size) * power
