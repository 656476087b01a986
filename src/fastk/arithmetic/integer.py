"""The operations on integers. Each is a `Formula`, which is rounded once and then saturated or wrapped.

An entry of a function table takes an `IntegerResult` and its operands, and returns the stored lanes. `exactly` and
`selecting` make one from plain arithmetic. Python's `//`, `%`, shifts and bitwise operators are here too.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from fastk.arithmetic.exact import MAX_BITS, Exact, check_width, lane_for
from fastk.arithmetic.formulas import UNKNOWN_BITS, Formula
from fastk.arithmetic.polynomials import Polynomial
from fastk.arithmetic.rounding import IntegerResult
from fastk.arithmetic.strategies import by_best_strategy, divided, stored
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import ValueNeededError
from fastk.core.status import ValidationError
from fastk.ir.graph import ordered
from fastk.ir.lane import U8, Lane
from fastk.ir.vec import Vec

_FLOOR = RoundingPolicy.FLOOR
#: No longer shift can change a result.
_LONGEST_SHIFT = 8 * MAX_BITS


def exactly(function: Callable[..., Formula]) -> Callable[..., Vec]:
    """The entry for a function of formulas."""
    return lambda result, *operands, **options: stored(function(*operands, **options), result)


def selecting(function: Callable[..., Exact]) -> Callable[..., Vec]:
    """The entry for a function that chooses among its operands and options by order, so rounding can come first."""

    def lifted(result: IntegerResult, *operands: Formula, **bounds: Formula) -> Vec:
        formulas = *operands, *bounds.values()
        if not result.saturates and any(each.may_be_infinite for each in formulas):
            raise ValidationError(
                "a quotient that may be infinite has no order once it wraps; round it with fastk.cast first"
            )
        if result.saturates:
            return result.store(function(*[Exact.of(stored(each, result), result.element) for each in formulas]))
        arrays = {each: whole(each, result.rounding) for each in formulas if not each.is_number}
        bits = max([result.element.bits, *[each.magnitude.bit_length() for each in arrays.values()]])
        return result.store(function(*[arrays.get(each) or _number(each, bits, result.rounding) for each in formulas]))

    return lifted


def _number(number: Formula, bits: int, rounding: RoundingPolicy) -> Exact:
    """The rounded number. If it has more than so many bits, it keeps only its sign and its residue."""
    return whole(Formula.of(number.above.with_plain_constant(bits) or number), rounding)


identity = exactly(lambda x: x)
mul = exactly(lambda a, b, scale=1: a * b * scale)
div = exactly(lambda a, b, scale=1: a / b * scale)


def by_parts(choice: Formula, way: Callable[[IntegerResult], Vec]) -> Formula:
    """A choice between formulas, with the `way` to a saturated result that rounds each of them and then chooses."""
    choice = replace(choice)
    object.__setattr__(choice, "stored_by_parts", way)
    return choice


def extreme(name: str, a: Formula, b: Formula) -> Formula:
    """The "min" or the "max". Rounding keeps the order, so it may come before the choice."""
    return by_parts(getattr(a, name)(b), lambda result: selecting(getattr(Exact, name))(result, a, b))


def absolute(x: Formula) -> Formula:
    """Where the sign takes an estimate, it costs more than rounding twice."""
    return abs(x) if x.above.short else by_parts(abs(x), lambda result: selecting(Exact.max)(result, x, -x))


def whole(formula: Formula, rounding: RoundingPolicy) -> Exact:
    """The rounded value, never saturated. An infinite one counts as the largest finite one, with its sign."""
    if (
        formula.unknowns
        and not formula.divisor
        and not formula.is_whole
        and (found := _within_bounds(formula, rounding))
    ):
        return found
    x, denominator = formula.as_ratio()
    if formula.unknowns:
        formula = Formula(Polynomial.of(x), denominator)
    least = max(denominator.low, 1) if denominator else 1
    low, high = math.floor(x.bounds[0] / least), math.ceil(x.bounds[1] / least)
    if denominator:
        low, high = min(low, 0), max(high, 0)
    if formula.may_be_infinite:
        high = max(-low, high, 1)
        low = -high if low < 0 else 0
    if element := next((each for each in (DataType.S32, DataType.S64) if each.min <= low and high <= each.max), None):
        result = IntegerResult(element, rounding=rounding)
        if isinstance(value := by_best_strategy(formula, result), Exact):
            return value
        return Exact(value.max(low).min(high) if formula.may_be_infinite else value, low, high)
    check_width(
        max(int(x.magnitude * x.unit.denominator), x.unit.denominator * (denominator.high if denominator else 1))
    )
    value = divided(x, denominator, rounding).vec.to(lane_for(low, high))
    if formula.may_be_infinite and denominator:
        value = denominator.vec.equal(0).select(x.numerator.sign().vec.to(value.lane) * high, value)
    return Exact(value, low, high)


def _within_bounds(formula: Formula, rounding: RoundingPolicy) -> Exact | None:
    """Unknown numbers have no bounds, so a plan takes only those for which the value fits 32 bits, or else 64."""
    growing = [each for each in formula.unknowns if not (each.is_whole and each.is_inverted)]
    choices = [(DataType.S32, bits) for bits in range(20, 9, -1)]
    if not all(each.is_whole for each in formula.unknowns):  # Whole ones can instead be integers of any width.
        choices += [(DataType.S64, bits) for bits in range(UNKNOWN_BITS, -1, -1)]
    for element, bits in choices:
        parts = formula.above.parts.items()
        size = math.ceil(
            sum([part.magnitude * 2 ** (bits * sum(map(growing.__contains__, numbers))) for numbers, part in parts])
        )
        if size <= element.max:
            value = stored(formula, IntegerResult(element, rounding=rounding))
            value = value.max(-size).min(size) if formula.may_be_infinite else value
            for number in growing:
                value = number.within(value, bits)
            return Exact(value, -size, size)
    return None


def rounded(value: Formula, rounding: RoundingPolicy = _FLOOR) -> Formula:
    """An infinite value stays infinite."""
    result = Formula.of(whole(value, rounding))
    if not value.may_be_infinite or not value.denominator:
        return result
    return replace(result, denominator=Exact(value.denominator.vec.not_equal(0).to(U8), 0, 1))


def floor_divide(a: Formula, b: Formula) -> Formula:
    return rounded(a / b)


def remainder(a: Formula, b: Formula) -> Formula:
    """`a % 0` is 0, and so is an infinite `a` modulo anything."""
    are_whole = a.is_whole and b.is_whole
    if are_whole and b.constant and b.constant > 0 and int(b.constant).bit_count() == 1:
        return bitwise(Vec.__and__)(a, b - 1)
    if are_whole:
        a, b = Formula.of(whole(a, _FLOOR)), b if b.constant else Formula.of(whole(b, _FLOOR))
    rest = a - b * whole(a / b, _FLOOR)
    if a.may_be_infinite and a.denominator:
        rest = rest * a.denominator.sign()
    if not (divisor := b.above.known) or divisor.bounds[0] <= 0 <= divisor.bounds[1]:
        rest = rest * abs(b.sign())
    if not are_whole or not divisor:
        return rest
    low, high = min(int(divisor.bounds[0]) + 1, 0), max(int(divisor.bounds[1]) - 1, 0)
    return Formula.of(Exact(whole(rest, _FLOOR).vec.to(lane_for(low, high)), low, high))


def _integer(value: Formula, what: str) -> Exact:
    """A value that must be whole. `what` starts the message if it is not."""
    known, denominator = value.as_ratio()
    if known.unit.denominator > 1 or (denominator and denominator.high > 1):
        raise ValidationError(f"{what} whole numbers, but got a fraction; divide with //, or round with fastk.cast")
    integer = whole(value, _FLOOR)
    if value.may_be_infinite:  # The largest finite value stands in for infinity, and that depends on the numbers.
        for node in ordered([integer.vec]):
            if node.op == "variable":
                raise ValueNeededError(node.attribute.position)
    return integer


def bitwise(function: Callable[[Vec, Vec], Vec]) -> Callable[[Formula, Formula], Formula]:
    def combined(first: Formula, second: Formula) -> Formula:
        a, b = (_integer(each, "&, | and ^ take") for each in (first, second))
        bits = max([max(each.high, ~each.low).bit_length() for each in (a, b)])
        low = -(1 << bits) if min(a.low, b.low) < 0 else 0
        high = (1 << bits) - 1
        if function is Vec.__and__ and max(a.low, b.low) >= 0:
            low, high = 0, min([each.high for each in (a, b) if each.low >= 0])
        lane = lane_for(low, high)
        return Formula.of(Exact(function(a.vec.to(lane), b.vec.to(lane)), low, high))

    return combined


def _count(value: Formula, most: int) -> Exact | int:
    """The count of a shift, limited to `most`. A negative one in an array counts as 0."""
    if value.constant is not None and value.constant < 0:
        raise ValidationError(f"the count of a shift is {value.constant}; use 0 or more, or shift the other way")
    count = _integer(value, "shifts take")
    if value.constant is not None:
        return min(int(value.constant), most)
    vec = count.max(Exact.constant(0)).min(Exact.constant(most)).vec
    nodes = ordered([vec])
    if all(node.op != "load" for node in nodes):  # A negative number must be refused.
        vec = vec.within(next(node for node in nodes if node.op == "variable").attribute.position, 0, 2**31)
    low, high = (min(max(each, 0), most) for each in (count.low, count.high))
    return Exact(vec, low, high)


def _power(count: Exact | int) -> Exact | int:
    """`2**count`."""
    if isinstance(count, int):
        return 1 << count
    check_width(1 << count.high >> 64)
    lane = lane_for(0, 1 << count.high)
    return Exact(Vec.constant(1, lane) << count.vec.to(lane), 1 << count.low, 1 << count.high)


def shift_left(value: Formula, count: Formula, most: int = _LONGEST_SHIFT) -> Formula:
    """Counts above `most` give the same result as `most`."""
    return value * _power(_count(count, most))


def shift_right(value: Formula, count: Formula, rounding: RoundingPolicy = _FLOOR) -> Formula:
    if count.constant is not None:
        return rounded(value / _power(_count(count, _LONGEST_SHIFT)), rounding)
    low, high = map(int, value.as_ratio()[0].bounds)
    steps = _count(count, max(-low, high).bit_length() + 2)
    if rounding is not _FLOOR or isinstance(steps, int) or not value.is_whole:
        return rounded(value / _power(steps), rounding)
    # A lane can be shifted only by less than its width. For signed ones, any longer shift gives the same.
    lane = lane_for(low, high)
    x = whole(value, _FLOOR).vec.to(lane)
    shifted = x >> steps.vec.to(Lane("u", max(lane.bits, 16))).min(lane.bits - 1).to(lane)
    if not lane.signed:
        shifted = (steps.vec.to(Lane("u", 16)) < lane.bits).select(shifted, 0)
    return Formula.of(Exact(shifted, min(low, 0), max(high, 0)))
