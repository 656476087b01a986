"""`Computed`: the exact result of operators on integers, as an operand that has not been rounded yet."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastk.arithmetic.formula_rounding import stored
from fastk.arithmetic.formulas import Formula
from fastk.arithmetic.operand import Operand, OperandLike, arrays_of, numbers_of
from fastk.arithmetic.rounding import IntegerResult
from fastk.core.data_type import DataType, ElementType, Kind
from fastk.core.scalars import Scalar, is_complex, is_finite, plain
from fastk.core.tensor_info import TensorInfo
from fastk.ir.vec import Vec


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
