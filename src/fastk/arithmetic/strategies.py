"""Rounding a `Formula` once. `STRATEGIES` lists the ways, cheapest first, and the first that is exact for it is taken.

A strategy gives the stored lanes, or the rounded integers before they are saturated, or `None` if it does not apply.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

import numpy as np

from fastk.arithmetic import estimates, floating, near_ties
from fastk.arithmetic.estimates import Terms
from fastk.arithmetic.exact import MAX_BITS, Exact, lane_for
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.polynomials import Polynomial, WeightedSum
from fastk.arithmetic.rounding import IntegerResult
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.ir.lane import F32, F64, I16, I32, U16, Lane, storage_lane
from fastk.ir.vec import Vec

_HALF, _Q15 = Fraction(1, 2), Fraction(1, 1 << 15)
#: From this denominator on, ties are rare, so an estimate seldom has to be followed up.
_MANY_DIGITS = 1 << 14
#: A Q15 product is twice its high half, plus one for each of these that its low half exceeds.
_Q15_STEPS = {
    RoundingPolicy.TO_NEAREST_EVEN: (0x4000, 0xBFFF),
    RoundingPolicy.TO_NEAREST_UP: (0x3FFF, 0xBFFF),
    RoundingPolicy.FLOOR: (0x7FFF, 0xFFFF),
}


def _single(formula: Formula) -> tuple[Exact, Fraction] | None:
    """The integer and its weight, if the formula is just their product."""
    known = formula.known
    return next(iter(known.terms.values())) if known and len(known.terms) == 1 and not known.constant else None


def _q15_product(formula: Formula, result: IntegerResult) -> Vec | None:
    """`a * b / 2**15` in 16-bit lanes throughout. Only -1 * -1 overflows, and its low half is zero."""
    if not (single := _single(formula)) or result.element is not DataType.S16 or result.rounding not in _Q15_STEPS:
        return None
    x, gain = single[0], single[1] / _Q15
    if gain == 1 and x.factors and all(each.vec.lane == I16 for each in x.factors):
        a, b = (each.vec for each in x.factors)
    elif x.vec.lane == I16 and gain.denominator == 1 and I16.min <= gain <= I16.max:
        a, b = x.vec, Vec.parameter(int(gain), I16)
        if gain > I16.min and result.rounding.is_nearest:
            # One instruction rounds ties up. For ties to even, those above an even number are taken back down.
            product = a.mul_fractions(b)
            is_up = result.rounding is RoundingPolicy.TO_NEAREST_UP
            return product if is_up else (a * b).equal(0x4000).select(product - 1, product)
    else:
        return None
    high, low = a.mul_high(b), (a * b).view(U16)
    product = high.add_saturated(high) if result.saturates else high + high
    for step in _Q15_STEPS[result.rounding]:
        product = (low > step).select(product + 1, product)
    return product


def _saturated_multiple(formula: Formula, result: IntegerResult) -> Vec | None:
    """`x * count` in the result's own lanes: comparing `x` with two limits tells where the product overflows."""
    if not (single := _single(formula)) or not result.saturates or result.element.bits < 16:
        return None
    (x, weight), element, lane = single, result.element, storage_lane(result.element)
    if weight.denominator > 1 or weight < 2 or x.magnitude <= 255 or not x.fits(lane):
        return None
    value, count = x.vec.to(lane), int(weight)
    product = value * Vec.parameter(count, lane)
    if element.signed:
        product = (value < Vec.parameter(-(-element.min // count), lane)).select(element.min, product)
    return (value > Vec.parameter(element.max // count, lane)).select(element.max, product)


def _average(formula: Formula, result: IntegerResult) -> Exact | None:
    """The mean of two short unsigned integers, without wider lanes."""
    if not (x := formula.known) or [weight for _, weight in x.terms.values()] != [_HALF] * 2:
        return None
    (first, _), (second, _) = x.terms.values()
    plus_half = (x.constant, result.rounding) == (_HALF, RoundingPolicy.FLOOR)
    if (x.constant and not plus_half) or not (first.fits(U16) and second.fits(U16)):
        return None
    a, b = first.common(second)
    value = a.average(b)  # This rounds a half up.
    if result.rounding is RoundingPolicy.TO_NEAREST_EVEN:
        value = value - ((a ^ b) & value & 1)
    elif result.rounding in (RoundingPolicy.FLOOR, RoundingPolicy.TO_ZERO) and not plus_half:
        value = value - ((a ^ b) & 1)
    return Exact(value, 0, max(first.high, second.high))


def _becomes_table(formula: Formula, result: IntegerResult) -> bool:
    """A saturated product of a byte becomes a table anyway, so all its factors should share the code that fills it."""
    single = _single(formula)
    return single is not None and single[0].magnitude <= 255 and abs(single[1]) != 1 and result.element.bits <= 8


def _shift(formula: Formula, result: IntegerResult) -> Exact | None:
    """For a denominator that is 1, or a power of two where the sum fits 64 bits."""
    if not (x := formula.known) or (result.saturates and _becomes_table(formula, result)):
        return None
    scale, rounding = x.unit.denominator, result.rounding
    if scale.bit_count() > 1:
        return None
    low, high = (int(end * scale) for end in x.bounds)
    if scale == 1:
        is_narrow = x.unit == 1 or lane_for(low, high).bits <= 64 or result.element.bits == 64 or not result.saturates
        return x.in_units(Fraction(1)) if is_narrow else None
    if lane_for(low, high + scale).bits > 64 or (scale >> 32 and x.unit.numerator > 1):
        return None
    offset = _narrowing_offset(low, high, scale, rounding)
    value = x.in_units(Fraction(1, scale), offset).shifted_right(scale.bit_length() - 1, rounding).vec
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


def _high_product(formula: Formula, result: IntegerResult) -> Exact | None:
    """For a sum of 16 bits that is never negative: the upper half of its product with a reciprocal, shifted.

    Rounded up, the reciprocal may be near enough as it is. Rounded down, it needs a sum that is one larger.
    """
    if not (x := formula.known) or x.bounds[0] < 0 or (result.saturates and _becomes_table(formula, result)):
        return None
    d, rounding = x.unit.denominator, result.rounding
    push = d // 2 if rounding.is_nearest else d - 1 if rounding is RoundingPolicy.CEIL else 0
    if d.bit_count() == 1 or (top := int(x.bounds[1] * d) + push) >= U16.max:
        return None
    for shift in range(d.bit_length()):
        factor, lacking = divmod(power := 1 << 16 + shift, d)
        if lacking * (top + 1) <= power:
            extra = 1
        elif (d - lacking) * top < power and factor < U16.max:
            factor, extra = factor + 1, 0
        else:
            continue
        pushed = x.in_units(Fraction(1, d)).vec.to(U16) + Vec.parameter(push + extra, U16)
        value = pushed.mul_high(Vec.parameter(factor, U16))
        value = value >> shift if shift else value
        if rounding is RoundingPolicy.TO_NEAREST_EVEN and d % 2 == 0:  # A tie has gone up to a multiple of `d`.
            value = (value * Vec.parameter(d, U16) + extra).equal(pushed).select(value & ~1, value)
        return Exact(value, 0, top // d)
    return None


def _float32_reciprocal(formula: Formula, result: IntegerResult) -> Vec | None:
    """One float32 product.

    A reciprocal with a relative error under 2**-25 hits each tie and each integer exactly, and carries no other value
    across a tie. Some small multiple of the denominator usually has such a reciprocal.
    """
    if not (x := formula.known) or not result.saturates or len(x.terms) < 2:
        return None
    scale, reach = x.unit.denominator, min(math.ceil(x.magnitude), result.element.max + 2)
    largest = max([abs(weight) for _, weight in x.terms.values()]) * scale
    for divisor in range(scale, scale * 16, scale) if scale * reach < 1 << 22 else ():
        reciprocal = float(np.float32(1 / divisor))
        outgrows_int16 = divisor > scale and largest * divisor > I16.max * scale
        if outgrows_int16 or x.magnitude * divisor > 1 << 24:
            break
        if abs(Fraction(reciprocal) * divisor - 1) < Fraction(1, 1 << 25):
            above = x.in_units(Fraction(1, divisor), is_for_floats=True).to_float(F32)
            return result.store_float(above * Vec.parameter(reciprocal, F32), I32.max)
    return None


def _float_quotient(formula: Formula, result: IntegerResult) -> Vec | None:
    """`x * n / d` in a float type that gives exact results.

    Where the result is in range, `x * n` is an exact float. Its correctly rounded quotient by `d` is then exact at ties
    and integers. Any other quotient lies at least 1 / 2d from those, which is more than its error.
    """
    if not (total := formula.known) or total.bits > (64 if _single(formula) else 32):
        return None
    x, element = total.numerator, result.element
    factor = total.unit
    if single := _single(formula):
        x, factor = single
    factor = result.equivalent(factor, x.magnitude)
    if result.saturates and element.bits <= 32:
        low, high = element.min, element.max
    elif x.magnitude * abs(factor) < I32.max:
        low, high = I32.min, I32.max
    else:
        return None
    (n, d), reach = factor.as_integer_ratio(), max(~low, high).bit_length()
    if (lane := next((lane for lane in (F32, F64) if d << reach < 2 << lane.fraction_bits), None)) is None:
        return None
    if lane_for(x.low, x.high).bits > 64:
        return None
    # With such a denominator, no value but 0 is a tie or an integer, so one product is near enough.
    if lane == F64 and d > 2 * x.magnitude and d << reach < 1 << 50:
        value = x.to_float(lane) * Vec.parameter(n / d, lane)
    else:
        value = (x.to_float(lane) * Vec.parameter(float(n), lane)).quotient(Vec.parameter(d, lane))
    if x.magnitude * abs(factor) > 1 << 30 or high > I32.max:
        value = value.max(low).min(high)
    codes = result.store_float(value, high)
    return estimates.in_32_bits(codes, Terms(formula.above), result) if d >= _MANY_DIGITS else codes


def _signed(above: Exact, below: Exact) -> tuple[Exact, Exact]:
    """A quotient as it was written, before the sign of its divisor moved up. Floats need no positive divisor."""
    if above.factors and below.signed and above.factors[1].vec is below.signed[1].vec:
        return above.factors[0], below.signed[0]
    return above, below


def _float_division(formula: Formula, result: IntegerResult) -> Vec | None:
    """For a quotient of arrays that floats hold. Rounded correctly, it is on the right side of every half."""
    x, below, element = formula.above.known, formula.denominator, result.element
    if not x or not below or formula.divisor or not result.saturates or element.bits > 32 or x.bits > 50:
        return None
    n, d = result.equivalent(x.unit, x.numerator.magnitude, below.high).as_integer_ratio()
    largest = max(x.numerator.magnitude * n, below.high * d)
    if (lane := next((lane for lane in (F32, F64) if largest < 1 << lane.fraction_bits - 2), None)) is None:
        return None
    top, bottom = (each.estimate(lane) for each in _signed(x.numerator, below))
    if n != d:
        top, bottom = top * Vec.parameter(n, lane), bottom * Vec.parameter(d, lane)
    # The tiny addend makes 0/0 zero and x/0 saturate. Any other divisor rounds it away.
    ratio = top / (bottom + 2.0**-60)
    if element.bits > lane.fraction_bits:
        ratio = ratio.to(F64)
    return result.store_float(ratio.max(element.min).min(element.max), element.max)


def _long_integers(formula: Formula, result: IntegerResult) -> Vec | None:
    """For integers that float64 cannot estimate, which only a list of huge and tiny numbers gives."""
    if not formula.largest_integer >> MAX_BITS:
        return None
    return _with_infinities(result.store(divided(*formula.as_ratio(), result.rounding)), formula, result)


def _integer_division(formula: Formula, result: IntegerResult) -> Vec | None:
    """Scalar code, behind an estimate. It applies where the CPU's own division or a shift can do the work."""
    if not (x := formula.above.short) or formula.divisor or x.unit.numerator >> 64:
        return None
    (n, d), denominator = x.unit.as_integer_ratio(), formula.denominator
    if denominator and (x.bits > 64 or denominator.high >> 64 or max(n, d) >> 16):
        return None
    if not denominator and d >> (64 if d.bit_count() == 1 else 32):
        return None
    codes = result.store(divided(x, denominator, result.rounding))
    if max(n, d) >> 16 or (x.numerator.vec.lane.is_wide and not x.numerator.factors):
        codes = estimates.in_float64(codes, *_terms(formula), result)
    else:
        above, below = _signed(x.numerator, denominator or Exact.constant(1))
        top, bottom = above.estimate() * Vec.parameter(n, F64), below.estimate() * Vec.parameter(d, F64)
        codes = estimates.small_quotient(codes, top, bottom, result)
    if not denominator:
        codes = estimates.in_32_bits(codes, Terms(formula.above), result)
    return _with_infinities(codes, formula, result)


def _estimate(formula: Formula, result: IntegerResult) -> Vec:
    """For any formula: estimates of growing precision, each for the elements that the one before leaves in doubt."""
    above, below = _terms(formula)
    codes = estimates.in_float64(near_ties.rounded(above, below, result), above, below, result)
    return _with_infinities(codes if below else estimates.in_32_bits(codes, above, result), formula, result)


STRATEGIES: list[Callable[[Formula, IntegerResult], Vec | Exact | None]] = [
    _q15_product,
    _saturated_multiple,
    _average,
    _shift,
    _high_product,
    _float32_reciprocal,
    _float_quotient,
    _float_division,
    _long_integers,
    _integer_division,
    _estimate,
]


def by_best_strategy(formula: Formula, result: IntegerResult) -> Vec | Exact:
    formula = _simplified(formula, result)
    return next(found for strategy in STRATEGIES if (found := strategy(formula, result)) is not None)


def stored(formula: Formula, result: IntegerResult) -> Vec:
    """The formula's value in the storage lane of `result`."""
    if formula.stored_by_parts and result.saturates:
        return formula.stored_by_parts(result)
    found = by_best_strategy(formula, result)
    return result.store(found) if isinstance(found, Exact) else found


def to_float(formula: Formula, lane: Lane, *, odd: bool = False) -> Vec:
    """The nearest float. With `odd`, a float64 that rounds to every narrower float as the exact value does."""
    x, denominator = None if formula.divisor else formula.above.known, formula.denominator
    scale = x.unit.denominator if x else 1
    largest = max(int(x.magnitude * scale), scale * (denominator.high if denominator else 1)) if x else math.inf
    if x and not denominator and scale == 1 and not lane_for(*map(int, x.bounds)).is_wide:
        above = x.in_units(Fraction(1))
        return floating.rounded_to_odd(above.vec) if odd and largest > 1 << 53 else above.to_float(lane)
    if x and largest <= 1 << 53:
        own = lane if largest <= 1 << 24 and not odd else F64
        top, bottom = x.in_units(Fraction(1, scale)).to_float(own), Vec.parameter(scale, own)
        bottom = bottom * denominator.max(Exact.constant(1)).to_float(own) if denominator else bottom
        value = top / bottom
        value = (value if lane == own and not odd else floating.made_odd(value, (-value).fma(bottom, top))).to(lane)
        if lane == F32 and largest > I32.max:
            value = estimates.as_float32(value, *_terms(formula))
    else:
        terms = _terms(formula)
        value = near_ties.as_float64(*terms, odd=odd or lane == F32).to(lane)
        if lane == F32:
            value = estimates.as_float32(value, *terms)
        elif x and x.has_short_weights and max(x.unit.as_integer_ratio()) < 1 << 53:
            below = Polynomial.of(scale) * formula.below
            value = estimates.small_float64(value, Terms(formula.above * Fraction(scale)), Terms(below), odd=odd)
    if not denominator or denominator.low:
        return value
    is_zero = denominator.vec.equal(0)
    is_infinite = is_zero & formula.sign_where(is_zero).vec.not_equal(0)
    return is_infinite.select(Vec.constant(math.inf, lane).copysign(value), value)


def _terms(formula: Formula) -> tuple[Terms, Terms | None]:
    below = formula.below
    return Terms(formula.above), Terms(below) if below else None


def divided(x: WeightedSum, denominator: Exact | None, rounding: RoundingPolicy) -> Exact:
    """The rounded quotient in integers of any width. A denominator of 0 counts as 1."""
    scale = x.unit.denominator
    above = x.in_units(Fraction(1, scale))
    if not denominator and scale.bit_count() == 1:
        return above.shifted_right(scale.bit_length() - 1, rounding) if scale > 1 else above
    below = denominator.max(Exact.constant(1)) if denominator else Exact.constant(1)
    return above.divided(below * Exact.any_parameter(scale, 32) if scale > 1 else below, rounding)


def _with_infinities(codes: Vec, formula: Formula, result: IntegerResult) -> Vec:
    """x/0 saturates by the sign of x, and 0/0 is 0."""
    if not formula.may_be_infinite or not formula.denominator:
        return codes
    is_zero, element = formula.denominator.vec.equal(0), result.element
    sign, zero = formula.sign().vec, Vec.constant(0, lane_for(element.min, element.max))
    ends = Exact((sign > 0).select(element.max, (sign < 0).select(element.min, zero)), element.min, element.max)
    return is_zero.select(ends.stored(element), codes).or_estimate(codes, is_zero)


def _simplified(formula: Formula, result: IntegerResult) -> Formula:
    """A formula of shorter weights that gives the same results, if there is one."""
    if not (formula.denominator or formula.divisor) and (
        plain := formula.above.with_plain_constant(result.element.bits)
    ):
        formula = Formula.of(plain)
    if formula.divisor or not (x := formula.above.known):
        return formula
    if max(x.unit.as_integer_ratio()) >> 64 and x.has_short_weights:
        unit = result.equivalent(x.unit, 1 << x.bits, formula.denominator.high if formula.denominator else 1)
        return replace(formula, above=formula.above * (unit / x.unit))
    if formula.denominator or x.has_short_weights:
        return formula
    # Weights such as `1 - 0.7` barely miss a simple fraction. That matters only at ties, and there only by its sign.
    terms = {lanes: (term, weight.limit_denominator(1 << 20)) for lanes, (term, weight) in x.terms.items()}
    simple = WeightedSum(terms, x.constant.limit_denominator(1 << 20))
    rest, step = x + simple.scaled(Fraction(-1)), Fraction(1, 4 * simple.unit.denominator)
    if rest.magnitude >= step or simple.bits > 29 or rest.bits > 32:
        return formula
    return Formula.of(simple + WeightedSum.of(rest.numerator.sign()).scaled(step))
