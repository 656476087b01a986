"""The sum of a row of integers. It is exact, in digits of 32 bits that carry into each other."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cache, reduce
from operator import add

from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.polynomials import Polynomial, WeightedSum
from fastk.core.data_type import DataType
from fastk.ir.lane import I16, I32, I64, U8, U16, U64
from fastk.ir.reducer import BATCH_ELEMENTS, Batch, Reducer, row_state
from fastk.ir.vec import Vec

_LOW_DIGIT = (1 << 32) - 1
#: One int64 holds the sum of 2**47 such integers, which would take days to add.
_SHORT = 1 << 16


def _added(a: Sequence[Vec], b: Sequence[Vec]) -> list[Vec]:
    return list(map(Vec.__add__, a, b))


def _carried(a: Sequence[Vec], b: Sequence[Vec]) -> list[Vec]:
    digits = _added(a, b)
    for at in range(len(digits) - 1):
        digits[at : at + 2] = digits[at] & _LOW_DIGIT, digits[at + 1] + (digits[at] >> 32)
    return digits


def _zeros(lanes: Sequence[object]) -> list[float]:
    return [0] * len(lanes)


_OF_SHORT = Reducer(_added, _zeros, batch=Batch(_added, _zeros, lambda total: [total[0].to(I64)], (I64,), True))
assert I32.max >= _SHORT * BATCH_ELEMENTS


@cache
def _of_digits(count: int) -> Reducer:
    batch = Batch(_added, _zeros, lambda digits: [*digits, Vec.constant(0, I64)], (I64,) * (count + 1))
    return Reducer(_carried, _zeros, batch=batch)


def _short_factors(x: Exact) -> Sequence[Vec]:
    product = x.vec
    if x.magnitude <= _SHORT and product.op == "mul_wide" and product.lane == I32:
        return product.args
    return [x.vec.to(lane) for lane in (U8, I16, U16) if x.fits(lane)][:1]


def total(x: Exact) -> list[Vec]:
    """Two or more digits, lowest first. Only the last may be negative, or have over 32 bits."""
    if factors := _short_factors(x):
        (whole,) = row_state(_OF_SHORT, *factors)
        return [whole & _LOW_DIGIT, whole >> 32]
    first, *others = x.digits(32)
    return row_state(_of_digits(1 + len(others)), first, *others)


def total_of(formula: Formula, count: Exact) -> Formula:
    """The sum of a row of `count` values that divide by no array. Each integer is added up, and then weighted once."""

    def added(x: Exact) -> WeightedSum:
        (*lower, top), digits, carry = total(x), [], Vec.constant(0, I64)
        for each in lower:  # Signed digits do not cancel where the total is negative, so estimates stay accurate.
            digit, carry = each + carry, each + carry + (1 << 31) >> 32
            digits.append(Exact(digit - (carry << 32), I32.min, I32.max))
        digits.append(Exact(top + carry, -I64.max, I64.max))
        return reduce(add, [WeightedSum.of(each).scaled(Fraction(1 << 32 * at)) for at, each in enumerate(digits)])

    def of_part(part: WeightedSum) -> WeightedSum:
        if part.terms and part.has_short_weights:
            return added(part.numerator).scaled(part.unit)
        totals = [added(term).scaled(weight) for term, weight in part.terms.values()]
        return reduce(add, totals, WeightedSum.of(count).scaled(part.constant))

    return Formula(Polynomial({numbers: of_part(part) for numbers, part in formula.above.parts.items()}))


def stored(digits: Sequence[Vec], element: DataType) -> Vec:
    """The digits' value, saturated to `element`."""
    bound = 1 << 32 * len(digits) + 31
    lane, (*lower, top) = lane_for(-bound, bound - 1), digits
    wide, short, is_beyond = top.to(lane), top, Vec.constant(0, I64)
    for digit in reversed(lower):
        is_beyond = is_beyond | ((short + (1 << 31)).view(U64) >> 32).view(I64)
        wide, short = wide << 32 | digit.to(lane), short << 32 | digit
    estimate = Exact(short, I64.min, I64.max).stored(element)
    return Exact(wide, -bound, bound - 1).stored(element).or_estimate(estimate, is_beyond.not_equal(0))
