"""`Computed`: the exact result of operators on integers, as an operand that has not been rounded yet."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from fastk.arithmetic.exact import Exact, lane_for
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.operand import Operand, OperandLike, arrays_of, looked_up, numbers_of
from fastk.arithmetic.rounding import IntegerResult
from fastk.arithmetic.strategies import stored
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.scalars import Scalar, Variable, as_fraction, is_complex, is_finite, plain
from fastk.core.tensor_info import TensorInfo
from fastk.ir.lane import Lane
from fastk.ir.vec import Vec

_BEYOND_EVERY_INTEGER = Fraction(1 << 80)


class Computed(Operand):
    """An operand whose value is a `formula`. Its `info` has an integer type that only stands in for the real one."""

    formula: Formula
    #: The types of the arrays that it reads, which decide the type of a result.
    types: tuple[ElementType, ...]
    #: One number of each type that it involves. These decide instead where all arrays are masks.
    numbers: tuple[Scalar, ...]

    @staticmethod
    def of(formula: Formula, sources: Sequence[OperandLike], info: TensorInfo) -> Computed:
        self = Computed(info, None)  # type: ignore[arg-type]
        self.formula, self.types = formula, tuple(dict.fromkeys(types_of(sources)))
        # With the 0, arithmetic on masks alone gives integers, and not another mask.
        self.numbers = (0, *{type(each): each for each in typing_numbers(sources)}.values())
        return self

    @property
    def stored(self) -> Vec:
        assert isinstance(self.info.data_type, DataType)
        return stored(self.formula, IntegerResult(self.info.data_type))


def types_of(sources: Sequence[OperandLike]) -> list[ElementType]:
    """The types of the arrays that the sources read."""
    return [element for each in arrays_of(sources) for element in getattr(each, "types", [each.info.data_type])]


def typing_numbers(sources: Sequence[OperandLike]) -> list[Scalar]:
    """The numbers that decide a result's type where all arrays are masks."""
    return [number for each in sources for number in (each.numbers if isinstance(each, Computed) else numbers_of(each))]


def is_exact(source: OperandLike) -> bool:
    """Whether it holds integers or finite real numbers."""
    if numbers := numbers_of(source):
        return not any(is_complex(each) or not is_finite(each) for each in map(plain, numbers))  # type: ignore[arg-type]
    return isinstance(source, Operand) and source.info.data_type.kind is Kind.INTEGER


def is_mask(source: OperandLike) -> bool:
    if numbers := numbers_of(source):
        return all(isinstance(each, bool | np.bool_) for each in numbers)
    return isinstance(source, Operand) and source.info.data_type is DataType.BOOL


def exact_value(source: Any, *, is_bound: bool = False) -> Formula:
    """An integer operand, a number or a list of numbers as a formula. With `is_bound`, a number may be infinite."""
    if isinstance(source, Computed):
        return source.formula
    if not isinstance(source, Operand):
        return Formula.of(source if isinstance(source, Variable) else _fraction(source, is_bound))
    if numbers := numbers_of(source):
        return _listed(source.stored, [_fraction(each, is_bound) for each in numbers])
    assert isinstance(source.info.data_type, DataType)
    return Formula.of(Exact.of(source.stored, source.info.data_type))


def _fraction(number: Any, is_bound: bool) -> Fraction:
    if is_bound and number in (math.inf, -math.inf):
        return _BEYOND_EVERY_INTEGER if number > 0 else -_BEYOND_EVERY_INTEGER
    return as_fraction(plain(number))


def _listed(index: Vec, values: Sequence[Fraction]) -> Formula:
    """`values[index]`. Each entry means what it would mean as a number on its own."""
    if len(values) == 1:
        return Formula.of(values[0])
    numerators, denominators = zip(*[each.as_integer_ratio() for each in values], strict=True)
    if (scale := math.lcm(*denominators)) >= 1 << 64:
        return Formula.of(_integers(index, numerators)) / _integers(index, denominators)
    return Formula.of(_integers(index, [int(each * scale) for each in values])) / scale


def _integers(index: Vec, values: Sequence[int]) -> Exact:
    """`values[index]`. Entries of over 64 bits come from a table for each 64."""
    lane = lane_for(min(values), max(values))
    limb = Lane("u", min(lane.bits, 64))
    limbs = [
        looked_up(index, [each >> at & limb.max for each in values], limb).to(Lane("u", lane.bits)) << at
        for at in range(0, lane.bits, 64)
    ]
    return Exact(reduce(operator.or_, limbs).view(lane), min(values), max(values))
