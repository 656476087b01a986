"""Python's `//`, `%`, shifts and bitwise operators on formulas."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

from fastk.arithmetic import variables
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.formula_rounding import whole
from fastk.arithmetic.formulas import MAX_BITS, Formula, check_width
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import ValueNeededError, Variable
from fastk.core.status import ValidationError
from fastk.ir.lane import U8, Lane
from fastk.ir.vec import Vec

_FLOOR = RoundingPolicy.FLOOR


def rounded(value: Formula, rounding: RoundingPolicy = _FLOOR) -> Formula:
    """An infinite value stays infinite."""
    result = Formula.of(whole(value, rounding))
    if not value.may_be_infinite or not value.denominator:
        return result
    return replace(result, denominator=Exact(value.denominator.vec.not_equal(0).to(U8), 0, 1))


def floor_divide(a: Any, b: Any) -> Formula:
    return rounded(Formula.of(a) / b)


def remainder(a: Any, b: Any) -> Formula:
    """`a % 0` is 0, and so is an infinite `a` modulo anything."""
    a, b = Formula.of(a), Formula.of(b)
    are_whole = _is_whole(a) and _is_whole(b)
    if are_whole and b.is_constant and b.constant > 0 and int(b.constant).bit_count() == 1:
        return bitwise(Vec.__and__)(a, b.constant - 1)
    rest: Formula = a - b * whole(a / b, _FLOOR)
    if a.may_be_infinite and a.denominator:
        rest = rest * a.denominator.sign()
    if b.sum_bounds[0] <= 0 <= b.sum_bounds[1]:
        rest = rest * abs(b.sign())
    return rest.with_bounds(min(int(b.bounds[0]) + 1, 0), max(int(b.bounds[1]) - 1, 0)) if are_whole else rest


def _is_whole(value: Formula) -> bool:
    return value.denominator is None and value.unit.denominator == 1


def _integer(value: Any, what: str) -> Exact:
    """A value that must be whole. `what` starts the message if it is not."""
    if isinstance(value, Variable) and not variables.is_whole(value):
        raise ValueNeededError(value.position)
    formula = Formula.of(value)
    if formula.unit.denominator > 1 or (formula.denominator and formula.denominator.high > 1):
        raise ValidationError(f"{what} whole numbers, but got a fraction; divide with //, or round with fastk.cast")
    return whole(formula, _FLOOR)


def bitwise(function: Callable[[Vec, Vec], Vec]) -> Callable[[Any, Any], Formula]:
    def combined(first: Any, second: Any) -> Formula:
        a, b = (_integer(each, "&, | and ^ take") for each in (first, second))
        bits = max([max(each.high, ~each.low).bit_length() for each in (a, b)])
        low = -(1 << bits) if min(a.low, b.low) < 0 else 0
        high = (1 << bits) - 1
        if function is Vec.__and__ and max(a.low, b.low) >= 0:
            low, high = 0, min([each.high for each in (a, b) if each.low >= 0])
        lane = lane_for(low, high)
        return Formula.of(Exact(function(a.vec.to(lane), b.vec.to(lane)), low, high))

    return combined


def _count(value: Any, most: int) -> Exact | int:
    """The count of a shift, limited to `most`. A negative one in an array counts as 0."""
    if isinstance(value, Fraction) and value < 0:
        raise ValidationError(f"the count of a shift is {value}; use 0 or more, or shift the other way")
    if isinstance(value, Variable) and variables.is_whole(value):
        value = variables.as_exact(Vec.variable(value.position).within(value.position, 0, 2**31).general(), 2**31)
    count = _integer(value, "shifts take")
    if isinstance(value, Fraction):
        return min(int(value), most)
    low, high = (min(max(each, 0), most) for each in (count.low, count.high))
    return Exact(count.max(Exact.constant(0)).min(Exact.constant(most)).vec, low, high)


def _power(count: Exact | int) -> Exact | int:
    """`2**count`."""
    most = count if isinstance(count, int) else count.high
    check_width(1 << most >> 64)
    if isinstance(count, int):
        return 1 << count
    lane = lane_for(0, 1 << count.high)
    return Exact(Vec.constant(1, lane) << count.vec.to(lane), 1 << count.low, 1 << count.high)


def shift_left(value: Any, count: Any, most: int = 8 * MAX_BITS) -> Formula:
    """Counts above `most` give the same result as `most`."""
    return Formula.of(value) * _power(_count(count, most))


def shift_right(value: Any, count: Any, rounding: RoundingPolicy = _FLOOR) -> Formula:
    formula = Formula.of(value)
    low, high = map(int, formula.bounds)
    steps = _count(count, max(-low, high).bit_length() + 2)
    if rounding is not _FLOOR or isinstance(steps, int) or not _is_whole(formula):
        return rounded(formula / _power(steps), rounding)
    # A lane can be shifted only by less than its width. For signed ones, any longer shift gives the same.
    lane = lane_for(low, high)
    x = whole(formula, _FLOOR).vec.to(lane)
    shifted = x >> steps.vec.to(Lane("u", max(lane.bits, 16))).min(lane.bits - 1).to(lane)
    if not lane.signed:
        shifted = (steps.vec.to(Lane("u", 16)) < lane.bits).select(shifted, 0)
    return Formula.of(Exact(shifted, min(low, 0), max(high, 0)))
