"""Integer results: the exact value, rounded once, then saturated or wrapped.

Each function takes an `IntegerResult` and its operands, and returns the stored lanes. `additive` and `selecting`
make one from arithmetic on `Exact` alone, and lift every other kind of `Number` for it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from fastk.arithmetic import products, variables
from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.formula_rounding import stored, whole
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.products import fits, in_lane, is_whole
from fastk.arithmetic.rounding import IntegerResult
from fastk.core.data_type import DataType
from fastk.core.policies import RoundingPolicy
from fastk.core.scalars import Variable
from fastk.core.status import ValidationError
from fastk.ir.lane import I32
from fastk.ir.vec import Vec

#: A tensor's elements, a known number, one that comes with each call, or a value that is not rounded yet.
Number: TypeAlias = Exact | Fraction | Variable | Formula

_ONE = Fraction(1)
_ROUND: dict[RoundingPolicy, Callable[[Fraction], int]] = {
    RoundingPolicy.TO_NEAREST_EVEN: round,
    RoundingPolicy.TO_NEAREST_UP: lambda value: math.floor(value + _ONE / 2),
    RoundingPolicy.TO_ZERO: math.trunc,
    RoundingPolicy.FLOOR: math.floor,
    RoundingPolicy.TO_NEAREST_AWAY: lambda value: math.trunc(value + (_ONE if value > 0 else -_ONE) / 2),
    RoundingPolicy.CEIL: math.ceil,
}


def additive(function: Callable[..., Exact]) -> Callable[..., Vec]:
    """Lift a function that adds, subtracts, compares and chooses, and so works in any unit."""

    def lifted(result: IntegerResult, *operands: Number) -> Vec:
        if any(isinstance(each, Formula) for each in operands):
            return stored(Formula.of(function(*map(Formula.of, operands))), result)
        if all(isinstance(each, Exact) or is_whole(each) for each in operands):
            return result.store(function(*_in_fixed_point(operands, result, 0)))
        # Two fraction bits tell a tie from the values on either side of it.
        codes = result.store(function(*_in_fixed_point(operands, result, 2)).shifted_right(2, result.rounding))
        return codes.general() if any(isinstance(each, Variable) for each in operands) else codes

    return lifted


def selecting(function: Callable[..., Exact]) -> Callable[..., Vec]:
    """Lift a function that chooses one of its operands or options by their order, so that rounding can come first."""

    def lifted(result: IntegerResult, *operands: Number, **bounds: Number) -> Vec:
        numbers = [
            _rounded(each, result) if isinstance(each, Formula) else each for each in (*operands, *bounds.values())
        ]
        tensor = _tensor_among(numbers)
        return result.store(function(*[_bound(each, tensor, result) for each in numbers]))

    return lifted


def identity(result: IntegerResult, x: Number) -> Vec:
    return stored(x, result) if isinstance(x, Formula) else result.store(_bound(x, _tensor_among([x]), result))


def compared(relation: Callable[[Vec, Vec], Vec], a: Number, b: Number) -> Vec:
    if isinstance(a, Formula) or isinstance(b, Formula):
        difference = (Formula.of(a) - b).numerator
        return relation(*difference.common(Exact.constant(0)))
    lane = _tensor_among([a, b]).vec.lane
    if fits(a, lane) and fits(b, lane):
        return relation(in_lane(a, lane), in_lane(b, lane))
    bits = 0 if isinstance(a, Exact) and isinstance(b, Exact) else 1
    mask = relation(*Exact.common(*_in_fixed_point([a, b], IntegerResult(DataType.BOOL), bits)))
    return mask.general() if isinstance(a, Variable) or isinstance(b, Variable) else mask


def _rounded(formula: Formula, result: IntegerResult) -> Exact:
    if result.saturates:
        return Exact.of(stored(formula, result), result.element)
    if formula.may_be_infinite:
        raise ValidationError(
            "a quotient that may be infinite has no order once it wraps; round it with fastk.cast first"
        )
    return whole(formula, result.rounding)


def _tensor_among(operands: Sequence[Number]) -> Exact:
    """The widest of the operands that are tensors, or a zero if there is none."""
    tensors = [each for each in operands if isinstance(each, Exact)]
    return max(tensors, key=lambda each: each.magnitude, default=Exact(Vec.constant(0, I32), 0, 0))


def _reach(tensor: Exact, result: IntegerResult) -> int:
    """The size beyond which only a number's sign and its residue can affect the result."""
    return 2 << max(result.element.bits, tensor.magnitude.bit_length())


def _in_fixed_point(operands: Sequence[Number], result: IntegerResult, fraction_bits: int) -> list[Exact]:
    """The operands times `2**fraction_bits`.

    A number is rounded to odd, which keeps it on the same side of every half. That holds only if no other is rounded.
    """
    tensor = _tensor_among(operands)
    lane, reach = tensor.vec.lane, _reach(tensor, result)

    def lifted(number: Any) -> Exact:
        if isinstance(number, Exact):
            return number << fraction_bits if fraction_bits else number
        if isinstance(number, Variable):
            return variables.fixed_point(Vec.variable(number.position), reach, fraction_bits)
        if not fraction_bits and fits(number, lane):
            return Exact.parameter(int(number), lane)
        if not fraction_bits and not lane.signed and fits(-number, lane):
            return -Exact.parameter(int(-number), lane)
        # Beyond `reach`, a number is replaced by one of the same sign and residue.
        size = min(abs(number), reach + abs(number) % reach)
        fixed = (size if number > 0 else -size) * 2**fraction_bits
        return Exact.any_parameter(math.floor(fixed) | (fixed.denominator > 1))

    return list(map(lifted, operands))


def _bound(number: Any, tensor: Exact, result: IntegerResult) -> Exact:
    """A number that is compared with `tensor`, rounded and brought into a lane that holds it and the result."""
    if isinstance(number, Exact):
        return number
    element = result.element
    lane = lane_for(min(tensor.low, element.min), max(tensor.high, element.max))
    if isinstance(number, Variable):
        rounded = variables.fixed_point(variables.rounded(number, result), _reach(tensor, result), 0)
        return Exact(rounded.vec.saturate_to(lane), lane.min, lane.max) if result.saturates else rounded
    value = _ROUND[result.rounding](number)
    if not result.saturates:
        return _in_fixed_point([tensor, Fraction(value)], result, 0)[1]
    return Exact.parameter(min(max(value, lane.min), lane.max), lane)


def _product(function: Callable[..., Vec], of_formulas: Callable[[Formula, Any], Formula]) -> Callable[..., Vec]:
    def lifted(result: IntegerResult, a: Number, b: Number, scale: Fraction | Variable = _ONE) -> Vec:
        if isinstance(a, Formula) or isinstance(b, Formula):
            return stored(of_formulas(Formula.of(a), b) * scale, result)
        return function(result, a, b, scale)

    return lifted


mul, div = _product(products.mul, operator.mul), _product(products.div, operator.truediv)
